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
            lock(&self.state).statuses.iter().map(|(&rank, &(_, status))| (rank, status)).collect()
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
        // A rank that is behind may only be waiting for a silent one, so those come first.
        let mut absent: Vec<_> =
            (0..self.size()).filter(|rank| !statuses.contains_key(rank)).collect();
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
        self.waited_in_vain(timeout, "", &absent, &statuses)
    }

    /// The error for a send or receive that has waited for `timeout`.
    pub(crate) fn explain_silence(&self, op: &Op<'_>, timeout: Duration) -> Error {
        let verb = if op.kind == OpKind::Send { "receive" } else { "send" };
        match self.inquire(|all| all.contains_key(&op.peer)) {
            Ok(all) => self.waited_in_vain(
                timeout,
                &format!(" to {verb} tag {}", op.tag),
                &[op.peer],
                &all,
            ),
            Err(verdict) => verdict,
        }
    }

    fn waited_in_vain(
        &self,
        timeout: Duration,
        to_do: &str,
        absent: &[usize],
        all: &Statuses,
    ) -> Error {
        let ranks = name_ranks(absent.iter().map(|&rank| self.global(rank)));
        let mut message = format!("timed out after {timeout:?} waiting for {ranks}{to_do}");
        for &rank in absent.iter().take(MOST_LISTED) {
            let _ = write!(message, "\n  {}: ", self.describe(rank));
            let _ = match all.get(&rank) {
                None => write!(message, "does not answer; it is suspended or cut off"),
                Some(status) if status.call.sequence() == 0 => {
                    write!(message, "is running, and has made no collective call in this group")
                }
                Some(status) => {
                    write!(message, "is running; its last collective was {}", status.call)
                }
            };
        }
        Error::new(ErrorKind::Timeout, message).with_peer(self.global(absent[0]))
    }
}

fn calls_numbered(sequence: u64, statuses: &Statuses) -> BTreeMap<usize, Signature> {
    let calls = statuses.iter().map(|(&rank, status)| (rank, status.call));
    calls.filter(|(_, call)| call.sequence() == sequence).collect()
}
