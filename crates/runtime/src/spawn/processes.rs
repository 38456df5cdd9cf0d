//! One fresh process for each rank, made by executing this program again.

use std::ffi::OsString;
use std::fs::File;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use dist_core::{Error, ErrorKind, Result};
use dist_env::{Environment, Settings};
use dist_launch::{Launch, Nodes, Outcome};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::fault::Fault;
use super::mailbox::{self, decode, encode, read_from};
use super::serve::{MARK, mark, refuse_if_spawned};
use super::{AnyError, Spawned, serve_spawned};
use crate::{Engine, EngineConfig, World, config_error};

const NO_RESULT: &str = "exited without a result: its function called exit, or its main never \
                         reached the spawn; call serve_spawned at the top of main";

/// Runs `worker` on `ranks` fresh processes that form a world, and returns each rank's value, or
/// the first error or panic with its rank. No process is left either way.
///
/// Each rank executes this program again, with the same arguments. **When it reaches this call,
/// it runs `worker` and exits**, so whatever `main` does earlier is done by every rank too; see
/// [`serve_spawned`].
///
/// ```standalone_crate
/// use dist_runtime::{ReduceOp, Result, World};
///
/// fn add(world: &World, step: u64) -> Result<u64> {
///     let mut sum = [step * world.rank() as u64];
///     world.all_reduce(&mut sum, ReduceOp::Sum)?;
///     Ok(sum[0])
/// }
///
/// assert_eq!(dist_runtime::spawn(4, &10, add)?, [60; 4]);
/// # Ok::<(), dist_runtime::Error>(())
/// ```
pub fn spawn<P, T, E, F>(ranks: usize, payload: &P, worker: F) -> Result<Vec<T>>
where
    P: Serialize + DeserializeOwned,
    T: Serialize + DeserializeOwned,
    E: Into<AnyError>,
    F: FnOnce(&World, P) -> Result<T, E> + 'static,
{
    Spawn::new(ranks).run(payload, worker)
}

/// [`spawn`] with options.
#[derive(Clone)]
#[must_use]
pub struct Spawn {
    pub(super) launch: Launch,
    pub(super) variables: Vec<(OsString, OsString)>,
    args: Vec<OsString>,
}

/// Without the variables, since one may be the token.
impl std::fmt::Debug for Spawn {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Spawn").field("launch", &self.launch).finish_non_exhaustive()
    }
}

impl Spawn {
    /// `ranks` processes on this node.
    pub fn new(ranks: usize) -> Self {
        let mut launch = Launch::new(ranks);
        launch.route_stdin = false;
        Self { launch, variables: Vec::new(), args: std::env::args_os().skip(1).collect() }
    }

    /// A variable that each rank has from its start, such as a `DIST_*` setting.
    pub fn env(mut self, name: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        self.variables.push((name.into(), value.into()));
        self
    }

    /// The ranks' arguments, instead of this process's. In a test, `["--exact", NAME]`.
    pub fn args(self, args: impl IntoIterator<Item: Into<OsString>>) -> Self {
        Self { args: args.into_iter().map(Into::into).collect(), ..self }
    }

    /// Makes these ranks one node's share of a larger job. The call is then made on every node,
    /// and returns the values of that node's ranks.
    pub fn nodes(mut self, nodes: Nodes) -> Self {
        self.launch.nodes = nodes;
        self
    }

    /// Gives the ranks this process's own output streams, so that they see a terminal and part of
    /// a line shows at once. Lines may then tear, and a crash's error quotes no output.
    pub fn raw_output(mut self) -> Self {
        self.launch.output.raw = true;
        self
    }

    /// Passes TERM, Ctrl-C and the like on to the ranks, which get 30 s to end. Otherwise such a
    /// signal ends this process, and the ranks are killed.
    ///
    /// The signals' default actions do not come back, so this is for programs that exit with
    /// their ranks.
    pub fn forward_signals(mut self) -> Self {
        self.launch.forward_signals = true;
        self
    }

    /// Starts the ranks and waits for them, as [`spawn`] does.
    pub fn run<P, T, E, F>(self, payload: &P, worker: F) -> Result<Vec<T>>
    where
        P: Serialize + DeserializeOwned,
        T: Serialize + DeserializeOwned,
        E: Into<AnyError>,
        F: FnOnce(&World, P) -> Result<T, E> + 'static,
    {
        self.run_with(&(), payload, worker)
    }

    /// Like [`run`](Self::run), but each rank calls [`Engine::start`] with `config`.
    ///
    /// ```standalone_crate
    /// use dist_runtime::topology::{Axis, Sizes};
    /// use dist_runtime::{Engine, EngineConfig, Result, Spawn};
    ///
    /// fn count_heads(engine: &Engine, heads: usize) -> Result<usize> {
    ///     Ok(engine.place().share(Axis::AttnTp, heads).len())
    /// }
    ///
    /// let config = EngineConfig::new(Sizes::default().attn_tp(2));
    /// assert_eq!(Spawn::new(2).run_engine(&config, &5, count_heads)?, [3, 2]);
    /// # Ok::<(), dist_runtime::Error>(())
    /// ```
    pub fn run_engine<P, T, E, F>(
        self,
        config: &EngineConfig,
        payload: &P,
        worker: F,
    ) -> Result<Vec<T>>
    where
        P: Serialize + DeserializeOwned,
        T: Serialize + DeserializeOwned,
        E: Into<AnyError>,
        F: FnOnce(&Engine, P) -> Result<T, E> + 'static,
    {
        self.run_with(config, payload, worker)
    }

    fn run_with<W, P, T, E, F>(
        mut self,
        config: &W::Config,
        payload: &P,
        worker: F,
    ) -> Result<Vec<T>>
    where
        W: Spawned,
        P: Serialize + DeserializeOwned,
        T: Serialize + DeserializeOwned,
        E: Into<AnyError>,
        F: FnOnce(&W, P) -> Result<T, E> + 'static,
    {
        let (mut commands, mailboxes, start) = self.prepare(0, config, payload, worker)?;
        let outcome =
            self.launch.run(|rank| commands[rank].take().expect("spawn never restarts"))?;
        collect(&mailboxes, start, &outcome, None)
    }

    /// Each rank's command, the mailboxes of those from `first` on, and where their results start.
    /// In a process that was spawned, it does not return.
    pub(super) fn prepare<W, P, T, E, F>(
        &mut self,
        first: usize,
        config: &W::Config,
        payload: &P,
        worker: F,
    ) -> Result<(Vec<Option<Command>>, Vec<File>, u64)>
    where
        W: Spawned,
        P: Serialize + DeserializeOwned,
        T: Serialize,
        E: Into<AnyError>,
        F: FnOnce(&W, P) -> Result<T, E> + 'static,
    {
        serve_spawned(worker);
        refuse_if_spawned::<F>();
        if self.launch.nodes.max_nodes.is_some() {
            return Err(config_error(
                "`spawn` never restarts, so its nodes can have no `max_nodes`",
            ));
        }
        let mut env = Environment::current();
        let text = |os: &OsString| os.display().to_string();
        env.extend(self.variables.iter().map(|(name, value)| (text(name), text(value))));
        self.launch.settings = Some(Settings::load(&env)?);

        let payload = encode(&(config, payload))?;
        let mut mailboxes = Vec::new();
        let mut commands = Vec::new();
        let mut add = |rank| {
            let mut command = self.command::<F>()?;
            if rank >= first {
                let mailbox = mailbox::create(&payload)?;
                command.stdin(mailbox.try_clone()?);
                mailboxes.push(mailbox);
            }
            commands.push(Some(command));
            std::io::Result::Ok(())
        };
        for rank in 0..self.launch.nproc_per_node {
            add(rank).map_err(|cause| Error::io("pass the payload", cause))?;
        }
        Ok((commands, mailboxes, payload.len() as u64))
    }

    fn command<F: 'static>(&self) -> std::io::Result<Command> {
        // Still this very program, even if its file has been rebuilt since.
        let running = Some(PathBuf::from("/proc/self/exe")).filter(|path| path.exists());
        let mut command = Command::new(running.map_or_else(std::env::current_exe, Ok)?);
        command.arg0(std::env::args_os().next().unwrap_or_default()).args(&self.args);
        command.envs(self.variables.iter().cloned());
        command.env(MARK, mark::<F>());
        command.env("DIST_INIT_METHOD", "env://").env("DIST_STORE_HOST", "auto");
        Ok(command)
    }
}

/// The ranks' values or the first cause, given the calling process's `own` fault if it was a rank.
pub(super) fn collect<T: DeserializeOwned>(
    mailboxes: &[File],
    start: u64,
    outcome: &Outcome,
    own: Option<Fault>,
) -> Result<Vec<T>> {
    let (mut values, mut faults) = (Vec::new(), Vec::from_iter(own));
    for mailbox in mailboxes {
        let report =
            read_from(mailbox, start).map_err(|cause| Error::io("read a result", cause))?;
        if report.is_empty() {
            continue;
        }
        match decode::<Result<T, Fault>>(&report) {
            Ok(Ok(value)) => values.push(value),
            Ok(Err(fault)) => faults.push(fault),
            Err(error) if outcome.success() => return Err(error),
            // The rank was stopped while it wrote.
            Err(_) => {}
        }
    }
    if let Some(signal) = outcome.signal.filter(|_| !outcome.success()) {
        let message = format!("the ranks were ended by signal {signal}");
        return Err(Error::new(ErrorKind::Aborted, message));
    }
    // A rank that crashed, or is on another node, has left no report of its own.
    let reported = |rank| faults.iter().any(|fault: &Fault| fault.error.peer() == Some(rank));
    let silent = outcome.failures.iter().find(|failure| !reported(failure.rank));
    let leads = silent.is_some() && silent == outcome.failures.first();
    match (Fault::first(faults, silent.map(|crash| crash.rank)), silent) {
        (Some(fault), None) => Err(fault.error),
        (Some(fault), Some(_)) if !leads && !fault.is_echo => Err(fault.error),
        (_, Some(early)) if early.status().success() => {
            Err(config_error(format!("rank {} {NO_RESULT}", early.rank)).with_peer(early.rank))
        }
        (_, Some(crash)) => {
            let output: String =
                crash.last_lines.iter().map(|line| format!("\n  | {line}")).collect();
            Err(Error::new(ErrorKind::Remote, format!("{crash}{output}")).with_peer(crash.rank))
        }
        (None, None) if !outcome.success() => {
            Err(Error::new(ErrorKind::Aborted, outcome.to_string()))
        }
        (None, None) if values.len() < mailboxes.len() => {
            Err(config_error(format!("a rank {NO_RESULT}")))
        }
        (None, None) => Ok(values),
    }
}
