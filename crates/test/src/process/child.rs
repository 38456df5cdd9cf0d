//! The side of a process that runs a body, and what it and its supervisor agree on.

use std::cell::Cell;
use std::io::{self, Read, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::SystemTime;

use dist_core::{Error, ErrorKind, Group, Result};

use super::{Ranks, TestResult};

/// Holds `CALLS:RANK:TEST`. The calls are those whose bodies lead to the rank's, and then its own.
const ROLE: &str = "_DIST_TEST_ROLE";
const DIRECTORY: &str = "_DIST_TEST_DIRECTORY";

/// Set once this process runs its body: whether that body may start ranks of its own.
static MAY_NEST: OnceLock<bool> = OnceLock::new();
/// The group whose last calls are reported when the supervisor writes to standard input.
static WATCHED: Mutex<Option<Group>> = Mutex::new(None);

pub(crate) fn is_running_a_body() -> bool {
    MAY_NEST.get().is_some()
}

/// A file that a rank leaves for its supervisor.
#[derive(Clone, Copy, Debug)]
pub(super) enum Note {
    Started,
    Passed,
    Failed,
    LastCalls,
}

impl Note {
    fn path(self, directory: &Path, rank: usize) -> PathBuf {
        directory.join(format!("{rank}.{self:?}"))
    }

    fn write(self, directory: &Path, rank: usize, text: &str) {
        let write = || -> io::Result<()> {
            let mut file = tempfile::NamedTempFile::new_in(directory)?;
            file.write_all(text.as_bytes())?;
            file.persist(self.path(directory, rank))?;
            Ok(())
        };
        if let Err(cause) = write() {
            eprintln!("cannot report to the test through {}: {cause}", directory.display());
        }
    }

    pub(super) fn read(self, directory: &Path, rank: usize) -> Option<String> {
        std::fs::read_to_string(self.path(directory, rank)).ok()
    }

    pub(super) fn written_at(self, directory: &Path, rank: usize) -> Option<SystemTime> {
        self.path(directory, rank).metadata().and_then(|file| file.modified()).ok()
    }
}

/// One call of the harness in one test.
pub(super) struct Invocation {
    /// Test runners name the thread after the test. It is `main` in a program of its own.
    pub(super) test: String,
    pub(super) number: usize,
}

pub(super) enum Role {
    Supervisor,
    /// A rank on its way to a later call.
    PassingBy,
    /// A rank on its way to a call inside this one's body.
    PassingThrough,
    Rank(usize, PathBuf),
}

impl Invocation {
    pub(super) fn next() -> Self {
        thread_local!(static CALLS: Cell<usize> = const { Cell::new(0) });
        CALLS.set(CALLS.get() + 1);
        let test = std::thread::current().name().unwrap_or_default().to_owned();
        Self { test, number: CALLS.get() }
    }

    pub(super) fn role(&self) -> Result<Role> {
        let refuse = |why| Err(Error::new(ErrorKind::InvalidArgument, why));
        if MAY_NEST.get() == Some(&false) {
            return refuse(
                "this body cannot start ranks; start them from the test, from `isolated`, or \
                 from `run_bare` on one rank",
            );
        }
        if self.test.is_empty() {
            return refuse(
                "ranks must be started from the test's own thread, whose name selects the test",
            );
        }
        Ok(self.assigned_role().filter(|_| !is_running_a_body()).unwrap_or(Role::Supervisor))
    }

    /// The calls and the rank that this process was started for, if it was for this test.
    fn assignment(&self) -> Option<(Vec<usize>, usize)> {
        let role = std::env::var(ROLE).ok()?;
        let (calls, rest) = role.split_once(':')?;
        let (rank, _) = rest.split_once(':').filter(|(_, test)| *test == self.test)?;
        let calls = calls.split(',').map(|call| call.parse().ok());
        Some((calls.collect::<Option<_>>()?, rank.parse().ok()?))
    }

    fn assigned_role(&self) -> Option<Role> {
        let (calls, rank) = self.assignment()?;
        Some(if calls.last() == Some(&self.number) {
            Role::Rank(rank, std::env::var_os(DIRECTORY)?.into())
        } else if calls.contains(&self.number) {
            Role::PassingThrough
        } else {
            Role::PassingBy
        })
    }

    /// The command that reaches this call again, as `rank`.
    pub(super) fn command(&self, ranks: &Ranks, rank: usize, directory: &Path) -> Result<Command> {
        let program = std::env::current_exe().map_err(|cause| Error::io("find the test", cause))?;
        let words = [&ranks.wrapper[..], &[program.into()]].concat();
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]);
        match self.test.as_str() {
            "main" => command.args(std::env::args_os().skip(1)),
            test => command.args([test, "--exact", "--include-ignored", "--nocapture", "--quiet"]),
        };
        let enclosing = self.assignment().into_iter().flat_map(|(calls, _)| calls);
        let calls: Vec<_> = enclosing.chain([self.number]).map(|call| call.to_string()).collect();
        command.env(ROLE, format!("{}:{rank}:{}", calls.join(","), self.test));
        command.env(DIRECTORY, directory);
        Ok(command)
    }
}

pub(super) fn watch(group: Option<Group>) {
    *WATCHED.lock().unwrap_or_else(PoisonError::into_inner) = group;
}

/// Runs the body, reports how it went, and ends the process.
pub(super) fn run(
    rank: usize,
    directory: &Path,
    may_nest: bool,
    body: impl FnOnce(usize) -> TestResult,
) -> ! {
    MAY_NEST.get_or_init(|| may_nest);
    Note::Started.write(directory, rank, "");
    let owned = directory.to_owned();
    std::thread::spawn(move || answer_requests(rank, &owned));
    let failure = match catch_unwind(AssertUnwindSafe(|| body(rank))) {
        Ok(Ok(())) => None,
        Ok(Err(error)) => Some(format!("returned an error: {error:?}")),
        Err(panic) => Some(format!("panicked: {}", crate::panics::message(&*panic))),
    };
    let _ = io::stdout().flush();
    if let Some(failure) = failure {
        // The watched group is still open, so the peers have nothing to report before this.
        Note::Failed.write(directory, rank, &failure);
        std::process::exit(1);
    }
    watch(None);
    Note::Passed.write(directory, rank, "");
    std::process::exit(0)
}

/// Runs a body that encloses this rank's own call, from which it should not come back.
pub(super) fn pass_through(body: impl FnOnce(usize) -> TestResult) -> ! {
    if let Err(error) = body(0) {
        eprintln!("the enclosing body returned an error: {error:?}");
    }
    std::process::exit(1)
}

fn answer_requests(rank: usize, directory: &Path) {
    while io::stdin().read_exact(&mut [0]).is_ok() {
        let watched = WATCHED.lock().unwrap_or_else(PoisonError::into_inner);
        let calls = match &*watched {
            Some(group) => group.flight_record().to_string(),
            None => format!("rank {rank} is still running, in no group that the harness formed"),
        };
        Note::LastCalls.write(directory, rank, &calls);
    }
}
