//! What the ranks of a collective must agree on, and the words for when they do not.

use std::fmt::{self, Write};

use serde::{Deserialize, Serialize};

use super::Op;
use crate::{DType, Error, ErrorKind, Label, OpKind, ReduceOp};

/// A call without its buffers. In a collective it is the same on every rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Signature([u64; 3]);

const UNEVEN: u64 = 1 << 20;
/// Two bits say what kind of label there is, and its number is the upper half of the last word.
const LABEL_SHIFT: u32 = 21;
const ANY_PEER: u64 = u32::MAX as u64;
const SEQUENCE_SHIFT: u32 = 23;

impl Signature {
    /// The signature of `op` as its group's collective number `sequence` (0 for send and receive).
    #[inline(always)]
    pub fn of(op: &Op<'_>, sequence: u64) -> Self {
        if let Some(&Self([head, count, detail])) = op.stands_for {
            let head = head & ((1 << SEQUENCE_SHIFT) - 1) | sequence << SEQUENCE_SHIFT;
            return Self([head, count, detail]);
        }
        let (count, detail) = match (op.kind, op.input_counts.or(op.output_counts)) {
            // These counts differ from rank to rank, so backends compare them pair by pair.
            (OpKind::AllToAll, Some(_)) => (0, 0),
            (_, Some(counts)) => {
                (op.input.count.max(op.output.count), fingerprint(counts.iter().copied()))
            }
            (OpKind::Send | OpKind::Recv, _) => {
                let peer = if op.any_peer { ANY_PEER } else { op.peer as u64 };
                (op.input.count | op.output.count, peer << 32 | u64::from(op.tag))
            }
            (OpKind::AllGather, _) => (op.input.count, op.rows as u64),
            (OpKind::Barrier | OpKind::AllReduce, _) => (op.input.count, op.rows as u64 - 1),
            (OpKind::Scatter, _) => (op.output.count, op.peer as u64),
            _ => (op.input.count, op.peer as u64),
        };
        let uneven = op.input_counts.is_some() || op.output_counts.is_some();
        let head = op.kind as u64
            | (op.input.dtype as u64) << 8
            | op.reduce.map_or(0, |reduce| reduce as u64) << 16
            | if uneven { UNEVEN } else { 0 }
            | (op.label >> 32 & 3) << LABEL_SHIFT
            | sequence << SEQUENCE_SHIFT;
        let detail = if op.label == 0 { detail } else { op.label << 32 | u64::from(detail as u32) };
        Self([head, count as u64, detail])
    }

    /// The same call with no label, and its label.
    fn split_label(self) -> Option<(Self, Label)> {
        let [head, count, detail] = self.0;
        let kind = Some(head >> LABEL_SHIFT & 3).filter(|&kind| kind != 0)?;
        let rest = Self([head ^ kind << LABEL_SHIFT, count, u64::from(detail as u32)]);
        Some((rest, Label(kind << 32 | detail >> 32)))
    }

    /// The form that travels with messages.
    #[inline]
    pub const fn to_words(self) -> [u64; 3] {
        self.0
    }

    /// The inverse of [`to_words`](Self::to_words). Any words are safe to compare and print.
    #[inline]
    pub const fn from_words(words: [u64; 3]) -> Self {
        Self(words)
    }

    /// The collective's number in its group.
    #[inline]
    pub const fn sequence(self) -> u64 {
        self.0[0] >> SEQUENCE_SHIFT
    }

    /// The tag of a send or receive.
    #[inline]
    pub const fn tag(self) -> u32 {
        self.0[2] as u32
    }

    /// The other end of a send or receive, unless it may be any.
    pub(crate) fn peer(self) -> Option<usize> {
        Some(self.0[2] >> 32).filter(|&peer| peer != ANY_PEER).map(|peer| peer as usize)
    }

    /// What the call does, if the words make sense.
    pub fn kind(self) -> Option<OpKind> {
        OpKind::from_code(self.0[0] as u8)
    }

    /// Whether the call is of this `kind`.
    #[inline]
    pub const fn is(self, kind: OpKind) -> bool {
        self.0[0] as u8 == kind as u8
    }

    /// The type of its elements, if the words make sense.
    #[inline]
    pub fn dtype(self) -> Option<DType> {
        DType::from_code((self.0[0] >> 8) as u8)
    }

    /// The [`disagreement`] between `calls`, each with its global rank. Where no side is smaller,
    /// it blames a rank whose call was refused and so cannot have been right.
    pub fn compare(calls: impl IntoIterator<Item = (usize, Self)>) -> Option<Error> {
        let calls = Vec::from_iter(calls);
        let error = disagreement("call", calls.iter().copied())?;
        let (refused, made): (Vec<_>, Vec<_>) =
            calls.into_iter().partition(|(_, call)| call.refused().is_some());
        let culprit = refused.first().filter(|_| error.peer().is_none() && !made.is_empty());
        Some(culprit.into_iter().fold(error, |error, &(rank, _)| error.with_peer(rank)))
    }

    /// The kind of collective that was refused, if this stands in for one.
    fn refused(self) -> Option<OpKind> {
        OpKind::from_code(self.0[2] as u8).filter(|_| self.kind() == Some(OpKind::Barrier))
    }

    pub(crate) fn count(self) -> u64 {
        self.0[1]
    }
}

/// A checksum of `numbers` and their order.
pub fn fingerprint(numbers: impl IntoIterator<Item = usize>) -> u64 {
    numbers.into_iter().fold(0x243f_6a88_85a3_08d3, |hash, count| {
        let mixed = (hash ^ count as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        mixed ^ mixed >> 29
    })
}

impl fmt::Display for Signature {
    /// Such as `all_reduce #41 (f32, sum, count 1024)`.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some((call, label)) = self.split_label() {
            return write!(f, "{call} with {label}");
        }
        let [head, count, detail] = self.0;
        let (Some(kind), Some(dtype)) = (self.kind(), self.dtype()) else {
            return f.write_str("an unknown call");
        };
        if let Some(refused) = self.refused() {
            write!(f, "{refused} #{}, refused for its arguments", self.sequence())?;
            return match (detail >> 8) as u32 {
                all @ 2.. => write!(f, " like the next {}", all - 1),
                _ => Ok(()),
            };
        }
        write!(f, "{kind}")?;
        if kind.is_collective() {
            write!(f, " #{}", self.sequence())?;
        }
        if kind == OpKind::Barrier {
            return Ok(());
        }
        write!(f, " ({dtype}")?;
        if let Some(reduce) = ReduceOp::from_code((head >> 16) as u8 & 0xf) {
            write!(f, ", {reduce}")?;
        }
        let (peer, tag) = (detail >> 32, detail as u32);
        match kind {
            OpKind::AllToAll if head & UNEVEN != 0 => write!(f, ", uneven counts)"),
            _ if head & UNEVEN != 0 => {
                write!(f, ", uneven counts with total {count} and checksum {detail:x})")
            }
            OpKind::Send => write!(f, ", count {count}, to group rank {peer}, tag {tag})"),
            OpKind::Recv if peer == ANY_PEER => {
                write!(f, ", count {count}, from any rank, tag {tag})")
            }
            OpKind::AllReduce if detail != 0 => {
                write!(f, ", count {count} in buffers whose lengths have checksum {detail:x})")
            }
            OpKind::Recv => write!(f, ", count {count}, from group rank {peer}, tag {tag})"),
            OpKind::AllGather if detail != 1 => write!(f, ", count {count}, {detail} rows)"),
            _ if kind.has_root() => write!(f, ", count {count}, root {detail})"),
            _ => write!(f, ", count {count})"),
        }
    }
}

/// Names ranks compactly: `rank 2`, or `ranks 0-3, 7`. A long list is cut short.
pub fn name_ranks(ranks: impl IntoIterator<Item = usize>) -> String {
    const MOST_RUNS: usize = 32;
    let mut ranks: Vec<usize> = ranks.into_iter().collect();
    ranks.sort_unstable();
    let mut text = String::from(if ranks.len() == 1 { "rank" } else { "ranks" });
    for (index, run) in ranks.chunk_by(|a, b| b - a == 1).enumerate() {
        let comma = if index == 0 { "" } else { "," };
        let _ = match run {
            _ if index == MOST_RUNS => return format!("{text}, ... ({} in all)", ranks.len()),
            [first, .., last] => write!(text, "{comma} {first}-{last}"),
            _ => write!(text, "{comma} {}", run[0]),
        };
    }
    text
}

/// The error for ranks that should all have the same `what` but do not, or `None` if they do.
///
/// `values` pairs global ranks with what each has. The error lists them all, the rarest first,
/// and blames a rank if its value is rarer than any other.
pub fn disagreement<T: PartialEq + fmt::Display>(
    what: &str,
    values: impl IntoIterator<Item = (usize, T)>,
) -> Option<Error> {
    const MOST_SHOWN: usize = 16;
    let mut camps: Vec<(T, Vec<usize>)> = Vec::new();
    for (rank, value) in values {
        match camps.iter_mut().find(|(theirs, _)| *theirs == value) {
            Some((_, ranks)) => ranks.push(rank),
            None => camps.push((value, vec![rank])),
        }
    }
    camps.sort_by_key(|(_, ranks)| ranks.len());
    let [(_, rarest), (_, next), ..] = camps.as_slice() else { return None };
    let culprit = (rarest.len() < next.len()).then(|| rarest[0]);
    let mut message = match culprit {
        Some(_) => format!("mismatch: the {what} differs on {}", name_ranks(rarest.clone())),
        None => format!("mismatch: the {what} differs between ranks"),
    };
    for (value, ranks) in camps.iter().take(MOST_SHOWN) {
        let _ = write!(message, "\n  {}: {value}", name_ranks(ranks.clone()));
    }
    if camps.len() > MOST_SHOWN {
        let _ = write!(message, "\n  and {} more", camps.len() - MOST_SHOWN);
    }
    let error = Error::new(ErrorKind::Mismatch, message);
    Some(culprit.into_iter().fold(error, Error::with_peer))
}
