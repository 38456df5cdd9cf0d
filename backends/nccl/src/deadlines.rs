//! The deadlines of calls that are enqueued but not yet done.
//!
//! A caller records an event after its call and reads no clock. The watchdog takes the events
//! over, times them from when it first sees them, and hands them back for reuse.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use dist_core::backend::{Context, Op};
use dist_core::fork::lock;
use dist_core::{OpKind, Result};

use crate::cuda::Event;
use crate::poll::poll;
use crate::state::CommState;
use crate::sys::Stream;

#[derive(Debug)]
struct Enqueued {
    /// Shared with a later call that waits for this one.
    done: Arc<Event>,
    kind: OpKind,
    context: Context,
    /// The other rank, if the call has only one.
    peer: Option<usize>,
}

/// What callers and the watchdog pass to each other.
#[derive(Debug, Default)]
pub(crate) struct Deadlines {
    enqueued: Mutex<Vec<Enqueued>>,
    /// Those that have been taken over, and when. Enqueuing never waits for this lock.
    watched: Mutex<Vec<(Enqueued, Instant)>>,
    spare: Mutex<Vec<Event>>,
    /// Whether the last call was captured into a graph, so that the capture may still be open.
    pub(crate) capturing: AtomicBool,
}

impl Deadlines {
    /// Starts the deadline of `ops`, which have just been enqueued on `stream`, and returns the
    /// event at their end.
    ///
    /// # Safety
    /// The stream must be valid, and not capturing.
    #[inline]
    pub(crate) unsafe fn track(
        &self,
        ops: &[Op<'_>],
        stream: Stream,
        context: Context,
    ) -> Result<Arc<Event>> {
        let spare = lock(&self.spare).pop();
        let done = Arc::new(spare.map_or_else(Event::new, Ok)?);
        let Op { kind, peer, .. } = ops[0];
        // SAFETY: the caller's promise.
        unsafe { done.record(stream)? };
        let peer = (!kind.is_collective() && ops.iter().all(|op| op.peer == peer)).then_some(peer);
        lock(&self.enqueued).push(Enqueued { done: done.clone(), kind, context, peer });
        Ok(done)
    }

    /// Takes over the calls that are new, and returns all.
    fn collect(&self) -> MutexGuard<'_, Vec<(Enqueued, Instant)>> {
        let (mut watched, now) = (lock(&self.watched), Instant::now());
        watched.extend(lock(&self.enqueued).drain(..).map(|call| (call, now)));
        watched
    }

    /// The calls that the GPU has not finished. It runs a communicator's calls in order.
    pub(crate) fn running(&self) -> Vec<Context> {
        let watched = self.collect();
        let running = watched.iter().skip_while(|(call, _)| call.done.is_passed() != Ok(false));
        running.map(|(call, _)| call.context).collect()
    }

    /// Forgets the calls that are done, and fails if another is overdue.
    ///
    /// While a capture may be open, it asks CUDA about a call only at that call's deadline.
    pub(crate) fn check(&self, state: &CommState) -> Result<()> {
        let (mut watched, now) = (self.collect(), Instant::now());
        let mut outcome = Ok(());
        let finished = watched.extract_if(.., |(call, since)| {
            let overdue = now - *since >= call.context.timeout;
            if outcome.is_err() || !overdue && self.capturing.load(Ordering::Relaxed) {
                return false;
            }
            let error = match call.done.is_passed() {
                Ok(false) if overdue => {
                    state.overdue_call("finish on the GPU", call.context.timeout, call.peer)
                }
                Ok(passed) => return passed,
                Err(error) => error,
            };
            let sequence = call.kind.is_collective().then_some(call.context.sequence);
            outcome = Err(error.with_call(call.kind.name(), sequence).with_group(&state.name));
            false
        });
        let mut finished: Vec<_> =
            finished.filter_map(|(call, _)| Arc::into_inner(call.done)).collect();
        lock(&self.spare).append(&mut finished);
        outcome
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.collect().is_empty()
    }

    /// Whether the GPU gets past every call within `patience`.
    pub(crate) fn drains(&self, patience: Duration) -> bool {
        let passed = || self.collect().iter().all(|(call, _)| call.done.is_passed() == Ok(true));
        poll(patience, || passed().then_some(())).is_some()
    }
}
