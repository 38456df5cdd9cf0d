//! Starts, watches and ends the processes of a distributed job.
//!
//! [`Launch`] is `distctl run` as a library: it hosts the store, starts this node's ranks with
//! torchrun's variables, and stops them all when one fails. [`ProcessTree`] is one process that
//! cannot outlive its owner.
//!
//! ```
//! use std::process::Command;
//!
//! let outcome = dist_launch::Launch::new(4).run(|_local_rank| {
//!     let mut command = Command::new("sh");
//!     command.args(["-c", "test $RANK != 2 || exit 7"]);
//!     command
//! })?;
//! assert_eq!((outcome.failures[0].rank, outcome.exit_code()), (2, 7));
//! # Ok::<(), dist_core::Error>(())
//! ```

mod attempt;
mod caller;
mod cluster;
mod events;
mod guard;
mod input;
mod launch;
mod log;
mod nodes;
mod outcome;
mod output;
mod records;
mod signals;
mod tag;
mod tree;
mod variables;

#[doc(hidden)]
pub use caller::Caller;
pub use launch::Launch;
pub use nodes::Nodes;
pub use outcome::{Failure, Outcome};
pub use output::{Console, Output};
pub use tree::ProcessTree;

/// This host's name, as errors and summaries give it.
pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

fn config_error(message: impl Into<String>) -> dist_core::Error {
    dist_core::Error::new(dist_core::ErrorKind::Config, message)
}

fn start_thread<T: Send + 'static>(
    name: &str,
    body: impl FnOnce() -> T + Send + 'static,
) -> dist_core::Result<std::thread::JoinHandle<T>> {
    let started = std::thread::Builder::new().name(name.into()).spawn(body);
    started.map_err(|cause| dist_core::Error::io("start a thread", cause))
}
