//! Systems with no `TCP_INFO`, where a cut behind unsent data is left to TCP's own timeout.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::Duration;

use libc::{SO_NWRITE, SOL_SOCKET, c_int, socklen_t};

pub(crate) fn unanswered_for(_: BorrowedFd<'_>) -> io::Result<Duration> {
    Ok(Duration::ZERO)
}

pub(crate) fn limit_backoff(_: BorrowedFd<'_>, _: Duration) {}

/// Whether the peer's kernel has acknowledged all that was written. Wait for this before closing.
pub fn is_delivered(socket: &impl AsFd) -> bool {
    let (mut queued, mut length) = (0 as c_int, size_of::<c_int>() as socklen_t);
    let (socket, out) = (socket.as_fd().as_raw_fd(), (&raw mut queued).cast());
    // SAFETY: the kernel writes one `c_int`.
    unsafe { libc::getsockopt(socket, SOL_SOCKET, SO_NWRITE, out, &mut length) };
    queued == 0
}

/// For how long, at least, all input has been on this host. Here nothing tells.
pub fn input_age(_: &impl AsFd) -> Duration {
    Duration::ZERO
}
