//! Tickets, polling and awaiting, and the routes that steps take to several hosts.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::mpsc;
use std::task::Poll;
use std::time::Duration;

use dist_runtime::{Bytes, ErrorKind, Result, StepLeader, StepWorker, World};
use dist_test::Ranks;
use rustix::process::{Signal, getpid, kill_process};

use crate::assert_says;

const LONG: Duration = Duration::from_secs(60);
const SIZE: usize = 9;

/// Ranks 0 to 2 are on one host, 3 to 5 on another, 6 and 7 on a third, and 8 is alone.
fn hosts() -> Ranks {
    let names = ["a", "a", "a", "b", "b", "b", "c", "c", "d"].into_iter().enumerate();
    names.fold(Ranks::new(SIZE), |ranks, (rank, name)| ranks.env_on(rank, "DIST_HOST_NAME", name))
}

fn noise(seed: usize, len: usize) -> Bytes {
    let period = Vec::from_iter((0..251).map(|at| (at * (seed + 1)) as u8));
    period.repeat(len / 251 + 1)[..len].to_vec().into()
}

#[test]
fn no_worker_waits_for_a_busy_one_and_no_reply_is_lost() {
    let step = |at: usize| (at, noise(at, [9, 5000, 1_200_000][at % 3]));
    for late in [1, 3, 7] {
        hosts().run(|world| {
            let (rank, store) = (world.rank(), world.job().store());
            if rank == 0 {
                let mut leader = StepLeader::<(usize, Bytes), (usize, Bytes)>::new(world)?;
                let tickets = (0..12).map(|at| leader.request(&step(at)));
                let mut tickets = tickets.collect::<Result<Vec<_>>>()?;
                // The last four first, and the others when the leader has gone.
                let mut check = |at: usize| -> Result<()> {
                    let expected = Vec::from_iter((1..SIZE).map(|rank| (rank, step(at).1)));
                    assert!(tickets.remove(at).wait()? == expected);
                    Ok(())
                };
                (8..12).rev().try_for_each(&mut check)?;
                leader.finish()?;
                return Ok((0..8).rev().try_for_each(check)?);
            }
            let mut worker = StepWorker::<(usize, Bytes), (usize, Bytes)>::new(world)?;
            for other in (1..SIZE).filter(|&other| rank == late && other != late) {
                store.get(&format!("done {other}"), LONG)?;
            }
            for at in 0..12 {
                assert!(worker.recv()? == Some(step(at)));
                worker.reply(&(rank, step(at).1))?;
            }
            store.set(&format!("done {rank}"), b"")?;
            assert_eq!(worker.recv()?, None);
            Ok(())
        });
    }
}

/// The bytes of the sends in this rank's flight record.
fn bytes_sent(world: &World) -> u64 {
    let record = serde_json::to_value(world.flight_record()).unwrap();
    let groups = record["groups"].as_array().unwrap().iter();
    let calls = groups.flat_map(|group| group["calls"].as_array().unwrap());
    calls.filter(|it| it["operation"] == "send").map(|it| it["count"].as_u64().unwrap()).sum()
}

#[test]
fn a_step_is_sent_once_to_each_other_host_and_within_a_host_shares_memory() {
    hosts().run(|world| {
        let step = noise(0, 1 << 20);
        let sent = if world.rank() == 0 {
            let mut leader = StepLeader::<Bytes>::new(world)?;
            leader.request(&step)?.wait()?;
            let sent = bytes_sent(world);
            leader.finish().map(|()| sent)?
        } else {
            let mut worker = StepWorker::<Bytes>::new(world)?;
            assert!(worker.recv()? == Some(step));
            let sent = bytes_sent(world);
            worker.reply(&()).and_then(|()| worker.recv()).map(|_| sent)?
        };
        // Rank 6 has one neighbour, for which a message is as good as shared memory.
        assert_eq!(world.all_gather_value(&(sent >> 20))?, [3, 0, 0, 0, 0, 0, 1, 0, 0]);
        assert_eq!(world.recent_failures().len(), 0);
        Ok(())
    });
}

#[test]
fn steps_larger_than_the_shared_memory_pass_through_it_whole() {
    let lengths = [30 << 20, 4096, (256 << 10) + 1, 100_001, 7 << 20, 600].repeat(2);
    let step = |at: usize| (noise(at, lengths[at]), vec![at as u32; 1500], noise(at + 1, 5000));
    Ranks::new(3).run(|world| {
        if world.rank() == 0 {
            let mut leader = StepLeader::<_>::new(world)?;
            (0..lengths.len()).try_for_each(|at| leader.send(&step(at)))?;
            return Ok(leader.finish()?);
        }
        let mut worker = StepWorker::<(Bytes, Vec<u32>, Bytes)>::new(world)?;
        for at in 0..lengths.len() {
            // Time for a writer that did not wait to overwrite what this rank has not read.
            std::thread::sleep(Duration::from_millis(20 * (world.rank() as u64 - 1)));
            assert!(worker.recv()? == Some(step(at)), "step {at}");
        }
        assert!(worker.recv()?.is_none() && world.recent_failures().is_empty());
        Ok(())
    });
}

#[test]
fn workers_poll_and_await_and_tickets_are_futures() {
    hosts().run(|world| {
        let step = |at| noise(at, 2_000_000);
        if world.rank() == 0 {
            let mut leader = StepLeader::<Bytes, usize>::new(world)?;
            world.barrier()?;
            let tickets = [leader.request(&step(0))?, leader.request(&step(1))?];
            assert!(!tickets[0].is_done());
            world.barrier()?;
            for ticket in tickets {
                assert_eq!(pollster::block_on(ticket)?, Vec::from_iter(1..SIZE));
            }
            world.barrier()?;
            return Ok(leader.finish()?);
        }
        let mut worker = StepWorker::<Bytes, usize>::new(world)?;
        assert!(worker.try_recv()?.is_pending());
        world.barrier()?;
        world.barrier()?;
        let first = loop {
            // A new future each time, dropped wherever in the step it has got to.
            let mut next = pin!(worker.recv_async());
            match pollster::block_on(poll_fn(|it| Poll::Ready(next.as_mut().poll(it)))) {
                Poll::Ready(step) => break step?,
                Poll::Pending => std::thread::sleep(Duration::from_millis(1)),
            }
        };
        assert!(first == Some(step(0)));
        worker.reply(&world.rank())?;
        assert!(pollster::block_on(worker.recv_async())? == Some(step(1)));
        assert!(worker.try_recv()?.is_pending() && worker.is_reply_due());
        worker.reply(&world.rank())?;
        world.barrier()?;
        while worker.try_recv()? != Poll::Ready(None) {
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    });
}

#[test]
fn a_step_arrives_although_its_leader_exits_without_finishing() {
    hosts().expendable(0).run(|world| {
        let large = noise(0, 6 << 20);
        if world.rank() == 0 {
            StepLeader::<Bytes>::new(world)?.send(&large)?;
            std::process::exit(0);
        }
        let mut worker = StepWorker::<Bytes>::new(world)?;
        std::thread::sleep(Duration::from_millis(100 * world.rank() as u64));
        assert!(worker.recv()? == Some(large));
        Ok(())
    });
}

#[test]
fn a_reply_arrives_although_its_worker_exits() {
    Ranks::new(2).expendable(1).run(|world| {
        let large = noise(0, 6 << 20);
        if world.rank() == 1 {
            let mut worker = StepWorker::<(), Bytes>::new(world)?;
            worker.recv().and_then(|_| worker.reply(&large))?;
            std::process::exit(0);
        }
        let mut leader = StepLeader::<(), Bytes>::new(world)?;
        let ticket = leader.request(&())?;
        std::thread::sleep(Duration::from_millis(500));
        assert!(ticket.wait()? == [large]);
        Ok(())
    });
}

#[test]
fn every_worker_and_an_idle_leader_name_a_rank_that_dies_or_drops_its_end() {
    for (victim, dies) in [(3, true), (8, true), (3, false)] {
        hosts().expendable(victim).run(|world| {
            let (report, reports) = mpsc::channel();
            let error = if world.rank() == 0 {
                let mut leader = StepLeader::<()>::new(world)?;
                leader.on_failure(move |error| report.send(error).unwrap())?;
                leader.request(&())?.wait()?;
                world.job().store().set("idle", b"")?;
                reports.recv_timeout(LONG)?
            } else {
                let mut worker = StepWorker::<()>::new(world)?;
                worker.recv().and_then(|_| worker.reply(&()))?;
                if world.rank() == victim {
                    world.job().store().get("idle", LONG)?;
                    if dies {
                        kill_process(getpid(), Signal::KILL)?;
                    }
                    return Ok(());
                }
                worker.recv().unwrap_err()
            };
            assert_eq!(
                (error.kind(), error.peer()),
                (ErrorKind::PeerLost, Some(victim)),
                "{error}"
            );
            Ok(())
        });
    }
}

#[test]
fn a_ticket_does_not_keep_workers_waiting_for_a_leader_that_is_dropped() {
    dist_test::ranks(2, |world| {
        if world.rank() == 0 {
            let mut leader = StepLeader::<u8>::new(world)?;
            let ticket = leader.request(&1)?;
            world.barrier()?;
            drop(leader);
            world.barrier()?;
            assert_says(&ticket.wait().unwrap_err(), &["rank 0", "without `finish`"]);
            return Ok(());
        }
        let mut worker = StepWorker::<u8>::new(world)?;
        worker.recv()?;
        world.barrier()?;
        assert_says(&worker.recv().unwrap_err(), &["rank 0", "without `finish`"]);
        Ok(world.barrier()?)
    });
}

#[test]
fn replies_are_taken_once_and_those_of_dropped_tickets_do_not_pile_up() {
    dist_test::ranks(2, |world| {
        if world.rank() == 0 {
            let mut leader = StepLeader::<u32, (u32, Bytes)>::new(world)?;
            let first = leader.request(&0)?;
            (1..300).try_for_each(|step| leader.request(&step).map(drop))?;
            let last = leader.request(&300)?;
            let record = serde_json::to_string(&world.flight_record())?;
            assert!((230..300).any(|tag| record.contains(&format!("tag {tag})"))), "{record}");
            assert_eq!((leader.collect()?[0].0, first.wait()?[0].0), (300, 0));
            assert_says(&last.wait().unwrap_err(), &["taken already"]);
            return Ok(leader.finish()?);
        }
        let (mut worker, large) =
            (StepWorker::<u32, (u32, Bytes)>::new(world)?, noise(0, 1_100_000));
        while let Some(step) = worker.recv()? {
            worker.reply(&(step, large.clone()))?;
        }
        Ok(())
    });
}

#[test]
fn a_dropped_ticket_of_a_worker_that_polls_and_never_replies_holds_up_nothing() {
    dist_test::ranks(3, |world| {
        if world.rank() == 0 {
            let mut leader = StepLeader::<()>::new(world)?;
            leader.request_from(&(), &[1])?;
            (0..200).try_for_each(|_| leader.request_from(&(), &[2])?.wait().map(drop))?;
            world.send(&[0_u8], 1, 0)?;
            let last = leader.request_from(&(), &[1])?;
            leader.finish()?;
            assert_says(&last.wait().unwrap_err(), &["rank 1", "without replying"]);
            return Ok(());
        }
        let mut worker = StepWorker::<()>::new(world)?;
        if world.rank() == 1 {
            world.recv(&mut [0_u8], 0, 0)?;
            while worker.try_recv()? != Poll::Ready(None) {
                std::thread::yield_now();
            }
        }
        while worker.recv()?.is_some() {
            worker.reply(&())?;
        }
        Ok(())
    });
}
