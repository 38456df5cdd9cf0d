//! A test harness for distributed programs, under `cargo test` or nextest.
//!
//! ```standalone_crate
//! use dist_runtime::ReduceOp;
//!
//! // In a `#[test]`, this runs on three real processes.
//! dist_test::ranks(3, |world| {
//!     let mut sum = [world.rank() as u32];
//!     world.all_reduce(&mut sum, ReduceOp::Sum)?;
//!     assert_eq!(sum, [3]);
//!     Ok(())
//! });
//! ```
//!
//! | feature | gives |
//! |---|---|
//! | always | [`skip!`], [`skip_without_gpu!`] |
//! | `ranks` (default) | `ranks`, `grid`, `isolated` and `Ranks`: bodies in processes of their own |
//! | `warnings` (default) | `deny_warnings` |
//! | `gpu` | `wait_for_gpu_memory` |
//! | `server` | `ServerCommand`, a managed HTTP server, and `Comparison` of two of its settings |
//! | `conformance` | `conformance`, the suite for backends, and `ThreadRanks` |

#[cfg(feature = "conformance")]
pub mod conformance;
#[cfg(feature = "gpu")]
mod gpu;
#[cfg(feature = "conformance")]
mod idle_device;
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
#[cfg(feature = "conformance")]
#[doc(hidden)]
pub use idle_device::IdleDevice;
#[cfg(feature = "server")]
pub use openai::Comparison;
#[cfg(feature = "ranks")]
pub use process::{Grid, Ranks, TestResult, grid, isolated, ranks};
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
