//! A connection's bytes, encrypted or not.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Mutex;

use dist_core::fork::lock;
use mio::event::Source;
use mio::net::TcpStream;
use mio::{Interest, Registry, Token};

use crate::CloseOnFork;
use crate::socket::Socket;
use crate::tls::Session;

/// A non-blocking TCP connection with `TCP_NODELAY`, which its handshake may have encrypted.
///
/// What a write counts as written is in the kernel, so there is nothing to flush. Two rules let
/// one caller serve both kinds:
///
/// - After a short write, or one that would block, the next must go on with the same bytes. Only a
///   message of two bytes or more, of which none was counted, may be given up.
/// - Read until that would block before sleeping on the descriptor, which does not show
///   [buffered input](Self::has_buffered_input).
#[derive(Debug)]
pub struct Stream {
    socket: CloseOnFork<TcpStream>,
    session: Option<Box<Mutex<Session>>>,
}

impl Stream {
    /// A plain stream over what `open` makes, which is [closed on fork](CloseOnFork::open).
    pub fn open<E: From<io::Error>>(
        open: impl FnOnce() -> Result<TcpStream, E>,
    ) -> Result<Self, E> {
        Ok(Self { socket: CloseOnFork::open(open)?, session: None })
    }

    /// Whether all that follows the handshake is encrypted and authenticated.
    pub fn is_encrypted(&self) -> bool {
        self.session.is_some()
    }

    /// Whether a read may have something to tell although the socket has not.
    #[inline]
    pub fn has_buffered_input(&self) -> bool {
        self.session.as_ref().is_some_and(|session| lock(session).has_buffered_input())
    }

    /// This end's address.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }

    /// The other end's address, once TCP has connected.
    pub fn peer_addr(&self) -> io::Result<SocketAddr> {
        self.socket.peer_addr()
    }

    /// Ends one direction or both. The peer reads the same end of input as if this process had died.
    pub fn shutdown(&self, how: Shutdown) -> io::Result<()> {
        self.socket.shutdown(how)
    }

    pub(crate) fn encrypt(&mut self, session: Session) {
        self.session = Some(Box::new(Mutex::new(session)));
    }

    /// See [`Session::negotiate`].
    pub(crate) fn negotiate(&self, steps: &mut u8) -> io::Result<Option<[u8; 32]>> {
        let session = self.session.as_ref().ok_or(io::ErrorKind::NotConnected)?;
        lock(session).negotiate(Socket(self.as_fd()), steps)
    }
}

impl Read for &Stream {
    #[inline]
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let mut socket = Socket(self.as_fd());
        match &self.session {
            None => socket.read(into),
            Some(session) => lock(session).read(socket, into),
        }
    }

    fn read_vectored(&mut self, parts: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        if self.session.is_none() {
            return Ok(rustix::io::readv(self, parts)?);
        }
        let mut total = 0;
        for part in parts.iter_mut().filter(|part| !part.is_empty()) {
            // The next read meets the error again, or the end of the stream.
            let read =
                self.read(part).or_else(|cause| if total > 0 { Ok(0) } else { Err(cause) })?;
            total += read;
            if read < part.len() {
                break;
            }
        }
        Ok(total)
    }
}

impl Write for &Stream {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    #[inline]
    fn write_vectored(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let mut socket = Socket(self.as_fd());
        match &self.session {
            None => socket.write_vectored(parts),
            Some(session) => lock(session).write(socket, parts),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Read for Stream {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        (&*self).read(into)
    }
}

impl Write for Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        (&*self).write(bytes)
    }

    fn write_vectored(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        (&*self).write_vectored(parts)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl AsFd for Stream {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Source for Stream {
    fn register(&mut self, registry: &Registry, token: Token, to: Interest) -> io::Result<()> {
        self.socket.register(registry, token, to)
    }

    fn reregister(&mut self, registry: &Registry, token: Token, to: Interest) -> io::Result<()> {
        self.socket.reregister(registry, token, to)
    }

    fn deregister(&mut self, registry: &Registry) -> io::Result<()> {
        self.socket.deregister(registry)
    }
}
