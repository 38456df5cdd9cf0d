//! A group's shared memory on one host, and where everything lies in it.
//!
//! Pages cost nothing until they are touched, so pipes that are never used are free.
#![allow(unsafe_code)]

use memmap2::MmapRaw;

use super::protocol::{Bell, Credit, PipeShape, Rounds, Stamp};
use crate::net::Lane;

const PAGE: usize = 4096;
/// A slot's stamp and signature, and the cache line that they share with a tiny payload.
pub(super) const SLOT_HEADER: usize = 64;
const CELL: usize = 64;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Layout {
    ranks: usize,
    /// The payload of a slot; 0 where the group has no board.
    pub(super) slot_bytes: usize,
    pub(super) pipe: PipeShape,
    slots_at: usize,
    slot_stride: usize,
    pipes_at: usize,
    pipe_stride: usize,
}

impl Layout {
    /// The layout for `ranks` ranks on a host, which are the whole group if `has_board`.
    pub(crate) fn new(ranks: usize, chunk_bytes: usize, has_board: bool) -> Self {
        // Every rank needs a cache line of its own in a slot.
        let slot_bytes =
            if has_board { chunk_bytes.max(64 * ranks).next_multiple_of(64) } else { 0 };
        let slots = if has_board { Rounds::slot_count(ranks) } else { 0 };
        // An odd number of line pairs, so that the slots' headers fall in different cache sets.
        let slot_stride = (SLOT_HEADER + slot_bytes).next_multiple_of(128) | 128;
        let share = ((2 << 20) / ranks).max(16 << 10).min(2 * chunk_bytes).max(256);
        let pipe = PipeShape { cells: 128, bulk_bytes: 1 << share.ilog2() };
        let slots_at = ((1 + ranks) * size_of::<Bell>()).next_multiple_of(PAGE);
        let pipes_at = (slots_at + slots * slot_stride).next_multiple_of(PAGE);
        let pipe_stride = size_of::<Credit>() + pipe.cells * CELL + pipe.bulk_bytes;
        Self { ranks, slot_bytes, pipe, slots_at, slot_stride, pipes_at, pipe_stride }
    }

    pub(crate) fn bytes(&self) -> usize {
        // With a board, collectives need no pipes.
        let lanes = if self.slot_bytes == 0 { 2 } else { 1 };
        self.pipes_at + lanes * self.ranks * self.ranks * self.pipe_stride
    }
}

/// One pipe's parts.
#[derive(Clone, Copy, Debug)]
pub(super) struct PipeView {
    at: usize,
}

#[derive(Debug)]
pub(crate) struct Segment {
    map: MmapRaw,
    pub(super) layout: Layout,
    /// This rank's index among those of its host.
    pub(super) local: usize,
}

impl Segment {
    pub(crate) fn new(map: MmapRaw, layout: Layout, local: usize) -> Self {
        assert!(map.len() >= layout.bytes() && local < layout.ranks);
        Self { map, layout, local }
    }

    pub(super) fn ranks(&self) -> usize {
        self.layout.ranks
    }

    #[inline]
    fn pointer(&self, offset: usize) -> *mut u8 {
        self.map.as_mut_ptr().wrapping_add(offset)
    }

    /// `T` must be made of atomics only, and `offset` be where the layout puts one.
    #[inline]
    fn atomic<T>(&self, offset: usize) -> &T {
        assert!(offset + size_of::<T>() <= self.map.len());
        // SAFETY: it lies in the mapping, the layout aligns it, any bytes are valid atomics, and
        // no rank accesses these bytes in another way.
        unsafe { &*self.pointer(offset).cast() }
    }

    /// Where ranks sleep until a round is complete.
    #[inline]
    pub(crate) fn board_bell(&self) -> &Bell {
        self.atomic(0)
    }

    /// Where the rank with index `local` sleeps until a pipe or socket of its own moves.
    #[inline]
    pub(super) fn bell_of(&self, local: usize) -> &Bell {
        self.atomic((1 + local) * size_of::<Bell>())
    }

    #[inline]
    pub(crate) fn own_bell(&self) -> &Bell {
        self.bell_of(self.local)
    }

    #[inline]
    fn slot_offset(&self, slot: usize) -> usize {
        self.layout.slots_at + slot * self.layout.slot_stride
    }

    #[inline]
    pub(super) fn slot_stamp(&self, slot: usize) -> &Stamp {
        self.atomic(self.slot_offset(slot))
    }

    #[inline]
    pub(super) fn slot(&self, slot: usize) -> *mut u8 {
        self.pointer(self.slot_offset(slot))
    }

    pub(super) fn pipe(&self, lane: Lane, from: usize, to: usize) -> PipeView {
        let Layout { ranks, pipes_at, pipe_stride, .. } = self.layout;
        let index = (usize::from(lane == Lane::Collectives) * ranks + from) * ranks + to;
        assert!(
            from < ranks && to < ranks && pipes_at + (index + 1) * pipe_stride <= self.map.len()
        );
        PipeView { at: pipes_at + index * pipe_stride }
    }

    #[inline]
    pub(super) fn credit(&self, pipe: PipeView) -> &Credit {
        self.atomic(pipe.at)
    }

    #[inline]
    pub(super) fn cell_stamp(&self, pipe: PipeView, cell: usize) -> &Stamp {
        self.atomic(pipe.at + size_of::<Credit>() + cell * CELL)
    }

    #[inline]
    pub(super) fn contents(&self, pipe: PipeView, record: super::protocol::Record) -> *mut u8 {
        let within = match record.bulk {
            None => record.cell * CELL + size_of::<Stamp>(),
            Some(offset) => self.layout.pipe.cells * CELL + offset,
        };
        self.pointer(pipe.at + size_of::<Credit>() + within)
    }
}
