//! Telling the shell of `srun --pty bash` from a step's task. Their variables are the same.

use crate::Environment;

/// In Linux's mask of ignored signals. A shell with job control ignores it.
const SIGTSTP: u64 = 1 << 19;

/// If this process was typed at a prompt within a step: `env`, less what makes it look like a task.
pub(super) fn without_step(env: &Environment) -> Option<Environment> {
    let task = env.get("SLURM_TASK_PID").filter(|_| is_interactive(env))?;
    let tasks_own = std::fs::read(format!("/proc/{task}/environ")).ok();
    let is_tasks_own = |name: &str| {
        let entry = format!("{name}={}", env.raw(name).unwrap_or_default());
        tasks_own
            .as_ref()
            .is_none_or(|all| all.split(|&it| it == 0).any(|it| it == entry.as_bytes()))
    };
    let mut names = vec!["SLURM_STEP_ID", "SLURM_STEPID"];
    // `srun --mpi` sets these, but so does a launcher that is typed at the prompt.
    for prefix in ["PMI_", "PMIX_", "PALS_"] {
        let family = Vec::from_iter(env.names().filter(|name| name.starts_with(prefix)));
        if family.iter().all(|name| is_tasks_own(name)) {
            names.extend(family);
        }
    }
    Some(env.without(&names))
}

fn is_interactive(env: &Environment) -> bool {
    let task = env.get("SLURM_TASK_PID").and_then(|pid| pid.parse::<u32>().ok());
    // A step that is started from that prompt inherits the port, but has tasks of its own.
    let Some(task) = task.filter(|_| env.has("SLURM_PTY_PORT")) else { return false };
    let field = |pid: u32, name: &str| {
        let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        status.lines().find_map(|line| Some(line.strip_prefix(name)?.trim().to_owned()))
    };
    let parent = |&pid: &u32| field(pid, "PPid:").filter(|_| pid != task)?.parse().ok();
    let ignored = |pid| u64::from_str_radix(&field(pid, "SigIgn:")?, 16).ok();
    let ancestors = std::iter::successors(Some(std::process::id()), parent).skip(1);
    ancestors.filter_map(ignored).any(|signals| signals & SIGTSTP != 0)
}
