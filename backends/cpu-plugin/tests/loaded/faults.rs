//! Faults on a backend that can only block, so that core queues its calls and forms its groups.

use std::sync::{Barrier, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use dist_core::ErrorKind::{Aborted, InvalidArgument, Mismatch, PeerLost, Timeout};
use dist_core::ReduceOp::Sum;
use dist_core::{Call, Error, ErrorKind, Group, Result};
use dist_runtime::{StepLeader, StepWorker};

use crate::{loaded, ranks};

const MOMENT: Duration = Duration::from_millis(200);
/// How long an error that needs no deadline may take on a loaded machine.
const PROMPT: Duration = Duration::from_secs(20);

fn on_three_ranks(body: impl Fn(&Group) -> Result<()> + Send + Sync + 'static) {
    // A failure would also end the connecting of a rank that is late.
    let connected = Barrier::new(3);
    ranks(loaded(), 2).deadline(2 * PROMPT).run(move |world| {
        connected.wait();
        body(world)
    });
}

fn add(group: &Group, value: u64, is_wrong: bool) -> Result<u64> {
    let mut total = vec![0; 1 + usize::from(is_wrong)];
    group.all_reduce_into(&[value], &mut total, Sum).map(|()| total[0])
}

/// Waits, in no call, for news that `group` has failed.
fn await_failure(group: &Group) -> Result<()> {
    while group.failure().is_none() {
        thread::sleep(Duration::from_millis(1));
    }
    group.failure().map_or(Ok(()), Err)
}

#[track_caller]
fn assert_fails<T>(outcome: Result<T>, kind: ErrorKind, words: &[&str]) -> Error {
    let Err(error) = outcome else { panic!("it succeeded, but must fail with {words:?}") };
    assert_eq!(error.kind(), kind, "{error}");
    assert!(words.iter().all(|word| error.to_string().contains(word)), "no {words:?} in: {error}");
    error
}

#[test]
fn children_with_one_name_under_two_parents_stay_apart() {
    on_three_ranks(|world| {
        let all = [0, 1, 2];
        let parents = [world.subgroup("draft", &all)?, world.subgroup("target", &all)?];
        let form = |which: usize, value| {
            thread::sleep(if which == world.rank() % 2 { Duration::ZERO } else { MOMENT });
            add(&parents[which].subgroup("tp", &all)?, value, false)
        };
        let totals = thread::scope(|threads| {
            let other = threads.spawn(|| form(1, 100));
            [form(0, 1), other.join().unwrap()]
        });
        assert_eq!(totals, [Ok(3), Ok(300)]);
        Ok(())
    });
}

#[test]
fn members_listed_in_different_orders_form_no_group() {
    on_three_ranks(|world| {
        let list = if world.rank() == 2 { [1, 0, 2] } else { [0, 1, 2] };
        let words = ["order of the members", "[1, 0, 2]"];
        assert_eq!(assert_fails(world.subgroup("tp", &list), Mismatch, &words).peer(), Some(2));
        world.barrier()
    });
}

#[test]
fn a_collective_refused_on_one_rank_shifts_nothing_and_on_all_harms_nothing() {
    for is_started in [false, true] {
        on_three_ranks(move |world| {
            let next = |value: u64| match is_started {
                true => {
                    world.start([value], |it| Call::all_reduce(it, Sum))?.wait().map(|it| it[0])
                }
                false => add(world, value, false),
            };
            assert_fails(add(world, 1, true), InvalidArgument, &["refused"]);
            assert_eq!(next(7)?, 21);
            let words = ["rank 2: all_reduce #", "refused"];
            match world.rank() {
                2 => assert_fails(add(world, 100, true), InvalidArgument, &["refused"]),
                _ => assert_fails(next(100), Mismatch, &words),
            };
            assert_eq!(assert_fails(next(200), Mismatch, &words).peer(), Some(2));
            Ok(())
        });
    }
}

#[test]
fn two_threads_in_collectives_end_the_group_and_the_others_hear_who_said_so() {
    on_three_ranks(|world| {
        let one = (line!(), || world.barrier());
        let another = (line!(), || world.all_reduce(&mut [100_u64], Sum));
        let sites = [one.0, another.0].map(|line| format!("faults.rs:{line}:"));
        let check =
            |outcome| assert_fails(outcome, Mismatch, &["two threads", &sites[0], &sites[1]]);
        if world.rank() != 1 {
            assert_eq!(check(await_failure(world)).reporter(), Some(1));
            return Ok(());
        }
        thread::scope(|threads| {
            threads.spawn(|| check(one.1()));
            check(another.1());
        });
        Ok(())
    });
}

struct PanicsInDrop([u64; 1]);

impl Drop for PanicsInDrop {
    fn drop(&mut self) {
        std::panic::resume_unwind(Box::new(()));
    }
}

#[test]
fn a_buffer_that_panics_when_its_dropped_call_ends_stops_no_later_call() {
    on_three_ranks(|world| {
        // More of them than there are threads for collectives.
        for _ in 0..4 {
            if world.rank() == 0 {
                drop(world.start(PanicsInDrop([1]), |it| Call::all_reduce(&mut it.0, Sum))?);
                world.send(&[0_u8], 1, 0)?;
            } else {
                (world.rank() == 1).then(|| world.recv(&mut [0_u8], 0, 0)).transpose()?;
                world.all_reduce(&mut [1_u64], Sum)?;
            }
        }
        assert_eq!(world.start([1_u64], |it| Call::all_reduce(it, Sum))?.wait()?, [3]);
        Ok(())
    });
}

#[test]
fn a_deadline_counts_while_its_call_waits_behind_another() {
    for is_started in [false, true] {
        on_three_ranks(move |world| {
            world.subgroup("all here", &[0, 1, 2])?;
            let outcome = if world.rank() == 0 {
                let _ahead = world.start([0_u32], |it| Call::all_reduce(it, Sum))?;
                let (hurried, started) = (world.with_timeout(MOMENT), Instant::now());
                let outcome = match is_started {
                    true => hurried.start((), |()| Call::barrier())?.wait(),
                    false => hurried.barrier(),
                };
                assert!((MOMENT..PROMPT).contains(&started.elapsed()));
                outcome
            } else {
                await_failure(world)
            };
            assert_fails(outcome, Timeout, &["200ms in the queue", "waiting in all_reduce #1"]);
            Ok(())
        });
    }
}

#[test]
fn a_dropped_receive_ends_the_group_by_name() {
    on_three_ranks(|world| {
        if world.rank() == 1 {
            drop(world.start([0_u8], |it| Call::recv(it, 0, 0))?);
        }
        let words = ["rank 1 dropped a pending receive", "the cpu backend cannot cancel"];
        assert_eq!(assert_fails(await_failure(world), Aborted, &words).peer(), Some(1));
        Ok(())
    });
}

#[test]
fn a_step_worker_that_leaves_is_reported() {
    on_three_ranks(|world| {
        if world.rank() == 0 {
            let (mut leader, (tell, told)) = (StepLeader::<u32>::new(world)?, mpsc::channel());
            leader.on_failure(move |error| drop(tell.send(error)))?;
            leader.send(&7)?;
            let error =
                assert_fails(Err::<(), _>(told.recv_timeout(PROMPT).unwrap()), PeerLost, &[]);
            assert_eq!(error.peer(), Some(1));
            assert_fails(leader.send(&8), PeerLost, &["rank 1"]);
        } else {
            let mut worker = StepWorker::<u32>::new(world)?;
            assert_eq!(worker.recv()?, Some(7));
            match world.rank() {
                1 => world.recv(&mut [0_u8], 2, 0)?,
                _ => {
                    world.send(&[0_u8], 1, 0)?;
                    assert_fails(worker.recv(), PeerLost, &["rank 1"]);
                }
            }
        }
        world.barrier()
    });
}

/// With next to no credit every send waits for its receive, as any may in a plugin.
#[test]
fn requests_in_flight_do_not_deadlock_with_replies_that_wait_to_be_received() {
    let ranks = dist_test::Ranks::new(3).env("DIST_BACKEND", crate::file());
    ranks.env("DIST_CPU_STASH_BYTES", "4096").run(|world| {
        if world.rank() > 0 {
            let mut worker = StepWorker::<Vec<u32>, Vec<u32>>::new(world)?;
            while let Some(step) = worker.recv()? {
                worker.reply(&step)?;
                if step[0] == 8 {
                    world.barrier()?;
                }
            }
            return Ok(());
        }
        let mut leader = StepLeader::<Vec<u32>, Vec<u32>>::new(world)?;
        let tickets = (0..8).map(|step| leader.request(&vec![step; 300_000]));
        let tickets = tickets.collect::<Result<Vec<_>>>()?;
        leader.request(&vec![8; 300_000])?;
        world.barrier()?;
        for (step, ticket) in (0..8).zip(tickets).rev() {
            assert!(ticket.wait()? == [vec![step; 300_000], vec![step; 300_000]]);
        }
        Ok(leader.finish()?)
    });
}

/// The plugin has its own copy of every static, those that notice a fork too.
#[test]
#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
fn a_forked_childs_calls_are_refused_and_its_copies_are_inert() {
    dist_test::Ranks::new(2).env("DIST_BACKEND", crate::file()).run_bare(|rank| {
        let (world, mut status) = (dist_runtime::init()?, -1);
        let pending = world.start([0_u8], |it| Call::recv(it, 1 - rank, 0))?;
        // SAFETY: glibc's allocator works in the child, which runs only what is under test.
        let child = unsafe { libc::fork() };
        if child == 0 {
            // SAFETY: it only ends this process if it hangs.
            unsafe { libc::alarm(PROMPT.as_secs() as u32) };
            let outcomes =
                [world.barrier(), world.send(&[9_u8], 1 - rank, 0), pending.wait().map(drop)];
            world.abort("the child");
            drop(world);
            let kinds = outcomes.map(|it| it.map_err(|error| error.kind()));
            std::process::exit(i32::from(kinds != [Err(InvalidArgument); 3]));
        }
        // SAFETY: `status` is valid.
        unsafe { libc::waitpid(child, &mut status, 0) };
        assert_eq!((status, add(&world, 1, false)?), (0, 2));
        world.send(&[rank as u8], 1 - rank, 0)?;
        assert_eq!(pending.wait()?, [1 - rank as u8]);
        Ok(())
    });
}

#[test]
fn a_blocking_batch_sends_although_its_receive_waits_behind_a_started_one() {
    on_three_ranks(|world| {
        if world.rank() == 1 {
            world.recv(&mut [0_u8], 0, 2)?;
            [1_u8, 2].iter().try_for_each(|&value| world.send(&[value], 0, 1))?;
        } else if world.rank() == 0 {
            let (first, mut second) = (world.start([0_u8], |it| Call::recv(it, 1, 1))?, [0_u8]);
            world.batch(&mut [Call::recv(&mut second, 1, 1), Call::send(&[0_u8], 1, 2)])?;
            assert_eq!([first.wait()?, second], [[1], [2]]);
        }
        world.barrier()
    });
}

#[test]
fn a_rank_may_start_any_number_of_collectives_ahead_of_the_others() {
    on_three_ranks(|world| {
        if world.rank() > 0 {
            world.recv(&mut [0_u8], 0, 0)?;
        }
        let start = |number| world.start([number], |it| Call::all_reduce(it, Sum));
        let pending: Vec<_> = (0..1500_u64).map(start).collect::<Result<_>>()?;
        if world.rank() == 0 {
            (1..3).try_for_each(|rank| world.send(&[0_u8], rank, 0))?;
        }
        for (number, pending) in (0..).zip(pending) {
            assert_eq!(pending.wait()?, [3 * number]);
        }
        Ok(())
    });
}
