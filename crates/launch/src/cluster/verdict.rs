//! How the nodes agree on one attempt.
//!
//! | key | from | holds |
//! |---|---|---|
//! | `stop` | the first node to see the attempt end | that node's rank |
//! | `report/NODE` | each node, once its workers are gone | its part of the outcome |
//! | `verdict` | node 0, once all have reported or are lost | the whole outcome |
//!
//! Every node decides from the verdict alone whether to restart, so all decide alike.

use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use dist_core::{Error, ErrorKind, Result, Store};
use dist_store::TcpStore;

use super::{OVER, decode, encode, presence_key};
use crate::events::Event;
use crate::{Outcome, start_thread};

/// How often node 0 looks for lost launchers.
const GLANCE: Duration = Duration::from_millis(250);
/// Each node reports this many of its failures, which bounds the verdict's size.
const MOST_FAILURES: usize = 256;

#[derive(Clone)]
pub(super) struct Round {
    pub(super) store: Arc<TcpStore>,
    pub(super) attempt: usize,
    pub(super) node_rank: usize,
    pub(super) launchers: Arc<[String]>,
    pub(super) max_restarts: usize,
    /// How long a node may take to report after the stop.
    pub(super) patience: Duration,
}

/// An attempt whose verdict is still to come.
pub(crate) struct Pending {
    round: Round,
    verdict: JoinHandle<Result<Outcome>>,
}

impl Pending {
    /// Reports this node's part, and waits for the whole.
    pub(crate) fn settle(self, mut here: Outcome) -> Result<Outcome> {
        let Self { round, verdict } = self;
        here.put_cause_first();
        here.failures.truncate(MOST_FAILURES);
        if !here.success() {
            let _ = round.stop(round.node_rank);
        }
        let reported = round.store.set(&round.report_key(round.node_rank), &encode(&here)?);
        let verdict =
            reported.and_then(|()| verdict.join().unwrap_or_else(|p| std::panic::resume_unwind(p)));
        verdict.map_err(|error| {
            let here = here.failures.first().map(|first| format!("\n  on this node, {first}"));
            let message =
                format!("lost the launcher of node 0: {error}{}", here.unwrap_or_default());
            Error::new(error.kind(), message)
        })
    }
}

impl Round {
    pub(super) fn begin(self, events: Sender<Event>) -> Result<Pending> {
        let round = self.clone();
        let follower = start_thread("dist-follow", move || {
            // A job may run for any time, and a lost store ends the wait.
            let stopped = round.store.get(&round.key("stop"), Duration::MAX);
            let _ = events.send(Event::Stop(round.attempt));
            stopped?;
            decode(&round.store.get(&round.key("verdict"), round.patience.saturating_mul(2))?)
        })?;
        let round = self.clone();
        let judge =
            (self.node_rank == 0).then(|| start_thread("dist-judge", move || round.judge()));
        Ok(Pending { round: self, verdict: judge.transpose()?.unwrap_or(follower) })
    }

    /// Ends the attempt on behalf of `node`, and returns the node that did so first.
    pub(super) fn stop(&self, node: usize) -> Result<usize> {
        decode(
            &self.store.compare_set(&self.key("stop"), b"", &encode(&node)?)?.unwrap_or_default(),
        )
    }

    fn judge(&self) -> Result<Outcome> {
        let mut reports = self.collect()?;
        let first = self.stop(0)?.min(reports.len() - 1);
        let mut outcome = reports.remove(first);
        reports.into_iter().for_each(|later| outcome.merge(later));
        outcome.restarts = self.attempt;
        outcome.put_cause_first();
        outcome.failures.truncate(MOST_FAILURES);
        if outcome.deserves_restart(self.max_restarts) {
            self.store.clear_pytorch_keys()?;
        } else {
            self.store.set(OVER, b"")?;
        }
        self.store.set(&self.key("verdict"), &encode(&outcome)?)?;
        Ok(outcome)
    }

    fn collect(&self) -> Result<Vec<Outcome>> {
        let mut reports: Vec<Option<Outcome>> = vec![None; self.launchers.len()];
        let mut stopped_at = None;
        while let Some(awaited) = reports.iter().position(Option::is_none) {
            match self.store.get(&self.report_key(awaited), GLANCE) {
                Ok(report) => reports[awaited] = Some(decode(&report)?),
                Err(error) if error.kind() != ErrorKind::Timeout => return Err(error),
                Err(_) => {
                    if self.store.try_get(&self.key("stop"))?.is_some() {
                        stopped_at.get_or_insert_with(Instant::now);
                    }
                    let overdue =
                        stopped_at.is_some_and(|at: Instant| at.elapsed() > self.patience);
                    let others = reports.iter_mut().enumerate().skip(1);
                    for (node, report) in others.filter(|(_, report)| report.is_none()) {
                        *report = self.last_word(node, overdue)?;
                    }
                }
            }
        }
        Ok(reports.into_iter().flatten().collect())
    }

    /// A node's report, or one in its name if its launcher is gone.
    fn last_word(&self, node: usize, overdue: bool) -> Result<Option<Outcome>> {
        if !overdue && self.store.try_get(&presence_key(node))?.is_some() {
            return Ok(None);
        }
        if let Some(report) = self.store.try_get(&self.report_key(node))? {
            return decode(&report).map(Some);
        }
        self.stop(node)?;
        let message = format!(
            "lost the launcher of node {node} ({}): it was killed, hangs, or cannot be reached",
            self.launchers[node]
        );
        let trouble = Some(Error::new(ErrorKind::PeerLost, message));
        Ok(Some(Outcome { trouble, ..Outcome::default() }))
    }

    fn key(&self, name: &str) -> String {
        format!("launch/{}/{name}", self.attempt)
    }

    fn report_key(&self, node: usize) -> String {
        self.key(&format!("report/{node}"))
    }
}
