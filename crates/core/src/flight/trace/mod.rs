//! Flight records as a timeline, in the JSON form of Chrome's trace events, which Perfetto opens.

mod clocks;
mod waits;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::io::{self, Write};

use serde_json::{Value, json};

use super::FlightRecord;
use super::record::{CallRecord, GroupRecord};
use crate::{Error, ErrorKind, Result};

/// A call on the common clock, in nanoseconds.
struct Slice<'a> {
    record: &'a FlightRecord,
    group: &'a GroupRecord,
    call: &'a CallRecord,
    start: i128,
    end: i128,
}

/// Writes one trace of `records`, with a track for each rank.
///
/// A call on the host is split where the last rank that it needs arrives: before that it waits,
/// and then it moves data.
pub fn write_trace(records: &[FlightRecord], output: impl Write) -> Result<()> {
    if let Some(old) = records.iter().find(|record| record.time.is_none()) {
        let message =
            format!("the record of {} is of version 1, which has no times", old.process());
        return Err(Error::new(ErrorKind::Unsupported, message));
    }
    let mut slices = Vec::new();
    for record in records {
        for (group, call) in
            record.groups.iter().flat_map(|group| group.calls.iter().map(move |it| (group, it)))
        {
            let Some((start, end)) = call.start.zip(call.end.or(record.time)) else { continue };
            slices.push(Slice {
                record,
                group,
                call,
                start: start.into(),
                end: end.max(start).into(),
            });
        }
    }
    clocks::align(&mut slices);
    slices.sort_by_key(|slice| slice.start);
    write(&slices, output).map_err(|cause| Error::io("write the trace", cause))
}

/// The rows of one rank's track. Calls that overlap cannot share one.
#[derive(Default)]
struct Rows {
    count: usize,
    /// The rows in use, each with when it is free again.
    busy: BinaryHeap<Reverse<(i128, usize)>>,
    free: BinaryHeap<Reverse<usize>>,
}

impl Rows {
    /// The row for `slice`, and whether it is new.
    fn place(&mut self, slice: &Slice<'_>) -> (usize, bool) {
        while let Some(&Reverse((_, row))) = self.busy.peek().filter(|it| it.0.0 <= slice.start) {
            self.busy.pop();
            self.free.push(Reverse(row));
        }
        let (row, is_new) = self.free.pop().map_or((self.count, true), |row| (row.0, false));
        self.count += usize::from(is_new);
        self.busy.push(Reverse((slice.end, row)));
        (row, is_new)
    }
}

fn write(slices: &[Slice<'_>], output: impl Write) -> io::Result<()> {
    let (mut output, mut comma) = (io::BufWriter::new(output), "");
    output.write_all(br#"{"displayTimeUnit":"ns","traceEvents":["#)?;
    let mut emit = |event: Value| write!(output, "{}\n{event}", std::mem::replace(&mut comma, ","));
    let mut tracks = BTreeMap::from_iter(
        slices.iter().map(|it| ((it.record.rank, &it.record.host, it.record.pid), 0)),
    );
    for (index, ((rank, host, pid), track)) in tracks.iter_mut().enumerate() {
        *track = index + 1;
        let name = format!("rank {rank} ({host}, pid {pid})");
        emit(json!({"ph": "M", "name": "process_name", "pid": track, "args": {"name": name}}))?;
        emit(
            json!({"ph": "M", "name": "process_sort_index", "pid": track, "args": {"sort_index": index}}),
        )?;
    }
    let origin = slices.first().map_or(0, |first| first.start);
    let (mut rows, mut threads) = (BTreeMap::<_, Rows>::new(), BTreeMap::new());
    for (slice, wait) in slices.iter().zip(waits::find(slices)) {
        let Slice { record, group, call, start, end } = *slice;
        let pid = tracks[&(record.rank, &record.host, record.pid)];
        let (row, is_new) = rows.entry((pid, call.in_background)).or_default().place(slice);
        let next = tracks.len() + threads.len() + 1;
        let tid = *threads.entry((pid, call.in_background, row)).or_insert(next);
        if is_new {
            let name = if call.in_background { "started calls" } else { "calls" };
            emit(
                json!({"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": name}}),
            )?;
        }
        let mut span = |category: &str, name: &str, (start, end): (i128, i128), args: Value| {
            let [ts, dur] = [start - origin, end - start].map(|nanos| nanos as f64 / 1e3);
            emit(
                json!({"ph": "X", "cat": category, "name": name, "pid": pid, "tid": tid, "ts": ts, "dur": dur, "args": args}),
            )
        };
        let name = format!("{} on {}", call.operation, group.name);
        let category = if call.on_device { "enqueuing" } else { "call" };
        span(
            category,
            &name,
            (start, end),
            json!({"call": call.call, "site": call.site, "state": call.state}),
        )?;
        let Some(waits::Wait { until, rank }) = wait else { continue };
        let until = until.clamp(start, end);
        if until > start {
            span("waiting", "waiting", (start, until), json!({"for_rank": rank}))?;
        }
        if until < end {
            span("moving", "moving data", (until, end), json!({}))?;
        }
    }
    output.write_all(b"\n]}\n")?;
    output.flush()
}
