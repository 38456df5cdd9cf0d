//! The TCP store's client.

mod connection;
mod dial;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Mutex, OnceLock};
use std::time::Duration;
use std::{fmt, io};

use dist_core::auth::Credentials;
use dist_core::fork::{Owner, lock};
use dist_core::{Error, ErrorKind, Result, Store};
use dist_net::{Deadline, Keepalive, is_hangup};

use crate::protocol::wire::{Instance, op};
use crate::{TcpServer, limits, never_set};
use connection::Connection;

/// Who a [`TcpStore`] is, and how long it waits.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ClientOptions {
    /// What to prove to the server. PyTorch's server checks nothing.
    pub credentials: Credentials,
    /// How long to wait for the server to start, and for each answer.
    pub timeout: Duration,
    /// How soon a server behind a cut network counts as lost. Default: 30 s.
    pub keepalive: Duration,
    /// Use PyTorch's server on another host although the credentials have a token and ask for
    /// encryption. It offers neither, so anyone on the way could pose as it. Default: no.
    pub allow_remote_pytorch: bool,
}

impl ClientOptions {
    /// Options with the default keepalive.
    pub fn new(credentials: Credentials, timeout: Duration) -> Self {
        Self {
            credentials,
            timeout,
            keepalive: Keepalive::DEFAULT.within(),
            allow_remote_pytorch: false,
        }
    }
}

/// A client of a [`TcpServer`] or of PyTorch's `TCPStore` server.
///
/// Calls that overlap get a connection each, so none waits for another. Once the server is lost,
/// every call fails with [`ErrorKind::PeerLost`], even if another server takes its port.
pub struct TcpStore {
    owner: Owner,
    options: ClientOptions,
    server_addr: SocketAddr,
    local_ip: IpAddr,
    /// `None` for PyTorch's server.
    instance: Option<Instance>,
    idle: Mutex<Vec<Connection>>,
    lost: OnceLock<Error>,
    hosted: Option<TcpServer>,
}

impl TcpStore {
    /// Connects, retrying until the server is up or the timeout has passed.
    pub fn connect(host: &str, port: u16, options: &ClientOptions) -> Result<Self> {
        Self::over(dial::first(host, port, options, options.timeout)?, options)
    }

    /// Like [`connect`](Self::connect), but gives up with [`ErrorKind::Timeout`] if nothing
    /// listens within `time`. Zero makes one attempt.
    pub fn connect_within(
        host: &str,
        port: u16,
        options: &ClientOptions,
        time: Duration,
    ) -> Result<Self> {
        Self::over(dial::first(host, port, options, time)?, options)
    }

    fn over(connection: Connection, options: &ClientOptions) -> Result<Self> {
        let (local, server_addr) =
            connection.ends().map_err(|cause| Error::io("connect to the store", cause))?;
        Ok(Self {
            owner: Owner::current(),
            options: options.clone(),
            server_addr,
            local_ip: local.ip().to_canonical(),
            instance: connection.instance,
            idle: Mutex::new(vec![connection]),
            lost: OnceLock::new(),
            hosted: None,
        })
    }

    /// A client that owns its server. Dropping it [shuts the server down](TcpServer::shutdown),
    /// which waits up to the options' timeout for the other holders.
    pub fn hosting(server: TcpServer, options: &ClientOptions) -> Result<Self> {
        let address = server.local_addr();
        let ip = match address.ip() {
            // Our IPv6 listeners take IPv4 too, and some containers have no `::1`.
            IpAddr::V4(Ipv4Addr::UNSPECIFIED) | IpAddr::V6(Ipv6Addr::UNSPECIFIED) => {
                Ipv4Addr::LOCALHOST.into()
            }
            ip => ip,
        };
        let mut this = Self::connect(&ip.to_string(), address.port(), options)?;
        this.hosted = Some(server);
        Ok(this)
    }

    /// This host's address on the route to the store: the one that peers are likeliest to reach.
    pub fn local_ip(&self) -> IpAddr {
        self.local_ip
    }

    /// The address at which this client reached the server.
    pub fn server_addr(&self) -> SocketAddr {
        self.server_addr
    }

    /// Whether the server is PyTorch's, which checks neither job nor token.
    pub fn is_pytorch(&self) -> bool {
        self.instance.is_none()
    }

    /// Makes the server's [`shutdown`](TcpServer::shutdown) wait until this client is dropped or
    /// its process ends. Does nothing on PyTorch's server.
    pub fn hold(&self) -> Result<()> {
        if self.is_pytorch() {
            return Ok(());
        }
        self.call(|connection| connection.command(op::HOLD))
    }

    /// Claims `key` if it is absent and returns `None`, or else returns its value.
    ///
    /// The server deletes a claimed key when this client is dropped or its process ends, unless
    /// the key was written again. PyTorch's server cannot: [`ErrorKind::Unsupported`].
    pub fn lease(&self, key: &str, value: &[u8]) -> Result<Option<Vec<u8>>> {
        self.require_our_server("lease keys")?;
        limits::check(key, &[value])?;
        self.call(|connection| connection.lease(key, value))?
    }

    /// Removes the keys that PyTorch clients wrote and closes their connections, so that
    /// restarted PyTorch workers do not read the last attempt's addresses.
    pub fn clear_pytorch_keys(&self) -> Result<()> {
        self.require_our_server("clear keys")?;
        self.call(|connection| connection.command(op::CLEAR_GUESTS))
    }

    /// Counts this process as one worker. A PyTorch server that was given a world size blocks
    /// its creator until that many have been counted. Does nothing on our own server.
    pub fn announce_to_pytorch_host(&self) -> Result<()> {
        if !self.is_pytorch() {
            return Ok(());
        }
        self.call(Connection::announce)
    }

    fn require_our_server(&self, to: &str) -> Result<()> {
        if !self.is_pytorch() {
            return Ok(());
        }
        let message = format!("the store at {} is PyTorch's, which cannot {to}", self.server_addr);
        Err(Error::new(ErrorKind::Unsupported, message))
    }

    fn call<T>(&self, request: impl FnOnce(&mut Connection) -> io::Result<T>) -> Result<T> {
        self.owner.check()?;
        if let Some(error) = self.lost.get() {
            return Err(error.clone());
        }
        let idle = lock(&self.idle).pop();
        let mut connection = match idle {
            Some(connection) => connection,
            None => self.another_connection()?,
        };
        let reply = request(&mut connection).map_err(|cause| self.lose(&cause))?;
        lock(&self.idle).push(connection);
        Ok(reply)
    }

    fn another_connection(&self) -> Result<Connection> {
        match dial::again(self.server_addr, &self.options) {
            Ok(connection) if connection.instance == self.instance => Ok(connection),
            Err(dial::Failure::Local(error)) => Err(error),
            Err(dial::Failure::Unreachable(cause) | dial::Failure::Silent(cause)) => {
                Err(self.lose(&cause))
            }
            _ => Err(self.lose(&io::Error::other("another server has taken its port"))),
        }
    }

    fn lose(&self, cause: &io::Error) -> Error {
        let cause = match cause.kind() {
            io::ErrorKind::WouldBlock => format!("no answer within {:?}", self.options.timeout),
            kind if is_hangup(cause) || kind == io::ErrorKind::ConnectionRefused => {
                "the process that hosts it has ended or closed it".into()
            }
            _ => cause.to_string(),
        };
        let message = format!("lost the store at {}: {cause}", self.server_addr);
        self.lost.get_or_init(|| Error::new(ErrorKind::PeerLost, message)).clone()
    }
}

impl Store for TcpStore {
    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        limits::check(key, &[value])?;
        self.call(|connection| connection.set(key, value))?
    }

    fn get(&self, key: &str, timeout: Duration) -> Result<Vec<u8>> {
        limits::check(key, &[])?;
        let deadline = Deadline::after(timeout);
        let value = self.call(|connection| {
            // The key may be deleted again before it is read, and PyTorch wakes waiters in vain.
            while connection.wait(key, deadline)? {
                let value = connection.try_get(key)?;
                if value.is_some() || deadline.is_over() {
                    return Ok(value);
                }
            }
            Ok(None)
        })?;
        value.ok_or_else(|| never_set(key, timeout))
    }

    fn try_get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        limits::check(key, &[])?;
        self.call(|connection| connection.try_get(key))
    }

    fn add(&self, key: &str, delta: i64) -> Result<i64> {
        limits::check(key, &[])?;
        self.call(|connection| connection.add(key, delta))?
    }

    fn compare_set(&self, key: &str, expected: &[u8], desired: &[u8]) -> Result<Option<Vec<u8>>> {
        limits::check(key, &[expected, desired])?;
        self.call(|connection| connection.compare_set(key, expected, desired))?
    }

    fn delete(&self, key: &str) -> Result<bool> {
        limits::check(key, &[])?;
        self.call(|connection| connection.delete(key))
    }

    fn lease(&self, key: &str, value: &[u8]) -> Result<Option<Vec<u8>>> {
        Self::lease(self, key, value)
    }

    fn multi_get(&self, keys: &[String]) -> Result<Vec<Vec<u8>>> {
        keys.iter().try_for_each(|key| limits::check(key, &[]))?;
        let mut values = Vec::new();
        while let Some(batch) = keys[values.len()..].chunks(limits::KEYS_PER_BATCH).next() {
            values.extend(self.call(|connection| connection.multi_get(batch))?);
        }
        Ok(values)
    }

    fn multi_write(&self, changes: &[(String, Option<Vec<u8>>)]) -> Result<()> {
        limits::check_changes(changes)?;
        let mut batches = changes.chunks(limits::KEYS_PER_BATCH);
        batches.try_for_each(|batch| self.call(|connection| connection.multi_write(batch))?)
    }
}

impl fmt::Debug for TcpStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TcpStore").field("server_addr", &self.server_addr).finish_non_exhaustive()
    }
}

impl Drop for TcpStore {
    fn drop(&mut self) {
        if self.owner.is_inherited() {
            return;
        }
        lock(&self.idle).clear();
        if let Some(server) = self.hosted.take()
            && let Err(error) = server.shutdown(self.options.timeout)
        {
            dist_core::log::warn!("{error}");
        }
    }
}
