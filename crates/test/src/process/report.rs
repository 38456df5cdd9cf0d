//! What a test says about its ranks.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::time::Duration;

use dist_core::{Error, ErrorKind};

use super::supervise::{Process, State};
use crate::skip;

/// The rank's output under a heading, or nothing if it printed nothing.
fn output_of(process: &Process) -> String {
    let text = process.output.text();
    match text.trim_start_matches("\nrunning 1 test\n").trim() {
        "" => String::new(),
        text => format!("\n---- output of rank {} ----\n{text}\n", process.rank),
    }
}

/// Passes the output on to the test runner's capture, and skips past it.
pub(super) fn success(processes: &[Process]) {
    let output: String = processes.iter().map(output_of).collect();
    print!("{output}");
    let skips = output.lines().filter_map(|line| line.strip_prefix(skip::MARK));
    skips.collect::<BTreeSet<_>>().into_iter().for_each(skip::announce);
}

pub(super) fn failure(processes: &[Process], first: usize) -> Error {
    let mut message = String::new();
    let others = processes.iter().filter(|process| process.rank != first);
    for process in [&processes[first]].into_iter().chain(others) {
        let State::Failed(how) = &process.state else { continue };
        let _ = match process.rank {
            rank if rank == first => {
                write!(message, "rank {rank} of {} {how}\n{}", processes.len(), output_of(process))
            }
            rank => write!(message, "\nthen rank {rank} {}", how.lines().next().unwrap_or(how)),
        };
    }
    Error::new(ErrorKind::Remote, message).with_peer(first)
}

pub(super) fn hang(processes: &[Process], calls: &[Option<String>], deadline: Duration) -> Error {
    let mut message = format!("the ranks did not finish within {deadline:?}\n");
    for (Process { rank, state, .. }, calls) in processes.iter().zip(calls) {
        let _ = match (state, calls) {
            (State::Running, Some(calls)) => writeln!(message, "{calls}"),
            (State::Running, None) => {
                writeln!(
                    message,
                    "rank {rank} does not answer: it is stopped, or not at the body yet"
                )
            }
            _ => writeln!(message, "rank {rank} has ended"),
        };
    }
    message.extend(processes.iter().map(output_of));
    Error::new(ErrorKind::Timeout, message)
}
