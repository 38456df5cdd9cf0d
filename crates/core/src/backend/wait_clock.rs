//! Adding up the time that a group's threads wait, the waits in progress included.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// The low bits count the waits in progress.
const COUNT_BITS: u32 = 12;
/// The others count time in units of 64 ns, which lasts for four years.
const UNIT_BITS: u32 = 6;

/// What a backend's [`waited`](super::Communicator::waited) can return. Times are nanoseconds on
/// any one steady clock.
#[derive(Debug, Default)]
pub struct WaitClock(AtomicU64);

impl WaitClock {
    fn edge(time: u64) -> u64 {
        (time >> UNIT_BITS << COUNT_BITS).wrapping_sub(1)
    }

    /// A wait begins.
    #[inline]
    pub fn begin(&self, now: u64) {
        self.0.fetch_sub(Self::edge(now), Relaxed);
    }

    /// A wait ends.
    #[inline]
    pub fn end(&self, now: u64) {
        self.0.fetch_add(Self::edge(now), Relaxed);
    }

    /// The total so far.
    pub fn read(&self, now: impl FnOnce() -> u64) -> Duration {
        let sum = self.0.load(Relaxed);
        let in_progress = sum & ((1 << COUNT_BITS) - 1);
        let ended = sum.wrapping_add(in_progress.wrapping_mul(Self::edge(now())));
        Duration::from_nanos(((ended as i64).max(0) as u64) >> COUNT_BITS << UNIT_BITS)
    }
}
