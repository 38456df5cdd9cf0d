#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::atomic::AtomicU32;
use std::time::Duration;

use dist_net::CloseOnFork;
use rustix::fs::{MemfdFlags, Mode, SealFlags};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use rustix::thread::{CpuSet, futex};
use socket2::{Domain, SockAddr, Socket, Type};

/// Sleeps unless `word` differs from `expected`. It may return early for no reason.
pub(crate) fn futex_wait(word: &AtomicU32, expected: u32, at_most: Duration) {
    let timeout = futex::Timespec::try_from(at_most).ok();
    let _ = futex::wait(word, futex::Flags::empty(), expected, timeout.as_ref());
}

pub(crate) fn futex_wake(word: &AtomicU32) {
    let _ = futex::wake(word, futex::Flags::empty(), i32::MAX as u32);
}

/// The same for two processes exactly if they run on one kernel.
pub(crate) fn kernel_id() -> io::Result<String> {
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id")
}

/// On one kernel, the same for two processes exactly if they can use each other's local sockets.
pub(crate) fn sharing_domain() -> io::Result<String> {
    let network = std::fs::read_link("/proc/thread-self/ns/net")?;
    Ok(format!("{} user {}", network.display(), rustix::process::geteuid().as_raw()))
}

/// The CPUs that this thread may run on.
pub(crate) fn allowed_cpus() -> Vec<usize> {
    let allowed = rustix::thread::sched_getaffinity(None).unwrap_or_default();
    (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect()
}

/// `bytes` of zeroed memory, as a file that has no name and cannot be resized.
pub(crate) fn anonymous_file(bytes: usize) -> io::Result<File> {
    dist_core::limits::check_file_size(bytes as u64)?;
    let file = rustix::fs::memfd_create("dist", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    rustix::fs::fchmod(&file, Mode::RUSR | Mode::WUSR)?;
    rustix::fs::ftruncate(&file, bytes as u64)?;
    rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file.into())
}

const BACKLOG: i32 = 128;

/// A local socket, with no file behind it, on which descriptors arrive.
#[derive(Debug)]
pub(crate) struct FileSocket(CloseOnFork<Socket>);

/// Sockets of different types can have one name.
fn address_of(name: &str) -> io::Result<SockAddr> {
    SockAddr::unix(format!("\0dist-{name}"))
}

/// Not through rustix, which cannot hold the pid 0 of a peer in another pid namespace.
fn is_same_user(socket: &Socket) -> io::Result<bool> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let (out, mut length) = ((&raw mut peer).cast(), size_of_val(&peer) as libc::socklen_t);
    // SAFETY: the kernel writes at most `length` bytes of integers.
    match unsafe {
        libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, out, &mut length)
    } {
        0 => Ok(peer.uid == rustix::process::geteuid().as_raw()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Sends `file` to the file socket `name`, whose owner need not be waiting yet.
pub(crate) fn post(name: &str, password: &str, file: &File) -> io::Result<()> {
    let socket = Socket::new(Domain::UNIX, Type::SEQPACKET, None)?;
    socket.set_write_timeout(Some(Duration::from_secs(10)))?;
    socket.connect(&address_of(name)?)?;
    if !is_same_user(&socket)? {
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut attachments = SendAncillaryBuffer::new(&mut space);
    let descriptors = [file.as_fd()];
    attachments.push(SendAncillaryMessage::ScmRights(&descriptors));
    let text = [IoSlice::new(password.as_bytes())];
    rustix::net::sendmsg(&socket, &text, &mut attachments, SendFlags::NOSIGNAL)?;
    Ok(())
}

impl FileSocket {
    pub(crate) fn open(name: &str) -> io::Result<Self> {
        let socket = CloseOnFork::open(|| Socket::new(Domain::UNIX, Type::SEQPACKET, None))?;
        socket.bind(&address_of(name)?)?;
        socket.listen(BACKLOG)?;
        Ok(Self(socket))
    }

    /// Waits up to `at_most` for a caller, and returns its file if it knows `password`.
    pub(crate) fn receive(&self, password: &str, at_most: Duration) -> io::Result<Option<File>> {
        use io::ErrorKind::{Interrupted, WouldBlock};
        self.0.set_read_timeout(Some(at_most))?;
        // Past any strangers that came first.
        for _ in 0..=BACKLOG {
            match self.0.accept() {
                Err(cause) if cause.kind() == WouldBlock => break,
                Err(cause) if cause.kind() == Interrupted => {}
                accepted => {
                    if let Some(file) = Self::read(&accepted?.0, password)? {
                        return Ok(Some(file));
                    }
                }
            }
        }
        Ok(None)
    }

    fn read(socket: &Socket, password: &str) -> io::Result<Option<File>> {
        if !is_same_user(socket)? {
            return Ok(None);
        }
        socket.set_read_timeout(Some(Duration::from_secs(10)))?;
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut attachments = RecvAncillaryBuffer::new(&mut space);
        let mut text = [0; 64];
        let received = rustix::io::retry_on_intr(|| {
            let into = &mut [IoSliceMut::new(&mut text)];
            rustix::net::recvmsg(socket, into, &mut attachments, RecvFlags::CMSG_CLOEXEC)
        });
        if received.ok().and_then(|message| text.get(..message.bytes)) != Some(password.as_bytes())
        {
            return Ok(None);
        }
        match attachments.drain().next() {
            Some(RecvAncillaryMessage::ScmRights(mut files)) => Ok(files.next().map(File::from)),
            _ => Err(io::Error::other("no descriptor could be received; raise `ulimit -n`")),
        }
    }
}

/// A local socket by which the peers of a host wake a thread that sleeps in a poll, as a futex
/// cannot. What is sent means nothing, so a stranger's bytes do no harm.
#[derive(Debug)]
pub(crate) struct Doorbell(CloseOnFork<Socket>);

impl Doorbell {
    pub(crate) fn open(name: &str) -> io::Result<Self> {
        let socket =
            CloseOnFork::open(|| Socket::new(Domain::UNIX, Type::DGRAM.nonblocking(), None))?;
        socket.bind(&address_of(name)?)?;
        Ok(Self(socket))
    }

    /// It fails if that doorbell has gone, or is full and so has been rung.
    #[cold]
    pub(crate) fn ring(&self, name: &str) {
        let _ = address_of(name).and_then(|address| self.0.send_to(&[], &address));
    }

    pub(crate) fn clear(&self) {
        // More than a socket can queue, but a flood must not keep the caller here.
        let _ = (0..4096).try_for_each(|_| self.0.recv(&mut []).map(drop));
    }
}

impl AsFd for Doorbell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
