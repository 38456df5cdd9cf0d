//! The bytes between this rank and one peer: a pipe in shared memory, or a socket. Nothing blocks.

use std::io::{self, BufRead, BufReader, IoSlice, Read, Write};
use std::sync::Arc;

use smallvec::SmallVec;

use crate::shm::Pipe;

/// One read fetches a header and a small payload; larger reads bypass the buffer.
pub(super) const READ_BUFFER: usize = 20 << 10;
/// Up to here, joining header and payload costs less than a vectored send.
const JOINED_BYTES: usize = 2 << 10;

/// Shared with the endpoint's thread, which sleeps on it.
#[derive(Debug)]
pub(super) struct Socket(Arc<dist_net::Stream>);

impl Read for Socket {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        (&*self.0).read(into)
    }
}

#[derive(Debug)]
pub(super) enum Wire {
    Pipe(Pipe),
    /// A socket that is not there yet, and whether it has been asked for.
    Absent(bool),
    Socket(BufReader<Socket>),
    Closed,
}

impl Wire {
    pub(super) fn over(socket: dist_net::Stream) -> Self {
        Self::Socket(BufReader::with_capacity(READ_BUFFER, Socket(Arc::new(socket))))
    }

    pub(super) fn socket(&self) -> Option<&Arc<dist_net::Stream>> {
        match self {
            Self::Socket(socket) => Some(&socket.get_ref().0),
            _ => None,
        }
    }

    pub(super) fn has_buffered_input(&self) -> bool {
        matches!(self, Self::Socket(socket) if !socket.buffer().is_empty() || socket.get_ref().0.has_buffered_input())
    }

    /// Writes some of `head` and then `body`, which are not both empty, and says how much.
    /// A frame of which any was written must be gone on with.
    #[inline]
    pub(super) fn write(&mut self, head: &[u8], body: &[u8]) -> io::Result<usize> {
        let mut socket = match self {
            Self::Pipe(pipe) => return Ok(pipe.write(head, body)),
            Self::Socket(socket) => &*socket.get_ref().0,
            Self::Absent(_) | Self::Closed => return Ok(0),
        };
        let written = if head.len() + body.len() <= JOINED_BYTES {
            let mut joined = SmallVec::<[u8; JOINED_BYTES]>::new();
            [head, body].into_iter().for_each(|part| joined.extend_from_slice(part));
            let joined = &joined[..];
            dist_net::attempt(|| socket.write(joined))
        } else {
            let parts = [IoSlice::new(head), IoSlice::new(body)];
            dist_net::attempt(|| socket.write_vectored(&parts))
        };
        written.map(|written| written.unwrap_or(0))
    }

    /// Takes the next frame from a socket if all of it is there, and it is `head` and then a body
    /// that fills `into`. `None` if nothing is there.
    #[inline]
    pub(super) fn read_whole(&mut self, head: &[u8], into: &mut [u8]) -> io::Result<Option<bool>> {
        let len = head.len() + into.len();
        let (Self::Socket(socket), ..=READ_BUFFER) = (self, len) else { return Ok(Some(false)) };
        if dist_net::attempt(|| socket.fill_buf().map(drop))?.is_none() {
            return Ok(None);
        }
        let body = socket.buffer().get(..len).and_then(|frame| frame.strip_prefix(head));
        let is_taken = body.map(|body| into.copy_from_slice(body)).is_some();
        socket.consume(if is_taken { len } else { 0 });
        Ok(Some(is_taken))
    }

    /// Fills some of `into`, which is not empty, and says how much.
    #[inline]
    pub(super) fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        match self {
            Self::Pipe(pipe) => Ok(pipe.read(into)),
            Self::Socket(socket) => match dist_net::attempt(|| socket.read(into))? {
                Some(0) => Err(io::ErrorKind::UnexpectedEof.into()),
                read => Ok(read.unwrap_or(0)),
            },
            Self::Absent(_) | Self::Closed => Ok(0),
        }
    }
}
