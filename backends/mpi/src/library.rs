//! Starting and ending MPI.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::Ordering;
use std::sync::{Condvar, Mutex, OnceLock};
use std::time::Duration;

use dist_core::fork::lock;
use dist_core::{Error, ErrorKind, Result};
use mpi::ffi;

use crate::calls::{
    A_GROUP_FAILED, THREADS, Threads, check, check_thread, checked, refuse_from_now,
    refuse_if_finalised, to_text,
};
use crate::{closing, world};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Library {
    pub(crate) rank: c_int,
    pub(crate) size: c_int,
    pub(crate) threads: Threads,
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Phase {
    Idle,
    Starting,
    Running,
    Exiting,
    Finalised,
}

static PHASE: Mutex<Phase> = Mutex::new(Phase::Idle);
static PHASE_CHANGED: Condvar = Condvar::new();
static LIBRARY: OnceLock<Result<Library>> = OnceLock::new();
/// If MPI is ours to finalise: in which process, and how long that may take after a failure.
static OWNER: OnceLock<(u32, Duration)> = OnceLock::new();

fn enter(phase: Phase) {
    *lock(&PHASE) = phase;
    PHASE_CHANGED.notify_all();
}

fn wait_for(phase: Phase, timeout: Duration) {
    drop(PHASE_CHANGED.wait_timeout_while(lock(&PHASE), timeout, |now| *now < phase));
}

/// The first line of the library's description of itself. MPI need not be initialised.
pub(crate) fn version() -> Result<String> {
    // SAFETY: the buffer is as long as MPI asks for.
    unsafe {
        let (mut text, mut len) = (vec![0_u8; ffi::RSMPI_MAX_LIBRARY_VERSION_STRING as usize], 0);
        let code = ffi::MPI_Get_library_version(text.as_mut_ptr().cast(), &mut len);
        check("MPI_Get_library_version", code)?;
        let text = to_text(&text);
        let first = text.split([',', '\n']).next().unwrap_or_default();
        Ok(first.split_whitespace().collect::<Vec<_>>().join(" "))
    }
}

/// Initialises MPI, unless the program has.
pub(crate) fn start(timeout: Duration) -> Result<Library> {
    let mut phase = lock(&PHASE);
    if *phase == Phase::Idle {
        refuse_if_finalised()?;
        let mut initialised = 0;
        // SAFETY: this may be asked at any time.
        unsafe { ffi::MPI_Initialized(&mut initialised) };
        if initialised != 0 {
            let _ = LIBRARY.set(adopt());
            *phase = Phase::Running;
        } else {
            let thread = std::thread::Builder::new().name("dist-mpi".into());
            thread.spawn(move || own(timeout)).map_err(|cause| Error::io("start MPI", cause))?;
            *phase = Phase::Starting;
        }
    }
    drop(phase);
    wait_for(Phase::Running, timeout);
    let library = LIBRARY.get().cloned().unwrap_or_else(|| {
        let message = format!(
            "MPI_Init did not return within {timeout:?}; it waits for every process that the \
             launcher started, and cannot say which is missing"
        );
        Err(Error::new(ErrorKind::Timeout, message))
    })?;
    refuse_if_finalised()?;
    check_thread()?;
    Ok(library)
}

/// MPI must start and end on one thread, and both calls block. On a thread of their own, they can
/// be given a deadline, whichever threads the program connects and exits on.
fn own(timeout: Duration) {
    let mut provided = 0;
    // SAFETY: MPI is not initialised, and the phase lets only one thread get here.
    let started = unsafe {
        let wanted = ffi::RSMPI_THREAD_MULTIPLE;
        check(
            "MPI_Init_thread",
            ffi::MPI_Init_thread(null_mut(), null_mut(), wanted, &mut provided),
        )
    };
    let library = started.and_then(|()| {
        let _ = OWNER.set((std::process::id(), timeout));
        finalise_at_exit();
        // MPICH raises a request's error on these, and not on the request's communicator.
        // SAFETY: the handles are MPI's own.
        unsafe {
            for comm in [ffi::RSMPI_COMM_WORLD, ffi::RSMPI_COMM_SELF] {
                checked!(MPI_Comm_set_errhandler(comm, ffi::RSMPI_ERRORS_RETURN))?;
            }
        }
        Some(adopt()?).filter(|library| library.threads != Threads::MainOnly).ok_or_else(|| {
            let message = "this MPI has no thread support; call MPI_Init before connecting";
            Error::new(ErrorKind::Unavailable, message)
        })
    });
    let _ = LIBRARY.set(library);
    enter(Phase::Running);
    wait_for(Phase::Exiting, Duration::MAX);
    if refuse_if_finalised().is_ok() {
        // SAFETY: this thread initialised MPI, and `before_finalising` shuts the others out.
        unsafe { ffi::MPI_Finalize() };
    }
    enter(Phase::Finalised);
}

/// `MPI_Finalize` waits for all ranks. A process that fails skips it, so its launcher ends the job.
extern "C" fn at_exit(status: c_int, _: *mut c_void) {
    let Some(&(pid, timeout)) = OWNER.get() else { return };
    if status == 0 && pid == std::process::id() {
        enter(Phase::Exiting);
        let failed = A_GROUP_FAILED.load(Ordering::Relaxed);
        wait_for(Phase::Finalised, if failed { timeout } else { Duration::MAX });
    }
}

#[cfg(all(target_os = "linux", target_env = "gnu"))]
fn finalise_at_exit() {
    unsafe extern "C" {
        fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    // SAFETY: the handler lives as long as the process, since plugins are never unloaded.
    unsafe { on_exit(at_exit, null_mut()) };
}

/// Only glibc tells an exit handler the status.
#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
fn finalise_at_exit() {
    extern "C" fn handler() {
        at_exit(0, null_mut());
    }
    // SAFETY: the handler lives as long as the process, since plugins are never unloaded.
    unsafe { libc::atexit(handler) };
}

/// `MPI_Finalize` starts by deleting the attributes of `MPI_COMM_SELF`, whoever calls it.
extern "C" fn before_finalising(
    _: ffi::MPI_Comm,
    _: c_int,
    _: *mut c_void,
    _: *mut c_void,
) -> c_int {
    closing::finish();
    world::free();
    refuse_from_now();
    0
}

fn adopt() -> Result<Library> {
    extern "C" fn never_copy(
        _: ffi::MPI_Comm,
        _: c_int,
        _: *mut c_void,
        _: *mut c_void,
        _: *mut c_void,
        copied: *mut c_int,
    ) -> c_int {
        // SAFETY: MPI passes a place for the answer.
        unsafe { copied.write(0) };
        0
    }
    let (mut rank, mut size, mut level, mut key) = (0, 0, 0, 0);
    // SAFETY: MPI is initialised, every pointer is to a local, and the callbacks live forever.
    unsafe {
        checked!(MPI_Query_thread(&mut level))?;
        let threads = match level {
            _ if level >= ffi::RSMPI_THREAD_MULTIPLE => Threads::Any,
            _ if level >= ffi::RSMPI_THREAD_SERIALIZED => Threads::OneAtATime,
            _ => Threads::MainOnly,
        };
        checked!(MPI_Comm_rank(ffi::RSMPI_COMM_WORLD, &mut rank))?;
        checked!(MPI_Comm_size(ffi::RSMPI_COMM_WORLD, &mut size))?;
        checked!(MPI_Comm_create_keyval(
            Some(never_copy),
            Some(before_finalising),
            &mut key,
            null_mut()
        ))?;
        checked!(MPI_Comm_set_attr(ffi::RSMPI_COMM_SELF, key, null_mut()))?;
        let _ = THREADS.set(threads);
        Ok(Library { rank, size, threads })
    }
}
