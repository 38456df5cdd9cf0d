//! One order for a thread's collectives on a GPU, across groups and streams.
//!
//! An NCCL kernel holds its part of the GPU until its peers' kernels run. If two GPUs start two
//! groups' kernels in opposite orders, and have no room for both, neither ends. So each collective
//! waits for the thread's last one. Messages, and other threads' calls, are left alone: they can come
//! in another order on each rank, and to keep that order would be a sure deadlock.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::sync::{Arc, Weak};

use dist_core::Result;

use crate::cuda::Event;
use crate::sys::Stream;

thread_local! {
    static LAST_CALLS: RefCell<Vec<LastCall>> = const { RefCell::new(Vec::new()) };
}

struct LastCall {
    /// The GPU, and the capture if any. No event can order calls across the edge of a capture.
    scope: (u32, Option<u64>),
    stream: Stream,
    /// Dead once the event is free for another call.
    end: Weak<Event>,
}

/// One communicator's part in that order.
#[derive(Debug)]
pub(crate) struct Order {
    gpu: u32,
    /// A captured call has no deadline, and so no other event.
    captured_end: Option<Arc<Event>>,
}

impl Order {
    /// `None` if the user has told NCCL whether to order calls, which it does with overlap.
    pub(crate) fn new(gpu: u32) -> Result<Option<Self>> {
        if std::env::var_os("NCCL_LAUNCH_ORDER_IMPLICIT").is_some_and(|it| !it.is_empty()) {
            return Ok(None);
        }
        Ok(Some(Self { gpu, captured_end: Some(Arc::new(Event::new()?)) }))
    }

    /// Makes `stream`, which is part of `capture` if that is given, wait for the last call.
    ///
    /// # Safety
    /// The stream must be valid.
    #[inline]
    pub(crate) unsafe fn begin(&self, stream: Stream, capture: Option<u64>) -> Result<()> {
        let find = |calls: &RefCell<Vec<LastCall>>| {
            let calls = calls.borrow();
            let last = calls.iter().find(|last| last.scope == (self.gpu, capture));
            last.filter(|last| last.stream != stream)?.end.upgrade()
        };
        // SAFETY: the caller's promise.
        let wait = |end: Arc<Event>| unsafe { end.hold_back(stream) };
        LAST_CALLS.try_with(find).ok().flatten().map_or(Ok(()), wait)
    }

    /// Notes that the thread's last call ends at the event `end`.
    #[inline]
    pub(crate) fn end(&self, stream: Stream, capture: Option<u64>, end: &Arc<Event>) {
        let scope = (self.gpu, capture);
        // It fails only in a thread that is ending.
        let _ = LAST_CALLS.try_with(|calls| {
            let mut calls = calls.borrow_mut();
            calls.retain(|last| last.scope != scope && last.end.strong_count() > 0);
            calls.push(LastCall { scope, stream, end: Arc::downgrade(end) });
        });
    }

    /// [`end`](Self::end), for a call that has just been captured.
    ///
    /// # Safety
    /// The stream must be valid.
    pub(crate) unsafe fn end_captured(&mut self, stream: Stream, capture: u64) -> Result<()> {
        // A new `Arc`, so that nobody takes this mark for the one of an earlier capture.
        let event = self.captured_end.take().and_then(Arc::into_inner);
        let end = Arc::new(event.map_or_else(Event::new, Ok)?);
        // SAFETY: the caller's promise.
        unsafe { end.record(stream) }?;
        self.end(stream, Some(capture), &end);
        self.captured_end = Some(end);
        Ok(())
    }
}
