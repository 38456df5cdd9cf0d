//! The frames to and from one peer, which all groups share.
//!
//! A frame that has begun must be finished, even if its group fails. So a payload is either lent
//! by a transfer or owned here, and can turn from the first into the second at any moment.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::{io, mem, slice};

use super::frame::{HEADER, Header, Kind, OVERHEAD};
use super::traffic::TransferId;
use super::wire::Wire;
use crate::members::GroupId;

#[derive(Debug)]
pub(super) enum Payload {
    /// Valid for the header's length, for as long as the transfer is pending.
    Lent(*mut u8, TransferId),
    Owned(Vec<u8>),
}

// SAFETY: what is lent is not in use elsewhere, and the endpoint's lock orders its uses here.
unsafe impl Send for Payload {}

#[derive(Debug)]
pub(super) struct Frame {
    pub(super) header: Header,
    pub(super) payload: Payload,
}

impl Frame {
    pub(super) fn bare(header: Header) -> Self {
        Self { header, payload: Payload::Owned(Vec::new()) }
    }

    #[inline]
    fn bytes(&self) -> &[u8] {
        match &self.payload {
            // SAFETY: see `Payload::Lent`.
            Payload::Lent(start, _) => unsafe { slice::from_raw_parts(*start, self.header.len) },
            Payload::Owned(bytes) => bytes,
        }
    }

    fn backlog(&self) -> usize {
        match &self.payload {
            Payload::Lent(..) => 0,
            Payload::Owned(bytes) => bytes.len() + OVERHEAD,
        }
    }

    /// Copies a lent payload, and returns whose it was.
    fn own(&mut self, backlog: &mut usize) -> Option<TransferId> {
        let Payload::Lent(_, transfer) = self.payload else { return None };
        self.payload = Payload::Owned(self.bytes().to_vec());
        *backlog += self.backlog();
        Some(transfer)
    }
}

#[derive(Debug)]
pub(super) enum Step {
    Stuck,
    Moved,
    /// A header has arrived, whose payload needs a [place](Stream::read_into).
    Header(Header),
    Finished(Frame),
}

#[derive(Debug)]
pub(super) struct Stream {
    pub(super) wire: Wire,
    queue: VecDeque<Frame>,
    /// Of the first frame, with its header.
    written: usize,
    /// How many frames at the queue's end have not been offered a copy yet.
    fresh: usize,
    backlog: usize,
    /// A write has failed. What the peer sent can still be read.
    pub(super) is_broken: bool,
    head: [u8; HEADER],
    /// The frame whose payload is arriving.
    incoming: Option<Frame>,
    /// Of `head`, or of that payload.
    filled: usize,

    /// How many bytes of eager messages may be sent.
    pub(super) credit: usize,
    /// Credit that the peer has not been given back yet.
    pub(super) owed: usize,
    /// The requests that would have been eager but for credit.
    pub(super) starved: VecDeque<(GroupId, u64)>,
    /// How many transfers wait for a frame from the peer.
    pub(super) expected: usize,
    /// `Left` frames that were announced, less those that have come.
    pub(super) announced: isize,
    /// The peer is closing, so all that it sends is to be read.
    pub(super) is_draining: bool,
    /// The peer will write no more.
    pub(super) is_gone: bool,
    /// And all that it wrote has been read.
    pub(super) has_ended: bool,
}

impl Stream {
    pub(super) fn new(wire: Wire, credit: usize) -> Self {
        let (queue, written, fresh, backlog, is_broken, incoming, filled) = Default::default();
        let (owed, starved, expected, announced, is_draining, is_gone, has_ended) =
            Default::default();
        Self {
            wire,
            queue,
            written,
            fresh,
            backlog,
            is_broken,
            head: [0; HEADER],
            incoming,
            filled,
            credit,
            owed,
            starved,
            expected,
            announced,
            is_draining,
            is_gone,
            has_ended,
        }
    }

    #[inline]
    pub(super) fn has_frames(&self) -> bool {
        !self.queue.is_empty()
    }

    #[inline]
    pub(super) fn has_output(&self) -> bool {
        !self.queue.is_empty() && !self.is_broken
    }

    /// Whether a frame waits that no caller does.
    #[inline]
    pub(super) fn has_backlog(&self) -> bool {
        self.backlog > 0 && !self.is_broken
    }

    /// Whether messages are queued that the peer may still take.
    pub(super) fn holds_messages(&self) -> bool {
        let is_message =
            |it: &Frame| matches!(it.header.kind, Kind::Eager | Kind::Data | Kind::Push);
        self.has_output() && !self.is_gone && self.queue.iter().any(is_message)
    }

    /// Whether the peer has asked to be read.
    #[inline]
    pub(super) fn is_due(&self) -> bool {
        (self.is_draining || self.announced > 0) && !matches!(self.wire, Wire::Closed)
    }

    #[inline]
    pub(super) fn is_between_frames(&self) -> bool {
        self.filled == 0 && self.incoming.is_none()
    }

    #[inline]
    pub(super) fn push(&mut self, frame: Frame) {
        self.backlog += frame.backlog();
        self.fresh += 1;
        self.queue.push_back(frame);
    }

    /// Writes some of the first frame. To a peer that has ended, what no user waits for counts as
    /// written.
    #[inline]
    pub(super) fn write(&mut self) -> io::Result<Step> {
        let Some(frame) = self.queue.front() else { return Ok(Step::Stuck) };
        let is_awaited = || match frame.payload {
            Payload::Lent(..) => frame.header.kind != Kind::Eager || frame.header.charge() > 0,
            Payload::Owned(_) => false,
        };
        if !self.has_ended || is_awaited() {
            let (head, body) = (frame.header.to_bytes(), frame.bytes());
            let (head, rest) =
                (&head[self.written.min(HEADER)..], &body[self.written.saturating_sub(HEADER)..]);
            let written = if self.is_broken { Ok(0) } else { self.wire.write(head, rest) };
            let written = written.inspect_err(|_| self.is_broken = true)?;
            self.written += written;
            if written < head.len() + rest.len() {
                return Ok(if written == 0 { Step::Stuck } else { Step::Moved });
            }
        }
        (self.written, self.backlog) = (0, self.backlog - frame.backlog());
        Ok(self.queue.pop_front().map_or(Step::Stuck, Step::Finished))
    }

    /// Writes a frame past the queue, which is empty, and keeps a copy if some of it is left.
    #[inline]
    pub(super) fn write_or_keep(&mut self, header: Header, body: &[u8]) -> io::Result<()> {
        let written = self.wire.write(&header.to_bytes(), body);
        let written = written.inspect_err(|_| self.is_broken = true)?;
        if written < HEADER + body.len() {
            self.push(Frame { header, payload: Payload::Owned(body.to_vec()) });
            self.written = written;
        }
        Ok(())
    }

    /// Copies the eager messages that have just queued behind others, or else the one at the
    /// front, and returns the transfers that this ends.
    pub(super) fn copy_eager(&mut self, front: bool) -> Vec<(GroupId, TransferId)> {
        let len = if self.has_ended { 0 } else { self.queue.len() };
        let fresh = len.saturating_sub(mem::take(&mut self.fresh)).max(1).min(len);
        let backlog = &mut self.backlog;
        let copy = |frame: &mut Frame| {
            Some((frame.header.group, (frame.header.charge() > 0).then(|| frame.own(backlog))??))
        };
        self.queue
            .range_mut(if front { 0..len.min(1) } else { fresh..len })
            .filter_map(copy)
            .collect()
    }

    /// Lets go of the buffers of `group`. If it has failed, frames that have not begun are dropped.
    pub(super) fn release(&mut self, group: GroupId, has_failed: bool) {
        let mut has_begun = self.written > 0;
        self.queue.retain_mut(|frame| {
            let is_ours = frame.header.group == group && frame.header.kind != Kind::Credit;
            let is_kept = mem::take(&mut has_begun) || !is_ours || !has_failed;
            if !is_kept {
                self.backlog -= frame.backlog();
                self.credit = self.credit.saturating_add(frame.header.charge());
            } else if is_ours {
                frame.own(&mut self.backlog);
            }
            is_kept
        });
        let is_lent =
            |it: &&mut Frame| it.header.group == group && matches!(it.payload, Payload::Lent(..));
        if let Some(frame) = self.incoming.as_mut().filter(is_lent) {
            frame.payload = Payload::Owned(vec![0; frame.header.payload_len()]);
        }
    }

    /// Reads some of the next header or payload.
    #[inline]
    pub(super) fn read(&mut self) -> io::Result<Step> {
        let into = match &mut self.incoming {
            None => &mut self.head[..],
            Some(Frame { payload: Payload::Owned(bytes), .. }) => bytes,
            // SAFETY: see `Payload::Lent`.
            Some(Frame { header, payload: Payload::Lent(start, _) }) => unsafe {
                slice::from_raw_parts_mut(*start, header.len)
            },
        };
        if self.filled < into.len() {
            let read = self.wire.read(&mut into[self.filled..])?;
            self.filled += read;
            if self.filled < into.len() {
                return Ok(if read == 0 { Step::Stuck } else { Step::Moved });
            }
        }
        self.filled = 0;
        match self.incoming.take() {
            Some(frame) => Ok(Step::Finished(frame)),
            None => Header::from_bytes(&self.head).map(Step::Header).ok_or_else(nonsense),
        }
    }

    /// Says where the payload of `header` goes: to a posted receive, or else to memory of our own.
    #[inline]
    pub(super) fn read_into(&mut self, header: Header, receive: Option<Payload>) {
        let payload = receive.unwrap_or_else(|| Payload::Owned(vec![0; header.payload_len()]));
        self.incoming = Some(Frame { header, payload });
    }
}

pub(super) fn nonsense() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "it sent a frame that makes no sense")
}
