//! The sends to one peer and the receives from it.
//!
//! The message at the head of a channel is left for the receive that waits for its tag; if there is
//! none, it is stashed to clear the way.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use dist_core::backend::{Op, Signature};
use dist_core::{Error, ErrorKind, OpKind};
use mio::Interest;

use super::channel::{Channel, attend};
use super::frame::{Header, Incoming, Outgoing, fill};
use crate::control::Control;
use crate::wait::{Stop, Waiter};

/// What a stashed message counts as, beyond its payload.
const STASH_OVERHEAD: usize = 128;
/// The receive for a message that is too large to stash may be starting on another thread.
const OVERFULL_WAIT: Duration = Duration::from_millis(500);

#[derive(Debug)]
pub(super) struct Desk {
    channel: Channel,
    /// How many requests have come here and are not done.
    open: usize,
    /// Whether a send has begun and not ended.
    is_writing: bool,
    inbox: Inbox,
}

#[derive(Debug, Default)]
struct Inbox {
    head: Incoming,
    /// The tags that receives are waiting for.
    awaited: Vec<u32>,
    /// What has arrived of the head message, if it is on its way into the stash.
    stashing: Option<(Vec<u8>, usize)>,
    stash: VecDeque<(Header, Vec<u8>)>,
    stashed_bytes: usize,
    /// Since when the head message has been too large for the stash.
    overfull_since: Option<Instant>,
}

/// The progress of one send or receive.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Request {
    /// An earlier request of the batch that must finish first.
    pub(super) after: Option<usize>,
    has_come: bool,
    has_begun: bool,
    pub(super) is_done: bool,
    sent: Outgoing,
    filled: usize,
}

impl Request {
    pub(super) fn after(after: Option<usize>) -> Self {
        Self { after, ..Self::default() }
    }
}

/// A receive, and what is needed to judge a message for it.
pub(super) struct Wish<'a> {
    pub(super) op: &'a Op<'a>,
    pub(super) control: &'a Control,
    pub(super) stash_bytes: usize,
}

impl Wish<'_> {
    /// The header of a message that fits.
    #[inline]
    fn header(&self) -> Header {
        let Self { op, control, .. } = self;
        let mut send = Op::new(OpKind::Send, op.output, op.input);
        (send.peer, send.tag) = (control.rank, op.tag);
        Header { call: Signature::of(&send, 0), len: op.output.bytes() as u64 }
    }

    fn check(&self, header: Header) -> Result<(), Stop> {
        let Self { op, control, .. } = self;
        if header == self.header() {
            return Ok(());
        }
        let message = format!(
            "mismatch: a message does not fit its receive\n  rank {}: {}\n  rank {}: {}",
            control.global(op.peer),
            header.call,
            control.global(control.rank),
            Signature::of(op, 0),
        );
        Err(Stop::Failed(
            Error::new(ErrorKind::Mismatch, message).with_peer(control.global(op.peer)),
        ))
    }

    fn overflow(&self) -> Stop {
        let Self { op, control, stash_bytes } = self;
        let message = format!(
            "rank {} sent rank {} over {stash_bytes} bytes with other tags ahead of tag {}\n  \
             receive those first, or raise the setting cpu.stash_bytes",
            control.global(op.peer),
            control.global(control.rank),
            op.tag,
        );
        Stop::Failed(
            Error::new(ErrorKind::LimitExceeded, message).with_peer(control.global(op.peer)),
        )
    }
}

impl Desk {
    pub(super) fn new(channel: Channel) -> Self {
        Self { channel, open: 0, is_writing: false, inbox: Inbox::default() }
    }

    /// Sends a short message through shared memory, if nothing is in the way.
    #[inline]
    pub(super) fn send_at_once(&mut self, call: Signature, payload: &[u8]) -> bool {
        let head = Header { call, len: payload.len() as u64 }.to_bytes();
        self.open == 0
            && self.channel.as_pipe().is_some_and(|pipe| pipe.write_whole(&head, payload))
    }

    /// Receives a short message through shared memory, if it fits and nothing is ahead of it.
    #[inline]
    pub(super) fn receive_at_once(
        &mut self,
        wish: &Wish<'_>,
        buffer: &mut [u8],
        waiter: &Waiter<'_>,
    ) -> bool {
        let is_clear = self.open == 0 && self.inbox.head.is_empty() && self.inbox.stash.is_empty();
        let pipe = self.channel.as_pipe().filter(|_| is_clear);
        pipe.is_some_and(|pipe| pipe.read_whole(&wish.header().to_bytes(), buffer, waiter))
    }

    /// Keeps count after a step of `request`, and says whether other requests are open here.
    pub(super) fn has_others_than(&mut self, request: &mut Request) -> bool {
        self.open += usize::from(!std::mem::replace(&mut request.has_come, true));
        let has_others = self.open > 1;
        self.open -= usize::from(request.is_done);
        has_others
    }

    pub(super) fn send(
        &mut self,
        call: Signature,
        payload: &[u8],
        request: &mut Request,
        drowsy: bool,
    ) -> Result<bool, Stop> {
        if self.is_writing && !request.has_begun {
            return Ok(false);
        }
        request.has_begun = true;
        self.is_writing = true;
        let moved = attend(&mut self.channel, drowsy, Interest::WRITABLE, |channel| {
            Ok(request.sent.advance(channel, call, payload))
        })?;
        request.is_done = request.sent.is_done(payload.len());
        self.is_writing = !request.is_done;
        Ok(moved)
    }

    pub(super) fn receive(
        &mut self,
        wish: &Wish<'_>,
        buffer: &mut [u8],
        request: &mut Request,
        drowsy: bool,
    ) -> Result<bool, Stop> {
        let (inbox, tag) = (&mut self.inbox, wish.op.tag);
        // Another thread is receiving with this tag, and may be halfway through a message.
        if !request.has_begun && inbox.awaited.contains(&tag) {
            return Ok(false);
        }
        if !std::mem::replace(&mut request.has_begun, true) {
            inbox.awaited.push(tag);
        }
        let moved = if let Some((header, payload)) = inbox.unstash(tag) {
            wish.check(header)?;
            buffer.copy_from_slice(&payload);
            request.is_done = true;
            true
        } else if inbox.is_held_for_another(tag) {
            false
        } else {
            attend(&mut self.channel, drowsy, Interest::READABLE, |channel| {
                let moved = inbox.head.advance(channel);
                let Some(header) = inbox.head.header() else { return Ok(moved) };
                if inbox.is_held_for_another(tag) {
                    return Ok(moved);
                }
                if inbox.stashing.is_some() || header.call.tag() != tag {
                    return Ok(inbox.stash_head(channel, header, wish)? | moved);
                }
                wish.check(header)?;
                inbox.overfull_since = None;
                let moved = fill(channel, buffer, &mut request.filled) | moved;
                if request.filled == buffer.len() {
                    (request.is_done, inbox.head) = (true, Incoming::default());
                }
                Ok(moved || request.is_done)
            })?
        };
        if request.is_done {
            inbox.awaited.retain(|&awaited| awaited != tag);
        }
        Ok(moved)
    }
}

impl Inbox {
    fn is_held_for_another(&self, tag: u32) -> bool {
        let head = self.head.header().map(|header| header.call.tag());
        self.stashing.is_none()
            && head.is_some_and(|head| head != tag && self.awaited.contains(&head))
    }

    fn unstash(&mut self, tag: u32) -> Option<(Header, Vec<u8>)> {
        let index = self.stash.iter().position(|(header, _)| header.call.tag() == tag)?;
        let (header, payload) = self.stash.remove(index)?;
        self.stashed_bytes -= STASH_OVERHEAD + payload.len();
        Some((header, payload))
    }

    fn stash_head(
        &mut self,
        channel: &mut Channel,
        header: Header,
        wish: &Wish<'_>,
    ) -> Result<bool, Stop> {
        let len = usize::try_from(header.len).unwrap_or(usize::MAX);
        if len.saturating_add(STASH_OVERHEAD + self.stashed_bytes) > wish.stash_bytes {
            let patience = self.overfull_since.get_or_insert_with(Instant::now).elapsed();
            return if patience < OVERFULL_WAIT { Ok(false) } else { Err(wish.overflow()) };
        }
        let (payload, filled) = self.stashing.get_or_insert_default();
        // Memory follows the bytes that arrive, not the length that is announced.
        payload.resize(len.min(*filled + (1 << 20)), 0);
        let moved = fill(channel, payload, filled);
        let Some((payload, _)) = self.stashing.take_if(|(_, filled)| *filled == len) else {
            return Ok(moved);
        };
        self.stashed_bytes += STASH_OVERHEAD + len;
        self.stash.push_back((header, payload));
        (self.head, self.overfull_since) = Default::default();
        Ok(true)
    }
}
