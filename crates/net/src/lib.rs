//! The TCP connections under dist's store, RPC and CPU backend.
//!
//! An [`Acceptor`] and a [`Dialer`] run in their caller's [`mio::Poll`], and end in a
//! [`Connection`] on which both sides have proved the job's token. Its socket has a [`Keepalive`],
//! and is [closed in forked children](CloseOnFork). If either end sees that it
//! [leaves the host](Connection::leaves_host) and has [`Credentials::encrypt`], its [`Stream`] is
//! TLS 1.3, to whose session the proofs are bound.
//!
//! ```
//! use std::io::Write;
//!
//! use dist_core::auth::{Credentials, Token};
//! use dist_net::{Acceptor, Dialer, Keepalive, Options};
//!
//! let credentials = Credentials::new("job-7", Some(Token::generate()?));
//! let options = Options::new(credentials, "example", Keepalive::DEFAULT);
//! let (mut poll, mut events) = (mio::Poll::new()?, mio::Events::with_capacity(8));
//!
//! let listener = dist_net::listen("127.0.0.1", 0)?;
//! let mut dialer = Dialer::connect(listener.local_addr()?, &options)?;
//! let mut acceptor = Acceptor::new(listener, options)?;
//! acceptor.register(poll.registry(), mio::Token(0))?;
//! dialer.register(poll.registry(), mio::Token(1))?;
//!
//! let mut accepted = Vec::new();
//! while !dialer.advance()? {
//!     poll.poll(&mut events, acceptor.next_timeout())?;
//!     accepted.extend(acceptor.accept()?);
//! }
//! dialer.finish().stream.write_all(b"hello")?;
//! assert_eq!(accepted.len(), 1);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod acceptor;
mod address;
mod deadline;
mod descriptors;
mod dialer;
mod fork;
mod handshake;
mod keepalive;
mod socket;
mod stream;
mod sys;
mod tls;

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

pub use acceptor::{Acceptor, Listener, UNPROVED_CONNECTIONS, UNPROVED_TIMEOUT, listen, listen_in};
pub use address::{endpoint, is_loopback, is_own, means_loopback, resolve, untranslated};
pub use deadline::Deadline;
pub use descriptors::{make_room_for_descriptors, pass_on_given_limit};
pub use dialer::Dialer;
use dist_core::auth::Credentials;
pub use fork::CloseOnFork;
pub use keepalive::Keepalive;
pub use stream::Stream;
pub use sys::{input_age, is_delivered};

/// What both ends of a connection must agree on, and how soon each gives the other up.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// What both ends prove.
    pub credentials: Credentials,
    /// Tells a listener from others of the same job.
    pub purpose: String,
    /// Applied to every connection.
    pub keepalive: Keepalive,
    /// How long a host may leave a dial unanswered, if that is less than the keepalive time.
    pub connect_within: Duration,
    /// For a port that is shared with another protocol: what the dialer sends ahead of the
    /// handshake, and what the acceptor answers. A peer that says anything else is
    /// [foreign](Connection::foreign).
    pub preamble: Option<[&'static [u8]; 2]>,
}

impl Options {
    /// Options with no preamble.
    pub fn new(credentials: Credentials, purpose: impl Into<String>, keepalive: Keepalive) -> Self {
        Self {
            credentials,
            purpose: purpose.into(),
            keepalive,
            connect_within: Duration::MAX,
            preamble: None,
        }
    }
}

/// A connection whose handshake is over. All that follows the handshake is still to be read.
#[derive(Debug)]
#[non_exhaustive]
pub struct Connection {
    /// The socket.
    pub stream: Stream,
    /// The other end.
    pub peer: SocketAddr,
    /// What was read in place of the [preamble](Options::preamble), from a peer that has therefore
    /// proved nothing. Always `None` where there is no preamble.
    pub foreign: Option<Vec<u8>>,
}

impl Connection {
    /// Whether the peer's address is neither loopback nor this end's own.
    pub fn leaves_host(&self) -> bool {
        let peer = self.peer.ip().to_canonical();
        let is_own = || self.stream.local_addr().is_ok_and(|it| it.ip().to_canonical() == peer);
        !(peer.is_loopback() || peer.is_unspecified() || is_own())
    }

    /// Whether an end with these credentials asks for this connection to be encrypted.
    pub fn wants_encryption(&self, credentials: &Credentials) -> bool {
        credentials.encrypt && (credentials.distrusts_loopback || self.leaves_host())
    }
}

/// Runs an operation on a non-blocking socket. `None` if it would block.
pub fn attempt<T>(mut operation: impl FnMut() -> io::Result<T>) -> io::Result<Option<T>> {
    loop {
        match operation() {
            Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return Ok(None),
            result => return result.map(Some),
        }
    }
}

/// Whether this process or host is out of descriptors or memory, which is no fault of a peer's.
pub fn is_exhaustion(cause: &io::Error) -> bool {
    matches!(cause.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOBUFS | libc::ENOMEM))
}

/// Whether the other end closed an established connection, as it does when its process ends.
pub fn is_hangup(cause: &io::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    matches!(cause.kind(), BrokenPipe | ConnectionReset | UnexpectedEof)
}
