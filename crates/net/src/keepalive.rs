//! Telling a cut network from a peer that is only paused.

use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use mio::Interest;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use socket2::{SockRef, TcpKeepalive};

use crate::{Deadline, sys};

/// How soon a peer whose kernel no longer answers is given up. One whose process is busy or
/// stopped is left alone, even with a full receive window.
///
/// An idle connection fails by itself, with [`io::ErrorKind::TimedOut`]. But the kernel sends no
/// keepalive probes while there is data to deliver, so whoever has written must also call
/// [`check`](Self::check). `TCP_USER_TIMEOUT` cannot do that job: it also ends a connection whose
/// window stays full, although the peer answers every probe (`tcp_probe_timer` in Linux).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Keepalive(Duration);

impl Keepalive {
    /// 30 seconds.
    pub const DEFAULT: Self = Self(Duration::from_secs(30));

    /// `within` is clamped to between two seconds and a day.
    pub fn new(within: Duration) -> Self {
        Self(within.clamp(Duration::from_secs(2), Duration::from_secs(24 * 3600)))
    }

    /// The time within which a cut is noticed.
    pub const fn within(self) -> Duration {
        self.0
    }

    /// How often to [`check`](Self::check).
    pub fn check_interval(self) -> Duration {
        self.0 / 8
    }

    /// Leaves time for the next check, and for the kernel's coarse timers.
    fn silence(self) -> Duration {
        self.0 * 5 / 6
    }

    pub(crate) fn apply(self, socket: &impl AsFd) -> io::Result<()> {
        let every = Duration::from_secs((self.0.as_secs() / 6).max(1));
        let retries = (self.silence().as_secs() / every.as_secs()).max(2) as u32 - 1;
        let probes = TcpKeepalive::new().with_time(every).with_interval(every);
        sys::limit_backoff(socket.as_fd(), every);
        SockRef::from(socket).set_tcp_nodelay(true)?;
        SockRef::from(socket).set_tcp_keepalive(&probes.with_retries(retries))
    }

    /// Fails with [`io::ErrorKind::TimedOut`] if the peer's kernel has left retransmissions or
    /// window probes unanswered for too long. One system call.
    pub fn check(self, socket: &impl AsFd) -> io::Result<()> {
        if sys::unanswered_for(socket.as_fd())? >= self.silence() {
            return Err(Errno::TIMEDOUT.into());
        }
        Ok(())
    }

    /// Blocks until `socket` may be ready, and [checks](Self::check) it meanwhile. At the deadline
    /// it fails with [`io::ErrorKind::WouldBlock`].
    pub fn wait(self, socket: &impl AsFd, until: Interest, deadline: Deadline) -> io::Result<()> {
        while !poll_one(socket, until, deadline.left().min(self.check_interval()))? {
            self.check(socket)?;
            if deadline.is_over() {
                return Err(io::ErrorKind::WouldBlock.into());
            }
        }
        Ok(())
    }
}

/// Says whether `socket` became ready in `time`.
pub(crate) fn poll_one(socket: &impl AsFd, until: Interest, time: Duration) -> io::Result<bool> {
    let flags = if until.is_writable() { PollFlags::OUT } else { PollFlags::IN };
    match poll(&mut [PollFd::new(socket, flags)], Timespec::try_from(time).ok().as_ref()) {
        Err(Errno::INTR) => Ok(false),
        ready => Ok(ready? > 0),
    }
}
