//! Going on after a loss.

use std::thread;
use std::time::{Duration, Instant};

use dist_runtime::ErrorKind::{InvalidArgument, PeerLost, Timeout};
use dist_runtime::{Init, Result, init};
use dist_test::Ranks;
use rustix::process::Signal;

use crate::process::{die, introduce, signal, suspend};
use crate::{
    LONG, Layout, PROMPT, SHORT, Scratch, assert_fails, await_ranks, everywhere, reach, sum,
};

#[test]
fn survivors_go_on_after_one_death_and_after_another() {
    everywhere(5, &[0, 3], |world| {
        let (mut group, started) = (world.group().clone(), Instant::now());
        for (victim, left) in [(3, &[0, 1, 2, 4][..]), (0, &[1, 2, 4])] {
            let outcome: Result<()> = (0..).try_for_each(|step| match step {
                5 if world.rank() == victim => die(),
                _ => sum(&group, 10_000),
            });
            assert_fails(outcome, PeerLost, victim, &[]);
            let rest = group.shrink(LONG)?;
            assert_fails(group.shrink(LONG), InvalidArgument, None, &["shrinks once"]);
            group = rest;
            assert_eq!((group.members(), group.global_rank()), (left, world.rank()));
        }
        assert!(started.elapsed() < PROMPT, "the dead were waited for");
        Ok(sum(&group.split("again", group.rank() as u64 % 2, 0)?, 10)?)
    });
}

#[test]
fn a_survivor_that_waits_in_a_healthy_subgroup_is_called_back() {
    everywhere(4, &[3], |world| {
        let pair = world.split("pair", world.rank() as u64 / 2, 0)?;
        reach(world.job(), "formed")?;
        let outcome = match world.rank() {
            3 => await_ranks(world.job(), "formed", 0..4).map(|()| die())?,
            0 => pair.barrier(),
            _ => world.barrier(),
        };
        assert_fails(outcome, PeerLost, 3, &[]);
        let rest = world.shrink(PROMPT)?;
        assert_eq!(rest.members(), [0, 1, 2]);
        Ok(sum(&rest, 1)?)
    });
}

#[test]
fn a_rank_that_wakes_after_the_others_went_on_is_told_so() {
    Layout::Mixed.ranks(4).run_bare(|rank| {
        let world = init()?;
        let sleeper = introduce(&world)?[2].0;
        if rank == 2 {
            suspend();
            assert_fails(
                sum(&world.with_timeout(PROMPT), 1).and_then(|()| sum(&world, 1)),
                Timeout,
                2,
                &[],
            );
            assert_fails(world.shrink(LONG), Timeout, 2, &["came too late"]);
            return Ok(());
        }
        assert_fails(sum(&world.with_timeout(SHORT), 1), Timeout, 2, &[]);
        let rest = world.shrink(2 * SHORT)?;
        assert_eq!(rest.members(), [0, 1, 3]);
        sum(&rest, 1)?;
        if rank == 0 {
            signal(sleeper, Signal::CONT);
        }
        Ok(sum(&rest, 1)?)
    });
}

#[test]
fn a_death_while_the_survivors_regroup_is_survived_too() {
    Layout::Mixed.ranks(5).expendable(1).expendable(4).run_bare(|rank| {
        let world = init()?;
        let second = introduce(&world)?[1].0;
        reach(world.job(), "formed")?;
        if rank == 4 {
            await_ranks(world.job(), "formed", 0..5).map(|()| die())?;
        }
        assert_fails(world.barrier(), PeerLost, 4, &[]);
        reach(world.job(), "failed")?;
        if rank == 0 {
            // Rank 1 has reported, and waits for this one.
            await_ranks(world.job(), "failed", 0..4)?;
            thread::sleep(Duration::from_millis(300));
            signal(second, Signal::KILL);
        }
        let rest = world.shrink(3 * SHORT)?;
        assert_eq!(rest.members(), [0, 2, 3]);
        Ok(sum(&rest, 1)?)
    });
}

#[test]
fn ranks_that_die_or_exit_together_are_not_waited_for_with_leases_or_without() {
    for on_a_file in [false, true] {
        let scratch = Scratch::new();
        let ranks = scratch.share_with(Layout::Mixed.ranks(7));
        [0, 2, 3, 5].into_iter().fold(ranks, Ranks::expendable).run_bare(|rank| {
            let file = format!("file://{}/store", scratch.path.display());
            let world = if on_a_file { Init::new().method(&file).connect() } else { init() }?;
            reach(world.job(), "formed")?;
            await_ranks(world.job(), "formed", 0..7)?;
            match rank {
                0 | 2 | 3 => die(),
                5 => std::process::exit(0),
                _ => assert_eq!(world.barrier().unwrap_err().kind(), PeerLost),
            }
            // Three of seven, but all that are left.
            let (started, rest) = (Instant::now(), world.shrink(LONG)?);
            assert!(rest.members() == [1, 4, 6] && started.elapsed() < PROMPT);
            Ok(sum(&rest, 1)?)
        });
    }
}

#[test]
fn a_prompt_rank_evicts_nobody_and_can_try_again() {
    Layout::Mixed.ranks(4).expendable(3).run_bare(|rank| {
        let world = init()?;
        reach(world.job(), "formed")?;
        match rank {
            3 => await_ranks(world.job(), "formed", 0..4).map(|()| die())?,
            0 => {
                assert_fails(world.barrier(), PeerLost, 3, &[]);
                assert_fails(
                    world.shrink(SHORT / 4),
                    Timeout,
                    1,
                    &["ranks 1-2 did not", "needs 2"],
                );
                assert_fails(world.shrink_to(4, LONG), PeerLost, None, &["needs 4 ranks"]);
                // Its last report stands until it makes the next.
                assert_fails(world.shrink(Duration::ZERO), Timeout, 1, &[]);
                reach(world.job(), "gave up")?;
            }
            _ => await_ranks(world.job(), "gave up", [0])?,
        }
        let rest = world.shrink(LONG)?;
        assert_eq!(rest.members(), [0, 1, 2]);
        Ok(sum(&rest, 1)?)
    });
}

#[test]
fn a_caller_can_ask_for_less_than_a_majority() {
    Layout::Mixed.ranks(3).run_bare(|rank| {
        let world = init()?;
        reach(world.job(), "formed")?;
        if rank == 1 {
            await_ranks(world.job(), "formed", 0..3)?;
            assert_eq!(world.shrink_to(1, SHORT / 4)?.members(), [1]);
            return Ok(reach(world.job(), "alone")?);
        }
        await_ranks(world.job(), "alone", [1])?;
        assert_fails(world.shrink(LONG), Timeout, rank, &["came too late"]);
        Ok(())
    });
}
