//! Test bodies in processes of their own.
//!
//! The test's executable is started again with only this test selected. There the test runs from
//! its first line, reaches the same call, runs the body and exits.

mod child;
mod report;
mod supervise;

use std::ffi::OsString;
use std::time::Duration;

#[cfg(feature = "warnings")]
pub(crate) use child::is_running_a_body;
use child::{Invocation, Role};
use dist_core::Result;

/// What a test body returns, so that `?` works on any error.
pub type TestResult = Result<(), Box<dyn std::error::Error>>;

/// Runs `body` in a fresh process, and then ends everything that it started.
///
/// The environment is the test's own, and the deadline is 120 s. The rules of [`Ranks`] apply.
#[track_caller]
pub fn isolated(body: impl FnOnce() -> TestResult) {
    Ranks { is_job: false, ..Ranks::new(1) }.run_bare(|_| body());
}

/// Runs a test body on several processes.
///
/// Each process runs the test again from its first line, so code before the call runs in all of
/// them, and code after it only in the test's own. Call it on the test's thread. A test may make
/// several such calls, but not one inside another; a process passes over the earlier ones as if
/// they had succeeded.
#[derive(Clone, Debug)]
pub struct Ranks {
    size: usize,
    /// Whether the processes get a launcher's variables and a store.
    is_job: bool,
    deadline: Duration,
    /// A variable for one rank, or for all.
    variables: Vec<(Option<usize>, OsString, OsString)>,
    expendable: Vec<usize>,
}

impl Ranks {
    /// `size` processes on this host, which meet through a store on a port of their own.
    pub fn new(size: usize) -> Self {
        let deadline = Duration::from_secs(120);
        Self { size, is_job: true, deadline, variables: Vec::new(), expendable: Vec::new() }
    }

    /// How long the ranks may run. The default is 120 s.
    #[must_use]
    pub fn deadline(self, deadline: Duration) -> Self {
        Self { deadline, ..self }
    }

    /// Sets a variable on every rank: a `DIST_*` setting, or a value such as a temporary path
    /// that the ranks would otherwise each make anew.
    #[must_use]
    pub fn env(mut self, name: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        self.variables.push((None, name.into(), value.into()));
        self
    }

    /// Sets a variable on one rank.
    #[must_use]
    pub fn env_on(
        mut self,
        rank: usize,
        name: impl Into<OsString>,
        value: impl Into<OsString>,
    ) -> Self {
        self.variables.push((Some(rank), name.into(), value.into()));
        self
    }

    /// Lets `rank` be killed, exit or never finish, for tests of how the others cope. If its
    /// body panics or returns an error, that still fails the test.
    #[must_use]
    pub fn expendable(mut self, rank: usize) -> Self {
        self.expendable.push(rank);
        self
    }

    /// Runs `body` with each rank's number, and leaves joining the job to it. The processes have
    /// a launcher's variables, and `MASTER_ADDR` and `MASTER_PORT` name a running store.
    ///
    /// # Panics
    /// If a rank fails or the deadline passes.
    #[track_caller]
    pub fn run_bare(&self, body: impl FnOnce(usize) -> TestResult) {
        if let Err(error) = self.try_run_bare(body) {
            panic!("{error}");
        }
    }

    /// Like [`run_bare`](Self::run_bare), but returns the failure. Its
    /// [`peer`](dist_core::Error::peer) is the first rank that failed; a hang is `Timeout`.
    pub fn try_run_bare(&self, body: impl FnOnce(usize) -> TestResult) -> Result<()> {
        let invocation = Invocation::next();
        match invocation.role()? {
            Role::Supervisor => supervise::run(self, &invocation),
            Role::PassingBy => Ok(()),
            Role::Rank(rank, directory) => child::run(rank, &directory, body),
        }
    }
}
