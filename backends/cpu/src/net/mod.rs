//! Messages between two ranks, over a pipe in shared memory or a TCP connection.

mod channel;
mod desk;
mod frame;
mod mailroom;
mod runner;

pub(crate) use channel::Routes;
pub(crate) use mailroom::Mailroom;
pub(crate) use runner::Runner;
use serde::{Deserialize, Serialize};

/// What a connection between two ranks carries. Each has its own, so none holds up another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Lane {
    Control,
    Collectives,
    /// Sends and receives.
    Messages,
}
