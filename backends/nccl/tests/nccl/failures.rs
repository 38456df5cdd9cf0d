use std::sync::Barrier;
use std::time::{Duration, Instant};

use dist_core::{Call, ErrorKind, Group, ReduceOp, Result};
use dist_nccl::{input, output, wait};

use crate::rig::{Bench, Gpu, SHORT, assert_says, each_rank, eventually, failure_of, ranks, set};
use crate::scenarios::one_sided_batches;
use crate::suite::{cuda, stream_for};

#[test]
fn an_error_in_the_background_reaches_every_rank_in_nccls_words_and_frees_their_streams() {
    let errors = ranks(3).run(|group| {
        let mut bench = Bench::new(group)?;
        if group.rank() != 1 {
            bench.enqueue_sum(group)?;
        }
        let _ = group.barrier();
        if group.rank() == 1 {
            bench.gpu.inject("the network failed");
        }
        cuda(bench.stream.synchronize())?;
        // The ranks that were woken must know already that their results are garbage.
        assert!(group.rank() == 1 || group.failure().is_some());
        let error = failure_of(group);
        assert_eq!(bench.enqueue_sum(group).unwrap_err().message(), error.message());
        Ok(error)
    });
    for error in errors {
        assert_eq!((error.kind(), error.vendor_code()), (ErrorKind::Backend, Some(6)));
        assert_says(&error, &["rank 1", "the network is down", "the stand-in was told to fail"]);
    }
}

#[test]
fn a_call_that_nccl_rejects_ends_the_group() {
    let errors = ranks(2).run(|group| {
        let mut bench = Bench::new(group)?;
        // A rank that is still connecting would meet the failure there.
        let _ = group.barrier();
        if group.rank() == 0 {
            bench.gpu.inject("calls are rejected");
        }
        Ok(bench.sum(group).unwrap_err())
    });
    for error in errors {
        assert_eq!((error.kind(), error.vendor_code()), (ErrorKind::Backend, Some(4)));
        assert_says(&error, &["rank 0", "invalid argument", "all_reduce #1"]);
    }
}

#[test]
fn a_missed_deadline_names_the_call_and_the_rank_and_aborts_nccl() {
    let errors = ranks(2).run(|group| {
        let mut bench = Bench::new(group)?;
        bench.sum(group)?;
        group.barrier()?;
        if group.rank() == 0 {
            bench.enqueue_sum(&group.with_timeout(SHORT))?;
            cuda(bench.stream.synchronize())?;
        }
        let error = failure_of(group);
        eventually(|| bench.gpu.calls("ncclCommAbort") == 1);
        Ok(error)
    });
    for error in errors {
        assert_eq!((error.kind(), error.peer()), (ErrorKind::Timeout, Some(1)));
        assert_says(&error, &["300ms", "waiting for rank 1 during all_reduce #2"]);
    }
}

#[test]
fn a_receive_that_misses_its_deadline_names_its_peer_by_global_rank() {
    let errors = ranks(3).run(|world| {
        let group = world.subgroup("reversed", &[2, 1, 0])?;
        let mut bench = Bench::new(&group)?;
        one_sided_batches(&group)?;
        world.barrier()?;
        if group.rank() == 1 {
            group.with_timeout(SHORT).recv(&mut output(&mut bench.data, &bench.stream)?, 0, 0)?;
        }
        Ok(failure_of(&group))
    });
    assert!(errors.iter().all(|error| error.peer() == Some(2)), "{errors:?}");
}

#[test]
fn a_hung_kernel_among_many_ranks_says_how_to_find_the_culprit() {
    let errors = ranks(3).run(|group| {
        let mut bench = Bench::new(group)?;
        if group.rank() == 2 {
            bench.gpu.inject("kernels hang");
        }
        let hurried = group.with_timeout(SHORT);
        let _ = bench.enqueue_sum(if group.rank() == 0 { &hurried } else { group });
        Ok(wait(group, &bench.stream).unwrap_err())
    });
    for error in errors {
        assert_says(&error, &["rank 0 did not", "one of ranks 1-2", "NCCL_DEBUG"]);
    }
}

#[test]
fn a_deterministic_call_that_fills_cudas_queue_has_a_deadline() {
    let ranks = ranks(2).options(|_, options| {
        options.deterministic = true;
        set(options, "nccl.staging_bytes", 32);
    });
    ranks.run(|group| {
        let stream = stream_for(group)?;
        one_sided_batches(group)?;
        group.barrier()?;
        if group.rank() == 0 {
            let mut long = cuda(stream.alloc_zeros::<f32>(8000))?;
            let hurried = group.with_timeout(3 * SHORT);
            hurried.all_reduce(&mut output(&mut long, &stream)?, ReduceOp::Sum).unwrap_err();
        }
        assert_says(&failure_of(group), &["waiting for rank 1"]);
        Ok(())
    });
}

#[test]
fn a_pause_within_the_deadline_is_survived() {
    let sums = ranks(2).run(|group| {
        let mut bench = Bench::new(group)?;
        bench.gpu.inject("kernels hang");
        bench.enqueue_sum(&group.with_timeout(Duration::MAX))?;
        std::thread::sleep(SHORT);
        bench.gpu.heal();
        bench.result(group)
    });
    assert_eq!(sums, [3.0; 2]);
}

#[test]
fn a_call_that_nccl_never_enqueues_has_a_deadline() {
    ranks(2).run(|group| {
        let mut bench = Bench::new(group)?;
        bench.gpu.inject("enqueuing hangs");
        let error = bench.enqueue_sum(&group.with_timeout(SHORT)).unwrap_err();
        assert_says(&error, &["did not enqueue the call within 300ms"]);
        assert_eq!(bench.gpu.calls("ncclCommAbort"), 1, "NCCL can still use the stream");
        Ok(())
    });
}

#[test]
fn a_peers_abort_wakes_a_call_that_has_no_deadline() {
    ranks(2).run(|group| {
        let mut bench = Bench::new(group)?;
        group.barrier()?;
        if group.rank() == 1 {
            std::thread::sleep(SHORT);
            group.abort("it is bored");
            return Ok(());
        }
        bench.gpu.inject("enqueuing hangs");
        let error = bench.enqueue_sum(&group.with_timeout(Duration::MAX)).unwrap_err();
        assert_says(&error, &["rank 1 aborted (it is bored)"]);
        Ok(())
    });
}

#[test]
fn a_peer_that_leaves_in_good_order_is_missed_only_by_a_call_that_needs_it() {
    for by_message in [false, true] {
        let errors = ranks(3).run(move |group| {
            let mut bench = Bench::new(group)?;
            bench.sum(group)?;
            let group = group.with_timeout(Duration::MAX);
            match group.rank() {
                2 => return Ok(None),
                0 => group.send(&input(&bench.data, &bench.stream)?, 1, 0)?,
                _ => {
                    std::thread::sleep(SHORT);
                    group.recv(&mut output(&mut bench.data, &bench.stream)?, 0, 0)?;
                }
            }
            wait(&group, &bench.stream)?;
            // Neither goes on until both have seen that all is well.
            let other = 1 - group.rank();
            group.batch(&mut [Call::send(&[0_u8], other, 0), Call::recv(&mut [0_u8], other, 0)])?;
            let _ = match by_message {
                true => group.recv(&mut output(&mut bench.data, &bench.stream)?, 2, 0),
                false => bench.enqueue_sum(&group),
            };
            Ok(wait(&group, &bench.stream).err())
        });
        for error in &errors[..2] {
            let error = error.as_ref().unwrap();
            assert_eq!((error.kind(), error.peer()), (ErrorKind::PeerLost, Some(2)), "{error}");
        }
    }
}

#[test]
fn a_crashed_kernel_becomes_every_ranks_error() {
    let errors = ranks(2).run(|group| {
        let mut bench = Bench::new(group)?;
        // A rank that is still connecting would meet the failure there.
        let _ = group.barrier();
        if group.rank() == 0 {
            bench.gpu.inject("a kernel crashed");
            bench.enqueue_sum(group)?;
        }
        Ok(failure_of(group))
    });
    assert_eq!(errors[1].reporter(), Some(0));
    for error in errors {
        assert_says(&error, &["illegal memory access", "all_reduce #1"]);
    }
}

#[test]
fn dropping_a_group_frees_all_that_it_took() {
    let deterministic = |_, options: &mut dist_core::GroupOptions| options.deterministic = true;
    each_rank(2, deterministic, |group| {
        let group = group.unwrap();
        let gpu = Gpu::of(group.options());
        Bench::new(&group).unwrap().sum(&group).unwrap();
        drop(group);
        eventually(|| gpu.calls("cuEventDestroy_v2") == gpu.calls("cuEventCreate"));
        eventually(|| gpu.calls("cuModuleUnload") == 1);
        assert_eq!(gpu.calls("cuMemFree_v2"), gpu.calls("cuMemAlloc_v2"));
        let teardown = ["ncclCommFinalize", "ncclCommDestroy", "ncclCommAbort"];
        assert_eq!(teardown.map(|function| gpu.calls(function)), [1, 1, 0]);
    });
}

#[test]
fn enqueued_work_outlives_its_group_and_a_peer_that_left() {
    let dropped = Barrier::new(2);
    let sums = each_rank(
        2,
        |_, _| {},
        |group| {
            let group = group.unwrap();
            let mut bench = Bench::new(&group).unwrap();
            if group.rank() == 0 {
                bench.enqueue_sum(&group).unwrap();
                drop(group);
                dropped.wait();
            } else {
                dropped.wait();
                bench.sum(&group).unwrap();
            }
            bench.stream.clone_dtoh(&bench.data).unwrap()
        },
    );
    assert_eq!(sums, [[3.0; 4]; 2]);
}

#[test]
fn dropping_a_group_does_not_wait_for_a_teardown_that_hangs() {
    each_rank(
        2,
        |_, _| {},
        |group| {
            let group = group.unwrap();
            let gpu = Gpu::of(group.options());
            gpu.inject("freeing hangs");
            let started = Instant::now();
            drop(group);
            assert!(started.elapsed() < Duration::from_secs(20));
            eventually(|| gpu.calls("ncclCommDestroy") == 1);
            gpu.heal();
        },
    );
}

#[test]
fn work_that_hangs_after_its_group_is_dropped_still_has_a_deadline() {
    let over = Barrier::new(2);
    each_rank(
        2,
        |_, _| {},
        |group| {
            let group = group.unwrap();
            let mut bench = Bench::new(&group).unwrap();
            if group.rank() == 0 {
                bench.enqueue_sum(&group.with_timeout(SHORT)).unwrap();
                drop(group);
                eventually(|| bench.gpu.calls("ncclCommAbort") == 1);
                bench.stream.synchronize().unwrap();
            }
            over.wait();
        },
    );
}

/// A collective on the device that is refused, by core or by NCCL.
fn refused_call(group: &Group, by_nccl: bool) -> Result<impl FnMut()> {
    let stream = stream_for(group)?;
    let mut integers = cuda(stream.clone_htod(&[1_i32; 4]))?;
    let (op, root) = if by_nccl { (ReduceOp::Avg, 0) } else { (ReduceOp::Sum, 9) };
    Ok(move || {
        let outcome = group.reduce(&mut output(&mut integers, &stream).unwrap(), op, root);
        assert_says(&outcome.unwrap_err(), &["reduce refused"]);
    })
}

#[test]
fn a_collective_refused_on_one_rank_gives_no_sum_and_on_all_harms_nothing() {
    for (by_nccl, meets_on_host) in [(false, false), (false, true), (true, false), (true, true)] {
        ranks(2).run(move |group| {
            let (mut bench, mut be_refused) = (Bench::new(group)?, refused_call(group, by_nccl)?);
            be_refused();
            assert_eq!(bench.sum(group)?, 3.0);
            group.barrier()?;
            if group.rank() == 1 {
                be_refused();
            } else if meets_on_host {
                bench.enqueue_sum(group).and_then(|()| group.barrier()).unwrap_err();
            }
            bench.sum(group).unwrap_err();
            let error = group.failure().unwrap();
            assert_eq!((error.kind(), error.peer()), (ErrorKind::Mismatch, Some(1)), "{error}");
            assert_says(&error, &["rank 1: reduce", "refused"]);
            Ok(())
        });
    }
}

/// Rank 0's first call would meet rank 1's second.
#[test]
fn ranks_that_refuse_different_collectives_get_no_sum() {
    for by_nccl in [false, true] {
        ranks(2).run(move |group| {
            let (mut bench, mut be_refused) = (Bench::new(group)?, refused_call(group, by_nccl)?);
            bench.sum(group)?;
            if group.rank() == 0 {
                // Its comparison can fail before it is enqueued.
                let _ = bench.enqueue_sum(group);
            }
            be_refused();
            let error = bench.sum(&group.with_timeout(10 * SHORT)).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Mismatch, "{error}");
            assert_says(&error, &["refused"]);
            Ok(())
        });
    }
}
