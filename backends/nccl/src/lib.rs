//! The NCCL backend: a [`Group`](dist_core::Group)'s calls on CUDA memory.
//!
//! **It has not run on a GPU yet.** `docs/nccl.md` says what has been checked, and how.
//!
//! - **Nothing is linked.** The driver and `libnccl.so.2` are loaded at run time, so building needs
//!   no CUDA toolkit.
//! - **Calls only enqueue.** Each runs on its buffer's stream, waits for no GPU work, and can be
//!   captured into a CUDA graph. [`wait`] waits for a stream and reports a failure.
//! - **A watchdog ends hangs.** An NCCL error, a missed deadline or a dead peer stops the
//!   communicator's kernels and becomes the group's error.
//!
//! Programs usually get this backend from `dist_runtime::init`, with feature `nccl`.
//!
//! ```
//! use dist_core::{Backend, Group, GroupOptions, ReduceOp, Result};
//! use dist_nccl::cudarc::driver::{CudaSlice, CudaStream};
//!
//! /// Sums the first `len` elements of `hidden` over the group.
//! fn sum(group: &Group, hidden: &mut CudaSlice<f32>, len: usize, on: &CudaStream) -> Result<()> {
//!     let mut front = hidden.slice_mut(..len);
//!     group.all_reduce(&mut dist_nccl::output(&mut front, on)?, ReduceOp::Sum)?;
//!     dist_nccl::wait(group, on)
//! }
//!
//! match dist_nccl::NcclBackend::new().probe(&GroupOptions::default()) {
//!     Ok(found) => println!("{found}"),
//!     Err(why) => println!("NCCL cannot run here: {why}"),
//! }
//! ```

mod alone;
mod backend;
mod calls;
mod communicator;
mod connect;
mod cuda;
mod deadlines;
mod derive;
mod deterministic;
mod launch;
mod library;
mod order;
mod per_thread;
mod poll;
mod ptx;
mod slices;
mod state;
mod sys;
#[cfg(test)]
mod tests;
mod watchdog;

pub use backend::NcclBackend;
/// The version of cudarc whose slices [`input`] and [`output`] take.
pub use cudarc;
pub use slices::{Input, Output, input, output, wait};

#[cfg(doctest)]
#[doc = include_str!("../../../docs/nccl.md")]
struct Manual;
