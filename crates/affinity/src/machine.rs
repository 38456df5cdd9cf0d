use std::collections::{BTreeMap, BTreeSet};

use crate::{CpuSet, Error, PciId};

/// What pinning needs to know of a machine: its NUMA nodes, their cores, and where devices sit.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Machine {
    /// Each NUMA node's physical cores, by the kernel's node number.
    pub(crate) nodes: BTreeMap<usize, Vec<CpuSet>>,
    pub(crate) devices: BTreeMap<PciId, Option<usize>>,
}

impl Machine {
    /// Describes this machine, from sysfs or, with feature `hwloc`, through hwloc.
    pub fn detect() -> Result<Self, Error> {
        #[cfg(feature = "hwloc")]
        return Self::from_hwloc();
        #[cfg(not(feature = "hwloc"))]
        Self::from_sysfs("/sys")
    }

    /// Adds a NUMA node with these physical cores, each a set of hardware threads.
    ///
    /// A CPU belongs to the first core that lists it.
    #[must_use]
    pub fn with_numa_node(mut self, node: usize, cores: impl IntoIterator<Item = CpuSet>) -> Self {
        let mut taken: BTreeSet<usize> = self.cpus().iter().collect();
        let known = self.nodes.entry(node).or_default();
        known.extend(
            cores
                .into_iter()
                .map(|core| core.iter().filter(|&cpu| taken.insert(cpu)).collect::<CpuSet>())
                .filter(|core| !core.is_empty()),
        );
        known.sort();
        self
    }

    /// Adds a PCI device, with its NUMA node if that is known.
    #[must_use]
    pub fn with_device(mut self, device: PciId, node: Option<usize>) -> Self {
        self.devices.insert(device, node);
        self
    }

    /// All of its CPUs.
    pub fn cpus(&self) -> CpuSet {
        CpuSet::union(self.nodes.values().flatten())
    }
}
