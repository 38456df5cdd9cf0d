//! The handler's side of a call with pages.
#![allow(unsafe_code)]

use std::mem;
use std::sync::{Arc, Mutex};

use dist_core::codec::Payload;
use dist_core::{Buf, BufMut, Error, ErrorKind, Result};

use super::{Pages, Shape};
use crate::net::channel::PeerChannel;
use crate::net::frame::{Head, Kind};
use crate::net::loan::{Direction, Lease};
use crate::spin::Moment;
use crate::{Context, lock};

/// What the caller of a running handler has lent.
pub(crate) struct CallersPages<'a> {
    channel: &'a Arc<PeerChannel>,
    id: u64,
    deadline: Moment,
    /// By the handler's direction: what is still to be moved, or why it cannot be.
    left: [Mutex<Result<Shape>>; 2],
}

impl<'a> CallersPages<'a> {
    /// Takes the shapes out of a call's payload.
    pub(crate) fn take(
        channel: &'a Arc<PeerChannel>,
        head: Head,
        deadline: Moment,
        payload: &mut Payload,
    ) -> Result<Self> {
        let (sent, received) = match payload.attachments.pop_if(|_| head.kind != Kind::Call) {
            Some(body) => Payload { body, ..Payload::default() }.decode(|| "the pages".into())?,
            None => Default::default(),
        };
        Ok(Self { channel, id: head.id, deadline, left: [received, sent].map(Ok).map(Mutex::new) })
    }
}

impl Context<'_> {
    /// Receives all that the caller [sends](Pages::send), straight into `pages`.
    ///
    /// It waits up to the call's deadline. If it fails, so does the call, and the pages may be
    /// partly written.
    pub fn receive<'b, T: 'b>(
        &self,
        pages: impl IntoIterator<Item: Into<BufMut<'b, T>>>,
    ) -> Result<()> {
        self.transfer(Direction::Receive, &Pages::new().receive(pages))
    }

    /// Fills all that the caller [receives into](Pages::receive), straight from `pages`.
    ///
    /// It returns once they are in the socket, or fails the call at its deadline.
    pub fn send<'b, T: 'b>(&self, pages: impl IntoIterator<Item: Into<Buf<'b, T>>>) -> Result<()> {
        self.transfer(Direction::Send, &Pages::new().send(pages))
    }

    /// A call fails if its pages did, whatever the handler made of that, or if it left them out.
    pub(crate) fn conclude(&self, result: Result<Payload>) -> Result<Payload> {
        for direction in [Direction::Receive, Direction::Send] {
            let left = lock(&self.pages.left[direction as usize]);
            let left = left.as_ref().map_err(Error::clone)?;
            if result.is_ok() {
                self.compare(direction, left, &Shape::default())?;
            }
        }
        result
    }

    fn transfer(&self, direction: Direction, pages: &Pages<'_>) -> Result<()> {
        self.agent.node.owner.check()?;
        let mut left = lock(&self.pages.left[direction as usize]);
        let theirs = mem::replace(&mut *left, Ok(Shape::default()));
        let moved = theirs.and_then(|theirs| self.transfer_once(direction, &theirs, pages));
        moved.inspect_err(|error| *left = Err(error.clone()))
    }

    fn transfer_once(&self, direction: Direction, theirs: &Shape, pages: &Pages<'_>) -> Result<()> {
        let CallersPages { channel, id, deadline, .. } = *self.pages;
        let pages = if direction == Direction::Send { &pages.sent } else { &pages.received };
        self.compare(direction, theirs, &Shape::of(pages)?)?;
        if theirs.0.is_empty() {
            return Ok(());
        }
        // SAFETY: `Shape::of` took them for host memory, and `Pages` borrows them as their
        // direction needs until this returns or unwinds, which drops the lease.
        let lease = unsafe { Lease::new(channel, id, direction, pages) };
        match direction {
            Direction::Send => channel.send_pages(id),
            Direction::Receive => channel.ask_for_pages(id),
        }
        let (kind, how) = match lease.is_moved_within(self.agent.node.mailbox.clock.until(deadline))
        {
            Some(true) => return Ok(()),
            Some(false) => (ErrorKind::Aborted, "were withdrawn"),
            None => (ErrorKind::Timeout, "were not moved by the call's deadline"),
        };
        channel.check()?;
        let error = Error::new(kind, format!("the pages of {} {how}", self.caller));
        Err(error.with_peer(self.caller.global_rank))
    }

    fn compare(&self, direction: Direction, theirs: &Shape, ours: &Shape) -> Result<()> {
        let Some([theirs, ours]) = theirs.difference(ours) else { return Ok(()) };
        let (caller, me) = (self.caller, self.agent.me());
        let message = match direction {
            Direction::Send => format!("{caller} receives {theirs}, but {me} sends {ours}"),
            Direction::Receive => format!("{caller} sends {theirs}, but {me} receives {ours}"),
        };
        let error = Error::new(ErrorKind::Mismatch, format!("the pages differ: {message}"));
        Err(error.with_peer(caller.global_rank))
    }
}
