//! Calls as values.
#![allow(unsafe_code)]

use crate::backend::{EnvelopeSlot, Op, RawBuf};
use crate::{Buf, BufMut, DType, Group, Label, OpKind, ReduceOp};

/// Which message a receive got, or a probe found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Envelope {
    /// The sender's rank in the group.
    pub from: usize,
    /// The number of elements.
    pub count: usize,
    /// Their type.
    pub dtype: DType,
}

impl Envelope {
    /// An envelope with these values.
    pub const fn new(from: usize, count: usize, dtype: DType) -> Self {
        Self { from, count, dtype }
    }
}

impl Default for Envelope {
    fn default() -> Self {
        Self::new(0, 0, DType::Bytes)
    }
}

/// An operation with its borrowed buffers, not yet run.
///
/// Hand it to [`Group::run`](crate::Group::run), to [`Group::batch`](crate::Group::batch) with
/// others, or to [`Scope::start`](crate::Scope::start) and [`Group::start`](crate::Group::start)
/// to let it run while you compute. Ranks are those of the group that runs it, and counts are in
/// elements. `n` below is the group's size.
#[derive(Debug)]
#[repr(transparent)]
#[must_use = "a call does nothing until a group runs it"]
pub struct Call<'a>(pub(crate) Op<'a>);

impl<'a> Call<'a> {
    #[inline]
    fn between<T: 'a>(
        kind: OpKind,
        input: impl Into<Buf<'a, T>>,
        output: impl Into<BufMut<'a, T>>,
    ) -> Op<'a> {
        Op::new(kind, input.into().0, output.into().0)
    }

    #[inline]
    fn in_place<T: 'a>(kind: OpKind, buffer: impl Into<BufMut<'a, T>>) -> Op<'a> {
        let raw = buffer.into().0;
        Op::new(kind, raw, raw)
    }

    /// Waits until every rank has made this call.
    #[inline]
    pub fn barrier() -> Self {
        let nothing = RawBuf::host(std::ptr::dangling_mut(), 0, DType::Bytes);
        Self(Op::new(OpKind::Barrier, nothing, nothing))
    }

    /// Replaces `buffer` on every rank with the reduction of all ranks' buffers.
    #[inline]
    pub fn all_reduce<T: 'a>(buffer: impl Into<BufMut<'a, T>>, op: ReduceOp) -> Self {
        Self(Op { reduce: Some(op), ..Self::in_place(OpKind::AllReduce, buffer) })
    }

    /// Writes the reduction of all ranks' `input` to `output`, of the same length.
    #[inline]
    pub fn all_reduce_into<T: 'a>(
        input: impl Into<Buf<'a, T>>,
        output: impl Into<BufMut<'a, T>>,
        op: ReduceOp,
    ) -> Self {
        Self(Op { reduce: Some(op), ..Self::between(OpKind::AllReduce, input, output) })
    }

    /// Replaces the root's `buffer` with the reduction of all. The others' stay as they are.
    #[inline]
    pub fn reduce<T: 'a>(buffer: impl Into<BufMut<'a, T>>, op: ReduceOp, root: usize) -> Self {
        Self(Op { reduce: Some(op), peer: root, ..Self::in_place(OpKind::Reduce, buffer) })
    }

    /// Replaces `buffer` on every rank with the root's.
    #[inline]
    pub fn broadcast<T: 'a>(buffer: impl Into<BufMut<'a, T>>, root: usize) -> Self {
        Self(Op { peer: root, ..Self::in_place(OpKind::Broadcast, buffer) })
    }

    /// Fills `output`, `n` times as long as `input`, with all ranks' inputs in rank order.
    #[inline]
    pub fn all_gather<T: 'a>(
        input: impl Into<Buf<'a, T>>,
        output: impl Into<BufMut<'a, T>>,
    ) -> Self {
        Self(Self::between(OpKind::AllGather, input, output))
    }

    /// All-gather in which rank `r`'s input is part `r` of the `n` equal parts of `buffer`.
    #[inline]
    pub fn all_gather_in_place<T: 'a>(buffer: impl Into<BufMut<'a, T>>) -> Self {
        Self(Op { in_place: true, ..Self::in_place(OpKind::AllGather, buffer) })
    }

    /// All-gather in which rank `r` gives `counts[r]` elements.
    #[inline]
    pub fn all_gather_uneven<T: 'a>(
        input: impl Into<Buf<'a, T>>,
        output: impl Into<BufMut<'a, T>>,
        counts: &'a [usize],
    ) -> Self {
        Self(Op { output_counts: Some(counts), ..Self::between(OpKind::AllGather, input, output) })
    }

    /// All-gather along an inner axis of a row-major tensor.
    ///
    /// `rows` is the product of the sizes of the axes before that axis: inputs of shape
    /// `[rows, k]` become an output of shape `[rows, n * k]`.
    #[inline]
    pub fn all_gather_inner<T: 'a>(
        input: impl Into<Buf<'a, T>>,
        output: impl Into<BufMut<'a, T>>,
        rows: usize,
    ) -> Self {
        Self(Op { rows, ..Self::between(OpKind::AllGather, input, output) })
    }

    /// Fills the root's `output`, `n` times as long as `input`, with all inputs in rank order.
    /// On other ranks `output` is not used and may be empty.
    #[inline]
    pub fn gather<T: 'a>(
        input: impl Into<Buf<'a, T>>,
        output: impl Into<BufMut<'a, T>>,
        root: usize,
    ) -> Self {
        Self(Op { peer: root, ..Self::between(OpKind::Gather, input, output) })
    }

    /// Gives rank `r` part `r` of the root's `input`, which is `n` times as long as `output`.
    /// On other ranks `input` is not used and may be empty.
    #[inline]
    pub fn scatter<T: 'a>(
        input: impl Into<Buf<'a, T>>,
        output: impl Into<BufMut<'a, T>>,
        root: usize,
    ) -> Self {
        Self(Op { peer: root, ..Self::between(OpKind::Scatter, input, output) })
    }

    /// Gives rank `r` the reduction of part `r` of every `input`, `n` times as long as `output`.
    #[inline]
    pub fn reduce_scatter<T: 'a>(
        input: impl Into<Buf<'a, T>>,
        output: impl Into<BufMut<'a, T>>,
        op: ReduceOp,
    ) -> Self {
        Self(Op { reduce: Some(op), ..Self::between(OpKind::ReduceScatter, input, output) })
    }

    /// Reduce-scatter in which rank `r`'s result replaces part `r` of the `n` equal parts of
    /// `buffer`. The other parts stay as they are.
    #[inline]
    pub fn reduce_scatter_in_place<T: 'a>(buffer: impl Into<BufMut<'a, T>>, op: ReduceOp) -> Self {
        Self(Op {
            in_place: true,
            reduce: Some(op),
            ..Self::in_place(OpKind::ReduceScatter, buffer)
        })
    }

    /// Reduce-scatter in which rank `r` gets `counts[r]` elements.
    #[inline]
    pub fn reduce_scatter_uneven<T: 'a>(
        input: impl Into<Buf<'a, T>>,
        output: impl Into<BufMut<'a, T>>,
        counts: &'a [usize],
        op: ReduceOp,
    ) -> Self {
        Self(Op { input_counts: Some(counts), ..Self::reduce_scatter(input, output, op).0 })
    }

    /// Cuts `input` into `n` equal parts and sends part `r` to rank `r`. `output`, of the same
    /// length, gets the parts that arrive, in rank order.
    #[inline]
    pub fn all_to_all<T: 'a>(
        input: impl Into<Buf<'a, T>>,
        output: impl Into<BufMut<'a, T>>,
    ) -> Self {
        Self(Self::between(OpKind::AllToAll, input, output))
    }

    /// All-to-all that sends `input_counts[r]` elements to rank `r` and receives
    /// `output_counts[r]` from it.
    #[inline]
    pub fn all_to_all_uneven<T: 'a>(
        input: impl Into<Buf<'a, T>>,
        input_counts: &'a [usize],
        output: impl Into<BufMut<'a, T>>,
        output_counts: &'a [usize],
    ) -> Self {
        Self(Op {
            input_counts: Some(input_counts),
            output_counts: Some(output_counts),
            ..Self::between(OpKind::AllToAll, input, output)
        })
    }

    /// Sends `buffer` to rank `to`. It may return before the message is received, or wait for
    /// that, so put a send and a receive that depend on each other in one batch.
    #[inline]
    pub fn send<T: 'a>(buffer: impl Into<Buf<'a, T>>, to: usize, tag: u32) -> Self {
        let raw = buffer.into().0;
        Self(Op { peer: to, tag, ..Op::new(OpKind::Send, raw, raw.part(0, 0)) })
    }

    /// Receives the oldest message with `tag` from rank `from`. Its length and dtype must be
    /// those of `buffer`.
    #[inline]
    pub fn recv<T: 'a>(buffer: impl Into<BufMut<'a, T>>, from: usize, tag: u32) -> Self {
        let raw = buffer.into().0;
        Self(Op { peer: from, tag, ..Op::new(OpKind::Recv, raw.part(0, 0), raw) })
    }

    /// Receives the oldest message with `tag` from rank `from`, or from any rank if that is `None`,
    /// into the start of `buffer`. It may be shorter than that, and `envelope` says how long it is.
    #[inline]
    pub fn recv_up_to<T: 'a>(
        buffer: impl Into<BufMut<'a, T>>,
        from: impl Into<Option<usize>>,
        tag: u32,
        envelope: &'a mut Envelope,
    ) -> Self {
        let (from, envelope) = (from.into(), Some(EnvelopeSlot(envelope.into())));
        Self(Op {
            envelope,
            any_peer: from.is_none(),
            ..Self::recv(buffer, from.unwrap_or(0), tag).0
        })
    }

    /// Gives a collective a label, which must be the same on all ranks. Calls that are otherwise
    /// equal, such as those on two buckets of one size, then cannot be mistaken for each other.
    #[inline]
    pub fn label(self, label: impl Into<Label>) -> Self {
        Self(Op { label: label.into().0, ..self.0 })
    }

    /// The ops of `calls` on this rank of `group`.
    #[inline(always)]
    pub(crate) fn ops<'s>(calls: &'s mut [Self], group: &Group) -> &'s [Op<'a>] {
        for Self(op) in calls.iter_mut().filter(|call| call.0.in_place) {
            let (whole, part) = match op.kind {
                OpKind::AllGather => (op.output, &mut op.input),
                _ => (op.input, &mut op.output),
            };
            let count = whole.count / group.size();
            *part = whole.part(group.rank() * count, count);
        }
        // SAFETY: `Call` is a transparent wrapper of `Op`.
        unsafe { std::slice::from_raw_parts(calls.as_ptr().cast(), calls.len()) }
    }
}
