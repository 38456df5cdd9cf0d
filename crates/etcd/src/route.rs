//! This host's address on the way to etcd.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::time::Duration;

use dist_env::Endpoint;
use etcd_client::Client;
use tokio::net::lookup_host;
use tokio::time::timeout;

use crate::cluster::Cluster;

/// For all lookups together, which must not hold up a client that has its answer from etcd.
const LIMIT: Duration = Duration::from_secs(5);

/// The first address but loopback from which this host reaches a member, or else loopback.
pub(crate) async fn local_ip(cluster: &Cluster) -> IpAddr {
    let search = async {
        let (before, from_current) = cluster.options.members.split_at(cluster.current());
        if let Some(ip) = first_outward(&[from_current, before].concat()).await {
            return Some(ip);
        }
        // Only this host's member is named, but it knows where the others are.
        let list = |mut client: Client| async move { client.member_list().await };
        let (_, list) = cluster.ask(list).await.ok()?;
        let urls =
            list.members().iter().flat_map(|it| it.client_urls().iter().chain(it.peer_urls()));
        let parse = |url: &String| Endpoint::parse(url.split_once("://")?.1, None).ok();
        first_outward(&Vec::from_iter(urls.filter_map(parse))).await
    };
    timeout(LIMIT, search).await.ok().flatten().unwrap_or(Ipv4Addr::LOCALHOST.into())
}

async fn first_outward(members: &[Endpoint]) -> Option<IpAddr> {
    for Endpoint { host, port } in members {
        let mut sources =
            lookup_host((&**host, *port)).await.into_iter().flatten().filter_map(source);
        if let Some(ip) = sources.find(|ip| !ip.is_loopback()) {
            return Some(ip);
        }
    }
    None
}

/// Connecting a datagram socket picks a route, and sends nothing.
fn source(target: SocketAddr) -> Option<IpAddr> {
    let any: IpAddr =
        if target.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect(target).ok()?;
    Some(socket.local_addr().ok()?.ip().to_canonical())
}
