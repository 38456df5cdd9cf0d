//! Collectives between processes, under any launcher. This is the only crate that a program needs.
//!
//! [`init()`] serves a program that runs alone, or under `distctl run`, torchrun, `mpirun` or
//! `srun`. [`Init`] takes explicit values instead, and [`spawn()`] starts the ranks itself.
//! [`Engine`] adds an inference engine's groups, device and pinning, and [`StepLeader`] its loop.
//!
//! ```
//! use dist_runtime::ReduceOp;
//!
//! let world = dist_runtime::init()?;
//! let mut ranks = [1_u64];
//! world.all_reduce(&mut ranks, ReduceOp::Sum)?;
//! assert_eq!(ranks, [world.size() as u64]);
//! # Ok::<(), dist_runtime::Error>(())
//! ```
//!
//! | feature | gives |
//! |---|---|
//! | `cpu` (default) | the backend for shared memory and TCP |
//! | `nccl` | the backend for NVIDIA GPUs, which loads NCCL at run time |
//! | `etcd` | meeting through `etcd://`; building it takes `protoc` |
//! | `mpi` | the MPI backend and meeting over MPI; it links an MPI |
//! | `plugin` | backends from shared libraries |
//! | `hwloc` | pinning by hwloc's view of the machine instead of sysfs |

#[macro_use]
mod forward;

mod engine;
mod init;
mod job;
mod joint;
mod meet;
#[cfg(feature = "metrics")]
mod metrics;
#[cfg(feature = "plugin")]
mod plugins;
mod registry;
mod spawn;
mod step;
mod survey;

pub use dist_core::*;
pub use dist_env::{Endpoint, Environment, Identity, Launcher, Secret, Settings};
pub use dist_launch::Nodes;
/// Rank arithmetic: sizes, axes, places and plans.
pub use dist_topology as topology;
pub use engine::{DeviceKind, Engine, EngineConfig};
pub use init::{Init, init};
pub use job::{Job, World};
pub use registry::find_backend;
pub use spawn::{Spawn, Spawned, serve_spawned, spawn, spawn_threads};
#[doc(hidden)]
#[cfg(fuzzing)]
pub use step::fuzz_step_messages;
pub use step::{StepLeader, StepWorker, Ticket};
pub use survey::{Finding, survey};

fn unavailable(reason: impl ToString) -> Error {
    Error::new(ErrorKind::Unavailable, reason.to_string())
}

fn config_error(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Config, message)
}
