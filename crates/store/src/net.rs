//! Socket details that client and server share.

use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};

pub(crate) const DEFAULT_KEEPALIVE: Duration = Duration::from_secs(30);
/// Connections that have not yet said who they are. More wait to be accepted, and displace
/// any that have had a second to do so.
pub const UNIDENTIFIED_CONNECTIONS: usize = 1024;
/// How long a connection may take to say who it is.
pub const IDENTIFY_WITHIN: Duration = Duration::from_secs(10);

/// An IPv6 address may come with or without its brackets.
fn unbracket(host: &str) -> &str {
    host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(host)
}

pub(crate) fn resolve(host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
    Ok((unbracket(host), port).to_socket_addrs()?.collect())
}

pub(crate) fn endpoint(host: &str, port: u16) -> String {
    let host = unbracket(host);
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

/// Judged by spelling: a host's own name often resolves to loopback there and nowhere else.
pub fn means_loopback(host: &str) -> bool {
    host.eq_ignore_ascii_case("localhost") || unbracket(host).parse().is_ok_and(is_loopback)
}

pub(crate) fn is_loopback(ip: IpAddr) -> bool {
    ip.to_canonical().is_loopback()
}

/// Sends small writes at once, and fails the connection after `keepalive` with no sign of life.
pub fn tune(socket: SockRef<'_>, keepalive: Duration) -> io::Result<()> {
    let keepalive = keepalive.clamp(Duration::from_secs(2), Duration::from_secs(24 * 3600));
    let probe_every = Duration::from_secs((keepalive.as_secs() / 6).max(1));
    let probes = TcpKeepalive::new().with_time(probe_every).with_interval(probe_every);
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_keepalive(&probes.with_retries(5))?;
    // Keepalive alone does not cover data that was sent and never acknowledged.
    #[cfg(target_os = "linux")]
    socket.set_tcp_user_timeout(Some(keepalive))?;
    Ok(())
}

/// `None` if the operation would block.
pub fn attempt<T>(mut operation: impl FnMut() -> io::Result<T>) -> io::Result<Option<T>> {
    loop {
        match operation() {
            Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return Ok(None),
            result => return result.map(Some),
        }
    }
}
