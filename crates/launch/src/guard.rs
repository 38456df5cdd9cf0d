//! Ends processes and all their descendants, even if this process is killed first.
//!
//! That takes a second process. It is a shell running `guard.sh`, since a library has no program
//! of its own to execute. It waits on a pipe, which the kernel closes however we die. A process
//! belongs to the job if it is in a worker's process group, has the job's mark in its
//! environment, or descends from one that does.

use std::io::{self, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, ChildStderr, ChildStdin, ChildStdout, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use dist_core::{Error, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, getpgid, kill_process_group, waitid};

/// How long killed processes get to disappear. One stuck in a driver never does.
pub(crate) const PATIENCE: Duration = Duration::from_secs(10);

/// Owns some processes, each the leader of a process group. Dropping it kills all their trees.
///
/// The leaders are reaped only then, so until then their ids cannot pass to strangers.
#[derive(Debug)]
pub(crate) struct Guard {
    mark: String,
    shell: Option<Child>,
    leaders: Vec<Child>,
}

/// A process that a [`Guard`] started, with whichever of its streams were piped.
pub(crate) struct Started {
    pub(crate) pid: Pid,
    pub(crate) stdin: Option<ChildStdin>,
    pub(crate) stdout: Option<ChildStdout>,
    pub(crate) stderr: Option<ChildStderr>,
}

impl Started {
    pub(crate) fn id(&self) -> u32 {
        self.pid.as_raw_nonzero().get().unsigned_abs()
    }
}

impl Guard {
    pub(crate) fn new() -> Result<Self> {
        let id = dist_core::auth::random_id()?;
        let shell = Command::new("/bin/sh")
            .args(["-c", include_str!("guard.sh")])
            .env("PATH", format!("/usr/bin:/bin:{}", std::env::var("PATH").unwrap_or_default()))
            .current_dir("/")
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn();
        let shell = match shell {
            Ok(shell) => Some(shell),
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {
                dist_core::log::warn!(
                    "there is no /bin/sh, so workers would outlive a killed launcher"
                );
                None
            }
            Err(cause) => return Err(Error::io("start /bin/sh to guard the workers", cause)),
        };
        let mut this = Self { mark: format!("DIST_TREE_{id}"), shell, leaders: Vec::new() };
        this.tell(&id);
        Ok(this)
    }

    pub(crate) fn spawn(&mut self, command: &mut Command) -> Result<Started> {
        dist_net::pass_on_given_limit(command);
        let spawned = command.process_group(0).env(&self.mark, "1").spawn();
        // The command may be used again, for a tree that must not die with this one.
        command.env_remove(&self.mark);
        let mut child = spawned
            .map_err(|cause| Error::io(format!("start {:?}", command.get_program()), cause))?;
        self.tell(&child.id().to_string());
        let started = Started {
            pid: Pid::from_child(&child),
            stdin: child.stdin.take(),
            stdout: child.stdout.take(),
            stderr: child.stderr.take(),
        };
        self.leaders.push(child);
        Ok(started)
    }

    /// Whether the process is in a leader's group, or has the mark.
    pub(crate) fn owns(&self, pid: u32) -> bool {
        let group = getpgid(Pid::from_raw(pid.cast_signed()));
        self.leaders.iter().any(|leader| group == Ok(Pid::from_child(leader)))
            || std::fs::read(format!("/proc/{pid}/environ")).is_ok_and(|it| {
                it.split(|&byte| byte == 0).any(|it| it.starts_with(self.mark.as_bytes()))
            })
    }

    /// Signals every leader's process group.
    pub(crate) fn signal(&self, signal: Signal) {
        for leader in &self.leaders {
            // Fails only for a group that is already gone.
            let _ = kill_process_group(Pid::from_child(leader), signal);
        }
    }

    /// Kills the process group of the leader with this id. The rest of its tree ends with all.
    pub(crate) fn kill_group(&self, id: u32) {
        if let Some(leader) = self.leaders.iter().find(|leader| leader.id() == id) {
            let _ = kill_process_group(Pid::from_child(leader), Signal::KILL);
        }
    }

    /// Kills every tree now. The leaders can still be waited for.
    pub(crate) fn kill(&mut self) {
        self.tell("");
        if let Some(mut shell) = self.shell.take() {
            // The shell prints nothing: its output ends when it does.
            if let (Some(output), Ok(limit)) = (&shell.stdout, Timespec::try_from(PATIENCE)) {
                let _ =
                    retry_on_intr(|| poll(&mut [PollFd::new(output, PollFlags::IN)], Some(&limit)));
            }
            let _ = kill_process_group(Pid::from_child(&shell), Signal::KILL);
            let _ = shell.wait();
        }
        self.signal(Signal::KILL);
    }

    fn tell(&mut self, line: &str) {
        if let Some(input) = self.shell.as_mut().and_then(|shell| shell.stdin.as_mut()) {
            // If someone killed the shell, `kill` still ends the process groups.
            let _ = input.write_all(format!("{line}\n").as_bytes());
        }
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.kill();
        let deadline = Instant::now() + PATIENCE;
        for leader in &mut self.leaders {
            let _ = leader.kill();
            while matches!(leader.try_wait(), Ok(None)) && Instant::now() < deadline {
                std::thread::sleep(Duration::from_millis(1));
            }
        }
    }
}

/// How the child `pid` ended, without reaping it. With `block`, waits until it has.
pub(crate) fn exit_status(pid: Pid, block: bool) -> Result<Option<ExitStatus>> {
    let mut options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
    options.set(WaitIdOptions::NOHANG, !block);
    let status = retry_on_intr(|| waitid(WaitId::Pid(pid), options))
        .map_err(|cause| Error::io(format!("wait for process {}", pid.as_raw_nonzero()), cause))?;
    Ok(status.map(|status| {
        let code = status.exit_status().map(|code| code << 8);
        ExitStatus::from_raw(code.or(status.terminating_signal()).unwrap_or(0))
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What the script would signal, with `kill` replaced by `echo`.
    fn dry_run(input: &str) -> String {
        let script = format!("kill() {{ echo \"$@\"; }}\n{}", include_str!("guard.sh"));
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", &script]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut shell = shell.spawn().unwrap();
        shell.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
        String::from_utf8(shell.wait_with_output().unwrap().stdout).unwrap()
    }

    #[test]
    fn a_launcher_that_started_nothing_has_nobody_killed() {
        let id = dist_core::auth::random_id().unwrap();
        for input in ["", "\n", &id[..9], &format!("{id}\n")] {
            assert!(!dry_run(input).contains(|c: char| c.is_ascii_digit()), "{input:?}");
        }
        assert!(dry_run(&format!("{id}\n99999999\n")).contains("KILL -- -99999999"));
    }
}
