//! Runs a [`Group`](dist_core::Group) on the system's MPI, and so on whatever fabric that has.
//!
//! - **MPI never sees a caller's buffer.** Its requests cannot be cancelled, so data is copied
//!   through chunks that can be abandoned. That is how every call keeps its deadline.
//! - **The ranks compare each call first**, so a mismatch is an error and not a wrong sum.
//! - **MPI is initialised on first use**, and finalised at exit, unless the program has done the
//!   first and so will do the second.
//! - **A dead rank is the launcher's business:** it usually kills the others before they know.
//!
//! Programs usually turn on feature `mpi` of `dist-runtime` and set `DIST_BACKEND=mpi`.
//!
//! ```
//! use dist_core::{Backend, GroupOptions};
//!
//! let found = dist_mpi::MpiBackend::new().probe(&GroupOptions::default())?;
//! assert!(found.contains("MPI"));
//! # Ok::<(), dist_core::Error>(())
//! ```

#[allow(unsafe_code)]
mod calls;
#[allow(unsafe_code)]
mod closing;
#[allow(unsafe_code)]
mod collectives;
#[allow(unsafe_code)]
mod communicator;
#[allow(unsafe_code)]
mod connect;
#[allow(unsafe_code)]
mod control;
mod group;
#[allow(unsafe_code)]
mod library;
#[allow(unsafe_code)]
mod messages;
#[allow(unsafe_code)]
mod pending;
#[allow(unsafe_code)]
mod rendezvous;
#[allow(unsafe_code)]
mod world;

use dist_core::backend::{Backend, Communicator, Connect};
use dist_core::{GroupOptions, Result};
pub use rendezvous::{broadcast, identify};

/// The backend `mpi`, for host memory. Each rank must be a process of one MPI job.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct MpiBackend;

impl MpiBackend {
    /// The backend. This does not initialise MPI.
    pub const fn new() -> Self {
        Self
    }
}

impl Backend for MpiBackend {
    fn name(&self) -> &str {
        "mpi"
    }

    fn works_in_place(&self) -> bool {
        true
    }

    fn probe(&self, options: &GroupOptions) -> Result<String> {
        connect::chunk_bytes(options)?;
        calls::refuse_if_finalised()?;
        library::version()
    }

    fn connect(&self, request: &Connect) -> Result<Box<dyn Communicator>> {
        Ok(Box::new(connect::connect(request)?))
    }
}
