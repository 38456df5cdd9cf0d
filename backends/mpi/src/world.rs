//! Our duplicate of `MPI_COMM_WORLD`, which keeps our traffic apart from the program's.
//!
//! Open MPI forms a group with ordinary messages on its parent, which a wildcard receive takes.

use std::sync::Mutex;
use std::sync::atomic::Ordering;
use std::time::Duration;

use dist_core::fork::lock;
use dist_core::{Error, ErrorKind, Result};
use mpi::ffi;

use crate::calls::{A_GROUP_FAILED, Comm, checked};
use crate::pending::{Pending, poll_for};

enum Duplicate {
    Absent,
    /// It outlasts a timeout, since a collective can be neither withdrawn nor made again.
    Begun(Pending<Vec<Comm>>),
    Ready(Comm),
    Failed(Error),
}

static DUPLICATE: Mutex<Duplicate> = Mutex::new(Duplicate::Absent);

pub(crate) fn is_duplicated() -> bool {
    matches!(*lock(&DUPLICATE), Duplicate::Ready(_))
}

/// The duplicate. Every process of the job must take part in the first call.
pub(crate) fn duplicate(timeout: Duration) -> Result<Comm> {
    let mut ready = None;
    poll_for(timeout, || {
        ready = lock(&DUPLICATE).advance()?;
        Ok(ready.is_some())
    })?;
    ready.ok_or_else(|| {
        A_GROUP_FAILED.store(true, Ordering::Relaxed);
        let message = format!(
            "MPI_COMM_WORLD was not duplicated within {timeout:?}; every process of the job must \
             get here, at the same point among the program's collectives on it"
        );
        Error::new(ErrorKind::Timeout, message)
    })
}

/// Frees the duplicate, unless a group that never formed may still be using it.
pub(crate) fn free() {
    if let Duplicate::Ready(comm) = &mut *lock(&DUPLICATE)
        && !A_GROUP_FAILED.load(Ordering::Relaxed)
    {
        // SAFETY: MPI is about to be finalised, so this is the last use.
        let _ = unsafe { checked!(MPI_Comm_free(&mut comm.0)) };
    }
}

impl Duplicate {
    fn advance(&mut self) -> Result<Option<Comm>> {
        let pending = match self {
            Self::Ready(comm) => return Ok(Some(*comm)),
            Self::Begun(pending) => pending,
            Self::Failed(error) => return Err(error.clone()),
            Self::Absent => {
                *self = Self::Begun(begin()?);
                return Ok(None);
            }
        };
        match pending.is_done() {
            Ok(true) => {}
            Ok(false) => return Ok(None),
            Err(error) => {
                *self = Self::Failed(error.clone());
                return Err(error);
            }
        }
        let comm = pending.memory()[0];
        // SAFETY: the communicator is ours, and complete.
        unsafe { checked!(MPI_Comm_set_errhandler(comm.0, ffi::RSMPI_ERRORS_RETURN))? };
        *self = Self::Ready(comm);
        Ok(Some(comm))
    }
}

fn begin() -> Result<Pending<Vec<Comm>>> {
    // SAFETY: the handles are MPI's own, and the place for the result is the request's own.
    unsafe {
        let mut pending = Pending::new(vec![Comm(ffi::RSMPI_COMM_NULL)]);
        pending.start("MPI_Comm_idup", |place, request| {
            ffi::MPI_Comm_idup(ffi::RSMPI_COMM_WORLD, &mut place[0].0, request)
        })?;
        Ok(pending)
    }
}
