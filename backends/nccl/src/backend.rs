//! The two traits through which a group uses NCCL.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use dist_core::backend::{Connect, Context, Derivation, Op};
use dist_core::fork::lock;
use dist_core::{Backend, Communicator, Device, Error, ErrorKind, GroupOptions, Result};

use crate::calls::admit;
use crate::communicator::NcclCommunicator;
use crate::cuda::Driver;
use crate::library::Nccl;
use crate::{connect, derive};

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

    fn works_in_place(&self) -> bool {
        true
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

// SAFETY: it refuses host buffers, and touches device buffers only through their stream, or a side
// stream that it waits for. NCCL and our kernels write nothing but outputs and the staging buffer.
unsafe impl Communicator for NcclCommunicator {
    unsafe fn run(&self, ops: &[Op<'_>], context: Context) -> Result<()> {
        ops.iter().try_for_each(admit)?;
        // SAFETY: the caller's promise is passed on.
        unsafe { self.enqueue(ops, context) }.map_err(|error| {
            if error.kind() == ErrorKind::Unsupported {
                return error;
            }
            // Named here, since the watchdog may tell the peers before the group could name it.
            let sequence = ops[0].kind.is_collective().then_some(context.sequence);
            self.state().fail(error.with_call(ops[0].kind.name(), sequence))
        })
    }

    fn admit(&self, op: &Op<'_>) -> Result<()> {
        admit(op)
    }

    fn running(&self) -> Vec<Context> {
        self.state().gpu.enter().map(|_entered| self.deadlines().running()).unwrap_or_default()
    }

    fn abort(&self, cause: &Error) {
        self.state().fail(cause.clone());
    }

    fn failure(&self) -> Option<Error> {
        self.state().failure.get().cloned()
    }

    fn derive(
        &self,
        how: Derivation<'_>,
        request: &Connect,
    ) -> Result<Option<Box<dyn Communicator>>> {
        match how {
            Derivation::Split { colour } => derive::split(self, colour, request),
            Derivation::Shrink { lost } => derive::shrink(self, lost, request),
            _ => Ok(None),
        }
    }
}
