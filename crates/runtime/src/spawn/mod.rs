//! Runs a function on several ranks, which are fresh processes or threads.

mod fault;
mod lead;
mod mailbox;
mod processes;
mod serve;
mod threads;

pub use processes::{Spawn, spawn};
pub use serve::{Spawned, serve_spawned};
pub use threads::spawn_threads;

/// Why a rank aborts its world.
const FAILED: &str = "its function failed";

/// Any error that a rank's function returns.
type AnyError = Box<dyn std::error::Error>;
