//! Sends and receives.
//!
//! MPI's tags are too narrow for ours, and it checks neither type nor length. So each message
//! starts with a packet, which holds a short one whole. A long one follows in chunks, under a data
//! tag: an MPI tag that is its alone until the last chunk has been matched.

use std::collections::{HashMap, VecDeque};
use std::ffi::c_int;
use std::sync::Mutex;

use dist_core::backend::Op;
use dist_core::fork::lock;
use dist_core::{Error, ErrorKind, OpKind, Result};
use mpi::ffi;

use crate::control::{ControlChannel, Envelope, MOST_INLINE, Packet};
use crate::group::{Deadline, GroupState};
use crate::pending::Pending;

/// Every MPI has tags up to this one.
const LAST_TAG: c_int = 32767;
/// Chunks in flight for each message, so that copying one overlaps with moving another.
const WINDOW: usize = 2;

/// What a communicator remembers from one message to the next.
#[derive(Debug, Default)]
pub(crate) struct MessageState {
    tags_made: c_int,
    free_tags: Vec<c_int>,
    sent: HashMap<usize, u64>,
    received: HashMap<usize, u64>,
}

impl MessageState {
    pub(crate) fn received_from(&self, rank: usize) -> u64 {
        self.received.get(&rank).copied().unwrap_or(0)
    }

    fn take_tag(&mut self) -> Result<c_int> {
        if let Some(data_tag) = self.free_tags.pop() {
            return Ok(data_tag);
        }
        if self.tags_made == LAST_TAG {
            let message = format!("more than {LAST_TAG} long sends at once; use smaller batches");
            return Err(Error::new(ErrorKind::LimitExceeded, message));
        }
        self.tags_made += 1;
        Ok(self.tags_made)
    }
}

struct Transfer<'a> {
    group: &'a GroupState,
    state: &'a Mutex<MessageState>,
    op: &'a Op<'a>,
    /// False in a receive that no message has come for yet.
    begun: bool,
    packet: Pending<Vec<u8>>,
    data_tag: Option<c_int>,
    /// How many bytes have been handed to MPI, or asked of it.
    started: usize,
    /// Chunks in flight, and the offset of each.
    window: VecDeque<(usize, Pending<Vec<u8>>)>,
}

/// # Safety
/// `ops` are sends and receives whose buffers are valid, on the host, and not in use elsewhere.
pub(crate) unsafe fn run(
    group: &GroupState,
    state: &Mutex<MessageState>,
    ops: &[Op<'_>],
    deadline: &mut Deadline,
) -> Result<()> {
    let (packet, window) = (Pending::default, VecDeque::new);
    let transfer = |op| Transfer {
        group,
        state,
        op,
        begun: false,
        packet: packet(),
        data_tag: None,
        started: 0,
        window: window(),
    };
    let mut transfers: Vec<_> = ops.iter().map(transfer).collect();
    while !transfers.is_empty() {
        let moved = group.wait(deadline, |_| {
            // One lock for all, so that receives with one tag take their messages in order.
            let mut control = group.poll_control()?;
            transfers.iter_mut().try_for_each(|transfer| transfer.begin(&mut control))?;
            drop(control);
            let mut moved = false;
            for transfer in &mut transfers {
                moved |= transfer.advance()?;
            }
            transfers.retain(|transfer| !transfer.is_done());
            Ok(moved || transfers.is_empty())
        })?;
        if !moved {
            return Err(transfers[0].timed_out(deadline));
        }
    }
    Ok(())
}

impl Transfer<'_> {
    fn is_send(&self) -> bool {
        self.op.kind == OpKind::Send
    }

    fn len(&self) -> usize {
        self.op.input.bytes() | self.op.output.bytes()
    }

    fn input(&self) -> &[u8] {
        // SAFETY: `run`'s caller vouches for the buffer.
        unsafe { std::slice::from_raw_parts(self.op.input.ptr, self.op.input.bytes()) }
    }

    fn output(&mut self) -> &mut [u8] {
        // SAFETY: `run`'s caller vouches for the buffer, and only this transfer writes it.
        unsafe { std::slice::from_raw_parts_mut(self.op.output.ptr, self.op.output.bytes()) }
    }

    fn is_done(&self) -> bool {
        self.begun && self.data_tag.is_none() && self.packet.is_idle()
    }

    /// Sends or takes the packet if that is still to do, and fails if the peer has left too soon.
    fn begin(&mut self, control: &mut ControlChannel) -> Result<()> {
        let Op { peer, tag, input, .. } = *self.op;
        let mut state = lock(self.state);
        if !self.begun && self.is_send() {
            *state.sent.entry(peer).or_default() += 1;
            self.data_tag = (self.len() > MOST_INLINE).then(|| state.take_tag()).transpose()?;
            let envelope =
                Envelope { tag, dtype: input.dtype, count: input.count, data_tag: self.data_tag };
            let payload = if self.data_tag.is_none() { self.input() } else { &[] };
            self.packet = Packet::Message(envelope).send(payload, self.group.comm, peer)?;
            self.begun = true;
        } else if !self.begun
            && let Some((envelope, payload)) = control.take(peer, tag)
        {
            self.check(&envelope)?;
            *state.received.entry(peer).or_default() += 1;
            self.output()[..payload.len()].copy_from_slice(&payload);
            (self.data_tag, self.begun) = (envelope.data_tag, true);
        }
        let Some(departure) = control.left.get(&peer) else { return Ok(()) };
        let unread = self.is_send() && Some(&departure.received) < state.sent.get(&peer);
        if unread || !self.begun { Err(self.group.lost(peer, departure)) } else { Ok(()) }
    }

    fn check(&self, sent: &Envelope) -> Result<()> {
        let Op { peer, tag, output, .. } = *self.op;
        if (sent.dtype, sent.count) == (output.dtype, output.count) {
            return Ok(());
        }
        let (from, to) = (self.group.members[peer], self.group.members[self.group.rank]);
        let message = format!(
            "mismatch: rank {from} sent {} elements of {} with tag {tag}, but rank {to} expects {} \
             of {}",
            sent.count, sent.dtype, output.count, output.dtype
        );
        Err(Error::new(ErrorKind::Mismatch, message))
    }

    /// Retires a finished chunk and starts others. Says whether one finished.
    fn advance(&mut self) -> Result<bool> {
        self.packet.is_done()?;
        let Some(data_tag) = self.data_tag else { return Ok(false) };
        let mut spare = None;
        if self.window.front_mut().map_or(Ok(false), |(_, chunk)| chunk.is_done())?
            && let Some((offset, mut chunk)) = self.window.pop_front()
        {
            if !self.is_send() {
                let bytes = chunk.memory();
                self.output()[offset..][..bytes.len()].copy_from_slice(bytes);
            }
            spare = Some(chunk);
        }
        let moved = spare.is_some();
        while self.window.len() < WINDOW && self.started < self.len() {
            self.start_chunk(data_tag, spare.take().unwrap_or_default())?;
        }
        if self.window.is_empty() {
            self.data_tag = None;
            if self.is_send() {
                lock(self.state).free_tags.push(data_tag);
            }
        }
        Ok(moved)
    }

    fn start_chunk(&mut self, data_tag: c_int, mut chunk: Pending<Vec<u8>>) -> Result<()> {
        let (offset, len) = (self.started, self.group.chunk_bytes.min(self.len() - self.started));
        let (count, peer, comm) = (len as c_int, self.op.peer as c_int, self.group.comm.0);
        if self.is_send() {
            chunk.memory().clear();
            chunk.memory().extend_from_slice(&self.input()[offset..][..len]);
            // A synchronous send ends only once it is matched, which frees the data tag.
            // SAFETY: the bytes are the request's own.
            chunk.start("MPI_Issend", |bytes, request| unsafe {
                let ptr = bytes.as_ptr().cast();
                ffi::MPI_Issend(ptr, count, ffi::RSMPI_UINT8_T, peer, data_tag, comm, request)
            })?;
        } else {
            if chunk.memory().len() != len {
                *chunk.memory() = vec![0; len];
            }
            // SAFETY: the bytes are the request's own.
            chunk.start("MPI_Irecv", |bytes, request| unsafe {
                let ptr = bytes.as_mut_ptr().cast();
                ffi::MPI_Irecv(ptr, count, ffi::RSMPI_UINT8_T, peer, data_tag, comm, request)
            })?;
        }
        self.started += len;
        self.window.push_back((offset, chunk));
        Ok(())
    }

    fn timed_out(&self, deadline: &Deadline) -> Error {
        let (peer, tag, timeout) =
            (self.group.members[self.op.peer], self.op.tag, deadline.timeout);
        let (me, verb) =
            (self.group.members[self.group.rank], if self.is_send() { "take" } else { "send" });
        let message = format!(
            "rank {peer} did not {verb} the message with tag {tag} that rank {me} waited \
             {timeout:?} for"
        );
        Error::new(ErrorKind::Timeout, message).with_peer(peer)
    }
}
