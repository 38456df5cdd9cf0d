//! Host names and addresses as users write them.

use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs, UdpSocket};

fn unbracket(host: &str) -> &str {
    host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(host)
}

/// The addresses of `host`. An IPv6 address may come with or without its brackets.
pub fn resolve(host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
    Ok((unbracket(host), port).to_socket_addrs()?.collect())
}

/// `host:port`, for messages.
pub fn endpoint(host: &str, port: u16) -> String {
    let host = unbracket(host);
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

/// Judged by spelling: a host's own name often resolves to loopback there and nowhere else.
pub fn means_loopback(host: &str) -> bool {
    host.eq_ignore_ascii_case("localhost") || unbracket(host).parse().is_ok_and(is_loopback)
}

/// Whether this host has the address. One that is translated to its own does not count.
pub fn is_own(ip: IpAddr) -> bool {
    UdpSocket::bind((ip, 0)).is_ok()
}

/// The address at which others dialled this host or, if that is a service's or is translated, the
/// one from which this host would reach it.
pub fn untranslated(dialled: IpAddr) -> IpAddr {
    let any = if dialled.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" };
    // This chooses a route, and sends nothing.
    let route =
        || UdpSocket::bind(any).and_then(|it| it.connect((dialled, 9)).and(it.local_addr()));
    if is_own(dialled) { dialled } else { route().map_or(dialled, |own| own.ip()) }
}

/// Also true of IPv4's loopback as an IPv6 socket reports it.
pub fn is_loopback(ip: IpAddr) -> bool {
    ip.to_canonical().is_loopback()
}
