//! The I/O thread.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;
use std::{io, mem};

use dist_core::Error;
use dist_core::codec::Payload;
use dist_net::{Acceptor, Keepalive};
use mio::{Events, Poll, Token, Waker};

use super::ChannelId;
use super::channel::PeerChannel;
use super::dialing::Dialing;
use super::frame::Kind;
use super::mailbox::{ACCEPTOR, Mailbox, WAKER};
use super::reader::Reader;
use crate::master::{Master, MasterRequest, Output};
use crate::node::Node;
use crate::roster::MemberInfo;
use crate::shut_down;
use crate::spin::Moment;

/// A sweep looks at every pending call, so deadlines this close share one.
const SWEEP_GAP: Duration = Duration::from_millis(5);

pub(crate) struct Reactor {
    poll: Poll,
    events: Events,
    acceptor: Acceptor,
    dialing: HashMap<ChannelId, Dialing>,
    readers: HashMap<ChannelId, Reader>,
    /// Who gets a turn next. Readiness is reported once, so whoever made progress stays here.
    ready: Vec<ChannelId>,
    /// Present on global rank 0.
    master: Option<Master>,
    /// The master's connections to those whom it has summoned.
    summoned: HashMap<ChannelId, Arc<MemberInfo>>,
    scratch: Vec<u8>,
}

impl Reactor {
    pub(crate) fn new(acceptor: Acceptor, master: Option<Master>) -> io::Result<(Self, Mailbox)> {
        let poll = Poll::new()?;
        acceptor.register(poll.registry(), Token(ACCEPTOR))?;
        let mailbox = Mailbox::new(Waker::new(poll.registry(), Token(WAKER))?);
        let (dialing, readers, ready, summoned) = Default::default();
        let (events, scratch) = (Events::with_capacity(256), vec![0; 64 << 10]);
        let this =
            Self { poll, events, acceptor, dialing, readers, ready, master, summoned, scratch };
        Ok((this, mailbox))
    }

    pub(crate) fn run(mut self, node: &Arc<Node>) {
        let error = match self.drive(node) {
            Ok(()) => shut_down(),
            Err(cause) => Error::io("wait for RPC's sockets", cause),
        };
        node.mailbox.stop(Duration::ZERO);
        let late = node.mailbox.collect().dialled;
        let channels = self.channels().chain(late.iter().map(|dialing| &dialing.channel));
        channels.for_each(|channel| channel.fail(error.clone()));
    }

    fn channels(&self) -> impl Iterator<Item = &Arc<PeerChannel>> {
        self.readers
            .values()
            .map(|it| &it.channel)
            .chain(self.dialing.values().map(|it| &it.channel))
    }

    fn drive(&mut self, node: &Arc<Node>) -> io::Result<()> {
        let (mailbox, keepalive) = (&node.mailbox, Keepalive::new(node.config.keepalive));
        let (clock, mut check_at, mut stop_at) = (mailbox.clock, 0, None);
        loop {
            let mail = mailbox.collect();
            for mut dialing in mail.dialled {
                // A sweep may have run between the channel's first call and now.
                mailbox.sweep_by(dialing.channel.expire(clock.now()));
                match dialing.register(self.poll.registry()) {
                    Ok(()) => _ = self.dialing.insert(dialing.channel.id, dialing),
                    Err(error) => self.fail(node, &dialing.channel, error),
                }
            }
            stop_at = mail.stop.map(|time| clock.after(time)).or(stop_at);

            let mut turns = mem::take(&mut self.ready);
            turns.extend(self.events.iter().map(|event| event.token().0).chain(mail.to_flush));
            turns.extend(self.acceptor.is_due().then_some(ACCEPTOR));
            turns.sort_unstable();
            turns.dedup();
            turns.into_iter().for_each(|id| self.give_turn(node, id));

            let now = clock.now();
            if check_at <= now {
                check_at = clock.after(keepalive.check_interval());
                self.close_unreachable(node, keepalive);
            }
            let delivering = || self.readers.values().any(Reader::has_undelivered_answers);
            if stop_at.is_some_and(|stop_at| stop_at <= now || !delivering()) {
                return Ok(());
            }
            // No event tells of delivery.
            let timers = [self.acceptor.next_timeout(), stop_at.and(Some(SWEEP_GAP))];
            let timers = timers.into_iter().flatten().map(|time| clock.after(time));
            self.await_events(
                node,
                timers.fold(self.sweep(mailbox, now).min(check_at), Moment::min),
            )?;
        }
    }

    fn await_events(&mut self, node: &Node, wake_at: Moment) -> io::Result<()> {
        let Self { poll, events, ready, .. } = self;
        let mut look = |time| match poll.poll(events, Some(time)) {
            Err(cause) if cause.kind() != io::ErrorKind::Interrupted => Err(cause),
            _ => Ok(!events.is_empty()),
        };
        let mut looked = Ok(false);
        let busy = node.spinner.spin(|| {
            looked = look(Duration::ZERO);
            !matches!(looked, Ok(false)) || !ready.is_empty() || node.mailbox.has_mail()
        });
        if !busy && node.mailbox.fall_asleep() {
            looked = look(node.mailbox.clock.until(wake_at));
        }
        looked.map(drop)
    }

    fn give_turn(&mut self, node: &Arc<Node>, id: ChannelId) {
        if id == ACCEPTOR {
            return self.accept(node);
        }
        match self.dialing.get_mut(&id).map(|dialing| dialing.advance(self.poll.registry())) {
            Some(Ok(true)) => {
                self.readers.extend(self.dialing.remove(&id).map(|it| (id, it.finish())))
            }
            Some(Err(error)) => {
                _ = self.dialing.remove(&id).map(|it| self.fail(node, &it.channel, error));
            }
            _ => {}
        }
        let Some(reader) = self.readers.get_mut(&id) else { return };
        let mut asks = Vec::new();
        let advanced = reader.advance(node, &mut self.scratch, &mut asks);
        for (reply_to, ask) in asks {
            let outputs = match (&mut self.master, ask.decode(|| "a request".into())) {
                (_, Ok(MasterRequest::Ping)) => {
                    vec![Output::Answer(reply_to, Payload::encode(&()))]
                }
                (Some(master), Ok(ask)) => master.handle(reply_to, ask),
                (_, Err(error)) => vec![Output::Answer(reply_to, Err(error))],
                (None, _) => vec![Output::Answer(reply_to, Err(crate::invalid("not the master")))],
            };
            self.deliver(node, outputs);
        }
        match advanced {
            Ok(again) => self.ready.extend(again.then_some(id)),
            Err(error) => self.close(node, id, error),
        }
    }

    fn deliver(&mut self, node: &Node, outputs: Vec<Output>) {
        for output in outputs {
            let channel = |id| self.readers.get(&id).map(|reader| &reader.channel);
            match output {
                Output::Answer(to, result) => {
                    _ = channel(to.channel).map(|it| it.answer(to.id, result))
                }
                Output::News(to, news) => _ = channel(to).map(|it| it.tell(Kind::News, &news)),
                Output::Close(id) => self.close(node, id, shut_down()),
                Output::Summon(member) => self.summon(node, Arc::new(member)),
            }
        }
    }

    /// The connection lasts as long as the member may still come.
    fn summon(&mut self, node: &Node, member: Arc<MemberInfo>) {
        let summons = Payload::encode(&(node.config.terms, &node.info));
        match (summons, Dialing::start(node, Arc::clone(&member))) {
            (Ok(summons), Ok(channel)) => {
                channel.tell(Kind::Summons, &summons);
                self.summoned.insert(channel.id, member);
            }
            _ => self.tell_master(node, |master| master.stop_awaiting(&member)),
        }
    }

    fn tell_master(&mut self, node: &Node, tell: impl FnOnce(&mut Master) -> Vec<Output>) {
        let outputs = self.master.as_mut().map(tell);
        self.deliver(node, outputs.unwrap_or_default());
    }

    fn fail(&mut self, node: &Node, channel: &PeerChannel, error: Error) {
        channel.fail(error);
        node.link.wake();
        if let Some(member) = self.summoned.remove(&channel.id) {
            self.tell_master(node, |master| master.stop_awaiting(&member));
        }
    }

    fn accept(&mut self, node: &Node) {
        for connection in self.acceptor.accept().into_iter().flatten() {
            match Reader::accept(connection.stream, &node.mailbox, self.poll.registry()) {
                Ok(reader) => _ = self.readers.insert(reader.channel.id, reader),
                Err(cause) => tracing::debug!("cannot watch an RPC connection: {cause}"),
            }
        }
    }

    fn close_unreachable(&mut self, node: &Node, keepalive: Keepalive) {
        self.ready.extend(self.dialing.keys());
        let checks = self.readers.iter().map(|(&id, reader)| (id, reader.check(keepalive)));
        let failed: Vec<_> = checks.filter_map(|(id, check)| Some((id, check.err()?))).collect();
        failed.into_iter().for_each(|(id, error)| self.close(node, id, error));
    }

    fn close(&mut self, node: &Node, id: ChannelId, error: Error) {
        let Some(Reader { channel, .. }) = self.readers.remove(&id) else { return };
        self.fail(node, &channel, error);
        if channel.is_serving() {
            node.pools.iter().for_each(|pool| pool.drop_jobs_of(id));
        }
        self.tell_master(node, |master| master.lose(id));
    }

    /// Fails the calls that are due, and says when to look again.
    fn sweep(&self, mailbox: &Mailbox, now: Moment) -> Moment {
        if mailbox.next_sweep.load(SeqCst) <= now {
            mailbox.next_sweep.store(Moment::MAX, SeqCst);
            let next = self.channels().map(|channel| channel.expire(now)).min();
            let next = next.unwrap_or(Moment::MAX).max(mailbox.clock.after(SWEEP_GAP));
            mailbox.next_sweep.fetch_min(next, SeqCst);
        }
        mailbox.next_sweep.load(SeqCst)
    }
}
