//! The side of a process that runs a body, and what it and its supervisor agree on.

use std::cell::Cell;
use std::io::{self, Read, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};
use std::time::SystemTime;

use dist_core::{Error, ErrorKind, Group, Result};

use super::TestResult;

/// Holds `CALL:RANK:TEST`.
const ROLE: &str = "_DIST_TEST_ROLE";
const DIRECTORY: &str = "_DIST_TEST_DIRECTORY";

static IN_BODY: AtomicBool = AtomicBool::new(false);
/// The group whose last calls are reported when the supervisor writes to standard input.
static WATCHED: Mutex<Option<Group>> = Mutex::new(None);

pub(crate) fn is_running_a_body() -> bool {
    IN_BODY.load(Ordering::Relaxed)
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
        if is_running_a_body() {
            return refuse(
                "a body that runs in its own process cannot start ranks; start them from the test",
            );
        }
        if self.test.is_empty() {
            return refuse(
                "ranks must be started from the test's own thread, whose name selects the test",
            );
        }
        Ok(self.assigned_role().unwrap_or(Role::Supervisor))
    }

    fn assigned_role(&self) -> Option<Role> {
        let role = std::env::var(ROLE).ok()?;
        let (number, rest) = role.split_once(':')?;
        let (rank, _) = rest.split_once(':').filter(|(_, test)| *test == self.test)?;
        if number.parse() != Ok(self.number) {
            return Some(Role::PassingBy);
        }
        Some(Role::Rank(rank.parse().ok()?, std::env::var_os(DIRECTORY)?.into()))
    }

    /// The command that reaches this call again, as `rank`.
    pub(super) fn command(&self, rank: usize, directory: &Path) -> Result<Command> {
        let program = std::env::current_exe();
        let mut command = Command::new(program.map_err(|cause| Error::io("find the test", cause))?);
        match self.test.as_str() {
            "main" => command.args(std::env::args_os().skip(1)),
            test => command.args([test, "--exact", "--include-ignored", "--nocapture", "--quiet"]),
        };
        command
            .env(ROLE, format!("{}:{rank}:{}", self.number, self.test))
            .env(DIRECTORY, directory);
        Ok(command)
    }
}

pub(super) fn watch(group: Option<Group>) {
    *WATCHED.lock().unwrap_or_else(PoisonError::into_inner) = group;
}

/// Runs the body, reports how it went, and ends the process.
pub(super) fn run(rank: usize, directory: &Path, body: impl FnOnce(usize) -> TestResult) -> ! {
    IN_BODY.store(true, Ordering::Relaxed);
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
