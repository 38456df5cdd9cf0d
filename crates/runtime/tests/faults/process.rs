//! What a rank does to processes, and what it finds out about its own.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use dist_runtime::{Group, Job, Result};
use rustix::process::{Pid, Signal, getpid, kill_process};

use crate::LONG;

pub(crate) fn signal(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

pub(crate) fn die() -> ! {
    kill_process(getpid(), Signal::KILL).unwrap();
    hang()
}

/// A signal to the whole process would let this thread run on, until another had taken it.
pub(crate) fn suspend() {
    signal_hook::low_level::raise(signal_hook::consts::SIGSTOP).unwrap();
}

/// Waits until the process or thread with this folder in `/proc` is in `state`, such as `S` or `T`.
pub(crate) fn await_state(folder: &Path, state: char) {
    let started = Instant::now();
    let stat = || fs::read_to_string(folder.join("stat")).unwrap();
    while !stat().rsplit_once(") ").unwrap().1.starts_with(state) {
        assert!(started.elapsed() < LONG, "{}", stat());
        std::thread::sleep(Duration::from_millis(1));
    }
}

pub(crate) fn hang() -> ! {
    loop {
        std::thread::park();
    }
}

/// Each rank's process, and how errors name it.
pub(crate) fn introduce(group: &Group) -> Result<Vec<(u32, String)>> {
    let (rank, host, pid) = (group.global_rank(), &group.options().host, std::process::id());
    group.all_gather_value(&(pid, format!("rank {rank} ({host}, pid {pid})")))
}

/// The time on a clock that all processes share.
pub(crate) fn now() -> Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap()
}

pub(crate) fn note_the_time(job: &Job) -> Result<()> {
    job.store().set("time", now().as_secs_f64().to_string().as_bytes())
}

pub(crate) fn time_since_noted(job: &Job) -> Result<Duration> {
    let now = now();
    let noted = String::from_utf8(job.store().get("time", LONG)?).unwrap();
    Ok(now.saturating_sub(Duration::from_secs_f64(noted.parse().unwrap())))
}

/// What each open descriptor refers to, such as `socket:[4711]`.
pub(crate) fn descriptors() -> Vec<String> {
    let entries = fs::read_dir("/proc/self/fd").unwrap().flatten();
    let targets = entries.filter_map(|entry| fs::read_link(entry.path()).ok());
    targets.map(|target| target.display().to_string()).collect()
}

/// The lines of the memory map that other processes could share.
pub(crate) fn shared_mappings() -> Vec<String> {
    let map = fs::read_to_string("/proc/self/maps").unwrap();
    map.lines().filter(|line| line.contains(" rw-s ")).map(str::to_owned).collect()
}

/// A number from the process's status, such as `Threads`, or `VmRSS` in KiB.
pub(crate) fn status(field: &str) -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.trim_matches(|c: char| !c.is_ascii_digit()).parse().unwrap()
}

/// How long the live threads have run.
pub(crate) fn cpu_time() -> Duration {
    let of_thread = |thread: fs::DirEntry| {
        let stat = fs::read_to_string(thread.path().join("stat")).unwrap();
        let fields = stat.rsplit_once(") ").unwrap().1.split(' ');
        fields.skip(11).take(2).map(|ticks| ticks.parse::<u64>().unwrap()).sum::<u64>()
    };
    Duration::from_millis(
        10 * fs::read_dir("/proc/self/task").unwrap().flatten().map(of_thread).sum::<u64>(),
    )
}
