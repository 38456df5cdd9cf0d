//! The thread that notices a communicator's failure, stops its kernels, and in the end frees it.
//!
//! Whatever can block without limit happens here and not on a caller's thread: NCCL frees a
//! communicator only once every graph that uses it is gone, and CUDA frees memory only once the
//! GPU is idle.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering;
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use dist_core::fork::lock;
use dist_core::{Error, Result};

use crate::cuda;
use crate::deadlines::Deadlines;
use crate::poll::poll;
use crate::state::{CommState, Handle};
use crate::sys::{self, Comm};

const TICK: Duration = Duration::from_millis(20);
/// Ample time for the watchdog to notice a missed deadline, and to learn whose fault that is.
pub(crate) const LAG: Duration = Duration::from_secs(2);
/// The head start that news of a failure gets. A stopped kernel can hand its peers garbage, which
/// they must not take for a result.
const NOTICE: Duration = Duration::from_millis(50);
/// How long NCCL may take to stop or flush a communicator before it is aborted.
pub(crate) const PATIENCE: Duration = Duration::from_secs(5);
/// How long dropping a communicator waits for the teardown, which then goes on by itself.
const DROP_PATIENCE: Duration = Duration::from_secs(2);

/// Closes the communicator when dropped.
#[derive(Debug)]
pub(crate) struct Watchdog {
    pub(crate) state: Arc<CommState>,
    pub(crate) deadlines: Arc<Deadlines>,
    ended: Mutex<Receiver<()>>,
}

impl Watchdog {
    /// Watches `state`, and drops `resources` once it is closed and its work is over.
    pub(crate) fn start(state: CommState, resources: impl Send + 'static) -> Result<Self> {
        let (state, deadlines) = (Arc::new(state), Arc::new(Deadlines::default()));
        let (running, ended) = mpsc::channel();
        let (watched, tracked) = (Arc::clone(&state), Arc::clone(&deadlines));
        let body = move || {
            cuda::stay_out_of_captures();
            let _entered = watched.gpu.enter().map_err(|error| watched.fail(error));
            watch(&watched, &tracked);
            drop((resources, watched, tracked, running));
        };
        let thread = thread::Builder::new().name("dist-nccl".into()).spawn(body);
        let thread = thread.map_err(|cause| Error::io("start NCCL's watchdog", cause))?;
        state.watchdog.get_or_init(|| thread.thread().clone());
        Ok(Self { state, deadlines, ended: Mutex::new(ended) })
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        self.state.close();
        // A process that exits in the middle of NCCL's teardown can crash.
        let _ = lock(&self.ended).recv_timeout(DROP_PATIENCE);
    }
}

fn watch(state: &CommState, deadlines: &Deadlines) {
    let failure = loop {
        // Read first: no call is enqueued once it is set, so the check below sees them all.
        let closing = state.closing.load(Ordering::Acquire);
        if closing {
            deadlines.capturing.store(false, Ordering::Relaxed);
        }
        match check(state, deadlines) {
            Err(error) => break state.fail(error),
            Ok(()) if closing && deadlines.is_empty() => return destroy(state),
            Ok(()) => thread::park_timeout(TICK),
        }
    };
    if state.closing.load(Ordering::Acquire) && !deadlines.is_empty() {
        dist_core::log::warn!("a call was still enqueued when its group was dropped: {failure}");
    }
    state.host.report(&failure);
    thread::sleep(NOTICE);
    if !revoke(state, deadlines) {
        abort(state);
    }
    state.stopped.store(true, Ordering::Release);
    while !state.closing.load(Ordering::Acquire) {
        thread::park();
    }
    abort(state);
}

fn check(state: &CommState, deadlines: &Deadlines) -> Result<()> {
    if let Some(failure) = state.failure.get().cloned().or_else(|| state.host.get()) {
        return Err(failure);
    }
    // A caller that holds the lock is polling too.
    let status = state.handle.try_lock().map(|handle| match *handle {
        // SAFETY: it is live, and we hold the lock.
        Handle::Live(comm) => unsafe { state.status(comm.0) },
        _ => sys::SUCCESS,
    });
    match status.unwrap_or(sys::IN_PROGRESS) {
        sys::SUCCESS | sys::IN_PROGRESS => deadlines.check(state),
        code => Err(state.explain(code)),
    }
}

/// Stops the kernels but keeps the communicator, for a shrink. Says whether that worked.
fn revoke(state: &CommState, deadlines: &Deadlines) -> bool {
    let wanted =
        state.keep_for_shrink.load(Ordering::Relaxed) && !state.closing.load(Ordering::Acquire);
    let (Some(revoke), true) = (state.nccl.table.ncclCommRevoke, wanted) else { return false };
    // After this lock, callers see the failure and leave the communicator to this thread.
    let Handle::Live(comm) = *lock(&state.handle) else { return false };
    // Only a status of success releases NCCL's record of the last call. Otherwise revoking frees
    // that record, and goes on to use it.
    // SAFETY: it is live, and ours alone.
    let stopped = unsafe { state.status(comm.0) == sys::SUCCESS && succeeds(state, comm.0, revoke(comm.0, sys::REVOKE_DEFAULT)) }
        && deadlines.drains(PATIENCE)
        // A caller may have begun to capture just before the failure.
        && state.keep_for_shrink.load(Ordering::Relaxed);
    if stopped {
        // Before a shrink can put its own child there.
        abort_child(state);
        *lock(&state.handle) = Handle::Revoked(comm);
    }
    stopped
}

fn abort(state: &CommState) {
    if let Some(comm) = take(state) {
        // SAFETY: nobody else has the communicator any more.
        unsafe { (state.nccl.table.ncclCommAbort)(comm) };
    }
    abort_child(state);
}

/// Frees what a split or shrink made after its caller had given up. The parent must be stopped.
fn abort_child(state: &CommState) {
    if let Some(child) = state.take_child() {
        // SAFETY: NCCL's thread is done with it, and nobody else has it.
        unsafe { (state.nccl.table.ncclCommAbort)(child) };
    }
}

/// Flushes first, since a send can be done on this GPU and still on its way to the peer.
fn destroy(state: &CommState) {
    let Some(comm) = take(state) else { return };
    let table = &state.nccl.table;
    // SAFETY: nobody else has the communicator any more, and it is freed once.
    unsafe {
        match succeeds(state, comm, (table.ncclCommFinalize)(comm)) {
            true => (table.ncclCommDestroy)(comm),
            false => (table.ncclCommAbort)(comm),
        }
    };
}

fn take(state: &CommState) -> Option<Comm> {
    match std::mem::replace(&mut *lock(&state.handle), Handle::None) {
        Handle::Live(comm) | Handle::Revoked(comm) => Some(comm.0),
        Handle::None => None,
    }
}

/// Whether the call that returned `code` ends well, and in time.
///
/// # Safety
/// `comm` must be this thread's alone.
unsafe fn succeeds(state: &CommState, comm: Comm, code: sys::Code) -> bool {
    // SAFETY: the caller's promise.
    let ended = || Some(unsafe { state.status(comm) }).filter(|&status| status != sys::IN_PROGRESS);
    matches!(code, sys::SUCCESS | sys::IN_PROGRESS) && poll(PATIENCE, ended) == Some(sys::SUCCESS)
}
