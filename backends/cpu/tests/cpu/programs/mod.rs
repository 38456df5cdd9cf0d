//! Random programs against a serial model. `PROGRAM_SEEDS=100..5000` chooses the seeds.
//!
//! A program is one list of events that could run one after another with no buffering. Each rank
//! posts its part in an order of its own, and waits for an event only once it has posted its part
//! in all earlier ones. So the earliest unfinished event can always finish, and a hang is a fault.

mod model;
mod rank;

use std::sync::Arc;
use std::time::Duration;

use model::{Program, Random};

use crate::{Layout, ranks_with, set};

fn check(layout: Layout) {
    let seeds = std::env::var("PROGRAM_SEEDS").unwrap_or("0..40".into());
    let (start, end) = seeds.split_once("..").expect("PROGRAM_SEEDS is like 100..5000");
    for seed in start.parse::<u64>().unwrap()..end.parse().unwrap() {
        let mut random = Random(seed);
        let size = 2 + random.below(4);
        let stash = random.pick(&[0, 100, 5000, 300_000, 3 << 20, 1 << 30]);
        let program = Arc::new(Program::new(size, &mut random));
        let ranks = ranks_with(size, layout, move |_, options| {
            options.timeout = Duration::from_secs(30);
            set(options, "cpu.stash_bytes", stash);
        });
        let outcome = ranks.try_run(move |world| {
            rank::run(&program, world, Random(seed << 8 | world.rank() as u64))
        });
        if let Err(error) = outcome {
            panic!("seed {seed}, {size} ranks, a stash of {stash} bytes: {error}");
        }
    }
}

#[test]
fn in_shared_memory() {
    check(Layout::Shm);
}

#[test]
fn over_tcp() {
    check(Layout::Tcp);
}

#[test]
fn over_encrypted_tcp() {
    check(Layout::Encrypted);
}

#[test]
fn over_both() {
    check(Layout::Cyclic(2));
}
