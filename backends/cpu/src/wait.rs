//! How a rank waits: it spins briefly, then yields its core, then sleeps.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use dist_core::Error;
use dist_core::backend::Signature;

use crate::control::Control;
use crate::shm::Bell;

/// Polls made before the first look at the clock.
const BLIND_POLLS: u32 = 128;
/// How long a glance lasts: a few crossings of a cache line between distant cores.
const GLANCE: Duration = Duration::from_micros(2);
/// Looking more often takes the cache line away from the peer that is about to write it.
const BETWEEN_LOOKS: Duration = Duration::from_nanos(40);
/// A wait sleeps once it has lasted this long and yielded this often.
const YIELD_FOR: Duration = Duration::from_micros(400);
const YIELDS: u32 = 16;
/// A yield this long means that the core went to something that will not give it back soon.
const COSTLY_YIELD: Duration = Duration::from_micros(700);
const SHORTEST_BAN: Duration = Duration::from_millis(2);
const LONGEST_BAN: Duration = Duration::from_millis(500);
const LONGEST_SLEEP: Duration = Duration::from_secs(1);

/// What one look at the peers found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Poll {
    Done,
    Moved,
    Stuck,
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

/// What a group has learnt about how to wait. Times are nanoseconds since `origin`.
#[derive(Debug)]
pub(crate) struct Pace {
    spin: Duration,
    /// How many looks a glance has, and how many pauses come before each.
    looks: u32,
    pauses: u32,
    origin: Instant,
    /// Beside unrelated load a yield costs a whole time slice, while a sleeper is woken at once.
    yields_banned_until: AtomicU64,
    last_ban: AtomicU64,
    waited: AtomicU64,
}

impl Pace {
    /// `spin` should be zero where ranks outnumber cores.
    pub(crate) fn new(spin: Duration) -> Self {
        let (yields_banned_until, last_ban, waited) = Default::default();
        let looks = spin.min(GLANCE).div_duration_f32(BETWEEN_LOOKS) as u32;
        let pauses = (BETWEEN_LOOKS.div_duration_f32(time_a_pause()).round() as u32).max(1);
        Self { spin, looks, pauses, origin: Instant::now(), yields_banned_until, last_ban, waited }
    }

    pub(crate) fn waited(&self) -> Duration {
        Duration::from_nanos(self.waited.load(Relaxed))
    }

    fn nanos(&self, time: Instant) -> u64 {
        (time - self.origin).as_nanos() as u64
    }

    /// The ban doubles while yields stay costly, so that a single hiccup costs little.
    fn ban_yields(&self, yielded_at: Instant, now: Instant) {
        let last = Duration::from_nanos(self.last_ban.load(Relaxed));
        let calm = self.nanos(yielded_at).saturating_sub(self.yields_banned_until.load(Relaxed));
        let again = Duration::from_nanos(calm) < (now - yielded_at).max(last / 4);
        let ban = if again { (4 * last).clamp(SHORTEST_BAN, LONGEST_BAN) } else { SHORTEST_BAN };
        self.last_ban.store(ban.as_nanos() as u64, Relaxed);
        self.yields_banned_until.store(self.nanos(now + ban), Relaxed);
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

/// A stretch in which nothing has moved.
#[derive(Clone, Copy)]
struct Lull {
    began: Instant,
    now: Instant,
    yields: u32,
}

/// The waits of one call, which share its deadline.
#[derive(Debug)]
pub(crate) struct Waiter<'a> {
    pub(crate) control: &'a Control,
    pace: &'a Pace,
    timeout: Duration,
    /// When the call first had to wait.
    since: Option<Instant>,
}

impl<'a> Waiter<'a> {
    #[inline]
    pub(crate) fn new(control: &'a Control, pace: &'a Pace, timeout: Duration) -> Self {
        Self { control, pace, timeout, since: None }
    }

    /// Spins on `look`, which only reads memory, for as long as a peer in step would need.
    #[inline]
    pub(crate) fn glance<T>(&self, mut look: impl FnMut() -> Option<T>) -> Option<T> {
        for _ in 0..self.pace.looks {
            pause(self.pace.pauses);
            if let Some(found) = look() {
                return Some(found);
            }
        }
        look()
    }

    /// Polls until `poll` is done. Its argument says that this look is the last before a sleep on
    /// `bell`: the time to ask for a wake-up, and to check for peers that will never come.
    #[inline]
    pub(crate) fn until(
        &mut self,
        bell: &Bell,
        mut poll: impl FnMut(bool) -> Result<Poll, Stop>,
    ) -> Result<(), Stop> {
        let patience = if self.pace.spin.is_zero() { 0 } else { BLIND_POLLS };
        let mut polls = 0;
        loop {
            match poll(false)? {
                Poll::Done => return Ok(()),
                Poll::Moved => polls = 0,
                Poll::Stuck if polls < patience => {
                    polls += 1;
                    std::hint::spin_loop();
                }
                Poll::Stuck => match self.sit_out(bell, &mut poll)? {
                    Poll::Done => return Ok(()),
                    _ => polls = 0,
                },
            }
        }
    }

    /// Waits until something moves.
    #[inline(never)]
    fn sit_out(
        &mut self,
        bell: &Bell,
        poll: &mut dyn FnMut(bool) -> Result<Poll, Stop>,
    ) -> Result<Poll, Stop> {
        let began = Instant::now();
        let since = *self.since.get_or_insert(began);
        let mut lull = Lull { began, now: began, yields: 0 };
        let outcome = loop {
            if !self.stay_awake(&mut lull) {
                let armed = bell.arm();
                // Read first: what the peers did before failing must get its chance.
                let failure = self.control.failure();
                let left = self.timeout.saturating_sub(lull.now - since);
                match (poll(true), failure) {
                    (Ok(Poll::Stuck), Some(failure)) => break Err(Stop::Failed(failure)),
                    (Ok(Poll::Stuck), None) if left.is_zero() => break Err(Stop::TimedOut),
                    (Ok(Poll::Stuck), None) => bell.sleep(armed, left.min(LONGEST_SLEEP)),
                    (outcome, _) => break outcome,
                }
                lull.now = Instant::now();
            }
            match poll(false) {
                Ok(Poll::Stuck) => {}
                outcome => break outcome,
            }
        };
        self.pace.waited.fetch_add((lull.now - began).as_nanos() as u64, Relaxed);
        outcome
    }

    /// Spins or yields once, unless it is time to sleep.
    fn stay_awake(&self, lull: &mut Lull) -> bool {
        let (pace, before) = (self.pace, lull.now);
        let lasted = before - lull.began;
        if lasted < pace.spin {
            std::hint::spin_loop();
            lull.now = Instant::now();
            return true;
        }
        if lull.yields >= YIELDS && lasted >= YIELD_FOR
            || pace.nanos(before) < pace.yields_banned_until.load(Relaxed)
        {
            return false;
        }
        std::thread::yield_now();
        (lull.now, lull.yields) = (Instant::now(), lull.yields + 1);
        if lull.now - before > COSTLY_YIELD {
            pace.ban_yields(before, lull.now);
            lull.yields = YIELDS;
        }
        true
    }
}
