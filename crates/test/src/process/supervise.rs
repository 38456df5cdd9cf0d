//! Starts the ranks and follows them until the test is decided.

use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use dist_core::auth::{Credentials, Token};
use dist_core::{Error, ErrorKind, Result};
use dist_launch::ProcessTree;
use dist_store::{ServerOptions, TcpServer};

use super::child::{Invocation, Note};
use super::{Ranks, report};
use crate::output::Output;

const MOST_RANKS: usize = 256;
const POLL: Duration = Duration::from_millis(5);
/// How long a rank gets to report its last calls, or the failure that its peers have noticed.
const GRACE: Duration = Duration::from_secs(3);

pub(super) enum State {
    Running,
    Passed,
    /// How it failed, to follow the words "rank N".
    Failed(String),
}

pub(super) struct Process {
    pub(super) rank: usize,
    pub(super) state: State,
    pub(super) output: Output,
    tree: ProcessTree,
    is_expendable: bool,
}

impl Process {
    /// Brings `state` up to date, and says whether the rank has just failed.
    fn has_just_failed(&mut self, directory: &Path, invocation: &Invocation) -> Result<bool> {
        let State::Running = self.state else { return Ok(false) };
        let Some(status) = self.tree.try_wait()? else { return Ok(false) };
        let note = |note: Note| note.read(directory, self.rank);
        self.state = if let Some(failure) = note(Note::Failed) {
            State::Failed(failure)
        } else if note(Note::Started).is_none() {
            let Invocation { test, number } = invocation;
            State::Failed(format!(
                "ended ({status}) before it reached harness call {number} of `{test}`; \
                 the test must take the same path each time it runs"
            ))
        } else if self.is_expendable || note(Note::Passed).is_some() && status.success() {
            State::Passed
        } else {
            State::Failed(format!("ended ({status}) without finishing its body cleanly"))
        };
        Ok(matches!(self.state, State::Failed(_)))
    }

    fn is_awaited(&self) -> bool {
        matches!(self.state, State::Running) && !self.is_expendable
    }

    /// Whether this rank failed for a reason of its own, and not because a peer went away.
    pub(super) fn is_a_cause(&self) -> bool {
        let is_echo = |how: &str| how.contains("PeerLost: ") || how.contains("Aborted: ");
        matches!(&self.state, State::Failed(how) if !is_echo(how))
    }
}

/// A store for one test's ranks.
struct Meeting {
    server: TcpServer,
    token: Token,
}

impl Meeting {
    fn open() -> Result<Self> {
        let token = Token::generate()?;
        let options = ServerOptions::new(Credentials::new("", Some(token.clone())));
        Ok(Self { server: TcpServer::bind("127.0.0.1", 0, &options)?, token })
    }

    fn invite(&self, command: &mut Command, rank: usize, size: usize) {
        let address = self.server.local_addr();
        let (rank, size) = (rank.to_string(), size.to_string());
        command
            .envs([("RANK", &rank), ("LOCAL_RANK", &rank)])
            .envs([("WORLD_SIZE", &size), ("LOCAL_WORLD_SIZE", &size)])
            .envs([("GROUP_RANK", "0"), ("GROUP_WORLD_SIZE", "1")])
            .envs([("DIST_LAUNCHER", "torchrun"), ("DIST_INIT_METHOD", "env://")])
            .envs([("DIST_STORE_HOST", "external"), ("DIST_TOKEN", self.token.expose())])
            .env("MASTER_ADDR", address.ip().to_string())
            .env("MASTER_PORT", address.port().to_string());
    }
}

fn check(ranks: &Ranks) -> Result<()> {
    let Ranks { size, variables, expendable, .. } = ranks;
    let mut named =
        variables.iter().filter_map(|(rank, ..)| *rank).chain(expendable.iter().copied());
    let problem = if !(1..=MOST_RANKS).contains(size) {
        format!("a test can have 1 to {MOST_RANKS} ranks, not {size}")
    } else if let Some(rank) = named.find(|rank| rank >= size) {
        format!("the test has ranks 0 to {}, but no rank {rank}", size - 1)
    } else if (0..*size).all(|rank| expendable.contains(&rank)) {
        "every rank is expendable, so the test could not fail".to_owned()
    } else {
        return Ok(());
    };
    Err(Error::new(ErrorKind::InvalidArgument, problem))
}

pub(super) fn run(ranks: &Ranks, invocation: &Invocation) -> Result<()> {
    check(ranks)?;
    let directory = tempfile::TempDir::with_prefix("dist-test-")
        .map_err(|cause| Error::io("make a temporary directory", cause))?;
    let directory = directory.path();
    let meeting = ranks.is_job.then(Meeting::open).transpose()?;
    let start = |rank| {
        let mut command = invocation.command(ranks, rank, directory)?;
        meeting.iter().for_each(|meeting| meeting.invite(&mut command, rank, ranks.size));
        let ours = ranks.variables.iter().filter(|(only, ..)| only.is_none_or(|only| only == rank));
        command.envs(ours.map(|(_, name, value)| (name, value))).stdin(Stdio::piped());
        let output = Output::capture(&mut command)?;
        let (tree, is_expendable) =
            (ProcessTree::spawn(&mut command)?, ranks.expendable.contains(&rank));
        Ok(Process { rank, state: State::Running, output, tree, is_expendable })
    };
    let mut processes = (0..ranks.size).map(start).collect::<Result<Vec<_>>>()?;

    let (started, mut limit) = (Instant::now(), ranks.deadline);
    let mut failed = Vec::new();
    loop {
        let known = failed.len();
        for process in &mut processes {
            if process.has_just_failed(directory, invocation)? {
                failed.push(process.rank);
                limit = limit.min(started.elapsed() + GRACE);
            }
        }
        failed[known..].sort_by_cached_key(|&rank| Note::Failed.written_at(directory, rank));
        if let Some(&cause) = failed.iter().find(|&&rank| processes[rank].is_a_cause()) {
            return Err(report::failure(&processes, cause));
        }
        let is_over = !processes.iter().any(Process::is_awaited);
        if is_over || started.elapsed() >= limit {
            return match failed.first() {
                Some(&first) => Err(report::failure(&processes, first)),
                None if is_over => {
                    report::success(&processes);
                    Ok(())
                }
                None => {
                    let calls = last_calls(&mut processes, directory);
                    Err(report::hang(&processes, &calls, ranks.deadline))
                }
            };
        }
        std::thread::sleep(POLL);
    }
}

/// What each running rank says of its last calls, if it answers.
fn last_calls(processes: &mut [Process], directory: &Path) -> Vec<Option<String>> {
    for input in processes.iter_mut().filter_map(|process| process.tree.stdin.as_mut()) {
        // Fails for a rank that has ended.
        let _ = input.write_all(b"?");
    }
    let asked = Instant::now();
    let answer_of = |process: &Process| loop {
        let answer = Note::LastCalls.read(directory, process.rank);
        if answer.is_some() || !matches!(process.state, State::Running) || asked.elapsed() > GRACE {
            break answer;
        }
        std::thread::sleep(POLL);
    };
    processes.iter().map(answer_of).collect()
}
