//! Verdicts and traces from made-up records, whose true times are known.

use dist_core::flight::{FlightRecord, diagnose, write_trace};
use serde_json::{Value, json};

const NOW: u64 = 1_800_000_000_000_000_000;

/// Times are microseconds from `NOW`, and a call with no end is pending.
fn call(operation: &str, number: u64, start: u64, end: Option<u64>) -> Value {
    let is_message = ["send", "recv"].contains(&operation);
    json!({
        "operation": operation, "sequence": (!is_message).then_some(number), "dtype": "u8", "count": 1,
        "on_device": false, "call": format!("{operation} {number}"), "site": "a.rs:1:1",
        "state": if end.is_some() { "done" } else { "started" },
        "peer": is_message.then_some(number), "tag": is_message.then_some(0),
        "start": NOW + start * 1000, "end": end.map(|end| NOW + end * 1000),
    })
}

fn group(name: &str, members: &[usize], calls: &[Value]) -> Value {
    json!({"id": name, "name": name, "members": members, "failure": null, "calls": calls})
}

/// The clock of host `b` is a second ahead.
fn record(rank: usize, host: &str, mut groups: Vec<Value>) -> FlightRecord {
    let ahead = if host == "b" { 1_000_000_000 } else { 0 };
    for call in groups.iter_mut().flat_map(|group| group["calls"].as_array_mut().unwrap()) {
        for field in ["start", "end"] {
            call[field] = json!(call[field].as_u64().map(|time| time + ahead));
        }
    }
    let time = NOW + ahead + 720_000_000_000;
    let record = json!({"version": 2, "world": "w", "rank": rank, "host": host, "pid": rank, "time": time, "groups": groups});
    serde_json::from_value(record).unwrap()
}

fn verdict(records: &[FlightRecord]) -> String {
    diagnose(records).split("\n\n").next().unwrap().to_owned()
}

#[test]
fn a_chain_through_ten_thousand_groups_ends_at_its_last_rank() {
    let link = |low: usize, calls: &[Value]| group(&format!("g{low}"), &[low, low + 1], calls);
    let records = Vec::from_iter((0..=10_000).map(|rank: usize| {
        let behind = rank.checked_sub(1).map(|low| link(low, &[call("barrier", 1, 0, Some(1))]));
        let ahead = (rank < 10_000).then(|| link(rank, &[call("barrier", 2, 2, None)]));
        record(rank, "a", behind.into_iter().chain(ahead).collect())
    }));
    assert_eq!(
        verdict(&records),
        "ranks 0-9999 wait for rank 10000 (a, pid 10000), which has been in its own code for 11 min, \
         since barrier #1 on group g9999 at a.rs:1:1"
    );
}

#[test]
fn a_device_waits_for_the_ranks_that_have_not_enqueued_its_calls() {
    let rank = |rank, collectives, messages: Value| {
        let mut enqueued = call("all_reduce", collectives, 0, Some(1));
        enqueued["on_device"] = json!(true);
        let mut group = group("g", &[0, 1, 2], &[enqueued]);
        (group["collectives"], group["device_messages"]) = (json!([0, collectives]), messages);
        record(rank, "a", vec![group])
    };
    let behind = [rank(0, 9, json!([])), rank(1, 7, json!([])), rank(2, 8, json!([]))];
    assert!(verdict(&behind).starts_with("ranks 0, 2 wait for rank 1 ("));
    let unsent = [rank(0, 9, json!([[2, 4]])), rank(1, 9, json!([])), rank(2, 9, json!([[0, 3]]))];
    assert!(verdict(&unsent).starts_with("rank 0 waits for rank 2 ("));
    let level = [rank(0, 9, json!([[2, 4]])), rank(1, 9, json!([])), rank(2, 9, json!([[0, 4]]))];
    assert!(diagnose(&level).starts_with("group g"));
    let dropped = [rank(0, 9, json!([[2, 4]])), rank(1, 9, json!([])), record(2, "a", vec![])];
    assert!(diagnose(&dropped).starts_with("group g"), "{}", diagnose(&dropped));
}

#[test]
fn a_rank_with_no_record_comes_before_one_in_its_own_code() {
    let waiting = record(0, "a", vec![group("g", &[0, 1, 2], &[call("barrier", 1, 0, None)])]);
    let records = [waiting, record(1, "a", vec![group("g", &[0, 1, 2], &[])])];
    assert_eq!(
        verdict(&records),
        "rank 0 waits for rank 2, which has left no record\nalso waited for: rank 1"
    );
}

#[test]
fn a_trace_has_one_clock_and_splits_calls_where_the_last_rank_arrives() {
    let early = [
        call("barrier", 1, 0, Some(50)),
        call("recv", 1, 60, Some(100)),
        call("send", 1, 110, Some(111)),
    ];
    let late = [
        call("barrier", 1, 40, Some(50)),
        call("send", 0, 90, Some(92)),
        call("recv", 0, 120, Some(123)),
    ];
    let records = [
        record(0, "a", vec![group("\"g\"", &[0, 1], &early)]),
        record(1, "b", vec![group("\"g\"", &[0, 1], &late)]),
    ];
    let mut trace = Vec::new();
    write_trace(&records, &mut trace).unwrap();
    let trace: Value = serde_json::from_slice(&trace).unwrap();
    let spans = |pid: usize, category: &str| {
        let events = trace["traceEvents"].as_array().unwrap().iter();
        let ours = events.filter(|it| it["pid"] == pid && it["cat"] == category);
        Vec::from_iter(ours.map(|it| [&it["ts"], &it["dur"]].map(|it| it.as_f64().unwrap() as u64)))
    };
    assert_eq!(spans(1, "waiting"), [[0, 40], [60, 30]]);
    assert_eq!(spans(1, "moving"), [[40, 10], [90, 10], [110, 1]]);
    assert!(spans(2, "waiting").is_empty());
    assert_eq!(spans(2, "moving"), [[40, 10], [90, 2], [120, 3]]);
}

#[test]
fn a_receive_finds_its_send_although_that_was_noted_late_or_the_records_begin_apart() {
    let sends = [100, 203, 303, 403].map(|at| call("send", 1, at, Some(at)));
    let receives = [201, 301, 401].map(|end| call("recv", 0, end - 50, Some(end)));
    let records = [(0, &sends[..]), (1, &receives)]
        .map(|(rank, calls)| record(rank, "a", vec![group("g", &[0, 1], calls)]));
    let mut trace = Vec::new();
    write_trace(&records, &mut trace).unwrap();
    let trace: Value = serde_json::from_slice(&trace).unwrap();
    let waits = trace["traceEvents"].as_array().unwrap().iter().filter(|it| it["cat"] == "waiting");
    assert_eq!(Vec::from_iter(waits.map(|it| it["dur"].as_f64().unwrap())), [50.0; 3]);
}
