//! How a rank waits: it spins briefly, then yields its core, then sleeps.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use dist_core::Error;
use dist_core::backend::Signature;

use crate::endpoint::Endpoint;
use crate::shm::Bell;

/// Polls made before the first look at the clock.
const BLIND_POLLS: u32 = 128;
/// How long a glance lasts: a few crossings of a cache line between distant cores.
const GLANCE: Duration = Duration::from_micros(2);
/// Looking sooner takes the cache line away from the peer that is about to write it.
const BETWEEN_LOOKS: Duration = Duration::from_nanos(20);
/// A wait sleeps once it has lasted this long and yielded this often.
const YIELD_FOR: Duration = Duration::from_micros(400);
const YIELDS: u32 = 16;
/// A yield this long means that the core went to something that will not give it back soon.
const COSTLY_YIELD: Duration = Duration::from_micros(700);
const SHORTEST_BAN: Duration = Duration::from_millis(2);
const LONGEST_BAN: Duration = Duration::from_millis(500);
const LONGEST_SLEEP: Duration = Duration::from_secs(1);
/// A call that has waited this long starts to watch the ranks that it waits for.
pub(crate) const LATE: Duration = Duration::from_millis(10);
/// How often a wait that other calls keep awake checks on its own, and every how many moves it
/// reads the clock for that.
const CHECK_EVERY: Duration = Duration::from_millis(1);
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

/// What an endpoint has learnt about how to wait. Times are nanoseconds since `origin`.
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
}

impl Pace {
    /// `spin` should be zero where ranks outnumber cores.
    pub(crate) fn new(spin: Duration) -> Self {
        let (yields_banned_until, last_ban) = Default::default();
        let looks = spin.min(GLANCE).div_duration_f32(BETWEEN_LOOKS) as u32;
        let pauses = (BETWEEN_LOOKS.div_duration_f32(time_a_pause()).round() as u32).max(1);
        Self { spin, looks, pauses, origin: Instant::now(), yields_banned_until, last_ban }
    }

    /// Spins on `look`, which only reads memory, for as long as a peer in step would need. After
    /// the first look, it takes every `stride`th.
    #[inline(always)]
    pub(crate) fn glance<T>(&self, stride: u32, mut look: impl FnMut() -> Option<T>) -> Option<T> {
        let mut pauses = self.pauses;
        for _ in 0..self.looks / stride {
            pause(pauses);
            if let Some(found) = look() {
                return Some(found);
            }
            pauses = stride * self.pauses;
        }
        look()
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
pub(crate) struct Wait<'a> {
    endpoint: &'a Endpoint,
    /// Where the nanoseconds spent are added.
    waited: &'a AtomicU64,
    timeout: Duration,
    /// When the call first had to wait, and when it last checked on its peers.
    clock: Option<(Instant, Instant)>,
}

type Poller<'a> = dyn FnMut(Look, bool) -> Result<Poll, Stop> + 'a;

impl<'a> Wait<'a> {
    #[inline]
    pub(crate) fn new(endpoint: &'a Endpoint, waited: &'a AtomicU64, timeout: Duration) -> Self {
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
        let patience = if self.endpoint.pace.spin.is_zero() { 0 } else { BLIND_POLLS };
        let (mut polls, mut moves) = (0, 0_u32);
        loop {
            let outcome = match poll(Look::Spin, false)? {
                Poll::Stuck if polls < patience => {
                    polls += 1;
                    std::hint::spin_loop();
                    continue;
                }
                Poll::Stuck => self.sit_out(bell, &mut poll)?,
                Poll::Moved if moves % MOVES == MOVES - 1 => {
                    self.check(Instant::now(), &mut poll)?
                }
                outcome => outcome,
            };
            if outcome == Poll::Done {
                return Ok(());
            }
            (polls, moves) = (0, moves.wrapping_add(1));
        }
    }

    /// What moves may be other calls, so a wait that never sleeps needs its checks too.
    #[inline(never)]
    fn check(&mut self, now: Instant, poll: &mut Poller<'_>) -> Result<Poll, Stop> {
        let (since, checked) = self.clock.get_or_insert((now, now));
        if now - *checked < CHECK_EVERY {
            return Ok(Poll::Stuck);
        }
        *checked = now;
        match poll(Look::Check, now - *since >= LATE)? {
            Poll::Moved | Poll::Stuck if now - *since >= self.timeout => Err(Stop::TimedOut),
            outcome => Ok(outcome),
        }
    }

    /// Waits until something moves.
    #[inline(never)]
    fn sit_out(&mut self, bell: &Bell, poll: &mut Poller<'_>) -> Result<Poll, Stop> {
        let began = Instant::now();
        let mut outcome = self.check(began, poll);
        let since = self.clock.map_or(began, |(since, _)| since);
        let mut lull = Lull { began, now: began, yields: 0 };
        while let Ok(Poll::Stuck) = outcome {
            let lasted = lull.now - since;
            if lasted >= self.timeout || !self.stay_awake(&mut lull) {
                let armed = bell.arm();
                match poll(Look::Sleep, lasted >= LATE) {
                    Ok(Poll::Stuck | Poll::Moved) if lasted >= self.timeout => {
                        outcome = Err(Stop::TimedOut)
                    }
                    Ok(Poll::Stuck) => {
                        let _sleeper = self.endpoint.before_sleep(bell);
                        let time = if lasted < LATE { LATE } else { LONGEST_SLEEP };
                        bell.sleep(armed, time.min(self.timeout - lasted));
                        lull.now = Instant::now();
                    }
                    other => outcome = other,
                }
            }
            if let Ok(Poll::Stuck) = outcome {
                let is_spinning = lull.now - began < self.endpoint.pace.spin;
                outcome = poll(if is_spinning { Look::Spin } else { Look::Yield }, false);
            }
        }
        self.waited.fetch_add((lull.now - began).as_nanos() as u64, Relaxed);
        outcome
    }

    /// Spins or yields once, unless it is time to sleep.
    fn stay_awake(&self, lull: &mut Lull) -> bool {
        let (pace, before) = (&self.endpoint.pace, lull.now);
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
