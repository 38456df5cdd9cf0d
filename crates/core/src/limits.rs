//! The limits that a site sets on a process.
#![allow(unsafe_code)]

use std::io;

/// Fails if a file, even one in memory, may not be this long. Making it so would kill the process.
pub fn check_file_size(bytes: u64) -> io::Result<()> {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: libc::RLIM_INFINITY };
    // SAFETY: the call only fills in `limit`.
    unsafe { libc::getrlimit(libc::RLIMIT_FSIZE, &mut limit) };
    match libc::rlim_t::try_from(bytes).is_ok_and(|bytes| bytes <= limit.rlim_cur) {
        true => Ok(()),
        false => Err(io::Error::from_raw_os_error(libc::EFBIG)),
    }
}

/// The text of `cause`, with the limit that may be behind it.
pub fn describe(cause: &io::Error) -> String {
    let advice = match cause.raw_os_error() {
        Some(libc::EMFILE) => "; raise `ulimit -n`",
        Some(libc::EFBIG) => "; raise `ulimit -f`",
        Some(libc::ENOMEM) => "; see `ulimit -v`",
        // Waits never end in this, but starting a thread or a process does.
        Some(libc::EAGAIN) => "; see `ulimit -u` and `ulimit -v`",
        _ => "",
    };
    format!("{cause}{advice}")
}
