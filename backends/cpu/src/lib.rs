//! The CPU backend: shared memory between the ranks of a host, TCP between hosts.
//!
//! - **Every collective synchronises and compares.** Each message carries its call's signature,
//!   and no rank finishes before it has heard from all. A mismatch is an error, never a wrong sum.
//! - **A world's groups share one endpoint**, with one thread and one stream to each peer. A caller
//!   that waits does the work, and the thread only what nobody waits for.
//! - **Results have the same bits on every rank**, and from run to run. On one host reductions are
//!   always in rank order; between hosts they are when `deterministic` is set.
//!
//! Programs usually get this backend through `dist_runtime::init`. By hand, with threads as ranks:
//!
//! ```
//! use std::sync::Arc;
//!
//! use dist_core::{Backends, Group, GroupOptions, MemoryStore, ReduceOp};
//! use dist_cpu::CpuBackend;
//!
//! let store = Arc::new(MemoryStore::new());
//! std::thread::scope(|threads| {
//!     for rank in 0..2 {
//!         let (backends, store) = (Backends::new(Arc::new(CpuBackend::new())), store.clone());
//!         threads.spawn(move || {
//!             let world = Group::connect(backends, store, rank, 2, GroupOptions::default()).unwrap();
//!             let mut values = [1.0, rank as f32];
//!             world.all_reduce(&mut values, ReduceOp::Sum).unwrap();
//!             assert_eq!(values, [2.0, 1.0]);
//!         });
//!     }
//! });
//! ```

mod collectives;
mod communicator;
mod config;
mod connect;
mod control;
mod endpoint;
mod form;
mod group;
mod members;
mod messages;
mod pace;
mod reduce;
mod schedule;
mod shared;
mod sharing;
mod shm;
mod sys;
mod transport;
mod wait;

use std::sync::atomic::AtomicBool;

use dist_core::backend::Connect;
use dist_core::{Backend, Communicator, Error, GroupOptions, Result};

use crate::config::{Config, Transport};
#[cfg(fuzzing)]
pub use crate::control::fuzz::{fuzz_frames, fuzz_protocol};
use crate::reduce::Vectors;
#[cfg(fuzzing)]
pub use crate::transport::fuzz::fuzz_stream;

/// The backend named `cpu`.
///
/// It reads `transport`, `keepalive` and the `cpu.*` settings from [`GroupOptions::params`].
#[derive(Debug, Default)]
pub struct CpuBackend {
    crowded: AtomicBool,
}

impl CpuBackend {
    /// The backend. Make one for each world.
    pub fn new() -> Self {
        Self::default()
    }
}

impl Backend for CpuBackend {
    fn name(&self) -> &str {
        "cpu"
    }

    fn works_in_place(&self) -> bool {
        true
    }

    fn probe(&self, options: &GroupOptions) -> Result<String> {
        let transport = Config::from_options(options)?.tuning.transport;
        std::net::TcpListener::bind((options.address, 0))
            .map_err(|cause| Error::io(format_args!("listen on {}", options.address), cause))?;
        let transports = match sys::sharing_domain().and_then(|_| sys::anonymous_file(4096)) {
            _ if transport == Transport::Tcp => "TCP".to_owned(),
            Ok(_) => "shared memory and TCP".to_owned(),
            Err(cause) if transport == Transport::Shm => {
                return Err(Error::io("share memory", cause));
            }
            Err(cause) => format!("TCP only ({cause})"),
        };
        Ok(format!("{transports}, with {} reductions", Vectors::best().name()))
    }

    fn connect(&self, request: &Connect) -> Result<Box<dyn Communicator>> {
        Ok(Box::new(connect::connect(request, &self.crowded)?))
    }
}
