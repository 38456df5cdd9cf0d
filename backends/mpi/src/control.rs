//! What the ranks of a group tell each other outside collectives.
//!
//! All packets travel under one MPI tag, so those of one sender arrive in order.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ffi::c_int;

use dist_core::{DType, Error, ErrorKind, Result};
use mpi::ffi;
use serde::{Deserialize, Serialize};

use crate::calls::Comm;
use crate::pending::Pending;

const PACKET_TAG: c_int = 0;
/// Under the usual eager limits, so that a packet arrives whole even if its sender stops.
const PACKET_BYTES: usize = 3584;
/// The most that a packet carries of a message, or of an error's text.
pub(crate) const MOST_INLINE: usize = 3072;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Packet {
    /// Followed by the message itself, unless that has a data tag.
    Message(Envelope),
    /// Sent to all by a rank whose deadline has passed.
    StatusRequest,
    Status {
        begun: u64,
    },
    Failed(Error),
    Left(Departure),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Envelope {
    pub(crate) tag: u32,
    pub(crate) dtype: DType,
    pub(crate) count: usize,
    /// The MPI tag under which a long message follows, in chunks.
    pub(crate) data_tag: Option<c_int>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Departure {
    /// How many collectives the leaver took part in.
    pub(crate) begun: u64,
    /// How many of the addressee's messages it received.
    pub(crate) received: u64,
    /// A failure in another group, which is probably why it left.
    pub(crate) cause: Option<Error>,
}

impl Packet {
    /// Starts sending this, and `payload` after it.
    pub(crate) fn send(&self, payload: &[u8], comm: Comm, to: usize) -> Result<Pending<Vec<u8>>> {
        let mut bytes = postcard::to_stdvec(self).map_err(garbled)?;
        bytes.extend_from_slice(payload);
        let mut pending = Pending::new(bytes);
        // SAFETY: the bytes are the request's own.
        pending.start("MPI_Isend", |bytes, request| unsafe {
            let (ptr, len) = (bytes.as_ptr().cast(), bytes.len() as c_int);
            ffi::MPI_Isend(ptr, len, ffi::RSMPI_UINT8_T, to as c_int, PACKET_TAG, comm.0, request)
        })?;
        Ok(pending)
    }
}

fn garbled(cause: postcard::Error) -> Error {
    let message = format!("a packet makes no sense ({cause}); do all ranks run the same dist?");
    Error::new(ErrorKind::Protocol, message)
}

/// `error`, cut down if it would not fit in a packet.
pub(crate) fn brief(error: &Error) -> Error {
    let text = error.to_string();
    if text.len() <= MOST_INLINE {
        return error.clone();
    }
    let start: String = text.chars().take(MOST_INLINE / 4).collect();
    error.peer().into_iter().fold(Error::new(error.kind(), start + "..."), Error::with_peer)
}

/// An envelope, and the bytes that came with it.
pub(crate) type Message = (Envelope, Vec<u8>);

#[derive(Debug)]
pub(crate) struct ControlChannel {
    pub(crate) comm: Comm,
    /// The group's size, less this rank.
    pub(crate) peers: usize,
    incoming: Pending<Vec<u8>>,
    outgoing: Vec<Pending<Vec<u8>>>,
    /// How many collectives this rank has begun.
    pub(crate) begun: u64,
    /// Messages that no receive has taken yet, by sender and tag.
    messages: HashMap<(usize, u32), VecDeque<Message>>,
    /// How many collectives each rank that answered `StatusRequest` had begun.
    pub(crate) statuses: BTreeMap<usize, u64>,
    pub(crate) left: BTreeMap<usize, Departure>,
    /// The first failure that a peer reported.
    pub(crate) reported: Option<Error>,
}

impl ControlChannel {
    pub(crate) fn open(comm: Comm, peers: usize) -> Result<Self> {
        let mut control = Self {
            comm,
            peers,
            incoming: Pending::new(vec![0; PACKET_BYTES]),
            outgoing: Vec::new(),
            begun: 0,
            messages: HashMap::new(),
            statuses: BTreeMap::new(),
            left: BTreeMap::new(),
            reported: None,
        };
        control.listen()?;
        Ok(control)
    }

    fn listen(&mut self) -> Result<()> {
        // SAFETY: the bytes are the request's own.
        self.incoming.start("MPI_Irecv", |bytes, request| unsafe {
            let (ptr, len, anyone) =
                (bytes.as_mut_ptr().cast(), bytes.len() as c_int, ffi::RSMPI_ANY_SOURCE);
            ffi::MPI_Irecv(ptr, len, ffi::RSMPI_UINT8_T, anyone, PACKET_TAG, self.comm.0, request)
        })
    }

    /// Sends `packet` with nobody waiting for it.
    pub(crate) fn post(&mut self, packet: &Packet, to: usize) -> Result<()> {
        self.outgoing.push(packet.send(&[], self.comm, to)?);
        Ok(())
    }

    /// Files every packet that has arrived.
    pub(crate) fn poll(&mut self) -> Result<()> {
        while let Some(status) = self.incoming.test()? {
            let from = status.MPI_SOURCE as usize;
            let (packet, rest) =
                postcard::take_from_bytes(self.incoming.memory()).map_err(garbled)?;
            match packet {
                Packet::Message(envelope) => {
                    let len = envelope.count.saturating_mul(envelope.dtype.size());
                    let payload = rest.get(..if envelope.data_tag.is_some() { 0 } else { len });
                    let payload = payload.ok_or(postcard::Error::DeserializeUnexpectedEnd);
                    let queue = self.messages.entry((from, envelope.tag)).or_default();
                    queue.push_back((envelope, payload.map_err(garbled)?.to_vec()));
                }
                Packet::StatusRequest => self.post(&Packet::Status { begun: self.begun }, from)?,
                Packet::Status { begun } => drop(self.statuses.insert(from, begun)),
                Packet::Failed(error) => drop(self.reported.get_or_insert(error)),
                Packet::Left(departure) => drop(self.left.insert(from, departure)),
            }
            self.listen()?;
        }
        Ok(())
    }

    /// Whether all that was posted has gone out.
    pub(crate) fn is_flushed(&mut self) -> Result<bool> {
        while self.outgoing.last_mut().map_or(Ok(false), Pending::is_done)? {
            self.outgoing.pop();
        }
        Ok(self.outgoing.is_empty())
    }

    /// The oldest message from `from` with `tag`.
    pub(crate) fn take(&mut self, from: usize, tag: u32) -> Option<Message> {
        let queue = self.messages.get_mut(&(from, tag))?;
        let message = queue.pop_front();
        if queue.is_empty() {
            self.messages.remove(&(from, tag));
        }
        message
    }
}

impl Drop for ControlChannel {
    fn drop(&mut self) {
        let _ = self.incoming.cancel();
    }
}
