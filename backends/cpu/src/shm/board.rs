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
        let offset = if span <= SLOT_HEADER - INLINE_AT { INLINE_AT } else { SLOT_HEADER };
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
    /// A rank that `is_early` would only take the stamp's cache line from one that is still writing.
    #[inline(always)]
    pub(crate) async fn exchange(
        &mut self,
        call: Signature,
        is_early: bool,
        waiter: &mut Waiter<'_>,
    ) -> Result<(), Stop> {
        let (memory, slot) = (&*self.memory, self.rounds.next_slot());
        // SAFETY: the slot is this rank's until it is published, and the words are aligned.
        unsafe { memory.slot(slot).add(SIGNATURE_AT).cast::<Words>().write(call.to_words()) };
        self.rounds.publish(memory.slot_stamp(slot));
        let (rounds, group) = (&mut self.rounds, waiter.group);
        if !waiter.glance(is_early, || rounds.is_complete(|slot| memory.slot_stamp(slot))) {
            let is_done = |look, is_late| {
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
            };
            waiter.on_board(memory.bell(), is_done).await?;
        }
        memory.ring();
        for rank in self.others() {
            let slot = memory.slot(self.rounds.slot_of(rank));
            // SAFETY: the round is complete, so nobody writes the others' slots.
            let theirs =
                Signature::from_words(unsafe { slot.add(SIGNATURE_AT).cast::<Words>().read() });
            if theirs != call {
                return Err(Stop::differs(memory.ranks[rank], theirs));
            }
        }
        Ok(())
    }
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
