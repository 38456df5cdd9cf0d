//! Tests of the harness and of the conformance suite.

mod comparison;
mod conformance;
mod fake_server;
mod gpu;
mod mailbox;
mod processes;
mod server;
mod skips;
mod threads;
mod warnings;
mod worlds;

/// Whether the process with this id is gone, or only waits to be reaped.
fn has_ended(pid: &str) -> bool {
    let stat = std::fs::read_to_string(format!("/proc/{}/stat", pid.trim()));
    stat.map_or(true, |stat| stat.contains(") Z "))
}

#[track_caller]
fn assert_mentions(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is missing from:\n{text}");
    }
}

/// Waits for what another process does a moment later.
#[track_caller]
fn assert_eventually(what: &str, holds: impl Fn() -> bool) {
    let started = std::time::Instant::now();
    while !holds() {
        assert!(started.elapsed().as_secs() < 30, "never happened: {what}");
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
}
