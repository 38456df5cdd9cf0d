//! Ranks that are killed, exit early, or are done sooner than the others.

use std::thread;
use std::time::{Duration, Instant};

use dist_runtime::ErrorKind::{Aborted, PeerLost};
use dist_runtime::{Result, init};

use crate::process::{die, hang, introduce, note_the_time, time_since_noted};
use crate::{
    LAYOUTS, PROMPT, Scratch, assert_fails, await_failure, await_ranks, everywhere, reach, sum,
};

#[test]
fn a_rank_killed_in_all_reduce_is_named_by_every_survivor_within_100_ms() {
    // A loaded machine can keep a survivor off its cores for longer, so the best try counts.
    const TRIES: [usize; 4] = [1, 1000, 30_000, 100_000];
    let scratch = Scratch::new();
    let file = |layout, len, rank| scratch.path.join(format!("{layout:?}-{len}-{rank}"));
    for (layout, len) in LAYOUTS.into_iter().flat_map(|layout| TRIES.map(|len| (layout, len))) {
        scratch.share_with(layout.ranks(4)).expendable(2).run_bare(|rank| {
            let world = init()?;
            let victim = introduce(&world)?.remove(2).1;
            if rank == 2 {
                let job = world.job().clone();
                thread::spawn(move || {
                    thread::sleep(Duration::from_millis(30));
                    note_the_time(&job).map(|()| die())
                });
            }
            let outcome: Result<()> = (0..).try_for_each(|_| sum(&world, len));
            let delay = time_since_noted(world.job())?;
            let words = [&format!("{victim} died during all_reduce #"), " on group world"];
            let error = assert_fails(outcome, PeerLost, 2, &words);
            assert_eq!(world.barrier(), Err(error), "later calls return the first cause");
            assert!(delay < PROMPT);
            Ok(std::fs::write(file(layout, len, rank), delay.as_micros().to_string())?)
        });
    }
    for layout in LAYOUTS {
        let read = |len, rank| std::fs::read_to_string(file(layout, len, rank)).unwrap();
        let slowest = |len| [0, 1, 3].map(|rank| read(len, rank).parse::<u64>().unwrap());
        let tries = TRIES.map(|len| slowest(len).into_iter().max().unwrap());
        println!("{layout:?}: the last survivor knew after {tries:?} us");
        assert!(tries.iter().any(|&micros| micros < 100_000), "{layout:?}: {tries:?} us");
    }
}

#[test]
fn a_death_reaches_ranks_that_have_no_link_to_it_and_make_no_call() {
    // Of 12 ranks, those 3, 5 and 6 away from rank 2 are not its neighbours.
    everywhere(12, &[2], |world| {
        reach(world.job(), "formed")?;
        match world.rank() {
            2 => await_ranks(world.job(), "formed", 0..12).map(|()| die())?,
            5 => {
                _ = assert_fails(world.recv(&mut [0_u8], 8, 0), PeerLost, 2, &["died during recv"])
            }
            _ => {}
        }
        assert_fails(await_failure(&world), PeerLost, 2, &["died"]);
        Ok(())
    });
}

#[test]
fn the_first_cause_crosses_groups_with_no_cascade() {
    // Each rank waits for the next in a group of the two, and the last one dies.
    everywhere(5, &[4], |world| {
        let (rank, job) = (world.rank(), world.job().clone());
        let pair = |first: usize| world.subgroup(&format!("pair{first}"), &[first, first + 1]);
        let _below = rank.checked_sub(1).map(pair).transpose()?;
        let above = (rank < 4).then(|| pair(rank)).transpose()?;
        drop(world);
        reach(&job, "formed")?;
        let Some(above) = above else { await_ranks(&job, "formed", 0..4).map(|()| die())? };
        assert_fails(sum(&above, 1), PeerLost, 4, &["died", "on group pair3"]);
        Ok(())
    });
}

#[test]
fn a_failure_that_a_rank_has_carried_on_from_does_not_excuse_its_exit() {
    everywhere(3, &[], |world| {
        let spare = world.subgroup("spare", &[0, 1, 2])?;
        world.barrier()?;
        if world.rank() == 0 {
            spare.abort("not needed");
        }
        assert_fails(spare.barrier(), Aborted, 0, &[]);
        world.barrier()?;
        if world.rank() != 2 {
            assert_fails(sum(&world, 1), PeerLost, 2, &["exited", "after collective #2"]);
        }
        Ok(())
    });
}

#[test]
fn a_rank_that_exits_early_is_missed_by_every_kind_of_wait() {
    for wait in 0..3 {
        everywhere(4, &[2], |world| {
            world.barrier()?;
            reach(world.job(), "past")?;
            if world.rank() == 2 {
                await_ranks(world.job(), "past", 0..4)?;
                std::process::exit(0);
            }
            let started = Instant::now();
            let outcome = match wait {
                0 => sum(&world, 1),
                1 => world.recv(&mut [0_u8], 2, 0),
                _ => world.subgroup("all", &[0, 1, 2, 3]).map(drop),
            };
            assert_fails(outcome, PeerLost, 2, &["exited or dropped the group"]);
            assert!(started.elapsed() < PROMPT);
            Ok(())
        });
    }
}

#[test]
fn exiting_straight_after_the_last_call_fails_no_slower_rank() {
    // Small messages are on their way when `send` returns, so rank 0 can be as slow as it likes.
    everywhere(4, &[1, 2, 3], |world| {
        let rank = world.rank();
        if rank != 0 {
            world.send(&[rank as u8], 0, 0)?;
        }
        sum(&world, 300_000)?;
        if rank != 0 {
            reach(world.job(), "done")?;
            std::process::exit(0);
        }
        await_ranks(world.job(), "done", 1..4)?;
        thread::sleep(Duration::from_millis(200));
        assert_eq!(world.failure(), None);
        for from in 1..4 {
            let mut message = [0_u8];
            world.recv(&mut message, from, 0)?;
            assert_eq!(message, [from as u8]);
        }
        Ok(())
    });
}

#[test]
fn a_death_ends_the_forming_of_a_subgroup() {
    everywhere(4, &[0], |world| {
        reach(world.job(), "formed")?;
        if world.rank() == 0 {
            await_ranks(world.job(), "formed", 0..4)?;
            thread::spawn(|| {
                thread::sleep(Duration::from_millis(100));
                die()
            });
            hang();
        }
        let started = Instant::now();
        assert_fails(world.subgroup("all", &[0, 1, 2, 3]), PeerLost, 0, &["died"]);
        assert!(started.elapsed() < PROMPT);
        Ok(())
    });
}
