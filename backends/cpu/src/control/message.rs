//! What ranks tell each other on control links: a little-endian `u32` length, then postcard.

use std::net::SocketAddr;

use dist_core::backend::Signature;
use dist_core::{Error, Process};
use serde::{Deserialize, Serialize};

use crate::net::Lane;

/// Room for the roster of the largest group.
const LONGEST_FRAME: usize = 256 << 20;

/// What every rank knows of each member.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Member {
    pub(crate) process: Process,
    pub(crate) address: SocketAddr,
    /// Ranks with the same number share memory. Numbers count up in order of first appearance.
    pub(crate) host: usize,
    pub(crate) mailbox: String,
    /// Whether the group has more ranks than cores on its machine.
    pub(crate) crowded: bool,
}

/// Where a rank stands in the group's collectives.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Status {
    /// The last one that it began; its sequence is 0 if there is none.
    pub(crate) call: Signature,
    pub(crate) completed: u64,
    /// A call that it is in, perhaps in another group.
    pub(crate) pending: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Departure {
    pub(crate) rank: usize,
    pub(crate) completed: u64,
    /// Its calls on a device.
    pub(crate) device_calls: Vec<(usize, u64)>,
    /// The failure that made it leave, perhaps in another group.
    pub(crate) cause: Option<Error>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Message {
    /// From a rank to its children in a binomial tree.
    Roster(Vec<Member>),
    /// The sender has the roster.
    Ready,
    /// Only the higher of two ranks dials data sockets, so the lower one asks.
    Dial(Lane),
    /// Flooded. The first one makes every rank send its own, and again whenever that changes.
    Status { rank: usize, version: u64, status: Status },
    /// Flooded.
    Failed(Error),
    /// Flooded if no rank is known to have left sooner.
    Left(Departure),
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
