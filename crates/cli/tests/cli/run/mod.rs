//! `distctl run`, and programs under other launchers, as real processes.
//!
//! Each test is a few shell lines, in which `distctl` and the examples are on the path.

mod by_hand;
mod elastic;
#[cfg(feature = "etcd")]
mod etcd;
mod gpus;
mod launchers;
mod limits;
mod namespaces;
mod nodes;
mod one_node;
mod output;
mod secret;
mod sites;
mod status;
mod torchrun_flags;
mod two_jobs;

use std::fs;
use std::net::TcpListener;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::{Duration, Instant};

use dist_launch::ProcessTree;
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

const LONG: Duration = Duration::from_secs(180);

/// A shell script at work in a directory of its own. Dropping it ends all that it started.
struct Script {
    tree: ProcessTree,
    dir: TempDir,
}

#[derive(Debug)]
struct Ended {
    code: Option<i32>,
    out: String,
    err: String,
}

fn start(script: &str) -> Script {
    let built = Path::new(env!("CARGO_BIN_EXE_distctl")).parent().unwrap();
    let examples = built.join("examples");
    assert!(
        examples.join("all_reduce").exists(),
        "run `cargo test` with no --test, to build examples"
    );
    let path = format!(
        "{}:{}:{}:/usr/sbin:/sbin",
        examples.display(),
        built.display(),
        std::env::var("PATH").unwrap()
    );
    let dir = tempfile::tempdir().unwrap();
    let file = |name| fs::File::create(dir.path().join(name)).unwrap();
    let mut shell = Command::new("sh");
    shell.args(["-c", script]).current_dir(&dir).env("PATH", path).env("DIST_TIMEOUT", "120");
    shell.env("PROJECT", concat!(env!("CARGO_MANIFEST_DIR"), "/../.."));
    shell.stdin(Stdio::null()).stdout(file("out")).stderr(file("err"));
    Script { tree: ProcessTree::spawn(&mut shell).unwrap(), dir }
}

fn run(script: &str) -> Ended {
    start(script).wait()
}

fn works(script: &str) -> bool {
    run(script).code == Some(0)
}

impl Script {
    fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.dir.path().join(name)).unwrap()).into_owned()
    }

    /// Waits until standard output has `count` lines, and returns them sorted.
    #[track_caller]
    fn lines(&self, count: usize) -> Vec<String> {
        let printed = || self.read("out").matches('\n').count() >= count;
        assert!(within(LONG, printed), "{}{}", self.read("out"), self.read("err"));
        sorted(&self.read("out"))
    }

    /// Signals the shell, or the program that it has become through `exec`.
    fn signal(&self, signal: Signal) {
        send(&self.tree.id().to_string(), signal);
    }

    #[track_caller]
    fn wait(&mut self) -> Ended {
        let status = self.tree.wait_for_exit(LONG).unwrap();
        let (out, err) = (self.read("out"), self.read("err"));
        assert!(status.is_some(), "still running:\n{out}{err}");
        Ended { code: status.and_then(|status| status.code()), out, err }
    }
}

impl Ended {
    /// The sorted lines of standard output of a script that must have succeeded.
    #[track_caller]
    fn lines(&self) -> Vec<String> {
        assert_eq!(self.code, Some(0), "{}{}", self.out, self.err);
        sorted(&self.out)
    }

    #[track_caller]
    fn assert_fails(&self, code: i32, words: &[&str]) {
        let says_all = words.iter().all(|word| self.err.contains(word));
        assert!(self.code == Some(code) && says_all, "wanted {code} and {words:?}: {self:#?}");
    }

    /// Checks the output of `all_reduce`, given the node of each rank.
    #[track_caller]
    fn assert_summed(&self, nodes: &[usize]) {
        let (size, lines) = (nodes.len(), self.lines());
        let (sum, nnodes) = (size * (size + 1) / 2, nodes.iter().max().unwrap() + 1);
        assert_eq!(lines.len(), size, "{self:#?}");
        for (rank, (line, node)) in lines.iter().zip(nodes).enumerate() {
            let neighbours = nodes.iter().filter(|other| *other == node).count();
            let begins = format!("rank {rank}/{size}: sum {sum}, node {node}/{nnodes}, ");
            assert!(
                line.starts_with(&begins) && line.contains(&format!("/{neighbours}, address")),
                "{self:#?}"
            );
        }
    }
}

fn sorted(text: &str) -> Vec<String> {
    let mut lines: Vec<_> = text.lines().map(str::to_owned).collect();
    lines.sort();
    lines
}

fn within(time: Duration, done: impl Fn() -> bool) -> bool {
    let began = Instant::now();
    while !done() && began.elapsed() < time {
        std::thread::sleep(Duration::from_millis(10));
    }
    done()
}

/// The last word of a line, where tests and `all_reduce` print their process id.
fn pid_in(line: &str) -> &str {
    line.rsplit(' ').next().unwrap()
}

fn send(pid: &str, signal: Signal) {
    kill_process(Pid::from_raw(pid.parse().unwrap()).unwrap(), signal).unwrap();
}

fn is_running(pid: &str) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

/// A port below the kernel's own range, so that nothing takes it before the job does.
fn port() -> u16 {
    static NEXT: AtomicU16 = AtomicU16::new(0);
    let base = 4_000 + (std::process::id() % 100) as u16 * 60;
    let mut ports = std::iter::repeat_with(|| base + NEXT.fetch_add(1, Ordering::Relaxed));
    ports.find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok()).unwrap()
}
