//! A test harness for distributed programs.
//!
//! ```
//! fn needs_two_gpus() {
//!     dist_test::skip_without_gpu!(2);
//!     assert!(std::path::Path::new("/dev/nvidiactl").exists());
//! }
//! # needs_two_gpus();
//! ```

#[cfg(feature = "conformance")]
pub mod conformance;
mod skip;
#[cfg(feature = "conformance")]
mod threads;

#[cfg(feature = "conformance")]
pub use threads::ThreadRanks;

/// What the macros expand to. Not part of the API.
#[doc(hidden)]
pub mod __private {
    pub use crate::skip::{Outcome, missing_gpus, skipped, skipped_unless_ci};
}
