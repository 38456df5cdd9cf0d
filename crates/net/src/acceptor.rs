//! The listening end.

use std::collections::BTreeMap;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr};
use std::os::fd::AsRawFd;
use std::time::Duration;

use dist_core::PortRange;
use mio::net::TcpListener;
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Registry, Token};
use socket2::{Domain, SockRef, Socket, Type};

use crate::handshake::Handshaking;
use crate::{CloseOnFork, Connection, Deadline, Options, Stream, attempt, is_exhaustion, resolve};

/// How many connections may be in their handshake. More wait to be accepted, and displace any
/// that have had a second.
pub const UNPROVED_CONNECTIONS: usize = 1024;
/// How long a connection may take over its handshake.
pub const UNPROVED_TIMEOUT: Duration = Duration::from_secs(10);
const DISPLACE_AFTER: Duration = Duration::from_secs(1);
const RETRY_AFTER: Duration = Duration::from_millis(50);
/// Events, and new connections, in one call of `accept`.
const BATCH: usize = 64;
const LISTENER: Token = Token(0);

/// A non-blocking listening socket.
pub type Listener = CloseOnFork<TcpListener>;

/// Listens on the first address of `host` that this machine has, or on every interface if `host`
/// is empty. Port 0 picks a free port.
pub fn listen(host: &str, port: u16) -> io::Result<Listener> {
    let mut addresses =
        vec![(Ipv6Addr::UNSPECIFIED, port).into(), (Ipv4Addr::UNSPECIFIED, port).into()];
    if !host.is_empty() {
        addresses = resolve(host, port)?;
        // More peers can reach a name's IPv4 address than its IPv6 one.
        addresses.sort_by_key(SocketAddr::is_ipv6);
    }
    let mut last = io::ErrorKind::AddrNotAvailable.into();
    for address in addresses {
        match CloseOnFork::open(|| listen_on(address)) {
            Err(cause) if cause.kind() != io::ErrorKind::AddrInUse => last = cause,
            result => return result,
        }
    }
    Err(last)
}

/// [`listen`] on any free port, within `range` if there is one.
///
/// It takes the highest, and leaves the lowest for the stores whose ports users choose.
pub fn listen_in(host: &str, range: Option<PortRange>) -> io::Result<Listener> {
    let Some(range) = range else { return listen(host, 0) };
    let is_taken = |cause: &io::Error| cause.kind() == io::ErrorKind::AddrInUse;
    let mut tries = range.ports().rev().map(|port| listen(host, port));
    tries.find(|it| !it.as_ref().is_err_and(is_taken)).unwrap_or_else(|| {
        let message = format!(
            "all ports of port_range {range} are in use; each rank on a host takes two, so widen it"
        );
        Err(io::Error::new(io::ErrorKind::AddrInUse, message))
    })
}

fn listen_on(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_nonblocking(true)?;
    socket.set_reuse_address(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.bind(&address.into())?;
    // Every rank connects at once. The kernel lowers this to its own maximum.
    socket.listen(i32::MAX)?;
    Ok(TcpListener::from_std(socket.into()))
}

/// Accepts connections, and hands on those that prove the token.
///
/// It takes one token of its caller's poll. Call [`accept`](Self::accept) when that has an event,
/// and when [`next_timeout`](Self::next_timeout) has passed; more calls do no harm.
#[derive(Debug)]
pub struct Acceptor {
    listener: Listener,
    options: Options,
    /// Watches the listener and the unproved connections, and is itself watched by the caller.
    poll: Poll,
    events: Events,
    /// Oldest first.
    unproved: BTreeMap<Token, (Handshaking, Deadline)>,
    last_token: Token,
    /// When to go on with work for which no further event will come.
    resume: Option<Deadline>,
    warned: bool,
    warned_of_refusal: bool,
}

impl Acceptor {
    /// Takes over a socket from [`listen`].
    pub fn new(mut listener: Listener, options: Options) -> io::Result<Self> {
        let (poll, events) = (Poll::new()?, Events::with_capacity(BATCH));
        poll.registry().register(&mut *listener, LISTENER, Interest::READABLE)?;
        let (unproved, last_token) = (BTreeMap::new(), LISTENER);
        Ok(Self {
            listener,
            options,
            poll,
            events,
            unproved,
            last_token,
            resume: None,
            warned: false,
            warned_of_refusal: false,
        })
    }

    /// Has `registry` report `token` when there is something to do.
    pub fn register(&self, registry: &Registry, token: Token) -> io::Result<()> {
        registry.register(&mut SourceFd(&self.poll.as_raw_fd()), token, Interest::READABLE)
    }

    /// How long the caller may sleep if no event comes. Zero if there is work now.
    pub fn next_timeout(&self) -> Option<Duration> {
        let oldest = self.unproved.values().next().map(|(_, deadline)| *deadline);
        oldest.into_iter().chain(self.resume).map(|deadline| deadline.left()).min()
    }

    /// Whether the [next timeout](Self::next_timeout) has come.
    pub fn is_due(&self) -> bool {
        self.next_timeout() == Some(Duration::ZERO)
    }

    /// Does a bounded amount of work. The streams that it returns are registered nowhere.
    ///
    /// Out of descriptors, it displaces unproved connections. Only if there are none does it fail,
    /// with [exhaustion](crate::is_exhaustion). It warns once, and tries again at its next timeout.
    pub fn accept(&mut self) -> io::Result<Vec<Connection>> {
        let mut done = Vec::new();
        attempt(|| self.poll.poll(&mut self.events, Some(Duration::ZERO)))?;
        let ready: Vec<Token> = self.events.iter().map(|event| event.token()).collect();
        let resumed = self.resume.take().is_some();
        for &token in &ready {
            self.advance(token, &mut done);
        }
        while self.drop_oldest(UNPROVED_TIMEOUT, &mut done) {}
        let listened = resumed || ready.contains(&LISTENER);
        let admitted = if listened { self.admit(&mut done) } else { Ok(()) };
        if ready.len() == BATCH {
            self.resume = Some(Deadline::after(Duration::ZERO));
        }
        // A failure that lasts comes up again at the retry.
        if done.is_empty() { admitted.map(|()| done) } else { Ok(done) }
    }

    fn admit(&mut self, done: &mut Vec<Connection>) -> io::Result<()> {
        self.resume = Some(Deadline::after(RETRY_AFTER));
        for _ in 0..BATCH {
            let crowded = self.unproved.len() >= UNPROVED_CONNECTIONS;
            if crowded && self.oldest(DISPLACE_AFTER).is_none() {
                return Ok(());
            }
            match attempt(|| self.accept_one()) {
                Ok(None) => {
                    self.resume = None;
                    return Ok(());
                }
                Ok(Some(handshaking)) => {
                    while self.unproved.len() >= UNPROVED_CONNECTIONS
                        && self.drop_oldest(DISPLACE_AFTER, done)
                    {}
                    self.watch(handshaking);
                }
                Err(cause) if !is_exhaustion(&cause) => {
                    tracing::debug!("cannot accept a connection: {cause}");
                    return Ok(());
                }
                Err(_) if self.drop_oldest(DISPLACE_AFTER, done) => {}
                Err(_) if !self.unproved.is_empty() => return Ok(()),
                Err(cause) => {
                    if !std::mem::replace(&mut self.warned, true) {
                        let purpose = &self.options.purpose;
                        dist_core::log::warn!(
                            "cannot accept connections ({purpose}): {cause}; see `ulimit -n`"
                        );
                    }
                    return Err(cause);
                }
            }
        }
        self.resume = Some(Deadline::after(Duration::ZERO));
        Ok(())
    }

    fn accept_one(&self) -> io::Result<Handshaking> {
        let mut peer = SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0));
        let stream = Stream::open(|| {
            let stream;
            (stream, peer) = self.listener.accept()?;
            io::Result::Ok(stream)
        })?;
        Handshaking::accept(Connection { stream, peer, foreign: None }, &self.options)
    }

    fn watch(&mut self, mut handshaking: Handshaking) {
        self.last_token.0 += 1;
        let (stream, token) = (&mut handshaking.connection.stream, self.last_token);
        let interest = Interest::READABLE | Interest::WRITABLE;
        if self.poll.registry().register(stream, token, interest).is_ok() {
            self.unproved.insert(token, (handshaking, Deadline::after(UNPROVED_TIMEOUT)));
        }
    }

    fn advance(&mut self, token: Token, done: &mut Vec<Connection>) {
        let Some((handshaking, deadline)) = self.unproved.get_mut(&token) else { return };
        let steps = handshaking.steps;
        let outcome = handshaking.advance();
        // A late message may have waited for this process, so its sender gets time for the next.
        let renew = handshaking.steps > steps && deadline.spent() >= DISPLACE_AFTER;
        if matches!(outcome, Ok(false)) && !renew {
            return;
        }
        let Some((mut handshaking, _)) = self.unproved.remove(&token) else { return };
        _ = self.poll.registry().deregister(&mut handshaking.connection.stream);
        match outcome {
            Ok(true) => done.push(handshaking.connection),
            Ok(false) => self.watch(handshaking),
            // It may be the rank that the job is waiting for. Once, so that strangers cannot flood.
            Err(cause)
                if cause.kind() == io::ErrorKind::PermissionDenied && !self.warned_of_refusal =>
            {
                self.warned_of_refusal = true;
                let (peer, purpose) = (handshaking.connection.peer, &self.options.purpose);
                dist_core::log::warn!("refused a client at {peer} ({purpose}): {cause}");
            }
            Err(cause) => tracing::debug!("refused {}: {cause}", handshaking.connection.peer),
        }
    }

    fn oldest(&self, at_least: Duration) -> Option<Token> {
        let (&token, (_, deadline)) = self.unproved.first_key_value()?;
        (deadline.spent() >= at_least).then_some(token)
    }

    /// Gives the oldest connection a last turn, if it has had `time`. Says whether it had.
    fn drop_oldest(&mut self, time: Duration, done: &mut Vec<Connection>) -> bool {
        let Some(token) = self.oldest(time) else { return false };
        self.advance(token, done);
        self.unproved.remove(&token);
        true
    }
}

impl Drop for Acceptor {
    /// A child process that is being spawned holds a copy of the listener until it calls exec.
    /// Shutting the socket down frees the port regardless.
    fn drop(&mut self) {
        _ = SockRef::from(&self.listener).shutdown(Shutdown::Both);
    }
}
