//! The failure contract, on real processes: in shared memory, over TCP, and over both at once.
#![cfg(all(feature = "cpu", target_os = "linux"))]

mod deaths;
mod encryption;
mod endurance;
mod explaining;
mod forks;
mod groups;
mod isolation;
mod joining;
mod leaving;
mod mismatches;
mod order;
mod pending;
mod process;
mod recovery;
mod started;
mod strangers;
mod traffic;
mod waiting;

use std::fmt::Debug;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use dist_runtime::{Error, ErrorKind, Group, Init, Job, ReduceOp, Result, World, init};
use dist_test::{Ranks, TestResult};

/// A deadline that no test should reach.
const LONG: Duration = Duration::from_secs(90);
/// How long an error that needs no deadline may take on a loaded machine.
const PROMPT: Duration = Duration::from_secs(20);
/// A deadline that a test means to reach.
const SHORT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Layout {
    Shm,
    Tcp,
    /// Two hosts, each with half of the ranks.
    Mixed,
}

const LAYOUTS: [Layout; 3] = [Layout::Shm, Layout::Tcp, Layout::Mixed];

impl Layout {
    fn ranks(self, size: usize) -> Ranks {
        let ranks = Ranks::new(size).env("DIST_TIMEOUT", LONG.as_secs().to_string());
        match self {
            Self::Shm => ranks.env("DIST_TRANSPORT", "shm"),
            Self::Tcp => ranks.env("DIST_TRANSPORT", "tcp"),
            Self::Mixed => (0..size).fold(ranks.env("DIST_TRANSPORT", "auto"), |ranks, rank| {
                ranks.env_on(rank, "DIST_HOST_NAME", format!("host{}", 2 * rank / size))
            }),
        }
    }
}

/// Runs `body` on `size` ranks in each layout. The `victims` may die or hang.
#[track_caller]
fn everywhere(size: usize, victims: &[usize], body: impl Fn(World) -> TestResult) {
    for layout in LAYOUTS {
        let ranks = victims.iter().fold(layout.ranks(size), |ranks, &rank| ranks.expendable(rank));
        ranks.run_bare(|_| {
            println!("in layout {layout:?}");
            body(init()?)
        });
    }
}

/// A meeting of all the processes, apart from the job that is under test.
fn backstage() -> Result<Job> {
    Init::new().set("job_id", "backstage").join()
}

/// Tells the other ranks, through the store, that this one has reached `point`.
fn reach(job: &Job, point: &str) -> Result<()> {
    job.store().set(&format!("{point}/{}", job.rank()), b"")
}

fn await_ranks(job: &Job, point: &str, ranks: impl IntoIterator<Item = usize>) -> Result<()> {
    let await_one = |rank| job.store().get(&format!("{point}/{rank}"), LONG).map(drop);
    ranks.into_iter().try_for_each(await_one)
}

/// Waits, in no call, for news that `group` has failed.
fn await_failure(group: &Group) -> Result<()> {
    let started = Instant::now();
    while group.failure().is_none() && started.elapsed() < PROMPT {
        std::thread::sleep(Duration::from_millis(1));
    }
    group.failure().map_or(Ok(()), Err)
}

/// Sums the members' global ranks, `len` times over, and checks the result.
#[track_caller]
fn sum(group: &Group, len: usize) -> Result<()> {
    let mut values = vec![group.global_rank() as u64; len];
    group.all_reduce(&mut values, ReduceOp::Sum)?;
    assert!(values == vec![group.members().iter().sum::<usize>() as u64; len], "a wrong sum");
    Ok(())
}

/// Checks that `outcome` is an error of this `kind`, which blames `culprit` and has these `words`.
#[track_caller]
fn assert_fails<T: Debug>(
    outcome: Result<T>,
    kind: ErrorKind,
    culprit: impl Into<Option<usize>>,
    words: &[&str],
) -> Error {
    let error = outcome.expect_err("the call should have failed");
    assert_eq!((error.kind(), error.peer()), (kind, culprit.into()), "{error}");
    for word in words {
        assert!(error.to_string().contains(word), "{word:?} is not in: {error}");
    }
    error
}

/// A directory that a test shares with its ranks.
struct Scratch {
    path: PathBuf,
    _owned: Option<tempfile::TempDir>,
}

impl Scratch {
    const VARIABLE: &str = "FAULT_TEST_DIRECTORY";

    fn new() -> Self {
        if let Some(path) = std::env::var_os(Self::VARIABLE) {
            return Self { path: path.into(), _owned: None };
        }
        let directory = tempfile::tempdir().unwrap();
        Self { path: directory.path().into(), _owned: Some(directory) }
    }

    fn share_with(&self, ranks: Ranks) -> Ranks {
        ranks.env(Self::VARIABLE, &self.path)
    }
}
