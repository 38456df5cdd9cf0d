//! Which launcher's variables to believe, and when a set of them is incomplete.

use dist_core::{Error, Result};

use super::{Identity, Launcher, launchers, slurm};
use crate::{Environment, config_error};

impl Launcher {
    /// Inner launchers come first: their workers inherit the outer ones' variables.
    /// Slurm and Flux can set the variables of PALS and PMI too.
    const IN_ORDER: [Self; 9] = [
        Self::Torchrun,
        Self::OpenMpi,
        Self::Mpich,
        Self::Mvapich,
        Self::Jsrun,
        Self::Flux,
        Self::Slurm,
        Self::Pals,
        Self::Pmi,
    ];

    /// What this launcher's variables say, if it started the process.
    fn read(self, env: &Environment) -> Result<Option<Identity>> {
        match self {
            Self::Torchrun => launchers::torchrun(env),
            Self::OpenMpi => launchers::open_mpi(env),
            Self::Mpich => launchers::mpich(env),
            Self::Slurm => slurm::step(env),
            Self::Mvapich => launchers::mvapich(env),
            Self::Jsrun => launchers::jsrun(env),
            Self::Flux => launchers::flux(env),
            Self::Pals => launchers::pals(env),
            Self::Pmi => launchers::pmi(env),
        }
    }
}

pub(super) fn find_launcher(env: &Environment, choice: &str) -> Result<Option<Identity>> {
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
        "mvapich" => ("MV2_COMM_WORLD_RANK", "mpirun_rsh"),
        "jsrun" => ("JSM_NAMESPACE_RANK", "jsrun"),
        "flux" => ("FLUX_TASK_RANK", "flux run"),
        "pals" => ("PALS_RANKID", "PALS's mpiexec"),
        "pmi" => ("PMI_RANK", "a launcher that sets it"),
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
pub(super) fn refuse_leftovers(env: &Environment) -> Result<()> {
    let signs = [
        ("WORLD_SIZE", Some(1), "RANK"),
        ("LOCAL_RANK", None, "RANK and WORLD_SIZE"),
        ("LOCAL_WORLD_SIZE", None, "RANK and WORLD_SIZE"),
        ("GROUP_RANK", None, "RANK and WORLD_SIZE"),
        ("MASTER_ADDR", None, "RANK and WORLD_SIZE"),
        ("MASTER_PORT", None, "RANK and WORLD_SIZE"),
        ("SLURM_PROCID", Some(0), "SLURM_STEP_ID"),
    ];
    // These launchers tell too little. Some give their first task's value to the job's script too.
    let tasks = [
        ("PMIX_RANK", None),
        ("PMI_ID", None),
        ("ALPS_APP_PE", None),
        ("MPT_MPI_RANK", None),
        ("MP_CHILD", None),
        ("LSF_PM_TASKID", Some(1)),
        ("PBS_VNODENUM", Some(0)),
        ("_CONDOR_NPROCS", Some(1)),
    ];
    let tasks = tasks.map(|(name, harmless)| (name, harmless, "RANK and WORLD_SIZE"));
    if env.get("WORLD_SIZE") == Some("1") {
        return Ok(());
    }
    for (name, harmless, missing) in signs.into_iter().chain(tasks) {
        if env.has(name) && (harmless.is_none() || env.number(name)? != harmless) {
            return Err(half_an_environment(env, name, missing));
        }
    }
    Ok(())
}

pub(super) fn half_an_environment(env: &Environment, present: &str, missing: &str) -> Error {
    let value = env.raw(present).unwrap_or_default();
    config_error(format!(
        "{present}={value} is set without {missing}; set {missing} too, or start the program \
         with a launcher such as distctl run. To run alone, set DIST_LAUNCHER=none"
    ))
}
