//! Programs whose collectives could pair up wrongly.

use std::thread;
use std::time::{Duration, Instant};

use dist_runtime::ErrorKind::{InvalidArgument, Mismatch};
use dist_runtime::ReduceOp::Sum;
use dist_runtime::{Call, Group, Result};

use crate::{PROMPT, assert_fails, await_failure, await_ranks, everywhere, reach};

const MOMENT: Duration = Duration::from_millis(200);

#[test]
fn children_with_one_name_under_two_parents_stay_apart() {
    everywhere(2, &[], |world| {
        let parents = [world.subgroup("draft", &[0, 1])?, world.subgroup("target", &[0, 1])?];
        let form = |which: usize, value: i32| -> Result<[i32; 1]> {
            // Each rank comes first to another parent.
            thread::sleep(if which == world.rank() { Duration::ZERO } else { MOMENT });
            let mut total = [value];
            parents[which].subgroup("tp", &[0, 1])?.all_reduce(&mut total, Sum).map(|()| total)
        };
        let totals = thread::scope(|threads| {
            [threads.spawn(|| form(0, 1)), threads.spawn(|| form(1, 100))]
                .map(|it| it.join().unwrap())
        });
        assert_eq!(totals, [Ok([2]), Ok([200])]);
        Ok(())
    });
}

fn add(group: &Group, value: u64, is_wrong: bool) -> Result<u64> {
    let mut total = vec![0; 1 + usize::from(is_wrong)];
    group.all_reduce_into(&[value], &mut total, Sum).map(|()| total[0])
}

#[test]
fn a_collective_that_one_rank_refuses_fails_the_others_and_shifts_nothing() {
    everywhere(4, &[], |world| {
        assert_eq!(add(&world, 1, false)?, 4);
        let (outcome, started) = (add(&world, 100, world.rank() == 2), Instant::now());
        let words = ["rank 2: all_reduce #2, refused", "ranks 0-1, 3: all_reduce #2 (u64"];
        if world.rank() == 2 {
            assert_fails(outcome, InvalidArgument, None, &["refused"]);
            // The others hear of it although this rank makes no further call.
            assert_fails(await_failure(&world), Mismatch, 2, &words);
        } else {
            assert_fails(outcome, Mismatch, 2, &words);
        }
        assert_fails(add(&world, 200, false), Mismatch, 2, &words);
        assert!(started.elapsed() < PROMPT);
        Ok(())
    });
}

#[test]
fn ranks_that_refuse_different_numbers_of_collectives_do_not_go_on() {
    everywhere(3, &[], |world| {
        add(&world, 1, true).unwrap_err();
        let outcomes = [add(&world, 10, world.rank() == 1), add(&world, 100, false)];
        assert!(outcomes[0].is_err(), "{outcomes:?}");
        assert_fails(outcomes[1].clone(), Mismatch, 1, &["refused"]);
        Ok(())
    });
}

#[test]
fn collectives_that_all_refuse_leave_the_group_usable_even_if_a_rank_then_leaves() {
    everywhere(5, &[], |world| {
        let ahead = world.start([1_u64], |it| Call::all_reduce(it, Sum))?;
        assert!(add(&world, 1, true).is_err() && add(&world, 1, true).is_err());
        assert_eq!((add(&world, 7, false)?, ahead.wait()?), (35, [5]));

        let (rank, job) = (world.rank(), world.job().clone());
        if rank != 0 {
            await_ranks(&job, "left", [0])?;
            thread::sleep(MOMENT);
        }
        assert!(add(&world, 1, true).is_err() && add(&world, 1, true).is_err());
        if rank == 0 {
            drop(world);
            return Ok(reach(&job, "left")?);
        }
        thread::sleep(MOMENT);
        let (other, mut got) = (5 - rank, [0_u8]);
        world.batch(&mut [Call::send(&[rank as u8], other, 0), Call::recv(&mut got, other, 0)])?;
        assert_eq!(got, [other as u8]);
        Ok(())
    });
}

#[test]
fn two_threads_in_one_groups_collectives_end_it_and_both_call_sites_are_shown() {
    everywhere(2, &[], |world| {
        let group = world.group();
        let one = (line!(), || group.barrier());
        let another = (line!(), || group.all_reduce(&mut [100_u64], Sum));
        let sites = [one.0, another.0].map(|line| format!("order.rs:{line}:"));
        let check =
            |outcome| assert_fails(outcome, Mismatch, 0, &["two threads", &sites[0], &sites[1]]);
        if world.rank() == 1 {
            reach(world.job(), "joined")?;
            check(await_failure(group));
            return Ok(());
        }
        // Or the failure could end rank 1's `init`.
        await_ranks(world.job(), "joined", [1])?;
        thread::scope(|threads| {
            threads.spawn(|| check(one.1()));
            check(another.1());
        });
        Ok(())
    });
}

#[test]
fn a_refusal_is_a_mismatch_although_its_rank_has_left_by_the_time() {
    everywhere(2, &[], |world| {
        let pair = world.subgroup("pair", &[0, 1])?;
        // A probe watches its peer, so rank 0 hears of the departure.
        assert!(pair.probe(1 - world.rank(), 0, Duration::ZERO)?.is_none());
        world.barrier()?;
        if world.rank() == 1 {
            add(&pair, 1, true).unwrap_err();
            drop(pair);
            world.barrier()?;
        } else {
            world.barrier()?;
            thread::sleep(Duration::from_millis(100));
            assert_fails(add(&pair, 1, false), Mismatch, 1, &["rank 1: all_reduce #1, refused"]);
        }
        Ok(world.barrier()?)
    });
}
