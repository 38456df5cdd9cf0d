//! Watches the backend make and free communicators, through MPI's profiling interface.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::sync::Mutex;

use mpi::ffi::{self, MPI_Comm, MPI_Group};

static LIVE: Mutex<Vec<c_int>> = Mutex::new(Vec::new());

/// Their Fortran handles, oldest first.
pub(crate) fn live_communicators() -> Vec<c_int> {
    LIVE.lock().unwrap().clone()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn MPI_Comm_create_group(
    parent: MPI_Comm,
    group: MPI_Group,
    tag: c_int,
    made: *mut MPI_Comm,
) -> c_int {
    // SAFETY: the caller's arguments are passed on.
    unsafe {
        let code = ffi::PMPI_Comm_create_group(parent, group, tag, made);
        LIVE.lock().unwrap().push(ffi::RSMPI_Comm_c2f(*made));
        code
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn MPI_Comm_free(comm: *mut MPI_Comm) -> c_int {
    // SAFETY: the caller's argument is passed on.
    unsafe {
        LIVE.lock().unwrap().retain(|&live| live != ffi::RSMPI_Comm_c2f(*comm));
        ffi::PMPI_Comm_free(comm)
    }
}
