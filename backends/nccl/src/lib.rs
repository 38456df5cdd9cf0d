//! The NCCL backend: a [`Group`](dist_core::Group)'s calls on CUDA memory.
//!
//! **It has not run on a GPU yet.** `docs/tested.md` says what has been checked, and how.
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
//!
//! # What NCCL is asked to do
//!
//! | call | NCCL calls |
//! |---|---|
//! | gather, scatter, all-to-all, uneven all-gather, a batch of messages | one group of sends and receives |
//! | uneven reduce-scatter | one group of reduces |
//! | all-gather along an inner axis | one group of all-gathers, one a row |
//! | a batch of collectives | one after the other, so ranks may batch differently |
//! | anything in a group of one | a copy |
//! | `split` | `ncclCommSplit` |
//! | `shrink` | `ncclCommShrink` from NCCL 2.28.7, if no call was captured, failed or still being enqueued; otherwise all connect afresh |
//!
//! # Limits
//!
//! - A message's dtype and count are compared with its receive's, even if it is empty, and so is
//!   its order with collectives that are made of messages. What a host plugin refuses to carry is
//!   not compared, with a warning.
//! - A call waits if 65,536 before it are not yet compared, or 512 if the host backend is MPI or a
//!   plugin.
//! - [`wait`] is not held up by calls on other streams, unless this backend is a plugin. After a
//!   capture it returns once all ranks have captured.
//! - The first message between two ranks cannot be captured. A captured call allocates no GPU
//!   memory, and from it until the next ordinary call the watchdog queries an event only at its
//!   deadline.
//! - Dropping a group waits at most 2 s. The watchdog then lets enqueued calls end, and aborts a
//!   communicator that takes over 5 s to flush. A rank that exits with no `wait` gives the others 2
//!   s to make its last calls.
//! - NCCL starts a thread for each call on a non-blocking communicator. A replayed graph does not
//!   pay that.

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
