//! The side of a connection that only the I/O thread uses: the handshake, then reading.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;

use dist_core::auth::Handshake;
use dist_core::{Error, ErrorKind, Result};
use dist_store::__private::{attempt, tune};
use socket2::SockRef;

use super::frame::{Decoder, Frame, Kind, Malformed};
use super::link::Link;
use super::purpose;
use crate::master::Ticket;
use crate::node::Node;
use crate::payload::Payload;
use crate::roster::Card;
use crate::serve::Request;

struct Greeting {
    handshake: Handshake,
    received: Vec<u8>,
    unsent: Vec<u8>,
}

pub(crate) struct Session {
    pub(super) link: Arc<Link>,
    greeting: Option<Box<Greeting>>,
    decoder: Decoder,
}

/// What the I/O thread must act on itself, for it concerns the master's state.
pub(super) type Asks = Vec<(Ticket, Payload)>;

impl Session {
    /// Starts connecting to `peer`. Frames sent meanwhile wait in the link.
    pub(crate) fn dial(node: &Node, peer: Arc<Card>) -> Result<Arc<Link>> {
        let mut address = peer.address;
        if address.ip().is_unspecified() {
            address.set_ip(node.master_ip);
        }
        let stream = mio::net::TcpStream::connect(address).map_err(|cause| {
            peer.blame(ErrorKind::PeerLost, format!("cannot reach {peer} at {address}: {cause}"))
        })?;
        let (handshake, hello) = Handshake::dial(&node.config.credentials, &purpose(&peer.door))?;
        let session = Self::new(node, stream.into(), handshake, hello)?;
        let link = Arc::clone(&session.link);
        link.peer.get_or_init(|| peer);
        node.mailbox.adopt(session)?;
        Ok(link)
    }

    pub(super) fn accept(node: &Node, stream: TcpStream) -> Result<Self> {
        let handshake = Handshake::accept(&node.config.credentials, &purpose(&node.card.door))?;
        Self::new(node, stream, handshake, Vec::new())
    }

    fn new(node: &Node, stream: TcpStream, handshake: Handshake, unsent: Vec<u8>) -> Result<Self> {
        tune(SockRef::from(&stream), node.config.keepalive)
            .map_err(|cause| Error::io("set up a connection", cause))?;
        let greeting = Some(Box::new(Greeting { handshake, received: Vec::new(), unsent }));
        Ok(Self { link: Link::new(stream, &node.mailbox), greeting, decoder: Decoder::default() })
    }

    pub(super) fn is_proven(&self) -> bool {
        self.greeting.is_none()
    }

    /// One short turn. Says whether there may be more to do at once.
    pub(super) fn advance(
        &mut self,
        node: &Arc<Node>,
        scratch: &mut [u8],
        asks: &mut Asks,
    ) -> Result<bool> {
        if !self.is_proven() {
            return self.greet(scratch);
        }
        self.link.flush().into_iter().for_each(|request| request.submit(node));
        let mut stream = &self.link.stream;
        let direct = self.decoder.missing() >= scratch.len();
        let read = attempt(|| match direct {
            true => self.decoder.read_part(stream),
            false => stream.read(scratch),
        });
        let Some(length) = self.check(read)? else { return Ok(false) };
        let mut input = &scratch[..if direct { 0 } else { length }];
        while let Some(frame) = self.decoder.next(&mut input).map_err(|_| self.malformed())? {
            self.dispatch(node, frame, asks).map_err(|_| self.malformed())?;
        }
        Ok(true)
    }

    fn dispatch(&self, node: &Arc<Node>, frame: Frame, asks: &mut Asks) -> Result<(), Malformed> {
        let Frame { head, name, payload } = frame;
        let link = &self.link;
        match head.kind {
            Kind::Hello => {
                let card: Card = payload.decode(String::new).map_err(|_| Malformed)?;
                node.learn(&card, true);
                link.peer.set(Arc::new(card)).map_err(|_| Malformed)?;
            }
            Kind::Call => {
                let caller = Arc::clone(link.peer.get().ok_or(Malformed)?);
                link.admit(head.depth, payload.size())?;
                Request { link: Arc::clone(link), caller, head, name, payload }.submit(node);
            }
            Kind::Ask => asks.push((Ticket { link: link.id, id: head.id }, payload)),
            Kind::Result => link.finish(head.id, Ok(payload))?,
            Kind::Failure => {
                let error = payload.decode(String::new).map_err(|_| Malformed)?;
                link.finish(head.id, Err(error))?;
            }
            Kind::News => {
                let (card, present) = payload.decode(String::new).map_err(|_| Malformed)?;
                node.learn(&card, present);
            }
        }
        Ok(())
    }

    fn greet(&mut self, scratch: &mut [u8]) -> Result<bool> {
        let Some(mut greeting) = self.greeting.take() else { return Ok(true) };
        let progressed = self.exchange(&mut greeting, scratch)?;
        if greeting.handshake.wanted() == 0 && greeting.unsent.is_empty() {
            self.link.open();
            return Ok(true);
        }
        self.greeting = Some(greeting);
        Ok(progressed)
    }

    fn exchange(&self, greeting: &mut Greeting, scratch: &mut [u8]) -> Result<bool> {
        let Greeting { handshake, received, unsent } = greeting;
        let mut stream = &self.link.stream;
        if !unsent.is_empty() {
            let sent = self.check(attempt(|| stream.write(unsent)))?;
            unsent.drain(..sent.unwrap_or(0));
            return Ok(sent.is_some());
        }
        let wanted = &mut scratch[..handshake.wanted() - received.len()];
        let Some(length) = self.check(attempt(|| stream.read(wanted)))? else { return Ok(false) };
        received.extend_from_slice(&wanted[..length]);
        if received.len() == handshake.wanted() {
            let step = handshake.feed(&std::mem::take(received));
            *unsent = step.send;
            if let Some(Err(refusal)) = step.outcome {
                // A fresh socket has room for these few bytes, which tell the other side why.
                _ = stream.write(unsent);
                let describe = |peer| format!("cannot connect to {peer}: {}", refusal.message());
                return Err(self.link.blame(refusal.kind(), describe));
            }
        }
        Ok(true)
    }

    /// Passes on a count of bytes moved, or `None` for a socket that is not ready.
    fn check(&self, moved: io::Result<Option<usize>>) -> Result<Option<usize>> {
        use io::ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset};
        const ENDED: &str = "its process ended or shut RPC down";
        let cause = match moved {
            Ok(Some(0)) => ENDED.to_owned(),
            Ok(moved) => return Ok(moved),
            Err(cause) => match cause.kind() {
                BrokenPipe | ConnectionRefused | ConnectionReset => ENDED.to_owned(),
                _ => cause.to_string(),
            },
        };
        Err(self.link.blame(ErrorKind::PeerLost, |peer| format!("lost {peer}: {cause}")))
    }

    fn malformed(&self) -> Error {
        self.link.blame(ErrorKind::Protocol, |peer| format!("{peer} sent bytes that make no sense"))
    }
}
