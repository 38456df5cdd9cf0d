use dist_core::{Group, Result};

use crate::rig::{Bench, SHORT, ranks};
use crate::suite::{cuda, delay};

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
