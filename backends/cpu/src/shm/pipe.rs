//! A two-way byte stream between two ranks of a host, which never blocks.
#![allow(unsafe_code)]

use std::sync::Arc;

use super::protocol::{Cursor, Record};
use super::segment::{PipeView, Segment};
use crate::net::Lane;

#[derive(Debug)]
pub(crate) struct Pipe {
    segment: Arc<Segment>,
    peer: usize,
    outward: PipeView,
    inward: PipeView,
    writer: Cursor,
    reader: Cursor,
    /// The record being read, and how much of it has been.
    reading: Option<(Record, usize)>,
}

impl Pipe {
    /// This rank's end of the pipes to the rank with local index `peer`. There must be only one.
    pub(crate) fn new(segment: Arc<Segment>, lane: Lane, peer: usize) -> Self {
        Self {
            peer,
            outward: segment.pipe(lane, segment.local, peer),
            inward: segment.pipe(lane, peer, segment.local),
            writer: Cursor::new(segment.layout.pipe),
            reader: Cursor::new(segment.layout.pipe),
            reading: None,
            segment,
        }
    }

    /// Writes as much of `head` and then `body` as one record holds, and says how much.
    #[inline]
    pub(crate) fn write(&mut self, head: &[u8], body: &[u8]) -> usize {
        let segment = &*self.segment;
        let wanted = head.len() + body.len();
        let Some(record) = self.writer.reserve(segment.credit(self.outward), wanted) else {
            return 0;
        };
        let (to, of_head) = (segment.contents(self.outward, record), head.len().min(record.len));
        // SAFETY: the record is ours until it is committed, and no longer than head and body.
        unsafe {
            to.copy_from_nonoverlapping(head.as_ptr(), of_head);
            to.add(of_head).copy_from_nonoverlapping(body.as_ptr(), record.len - of_head);
        }
        self.writer.commit(segment.cell_stamp(self.outward, record.cell), record);
        segment.bell_of(self.peer).ring();
        record.len
    }

    /// Reads what one record has for `into`, and says how much.
    #[inline]
    pub(crate) fn read(&mut self, into: &mut [u8]) -> usize {
        let segment = &*self.segment;
        let next = || self.reader.peek(segment.cell_stamp(self.inward, self.reader.cell()));
        let Some((record, done)) = self.reading.take().or_else(|| Some((next()?, 0))) else {
            return 0;
        };
        let len = into.len().min(record.len - done);
        // SAFETY: the record is ours until it is released, and `done + len` lies within it.
        unsafe {
            let from = segment.contents(self.inward, record).add(done);
            into.as_mut_ptr().copy_from_nonoverlapping(from, len);
        }
        if done + len < record.len {
            self.reading = Some((record, done + len));
        } else {
            self.reader.release(segment.credit(self.inward), record);
            segment.bell_of(self.peer).ring();
        }
        len
    }
}
