//! How a job ended.

use std::fmt;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use dist_core::Error;
use serde::{Deserialize, Serialize};

use crate::signals;

/// How many failures after the first a summary lists.
const MOST_LISTED: usize = 8;

/// A rank that ended badly without being told to stop.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Failure {
    /// Its global rank.
    pub rank: usize,
    /// Its host's name.
    pub host: String,
    /// Its process id.
    pub pid: u32,
    /// The last lines of its output.
    pub last_lines: Vec<String>,
    pub(crate) wait_status: i32,
    pub(crate) is_left_out: bool,
    /// Who was behind a timeout that it had just had.
    pub(crate) verdict: Option<String>,
}

impl Failure {
    /// How the process ended.
    pub fn status(&self) -> ExitStatus {
        ExitStatus::from_raw(self.wait_status)
    }

    fn exit_code(&self) -> u8 {
        let status = self.status();
        status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
    }

    /// Whether this rank's last words name `other`, as our errors name a peer that is gone.
    fn blames(&self, other: &Self) -> bool {
        let (rank, pid) = (format!("rank {} (", other.rank), format!("pid {})", other.pid));
        self.last_lines.iter().any(|line| line.contains(&rank) && line.contains(&pid))
    }
}

/// One line, without the output.
impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self { rank, host, pid, .. }, code) = (self, self.exit_code());
        write!(f, "rank {rank} ({host}, pid {pid}) ")?;
        if self.is_left_out {
            f.write_str("was left out of its group, and ")?;
        }
        match self.status().signal() {
            Some(signal) => write!(f, "was killed by {} (status {code})", signals::name(signal)),
            None => write!(f, "exited with status {code}"),
        }
    }
}

/// How a job's last attempt ended, on all its nodes. `Display` gives a summary for people.
///
/// Its serde form, and [`Failure`]'s, is what launchers of one version tell each other. It may change.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Outcome {
    /// The ranks that failed, the cause of it all first.
    pub failures: Vec<Failure>,
    /// How many ranks the launchers stopped.
    pub stopped: usize,
    /// The signal with which a launcher was told to end the job.
    pub signal: Option<i32>,
    /// How many times the job was restarted.
    pub restarts: usize,
    /// Why some of the ranks' output could not be passed on or logged. The job has then failed.
    pub lost_output: Option<Error>,
    /// Whether the reader of a launcher's output closed its pipe, as `head` does.
    pub reader_left: bool,
    /// What went wrong with a launcher itself. It becomes the error of the launch.
    pub(crate) trouble: Option<Error>,
}

impl Outcome {
    /// Whether every rank ran to its end, but for the failures that the job allows, and no
    /// output was lost.
    pub fn success(&self) -> bool {
        self.failures.is_empty()
            && self.stopped == 0
            && self.trouble.is_none()
            && self.lost_output.is_none()
    }

    /// The first failure's status, with 128 added to a signal's number, or 0 on success.
    pub fn exit_code(&self) -> u8 {
        match (self.failures.first(), self.signal) {
            (Some(first), _) => first.exit_code(),
            _ if self.success() => 0,
            (None, signal) => signal.map_or(1, |signal| 128 + signal as u8),
        }
    }

    pub(crate) fn troubled(error: Error) -> Self {
        Self { trouble: Some(error), ..Self::default() }
    }

    /// Whether it ended in a way that a restart would not mend.
    pub(crate) fn is_final(&self) -> bool {
        self.signal.is_some()
            || self.trouble.is_some()
            || self.lost_output.is_some()
            || self.reader_left
    }

    /// Adds another node's part, as having happened later.
    pub(crate) fn merge(&mut self, later: Self) {
        self.failures.extend(later.failures);
        self.stopped += later.stopped;
        self.signal = self.signal.or(later.signal);
        self.trouble = self.trouble.take().or(later.trouble);
        self.lost_output = self.lost_output.take().or(later.lost_output);
        self.reader_left |= later.reader_left;
    }

    /// A rank that notices a peer's death can exit before that peer is done dying.
    pub(crate) fn put_cause_first(&mut self) {
        for _ in 0..self.failures.len() {
            let first = &self.failures[0];
            let is_cause = |other: &Failure| first.blames(other) && !other.blames(first);
            let Some(cause) = self.failures.iter().position(is_cause) else { break };
            self.failures[..=cause].rotate_right(1);
        }
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut lines = Vec::new();
        if let Some((first, later)) = self.failures.split_first() {
            lines.extend(first.verdict.iter().flat_map(|it| it.lines()).map(String::from));
            lines.push(format!("{}{first}", if lines.is_empty() { "" } else { "then " }));
            lines.extend(first.last_lines.iter().map(|line| format!("| {line}")));
            lines.extend(later.iter().take(MOST_LISTED).map(|later| format!("then {later}")));
            if later.len() > MOST_LISTED {
                lines.push(format!("and {} more failed", later.len() - MOST_LISTED));
            }
        }
        lines.extend(self.lost_output.iter().map(Error::to_string));
        lines.extend(self.signal.map(|signal| format!("a launcher got {}", signals::name(signal))));
        if self.stopped > 0 {
            lines.push(format!("ranks stopped: {}", self.stopped));
        }
        if self.restarts > 0 {
            lines.push(format!("restarts before this: {}", self.restarts));
        }
        if self.success() {
            lines.insert(0, "the job succeeded".into());
        }
        f.write_str(&lines.join("\n  "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn order(last_words: &[(usize, &str)]) -> Vec<usize> {
        let failure = |&(rank, line): &(usize, &str)| Failure {
            rank,
            host: "a".into(),
            pid: 100 + rank as u32,
            last_lines: vec![line.into()],
            wait_status: 1 << 8,
            is_left_out: false,
            verdict: None,
        };
        let failures = last_words.iter().map(failure).collect();
        let mut outcome = Outcome { failures, ..Outcome::default() };
        outcome.put_cause_first();
        outcome.failures.iter().map(|failure| failure.rank).collect()
    }

    #[test]
    fn a_rank_that_others_blame_comes_first() {
        let (one, two) = ("rank 1 (a, pid 101) left", "rank 2 (a, pid 102) died");
        assert_eq!(order(&[(0, one), (3, two), (1, two), (2, "")]), [2, 1, 0, 3]);
        assert_eq!(order(&[(1, two), (2, one)]), [1, 2]);
        assert_eq!(order(&[(1, "out of memory"), (2, "")]), [1, 2]);
    }
}
