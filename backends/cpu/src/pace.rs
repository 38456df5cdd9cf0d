//! What an endpoint has learnt about how to wait.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// A time or a duration. Just after a context switch, the calls behind `Instant`'s arithmetic would
/// add a twentieth to a small collective.
pub(crate) type Nanos = u64;
pub(crate) const MICROSECOND: Nanos = 1_000;
pub(crate) const MILLISECOND: Nanos = 1_000_000;

/// How long a glance lasts: a few crossings of a cache line between distant cores.
const GLANCE: Duration = Duration::from_micros(2);
/// Looking sooner takes the cache line away from the peer that is about to write it.
const BETWEEN_LOOKS: Duration = Duration::from_nanos(20);
/// A yield this long means that the core went to something that will not give it back soon.
const COSTLY_YIELD: Nanos = 700 * MICROSECOND;
const SHORTEST_BAN: Nanos = 2 * MILLISECOND;
const LONGEST_BAN: Nanos = 500 * MILLISECOND;

/// Not by `rustix`, whose own search for the kernel's clock crashes under valgrind.
#[inline(always)]
#[allow(unsafe_code)]
pub(crate) fn now() -> Nanos {
    // SAFETY: zeroes are a valid time, and the call only writes that.
    let time = unsafe {
        let mut time = std::mem::zeroed::<libc::timespec>();
        libc::clock_gettime(libc::CLOCK_MONOTONIC, &raw mut time);
        time
    };
    time.tv_sec as Nanos * 1_000 * MILLISECOND + time.tv_nsec as Nanos
}

#[derive(Debug)]
pub(crate) struct Pace {
    /// How long a wait spins before it yields.
    pub(crate) spin: Nanos,
    /// How many looks a glance has, and how many pauses come before each.
    looks: u32,
    pauses: u32,
    /// How many times a receive tries a socket before it is posted.
    pub(crate) socket_looks: u32,
    /// Beside unrelated load a yield costs a whole time slice, while a sleeper is woken at once.
    yields_banned_until: AtomicU64,
    last_ban: AtomicU64,
}

impl Pace {
    /// `spin` should be zero where ranks outnumber cores.
    pub(crate) fn new(spin: Duration) -> Self {
        let (yields_banned_until, last_ban) = Default::default();
        let looks = spin.min(GLANCE).div_duration_f32(BETWEEN_LOOKS) as u32;
        let pauses = (BETWEEN_LOOKS.div_duration_f32(time_a_pause()).round() as u32).max(1);
        let (spin, socket_looks) = (spin.as_nanos() as Nanos, looks);
        Self { spin, looks, pauses, socket_looks, yields_banned_until, last_ban }
    }

    /// Spins on `look`, which only reads memory, for as long as a peer in step would need.
    /// Unless it `is_eager`, it pauses before the first look too.
    #[inline(always)]
    pub(crate) fn glance<T>(
        &self,
        is_eager: bool,
        mut look: impl FnMut() -> Option<T>,
    ) -> Option<T> {
        let (mut pauses, mut left) = (if is_eager { 0 } else { self.pauses }, self.looks);
        loop {
            // One call of `look`, so that it is inlined.
            pause(if left == 0 { 0 } else { pauses });
            match look() {
                None if left > 0 => (pauses, left) = (self.pauses, left - 1),
                found => return found,
            }
        }
    }

    /// Yields the core unless that is banned at the time `before`, and returns the time after.
    #[inline(always)]
    pub(crate) fn yield_core(&self, before: Nanos) -> Option<Nanos> {
        if before < self.yields_banned_until.load(Relaxed) {
            return None;
        }
        rustix::thread::sched_yield();
        let after = now();
        if after - before > COSTLY_YIELD {
            self.ban_yields(before, after);
        }
        Some(after)
    }

    /// The ban doubles while yields stay costly, so that a single hiccup costs little.
    #[cold]
    fn ban_yields(&self, yielded_at: Nanos, now: Nanos) {
        let last = self.last_ban.load(Relaxed);
        let calm = yielded_at.saturating_sub(self.yields_banned_until.load(Relaxed));
        let again = calm < (now - yielded_at).max(last / 4);
        let ban = if again { (4 * last).clamp(SHORTEST_BAN, LONGEST_BAN) } else { SHORTEST_BAN };
        self.last_ban.store(ban, Relaxed);
        self.yields_banned_until.store(now + ban, Relaxed);
    }
}

/// A pause takes from 1 to 70 ns, depending on the processor.
fn time_a_pause() -> Duration {
    const SAMPLE: u32 = 64;
    let sample = |_| {
        let began = Instant::now();
        pause(SAMPLE);
        began.elapsed() / SAMPLE
    };
    (0..3).map(sample).min().unwrap_or_default().max(Duration::from_nanos(1))
}

#[inline]
fn pause(times: u32) {
    (0..times).for_each(|_| std::hint::spin_loop());
}
