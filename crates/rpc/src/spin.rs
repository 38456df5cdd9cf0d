use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread::yield_now;
use std::time::{Duration, Instant};

/// A yield this slow means that the core went to a thread with real work.
const CROWDED: Duration = Duration::from_millis(2);
/// How long not to spin after that: on a busy core, a sleeper is woken sooner than a yielder.
const RESPITE: Duration = Duration::from_millis(30);

/// Nanoseconds since a [`Clock`] started. `u64::MAX` is never.
pub(crate) type Moment = u64;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Clock(Instant);

impl Clock {
    pub(crate) fn start() -> Self {
        Self(Instant::now())
    }

    pub(crate) fn after(self, time: Duration) -> Moment {
        self.0.elapsed().saturating_add(time).as_nanos().try_into().unwrap_or(Moment::MAX)
    }

    pub(crate) fn now(self) -> Moment {
        self.after(Duration::ZERO)
    }

    pub(crate) fn until(self, moment: Moment) -> Duration {
        Duration::from_nanos(moment.saturating_sub(self.now()))
    }
}

/// Waits briefly without sleeping, for waking a thread takes longer than a small call.
#[derive(Debug)]
pub(crate) struct Spinner {
    clock: Clock,
    budget: Duration,
    resume: AtomicU64,
}

impl Spinner {
    pub(crate) fn new(budget: Duration) -> Self {
        Self { clock: Clock::start(), budget, resume: AtomicU64::new(0) }
    }

    /// Says whether `ready` came to hold. It is asked at least once.
    pub(crate) fn spin(&self, mut ready: impl FnMut() -> bool) -> bool {
        let mut start = None;
        while !ready() {
            let now = self.clock.now();
            let spent = Duration::from_nanos(now - *start.get_or_insert(now));
            if spent >= self.budget || now < self.resume.load(Relaxed) {
                return false;
            }
            yield_now();
            if Duration::from_nanos(self.clock.now() - now) > CROWDED {
                self.resume.store(self.clock.after(RESPITE), Relaxed);
            }
        }
        true
    }
}
