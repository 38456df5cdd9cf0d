//! Bytes that wait to be written to one socket.

use std::collections::VecDeque;
use std::io::{self, IoSlice, Write};
use std::mem;

use dist_net::{Stream, attempt};

use super::frame::Sink;
use crate::Bytes;
use dist_core::codec::LARGE;

const SLICES_PER_WRITE: usize = 16;

#[derive(Debug, Default)]
pub(super) struct Outbox {
    chunks: VecDeque<Bytes>,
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
        self.chunks.push_back(bytes.clone());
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

    /// Writes what was appended, until all is written or the socket is full.
    pub(super) fn write_to(&mut self, mut stream: &Stream) -> io::Result<()> {
        while !self.chunks.is_empty() {
            let mut slices = [IoSlice::new(&[]); SLICES_PER_WRITE];
            for (index, (slice, chunk)) in slices.iter_mut().zip(&self.chunks).enumerate() {
                *slice = IoSlice::new(&chunk[if index == 0 { self.written } else { 0 }..]);
            }
            let slices = &slices[..self.chunks.len().min(SLICES_PER_WRITE)];
            let Some(sent) = attempt(|| stream.write_vectored(slices))? else { break };
            self.len -= sent;
            self.written += sent;
            while let Some(first) = self.chunks.front()
                && first.len() <= self.written
            {
                self.written -= first.len();
                self.chunks.pop_front();
            }
        }
        Ok(())
    }

    fn seal_tail(&mut self) {
        if !self.tail.is_empty() {
            self.chunks.push_back(mem::replace(&mut self.tail, Vec::with_capacity(128)).into());
        }
    }
}
