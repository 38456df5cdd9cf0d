//! What the kernel knows about a TCP connection.

#[cfg_attr(target_os = "linux", path = "linux.rs")]
#[cfg_attr(not(target_os = "linux"), path = "other.rs")]
mod system;

pub use system::{input_age, is_delivered};
pub(crate) use system::{limit_backoff, unanswered_for};
