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
//!
//! # In a program that uses MPI itself
//!
//! Initialise MPI before `init`, and finalise it after the last use of a group. Groups form on a
//! private duplicate of `MPI_COMM_WORLD`, so your receives cannot match our messages. Making it is
//! our only collective on `MPI_COMM_WORLD`: all processes must reach their first `init` in the same
//! order among your collectives. Your error handler is left alone. MPICH raises a transfer's error
//! on `MPI_COMM_WORLD`, so there your handler decides whether it is returned.
//!
//! If a world has only some of the job's processes, call [`identify`] on all of them first.
//! Otherwise its groups form on `MPI_COMM_WORLD`, where under Open MPI a pending wildcard receive
//! can take a message of theirs.
//!
//! | your thread level | what works |
//! |---|---|
//! | `MPI_THREAD_MULTIPLE` | everything |
//! | `MPI_THREAD_SERIALIZED` | everything, if you make no MPI call while one of ours runs, and form one group at a time |
//! | less | blocking calls on the main thread; others are `Unsupported` |
//!
//! Below `MPI_THREAD_MULTIPLE`, `MPI_Comm_create_group` runs with no deadline once all members have
//! come. If the backend has initialised MPI, it finalises it at exit, which waits for all ranks.
//! With glibc a failing exit skips that, so that the launcher ends the job.
//!
//! # Limits
//!
//! Buffers are host memory, even if the MPI is CUDA-aware, and counts may pass `i32`. A group holds
//! at most 128 chunks of `mpi.chunk_bytes`, and each long message two more. A wait polls, with
//! sleeps that grow to 4 ms.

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
