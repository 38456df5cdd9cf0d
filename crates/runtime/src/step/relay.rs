//! The thread that passes steps on to the other ranks of its host, however busy its own rank is.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use dist_core::flight::Waiting;
use dist_core::{Error, ErrorKind, Group, Result};
use flume::r#async::RecvFut;

use super::message::{Kind, Message};
use super::receiver::{Receiver, Wait, blocked};
use super::routes::Fanout;
use super::{DOWN, LEADER, blame};

/// How many steps the relay's own rank can fall behind before it holds up its host.
const BACKLOG_STEPS: usize = 64;

pub(super) struct Relay {
    /// `None` once the last message has come.
    feed: Option<Group>,
    messages: flume::Receiver<Result<Message>>,
    next: RecvFut<'static, Result<Message>>,
    /// Woken when the queue's group fails, for as long as it is kept here.
    waker: Option<Arc<Waker>>,
    waiting: Option<Waiting>,
}

impl Relay {
    pub(super) fn start(feed: Group, mut fanout: Fanout) -> Result<Self> {
        let (own, messages) = flume::bounded(BACKLOG_STEPS);
        let (group, mut receiver) =
            (feed.with_timeout(Duration::MAX).in_background(), Receiver::new(LEADER, DOWN, None));
        let relay = move || loop {
            let message = blocked(receiver.poll(&group, Wait::Block));
            // The others first, since this rank may exit as soon as it has the message.
            let message = message.and_then(|it| fanout.send(&it).map(|()| it));
            if !message.as_ref().is_ok_and(|it| it.kind != Kind::End) {
                drop((group, fanout));
                return drop(own.send(message));
            }
            if own.send(message).is_err() {
                return;
            }
        };
        let thread = std::thread::Builder::new().name("dist-relay".into()).spawn(relay);
        thread.map_err(|cause| Error::io("start a thread", cause))?;
        Ok(Self {
            feed: Some(feed),
            next: messages.clone().into_recv_async(),
            messages,
            waker: None,
            waiting: None,
        })
    }

    /// The next message for this rank, whose queue has `group`.
    pub(super) fn poll(&mut self, group: &Group, wait: Wait<'_>) -> Poll<Result<Message>> {
        let waker = match wait {
            Wait::Block => {
                let poll =
                    |context: &mut Context<'_>| self.poll(group, Wait::Wake(context.waker()));
                return Poll::Ready(pollster::block_on(std::future::poll_fn(poll)));
            }
            Wait::Return => Waker::noop(),
            Wait::Wake(waker) => waker,
        };
        if !self.waker.as_ref().is_some_and(|known| known.will_wake(waker)) {
            group.wake_on_failure(self.waker.insert(Arc::new(waker.clone())));
        }
        group.failure().map_or(Ok(()), |error| Err(group.fail(error)))?;
        let message = Pin::new(&mut self.next).poll(&mut Context::from_waker(waker));
        let waits = message.is_pending() && matches!(wait, Wait::Wake(_));
        self.waiting = self.feed.as_ref().filter(|_| waits).map(Group::waiting);
        let message = ready!(message);
        self.next = self.messages.clone().into_recv_async();
        let panicked =
            || blame(group, group.rank(), ErrorKind::Backend, "has lost its relay thread");
        let message = message.unwrap_or_else(|_| Err(panicked())).map_err(|it| group.fail(it))?;
        self.feed.take_if(|_| message.kind == Kind::End);
        Poll::Ready(Ok(message))
    }
}

impl Drop for Relay {
    /// Wakes the thread, which keeps this rank in the queue's group.
    fn drop(&mut self) {
        if let Some(feed) = &self.feed {
            feed.fail(blame(feed, feed.rank(), ErrorKind::PeerLost, "exited or dropped the group"));
        }
    }
}
