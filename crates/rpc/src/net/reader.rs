//! The reading side of a connection, which only the I/O thread uses.

use std::io::{self, Read};
use std::sync::Arc;
use std::time::Duration;

use dist_core::{Error, ErrorKind, Result};
use dist_net::{Keepalive, Stream, attempt, input_age, is_delivered};
use mio::{Interest, Registry, Token};

use super::channel::PeerChannel;
use super::frame::{Decoder, Frame, Kind, Malformed};
use super::loan::{Direction, Loan};
use super::mailbox::Mailbox;
use crate::master::ReplyTo;
use crate::node::Node;
use crate::roster::MemberInfo;
use crate::serve::Request;
use crate::spin::{Clock, Moment};
use dist_core::codec::Payload;

/// After a gap this long between reads, the kernel is asked how long the input has waited.
const LONG_GAP: Duration = Duration::from_millis(20);

pub(super) struct Reader {
    pub(super) channel: Arc<PeerChannel>,
    stream: Arc<Stream>,
    accepted: bool,
    decoder: Decoder,
    /// The bytes of the current piece that are still to come, and their place if they have one.
    piece: (usize, Option<Arc<Loan>>),
    last_read: Moment,
}

/// What the I/O thread must act on itself, for it concerns the master's state.
pub(super) type MasterRequests = Vec<(ReplyTo, Payload)>;

impl Reader {
    pub(super) fn accept(
        mut stream: Stream,
        mailbox: &Arc<Mailbox>,
        registry: &Registry,
    ) -> io::Result<Self> {
        let (channel, interest) =
            (PeerChannel::new(mailbox), Interest::READABLE | Interest::WRITABLE);
        registry.register(&mut stream, Token(channel.id), interest)?;
        Ok(Self::new(channel, stream, true))
    }

    pub(super) fn new(channel: Arc<PeerChannel>, stream: Stream, accepted: bool) -> Self {
        let stream = Arc::new(stream);
        channel.open(Arc::clone(&stream));
        let (decoder, piece) = Default::default();
        Self { channel, stream, accepted, decoder, piece, last_read: 0 }
    }

    /// One short turn. Says whether there may be more to do at once.
    pub(super) fn advance(
        &mut self,
        node: &Arc<Node>,
        scratch: &mut [u8],
        asks: &mut MasterRequests,
    ) -> Result<bool> {
        self.channel.check()?;
        self.channel.flush().into_iter().for_each(|request| request.submit(node));
        let read = attempt(|| self.read(scratch)).map_err(|cause| self.channel.lost(cause))?;
        let Some(length) = read else { return Ok(false) };
        let (mut input, arrived) = (&scratch[..length], self.arrival(node.mailbox.clock));
        while let Some(frame) = self.next_frame(&mut input).map_err(|_| self.malformed())? {
            self.dispatch(node, frame, arrived, asks).map_err(|_| self.malformed())?;
        }
        Ok(true)
    }

    /// Reads once: into the bytes' own place if it can, or else so many into `scratch`.
    fn read(&mut self, scratch: &mut [u8]) -> io::Result<usize> {
        let (mut stream, (left, pages)) = (&*self.stream, &mut self.piece);
        let (read, in_scratch) = if let Some(read) =
            pages.as_ref().filter(|_| *left > 0).and_then(|pages| pages.read(stream, *left))
        {
            (read.inspect(|read| *left -= read)?, false)
        } else if self.decoder.missing() >= scratch.len() {
            (self.decoder.read_part(stream)?, false)
        } else {
            let most = match self.channel.loans.expect_pieces() {
                true => scratch.len().min(left.saturating_add(self.decoder.before_pieces())),
                false => scratch.len(),
            };
            (stream.read(&mut scratch[..most])?, true)
        };
        match read {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            _ => Ok(if in_scratch { read } else { 0 }),
        }
    }

    fn next_frame(&mut self, input: &mut &[u8]) -> Result<Option<Frame>, Malformed> {
        if let (left @ 1.., pages) = &mut self.piece {
            let (taken, rest) = input.split_at(input.len().min(*left));
            pages.as_ref().map_or(Ok(()), |pages| pages.fill(taken))?;
            (*left, *input) = (*left - taken.len(), rest);
        }
        self.decoder.next(input)
    }

    /// When what was just read had arrived, at the latest. This process may have been paused since.
    fn arrival(&mut self, clock: Clock) -> Moment {
        let now = clock.now();
        self.last_read = if self.accepted && now - self.last_read > LONG_GAP.as_nanos() as Moment {
            let age = input_age(&self.stream).as_nanos() as Moment;
            clock.now().saturating_sub(age)
        } else {
            now
        };
        self.last_read
    }

    fn dispatch(
        &mut self,
        node: &Arc<Node>,
        frame: Frame,
        arrived: Moment,
        asks: &mut MasterRequests,
    ) -> Result<(), Malformed> {
        let Frame { head, name, payload } = frame;
        let channel = &self.channel;
        match head.kind {
            Kind::Hello => {
                let info: MemberInfo = payload.decode(String::new).map_err(|_| Malformed)?;
                node.learn(&info, true);
                channel.peer.set(Arc::new(info)).map_err(|_| Malformed)?;
            }
            Kind::Call | Kind::CallWithPages => {
                let caller = Arc::clone(channel.peer.get().ok_or(Malformed)?);
                channel.admit(head.depth, payload.size())?;
                let deadline = arrived.saturating_add(head.amount);
                Request { channel: Arc::clone(channel), caller, head, deadline, name, payload }
                    .submit(node);
            }
            Kind::MasterRequest => {
                asks.push((ReplyTo { channel: channel.id, id: head.id }, payload))
            }
            Kind::Result => channel.finish(head.id, Ok(payload))?,
            Kind::Failure => {
                let error = payload.decode(String::new).map_err(|_| Malformed)?;
                channel.finish(head.id, Err(error))?;
            }
            Kind::Ready => channel.send_pages(head.id),
            Kind::Piece => {
                let bytes = usize::try_from(head.amount).map_err(|_| Malformed)?;
                let pages = channel.loans.get(head.id, Direction::Receive);
                pages.as_ref().map_or(Ok(()), |pages| pages.expect(bytes))?;
                self.piece = (bytes, pages);
            }
            Kind::Summons => {
                let (terms, master) = payload.decode(String::new).map_err(|_| Malformed)?;
                // Closing the connection declines.
                node.accept_summons(terms, master).then_some(()).ok_or(Malformed)?;
            }
            Kind::News => {
                let (info, present) = payload.decode(String::new).map_err(|_| Malformed)?;
                node.learn(&info, present);
            }
        }
        Ok(())
    }

    pub(super) fn check(&self, keepalive: Keepalive) -> Result<()> {
        keepalive.check(&self.stream).map_err(|cause| self.channel.lost(cause))
    }

    /// Whether closing now could lose an answer. Answers flow from the side that accepted.
    pub(super) fn has_undelivered_answers(&self) -> bool {
        self.accepted && !(self.channel.is_flushed() && is_delivered(&self.stream))
    }

    fn malformed(&self) -> Error {
        self.channel
            .blame(ErrorKind::Protocol, |peer| format!("{peer} sent bytes that make no sense"))
    }
}
