//! Putting all hosts on one clock. A collective ends at nearly one moment on all its ranks, so
//! hosts' clocks differ by the median of the differences between those ends.

use std::collections::{BTreeMap, HashMap};

use super::Slice;
use crate::flight::record::State;

pub(super) fn align(slices: &mut [Slice<'_>]) {
    let mut ends: HashMap<_, BTreeMap<&str, i128>> = HashMap::new();
    for Slice { record, group, call, end, .. } in &*slices {
        if let Some(sequence) =
            call.sequence.filter(|_| call.state == State::Done && !call.on_device)
        {
            ends.entry((&group.id, sequence)).or_default().entry(&record.host).or_insert(*end);
        }
    }
    let mut offsets: HashMap<&str, i128> = HashMap::new();
    for slice in &*slices {
        // A host that shares no collective with those before it keeps its own clock.
        if offsets.contains_key(&*slice.record.host) {
            continue;
        }
        let mut found = vec![(&*slice.record.host, 0)];
        while !found.is_empty() {
            offsets.extend(found);
            let mut differences: HashMap<&str, Vec<i128>> = HashMap::new();
            for hosts in ends.values() {
                let Some(known) =
                    hosts.iter().find_map(|(host, end)| Some(end - offsets.get(host)?))
                else {
                    continue;
                };
                for (host, end) in hosts.iter().filter(|(host, _)| !offsets.contains_key(*host)) {
                    differences.entry(host).or_default().push(end - known);
                }
            }
            let median = |(host, mut all): (_, Vec<i128>)| {
                all.sort_unstable();
                (host, all[all.len() / 2])
            };
            found = differences.into_iter().map(median).collect();
        }
    }
    for slice in slices {
        let offset = offsets[&*slice.record.host];
        (slice.start, slice.end) = (slice.start - offset, slice.end - offset);
    }
}
