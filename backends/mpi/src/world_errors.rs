//! Borrowing the error handler of `MPI_COMM_WORLD`, which may be the program's.

use std::sync::Mutex;

use dist_core::Result;
use mpi::ffi;

use crate::library::checked;
use crate::lock;

/// While one of these lives, errors on `MPI_COMM_WORLD` are returned. Then the program's own
/// handler is put back.
pub(crate) struct WorldErrorsReturn(());

struct Handler(ffi::MPI_Errhandler);

// SAFETY: a handle, which belongs to no thread.
unsafe impl Send for Handler {}

/// The handler to put back, and how many guards are alive.
static DISPLACED: Mutex<Option<(Handler, usize)>> = Mutex::new(None);

impl WorldErrorsReturn {
    pub(crate) fn new() -> Result<Self> {
        match &mut *lock(&DISPLACED) {
            Some((_, guards)) => *guards += 1,
            // SAFETY: the handles are MPI's own, and `theirs` is only a place for the answer.
            displaced => unsafe {
                let mut theirs = ffi::RSMPI_ERRORS_RETURN;
                checked!(MPI_Comm_get_errhandler(ffi::RSMPI_COMM_WORLD, &mut theirs))?;
                checked!(MPI_Comm_set_errhandler(ffi::RSMPI_COMM_WORLD, ffi::RSMPI_ERRORS_RETURN))?;
                *displaced = Some((Handler(theirs), 1));
            },
        }
        Ok(Self(()))
    }
}

impl Drop for WorldErrorsReturn {
    fn drop(&mut self) {
        let mut displaced = lock(&DISPLACED);
        displaced.iter_mut().for_each(|(_, guards)| *guards -= 1);
        if let Some((Handler(mut theirs), _)) = displaced.take_if(|(_, guards)| *guards == 0) {
            // SAFETY: we hold the reference that `MPI_Comm_get_errhandler` gave.
            unsafe {
                let _ = checked!(MPI_Comm_set_errhandler(ffi::RSMPI_COMM_WORLD, theirs));
                let _ = checked!(MPI_Errhandler_free(&mut theirs));
            }
        }
    }
}
