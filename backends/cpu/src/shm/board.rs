//! The slots that the ranks of one host post to, a round at a time.
#![allow(unsafe_code)]

use std::sync::Arc;

use dist_core::backend::Signature;

use super::protocol::{Rounds, Stamp};
use super::segment::{SLOT_HEADER, Segment};
use super::zero_copy::Regions;
use crate::config::Tuning;
use crate::wait::{Poll, Stop, Waiter};

type Words = [u64; 3];
const SIGNATURE_AT: usize = size_of::<Stamp>();
const INLINE_AT: usize = SIGNATURE_AT + size_of::<Words>();

#[derive(Debug)]
pub(crate) struct Board {
    pub(super) segment: Arc<Segment>,
    pub(super) tuning: Tuning,
    pub(super) regions: Regions,
    rounds: Rounds,
    /// Room for a reduction's sources, so that no call allocates.
    pub(super) sources: Vec<*const u8>,
}

// SAFETY: the pointers in `sources` are only used during the call that stores them.
unsafe impl Send for Board {}

impl Board {
    /// This rank's end of the board. There must be only one.
    pub(crate) fn new(segment: Arc<Segment>, tuning: Tuning) -> Self {
        let (rank, size) = (segment.local, segment.ranks());
        let (rounds, sources) = (Rounds::new(rank, size), vec![std::ptr::null(); size]);
        Self { segment, tuning, regions: Regions::default(), rounds, sources }
    }

    #[inline]
    pub(super) fn rank(&self) -> usize {
        self.segment.local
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
    pub(super) fn capacity(&self) -> usize {
        self.segment.layout.slot_bytes
    }

    /// A payload of up to `span` bytes shares the stamp's cache line if it fits there.
    #[inline]
    fn payload(&self, slot: usize, span: usize) -> *mut u8 {
        let offset = if span <= SLOT_HEADER - INLINE_AT { INLINE_AT } else { SLOT_HEADER };
        self.segment.slot(slot).wrapping_add(offset)
    }

    /// Where to put the next round's payload. Writing there may overwrite the same bytes of what
    /// [`posted_by`](Self::posted_by) shows. All ranks must name the same `span`.
    #[inline]
    pub(super) fn outbox(&self, span: usize) -> *mut u8 {
        self.payload(self.rounds.next_slot(), span)
    }

    /// What another rank posted in the last round.
    #[inline]
    pub(super) fn posted_by(&self, rank: usize, span: usize) -> *const u8 {
        self.payload(self.rounds.slot_of(rank), span)
    }

    /// Posts the outbox, waits for all others' posts, and checks that they are of the same call.
    #[inline]
    pub(crate) fn exchange(
        &mut self,
        call: Signature,
        waiter: &mut Waiter<'_>,
    ) -> Result<(), Stop> {
        let (segment, slot) = (&*self.segment, self.rounds.next_slot());
        // SAFETY: the slot is this rank's until it is published, and the words are aligned.
        unsafe { segment.slot(slot).add(SIGNATURE_AT).cast::<Words>().write(call.to_words()) };
        self.rounds.publish(segment.slot_stamp(slot));
        let (rounds, control) = (&mut self.rounds, waiter.control);
        let mut is_complete = || rounds.is_complete(|slot| segment.slot_stamp(slot));
        if waiter.glance(|| is_complete().then_some(())).is_none() {
            waiter.until(segment.board_bell(), |drowsy| {
                let gone = drowsy.then(|| control.left_before(call.sequence())).flatten();
                if is_complete() {
                    return Ok(Poll::Done);
                }
                gone.map_or(Ok(Poll::Stuck), |error| Err(Stop::Failed(error)))
            })?;
        }
        segment.board_bell().ring();
        for rank in self.others() {
            let slot = segment.slot(self.rounds.slot_of(rank));
            // SAFETY: the round is complete, so nobody writes the others' slots.
            let theirs =
                Signature::from_words(unsafe { slot.add(SIGNATURE_AT).cast::<Words>().read() });
            if theirs != call {
                return Err(Stop::differs(rank, theirs));
            }
        }
        Ok(())
    }
}
