//! A process's place in its job, as its launcher tells it.

mod choice;
mod launchers;
mod shell;
mod slurm;

use std::fmt;

use dist_core::Result;

use self::choice::{find_launcher, half_an_environment, refuse_leftovers};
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
    /// Hydra, the `mpiexec` of MPICH and Intel MPI.
    Mpich,
    /// Slurm's `srun`.
    Slurm,
    /// MVAPICH's `mpirun_rsh`.
    Mvapich,
    /// IBM's `jsrun`, under LSF.
    Jsrun,
    /// `flux run`.
    Flux,
    /// HPE Cray's `mpiexec`, under PBS.
    Pals,
    /// Any other that sets `PMI_RANK` and `PMI_SIZE`.
    Pmi,
}

impl Launcher {
    /// The name that the `launcher` setting takes.
    pub fn name(self) -> &'static str {
        match self {
            Self::Torchrun => "torchrun",
            Self::OpenMpi => "openmpi",
            Self::Mpich => "mpich",
            Self::Slurm => "slurm",
            Self::Mvapich => "mvapich",
            Self::Jsrun => "jsrun",
            Self::Flux => "flux",
            Self::Pals => "pals",
            Self::Pmi => "pmi",
        }
    }

    /// Whether it is made for MPI programs, and so tells no address to meet at.
    pub fn is_for_mpi(self) -> bool {
        !matches!(self, Self::Torchrun | Self::Slurm)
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
    pub job_id: Option<String>,
    /// How many times the launcher has restarted the job.
    pub attempt: usize,
    origins: Vec<(&'static str, &'static str)>,
}

impl Identity {
    /// Reads the variables of the launcher that the `launcher` setting names, or by default of
    /// the innermost [`Launcher`] that has set any.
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
        let at_prompt = shell::without_step(env);
        let env = at_prompt.as_ref().unwrap_or(env);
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
        if let Some(range) = settings.port_range().filter(|_| env.get("MASTER_PORT").is_none()) {
            // In the lower half, since ranks take theirs from the top.
            let (first, half) = (*range.ports().start(), range.ports().len().div_ceil(2) as u16);
            me.master_port = me.master_port.map(|derived| first + derived % half);
        }
        me.job_id = settings.get("job_id").map(str::to_owned).or(me.job_id);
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
            job_id: None,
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
        } else if self.master_addr.is_some() && self.launcher.is_some_and(Launcher::is_for_mpi) {
            let hash = |job: &String| {
                job.bytes().fold(0usize, |sum, byte| (sum * 31 + usize::from(byte)) % 1_000_003)
            };
            self.master_port =
                Some(self.job_id.as_ref().map(hash).map_or(DEFAULT_PORT, derived_port));
        }
        Ok(())
    }
}

/// A port below 29500 and below the range from which Linux picks ports for outgoing connections.
fn derived_port(seed: usize) -> u16 {
    20_000 + (seed % 9_000) as u16
}
