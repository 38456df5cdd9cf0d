//! A test harness for distributed programs.
//!
//! ```
//! fn needs_two_gpus() {
//!     dist_test::skip_without_gpu!(2);
//!     assert!(std::path::Path::new("/dev/nvidiactl").exists());
//! }
//! # needs_two_gpus();
//! ```

mod skip;

/// What the macros expand to. Not part of the API.
#[doc(hidden)]
pub mod __private {
    pub use crate::skip::{Outcome, missing_gpus, skipped, skipped_unless_ci};
}
