//! One run of this node's workers, from their start until the last of their trees is gone.

use std::collections::HashMap;
use std::io::IsTerminal;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use dist_core::{Error, ErrorKind, Result};
use rustix::process::Signal;

use crate::caller::{Beside, Caller};
use crate::cluster::Cluster;
use crate::events::{Event, Events};
use crate::guard::{Guard, PATIENCE, exit_status};
use crate::output::{Relay, Relayed};
use crate::{Failure, Launch, Outcome, input, signals, start_thread};

/// After a failure, how long the other ranks get to notice it and say so before they are stopped.
const SETTLE: Duration = Duration::from_millis(500);

pub(crate) struct Attempt<'a> {
    pub(crate) launch: &'a Launch,
    pub(crate) cluster: &'a Cluster,
    pub(crate) events: &'a Events,
    pub(crate) number: usize,
    pub(crate) beside: Option<Beside<'a>>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Phase {
    Running,
    Settling,
    /// A signal has asked the workers to end.
    Asked,
    Killed,
}

struct Workers {
    guard: Guard,
    /// Global ranks by process id.
    running: HashMap<u32, usize>,
    phase: Phase,
    /// When the next phase begins.
    deadline: Option<Instant>,
    /// Whether the launcher itself chose to stop the workers, so that their ends are no failures.
    stopping: bool,
    allowed: Vec<Failure>,
    outcome: Outcome,
}

impl Attempt<'_> {
    /// This node's part of the outcome.
    pub(crate) fn run(&self, command: &mut dyn FnMut(usize) -> Command) -> Outcome {
        let outcome = self.try_run(command).unwrap_or_else(|error| {
            self.cluster.raise_alarm(self.number);
            Outcome { trouble: Some(self.cluster.on_this_node(error)), ..Outcome::default() }
        });
        Outcome { restarts: self.number, ..outcome }
    }

    fn try_run(&self, command: &mut dyn FnMut(usize) -> Command) -> Result<Outcome> {
        let mut workers = Workers {
            guard: Guard::new()?,
            running: HashMap::new(),
            phase: Phase::Running,
            deadline: None,
            stopping: false,
            allowed: Vec::new(),
            outcome: Outcome::default(),
        };
        let mut relay = Relay::new(self.launch.nproc_per_node, self.events.sender.clone());
        relay.shares_streams = self.beside.is_some();
        for local_rank in usize::from(self.beside.is_some())..self.launch.nproc_per_node {
            self.start(command(local_rank), local_rank, &mut workers, &mut relay)?;
        }
        let relaying = relay.start()?;
        if let Some(beside) = self.beside {
            let (mut unstarted, rank) = (command(0), self.cluster.share.first_rank);
            self.set_variables(&mut unstarted, 0, rank);
            workers.running.insert(std::process::id(), rank);
            (beside.begin)(Caller::new(rank, &unstarted, self.events.sender.clone()));
        }
        let watched = self.watch(&mut workers);
        let Workers { guard, allowed, mut outcome, .. } = workers;
        drop(guard);
        // Whoever reads the launcher's output may have stopped reading.
        let Relayed { tails, lost, reader_left } =
            self.events.unless_signalled(|| Ok(relaying.finish()))?.unwrap_or_else(|signal| {
                outcome.signal = Some(signal.as_raw());
                Relayed::default()
            });
        watched?;
        outcome.lost_output = lost.map(|error| self.cluster.on_this_node(error));
        outcome.reader_left = reader_left;
        // Failures are forgiven only if the others went on to succeed.
        if !outcome.success() || allowed.len() == self.cluster.share.world_size {
            outcome.failures.splice(..0, allowed);
        }
        let token = self.cluster.credentials().token.as_ref();
        for failure in &mut outcome.failures {
            let lines =
                tails.get(failure.rank - self.cluster.share.first_rank).into_iter().flatten();
            let hide = |line: &String| {
                token.map_or(line.clone(), |t| line.replace(t.expose(), "(hidden)"))
            };
            failure.last_lines = lines.map(hide).collect();
        }
        Ok(outcome)
    }

    fn start(
        &self,
        mut command: Command,
        local_rank: usize,
        workers: &mut Workers,
        relay: &mut Relay,
    ) -> Result<()> {
        let rank = self.cluster.share.first_rank + local_rank;
        self.set_variables(&mut command, local_rank, rank);
        let logs = self.launch.output.log_dir.as_ref().map(|directory| {
            directory.join(self.cluster.run_name()).join(format!("attempt_{}", self.number))
        });
        relay.attach(&mut command, (local_rank, rank), &self.launch.output, logs.as_deref())?;
        if self.launch.route_stdin {
            command.stdin(match rank {
                0 if std::io::stdin().is_terminal() => Stdio::piped(),
                0 => Stdio::inherit(),
                _ => Stdio::null(),
            });
        }
        let started = workers.guard.spawn(&mut command)?;
        let (pid, id) = (started.pid, started.id());
        if let Some(stdin) = started.stdin.filter(|_| self.launch.route_stdin) {
            start_thread("dist-input", || input::forward(stdin))?;
        }
        workers.running.insert(id, rank);
        let events = self.events.sender.clone();
        start_thread("dist-wait", move || {
            let status = exit_status(pid, true).map(Option::unwrap_or_default);
            let _ = events.send(Event::Exited(id, status));
        })?;
        Ok(())
    }

    fn set_variables(&self, command: &mut Command, local_rank: usize, rank: usize) {
        let (cluster, share) = (self.cluster, &self.cluster.share);
        let numbers = [
            ("RANK", rank),
            ("ROLE_RANK", rank),
            ("LOCAL_RANK", local_rank),
            ("GROUP_RANK", cluster.node_rank),
            ("WORLD_SIZE", share.world_size),
            ("ROLE_WORLD_SIZE", share.world_size),
            ("LOCAL_WORLD_SIZE", self.launch.nproc_per_node),
            ("GROUP_WORLD_SIZE", cluster.nnodes()),
            ("MASTER_PORT", cluster.master.port.into()),
            ("TORCHELASTIC_RESTART_COUNT", self.number),
            ("TORCHELASTIC_MAX_RESTARTS", self.launch.max_restarts),
        ];
        command.envs(numbers.map(|(name, number)| (name, number.to_string())));
        command.envs([
            ("ROLE_NAME", "default"),
            ("MASTER_ADDR", &cluster.master.host),
            ("TORCHELASTIC_RUN_ID", &cluster.credentials().job_id),
            ("TORCHELASTIC_USE_AGENT_STORE", "True"),
            ("DIST_JOB_ID", &cluster.credentials().job_id),
            ("DIST_LAUNCHER", "torchrun"),
            ("DIST_LAUNCHER_STORE", &cluster.master.to_string()),
        ]);
        command.env_remove("DIST_NEWCOMER").env_remove("DIST_LAUNCHER_KEYS");
        if share.world_size > 1 {
            command.env("DIST_LAUNCHER_KEYS", format!("launch/{}/ranks", self.number));
        }
        // The user's own secret outlives the job, and programs log their environments.
        match (cluster.secret_file(), &cluster.credentials().token) {
            (Some(file), _) => command.env("DIST_SECRET_FILE", file),
            (None, Some(token)) => command.env("DIST_TOKEN", token.expose()),
            (None, None) => command.env("DIST_INSECURE", "1"),
        };
        let unless_set = [
            ("TORCH_NCCL_ASYNC_ERROR_HANDLING", true),
            ("PYTHONUNBUFFERED", true),
            ("OMP_NUM_THREADS", self.launch.nproc_per_node > 1),
        ];
        for (name, _) in unless_set.into_iter().filter(|(_, wanted)| *wanted) {
            if std::env::var_os(name).is_none() && !command.get_envs().any(|(set, _)| set == name) {
                command.env(name, "1");
            }
        }
    }

    fn watch(&self, workers: &mut Workers) -> Result<()> {
        while !workers.running.is_empty() {
            // This process cannot be stopped, so a job that is over does not wait for it.
            let is_alone = workers.running.keys().all(|&pid| pid == std::process::id());
            if is_alone && workers.phase != Phase::Running {
                workers.outcome.stopped += 1;
                break;
            }
            match self.events.next(workers.deadline) {
                Some(Event::Exited(pid, status)) => self.on_exit(workers, pid, status?),
                Some(Event::Stop(attempt)) if attempt == self.number => {
                    workers.enter(Phase::Settling, SETTLE);
                }
                Some(Event::OutputLost) => self.end_job(workers),
                Some(Event::Signal(signal)) => self.on_signal(workers, signal),
                Some(_) => {}
                None => self.on_deadline(workers)?,
            }
        }
        Ok(())
    }

    fn on_exit(&self, workers: &mut Workers, pid: u32, status: ExitStatus) {
        let Some(rank) = workers.running.remove(&pid) else { return };
        let local_rank = rank - self.cluster.share.first_rank;
        let is_early = |it: Beside<'_>| local_rank > 0 && !(it.has_finished)(local_rank);
        if workers.stopping {
            workers.outcome.stopped += 1;
        } else if !status.success() || self.beside.is_some_and(is_early) {
            let host = self.cluster.host().to_owned();
            let failure =
                Failure { rank, host, pid, last_lines: Vec::new(), wait_status: status.into_raw() };
            if workers.phase == Phase::Running && workers.allowed.len() < self.launch.max_failures {
                dist_core::log::warn!("{failure}; the job goes on");
                return workers.allowed.push(failure);
            }
            workers.outcome.failures.push(failure);
            self.end_job(workers);
        }
    }

    fn end_job(&self, workers: &mut Workers) {
        if workers.enter(Phase::Settling, SETTLE) {
            self.cluster.raise_alarm(self.number);
        }
    }

    fn on_signal(&self, workers: &mut Workers, signal: Signal) {
        workers.guard.signal(signal);
        if signal == Signal::TSTP {
            signals::suspend_self();
        } else if signals::ends_job(signal) {
            workers.guard.signal(Signal::CONT);
            workers.stopping |= workers.phase == Phase::Settling;
            // Ctrl-C twice means now. Schedulers and `timeout` repeat TERM without meaning that.
            if workers.outcome.signal.replace(signal.as_raw()).is_some() && signal == Signal::INT {
                workers.kill();
            } else if workers.enter(Phase::Asked, self.launch.grace) {
                self.cluster.raise_alarm(self.number);
            }
        }
    }

    fn on_deadline(&self, workers: &mut Workers) -> Result<()> {
        match workers.phase {
            Phase::Running | Phase::Settling => {
                workers.stopping = true;
                workers.guard.signal(Signal::TERM);
                workers.guard.signal(Signal::CONT);
                workers.enter(Phase::Asked, self.launch.grace);
            }
            Phase::Asked => workers.kill(),
            Phase::Killed => {
                let stuck =
                    workers.running.iter().map(|(pid, rank)| format!("rank {rank} (pid {pid})"));
                let message = format!("{} survived SIGKILL", stuck.collect::<Vec<_>>().join(", "));
                return Err(Error::new(ErrorKind::Timeout, message));
            }
        }
        Ok(())
    }
}

impl Workers {
    /// Moves on to `phase` for a time, unless it has been reached already.
    fn enter(&mut self, phase: Phase, time: Duration) -> bool {
        let is_later = phase > self.phase;
        if is_later {
            (self.phase, self.deadline) = (phase, Instant::now().checked_add(time));
        }
        is_later
    }

    fn kill(&mut self) {
        self.guard.kill();
        self.enter(Phase::Killed, PATIENCE);
    }
}
