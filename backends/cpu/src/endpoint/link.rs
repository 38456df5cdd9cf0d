//! One TCP connection of the endpoint's, from its dial on. Nothing here blocks.
//!
//! After the token handshake the dialer sends its place in the roster (`u32`) and what the
//! connection is for (`u8`), and the acceptor answers with one byte. Only then does the dialer take
//! the end of the connection for news of the peer.

use std::io::{self, Read, Write};
use std::time::Instant;

use dist_net::{Dialer, Stream, attempt};

use crate::control::Message;

const HELLO: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Purpose {
    Control,
    /// The frames of all groups.
    Data,
}

#[derive(Debug)]
pub(super) enum Phase {
    /// Until the next try.
    Waiting(Instant),
    Dialing(Dialer),
    Greeting(Stream),
    /// Accepted, and not yet told by whom.
    Anonymous(Stream),
    Open(Stream),
}

#[derive(Debug)]
pub(super) enum Progress {
    Opened,
    Heard(Message),
}

#[derive(Debug)]
pub(super) struct Link {
    pub(super) phase: Phase,
    pub(super) peer: usize,
    pub(super) purpose: Purpose,
    /// When the first try failed, and how many have.
    pub(super) failures: Option<(Instant, u32)>,
    inbound: Vec<u8>,
    /// How much of that has been made into messages.
    parsed: usize,
    outbound: Vec<u8>,
    write_error: Option<io::Error>,
}

fn invalid(problem: &'static str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, problem)
}

/// Appends up to `most` bytes to `into`, and says whether there were any.
fn read(stream: &mut Stream, into: &mut Vec<u8>, most: usize) -> io::Result<bool> {
    let mut bytes = [0; 16 << 10];
    let room = most.min(bytes.len());
    match attempt(|| stream.read(&mut bytes[..room]))? {
        Some(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
        Some(len) => into.extend_from_slice(&bytes[..len]),
        None => return Ok(false),
    }
    Ok(true)
}

impl Link {
    pub(super) fn new(phase: Phase, peer: usize, purpose: Purpose) -> Self {
        let (failures, inbound, parsed, outbound, write_error) = Default::default();
        Self { phase, peer, purpose, failures, inbound, parsed, outbound, write_error }
    }

    pub(super) fn stream(&self) -> Option<&Stream> {
        match &self.phase {
            Phase::Greeting(stream) | Phase::Anonymous(stream) | Phase::Open(stream) => {
                Some(stream)
            }
            Phase::Waiting(_) | Phase::Dialing(_) => None,
        }
    }

    pub(super) fn is_open(&self) -> bool {
        matches!(self.phase, Phase::Open(_))
    }

    pub(super) fn is_flushed(&self) -> bool {
        self.outbound.is_empty()
    }

    pub(super) fn send(&mut self, frame: &[u8]) {
        self.outbound.extend_from_slice(frame);
        self.flush();
    }

    /// A failed write ends nothing: what the peer said before it closed must be read first. But a
    /// reset is reported only once, so the error is kept for then.
    fn flush(&mut self) {
        while let (Phase::Open(stream), false) = (&mut self.phase, self.outbound.is_empty()) {
            match attempt(|| stream.write(&self.outbound)) {
                Ok(Some(written)) => drop(self.outbound.drain(..written)),
                Ok(None) => return,
                Err(cause) => {
                    self.outbound.clear();
                    // That one says only that the peer had closed its end.
                    if cause.kind() != io::ErrorKind::BrokenPipe {
                        self.write_error.get_or_insert(cause);
                    }
                }
            }
        }
    }

    /// For the last words on a link that the peer may already count as open.
    pub(super) fn stop_greeting(&mut self) {
        if let Phase::Greeting(_) = self.phase {
            self.change(Phase::Open);
        }
    }

    fn change(&mut self, next: fn(Stream) -> Phase) {
        self.phase = match std::mem::replace(&mut self.phase, Phase::Waiting(Instant::now())) {
            Phase::Dialing(dialer) => next(dialer.finish().stream),
            Phase::Greeting(stream) | Phase::Anonymous(stream) | Phase::Open(stream) => {
                next(stream)
            }
            waiting @ Phase::Waiting(_) => waiting,
        };
    }

    /// The next thing that has happened, to peer `me` of `size`. Call it until there is none.
    pub(super) fn advance(&mut self, me: usize, size: usize) -> io::Result<Option<Progress>> {
        self.flush();
        loop {
            // Until the link is open, reads are exact: what follows may be the frames of a stream.
            match &mut self.phase {
                Phase::Waiting(_) => return Ok(None),
                Phase::Dialing(dialer) => {
                    if !dialer.advance()? {
                        return Ok(None);
                    }
                    self.change(Phase::Greeting);
                    let hello = [&(me as u32).to_le_bytes()[..], &[self.purpose as u8]].concat();
                    self.stream().map_or(Ok(()), |mut stream| stream.write_all(&hello))?;
                }
                Phase::Greeting(stream) => {
                    let is_answered = read(stream, &mut Vec::new(), 1)?;
                    return Ok(is_answered.then(|| self.open()));
                }
                Phase::Anonymous(stream) => {
                    let missing = HELLO - self.inbound.len();
                    if !read(stream, &mut self.inbound, missing)? {
                        return Ok(None);
                    }
                    let [a, b, c, d, purpose] = self.inbound[..] else { continue };
                    self.peer = u32::from_le_bytes([a, b, c, d]) as usize;
                    self.purpose = if purpose == 0 { Purpose::Control } else { Purpose::Data };
                    if self.peer >= size || self.peer == me {
                        return Err(invalid("no such peer"));
                    }
                    self.inbound.clear();
                    stream.write_all(&[0])?;
                    return Ok(Some(self.open()));
                }
                Phase::Open(stream) => {
                    let unparsed = &self.inbound[self.parsed..];
                    if let Some((message, len)) = Message::from_frame(unparsed).map_err(invalid)? {
                        self.parsed += len;
                        return Ok(Some(Progress::Heard(message)));
                    }
                    self.inbound.drain(..std::mem::take(&mut self.parsed));
                    let read = read(stream, &mut self.inbound, usize::MAX);
                    if !read.map_err(|cause| self.write_error.take().unwrap_or(cause))? {
                        return Ok(None);
                    }
                }
            }
        }
    }

    fn open(&mut self) -> Progress {
        self.change(Phase::Open);
        self.failures = None;
        Progress::Opened
    }
}
