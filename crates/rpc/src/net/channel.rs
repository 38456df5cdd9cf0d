//! The side of a connection that any thread may use.

use std::collections::HashMap;
use std::net::Shutdown;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;
use std::{io, mem};

use dist_core::{Error, ErrorKind, Result};
use dist_net::{Stream, is_exhaustion, is_hangup};

use super::ChannelId;
use super::frame::{self, Head, Kind, Malformed, Sink};
use super::loan::{Direction, Loans};
use super::mailbox::Mailbox;
use super::outbox::Outbox;
use crate::limits::{BYTES_IN_FLIGHT, CALLS_IN_FLIGHT};
use crate::lock;
use crate::reply::Slot;
use crate::roster::MemberInfo;
use crate::serve::Request;
use crate::spin::Moment;
use dist_core::codec::Payload;

/// Calls in flight and their bytes, by depth. The caller keeps to it, and the callee checks.
#[derive(Debug, Default)]
struct Window(Vec<(usize, usize)>);

impl Window {
    fn enter(&mut self, depth: u8, size: usize) -> bool {
        self.0.resize(self.0.len().max(usize::from(depth) + 1), (0, 0));
        let (calls, bytes) = &mut self.0[usize::from(depth)];
        let fits = *calls == 0 || (*calls < CALLS_IN_FLIGHT && *bytes + size <= BYTES_IN_FLIGHT);
        if fits {
            (*calls, *bytes) = (*calls + 1, *bytes + size);
        }
        fits
    }

    fn leave(&mut self, depth: u8, size: usize) {
        let (calls, bytes) = &mut self.0[usize::from(depth)];
        (*calls, *bytes) = (*calls - 1, *bytes - size);
    }

    fn is_empty(&self) -> bool {
        self.0.iter().all(|&(calls, _)| calls == 0)
    }
}

#[derive(Debug)]
struct Pending {
    /// `None` after the deadline. The entry stays until the answer, for the callee still has it.
    slot: Option<Arc<Slot>>,
    timeout: Duration,
    deadline: Moment,
    depth: u8,
    size: usize,
}

#[derive(Debug, Default)]
struct Calls {
    last_id: u64,
    pending: HashMap<u64, Pending>,
    window: Window,
    waiting_for_room: usize,
}

#[derive(Default)]
struct Wire {
    /// `None` during the handshake and after a failure, so that the descriptor is not kept.
    stream: Option<Arc<Stream>>,
    outbox: Outbox,
}

#[derive(Default)]
struct Output {
    broken: bool,
    outbox: Outbox,
    /// The bytes in the channel's `wire`.
    on_wire: usize,
    /// The I/O thread has been asked to flush.
    deferred: bool,
    serving: Window,
    /// Calls that are held back until the caller has read its results.
    parked: Vec<Request>,
}

impl Output {
    fn cut(&mut self, wire: &mut Wire) {
        (self.broken, self.outbox, self.on_wire) = (true, Outbox::default(), 0);
        mem::take(wire).stream.inspect(|stream| _ = stream.shutdown(Shutdown::Both));
    }

    fn unsent(&self) -> usize {
        self.outbox.len() + self.on_wire
    }

    fn is_backlogged(&self) -> bool {
        self.unsent() > BYTES_IN_FLIGHT
    }
}

pub(crate) struct PeerChannel {
    pub(crate) id: ChannelId,
    /// The other side. On an accepted connection it is known from the first frame.
    pub(crate) peer: OnceLock<Arc<MemberInfo>>,
    mailbox: Arc<Mailbox>,
    /// What is being written. It has its own lock, taken first, so that queueing a frame never
    /// waits for a system call.
    wire: Mutex<Wire>,
    output: Mutex<Output>,
    /// Whether flushing has anything to do, for the I/O thread to ask without the lock.
    unflushed: AtomicBool,
    calls: Mutex<Calls>,
    room: Condvar,
    pub(super) loans: Loans,
    failure: OnceLock<(Error, Moment)>,
}

impl PeerChannel {
    pub(crate) fn new(mailbox: &Arc<Mailbox>) -> Arc<Self> {
        let (peer, wire, output, unflushed, calls, room, loans, failure) = Default::default();
        let (id, mailbox) = (mailbox.next_id(), Arc::clone(mailbox));
        Arc::new(Self { id, peer, mailbox, wire, output, unflushed, calls, room, loans, failure })
    }

    /// Sends a call or a request to the master, after waiting for room in the window. `lend`
    /// gets its id before the peer does.
    pub(crate) fn start(
        &self,
        (kind, depth): (Kind, u8),
        slot: &Arc<Slot>,
        payload: &Payload,
        timeout: Duration,
        lend: impl FnOnce(u64),
    ) -> Result<()> {
        let (deadline, size) = (self.mailbox.clock.after(timeout), payload.size());
        let mut left = timeout;
        let mut calls = lock(&self.calls);
        loop {
            self.check().map_err(|failure| failure.with_call(&*slot.method, None))?;
            if calls.window.enter(depth, size) {
                break;
            }
            if left.is_zero() {
                return Err(self.too_slow(slot, "had no room for", timeout));
            }
            calls.waiting_for_room += 1;
            calls = self.room.wait_timeout(calls, left).unwrap_or_else(PoisonError::into_inner).0;
            calls.waiting_for_room -= 1;
            left = self.mailbox.clock.until(deadline);
        }
        calls.last_id += 1;
        let (id, more_to_come) = (calls.last_id, !calls.pending.is_empty());
        let pending = Pending { slot: Some(Arc::clone(slot)), timeout, deadline, depth, size };
        calls.pending.insert(id, pending);
        drop(calls);
        lend(id);
        self.mailbox.sweep_by(deadline);
        let head = Head { kind, depth, id, amount: left.as_nanos().try_into().unwrap_or(u64::MAX) };
        self.put(lock(&self.output), head, &slot.method, payload, more_to_come);
        Ok(())
    }

    /// Hands an answer to whoever waits for it.
    pub(super) fn finish(&self, id: u64, result: Result<Payload>) -> Result<(), Malformed> {
        let mut calls = lock(&self.calls);
        let Pending { slot, depth, size, .. } = calls.pending.remove(&id).ok_or(Malformed)?;
        calls.window.leave(depth, size);
        if calls.waiting_for_room > 0 {
            self.room.notify_all();
        }
        drop(calls);
        slot.inspect(|slot| slot.fill(result));
        Ok(())
    }

    /// Fails the calls that are due, and returns the next deadline.
    pub(super) fn expire(&self, now: Moment) -> Moment {
        let (mut next, mut due) = (Moment::MAX, Vec::new());
        for call in lock(&self.calls).pending.values_mut().filter(|call| call.slot.is_some()) {
            if call.deadline <= now {
                due.extend(call.slot.take().map(|slot| (slot, call.timeout)));
            } else {
                next = next.min(call.deadline);
            }
        }
        for (slot, timeout) in due {
            slot.fill(Err(self.too_slow(&slot, "did not answer", timeout)));
        }
        next
    }

    pub(crate) fn has_pending_calls(&self) -> bool {
        lock(&self.calls).pending.values().any(|call| call.slot.is_some())
    }

    /// Counts a call that has arrived. A caller that oversteps its window is not one of ours.
    pub(super) fn admit(&self, depth: u8, size: usize) -> Result<(), Malformed> {
        lock(&self.output).serving.enter(depth, size).then_some(()).ok_or(Malformed)
    }

    pub(super) fn is_serving(&self) -> bool {
        !lock(&self.output).serving.is_empty()
    }

    /// Keeps `request` for later if its caller is behind with reading, or else returns it.
    pub(crate) fn park_if_backlogged(&self, request: Request) -> Option<Request> {
        let mut output = lock(&self.output);
        if !output.is_backlogged() {
            return Some(request);
        }
        output.parked.push(request);
        None
    }

    /// Answers a call that was [admitted](Self::admit).
    pub(crate) fn answer_call(&self, call: Head, size: usize, result: Result<Payload>) {
        let (head, payload) = answer_frame(call.id, result);
        let mut output = lock(&self.output);
        output.serving.leave(call.depth, size);
        let more_to_come = !output.serving.is_empty();
        self.put(output, head, "", &payload, more_to_come);
    }

    pub(crate) fn answer(&self, id: u64, result: Result<Payload>) {
        let (head, payload) = answer_frame(id, result);
        self.put(lock(&self.output), head, "", &payload, false);
    }

    /// Sends a frame that gets no answer.
    pub(crate) fn tell(&self, kind: Kind, payload: &Payload) {
        self.put(lock(&self.output), Head::new(kind, 0), "", payload, false);
    }

    /// Tells the caller of `id` that its pages have a place.
    pub(crate) fn ask_for_pages(&self, id: u64) {
        self.put(lock(&self.output), Head::new(Kind::Ready, id), "", &Payload::default(), false);
    }

    /// Sends the pages that are lent for the call `id`, or says that they were withdrawn.
    pub(crate) fn send_pages(&self, id: u64) {
        let pages = self.loans.get(id, Direction::Send);
        self.queue(lock(&self.output), false, |outbox| match pages {
            Some(pages) => outbox.lend(pages),
            None => outbox.copy(&frame::piece_head(id, 0)),
        });
    }

    fn put(
        &self,
        output: MutexGuard<'_, Output>,
        head: Head,
        name: &str,
        payload: &Payload,
        more_to_come: bool,
    ) {
        self.queue(output, more_to_come, |to| frame::encode(head, name.as_bytes(), payload, to));
    }

    /// If more frames may follow and the I/O thread is awake, it writes them in one go.
    fn queue(
        &self,
        mut output: MutexGuard<'_, Output>,
        more_to_come: bool,
        add: impl FnOnce(&mut Outbox),
    ) {
        if output.broken {
            return;
        }
        self.unflushed.store(true, SeqCst);
        add(&mut output.outbox);
        output.deferred = output.deferred || (more_to_come && self.mailbox.defer_flush(self.id));
        if !output.deferred {
            drop(output);
            let output = self.write();
            if !output.parked.is_empty() && !output.is_backlogged() {
                self.mailbox.demand_flush(self.id);
            }
        }
    }

    /// Writes what the socket takes, and returns the parked calls that may now run.
    pub(super) fn flush(&self) -> Vec<Request> {
        if !self.unflushed.load(SeqCst) {
            return Vec::new();
        }
        let mut output = self.write();
        if output.is_backlogged() { Vec::new() } else { mem::take(&mut output.parked) }
    }

    pub(super) fn is_flushed(&self) -> bool {
        lock(&self.output).unsent() == 0
    }

    fn write(&self) -> MutexGuard<'_, Output> {
        let mut wire = lock(&self.wire);
        let mut output = lock(&self.output);
        output.deferred = false;
        if let Wire { stream: Some(stream), outbox } = &mut *wire {
            outbox.append(&mut output.outbox);
            output.on_wire = outbox.len();
            drop(output);
            let written = outbox.write_to(stream);
            output = lock(&self.output);
            output.on_wire = outbox.len();
            match written {
                Ok(true) => self.mailbox.demand_flush(self.id),
                Ok(false) => {}
                // The reader reports the failure, once it has read what came before it.
                Err(_) => output.cut(&mut wire),
            }
        }
        self.unflushed.store(output.unsent() > 0 || !output.parked.is_empty(), SeqCst);
        output
    }

    /// The handshake is over: frames may flow.
    pub(super) fn open(&self, stream: Arc<Stream>) {
        let mut wire = lock(&self.wire);
        wire.stream = (!lock(&self.output).broken).then_some(stream);
    }

    /// Ends the connection, and every call on it.
    pub(crate) fn fail(&self, error: Error) {
        let (error, _) = self.failure.get_or_init(|| (error, self.mailbox.clock.now()));
        let (mut wire, mut output) = (lock(&self.wire), lock(&self.output));
        output.cut(&mut wire);
        let parked = mem::take(&mut output.parked);
        drop((output, wire));
        drop(parked);
        self.loans.cut_short();

        let pending = mem::take(&mut lock(&self.calls).pending);
        self.room.notify_all();
        for slot in pending.into_values().filter_map(|call| call.slot) {
            slot.fill(Err(error.clone().with_call(&*slot.method, None)));
        }
    }

    /// The error with which the channel has failed, if it has.
    pub(crate) fn check(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |(error, _)| Err(error.clone()))
    }

    pub(crate) fn failed_at(&self) -> Option<Moment> {
        self.failure.get().map(|&(_, moment)| moment)
    }

    /// An error about the peer. `describe` gets its name, host and process id.
    pub(crate) fn blame(&self, kind: ErrorKind, describe: impl Fn(String) -> String) -> Error {
        match self.peer.get() {
            Some(peer) => peer.blame(kind, describe(peer.to_string())),
            None => Error::new(kind, describe("an unnamed member".into())),
        }
    }

    pub(super) fn lost(&self, cause: io::Error) -> Error {
        self.lost_at(None, cause)
    }

    /// For a failure to connect to the address that was `dialled`.
    pub(super) fn lost_at(&self, dialled: Option<std::net::SocketAddr>, cause: io::Error) -> Error {
        let at = dialled.map(|address| format!(" (dialling {address})")).unwrap_or_default();
        let has_ended = is_hangup(&cause) || cause.kind() == io::ErrorKind::ConnectionRefused;
        let cause = match cause.downcast::<Error>() {
            _ if has_ended => "its process ended or shut RPC down".into(),
            Ok(refusal) => {
                let describe =
                    |peer| format!("cannot connect to {peer}: {}{at}", refusal.message());
                return self.blame(refusal.kind(), describe);
            }
            Err(cause) if is_exhaustion(&cause) => return Error::io("open a connection", cause),
            Err(cause) => format!("it cannot be reached: {cause}"),
        };
        self.blame(ErrorKind::PeerLost, |peer| format!("lost {peer}: {cause}{at}"))
    }

    fn too_slow(&self, slot: &Slot, how: &str, timeout: Duration) -> Error {
        let method = &slot.method;
        self.blame(ErrorKind::Timeout, |peer| format!("{peer} {how} {method} within {timeout:?}"))
    }
}

fn answer_frame(id: u64, result: Result<Payload>) -> (Head, Payload) {
    match result {
        Ok(payload) => (Head::new(Kind::Result, id), payload),
        Err(error) => match Payload::encode(&error) {
            Ok(payload) => (Head::new(Kind::Failure, id), payload),
            Err(too_long) => answer_frame(id, Err(too_long)),
        },
    }
}
