//! Typed remote calls between workers, servers and clients.
//!
//! - **Plain threads.** One thread moves bytes and a pool runs handlers. A [`Reply`] can be
//!   waited for, or awaited under any executor.
//! - **The store is only for finding the master**, global rank 0. The master admits members,
//!   tells all who has come and gone, and gathers rounds. Calls go straight to their target.
//! - **Pages are lent.** A call can send from and receive into its users' own memory, and take it
//!   back at any time; see [`Pages`].
//! - **Bounded without deadlock.** Each depth of nested calls has its own threads and its own
//!   window of calls in flight, so a call never waits for one that is waiting for it.
//!
//! ```
//! use std::sync::Arc;
//!
//! use dist_core::MemoryStore;
//! use dist_rpc::{Method, Role, Roles, Rpc};
//!
//! const ADD: Method<(i32, i32), i32> = Method::new("add");
//!
//! // Here the members are threads. Processes use `connect(host, port)` in place of `join`.
//! let (roles, store) = (Roles::serving(1, 1), Arc::new(MemoryStore::new()));
//! let server = Rpc::builder(Role::Server, 0, roles).expose(&ADD, |_, (a, b)| Ok(a + b));
//! let server = std::thread::spawn({
//!     let store = store.clone();
//!     move || server.join(&*store)?.shutdown()
//! });
//!
//! let client = Rpc::builder(Role::Client, 0, roles).join(&*store)?;
//! assert_eq!(client.call("server_0", &ADD, &(2, 3))?, 5);
//! client.shutdown()?;
//! server.join().unwrap()?;
//! # Ok::<(), dist_rpc::Error>(())
//! ```

mod agent;
mod builder;
mod join;
pub mod limits;
mod master;
mod method;
mod net;
mod node;
mod pages;
mod partitions;
mod pool;
mod rejoin;
mod reply;
mod roles;
mod roster;
mod serve;
mod shutdown;
mod spin;
mod terms;
mod together;

pub use agent::Agent;
pub use builder::Builder;
#[doc(no_inline)]
pub use dist_core::auth::{Credentials, Token};
use dist_core::fork::lock;
#[doc(no_inline)]
pub use dist_core::{Buf, BufMut, Bytes, DType, Error, ErrorKind, Result};
pub use method::{Context, HandlerError, Method};
#[cfg(fuzzing)]
pub use net::frame::fuzz_frames;
pub use pages::{Pages, Transfer};
pub use partitions::{Partitions, Router};
pub use reply::Reply;
pub use roles::{Member, Role, Roles, Target};
pub use shutdown::Rpc;
pub use together::Among;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/rpc.md")]
struct Manual;

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidArgument, message)
}

fn shut_down() -> Error {
    Error::new(ErrorKind::Aborted, "RPC was shut down in this process")
}
