//! One fresh process for each rank, made by executing this program again.
//!
//! A rank's standard input is a nameless file. It holds the payload, and the rank appends its
//! result, so neither has a size limit or can be left behind.

use std::any::{TypeId, type_name};
use std::ffi::OsString;
use std::fs::File;
use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::os::unix::process::{CommandExt, parent_id};
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};

use dist_core::{Error, ErrorKind, Result};
use dist_env::{Environment, Settings};
use dist_launch::{Launch, Nodes, Outcome};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::AnyError;
use super::fault::{Fault, run_rank};
use crate::{Init, World, config_error};

/// Holds the spawning process's id, which a rank's own children fail to match, and the function.
const MARK: &str = "DIST_SPAWNED_BY";

/// Set once a rank runs its function, which may then spawn ranks of its own.
static SERVING: AtomicBool = AtomicBool::new(false);

/// Runs `worker` on `ranks` fresh processes that form a world, and returns each rank's value, or
/// the first error or panic with its rank. No process is left either way.
///
/// Each rank executes this program again, with the same arguments. **When it reaches this call,
/// it runs `worker` and exits**, so whatever `main` does earlier is done by every rank too; see
/// [`serve_spawned`].
///
/// ```no_run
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

/// In a process that was spawned to run `worker`, runs it and exits. Anywhere else, returns.
///
/// Call it at the top of `main` so that ranks skip the work before [`spawn`], and once for each
/// function if the program spawns several.
pub fn serve_spawned<P, T, E, F>(worker: F)
where
    P: DeserializeOwned,
    T: Serialize,
    E: Into<AnyError>,
    F: FnOnce(&World, P) -> Result<T, E> + 'static,
{
    if wanted_function().is_some_and(|wanted| wanted == identify::<F>()) {
        serve(|world, payload| worker(world, payload).map_err(Into::into));
    }
}

/// [`spawn`] with options.
#[derive(Clone)]
#[must_use]
pub struct Spawn {
    launch: Launch,
    variables: Vec<(OsString, OsString)>,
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

    /// Starts the ranks and waits for them, as [`spawn`] does.
    pub fn run<P, T, E, F>(mut self, payload: &P, worker: F) -> Result<Vec<T>>
    where
        P: Serialize + DeserializeOwned,
        T: Serialize + DeserializeOwned,
        E: Into<AnyError>,
        F: FnOnce(&World, P) -> Result<T, E> + 'static,
    {
        serve_spawned(worker);
        if wanted_function().is_some() {
            // Returning would run the rest of the parent's program in every rank.
            serve(|_, _: serde::de::IgnoredAny| Err::<(), _>(wrong_function::<F>().into()));
        }
        let mut env = Environment::current();
        let text = |os: &OsString| os.display().to_string();
        env.extend(self.variables.iter().map(|(name, value)| (text(name), text(value))));
        self.launch.settings = Some(Settings::load(&env)?);

        let payload = encode(payload)?;
        let mut mailboxes = Vec::new();
        let mut commands = Vec::new();
        for _ in 0..self.launch.nproc {
            let (mailbox, command) = self
                .prepare::<F>(&payload)
                .map_err(|cause| Error::io("pass the payload", cause))?;
            mailboxes.push(mailbox);
            commands.push(Some(command));
        }
        let outcome =
            self.launch.run(|rank| commands[rank].take().expect("spawn never restarts"))?;
        collect(&mailboxes, payload.len() as u64, &outcome)
    }

    fn prepare<F: 'static>(&self, payload: &[u8]) -> std::io::Result<(File, Command)> {
        let mut mailbox = tempfile::tempfile()?;
        mailbox.write_all(payload)?;
        // Still this very program, even if its file has been rebuilt since.
        let running = Some(PathBuf::from("/proc/self/exe")).filter(|path| path.exists());
        let mut command = Command::new(running.map_or_else(std::env::current_exe, Ok)?);
        command.arg0(std::env::args_os().next().unwrap_or_default()).args(&self.args);
        command.envs(self.variables.iter().cloned()).stdin(mailbox.try_clone()?);
        command.env(MARK, format!("{} {}", std::process::id(), identify::<F>()));
        command.env("DIST_INIT_METHOD", "env://").env("DIST_STORE_HOST", "auto");
        Ok((mailbox, command))
    }
}

/// The same in every process of one executable, and different for every function and closure.
fn identify<F: 'static>() -> String {
    format!("{:?} {}", TypeId::of::<F>(), type_name::<F>())
}

fn wanted_function() -> Option<String> {
    let mark = std::env::var(MARK).ok().filter(|_| !SERVING.load(Ordering::Relaxed))?;
    mark.strip_prefix(&format!("{} ", parent_id())).map(str::to_owned)
}

fn wrong_function<F>() -> Error {
    config_error(format!(
        "it reached the spawn of {} before its own; call serve_spawned for each function at the \
         top of main",
        type_name::<F>()
    ))
}

fn serve<P: DeserializeOwned, T: Serialize>(
    worker: impl FnOnce(&World, P) -> Result<T, AnyError>,
) -> ! {
    SERVING.store(true, Ordering::Relaxed);
    let status = match exchange(worker) {
        Ok(succeeded) => i32::from(!succeeded),
        Err(error) => {
            eprintln!("{error}");
            1
        }
    };
    std::process::exit(status)
}

fn exchange<P: DeserializeOwned, T: Serialize>(
    worker: impl FnOnce(&World, P) -> Result<T, AnyError>,
) -> Result<bool> {
    let failed = |cause| Error::io("use the file that spawn passed as standard input", cause);
    let mailbox = File::from(std::io::stdin().as_fd().try_clone_to_owned().map_err(failed)?);
    let payload = read_from(&mailbox, 0).map_err(failed)?;
    let end = payload.len() as u64;
    let rank = Environment::current().number("RANK")?.unwrap_or(0);
    let (result, world) = run_rank(rank, Init::new(), |world| {
        let decoded = decode(&payload)?;
        drop(payload);
        Ok(encode(&Ok::<_, Fault>(worker(world, decoded)?))?)
    });
    let succeeded = result.is_ok();
    let report = result.or_else(|fault| encode(&Err::<(), _>(fault)))?;
    mailbox.write_all_at(&report, end).map_err(failed)?;
    if !succeeded {
        world.inspect(|world| world.abort("its function failed"));
    }
    Ok(succeeded)
}

fn collect<T: DeserializeOwned>(
    mailboxes: &[File],
    start: u64,
    outcome: &Outcome,
) -> Result<Vec<T>> {
    let (mut values, mut faults) = (Vec::new(), Vec::new());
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
    // A rank that crashed, or is on another node, has left no report of its own.
    let reported = |rank| faults.iter().any(|fault: &Fault| fault.error.peer() == Some(rank));
    let silent = outcome.failures.iter().find(|failure| !reported(failure.rank));
    let leads = silent.is_some() && silent == outcome.failures.first();
    match (Fault::first(faults), silent) {
        (Some(fault), None) => Err(fault.error),
        (Some(fault), Some(_)) if !leads && !fault.is_echo => Err(fault.error),
        (_, Some(crash)) => {
            let output: String =
                crash.last_lines.iter().map(|line| format!("\n  | {line}")).collect();
            Err(Error::new(ErrorKind::Remote, format!("{crash}{output}")).with_peer(crash.rank))
        }
        (None, None) if !outcome.success() => {
            Err(Error::new(ErrorKind::Aborted, outcome.to_string()))
        }
        (None, None) if values.len() < mailboxes.len() => Err(config_error(
            "a rank exited without a result: its function called exit, or its main never reached \
             the spawn; call serve_spawned at the top of main",
        )),
        (None, None) => Ok(values),
    }
}

fn read_from(file: &File, start: u64) -> std::io::Result<Vec<u8>> {
    let mut bytes = vec![0; file.metadata()?.len().saturating_sub(start) as usize];
    file.read_exact_at(&mut bytes, start).map(|()| bytes)
}

fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    rmp_serde::to_vec_named(value).map_err(|cause| {
        Error::new(ErrorKind::InvalidArgument, format!("cannot encode a value for spawn: {cause}"))
    })
}

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    rmp_serde::from_slice(bytes).map_err(|cause| {
        Error::new(ErrorKind::InvalidArgument, format!("cannot decode a value of spawn: {cause}"))
    })
}
