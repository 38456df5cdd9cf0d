//! Reaching a server, and finding out what it is.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use dist_core::{Error, ErrorKind, Result};
use dist_net::{Deadline, Dialer, Keepalive, is_exhaustion, is_hangup};

use super::ClientOptions;
use super::connection::Connection;
use crate::protocol::wire;

/// How long a listener may stay silent, or keep hanging up, before it is judged to be no store.
const GREETING: Duration = Duration::from_secs(20);
/// How long one address may hold up the others of the same name.
const ONE_ADDRESS: Duration = Duration::from_secs(3);
/// When to tell the user what a connect is waiting for.
const WARN_AFTER: Duration = Duration::from_secs(5);

pub(super) enum Failure {
    /// Nothing listens there, or not yet.
    Unreachable(io::Error),
    /// Something accepted, then hung up or kept silent.
    Silent(io::Error),
    /// It answered, and will never serve us.
    Refused(Error),
    /// This process is out of some resource.
    Local(Error),
}

impl From<io::Error> for Failure {
    fn from(cause: io::Error) -> Self {
        match cause.downcast() {
            Ok(refusal) => Self::Refused(refusal),
            Err(cause) if is_exhaustion(&cause) => Self::Local(Error::io("open a socket", cause)),
            Err(cause) if is_hangup(&cause) || cause.kind() == io::ErrorKind::WouldBlock => {
                Self::Silent(cause)
            }
            Err(cause) => Self::Unreachable(cause),
        }
    }
}

/// A client's first connection, to a server that may not have started yet.
pub(super) fn first(
    host: &str,
    port: u16,
    options: &ClientOptions,
    listen_within: Duration,
) -> Result<Connection> {
    let endpoint = dist_net::endpoint(host, port);
    let deadline = Deadline::after(options.timeout);
    let to_listen = Deadline::after(listen_within);
    let mut silent_since = None;
    let mut warned = false;
    loop {
        let began = Deadline::after(GREETING);
        match attempt_each(host, port, options, to_listen.left(), deadline.left()) {
            Ok(connection) => return Ok(connection),
            Err(Failure::Refused(error) | Failure::Local(error)) => {
                let message = format!("cannot use the store at {endpoint}: {}", error.message());
                return Err(Error::new(error.kind(), message));
            }
            // A server that is stopping or crowded hangs up too, so this is not final at once.
            Err(Failure::Silent(cause)) => {
                if silent_since.get_or_insert(began).is_over() || !deadline.pause() {
                    let silent = cause.kind() == io::ErrorKind::WouldBlock;
                    let error = no_store(if silent { "it keeps silent" } else { "it hangs up" });
                    let message = format!("cannot use the store at {endpoint}: {error}");
                    return Err(Error::new(error.kind(), message));
                }
            }
            Err(Failure::Unreachable(cause)) => {
                silent_since = None;
                if !to_listen.pause() {
                    let message = format!(
                        "no store answered at {endpoint} within {listen_within:?} ({cause}); check the \
                         address, any firewall, and that the rank or launcher that hosts the store has started"
                    );
                    return Err(Error::new(ErrorKind::Timeout, message));
                }
                if !warned && deadline.spent() > WARN_AFTER {
                    warned = true;
                    dist_core::log::warn!("still waiting for the store at {endpoint}: {cause}");
                }
            }
        }
    }
}

/// One more connection to a server that was there before.
pub(super) fn again(address: SocketAddr, options: &ClientOptions) -> Result<Connection, Failure> {
    let deadline = Deadline::after(options.timeout);
    loop {
        let reach_within = options.keepalive.min(options.timeout);
        match attempt(address, options, reach_within, deadline.left()) {
            Err(Failure::Silent(_)) if deadline.pause() => {}
            result => return result,
        }
    }
}

fn attempt_each(
    host: &str,
    port: u16,
    options: &ClientOptions,
    reach_within: Duration,
    greet_within: Duration,
) -> Result<Connection, Failure> {
    // Resolved anew each time: under Kubernetes a name appears only once its pod runs.
    let mut failure = Failure::Unreachable(io::ErrorKind::AddrNotAvailable.into());
    for address in dist_net::resolve(host, port).map_err(Failure::Unreachable)? {
        match attempt(address, options, reach_within.min(ONE_ADDRESS), greet_within.min(GREETING)) {
            Err(unreachable @ Failure::Unreachable(_)) => failure = unreachable,
            result => return result,
        }
    }
    Err(failure)
}

fn attempt(
    address: SocketAddr,
    options: &ClientOptions,
    reach_within: Duration,
    greet_within: Duration,
) -> Result<Connection, Failure> {
    // Even the last attempt before a deadline gets time to say something true.
    let [to_reach, to_greet] = [reach_within, greet_within]
        .map(|time| Deadline::after(time.max(Duration::from_millis(250))));
    let keepalive = Keepalive::new(options.keepalive);
    let mut dialer = Dialer::connect(address, &wire::handshake(&options.credentials, keepalive))?;
    while !dialer.advance()? {
        let (deadline, late) = match dialer.is_connected() {
            true => (to_greet, io::ErrorKind::WouldBlock),
            false => (to_reach, io::ErrorKind::TimedOut),
        };
        if deadline.is_over() {
            return Err(io::Error::from(late).into());
        }
        dialer.wait(deadline.left())?;
    }
    let (dialled, credentials) = (dialer.finish(), &options.credentials);
    let must_encrypt = credentials.token.is_some() && dialled.wants_encryption(credentials);
    let dist_net::Connection { stream, foreign, .. } = dialled;
    let mut connection = Connection::new(stream, keepalive, options.timeout, to_greet);
    let Some(mut reply) = foreign else {
        connection.instance = Some(connection.array()?);
        return Ok(connection);
    };
    while reply.len() < wire::HELLO.len() {
        reply.extend(connection.array::<1>()?);
    }
    if reply == wire::HELLO && must_encrypt && !options.allow_remote_pytorch {
        let message = "it answers as PyTorch's store, which neither encrypts nor proves a token; \
                       choose another port, or set `ClientOptions::allow_remote_pytorch`";
        Err(Failure::Refused(Error::new(ErrorKind::Unauthorized, message)))
    } else if reply == wire::HELLO {
        Ok(connection)
    } else if reply == wire::TLS_REQUIRED {
        let message = "it is a PyTorch store that requires TLS, which is not supported";
        Err(Failure::Refused(Error::new(ErrorKind::Unsupported, message)))
    } else {
        Err(Failure::Refused(no_store(&format!("it said \"{}\"", reply.escape_ascii()))))
    }
}

fn no_store(evidence: &str) -> Error {
    let message = format!(
        "what answered is no store ({evidence}); if another program holds the port, choose another"
    );
    Error::new(ErrorKind::Protocol, message)
}
