use std::collections::BTreeMap;

use crate::{CpuSet, Machine, PciId, allowed_cpus};

/// Where one rank should run, or why it is left alone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    cpus: CpuSet,
    node: Result<usize, String>,
}

impl Placement {
    fn skip(reason: String) -> Self {
        Self { cpus: CpuSet::default(), node: Err(reason) }
    }

    /// The rank's CPUs; none if it is left unpinned.
    pub fn cpus(&self) -> &CpuSet {
        &self.cpus
    }

    /// The NUMA node of those CPUs, which its memory should prefer.
    pub fn numa_node(&self) -> Option<usize> {
        self.node.as_ref().ok().copied()
    }

    /// Why the rank is left unpinned, if it is.
    pub fn skipped(&self) -> Option<&str> {
        self.node.as_ref().err().map(String::as_str)
    }
}

/// The cores of each NUMA node that has any within the allowed CPUs.
type Usable = BTreeMap<usize, Vec<CpuSet>>;

/// Places one rank for each entry of `devices`, within the `allowed` CPUs.
///
/// A rank goes to its device's NUMA node. Ranks with no device spread over the nodes in proportion
/// to their cores, neighbours together. The ranks of a node split its physical cores; when they
/// outnumber the cores, each gets one and they share.
pub fn plan(machine: &Machine, allowed: &CpuSet, devices: &[Option<PciId>]) -> Vec<Placement> {
    let mut usable = Usable::new();
    for (&node, cores) in &machine.nodes {
        for core in cores.iter().map(|core| core.intersection(allowed)).filter(|c| !c.is_empty()) {
            usable.entry(node).or_default().push(core);
        }
    }

    let mut placements = vec![None; devices.len()];
    let mut tenants: BTreeMap<usize, Vec<usize>> = BTreeMap::new();
    let mut deviceless = Vec::new();
    for (rank, device) in devices.iter().enumerate() {
        match device.map(|device| node_of(device, machine, allowed, &usable)) {
            Some(Ok(node)) => tenants.entry(node).or_default().push(rank),
            Some(Err(reason)) => placements[rank] = Some(Placement::skip(reason)),
            None => deviceless.push(rank),
        }
    }
    for (rank, node) in deviceless.iter().zip(spread(deviceless.len(), &usable, &tenants)) {
        tenants.entry(node).or_default().push(*rank);
    }
    for (node, ranks) in tenants {
        for (position, &rank) in ranks.iter().enumerate() {
            let cpus = share(&usable[&node], position, ranks.len());
            placements[rank] = Some(Placement { cpus, node: Ok(node) });
        }
    }

    let nowhere = || {
        let cpus = machine.cpus();
        Placement::skip(format!("none of the machine's CPUs ({cpus}) is allowed ({allowed})"))
    };
    placements.into_iter().map(|placement| placement.unwrap_or_else(nowhere)).collect()
}

/// [`plan`] for this machine, within the calling thread's mask.
///
/// If either cannot be read, every rank is skipped with that reason.
pub fn plan_here(devices: &[Option<PciId>]) -> Vec<Placement> {
    let planned =
        Machine::detect().and_then(|machine| Ok(plan(&machine, &allowed_cpus()?, devices)));
    planned.unwrap_or_else(|error| vec![Placement::skip(error.to_string()); devices.len()])
}

fn node_of(
    device: PciId,
    machine: &Machine,
    allowed: &CpuSet,
    usable: &Usable,
) -> Result<usize, String> {
    let node = machine
        .devices
        .get(&device)
        .ok_or_else(|| format!("the machine has no PCI device {device}"))?
        .ok_or_else(|| format!("the NUMA node of device {device} is unknown"))?;
    if usable.contains_key(&node) {
        return Ok(node);
    }
    let cpus = CpuSet::union(machine.nodes.get(&node).into_iter().flatten());
    let trouble = if cpus.is_empty() {
        "which has no CPUs".to_owned()
    } else {
        format!("whose CPUs ({cpus}) are outside the allowed ones ({allowed})")
    };
    Err(format!("device {device} is on NUMA node {node}, {trouble}"))
}

/// A node for each of `count` further ranks, in ascending order.
fn spread(count: usize, usable: &Usable, tenants: &BTreeMap<usize, Vec<usize>>) -> Vec<usize> {
    struct Load {
        node: usize,
        ranks: usize,
        cores: usize,
    }
    let mut loads: Vec<Load> = usable
        .iter()
        .map(|(&node, cores)| Load {
            node,
            ranks: tenants.get(&node).map_or(0, Vec::len),
            cores: cores.len(),
        })
        .collect();
    let mut nodes: Vec<usize> = (0..count)
        .map_while(|_| {
            // The fewest ranks a core, and among equals the most cores.
            let lightest = loads.iter_mut().min_by(|a, b| {
                (a.ranks * b.cores).cmp(&(b.ranks * a.cores)).then(b.cores.cmp(&a.cores))
            })?;
            lightest.ranks += 1;
            Some(lightest.node)
        })
        .collect();
    nodes.sort_unstable();
    nodes
}

/// The CPUs of the rank at `position` among `ranks` that share `cores`.
fn share(cores: &[CpuSet], position: usize, ranks: usize) -> CpuSet {
    if ranks > cores.len() {
        return cores[position % cores.len()].clone();
    }
    let start = |position: usize| (position * cores.len()).div_ceil(ranks);
    CpuSet::union(&cores[start(position)..start(position + 1)])
}
