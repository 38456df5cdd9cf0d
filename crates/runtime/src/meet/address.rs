//! The address to advertise, where no route to a store shows it.

use std::net::{IpAddr, ToSocketAddrs, UdpSocket};

use dist_core::{Error, Result};
use if_addrs::Interface;

use crate::config_error;

/// This host's addresses that a peer could dial, IPv4 first.
fn interfaces() -> Result<Vec<Interface>> {
    let mut all = if_addrs::get_if_addrs().map_err(|cause| Error::io("list interfaces", cause))?;
    all.retain(|interface| !(interface.is_link_local() && interface.ip().is_ipv6()));
    all.sort_by_key(|interface| interface.ip().is_ipv6());
    Ok(all)
}

/// Every address at which another host might reach this one.
pub(super) fn outward() -> Result<Vec<IpAddr>> {
    Ok(interfaces()?.iter().map(Interface::ip).filter(|ip| !ip.is_loopback()).collect())
}

/// The address at which others dialled this host or, if that is a service's or is translated, the
/// one from which this host would reach it.
pub(super) fn untranslated(dialled: IpAddr) -> IpAddr {
    let any = if dialled.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" };
    // This chooses a route, and sends nothing.
    let route =
        || UdpSocket::bind(any).and_then(|it| it.connect((dialled, 9)).and(it.local_addr()));
    if dist_net::is_own(dialled) { dialled } else { route().map_or(dialled, |own| own.ip()) }
}

fn resolve(host: &str) -> Vec<IpAddr> {
    (host, 0).to_socket_addrs().into_iter().flatten().map(|address| address.ip()).collect()
}

fn list(interfaces: &[Interface]) -> String {
    let each =
        interfaces.iter().map(|interface| format!("{} ({})", interface.name, interface.ip()));
    each.collect::<Vec<_>>().join(", ")
}

/// The address of this host that the `advertise_addr` setting names: as an interface, an IP
/// address or a host name.
pub(super) fn named(setting: &str) -> Result<IpAddr> {
    let interfaces = interfaces()?;
    if let Some(interface) = interfaces.iter().find(|interface| interface.name == setting) {
        return Ok(interface.ip());
    }
    let is_ours = |ip: &IpAddr| ip.is_loopback() || interfaces.iter().any(|own| own.ip() == *ip);
    resolve(setting.trim_matches(['[', ']'])).into_iter().find(is_ours).ok_or_else(|| {
        config_error(format!(
            "DIST_ADVERTISE_ADDR={setting:?} is no interface, address or name of this host, \
             which has {}",
            list(&interfaces)
        ))
    })
}

/// The address that the host's name resolves to, or else its only one.
pub(super) fn of_this_host(host: &str) -> Result<IpAddr> {
    let mut outward = interfaces()?;
    outward.retain(|interface| !interface.is_loopback());
    if let Some(first) = outward.first()
        && outward.iter().all(|other| other.name == first.name)
    {
        return Ok(first.ip());
    }
    let by_name = resolve(host);
    outward.iter().map(Interface::ip).find(|ip| by_name.contains(ip)).ok_or_else(|| {
        config_error(format!(
            "cannot tell at which address other hosts reach {host}; set DIST_ADVERTISE_ADDR to \
             one of [{}], or meet through tcp://",
            list(&outward)
        ))
    })
}
