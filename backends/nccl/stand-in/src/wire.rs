//! Messages between the ranks of a communicator, over abstract Unix sockets.

use std::collections::{HashMap, VecDeque};
use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Condvar, Mutex};

use crate::{lock, wait_until};

#[derive(Clone, Copy)]
pub(crate) enum Lane {
    Collective,
    Message,
    Receipt,
    Split,
    /// These three are for handshakes.
    Sender,
    Receiver,
    Opposite,
}

/// What has arrived, by sender and lane.
pub(crate) type Inbox = HashMap<(usize, u8), VecDeque<Vec<u8>>>;

#[derive(Default)]
pub(crate) struct Wire {
    pub(crate) rank: usize,
    pub(crate) size: usize,
    /// NCCL's abort flag: while it is set, nothing waits.
    stopped: AtomicBool,
    sockets: Mutex<HashMap<usize, UnixStream>>,
    inbox: Mutex<Inbox>,
    changed: Condvar,
}

pub(crate) fn take(inbox: &mut Inbox, from: usize, lane: Lane) -> Option<Vec<u8>> {
    inbox.get_mut(&(from, lane as u8))?.pop_front()
}

impl Wire {
    pub(crate) fn new(rank: usize, size: usize) -> Self {
        Self { rank, size, ..Self::default() }
    }

    /// Connects to all other ranks with this `id`, unless it is stopped first.
    pub(crate) fn connect(&'static self, id: &str) -> bool {
        let address = |rank| SocketAddr::from_abstract_name(format!("{id}/{rank}")).unwrap();
        let listener = UnixListener::bind_addr(&address(self.rank)).expect("an id is used once");
        listener.set_nonblocking(true).unwrap();
        let mut lower = 0;
        wait_until(|| {
            if lower < self.rank
                && let Ok(mut socket) = UnixStream::connect_addr(&address(lower))
                && socket.write_all(&[self.rank as u8]).is_ok()
            {
                self.add(lower, socket);
                lower += 1;
            }
            let mut higher = [0];
            if let Ok((mut socket, _)) = listener.accept()
                && socket.read_exact(&mut higher).is_ok()
            {
                self.add(higher[0].into(), socket);
            }
            self.is_stopped() || lock(&self.sockets).len() == self.size - 1
        });
        !self.is_stopped()
    }

    fn add(&'static self, peer: usize, mut socket: UnixStream) {
        lock(&self.sockets).insert(peer, socket.try_clone().unwrap());
        std::thread::spawn(move || -> std::io::Result<()> {
            loop {
                let mut head = [0; 8];
                socket.read_exact(&mut head)?;
                let mut body = vec![0; (u64::from_le_bytes(head) >> 8) as usize];
                socket.read_exact(&mut body)?;
                self.deliver(peer, head[0], body);
            }
        });
    }

    fn deliver(&self, from: usize, lane: u8, body: Vec<u8>) {
        lock(&self.inbox).entry((from, lane)).or_default().push_back(body);
        self.changed.notify_all();
    }

    pub(crate) fn send(&self, to: usize, lane: Lane, body: &[u8]) {
        if to == self.rank {
            self.deliver(to, lane as u8, body.to_vec());
        } else if let Some(socket) = lock(&self.sockets).get_mut(&to) {
            let head = ((body.len() as u64) << 8 | lane as u64).to_le_bytes();
            // A dead peer goes unnoticed, as it does over NVLink.
            let _ = socket.write_all(&[&head, body].concat());
        }
    }

    /// Waits until `pick` finds something, or returns `None` once the wire is stopped.
    pub(crate) fn receive<T>(&self, mut pick: impl FnMut(&mut Inbox) -> Option<T>) -> Option<T> {
        let mut inbox = lock(&self.inbox);
        while !self.is_stopped() {
            if let Some(found) = pick(&mut inbox) {
                return Some(found);
            }
            inbox = self.changed.wait(inbox).unwrap();
        }
        None
    }

    /// Every rank's `body`, in rank order.
    pub(crate) fn all_gather(&self, lane: Lane, body: &[u8]) -> Option<Vec<Vec<u8>>> {
        (0..self.size).for_each(|to| self.send(to, lane, body));
        (0..self.size).map(|from| self.receive(|inbox| take(inbox, from, lane))).collect()
    }

    pub(crate) fn is_stopped(&self) -> bool {
        self.stopped.load(Ordering::SeqCst)
    }

    pub(crate) fn set_stopped(&self, stopped: bool) {
        let _inbox = lock(&self.inbox);
        self.stopped.store(stopped, Ordering::SeqCst);
        self.changed.notify_all();
    }

    pub(crate) fn close(&self) {
        lock(&self.sockets).drain().for_each(|(_, socket)| drop(socket.shutdown(Shutdown::Both)));
    }
}
