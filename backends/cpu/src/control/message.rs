//! What ranks tell each other on control links: a little-endian `u32` length, then postcard.

use std::net::SocketAddr;

use dist_core::backend::Signature;
use dist_core::{Error, Process};
use serde::{Deserialize, Serialize};

use super::statuses::Digest;
use crate::members::GroupId;

/// Room for the roster of the largest world.
const LONGEST_FRAME: usize = 256 << 20;

/// What every rank knows of each of the others.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Member {
    pub(crate) process: Process,
    pub(crate) address: SocketAddr,
    /// Peers with the same number share memory.
    pub(crate) host: usize,
    /// The name of its local sockets.
    pub(crate) local_name: String,
}

/// Where a rank stands in a group's collectives.
#[derive(Clone, Debug)]
pub(crate) struct Status {
    /// The last one that it began; its sequence is 0 if there is none.
    pub(crate) call: Signature,
    /// The first one that it has not completed. Forming the group is number 0.
    pub(crate) next: u64,
    /// A call that it is in, perhaps in another group.
    pub(crate) pending: Option<String>,
}

/// A rank's leaving a group that has not failed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Departure {
    pub(crate) peer: usize,
    /// As in [`Status`].
    pub(crate) call: Option<Signature>,
    pub(crate) next: u64,
    /// Its calls on a device, if the group has one.
    pub(crate) device_calls: Option<Vec<(usize, u64)>>,
    /// The failure in another group that made it leave.
    pub(crate) cause: Option<Error>,
}

impl Departure {
    /// Whether members need it who do not ask: to pass the blame on, or for a call on a device.
    pub(super) fn is_news(&self) -> bool {
        self.cause.is_some() || self.device_calls.is_some()
    }
}

/// What `witness` has found out about `peer`, which is beyond any one group.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Loss {
    pub(crate) peer: usize,
    pub(crate) witness: usize,
    pub(crate) kind: LossKind,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum LossKind {
    Died,
    Unreachable(String),
    /// Both live, but what was on its way between them is lost.
    Reset,
    /// It is out of descriptors.
    Exhausted(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Message {
    /// From a peer to its children in a binomial tree.
    Roster(Vec<Member>),
    /// Asks for a [`Pong`](Self::Pong), which shows that the receiver lives.
    Ping,
    Pong,
    /// Only the higher of two peers dials their stream, so the lower one asks.
    Dial,
    /// Read the sender's stream: up to a `Left` frame, or from now on if it is `closing`.
    Drain {
        closing: bool,
    },
    /// Say when you leave `group` or it fails. One that is still forming has a `parent`.
    Watch {
        group: GroupId,
        parent: Option<GroupId>,
    },
    /// Passed on within the group, if it is the first that [is news](Departure::is_news).
    Left {
        group: GroupId,
        departure: Departure,
    },
    /// Passed on within the group.
    Failed {
        group: GroupId,
        error: Error,
    },
    /// What the sender knows in an inquiry. The first makes the receiver take part.
    Statuses {
        group: GroupId,
        digest: Digest,
    },
    /// Passed on to the whole world.
    Lost(Vec<Loss>),
    /// The last on a link. The sender has written all that it will, on a stream if it has one.
    Goodbye {
        has_stream: bool,
    },
}

impl Message {
    pub(crate) fn to_frame(&self) -> Vec<u8> {
        let body = postcard::to_stdvec(self).expect("messages hold only plain data");
        [&(body.len() as u32).to_le_bytes()[..], &body].concat()
    }

    /// The first message in `bytes` and its frame's length, or `None` if it is not all there.
    pub(crate) fn from_frame(bytes: &[u8]) -> Result<Option<(Self, usize)>, &'static str> {
        let Some((length, rest)) = bytes.split_first_chunk() else { return Ok(None) };
        let length = u32::from_le_bytes(*length) as usize;
        if length > LONGEST_FRAME {
            return Err("a frame is too long");
        }
        let Some(body) = rest.get(..length) else { return Ok(None) };
        let message = postcard::from_bytes(body).map_err(|_| "a frame makes no sense")?;
        Ok(Some((message, 4 + length)))
    }
}
