//! What a worker is told in its environment.

use std::process::Command;

use crate::cluster::{Joining, Share};

pub(crate) fn set(command: &mut Command, me: &Joining, share: &Share, rank: usize, local: usize) {
    let (credentials, world_size) = (&me.client.credentials, share.world_size.max(rank + 1));
    let numbers = [
        ("RANK", rank),
        ("ROLE_RANK", rank),
        ("LOCAL_RANK", local),
        ("GROUP_RANK", share.node_rank),
        ("WORLD_SIZE", world_size),
        ("ROLE_WORLD_SIZE", world_size),
        ("LOCAL_WORLD_SIZE", me.nproc),
        ("GROUP_WORLD_SIZE", share.nnodes),
        ("MASTER_PORT", share.master.port.into()),
        ("TORCHELASTIC_RESTART_COUNT", share.restarts),
        ("TORCHELASTIC_MAX_RESTARTS", share.max_restarts),
    ];
    command.envs(numbers.map(|(name, number)| (name, number.to_string())));
    let store = me.position.etcd.clone().unwrap_or_else(|| share.master.to_string());
    command.envs([
        ("ROLE_NAME", &*me.role),
        ("MASTER_ADDR", &share.master.host),
        ("TORCHELASTIC_RUN_ID", &credentials.job_id),
        ("TORCHELASTIC_USE_AGENT_STORE", "True"),
        ("DIST_JOB_ID", &credentials.job_id),
        ("DIST_LAUNCHER", "torchrun"),
        ("DIST_LAUNCHER_STORE", &store),
    ]);
    // This launcher may itself be a worker of another.
    command.env_remove("DIST_NEWCOMER").env_remove("DIST_LAUNCHER_KEYS");
    let [method, outer] = ["DIST_INIT_METHOD", "DIST_LAUNCHER_STORE"].map(std::env::var_os);
    if me.position.etcd.is_some() {
        command.env("DIST_INIT_METHOD", &store);
    } else if method.is_some() && method == outer {
        command.env("DIST_INIT_METHOD", "env://");
    }
    if world_size > 1 || !me.position.is_alone() {
        command.env("DIST_LAUNCHER_KEYS", &share.keys);
    }
    if rank >= share.world_size {
        command.env("DIST_NEWCOMER", "1");
    }
    // The user's own secret outlives the job, and programs log their environments.
    match (&me.secret_file, &credentials.token) {
        (Some(file), _) => command.env("DIST_SECRET_FILE", file),
        (None, Some(token)) => command.env("DIST_TOKEN", token.expose()),
        (None, None) => command.env("DIST_INSECURE", "1"),
    };
    let unless_set = [
        ("TORCH_NCCL_ASYNC_ERROR_HANDLING", true),
        ("PYTHONUNBUFFERED", true),
        ("OMP_NUM_THREADS", me.nproc > 1),
    ];
    for (name, _) in unless_set.into_iter().filter(|(_, wanted)| *wanted) {
        if std::env::var_os(name).is_none() && !command.get_envs().any(|(set, _)| set == name) {
            command.env(name, "1");
        }
    }
}
