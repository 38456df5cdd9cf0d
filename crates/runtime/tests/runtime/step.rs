//! The step queue between real processes.

use std::thread::sleep;
use std::time::{Duration, SystemTime};

use dist_runtime::{ErrorKind, ReduceOp, StepLeader, StepWorker, init};
use dist_test::Ranks;
use rustix::process::{Signal, getpid, kill_process};

use crate::assert_says;

/// Three ranks on shared memory, on TCP, and on both.
fn layouts() -> [Ranks; 3] {
    let ranks = Ranks::new(3);
    [
        ranks.clone(),
        ranks.clone().env("DIST_TRANSPORT", "tcp"),
        ranks.env_on(2, "DIST_HOST_NAME", "other"),
    ]
}

#[test]
fn steps_of_every_size_arrive_in_order_and_replies_come_back() {
    let lengths = || (0..3).chain(495..515).chain([3 << 20, 3 << 20, 3 << 20, 7]).enumerate();
    let text =
        |step: usize, length| format!("{step:03}.").repeat(length / 4 + 1)[..length].to_owned();
    for ranks in layouts() {
        ranks.run_bare(|rank| {
            let world = init()?;
            if rank == 0 {
                let mut leader = StepLeader::<String, (usize, String)>::new(&world)?;
                for (step, length) in lengths() {
                    let text = text(step, length);
                    if step % 3 == 0 { leader.send(&text) } else { leader.request(&text) }?;
                    if step % 3 == 1 {
                        assert!(leader.collect()? == [(1, text.clone()), (2, text)]);
                    }
                }
                leader.finish()?;
            } else {
                let mut worker = StepWorker::<String, (usize, String)>::new(&world)?;
                for (step, length) in lengths() {
                    let got = worker.recv()?.unwrap();
                    assert!(got == text(step, length));
                    assert_eq!(worker.is_reply_due(), step % 3 != 0);
                    worker.reply(&(rank, got))?;
                }
                assert_eq!([worker.recv()?, worker.recv()?], [None, None]);
            }
            Ok(())
        });
    }
}

#[test]
fn a_request_leaves_room_for_collectives_and_a_missing_reply_is_named() {
    Ranks::new(3).run_bare(|rank| {
        let world = init()?;
        let sum = |step: u64| {
            let mut total = [step];
            world.all_reduce(&mut total, ReduceOp::Sum).map(|()| total[0])
        };
        if rank == 0 {
            assert_says(&StepWorker::<u64>::new(&world).unwrap_err(), &["rank 0 of world"]);
            let mut leader = StepLeader::<u64, u64>::new(&world)?;
            assert_says(&leader.collect().unwrap_err(), &["no replies are due"]);
            leader.request(&1)?;
            sum(1)?;
            assert_says(&leader.collect().unwrap_err(), &["rank 2", "without replying"]);
            leader.request(&5)?;
            assert_eq!((sum(5)?, leader.collect()?), (15, vec![15, 15]));
            return Ok(leader.finish()?);
        }
        let mut worker = StepWorker::<u64, u64>::new(&world)?;
        while let Some(step) = worker.recv()? {
            let total = sum(step)?;
            if (rank, step) != (2, 1) {
                worker.reply(&total)?;
            }
        }
        Ok(())
    });
}

/// User and system time, in hundredths of a second.
#[cfg(target_os = "linux")]
fn cpu_ticks() -> u64 {
    let stat = std::fs::read_to_string("/proc/self/stat").unwrap();
    let fields = stat.rsplit_once(") ").unwrap().1.split(' ');
    fields.skip(11).take(2).map(|ticks| ticks.parse::<u64>().unwrap()).sum()
}

#[cfg(target_os = "linux")]
#[test]
fn workers_sleep_past_the_deadline_and_notice_a_killed_leader() {
    let [_, _, mixed] = layouts();
    mixed.expendable(0).run_bare(|rank| {
        let world = init()?;
        world.barrier()?;
        let group = world.with_timeout(Duration::from_secs(3));
        if rank == 0 {
            let mut leader = StepLeader::<SystemTime>::new(&group)?;
            sleep(Duration::from_secs(4));
            leader.request(&SystemTime::now())?;
            leader.collect()?;
            return Ok(kill_process(getpid(), Signal::KILL)?);
        }
        let mut worker = StepWorker::<SystemTime>::new(&group)?;
        let before = cpu_ticks();
        let sent = worker.recv()?.unwrap();
        assert!(cpu_ticks() - before <= 4, "a worker used over 1% of a core");
        let error = worker.reply(&()).and_then(|()| worker.recv()).unwrap_err();
        assert_eq!((error.kind(), error.peer()), (ErrorKind::PeerLost, Some(0)), "{error}");
        assert!(sent.elapsed()? < Duration::from_secs(5));
        Ok(())
    });
}

#[test]
fn a_leader_that_is_dropped_or_a_worker_that_dies_is_an_error() {
    for leaver in [0, 2] {
        Ranks::new(3).expendable(2).run_bare(|rank| {
            let world = init()?;
            let error = match rank {
                0 => {
                    let mut leader = StepLeader::<u8>::new(&world)?;
                    leader.request(&1)?;
                    leader.collect().err()
                }
                _ => {
                    let mut worker = StepWorker::<u8>::new(&world)?;
                    worker
                        .recv()
                        .and_then(|_| {
                            if rank == leaver {
                                kill_process(getpid(), Signal::KILL).unwrap();
                            }
                            worker.reply(&())?;
                            worker.recv()
                        })
                        .err()
                }
            };
            assert_eq!(
                error.and_then(|it| it.peer()),
                (rank != 0 || leaver != 0).then_some(leaver)
            );
            Ok(())
        });
    }
}

#[test]
fn a_leader_alone_collects_nothing() {
    let mut leader = StepLeader::<u8, u8>::new(&dist_runtime::Group::solo().unwrap()).unwrap();
    leader.request(&1).unwrap();
    assert!(leader.collect().unwrap().is_empty());
    leader.finish().unwrap();
}
