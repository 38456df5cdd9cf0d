//! Plans for made-up and real machines, and the masks that the kernel reports afterwards.

#[cfg(target_os = "linux")]
mod apply;
mod parse;
mod plan;
mod sysfs;

use dist_affinity::{CpuSet, Machine, PciId, Placement};
use proptest::test_runner::{Config, RngSeed};

fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), ..Config::default() }
}

fn cpus(list: &str) -> CpuSet {
    list.parse().unwrap()
}

fn device(bus: usize) -> PciId {
    format!("{bus:x}:00.0").parse().unwrap()
}

/// Each rank's placement as `CPUs@node`, or the reason why it has none.
fn planned(machine: &Machine, allowed: &str, devices: &[Option<PciId>]) -> Vec<String> {
    let describe = |placement: &Placement| match placement.numa_node() {
        Some(node) => format!("{}@{node}", placement.cpus()),
        None => {
            assert!(placement.cpus().is_empty());
            placement.skipped().unwrap().to_owned()
        }
    };
    dist_affinity::plan(machine, &cpus(allowed), devices).iter().map(describe).collect()
}
