//! Putting NCCL's calls on a stream, and starting their deadline.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use dist_core::backend::{Context, Op};
use dist_core::{Error, Result};

use crate::calls::Calls;
use crate::cuda::Event;
use crate::deadlines::Deadlines;
use crate::poll::poll;
use crate::state::CommState;
use crate::sys::{self, Stream};

/// How long a call that failed waits for the watchdog to stop NCCL.
const STOP_PATIENCE: Duration = Duration::from_secs(2);

const FIRST_MESSAGES: &str = "a call waits for each rank that it exchanges a first message with; if \
                              that rank needs the batch's other messages before it can come, \
                              connect all ranks beforehand with one `all_to_all`";

/// Where one call goes.
///
/// # Safety
/// For every method: as for [`Calls`], and no other thread is making a call on the communicator.
#[derive(Clone, Copy)]
pub(crate) struct Launch<'a> {
    pub(crate) state: &'a CommState,
    pub(crate) deadlines: &'a Deadlines,
    /// For each rank, whether sends and receives are connected to it.
    pub(crate) connected: &'a [Cell<bool>],
    /// The buffers' stream, or one that follows it.
    pub(crate) stream: Stream,
    /// The graph capture that the stream is part of.
    pub(crate) capture: Option<u64>,
    pub(crate) context: Context,
}

impl Launch<'_> {
    /// Makes one group of calls, and waits until NCCL has put it on the stream. Only then may
    /// anything that depends on it be enqueued.
    #[inline]
    pub(crate) unsafe fn group(&self, body: impl Fn(&mut Calls<'_>)) -> Result<()> {
        let (Self { state, connected, .. }, timeout) = (*self, self.context.timeout);
        let mut peers = Vec::new();
        let mut found =
            |peer: usize| peers.extend((!connected[peer].replace(true)).then_some(peer));
        Calls::survey(&state.nccl.table, (state.rank, state.size()), &mut found, &body);
        // SAFETY: the caller's promise.
        unsafe {
            if !peers.is_empty() {
                self.connect(&peers)?;
            }
            self.issue(body, || state.overdue_call("enqueue the call", timeout, None))
        }
    }

    /// Exchanges an empty message with each of `peers`.
    ///
    /// NCCL connects a direction when it is first used, in a handshake that fails, hangs or corrupts
    /// memory unless the peer's group of calls is the mirror image of ours. With both directions at
    /// once it always is. Real messages in the same group could wait behind each other for ever. To
    /// connect all pairs at the start would take time by the square of the ranks, and buffers for each
    /// peer in groups that never send.
    #[cold]
    unsafe fn connect(&self, peers: &[usize]) -> Result<()> {
        let advice = (self.state.size() > 2).then_some(FIRST_MESSAGES);
        let overdue = || self.state.overdue_among("connect", self.context.timeout, peers, advice);
        // SAFETY: the caller's promise.
        unsafe { self.issue(|calls| peers.iter().for_each(|&peer| calls.connect(peer)), overdue) }
    }

    #[inline]
    unsafe fn issue(
        &self,
        body: impl FnOnce(&mut Calls<'_>),
        overdue: impl FnOnce() -> Error,
    ) -> Result<()> {
        let Self { state, stream, context: Context { timeout, .. }, .. } = *self;
        // SAFETY: the caller's promise, and `with_comm` passes the communicator under its lock.
        let code = state.with_comm(|comm| unsafe {
            Calls::group(&state.nccl.table, comm, stream, (state.rank, state.size()), body)
        })?;
        match code {
            sys::SUCCESS => Ok(()),
            // NCCL's thread can still launch, and the caller may destroy its stream once we return.
            sys::IN_PROGRESS => state.settle(timeout, overdue).inspect_err(|_| {
                poll(STOP_PATIENCE, || state.stopped.load(Ordering::Acquire).then_some(()));
            }),
            code => Err(state.explain(code)),
        }
    }

    /// Starts the deadline of what has been enqueued for `ops`, and returns the event at its end.
    /// The stream must not be capturing.
    #[inline]
    pub(crate) unsafe fn track(&self, ops: &[Op<'_>]) -> Result<Arc<Event>> {
        // SAFETY: the caller's promise.
        unsafe { self.deadlines.track(ops, self.stream, self.context) }
    }
}
