//! All-reduce on buffers that all ranks can reach where they lie.
//!
//! Ranks write each other's buffers, and one that was paused may do so long after the owner's call
//! has timed out. So a rank whose call fails first swaps the pages for private ones. Pages that
//! also hold bytes outside the call cannot be swapped, and go through the slots.
#![allow(unsafe_code)]

use std::alloc::{Layout, handle_alloc_error};
use std::ops::{Deref, DerefMut, Range};
use std::sync::{Arc, Weak};

use dist_core::OpKind;
use dist_core::backend::{Op, SharedMemory, copy};
use memmap2::MmapRaw;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};

use super::Board;
use super::collectives::{Running, window};
use crate::config::Tuning;
use crate::reduce::{Job, Stage};
use crate::wait::Stop;

/// A piece of the result is still in the nearest cache when it is copied to the other ranks.
const PIECE: usize = 8 << 10;

/// All ranks' buffers of one allocation, `stride` apart.
#[derive(Debug)]
struct Region {
    map: MmapRaw,
    id: u64,
    /// The length of a buffer.
    len: usize,
    stride: usize,
}

/// This rank's buffer in a region.
#[derive(Debug)]
struct OwnPart {
    region: Arc<Region>,
    rank: usize,
}

/// Where the buffer of a call lies in each rank's part of a region.
struct Place {
    region: Arc<Region>,
    offset: usize,
    /// The pages of the part that hold nothing else. There is at least one.
    pages: Range<usize>,
}

impl Place {
    fn pages_in_buffer(&self, bytes: usize) -> Range<usize> {
        self.pages.start - self.offset..(self.pages.end - self.offset).min(bytes)
    }
}

/// Pages of this rank's that the others may write.
struct Exposed<'a> {
    place: &'a Place,
    rank: usize,
}

impl Drop for Exposed<'_> {
    /// The call has not ended well, so this rank gets zeroed pages that no other can reach.
    #[cold]
    fn drop(&mut self) {
        let Place { region, pages, .. } = self.place;
        let start = region.part(self.rank).wrapping_add(pages.start).cast();
        let (len, access) = (pages.len(), ProtFlags::READ | ProtFlags::WRITE);
        let kind = MapFlags::PRIVATE | MapFlags::FIXED;
        // SAFETY: the pages lie in the region's mapping, and hold only the call's own buffer.
        if unsafe { mmap_anonymous(start, len, access, kind) }.is_err() {
            // The buffer may now be unmapped, so this cannot be less than a failed allocation.
            handle_alloc_error(Layout::array::<u8>(len).unwrap_or(Layout::new::<u8>()));
        }
    }
}

fn page_size() -> usize {
    // SAFETY: this only reads a constant of the system.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

impl Region {
    fn part(&self, rank: usize) -> *mut u8 {
        self.map.as_mut_ptr().wrapping_add(rank * self.stride)
    }
}

impl Deref for OwnPart {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the part lies in the mapping, and other ranks reach a range of it only during a
        // call that borrows that range exclusively.
        unsafe { std::slice::from_raw_parts(self.region.part(self.rank), self.region.len) }
    }
}

impl DerefMut for OwnPart {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above.
        unsafe { std::slice::from_raw_parts_mut(self.region.part(self.rank), self.region.len) }
    }
}

impl SharedMemory for OwnPart {
    fn part_of(&self, rank: usize) -> Option<*mut u8> {
        let Region { map, stride, .. } = &*self.region;
        (rank < map.len() / stride).then(|| self.region.part(rank))
    }
}

#[derive(Debug, Default)]
pub(super) struct Regions {
    live: Vec<Weak<Region>>,
    /// The same on all ranks, unlike `live`.
    ever: u64,
}

impl Regions {
    /// Whether the ranks should ask each other where their buffers lie. All get the same answer.
    #[inline]
    pub(super) fn may_hold(&self, op: &Op<'_>, tuning: &Tuning) -> bool {
        self.ever > 0 && op.kind == OpKind::AllReduce && op.input.bytes() >= tuning.zero_copy_bytes
    }

    /// Where in `rank`'s part of a region `op` works in place.
    fn find(&self, op: &Op<'_>, rank: usize) -> Option<Place> {
        self.live.iter().filter_map(Weak::upgrade).find_map(|region| {
            let offset = op.input.ptr.addr().checked_sub(region.part(rank).addr())?;
            let end = Some(offset + op.input.bytes()).filter(|&end| end <= region.len)?;
            // What follows a buffer in its last page is nobody's.
            let end = if end == region.len { region.stride } else { end - end % page_size() };
            let pages = offset.next_multiple_of(page_size())..end;
            let fits = op.input.ptr == op.output.ptr && !pages.is_empty();
            fits.then_some(Place { region, offset, pages })
        })
    }
}

impl Board {
    /// The size of a mapping that holds a buffer of `len` bytes for each rank.
    pub(crate) fn region_bytes(&self, len: usize) -> usize {
        self.size() * len.next_multiple_of(page_size())
    }

    /// Makes `map`, of [`region_bytes`](Self::region_bytes), a region, and returns this rank's part.
    pub(crate) fn adopt_region(&mut self, map: MmapRaw, len: usize) -> Box<dyn SharedMemory> {
        assert_eq!(map.len(), self.region_bytes(len));
        self.regions.ever += 1;
        let region =
            Arc::new(Region { stride: map.len() / self.size(), id: self.regions.ever, len, map });
        self.regions.live.retain(|region| region.strong_count() > 0);
        self.regions.live.push(Arc::downgrade(&region));
        Box::new(OwnPart { region, rank: self.rank() })
    }
}

impl Running<'_, '_> {
    /// Runs the all-reduce if every rank passed the same range of the same region.
    pub(super) async fn reduce_where_it_lies(&mut self) -> Result<bool, Stop> {
        let rank = self.board.rank();
        let found = self.board.regions.find(self.op, rank);
        let exposed = found.as_ref().map(|place| Exposed { place, rank });
        let is_agreed = self.agree_on(found.as_ref()).await?;
        let place = found.as_ref().filter(|_| is_agreed);
        if let Some(place) = place {
            self.reduce_pages(place).await?;
        }
        std::mem::forget(exposed);
        let Some(place) = place else { return Ok(false) };
        let (buffer, width) = (self.op.output, self.op.output.dtype.size());
        let Range { start, end } = place.pages_in_buffer(buffer.bytes());
        for edge in [0..start, end..buffer.bytes()].into_iter().filter(|edge| !edge.is_empty()) {
            let part = buffer.part(edge.start / width, edge.len() / width);
            let mut op = *self.op;
            (op.input, op.output) = (part, part);
            let mut edge = Running { board: self.board, op: &op, waiter: self.waiter, ..*self };
            edge.run_cut(edge.cut()).await?;
        }
        Ok(true)
    }

    /// Whether all ranks have this place. From here on they may write its pages.
    async fn agree_on(&mut self, place: Option<&Place>) -> Result<bool, Stop> {
        type Name = [u64; 2];
        let name = place.map_or([0, 0], |place| [place.region.id, place.offset as u64]);
        // SAFETY: the outbox is this rank's, aligned, and has room for a name.
        unsafe { self.board.outbox(size_of::<Name>()).cast::<Name>().write(name) };
        self.exchange().await?;
        Ok(self.board.others().all(|rank| {
            // SAFETY: the round is complete, and that rank has written its name as above.
            unsafe { self.board.posted_by(rank, size_of::<Name>()).cast::<Name>().read() == name }
        }))
    }

    /// Each rank reduces its share of the pages, and writes the result to all buffers.
    async fn reduce_pages(&mut self, place: &Place) -> Result<(), Stop> {
        let (me, size, buffer) = (self.board.rank(), self.board.size(), self.op.output);
        let pages = place.pages_in_buffer(buffer.bytes());
        let share = pages.len().div_ceil(size).next_multiple_of(128);
        let mine = window(pages, me * share, share);
        for start in mine.clone().step_by(PIECE) {
            let len = PIECE.min(mine.end - start);
            let of = |rank: usize| place.region.part(rank).wrapping_add(place.offset + start);
            for (rank, source) in self.board.sources.iter_mut().enumerate() {
                *source = of(rank);
            }
            let mut others = self.board.others().map(of);
            let (sources, count) = (&self.board.sources, len / buffer.dtype.size());
            // SAFETY: every part has this range, and until the next round only this rank uses it.
            unsafe {
                let job = Job { sources, result: of(me), copy: others.next(), count };
                self.reducer.run(job, Stage::ONLY);
                others.for_each(|to| copy(of(me), to, len));
            }
        }
        self.exchange().await
    }
}
