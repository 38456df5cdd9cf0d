//! The soft limit on descriptors, whose usual 1,024 would cap the size of a job.
#![allow(unsafe_code)]

use std::os::fd::AsRawFd;
use std::os::unix::net::UnixDatagram;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// The soft limit before it was raised, or 0.
static GIVEN: AtomicU64 = AtomicU64::new(0);
/// macOS refuses more than `OPEN_MAX`, although it reports no hard limit.
const MOST_IF_UNLIMITED: u64 = 10_240;

/// Raises this process's soft limit to the hard one, if half of it is in use.
pub fn make_room_for_descriptors() {
    let Rlimit { current: Some(soft), maximum } = getrlimit(Resource::Nofile) else { return };
    let most = maximum.unwrap_or(MOST_IF_UNLIMITED);
    // A new descriptor has the lowest free number.
    let has_room = || UnixDatagram::unbound().is_ok_and(|it| (it.as_raw_fd() as u64) < soft / 2);
    if soft < most && !has_room() {
        _ = GIVEN.compare_exchange(0, soft, Relaxed, Relaxed);
        _ = setrlimit(Resource::Nofile, Rlimit { current: Some(most), maximum });
    }
}

/// Has `command` start with the soft limit that this process was given.
pub fn pass_on_given_limit(command: &mut Command) {
    if let given @ 1.. = GIVEN.load(Relaxed) {
        let limit = Rlimit { current: Some(given), ..getrlimit(Resource::Nofile) };
        // SAFETY: the closure makes one system call, and allocates nothing.
        unsafe { command.pre_exec(move || setrlimit(Resource::Nofile, limit).or(Ok(()))) };
    }
}
