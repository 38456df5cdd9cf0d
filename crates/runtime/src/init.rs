//! From an environment and explicit values to a connected world.

use std::sync::Arc;
use std::time::Duration;

use dist_core::{Backends, Device, Error, ErrorKind, Result, Store};
use dist_env::{Environment, Identity, Settings};
use tracing_subscriber::filter::LevelFilter;

use crate::registry::{Choice, Memory, find_for};
use crate::{Job, World, config_error, joint, meet, unavailable};

/// Joins the job that launched this process, or makes a world of one if none did.
///
/// It may be called again, after the last [`World`] is dropped or beside it.
pub fn init() -> Result<World> {
    Init::new().connect()
}

/// [`init`] with explicit values, which win over the environment and the settings file.
///
/// ```no_run
/// let world = dist_runtime::Init::new()
///     .method("tcp://node0:29500")
///     .rank(1)
///     .world_size(4)
///     .connect()?;
/// # Ok::<(), dist_runtime::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Init {
    pub(crate) rank: Option<usize>,
    pub(crate) world_size: Option<usize>,
    pub(crate) environment: Option<Environment>,
    overrides: Overrides,
    pub(crate) device: Option<Device>,
    pub(crate) backends: Option<Backends>,
    pub(crate) store: Option<Arc<dyn Store>>,
    /// Whether this process is also the job's launcher.
    pub(crate) is_launcher: bool,
}

#[derive(Clone, Default)]
struct Overrides(Vec<(String, String)>);

/// Keys alone, since one value may be the token.
impl std::fmt::Debug for Overrides {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_list().entries(self.0.iter().map(|(key, _)| key)).finish()
    }
}

impl Init {
    /// No explicit value yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// This process's rank.
    pub fn rank(self, rank: usize) -> Self {
        Self { rank: Some(rank), ..self }
    }

    /// The number of ranks.
    pub fn world_size(self, world_size: usize) -> Self {
        Self { world_size: Some(world_size), ..self }
    }

    /// Where ranks meet: `env://` (the default), `tcp://HOST:PORT`, `file:///PATH` or, with the
    /// feature `etcd`, `etcd://HOST:PORT,...`.
    pub fn method(self, url: &str) -> Self {
        self.set("init_method", url)
    }

    /// The backend's name, such as `cpu`, `nccl` or `cpu:gloo,cuda:nccl`.
    pub fn backend(self, name: &str) -> Self {
        self.set("backend", name)
    }

    /// How long the rendezvous, and then each call, may wait.
    pub fn timeout(self, timeout: Duration) -> Self {
        const LONGEST: Duration = Duration::from_secs(3650 * 86_400);
        self.set("timeout", timeout.min(LONGEST).as_secs_f64())
    }

    /// Any setting, by its key in `dist.toml`. A bad key or value fails the final call.
    pub fn set(mut self, key: &str, value: impl ToString) -> Self {
        self.overrides.0.push((key.to_owned(), value.to_string()));
        self
    }

    /// The device for a device backend. By default the local rank chooses among the visible GPUs.
    pub fn device(self, device: Device) -> Self {
        Self { device: Some(device), ..self }
    }

    /// Backends of your own, instead of ones found by name.
    pub fn backends(self, backends: Backends) -> Self {
        Self { backends: Some(backends), ..self }
    }

    /// A store that all ranks already share, instead of an init method.
    pub fn store(self, store: Arc<dyn Store>) -> Self {
        Self { store: Some(store), ..self }
    }

    /// Variables to read instead of this process's own.
    pub fn environment(self, environment: Environment) -> Self {
        Self { environment: Some(environment), ..self }
    }

    /// The settings that would apply.
    pub fn settings(&self) -> Result<Settings> {
        self.settings_in(&self.variables())
    }

    /// Who this process would be. Opens no socket, unless only MPI can tell.
    pub fn identity(&self) -> Result<Identity> {
        let env = self.variables();
        self.identity_in(&env, &self.settings_in(&env)?)
    }

    /// Meets the other ranks, but connects no backend: enough for RPC or a store.
    pub fn join(self) -> Result<Job> {
        self.join_for(None)
    }

    pub(crate) fn join_for(self, backends: Option<&Backends>) -> Result<Job> {
        let env = self.variables();
        let settings = self.settings_in(&env)?;
        let me = self.identity_in(&env, &settings)?;
        set_up_logging(&settings);
        let way = match self.store {
            Some(store) => meet::Way::Through(store),
            None if self.is_launcher => meet::Way::AsLauncher,
            None => meet::Way::Own,
        };
        meet::join(&env, settings.clone(), &me, way, backends).map_err(|error| {
            let error = name_rank(error, me.rank);
            if self.world_size.is_none() {
                return error;
            }
            let launched =
                Identity::detect(&env, &settings).ok().filter(|it| it.launcher.is_some());
            joint::suggest(error, me.world_size, launched.map(|it| it.world_size))
        })
    }

    /// Meets the other ranks and forms the group of them all.
    pub fn connect(mut self) -> Result<World> {
        // Backends are found first, so that a misspelt name does not wait for the other ranks.
        let settings = self.settings()?;
        set_up_logging(&settings);
        let (backends, needs_gpu) = match self.backends.take() {
            Some(backends) => (backends, false),
            None => find_backends(&settings, self.device)?,
        };
        let device = self.device;
        let job = self.join_for(Some(&backends))?;
        let options = job.options_on(match device {
            Some(device) => device,
            None if needs_gpu => gpu_for(job.local_rank())?,
            None => Device::Host,
        });
        let rank = job.rank();
        job.form_world(World::NAME, backends, options).map_err(|error| name_rank(error, rank))
    }

    fn identity_in(&self, env: &Environment, settings: &Settings) -> Result<Identity> {
        match Identity::resolve(env, settings, self.rank, self.world_size) {
            Err(unknown) if self.rank.or(self.world_size).is_none() => {
                meet::identity_from_mpi(env, settings)?.ok_or(unknown)
            }
            known => known,
        }
    }

    pub(crate) fn is_for_newcomer(&self) -> bool {
        self.variables().get(meet::NEWCOMER).is_some()
    }

    fn variables(&self) -> Environment {
        self.environment.clone().unwrap_or_else(Environment::current)
    }

    fn settings_in(&self, env: &Environment) -> Result<Settings> {
        self.overridden(Settings::load(env)?)
    }

    pub(crate) fn sets(&self, key: &str) -> bool {
        let given = self.overridden(Settings::default());
        given.is_ok_and(|given| given.iter().any(|it| it.key == key && it.origin != "default"))
    }

    pub(crate) fn overridden(&self, mut settings: Settings) -> Result<Settings> {
        self.overrides.0.iter().try_for_each(|(key, value)| settings.set(key, value))?;
        Ok(settings)
    }
}

/// What the system refuses, it refuses to one rank.
fn name_rank(error: Error, rank: usize) -> Error {
    match (error.kind(), error.peer().or(error.reporter())) {
        (ErrorKind::Io, None) => {
            Error::new(ErrorKind::Io, format!("rank {rank}: {error}")).with_peer(rank)
        }
        _ => error,
    }
}

/// The backends that `settings` name, and whether one of them is for a GPU.
pub(crate) fn find_backends(
    settings: &Settings,
    device: Option<Device>,
) -> Result<(Backends, bool)> {
    let choice = Choice::parse(settings.get("backend").unwrap_or("cpu"))?;
    let host = Backends::new(find_for(Memory::Host, choice.host, settings)?);
    match choice.device {
        Some(name) => Ok((host.with_device(find_for(Memory::Device, name, settings)?), true)),
        None if device.is_some_and(|device| device != Device::Host) => Err(config_error(format!(
            "the backend {} has no devices; choose nccl or give no device",
            choice.host
        ))),
        None => Ok((host, false)),
    }
}

pub(crate) fn gpu_for(local_rank: usize) -> Result<Device> {
    let ordinal = dist_device::visible().and_then(|gpus| gpus.ordinal_for(local_rank));
    Ok(Device::Cuda(ordinal.map_err(unavailable)? as u32))
}

/// The global subscriber is the program's to choose, unless its user asks for more than warnings.
fn set_up_logging(settings: &Settings) {
    settings.apply_log_level();
    let level = settings.get("log").and_then(|level| level.parse::<LevelFilter>().ok());
    if let Some(level) = level.filter(|&level| level > LevelFilter::WARN) {
        // Fails if the program has a subscriber already, which then stays.
        let _ = tracing_subscriber::fmt()
            .with_ansi(false)
            .with_writer(std::io::stderr)
            .with_max_level(level)
            .try_init();
    }
}
