//! Rank 0's view of the whole job: who shares a node, and which address each rank advertises.

use std::collections::HashMap;
use std::net::IpAddr;

use dist_core::backend::disagreement;
use dist_core::{Error, ErrorKind, Process, Result};
use dist_env::Identity;
use serde::{Deserialize, Serialize};

use super::Meeting;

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

/// What each rank tells rank 0.
#[derive(Serialize, Deserialize)]
pub(super) struct RankInfo {
    /// Only a TCP store of ours has checked the token by now.
    token_fingerprint: Option<[u8; 4]>,
    encrypt: bool,
    /// Equal for ranks that share a loopback interface, whatever their hosts are called.
    network: String,
    route: Option<Route>,
    local_rank: Option<usize>,
    node_rank: Option<usize>,
    terms: Option<String>,
}

impl RankInfo {
    pub(super) fn new(meeting: &Meeting<'_>, route: Option<Route>) -> Self {
        let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id");
        let namespace = std::fs::read_link("/proc/self/ns/net").unwrap_or_default();
        let machine = boot.unwrap_or_else(|_| dist_launch::host_name());
        let network = format!("{} {}", machine.trim(), namespace.display());
        let Identity { local_rank, node_rank, .. } = *meeting.me;
        let (token_fingerprint, terms) = (meeting.credentials.fingerprint(), meeting.terms.clone());
        let encrypt = meeting.credentials.encrypt;
        Self { token_fingerprint, encrypt, network, route, local_rank, node_rank, terms }
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct Place {
    pub(super) layout: Layout,
    /// The address to advertise, if the route to the store shows one.
    pub(super) address: Option<IpAddr>,
    /// Whether loopback reaches every rank.
    pub(super) one_network: bool,
    /// Whether all ranks go on to form the world, on equal terms. Otherwise the world holds a roll
    /// call of its own, which names what differs.
    pub(super) same_terms: bool,
}

fn check_tokens(ranks: &[(Process, RankInfo)]) -> Result<()> {
    let (first, ours) = &ranks[0];
    let differs =
        |(_, info): &&(Process, RankInfo)| info.token_fingerprint != ours.token_fingerprint;
    let Some((other, _)) = ranks.iter().find(differs) else { return Ok(()) };
    let message = format!(
        "the tokens differ: {other} does not have the secret of {first}; set DIST_TOKEN to the \
         same secret on every node"
    );
    Err(Error::new(ErrorKind::Unauthorized, message).with_peer(other.rank))
}

fn check_encryption(ranks: &[(Process, RankInfo)]) -> Result<()> {
    let wishes = ranks.iter().map(|(process, info)| (process.rank, info.encrypt));
    disagreement("setting encrypt (DIST_ENCRYPT)", wishes).map_or(Ok(()), Err)
}

pub(super) fn assign(ranks: &[(Process, RankInfo)]) -> Result<Vec<Place>> {
    check_tokens(ranks)?;
    check_encryption(ranks)?;
    let one_network = ranks.iter().all(|(_, info)| info.network == ranks[0].1.network);
    let terms = &ranks[0].1.terms;
    let same_terms = terms.is_some() && ranks.iter().all(|(_, info)| info.terms == *terms);
    // A host whose own name resolves to loopback learns its address from those who dialled it.
    let routes = ranks.iter().filter_map(|(_, info)| info.route);
    let dialled = routes.map(|route| route.server).find(|ip| !ip.is_loopback());
    let address = |route: Route| match dialled {
        Some(outside) if route.local.is_loopback() && !one_network => outside,
        _ => route.local,
    };
    let place = |(layout, (_, info)): (Layout, &(Process, RankInfo))| Place {
        layout,
        address: info.route.map(address),
        one_network,
        same_terms,
    };
    Ok(layouts(ranks).into_iter().zip(ranks).map(place).collect())
}

/// What the launcher told stands, if it told every rank. Otherwise nodes are numbered by their
/// lowest rank, and local ranks follow global ones.
fn layouts(ranks: &[(Process, RankInfo)]) -> Vec<Layout> {
    let told = |field: fn(&RankInfo) -> Option<usize>| -> Option<Vec<usize>> {
        ranks.iter().map(|(_, info)| field(info)).collect()
    };
    let nodes = told(|info| info.node_rank).unwrap_or_else(|| {
        let mut seen = HashMap::new();
        let hosts = ranks.iter().map(|(process, info)| (&process.host, &info.network));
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
    let local_ranks = told(|info| info.local_rank).unwrap_or(counted);
    let layout = |(node, local_rank)| Layout {
        local_rank,
        local_world_size: sizes[node],
        node_rank: *node,
        nnodes: sizes.len(),
    };
    nodes.iter().zip(local_ranks).map(layout).collect()
}
