//! Opening the listening socket.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use dist_core::{Error, ErrorKind, Result};
use mio::net::TcpListener;
use socket2::{Domain, Socket, Type};

use crate::net;

/// Listens on the first address of `host` that this machine has.
pub(super) fn listen(host: &str, port: u16) -> Result<TcpListener> {
    let place = if host.is_empty() { format!("port {port}") } else { net::endpoint(host, port) };
    let failed = |cause| Error::io(format_args!("host the store on {place}"), cause);
    let addresses = if host.is_empty() {
        vec![(Ipv6Addr::UNSPECIFIED, port).into(), (Ipv4Addr::UNSPECIFIED, port).into()]
    } else {
        let mut addresses = net::resolve(host, port).map_err(failed)?;
        // More clients can reach a name's IPv4 address than its IPv6 one.
        addresses.sort_by_key(SocketAddr::is_ipv6);
        addresses
    };
    let mut last = io::ErrorKind::AddrNotAvailable.into();
    for address in addresses {
        match listen_on(address) {
            Ok(listener) => return Ok(listener),
            Err(cause) if cause.kind() == io::ErrorKind::AddrInUse => {
                let message = format!(
                    "cannot host the store: port {port} is in use by another program or job; \
                     choose another port"
                );
                return Err(Error::new(ErrorKind::Unavailable, message));
            }
            Err(cause) => last = cause,
        }
    }
    Err(failed(last))
}

fn listen_on(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.bind(&address.into())?;
    // Every rank connects at once. The kernel lowers this to its own maximum.
    socket.listen(i32::MAX)?;
    socket.set_nonblocking(true)?;
    Ok(TcpListener::from_std(socket.into()))
}
