//! How a rank waits: it spins briefly, then yields its core, then sleeps.

use std::time::Duration;

use dist_core::Error;
use dist_core::backend::{Signature, WaitClock};

use crate::endpoint::Endpoint;
use crate::pace::{self, MICROSECOND, MILLISECOND, Nanos};
use crate::shm::Bell;

/// Polls made before the first look at the clock.
const BLIND_POLLS: u32 = 128;
/// A wait sleeps once it has lasted this long and yielded this often.
const YIELD_FOR: Nanos = 400 * MICROSECOND;
const YIELDS: u32 = 16;
const LONGEST_SLEEP: Duration = Duration::from_secs(1);
/// A call that has waited this long starts to watch the ranks that it waits for.
pub(crate) const LATE: Duration = Duration::from_millis(10);
/// How often a wait that other calls keep awake checks on its own, and every how many moves it
/// reads the clock for that.
const CHECK_EVERY: Nanos = MILLISECOND;
const MOVES: u32 = 64;

/// How far a wait has come, and so how much a look at the peers should do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Look {
    #[default]
    Spin,
    /// Advance other calls too.
    Yield,
    /// Check for peers that will never come, too.
    Check,
    /// Ask for a wake-up, too.
    Sleep,
}

/// What one look at the peers found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Poll {
    Done,
    Moved,
    Stuck,
}

impl Poll {
    #[inline]
    pub(crate) fn of(is_done: bool, has_moved: bool) -> Self {
        match (is_done, has_moved) {
            (true, _) => Self::Done,
            (false, true) => Self::Moved,
            (false, false) => Self::Stuck,
        }
    }
}

/// Why a call cannot go on.
#[derive(Debug)]
pub(crate) enum Stop {
    Failed(Error),
    TimedOut,
    /// That rank is in another call.
    Differs(Box<(usize, Signature)>),
}

impl Stop {
    #[cold]
    pub(crate) fn differs(rank: usize, theirs: Signature) -> Self {
        Self::Differs(Box::new((rank, theirs)))
    }
}

/// The waits of one call, which share its deadline.
pub(crate) struct Wait<'a> {
    endpoint: &'a Endpoint,
    waited: &'a WaitClock,
    timeout: Duration,
    /// When the call first had to wait, and when it last checked on its peers.
    clock: Option<(Nanos, Nanos)>,
}

type Poller<'a> = dyn FnMut(Look, bool) -> Result<Poll, Stop> + 'a;

impl<'a> Wait<'a> {
    #[inline]
    pub(crate) fn new(endpoint: &'a Endpoint, waited: &'a WaitClock, timeout: Duration) -> Self {
        Self { endpoint, waited, timeout, clock: None }
    }

    /// Polls until `poll` is done, and sleeps on `bell` if nothing moves. The second argument of
    /// `poll` says whether the call is [`LATE`].
    #[inline]
    pub(crate) fn until(
        &mut self,
        bell: &Bell,
        mut poll: impl FnMut(Look, bool) -> Result<Poll, Stop>,
    ) -> Result<(), Stop> {
        let patience = if self.endpoint.pace.spin == 0 { 0 } else { BLIND_POLLS };
        let (mut polls, mut moves) = (0, 0_u32);
        loop {
            let outcome = match poll(Look::Spin, false)? {
                Poll::Stuck if polls < patience => {
                    polls += 1;
                    std::hint::spin_loop();
                    continue;
                }
                Poll::Stuck => self.sit_out(bell, &mut poll)?,
                Poll::Moved if moves % MOVES == MOVES - 1 => self.check(pace::now(), &mut poll)?,
                outcome => outcome,
            };
            if outcome == Poll::Done {
                return Ok(());
            }
            (polls, moves) = (0, moves.wrapping_add(1));
        }
    }

    /// What moves may be other calls, so a wait that never sleeps needs its checks too.
    #[inline(always)]
    fn check(&mut self, now: Nanos, poll: &mut Poller<'_>) -> Result<Poll, Stop> {
        let (since, checked) = self.clock.get_or_insert((now, now));
        if now - *checked < CHECK_EVERY {
            return Ok(Poll::Stuck);
        }
        *checked = now;
        let lasted = Duration::from_nanos(now - *since);
        match poll(Look::Check, lasted >= LATE)? {
            Poll::Moved | Poll::Stuck if lasted >= self.timeout => Err(Stop::TimedOut),
            outcome => Ok(outcome),
        }
    }

    /// Waits until something moves.
    #[inline(never)]
    fn sit_out(&mut self, bell: &Bell, poll: &mut Poller<'_>) -> Result<Poll, Stop> {
        let (pace, began) = (&self.endpoint.pace, pace::now());
        let (mut outcome, mut now, mut yields) = (self.check(began, poll), began, 0);
        let since = self.clock.map_or(began, |(since, _)| since);
        let deadline =
            since.saturating_add(self.timeout.as_nanos().try_into().unwrap_or(Nanos::MAX));
        self.waited.begin(began);
        while let Ok(Poll::Stuck) = outcome {
            let (lull, is_in_time) = (now - began, now < deadline);
            let may_yield = is_in_time && (yields < YIELDS || lull < YIELD_FOR);
            if is_in_time && lull < pace.spin {
                std::hint::spin_loop();
                now = pace::now();
                outcome = poll(Look::Spin, false);
            } else if let Some(after) = may_yield.then(|| pace.yield_core(now)).flatten() {
                (now, yields) = (after, yields + 1);
                outcome = poll(Look::Yield, false);
            } else {
                outcome = self.sleep(bell, Duration::from_nanos(now - since), poll);
                now = pace::now();
            }
        }
        self.waited.end(now);
        outcome
    }

    /// Sleeps once, in a call that has `lasted` so long, unless a last look finds something.
    #[inline(never)]
    fn sleep(&self, bell: &Bell, lasted: Duration, poll: &mut Poller<'_>) -> Result<Poll, Stop> {
        let armed = bell.arm();
        match poll(Look::Sleep, lasted >= LATE)? {
            Poll::Stuck | Poll::Moved if lasted >= self.timeout => Err(Stop::TimedOut),
            Poll::Stuck => {
                let sleeper = self.endpoint.before_sleep(bell);
                let time = if lasted < LATE { LATE } else { LONGEST_SLEEP };
                bell.sleep(armed, time.min(self.timeout - lasted));
                drop(sleeper);
                poll(Look::Yield, false)
            }
            outcome => Ok(outcome),
        }
    }
}
