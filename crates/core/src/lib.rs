//! The traits that stores and backends implement, and the safe [`Group`] that programs use.
//!
//! - **Operations are data.** A [`Call`] is a value, and a backend runs batches of them over
//!   untyped buffers. So checks, numbering, the flight recorder and background progress are
//!   written once, here.
//! - **No sockets, environment or globals.** Several worlds can live in one process, and ranks
//!   may be threads.
//! - **One [`Error`].** A failure in flight ends its group and keeps the first cause.
//!
//! Programs usually get their first group from `dist_runtime::init`.
//!
//! ```
//! use dist_core::{Call, Group, ReduceOp, Result};
//!
//! /// Averages gradients over a group while `other_work` runs.
//! fn step(group: &Group, gradients: &mut [f32], other_work: impl FnOnce()) -> Result<()> {
//!     group.scope(|scope| {
//!         scope.start(Call::all_reduce(gradients, ReduceOp::Avg))?;
//!         other_work();
//!         Ok(())
//!     })
//! }
//!
//! let mut gradients = [1.0, 2.0];
//! step(&Group::solo()?, &mut gradients, || {})?;
//! assert_eq!(gradients, [1.0, 2.0]);
//! # Ok::<(), dist_core::Error>(())
//! ```

pub mod auth;
pub mod backend;
mod buffer;
mod call;
#[doc(hidden)]
pub mod codec;
mod dtype;
mod error;
pub mod flight;
pub mod fork;
mod group;
mod label;
#[doc(hidden)]
pub mod limits;
pub mod log;
#[doc(hidden)]
pub mod membership;
mod options;
mod ports;
mod rollcall;
mod store;
mod weak_list;

pub use backend::{Backend, Backends, Communicator};
pub use buffer::{Buf, BufMut, Device, Untyped};
pub use call::{Call, Envelope};
pub use codec::Bytes;
pub use dtype::{DType, Element, OpKind, ReduceOp};
pub use error::{Error, ErrorKind, Result};
use fork::lock;
pub use group::{Group, Loan, Pending, Scope, SharedBuffer, Stats, Watch, Work, wait_any};
pub use half::{bf16, f16};
pub use label::Label;
pub use options::GroupOptions;
pub use ports::PortRange;
pub use rollcall::{Process, RollCall};
pub use store::{MemoryStore, PrefixStore, Store};
