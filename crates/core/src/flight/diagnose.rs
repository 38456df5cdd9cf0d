use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::record::{CallRecord, GroupRecord, State};
use super::{FlightRecord, Status, Survey};
use crate::backend::name_ranks;

/// The records of one group, by global rank.
type Views<'a> = BTreeMap<usize, &'a GroupRecord>;

/// Compares the ranks' records: says who was waited for, and for each group where they diverged.
pub fn diagnose(records: &[FlightRecord]) -> String {
    let mut groups: BTreeMap<_, Views<'_>> = BTreeMap::new();
    for record in records {
        for group in &record.groups {
            let key = (&record.world, &group.name, &group.members, &group.id);
            groups.entry(key).or_default().insert(record.rank, group);
        }
    }
    let mut lines = verdicts(records);
    for ((world, name, members, _), views) in &groups {
        let ranks = name_ranks(members.iter().copied());
        lines.push(format!("group {name} ({ranks}) of world {world:.12}"));
        let findings = findings(members, views);
        if findings.is_empty() {
            lines.push("  the ranks agree, and all calls finished".to_owned());
        }
        lines.extend(findings.iter().map(|line| format!("  {line}")));
    }
    lines.join("\n")
}

/// For each world in which somebody waited.
fn verdicts(records: &[FlightRecord]) -> Vec<String> {
    let mut worlds: BTreeMap<_, Survey> = BTreeMap::new();
    for record in records {
        let survey = worlds.entry(&record.world).or_default();
        survey.statuses.insert(record.rank, Status::of(record, false));
    }
    let verdicts = worlds.values().map(|survey| survey.verdict(Duration::ZERO));
    verdicts.filter(|it| !it.findings.is_empty()).map(|it| format!("{it}\n")).collect()
}

fn findings(members: &[usize], views: &Views<'_>) -> Vec<String> {
    let mut lines = Vec::new();
    let failures = views.iter().filter_map(|(&rank, view)| {
        Some((rank, format!("failed: {}", view.failure.as_ref()?.lines().next()?)))
    });
    lines.extend(by_ranks(failures));
    let silent: Vec<_> = members.iter().copied().filter(|rank| !views.contains_key(rank)).collect();
    if !silent.is_empty() {
        lines.push(format!("no record from {}: dead, stuck or not collected", name_ranks(silent)));
    }
    for on_device in [false, true] {
        lines.extend(divergence(views, on_device));
    }
    let unfinished = views.iter().flat_map(|(&rank, view)| {
        let stuck = |call: &&CallRecord| {
            call.sequence.is_none() && matches!(call.state, State::Started | State::Failed)
        };
        view.calls.iter().filter(stuck).map(move |call| (rank, call.to_string()))
    });
    lines.extend(by_ranks(unfinished));
    lines
}

/// The first collective that the ranks did not all make alike, or that one did not finish.
fn divergence(views: &Views<'_>, on_device: bool) -> Vec<String> {
    let collectives = |view: &'_ GroupRecord| -> BTreeMap<u64, CallRecord> {
        let made = view.calls.iter().filter(|call| call.state != State::Refused);
        let here = made.filter(|call| call.on_device == on_device);
        here.filter_map(|call| Some((call.sequence?, call.clone()))).collect()
    };
    let ranks: Vec<_> = views.iter().map(|(&rank, view)| (rank, collectives(view))).collect();
    let sequences: BTreeSet<_> = ranks.iter().flat_map(|(_, calls)| calls.keys()).collect();
    for &sequence in sequences {
        let made: Vec<_> = ranks.iter().filter_map(|(_, calls)| calls.get(&sequence)).collect();
        let last_before = |calls: &BTreeMap<u64, CallRecord>| {
            let (&last, call) = calls.last_key_value()?;
            (last < sequence).then(|| format!("never got here; its last call was {call}"))
        };
        let behind = ranks.iter().any(|(_, calls)| last_before(calls).is_some())
            || views.values().any(|view| view.calls.is_empty());
        let verdict = if made.iter().any(|call| call.call != made[0].call) {
            "the ranks made different calls"
        } else if behind {
            "not all ranks arrived"
        } else if made.iter().any(|call| call.state != State::Done) {
            "the recorded ranks made the same call, but it did not finish"
        } else {
            continue;
        };
        let each = ranks.iter().map(|(rank, calls)| {
            let call = calls.get(&sequence).map(CallRecord::to_string);
            (*rank, call.or_else(|| last_before(calls)).unwrap_or_else(|| "no such call".into()))
        });
        let details = by_ranks(each).into_iter().map(|line| format!("  {line}"));
        return [format!("at collective #{sequence}, {verdict}:")]
            .into_iter()
            .chain(details)
            .collect();
    }
    Vec::new()
}

/// One line for each distinct text, with the ranks that it is true of; the rarest first.
fn by_ranks(texts: impl Iterator<Item = (usize, String)>) -> Vec<String> {
    let mut ranks: BTreeMap<String, BTreeSet<usize>> = BTreeMap::new();
    for (rank, text) in texts {
        ranks.entry(text).or_default().insert(rank);
    }
    let mut ranks: Vec<_> = ranks.into_iter().collect();
    ranks.sort_by_key(|(_, ranks)| ranks.len());
    ranks.into_iter().map(|(text, ranks)| format!("{}: {text}", name_ranks(ranks))).collect()
}
