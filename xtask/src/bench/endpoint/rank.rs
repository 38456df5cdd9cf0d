//! What each rank of `bench endpoint` does. Rank 0 prints figures as `peers/mpi_started.c` does.

use std::mem::take;
use std::sync::Arc;
use std::time::Instant;

use dist_core::{Backends, Call, Group, PrefixStore, ReduceOp, Result};
use dist_cpu::CpuBackend;
use dist_runtime::World;
use dist_test::IdleDevice;

use super::Figure;
use crate::bench::median;

const COUNT: usize = 256;
const BATCHES: usize = 15;
const CALLS: usize = 300;
const GROUPS: usize = 150;
const BUFFERS: usize = 70;
pub(super) const LOADS: [u32; 2] = [2_000, 20_000];

#[derive(Clone, Copy, clap::ValueEnum)]
pub(super) enum Part {
    Times,
    Resources,
}

pub(super) fn run(part: Part) -> Result<()> {
    let world = dist_runtime::Init::new().connect()?;
    match part {
        Part::Times => {
            time_calls(&world)?;
            time_comparisons(&world)?;
            time_loads(&world)
        }
        Part::Resources => count_resources(&world),
    }
}

fn report(world: &Group, name: &str, value: f64) {
    let figure = Figure { name: name.to_owned(), value };
    if world.rank() == 0 {
        println!("{}", serde_json::to_value(figure).unwrap_or_default());
    }
}

/// Reports the microseconds a call in the median batch.
fn time(
    world: &Group,
    name: &str,
    calls: usize,
    mut call: impl FnMut() -> Result<()>,
) -> Result<()> {
    let mut samples = Vec::new();
    for _ in 0..BATCHES {
        world.barrier()?;
        let began = Instant::now();
        (0..calls).try_for_each(|_| call())?;
        samples.push(began.elapsed().as_secs_f64() * 1e6 / calls as f64);
    }
    report(world, name, median(&samples));
    Ok(())
}

fn time_calls(world: &Group) -> Result<()> {
    let (mut a, mut b, peer) = (vec![0_f32; COUNT], vec![0_f32; COUNT], 1 - world.rank());
    time(world, "started_all_reduce", CALLS, || {
        a = world.start(take(&mut a), |a| Call::all_reduce(a, ReduceOp::Sum))?.wait()?;
        Ok(())
    })?;
    time(world, "started_exchange", CALLS, || {
        world.scope(|scope| {
            let receive = scope.start(Call::recv(&mut b, peer, 0))?;
            scope.start(Call::send(&a, peer, 0))?.wait().and(receive.wait())
        })
    })?;
    time(world, "subgroup", CALLS, || world.subgroup("pair", &[0, 1])?.barrier())?;
    let mut buffers = vec![vec![0_f32; COUNT]; BUFFERS];
    time(world, "many_buffers", CALLS, || world.all_reduce_many(&mut buffers, ReduceOp::Sum))?;
    let mut whole = buffers.concat();
    time(world, "one_buffer", CALLS, || world.all_reduce(&mut whole, ReduceOp::Sum))
}

/// What comparing adds to a call on a device, with the wait after a batch of them or after each.
#[allow(unsafe_code)]
fn time_comparisons(world: &World) -> Result<()> {
    for transport in ["shm", "tcp"] {
        let mut options = world.options().clone();
        options.device = IdleDevice::DEVICE;
        options.params.insert("transport".into(), transport.into());
        let backends = Backends::new(Arc::new(CpuBackend::new())).with_device(Arc::new(IdleDevice));
        let store = Arc::new(PrefixStore::new(transport, world.job().store()));
        let group = Group::connect(backends, store, world.rank(), world.size(), options)?;
        // SAFETY: the device is the idle one.
        let call = || group.all_reduce(unsafe { IdleDevice::buffer(COUNT) }, ReduceOp::Sum);
        for (name, period) in [("batched", CALLS), ("awaited", 1)] {
            let mut made = 0;
            time(world, &format!("device_{transport}_{name}"), CALLS, || {
                made += 1;
                call()?;
                if made % period == 0 { group.confirm_device_calls() } else { Ok(()) }
            })?;
        }
    }
    Ok(())
}

/// Receives come in the reverse order of their sends, which is the worst for a matcher that scans.
fn time_loads(world: &Group) -> Result<()> {
    let peer = 1 - world.rank();
    for load in LOADS {
        time(world, &format!("unexpected_{load}"), 1, || {
            (0..load).try_for_each(|tag| world.send(&[tag], peer, tag))?;
            world.barrier()?;
            (0..load).rev().try_for_each(|tag| world.recv(&mut [0_u32], peer, tag))
        })?;
        let mut received = vec![[0_u32]; load as usize];
        time(world, &format!("tags_{load}"), 1, || {
            let sends = (0..load).map(|tag| Call::send(&[7_u32], peer, tag));
            let receives = received.iter_mut().zip((0..load).rev());
            let receives = receives.map(|(buffer, tag)| Call::recv(buffer, peer, tag));
            world.batch(&mut Vec::from_iter(sends.chain(receives)))
        })?;
        let groups = (0..load).map(|_| world.subgroup("pair", &[0, 1]));
        let groups = groups.collect::<Result<Vec<_>>>()?;
        time(world, &format!("groups_{load}"), 1, || {
            let start = |it: &Group| it.start([1_u32], |it| Call::all_reduce(it, ReduceOp::Sum));
            let pending = groups.iter().map(start).collect::<Result<Vec<_>>>()?;
            pending.into_iter().rev().try_for_each(|pending| pending.wait().map(drop))
        })?;
    }
    Ok(())
}

fn count_resources(world: &Group) -> Result<()> {
    let count = |what| std::fs::read_dir(format!("/proc/self/{what}")).map_or(0, Iterator::count);
    let all = Vec::from_iter(0..world.size());
    let others = || all.iter().copied().filter(|&peer| peer != world.rank());
    let (mut groups, mut pending) = (Vec::new(), Vec::new());
    for number in 1..=GROUPS {
        let group = world.subgroup(&format!("g{number}"), &all)?;
        for peer in others() {
            pending.push(group.start([0_u32], |buffer| Call::recv(buffer, peer, 0))?);
        }
        groups.push(group);
        if [1, GROUPS].contains(&number) {
            world.barrier()?;
            report(world, &format!("threads with {number} groups"), count("task") as f64);
            report(world, &format!("descriptors with {number} groups"), count("fd") as f64);
        }
    }
    world.barrier()?;
    groups.iter().try_for_each(|group| others().try_for_each(|it| group.send(&[1_u32], it, 0)))?;
    pending.into_iter().try_for_each(|pending| pending.wait().map(drop))
}
