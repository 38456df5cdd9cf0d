//! The address to advertise, where no route to a store shows it.

use std::net::{IpAddr, ToSocketAddrs};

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

fn resolve(host: &str) -> Vec<IpAddr> {
    (host, 0).to_socket_addrs().into_iter().flatten().map(|address| address.ip()).collect()
}

/// The address from which this host reaches `other`, unless that is loopback.
pub(super) fn towards(other: &str) -> Option<IpAddr> {
    let mut own = resolve(other).into_iter().map(dist_net::untranslated);
    own.find(|&ip| !ip.is_loopback() && dist_net::is_own(ip))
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
