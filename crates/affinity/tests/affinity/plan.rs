use dist_affinity::{CpuSet, Machine, plan};
use proptest::collection::{btree_set, vec};
use proptest::prelude::*;

use crate::{device, planned, seeded};

/// Nodes with these numbers of cores. Core n has threads n and n + 32, and device n is on node n.
fn machine(cores: &[usize]) -> Machine {
    let mut numbers = 0..;
    cores.iter().enumerate().fold(Machine::default(), |machine, (node, &count)| {
        let cores = numbers.by_ref().take(count).map(|core| CpuSet::from_iter([core, core + 32]));
        machine.with_numa_node(node, cores).with_device(device(node), Some(node))
    })
}

#[test]
fn three_devices_split_their_nodes_by_whole_cores() {
    let devices = [1, 0, 1].map(|bus| Some(device(bus)));
    assert_eq!(
        planned(&machine(&[2, 5]), "0-63", &devices),
        ["2-4,34-36@1", "0-1,32-33@0", "5-6,37-38@1"]
    );
}

#[test]
fn ranks_without_devices_spread_by_cores_with_neighbours_together() {
    assert_eq!(planned(&machine(&[2, 2]), "0-31", &[None; 4]), ["0@0", "1@0", "2@1", "3@1"]);
    assert_eq!(planned(&machine(&[1, 0, 3]), "0-31", &[None; 4]), ["0@0", "1@2", "2@2", "3@2"]);
    assert_eq!(planned(&machine(&[1, 3]), "0-31", &[None]), ["1-3@1"]);
}

#[test]
fn more_ranks_than_cores_share() {
    assert_eq!(planned(&machine(&[2]), "0-63", &[None; 3]), ["0,32@0", "1,33@0", "0,32@0"]);
}

#[test]
fn a_cpuset_narrows_the_plan_or_skips_it_with_the_reason() {
    let placements = planned(&machine(&[4, 4]), "1-2,33", &[Some(device(0)), Some(device(1))]);
    assert_eq!(placements[0], "1-2,33@0");
    assert_eq!(
        placements[1],
        "device 0000:01:00.0 is on NUMA node 1, whose CPUs (4-7,36-39) are outside the allowed ones (1-2,33)"
    );
    assert_eq!(
        planned(&machine(&[1]), "9", &[None]),
        ["none of the machine's CPUs (0,32) is allowed (9)"]
    );
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn ranks_stay_allowed_and_near_and_overlap_only_when_cores_run_out(
        cores in vec(0..8usize, 1..5),
        allowed in btree_set(0..64usize, 0..64),
        nodes in vec(proptest::option::of(0..4usize), 0..12),
    ) {
        let allowed: CpuSet = allowed.into_iter().collect();
        let devices: Vec<_> = nodes.iter().map(|node| node.map(device)).collect();
        let placements = plan(&machine(&cores), &allowed, &devices);
        prop_assert_eq!(placements.len(), devices.len());

        for (node, &count) in cores.iter().enumerate() {
            let first: usize = cores[..node].iter().sum();
            let usable: CpuSet = allowed.iter().filter(|cpu| (first..first + count).contains(&(cpu % 32))).collect();
            for (placement, _) in placements.iter().zip(&nodes).filter(|(_, near)| **near == Some(node)) {
                prop_assert_eq!(placement.numa_node(), (!usable.is_empty()).then_some(node));
            }
            let tenants: Vec<_> = placements.iter().filter(|p| p.numa_node() == Some(node)).collect();
            if tenants.is_empty() {
                continue;
            }
            prop_assert_eq!(&tenants.iter().flat_map(|p| p.cpus().iter()).collect::<CpuSet>(), &usable);
            let physical = |cpus: &CpuSet| cpus.iter().map(|cpu| cpu % 32).collect::<CpuSet>().len();
            let shares: Vec<_> = tenants.iter().map(|p| physical(p.cpus())).collect();
            prop_assert_eq!(shares.iter().sum::<usize>(), physical(&usable).max(tenants.len()));
            prop_assert!(shares.iter().max().unwrap() - shares.iter().min().unwrap() <= 1);
        }
    }
}
