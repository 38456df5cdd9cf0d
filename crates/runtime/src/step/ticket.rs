//! The replies to one request.

use std::fmt;
use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};

use dist_core::fork::lock;
use dist_core::{ErrorKind, Group, Result};
use serde::de::DeserializeOwned;

use super::message::{Kind, Message};
use super::receiver::{Receiver, Wait, blocked};
use super::{blame, misuse};

/// Shared by a ticket and its leader, either of which may receive them.
pub(super) struct Replies {
    group: Group,
    tag: u32,
    asked: Vec<usize>,
    received: Vec<Message>,
    receiver: Option<Receiver>,
    is_taken: bool,
}

impl Replies {
    pub(super) fn new(group: Group, tag: u32, asked: Vec<usize>) -> Self {
        Self { group, tag, asked, received: Vec::new(), receiver: None, is_taken: false }
    }

    pub(super) fn have_come(&self) -> bool {
        self.received.len() == self.asked.len()
    }

    pub(super) fn receive(&mut self, wait: Wait<'_>) -> Poll<Result<()>> {
        while let Some(&from) = self.asked.get(self.received.len()) {
            let receiver = self.receiver.get_or_insert_with(|| Receiver::new(from, self.tag, None));
            self.received.push(ready!(receiver.poll(&self.group, wait))?);
            self.receiver = None;
        }
        Poll::Ready(Ok(()))
    }

    pub(super) fn take<R: DeserializeOwned>(&mut self, wait: Wait<'_>) -> Poll<Result<Vec<R>>> {
        ready!(self.receive(wait))?;
        if std::mem::replace(&mut self.is_taken, true) {
            return Poll::Ready(Err(misuse("no replies are due; they have been taken already")));
        }
        let decode = |(worker, reply): (usize, Message)| match reply.kind {
            Kind::Reply => reply.decode(&self.group, worker),
            _ => Err(blame(&self.group, worker, ErrorKind::Mismatch, "went on without replying")),
        };
        Poll::Ready(self.asked.drain(..).zip(self.received.drain(..)).map(decode).collect())
    }
}

/// Stands for the replies to a [request](super::StepLeader::request). It is a future too, under any
/// executor.
///
/// Tickets can be waited for in any order, on any thread, and after the leader has
/// [finished](super::StepLeader::finish). Dropping one gives up its replies, unless
/// [`collect`](super::StepLeader::collect) takes them.
pub struct Ticket<R> {
    pub(super) replies: Arc<Mutex<Replies>>,
    pub(super) number: u64,
    /// Tells the leader the number when this is dropped.
    pub(super) dropped: flume::Sender<u64>,
    pub(super) reply: PhantomData<fn() -> R>,
}

impl<R: DeserializeOwned> Ticket<R> {
    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_done(&self) -> bool {
        lock(&self.replies).receive(Wait::Return).is_ready()
    }

    /// Waits for the replies, and returns them in rank order.
    pub fn wait(self) -> Result<Vec<R>> {
        blocked(lock(&self.replies).take(Wait::Block))
    }
}

impl<R: DeserializeOwned> Future for Ticket<R> {
    type Output = Result<Vec<R>>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        lock(&self.replies).take(Wait::Wake(context.waker()))
    }
}

impl<R> Drop for Ticket<R> {
    fn drop(&mut self) {
        _ = self.dropped.send(self.number);
    }
}

impl<R> fmt::Debug for Ticket<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Ticket").field(&self.number).finish()
    }
}
