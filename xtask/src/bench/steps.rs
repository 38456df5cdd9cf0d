//! `cargo xtask bench steps`: steps and values beside a broadcast of the same bytes.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use dist_core::{Bytes, Group, Result};
use dist_runtime::{Spawn, StepLeader, StepWorker, World};
use serde::{Deserialize, Serialize};

use super::{median, ratio};
use crate::Outcome;

const BYTES: usize = 3 << 20;
const STAGE: Duration = Duration::from_millis(20);
const BATCHES: usize = 12;

/// Time steps and values of 3 MiB beside a broadcast, and a pipeline of four stages that sleep.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  cargo xtask bench steps --ranks 4")]
pub(crate) struct Args {
    /// How many ranks get each step
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u16).range(2..))]
    ranks: u16,
    /// How often each row is timed, in turns
    #[arg(long, default_value_t = 25, value_parser = clap::value_parser!(u16).range(1..))]
    repeats: u16,
}

#[derive(Serialize, Deserialize)]
enum Part {
    Sizes { repeats: u16 },
    Pipeline,
}

#[derive(Serialize, Deserialize)]
enum Step {
    Small(u64),
    Bytes(Bytes),
    U8(Vec<u8>),
    F32(Vec<f32>),
}

/// Names, each with a time in microseconds for each repeat.
type Rows = Vec<(String, Vec<f64>)>;

pub(crate) fn run(args: Args) -> Outcome {
    let rank = |world: &World, part| match part {
        Part::Sizes { repeats } => time_sizes(world, repeats),
        Part::Pipeline => time_pipeline(world),
    };
    dist_runtime::serve_spawned(rank);
    let part = Part::Sizes { repeats: args.repeats };
    let rows = Spawn::new(args.ranks.into()).run(&part, rank)?.swap_remove(0);
    println!("{:<28}    (us)  over the broadcast", format!("{} ranks", args.ranks));
    for (name, times) in &rows {
        println!("  {name:<26}{:>8.1}{:>8.2}", median(times), ratio(&rows[0].1, times));
    }
    println!("{BATCHES} batches through 4 stages of {STAGE:?} (ms)");
    for (name, times) in &Spawn::new(4).run(&Part::Pipeline, rank)?[0] {
        println!("  {name:<26}{:>8.1}", median(times) / 1e3);
    }
    Ok(ExitCode::SUCCESS)
}

/// The microseconds that each of `calls` takes, until all ranks have made them.
fn time(world: &Group, calls: u32, mut call: impl FnMut() -> Result<()>) -> Result<f64> {
    world.barrier()?;
    let began = Instant::now();
    (0..calls).try_for_each(|_| call())?;
    world.barrier()?;
    Ok(began.elapsed().as_secs_f64() * 1e6 / f64::from(calls))
}

enum End {
    Leader(Box<StepLeader<Step>>),
    Worker(StepWorker<Step>),
}

impl End {
    fn open(world: &Group) -> Result<Self> {
        match world.rank() {
            0 => StepLeader::new(world).map(|leader| Self::Leader(leader.into())),
            _ => StepWorker::new(world).map(Self::Worker),
        }
    }

    fn round_trip(&mut self, step: &Step) -> Result<()> {
        match self {
            Self::Leader(leader) => leader.request(step)?.wait().map(drop),
            Self::Worker(worker) => worker.recv().and_then(|_step| worker.reply(&())),
        }
    }
}

fn time_sizes(world: &Group, repeats: u16) -> Result<Rows> {
    let (mut end, mut buffer) = (End::open(world)?, Vec::from_iter((0..BYTES).map(|at| at as u8)));
    let steps = [
        ("Bytes", Step::Bytes(buffer.clone().into())),
        ("Vec<u8>", Step::U8(buffer.clone())),
        ("Vec<f32>", Step::F32((0..BYTES / 4).map(|at| at as f32).collect())),
    ];
    let mut rows = Rows::new();
    for _ in 0..repeats {
        let broadcast = time(world, 20, || world.broadcast(&mut buffer, 0))?;
        let mut times = vec![("broadcast".to_owned(), broadcast)];
        for (name, step) in &steps {
            times.push((format!("step with {name}"), time(world, 20, || end.round_trip(step))?));
            let value = time(world, 20, || world.broadcast_value(Some(step), 0).map(drop))?;
            times.push((format!("value with {name}"), value));
        }
        let small = time(world, 1000, || end.round_trip(&Step::Small(1)))?;
        times.push(("step with a number".to_owned(), small));
        rows.resize_with(times.len(), Default::default);
        for (row, (name, time)) in rows.iter_mut().zip(times) {
            row.0 = name;
            row.1.push(time);
        }
    }
    Ok(rows)
}

fn time_pipeline(world: &Group) -> Result<Rows> {
    let (mut end, rank, last) = (End::open(world)?, world.rank(), world.size() - 1);
    let stage = || {
        rank.checked_sub(1).map_or(Ok(()), |previous| world.recv(&mut [0_u8], previous, 0))?;
        std::thread::sleep(STAGE);
        if rank < last { world.send(&[0_u8], rank + 1, 0) } else { Ok(()) }
    };
    let mut rows = Rows::new();
    for (name, asked) in [("with replies", &[last][..]), ("without", &[])] {
        let mut batches = || match &mut end {
            End::Leader(leader) => {
                let tickets = (0..BATCHES).map(|_| {
                    let ticket = leader.request_from(&Step::Small(1), asked)?;
                    stage().map(|()| ticket)
                });
                tickets
                    .collect::<Result<Vec<_>>>()?
                    .into_iter()
                    .try_for_each(|it| it.wait().map(drop))
            }
            End::Worker(worker) => (0..BATCHES).try_for_each(|_| {
                worker.recv().and_then(|_| stage()).and_then(|()| worker.reply(&()))
            }),
        };
        let times = (0..3).map(|_| time(world, 1, &mut batches));
        rows.push((name.to_owned(), times.collect::<Result<_>>()?));
    }
    Ok(rows)
}
