//! One run of this node's workers, from their start until the last of their trees is gone.

use std::collections::{HashMap, HashSet};
use std::io::IsTerminal;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use dist_core::membership::Change;
use dist_core::{Error, ErrorKind, Result, log};
use rustix::process::Signal;

use crate::caller::{Beside, Caller};
use crate::cluster::{Cluster, Report, Share};
use crate::events::{Event, Events, News};
use crate::guard::{Guard, PATIENCE, exit_status};
use crate::output::{Relay, Relayed, Relaying};
use crate::{Failure, Launch, Outcome, input, records, signals, start_thread, tag, variables};

/// After a failure, how long the other ranks get to notice it and say so before they are stopped.
const SETTLE: Duration = Duration::from_millis(500);

pub(crate) struct Attempt<'a> {
    pub(crate) launch: &'a Launch,
    pub(crate) cluster: &'a Cluster,
    pub(crate) events: &'a Events,
    pub(crate) share: &'a Share,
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

type Commands<'a> = dyn FnMut(usize) -> Command + 'a;

struct Worker {
    rank: usize,
    local_rank: usize,
    is_left_out: bool,
}

struct Workers {
    guard: Guard,
    /// All that this node has had.
    ranks: Vec<usize>,
    /// By process id.
    running: HashMap<u32, Worker>,
    /// The newcomers of all nodes that are known to have been admitted.
    admitted: HashSet<usize>,
    /// Newcomers that have failed, and may have been admitted just before. With their local ranks.
    in_doubt: Vec<(Failure, usize)>,
    /// How many replacements have been asked for and not yet started.
    awaited: usize,
    phase: Phase,
    /// When the next phase begins.
    deadline: Option<Instant>,
    /// Whether the launcher itself chose to stop the workers, so that their ends are no failures.
    stopping: bool,
    outcome: Outcome,
    allowed: Vec<Failure>,
    unadmitted: Vec<Failure>,
}

impl Attempt<'_> {
    pub(crate) fn run(&self, command: &mut Commands<'_>) -> Report {
        let mut report = self.try_run(command).unwrap_or_else(|error| Report {
            outcome: Outcome::troubled(self.on_this_node(error)),
            ..Report::default()
        });
        report.outcome.restarts = self.share.restarts;
        report.outcome.put_cause_first();
        report
    }

    fn try_run(&self, command: &mut Commands<'_>) -> Result<Report> {
        let mut workers = Workers {
            guard: Guard::new()?,
            ranks: (self.share.first_rank..).take(self.launch.nproc_per_node).collect(),
            running: HashMap::new(),
            admitted: HashSet::new(),
            in_doubt: Vec::new(),
            awaited: 0,
            phase: Phase::Running,
            deadline: None,
            stopping: false,
            outcome: Outcome::default(),
            allowed: Vec::new(),
            unadmitted: Vec::new(),
        };
        let (mut relay, first_rank) = (self.relay(), self.share.first_rank);
        for local_rank in usize::from(self.beside.is_some())..self.launch.nproc_per_node {
            let ranks = (first_rank + local_rank, local_rank);
            self.start(command(local_rank), ranks, &mut workers, &mut relay)?;
        }
        let mut relaying = relay.start()?;
        if let Some(beside) = self.beside {
            let (mut unstarted, rank) = (command(0), first_rank);
            variables::set(&mut unstarted, &self.cluster.me, self.share, rank, 0);
            let caller = Worker { rank, local_rank: 0, is_left_out: false };
            workers.running.insert(std::process::id(), caller);
            (beside.begin)(Caller::new(rank, &unstarted, self.events.sender.clone()));
        }
        let watched = self.watch(&mut workers, command, &mut relaying);
        let Workers { guard, mut outcome, mut allowed, mut unadmitted, .. } = workers;
        drop(guard);
        // Whoever reads the launcher's output may have stopped reading.
        let Relayed { tails, lost, reader_left } =
            self.events.unless_signalled(|| Ok(relaying.finish()))?.unwrap_or_else(|signal| {
                outcome.signal = Some(signal.as_raw());
                Relayed::default()
            });
        watched?;
        outcome.lost_output = lost.map(|error| self.on_this_node(error));
        outcome.reader_left = reader_left;
        let token = self.cluster.me.client.credentials.token.as_ref();
        for failure in outcome.failures.iter_mut().chain(&mut allowed).chain(&mut unadmitted) {
            let hide = |line: &String| {
                token.map_or(line.clone(), |t| line.replace(t.expose(), "(hidden)"))
            };
            failure.last_lines = tails.get(&failure.rank).into_iter().flatten().map(hide).collect();
        }
        Ok(Report { outcome, allowed, unadmitted })
    }

    /// Adds the node to an error that other nodes will print too.
    fn on_this_node(&self, error: Error) -> Error {
        if self.share.nnodes == 1 {
            return error;
        }
        let (node_rank, host) = (self.share.node_rank, &self.cluster.me.host);
        Error::new(error.kind(), format!("node {node_rank} ({host}): {error}"))
    }

    fn relay(&self) -> Relay {
        let mut relay = Relay::new(self.launch.nproc_per_node, self.events.sender.clone());
        relay.shares_streams = self.beside.is_some();
        relay
    }

    /// A directory name that all nodes share, and that no other run of the job has.
    fn run_name(&self) -> String {
        let plain = |c: char| if c.is_alphanumeric() || c == '-' { c } else { '_' };
        let job = self.cluster.me.client.credentials.job_id.chars().take(40).map(plain);
        format!("{}_{:.8}", String::from_iter(job), self.share.session)
    }

    fn start(
        &self,
        mut command: Command,
        (rank, local_rank): (usize, usize),
        workers: &mut Workers,
        relay: &mut Relay,
    ) -> Result<()> {
        variables::set(&mut command, &self.cluster.me, self.share, rank, local_rank);
        let logs = self.launch.output.log_dir.as_ref().map(|directory| {
            directory.join(self.run_name()).join(format!("attempt_{}", self.share.attempt))
        });
        let (output, me) = (&self.launch.output, &self.cluster.me);
        let [global, local] = [rank, local_rank].map(|it| it.to_string());
        let macros = [
            ("rank", &*global),
            ("local_rank", &local),
            ("role_name", &me.role),
            ("hostname", &me.host),
        ];
        let tag = tag::expand(output.tag.as_deref().unwrap_or("[rank ${rank}] "), &macros);
        dist_net::make_room_for_descriptors();
        relay.attach(&mut command, (rank, local_rank), &tag, output, logs.as_deref())?;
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
        let events = self.events.sender.clone();
        let waiting = start_thread("dist-wait", move || {
            let status = exit_status(pid, true).map(Option::unwrap_or_default);
            let _ = events.send(Event::Exited(id, status));
        });
        waiting.inspect_err(|_| workers.guard.kill_group(id))?;
        workers.running.insert(id, Worker { rank, local_rank, is_left_out: false });
        Ok(())
    }

    fn is_member(&self, workers: &Workers, rank: usize) -> bool {
        rank < self.share.world_size || workers.admitted.contains(&rank)
    }

    fn watch(
        &self,
        workers: &mut Workers,
        command: &mut Commands<'_>,
        relaying: &mut Relaying,
    ) -> Result<()> {
        loop {
            let has_children = workers.running.keys().any(|&pid| pid != std::process::id());
            if !has_children && workers.phase != Phase::Running {
                // This process cannot be stopped, so a job that is over does not wait for it.
                workers.outcome.stopped += workers.running.len();
                return Ok(());
            }
            if workers.running.len() + workers.in_doubt.len() + workers.awaited == 0 {
                return Ok(());
            }
            match self.events.next(workers.deadline) {
                Some(Event::Exited(pid, status)) => self.on_exit(workers, pid, status?),
                Some(Event::News(attempt, news)) if attempt == self.share.attempt => match news {
                    News::Stop => self.on_stop(workers),
                    News::Changed(change) => self.on_change(workers, &change),
                    News::Looked(rank) => self.on_unadmitted(workers, rank),
                    News::Replace { local_rank, rank } if workers.phase == Phase::Running => {
                        workers.awaited = workers.awaited.saturating_sub(1);
                        let mut relay = self.relay();
                        match self.start(
                            command(local_rank),
                            (rank, local_rank),
                            workers,
                            &mut relay,
                        ) {
                            Ok(()) => {
                                workers.ranks.push(rank);
                                relaying.add(relay);
                            }
                            Err(error) => {
                                log::warn!("local rank {local_rank} is not replaced: {error}");
                                self.cluster.note_exit(attempt, rank, false);
                            }
                        }
                    }
                    News::Replace { .. } => {}
                },
                Some(Event::Over) => self.on_stop(workers),
                Some(Event::OutputLost) => self.end_job(workers),
                Some(Event::Signal(signal)) => self.on_signal(workers, signal),
                Some(_) => {}
                None => self.on_deadline(workers)?,
            }
        }
    }

    fn on_stop(&self, workers: &mut Workers) {
        let has_members = workers.running.values().any(|it| self.is_member(workers, it.rank));
        workers.enter(Phase::Settling, if has_members { SETTLE } else { Duration::ZERO });
    }

    fn on_change(&self, workers: &mut Workers, change: &Change) {
        workers.admitted.extend(&change.admitted);
        let admitted = workers.in_doubt.extract_if(.., |it| change.admitted.contains(&it.0.rank));
        for (failure, local_rank) in Vec::from_iter(admitted) {
            self.on_failure(workers, failure, local_rank);
        }
        let left_out: HashSet<_> = change.left_out.iter().collect();
        for (&pid, worker) in &mut workers.running {
            if workers.phase == Phase::Running && left_out.contains(&worker.rank) {
                worker.is_left_out = true;
                workers.guard.kill_group(pid);
            }
        }
    }

    fn on_exit(&self, workers: &mut Workers, pid: u32, status: ExitStatus) {
        let Some(Worker { rank, local_rank, is_left_out }) = workers.running.remove(&pid) else {
            return;
        };
        let is_early = |it: Beside<'_>| local_rank > 0 && !(it.has_finished)(local_rank);
        let has_failed = !status.success() || self.beside.is_some_and(is_early);
        let (host, wait_status) = (self.cluster.me.host.clone(), status.into_raw());
        let failure = Failure {
            rank,
            host,
            pid,
            last_lines: Vec::new(),
            wait_status,
            is_left_out,
            verdict: None,
        };
        if !self.is_member(workers, rank) {
            if has_failed && workers.phase == Phase::Running {
                workers.in_doubt.push((failure, local_rank));
                self.cluster.look(self.share.attempt, rank);
            }
        } else if workers.stopping && !is_left_out {
            workers.outcome.stopped += 1;
        } else if has_failed {
            self.on_failure(workers, failure, local_rank);
        }
        self.cluster.note_exit(self.share.attempt, rank, !has_failed && !workers.stopping);
    }

    fn on_failure(&self, workers: &mut Workers, failure: Failure, local_rank: usize) {
        let is_running = workers.phase == Phase::Running;
        // The others may finish before a rank that they left out is done dying.
        if !(is_running || failure.is_left_out) || workers.allowed.len() >= self.launch.max_failures
        {
            workers.outcome.failures.push(failure);
            return self.end_job(workers);
        }
        log::warn!("{failure}; the job goes on");
        if failure.rank < self.share.world_size {
            self.cluster.announce_loss(self.share.attempt, failure.rank);
        }
        self.replace(workers, &failure, local_rank);
        workers.allowed.push(failure);
    }

    /// These have a count of their own, so that they cannot bring the job closer to its end.
    fn on_unadmitted(&self, workers: &mut Workers, rank: usize) {
        let Some(at) = workers.in_doubt.iter().position(|it| it.0.rank == rank) else { return };
        let (failure, local_rank) = workers.in_doubt.remove(at);
        log::warn!("{failure} before it was admitted; the job goes on");
        if workers.unadmitted.len() < self.launch.max_failures {
            self.replace(workers, &failure, local_rank);
        }
        workers.unadmitted.push(failure);
    }

    fn replace(&self, workers: &mut Workers, failure: &Failure, local_rank: usize) {
        if self.launch.replace && workers.phase == Phase::Running {
            // Its children may hold the device.
            workers.guard.kill_group(failure.pid);
            workers.awaited += 1;
            self.cluster.replace(self.share.attempt, failure.rank, local_rank);
        }
    }

    fn end_job(&self, workers: &mut Workers) {
        if workers.enter(Phase::Settling, SETTLE) {
            self.raise_alarm(workers);
        }
    }

    /// A node that has joined and was never admitted ends alone.
    fn raise_alarm(&self, workers: &Workers) {
        if workers.ranks.iter().any(|&rank| self.is_member(workers, rank)) {
            self.cluster.raise_alarm(self.share.attempt);
        }
    }

    fn on_signal(&self, workers: &mut Workers, signal: Signal) {
        if signals::ends_job(signal) && workers.phase < Phase::Asked {
            records::save(&workers.guard);
        }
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
                self.raise_alarm(workers);
            }
        }
    }

    fn on_deadline(&self, workers: &mut Workers) -> Result<()> {
        match workers.phase {
            Phase::Running | Phase::Settling => {
                workers.stopping = true;
                records::save(&workers.guard);
                workers.guard.signal(Signal::TERM);
                workers.guard.signal(Signal::CONT);
                workers.enter(Phase::Asked, self.launch.grace);
            }
            Phase::Asked => workers.kill(),
            Phase::Killed => {
                let stuck =
                    workers.running.iter().map(|(pid, it)| format!("rank {} (pid {pid})", it.rank));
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
