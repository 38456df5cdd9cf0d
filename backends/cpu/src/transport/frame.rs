//! What travels on a stream: a header of five little-endian words, and then a payload.
//!
//! | word | 0 | 1 to 3 | 4 |
//! |---|---|---|---|
//! | holds | the group | as the kind says | the kind in the top byte, and a length |

use dist_core::OpKind;
use dist_core::backend::Signature;

use crate::members::GroupId;

pub(super) const HEADER: usize = 40;
/// A user's message that is longer waits for its receive, as does a collective's beyond a frame.
pub(super) const EAGER_BYTES: usize = 1 << 20;
/// The longest payload, and about what a socket's buffer holds. A longer message goes in pieces, so
/// that other frames get between them and a failed group has little left to copy.
pub(super) const FRAME_BYTES: usize = 4 << 20;
/// What a message counts as against a limit, beyond its payload.
pub(super) const OVERHEAD: usize = 128;
/// Under what the matcher keeps the messages of collectives. Users' tags are below it.
pub(super) const COLLECTIVE_TAG: u64 = 1 << 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// A whole message, with its call's signature.
    Eager = 1,
    /// The signature and length of a message whose payload waits. Both ends count these.
    Request,
    /// The receive for the request with this number is posted.
    Grant,
    /// The next piece of the granted request with this number.
    Data,
    /// The payload of a request that lacked only credit, whether granted or not.
    Push,
    /// This many bytes of eager messages have been received. It belongs to no group.
    Credit,
    /// The sender has left the group. The payload is its departure.
    Left,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Header {
    pub(super) kind: Kind,
    pub(super) group: GroupId,
    pub(super) words: [u64; 3],
    pub(super) len: usize,
}

impl Header {
    #[inline]
    pub(super) fn of_message(kind: Kind, group: GroupId, call: Signature, len: usize) -> Self {
        Self { kind, group, words: call.to_words(), len }
    }

    pub(super) fn numbered(kind: Kind, group: GroupId, number: u64, len: usize) -> Self {
        Self { kind, group, words: [number, 0, 0], len }
    }

    #[inline]
    pub(super) fn call(&self) -> Signature {
        Signature::from_words(self.words)
    }

    pub(super) fn number(&self) -> u64 {
        self.words[0]
    }

    #[inline]
    pub(super) fn tag(&self) -> u64 {
        if self.call().is(OpKind::Send) { self.call().tag().into() } else { COLLECTIVE_TAG }
    }

    #[inline]
    pub(super) fn payload_len(&self) -> usize {
        if self.kind == Kind::Request { 0 } else { self.len }
    }

    /// The credit that it takes. Collectives take none: no rank gets far ahead in those.
    #[inline]
    pub(super) fn charge(&self) -> usize {
        match self.kind {
            Kind::Eager if self.tag() != COLLECTIVE_TAG => self.len + OVERHEAD,
            Kind::Push => self.len + OVERHEAD,
            _ => 0,
        }
    }

    #[inline]
    pub(super) fn to_words(self) -> [u64; 5] {
        let [a, b, c] = self.words;
        [self.group, a, b, c, (self.kind as u64) << 56 | self.len as u64]
    }

    #[inline]
    pub(super) fn to_bytes(self) -> [u8; HEADER] {
        let mut bytes = [0; HEADER];
        bytes.copy_from_slice(self.to_words().map(u64::to_le_bytes).as_flattened());
        bytes
    }

    #[inline]
    pub(super) fn from_bytes(bytes: &[u8; HEADER]) -> Option<Self> {
        use Kind::*;
        let [group, a, b, c, last] =
            std::array::from_fn(|at| u64::from_le_bytes(bytes.as_chunks().0[at]));
        let kinds = [Eager, Request, Grant, Data, Push, Credit, Left];
        let kind = *kinds.get(usize::from((last >> 56) as u8).wrapping_sub(1))?;
        let header = Self { kind, group, words: [a, b, c], len: (last << 8 >> 8).try_into().ok()? };
        (header.payload_len() <= FRAME_BYTES).then_some(header)
    }
}
