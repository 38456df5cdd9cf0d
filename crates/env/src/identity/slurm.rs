//! The variables of a Slurm job step.

use dist_core::{Error, Result};

use super::launchers::{check_index, read_numbers};
use super::{Identity, Launcher, derived_port, half_an_environment};
use crate::{Environment, config_error, expand_hostlist};

/// Ids from here up belong to the batch script, salloc's shell and other steps of one process.
const FIRST_SPECIAL_STEP: usize = 0xffff_fff0;

pub(super) fn step(env: &Environment) -> Result<Option<Identity>> {
    let first_set =
        |names: &[&'static str]| *names.iter().find(|n| env.has(n)).unwrap_or(&names[0]);
    let step_name = first_set(&["SLURM_STEP_ID", "SLURM_STEPID"]);
    let special = env.get(step_name).is_some_and(|id| id.starts_with('-'));
    let step = if special { None } else { env.number(step_name)? };
    let Some(step) = step.filter(|&step| step < FIRST_SPECIAL_STEP) else {
        return Ok(None);
    };
    if !env.has("SLURM_PROCID") {
        return Err(half_an_environment(env, step_name, "SLURM_PROCID"));
    }

    // The step's own variables come first: a step may be smaller than its allocation.
    let names = [
        "SLURM_PROCID",
        first_set(&["SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"]),
        "SLURM_LOCALID",
        "",
        "SLURM_NODEID",
        first_set(&["SLURM_STEP_NUM_NODES", "SLURM_NNODES"]),
    ];
    let mut me = read_numbers(env, Launcher::Slurm, names)?;

    let counts_name = first_set(&["SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE"]);
    if let (Some(counts), Some(node)) = (env.get(counts_name), me.node_rank) {
        let count = tasks_on_node(counts, node).ok_or_else(|| {
            config_error(format!(
                "{counts_name}={counts:?} has no count for node {node}; srun writes it as 4(x2),3"
            ))
        })?;
        check_index(("SLURM_LOCALID", me.local_rank.unwrap_or(0)), (counts_name, count))?;
        me.local_world_size = Some(count);
        me.origins.push(("local_world_size", counts_name));
    }

    let hosts_name = first_set(&["SLURM_STEP_NODELIST", "SLURM_NODELIST", "SLURM_JOB_NODELIST"]);
    if let Some(list) = env.get(hosts_name) {
        me.hosts = expand_hostlist(list)
            .map_err(|cause| Error::new(cause.kind(), format!("{hosts_name}: {cause}")))?;
        me.master_addr = me.hosts.first().cloned();
        me.origins.extend([("hosts", hosts_name), ("master_addr", hosts_name)]);
    }

    if let Some(job) = env.number(first_set(&["SLURM_JOB_ID", "SLURM_JOBID"]))? {
        me.job_id = Some(format!("slurm-{job}.{step}"));
        // The factor keeps the first steps of neighbouring jobs on different ports.
        me.master_port = Some(derived_port(job.wrapping_mul(97).wrapping_add(step)));
        me.origins.push(("master_port", "SLURM_JOB_ID and SLURM_STEP_ID"));
    }
    Ok(Some(me))
}

/// Looks `node` up in a list such as `4,1(x3)`, without expanding it.
fn tasks_on_node(counts: &str, mut node: usize) -> Option<usize> {
    for run in counts.split(',').map(str::trim) {
        let (tasks, nodes) = match run.split_once("(x") {
            Some((tasks, nodes)) => (tasks, nodes.strip_suffix(')')?.parse().ok()?),
            None => (run, 1),
        };
        match node.checked_sub(nodes) {
            Some(beyond) => node = beyond,
            None => return tasks.parse().ok(),
        }
    }
    None
}
