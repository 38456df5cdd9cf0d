//! What a rank has sent when it leaves, and who hears that it has.

use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use dist_runtime::ErrorKind::{Aborted, PeerLost};
use dist_runtime::{Call, Result, StepLeader, StepWorker, init};

use crate::{LAYOUTS, Layout, PROMPT, assert_fails, await_failure, await_ranks, everywhere, reach};

#[test]
fn what_was_sent_with_ok_arrives_although_its_sender_leaves_with_input_unread() {
    for (exits, count) in [(false, 1), (true, 1), (false, 12), (true, 12)] {
        everywhere(2, &[1], |world| {
            let (job, mut message) = (world.job().clone(), vec![1_u8; 1 << 20]);
            world.barrier()?;
            if world.rank() == 1 {
                await_ranks(&job, "sent", [0])?;
                (0..count).try_for_each(|_| world.send(&message, 0, 0))?;
                return if exits { std::process::exit(0) } else { Ok(()) };
            }
            world.send(&[0_u8], 1, 9)?;
            reach(&job, "sent")?;
            thread::sleep(Duration::from_millis(400));
            for _ in 0..count {
                message.fill(0);
                world.recv(&mut message, 1, 0)?;
                assert!(message == vec![1; message.len()]);
            }
            assert_fails(world.recv(&mut message, 1, 0), PeerLost, 1, &["exited or dropped"]);
            Ok(())
        });
    }
}

#[test]
fn a_step_worker_that_exits_panics_or_returns_is_reported_like_a_kill() {
    for (how, is_watched) in [(0, true), (1, true), (2, true), (0, false), (2, false)] {
        everywhere(3, &[1], |world| {
            if world.rank() > 0 {
                let mut worker = StepWorker::<u32>::new(&world)?;
                assert_eq!(worker.recv()?, Some(0));
                reach(world.job(), "stepped")?;
                await_ranks(world.job(), "stepped", 1..3)?;
                match (world.rank(), how) {
                    (1, 0) => std::process::exit(3),
                    (1, 1) => drop(thread::spawn(|| panic!("{:?}", { worker })).join()),
                    (1, _) => drop(worker),
                    _ => {
                        let outcome: Result<()> = (0..).try_for_each(|_| worker.recv().map(drop));
                        assert_fails(outcome, PeerLost, 1, &[]);
                    }
                }
                return Ok(await_ranks(world.job(), "told", [0])?);
            }
            let (mut leader, started) = (StepLeader::<u32>::new(&world)?, Instant::now());
            leader.send(&0)?;
            if is_watched {
                let (tell, told) = mpsc::channel();
                leader.on_failure(move |error| drop(tell.send(error)))?;
                assert_fails(Err::<(), _>(told.recv_timeout(PROMPT)?), PeerLost, 1, &[]);
            }
            await_ranks(world.job(), "stepped", 1..3)?;
            thread::sleep(Duration::from_millis(100));
            // News of the departure may still be on its way, on a loaded machine.
            while !is_watched && started.elapsed() < PROMPT / 10 && leader.send(&1).is_ok() {
                thread::sleep(Duration::from_millis(100));
            }
            assert_fails(leader.send(&1), PeerLost, 1, &[]);
            Ok(reach(world.job(), "told")?)
        });
    }
}

#[test]
fn ranks_that_leave_at_once_with_each_others_messages_unread_do_not_wait() {
    Layout::Tcp.ranks(2).run_bare(|_| {
        for round in 0..40 {
            let world = dist_runtime::init()?;
            let (job, sent) = (world.job().clone(), format!("sent {round}"));
            world.send(&vec![1_u8; 1 << 20], 1 - world.rank(), 0)?;
            thread::sleep(Duration::from_millis(10));
            reach(&job, &sent)?;
            await_ranks(&job, &sent, 0..2)?;
            let began = Instant::now();
            drop(world);
            assert!(began.elapsed() < PROMPT);
        }
        Ok(())
    });
}

/// No keepalive check comes to the rescue within the test.
#[test]
fn a_rank_that_drops_a_group_is_missed_there_while_it_lives() {
    for layout in LAYOUTS {
        layout.ranks(2).env("DIST_KEEPALIVE", "1h").run_bare(|_| {
            let world = dist_runtime::init()?;
            let pair = world.subgroup("pair", &[0, 1])?.with_timeout(2 * PROMPT);
            thread::sleep(Duration::from_millis(100));
            let began = Instant::now();
            match world.rank() {
                0 => _ = assert_fails(pair.barrier(), PeerLost, 1, &["dropped the group"]),
                _ => drop(pair),
            }
            assert!(began.elapsed() < PROMPT);
            reach(world.job(), "missed")?;
            Ok(await_ranks(world.job(), "missed", 0..2)?)
        });
    }
}

#[test]
fn a_rank_that_fails_elsewhere_does_not_stay_in_a_group_for_its_dropped_calls() {
    everywhere(2, &[], |world| {
        let pair = world.subgroup("pair", &[0, 1])?.with_timeout(2 * PROMPT);
        world.barrier()?;
        if world.rank() == 0 {
            drop(pair.start((), |()| Call::barrier())?);
            world.abort("on purpose");
            drop(pair);
            return Ok(await_ranks(world.job(), "told", [1])?);
        }
        assert_fails(pair.send(&vec![0_u8; 2 << 20], 0, 0), Aborted, 0, &["on purpose"]);
        Ok(reach(world.job(), "told")?)
    });
}

#[test]
fn a_rank_that_meets_a_failure_late_passes_it_on_as_it_leaves() {
    everywhere(2, &[], |world| {
        let pair = world.subgroup("pair", &[0, 1])?;
        pair.barrier()?;
        if world.rank() == 1 {
            world.abort("on purpose");
        }
        await_failure(&world).unwrap_err();
        pair.barrier()?;
        let outcome = match world.rank() {
            0 => world.subgroup("later", &[0, 1]).map(drop),
            _ => pair.barrier(),
        };
        assert_fails(outcome, Aborted, 1, &["on purpose"]);
        Ok(())
    });
    everywhere(2, &[], |world| {
        let pair = world.subgroup("pair", &[0, 1])?;
        pair.barrier()?;
        if world.rank() == 0 {
            world.abort("on purpose");
        }
        pair.barrier()?;
        let group = if world.rank() == 0 { &*world } else { &pair };
        assert_fails(group.barrier(), Aborted, 0, &["on purpose"]);
        Ok(())
    });
}

#[test]
fn a_rank_does_not_wait_to_deliver_to_one_that_has_left() {
    for layout in LAYOUTS {
        layout.ranks(2).deadline(2 * PROMPT).run_bare(|rank| {
            let world = dist_runtime::init()?;
            let job = world.job().clone();
            if rank == 0 {
                (0..8).try_for_each(|_| world.send(&vec![0_u8; 1 << 20], 1, 0))?;
                reach(&job, "sent")?;
                return Ok(await_ranks(&job, "left", [1])?);
            }
            await_ranks(&job, "sent", [0])?;
            drop(world);
            Ok(reach(&job, "left")?)
        });
    }
}

/// Rank 0 waits for rank 3 on their board, and all that are a power of two from it wait for messages.
#[test]
fn a_rank_that_drops_a_group_is_missed_by_the_only_other_on_its_host() {
    let host = |rank: usize| format!("host{}", if rank == 3 { 0 } else { rank });
    let place = |ranks: dist_test::Ranks, rank| ranks.env_on(rank, "DIST_HOST_NAME", host(rank));
    (0..6).fold(Layout::Mixed.ranks(6), place).run_bare(|rank| {
        let world = init()?;
        // A rank that is slow to form a group is watched from then on, so this takes several tries.
        for _ in 0..10 {
            let group = (rank != 3).then_some(world.subgroup("all", &[0, 1, 2, 3, 4, 5])?);
            if let Some(group) = group {
                assert_fails(group.with_timeout(PROMPT).barrier(), PeerLost, 3, &[]);
            }
            world.barrier()?;
        }
        Ok(())
    });
}
