//! The reading side of a connection, which only the I/O thread uses.

use std::io::{self, Read};
use std::sync::Arc;
use std::time::Duration;

use dist_core::{Error, ErrorKind, Result};
use dist_net::{Keepalive, Stream, attempt, input_age, is_delivered};
use mio::{Interest, Registry, Token};

use super::channel::PeerChannel;
use super::frame::{Decoder, Frame, Kind, Malformed};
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
        Self { channel, stream, accepted, decoder: Decoder::default(), last_read: 0 }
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
        let mut stream = &*self.stream;
        let direct = self.decoder.missing() >= scratch.len();
        let read = attempt(|| match direct {
            true => self.decoder.read_part(stream),
            false => stream.read(scratch),
        });
        let mut input = match read.map_err(|cause| self.channel.lost(cause))? {
            None => return Ok(false),
            Some(0) => return Err(self.channel.lost(io::ErrorKind::UnexpectedEof.into())),
            Some(length) => &scratch[..if direct { 0 } else { length }],
        };
        let arrived = self.arrival(node.mailbox.clock);
        while let Some(frame) = self.decoder.next(&mut input).map_err(|_| self.malformed())? {
            self.dispatch(node, frame, arrived, asks).map_err(|_| self.malformed())?;
        }
        Ok(true)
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
        &self,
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
            Kind::Call => {
                let caller = Arc::clone(channel.peer.get().ok_or(Malformed)?);
                channel.admit(head.depth, payload.size())?;
                let deadline = arrived.saturating_add(head.nanos_left);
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
