//! A test harness for distributed programs.
//!
//! ```
//! dist_test::isolated(|| {
//!     std::env::set_current_dir("/")?;
//!     Ok(())
//! });
//! ```

#[cfg(feature = "conformance")]
pub mod conformance;
#[cfg(feature = "gpu")]
mod gpu;
#[cfg(feature = "server")]
mod openai;
#[cfg(any(feature = "ranks", feature = "server"))]
mod output;
#[cfg(any(feature = "ranks", feature = "conformance"))]
mod panics;
#[cfg(feature = "ranks")]
mod process;
#[cfg(feature = "server")]
mod server;
mod skip;
#[cfg(feature = "conformance")]
mod threads;
#[cfg(feature = "warnings")]
mod warnings;

#[cfg(feature = "gpu")]
pub use gpu::wait_for_gpu_memory;
#[cfg(feature = "server")]
pub use openai::Comparison;
#[cfg(feature = "ranks")]
pub use process::{Ranks, TestResult, isolated};
#[cfg(feature = "server")]
pub use server::{Server, ServerCommand};
#[cfg(feature = "conformance")]
pub use threads::ThreadRanks;
#[cfg(feature = "warnings")]
pub use warnings::deny_warnings;

/// What the macros expand to. Not part of the API.
#[doc(hidden)]
pub mod __private {
    pub use crate::skip::{Outcome, missing_gpus, skipped, skipped_unless_ci};
}
