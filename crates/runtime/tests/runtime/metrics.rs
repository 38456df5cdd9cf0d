//! The groups' figures, as a program's own recorder gets them.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use dist_runtime::{ReduceOp, Result, spawn_threads};
use metrics::{Counter, Gauge, Histogram, Key, KeyName, Metadata, Recorder, SharedString, Unit};

#[derive(Default)]
struct Counters(Mutex<HashMap<Key, Arc<AtomicU64>>>);

impl Counters {
    fn of(&self, name: &'static str, rank: &'static str) -> u64 {
        let key = Key::from_parts(name, &[("rank", rank), ("group", "measured")]);
        self.0.lock().unwrap().get(&key).map_or(0, |it| it.load(Ordering::Relaxed))
    }
}

impl Recorder for Counters {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        Counter::from_arc(self.0.lock().unwrap().entry(key.clone()).or_default().clone())
    }

    fn register_gauge(&self, _: &Key, _: &Metadata<'_>) -> Gauge {
        Gauge::noop()
    }

    fn register_histogram(&self, _: &Key, _: &Metadata<'_>) -> Histogram {
        Histogram::noop()
    }
}

#[test]
fn counters_show_a_wait_in_progress_and_keep_what_dropped_groups_did() -> Result<()> {
    let counters = Arc::new(Counters::default());
    metrics::set_global_recorder(counters.clone()).unwrap();
    spawn_threads(2, |world| {
        for round in 0..3 {
            let (group, began) = (world.subgroup("measured", &[0, 1])?, Instant::now());
            while (round, world.rank()) == (1, 1)
                && counters.of("dist_waited_microseconds_total", "0") < 500_000
            {
                assert!(began.elapsed() < Duration::from_secs(60));
                std::thread::sleep(Duration::from_millis(50));
            }
            group.all_reduce(&mut [1_u32; 5], ReduceOp::Sum)?;
        }
        Result::<()>::Ok(())
    })?;
    for rank in ["0", "1"] {
        assert_eq!(
            ["dist_calls_total", "dist_bytes_total"].map(|name| counters.of(name, rank)),
            [3, 60]
        );
    }
    Ok(())
}
