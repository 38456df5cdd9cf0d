//! The variables of every launcher but Slurm.

use dist_core::Result;

use super::{Identity, Launcher, MAX_WORLD_SIZE, half_an_environment};
use crate::{Environment, config_error};

/// A launcher's names for rank, world size, local rank, local size, node rank and node count.
/// An empty name is a variable that the launcher lacks.
pub(super) type Names = [&'static str; 6];

const FIELDS: Names =
    ["rank", "world_size", "local_rank", "local_world_size", "node_rank", "nnodes"];

pub(super) fn read_numbers(
    env: &Environment,
    launcher: Launcher,
    names: Names,
) -> Result<Identity> {
    let mut values = [None; 6];
    for (value, name) in values.iter_mut().zip(names) {
        *value = env.number(name)?;
    }
    let [rank, world_size, local_rank, local_world_size, node_rank, nnodes] = values;
    let rank = rank.ok_or_else(|| half_an_environment(env, names[1], names[0]))?;
    let world_size = world_size.ok_or_else(|| half_an_environment(env, names[0], names[1]))?;
    for index in [0, 2, 4] {
        let count = values[index + 1].map(|count| (names[index + 1], count));
        // A newcomer's node may have more ranks than have come before it.
        let exceeds = |count: usize| count > world_size && !env.has("DIST_NEWCOMER");
        if let Some((name, count)) = count.filter(|(_, count)| exceeds(*count)) {
            return Err(config_error(format!(
                "{name}={count} is more than {}={world_size}; correct one of them",
                names[1]
            )));
        }
        if let Some(value) = values[index] {
            check_index((names[index], value), count.unwrap_or((names[1], world_size)))?;
        }
    }
    Ok(Identity {
        local_rank,
        local_world_size,
        node_rank,
        nnodes,
        origins: FIELDS.into_iter().zip(names).filter(|(_, name)| env.has(name)).collect(),
        ..Identity::new(Some(launcher), rank, world_size)
    })
}

pub(super) fn check_index(
    (index_name, index): (&str, usize),
    (count_name, count): (&str, usize),
) -> Result<()> {
    if !(1..=MAX_WORLD_SIZE).contains(&count) {
        return Err(config_error(format!(
            "{count_name}={count} is out of range; set it to a number from 1 to {MAX_WORLD_SIZE}"
        )));
    }
    if index >= count {
        return Err(config_error(format!(
            "{index_name}={index} is not below {count_name}={count}; number them from 0 to {}",
            count - 1
        )));
    }
    Ok(())
}

pub(super) fn torchrun(env: &Environment) -> Result<Option<Identity>> {
    if !env.has("RANK") {
        return Ok(None);
    }
    let names =
        ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE"];
    Ok(Some(Identity {
        job_id: env.get("TORCHELASTIC_RUN_ID").filter(|id| *id != "none").map(str::to_owned),
        attempt: env.number("TORCHELASTIC_RESTART_COUNT")?.unwrap_or(0),
        ..read_numbers(env, Launcher::Torchrun, names)?
    }))
}

pub(super) fn open_mpi(env: &Environment) -> Result<Option<Identity>> {
    // OMPI_COMM_WORLD_NODE_RANK is not the node's index, and only Open MPI 4 counts nodes.
    let names = [
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
        "",
        "OMPI_MCA_orte_num_nodes",
    ];
    read_if_set(env, Launcher::OpenMpi, names, "PMIX_NAMESPACE")
}

pub(super) fn mpich(env: &Environment) -> Result<Option<Identity>> {
    // `srun --mpi=pmi2` sets PMI_RANK too, so that proves nothing.
    let names = ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", "", ""];
    if !env.has(names[2]) {
        return Ok(None);
    }
    if !env.has(names[0]) {
        return Err(half_an_environment(env, names[2], names[0]));
    }
    read_numbers(env, Launcher::Mpich, names).map(Some)
}

/// For a launcher that is known by its rank or its size, and names its job in the variable `job`.
fn read_if_set(
    env: &Environment,
    launcher: Launcher,
    names: Names,
    job: &str,
) -> Result<Option<Identity>> {
    if !env.has(names[0]) && !env.has(names[1]) {
        return Ok(None);
    }
    let job_id = env.get(job).map(|id| format!("{launcher}-{id}"));
    Ok(Some(Identity { job_id, ..read_numbers(env, launcher, names)? }))
}

pub(super) fn mvapich(env: &Environment) -> Result<Option<Identity>> {
    let names = [
        "MV2_COMM_WORLD_RANK",
        "MV2_COMM_WORLD_SIZE",
        "MV2_COMM_WORLD_LOCAL_RANK",
        "MV2_COMM_WORLD_LOCAL_SIZE",
        "",
        "",
    ];
    read_if_set(env, Launcher::Mvapich, names, "")
}

pub(super) fn jsrun(env: &Environment) -> Result<Option<Identity>> {
    let names = [
        "JSM_NAMESPACE_RANK",
        "JSM_NAMESPACE_SIZE",
        "JSM_NAMESPACE_LOCAL_RANK",
        "JSM_NAMESPACE_LOCAL_SIZE",
        "",
        "",
    ];
    read_if_set(env, Launcher::Jsrun, names, "PMIX_NAMESPACE")
}

pub(super) fn flux(env: &Environment) -> Result<Option<Identity>> {
    let names =
        ["FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID", "", "", "FLUX_JOB_NNODES"];
    read_if_set(env, Launcher::Flux, names, "FLUX_JOB_ID")
}

pub(super) fn pals(env: &Environment) -> Result<Option<Identity>> {
    let Some(rank) = env.raw("PALS_RANKID") else { return Ok(None) };
    // PALS has no variable of its own for the size. Job scripts export one of the last two.
    let size = ["PMI_SIZE", "WORLD_SIZE", "PALS_WORLD_SIZE"].into_iter().find(|name| env.has(name));
    let size = size.ok_or_else(|| {
        config_error(format!(
            "PALS_RANKID={rank} is set, but PALS does not tell the number of ranks; export it as \
             WORLD_SIZE before mpiexec, or give distctl run --nnodes. To run alone, set DIST_LAUNCHER=none"
        ))
    })?;
    let names = ["PALS_RANKID", size, "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE", "PALS_NODEID", ""];
    read_if_set(env, Launcher::Pals, names, "PALS_APID")
}

pub(super) fn pmi(env: &Environment) -> Result<Option<Identity>> {
    let names = ["PMI_RANK", "PMI_SIZE", "PMI_LOCAL_RANK", "PMI_LOCAL_SIZE", "", ""];
    // Half of a lone process's pair asks for no job.
    if env.number(names[0])?.unwrap_or(0) == 0 && env.number(names[1])?.unwrap_or(1) == 1 {
        return Ok(None);
    }
    read_if_set(env, Launcher::Pmi, names, "PMI_JOBID")
}
