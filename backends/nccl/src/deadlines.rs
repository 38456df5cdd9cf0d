//! The deadlines of calls that are enqueued but not yet done.
//!
//! A caller records an event after its call and reads no clock. The watchdog takes the events
//! over, times them from when it first sees them, and hands them back for reuse.
#![allow(unsafe_code)]

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use dist_core::backend::{Context, Op};
use dist_core::{OpKind, Result};

use crate::cuda::Event;
use crate::link::CommState;
use crate::lock;
use crate::sys::Stream;

#[derive(Debug)]
struct Enqueued {
    done: Event,
    kind: OpKind,
    context: Context,
    /// The other rank, if the call has only one.
    peer: Option<usize>,
}

/// What callers and the watchdog pass to each other.
#[derive(Debug, Default)]
pub(crate) struct Ledger {
    enqueued: Mutex<Vec<Enqueued>>,
    spare: Mutex<Vec<Event>>,
    /// Whether the last call was captured into a graph, so that the capture may still be open.
    pub(crate) capturing: AtomicBool,
}

impl Ledger {
    /// Starts the deadline of `ops`, which have just been enqueued on `stream`.
    ///
    /// # Safety
    /// The stream must be valid, and not capturing.
    #[inline]
    pub(crate) unsafe fn track(
        &self,
        ops: &[Op<'_>],
        stream: Stream,
        context: Context,
    ) -> Result<()> {
        let spare = lock(&self.spare).pop();
        let done = spare.map_or_else(Event::new, Ok)?;
        let Op { kind, peer, .. } = ops[0];
        // SAFETY: the caller's promise.
        unsafe { done.record(stream)? };
        let peer = (!kind.is_collective() && ops.iter().all(|op| op.peer == peer)).then_some(peer);
        lock(&self.enqueued).push(Enqueued { done, kind, context, peer });
        Ok(())
    }
}

/// The watchdog's own list, so that no caller waits while it asks CUDA.
#[derive(Default)]
pub(crate) struct Outstanding(Vec<(Enqueued, Instant)>);

impl Outstanding {
    /// Forgets the calls that are done, and fails if another is overdue.
    ///
    /// While a capture may be open, it asks CUDA about a call only at that call's deadline.
    pub(crate) fn check(&mut self, link: &CommState) -> Result<()> {
        let ledger = &link.ledger;
        let now = Instant::now();
        self.0.extend(lock(&ledger.enqueued).drain(..).map(|call| (call, now)));
        let mut outcome = Ok(());
        let finished = self.0.extract_if(.., |(call, since)| {
            let overdue = now - *since >= call.context.timeout;
            if outcome.is_err() || !overdue && ledger.capturing.load(Ordering::Relaxed) {
                return false;
            }
            let error = match call.done.is_passed() {
                Ok(false) if overdue => {
                    link.overdue("finish on the GPU", call.context.timeout, call.peer)
                }
                Ok(passed) => return passed,
                Err(error) => link.own(error),
            };
            let sequence = call.kind.is_collective().then_some(call.context.sequence);
            outcome = Err(error.with_call(call.kind.name(), sequence).with_group(&link.name));
            false
        });
        let mut finished: Vec<_> = finished.map(|(call, _)| call.done).collect();
        lock(&ledger.spare).append(&mut finished);
        outcome
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether the GPU gets past every call within `patience`.
    pub(crate) fn drains(&mut self, link: &CommState, patience: Duration) -> bool {
        let now = Instant::now();
        self.0.extend(lock(&link.ledger.enqueued).drain(..).map(|call| (call, now)));
        let passed = || self.0.iter().all(|(call, _)| call.done.is_passed() == Ok(true));
        crate::link::poll(patience, || passed().then_some(())).is_some()
    }
}
