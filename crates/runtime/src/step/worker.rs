//! The end that takes steps.

use std::fmt;
use std::future::poll_fn;
use std::marker::PhantomData;
use std::task::{Poll, ready};
use std::time::Duration;

use dist_core::codec::Payload;
use dist_core::{Group, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::message::{Kind, Message, pieces};
use super::receiver::{Receiver, Wait, blocked};
use super::relay::Relay;
use super::routes::{self, Source};
use super::{DOWN, LEADER};

enum Inbox {
    Direct(Box<Receiver>),
    Relayed(Relay),
    Ended,
}

/// A worker's end of a step queue. See [`StepLeader`](super::StepLeader).
///
/// A worker waits with no deadline, asleep, and gets an error as soon as the leader dies.
pub struct StepWorker<S, R = ()> {
    inbox: Inbox,
    group: Group,
    /// The tag of the reply that is due.
    due: Option<u32>,
    types: PhantomData<fn(R) -> S>,
}

impl<S: DeserializeOwned, R: Serialize> StepWorker<S, R> {
    /// Opens a queue on any rank of `group` but 0, which calls
    /// [`StepLeader::new`](super::StepLeader::new).
    pub fn new(group: &Group) -> Result<Self> {
        let (group, source, fanout) = routes::open(group, false)?;
        let inbox = match source {
            Source::Rank(from, ring) => Inbox::Direct(Receiver::new(from, DOWN, ring).into()),
            Source::Feed(feed) => Inbox::Relayed(Relay::start(feed, fanout)?),
        };
        let group = group.with_timeout(Duration::MAX);
        Ok(Self { inbox, group, due: None, types: PhantomData })
    }

    /// Waits for the next step. `None` means that the leader has finished.
    pub fn recv(&mut self) -> Result<Option<S>> {
        self.decline()?;
        blocked(self.poll(Wait::Block))
    }

    /// [`recv`](Self::recv), under any executor. Dropping the future loses no step.
    pub async fn recv_async(&mut self) -> Result<Option<S>> {
        self.decline()?;
        poll_fn(|context| self.poll(Wait::Wake(context.waker()))).await
    }

    /// [`recv`](Self::recv), if that would not wait. A reply that is due stays so until this has
    /// returned the next step.
    pub fn try_recv(&mut self) -> Result<Poll<Option<S>>> {
        Ok(self.poll(Wait::Return)?)
    }

    /// Whether the leader waits for a reply to the last step.
    pub fn is_reply_due(&self) -> bool {
        self.due.is_some()
    }

    /// Replies to the last step. If no reply is due, it does nothing.
    pub fn reply(&mut self, reply: &R) -> Result<()> {
        let Some(tag) = self.due else { return Ok(()) };
        self.answer(tag, &Message { kind: Kind::Reply, payload: Payload::encode(reply)? })
    }

    fn decline(&mut self) -> Result<()> {
        self.due.map_or(Ok(()), |tag| self.answer(tag, &Message::bare(Kind::NoReply)))
    }

    fn answer(&mut self, tag: u32, message: &Message) -> Result<()> {
        self.due = None;
        let sent = pieces(&message.parts()).try_for_each(|it| self.group.send(it, LEADER, tag));
        sent.map_err(|error| self.group.fail(error))
    }

    fn poll(&mut self, wait: Wait<'_>) -> Poll<Result<Option<S>>> {
        let message = ready!(match &mut self.inbox {
            Inbox::Direct(receiver) => receiver.poll(&self.group, wait),
            Inbox::Relayed(relay) => relay.poll(&self.group, wait),
            Inbox::Ended => return Poll::Ready(Ok(None)),
        })?;
        self.decline()?;
        match &message.kind {
            Kind::End => {
                self.inbox = Inbox::Ended;
                return Poll::Ready(Ok(None));
            }
            Kind::Request { tag, asked } => {
                let is_asked = asked.as_ref().is_none_or(|it| it.contains(&self.group.rank()));
                self.due = is_asked.then_some(*tag);
            }
            _ => {}
        }
        Poll::Ready(message.decode(&self.group, LEADER).map(Some))
    }
}

impl<S, R> fmt::Debug for StepWorker<S, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("StepWorker").field(&self.group).finish()
    }
}
