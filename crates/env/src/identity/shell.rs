//! Telling the shell of `srun --pty bash` from a step's task. Their variables are the same.

use crate::Environment;

/// In Linux's mask of ignored signals. A shell with job control ignores it.
const SIGTSTP: u64 = 1 << 19;

/// Whether this process was typed at a prompt within the step, and so is not one of its tasks.
pub(super) fn is_interactive(env: &Environment) -> bool {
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
