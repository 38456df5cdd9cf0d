//! What one or two samples of a job show.

use std::collections::BTreeMap;
use std::time::Duration;

use dist_core::Process;
use dist_core::flight::{Activity, Status, Survey, Verdict};
use dist_status::Sample;
use serde_json::{Value, json};

/// A straggler has waited at least this much less of the time than most others have.
const STRAGGLES: f64 = 0.25;
/// From this much, they are waiting for it even if no wait is long enough to be caught.
const HOLDS_UP: f64 = 0.5;

#[derive(Clone, Copy)]
pub(super) struct Rates {
    /// In a second.
    pub(super) calls: f64,
    pub(super) bytes: f64,
    /// The share of the time that the rank has waited.
    pub(super) waiting: f64,
}

pub(super) struct Straggler<'a> {
    pub(super) process: &'a Process,
    pub(super) waiting: f64,
    /// The median of the other ranks.
    pub(super) others: f64,
}

pub(super) struct Report<'a> {
    pub(super) survey: &'a Survey,
    pub(super) verdict: Verdict,
    pub(super) rates: BTreeMap<usize, Rates>,
    pub(super) straggler: Option<Straggler<'a>>,
}

impl<'a> Report<'a> {
    pub(super) fn new(earlier: Option<&Sample>, sample: &'a Sample) -> Self {
        let survey = &sample.survey;
        let rates = |(rank, status): (&usize, &Status)| {
            let (before, now) = (earlier?.survey.statuses.get(rank)?.totals, status.totals);
            let seconds = (sample.times[rank] - earlier?.times[rank]).as_secs_f64();
            let rates = Rates {
                calls: now.calls.saturating_sub(before.calls) as f64 / seconds,
                bytes: now.bytes.saturating_sub(before.bytes) as f64 / seconds,
                waiting: (now.waited.saturating_sub(before.waited).as_secs_f64() / seconds)
                    .min(1.0),
            };
            Some((*rank, rates))
        };
        let rates = BTreeMap::from_iter(survey.statuses.iter().filter_map(rates));
        let mut shares = Vec::from_iter(rates.iter().map(|(rank, it)| (it.waiting, rank)));
        shares.sort_by(|a, b| a.0.total_cmp(&b.0));
        let straggler = shares.split_first().and_then(|(&(waiting, rank), others)| {
            let others = others.get(others.len() / 2)?.0;
            (others - waiting >= STRAGGLES).then(|| Straggler {
                process: &survey.statuses[rank].process,
                waiting,
                others,
            })
        });
        Self { survey, verdict: sample.verdict(Duration::ZERO), rates, straggler }
    }

    pub(super) fn waiting_for(&self) -> Vec<usize> {
        let slow = self.straggler.iter().filter(|it| it.others - it.waiting >= HOLDS_UP);
        match &self.verdict.waiting_for[..] {
            [] => slow.map(|it| it.process.rank).collect(),
            ends => ends.to_vec(),
        }
    }

    /// The verdict, and the straggler if that adds to it.
    pub(super) fn summary(&self) -> String {
        let has_calls = self.rates.values().any(|it| it.calls > 0.0);
        let straggler = self.straggler.as_ref().filter(|_| has_calls).map(|it| {
            let [its, others] = [it.waiting, it.others].map(|share| share * 100.0);
            format!(
                "{} is the straggler: it waits {its:.0}% of the time, and the others {others:.0}%",
                it.process
            )
        });
        let has_findings = !self.verdict.findings.is_empty() || straggler.is_none();
        Vec::from_iter(has_findings.then(|| self.verdict.to_string()).into_iter().chain(straggler))
            .join("\n")
    }

    pub(super) fn json(&self) -> Value {
        let call = |it: &Activity| {
            let seconds = it.age.map(|age| age.as_secs_f64());
            json!({"operation": it.operation, "call": it.call, "group": it.group, "site": it.site, "seconds": seconds})
        };
        let rank = |process: &Process, state: &str, more: Value| {
            let mut all = json!({"rank": process.rank, "host": process.host, "pid": process.pid, "state": state});
            if let Some((all, more)) = all.as_object_mut().zip(more.as_object()) {
                all.extend(more.clone());
            }
            (process.rank, all)
        };
        let answers = self.survey.statuses.values().map(|status| {
            let (waits, rates) =
                (Vec::from_iter(status.waits().map(call)), self.rates.get(&status.process.rank));
            let state = if waits.is_empty() { "own_code" } else { "waiting" };
            let more = json!({
                "waits": waits,
                "last_call": status.last.as_ref().map(call),
                "calls": status.totals.calls,
                "bytes": status.totals.bytes,
                "waited_seconds": status.totals.waited.as_secs_f64(),
                "calls_per_second": rates.map(|it| it.calls),
                "bytes_per_second": rates.map(|it| it.bytes),
                "waiting_share": rates.map(|it| it.waiting),
            });
            rank(&status.process, state, more)
        });
        let silences = self.survey.silences.values().map(|it| {
            rank(&it.process, if it.has_ended { "ended" } else { "silent" }, json!({"why": it.why}))
        });
        json!({
            "waiting_for": self.waiting_for(),
            "verdict": self.summary(),
            "straggler": self.straggler.as_ref().map(|it| it.process.rank),
            "ranks": Vec::from_iter(BTreeMap::from_iter(answers.chain(silences)).into_values()),
        })
    }
}
