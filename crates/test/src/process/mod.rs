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
use dist_core::{Group, Result};
use dist_runtime::World;

/// What a test body returns, so that `?` works on any error.
pub type TestResult = Result<(), Box<dyn std::error::Error>>;

/// Runs `body` on `size` processes, each with its world. Short for [`Ranks::run`].
#[track_caller]
pub fn ranks(size: usize, body: impl FnOnce(&World) -> TestResult) {
    Ranks::new(size).run(body);
}

/// Runs `body` on `tp` × `pp` processes, with the groups ready. Short for [`Ranks::run_grid`].
#[track_caller]
pub fn grid(tp: usize, pp: usize, body: impl FnOnce(&Grid) -> TestResult) {
    Ranks::new(tp.saturating_mul(pp)).run_grid(tp, body);
}

/// One rank's groups in a tensor- and pipeline-parallel layout.
#[derive(Debug)]
#[non_exhaustive]
pub struct Grid {
    /// The ranks of this pipeline stage, which are consecutive in the world.
    pub tp: Group,
    /// The rank at this position in each stage.
    pub pp: Group,
    /// All ranks.
    pub world: World,
}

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
/// several such calls; a process passes over the earlier ones as if they had succeeded. Only the
/// body of [`isolated`], or of [`run_bare`](Self::run_bare) on one rank, may make calls of its own.
#[derive(Clone, Debug)]
pub struct Ranks {
    size: usize,
    /// Whether the processes get a launcher's variables and a store.
    is_job: bool,
    deadline: Duration,
    /// A variable for one rank, or for all.
    variables: Vec<(Option<usize>, OsString, OsString)>,
    expendable: Vec<usize>,
    wrapper: Vec<OsString>,
}

impl Ranks {
    /// `size` processes on this host, which meet through a store on a port of their own.
    pub fn new(size: usize) -> Self {
        let deadline = Duration::from_secs(120);
        Self {
            size,
            is_job: true,
            deadline,
            variables: Vec::new(),
            expendable: Vec::new(),
            wrapper: Vec::new(),
        }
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

    /// Starts each process under this program and arguments, such as `["valgrind", "-q"]` or
    /// `["unshare", "--mount"]`. The test's own command line follows them.
    #[must_use]
    pub fn wrapper(self, command: impl IntoIterator<Item: Into<OsString>>) -> Self {
        Self { wrapper: command.into_iter().map(Into::into).collect(), ..self }
    }

    /// Runs `body` on every rank, with the world that `dist_runtime::init` gives it.
    ///
    /// # Panics
    /// With the first failing rank's assertion and output, or at the deadline with each rank's
    /// last call. Either way, no process is left.
    #[track_caller]
    pub fn run(&self, body: impl FnOnce(&World) -> TestResult) {
        pass_or_panic(self.try_run(body));
    }

    /// Like [`run`](Self::run), but returns the failure. Its [`peer`](dist_core::Error::peer) is
    /// the first rank that failed; a hang is `Timeout`.
    pub fn try_run(&self, body: impl FnOnce(&World) -> TestResult) -> Result<()> {
        self.dispatch(false, |_| in_world(body))
    }

    /// Like [`run`](Self::run), with the ranks divided into pipeline stages of `tp` ranks.
    #[track_caller]
    pub fn run_grid(&self, tp: usize, body: impl FnOnce(&Grid) -> TestResult) {
        let size = self.size;
        assert!(tp > 0 && size.is_multiple_of(tp), "{size} ranks do not make stages of {tp}");
        self.run(|world| {
            let (stage, position) = (world.rank() / tp, world.rank() % tp);
            body(&Grid {
                tp: world.subgroup("tp", &Vec::from_iter(stage * tp..(stage + 1) * tp))?,
                pp: world.subgroup("pp", &Vec::from_iter((position..size).step_by(tp)))?,
                world: world.clone(),
            })
        });
    }

    /// Runs `body` with each rank's number, and leaves joining the job to it. The processes have
    /// a launcher's variables, and `MASTER_ADDR` and `MASTER_PORT` name a running store.
    ///
    /// # Panics
    /// If a rank fails or the deadline passes.
    #[track_caller]
    pub fn run_bare(&self, body: impl FnOnce(usize) -> TestResult) {
        pass_or_panic(self.try_run_bare(body));
    }

    /// Like [`run_bare`](Self::run_bare), but returns the failure.
    pub fn try_run_bare(&self, body: impl FnOnce(usize) -> TestResult) -> Result<()> {
        self.dispatch(self.size == 1, body)
    }

    fn dispatch(&self, may_nest: bool, body: impl FnOnce(usize) -> TestResult) -> Result<()> {
        let invocation = Invocation::next();
        match invocation.role()? {
            Role::Supervisor => supervise::run(self, &invocation),
            Role::PassingBy => Ok(()),
            Role::PassingThrough => child::pass_through(body),
            Role::Rank(rank, directory) => child::run(rank, &directory, may_nest, body),
        }
    }
}

#[track_caller]
fn pass_or_panic(outcome: Result<()>) {
    if let Err(error) = outcome {
        panic!("{error}");
    }
}

fn in_world(body: impl FnOnce(&World) -> TestResult) -> TestResult {
    let world = dist_runtime::init()?;
    child::watch(Some(world.group().clone()));
    body(&world)
}
