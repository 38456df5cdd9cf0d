//! Tagged sends and receives, from any number of threads.
//!
//! A thread only ever touches its own call's buffers. The message at the head of a channel is left
//! for the receive that waits for its tag; if there is none, it is stashed to clear the way.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use dist_core::backend::{Op, Signature};
use dist_core::{Error, ErrorKind, OpKind};
use mio::Interest;

use super::Lane;
use super::channel::{Channel, Routes, attend};
use super::frame::{Header, Incoming, Outgoing, fill};
use crate::control::Control;
use crate::lock;
use crate::wait::{Poll, Stop, Waiter};

/// What a stashed message counts as, beyond its payload.
const STASH_OVERHEAD: usize = 128;
/// The receive for a message that is too large to stash may be starting on another thread.
const OVERFULL_WAIT: Duration = Duration::from_millis(500);

#[derive(Debug)]
pub(crate) struct Mailroom {
    routes: Routes,
    stash_bytes: usize,
    desks: Box<[OnceLock<Box<Mutex<Desk>>>]>,
}

/// All that concerns one peer.
#[derive(Debug)]
struct Desk {
    channel: Channel,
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
struct Request {
    /// An earlier request of the batch that must finish first.
    after: Option<usize>,
    has_begun: bool,
    is_done: bool,
    sent: Outgoing,
    filled: usize,
}

impl Mailroom {
    pub(crate) fn new(routes: Routes, stash_bytes: usize) -> Self {
        let desks = (0..routes.control.size()).map(|_| OnceLock::new()).collect();
        Self { routes, stash_bytes, desks }
    }

    /// Runs sends and receives. On a stop, it also says which of them was unfinished.
    ///
    /// # Safety
    /// `ops` have passed the group's checks, and their buffers are valid.
    pub(crate) unsafe fn run(
        &self,
        ops: &[Op<'_>],
        waiter: &mut Waiter<'_>,
    ) -> Result<(), (Stop, usize)> {
        let (mut one, mut many);
        let requests: &mut [Request] = if ops.len() == 1 {
            one = [Request::default()];
            &mut one
        } else {
            let alike = |a: &Op<'_>, b: &Op<'_>| {
                (a.kind, a.peer) == (b.kind, b.peer) && (a.kind == OpKind::Send || a.tag == b.tag)
            };
            let after = |index: usize| ops[..index].iter().rposition(|op| alike(op, &ops[index]));
            many = Vec::from_iter(
                (0..ops.len()).map(|i| Request { after: after(i), ..Request::default() }),
            );
            &mut many
        };
        let outcome = waiter.until(self.routes.control.bell(), |drowsy| {
            let mut poll = Poll::Stuck;
            for (index, op) in ops.iter().enumerate() {
                let Request { is_done, after, .. } = requests[index];
                if !is_done && after.is_none_or(|earlier| requests[earlier].is_done) {
                    // SAFETY: the caller's promise is passed on.
                    if unsafe { self.advance(op, &mut requests[index], drowsy)? } {
                        poll = Poll::Moved;
                    }
                }
            }
            Ok(if requests.iter().all(|request| request.is_done) { Poll::Done } else { poll })
        });
        outcome.map_err(|stop| (stop, requests.iter().position(|it| !it.is_done).unwrap_or(0)))
    }

    /// Says whether anything moved.
    unsafe fn advance(
        &self,
        op: &Op<'_>,
        request: &mut Request,
        drowsy: bool,
    ) -> Result<bool, Stop> {
        let control = &*self.routes.control;
        let desk = self.desks[op.peer].get_or_init(|| {
            let channel = Channel::open(&self.routes, op.peer, Lane::Messages);
            Box::new(Mutex::new(Desk { channel, is_writing: false, inbox: Inbox::default() }))
        });
        let mut desk = lock(desk);
        let moved = if op.kind == OpKind::Send {
            // SAFETY: the caller vouches for the buffer.
            let payload = unsafe { std::slice::from_raw_parts(op.input.ptr, op.input.bytes()) };
            desk.send(Signature::of(op, 0), payload, request, drowsy)?
        } else {
            // SAFETY: the caller vouches for the buffer.
            let buffer =
                unsafe { std::slice::from_raw_parts_mut(op.output.ptr, op.output.bytes()) };
            desk.receive(
                &Wish { op, control, stash_bytes: self.stash_bytes },
                buffer,
                request,
                drowsy,
            )?
        };
        drop(desk);
        if moved {
            // Another thread may be asleep behind this request, or its message be at the head now.
            control.bell().ring();
        }
        Ok(moved)
    }
}

/// A receive, and what is needed to judge a message for it.
struct Wish<'a> {
    op: &'a Op<'a>,
    control: &'a Control,
    stash_bytes: usize,
}

impl Wish<'_> {
    fn check(&self, header: Header) -> Result<(), Stop> {
        let Self { op, control, .. } = self;
        let mut send = Op::new(OpKind::Send, op.output, op.input);
        (send.peer, send.tag) = (control.rank, op.tag);
        if header == (Header { call: Signature::of(&send, 0), len: op.output.bytes() as u64 }) {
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
    fn send(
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

    fn receive(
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
