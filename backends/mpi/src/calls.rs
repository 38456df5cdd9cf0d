//! Calling MPI: its rules for threads, and its errors.

use std::ffi::{CStr, c_int};
use std::sync::atomic::AtomicBool;
use std::sync::{OnceLock, PoisonError, RwLock};

use dist_core::{Error, ErrorKind, Result};
use mpi::ffi;

/// Calls an MPI function under the library's rules for threads. It must be in an `unsafe` block.
macro_rules! checked {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::calls::call(stringify!($function), || ::mpi::ffi::$function($($argument),*))
    };
}
pub(crate) use checked;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Threads {
    MainOnly,
    OneAtATime,
    Any,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Comm(pub(crate) ffi::MPI_Comm);

// SAFETY: a handle, which belongs to no thread.
unsafe impl Send for Comm {}
// SAFETY: as for `Send`.
unsafe impl Sync for Comm {}

pub(crate) static THREADS: OnceLock<Threads> = OnceLock::new();
/// Held during each call: for reading if MPI takes calls from many threads at once.
static FINALISED: RwLock<bool> = RwLock::new(false);
pub(crate) static A_GROUP_FAILED: AtomicBool = AtomicBool::new(false);

/// Waits for the calls that are running, and refuses all later ones.
pub(crate) fn refuse_from_now() {
    *FINALISED.write().unwrap_or_else(PoisonError::into_inner) = true;
}

pub(crate) fn refuse_if_finalised() -> Result<()> {
    let mut finalised = 0;
    // SAFETY: this may be asked at any time.
    unsafe { ffi::MPI_Finalized(&mut finalised) };
    if finalised == 0 { Ok(()) } else { Err(gone()) }
}

fn gone() -> Error {
    let message = "MPI has been finalised; call MPI_Finalize only after the last use of a group";
    Error::new(ErrorKind::Unavailable, message)
}

pub(crate) fn threads() -> Threads {
    THREADS.get().copied().unwrap_or(Threads::OneAtATime)
}

/// Refuses a thread that the program's `MPI_Init` did not allow for.
pub(crate) fn check_thread() -> Result<()> {
    let mut allowed = 1;
    if threads() == Threads::MainOnly {
        refuse_if_finalised()?;
        // SAFETY: any thread may ask this.
        unsafe { ffi::MPI_Is_thread_main(&mut allowed) };
    }
    let message = "the program initialised MPI for its main thread alone; for other threads and \
                   non-blocking calls, ask MPI_Init_thread for MPI_THREAD_MULTIPLE";
    if allowed == 0 { Err(Error::new(ErrorKind::Unsupported, message)) } else { Ok(()) }
}

/// Runs `function`, which is the MPI call `name`, if MPI still runs and this thread may use it.
pub(crate) fn call(name: &str, function: impl FnOnce() -> c_int) -> Result<()> {
    let run = |finalised: bool| if finalised { Err(gone()) } else { check(name, function()) };
    if threads() == Threads::Any {
        return run(*FINALISED.read().unwrap_or_else(PoisonError::into_inner));
    }
    check_thread()?;
    run(*FINALISED.write().unwrap_or_else(PoisonError::into_inner))
}

pub(crate) fn check(name: &str, code: c_int) -> Result<()> {
    if code == 0 {
        return Ok(());
    }
    let (mut text, mut len) = ([0_u8; ffi::MPI_MAX_ERROR_STRING as usize], 0);
    // SAFETY: the buffer is as long as MPI asks for.
    unsafe { ffi::MPI_Error_string(code, text.as_mut_ptr().cast(), &mut len) };
    let message = format!("{name} failed: {}", to_text(&text));
    Err(Error::new(ErrorKind::Backend, message).with_vendor_code(code.into()))
}

pub(crate) fn to_text(bytes: &[u8]) -> String {
    CStr::from_bytes_until_nul(bytes).unwrap_or_default().to_string_lossy().into_owned()
}
