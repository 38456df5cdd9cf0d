//! A rank's connections: making them, accepting them, and keeping strangers out.

use std::collections::{HashMap, HashSet};
use std::io;
use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::time::{Duration, Instant};

use mio::net::TcpListener;
use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};

use super::link::{Event, Identity, Link};
use super::message::Message;
use crate::net::Lane;

pub(super) const WAKER: Token = Token(0);
const LISTENER: Token = Token(1);
/// Tokens from here up are those of data sockets that a sleeping call waits for.
const WATCHED: usize = 1 << (usize::BITS - 1);

/// How many connections may be unproved at once, beyond two for each rank; and for how long.
const SPARE_STRANGERS: usize = 64;
pub(super) const STRANGER_PATIENCE: Duration = Duration::from_secs(10);
/// A peer drops a dialer that pauses, or that is crowded out by strangers.
const MOST_TRIES: u32 = 20;

/// What the rest of the control plane needs to hear of.
#[derive(Debug)]
pub(super) enum News {
    Linked(Token, usize),
    Heard(usize, Message),
    /// An open control link has ended.
    Lost(usize, io::Error),
    /// This rank cannot open or accept a connection.
    Exhausted(io::Error),
}

#[derive(Debug)]
pub(super) struct Switchboard {
    me: Identity,
    registry: Registry,
    listener: TcpListener,
    links: HashMap<Token, Link>,
    tokens_used: usize,
    /// What has been dialled or asked for, and must not be again.
    requested: HashSet<(usize, Lane)>,
    /// Data sockets that are ready for their channel to take.
    pub(super) sockets: HashMap<(usize, Lane), std::net::TcpStream>,
    /// When dialling a peer failed for good, and how.
    pub(super) unreachable: HashMap<usize, (Instant, io::Error)>,
    addresses: HashMap<usize, SocketAddr>,
    watched: HashMap<RawFd, Interest>,
    pub(super) news: Vec<News>,
}

impl Switchboard {
    pub(super) fn new(
        me: Identity,
        registry: Registry,
        mut listener: TcpListener,
    ) -> io::Result<Self> {
        registry.register(&mut listener, LISTENER, Interest::READABLE)?;
        let (links, requested, sockets, unreachable, addresses, watched, news) = Default::default();
        let tokens_used = LISTENER.0;
        Ok(Self {
            me,
            registry,
            listener,
            links,
            tokens_used,
            requested,
            sockets,
            unreachable,
            addresses,
            watched,
            news,
        })
    }

    /// Makes sure that there will be a control link to `peer`, and a socket for `lane`.
    pub(super) fn reach(&mut self, peer: usize, address: SocketAddr, lane: Lane) {
        self.addresses.insert(peer, address);
        if self.requested.insert((peer, Lane::Control)) {
            self.dial((peer, Lane::Control), 0);
        }
        if !self.requested.insert((peer, lane)) {
        } else if peer < self.me.rank {
            self.dial((peer, lane), 0);
        } else if let Some((&token, _)) =
            self.links.iter().find(|(_, it)| it.peer == peer && it.is_open())
        {
            self.send(token, &Message::Dial(lane));
        }
    }

    fn dial(&mut self, (peer, lane): (usize, Lane), tries: u32) {
        match Link::dial(&self.me, self.addresses[&peer], (peer, lane), tries) {
            Ok(link) => self.adopt(link),
            Err(cause) if is_exhaustion(&cause) => self.news.push(News::Exhausted(cause)),
            Err(cause) => drop(self.unreachable.entry(peer).or_insert((Instant::now(), cause))),
        }
    }

    fn adopt(&mut self, mut link: Link) {
        self.tokens_used += 1;
        let token = Token(self.tokens_used);
        match self.registry.register(
            &mut link.stream,
            token,
            Interest::READABLE | Interest::WRITABLE,
        ) {
            Ok(()) => drop(self.links.insert(token, link)),
            Err(cause) => self.news.push(News::Exhausted(cause)),
        }
    }

    /// Whether a socket for `lane` is ready, or this rank is still dialling it.
    pub(super) fn is_connecting(&self, peer: usize, lane: Lane) -> bool {
        self.sockets.contains_key(&(peer, lane))
            || self
                .links
                .values()
                .any(|link| link.tries.is_some() && (link.peer, link.lane) == (peer, lane))
    }

    pub(super) fn send(&mut self, token: Token, message: &Message) {
        if let Some(link) = self.links.get_mut(&token) {
            link.send(&message.to_frame());
        }
    }

    /// Sends `message` on the control links to the peers that are `chosen`.
    pub(super) fn tell(&mut self, message: &Message, chosen: impl Fn(usize) -> bool) {
        let frame = message.to_frame();
        for link in self.links.values_mut() {
            if link.lane == Lane::Control
                && (link.is_open() || link.has_proved)
                && chosen(link.peer)
            {
                link.send(&frame);
            }
        }
    }

    /// Reports one event on `socket`, and no more: a busy channel must not keep waking us.
    pub(super) fn watch(&mut self, socket: RawFd, interest: Interest) -> io::Result<()> {
        let (source, token) = (&mut SourceFd(&socket), Token(WATCHED | socket as usize));
        let all = match self.watched.get(&socket) {
            Some(&earlier) => self
                .registry
                .reregister(source, token, earlier | interest)
                .map(|()| earlier | interest),
            None => self.registry.register(source, token, interest).map(|()| interest),
        };
        self.watched.insert(socket, all?);
        Ok(())
    }

    pub(super) fn attend(&mut self, token: Token) {
        match token {
            WAKER => {}
            LISTENER => self.accept(),
            Token(number) if number >= WATCHED => {
                let socket = (number - WATCHED) as RawFd;
                if self.watched.remove(&socket).is_some() {
                    let _ = self.registry.deregister(&mut SourceFd(&socket));
                }
            }
            _ => self.attend_link(token),
        }
    }

    fn accept(&mut self) {
        loop {
            match self.listener.accept() {
                Ok((stream, _)) => {
                    self.adopt(Link::accepted(stream));
                    if self.strangers().count() > SPARE_STRANGERS + 2 * self.me.size {
                        self.drop_oldest_stranger();
                    }
                }
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return,
                Err(cause) if is_exhaustion(&cause) && !self.drop_oldest_stranger() => {
                    return self.news.push(News::Exhausted(cause));
                }
                Err(_) => {}
            }
        }
    }

    fn strangers(&self) -> impl Iterator<Item = Token> {
        self.links.iter().filter(|(_, link)| link.is_stranger()).map(|(&token, _)| token)
    }

    fn drop_oldest_stranger(&mut self) -> bool {
        self.strangers().min().and_then(|token| self.links.remove(&token)).is_some()
    }

    /// Drops those who have taken too long to prove themselves, and says whether any are left.
    pub(super) fn drop_slow_strangers(&mut self) -> bool {
        self.links.retain(|_, link| !link.is_stranger() || link.born.elapsed() < STRANGER_PATIENCE);
        self.strangers().next().is_some()
    }

    fn attend_link(&mut self, token: Token) {
        while let Some(link) = self.links.get_mut(&token) {
            let (Some(event), peer, lane) = (link.next_event(&self.me), link.peer, link.lane)
            else {
                return;
            };
            match event {
                Event::Message(message) => self.news.push(News::Heard(peer, message)),
                Event::Opened if lane == Lane::Control => {
                    self.requested.insert((peer, lane));
                    for lane in [Lane::Collectives, Lane::Messages] {
                        if peer > self.me.rank && self.requested.contains(&(peer, lane)) {
                            self.send(token, &Message::Dial(lane));
                        }
                    }
                    self.news.push(News::Linked(token, peer));
                }
                Event::Opened => {
                    self.requested.insert((peer, lane));
                    if let Some(mut link) = self.links.remove(&token) {
                        let _ = self.registry.deregister(&mut link.stream);
                        self.sockets.insert((peer, lane), link.stream.into());
                    }
                }
                Event::Closed(cause) => self.close(token, cause),
            }
        }
    }

    fn close(&mut self, token: Token, cause: io::Error) {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
        let Some(link) = self.links.remove(&token) else { return };
        let was_dropped = matches!(cause.kind(), BrokenPipe | ConnectionReset | UnexpectedEof);
        match link.tries {
            _ if link.is_open() => self.news.push(News::Lost(link.peer, cause)),
            None => tracing::debug!(%cause, "dropped a connection that is not of this group"),
            Some(tries) if was_dropped && tries < MOST_TRIES => {
                self.dial((link.peer, link.lane), tries + 1)
            }
            Some(_) => drop(self.unreachable.entry(link.peer).or_insert((Instant::now(), cause))),
        }
    }
}

fn is_exhaustion(cause: &io::Error) -> bool {
    matches!(cause.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOBUFS | libc::ENOMEM))
}
