//! A worker that waits in the way that `$1` names, until the file `go` exists.
//!
//! Each rank prints its pid once its groups have formed.

use std::time::Duration;

use dist_runtime::{Call, Group, ReduceOp, Result, StepLeader, StepWorker};

fn sleep_until_told() {
    while !std::path::Path::new("go").exists() {
        std::thread::sleep(Duration::from_millis(20));
    }
}

fn ready(world: &Group) -> Result<()> {
    world.all_reduce(&mut [1.0_f32], ReduceOp::Sum)?;
    println!("rank {} pid {}", world.rank(), std::process::id());
    Ok(())
}

/// The last rank sleeps, rank 1 waits for it in one group, and the others for rank 1 in another.
fn chain(world: &Group) -> Result<()> {
    let (rank, last) = (world.rank(), world.size() - 1);
    let pair = [1, last].contains(&rank).then(|| world.subgroup("pair", &[1, last])).transpose()?;
    let rest =
        (rank < last).then(|| world.subgroup("rest", &Vec::from_iter(0..last))).transpose()?;
    // Posted, but not waited for.
    let posted =
        (rank == last).then(|| world.start([0_u8], |it| Call::recv(it, 0, 7))).transpose()?;
    ready(world)?;
    if rank == last {
        sleep_until_told();
    }
    pair.iter().try_for_each(|pair| pair.barrier())?;
    rest.iter().try_for_each(|rest| {
        rest.start([1], |it| Call::all_reduce(it, ReduceOp::Sum))?.wait().map(drop)
    })?;
    if rank == 0 {
        world.send(&[1_u8], last, 7)?;
    }
    posted.map_or(Ok(()), |posted| posted.wait().map(drop))
}

/// Rank 1 takes longer over each step.
fn steps(world: &Group, extra: Duration) -> Result<()> {
    ready(world)?;
    let mut done = [0_u8];
    while done == [0] {
        std::thread::sleep(extra * u32::from(world.rank() == 1));
        done[0] = u8::from(std::path::Path::new("go").exists());
        world.all_reduce(&mut done, ReduceOp::Max)?;
    }
    Ok(())
}

/// Rank 0 waits for rank 1, which sleeps. A thread of each listens for rank 2, which is idle.
fn listeners(world: &Group) -> Result<()> {
    let control = world.subgroup("control", &[0, 1, 2])?.with_timeout(Duration::MAX);
    let pair = (world.rank() < 2).then(|| world.subgroup("pair", &[0, 1])).transpose()?;
    if world.rank() < 2 {
        let listener = control.with_timeout(Duration::MAX);
        std::thread::spawn(move || listener.recv(&mut [0_u8], 2, 0));
        while control.stats().calls == 0 {
            std::thread::yield_now();
        }
    }
    ready(world)?;
    match pair.as_ref().filter(|_| world.rank() == 0) {
        Some(pair) => pair.with_timeout(Duration::from_secs(1)).barrier(),
        None => {
            sleep_until_told();
            Ok(())
        }
    }
}

fn main() -> Result<()> {
    let world = dist_runtime::init()?;
    let rank = world.rank();
    match std::env::args().nth(1).as_deref() {
        Some("steps") => steps(&world, Duration::ZERO),
        Some("slow") => steps(&world, Duration::from_millis(40)),
        Some("listeners") => listeners(&world),
        Some("shrink") if rank == 2 => ready(&world).map(|()| sleep_until_told()),
        Some("shrink") => {
            ready(&world)?;
            steps(&world.shrink(Duration::from_secs(1))?, Duration::from_millis(40))
        }
        Some("idle") => ready(&world).map(|()| sleep_until_told()),
        Some("receive") if rank == 1 => ready(&world).and_then(|()| world.recv(&mut [0_u8], 0, 0)),
        Some("receive") => ready(&world).and_then(|()| world.barrier()),
        Some("order") => {
            let groups = [world.subgroup("a", &[0, 1])?, world.subgroup("b", &[0, 1])?];
            ready(&world).and_then(|()| groups[rank].barrier())
        }
        Some("subgroup") if rank == 1 => ready(&world).map(|()| sleep_until_told()),
        Some("subgroup") => ready(&world).and_then(|()| world.subgroup("late", &[0, 1]).map(drop)),
        Some("queue") if rank == 0 => {
            let mut leader = StepLeader::<u8>::new(&world)?;
            ready(&world).and_then(|()| leader.request(&1)?.wait().map(drop))
        }
        Some("queue") => {
            let mut worker = StepWorker::<u8>::new(&world)?;
            ready(&world)?;
            while worker.recv()?.is_some() {
                if rank == 2 {
                    sleep_until_told();
                }
            }
            Ok(())
        }
        _ => chain(&world),
    }
}
