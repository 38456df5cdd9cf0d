//! A process's place in its job, as its launcher tells it.

mod launchers;
mod slurm;

use std::fmt;

use dist_core::{Error, Result};

use crate::rendezvous::parse_host;
use crate::{Environment, Settings, config_error};

/// The most ranks that a job may have.
pub const MAX_WORLD_SIZE: usize = 1 << 20;

/// PyTorch's customary port, for a launcher that has no job id to derive one from.
const DEFAULT_PORT: u16 = 29500;

/// A family of variables that tell a process who it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Launcher {
    /// `RANK`, `WORLD_SIZE` and the rest, as set by torchrun, `distctl run`, Kubeflow or hand.
    Torchrun,
    /// Open MPI's `mpirun`.
    OpenMpi,
    /// MPICH's `mpiexec`.
    Mpich,
    /// Slurm's `srun`.
    Slurm,
}

impl Launcher {
    /// Inner launchers come first: their workers inherit the outer ones' variables.
    const IN_ORDER: [Self; 4] = [Self::Torchrun, Self::OpenMpi, Self::Mpich, Self::Slurm];

    /// The name that the `launcher` setting takes.
    pub fn name(self) -> &'static str {
        match self {
            Self::Torchrun => "torchrun",
            Self::OpenMpi => "openmpi",
            Self::Mpich => "mpich",
            Self::Slurm => "slurm",
        }
    }

    /// What this launcher's variables say, if it started the process.
    fn read(self, env: &Environment) -> Result<Option<Identity>> {
        match self {
            Self::Torchrun => launchers::torchrun(env),
            Self::OpenMpi => launchers::open_mpi(env),
            Self::Mpich => launchers::mpich(env),
            Self::Slurm => slurm::step(env),
        }
    }
}

impl fmt::Display for Launcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// What one source says about this process. `None` means that the source does not tell; the
/// rendezvous works such things out.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Identity {
    /// Whose variables were read: nobody's for a lone process or for explicit values.
    pub launcher: Option<Launcher>,
    /// This process's index in the job.
    pub rank: usize,
    /// The number of processes in the job.
    pub world_size: usize,
    /// This process's index on its node.
    pub local_rank: Option<usize>,
    /// The number of processes on this node.
    pub local_world_size: Option<usize>,
    /// This node's index in the job.
    pub node_rank: Option<usize>,
    /// The number of nodes in the job.
    pub nnodes: Option<usize>,
    /// `MASTER_ADDR`, or the first host of a Slurm step.
    pub master_addr: Option<String>,
    /// `MASTER_PORT`, or a port that every rank derives alike from the job's id.
    pub master_port: Option<u16>,
    /// The hosts of a Slurm step, by node rank. Empty under other launchers.
    pub hosts: Vec<String>,
    /// The `job_id` setting, or the launcher's id of the job.
    pub job: Option<String>,
    /// How many times the launcher has restarted the job.
    pub attempt: usize,
    origins: Vec<(&'static str, &'static str)>,
}

impl Identity {
    /// Reads the variables of the launcher that the `launcher` setting names, or by default of
    /// the first that is present of torchrun, Open MPI, MPICH and Slurm.
    ///
    /// With none, the process is rank 0 of 1. Half an environment is an error.
    pub fn detect(env: &Environment, settings: &Settings) -> Result<Self> {
        Self::resolve(env, settings, None, None)
    }

    /// Like [`detect`](Self::detect), but explicit values win. Given both, no launcher is asked.
    pub fn resolve(
        env: &Environment,
        settings: &Settings,
        rank: Option<usize>,
        world_size: Option<usize>,
    ) -> Result<Self> {
        let choice = settings.get("launcher").unwrap_or("auto");
        let mut me = match (rank, world_size) {
            (Some(rank), Some(world_size)) => Self::explicit(rank, world_size)?,
            (None, Some(1)) => Self::explicit(0, 1)?,
            _ => match (find_launcher(env, choice)?, rank, world_size) {
                (Some(found), ..) => {
                    let wanted =
                        (rank.unwrap_or(found.rank), world_size.unwrap_or(found.world_size));
                    let agree = wanted == (found.rank, found.world_size);
                    if agree { found } else { Self::explicit(wanted.0, wanted.1)? }
                }
                (None, None, None) => {
                    if choice != "none" {
                        refuse_leftovers(env)?;
                    }
                    Self::new(None, 0, 1)
                }
                (None, ..) => {
                    return Err(config_error(
                        "no launcher started this process, so give both a rank and a world size",
                    ));
                }
            },
        };
        me.infer_layout();
        me.read_master(env)?;
        me.job = settings.get("job_id").map(str::to_owned).or(me.job);
        Ok(me)
    }

    /// The variable, or other source, of the field named `field`, unless it was inferred.
    pub fn origin(&self, field: &str) -> Option<&'static str> {
        self.origins.iter().rev().find(|(name, _)| *name == field).map(|(_, origin)| *origin)
    }

    fn new(launcher: Option<Launcher>, rank: usize, world_size: usize) -> Self {
        Self {
            launcher,
            rank,
            world_size,
            local_rank: None,
            local_world_size: None,
            node_rank: None,
            nnodes: None,
            master_addr: None,
            master_port: None,
            hosts: Vec::new(),
            job: None,
            attempt: 0,
            origins: Vec::new(),
        }
    }

    fn explicit(rank: usize, world_size: usize) -> Result<Self> {
        launchers::check_index(("rank", rank), ("world_size", world_size))?;
        let origins = vec![("rank", "code"), ("world_size", "code")];
        Ok(Self { origins, ..Self::new(None, rank, world_size) })
    }

    fn infer_layout(&mut self) {
        if self.world_size == 1 {
            self.local_rank.get_or_insert(0);
            self.local_world_size.get_or_insert(1);
        }
        if self.local_world_size == Some(self.world_size) {
            self.nnodes.get_or_insert(1);
        }
        if self.nnodes == Some(1) {
            self.node_rank.get_or_insert(0);
        }
    }

    fn read_master(&mut self, env: &Environment) -> Result<()> {
        if let Some(text) = env.get("MASTER_ADDR") {
            self.master_addr = Some(parse_host(text).ok_or_else(|| {
                config_error(format!(
                    "MASTER_ADDR={text:?} is not a host name or an IP address; give one host, \
                     and put its port in MASTER_PORT"
                ))
            })?);
            self.origins.push(("master_addr", "MASTER_ADDR"));
        }
        if let Some(text) = env.get("MASTER_PORT") {
            self.master_port =
                Some(text.parse().ok().filter(|&port| port != 0).ok_or_else(|| {
                    config_error(format!(
                        "MASTER_PORT={text:?} is not a port; set it to a number from 1 to 65535"
                    ))
                })?);
            self.origins.push(("master_port", "MASTER_PORT"));
        } else if self.master_addr.is_some()
            && matches!(self.launcher, Some(Launcher::OpenMpi | Launcher::Mpich))
        {
            let hash = |job: &String| {
                job.bytes().fold(0usize, |sum, byte| (sum * 31 + usize::from(byte)) % 1_000_003)
            };
            self.master_port = Some(self.job.as_ref().map(hash).map_or(DEFAULT_PORT, derived_port));
        }
        Ok(())
    }
}

/// A port below 29500 and below the range from which Linux picks ports for outgoing connections.
fn derived_port(seed: usize) -> u16 {
    20_000 + (seed % 9_000) as u16
}

fn find_launcher(env: &Environment, choice: &str) -> Result<Option<Identity>> {
    let chosen = |launcher: &Launcher| match choice {
        "auto" => true,
        "mpi" => matches!(launcher, Launcher::OpenMpi | Launcher::Mpich),
        name => name == launcher.name(),
    };
    for launcher in Launcher::IN_ORDER.into_iter().filter(chosen) {
        if let Some(found) = launcher.read(env)? {
            if choice == "auto" {
                check_exported_size(env, launcher, found.world_size)?;
            }
            return Ok(Some(found));
        }
    }
    let (marker, fix) = match choice {
        "auto" | "none" => return Ok(None),
        "slurm" => ("SLURM_STEP_ID", "srun; sbatch and salloc alone start no job step"),
        "torchrun" => ("RANK", "torchrun or distctl run"),
        "openmpi" => ("OMPI_COMM_WORLD_RANK", "Open MPI's mpirun"),
        "mpich" => ("MPI_LOCALRANKID", "MPICH's mpiexec"),
        _ => ("OMPI_COMM_WORLD_RANK or MPI_LOCALRANKID", "mpirun"),
    };
    Err(config_error(format!(
        "the launcher is set to {choice} (DIST_LAUNCHER), but there is no {marker} to show that \
         it started this process; start the program with {fix}"
    )))
}

/// Job scripts often export `WORLD_SIZE` before `srun`, which is harmless if it is right.
fn check_exported_size(env: &Environment, launcher: Launcher, world_size: usize) -> Result<()> {
    match env.number("WORLD_SIZE")? {
        Some(exported) if exported != world_size => Err(config_error(format!(
            "WORLD_SIZE={exported} is set without RANK, and {launcher} started {world_size} \
             processes; set both, unset WORLD_SIZE, or set DIST_LAUNCHER={launcher}"
        ))),
        _ => Ok(()),
    }
}

/// Variables that show that a job was meant, though no launcher's set is complete.
fn refuse_leftovers(env: &Environment) -> Result<()> {
    let signs = [
        ("WORLD_SIZE", Some(1), "RANK"),
        ("LOCAL_RANK", None, "RANK and WORLD_SIZE"),
        ("LOCAL_WORLD_SIZE", None, "RANK and WORLD_SIZE"),
        ("GROUP_RANK", None, "RANK and WORLD_SIZE"),
        ("MASTER_ADDR", None, "RANK and WORLD_SIZE"),
        ("MASTER_PORT", None, "RANK and WORLD_SIZE"),
        ("SLURM_PROCID", Some(0), "SLURM_STEP_ID"),
        ("PMI_SIZE", Some(1), "MPI_LOCALRANKID"),
        ("PMI_RANK", Some(0), "MPI_LOCALRANKID"),
        ("PMIX_RANK", None, "RANK and WORLD_SIZE"),
    ];
    if env.get("WORLD_SIZE") == Some("1") {
        return Ok(());
    }
    for (name, harmless, missing) in signs {
        if env.has(name) && (harmless.is_none() || env.number(name)? != harmless) {
            return Err(half_an_environment(env, name, missing));
        }
    }
    Ok(())
}

fn half_an_environment(env: &Environment, present: &str, missing: &str) -> Error {
    let value = env.raw(present).unwrap_or_default();
    config_error(format!(
        "{present}={value} is set without {missing}; set {missing} too, or start the program \
         with a launcher such as distctl run. To run alone, set DIST_LAUNCHER=none"
    ))
}
