//! What a group does with the frames that arrive for it, and with its own once they are written.
#![allow(unsafe_code)]

use std::io;

use dist_core::backend::{Signature, copy, fingerprint};
use dist_core::{Envelope, Error, ErrorKind};

use super::Event;
use super::frame::{COLLECTIVE_TAG, FRAME_BYTES, Header, Kind};
use super::stream::{Frame, Payload, nonsense};
use super::streams::Streams;
use super::traffic::{Body, Offer, Traffic, TransferId, Unexpected};
use crate::control::Question;
use crate::members::Members;

impl Header {
    pub(super) fn envelope(&self, from: usize) -> Option<Envelope> {
        let dtype = self.call().dtype()?;
        Some(Envelope::new(from, self.len / dtype.size(), dtype))
    }
}

/// The error for an uneven all-to-all in which rank `from` sends what this one does not expect.
pub(crate) fn counts_differ(members: &Members, from: usize, sent: usize, expected: usize) -> Error {
    let (sender, me) = (members.globals[from], members.globals[members.rank]);
    let message = format!(
        "mismatch: rank {sender} sends {sent} elements to rank {me}, which expects {expected}"
    );
    Error::new(ErrorKind::Mismatch, message).with_peer(sender)
}

/// The signature of forming a group, which is its collective number 0.
pub(crate) fn forming(members: &Members) -> Signature {
    Signature::from_words([0, 0, fingerprint(members.peers.iter().copied())])
}

impl Traffic {
    /// The receive's buffer, if the payload of `header` can go straight there.
    #[inline]
    pub(super) fn place_for(
        &mut self,
        streams: &mut Streams,
        rank: usize,
        header: Header,
    ) -> io::Result<Option<Payload>> {
        let id = match header.kind {
            Kind::Eager => self
                .matcher
                .take_posted(header.tag(), rank)
                .filter(|&id| self.accept(streams, id, rank, header)),
            Kind::Data => match self.offers.get(&(rank, header.number())) {
                Some(&Offer::Granted(id)) => Some(id),
                _ => return Err(nonsense()),
            },
            _ => None,
        };
        let Some(id) = id else { return Ok(None) };
        self.expect(streams, id, rank);
        let transfer = self.transfer(id);
        match header.len <= transfer.len - transfer.moved {
            true => Ok(Some(Payload::Lent(transfer.start.wrapping_add(transfer.moved), id))),
            false => Err(nonsense()),
        }
    }

    /// Whether the message with `header` fits the receive that it has matched. If not, the group
    /// is about to fail, and takes no more frames.
    #[inline]
    fn accept(
        &mut self,
        streams: &mut Streams,
        id: TransferId,
        rank: usize,
        header: Header,
    ) -> bool {
        self.unpost(streams, id, Some(rank));
        let transfer = self.transfer(id);
        let fits = match transfer.envelope.zip(header.envelope(rank)) {
            None => (header.call(), header.len) == (transfer.call, transfer.len),
            Some((slot, envelope)) => {
                let fits =
                    Some(envelope.dtype) == transfer.call.dtype() && header.len <= transfer.len;
                if fits {
                    transfer.len = header.len;
                    // SAFETY: the slot is borrowed by the call, as its buffer is.
                    unsafe { slot.0.write(envelope) };
                }
                fits
            }
        };
        if !fits {
            self.has_failed = true;
            streams.events.push_back(self.misfit(id, rank, header));
        }
        fits
    }

    #[cold]
    fn misfit(&mut self, id: TransferId, rank: usize, header: Header) -> Event {
        let (group, members) = (self.id, self.members.clone());
        let (transfer, theirs) = (self.transfer(id), header.call());
        let (call, [sender, me]) =
            (transfer.call, [rank, members.rank].map(|it| members.globals[it]));
        let dtype = call.dtype().map_or(1, |dtype| dtype.size());
        let mismatch = |message| Error::new(ErrorKind::Mismatch, message);
        let error = if header.tag() != COLLECTIVE_TAG {
            let limit = if transfer.envelope.is_some() { "at most " } else { "" };
            let (kind, count) = (call.dtype().map_or("", |it| it.name()), transfer.len / dtype);
            mismatch(format!(
                "mismatch: a message does not fit its receive\n  rank {sender}: {theirs}\n  \
                 rank {me}: recv ({kind}, count {limit}{count}, from group rank {rank}, tag {})",
                call.tag()
            ))
            .with_peer(sender)
        } else if call.sequence() == 0 {
            mismatch(format!(
                "mismatch: the order of the members differs between rank {sender} and rank {me}"
            ))
        } else if call == theirs {
            counts_differ(&members, rank, header.len / dtype, transfer.len / dtype)
        } else {
            let other = members.peers[rank];
            return Event::Ask(group, Question::Mismatch { call, other, theirs });
        };
        Event::Fail(group, error)
    }

    /// Gives a receive the message that it has matched.
    pub(super) fn deliver(
        &mut self,
        streams: &mut Streams,
        id: TransferId,
        rank: usize,
        message: Unexpected,
    ) {
        let (peer, fits) =
            (self.members.peers[rank], self.accept(streams, id, rank, message.header));
        match message.body {
            Body::Arrived(bytes, charge) => {
                streams.owe(peer, charge);
                if fits {
                    self.fill(streams, id, &bytes);
                }
            }
            Body::Requested(number) if fits => {
                self.offers.insert((rank, number), Offer::Granted(id));
                self.expect(streams, id, rank);
                streams.send(peer, Frame::bare(Header::numbered(Kind::Grant, self.id, number, 0)));
            }
            Body::Requested(number) => _ = self.offers.remove(&(rank, number)),
        }
    }

    fn fill(&mut self, streams: &mut Streams, id: TransferId, bytes: &[u8]) {
        let transfer = self.transfer(id);
        assert_eq!(bytes.len(), transfer.len);
        // SAFETY: the receive is pending, so its buffer is valid for its length.
        unsafe { copy(bytes.as_ptr(), transfer.start, bytes.len()) };
        self.finish(streams, id);
    }

    /// A whole frame has come from `rank`.
    #[inline]
    pub(super) fn arrived(
        &mut self,
        streams: &mut Streams,
        rank: usize,
        frame: Frame,
    ) -> io::Result<()> {
        let (header, peer) = (frame.header, self.members.peers[rank]);
        let bytes = match frame.payload {
            Payload::Owned(bytes) => bytes,
            Payload::Lent(_, id) => {
                streams.owe(peer, header.charge());
                if self.advance(id, header.len) {
                    if header.kind == Kind::Data {
                        self.offers.remove(&(rank, header.number()));
                    }
                    self.finish(streams, id);
                }
                return Ok(());
            }
        };
        match header.kind {
            Kind::Eager => self.offer(streams, rank, header, Body::Arrived(bytes, header.charge())),
            Kind::Request => {
                let number = self.peers[rank].requests_seen;
                self.peers[rank].requests_seen += 1;
                self.offer(streams, rank, header, Body::Requested(number));
            }
            // It has no transfer if its payload was pushed first.
            Kind::Grant => {
                if let Some(id) = self.requested.remove(&(rank, header.number())) {
                    self.stop_expecting(streams, id, rank);
                    self.send_piece(streams, id, header);
                }
            }
            Kind::Push => return self.pushed(streams, rank, header, bytes),
            _ => {}
        }
        Ok(())
    }

    /// Counts `len` more bytes of a transfer, and says whether that was all.
    #[inline]
    fn advance(&mut self, id: TransferId, len: usize) -> bool {
        let transfer = self.transfer(id);
        transfer.moved += len;
        transfer.moved == transfer.len
    }

    /// A receive may have been posted while an eager payload was arriving, so this matches again.
    fn offer(&mut self, streams: &mut Streams, rank: usize, header: Header, body: Body) {
        let number = if let Body::Requested(number) = body { Some(number) } else { None };
        let message = Unexpected { header, body };
        if let Some(id) = self.matcher.take_posted(header.tag(), rank) {
            return self.deliver(streams, id, rank, message);
        }
        let key = self.matcher.keep(header.tag(), rank, message);
        self.offers.extend(number.map(|number| ((rank, number), Offer::Unexpected(key))));
        streams.has_news = true;
    }

    fn pushed(
        &mut self,
        streams: &mut Streams,
        rank: usize,
        header: Header,
        bytes: Vec<u8>,
    ) -> io::Result<()> {
        match self.offers.remove(&(rank, header.number())) {
            Some(Offer::Unexpected(key)) => {
                let message = self.matcher.unexpected.get_mut(&key);
                let message =
                    message.filter(|it| it.header.len == bytes.len()).ok_or_else(nonsense)?;
                message.body = Body::Arrived(bytes, header.charge());
                return Ok(());
            }
            Some(Offer::Granted(id)) if self.transfer(id).len != bytes.len() => {
                return Err(nonsense());
            }
            Some(Offer::Granted(id)) => self.fill(streams, id, &bytes),
            None => {}
        }
        streams.owe(self.members.peers[rank], header.charge());
        Ok(())
    }

    /// Queues the next piece of a granted send. `about` is a frame with its number.
    fn send_piece(&mut self, streams: &mut Streams, id: TransferId, about: Header) {
        let transfer = self.transfer(id);
        let header = Header {
            kind: Kind::Data,
            len: (transfer.len - transfer.moved).min(FRAME_BYTES),
            ..about
        };
        let payload = Payload::Lent(transfer.start.wrapping_add(transfer.moved), id);
        if let Some(rank) = transfer.rank {
            streams.send(self.members.peers[rank], Frame { header, payload });
        }
    }

    /// Sends the payload of a starved request, and says whether it no longer waits for credit.
    pub(super) fn push(&mut self, streams: &mut Streams, rank: usize, number: u64) -> bool {
        let Some(&id) = self.requested.get(&(rank, number)) else { return true };
        let (group, peer) = (self.id, self.members.peers[rank]);
        let transfer = self.transfer(id);
        let header = Header::numbered(Kind::Push, group, number, transfer.len);
        let Some(left) = streams.get(peer).credit.checked_sub(header.charge()) else {
            return false;
        };
        streams.get(peer).credit = left;
        streams.send(peer, Frame { header, payload: Payload::Lent(transfer.start, id) });
        self.requested.remove(&(rank, number));
        true
    }

    /// A frame with a lent payload has been written.
    #[inline]
    pub(super) fn written(&mut self, streams: &mut Streams, id: TransferId, header: Header) {
        match self.advance(id, header.len) {
            true => self.finish(streams, id),
            false => self.send_piece(streams, id, header),
        }
    }
}
