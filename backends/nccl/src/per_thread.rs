//! Calls on CUDA's per-thread default stream.
//!
//! Its handle means another stream on each thread, and a non-blocking communicator launches from a
//! thread of NCCL's own. So such a call runs on a side stream, which events tie to the caller's.
#![allow(unsafe_code)]

use dist_core::Result;

use crate::cuda::{Event, Gpu, OwnedStream};
use crate::sys::Stream;

/// `CU_STREAM_PER_THREAD`
pub(crate) const PER_THREAD: Stream = std::ptr::without_provenance_mut(2);

/// A side stream stays in a graph capture until that ends, so there can be several.
#[derive(Debug, Default)]
pub(crate) struct SideStreams(Vec<SideStream>);

#[derive(Debug)]
pub(crate) struct SideStream {
    stream: OwnedStream,
    event: Event,
}

impl SideStreams {
    /// A stream that waits for all that is on this thread's, which is part of `capture` if given.
    pub(crate) fn fork(&mut self, gpu: &Gpu, capture: Option<u64>) -> Result<&SideStream> {
        let is_free = |side: &SideStream| {
            // SAFETY: the stream is ours.
            unsafe { gpu.capture_of(side.handle()) }
                .is_ok_and(|its| its.is_none() || its == capture)
        };
        let index = self.0.iter().position(is_free).unwrap_or(self.0.len());
        if index == self.0.len() {
            self.0.push(SideStream { stream: OwnedStream::new()?, event: Event::new()? });
        }
        let side = &self.0[index];
        // SAFETY: one stream is ours, and the other always exists.
        unsafe {
            side.event.record(PER_THREAD).and_then(|()| side.event.hold_back(side.handle()))
        }?;
        Ok(side)
    }
}

impl SideStream {
    pub(crate) fn handle(&self) -> Stream {
        self.stream.handle()
    }

    /// Makes this thread's stream wait for all that is on this one.
    pub(crate) fn join(&self) -> Result<()> {
        // SAFETY: one stream is ours, and the other always exists.
        unsafe { self.event.record(self.handle()).and_then(|()| self.event.hold_back(PER_THREAD)) }
    }
}
