//! Moving frames on the streams, and a stream's life from its socket to its end.

use std::io;
use std::sync::Arc;

use rustix::event::{PollFd, PollFlags, Timespec};

use super::frame::{Header, Kind};
use super::stream::{Frame, Payload, Step, nonsense};
use super::traffic::Traffic;
use super::wire::Wire;
use super::{Event, Transport};
use crate::control::{Cause, Departure};

/// How many steps a stream gets before the next has its turn.
const STEPS: usize = 128;
/// From this many sockets on, one system call that asks all beats trying each.
const MANY_SOCKETS: usize = 4;

impl From<io::Error> for Cause {
    fn from(cause: io::Error) -> Self {
        match cause.kind() {
            io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionRefused => Self::Closed,
            _ if dist_net::is_hangup(&cause) => Self::Reset,
            _ => Self::Other(cause.to_string()),
        }
    }
}

/// The group and the sender's rank, if that group takes frames.
#[inline]
fn addressee(traffic: Option<&mut Traffic>, peer: usize) -> Option<(&mut Traffic, usize)> {
    let traffic = traffic.filter(|traffic| !traffic.has_failed)?;
    let rank = traffic.members.rank_of(peer)?;
    Some((traffic, rank))
}

impl Transport {
    /// Moves what can be moved now, and says whether that was anything.
    #[inline]
    pub(crate) fn pump(&mut self) -> bool {
        self.post_deferred();
        let idle = self.idle_sockets();
        let mut moved = false;
        for index in 0..self.streams.open.len() {
            let peer = self.streams.open[index];
            if idle.binary_search(&peer).is_err() {
                moved |= self.streams.get(peer).has_frames() && self.write(peer, STEPS);
                moved |= self.read(peer);
            }
        }
        self.flush_all();
        moved
    }

    /// The peers whose sockets are awaited but not ready, in order, if there are many.
    #[inline]
    fn idle_sockets(&self) -> Vec<usize> {
        if self.streams.open.len() < MANY_SOCKETS
            || self.awaited_sockets().nth(MANY_SOCKETS - 1).is_none()
        {
            return Vec::new();
        }
        let (peers, mut polled): (Vec<_>, Vec<_>) = self
            .awaited_sockets()
            .map(|(peer, socket, flags)| (peer, PollFd::new(&**socket, flags)))
            .unzip();
        if rustix::event::poll(&mut polled, Some(&Timespec::default())).is_err() {
            return Vec::new();
        }
        let idle = peers.into_iter().zip(polled).filter(|(_, it)| it.revents().is_empty());
        let mut idle = Vec::from_iter(idle.map(|(peer, _)| peer));
        let buffered = self.streams.iter().filter(|(_, stream)| stream.wire.has_buffered_input());
        buffered.for_each(|(peer, _)| idle.retain(|&other| other != peer));
        idle.sort_unstable();
        idle
    }

    pub(crate) fn awaited_sockets(
        &self,
    ) -> impl Iterator<Item = (usize, &Arc<dist_net::Stream>, PollFlags)> {
        self.streams.iter().filter_map(|(peer, stream)| {
            let mut flags = PollFlags::empty();
            flags.set(PollFlags::IN, self.streams.is_awaited(stream));
            flags.set(PollFlags::OUT, stream.has_output());
            Some((peer, stream.wire.socket().filter(|_| !flags.is_empty())?, flags))
        })
    }

    pub(crate) fn sockets(&self) -> impl Iterator<Item = (usize, &Arc<dist_net::Stream>)> {
        self.streams.iter().filter_map(|(peer, stream)| Some((peer, stream.wire.socket()?)))
    }

    /// Whether a caller that sleeps needs the endpoint's thread to watch a socket, now or soon.
    pub(crate) fn awaits_sockets(&self) -> bool {
        let mut remote = self.streams.iter().filter(|(_, it)| !matches!(it.wire, Wire::Pipe(_)));
        remote.any(|(_, stream)| stream.has_output() || self.streams.is_awaited(stream))
    }

    /// Whether there is work that no caller waits in.
    pub(crate) fn has_background_work(&self) -> bool {
        self.streams.started > 0
            || self.deferred.is_some()
            || self.streams.iter().any(|(_, it)| it.has_backlog() || it.is_due())
    }

    /// The peers for which messages are still queued.
    pub(crate) fn undelivered(&self) -> impl Iterator<Item = usize> {
        self.streams.iter().filter(|(_, stream)| stream.holds_messages()).map(|(peer, _)| peer)
    }

    /// Writes the frames that were just queued. Eager messages that must wait behind others are
    /// copied, so that their sends end.
    #[inline]
    pub(super) fn flush_all(&mut self) {
        while let Some(peer) = self.streams.unflushed.pop() {
            self.write(peer, usize::MAX);
            if self.streams.get(peer).has_output() {
                self.copy_eager(peer, false);
            }
        }
    }

    /// Ends the eager sends that wait at the front of their streams, and says whether there were any.
    pub(crate) fn end_eager_sends(&mut self) -> bool {
        (0..self.streams.open.len())
            .fold(false, |any, at| self.copy_eager(self.streams.open[at], true) | any)
    }

    fn copy_eager(&mut self, peer: usize, front: bool) -> bool {
        let copied = self.streams.get(peer).copy_eager(front);
        self.needs_thread |= self.streams.get(peer).has_backlog() && (!front || !copied.is_empty());
        for &(group, id) in &copied {
            self.groups.get_mut(&group).into_iter().for_each(|it| it.finish(&mut self.streams, id));
        }
        !copied.is_empty()
    }

    #[inline]
    fn write(&mut self, peer: usize, steps: usize) -> bool {
        for step in 0..steps {
            match self.streams.get(peer).write() {
                Ok(Step::Finished(Frame { header, payload: Payload::Lent(_, id) })) => {
                    let traffic = self.groups.get_mut(&header.group);
                    traffic.into_iter().for_each(|it| it.written(&mut self.streams, id, header));
                }
                Ok(Step::Finished(_)) => {}
                Ok(Step::Stuck) => return step > 0,
                Ok(_) => break,
                Err(cause) => self.streams.events.push_back(Event::Broken(peer, cause.into())),
            }
        }
        true
    }

    #[inline]
    fn read(&mut self, peer: usize) -> bool {
        for step in 0..STEPS {
            if !self.streams.should_read(peer) {
                return step > 0;
            }
            let stream = self.streams.get(peer);
            let outcome = match stream.read() {
                Ok(Step::Header(header)) => self.header_arrived(peer, header),
                Ok(Step::Finished(frame)) => self.arrived(peer, frame),
                // No poll of the socket would show what is left.
                Ok(Step::Moved) if stream.wire.has_buffered_input() => continue,
                Ok(Step::Moved) => break,
                Ok(Step::Stuck) if stream.is_gone && matches!(stream.wire, Wire::Pipe(_)) => {
                    Err(io::ErrorKind::UnexpectedEof.into())
                }
                Ok(Step::Stuck) => return step > 0,
                Err(cause) => Err(cause),
            };
            if let Err(cause) = outcome {
                self.close(peer, cause);
                break;
            }
        }
        true
    }

    /// See [`Wire::read_whole`].
    #[inline(never)]
    pub(super) fn read_whole_from_socket(
        &mut self,
        peer: usize,
        header: Header,
        into: &mut [u8],
    ) -> Option<bool> {
        let is_awaited = self.streams.should_read(peer);
        let wire = &mut self.streams.get(peer).wire;
        let outcome = wire.read_whole(&header.to_bytes(), into);
        // The thread may be asleep on the socket, for a frame that was read along with this one.
        let is_taken = matches!(outcome, Ok(Some(true)));
        self.needs_thread |= is_awaited && is_taken && wire.has_buffered_input();
        outcome.unwrap_or_else(|cause| {
            self.close(peer, cause);
            Some(false)
        })
    }

    #[inline]
    fn header_arrived(&mut self, peer: usize, header: Header) -> io::Result<()> {
        let place = match addressee(self.groups.get_mut(&header.group), peer) {
            Some((traffic, rank)) => traffic.place_for(&mut self.streams, rank, header)?,
            None => None,
        };
        let stream = self.streams.get(peer);
        stream.read_into(header, place);
        // With no payload, no more bytes will come to say that the frame is there.
        match header.payload_len() {
            0 => match stream.read()? {
                Step::Finished(frame) => self.arrived(peer, frame),
                _ => Ok(()),
            },
            _ => Ok(()),
        }
    }

    #[inline]
    pub(super) fn arrived(&mut self, peer: usize, frame: Frame) -> io::Result<()> {
        let header = frame.header;
        let is_known = self.groups.contains_key(&header.group);
        match (header.kind, addressee(self.groups.get_mut(&header.group), peer), &frame.payload) {
            (Kind::Credit, ..) => {
                let credit = &mut self.streams.get(peer).credit;
                *credit = credit.saturating_add(header.number() as usize);
            }
            (Kind::Left, addressee, Payload::Owned(bytes)) => {
                let departure: Departure = postcard::from_bytes(bytes).map_err(|_| nonsense())?;
                self.streams.get(peer).announced -= 1;
                self.streams.events.push_back(Event::Left(header.group, departure));
                addressee.into_iter().for_each(|(it, rank)| it.end_peer(&mut self.streams, rank));
            }
            (_, Some((traffic, rank)), _) => traffic.arrived(&mut self.streams, rank, frame)?,
            (Kind::Eager, None, _) if !is_known && header.call().kind().is_none() => {
                self.streams.events.push_back(Event::Early(header.group));
                self.early.entry(header.group).or_default().push((peer, frame));
            }
            _ => self.streams.owe(peer, header.charge()),
        }
        if matches!(header.kind, Kind::Credit | Kind::Grant) {
            self.push_starved(peer);
        }
        Ok(())
    }

    /// So a small send never depends on how soon credit came back.
    fn push_starved(&mut self, peer: usize) {
        while let Some(&(group, number)) = self.streams.get(peer).starved.front() {
            let addressee = addressee(self.groups.get_mut(&group), peer);
            if addressee
                .is_some_and(|(traffic, rank)| !traffic.push(&mut self.streams, rank, number))
            {
                return;
            }
            self.streams.get(peer).starved.pop_front();
        }
    }

    pub(crate) fn attach(&mut self, peer: usize, socket: dist_net::Stream) {
        let stream = self.streams.get(peer);
        if matches!(stream.wire, Wire::Absent(_)) {
            stream.wire = Wire::over(socket);
            self.streams.unflushed.push(peer);
            self.flush_all();
            self.streams.has_news = true;
        }
    }

    pub(crate) fn drain(&mut self, peer: usize, closing: bool) {
        let stream = self.streams.get(peer);
        stream.is_draining |= closing;
        stream.announced += isize::from(!closing);
    }

    /// The peer will write no more. If it `has_stream`, that may still be connecting here.
    pub(crate) fn let_go(&mut self, peer: usize, has_stream: bool) {
        let stream = self.streams.get(peer);
        (stream.is_gone, stream.is_draining) = (true, true);
        if matches!(stream.wire, Wire::Closed)
            || (matches!(stream.wire, Wire::Absent(_)) && !has_stream)
        {
            self.end(peer);
        }
    }

    /// Nothing more can be read from `peer`. Whether it has left is for the control links to say.
    pub(crate) fn close(&mut self, peer: usize, cause: io::Error) {
        let stream = self.streams.get(peer);
        stream.wire = Wire::Closed;
        match stream.is_gone {
            true => self.end(peer),
            false => self.streams.events.push_back(Event::Broken(peer, cause.into())),
        }
    }

    /// All that will come from `peer` has been read.
    pub(crate) fn end(&mut self, peer: usize) {
        let stream = self.streams.get(peer);
        (stream.wire, stream.is_gone, stream.has_ended) = (Wire::Closed, true, true);
        for traffic in self.groups.values_mut() {
            if let Some((traffic, rank)) = addressee(Some(traffic), peer) {
                traffic.end_peer(&mut self.streams, rank);
            }
        }
        self.streams.unflushed.push(peer);
        self.flush_all();
    }
}
