//! The caller's side of a call with pages.
//!
//! No handle borrows pages, for `mem::forget` would end the borrow and not the loan. Either the
//! call blocks, or its handle owns the buffers, which are then forgotten with it.
#![allow(unsafe_code)]

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use dist_core::codec::Payload;
use dist_core::{Error, ErrorKind, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Pages, Shape};
use crate::limits::MESSAGE_BYTES;
use crate::method::check_name;
use crate::net::channel::PeerChannel;
use crate::net::frame::Kind;
use crate::net::loan::{Direction, Lease};
use crate::{Agent, Method, Reply, Target};

impl Agent {
    /// Like [`call`](Self::call), and moves `pages` between their own memory and the socket.
    ///
    /// Once it has returned, nothing touches them again. After an error, those for receiving may
    /// be partly written.
    pub fn call_with<'a, A: Serialize, R: DeserializeOwned>(
        &self,
        target: impl Into<Target<'a>>,
        method: &Method<A, R>,
        arguments: &A,
        pages: Pages<'_>,
    ) -> Result<R> {
        // SAFETY: the pages are borrowed until this returns or unwinds, and both drop the call.
        unsafe { self.lend(target.into(), method, arguments, &pages) }?.wait()
    }

    /// Starts a [call with the pages](Self::call_with) that `pages` picks from `buffers`. The handle
    /// owns the buffers, and gives them back whether or not the call succeeds.
    pub fn start_with<'a, A: Serialize, R: DeserializeOwned, B: 'static>(
        &self,
        target: impl Into<Target<'a>>,
        method: &Method<A, R>,
        arguments: &A,
        buffers: B,
        pages: impl for<'b> FnOnce(&'b mut B) -> Pages<'b>,
    ) -> Transfer<B, R> {
        let mut buffers = vec![buffers];
        // SAFETY: the pages borrow from `buffers[0]` or from what lives for ever. The handle
        // neither moves, shows nor drops that before it has dropped the call.
        let call = unsafe { self.lend(target.into(), method, arguments, &pages(&mut buffers[0])) };
        Transfer { call: Some(call), buffers }
    }

    /// # Safety
    /// What `pages` borrows must stay borrowed until the result is dropped.
    unsafe fn lend<A: Serialize, R: DeserializeOwned>(
        &self,
        target: Target<'_>,
        method: &Method<A, R>,
        arguments: &A,
        pages: &Pages<'_>,
    ) -> Result<Lending<R>> {
        check_name("method", method.name())?;
        let mut payload = Payload::encode(arguments)?;
        let shapes = Payload::encode(&(Shape::of(&pages.sent)?, Shape::of(&pages.received)?))?;
        payload.attachments.push(shapes.body);
        if payload.size() > MESSAGE_BYTES || payload.attachments.len() > u16::MAX.into() {
            let message = "the arguments leave no room to describe the pages; split the call";
            return Err(Error::new(ErrorKind::LimitExceeded, message));
        }
        let mut leases = Vec::new();
        let lend = |channel: &Arc<PeerChannel>, id| {
            let both = [(Direction::Send, &pages.sent), (Direction::Receive, &pages.received)];
            for (direction, pages) in both.into_iter().filter(|(_, pages)| !pages.is_empty()) {
                // SAFETY: `Shape::of` took them for host memory, `Pages` borrows them as their
                // direction needs, and our caller keeps that borrow.
                leases.push(unsafe { Lease::new(channel, id, direction, pages) });
            }
        };
        let call = (Kind::CallWithPages, method.name.clone());
        let reply = self.node.call(target, call, &payload, self.timeout, lend)?;
        Ok(Lending { reply, leases })
    }
}

/// A call, and the loans that end with it.
struct Lending<R> {
    reply: Reply<R>,
    leases: Vec<Lease>,
}

impl<R: DeserializeOwned> Lending<R> {
    fn wait(self) -> Result<R> {
        let result = self.reply.wait()?;
        if self.leases.iter().any(|lease| lease.is_moved_within(Duration::ZERO) != Some(true)) {
            return Err(Error::new(ErrorKind::Protocol, "a call was answered before its pages"));
        }
        Ok(result)
    }
}

/// A call that owns its buffers, from [`Agent::start_with`]. [`wait`](Self::wait) for it, or
/// `.await` it under any executor.
///
/// Dropping it withdraws the pages and drops the buffers. A handler that has not received all of
/// them gets an error, and what it sends is discarded.
#[must_use = "wait for the call, to get its buffers and its error"]
pub struct Transfer<B, R> {
    /// Declared first, to be dropped first.
    call: Option<Result<Lending<R>>>,
    /// One value. Moving a `Box` would claim that nothing points into it.
    buffers: Vec<B>,
}

impl<B, R: DeserializeOwned> Transfer<B, R> {
    /// Blocks until the call has ended, and returns the buffers and its result.
    ///
    /// # Panics
    /// If this was polled to its end as a future.
    pub fn wait(mut self) -> (B, Result<R>) {
        self.finish()
    }

    fn finish(&mut self) -> (B, Result<R>) {
        let call = self.call.take().expect("the buffers were given back already");
        let result = call.and_then(Lending::wait);
        (self.buffers.remove(0), result)
    }
}

impl<B, R> Unpin for Transfer<B, R> {}

impl<B, R: DeserializeOwned> Future for Transfer<B, R> {
    type Output = (B, Result<R>);

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        if let Some(Ok(call)) = &self.call {
            ready!(call.reply.poll_done(context));
        }
        Poll::Ready(self.finish())
    }
}

impl<B, R> fmt::Debug for Transfer<B, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let call = self.call.as_ref().map(|call| call.as_ref().map(|call| &call.reply));
        f.debug_tuple("Transfer").field(&call).finish()
    }
}
