//! After a timeout or a mismatch: asking every rank where it stands, to name the one at fault.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::time::Duration;

use dist_core::backend::{Op, Signature, disagreement, name_ranks};
use dist_core::{Error, ErrorKind, OpKind};

use super::Control;
use super::message::Status;
use crate::lock;

/// How long the ranks have to answer. The monitor answers, so only a paused or cut-off rank
/// stays silent.
const ANSWER_WAIT: Duration = Duration::from_secs(1);
const MOST_LISTED: usize = 16;

type Statuses = BTreeMap<usize, Status>;

impl Control {
    /// The ranks' statuses, once they are `enough` or time is up; or the verdict of another rank.
    fn inquire(&self, enough: impl Fn(&Statuses) -> bool) -> Result<Statuses, Error> {
        self.act(|state| self.share_status(state));
        let statuses = || -> Statuses {
            let state = lock(&self.state);
            state.statuses.iter().map(|(&rank, (_, status))| (rank, status.clone())).collect()
        };
        self.watch_for(ANSWER_WAIT, || {
            (self.failure().is_some() || enough(&statuses())).then_some(())
        });
        self.failure().map_or_else(|| Ok(statuses()), Err)
    }

    /// The error for this rank's `call`, given that `other` rank is in `theirs`.
    pub(crate) fn explain_mismatch(
        &self,
        call: Signature,
        (other, theirs): (usize, Signature),
    ) -> Error {
        let has_arrived = |status: &Status| status.call.sequence() >= call.sequence();
        let all_in = |all: &Statuses| all.len() == self.size() && all.values().all(has_arrived);
        let mut calls = match self.inquire(all_in) {
            Ok(statuses) => calls_numbered(call.sequence(), &statuses),
            Err(verdict) => return verdict,
        };
        calls.extend([(self.rank, call), (other, theirs)]);
        self.compare(calls).unwrap_or_else(|| Error::new(ErrorKind::Mismatch, "the calls differ"))
    }

    fn compare(&self, calls: BTreeMap<usize, Signature>) -> Option<Error> {
        disagreement("call", calls.into_iter().map(|(rank, call)| (self.global(rank), call)))
    }

    /// The error for a collective that has waited for `timeout`.
    pub(crate) fn explain_timeout(&self, call: Signature, timeout: Duration) -> Error {
        let statuses = match self.inquire(|all| all.len() == self.size()) {
            Ok(statuses) => statuses,
            Err(verdict) => return verdict,
        };
        if let Some(mismatch) = self.compare(calls_numbered(call.sequence(), &statuses)) {
            return mismatch;
        }
        // A rank that gave up during the inquiry is silent too, but has said why.
        if let Some(cause) = self.left_before(call.sequence()) {
            return cause;
        }
        // A rank that is behind may only be waiting for a silent one, so those come first.
        let mut absent = self.silent(&statuses);
        let is_behind = |status: &Status| status.call.sequence() < call.sequence();
        let is_between_calls = |status: &Status| status.completed == status.call.sequence();
        let behind =
            statuses.iter().filter(|(_, status)| is_behind(status) && is_between_calls(status));
        absent.extend(behind.map(|(&rank, _)| rank));
        if absent.is_empty() {
            let message =
                format!("timed out after {timeout:?}, though every rank had arrived by then");
            return Error::new(ErrorKind::Timeout, message);
        }
        let awaited = name_ranks(absent.iter().map(|&rank| self.global(rank)));
        self.waited_in_vain(timeout, &awaited, &absent, &statuses)
    }

    /// The error for a send or receive that has waited for `timeout`.
    pub(crate) fn explain_silence(&self, op: &Op<'_>, timeout: Duration) -> Error {
        let verb = if op.kind == OpKind::Send { "receive" } else { "send" };
        let statuses = match self.inquire(|all| all.len() == self.size()) {
            Ok(statuses) => statuses,
            Err(verdict) => return verdict,
        };
        // The peer may only be waiting for a silent rank. But ranks that have left are silent too,
        // so after a departure a rank is suspect only if one that left has blamed it.
        let mut suspects = self.silent(&statuses);
        let blamed: Vec<_> =
            lock(&self.state).departures.values().map(|it| it.cause.as_ref()?.peer()).collect();
        if suspects.contains(&op.peer) {
            suspects.clear();
        }
        suspects.retain(|&rank| blamed.is_empty() || blamed.contains(&Some(self.global(rank))));
        suspects.push(op.peer);
        let awaited = format!("rank {} to {verb} tag {}", self.global(op.peer), op.tag);
        self.waited_in_vain(timeout, &awaited, &suspects, &statuses)
    }

    /// The error for a set-up that has ended in `timeout`, if a silent rank is holding it up.
    pub(crate) fn explain_stall(&self, timeout: Duration) -> Option<Error> {
        let statuses = match self.inquire(|all| all.len() == self.size()) {
            Ok(statuses) => statuses,
            Err(verdict) => return Some(verdict),
        };
        // Ranks that wait for the roster from a silent one are silent too, but come after it.
        let first = *self.silent(&statuses).first()?;
        let awaited = format!("rank {} to connect", self.global(first));
        Some(self.waited_in_vain(timeout, &awaited, &[first], &statuses))
    }

    fn silent(&self, statuses: &Statuses) -> Vec<usize> {
        (0..self.size()).filter(|rank| !statuses.contains_key(rank)).collect()
    }

    /// Blames the first of `suspects`.
    fn waited_in_vain(
        &self,
        timeout: Duration,
        awaited: &str,
        suspects: &[usize],
        all: &Statuses,
    ) -> Error {
        let mut message = format!("timed out after {timeout:?} waiting for {awaited}");
        for &rank in suspects.iter().take(MOST_LISTED) {
            let _ = write!(message, "\n  {}: ", self.describe(rank));
            let Some(Status { call, pending, .. }) = all.get(&rank) else {
                message.push_str("does not answer; it is suspended or cut off");
                continue;
            };
            let _ = match pending {
                Some(pending) => write!(message, "is waiting in {pending}"),
                None => write!(message, "is running"),
            };
            let _ = match call.sequence() {
                0 => write!(message, "; it has made no collective call in this group"),
                _ => write!(message, "; its last collective in this group was {call}"),
            };
        }
        Error::new(ErrorKind::Timeout, message).with_peer(self.global(suspects[0]))
    }
}

fn calls_numbered(sequence: u64, statuses: &Statuses) -> BTreeMap<usize, Signature> {
    let calls = statuses.iter().map(|(&rank, status)| (rank, status.call));
    calls.filter(|(_, call)| call.sequence() == sequence).collect()
}
