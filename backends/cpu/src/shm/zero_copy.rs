//! All-reduce on buffers that all ranks can read where they lie.
//!
//! A rank only ever writes its own buffer. If it wrote the others', a rank that had been paused
//! could change a buffer whose call has long since timed out.
#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Weak};

use dist_core::OpKind;
use dist_core::backend::{Op, SharedMemory};
use memmap2::MmapRaw;

use super::Board;
use super::collectives::{Running, take, window};
use crate::config::Tuning;
use crate::reduce::{Job, Stage};
use crate::wait::{Poll, Stop};

/// All ranks' buffers of one allocation, `stride` apart.
#[derive(Debug)]
struct Region {
    map: MmapRaw,
    id: u64,
    stride: usize,
}

/// This rank's buffer in a region.
#[derive(Debug)]
struct OwnPart {
    region: Arc<Region>,
    rank: usize,
    len: usize,
}

impl Region {
    fn part(&self, rank: usize) -> *mut u8 {
        self.map.as_mut_ptr().wrapping_add(rank * self.stride)
    }
}

impl Deref for OwnPart {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the part lies in the mapping, and no other rank writes it.
        unsafe { std::slice::from_raw_parts(self.region.part(self.rank), self.len) }
    }
}

impl DerefMut for OwnPart {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above. Others read it only during a call that borrows it, or else throw
        // away what they read.
        unsafe { std::slice::from_raw_parts_mut(self.region.part(self.rank), self.len) }
    }
}

impl SharedMemory for OwnPart {}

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

    /// The region in which `op` works in place, and the offset into `rank`'s part.
    fn find(&self, op: &Op<'_>, rank: usize) -> Option<(Arc<Region>, usize)> {
        self.live.iter().filter_map(Weak::upgrade).find_map(|region| {
            let offset = op.input.ptr.addr().checked_sub(region.part(rank).addr())?;
            let inside = offset + op.input.bytes() <= region.stride;
            (inside && op.input.ptr == op.output.ptr).then_some((region, offset))
        })
    }
}

impl Board {
    /// The size of a mapping that holds a buffer of `len` bytes for each rank.
    pub(crate) fn region_bytes(&self, len: usize) -> usize {
        self.size() * len.next_multiple_of(4096)
    }

    /// Makes `map`, of [`region_bytes`](Self::region_bytes), a region, and returns this rank's part.
    pub(crate) fn adopt_region(&mut self, map: MmapRaw, len: usize) -> Box<dyn SharedMemory> {
        assert_eq!(map.len(), self.region_bytes(len));
        self.regions.ever += 1;
        let region =
            Arc::new(Region { stride: map.len() / self.size(), id: self.regions.ever, map });
        self.regions.live.retain(|region| region.strong_count() > 0);
        self.regions.live.push(Arc::downgrade(&region));
        Box::new(OwnPart { region, rank: self.rank(), len })
    }
}

impl Running<'_, '_> {
    /// Runs the all-reduce if every rank passed the same range of the same region.
    pub(super) fn reduce_where_it_lies(&mut self) -> Result<bool, Stop> {
        let outcome = self.agree_on_region().and_then(|found| match found {
            Some((region, offset)) => self.reduce_in(&region, offset).map(|()| true),
            None => Ok(false),
        });
        outcome.inspect_err(|_| self.board.segment.withdrawal().announce())
    }

    fn agree_on_region(&mut self) -> Result<Option<(Arc<Region>, usize)>, Stop> {
        type Place = [u64; 2];
        let found = self.board.regions.find(self.op, self.board.rank());
        let place = found.as_ref().map_or([0, 0], |(region, offset)| [region.id, *offset as u64]);
        // SAFETY: the outbox is this rank's, aligned, and has room for a place.
        unsafe { self.board.outbox(size_of::<Place>()).cast::<Place>().write(place) };
        self.exchange()?;
        let agreed = self.board.others().all(|rank| {
            // SAFETY: the round is complete, and that rank has written its place as above.
            unsafe {
                self.board.posted_by(rank, size_of::<Place>()).cast::<Place>().read() == place
            }
        });
        Ok(found.filter(|_| agreed))
    }

    /// In each round a rank reduces its part of one chunk, and fetches the rest of the one before.
    fn reduce_in(&mut self, region: &Region, offset: usize) -> Result<(), Stop> {
        let (me, size, buffer) = (self.board.rank(), self.board.size(), self.op.output);
        let bytes = buffer.bytes();
        let stride = self.board.capacity().min(bytes.div_ceil(size).next_multiple_of(64)).max(64);
        let part =
            |chunk: usize, rank: usize| window(0..bytes, (chunk * size + rank) * stride, stride);
        let of = |rank: usize, at: usize| region.part(rank).wrapping_add(offset + at);
        for chunk in 0..=bytes.div_ceil(size * stride) {
            let mine = part(chunk, me);
            for (rank, source) in self.board.sources.iter_mut().enumerate() {
                *source = of(rank, mine.start);
            }
            let (result, count) = (of(me, mine.start), mine.len() / buffer.dtype.size());
            let job = Job { sources: &self.board.sources, result, copy: None, count };
            // SAFETY: every part has this range, and until the next round no rank writes it but
            // this one, in its own buffer.
            unsafe { self.reducer.run(job, Stage::ONLY) };
            for rank in self.board.others().filter(|_| chunk > 0) {
                let theirs = part(chunk - 1, rank);
                // SAFETY: in the last round, `rank` finished this range, and its reads of ours.
                unsafe { take(of(rank, theirs.start), buffer, theirs) };
            }
            self.exchange()?;
        }
        if self.board.segment.withdrawal().has_happened() {
            // The rank that gave up is about to say why.
            self.waiter.until(self.board.segment.board_bell(), |_| Ok(Poll::Stuck))?;
        }
        Ok(())
    }
}
