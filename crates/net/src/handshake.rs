//! Drives one end of the preamble, the token handshake and TLS's over a non-blocking socket.

use std::io::{self, Read, Write};
use std::mem;

use dist_core::ErrorKind;
use dist_core::auth::{Handshake, Step};

use crate::tls::Session;
use crate::{Connection, Options, attempt};

#[derive(Debug)]
pub(crate) struct Handshaking {
    pub(crate) connection: Connection,
    /// What the peer has yet to say ahead of the handshake, and what to send once it has.
    preamble: Option<(&'static [u8], Vec<u8>)>,
    handshake: Handshake,
    is_dialer: bool,
    received: Vec<u8>,
    unsent: Vec<u8>,
    /// How many of the peer's messages were whole.
    pub(crate) steps: u8,
}

impl Handshaking {
    pub(crate) fn dial(connection: Connection, options: &Options) -> io::Result<Self> {
        let mut this = Self::accept(connection, options)?;
        let hello = this.handshake.greet();
        (this.unsent, this.preamble) = match options.preamble {
            Some([request, reply]) => (request.to_vec(), Some((reply, hello))),
            None => (hello, None),
        };
        Ok(Self { is_dialer: true, ..this })
    }

    pub(crate) fn accept(connection: Connection, options: &Options) -> io::Result<Self> {
        let credentials = &options.credentials;
        let mut handshake =
            Handshake::accept(credentials, &options.purpose).map_err(io::Error::other)?;
        if connection.wants_encryption(credentials) {
            handshake.want_encryption();
        }
        let preamble = options.preamble.map(|[request, reply]| (request, reply.to_vec()));
        options.keepalive.apply(&connection.stream)?;
        let (received, unsent) = Default::default();
        Ok(Self { connection, preamble, handshake, is_dialer: false, received, unsent, steps: 0 })
    }

    /// Goes on until the socket would block. Says whether the handshake is over.
    pub(crate) fn advance(&mut self) -> io::Result<bool> {
        while self.flush()? {
            if self.handshake.awaits_session() {
                let stream = &mut self.connection.stream;
                if !stream.is_encrypted() {
                    stream.encrypt(Session::new(self.is_dialer)?);
                }
                let Some(secret) = stream.negotiate(&mut self.steps)? else { break };
                let step = self.handshake.bind(&secret);
                self.take(step)?;
                continue;
            }
            let wanted = self.preamble.as_ref().map_or(self.handshake.wanted(), |it| it.0.len());
            if wanted == 0 || self.connection.foreign.is_some() {
                return Ok(true);
            }
            let mut bytes = vec![0; wanted - self.received.len()];
            match attempt(|| self.connection.stream.read(&mut bytes))? {
                None => break,
                Some(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Some(length) => self.received.extend_from_slice(&bytes[..length]),
            }
            if self.preamble.as_ref().is_some_and(|it| !it.0.starts_with(&self.received)) {
                self.connection.foreign = Some(mem::take(&mut self.received));
            } else if self.received.len() == wanted {
                self.answer()?;
            }
        }
        Ok(false)
    }

    fn answer(&mut self) -> io::Result<()> {
        let message = mem::take(&mut self.received);
        self.steps += 1;
        if let Some((_, next)) = self.preamble.take() {
            self.unsent = next;
            return Ok(());
        }
        let step = self.handshake.feed(&message);
        self.take(step)
    }

    fn take(&mut self, step: Step) -> io::Result<()> {
        self.unsent = step.send;
        let Some(Err(refusal)) = step.outcome else { return Ok(()) };
        // A fresh socket has room for these few bytes, which tell the other side why.
        _ = self.flush();
        let kind = match refusal.kind() {
            // Usually the port of a process that has ended, which the kernel has given out again.
            _ if self.handshake.is_misdirected() => io::ErrorKind::ConnectionRefused,
            ErrorKind::Unauthorized => io::ErrorKind::PermissionDenied,
            _ => io::ErrorKind::InvalidData,
        };
        Err(io::Error::new(kind, refusal))
    }

    fn flush(&mut self) -> io::Result<bool> {
        while !self.unsent.is_empty() {
            let Some(sent) = attempt(|| self.connection.stream.write(&self.unsent))? else {
                return Ok(false);
            };
            self.unsent.drain(..sent);
        }
        Ok(true)
    }
}
