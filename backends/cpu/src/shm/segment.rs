//! An endpoint's shared memory on one host: a bell for each peer, the pipes, and room for boards.
//!
//! Pages cost nothing until they are touched, so pipes and room that are never used are free.
#![allow(unsafe_code)]

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};

use dist_core::backend::fingerprint;
use dist_core::fork::lock;
use memmap2::MmapRaw;

use super::memory::BoardLayout;
use super::protocol::{Arena, Bell, Credit, PipeShape, Stamp};
use crate::sys::Doorbell;

pub(super) const PAGE: usize = 4096;
const CELL: usize = 64;
/// Room for each rank to be in about 250 groups on one host. Groups that span hosts have larger
/// boards while half of the room is free. Those that find none use the pipes.
const BOARD_BYTES_A_RANK: usize = 68 << 20;
const SPANNING_FACTOR: usize = 4;
/// How many old boards are tried before new memory is taken.
const TRIES: usize = 4;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Layout {
    ranks: usize,
    pub(super) pipe: PipeShape,
    pipes_at: usize,
    pipe_stride: usize,
    boards_at: usize,
    board_bytes: usize,
}

impl Layout {
    /// The layout for `ranks` ranks on a host, of a world that `spans_hosts` or does not.
    pub(crate) fn new(ranks: usize, chunk_bytes: usize, spans_hosts: bool) -> Self {
        let share = ((2 << 20) / ranks).max(16 << 10).min(2 * chunk_bytes).max(256);
        let pipe = PipeShape { cells: 128, bulk_bytes: 1 << share.ilog2() };
        let pipes_at = ((1 + ranks) * size_of::<Bell>()).next_multiple_of(PAGE);
        let pipe_stride = size_of::<Credit>() + pipe.cells * CELL + pipe.bulk_bytes;
        let boards_at = (pipes_at + ranks * ranks * pipe_stride).next_multiple_of(PAGE);
        let board_bytes =
            (ranks * BOARD_BYTES_A_RANK * if spans_hosts { SPANNING_FACTOR } else { 1 })
                .max(4 * BoardLayout::for_whole_group(ranks, chunk_bytes).bytes());
        Self { ranks, pipe, pipes_at, pipe_stride, boards_at, board_bytes }
    }

    pub(crate) fn bytes(&self) -> usize {
        self.boards_at + self.board_bytes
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
    /// This rank's index in `peers`.
    pub(super) local: usize,
    /// The peers of this host in order, with the names of their doorbells.
    peers: Vec<(usize, String)>,
    doorbell: Arc<Doorbell>,
    /// The boards that this rank has allocated and left, each with a checksum of who was on it.
    retired: Mutex<HashMap<BoardLayout, VecDeque<(u64, usize)>>>,
}

impl Segment {
    pub(crate) fn new(
        map: MmapRaw,
        layout: Layout,
        local: usize,
        peers: Vec<(usize, String)>,
        doorbell: Arc<Doorbell>,
    ) -> Self {
        assert!(map.len() >= layout.bytes() && local < peers.len() && peers.len() <= layout.ranks);
        Self { map, layout, local, peers, doorbell, retired: Mutex::default() }
    }

    /// The index of `peer` among those of this host, if it is one.
    pub(crate) fn local_of(&self, peer: usize) -> Option<usize> {
        self.peers.binary_search_by_key(&peer, |(peer, _)| *peer).ok()
    }

    #[inline]
    pub(super) fn pointer(&self, offset: usize) -> *mut u8 {
        self.map.as_mut_ptr().wrapping_add(offset)
    }

    /// `T` must be made of atomics only, and `offset` be where a layout puts one.
    #[inline]
    pub(super) fn atomic<T>(&self, offset: usize) -> &T {
        assert!(offset + size_of::<T>() <= self.map.len());
        // SAFETY: it lies in the mapping, the layout aligns it, any bytes are valid atomics, and
        // no rank accesses these bytes in another way.
        unsafe { &*self.pointer(offset).cast() }
    }

    #[inline]
    fn bell_of(&self, local: usize) -> &Bell {
        self.atomic((1 + local) * size_of::<Bell>())
    }

    /// Where this rank's callers sleep until a pipe or socket of its own moves.
    #[inline]
    pub(crate) fn own_bell(&self) -> &Bell {
        self.bell_of(self.local)
    }

    /// Wakes whoever waits in the rank with index `local`.
    #[inline(always)]
    pub(super) fn ring(&self, local: usize) {
        if self.bell_of(local).ring() {
            self.doorbell.ring(&self.peers[local].1);
        }
    }

    /// The offset of a board that all of `locals` hold, if there is room. Only one that `is_small`
    /// may take from the second half.
    pub(crate) fn allocate_board(
        &self,
        layout: BoardLayout,
        locals: &[usize],
        is_small: bool,
    ) -> Option<usize> {
        let (mut retired, room) = (lock(&self.retired), self.layout.board_bytes);
        let (retired, members) =
            (retired.entry(layout).or_default(), fingerprint(locals.iter().copied()));
        let mut reuse = |tries: usize, by: Option<u64>| {
            (0..tries.min(retired.len())).find_map(|_| {
                // A board that a lost rank holds for ever must not hide the others.
                let (users, offset) = retired.pop_front()?;
                let fits =
                    by.is_none_or(|by| by == users) && layout.holders(self, offset).is_free();
                retired.extend((!fits).then_some((users, offset)));
                fits.then_some((offset, true))
            })
        };
        let fresh = |room: usize| {
            let taken = self.atomic::<Arena>(0).take(layout.bytes(), room)?;
            Some((self.layout.boards_at + taken, false))
        };
        // One that the same ranks have left has its pages on their NUMA nodes.
        let (offset, is_used) = (reuse(TRIES, Some(members)).or_else(|| fresh(room / 2)))
            .or_else(|| reuse(TRIES, None))
            .or_else(|| is_small.then(|| fresh(room))?)
            .or_else(|| reuse(usize::MAX, None))?;
        layout.reset(self, offset, is_used);
        Some(offset)
    }

    pub(super) fn retire_board(&self, layout: BoardLayout, locals: &[usize], offset: usize) {
        let members = fingerprint(locals.iter().copied());
        lock(&self.retired).entry(layout).or_default().push_back((members, offset));
    }

    /// Whether a board of this length can lie at `offset`.
    pub(super) fn has_board_at(&self, offset: usize, bytes: usize) -> bool {
        let Layout { boards_at, board_bytes, .. } = self.layout;
        offset.is_multiple_of(PAGE)
            && offset
                .checked_sub(boards_at)
                .is_some_and(|at| at.saturating_add(bytes) <= board_bytes)
    }

    pub(super) fn pipe(&self, from: usize, to: usize) -> PipeView {
        let Layout { ranks, pipes_at, pipe_stride, .. } = self.layout;
        assert!(from < ranks && to < ranks);
        PipeView { at: pipes_at + (from * ranks + to) * pipe_stride }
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
    pub(super) fn cell(&self, pipe: PipeView, cell: usize) -> *mut u8 {
        self.pointer(pipe.at + size_of::<Credit>() + cell * CELL + size_of::<Stamp>())
    }

    #[inline]
    pub(super) fn bulk(&self, pipe: PipeView, offset: usize) -> *mut u8 {
        self.pointer(pipe.at + size_of::<Credit>() + self.layout.pipe.cells * CELL + offset)
    }
}
