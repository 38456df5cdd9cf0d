//! Records and statuses whose fields hold anything. They are read as postcard, in which a changed
//! byte changes a field, where in JSON it would mostly break the syntax.

use std::time::Duration;

use dist_core::flight::{FlightRecord, Status, Survey, diagnose, write_trace};

pub(crate) fn records(bytes: &[u8]) {
    let Ok(records) = postcard::from_bytes::<Vec<FlightRecord>>(bytes) else { return };
    diagnose(&records);
    let mut trace = Vec::new();
    if write_trace(&records, &mut trace).is_ok() {
        serde_json::from_slice::<serde_json::Value>(&trace).unwrap();
    }
}

pub(crate) fn statuses(bytes: &[u8]) {
    let Ok(statuses) = postcard::from_bytes::<Vec<Status>>(bytes) else { return };
    let statuses = statuses.into_iter().map(|status| (status.process.rank, status)).collect();
    let verdict = Survey { statuses, ..Survey::default() }.verdict(Duration::ZERO);
    assert!(verdict.waiting_for.is_sorted(), "{verdict}");
}
