//! Bytes that wait to be written to one socket.

use std::collections::VecDeque;
use std::io::{self, IoSlice, Write};
use std::mem;
use std::sync::Arc;

use dist_net::{Stream, attempt};

use super::frame::Sink;
use super::loan::{Loan, Written};
use crate::Bytes;
use dist_core::codec::LARGE;

const SLICES_PER_WRITE: usize = 16;

#[derive(Debug)]
enum Chunk {
    Bytes(Bytes),
    /// Counts as one byte, for the memory is its lender's.
    Pages(Arc<Loan>),
}

#[derive(Debug, Default)]
pub(super) struct Outbox {
    chunks: VecDeque<Chunk>,
    /// How much of the first chunk is written.
    written: usize,
    /// Small writes collect here, after the chunks.
    tail: Vec<u8>,
    len: usize,
}

impl Sink for Outbox {
    fn copy(&mut self, bytes: &[u8]) {
        self.tail.extend_from_slice(bytes);
        self.len += bytes.len();
    }

    fn share(&mut self, bytes: &Bytes) {
        if bytes.len() < LARGE {
            return self.copy(bytes);
        }
        self.seal_tail();
        self.chunks.push_back(Chunk::Bytes(bytes.clone()));
        self.len += bytes.len();
    }
}

impl Outbox {
    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// Takes all of `other`, of which nothing may have been written.
    pub(super) fn append(&mut self, other: &mut Self) {
        other.seal_tail();
        self.chunks.append(&mut other.chunks);
        self.len += mem::take(&mut other.len);
    }

    pub(super) fn lend(&mut self, pages: Arc<Loan>) {
        self.seal_tail();
        self.chunks.push_back(Chunk::Pages(pages));
        self.len += 1;
    }

    /// Writes what was appended, until all is written or the socket is full. After a piece of
    /// pages that have more, it stops to let others go first, and says so.
    pub(super) fn write_to(&mut self, mut stream: &Stream) -> io::Result<bool> {
        while let Some(first) = self.chunks.front() {
            if let Chunk::Pages(pages) = first {
                match pages.write_piece(stream)? {
                    Written::Part => break,
                    Written::Piece => {
                        self.chunks.rotate_left(1);
                        return Ok(true);
                    }
                    Written::LastPiece => self.chunks.pop_front(),
                };
                self.len -= 1;
                continue;
            }
            let (mut slices, mut count) = ([IoSlice::new(&[]); SLICES_PER_WRITE], 0);
            while let (Some(slice), Some(Chunk::Bytes(bytes))) =
                (slices.get_mut(count), self.chunks.get(count))
            {
                *slice = IoSlice::new(&bytes[if count == 0 { self.written } else { 0 }..]);
                count += 1;
            }
            let Some(sent) = attempt(|| stream.write_vectored(&slices[..count]))? else { break };
            self.len -= sent;
            self.written += sent;
            while let Some(Chunk::Bytes(first)) = self.chunks.front()
                && first.len() <= self.written
            {
                self.written -= first.len();
                self.chunks.pop_front();
            }
        }
        Ok(false)
    }

    fn seal_tail(&mut self) {
        if !self.tail.is_empty() {
            let tail = mem::replace(&mut self.tail, Vec::with_capacity(128));
            self.chunks.push_back(Chunk::Bytes(tail.into()));
        }
    }
}
