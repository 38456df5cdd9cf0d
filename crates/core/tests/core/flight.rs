//! Flight records that a release wrote must open in every later one.

use std::path::Path;

use dist_core::flight::{FlightRecord, diagnose, write_trace};
use serde_json::json;

#[test]
fn records_of_format_1_still_open_whole() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/core/flight_v1");
    let files = ["rank0.json", "rank1.json"].map(|name| folder.join(name));
    let records = files.each_ref().map(|file| FlightRecord::read(file).unwrap());
    for (file, record) in files.iter().zip(&records) {
        let stored: serde_json::Value =
            serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap();
        assert_eq!(serde_json::to_value(record).unwrap(), stored);
    }
    let findings = diagnose(&records);
    for call in
        ["rank 0: all_reduce #2 (f32, sum, count 2)", "rank 1: all_reduce #2 (f32, sum, count 4)"]
    {
        assert!(findings.contains(call), "{findings}");
    }
    let refusal = write_trace(&records, std::io::sink()).unwrap_err();
    assert!(refusal.message().contains("version 1, which has no times"), "{refusal}");
}

#[test]
fn records_of_format_1_give_a_verdict_too() {
    let record = |rank: usize, calls| {
        let group =
            json!({"id": "g", "name": "g", "members": [3, 5], "failure": null, "calls": calls});
        let record = json!({"version": 1, "world": "w", "rank": rank, "host": "a", "pid": 9, "groups": [group]});
        serde_json::from_value::<FlightRecord>(record).unwrap()
    };
    let receive = json!({
        "operation": "recv", "sequence": null, "dtype": "u8", "count": 1, "on_device": false,
        "call": "recv (u8, count 1, from group rank 1, tag 0)", "site": "a.rs:1:1", "state": "failed",
    });
    let findings = diagnose(&[record(3, json!([receive])), record(5, json!([]))]);
    assert!(
        findings.starts_with("rank 3 waits for rank 5 (a, pid 9), which is in its own code"),
        "{findings}"
    );
}
