//! Reaching a server, and finding out what it is.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use dist_core::auth::Handshake;
use dist_core::{Error, ErrorKind, Result};
use rustix::io::Errno;
use socket2::SockRef;

use super::ClientOptions;
use super::connection::Connection;
use crate::net;
use crate::patience::Patience;
use crate::protocol::wire;

/// How long a listener may stay silent, or keep hanging up, before it is judged to be no store.
const GREETING: Duration = Duration::from_secs(20);
/// How long one address may hold up the others of the same name.
const ONE_ADDRESS: Duration = Duration::from_secs(3);
/// When to tell the user what a connect is waiting for.
const WARN_AFTER: Duration = Duration::from_secs(30);

pub(super) enum Failure {
    /// Nothing listens there, or not yet.
    Unreachable(io::Error),
    /// Something accepted, then hung up or kept silent.
    Mute(io::Error),
    /// It answered, and will never serve us.
    Refused(Error),
    /// This process is out of some resource.
    Local(Error),
}

/// A client's first connection, to a server that may not have started yet.
pub(super) fn first(
    host: &str,
    port: u16,
    options: &ClientOptions,
    listen_within: Duration,
) -> Result<Connection> {
    let endpoint = net::endpoint(host, port);
    let patience = Patience::new(options.timeout);
    let to_listen = Patience::new(listen_within);
    let mut mute_since = None;
    let mut warned = false;
    loop {
        let began = Patience::new(GREETING);
        match attempt_each(host, port, options, to_listen.left(), patience.left()) {
            Ok(connection) => return Ok(connection),
            Err(Failure::Refused(error) | Failure::Local(error)) => {
                let message = format!("cannot use the store at {endpoint}: {}", error.message());
                return Err(Error::new(error.kind(), message));
            }
            // A server that is stopping or crowded hangs up too, so this is not final at once.
            Err(Failure::Mute(cause)) => {
                if mute_since.get_or_insert(began).is_over() || !patience.pause() {
                    let silent = cause.kind() == io::ErrorKind::WouldBlock;
                    let error = no_store(if silent { "it keeps silent" } else { "it hangs up" });
                    let message = format!("cannot use the store at {endpoint}: {error}");
                    return Err(Error::new(error.kind(), message));
                }
            }
            Err(Failure::Unreachable(cause)) => {
                mute_since = None;
                if !to_listen.pause() {
                    let message = format!(
                        "no store answered at {endpoint} within {listen_within:?} ({cause}); check the \
                         address, and that the rank or launcher that hosts the store has started"
                    );
                    return Err(Error::new(ErrorKind::Timeout, message));
                }
                if !warned && patience.spent() > WARN_AFTER {
                    warned = true;
                    tracing::warn!("still waiting for the store at {endpoint}: {cause}");
                }
            }
        }
    }
}

/// One more connection to a server that was there before.
pub(super) fn again(address: SocketAddr, options: &ClientOptions) -> Result<Connection, Failure> {
    let patience = Patience::new(options.timeout);
    loop {
        let reach_within = options.keepalive.min(options.timeout);
        match attempt(address, options, reach_within, patience.left()) {
            Err(Failure::Mute(_)) if patience.pause() => {}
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
    for address in net::resolve(host, port).map_err(Failure::Unreachable)? {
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
    let [reach_within, greet_within] =
        [reach_within, greet_within].map(|time| time.max(Duration::from_millis(250)));
    let stream =
        reach(address, reach_within, options.keepalive).map_err(
            |cause| match Errno::from_io_error(&cause) {
                Some(Errno::MFILE | Errno::NFILE) => {
                    Failure::Local(Error::io("open a socket", cause))
                }
                _ => Failure::Unreachable(cause),
            },
        )?;
    let mut connection = Connection::new(stream, options.timeout);
    connection.allow(greet_within);
    greet(&mut connection, options)?;
    Ok(connection)
}

fn reach(address: SocketAddr, within: Duration, keepalive: Duration) -> io::Result<TcpStream> {
    let stream = TcpStream::connect_timeout(&address, within)?;
    let socket = SockRef::from(&stream);
    // Dialling a free local port often enough connects a socket to itself, which takes the port.
    if stream.local_addr()? == address {
        socket.set_linger(Some(Duration::ZERO))?;
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    net::tune(socket, keepalive)?;
    Ok(stream)
}

fn greet(connection: &mut Connection, options: &ClientOptions) -> Result<(), Failure> {
    let opening = [wire::VALIDATE, wire::HELLO_PING].concat();
    connection.socket().write_all(&opening).map_err(Failure::Mute)?;
    match connection.array().map_err(Failure::Mute)? {
        wire::HELLO => return Ok(()),
        wire::WELCOME => {}
        wire::TLS_REQUIRED => {
            let message = "it is a PyTorch store that requires TLS, which is not supported";
            return Err(Failure::Refused(Error::new(ErrorKind::Unsupported, message)));
        }
        other => {
            return Err(Failure::Refused(no_store(&format!(
                "it said \"{}\"",
                other.escape_ascii()
            ))));
        }
    }
    let (mut handshake, mut send) =
        Handshake::dial(&options.credentials, wire::PURPOSE).map_err(Failure::Local)?;
    while handshake.wanted() > 0 {
        let mut bytes = vec![0; handshake.wanted()];
        connection.socket().write_all(&send).map_err(Failure::Mute)?;
        connection.reader.read_exact(&mut bytes).map_err(Failure::Mute)?;
        let step = handshake.feed(&bytes);
        step.outcome.transpose().map_err(Failure::Refused)?;
        send = step.send;
    }
    connection.instance = Some(connection.array().map_err(Failure::Mute)?);
    Ok(())
}

fn no_store(evidence: &str) -> Error {
    let message = format!(
        "what answered is no store ({evidence}); if another program holds the port, choose another"
    );
    Error::new(ErrorKind::Protocol, message)
}
