//! How long a cache line takes to cross cores. On a virtual machine this changes within a run.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// One way, in nanoseconds, between the first two allowed CPUs; `None` if there is only one.
pub(super) fn cache_line_nanos() -> Option<f64> {
    const HOPS: u32 = 100_000;
    let allowed = sched_getaffinity(None).ok()?;
    let mut cpus = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu));
    let (cpus, ball) = ([cpus.next()?, cpus.next()?], AtomicU32::new(0));
    let play = |side: u32| {
        let mut own = CpuSet::new();
        own.set(cpus[side as usize]);
        let _ = sched_setaffinity(None, &own);
        let mut started = Instant::now();
        for hop in (side..HOPS).step_by(2) {
            while ball.load(Ordering::Acquire) != hop {
                std::hint::spin_loop();
            }
            if hop == 2 {
                started = Instant::now();
            }
            ball.store(hop + 1, Ordering::Release);
        }
        started.elapsed()
    };
    let elapsed: Duration = std::thread::scope(|threads| {
        threads.spawn(|| play(1));
        threads.spawn(|| play(0)).join().ok()
    })?;
    Some(elapsed.as_nanos() as f64 / f64::from(HOPS))
}
