//! The cores under a benchmark: how far apart they are, and other load on them.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::{Duration, Instant};

#[cfg(target_os = "linux")]
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

#[cfg(target_os = "linux")]
pub(super) fn allowed_cpus() -> impl Iterator<Item = usize> {
    let allowed = sched_getaffinity(None).unwrap_or_default();
    (0..CpuSet::MAX_CPU).filter(move |&cpu| allowed.is_set(cpu))
}

#[cfg(target_os = "linux")]
fn pin_thread(cpu: usize) {
    let mut own = CpuSet::new();
    own.set(cpu);
    let _ = sched_setaffinity(None, &own);
}

#[cfg(not(target_os = "linux"))]
pub(super) fn allowed_cpus() -> impl Iterator<Item = usize> {
    0..std::thread::available_parallelism().map_or(1, usize::from)
}

#[cfg(not(target_os = "linux"))]
fn pin_thread(_: usize) {}

/// Runs `work`, and if `busy`, spins on every core meanwhile.
pub(super) fn kept_busy<T>(busy: bool, work: impl FnOnce() -> T) -> T {
    let is_over = &AtomicBool::new(false);
    std::thread::scope(|threads| {
        for cpu in allowed_cpus().filter(|_| busy) {
            threads.spawn(move || {
                pin_thread(cpu);
                while !is_over.load(Ordering::Relaxed) {}
            });
        }
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        is_over.store(true, Ordering::Relaxed);
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// A cache line's time, in nanoseconds, from the first allowed CPU to the second, if there are two.
/// On a virtual machine this changes within a run.
pub(super) fn cache_line_nanos() -> Option<f64> {
    const HOPS: u32 = 100_000;
    let mut cpus = allowed_cpus();
    let (cpus, ball) = ([cpus.next()?, cpus.next()?], AtomicU32::new(0));
    let play = |side: u32| {
        pin_thread(cpus[side as usize]);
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
