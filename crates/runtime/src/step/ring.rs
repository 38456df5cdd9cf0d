//! Shared memory that a host's first rank writes and all its others read.
//!
//! Both ends work out where a piece lies from the lengths of those before it. The writer tells of
//! each piece in a message, and readers acknowledge each quarter of the ring in one. Those messages
//! order all access to the memory.
#![allow(unsafe_code)]

use dist_core::backend::copy;
use dist_core::{Group, Result, SharedBuffer};

use super::DOWN;

/// How far a reader can fall behind before the writer waits for it.
const BACKLOG_BYTES: usize = 16 << 20;
/// Readers copy one piece while the next is written.
pub(super) const PIECE: usize = 256 << 10;
const CACHE_LINE: usize = 64;
const WRITER: usize = 0;

/// The buffers of all ranks of a host, one after the other.
pub(super) struct Ring {
    /// Apart from the queue's, which must not fail when an acknowledgement finds the writer gone.
    group: Group,
    /// Never used as a slice.
    memory: SharedBuffer<u8>,
    segment: u64,
    /// How many bytes have passed, gaps included.
    position: u64,
}

impl Ring {
    /// `None` on all ranks of `group` if they share no memory.
    pub(super) fn open(group: Group) -> Result<Option<Self>> {
        // A quarter may be read but not yet acknowledged.
        let segment = (BACKLOG_BYTES / 3 * 4).div_ceil(group.size()).next_multiple_of(PIECE);
        let memory = group.alloc_shared(segment)?;
        let is_mapped = memory.part_of(WRITER).is_some();
        Ok(is_mapped.then_some(Self { group, memory, segment: segment as u64, position: 0 }))
    }

    fn quarter(&self) -> u64 {
        self.segment * self.group.size() as u64 / 4
    }

    /// Where the next piece lies, which has `length` bytes. It is within one rank's buffer.
    fn advance(&mut self, length: usize) -> *mut u8 {
        assert!(length <= PIECE);
        if self.position % self.segment + length as u64 > self.segment {
            self.position = self.position.next_multiple_of(self.segment);
        }
        let (start, size) = (self.position, self.group.size() as u64);
        self.position += length.next_multiple_of(CACHE_LINE) as u64;
        let buffer = self.memory.part_of((start / self.segment % size) as usize);
        buffer.expect("all are mapped").wrapping_add((start % self.segment) as usize)
    }
}

pub(super) struct Writer {
    ring: Ring,
    /// How many quarters all have read.
    acknowledged: u64,
}

impl Writer {
    pub(super) fn new(ring: Ring) -> Self {
        Self { ring, acknowledged: 0 }
    }

    /// Waits for the slowest reader if the ring is full. Do not call it again after an error.
    pub(super) fn write(&mut self, piece: &[u8]) -> Result<()> {
        let place = self.ring.advance(piece.len());
        self.await_quarters(self.ring.position.div_ceil(self.ring.quarter()).saturating_sub(4))?;
        // SAFETY: the place has room, all have read what it held, and none is told of it yet.
        unsafe { copy(piece.as_ptr(), place, piece.len()) };
        Ok(())
    }

    /// Takes all acknowledgements that are to come, so that none finds this rank gone.
    pub(super) fn flush(&mut self) -> Result<()> {
        self.await_quarters(self.ring.position / self.ring.quarter())
    }

    fn await_quarters(&mut self, count: u64) -> Result<()> {
        let group = &self.ring.group;
        while self.acknowledged < count {
            (1..group.size()).try_for_each(|rank| group.recv(&mut [0_u8], rank, DOWN))?;
            self.acknowledged += 1;
        }
        Ok(())
    }
}

pub(super) struct Reader(pub(super) Ring);

impl Reader {
    /// Reads the next piece, once the writer has told of it.
    pub(super) fn read(&mut self, piece: &mut [u8]) {
        let (before, quarter) = (self.0.position, self.0.quarter());
        // SAFETY: the piece is that long, and stays as it is until it is acknowledged.
        unsafe { copy(self.0.advance(piece.len()), piece.as_mut_ptr(), piece.len()) };
        for _ in before / quarter..self.0.position / quarter {
            // A writer that has left has written all that it will.
            _ = self.0.group.send(&[0_u8], WRITER, DOWN);
        }
    }
}
