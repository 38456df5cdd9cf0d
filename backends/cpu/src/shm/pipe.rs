//! A two-way byte stream between two ranks of a host, which never blocks.
#![allow(unsafe_code)]

use std::sync::Arc;

use dist_core::backend::copy;

use super::protocol::{Cursor, Record};
use super::segment::{PipeView, Segment};
use crate::pace::Pace;

/// After a message of up to this size, lines are claimed only if a reply must be waited for anyway.
const SHORT_BYTES: usize = 4 << 10;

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
    /// Whether the last message came in reply to ours, so that the next will take its time too.
    takes_turns: bool,
}

impl Pipe {
    /// This rank's end of the pipes to `peer`, if that is on this host. There must be only one.
    pub(crate) fn new(segment: &Arc<Segment>, peer: usize) -> Option<Self> {
        let peer = segment.local_of(peer)?;
        Some(Self {
            segment: segment.clone(),
            peer,
            outward: segment.pipe(segment.local, peer),
            inward: segment.pipe(peer, segment.local),
            writer: Cursor::new(segment.layout.pipe),
            reader: Cursor::new(segment.layout.pipe),
            reading: None,
            takes_turns: false,
        })
    }

    /// Writes `head`, which fits a cell, and as much of `body` as one record holds. Says how much.
    #[inline]
    pub(crate) fn write(&mut self, head: &[u8], body: &[u8]) -> usize {
        let credit = self.segment.credit(self.outward);
        let Some(record) = self.writer.reserve(credit, head.len(), body.len()) else { return 0 };
        self.commit(record, head, body);
        record.len()
    }

    /// Writes all of `head` and `body` as one record if it can, and otherwise nothing.
    #[inline(always)]
    pub(crate) fn write_whole<const N: usize>(&mut self, head: [u64; N], body: &[u8]) -> bool {
        let record = self.writer.reserve(self.segment.credit(self.outward), 8 * N, body.len());
        let Some(record) = record.filter(|it| it.len() == 8 * N + body.len()) else { return false };
        self.commit(record, head.map(u64::to_le_bytes).as_flattened(), body);
        true
    }

    /// Where the part of a record lies that follows a head of this length.
    #[inline(always)]
    fn body(&self, pipe: PipeView, record: Record, head: usize) -> *mut u8 {
        match record.bulk {
            0 => self.segment.cell(pipe, record.cell).wrapping_add(head),
            _ => self.segment.bulk(pipe, record.offset),
        }
    }

    /// `record` has been reserved for `head` and `body`.
    #[inline(always)]
    fn commit(&mut self, record: Record, head: &[u8], body: &[u8]) {
        assert!(head.len() <= record.inline);
        let (segment, taken) = (&*self.segment, record.len() - head.len());
        // SAFETY: the record is ours until it is committed, and has room for both parts.
        unsafe {
            let to = self.body(self.outward, record, head.len());
            copy(body.as_ptr(), to, taken);
            let cell = segment.cell(self.outward, record.cell);
            cell.copy_from_nonoverlapping(head.as_ptr(), head.len());
        }
        let record = Record { has_read: self.reader.parity(), ..record };
        self.writer.commit(segment.cell_stamp(self.outward, record.cell), record);
        segment.ring(self.peer);
        let least = if self.takes_turns { 0 } else { SHORT_BYTES };
        if record.bulk > least && taken == body.len() && !head.is_empty() {
            self.claim_lines();
        }
    }

    /// Takes the next message's cache lines from the reader, while it is busy with the last. That
    /// halves the next message's latency. A prefetch does not do it.
    #[inline]
    fn claim_lines(&mut self) {
        for offset in self.writer.upcoming_lines() {
            // SAFETY: the line lies in the ring, and the reader has given it back.
            unsafe { self.segment.bulk(self.outward, offset).write_volatile(0) };
        }
    }

    /// Reads the next record if it comes at once, and is `head` and then a body that fills `into`.
    #[inline(always)]
    pub(crate) fn read_whole<const N: usize>(
        &mut self,
        head: [u64; N],
        into: &mut [u8],
        pace: &Pace,
    ) -> bool {
        if self.reading.is_some() {
            return false;
        }
        let stamp = self.segment.cell_stamp(self.inward, self.reader.cell());
        // Two ranks that send at the same moment find each other's message already there.
        let next = pace.glance(!self.takes_turns, || self.reader.peek(stamp));
        let fits =
            |it: &Record| it.len() == 8 * N + into.len() && (it.bulk == 0 || it.inline == 8 * N);
        let Some(record) = next.filter(fits) else { return false };
        // SAFETY: the record is ours until it is released, and as long as both parts.
        unsafe {
            // Word by word, since `==` would call `memcmp`.
            let theirs = self.segment.cell(self.inward, record.cell).cast::<[u64; N]>().read();
            if (0..N).any(|at| u64::from_le(theirs[at]) != head[at]) {
                return false;
            }
            let from = self.body(self.inward, record, 8 * N);
            copy(from, into.as_mut_ptr(), into.len());
        }
        self.takes_turns = record.has_read == self.writer.parity();
        self.release(record);
        true
    }

    /// Reads what one part of one record has for `into`, and says how much.
    #[inline]
    pub(crate) fn read(&mut self, into: &mut [u8]) -> usize {
        let segment = &*self.segment;
        let next = || self.reader.peek(segment.cell_stamp(self.inward, self.reader.cell()));
        let Some((record, done)) = self.reading.take().or_else(|| Some((next()?, 0))) else {
            return 0;
        };
        let (from, end) = match done.checked_sub(record.inline) {
            None => (segment.cell(self.inward, record.cell).wrapping_add(done), record.inline),
            Some(done) => (segment.bulk(self.inward, record.offset + done), record.len()),
        };
        let len = into.len().min(end - done);
        // SAFETY: the record is ours until it is released, and `len` bytes of this part are left.
        unsafe { copy(from, into.as_mut_ptr(), len) };
        if done + len < record.len() {
            self.reading = Some((record, done + len));
        } else {
            self.release(record);
        }
        len
    }

    #[inline(always)]
    fn release(&mut self, record: Record) {
        if self.reader.release(self.segment.credit(self.inward), record) {
            self.segment.ring(self.peer);
        }
    }
}
