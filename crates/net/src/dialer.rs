//! The connecting end.

use std::io;
use std::net::SocketAddr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, UNIX_EPOCH};

use mio::net::TcpStream;
use mio::{Interest, Registry, Token};
use socket2::SockRef;

use crate::handshake::Handshaking;
use crate::keepalive::poll_one;
use crate::{Connection, Deadline, Keepalive, Options, Stream};

/// Long enough for two lost packets.
const WARN_AFTER: Duration = Duration::from_secs(4);

/// One attempt to connect to an [`Acceptor`](crate::Acceptor) and prove the token.
///
/// | error's kind | meaning |
/// |---|---|
/// | `ConnectionRefused` | nothing listens there, or something with another purpose does |
/// | [a hangup](crate::is_hangup) | the acceptor has ended, or dropped this end for being slow; dial again to learn which |
/// | `PermissionDenied`, `InvalidData` | the handshake was refused, or made no sense; [`io::Error::downcast`] gives the [`dist_core::Error`], unless it was TLS that failed |
/// | `TimedOut` | the host did not answer within the keepalive time |
///
/// An acceptor whose process is paused is waited for, so the caller needs a deadline of its own.
#[derive(Debug)]
pub struct Dialer {
    handshaking: Box<Handshaking>,
    keepalive: Keepalive,
    /// `None` once TCP has connected.
    connecting: Option<Deadline>,
    has_warned: bool,
}

impl Dialer {
    /// Starts connecting, and does not block.
    pub fn connect(peer: SocketAddr, options: &Options) -> io::Result<Self> {
        let stream = Stream::open(|| TcpStream::connect(peer))?;
        // Dialling a free local port often enough connects a socket to itself, which takes the port.
        if stream.local_addr()? == peer {
            SockRef::from(&stream).set_linger(Some(Duration::ZERO))?;
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        let handshaking = Handshaking::dial(Connection { stream, peer, foreign: None }, options)?;
        let keepalive = options.keepalive;
        let connecting = Some(Deadline::after(
            options.connect_within.min(keepalive.within() - keepalive.check_interval()),
        ));
        Ok(Self { handshaking: Box::new(handshaking), keepalive, connecting, has_warned: false })
    }

    /// Registers the socket for reading and writing. The finished stream stays registered.
    pub fn register(&mut self, registry: &Registry, token: Token) -> io::Result<()> {
        let stream = &mut self.handshaking.connection.stream;
        registry.register(stream, token, Interest::READABLE | Interest::WRITABLE)
    }

    /// Does what can be done now, and says whether it is time to [`finish`](Self::finish).
    ///
    /// Call it on each event, and every [`Keepalive::check_interval`].
    pub fn advance(&mut self) -> io::Result<bool> {
        self.connecting.take_if(|_| self.handshaking.connection.stream.peer_addr().is_ok());
        // While TCP connects, a write would block; if that fails, the write says why.
        if self.handshaking.advance()? {
            return Ok(true);
        }
        match self.connecting {
            Some(deadline) if deadline.is_over() => Err(io::ErrorKind::TimedOut.into()),
            Some(deadline) => {
                if deadline.spent() >= WARN_AFTER && !std::mem::replace(&mut self.has_warned, true)
                {
                    warn_of_silence(self.handshaking.connection.peer);
                }
                Ok(false)
            }
            None => self.keepalive.check(&self.handshaking.connection.stream).map(|()| false),
        }
    }

    /// While TCP connects: how soon to call [`advance`](Self::advance), if no event comes.
    pub fn next_timeout(&self) -> Option<Duration> {
        let deadline = self.connecting?;
        let to_warning = (!self.has_warned).then(|| WARN_AFTER.saturating_sub(deadline.spent()));
        to_warning.into_iter().chain([deadline.left()]).min()
    }

    /// Whether [`advance`](Self::advance) has found that something accepted the connection.
    pub fn is_connected(&self) -> bool {
        self.connecting.is_none()
    }

    /// For a caller with no event loop: blocks until there may be more to do, for at most `time`.
    pub fn wait(&self, time: Duration) -> io::Result<()> {
        let until = if self.is_connected() { Interest::READABLE } else { Interest::WRITABLE };
        let time = time.min(self.keepalive.check_interval());
        poll_one(&self.handshaking.connection.stream, until, time).map(drop)
    }

    /// The connection, once [`advance`](Self::advance) has returned true. Input may be waiting for
    /// which no further event comes, so read at once.
    pub fn finish(self) -> Connection {
        self.handshaking.connection
    }
}

/// At most once a minute, since a firewall drops all of a rank's dials alike.
fn warn_of_silence(peer: SocketAddr) {
    static LAST: AtomicU64 = AtomicU64::new(0);
    let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    if LAST.fetch_update(Relaxed, Relaxed, |last| (now.abs_diff(last) >= 60).then_some(now)).is_ok()
    {
        dist_core::log::warn!(
            "{peer} has not answered for {WARN_AFTER:?}; if a firewall closes that port, set \
             DIST_PORT_RANGE to ports that it leaves open"
        );
    }
}
