//! The bytes that collectives put on the wires between real network namespaces.

use dist_runtime::ReduceOp::{Max, Sum};
use dist_runtime::{Group, Init, Result};
use dist_test::Ranks;

use crate::LONG;
use crate::isolation::in_namespaces;

const COUNT: usize = 3 << 18;

/// What this host's wire has sent, headers and all.
fn sent() -> u64 {
    let table = std::fs::read_to_string("/proc/self/net/dev").unwrap();
    let line = table.lines().find_map(|line| line.trim().strip_prefix("wire:")).unwrap();
    line.split_whitespace().nth(8).unwrap().parse().unwrap()
}

/// What the busiest host sends for `call`, in buffers of `COUNT` elements.
fn busiest(world: &Group, mut call: impl FnMut() -> Result<()>) -> Result<f64> {
    const CALLS: usize = 4;
    // The first call opens the sockets.
    call()?;
    world.barrier()?;
    let before = sent();
    world.barrier()?;
    (0..CALLS).try_for_each(|_| call())?;
    world.barrier()?;
    let mut buffers = [(sent() - before) as f64 / (CALLS * 4 * COUNT) as f64];
    world.all_reduce(&mut buffers, Max).map(|()| buffers[0])
}

/// `host` is shell arithmetic for the host of `RANK`.
fn check(hosts: usize, size: usize, host: &str) {
    let set_up = format!(
        "mount -t tmpfs none /run; ip link add switch up type bridge
        for h in $(seq 0 {}); do
            ip netns add h$h
            ip link add port$h type veth peer name wire netns h$h
            ip link set port$h master switch up
            ip -n h$h address add 192.0.2.$((h + 1))/24 dev wire
            ip -n h$h link set wire up; ip -n h$h link set lo up
        done",
        hosts - 1
    );
    let enter = format!("exec nsenter --net=/run/netns/h$(({host})) \"$@\"");
    in_namespaces(&set_up, || {
        Ranks::new(size).wrapper(["sh", "-ec", &enter, "sh"]).run_bare(|_| {
            let init = Init::new().method("tcp://192.0.2.1:29500").set("store_host", "auto");
            let world = &init.timeout(LONG).connect()?;
            let (mut whole, mut part) = (vec![0_f32; COUNT], vec![0_f32; COUNT / size]);
            let foreign = (hosts - 1) as f64 / hosts as f64;
            let ratios = [
                busiest(world, || world.all_reduce(&mut whole, Sum))? / (2.0 * foreign),
                busiest(world, || world.reduce_scatter(&whole, &mut part, Sum))? / foreign,
                busiest(world, || world.all_gather(&part, &mut whole))? / foreign,
                busiest(world, || world.broadcast(&mut whole, size - 1))?,
                busiest(world, || world.reduce(&mut whole, Sum, 1))?,
            ];
            println!("{hosts} hosts, over the least: {ratios:.3?}");
            assert!(ratios.iter().all(|ratio| (1.0..=1.1).contains(ratio)));
            Ok(())
        });
    });
}

#[test]
fn two_hosts_of_four_ranks_send_the_least() {
    check(2, 8, "RANK / 4");
}

#[test]
fn three_hosts_with_ranks_dealt_out_send_the_least() {
    check(3, 6, "RANK % 3");
}
