//! Descriptors that a forked child does not keep.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::io;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError, RwLock, RwLockWriteGuard};

use dist_core::fork::lock;

/// Shared while a descriptor is opened or closed, and exclusive during a fork. These locks are
/// std's, which are bare futexes: a child can release them without the threads that it lacks.
static FORKING: RwLock<()> = RwLock::new(());
/// By descriptor. Taken only under `FORKING`.
static REGISTERED: Mutex<Vec<bool>> = Mutex::new(Vec::new());

thread_local! {
    static HELD: Cell<Option<ManuallyDrop<RwLockWriteGuard<'static, ()>>>> = const { Cell::new(None) };
}

/// The owner of a descriptor that, in a child forked without `exec`, is an unconnected socket.
///
/// So the child keeps no connection, port or file lock of its parent's alive, and whatever it
/// writes to, shuts down or drops is not the parent's. Do not assign through `DerefMut`.
#[derive(Debug)]
pub struct CloseOnFork<T: AsFd> {
    inner: ManuallyDrop<T>,
    descriptor: usize,
}

impl<T: AsFd> CloseOnFork<T> {
    /// Wraps what `open` makes, with no fork in between. `open` must not wait for long, fork, or
    /// make or drop another `CloseOnFork`.
    pub fn open<E: From<io::Error>>(open: impl FnOnce() -> Result<T, E>) -> Result<Self, E> {
        install_handlers()?;
        crate::make_room_for_descriptors();
        let _no_fork = FORKING.read();
        let inner = open()?;
        let descriptor = inner.as_fd().as_raw_fd() as usize;
        let mut registered = lock(&REGISTERED);
        if registered.len() <= descriptor {
            registered.resize(descriptor + 1, false);
        }
        registered[descriptor] = true;
        Ok(Self { inner: ManuallyDrop::new(inner), descriptor })
    }
}

impl<T: AsFd> Drop for CloseOnFork<T> {
    fn drop(&mut self) {
        let _no_fork = FORKING.read();
        // First, for the number may be reused as soon as it is closed.
        lock(&REGISTERED)[self.descriptor] = false;
        // SAFETY: `inner` is not used again.
        unsafe { ManuallyDrop::drop(&mut self.inner) }
    }
}

impl<T: AsFd> Deref for CloseOnFork<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.inner
    }
}

impl<T: AsFd> DerefMut for CloseOnFork<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.inner
    }
}

impl<T: AsFd> AsFd for CloseOnFork<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.inner.as_fd()
    }
}

/// Not under a `Once`, which a fork could leave running for ever. The handlers may run twice.
fn install_handlers() -> io::Result<()> {
    static INSTALLED: AtomicBool = AtomicBool::new(false);
    if !INSTALLED.load(Ordering::Acquire) {
        // SAFETY: the child's handler allocates nothing, and takes only a lock that is free.
        match unsafe { libc::pthread_atfork(Some(before_fork), Some(release), Some(in_child)) } {
            0 => INSTALLED.store(true, Ordering::Release),
            code => return Err(io::Error::from_raw_os_error(code)),
        }
    }
    Ok(())
}

extern "C" fn before_fork() {
    let take = || ManuallyDrop::new(FORKING.write().unwrap_or_else(PoisonError::into_inner));
    HELD.set(Some(HELD.take().unwrap_or_else(take)));
}

extern "C" fn release() {
    drop(HELD.take().map(ManuallyDrop::into_inner));
}

extern "C" fn in_child() {
    for (descriptor, registered) in lock(&REGISTERED).iter_mut().enumerate() {
        if std::mem::take(registered) {
            replace(descriptor as RawFd);
        }
    }
    release();
}

/// The number stays taken, so that its owner closes nothing else when it is dropped.
fn replace(descriptor: RawFd) {
    // SAFETY: the child has one thread, and the descriptor's owner has asked for this. Closing
    // comes first so that a process at its limit has room for the socket.
    unsafe {
        libc::close(descriptor);
        let inert = libc::socket(libc::AF_UNIX, libc::SOCK_STREAM, 0);
        if inert != descriptor {
            libc::dup2(inert, descriptor);
            libc::close(inert);
        }
        libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC);
    }
}
