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

mod calls;
mod communicator;
mod connect;
mod cuda;
mod deadlines;
mod derive;
mod library;
mod link;
mod ordered;
mod per_thread;
mod ptx;
mod slices;
mod sys;
#[cfg(test)]
mod tests;
mod watchdog;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

/// The version of cudarc whose slices [`input`] and [`output`] take.
pub use cudarc;
use dist_core::backend::Connect;
use dist_core::fork::lock;
use dist_core::{Backend, Communicator, Device, Error, GroupOptions, Result};
pub use slices::{Input, Output, input, output, wait};

use crate::cuda::Driver;
use crate::library::Nccl;

/// The backend named `nccl`, for [`Backends::with_device`](dist_core::Backends::with_device).
///
/// It reads two [settings](GroupOptions::params): `nccl.library`, the path of `libnccl.so.2`, and
/// `nccl.staging_bytes`, the GPU memory that each group takes in deterministic mode.
#[derive(Debug, Default)]
pub struct NcclBackend {
    /// By the value of `nccl.library`.
    loaded: Mutex<HashMap<Option<String>, Arc<Nccl>>>,
}

impl NcclBackend {
    /// The backend. It loads nothing until it is used.
    pub fn new() -> Self {
        Self::default()
    }

    /// Loads the driver and NCCL. If both are missing, the error says so.
    fn load(&self, options: &GroupOptions) -> Result<(Driver, Arc<Nccl>)> {
        let setting = options.params.get("nccl.library").filter(|path| !path.is_empty()).cloned();
        let mut loaded = lock(&self.loaded);
        let nccl = match loaded.get(&setting) {
            Some(nccl) => Ok(Arc::clone(nccl)),
            None => Nccl::find(setting.as_deref())
                .map(|nccl| Arc::clone(loaded.entry(setting).or_insert(Arc::new(nccl)))),
        };
        match (Driver::get(), nccl) {
            (Err(driver), Err(nccl)) => {
                Err(Error::new(driver.kind(), format!("{}\n{}", driver.message(), nccl.message())))
            }
            (driver, nccl) => Ok((driver?, nccl?)),
        }
    }
}

impl Backend for NcclBackend {
    fn name(&self) -> &str {
        "nccl"
    }

    fn probe(&self, options: &GroupOptions) -> Result<String> {
        let (driver, nccl) = self.load(options)?;
        driver.check_ordinal(if let Device::Cuda(ordinal) = options.device {
            ordinal
        } else {
            0
        })?;
        let (path, cuda, gpus) = (nccl.path.display(), driver.release(), driver.gpus);
        Ok(format!("NCCL {} ({path}), a driver for CUDA {cuda}, GPUs: {gpus}", nccl.version))
    }

    fn connect(&self, request: &Connect) -> Result<Box<dyn Communicator>> {
        connect::connect(self.load(&request.options).map(|(_, nccl)| nccl), request)
    }
}

#[cfg(doctest)]
#[doc = include_str!("../../../docs/nccl.md")]
struct Manual;
