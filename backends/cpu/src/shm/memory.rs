//! Where one group's board lies in the endpoint's shared memory.

use std::sync::Arc;

use super::protocol::{Bell, Holders, Stamp};
use super::segment::{PAGE, Segment};

/// A slot's stamp and signature, and the cache line that they share with a tiny payload.
pub(super) const SLOT_HEADER: usize = 64;
const HOLDERS_AT: usize = size_of::<Bell>();
/// With more ranks than this, slots grow so that each rank's piece of one stays as large.
const PIECES: usize = 8;

/// A page for the bell and the holders, and then each rank's two slots, on pages of their own: a
/// page lies on the NUMA node of the rank that first writes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct BoardLayout {
    ranks: usize,
    /// Whether two ranks share two slots.
    pub(super) swap: bool,
    /// The payload of a slot.
    pub(super) slot_bytes: usize,
    slot_stride: usize,
    rank_stride: usize,
}

impl BoardLayout {
    pub(crate) fn for_whole_group(ranks: usize, chunk_bytes: usize) -> Self {
        let slot_bytes = chunk_bytes * ranks.div_ceil(PIECES).min(PIECES);
        // Every rank needs a cache line of its own in a slot.
        Self { swap: ranks == 2, ..Self::for_host(ranks, slot_bytes.max(64 * ranks)) }
    }

    /// For the ranks that a group which spans hosts has on one.
    pub(crate) fn for_host(ranks: usize, slot_bytes: usize) -> Self {
        let slot_bytes = slot_bytes.next_multiple_of(64);
        let slot_stride = (SLOT_HEADER + slot_bytes).next_multiple_of(128) | 128;
        let rank_stride = (PAGE + 2 * slot_stride).next_multiple_of(PAGE);
        Self { ranks, swap: false, slot_bytes, slot_stride, rank_stride }
    }

    fn slots(&self) -> usize {
        if self.swap { 2 } else { 2 * self.ranks }
    }

    /// The slots' headers fall in different cache sets.
    #[inline]
    fn slot_at(&self, slot: usize) -> usize {
        let rank = slot / 2;
        PAGE + rank * self.rank_stride + (rank + 1) * 256 % PAGE + slot % 2 * self.slot_stride
    }

    pub(super) fn bytes(&self) -> usize {
        PAGE + self.slots() / 2 * self.rank_stride
    }

    pub(super) fn holders<'a>(&self, segment: &'a Segment, offset: usize) -> &'a Holders {
        segment.atomic(offset + HOLDERS_AT)
    }

    /// Makes a board that nobody holds ready for its first round.
    pub(super) fn reset(&self, segment: &Segment, offset: usize, is_used: bool) {
        for slot in (0..self.slots()).filter(|_| is_used) {
            segment.atomic::<Stamp>(offset + self.slot_at(slot)).clear();
        }
        self.holders(segment, offset).hand_to(self.ranks);
    }
}

/// This rank's hold on a board.
#[derive(Debug)]
pub(crate) struct BoardMemory {
    segment: Arc<Segment>,
    offset: usize,
    pub(super) layout: BoardLayout,
    /// The group's ranks that are on it, in order, and each one's index among the peers of this host.
    pub(crate) ranks: Box<[usize]>,
    locals: Box<[usize]>,
}

impl BoardMemory {
    /// `None` if no board can lie at `offset`. The least of the `locals` has allocated it.
    pub(crate) fn new(
        segment: &Arc<Segment>,
        offset: usize,
        layout: BoardLayout,
        ranks: Box<[usize]>,
        locals: Box<[usize]>,
    ) -> Option<Self> {
        let fits = segment.has_board_at(offset, layout.bytes());
        fits.then(|| Self { segment: segment.clone(), offset, layout, ranks, locals })
    }

    /// Where ranks sleep until a round is complete.
    #[inline]
    pub(super) fn bell(&self) -> &Bell {
        self.segment.atomic(self.offset)
    }

    /// Wakes those who sleep on the board, and those who have a started call on it.
    #[inline]
    pub(crate) fn ring(&self) {
        if self.bell().ring() {
            self.locals.iter().for_each(|&local| self.segment.ring(local));
        }
    }

    #[inline]
    pub(super) fn slot_stamp(&self, slot: usize) -> &Stamp {
        self.segment.atomic(self.offset + self.layout.slot_at(slot))
    }

    #[inline]
    pub(super) fn slot(&self, slot: usize) -> *mut u8 {
        self.segment.pointer(self.offset + self.layout.slot_at(slot))
    }
}

impl Drop for BoardMemory {
    fn drop(&mut self) {
        self.layout.holders(&self.segment, self.offset).release();
        if self.locals.iter().min() == Some(&self.segment.local) {
            self.segment.retire_board(self.layout, &self.locals, self.offset);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{BoardLayout, PAGE, SLOT_HEADER};

    #[test]
    fn pieces_stay_large_and_no_page_holds_the_slots_of_two_ranks() {
        for ranks in [3, 8, 9, 64] {
            let layout = BoardLayout::for_whole_group(ranks, 128 << 10);
            assert!(layout.slot_bytes / ranks >= 16 << 10);
            let end = |slot| layout.slot_at(slot) + SLOT_HEADER + layout.slot_bytes;
            for rank in 0..ranks {
                let next =
                    if rank + 1 < ranks { layout.slot_at(2 * rank + 2) } else { layout.bytes() };
                assert!(end(2 * rank) <= layout.slot_at(2 * rank + 1));
                assert!(end(2 * rank + 1).div_ceil(PAGE) <= next / PAGE);
            }
        }
    }
}
