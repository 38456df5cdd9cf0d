//! The I/O thread.

use std::collections::{BTreeMap, HashMap};
use std::net::TcpListener;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;
use std::{io, mem};

use dist_core::{Error, ErrorKind};
use dist_store::__private::{IDENTIFY_WITHIN, UNIDENTIFIED_CONNECTIONS, attempt};
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token, Waker};
use socket2::SockRef;

use super::LinkId;
use super::frame::Kind;
use super::mailbox::{LISTENER, Mailbox, WAKER};
use super::session::Session;
use crate::master::{Master, Output};
use crate::node::Node;
use crate::shut_down;
use crate::spin::Moment;

/// How long a stranger may keep its place while others wait to be accepted.
const IDENTIFY_IN_A_CROWD: Duration = Duration::from_secs(1);
const ACCEPT_RETRY: Duration = Duration::from_millis(50);
/// A sweep looks at every pending call, so deadlines this close share one.
const SWEEP_GAP: Duration = Duration::from_millis(5);

pub(crate) struct Reactor {
    poll: Poll,
    events: Events,
    listener: mio::net::TcpListener,
    sessions: HashMap<LinkId, Session>,
    /// Accepted connections that have not proved the token, and when they came.
    strangers: BTreeMap<LinkId, Moment>,
    /// Who gets a turn next. Readiness is reported once, so whoever made progress stays here.
    ready: Vec<LinkId>,
    accept_at: Moment,
    stop_at: Option<Moment>,
    /// Present on global rank 0.
    master: Option<Master>,
    scratch: Vec<u8>,
}

impl Reactor {
    pub(crate) fn new(
        listener: TcpListener,
        master: Option<Master>,
    ) -> io::Result<(Self, Mailbox)> {
        listener.set_nonblocking(true)?;
        // Every member dials the master at once. The kernel lowers this to its own maximum.
        SockRef::from(&listener).listen(i32::MAX)?;
        let (poll, mut listener) = (Poll::new()?, mio::net::TcpListener::from_std(listener));
        poll.registry().register(&mut listener, Token(LISTENER), Interest::READABLE)?;
        let mailbox = Mailbox::new(Waker::new(poll.registry(), Token(WAKER))?);
        let (sessions, strangers, ready, stop_at) = Default::default();
        let (events, scratch) = (Events::with_capacity(256), vec![0; 64 << 10]);
        let accept_at = Moment::MAX;
        let this = Self {
            poll,
            events,
            listener,
            sessions,
            strangers,
            ready,
            accept_at,
            stop_at,
            master,
            scratch,
        };
        Ok((this, mailbox))
    }

    pub(crate) fn run(mut self, node: &Arc<Node>) {
        let error = match self.drive(node) {
            Ok(()) => shut_down(),
            Err(cause) => Error::io("wait for RPC's sockets", cause),
        };
        node.mailbox.stop(Duration::ZERO);
        let sessions = self.sessions.into_values().chain(node.mailbox.collect().dialled);
        sessions.for_each(|session| session.link.fail(error.clone()));
    }

    fn drive(&mut self, node: &Arc<Node>) -> io::Result<()> {
        let mailbox = &node.mailbox;
        loop {
            let mail = mailbox.collect();
            for session in mail.dialled {
                // A sweep may have run between the link's first call and now.
                mailbox.sweep_by(session.link.expire(mailbox.clock.now()));
                self.watch(session);
            }
            self.stop_at = mail.stop.map(|time| mailbox.clock.after(time)).or(self.stop_at);

            let now = mailbox.clock.now();
            let mut turns = mem::take(&mut self.ready);
            turns.extend(self.events.iter().map(|event| event.token().0).chain(mail.to_flush));
            turns.extend((self.accept_at <= now).then_some(LISTENER));
            turns.sort_unstable();
            turns.dedup();
            turns.into_iter().for_each(|id| self.give_turn(node, id));

            let flushed = || self.sessions.values().all(|session| session.link.is_flushed());
            if self.stop_at.is_some_and(|stop_at| stop_at <= now || flushed()) {
                return Ok(());
            }
            let timers = [self.sweep(mailbox, now), self.expel_strangers(now), self.accept_at];
            let wake_at = timers.into_iter().chain(self.stop_at).min().unwrap_or(Moment::MAX);
            self.await_events(node, wake_at)?;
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

    fn give_turn(&mut self, node: &Arc<Node>, id: LinkId) {
        if id == LISTENER {
            return self.accept(node);
        }
        let Some(session) = self.sessions.get_mut(&id) else { return };
        let mut asks = Vec::new();
        let advanced = session.advance(node, &mut self.scratch, &mut asks);
        if session.is_proven() {
            self.strangers.remove(&id);
        }
        for (ticket, ask) in asks {
            let outputs = match (&mut self.master, ask.decode(|| "a request".into())) {
                (Some(master), Ok(ask)) => master.handle(ticket, ask),
                (_, Err(error)) => vec![Output::Answer(ticket, Err(error))],
                (None, _) => vec![Output::Answer(ticket, Err(crate::invalid("not the master")))],
            };
            self.deliver(outputs);
        }
        match advanced {
            Ok(again) => self.ready.extend(again.then_some(id)),
            Err(error) => self.close(id, error),
        }
    }

    fn deliver(&self, outputs: Vec<Output>) {
        let link = |id| self.sessions.get(&id).map(|session| &session.link);
        for output in outputs {
            match output {
                Output::Answer(to, result) => _ = link(to.link).map(|it| it.answer(to.id, result)),
                Output::News(to, news) => _ = link(to).map(|it| it.tell(Kind::News, &news)),
            }
        }
    }

    fn accept(&mut self, node: &Node) {
        self.accept_at = Moment::MAX;
        while self.strangers.len() < UNIDENTIFIED_CONNECTIONS {
            match attempt(|| self.listener.accept()) {
                Ok(None) => return,
                Ok(Some((stream, _))) => {
                    let Ok(session) = Session::accept(node, stream.into()) else { continue };
                    self.strangers.insert(session.link.id, node.mailbox.clock.now());
                    self.watch(session);
                }
                Err(cause) => {
                    tracing::debug!("cannot accept an RPC connection: {cause}");
                    break;
                }
            }
        }
        self.accept_at = node.mailbox.clock.after(ACCEPT_RETRY);
    }

    fn watch(&mut self, session: Session) {
        let (id, socket) = (session.link.id, session.link.stream.as_raw_fd());
        self.sessions.insert(id, session);
        let interest = Interest::READABLE | Interest::WRITABLE;
        if let Err(cause) =
            self.poll.registry().register(&mut SourceFd(&socket), Token(id), interest)
        {
            self.close(id, Error::io("watch a connection", cause));
        }
    }

    fn close(&mut self, id: LinkId, error: Error) {
        self.strangers.remove(&id);
        let Some(Session { link, .. }) = self.sessions.remove(&id) else { return };
        _ = self.poll.registry().deregister(&mut SourceFd(&link.stream.as_raw_fd()));
        link.fail(error);
        let outputs = self.master.as_mut().map(|master| master.lose(id));
        self.deliver(outputs.unwrap_or_default());
    }

    /// Fails the calls that are due, and says when to look again.
    fn sweep(&self, mailbox: &Mailbox, now: Moment) -> Moment {
        if mailbox.next_sweep.load(SeqCst) <= now {
            mailbox.next_sweep.store(Moment::MAX, SeqCst);
            let next = self.sessions.values().map(|session| session.link.expire(now)).min();
            let next = next.unwrap_or(Moment::MAX).max(mailbox.clock.after(SWEEP_GAP));
            mailbox.next_sweep.fetch_min(next, SeqCst);
        }
        mailbox.next_sweep.load(SeqCst)
    }

    /// Closes strangers that have had their time, and says when the next will have.
    fn expel_strangers(&mut self, now: Moment) -> Moment {
        let crowded = self.strangers.len() >= UNIDENTIFIED_CONNECTIONS;
        let allowed = if crowded { IDENTIFY_IN_A_CROWD } else { IDENTIFY_WITHIN };
        while let Some((&id, &came)) = self.strangers.first_key_value() {
            let due = came + allowed.as_nanos() as Moment;
            if due > now {
                return due;
            }
            self.close(id, Error::new(ErrorKind::Unauthorized, "a stranger kept silent"));
        }
        Moment::MAX
    }
}
