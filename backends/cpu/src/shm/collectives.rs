//! Collectives as rounds on the board.
//!
//! Every call takes at least one round, so all ranks compare all signatures. Every reduction
//! reads the ranks in rank order, in one pass. With `n` ranks, `b` bytes a rank and slots of `c`:
//!
//! | call | rounds | bytes a rank writes, reads |
//! |---|---|---|
//! | small all-reduce | 1 | b, (n - 1) b |
//! | large all-reduce | b / c + 1 | b, 2 b (n - 1) / n |
//! | broadcast, gather, all-gather | b / c | what it gives, what it gets |
//! | scatter, reduce-scatter, all-to-all | b / c | what it gives, what it gets |
#![allow(unsafe_code)]

use std::ops::Range;

use dist_core::OpKind;
use dist_core::backend::{Op, RawBuf, Signature, copy};

use super::{Board, stream};
use crate::collectives::Waiter;
use crate::reduce::{Job, Reducer, Stage};
use crate::transport::counts_differ;
use crate::wait::Stop;

/// One call on the board.
pub(crate) struct Running<'a, 'w> {
    pub(super) board: &'a mut Board,
    pub(super) op: &'a Op<'a>,
    pub(super) call: Signature,
    pub(super) reducer: Reducer,
    pub(super) waiter: &'a mut Waiter<'w>,
}

/// How a call is cut into rounds, in each of which the ranks give, exchange and get.
#[derive(Clone, Copy)]
pub(super) struct Cut {
    /// The longest part that one rank has for another, and how much of it a round takes.
    pub(super) longest: usize,
    pub(super) stride: usize,
    /// What a rank posts in a round, at most.
    pub(super) span: usize,
}

/// The part of `range` that starts `offset` into it and is at most `len` long.
#[inline]
pub(super) fn window(range: Range<usize>, offset: usize, len: usize) -> Range<usize> {
    let start = (range.start + offset).min(range.end);
    start..(start + len).min(range.end)
}

/// The starts of the windows that cover `total`; at least one.
#[inline]
fn offsets(total: usize, step: usize) -> impl Iterator<Item = usize> {
    std::iter::successors(Some(0), move |offset| Some(offset + step).filter(|&next| next < total))
}

#[inline]
fn in_bytes(elements: Range<usize>, buffer: RawBuf) -> Range<usize> {
    elements.start * buffer.dtype.size()..elements.end * buffer.dtype.size()
}

/// Copies `range` of `buffer` to `to`.
#[inline]
pub(super) unsafe fn put(to: *mut u8, buffer: RawBuf, range: Range<usize>) {
    // SAFETY: the caller keeps `range` within the buffer, and has that much room at `to`.
    unsafe { copy(buffer.ptr.add(range.start), to, range.len()) }
}

/// Fills `range` of `buffer` from `from`.
#[inline]
pub(super) unsafe fn take(from: *const u8, buffer: RawBuf, range: Range<usize>) {
    // SAFETY: the caller keeps `range` within the buffer, and has that many bytes at `from`.
    unsafe { copy(from, buffer.ptr.add(range.start), range.len()) }
}

impl Board {
    /// Not `async` itself: moving these into a future would add a tenth to a small call.
    #[inline(always)]
    pub(crate) fn prepare<'a, 'w>(
        &'a mut self,
        op: &'a Op<'a>,
        call: Signature,
        reducer: Reducer,
        waiter: &'a mut Waiter<'w>,
    ) -> Running<'a, 'w> {
        Running { board: self, op, call, reducer, waiter }
    }
}

/// The `unsafe` below rests on three things: `run`'s promise about the op's buffers; windows that
/// never pass their range or the slot's capacity; and reading a slot only after an exchange, and
/// before writing the same bytes of the outbox.
impl Running<'_, '_> {
    /// # Safety
    /// The op is a collective that has passed the group's checks, and its buffers are valid.
    pub(crate) async unsafe fn run(&mut self) -> Result<(), Stop> {
        let cut = match self.op.input_counts.zip(self.op.output_counts) {
            Some((sent, expected)) => {
                let longest = self.compare_counts(sent, expected).await?;
                Some(self.cut_for_dealing(longest))
            }
            None if self.needs_agreement() && self.reduce_where_it_lies().await? => return Ok(()),
            None => self.cut(),
        };
        self.run_cut(cut).await
    }

    /// Whether the ranks must first tell each other their counts, or where their buffers lie.
    #[inline(always)]
    pub(crate) fn needs_agreement(&self) -> bool {
        self.op.input_counts.and(self.op.output_counts).is_some()
            || self.board.regions.may_hold(self.op, &self.board.tuning)
    }

    pub(super) async fn run_cut(&mut self, cut: Option<Cut>) -> Result<(), Stop> {
        let Some(cut) = cut else { return self.reduce_in_parts().await };
        for offset in offsets(cut.longest, cut.stride) {
            let mine = self.give(cut, offset);
            self.exchange().await?;
            self.get(cut, offset, mine);
        }
        Ok(())
    }

    /// [`run`](Self::run) with no future, whose state would add a tenth to a small call.
    ///
    /// # Safety
    /// As for `run`. The waiter blocks, and the call [needs no agreement](Self::needs_agreement).
    #[inline(always)]
    pub(crate) unsafe fn run_blocking(&mut self) -> Result<(), Stop> {
        let Some(cut) = self.cut() else { return self.reduce_in_parts_blocking() };
        for offset in offsets(cut.longest, cut.stride) {
            let mine = self.give(cut, offset);
            self.board.exchange_blocking(self.call, cut.span, self.waiter)?;
            self.get(cut, offset, mine);
        }
        Ok(())
    }

    pub(super) async fn exchange(&mut self) -> Result<(), Stop> {
        self.board.exchange(self.call, self.waiter).await
    }

    /// `None` for a reduction in parts. An all-to-all must be even.
    #[inline(always)]
    pub(super) fn cut(&self) -> Option<Cut> {
        let Op { input, output, input_counts, output_counts, .. } = *self.op;
        let in_slots = |longest: usize| {
            let span = longest.min(self.board.capacity());
            Cut { longest, stride: span, span }
        };
        Some(match self.op.kind {
            OpKind::AllReduce | OpKind::Reduce => self.cut_for_one_shot()?,
            OpKind::Broadcast => in_slots(output.bytes()),
            OpKind::AllGather | OpKind::Gather => {
                in_slots(longest(output_counts, input.count) * input.dtype.size())
            }
            OpKind::AllToAll => self.cut_for_dealing(input.count / self.board.size()),
            OpKind::Scatter | OpKind::ReduceScatter => {
                self.cut_for_dealing(longest(input_counts, output.count))
            }
            _ => in_slots(0),
        })
    }

    #[inline(always)]
    fn cut_for_one_shot(&self) -> Option<Cut> {
        let (bytes, board) = (self.op.input.bytes(), &*self.board);
        (bytes <= board.capacity() && bytes * (board.size() - 1) <= board.tuning.one_shot_bytes)
            .then_some(Cut { longest: bytes, stride: bytes, span: bytes })
    }

    /// For the calls in which a rank has something different for each other, of up to `count` elements.
    #[inline(always)]
    fn cut_for_dealing(&self, count: usize) -> Cut {
        let (longest, others) = (count * self.op.input.dtype.size(), self.board.size() - 1);
        let most = || self.board.capacity() / others / 64 * 64;
        let stride = if longest < 64 { longest } else { longest.next_multiple_of(64).min(most()) };
        Cut { longest, stride, span: others * stride }
    }

    /// Where in its slot a rank deals another's part. It goes by distance, so that of two ranks each
    /// writes the lines that it has just read.
    #[inline(always)]
    fn position(size: usize, cut: Cut, from: usize, to: usize) -> usize {
        cut.stride * (to + size * usize::from(to < from) - from - 1)
    }

    /// Fills the outbox for the round at `offset`. Returns the range of the input that stays here.
    #[inline(always)]
    fn give(&mut self, cut: Cut, offset: usize) -> Range<usize> {
        let Op { input, output, kind, peer: root, .. } = *self.op;
        let (me, size, outbox) =
            (self.board.rank(), self.board.size(), self.board.outbox(cut.span));
        let of = |buffer: RawBuf| window(0..buffer.bytes(), offset, cut.stride);
        // SAFETY: see above.
        unsafe {
            match kind {
                OpKind::Broadcast if me == root => put(outbox, output, of(output)),
                OpKind::Gather if me == root => {}
                OpKind::AllReduce | OpKind::Reduce | OpKind::AllGather | OpKind::Gather => {
                    put(outbox, input, of(input));
                }
                OpKind::Scatter if me != root => {}
                OpKind::Scatter | OpKind::ReduceScatter | OpKind::AllToAll => {
                    let mut mine = 0..0;
                    for (rank, part) in self.op.input_parts(size).enumerate() {
                        let part = window(in_bytes(part, input), offset, cut.stride);
                        match rank == me {
                            true => mine = part,
                            false => {
                                put(outbox.add(Self::position(size, cut, me, rank)), input, part)
                            }
                        }
                    }
                    return mine;
                }
                _ => {}
            }
        }
        of(input)
    }

    /// Fills the output from the round at `offset`, and from `mine` of the input.
    #[inline(always)]
    fn get(&mut self, cut: Cut, offset: usize, mine: Range<usize>) {
        let Op { input, output, kind, peer: root, .. } = *self.op;
        let (me, size) = (self.board.rank(), self.board.size());
        let dealt = |rank| Self::position(size, cut, rank, me);
        let collect = |rank: usize, part: Range<usize>, is_dealt: bool| {
            let from = match rank == me {
                true if self.op.in_place => return,
                true => input.ptr.wrapping_add(mine.start).cast_const(),
                false => (self.board.posted_by(rank, cut.span)).wrapping_add(if is_dealt {
                    dealt(rank)
                } else {
                    0
                }),
            };
            // SAFETY: see above.
            unsafe { self.take_part(from, window(in_bytes(part, output), offset, cut.stride)) };
        };
        match kind {
            OpKind::Reduce | OpKind::Gather if me != root => {}
            OpKind::AllReduce | OpKind::Reduce => {
                self.combine(cut.span, |_| 0, mine, output.ptr, None)
            }
            OpKind::ReduceScatter => {
                self.combine(cut.span, dealt, mine, output.ptr.wrapping_add(offset), None);
            }
            OpKind::Broadcast if me != root => {
                let range = window(0..output.bytes(), offset, cut.stride);
                // SAFETY: see above.
                unsafe { take(self.board.posted_by(root, cut.span), output, range) };
            }
            OpKind::Scatter => collect(root, 0..output.count, true),
            OpKind::AllGather | OpKind::Gather | OpKind::AllToAll => {
                for (rank, part) in self.op.output_parts(size).enumerate() {
                    collect(rank, part, kind == OpKind::AllToAll);
                }
            }
            _ => {}
        }
    }

    /// Whether this rank gets the result of a reduction.
    #[inline]
    pub(super) fn receives(&self) -> bool {
        self.op.kind != OpKind::Reduce || self.op.peer == self.board.rank()
    }

    /// Fills `range` of the output, past the caches if that is large.
    #[inline]
    pub(super) unsafe fn take_part(&self, from: *const u8, range: Range<usize>) {
        let output = self.op.output;
        // SAFETY: as for `take`, which the caller promises.
        unsafe {
            match output.bytes() >= self.board.tuning.uncached_bytes {
                true => stream::copy(from, output.ptr.add(range.start), range.len()),
                false => take(from, output, range),
            }
        }
    }

    /// Combines `range` of this rank's input with what each other rank posted at its `position`.
    #[inline]
    pub(super) fn combine(
        &mut self,
        span: usize,
        position: impl Fn(usize) -> usize,
        range: Range<usize>,
        result: *mut u8,
        copy: Option<*mut u8>,
    ) {
        let (board, input) = (&mut *self.board, self.op.input);
        for rank in board.others() {
            board.sources[rank] = board.posted_by(rank, span).wrapping_add(position(rank));
        }
        let me = board.rank();
        board.sources[me] = input.ptr.wrapping_add(range.start);
        let count = range.len() >> input.dtype.size().trailing_zeros();
        // SAFETY: see above; a destination is a source exactly, or apart from all of them.
        unsafe {
            self.reducer.run(Job { sources: &board.sources, result, copy, count }, Stage::ONLY)
        }
    }

    /// Checks what the others will send against what this rank expects, and returns the longest
    /// part that any rank sends.
    async fn compare_counts(&mut self, sent: &[usize], expected: &[usize]) -> Result<usize, Stop> {
        let (me, size) = (self.board.rank(), self.board.size());
        let span = (size + 1) * size_of::<usize>();
        let mut most = longest(Some(sent), 0);
        let outbox = self.board.outbox(span).cast::<usize>();
        // SAFETY: a slot has a cache line for each rank, and payloads are aligned.
        unsafe {
            outbox.copy_from_nonoverlapping(sent.as_ptr(), size);
            outbox.add(size).write(most);
        }
        self.exchange().await?;
        for rank in self.board.others() {
            let counts = self.board.posted_by(rank, span).cast::<usize>();
            // SAFETY: as for the writes above.
            let (coming, theirs) = unsafe { (counts.add(me).read(), counts.add(size).read()) };
            if coming != expected[rank] {
                return Err(Stop::Failed(counts_differ(
                    &self.waiter.group.members,
                    rank,
                    coming,
                    expected[rank],
                )));
            }
            most = most.max(theirs);
        }
        Ok(most)
    }
}

#[inline]
fn longest(counts: Option<&[usize]>, even: usize) -> usize {
    counts.and_then(|counts| counts.iter().copied().max()).unwrap_or(even)
}
