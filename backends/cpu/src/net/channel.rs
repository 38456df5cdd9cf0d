//! A byte stream to one peer that never blocks, and connects when it is first used.

use std::io::{self, BufReader, IoSlice, Read};
use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Instant;

use dist_core::Error;
use mio::Interest;
use socket2::SockRef;

use super::Lane;
use crate::control::{Control, EXPLANATION_WAIT};
use crate::shm::{Pipe, Segment};
use crate::sys;
use crate::wait::Stop;

/// One read fetches a header and a small payload; larger reads bypass the buffer.
const READ_BUFFER: usize = 20 << 10;
/// Up to here, joining header and payload costs less than a vectored send.
const JOINED_BYTES: usize = 2 << 10;

/// How this rank reaches each of the others.
#[derive(Clone, Debug)]
pub(crate) struct Routes {
    pub(crate) control: Arc<Control>,
    /// This host's shared memory, and the ranks that map it, in order.
    pub(crate) local: Option<(Arc<Segment>, Arc<[usize]>)>,
}

#[derive(Debug)]
enum Wire {
    Pipe(Pipe),
    Connecting,
    Socket(BufReader<TcpStream>),
}

#[derive(Debug)]
pub(super) struct Channel {
    control: Arc<Control>,
    peer: usize,
    lane: Lane,
    wire: Wire,
    /// When the socket failed, and how. The control links will usually say why.
    broken: Option<(Instant, io::Error)>,
}

impl Channel {
    /// There must be only one for a peer and a lane.
    pub(super) fn open(routes: &Routes, peer: usize, lane: Lane) -> Self {
        let pipe = routes.local.as_ref().and_then(|(segment, ranks)| {
            Some(Pipe::new(segment.clone(), lane, ranks.binary_search(&peer).ok()?))
        });
        // A pipe of the collectives needs no link: whatever fails one is flooded to all ranks.
        if pipe.is_none() || lane == Lane::Messages {
            routes.control.reach(peer, if pipe.is_some() { Lane::Control } else { lane });
        }
        let wire = pipe.map_or(Wire::Connecting, Wire::Pipe);
        Self { control: routes.control.clone(), peer, lane, wire, broken: None }
    }

    /// Writes some of `head` and then `body`, which are not both empty, and says how much.
    #[inline]
    pub(super) fn write(&mut self, head: &[u8], body: &[u8]) -> usize {
        match &mut self.wire {
            Wire::Pipe(pipe) => pipe.write(head, body),
            _ if head.len() + body.len() <= JOINED_BYTES => self.on_socket(|socket| {
                let mut joined = [0; JOINED_BYTES];
                let joined = &mut joined[..head.len() + body.len()];
                joined[..head.len()].copy_from_slice(head);
                joined[head.len()..].copy_from_slice(body);
                SockRef::from(socket.get_ref()).send_with_flags(joined, sys::SEND_FLAGS)
            }),
            _ => self.on_socket(|socket| {
                let parts = [IoSlice::new(head), IoSlice::new(body)];
                SockRef::from(socket.get_ref()).send_vectored_with_flags(&parts, sys::SEND_FLAGS)
            }),
        }
    }

    /// Fills some of `into`, which is not empty, and says how much.
    #[inline]
    pub(super) fn read(&mut self, into: &mut [u8]) -> usize {
        match &mut self.wire {
            Wire::Pipe(pipe) => pipe.read(into),
            _ => self.on_socket(|socket| socket.read(into)),
        }
    }

    #[inline]
    pub(super) fn as_pipe(&mut self) -> Option<&mut Pipe> {
        match &mut self.wire {
            Wire::Pipe(pipe) => Some(pipe),
            _ => None,
        }
    }

    fn on_socket(
        &mut self,
        act: impl FnOnce(&mut BufReader<TcpStream>) -> io::Result<usize>,
    ) -> usize {
        if matches!(self.wire, Wire::Connecting)
            && let Some(socket) = self.control.take_socket(self.peer, self.lane)
        {
            self.wire = Wire::Socket(BufReader::with_capacity(READ_BUFFER, socket));
        }
        let Wire::Socket(socket) = &mut self.wire else { return 0 };
        let cause = match act(socket) {
            Ok(0) => io::ErrorKind::UnexpectedEof.into(),
            Ok(len) => return len,
            Err(cause) => cause,
        };
        if !matches!(cause.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) {
            self.broken.get_or_insert((Instant::now(), cause));
        }
        0
    }

    /// Why the peer will never move this channel again, as far as was known before this call.
    ///
    /// Ask first, then try the channel, and believe the answer only if nothing moved.
    pub(super) fn dead_end(&self) -> Option<Error> {
        match (&self.wire, &self.broken) {
            (Wire::Pipe(_), _) => self.control.check_on(self.peer),
            (Wire::Connecting, _) => self.control.unreachable(self.peer, self.lane),
            // News that the peer has left can overtake its last bytes, but the stream's end cannot.
            (Wire::Socket(_), None) => None,
            (Wire::Socket(_), Some((since, cause))) => {
                self.control.departure_of(self.peer).or_else(|| {
                    (since.elapsed() > EXPLANATION_WAIT)
                        .then(|| self.control.cut_off(self.peer, cause))
                })
            }
        }
    }

    /// Has this rank's bell rung when the channel may be ready for `interest`.
    pub(super) fn wake_when(&self, interest: Interest) -> Result<(), Stop> {
        match (&self.wire, &self.broken) {
            (Wire::Socket(socket), None) => {
                self.control.wake_when(socket.get_ref().as_raw_fd(), interest).map_err(Stop::Failed)
            }
            _ => Ok(()),
        }
    }

    pub(super) fn is_broken(&self) -> bool {
        self.broken.is_some()
    }
}

/// Runs `attempt` on `channel`. If this is the last look before a sleep and nothing moves, it
/// fails if nothing ever will, and otherwise arranges the wake-up.
#[inline]
pub(super) fn attend(
    channel: &mut Channel,
    drowsy: bool,
    interest: Interest,
    mut attempt: impl FnMut(&mut Channel) -> Result<bool, Stop>,
) -> Result<bool, Stop> {
    if !drowsy {
        return attempt(channel);
    }
    loop {
        let (was_broken, dead_end) = (channel.is_broken(), channel.dead_end());
        if attempt(channel)? {
            return Ok(true);
        }
        if let Some(error) = dead_end {
            return Err(Stop::Failed(error));
        }
        if was_broken == channel.is_broken() {
            return channel.wake_when(interest).map(|()| false);
        }
    }
}
