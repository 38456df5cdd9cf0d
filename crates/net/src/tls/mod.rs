//! A TLS session over a non-blocking socket. The records, and renewing keys, are rustls's work.

mod config;
mod suites;
#[cfg(test)]
mod tests;

use std::io::{self, IoSlice, Read, Write};
use std::ops::Range;

use rustls::Connection;

use crate::attempt;
use crate::socket::Socket;

/// RFC 9266.
const BINDING_LABEL: &[u8] = b"EXPORTER-Channel-Binding";
/// How much is encrypted for one system call.
const BATCH: usize = 96 << 10;
/// A write ends after this much, so that a reader of the same stream gets its turn.
const LONGEST_WRITE: usize = 2 << 20;
/// A peer that sends more than this with no data in it would keep a reader busy for ever.
const MOST_WITHOUT_DATA: usize = 128 << 10;
const MOST_PARTS: usize = 16;
/// The input buffer grows from the first to the second while reads fill it.
const INPUT_BYTES: Range<usize> = 2 << 10..128 << 10;

#[derive(Debug)]
pub(crate) struct Session {
    connection: Connection,
    /// Records as they came. rustls by itself would ask the socket for one at a time, or less.
    input: Vec<u8>,
    unread: Range<usize>,
    taken_without_data: usize,
    /// The last byte that was encrypted has not been counted as written, since its record is not
    /// all in the kernel. So the caller still has output, and comes back.
    withholds_byte: bool,
    failure: Option<rustls::Error>,
}

impl Session {
    pub(crate) fn new(is_dialer: bool) -> io::Result<Self> {
        let begin = if is_dialer { config::client } else { config::server };
        begin(config::provider()).map(Self::over).map_err(io::Error::other)
    }

    fn over(mut connection: Connection) -> Self {
        connection.set_buffer_limit(Some(BATCH));
        let input = vec![0; INPUT_BYTES.start];
        Self {
            connection,
            input,
            unread: 0..0,
            taken_without_data: 0,
            withholds_byte: false,
            failure: None,
        }
    }

    /// Goes on with TLS's handshake until the socket would block, and counts the flights that it
    /// sends. At the end it returns a secret that only the connection's two ends have.
    pub(crate) fn negotiate(
        &mut self,
        socket: Socket<'_>,
        flights: &mut u8,
    ) -> io::Result<Option<[u8; 32]>> {
        while self.flush(socket)? {
            self.check()?;
            if !self.connection.is_handshaking() {
                let secret = self.connection.export_keying_material([0; 32], BINDING_LABEL, None);
                return secret.map(Some).map_err(io::Error::other);
            }
            match attempt(|| self.take_in(socket))? {
                None => break,
                Some(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Some(_) => *flights += u8::from(self.connection.wants_write()),
            }
        }
        Ok(None)
    }

    pub(crate) fn has_buffered_input(&self) -> bool {
        !self.unread.is_empty() || !self.connection.wants_read() || self.failure.is_some()
    }

    /// A short read leaves no whole record behind. A record that was cut off is never data.
    pub(crate) fn read(&mut self, socket: Socket<'_>, into: &mut [u8]) -> io::Result<usize> {
        let mut filled = 0;
        loop {
            filled += attempt(|| self.connection.reader().read(&mut into[filled..]))?.unwrap_or(0);
            let is_drained = self.unread.is_empty() || self.failure.is_some();
            if filled == into.len() || (filled > 0 && is_drained) {
                return Ok(filled);
            }
            self.check()?;
            if self.take_in(socket)? == 0 {
                return Ok(filled);
            }
        }
    }

    /// Gives rustls some input, and says how much: none at the end of the stream.
    fn take_in(&mut self, mut socket: Socket<'_>) -> io::Result<usize> {
        if self.unread.is_empty() {
            let was_full = self.unread.end == self.input.len();
            if was_full && self.input.len() < INPUT_BYTES.end && !self.connection.is_handshaking() {
                self.input = vec![0; 4 * self.input.len()];
            }
            self.unread = 0..socket.read(&mut self.input)?;
            if self.unread.is_empty() {
                return Ok(0);
            }
        }
        let taken = self.connection.read_tls(&mut &self.input[self.unread.clone()])?;
        self.unread.start += taken;
        let outcome = self.connection.process_new_packets().and_then(|state| {
            let has_data = state.plaintext_bytes_to_read() > 0;
            self.taken_without_data = if has_data { 0 } else { self.taken_without_data + taken };
            let flood = || rustls::Error::General("too many records hold no data".into());
            (self.taken_without_data <= MOST_WITHOUT_DATA).then_some(()).ok_or_else(flood)
        });
        if let Err(failure) = outcome {
            self.failure = Some(failure);
            // The alert tells the other end why.
            _ = self.flush(socket);
        }
        Ok(taken)
    }

    pub(crate) fn write(&mut self, socket: Socket<'_>, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        self.check()?;
        let (mut copy, count) = ([IoSlice::new(&[]); MOST_PARTS], parts.len().min(MOST_PARTS));
        let mut rest = &mut copy[..count];
        rest.copy_from_slice(&parts[..count]);
        if rest.iter().all(|part| part.is_empty()) {
            return Ok(0);
        }
        let mut taken = usize::from(self.withholds_byte);
        IoSlice::advance_slices(&mut rest, taken);
        while self.flush(socket)? {
            if rest.is_empty() || taken >= LONGEST_WRITE {
                self.withholds_byte = false;
                return Ok(taken);
            }
            let encrypted = self.connection.writer().write_vectored(rest)?;
            if encrypted == 0 && !self.connection.wants_write() {
                return Err(io::ErrorKind::WriteZero.into());
            }
            IoSlice::advance_slices(&mut rest, encrypted);
            taken += encrypted;
        }
        self.withholds_byte = taken > 0;
        if taken > 1 { Ok(taken - 1) } else { Err(io::ErrorKind::WouldBlock.into()) }
    }

    /// Says whether all records are in the kernel.
    fn flush(&mut self, mut socket: Socket<'_>) -> io::Result<bool> {
        while self.connection.wants_write() {
            if attempt(|| self.connection.write_tls(&mut socket))?.is_none() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn check(&self) -> io::Result<()> {
        let Some(failure) = &self.failure else { return Ok(()) };
        let message = format!("encrypted traffic was changed on its way (TLS: {failure})");
        Err(io::Error::new(io::ErrorKind::InvalidData, message))
    }
}
