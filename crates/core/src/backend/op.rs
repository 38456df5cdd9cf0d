use std::ops::Range;
use std::ptr::NonNull;

use super::{RawBuf, Signature};
use crate::{Call, Envelope, OpKind, ReduceOp};

/// Where a receive says which message it got.
#[derive(Clone, Copy, Debug)]
pub struct EnvelopeSlot(pub NonNull<Envelope>);

// SAFETY: plain data; every use of the pointer is unsafe and makes its own argument.
unsafe impl Send for EnvelopeSlot {}
// SAFETY: as for `Send`.
unsafe impl Sync for EnvelopeSlot {}

/// One operation, as a [`Communicator`](super::Communicator) gets it.
///
/// [`Call`](crate::Call) says what each kind does. Before a backend sees an op, its lengths,
/// counts, root, dtype and device have been checked against each other and the group's size.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Op<'a> {
    /// What to do.
    pub kind: OpKind,
    /// What is read. It is empty in a receive, and meaningless in a scatter but at the root.
    pub input: RawBuf,
    /// What is written; it has `input`'s dtype, device and stream. It either is `input` (always
    /// in broadcast and reduce, sometimes in all-reduce) or does not overlap it, unless the op is
    /// [`in_place`](Self::in_place). It is empty in a send,
    /// and must be left alone in gather and reduce but at the root.
    pub output: RawBuf,
    /// How to combine elements, in the kinds that do.
    pub reduce: Option<ReduceOp>,
    /// The root, or the other rank of a send or receive, which is never this one.
    pub peer: usize,
    /// The tag of a send or receive.
    pub tag: u32,
    /// The length of each rank's part of `input`, in an uneven reduce-scatter or all-to-all.
    pub input_counts: Option<&'a [usize]>,
    /// The length of each rank's part of `output`, in an uneven all-gather or all-to-all.
    pub output_counts: Option<&'a [usize]>,
    /// To a backend, only one more thing that the ranks must agree on. It is usually 1, and holds
    /// the rows of an all-gather along an inner axis, a checksum of the lengths of buffers that
    /// are reduced as one, or a description of collectives that this rank has refused.
    pub rows: usize,
    /// Set in a receive that takes a message of up to `output`'s length. Only a backend with
    /// [`Progress`](super::Progress) gets one.
    pub envelope: Option<EnvelopeSlot>,
    /// Whether such a receive takes a message from any rank, so that `peer` means nothing.
    pub any_peer: bool,
    /// Set in a collective whose only purpose is to compare a call on a device. [`Signature::of`]
    /// then gives that call's.
    pub stands_for: Option<&'a Signature>,
    /// Whether an even all-gather's input is this rank's part of its output, or an even
    /// reduce-scatter's output this rank's part of its input.
    pub in_place: bool,
    /// To a backend, only one more thing that the ranks of a collective must agree on. It is 0 for
    /// a call with no [label](crate::Call::label).
    pub label: u64,
}

impl Op<'_> {
    /// An op with no reduction, peer, tag or counts.
    #[inline]
    pub const fn new(kind: OpKind, input: RawBuf, output: RawBuf) -> Self {
        Self {
            kind,
            input,
            output,
            reduce: None,
            peer: 0,
            tag: 0,
            input_counts: None,
            output_counts: None,
            rows: 1,
            envelope: None,
            any_peer: false,
            stands_for: None,
            in_place: false,
            label: 0,
        }
    }

    /// A barrier that matches only ranks which have refused `count` collectives too, the first of
    /// them of this `kind`.
    pub(crate) fn refusal(kind: OpKind, count: u32) -> Op<'static> {
        let detail = u64::from(count) << 8 | kind as u64;
        Op { rows: 1 + detail as usize, ..Call::barrier().0 }
    }

    /// Whether this is a barrier that only tells the other ranks of a refusal, and so need not hold
    /// any of them back. Nobody waits for it, so its rank may leave the group in the middle.
    #[inline]
    pub fn is_refusal_notice(&self) -> bool {
        self.kind == OpKind::Barrier && (2..=256).contains(&self.rows)
    }

    /// The elements of `input` meant for each of `size` ranks, in rank order.
    pub fn input_parts(&self, size: usize) -> impl Iterator<Item = Range<usize>> + Clone {
        parts(self.input_counts, self.input.count, size)
    }

    /// The elements of `output` that come from each of `size` ranks, in rank order.
    pub fn output_parts(&self, size: usize) -> impl Iterator<Item = Range<usize>> + Clone {
        parts(self.output_counts, self.output.count, size)
    }
}

#[inline]
fn parts(
    counts: Option<&[usize]>,
    total: usize,
    size: usize,
) -> impl Iterator<Item = Range<usize>> + Clone {
    let even = total / size;
    (0..size).scan(0, move |end, rank| {
        let start = *end;
        *end += counts.map_or(even, |counts| counts[rank]);
        Some(start..*end)
    })
}
