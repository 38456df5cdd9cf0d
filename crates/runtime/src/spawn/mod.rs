//! Runs a function on several ranks, which are fresh processes or threads.

mod fault;
mod processes;
mod threads;

pub use processes::{Spawn, serve_spawned, spawn};
pub use threads::spawn_threads;

/// Any error that a rank's function returns.
type AnyError = Box<dyn std::error::Error>;
