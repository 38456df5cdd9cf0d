//! Who may touch which bytes of shared memory, and when.
//!
//! This file holds every atomic access, and nothing else: `tests/loom.rs` compiles it against
//! loom's atomics and checks all interleavings. All zeroes is each type's initial state.

use std::time::Duration;

use super::sync::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use super::sync::{AtomicU32, AtomicU64, fence, futex_wait, futex_wake};

/// Where threads sleep until something they wait for may have happened.
///
/// A sleeper [`arm`](Self::arm)s the bell, looks once more, and then sleeps. Whoever makes
/// something happen then [`ring`](Self::ring)s, which costs no system call unless it is armed.
#[derive(Debug, Default)]
#[repr(C, align(128))]
pub(crate) struct Bell(AtomicU32);

const SLEEPER: u32 = 1;
const RELAY: u32 = 2;

impl Bell {
    pub(crate) fn arm(&self) -> u32 {
        let armed = self.0.fetch_or(SLEEPER, Relaxed) | SLEEPER;
        fence(SeqCst);
        armed
    }

    /// Like [`arm`](Self::arm), for one that sleeps elsewhere. The next ringer wakes it there.
    pub(crate) fn arm_relay(&self) {
        self.0.fetch_or(RELAY, Relaxed);
        fence(SeqCst);
    }

    pub(crate) fn sleep(&self, armed: u32, at_most: Duration) {
        futex_wait(&self.0, armed, at_most);
    }

    /// Says whether the ring must be relayed.
    #[inline(always)]
    #[must_use]
    pub(crate) fn ring(&self) -> bool {
        const BOTH: u32 = SLEEPER | RELAY;
        fence(SeqCst);
        let disarm = |word: u32| (word & BOTH != 0).then(|| (word | BOTH).wrapping_add(1));
        let Ok(armed) = self.0.fetch_update(AcqRel, Relaxed, disarm) else { return false };
        if armed & SLEEPER != 0 {
            futex_wake(&self.0);
        }
        armed & RELAY != 0
    }
}

/// How much of the room for boards has been taken.
#[derive(Debug, Default)]
pub(crate) struct Arena(AtomicU64);

impl Arena {
    /// The offset of `bytes` that nobody has had before, if `capacity` allows.
    pub(crate) fn take(&self, bytes: usize, capacity: usize) -> Option<usize> {
        let grow =
            |taken: u64| taken.checked_add(bytes as u64).filter(|&end| end <= capacity as u64);
        self.0.fetch_update(Relaxed, Relaxed, grow).ok().map(|taken| taken as usize)
    }
}

/// How many ranks may still touch a board. A paused one holds it until it resumes.
#[derive(Debug, Default)]
#[repr(C, align(128))]
pub(crate) struct Holders(AtomicU32);

impl Holders {
    /// The message that tells the ranks of the board orders this before their use of it.
    pub(crate) fn hand_to(&self, ranks: usize) {
        self.0.store(ranks as u32, Relaxed);
    }

    pub(crate) fn release(&self) {
        self.0.fetch_sub(1, Release);
    }

    pub(crate) fn is_free(&self) -> bool {
        self.0.load(Acquire) == 0
    }
}

/// The word that hands a slot or a cell from its writer to its readers.
#[derive(Debug, Default)]
#[repr(transparent)]
pub(crate) struct Stamp(AtomicU64);

impl Stamp {
    /// For a board that nobody holds.
    pub(crate) fn clear(&self) {
        self.0.store(0, Relaxed);
    }
}

/// One rank's place in the rounds that all collectives on a host are made of.
///
/// In a round every rank fills a slot, stamps it, and waits for all other stamps. Having seen
/// them, it knows that everyone is done with the round before, so two slots a rank are enough.
/// Two ranks can `swap` instead: each writes the slot it has just read, which its cache holds.
#[derive(Debug)]
pub(crate) struct Rounds {
    rank: usize,
    size: usize,
    swap: bool,
    round: u64,
    /// How many other ranks have been seen in this round.
    seen: usize,
}

impl Rounds {
    pub(crate) fn new(rank: usize, size: usize, swap: bool) -> Self {
        Self { rank, size, swap, round: 0, seen: 0 }
    }

    #[inline]
    fn slot_in(&self, rank: usize, round: u64) -> usize {
        let parity = (round & 1) as usize;
        if self.swap { rank ^ parity } else { 2 * rank + parity }
    }

    /// The slot to fill for the next round. It may be one of this round's, so read first.
    #[inline]
    pub(crate) fn next_slot(&self) -> usize {
        self.slot_in(self.rank, self.round + 1)
    }

    /// Where a rank's part of this round is. One that swaps may not read its own.
    #[inline]
    pub(crate) fn slot_of(&self, rank: usize) -> usize {
        self.slot_in(rank, self.round)
    }

    /// Begins the next round; `stamp` is that of [`next_slot`](Self::next_slot).
    #[inline]
    pub(crate) fn publish(&mut self, stamp: &Stamp) {
        (self.round, self.seen) = (self.round + 1, 0);
        stamp.0.store(self.round, Release);
    }

    /// The first rank that has not been seen in this round.
    #[inline]
    pub(crate) fn awaited(&self) -> usize {
        self.seen + usize::from(self.seen >= self.rank)
    }

    /// Whether all have published. The rank that sees so must ring the bell that all sleep on.
    #[inline]
    pub(crate) fn is_complete<'a>(&mut self, stamp_of: impl Fn(usize) -> &'a Stamp) -> bool {
        while self.seen + 1 < self.size {
            if stamp_of(self.slot_of(self.awaited())).0.load(Acquire) != self.round {
                return false;
            }
            self.seen += 1;
        }
        true
    }
}

/// This many bytes of a record fit in its cell, in one cache line with the stamp.
pub(crate) const INLINE_BYTES: usize = 56;
const LINE: usize = 64;

/// The shape of a one-way pipe: a ring of cells, one a record, and a ring for longer contents.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PipeShape {
    /// A power of two.
    pub(crate) cells: usize,
    /// A power of two, and at least 256.
    pub(crate) bulk_bytes: usize,
}

/// How far the reader of a pipe has come. The writer looks only when it seems to be out of room.
#[derive(Debug, Default)]
#[repr(C, align(128))]
pub(crate) struct Credit {
    records: AtomicU64,
    bulk: AtomicU64,
}

/// Where a record's bytes are: the first `inline` in `cell`, and `bulk` more in the bulk ring.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Record {
    pub(crate) cell: usize,
    pub(crate) inline: usize,
    pub(crate) offset: usize,
    pub(crate) bulk: usize,
    /// The writer's [`parity`](Cursor::parity) in the opposite pipe. It is only a hint.
    pub(crate) has_read: bool,
}

impl Record {
    #[inline(always)]
    pub(crate) fn len(self) -> usize {
        self.inline + self.bulk
    }
}

/// One end's position in a pipe.
#[derive(Debug)]
pub(crate) struct Cursor {
    shape: PipeShape,
    records: u64,
    bulk: u64,
    /// The reader's position as the writer last saw it, or as the reader last told it.
    known: (u64, u64),
    /// How far [`upcoming_lines`](Self::upcoming_lines) has come.
    named: u64,
}

impl Cursor {
    pub(crate) fn new(shape: PipeShape) -> Self {
        Self { shape, records: 0, bulk: 0, known: (0, 0), named: 0 }
    }

    #[inline]
    pub(crate) fn cell(&self) -> usize {
        self.records as usize & (self.shape.cells - 1)
    }

    /// Whether it has passed an odd number of records.
    #[inline]
    pub(crate) fn parity(&self) -> bool {
        self.records % 2 == 1
    }

    #[inline]
    fn bulk_offset(&self) -> usize {
        self.bulk as usize & (self.shape.bulk_bytes - 1)
    }

    #[inline(always)]
    fn record(&self, inline: usize, bulk: usize) -> Record {
        let (inline, bulk) = (inline.min(INLINE_BYTES), bulk.min(self.longest()));
        Record { cell: self.cell(), inline, offset: self.bulk_offset(), bulk, has_read: false }
    }

    /// The most that one record can hold from here. Short ones let both ends work at once.
    #[inline]
    fn longest(&self) -> usize {
        (self.shape.bulk_bytes / 4).min(32 << 10).min(self.shape.bulk_bytes - self.bulk_offset())
    }

    #[inline(always)]
    fn advance(&mut self, record: Record) {
        self.records += 1;
        self.bulk += record.bulk.next_multiple_of(LINE) as u64;
    }

    /// Room for a `head` that fits a cell and for the start of a `body`, if the pipe has any. A
    /// body that does not fit there too begins on a cache line of its own.
    #[inline(always)]
    pub(crate) fn reserve(&mut self, credit: &Credit, head: usize, body: usize) -> Option<Record> {
        let record = match head + body <= INLINE_BYTES {
            true => self.record(head + body, 0),
            false => self.record(head, body),
        };
        let fits = |(records, bulk): (u64, u64)| {
            let bulk_end = self.bulk + record.bulk as u64;
            self.records.wrapping_sub(records) < self.shape.cells as u64
                && bulk_end.wrapping_sub(bulk) <= self.shape.bulk_bytes as u64
        };
        if !fits(self.known) {
            let known = (credit.records.load(Acquire), credit.bulk.load(Acquire));
            if !fits(known) {
                return None;
            }
            self.known = known;
        }
        Some(record)
    }

    /// The offsets of the cache lines in the bulk ring that are free and that the next record
    /// may cover. Each is named once.
    #[inline]
    pub(crate) fn upcoming_lines(&mut self) -> impl Iterator<Item = usize> + use<> {
        let (ring, from) = (self.shape.bulk_bytes, self.named.max(self.bulk));
        let free_until = self.known.1.wrapping_add(ring as u64);
        self.named = (self.bulk + ring as u64 / 4).min(free_until).max(from);
        (from..self.named).step_by(LINE).map(move |position| position as usize & (ring - 1))
    }

    /// Hands a filled record to the reader, whose bell must then be rung.
    #[inline(always)]
    pub(crate) fn commit(&mut self, stamp: &Stamp, record: Record) {
        self.advance(record);
        let shape = record.bulk << 8 | record.inline << 1 | usize::from(record.has_read);
        stamp.0.store(self.records << 32 | shape as u64, Release);
    }

    /// The next record, if it has come; `stamp` is that of [`cell`](Self::cell).
    #[inline(always)]
    pub(crate) fn peek(&self, stamp: &Stamp) -> Option<Record> {
        let word = stamp.0.load(Acquire);
        // Whatever the word holds, the record stays inside its cell and the ring.
        let (inline, bulk) = (word as u8 as usize >> 1, word as u32 as usize >> 8);
        let record = || Record { has_read: word & 1 == 1, ..self.record(inline, bulk) };
        (word >> 32 == (self.records + 1) & u64::from(u32::MAX)).then(record)
    }

    /// Is done with a record, and says whether the writer's bell must be rung.
    ///
    /// Room goes back a quarter of the pipe at a time, which leaves enough for any record.
    #[inline(always)]
    pub(crate) fn release(&mut self, credit: &Credit, record: Record) -> bool {
        self.advance(record);
        let is_due = self.records - self.known.0 >= self.shape.cells as u64 / 4
            || self.bulk - self.known.1 >= self.shape.bulk_bytes as u64 / 4;
        if is_due {
            self.known = (self.records, self.bulk);
            credit.bulk.store(self.bulk, Release);
            credit.records.store(self.records, Release);
        }
        is_due
    }
}
