//! A report for people: the verdict, and a row for each set of ranks that do the same.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::time::Duration;

use dist_core::Process;
use dist_core::flight::{Activity, Ranks, Span, Status};

use super::report::{Rates, Report};

const MOST_ROWS: usize = 16;
/// A job this small has a row for each rank.
const FEW_RANKS: usize = 8;
const WIDEST_RANKS: usize = 28;

/// One rank's state. Ranks share a row if it differs in no more than the call's number or peer.
struct State<'a> {
    process: &'a Process,
    lead: &'a str,
    call: Option<&'a Activity>,
    further_waits: usize,
    age: Option<Duration>,
}

impl<'a> State<'a> {
    fn of(status: &'a Status) -> Self {
        let (process, further_waits) = (&status.process, status.waits().count().saturating_sub(1));
        match (status.waits().max_by_key(|wait| wait.age), &status.last) {
            (Some(wait), _) => {
                Self { process, lead: "in", call: Some(wait), further_waits, age: wait.age }
            }
            (None, last) => {
                let lead =
                    if last.is_some() { "own code, since" } else { "own code, with no call yet" };
                Self { process, lead, call: last.as_ref(), further_waits, age: status.idle }
            }
        }
    }
}

pub(super) fn render(report: &Report<'_>, shows_all: bool) -> String {
    let silent = report.survey.silences.values();
    let silent = silent.map(|it| State {
        process: &it.process,
        lead: &it.why,
        call: None,
        further_waits: 0,
        age: None,
    });
    let states = Vec::from_iter(report.survey.statuses.values().map(State::of).chain(silent));
    let (is_unmerged, culprits) =
        (shows_all || states.len() <= FEW_RANKS, HashSet::<_>::from_iter(report.waiting_for()));
    let mut rows: BTreeMap<_, Vec<&State<'_>>> = BTreeMap::new();
    for state in &states {
        let (rank, call) =
            (state.process.rank, state.call.map(|it| (&it.operation, &it.group, &it.site)));
        rows.entry((is_unmerged.then_some(rank), !culprits.contains(&rank), state.lead, call))
            .or_default()
            .push(state);
    }
    let mut rows = Vec::from_iter(rows.into_values());
    if !is_unmerged {
        rows.sort_by_key(|row| (!culprits.contains(&row[0].process.rank), row[0].process.rank));
    }
    let hidden = if shows_all { Vec::new() } else { rows.split_off(rows.len().min(MOST_ROWS)) };
    let head = ["RANKS", "HOST", "PID", "CALLS/S", "WAITING", "FOR", "STATE"].map(String::from);
    let rows = Vec::from_iter([head].into_iter().chain(rows.iter().map(|row| cells(report, row))));
    let widths: [_; 7] =
        std::array::from_fn(|at| rows.iter().map(|row| row[at].chars().count()).max().unwrap_or(0));
    let line = |row: &[String; 7]| {
        let padded = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  "));
        String::from_iter(padded).trim_end().to_owned()
    };
    let mut lines =
        Vec::from_iter([report.summary(), String::new()].into_iter().chain(rows.iter().map(line)));
    if !hidden.is_empty() {
        let ranks: usize = hidden.iter().map(Vec::len).sum();
        lines.push(format!(
            "and {ranks} ranks in {} more states; --all shows each rank",
            hidden.len()
        ));
    }
    // Names of groups and hosts are the job's, and must not steer the terminal.
    lines.join("\n").replace(|it: char| it.is_control() && it != '\n', "?")
}

fn cells(report: &Report<'_>, row: &[&State<'_>]) -> [String; 7] {
    let first = row[0];
    let ranks = Ranks::from_iter(row.iter().map(|it| it.process.rank)).to_string();
    let ranks = match ranks.split_once(' ').map_or("", |(_, numbers)| numbers) {
        numbers if numbers.len() > WIDEST_RANKS => {
            format!("{} ranks from {}", row.len(), first.process.rank)
        }
        numbers => numbers.to_owned(),
    };
    let host = match BTreeSet::from_iter(row.iter().map(|it| &it.process.host)).len() {
        1 => first.process.host.clone(),
        hosts => format!("{hosts} hosts"),
    };
    let pid = if row.len() == 1 { first.process.pid.to_string() } else { "-".into() };
    let rates = Vec::from_iter(row.iter().filter_map(|it| report.rates.get(&it.process.rank)));
    let mean = |of: fn(&Rates) -> f64| {
        (!rates.is_empty()).then(|| rates.iter().copied().map(of).sum::<f64>() / rates.len() as f64)
    };
    let calls = mean(|it| it.calls).map(|calls| format!("{calls:.0}"));
    let waiting = mean(|it| it.waiting).map(|share| format!("{:.0}%", share * 100.0));
    let age = row.iter().filter_map(|it| it.age).max().map(|age| Span(age).to_string());
    let mut state = first.lead.to_owned();
    if let Some(call) = first.call {
        let is_one_call = row.iter().all(|it| it.call.is_some_and(|it| it.call == call.call));
        let name = if is_one_call { &call.call } else { &call.operation };
        state += &format!(" {}", Activity { call: name.clone(), ..call.clone() });
    }
    if let Some(more @ 1..) = row.iter().map(|it| it.further_waits).max() {
        state += &format!(", and {more} more");
    }
    let [calls, waiting, age] =
        [calls, waiting, age].map(|cell| cell.unwrap_or_else(|| "-".into()));
    [ranks, host, pid, calls, waiting, age, state]
}
