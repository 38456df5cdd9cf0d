use std::fmt::Display;
use std::path::Path;

use hwlocality::Topology;
use hwlocality::object::TopologyObject;
use hwlocality::object::attributes::ObjectAttributes;
use hwlocality::object::types::ObjectType;
use hwlocality::topology::builder::{BuildFlags, TopologyBuilder, TypeFilter};

use crate::{CpuSet, Error, Machine, PciId};

impl Machine {
    /// Describes this machine through hwloc. Needs feature `hwloc`.
    pub fn from_hwloc() -> Result<Self, Error> {
        let failed =
            |cause: &dyn Display| Error(format!("hwloc cannot describe this machine: {cause}"));
        // The plan applies the cpuset itself, so that it can say what the cpuset ruled out.
        let builder = Topology::builder().with_flags(BuildFlags::INCLUDE_DISALLOWED);
        load(builder.map_err(|cause| failed(&cause))?).map_err(|cause| failed(&cause))
    }

    /// Describes the machine in a file written by `lstopo FILE.xml`. Needs feature `hwloc`.
    pub fn from_hwloc_xml(file: impl AsRef<Path>) -> Result<Self, Error> {
        let file = file.as_ref();
        let failed =
            |cause: &dyn Display| Error(format!("cannot read {}: {cause}", file.display()));
        let xml = std::fs::read_to_string(file).map_err(|cause| failed(&cause))?;
        let loaded = Topology::builder().from_xml(&xml).ok().and_then(|builder| load(builder).ok());
        loaded.ok_or_else(|| failed(&"it is no hwloc topology; write one with `lstopo FILE.xml`"))
    }
}

fn load(builder: TopologyBuilder) -> Result<Machine, Box<dyn std::error::Error>> {
    let topology = builder.with_type_filter(ObjectType::PCIDevice, TypeFilter::KeepAll)?.build()?;
    let of_type = |kind| topology.objects_with_type(kind);

    // hwloc gives a node without CPUs those of its neighbour. Such nodes have the higher numbers,
    // and the first to list a CPU keeps it.
    let mut nodes: Vec<(usize, CpuSet)> = of_type(ObjectType::NUMANode)
        .filter_map(|node| Some((node.os_index()?, cpus(node))))
        .collect();
    nodes.sort();
    let cores: Vec<CpuSet> =
        of_type(ObjectType::Core).chain(of_type(ObjectType::PU)).map(cpus).collect();
    let mut machine = Machine::default();
    for (node, own) in &nodes {
        machine = machine.with_numa_node(*node, cores.iter().map(|core| core.intersection(own)));
    }

    for device in topology.pci_devices() {
        let Some(ObjectAttributes::PCIDevice(address)) = device.attributes() else { continue };
        let id = PciId {
            domain: address.domain().into(),
            bus: address.bus_id(),
            device: address.bus_device(),
            function: address.function(),
        };
        let near = device.first_non_io_ancestor().map(cpus).filter(|near| !near.is_empty());
        let node =
            near.and_then(|near| nodes.iter().find(|(_, own)| own.intersection(&near) == near));
        machine = machine.with_device(id, node.map(|(node, _)| *node));
    }
    Ok(machine)
}

fn cpus(object: &TopologyObject) -> CpuSet {
    // An hwloc set can be infinite.
    let finite = |set: &hwlocality::cpu::cpuset::CpuSet| {
        set.iter_set().map(usize::from).take_while(|&cpu| cpu < crate::cpu_set::MAX_CPUS).collect()
    };
    object.cpuset().map(|set| finite(&set)).unwrap_or_default()
}
