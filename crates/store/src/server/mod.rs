//! The TCP store's server.

mod event_loop;

use std::net::SocketAddr;
use std::sync::mpsc::{self, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{io, mem};

use dist_core::auth::{Credentials, random_id};
use dist_core::fork::Owner;
use dist_core::{Error, ErrorKind, PortRange, Result};
use dist_net::{Acceptor, Deadline, Keepalive, endpoint, is_loopback, means_loopback};
use mio::Waker;

use crate::limits;
use crate::protocol::{Machine, wire};
use event_loop::{EventLoop, Linger};

/// How long a stopping server waits for clients that are no holders.
const GRACE: Duration = Duration::from_secs(1);

/// Whom a [`TcpServer`] serves, and how much it keeps.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ServerOptions {
    /// What clients must match. An empty job id serves any job.
    pub credentials: Credentials,
    /// Whether a server with a token admits PyTorch clients from anywhere. They cannot prove the
    /// token, and get a key space of their own. Default: only from loopback, and from hosts from
    /// which another client has proved it.
    pub admit_remote_pytorch: bool,
    /// Bytes in each key space. Default: [`limits::STORE_BYTES`].
    pub capacity_bytes: usize,
    /// How soon a client behind a cut network counts as gone. Default: 30 s.
    pub keepalive: Duration,
    /// Among which port 0 picks. Default: any.
    pub port_range: Option<PortRange>,
}

impl ServerOptions {
    /// The defaults, for a server of the job that `credentials` describe.
    pub fn new(credentials: Credentials) -> Self {
        Self {
            credentials,
            admit_remote_pytorch: false,
            capacity_bytes: limits::STORE_BYTES,
            keepalive: Keepalive::DEFAULT.within(),
            port_range: None,
        }
    }
}

impl Default for ServerOptions {
    /// A server with no token, for any job. It can listen on loopback only.
    fn default() -> Self {
        Self::new(Credentials::default())
    }
}

/// A store server on a thread of its own, for [`TcpStore`](crate::TcpStore) and PyTorch clients.
///
/// Dropping it closes every connection and frees the port before returning.
#[derive(Debug)]
pub struct TcpServer {
    address: SocketAddr,
    owner: Owner,
    stop: Sender<Linger>,
    waker: Waker,
    thread: Option<JoinHandle<Result<()>>>,
}

impl TcpServer {
    /// Listens on `host`, or on every interface if that is empty. Port 0 picks a free port.
    ///
    /// A port that is taken is an [`ErrorKind::Unavailable`] error. Beyond loopback, the
    /// credentials must have a token or be [`insecure`](Credentials::insecure).
    pub fn bind(host: &str, port: u16, options: &ServerOptions) -> Result<Self> {
        let listener = match port {
            0 => dist_net::listen_in(host, options.port_range),
            _ => dist_net::listen(host, port),
        };
        let listener = listener.map_err(|cause| cannot_listen(host, port, cause))?;
        let failed = |cause| Error::io("start the store's server", cause);
        let address = listener.local_addr().map_err(failed)?;
        options.credentials.check_listener(address.ip())?;
        if options.credentials.token.is_none() && !is_loopback(address.ip()) {
            dist_core::log::warn!(
                "the store listens on {address} with no token, so whoever reaches that port can \
                 read and change its keys; set DIST_TOKEN to the same secret on every node"
            );
        }
        let id = random_id()?;
        let machine = Machine::new(options, std::array::from_fn(|i| id.as_bytes()[i]));
        let (stop, stopped) = mpsc::channel();
        let keepalive = Keepalive::new(options.keepalive);
        let handshake = wire::handshake(&options.credentials, keepalive);
        let acceptor = Acceptor::new(listener, handshake).map_err(failed)?;
        let (event_loop, waker) = EventLoop::new(acceptor, machine, keepalive).map_err(failed)?;
        let thread = thread::Builder::new()
            .name("dist-store".into())
            .spawn(move || event_loop.run(&stopped))
            .map_err(failed)?;
        Ok(Self { address, owner: Owner::current(), stop, waker, thread: Some(thread) })
    }

    /// Listens for clients that will dial `master`: on loopback only if `master` is a loopback
    /// address or `localhost`, and otherwise on every interface.
    pub fn bind_for_master(master: &str, port: u16, options: &ServerOptions) -> Result<Self> {
        Self::bind(if means_loopback(master) { master } else { "" }, port, options)
    }

    /// The address and port that the server listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Serves until its clients have left, then stops.
    ///
    /// It waits up to `timeout` for clients that called [`hold`](crate::TcpStore::hold), and at
    /// most a second for others. If a holder stays, the server stops all the same and the result
    /// is an [`ErrorKind::Timeout`] error.
    pub fn shutdown(mut self, timeout: Duration) -> Result<()> {
        self.stop(timeout, GRACE)
    }

    /// Like [`shutdown`](Self::shutdown), but waits for holders alone.
    pub fn shutdown_after_holders(mut self, timeout: Duration) -> Result<()> {
        self.stop(timeout, Duration::ZERO)
    }

    /// Serves for as long as the process lives. Returns only if the server fails.
    pub fn serve_forever(mut self) -> Result<()> {
        self.join()
    }

    fn stop(&mut self, linger: Duration, grace: Duration) -> Result<()> {
        self.owner.check()?;
        let [for_holders, for_others] = [linger, linger.min(grace)].map(Deadline::after);
        if self.thread.is_some() && self.stop.send(Linger { for_holders, for_others }).is_ok() {
            self.waker.wake().map_err(|cause| Error::io("stop the store's server", cause))?;
        }
        self.join()
    }

    fn join(&mut self) -> Result<()> {
        self.owner.check()?;
        let Some(thread) = self.thread.take() else { return Ok(()) };
        thread.join().map_err(|_| Error::new(ErrorKind::Io, "the store's server panicked"))?
    }
}

impl Drop for TcpServer {
    fn drop(&mut self) {
        if self.owner.is_inherited() {
            // The handle may by now name one of the child's own threads.
            mem::forget(self.thread.take());
        } else if let Err(error) = self.stop(Duration::ZERO, Duration::ZERO) {
            tracing::debug!("{error}");
        }
    }
}

fn cannot_listen(host: &str, port: u16, cause: io::Error) -> Error {
    if cause.kind() == io::ErrorKind::AddrInUse && port != 0 {
        let message = format!(
            "cannot host the store: port {port} is in use by another program or job; choose \
             another port"
        );
        return Error::new(ErrorKind::Unavailable, message);
    }
    let place = if host.is_empty() { format!("port {port}") } else { endpoint(host, port) };
    Error::io(format_args!("host the store on {place}"), cause)
}
