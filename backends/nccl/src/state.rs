//! The state of one NCCL communicator, as its callers and its watchdog share it.
//!
//! NCCL allows one call at a time on a communicator, polls included, and aborting frees it. So
//! each call is made under [`CommState::handle`]. None of them waits for a peer, because the
//! communicator is non-blocking, and no CUDA call is made under that lock: the watchdog can always
//! get it.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::Thread;
use std::time::Duration;

use dist_core::backend::{Connect, FailureWatch, name_ranks};
use dist_core::fork::lock;
use dist_core::{Error, ErrorKind, Result};

use crate::cuda::{Gpu, Shared};
use crate::library::Nccl;
use crate::poll::poll;
use crate::sys::{self, Code, Comm};

/// How long to wait for the host communicator to name the rank behind a network error.
const BLAME_PATIENCE: Duration = Duration::from_millis(200);
/// The same for a missed deadline. It gives a rank a second to answer.
const INQUIRY_PATIENCE: Duration = Duration::from_millis(1500);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Handle {
    /// Not created yet, or freed.
    None,
    /// In use, or about to be stopped.
    Live(Shared<Comm>),
    /// Stopped, and good only as the parent of a shrink.
    Revoked(Shared<Comm>),
}

#[derive(Debug)]
pub(crate) struct CommState {
    pub(crate) nccl: Arc<Nccl>,
    pub(crate) gpu: Gpu,
    pub(crate) name: String,
    pub(crate) rank: usize,
    pub(crate) members: Arc<[usize]>,
    pub(crate) handle: Mutex<Handle>,
    /// Where NCCL's thread writes the handle of a split or shrink. It outlives that thread.
    pub(crate) child: AtomicPtr<c_void>,
    pub(crate) host: FailureWatch,
    /// Set before NCCL is stopped, so whoever sees a stream end early can see why.
    pub(crate) failure: OnceLock<Error>,
    /// Whether a failure should leave the communicator fit to be shrunk.
    pub(crate) keep_for_shrink: AtomicBool,
    /// Whether the watchdog has revoked or aborted the communicator.
    pub(crate) stopped: AtomicBool,
    pub(crate) closing: AtomicBool,
    pub(crate) watchdog: OnceLock<Thread>,
}

impl CommState {
    pub(crate) fn new(nccl: Arc<Nccl>, gpu: Gpu, request: &Connect) -> Self {
        Self {
            nccl,
            gpu,
            name: request.name.clone(),
            rank: request.rank,
            members: request.members.clone(),
            handle: Mutex::new(Handle::None),
            child: AtomicPtr::default(),
            host: request.host_failure.clone(),
            failure: OnceLock::new(),
            keep_for_shrink: AtomicBool::new(false),
            stopped: AtomicBool::new(false),
            closing: AtomicBool::new(false),
            watchdog: OnceLock::new(),
        }
    }

    #[inline]
    pub(crate) fn size(&self) -> usize {
        self.members.len()
    }

    /// Ends the communicator with `error`, unless it has failed already, and returns the first
    /// cause. The watchdog does the rest.
    #[cold]
    pub(crate) fn fail(&self, error: Error) -> Error {
        let first = self.failure.get_or_init(|| error).clone();
        self.watchdog.get().into_iter().for_each(Thread::unpark);
        first
    }

    /// Asks the watchdog to free everything.
    pub(crate) fn close(&self) {
        self.closing.store(true, Ordering::Release);
        self.watchdog.get().into_iter().for_each(Thread::unpark);
    }

    #[inline]
    pub(crate) fn with_comm<T>(&self, call: impl FnOnce(Comm) -> T) -> Result<T> {
        let handle = lock(&self.handle);
        match (self.failure.get(), *handle) {
            (None, Handle::Live(comm)) => Ok(call(comm.0)),
            (Some(failure), _) => Err(failure.clone()),
            (None, _) => Err(Error::new(ErrorKind::Aborted, "the NCCL communicator is closed")),
        }
    }

    /// Waits for NCCL's own thread to finish what was last asked. An error is final.
    pub(crate) fn settle(&self, timeout: Duration, overdue: impl FnOnce() -> Error) -> Result<()> {
        let ended = poll(timeout, || {
            // SAFETY: `with_comm` passes a live communicator, under the lock.
            let status = self.with_comm(|comm| unsafe { self.status(comm) });
            (status != Ok(sys::IN_PROGRESS)).then_some(status)
        });
        Err(self.fail(match ended {
            Some(Ok(sys::SUCCESS)) => return Ok(()),
            Some(Ok(code)) => self.explain(code),
            Some(Err(failure)) => failure,
            None => overdue(),
        }))
    }

    /// How the last call is getting on, or the error that NCCL has met in the background.
    ///
    /// # Safety
    /// `comm` must not be freed, or in use on another thread.
    #[inline]
    pub(crate) unsafe fn status(&self, comm: Comm) -> Code {
        let mut status = sys::SUCCESS;
        // SAFETY: the caller's promise.
        match unsafe { (self.nccl.table.ncclCommGetAsyncError)(comm, &mut status) } {
            sys::SUCCESS => status,
            code => code,
        }
    }

    /// Takes over what the last split or shrink made, which NCCL hands out even if it failed.
    pub(crate) fn take_child(&self) -> Option<Comm> {
        Some(self.child.swap(std::ptr::null_mut(), Ordering::AcqRel)).filter(|it| !it.is_null())
    }

    /// Our error for NCCL's, or else the failure that caused it.
    #[cold]
    pub(crate) fn explain(&self, code: Code) -> Error {
        let message = format!("rank {} got {}", self.members[self.rank], self.nccl.describe(code));
        let from_network = matches!(code, sys::REMOTE_ERROR | sys::SYSTEM_ERROR);
        let patience = if from_network { BLAME_PATIENCE } else { Duration::ZERO };
        poll(patience, || self.host.get()).inspect(|_| tracing::info!("{message}")).unwrap_or_else(
            || Error::new(ErrorKind::Backend, message).with_vendor_code(code.into()),
        )
    }

    /// The error for a missed deadline. `peer` is the one rank that was waited for, if known.
    #[cold]
    pub(crate) fn overdue(&self, doing: &str, timeout: Duration, peer: Option<usize>) -> Error {
        let others = || (0..self.size()).filter(|&rank| rank != self.rank).collect();
        let peers = peer.map_or_else(others, |peer| vec![peer]);
        let advice = "NCCL cannot tell which; NCCL_DEBUG=INFO and the hosts' logs may";
        self.overdue_among(doing, timeout, &peers, (peers.len() > 1).then_some(advice))
    }

    /// [`overdue`](Self::overdue) for a call. If a rank never made it, its comparison names that rank.
    #[cold]
    pub(crate) fn overdue_call(
        &self,
        doing: &str,
        timeout: Duration,
        peer: Option<usize>,
    ) -> Error {
        let is_known = peer.is_some() || self.size() == 2;
        poll(if is_known { Duration::ZERO } else { INQUIRY_PATIENCE }, || self.host.get())
            .unwrap_or_else(|| self.overdue(doing, timeout, peer))
    }

    /// The error for a missed deadline, for which one of `peers` is at fault.
    pub(crate) fn overdue_among(
        &self,
        doing: &str,
        timeout: Duration,
        peers: &[usize],
        advice: Option<&str>,
    ) -> Error {
        let (me, names) = (self.members[self.rank], peers.iter().map(|&peer| self.members[peer]));
        let message = format!(
            "NCCL on rank {me} did not {doing} within {timeout:?}, waiting for {}{}{}",
            if peers.len() > 1 { "one of " } else { "" },
            name_ranks(names),
            advice.map_or(String::new(), |advice| format!("\n  {advice}"))
        );
        match (peers, Error::new(ErrorKind::Timeout, message)) {
            (&[peer], error) => error.with_peer(self.members[peer]),
            (_, error) => error,
        }
    }
}
