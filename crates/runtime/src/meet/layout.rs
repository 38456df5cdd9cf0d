//! Rank 0's view of the whole job: who shares a node, and which address each rank advertises.

use std::collections::HashMap;
use std::net::IpAddr;

use dist_core::Process;
use dist_env::Identity;
use serde::{Deserialize, Serialize};

/// A rank's place among the nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Layout {
    pub(crate) local_rank: usize,
    pub(crate) local_world_size: usize,
    pub(crate) node_rank: usize,
    pub(crate) nnodes: usize,
}

/// The two ends of a rank's connection to the store.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Route {
    pub(super) local: IpAddr,
    pub(super) server: IpAddr,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Card {
    /// Equal for ranks that share a loopback interface, whatever their hosts are called.
    network: String,
    route: Option<Route>,
    local_rank: Option<usize>,
    node_rank: Option<usize>,
}

impl Card {
    pub(super) fn new(me: &Identity, route: Option<Route>) -> Self {
        let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id");
        let namespace = std::fs::read_link("/proc/self/ns/net").unwrap_or_default();
        let machine = boot.unwrap_or_else(|_| dist_launch::host_name());
        let network = format!("{} {}", machine.trim(), namespace.display());
        Self { network, route, local_rank: me.local_rank, node_rank: me.node_rank }
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct Place {
    pub(super) layout: Layout,
    /// The address to advertise, if the route to the store shows one.
    pub(super) address: Option<IpAddr>,
    /// Whether loopback reaches every rank.
    pub(super) one_network: bool,
}

pub(super) fn assign(cards: &[(Process, Card)]) -> Vec<Place> {
    let one_network = cards.iter().all(|(_, card)| card.network == cards[0].1.network);
    // A host whose own name resolves to loopback learns its address from those who dialled it.
    let routes = cards.iter().filter_map(|(_, card)| card.route);
    let dialled = routes.map(|route| route.server).find(|ip| !ip.is_loopback());
    let address = |route: Route| match dialled {
        Some(outside) if route.local.is_loopback() && !one_network => outside,
        _ => route.local,
    };
    let place = |(layout, (_, card)): (Layout, &(Process, Card))| Place {
        layout,
        address: card.route.map(address),
        one_network,
    };
    layouts(cards).into_iter().zip(cards).map(place).collect()
}

/// What the launcher told stands, if it told every rank. Otherwise nodes are numbered by their
/// lowest rank, and local ranks follow global ones.
fn layouts(cards: &[(Process, Card)]) -> Vec<Layout> {
    let told = |field: fn(&Card) -> Option<usize>| -> Option<Vec<usize>> {
        cards.iter().map(|(_, card)| field(card)).collect()
    };
    let nodes = told(|card| card.node_rank).unwrap_or_else(|| {
        let mut seen = HashMap::new();
        let hosts = cards.iter().map(|(process, card)| (&process.host, &card.network));
        hosts
            .map(|host| {
                let next = seen.len();
                *seen.entry(host).or_insert(next)
            })
            .collect()
    });
    let mut sizes = HashMap::new();
    let counted = nodes.iter().map(|node| {
        let size = sizes.entry(node).or_insert(0);
        *size += 1;
        *size - 1
    });
    let counted: Vec<_> = counted.collect();
    let local_ranks = told(|card| card.local_rank).unwrap_or(counted);
    let layout = |(node, local_rank)| Layout {
        local_rank,
        local_world_size: sizes[node],
        node_rank: *node,
        nnodes: sizes.len(),
    };
    nodes.iter().zip(local_ranks).map(layout).collect()
}
