//! A group's last calls, and older ones that are still pending.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64};

use super::Site;
use super::clock::{Clock, ticks};
use super::record::{CallRecord, State};
use crate::backend::{Op, Signature};
use crate::{Device, Error, OpKind, lock};

/// An entry's progress is the call's index above these bits, and its state in the lowest two.
const INDEX_SHIFT: u32 = 5;
const STATE: u64 = 3;
const ON_DEVICE: u64 = 4;
const IN_BACKGROUND: u64 = 8;
const IS_ENDLESS: u64 = 16;
/// The progress of an entry that holds no call: done, with an index that none has.
const UNUSED: u64 = !0 << INDEX_SHIFT | State::Done as u64;
const STATES: [State; 4] = [State::Started, State::Done, State::Failed, State::Refused];

/// How a call was made.
#[derive(Clone, Copy)]
pub(crate) struct Origin {
    pub(crate) site: Site,
    /// Whether the program goes on meanwhile, unless it waits for the call.
    pub(crate) in_background: bool,
    /// Whether it has no deadline.
    pub(crate) is_endless: bool,
}

/// A reader that races with a writer may see a mix of two calls, which is harmless here.
#[derive(Debug, Default)]
#[repr(align(64))]
struct Entry {
    signature: [AtomicU64; 3],
    site: AtomicPtr<()>,
    progress: AtomicU64,
    start: AtomicU64,
    end: AtomicU64,
    is_awaited: AtomicBool,
}

/// An entry's values.
#[derive(Clone, Copy, Debug)]
pub(super) struct Noted {
    pub(super) signature: Signature,
    pub(super) site: Site,
    progress: u64,
    pub(super) start: u64,
    end: u64,
    is_awaited: bool,
}

impl Entry {
    fn read(&self) -> Option<Noted> {
        let signature = Signature::from_words(self.signature.each_ref().map(|it| it.load(Relaxed)));
        // SAFETY: the pointer is null, or was made from a `Site`.
        let site = unsafe { Site::from_ptr(self.site.load(Acquire))? };
        let [progress, start, end] =
            [&self.progress, &self.start, &self.end].map(|it| it.load(Relaxed));
        let is_awaited = self.is_awaited.load(Relaxed);
        Some(Noted { signature, site, progress, start, end: end.max(start), is_awaited })
            .filter(|_| progress != UNUSED)
    }
}

impl Noted {
    fn state(&self) -> State {
        STATES[(self.progress & STATE) as usize]
    }

    pub(super) fn is_pending(&self) -> bool {
        self.state() == State::Started
    }

    pub(super) fn is_unfinished(&self) -> bool {
        matches!(self.state(), State::Started | State::Failed)
    }

    pub(super) fn is_on_device(&self) -> bool {
        self.progress & ON_DEVICE != 0
    }

    /// Whether the program waits for it, and not for ever by its own wish.
    pub(super) fn can_be_overdue(&self, all_awaited: bool) -> bool {
        let is_waited_for = self.progress & IN_BACKGROUND == 0 || self.is_awaited || all_awaited;
        self.is_pending() && is_waited_for && self.progress & IS_ENDLESS == 0
    }

    pub(super) fn record(&self, clock: &Clock, all_awaited: bool) -> Option<CallRecord> {
        let Self { signature, site, progress, .. } = *self;
        let (operation, in_background) = (signature.kind()?, progress & IN_BACKGROUND != 0);
        let is_message = matches!(operation, OpKind::Send | OpKind::Recv);
        Some(CallRecord {
            operation,
            sequence: operation.is_collective().then(|| signature.sequence()),
            dtype: signature.dtype()?,
            count: signature.count(),
            on_device: self.is_on_device(),
            call: signature.to_string(),
            site: site.to_string(),
            state: self.state(),
            peer: signature.peer().filter(|_| is_message),
            tag: is_message.then(|| signature.tag()),
            start: Some(clock.unix_nanos(self.start)),
            end: (!self.is_pending()).then(|| clock.unix_nanos(self.end)),
            in_background,
            awaited: in_background && self.is_unfinished() && (self.is_awaited || all_awaited),
            endless: self.is_pending() && progress & IS_ENDLESS != 0,
        })
    }
}

/// Collectives begin one at a time, so these have one writer.
#[derive(Debug, Default)]
struct Collectives {
    /// The number of the last that has begun.
    last: AtomicU64,
    bytes: AtomicU64,
}

#[derive(Debug)]
pub(crate) struct Ring {
    calls: AtomicU64,
    message_bytes: AtomicU64,
    /// On the host and on the device.
    collectives: [Collectives; 2],
    /// As many as a power of two.
    entries: Box<[Entry]>,
    /// The calls that were pending when the ring came round to them, by index.
    overtaken: Mutex<BTreeMap<u64, Noted>>,
}

impl Ring {
    pub(super) fn new(length: usize) -> Self {
        let (calls, message_bytes, collectives, overtaken) = Default::default();
        let unused = |_| Entry { progress: UNUSED.into(), ..Entry::default() };
        let entries = (0..length.next_power_of_two()).map(unused).collect();
        Self { calls, message_bytes, collectives, entries, overtaken }
    }

    pub(crate) fn calls(&self) -> u64 {
        self.calls.load(Relaxed)
    }

    pub(super) fn bytes(&self) -> u64 {
        let of_collectives = self.collectives.iter().map(|it| it.bytes.load(Relaxed));
        of_collectives.fold(self.message_bytes.load(Relaxed), u64::wrapping_add)
    }

    pub(super) fn collectives(&self) -> [u64; 2] {
        self.collectives.each_ref().map(|it| it.last.load(Relaxed))
    }

    #[inline]
    fn entry(&self, index: u64) -> &Entry {
        &self.entries[index as usize & (self.entries.len() - 1)]
    }

    /// Notes that `ops` have started, and returns what to pass to [`end`](Self::end).
    #[inline(always)]
    pub(crate) fn begin(&self, ops: &[Op<'_>], sequence: u64, origin: Origin) -> Range<u64> {
        self.note(ops, sequence, origin, State::Started)
    }

    /// Notes a call that took no time.
    #[inline(always)]
    pub(crate) fn note_done(&self, op: &Op<'_>, sequence: u64, origin: Origin) {
        self.note(std::slice::from_ref(op), sequence, origin, State::Done);
    }

    #[inline(always)]
    fn note(&self, ops: &[Op<'_>], sequence: u64, origin: Origin, state: State) -> Range<u64> {
        let (first, now) = (self.calls.fetch_add(ops.len() as u64, Relaxed), ticks());
        let flag = |flag, is_set| if is_set { flag } else { 0 };
        let flags = flag(IN_BACKGROUND, origin.in_background) | flag(IS_ENDLESS, origin.is_endless);
        for (op, offset) in ops.iter().zip(0..) {
            let bytes = op.input.bytes().max(op.output.bytes()) as u64;
            let (entry, on_device) = (self.entry(first + offset), op.input.device != Device::Host);
            if entry.progress.load(Relaxed) & STATE == State::Started as u64 {
                self.overtake(entry);
            }
            let signature = Signature::of(op, if sequence == 0 { 0 } else { sequence + offset });
            if sequence == 0 {
                self.message_bytes.fetch_add(bytes, Relaxed);
            } else {
                let Collectives { last, bytes: total } = &self.collectives[usize::from(on_device)];
                last.store(sequence + offset, Relaxed);
                total.store(total.load(Relaxed).wrapping_add(bytes), Relaxed);
            }
            for (cell, word) in entry.signature.iter().zip(signature.to_words()) {
                cell.store(word, Relaxed);
            }
            entry.site.store(origin.site.as_ptr(), Release);
            entry.start.store(now, Relaxed);
            entry.is_awaited.store(false, Relaxed);
            let progress = (first + offset) << INDEX_SHIFT | flag(ON_DEVICE, on_device) | flags;
            entry.progress.store(progress | state as u64, Relaxed);
        }
        first..first + ops.len() as u64
    }

    /// Moves a pending call out of the ring, unless it ends first.
    #[cold]
    fn overtake(&self, entry: &Entry) {
        let mut overtaken = lock(&self.overtaken);
        if let Some(noted) = entry.read().filter(Noted::is_pending)
            && entry.progress.compare_exchange(noted.progress, UNUSED, Relaxed, Relaxed).is_ok()
        {
            overtaken.insert(noted.progress >> INDEX_SHIFT, noted);
        }
    }

    /// Notes whether the program waits for these started `calls`.
    #[inline]
    pub(crate) fn set_awaited(&self, calls: Range<u64>, is_awaited: bool) {
        for index in calls {
            let entry = self.entry(index);
            match entry.progress.load(Relaxed) >> INDEX_SHIFT == index {
                true => entry.is_awaited.store(is_awaited, Relaxed),
                false => self.set_overtaken_awaited(index, is_awaited),
            }
        }
    }

    #[cold]
    fn set_overtaken_awaited(&self, index: u64, is_awaited: bool) {
        lock(&self.overtaken).entry(index).and_modify(|noted| noted.is_awaited = is_awaited);
    }

    #[inline]
    pub(crate) fn end(&self, calls: Range<u64>, error: Option<&Error>) {
        let state = match error {
            None => State::Done,
            Some(error) if error.is_refusal() => State::Refused,
            Some(_) => State::Failed,
        };
        let now = ticks();
        for index in calls {
            let end = |it: u64| (it >> INDEX_SHIFT == index).then_some(it | state as u64);
            let entry = self.entry(index);
            match entry.progress.fetch_update(Relaxed, Relaxed, end) {
                Ok(_) => entry.end.store(now, Relaxed),
                Err(_) => self.end_overtaken(index, state, now),
            }
        }
    }

    /// A failed call stays, since it is the group's last word.
    #[cold]
    fn end_overtaken(&self, index: u64, state: State, now: u64) {
        let mut overtaken = lock(&self.overtaken);
        match overtaken.get_mut(&index) {
            Some(noted) if state == State::Failed => {
                (noted.progress, noted.end) = (noted.progress | state as u64, now);
            }
            _ => _ = overtaken.remove(&index),
        }
    }

    /// Oldest first.
    pub(super) fn read(&self) -> Vec<Noted> {
        let (overtaken, calls) = (lock(&self.overtaken), self.calls());
        let kept = calls.saturating_sub(self.entries.len() as u64)..calls;
        overtaken.values().copied().chain(kept.filter_map(|it| self.entry(it).read())).collect()
    }
}
