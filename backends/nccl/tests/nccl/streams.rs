use std::sync::Barrier;

use dist_core::{Group, Result};
use dist_nccl::{input, output};

use crate::rig::{Bench, SHORT, ranks};
use crate::scenarios::{delay, one_sided_batches};
use crate::suite::cuda;

fn on_this_threads_stream(group: &Group) -> Result<Bench> {
    let bench = Bench::without_events(group)?;
    cuda(bench.stream.synchronize())?;
    Ok(Bench { stream: bench.stream.context().per_thread_stream(), ..bench })
}

#[test]
fn a_call_on_the_per_thread_stream_comes_between_the_work_before_and_after_it() {
    for deterministic in [false, true] {
        ranks(2).options(|_, options| options.deterministic = deterministic).run(|group| {
            let mut bench = on_this_threads_stream(group)?;
            // Rank 0's input is late, and so is rank 1's result.
            if group.rank() == 0 {
                delay(&bench.stream, SHORT)?;
                cuda(bench.stream.memcpy_htod(&[10.0; 4], &mut bench.data))?;
            }
            assert_eq!(bench.sum(group)?, 12.0);
            let elsewhere = || on_this_threads_stream(group)?.sum(group);
            assert_eq!(std::thread::scope(|scope| scope.spawn(elsewhere).join().unwrap())?, 3.0);
            Ok(())
        });
    }
}

#[test]
fn the_per_thread_stream_is_captured_while_another_threads_call_runs_at_once() {
    for deterministic in [false, true] {
        ranks(2).options(|_, options| options.deterministic = deterministic).run(|group| {
            let mut bench = on_this_threads_stream(group)?;
            let mut other = on_this_threads_stream(group)?;
            let graph = bench.capture(|bench| {
                bench.enqueue_sum(group)?;
                let elsewhere = || other.enqueue_sum(group);
                std::thread::scope(|scope| scope.spawn(elsewhere).join().unwrap())?;
                bench.enqueue_sum(group)
            })?;
            cuda(bench.stream.context().synchronize())?;
            assert_eq!(other.result(group)?, 3.0);
            for expected in [6.0, 24.0] {
                cuda(graph.launch())?;
                assert_eq!(bench.result(group)?, expected);
            }
            assert_eq!((bench.sum(group)?, other.result(group)?), (48.0, 3.0));
            Ok(())
        });
    }
}

#[test]
fn two_groups_on_two_streams_do_not_deadlock_a_gpu_with_room_for_one_kernel() {
    for (captured, per_thread) in [(false, false), (false, true), (true, false), (true, true)] {
        ranks(2).run(move |world| {
            let other = &world.split("other", 0, 0)?;
            let mut second = Bench::without_events(other)?;
            let mut first = match per_thread {
                true => on_this_threads_stream(world)?,
                false => Bench::without_events(world)?,
            };
            first.gpu.inject("kernels fill the GPU");
            let mut both = |first: &mut Bench| {
                cuda(second.stream.join(&first.stream))?;
                // Left to itself, each rank would begin with another group.
                delay([&first.stream, &second.stream][world.rank()], SHORT)?;
                first.enqueue_sum(world)?;
                second.enqueue_sum(other)?;
                cuda(first.stream.join(&second.stream))
            };
            match captured {
                true => cuda(first.capture(both)?.launch())?,
                false => both(&mut first)?,
            }
            assert_eq!((first.result(world)?, second.result(other)?), (3.0, 3.0));
            Ok(())
        });
    }
}

#[test]
fn threads_with_a_group_each_may_come_in_any_order() {
    ranks(2).run(|world| {
        let (other, turn) = (&world.split("other", 0, 0)?, &Barrier::new(2));
        let sum = |group: &Group, is_first: bool| {
            let mut bench = Bench::new(group)?;
            let enqueued = is_first.then(|| bench.enqueue_sum(group));
            turn.wait();
            enqueued.unwrap_or_else(|| bench.enqueue_sum(group))?;
            bench.result(group)
        };
        std::thread::scope(|scope| {
            let theirs = scope.spawn(|| sum(other, world.rank() == 1));
            assert_eq!((sum(world, world.rank() == 0)?, theirs.join().unwrap()?), (3.0, 3.0));
            Ok(())
        })
    });
}

/// Each rank's receive would hold up the send that the other's waits for.
/// As in a pipeline that posts the receive of a gradient before it sends the activation.
#[test]
fn a_receive_that_is_posted_early_holds_up_no_other_group() {
    let received = ranks(2).run(|world| {
        let groups = [world, &world.split("other", 0, 0)?];
        groups.into_iter().try_for_each(one_sided_batches)?;
        let (mut to, from, peer) = (Bench::new(world)?, Bench::new(world)?, 1 - world.rank());
        groups[world.rank()].recv(&mut output(&mut to.data, &to.stream)?, peer, 0)?;
        groups[peer].send(&input(&from.data, &from.stream)?, peer, 0)?;
        from.result(groups[peer]).and(to.result(groups[world.rank()]))
    });
    assert_eq!(received, [2.0, 1.0]);
}

#[test]
fn collectives_overlap_if_the_user_leaves_their_order_to_nccl() {
    dist_test::Ranks::new(1).env("NCCL_LAUNCH_ORDER_IMPLICIT", "0").run_bare(|_| {
        ranks(2).run(|world| {
            let groups = [world, &world.split("other", 0, 0)?];
            let mut benches = [Bench::new(world)?, Bench::new(world)?];
            (0..2).try_for_each(|it| benches[it].sum(groups[it]).map(drop))?;
            for it in [world.rank(), 1 - world.rank()] {
                benches[it].enqueue_sum(groups[it])?;
            }
            assert_eq!([0, 1].map(|it| benches[it].result(groups[it])), [Ok(6.0), Ok(6.0)]);
            Ok(())
        });
        Ok(())
    });
}
