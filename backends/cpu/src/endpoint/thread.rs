//! The endpoint's thread. It serves the control links, and advances the calls that nobody waits in.

use std::os::fd::{AsFd, AsRawFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{io, mem};

use dist_core::auth::Credentials;
use dist_core::backend::Connect;
use dist_core::fork::lock;
use dist_core::{Error, ErrorKind};
use dist_net::{Keepalive, Listener};
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use rustix::event::{PollFd, PollFlags, Timespec};

use super::closing::Closing;
use super::links::{Links, News};
use super::{Endpoint, State, exit};
use crate::config::Config;
use crate::control::Message;
use crate::group::Group;
use crate::members::{GroupId, Members};
use crate::pace::Pace;
use crate::reduce::Vectors;
use crate::sys::Doorbell;
use crate::wait::Look;

/// Subgroups' ids are hashes.
const WORLD: GroupId = 1;
const WAKER: Token = Token(usize::MAX - 2);
const DOORBELL: Token = Token(usize::MAX - 3);
/// How often it looks in while callers are active.
const TICK: Duration = Duration::from_millis(1);
/// How many turns it then takes at their work, while that moves.
const TURNS: usize = 64;
/// How often it checks a started collective that is stuck, for its deadline and for absent ranks.
const COLLECTIVE_TICK: Duration = Duration::from_millis(25);

/// What all connections of one endpoint have in common.
#[derive(Debug)]
pub(crate) struct Identity {
    pub(crate) world: Arc<Members>,
    /// The world's unique id, which only its members know.
    pub(crate) session: String,
    pub(crate) credentials: Credentials,
    pub(crate) keepalive: Keepalive,
    pub(crate) connect_within: Duration,
}

/// Keeps an endpoint open. Dropping it delivers what was sent, says goodbye and ends the thread.
pub(crate) struct Running {
    pub(crate) endpoint: Arc<Endpoint>,
    /// Whoever waits for the thread holds the lock.
    thread: Arc<Mutex<Option<JoinHandle<()>>>>,
    id: thread::ThreadId,
}

impl Running {
    /// Also joins the world.
    pub(crate) fn start(
        request: &Connect,
        (config, pace): (Config, Pace),
        me: Identity,
        listener: Listener,
        doorbell: Option<Arc<Doorbell>>,
    ) -> io::Result<(Self, Arc<Group>)> {
        let poll = Poll::new()?;
        if let Some(doorbell) = &doorbell {
            let source = &mut SourceFd(&doorbell.as_fd().as_raw_fd());
            poll.registry().register(source, DOORBELL, Interest::READABLE)?;
        }
        let (has_deferred, busy, activity) = Default::default();
        let (has_background_work, sleepers, bell, segment) = Default::default();
        let endpoint = Arc::new(Endpoint {
            config,
            pace,
            vectors: Vectors::best(),
            state: Mutex::new(State::new(me.world.clone(), config.tuning.stash_bytes)),
            has_deferred,
            busy,
            activity,
            has_background_work,
            sleepers,
            bell,
            segment,
            waker: mio::Waker::new(poll.registry(), WAKER)?,
            pending_calls: Box::new(request.pending_calls()),
            linger: request.options.timeout,
        });
        let members = me.world.clone();
        let links = Links::new(me, poll.registry().try_clone()?, listener)?;
        let worker = Worker { endpoint: endpoint.clone(), links, poll, doorbell, closing: None };
        // First, or a peer that asks would be told that this rank has left.
        let world = Group::join(&endpoint, (WORLD, None), members, request);
        let thread = thread::Builder::new().name("dist-endpoint".into()).spawn(|| worker.run());
        let thread = thread.inspect_err(|_| world.leave())?;
        let this =
            Self { endpoint, id: thread.thread().id(), thread: Arc::new(Mutex::new(Some(thread))) };
        exit::close_at_exit(this.share());
        Ok((this, world))
    }

    fn share(&self) -> exit::Open {
        exit::Open::new(Arc::downgrade(&self.endpoint), Arc::downgrade(&self.thread), self.id)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.share().close();
        self.share().join();
    }
}

struct Worker {
    endpoint: Arc<Endpoint>,
    links: Links,
    poll: Poll,
    doorbell: Option<Arc<Doorbell>>,
    closing: Option<Closing>,
}

impl Worker {
    fn run(mut self) {
        let error = match catch_unwind(AssertUnwindSafe(|| self.serve())) {
            Ok(Ok(())) => return,
            Ok(Err(cause)) => Error::io("watch the other ranks", cause),
            Err(_) => Error::new(ErrorKind::Backend, "the CPU backend's thread panicked"),
        };
        self.endpoint
            .act(|state| state.groups.keys().for_each(|&id| state.protocol.fail(id, &error)));
    }

    fn serve(&mut self) -> io::Result<()> {
        let mut events = Events::with_capacity(64);
        loop {
            let timeout = self.advance_calls();
            let Some(timeout) = self.advance_control(timeout) else { return Ok(()) };
            self.sleep(&mut events, timeout)?;
            for event in &events {
                match event.token() {
                    WAKER => {}
                    DOORBELL => self.doorbell.iter().for_each(|doorbell| doorbell.clear()),
                    token => self.links.attend(token),
                }
            }
            self.pass_on_news();
        }
    }

    /// Returns how long the thread may sleep, and whether it must watch the sockets meanwhile.
    fn advance_calls(&self) -> (Duration, bool) {
        let endpoint = &*self.endpoint;
        let has_collectives = || !endpoint.busy.is_empty();
        let has_background_work =
            has_collectives() || lock(&endpoint.state).transport.has_background_work();
        endpoint.has_background_work.store(has_background_work, Relaxed);
        let has_work = has_background_work || endpoint.sleepers.load(Relaxed) > 0;
        let may_park = endpoint.activity.may_park(has_work);
        if !has_work {
            return (if may_park { Duration::MAX } else { TICK }, false);
        }
        let look = if may_park { Look::Sleep } else { Look::Check };
        if may_park {
            endpoint.bell().arm_relay();
        }
        let deadline = endpoint.act(|state| {
            state.transport.check_deadlines(Instant::now());
            state.transport.next_deadline
        });
        let turn = || {
            let moved = endpoint.act(|state| state.pump(look)) | endpoint.advance_all(look);
            if moved && endpoint.sleepers.load(Relaxed) > 0 {
                endpoint.ring();
            }
            moved
        };
        // Asking again at once whether it may park would take callers that it has preempted for idle.
        let moved = (0..if may_park { 1 } else { TURNS }).all(|_| turn());
        let timeout = match (may_park, moved) {
            (_, true) => Duration::ZERO,
            (false, false) => TICK,
            (true, false) if has_collectives() => COLLECTIVE_TICK,
            (true, false) => Duration::MAX,
        };
        let deadline = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        (deadline.into_iter().fold(timeout, Duration::min), may_park && !moved)
    }

    /// Shortens the sleep to the next thing that is due. `None` once the endpoint has closed.
    fn advance_control(&mut self, (timeout, watch): (Duration, bool)) -> Option<(Duration, bool)> {
        let (endpoint, links) = (&*self.endpoint, &mut self.links);
        let is_check_due = links.tick();
        let (next, is_closing) = endpoint.act(|state| {
            if is_check_due {
                let check = |(peer, it): (_, &Arc<_>)| {
                    Some((peer, endpoint.config.keepalive.check(&**it).err()?))
                };
                let cut = Vec::from_iter(state.transport.sockets().filter_map(check));
                cut.into_iter().for_each(|(peer, cause)| state.transport.close(peer, cause));
            }
            let (now, groups) = (state.now(), &state.groups);
            let status = |id| groups[&id].status((endpoint.pending_calls)().into_iter().next());
            let next = state.protocol.tick(now, status).map(|next| next.saturating_sub(now));
            (next, state.is_closing)
        });
        self.obey();
        let mut timeout =
            next.into_iter().fold(timeout.min(self.links.next_timeout()), Duration::min);
        if is_closing {
            let closing = self.closing.get_or_insert_with(|| Closing::begin(&self.endpoint));
            timeout = timeout.min(closing.advance(&self.endpoint, &mut self.links)?);
        }
        Some((if self.links.news.is_empty() { timeout } else { Duration::ZERO }, watch))
    }

    fn obey(&mut self) {
        let mut state = lock(&self.endpoint.state);
        if self.links.roster.is_none() {
            self.links.roster = state.protocol.roster().cloned();
        }
        let orders = mem::take(&mut state.orders);
        drop(state);
        orders.into_iter().for_each(|order| self.links.obey(order));
    }

    /// Streams are in no poll set, which would make each of their packets dearer.
    fn sleep(
        &mut self,
        events: &mut Events,
        (mut timeout, watch): (Duration, bool),
    ) -> io::Result<()> {
        let state = watch.then(|| lock(&self.endpoint.state));
        let awaited = state.iter().flat_map(|state| state.transport.awaited_sockets());
        let sockets = Vec::from_iter(awaited.map(|(_, socket, flags)| (socket.clone(), flags)));
        drop(state);
        if !sockets.is_empty() {
            let mut polled =
                Vec::from_iter(sockets.iter().map(|(it, flags)| PollFd::new(&**it, *flags)));
            polled.push(PollFd::new(self.poll.registry(), PollFlags::IN));
            // An interruption only makes for another look.
            let _ = rustix::event::poll(&mut polled, Timespec::try_from(timeout).ok().as_ref());
            timeout = Duration::ZERO;
        }
        match self.poll.poll(events, Some(timeout)) {
            Err(cause) if cause.kind() == io::ErrorKind::Interrupted => Ok(()),
            outcome => outcome,
        }
    }

    fn pass_on_news(&mut self) {
        let mut news = mem::take(&mut self.links.news);
        if news.is_empty() {
            return;
        }
        // A rank's last words may be on one link and its silence on another.
        news.sort_by_key(|news| matches!(news, News::Ended(..) | News::Unreachable(..)));
        let has_said_goodbye = self.closing.as_ref().is_some_and(Closing::has_said_goodbye);
        self.endpoint.act(|state| {
            let now = state.now();
            // Two that say goodbye at once must still take each other's messages.
            let counts = |it: &News| {
                !has_said_goodbye || matches!(it, News::Heard(_, Message::Goodbye { .. }))
            };
            for news in news.into_iter().filter(counts) {
                match news {
                    News::Linked(peer) => state.protocol.linked(peer),
                    News::Heard(peer, message) => state.protocol.hear(peer, message, now),
                    News::Ended(peer, cause) => state.protocol.link_ended(peer, cause, now),
                    News::Unreachable(peer, cause) => state.protocol.unreachable(peer, cause),
                    News::Stream(peer, socket) => state.transport.attach(peer, socket),
                    News::Exhausted(cause) => state.protocol.exhausted(cause),
                }
            }
        });
        self.endpoint.ring();
    }
}
