//! The endpoint's connections: dialling them, accepting them, and carrying control messages.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use dist_net::{Acceptor, Dialer, Listener, Options, Stream};
use mio::{Interest, Registry, Token};
use slab::Slab;

use super::Identity;
use super::link::{Link, Phase, Progress, Purpose};
use crate::control::{Cause, Member, Message, Order};

/// The tokens of links are their keys, so others count down from the top.
pub(super) const ACCEPTOR: Token = Token(usize::MAX - 1);
/// A dial that fails is repeated for this long. That outlasts a brief fault of the network, and
/// gives news of the peer's death time to come.
const REDIAL_FOR: Duration = Duration::from_millis(900);
const REDIAL_AFTER: Duration = Duration::from_millis(50);
const FEWEST_TRIES: u32 = 3;

#[derive(Debug)]
pub(super) enum News {
    Linked(usize),
    Heard(usize, Message),
    Ended(usize, Cause),
    Unreachable(usize, Cause),
    Stream(usize, Stream),
    Exhausted(String),
}

#[derive(Debug)]
pub(super) struct Links {
    me: Identity,
    registry: Registry,
    acceptor: Option<Acceptor>,
    pub(super) all: Slab<Link>,
    /// The link that carries what is sent to a peer. Both may have dialled, so there can be another.
    chosen: HashMap<(usize, Purpose), usize>,
    pub(super) roster: Option<Arc<[Member]>>,
    next_check: Instant,
    pub(super) news: Vec<News>,
}

impl Identity {
    fn options(&self, acceptor: usize) -> Options {
        let purpose = format!("cpu {} {acceptor}", self.session);
        let mut options = Options::new(self.credentials.clone(), purpose, self.keepalive);
        options.connect_within = self.connect_within;
        options
    }
}

impl Links {
    pub(super) fn new(me: Identity, registry: Registry, listener: Listener) -> io::Result<Self> {
        let acceptor = Acceptor::new(listener, me.options(me.world.rank))?;
        acceptor.register(&registry, ACCEPTOR)?;
        let (all, chosen, roster, news) = Default::default();
        let (acceptor, next_check) =
            (Some(acceptor), Instant::now() + me.keepalive.check_interval());
        Ok(Self { me, registry, acceptor, all, chosen, roster, next_check, news })
    }

    pub(super) fn obey(&mut self, order: Order) {
        match order {
            Order::Reach(peer) => _ = self.reach(peer, Purpose::Control),
            Order::DialStream(peer) => _ = self.reach(peer, Purpose::Data),
            Order::Send(peer, message) => {
                let link = self.reach(peer, Purpose::Control).and_then(|key| self.all.get_mut(key));
                link.into_iter().for_each(|link| link.send(&message.to_frame()));
            }
            Order::Flood(message) => {
                let (frame, chosen) = (message.to_frame(), self.chosen.iter());
                let control = chosen.filter(|((_, purpose), _)| *purpose == Purpose::Control);
                control.for_each(|(_, &key)| self.all[key].send(&frame));
            }
        }
    }

    fn reach(&mut self, peer: usize, purpose: Purpose) -> Option<usize> {
        if !self.chosen.contains_key(&(peer, purpose)) && self.acceptor.is_some() {
            let key = self.all.insert(Link::new(Phase::Waiting(Instant::now()), peer, purpose));
            self.chosen.insert((peer, purpose), key);
            self.dial(key);
        }
        self.chosen.get(&(peer, purpose)).copied()
    }

    fn dial(&mut self, key: usize) {
        let link = &mut self.all[key];
        let Some(roster) = &self.roster else {
            return link.phase = Phase::Waiting(Instant::now() + REDIAL_AFTER / 10);
        };
        let dialer = Dialer::connect(roster[link.peer].address, &self.me.options(link.peer));
        match dialer.and_then(|mut it| it.register(&self.registry, Token(key)).map(|()| it)) {
            Ok(dialer) => link.phase = Phase::Dialing(dialer),
            Err(cause) => self.close(key, cause),
        }
    }

    fn accept(&mut self) {
        let accepted = self.acceptor.as_mut().map_or(Ok(Vec::new()), Acceptor::accept);
        let adopt = |connection: dist_net::Connection| {
            let (mut stream, key) = (connection.stream, self.all.vacant_key());
            self.registry.register(
                &mut stream,
                Token(key),
                Interest::READABLE | Interest::WRITABLE,
            )?;
            self.all.insert(Link::new(Phase::Anonymous(stream), 0, Purpose::Control));
            Ok(())
        };
        if let Err(cause) = accepted.and_then(|all| all.into_iter().try_for_each(adopt)) {
            self.news.push(News::Exhausted(cause.to_string()));
        }
    }

    pub(super) fn attend(&mut self, token: Token) {
        if token == ACCEPTOR {
            return self.accept();
        }
        let key = token.0;
        while let Some(link) = self.all.get_mut(key) {
            let progress = link.advance(self.me.world.rank, self.me.world.size());
            let (peer, purpose) = (link.peer, link.purpose);
            match progress {
                Ok(None) => return,
                Ok(Some(Progress::Opened)) if purpose == Purpose::Data => {
                    if let Phase::Open(mut stream) = self.all.remove(key).phase {
                        let _ = self.registry.deregister(&mut stream);
                        self.news.push(News::Stream(peer, stream));
                    }
                    // Never dialled again, and no longer a link.
                    self.chosen.insert((peer, purpose), usize::MAX);
                }
                Ok(Some(Progress::Opened)) => {
                    self.chosen.entry((peer, purpose)).or_insert(key);
                    self.news.push(News::Linked(peer));
                }
                Ok(Some(Progress::Heard(message))) => {
                    if matches!(message, Message::Goodbye { .. }) {
                        self.remove(key);
                    }
                    self.news.push(News::Heard(peer, message));
                }
                Err(cause) => return self.close(key, cause),
            }
        }
    }

    fn remove(&mut self, key: usize) {
        let Link { peer, purpose, .. } = self.all.remove(key);
        if self.chosen.get(&(peer, purpose)) == Some(&key) {
            self.chosen.remove(&(peer, purpose));
        }
    }

    fn close(&mut self, key: usize, cause: io::Error) {
        let (link, now) = (&mut self.all[key], Instant::now());
        let (peer, (since, tries)) = (link.peer, link.failures.unwrap_or((now, 0)));
        let may_pass = tries < FEWEST_TRIES || now < since + REDIAL_FOR;
        self.news.extend(match link.phase {
            Phase::Anonymous(_) => None,
            Phase::Open(_) => Some(News::Ended(peer, cause.into())),
            _ if dist_net::is_exhaustion(&cause) => Some(News::Exhausted(cause.to_string())),
            _ if may_pass && cause.kind() != io::ErrorKind::TimedOut => {
                link.failures = Some((since, tries + 1));
                return link.phase = Phase::Waiting(now + REDIAL_AFTER);
            }
            _ => Some(News::Unreachable(peer, cause.into())),
        });
        self.remove(key);
    }

    /// Does what is due. If that was to check for a cut network, the streams need checking too.
    pub(super) fn tick(&mut self) -> bool {
        let now = Instant::now();
        if self.acceptor.as_ref().and_then(Acceptor::next_timeout).is_some_and(|it| it.is_zero()) {
            self.accept();
        }
        let is_check_due = self.next_check <= now;
        let is_due = |link: &Link| match link.phase {
            Phase::Waiting(until) => until <= now,
            Phase::Dialing(ref dialer) if dialer.next_timeout() == Some(Duration::ZERO) => true,
            _ => is_check_due,
        };
        for key in Vec::from_iter(self.all.iter().filter(|(_, it)| is_due(it)).map(|(key, _)| key))
        {
            match (&self.all[key].phase, self.all[key].stream()) {
                (Phase::Waiting(_), _) => self.dial(key),
                (_, None) => self.attend(Token(key)),
                (_, Some(it)) => {
                    self.me.keepalive.check(it).unwrap_or_else(|it| self.close(key, it))
                }
            }
        }
        if is_check_due {
            self.next_check = now + self.me.keepalive.check_interval();
        }
        is_check_due
    }

    pub(super) fn next_timeout(&self) -> Duration {
        let redials = self.all.iter().filter_map(|(_, link)| match link.phase {
            Phase::Waiting(until) => Some(until),
            Phase::Dialing(ref dialer) => Some(Instant::now() + dialer.next_timeout()?),
            _ => None,
        });
        let next =
            redials.fold(self.next_check, Instant::min).saturating_duration_since(Instant::now());
        self.acceptor.iter().filter_map(Acceptor::next_timeout).fold(next, Duration::min)
    }

    /// No connection is made or accepted after this.
    pub(super) fn stop_connecting(&mut self) {
        self.acceptor = None;
        let is_useful = |link: &Link| {
            link.purpose == Purpose::Control
                && matches!(link.phase, Phase::Open(_) | Phase::Greeting(_))
        };
        let useless = self.all.iter().filter(|(_, link)| !is_useful(link)).map(|(key, _)| key);
        Vec::from_iter(useless).into_iter().for_each(|key| self.remove(key));
        self.all.iter_mut().for_each(|(_, link)| link.stop_greeting());
    }
}
