use dist_core::{ErrorKind, ReduceOp};
use dist_nccl::{output, wait};

use crate::rig::{Bench, SHORT, assert_says, eventually, failure_of, ranks};
use crate::suite::cuda;

#[test]
fn captured_calls_replay_and_capturing_allocates_and_queries_nothing() {
    for deterministic in [false, true] {
        ranks(3).options(|_, options| options.deterministic = deterministic).run(|group| {
            let mut bench = Bench::without_events(group)?;
            // A call that the watchdog is still asking about when the capture begins.
            bench.gpu.inject("kernels hang");
            bench.enqueue_sum(group)?;
            let gpu = bench.gpu;
            let asked = gpu.calls("cuEventQuery");
            let graph = bench.capture(|bench| {
                eventually(|| gpu.calls("cuEventQuery") > asked + 1);
                let taken = || ["cuMemAlloc_v2", "cuEventCreate"].map(|it| gpu.calls(it));
                let before = taken();
                bench.enqueue_sum(group)?;
                // A tick that had begun may still ask once.
                let asked = gpu.calls("cuEventQuery") + 1;
                std::thread::sleep(SHORT);
                bench.enqueue_sum(group)?;
                assert!(gpu.calls("cuEventQuery") <= asked);
                assert_eq!(taken(), before);
                Ok(())
            })?;
            gpu.heal();
            assert_eq!(bench.result(group)?, 6.0);
            for expected in [6.0 * 9.0, 6.0 * 81.0] {
                cuda(graph.launch())?;
                assert_eq!(bench.result(group)?, expected);
            }
            assert_eq!(bench.sum(group)?, 6.0 * 243.0);
            Ok(())
        });
    }
}

#[test]
fn a_deterministic_call_on_a_new_stream_is_captured_without_waiting_for_the_old_one() {
    ranks(2).options(|_, options| options.deterministic = true).run(|group| {
        let (mut warm_up, mut bench) =
            (Bench::without_events(group)?, Bench::without_events(group)?);
        warm_up.sum(group)?;
        let earlier = warm_up.capture(|bench| bench.enqueue_sum(group))?;
        let graph = bench.capture(|bench| bench.enqueue_sum(group))?;
        cuda(graph.launch())?;
        assert_eq!(bench.result(group)?, 3.0);
        drop(earlier);
        Ok(())
    });
}

#[test]
fn a_call_before_a_capture_keeps_its_deadline() {
    ranks(2).run(|group| {
        let mut bench = Bench::without_events(group)?;
        if group.rank() == 0 {
            bench.enqueue_sum(&group.with_timeout(3 * SHORT))?;
            let _graph = bench.capture(|bench| {
                // On a slow machine the deadline has passed already.
                let _ =
                    group.all_reduce(&mut output(&mut bench.data, &bench.stream)?, ReduceOp::Min);
                Ok(())
            })?;
        }
        assert_says(&failure_of(group), &["all_reduce #1"]);
        Ok(())
    });
}

#[test]
fn waiting_gives_a_replay_a_deadline_and_later_replays_do_not_hang() {
    ranks(3).run(|group| {
        let mut bench = Bench::without_events(group)?;
        let graph = bench.capture(|bench| bench.enqueue_sum(group))?;
        let _ = group.barrier();
        if group.rank() == 0 {
            cuda(graph.launch())?;
            let error = wait(&group.with_timeout(SHORT), &bench.stream).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Timeout);
        }
        assert_says(&failure_of(group), &["rank 0", "its stream did not finish within 300ms"]);
        eventually(|| bench.gpu.calls("ncclCommAbort") == 1);
        cuda(graph.launch())?;
        cuda(bench.stream.synchronize())?;
        assert!(wait(group, &bench.stream).is_err());
        Ok(())
    });
}

#[test]
fn a_collective_that_only_one_rank_captures_gives_no_result() {
    ranks(2).run(|group| {
        let (mut bench, group) = (Bench::without_events(group)?, &group.with_timeout(SHORT));
        let outcome = match group.rank() {
            0 => cuda(bench.capture(|bench| bench.enqueue_sum(group).or(Ok(())))?.launch()),
            _ => bench.enqueue_sum(group),
        };
        outcome.and_then(|()| bench.result(group)).unwrap_err();
        Ok(())
    });
}
