//! One verdict for all the ranks that want it at once.
//!
//! Ranks time out together, and if each asked all others the cost would be quadratic. So each holds
//! back for a time that grows with its place. The first asks everyone, which tells them that a
//! verdict is coming, and then gives each its finding. It does so before it returns its error, and
//! so before anyone has exited because of that. Of two that ask at once, one gives way.

use std::collections::HashMap;
use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use dist_core::flight::{Finding, Verdict};
use dist_core::fork::lock;

use crate::ask::{PATIENCE, Round, Sample};
use crate::contact::Contact;
use crate::wire::{Request, Teller};

/// How long a verdict stands for a rank that times out a little later.
const FRESH: Duration = Duration::from_secs(1);
/// How long a rank waits for a verdict that another has promised.
const PROMISED: Duration = Duration::from_secs(2);
const HOLD_BACK_PER_RANK: Duration = Duration::from_millis(4);
const LONGEST_HOLD_BACK: Duration = Duration::from_millis(600);

#[derive(Debug, Default)]
struct State {
    promised: Option<(Instant, Teller)>,
    /// When, whether only as a warning, and what.
    told: Option<(Instant, bool, Option<Finding>)>,
    /// Waits that began before this have been logged, here or by the rank that asked.
    logged: Option<Instant>,
}

#[derive(Debug, Default)]
pub(crate) struct Inquiry {
    state: Mutex<State>,
    changed: Condvar,
}

/// Why a rank wants a verdict.
pub(crate) struct Cause<'a> {
    pub(crate) waited: Duration,
    pub(crate) has_failed: bool,
    /// Its place among the members of its world, and their number.
    pub(crate) place: (usize, usize),
    /// Gets the verdict, if it is this rank that finds it, before the others do.
    pub(crate) publish: &'a dyn Fn(&Verdict),
}

impl Inquiry {
    /// Returns the teller whose promise stands.
    pub(crate) fn expect_verdict(&self, teller: Teller) -> Teller {
        let promised = &mut lock(&self.state).promised;
        promised.take_if(|(at, other)| teller <= *other || at.elapsed() > PROMISED);
        promised.get_or_insert((Instant::now(), teller)).1
    }

    pub(crate) fn take_verdict(&self, finding: Option<Finding>, has_failed: bool) {
        let mut state = lock(&self.state);
        if finding.is_some() && !has_failed {
            state.logged = Some(Instant::now());
        }
        state.promised.take_if(|(_, teller)| has_failed || teller.only_warns);
        state.told.take_if(|(at, only_warns, _)| has_failed || *only_warns || at.elapsed() > FRESH);
        state.told.get_or_insert((Instant::now(), !has_failed, finding));
        self.changed.notify_all();
    }

    pub(crate) fn since_logged(&self) -> Duration {
        lock(&self.state).logged.map_or(Duration::MAX, |logged| logged.elapsed())
    }

    pub(crate) fn note_logged(&self) {
        lock(&self.state).logged = Some(Instant::now());
    }

    /// The finding of the rank that `contact` is from.
    pub(crate) fn find(&self, contact: &Contact, cause: &Cause<'_>) -> Option<Finding> {
        let (began, (place, size)) = (Instant::now(), cause.place);
        let longest = LONGEST_HOLD_BACK.min(HOLD_BACK_PER_RANK * size as u32);
        let turn = began + longest.mul_f64((place as f64).ln_1p() / (size as f64).ln_1p());
        let me = Teller { only_warns: !cause.has_failed, rank: contact.cards[0].process.rank };
        if let Break(finding) = self.await_verdict(me, began, turn) {
            return finding;
        }
        let sample = contact.sample_from(contact.cards.clone(), PATIENCE, Some(me)).ok()?;
        if let Some(rival) = sample.rival {
            self.expect_verdict(rival);
            return self.await_verdict(me, began, turn).break_value()?;
        }
        let finding = tell(contact, sample, cause);
        self.take_verdict(finding.clone(), cause.has_failed);
        finding
    }

    /// Goes on if it is the `turn` of this rank and no other has promised a verdict.
    fn await_verdict(
        &self,
        me: Teller,
        began: Instant,
        turn: Instant,
    ) -> ControlFlow<Option<Finding>> {
        let will_do = |only_warns: bool| me.only_warns || !only_warns;
        let mut state = lock(&self.state);
        loop {
            if let Some((told, only_warns, finding)) = &state.told
                && will_do(*only_warns)
                && (*told >= began || finding.is_some() && told.elapsed() < FRESH)
            {
                return Break(finding.clone());
            }
            let promised = state.promised.filter(|(_, teller)| will_do(teller.only_warns));
            let promised = promised.map(|(at, _)| at + PROMISED).filter(|it| *it > began);
            let until = promised.unwrap_or(turn).min(turn + PROMISED);
            let left = until.saturating_duration_since(Instant::now());
            if left.is_zero() {
                state.promised = promised.and(state.promised).or(Some((Instant::now(), me)));
                return if promised.is_some() { Break(None) } else { Continue(()) };
            }
            state =
                self.changed.wait_timeout(state, left).unwrap_or_else(PoisonError::into_inner).0;
        }
    }
}

fn tell(contact: &Contact, mut sample: Sample, cause: &Cause<'_>) -> Option<Finding> {
    // A rank that has hardly waited has been holding the others up itself.
    let verdict = sample.verdict(cause.waited / 10);
    (cause.publish)(&verdict);
    let findings: HashMap<_, _> = verdict
        .findings
        .iter()
        .flat_map(|it| it.waiters.iter().map(move |rank| (rank, it)))
        .collect();
    let finding = |rank| findings.get(&rank).map(|&finding| finding.clone());
    sample.cards.retain(|card| sample.times.contains_key(&card.process.rank));
    let request = &|rank| Request::Tell { finding: finding(rank), has_failed: cause.has_failed };
    _ = contact
        .ask(Round { cards: sample.cards, follows: false, patience: PATIENCE, request }, |_, _| ());
    finding(contact.cards[0].process.rank)
}
