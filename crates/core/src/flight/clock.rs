//! The clock of the flight recorder: the processor's counter, which is cheaper to read than
//! `Instant`. Its rate is worked out only when a record is taken, from the time that has passed.
#![allow(unsafe_code)]

use std::time::{Duration, Instant, SystemTime};

#[inline(always)]
pub(super) fn ticks() -> u64 {
    // SAFETY: every x86-64 has this instruction, which touches no memory.
    #[cfg(target_arch = "x86_64")]
    return unsafe { std::arch::x86_64::_rdtsc() };
    // SAFETY: Linux and macOS let programs read this register.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        let count: u64;
        std::arch::asm!("mrs {}, cntvct_el0", out(reg) count, options(nomem, nostack));
        count
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    unix_nanos()
}

fn unix_nanos() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64
}

/// One moment, on all clocks.
#[derive(Clone, Copy, Debug)]
pub(super) struct Moment {
    pub(super) ticks: u64,
    instant: Instant,
    pub(super) unix_nanos: u64,
}

impl Moment {
    /// The best of a few readings, since the thread can lose its core within one.
    pub(super) fn now() -> Self {
        let read = || {
            let moment = Self { ticks: ticks(), instant: Instant::now(), unix_nanos: unix_nanos() };
            (ticks().wrapping_sub(moment.ticks), moment)
        };
        [read(), read(), read()].into_iter().min_by_key(|it| it.0).expect("there are three").1
    }
}

/// Turns ticks since an `origin` into times.
pub(super) struct Clock {
    pub(super) now: Moment,
    nanos_per_tick: f64,
}

impl Clock {
    pub(super) fn since(origin: Moment) -> Self {
        let now = Moment::now();
        let ticks = now.ticks.saturating_sub(origin.ticks).max(1);
        Self {
            now,
            nanos_per_tick: (now.instant - origin.instant).as_nanos() as f64 / ticks as f64,
        }
    }

    pub(super) fn age(&self, ticks: u64) -> Duration {
        let nanos = self.now.ticks.saturating_sub(ticks) as f64 * self.nanos_per_tick;
        Duration::from_nanos(nanos as u64)
    }

    pub(super) fn unix_nanos(&self, ticks: u64) -> u64 {
        let ahead = ticks.wrapping_sub(self.now.ticks) as i64 as f64 * self.nanos_per_tick;
        self.now.unix_nanos.saturating_add_signed(ahead as i64)
    }
}
