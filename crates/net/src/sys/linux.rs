//! Linux's TCP options that have no safe wrapper.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::Duration;

use libc::{IPPROTO_TCP, c_int, socklen_t};

/// From `linux/tcp.h` and `net/tcp_states.h`.
const TCP_RTO_MAX_MS: c_int = 44;
const TCP_CLOSE: u8 = 7;

fn tcp_info(socket: BorrowedFd<'_>) -> io::Result<libc::tcp_info> {
    let mut length = size_of::<libc::tcp_info>() as socklen_t;
    // SAFETY: the struct is all integers, and the kernel writes at most `length` bytes of it.
    unsafe {
        let mut info: libc::tcp_info = std::mem::zeroed();
        let (socket, out) = (socket.as_raw_fd(), (&raw mut info).cast());
        match libc::getsockopt(socket, IPPROTO_TCP, libc::TCP_INFO, out, &mut length) {
            0 => Ok(info),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

/// How long the peer's kernel has left retransmissions or window probes unanswered.
pub(crate) fn unanswered_for(socket: BorrowedFd<'_>) -> io::Result<Duration> {
    let info = tcp_info(socket)?;
    let silent_ms = info.tcpi_last_ack_recv.min(info.tcpi_last_data_recv);
    // Silence alone proves nothing where probes of a full window are minutes apart.
    let unanswered =
        info.tcpi_probes > 1 || (info.tcpi_retransmits > 0 && info.tcpi_last_data_sent < silent_ms);
    Ok(Duration::from_millis(if unanswered { silent_ms.into() } else { 0 }))
}

/// Bounds the time between retransmissions and between window probes. Before Linux 6.15 this does
/// nothing, and the bound is two minutes.
pub(crate) fn limit_backoff(socket: BorrowedFd<'_>, limit: Duration) {
    let millis = limit.as_millis().min(120_000) as c_int;
    let (value, length) = ((&raw const millis).cast(), size_of::<c_int>() as socklen_t);
    // SAFETY: the kernel reads one `c_int`.
    unsafe { libc::setsockopt(socket.as_raw_fd(), IPPROTO_TCP, TCP_RTO_MAX_MS, value, length) };
}

/// Whether the peer's kernel has acknowledged all that was written, or the connection has ended.
///
/// Wait for this before closing. A socket that is closed with unread input, or that gets input
/// later, resets its connection and discards what it has not yet delivered.
pub fn is_delivered(socket: &impl AsFd) -> bool {
    let mut queued: c_int = 0;
    // SAFETY: the kernel writes one `c_int`.
    unsafe { libc::ioctl(socket.as_fd().as_raw_fd(), libc::TIOCOUTQ, &mut queued) };
    queued == 0 || tcp_info(socket.as_fd()).is_ok_and(|info| info.tcpi_state == TCP_CLOSE)
}

/// For how long, at least, all input that has been read or is waiting has been on this host.
pub fn input_age(socket: &impl AsFd) -> Duration {
    // The kernel counts in ticks of up to 10 ms.
    let millis = tcp_info(socket.as_fd()).map_or(0, |info| info.tcpi_last_data_recv);
    Duration::from_millis(millis.saturating_sub(10).into())
}
