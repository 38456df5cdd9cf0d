//! Starts, watches and ends the processes of a distributed job.
//!
//! ```
//! let mut tree = dist_launch::ProcessTree::spawn(std::process::Command::new("sleep").arg("60"))?;
//! assert_eq!(tree.try_wait()?, None);
//! drop(tree); // ends the process and all that it started
//! # Ok::<(), dist_core::Error>(())
//! ```

mod guard;
mod tree;

pub use tree::ProcessTree;

/// This host's name, as errors and summaries give it.
pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}
