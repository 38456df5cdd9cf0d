//! Flight records that a release wrote must open in every later one.

use std::path::Path;

use dist_core::flight::{FlightRecord, diagnose};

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
}
