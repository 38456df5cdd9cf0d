//! A rendezvous on a store, at a cost linear in the number of ranks.
//!
//! Rank 0 opens a session with a fresh id, so keys left by an earlier run are never taken for
//! this one's. The others hand in cards, or complain. Only rank 0 acts on a complaint: one made
//! to a dead session must fail nobody. Rank 0 reads and answers in batches, and after a timeout
//! one rank finds out for all who is absent.
//!
//! | key | from | holds |
//! |---|---|---|
//! | `open` | rank 0 | the session's id and size |
//! | `early/RANK` | a rank that finds no session | a mark; it shows who came if rank 0 never does |
//! | `early/absent`, `SESSION/absent` | the first to time out | who that is, and below it the error |
//! | `SESSION/card/RANK` | each other rank | its card |
//! | `SESSION/rounds` | rank 0, if ranks have leases | how often it has looked |
//! | `SESSION/complaint` | any rank | why the session cannot succeed |
//! | `SESSION/answer/TICKET` | rank 0 | one rank's answer |
//! | `SESSION/failure` | rank 0 | the error for everyone |

mod leases;

use std::fmt;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::auth::random_id;
use crate::backend::{FailureWatch, name_ranks};
use crate::flight::Span;
use crate::store::{Gather, get_within, once};
use crate::{Error, ErrorKind, Result, Store, log};

const OPEN: &str = "open";
const EARLY_ABSENT: &str = "early/absent";
/// How long rank 0 keeps a failed session open, so that ranks still starting learn the reason.
const GRACE: Duration = Duration::from_secs(2);

/// A process, as errors name it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Process {
    /// Its global rank.
    pub rank: usize,
    /// Its host's name.
    pub host: String,
    /// Its process id.
    pub pid: u32,
}

impl Process {
    /// This process, which has the global `rank`, on `host`.
    #[doc(hidden)]
    pub fn this(rank: usize, host: &str) -> Self {
        Self { rank, host: host.into(), pid: std::process::id() }
    }
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} ({}, pid {})", self.rank, self.host, self.pid)
    }
}

#[derive(Serialize, Deserialize)]
struct Opening {
    session: String,
    size: usize,
    leader: Process,
}

#[derive(Serialize, Deserialize)]
struct Entry {
    ticket: String,
    process: Process,
    card: Vec<u8>,
}

/// Brings all ranks together: each hands in a card, and rank 0 gives each an answer.
///
/// It reports absent ranks, a rank claimed twice and differing sizes. After a success it leaves
/// no key behind, so one store serves any number of roll calls, one after the other.
#[derive(Debug)]
pub struct RollCall<'a> {
    store: &'a dyn Store,
    rank: usize,
    size: usize,
    host: &'a str,
    timeout: Duration,
    global_ranks: &'a [usize],
    until: Option<&'a FailureWatch>,
    /// What errors call one that attends, and how many there are.
    advice: Option<&'a str>,
    on_absence: Option<&'a str>,
    leases: Option<&'a dyn Store>,
    warn_after: Duration,
    has_warned: AtomicBool,
    started: Instant,
}

impl<'a> RollCall<'a> {
    /// This rank's part in a roll call of `size` ranks, whose `timeout` starts now.
    pub fn new(
        store: &'a dyn Store,
        rank: usize,
        size: usize,
        host: &'a str,
        timeout: Duration,
    ) -> Self {
        let started = Instant::now();
        let (until, advice, warn_after, has_warned) = (None, None, Duration::MAX, false.into());
        Self {
            store,
            rank,
            size,
            host,
            timeout,
            global_ranks: &[],
            until,
            advice,
            on_absence: None,
            leases: None,
            warn_after,
            has_warned,
            started,
        }
    }

    /// Names rank `r` as `global_ranks[r]` in errors.
    #[must_use]
    pub fn with_global_ranks(self, global_ranks: &'a [usize]) -> Self {
        Self { global_ranks, ..self }
    }

    /// What errors advise, if anything special, when a rank is claimed twice or sizes differ.
    #[doc(hidden)]
    #[must_use]
    pub fn with_advice(self, advice: Option<&'a str>) -> Self {
        Self { advice, ..self }
    }

    /// A line to add to what is said of absent ranks.
    #[doc(hidden)]
    #[must_use]
    pub fn on_absence(self, line: Option<&'a str>) -> Self {
        Self { on_absence: line, ..self }
    }

    /// Has each rank lease `SESSION/alive/RANK` in `leases`, so that a death fails all at once.
    #[doc(hidden)]
    #[must_use]
    pub fn with_leases(self, leases: Option<&'a dyn Store>) -> Self {
        Self { leases, ..self }
    }

    /// Logs who is absent, once, if the wait lasts this long.
    #[must_use]
    pub fn warn_after(self, time: Duration) -> Self {
        Self { warn_after: time, ..self }
    }

    /// Ends any wait with the failure that `watch` shows.
    #[must_use]
    pub fn until(self, watch: &'a FailureWatch) -> Self {
        Self { until: Some(watch), ..self }
    }

    /// Hands in `card`, and returns the session's unique id and this rank's answer.
    ///
    /// `decide` runs on rank 0 alone. It gets all cards in rank order and returns an answer for
    /// each rank, or an error that every rank then gets. Cards and answers travel as postcard.
    pub fn run<Card, Answer>(
        self,
        card: Card,
        decide: impl FnOnce(Vec<(Process, Card)>) -> Result<Vec<Answer>>,
    ) -> Result<(String, Answer)>
    where
        Card: Serialize + DeserializeOwned,
        Answer: Serialize + DeserializeOwned,
    {
        self.run_with(|| Ok(()), card, decide)
    }

    /// [`run`](Self::run), in which every rank but 0 calls `on_opening` once it has found a
    /// session, and before rank 0 can see its card.
    #[doc(hidden)]
    pub fn run_with<Card, Answer>(
        self,
        on_opening: impl Fn() -> Result<()>,
        card: Card,
        decide: impl FnOnce(Vec<(Process, Card)>) -> Result<Vec<Answer>>,
    ) -> Result<(String, Answer)>
    where
        Card: Serialize + DeserializeOwned,
        Answer: Serialize + DeserializeOwned,
    {
        if self.rank >= self.size {
            let message = format!("rank {} is not below the size, {}", self.rank, self.size);
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        let me = Entry { ticket: random_id()?, process: self.process(), card: encode(&card)? };
        if self.rank != 0 {
            let (session, answer) = self.follow(&me, &on_opening)?;
            return Ok((session, decode(&answer)?));
        }
        let session = me.ticket.clone();
        let opening = Opening { session: session.clone(), size: self.size, leader: self.process() };
        let opening = encode(&opening)?;
        self.lease(&me, &session)?;
        self.store.set(OPEN, &opening)?;
        let decided = self.collect(me, &opening).and_then(|entries| {
            let cards =
                entries.iter().map(|entry| Ok((entry.process.clone(), decode(&entry.card)?)));
            let answers = decide(cards.collect::<Result<_>>()?)?;
            if answers.len() != self.size {
                return Err(Error::new(ErrorKind::InvalidArgument, "each rank needs one answer"));
            }
            Ok((entries, answers))
        });
        let (entries, mut answers) = decided.inspect_err(|error| {
            // The first error says more than one from a store that has gone meanwhile.
            let _ = self.announce_failure(&session, &opening, error);
        })?;
        let mut changes = vec![(OPEN.to_owned(), None)];
        changes.extend(self.leases.map(|_| (leases::rounds_key(&session), None)));
        for (rank, (entry, answer)) in entries.iter().zip(&answers).enumerate().skip(1) {
            changes.push((card_key(&session, rank), None));
            changes.push((answer_key(&session, entry), Some(encode(answer)?)));
        }
        self.store.multi_write(&changes)?;
        Ok((session, answers.swap_remove(0)))
    }

    /// Of ranks 1 and up.
    fn cards(&self, session: &str) -> Result<Gather<'a>> {
        Gather::start(self.store, (1..self.size).map(|rank| card_key(session, rank)))
    }

    fn collect(&self, me: Entry, opening: &[u8]) -> Result<Vec<Entry>> {
        let mut cards = self.cards(&me.ticket)?;
        while let Some(key) = cards.awaited(|_| true) {
            while self.wait_briefly(key)?.is_none() {
                self.hear_complaints(&me.ticket, opening)?;
                if self.expired() || self.should_warn() || self.leases.is_some() {
                    break;
                }
            }
            let is_last_look = self.expired();
            cards.read()?;
            self.warn_of(cards.missing.iter().map(|at| at + 1));
            if !cards.missing.is_empty() && (is_last_look || self.leases.is_some()) {
                self.check_on(&me.ticket, opening, &cards)?;
                self.count_round(&me.ticket)?;
            }
            if is_last_look && !cards.missing.is_empty() {
                return Err(self.absentees(1, &cards));
            }
        }
        self.check_on(&me.ticket, opening, &cards)?;
        [Ok(me)].into_iter().chain(cards.values.iter().map(|entry| decode(entry))).collect()
    }

    /// A rank that gives up says why before it leaves.
    fn check_on(&self, session: &str, opening: &[u8], cards: &Gather<'_>) -> Result<()> {
        let lost = self.find_lost(session, cards)?;
        self.hear_complaints(session, opening)?;
        lost.map_or(Ok(()), |process| Err(leases::lost(&process)))
    }

    fn hear_complaints(&self, session: &str, opening: &[u8]) -> Result<()> {
        if let Some(complaint) = self.store.try_get(&complaint_key(session))? {
            return Err(decode(&complaint)?);
        }
        match self.store.try_get(OPEN)? {
            Some(current) if current != opening => {
                let rival: Opening = decode(&current)?;
                let error = self.claimed_twice(&rival.leader);
                self.complain(&rival.session, &error)?;
                Err(error)
            }
            _ => Ok(()),
        }
    }

    fn announce_failure(&self, session: &str, opening: &[u8], error: &Error) -> Result<()> {
        if error.kind() == ErrorKind::Mismatch {
            let (failed, mut cards) = (Instant::now(), self.cards(session)?);
            while let Some(key) = cards.awaited(|_| true) {
                let left = GRACE.min(self.timeout).saturating_sub(failed.elapsed());
                if left.is_zero() || self.store.get(key, left).is_err() {
                    break;
                }
                cards.read()?;
            }
        }
        // In one write: an open session with a failure would fail the next run's early ranks.
        let mut changes = vec![(failure_key(session), Some(self.for_others(error)?))];
        if self.store.try_get(OPEN)?.as_deref() == Some(opening) {
            changes.push((OPEN.to_owned(), None));
        }
        self.store.multi_write(&changes)
    }

    fn follow(&self, me: &Entry, on_opening: &dyn Fn() -> Result<()>) -> Result<(String, Vec<u8>)> {
        loop {
            let opening = self.find_opening()?;
            on_opening()?;
            if let Some(answered) = self.attend(me, &opening)? {
                return Ok(answered);
            }
        }
    }

    fn find_opening(&self) -> Result<Vec<u8>> {
        if let Some(opening) = self.wait_briefly(OPEN)? {
            return Ok(opening);
        }
        self.store.set(&early_key(self.rank), b"+")?;
        let stale = self.store.try_get(EARLY_ABSENT)?.unwrap_or_default();
        while !self.expired() {
            if let Some(opening) = self.wait_briefly(OPEN)? {
                self.store.delete(&early_key(self.rank))?;
                return Ok(opening);
            }
            self.warn_of([0].into_iter());
        }
        let find_absent = || {
            encode(&self.absentees(0, &Gather::start(self.store, (0..self.size).map(early_key))?))
        };
        Err(decode(&once(self.store, EARLY_ABSENT, stale, find_absent)?)?)
    }

    /// Takes part in one session. `None` means that it was a dead one and a new one has opened.
    fn attend(&self, me: &Entry, opening: &[u8]) -> Result<Option<(String, Vec<u8>)>> {
        let Opening { session, size, leader } = decode(opening)?;
        let mut objection = (size != self.size).then(|| self.sizes_differ(&leader, size));
        if let Some(objection) = &objection {
            self.complain(&session, objection)?;
        }
        if let Some(error) = self.hand_in(me, &session)? {
            self.complain(&session, objection.get_or_insert(error))?;
        }
        let key = answer_key(&session, me);
        let mut seen = leases::Leader::Unseen;
        let (mut current, mut has_lost_leader) = (Some(opening.to_vec()), false);
        loop {
            // What `current` shows happened before these reads, so they miss no last word.
            let answer = self.wait_briefly(&key);
            if let Ok(Some(answer)) = answer {
                self.store.delete(&key)?;
                return Ok(Some((session, answer)));
            }
            // What the watch shows may only follow from this.
            let failure = self.store.try_get(&failure_key(&session));
            if let Ok(Some(failure)) = failure {
                return Err(decode(&failure)?);
            }
            answer.and(failure)?;
            match (current, &objection) {
                (Some(newer), _) if newer != opening => return Ok(None),
                (None, Some(objection)) => return Err(objection.clone()),
                _ if has_lost_leader => return Err(leases::lost(&leader)),
                _ if self.expired() => return Err(self.give_up(&session, opening, objection)?),
                _ => current = self.store.try_get(OPEN)?,
            }
            has_lost_leader = self.has_lost_leader(&session, &mut seen)?;
        }
    }

    /// Returns what is wrong, if another process has come as this rank.
    fn hand_in(&self, me: &Entry, session: &str) -> Result<Option<Error>> {
        if let Some(rival) = self.lease(me, session)? {
            return Ok(Some(self.claimed_twice(&rival)));
        }
        let entry = encode(me)?;
        let holder = self.store.compare_set(&card_key(session, self.rank), b"", &entry)?;
        let Some(holder) = holder.filter(|holder| *holder != entry) else { return Ok(None) };
        let Entry { process, .. } = decode(&holder)?;
        Ok(Some(
            self.leases.map_or_else(|| self.claimed_twice(&process), |_| leases::lost(&process)),
        ))
    }

    fn give_up(&self, session: &str, opening: &[u8], objection: Option<Error>) -> Result<Error> {
        if let Some(complaint) = self.store.try_get(&complaint_key(session))? {
            return objection.map_or_else(|| decode(&complaint), Ok);
        }
        let find_absent = || {
            let mut error = self.absentees(1, &self.cards(session)?);
            if self.store.try_get(OPEN)?.as_deref() != Some(opening) {
                // Rank 0 removes cards as it answers them, so their absence proves nothing.
                let failure = self.store.try_get(&failure_key(session))?;
                error =
                    failure.map_or_else(|| Ok(self.overdue("answer", &[0])), |it| decode(&it))?;
            }
            self.complain(session, &error)?;
            encode(&error)
        };
        decode(&once(self.store, &format!("{session}/absent"), Vec::new(), find_absent)?)
    }

    fn complain(&self, session: &str, error: &Error) -> Result<()> {
        self.store.compare_set(&complaint_key(session), b"", &self.for_others(error)?).map(drop)
    }

    /// An error that blames nobody is about this rank, or about all.
    fn for_others(&self, error: &Error) -> Result<Vec<u8>> {
        match error.peer() {
            None if error.kind() != ErrorKind::Mismatch => {
                encode(&error.clone().reported_by(self.global(self.rank)))
            }
            _ => encode(error),
        }
    }

    /// Waits for a slice that grows with the time already spent, so long waits cost little.
    fn wait_briefly(&self, key: &str) -> Result<Option<Vec<u8>>> {
        let spent = self.started.elapsed();
        let slice = (spent / 4).clamp(Duration::from_millis(50), Duration::from_millis(500));
        // All followers together poll at a bounded rate, or rank 0's requests would queue behind
        // theirs and the whole would take quadratic time.
        let followers = if self.rank == 0 { 0 } else { self.size as u64 };
        let slice = slice.max(Duration::from_millis(followers));
        match get_within(self.store, key, slice.min(self.timeout.saturating_sub(spent)))? {
            None => self.until.and_then(FailureWatch::get).map_or(Ok(None), Err),
            value => Ok(value),
        }
    }

    fn should_warn(&self) -> bool {
        self.started.elapsed() >= self.warn_after && !self.has_warned.load(Relaxed)
    }

    fn warn_of(&self, absent: impl ExactSizeIterator<Item = usize>) {
        if absent.len() > 0 && self.should_warn() {
            self.has_warned.store(true, Relaxed);
            let waited = Span(self.warn_after);
            let absent = name_ranks(absent.map(|rank| self.global(rank)));
            log::warn!(
                "rank {} has waited {waited} for {absent} to join{}",
                self.global(self.rank),
                self.absence_line()
            );
        }
    }

    fn absence_line(&self) -> String {
        self.on_absence.map(|line| format!("\n  {line}")).unwrap_or_default()
    }

    fn expired(&self) -> bool {
        self.started.elapsed() >= self.timeout
    }

    fn global(&self, rank: usize) -> usize {
        self.global_ranks.get(rank).copied().unwrap_or(rank)
    }

    fn process(&self) -> Process {
        Process::this(self.global(self.rank), self.host)
    }

    /// `keys` are those of the ranks from `first` up.
    fn absentees(&self, first: usize, keys: &Gather<'_>) -> Error {
        match &Vec::from_iter(keys.missing.iter().map(|at| first + at))[..] {
            [] => self.overdue("answer", &[0]),
            absent => self.overdue("join", absent),
        }
    }

    fn overdue(&self, verb: &str, absent: &[usize]) -> Error {
        let ranks = name_ranks(absent.iter().map(|&rank| self.global(rank)));
        let message =
            format!("{ranks} did not {verb} within {:?}{}", self.timeout, self.absence_line());
        Error::new(ErrorKind::Timeout, message).with_peer(self.global(absent[0]))
    }

    fn claimed_twice(&self, rival: &Process) -> Error {
        let Process { rank, host, pid } = self.process();
        let usual = "give each process its own rank, and each job its own store or job id";
        let message = format!(
            "two processes claim rank {rank}: pid {} on {} and pid {pid} on {host}\n  {}",
            rival.pid,
            rival.host,
            self.advice.unwrap_or(usual)
        );
        Error::new(ErrorKind::Mismatch, message).with_peer(rank)
    }

    fn sizes_differ(&self, leader: &Process, size: usize) -> Error {
        let me = self.process();
        let name = |it: &Process| format!("rank {} ({}, pid {})", it.rank, it.host, it.pid);
        let advice = self.advice.map(|advice| format!("\n  {advice}")).unwrap_or_default();
        let message = format!(
            "ranks disagree on the world size: {} has {}, but {} has {size}{advice}",
            name(&me),
            self.size,
            name(leader)
        );
        Error::new(ErrorKind::Mismatch, message).with_peer(me.rank)
    }
}

fn early_key(rank: usize) -> String {
    format!("early/{rank}")
}

fn card_key(session: &str, rank: usize) -> String {
    format!("{session}/card/{rank}")
}

fn answer_key(session: &str, entry: &Entry) -> String {
    format!("{session}/answer/{}", entry.ticket)
}

fn complaint_key(session: &str) -> String {
    format!("{session}/complaint")
}

fn failure_key(session: &str) -> String {
    format!("{session}/failure")
}

pub(crate) fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    postcard::to_stdvec(value).map_err(|cause| {
        Error::new(ErrorKind::InvalidArgument, format!("cannot encode a rendezvous value: {cause}"))
    })
}

pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    postcard::from_bytes(bytes).map_err(|cause| {
        let message = format!(
            "the store holds a rendezvous value that makes no sense ({cause}); \
             do all ranks run the same version of dist?"
        );
        Error::new(ErrorKind::Protocol, message)
    })
}
