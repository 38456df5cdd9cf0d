//! One verdict for all the ranks that want it at once.
//!
//! Ranks time out together, and if each asked all others the cost would be quadratic. So each holds
//! back for a time that grows with its place. The first asks everyone, which tells them that a
//! verdict is coming, and then gives each its finding. It does so before it returns its error, and
//! so before anyone has exited because of that.

use std::collections::HashMap;
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use dist_core::flight::{Finding, Verdict};
use dist_core::fork::lock;

use crate::ask::{PATIENCE, Round};
use crate::contact::Contact;
use crate::wire::Request;

/// How long a verdict stands for a rank that times out a little later.
const FRESH: Duration = Duration::from_secs(1);
/// How long a rank waits for a verdict that another has promised.
const PROMISED: Duration = Duration::from_secs(2);
const HOLD_BACK_PER_RANK: Duration = Duration::from_millis(4);
const LONGEST_HOLD_BACK: Duration = Duration::from_millis(600);

#[derive(Debug, Default)]
struct State {
    promised: Option<Instant>,
    told: Option<(Instant, Option<Finding>)>,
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
    pub(crate) fn expect_verdict(&self) {
        lock(&self.state).promised = Some(Instant::now());
    }

    pub(crate) fn take_verdict(&self, finding: Option<Finding>, has_failed: bool) {
        let mut state = lock(&self.state);
        if finding.is_some() && !has_failed {
            state.logged = Some(Instant::now());
        }
        (state.promised, state.told) = (None, Some((Instant::now(), finding)));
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
        let mut state = lock(&self.state);
        loop {
            match &state.told {
                Some((told, finding))
                    if *told >= began || finding.is_some() && told.elapsed() < FRESH =>
                {
                    return finding.clone();
                }
                _ => {}
            }
            let promised =
                state.promised.map(|promised| promised + PROMISED).filter(|it| *it > began);
            let left = promised
                .unwrap_or(turn)
                .min(turn + PROMISED)
                .saturating_duration_since(Instant::now());
            match promised {
                Some(_) if left.is_zero() => return None,
                None if left.is_zero() => break,
                _ => {
                    state = self
                        .changed
                        .wait_timeout(state, left)
                        .unwrap_or_else(PoisonError::into_inner)
                        .0
                }
            }
        }
        state.promised = Some(Instant::now());
        drop(state);
        let finding = ask_and_tell(contact, cause);
        self.take_verdict(finding.clone(), cause.has_failed);
        finding
    }
}

fn ask_and_tell(contact: &Contact, cause: &Cause<'_>) -> Option<Finding> {
    let mut sample = contact.sample_from(contact.cards.clone(), PATIENCE, true).ok()?;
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
