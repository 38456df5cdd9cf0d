//! The launcher's own process as the first rank of its node.

use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus};
use std::sync::mpsc::Sender;

use dist_env::Environment;

use crate::events::Event;

/// The rank that the launcher's own process runs. Dropping it counts as that rank's exit, which
/// is a failure unless it has [succeeded](Self::succeed).
#[derive(Debug)]
pub struct Caller {
    /// Its global rank.
    pub rank: usize,
    /// What a process that was started for it would have had.
    pub variables: Environment,
    status: i32,
    events: Sender<Event>,
}

impl Caller {
    pub(crate) fn new(rank: usize, command: &Command, events: Sender<Event>) -> Self {
        let mut variables = Environment::current();
        variables.extend(command.get_envs().filter_map(|(name, value)| {
            Some((name.display().to_string(), value?.display().to_string()))
        }));
        Self { rank, variables, status: 1, events }
    }

    /// Notes that the rank has done its work.
    pub fn succeed(&mut self) {
        self.status = 0;
    }
}

impl Drop for Caller {
    fn drop(&mut self) {
        let status = ExitStatus::from_raw(self.status << 8);
        let _ = self.events.send(Event::Exited(std::process::id(), Ok(status)));
    }
}

/// How a launcher deals with a [`Caller`].
#[derive(Clone, Copy)]
pub(crate) struct Beside<'a> {
    pub(crate) begin: &'a dyn Fn(Caller),
    pub(crate) has_finished: &'a dyn Fn(usize) -> bool,
}
