//! The slots that the ranks of one host post to, a round at a time.
#![allow(unsafe_code)]

use std::sync::Arc;

use dist_core::backend::Signature;

use super::memory::{BoardMemory, SLOT_HEADER};
use super::protocol::{Rounds, Stamp};
use super::zero_copy::Regions;
use crate::collectives::Waiter;
use crate::config::Tuning;
use crate::group::Group;
use crate::wait::{Look, Stop};

type Words = [u64; 3];
const SIGNATURE_AT: usize = size_of::<Stamp>();
const INLINE_AT: usize = SIGNATURE_AT + size_of::<Words>();
const INLINE_BYTES: usize = SLOT_HEADER - INLINE_AT;
/// Of two ranks, each fetches a post of up to this size with its stamp, which saves a crossing.
const PREFETCH_BYTES: usize = 1 << 10;

#[derive(Debug)]
pub(crate) struct Board {
    memory: Arc<BoardMemory>,
    rank: usize,
    pub(super) tuning: Tuning,
    pub(super) regions: Regions,
    rounds: Rounds,
    /// Room for a reduction's sources, so that no call allocates.
    pub(super) sources: Vec<*const u8>,
}

// SAFETY: the pointers in `sources` are only used during the call that stores them.
unsafe impl Send for Board {}

impl Board {
    /// The end of the group's `rank`. There must be only one. From here on, ranks are the board's.
    pub(crate) fn new(memory: Arc<BoardMemory>, rank: usize, tuning: Tuning) -> Self {
        let (size, rank) = (memory.ranks.len(), memory.ranks.partition_point(|&it| it < rank));
        let (rounds, sources) =
            (Rounds::new(rank, size, memory.layout.swap), vec![std::ptr::null(); size]);
        Self { memory, rank, tuning, regions: Regions::default(), rounds, sources }
    }

    #[inline]
    pub(super) fn rank(&self) -> usize {
        self.rank
    }

    #[inline]
    pub(super) fn size(&self) -> usize {
        self.sources.len()
    }

    #[inline]
    pub(super) fn others(&self) -> impl Iterator<Item = usize> + use<> {
        // Each rank starts with its successor, so that they do not all read one slot at once.
        (self.rank() + 1..self.size()).chain(0..self.rank())
    }

    /// The most that a rank can post in one round.
    #[inline]
    pub(crate) fn capacity(&self) -> usize {
        self.memory.layout.slot_bytes
    }

    /// A payload of up to `span` bytes shares the stamp's cache line if it fits there.
    #[inline]
    fn payload(&self, slot: usize, span: usize) -> *mut u8 {
        let offset = if span <= INLINE_BYTES { INLINE_AT } else { SLOT_HEADER };
        self.memory.slot(slot).wrapping_add(offset)
    }

    /// Where to put the next round's payload. Writing there may overwrite the same bytes of what
    /// [`posted_by`](Self::posted_by) shows. All ranks must name the same `span`.
    #[inline]
    pub(crate) fn outbox(&self, span: usize) -> *mut u8 {
        self.payload(self.rounds.next_slot(), span)
    }

    /// What a rank posted in the last round.
    #[inline]
    pub(crate) fn posted_by(&self, rank: usize, span: usize) -> *const u8 {
        self.payload(self.rounds.slot_of(rank), span)
    }

    /// Posts the outbox, waits for all others' posts, and checks that they are of the same call.
    pub(crate) async fn exchange(
        &mut self,
        call: Signature,
        waiter: &mut Waiter<'_>,
    ) -> Result<(), Stop> {
        if !self.post(call, 0, waiter) {
            let is_done = Self::is_done(&self.memory, &mut self.rounds, waiter.group, call);
            waiter.on_board(self.memory.bell(), is_done).await?;
        }
        self.end_round(call)
    }

    /// [`exchange`](Self::exchange) of `span` bytes, for a waiter that blocks.
    #[inline(always)]
    pub(super) fn exchange_blocking(
        &mut self,
        call: Signature,
        span: usize,
        waiter: &mut Waiter<'_>,
    ) -> Result<(), Stop> {
        if !self.post(call, span, waiter) {
            self.block_on_round(call, waiter)?;
        }
        self.end_round(call)
    }

    /// Says whether the others have posted within a moment, too.
    #[inline(always)]
    fn post(&mut self, call: Signature, span: usize, waiter: &Waiter<'_>) -> bool {
        let (memory, slot) = (&*self.memory, self.rounds.next_slot());
        // SAFETY: the slot is this rank's until it is published, and the words are aligned.
        unsafe { memory.slot(slot).add(SIGNATURE_AT).cast::<Words>().write(call.to_words()) };
        self.rounds.publish(memory.slot_stamp(slot));
        let is_long = span > INLINE_BYTES;
        let is_prefetched = is_long && span <= PREFETCH_BYTES && memory.layout.swap;
        let stamp_of = |slot| {
            for line in (0..if is_prefetched { span } else { 0 }).step_by(64) {
                prefetch(memory.slot(slot).wrapping_add(SLOT_HEADER + line));
            }
            memory.slot_stamp(slot)
        };
        // An early look would only take the lines from a rank that is still writing them.
        waiter.glance(is_long, || self.rounds.is_complete(stamp_of))
    }

    #[inline(never)]
    fn block_on_round(&mut self, call: Signature, waiter: &mut Waiter<'_>) -> Result<(), Stop> {
        let is_done = Self::is_done(&self.memory, &mut self.rounds, waiter.group, call);
        waiter.block_on_board(self.memory.bell(), is_done)
    }

    /// One look at the round of `call`, which fails if that will never be complete.
    #[inline(always)]
    fn is_done(
        memory: &BoardMemory,
        rounds: &mut Rounds,
        group: &Group,
        call: Signature,
    ) -> impl FnMut(Look, bool) -> Result<bool, Stop> {
        move |look, is_late| {
            while !rounds.is_complete(|slot| memory.slot_stamp(slot)) {
                let awaited = rounds.awaited();
                let trouble = (look >= Look::Check)
                    .then(|| trouble(group, call, (&memory.ranks, awaited), is_late));
                let Some(error) = trouble.flatten() else { return Ok(false) };
                // What it did before it failed or left must get its chance.
                if !rounds.is_complete(|slot| memory.slot_stamp(slot))
                    && rounds.awaited() == awaited
                {
                    return Err(Stop::Failed(error));
                }
            }
            Ok(true)
        }
    }

    #[inline(always)]
    fn end_round(&self, call: Signature) -> Result<(), Stop> {
        self.memory.ring();
        for rank in self.others() {
            let slot = self.memory.slot(self.rounds.slot_of(rank));
            // SAFETY: the round is complete, so nobody writes the others' slots.
            let theirs =
                Signature::from_words(unsafe { slot.add(SIGNATURE_AT).cast::<Words>().read() });
            if theirs != call {
                return Err(Stop::differs(self.memory.ranks[rank], theirs));
            }
        }
        Ok(())
    }
}

#[inline(always)]
fn prefetch(line: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch is a hint, and reads nothing that the program sees.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(line.cast());
    }
    let _ = line;
}

/// Why a round of `call` that waits for the `awaited`th of `ranks` will never be complete, if that is known.
#[cold]
fn trouble(
    group: &Group,
    call: Signature,
    (ranks, awaited): (&[usize], usize),
    is_late: bool,
) -> Option<dist_core::Error> {
    let (id, peer) = (group.id, group.members.peers[ranks[awaited]]);
    let is_partial = ranks.len() < group.members.size();
    group.endpoint.act_within(|state| {
        if is_late {
            // Were all to watch the awaited rank, a slow one would get a link from each.
            group.members.neighbours().for_each(|peer| state.protocol.watch(id, peer));
            // But its neighbours may all be on other hosts, where they wait for messages.
            if is_partial {
                state.protocol.watch(id, peer);
            }
        }
        let has_left =
            || state.protocol.has_left(id, peer).then(|| state.protocol.missed(id, peer));
        group.obstacle(state, call.sequence()).or_else(has_left)
    })
}
