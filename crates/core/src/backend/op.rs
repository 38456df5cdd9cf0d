use std::ops::Range;

use super::RawBuf;
use crate::{OpKind, ReduceOp};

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
    /// in broadcast and reduce, sometimes in all-reduce) or does not overlap it. It is empty in a
    /// send, and must be left alone in gather and reduce but at the root.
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
    /// The rows of an all-gather along an inner axis, otherwise 1. The group rearranges the
    /// result, so to a backend this is only one more thing that the ranks must agree on.
    pub rows: usize,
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
        }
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
