use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Condvar, Mutex};
use std::time::Duration;

use dist_core::fork::lock;

/// With no shared memory, all sleepers are in this process. Waking too many is harmless.
static SLEEPERS: (Mutex<()>, Condvar) = (Mutex::new(()), Condvar::new());

pub(crate) fn futex_wait(word: &AtomicU32, expected: u32, at_most: Duration) {
    let guard = lock(&SLEEPERS.0);
    if word.load(Ordering::Relaxed) == expected {
        drop(SLEEPERS.1.wait_timeout(guard, at_most));
    }
}

pub(crate) fn futex_wake(_: &AtomicU32) {
    let _guard = lock(&SLEEPERS.0);
    SLEEPERS.1.notify_all();
}

fn unsupported<T>() -> io::Result<T> {
    Err(io::Error::new(io::ErrorKind::Unsupported, "shared memory needs Linux"))
}

pub(crate) fn kernel_id() -> io::Result<String> {
    unsupported()
}

pub(crate) fn sharing_domain() -> io::Result<String> {
    unsupported()
}

pub(crate) fn allowed_cpus() -> Vec<usize> {
    (0..std::thread::available_parallelism().map_or(1, usize::from)).collect()
}

pub(crate) fn anonymous_file(_: usize) -> io::Result<File> {
    unsupported()
}

pub(crate) fn post(_: &str, _: &str, _: &File) -> io::Result<()> {
    unsupported()
}

#[derive(Debug)]
pub(crate) struct FileSocket;

impl FileSocket {
    pub(crate) fn open(_: &str) -> io::Result<Self> {
        unsupported()
    }

    pub(crate) fn receive(&self, _: &str, _: Duration) -> io::Result<Option<File>> {
        unsupported()
    }
}

#[derive(Debug)]
pub(crate) enum Doorbell {}

impl Doorbell {
    pub(crate) fn open(_: &str) -> io::Result<Self> {
        unsupported()
    }

    pub(crate) fn ring(&self, _: &str) {}

    pub(crate) fn clear(&self) {}
}

impl AsFd for Doorbell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match *self {}
    }
}
