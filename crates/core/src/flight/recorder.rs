//! The ring of a group's last calls. Writing it takes no lock and reads no clock.
#![allow(unsafe_code)]

use std::ops::Range;
use std::panic::Location;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock};

use super::{CallRecord, State};
use crate::backend::{Op, Signature};
use crate::{Device, Error, ErrorKind, Result, lock};

const CALLS_KEPT: u64 = 64;
const STATES: [State; 4] = [State::Started, State::Done, State::Failed, State::Refused];

/// A reader that races with a writer may see a mix of two calls, which is harmless here.
#[derive(Debug, Default)]
struct Entry {
    signature: [AtomicU64; 3],
    site: AtomicPtr<Location<'static>>,
    /// The call's index, times 8; plus 4 on a device; plus its state.
    progress: AtomicU64,
}

#[derive(Debug)]
pub(crate) struct Recorder {
    /// The same on all members, and different from every other group's.
    pub(crate) id: String,
    pub(crate) name: String,
    pub(crate) members: Arc<[usize]>,
    pub(crate) failure: OnceLock<Error>,
    /// The failure as the backend told of it, before any call met it.
    pub(super) overheard: OnceLock<Error>,
    /// A failure in any group, and how many calls had begun in this one by then.
    excuse: Mutex<Option<(u64, Error)>>,
    calls: AtomicU64,
    bytes: AtomicU64,
    entries: [Entry; CALLS_KEPT as usize],
}

impl Recorder {
    pub(crate) fn new(id: String, name: String, members: Arc<[usize]>) -> Self {
        let (failure, overheard, excuse, calls, bytes) = Default::default();
        let entries = std::array::from_fn(|_| Entry::default());
        Self { id, name, members, failure, overheard, excuse, calls, bytes, entries }
    }

    pub(crate) fn calls(&self) -> u64 {
        self.calls.load(Relaxed)
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    /// Why this rank would leave the group now. A failure that it has carried on from is no reason.
    pub(crate) fn excuse(&self) -> Option<Error> {
        lock(&self.excuse).clone().filter(|(calls, _)| *calls == self.calls()).map(|(_, it)| it)
    }

    pub(super) fn offer_excuse(&self, error: &Error) {
        if self.excuse().is_none() {
            *lock(&self.excuse) = Some((self.calls(), error.clone()));
        }
    }

    #[inline]
    fn entry(&self, index: u64) -> &Entry {
        &self.entries[(index % CALLS_KEPT) as usize]
    }

    /// Notes that `ops` have started, and returns what to pass to [`end`](Self::end).
    #[inline(always)]
    pub(crate) fn begin(
        &self,
        ops: &[Op<'_>],
        sequence: u64,
        site: &'static Location<'static>,
    ) -> Range<u64> {
        let first = self.calls.fetch_add(ops.len() as u64, Relaxed);
        for (op, offset) in ops.iter().zip(0..) {
            self.bytes.fetch_add(op.input.bytes().max(op.output.bytes()) as u64, Relaxed);
            let entry = self.entry(first + offset);
            let signature = Signature::of(op, if sequence == 0 { 0 } else { sequence + offset });
            for (cell, word) in entry.signature.iter().zip(signature.to_words()) {
                cell.store(word, Relaxed);
            }
            entry.site.store(std::ptr::from_ref(site).cast_mut(), Relaxed);
            let on_device = u64::from(op.input.device != Device::Host);
            entry.progress.store((first + offset) << 3 | on_device << 2, Relaxed);
        }
        first..first + ops.len() as u64
    }

    #[inline]
    pub(crate) fn end(&self, calls: Range<u64>, outcome: &Result<()>) {
        let state = match outcome.as_ref().map_err(Error::kind) {
            Ok(()) => State::Done,
            Err(ErrorKind::Unsupported | ErrorKind::InvalidArgument) => State::Refused,
            Err(_) => State::Failed,
        };
        for index in calls {
            let progress = &self.entry(index).progress;
            let started = progress.load(Relaxed);
            if started >> 3 == index {
                progress.store(started | state as u64, Relaxed);
            }
        }
    }

    /// The calls still in the ring, oldest first.
    pub(super) fn snapshot(&self) -> Vec<CallRecord> {
        let calls = self.calls();
        let read = |index| {
            let entry = self.entry(index);
            let words = entry.signature.each_ref().map(|word| word.load(Relaxed));
            let signature = Signature::from_words(words);
            // SAFETY: the pointer is null, or was made from a `&'static Location`.
            let site = unsafe { entry.site.load(Relaxed).as_ref()? };
            let (operation, progress) = (signature.kind()?, entry.progress.load(Relaxed));
            Some(CallRecord {
                operation,
                sequence: operation.is_collective().then(|| signature.sequence()),
                dtype: signature.dtype()?,
                count: signature.count(),
                on_device: progress & 4 != 0,
                call: signature.to_string(),
                site: site.to_string(),
                state: STATES[(progress & 3) as usize],
            })
        };
        (calls.saturating_sub(CALLS_KEPT)..calls).filter_map(read).collect()
    }
}
