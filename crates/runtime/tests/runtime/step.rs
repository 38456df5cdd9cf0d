//! The step queue between real processes.

use std::sync::mpsc::{self, RecvTimeoutError::Disconnected};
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
                    if step % 3 == 0 {
                        leader.send(&text)
                    } else {
                        leader.request(&text).map(drop)
                    }?;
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

#[test]
fn only_the_workers_that_are_asked_reply() {
    dist_test::ranks(4, |world| {
        let choices: [&[usize]; 3] = [&[3, 1], &[], &[2]];
        // Over one frame, so that the two kinds of message each take two rounds.
        let step = "x".repeat(2000);
        if world.rank() == 0 {
            let mut leader = StepLeader::<String, usize>::new(world)?;
            for wrong in [&[0][..], &[4], &[2, 2]] {
                assert_says(&leader.request_from(&step, wrong).unwrap_err(), &["from 1 to 3"]);
            }
            for (ranks, replies) in choices.into_iter().zip([&[1, 3][..], &[], &[2]]) {
                leader.request_from(&step, ranks)?;
                assert_eq!(leader.collect()?, replies);
            }
            return Ok(leader.finish()?);
        }
        let mut worker = StepWorker::<String, usize>::new(world)?;
        for ranks in choices {
            assert_eq!(worker.recv()?.as_ref(), Some(&step));
            assert_eq!(worker.is_reply_due(), ranks.contains(&world.rank()));
            worker.reply(&world.rank())?;
        }
        assert_eq!(worker.recv()?, None);
        Ok(())
    });
}

#[test]
fn an_idle_leader_is_told_of_a_killed_worker() {
    for ranks in layouts() {
        ranks.expendable(2).run(|world| {
            if world.rank() == 0 {
                let (report, reports) = mpsc::channel();
                let mut leader = StepLeader::<()>::new(world)?;
                leader.on_failure(move |error| report.send(error).unwrap())?;
                assert!(reports.recv_timeout(Duration::from_millis(200)).is_err());
                world.job().store().set("idle", b"")?;
                let error = reports.recv_timeout(Duration::from_secs(20))?;
                assert_eq!((error.kind(), error.peer()), (ErrorKind::PeerLost, Some(2)), "{error}");
                return Ok(());
            }
            let mut worker = StepWorker::<()>::new(world)?;
            if world.rank() == 2 {
                world.job().store().get("idle", Duration::from_secs(20))?;
                kill_process(getpid(), Signal::KILL)?;
            }
            assert_eq!(worker.recv().unwrap_err().peer(), Some(2));
            Ok(())
        });
    }
}

#[test]
fn a_watched_leader_still_leaves_when_dropped_and_an_abort_gives_its_reason() {
    dist_test::ranks(2, |world| {
        if world.rank() == 1 {
            for words in ["dropped the group", "out of cache"] {
                let mut worker = StepWorker::<()>::new(world)?;
                world.barrier()?;
                assert_says(&worker.recv().unwrap_err(), &["rank 0", words]);
            }
            return Ok(());
        }
        for aborts in [false, true] {
            let (report, reports) = mpsc::channel();
            let mut leader = StepLeader::<()>::new(world)?;
            leader.on_failure(move |error| report.send(error.kind()).unwrap())?;
            world.barrier()?;
            let _kept = aborts.then_some(leader).inspect(|leader| leader.abort("out of cache"));
            let expected = if aborts { Ok(ErrorKind::Aborted) } else { Err(Disconnected) };
            assert_eq!(reports.recv_timeout(Duration::from_secs(20)), expected);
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
