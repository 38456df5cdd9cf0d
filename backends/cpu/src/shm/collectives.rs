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
unsafe fn put(to: *mut u8, buffer: RawBuf, range: Range<usize>) {
    // SAFETY: the caller keeps `range` within the buffer, and has that much room at `to`.
    unsafe { copy(buffer.ptr.add(range.start), to, range.len()) }
}

/// Fills `range` of `buffer` from `from`.
#[inline]
unsafe fn take(from: *const u8, buffer: RawBuf, range: Range<usize>) {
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
    #[inline]
    pub(crate) async unsafe fn run(&mut self) -> Result<(), Stop> {
        match self.op.kind {
            OpKind::AllReduce | OpKind::Reduce => self.reduce().await,
            OpKind::Broadcast => self.broadcast().await,
            OpKind::AllGather | OpKind::Gather => self.gather().await,
            OpKind::Scatter | OpKind::ReduceScatter | OpKind::AllToAll => self.deal().await,
            _ => self.exchange().await,
        }
    }

    #[inline]
    pub(super) async fn exchange(&mut self) -> Result<(), Stop> {
        self.board.exchange(self.call, false, self.waiter).await
    }

    /// Whether this rank's output is to be written.
    #[inline]
    fn receives(&self) -> bool {
        !matches!(self.op.kind, OpKind::Reduce | OpKind::Gather)
            || self.op.peer == self.board.rank()
    }

    /// Fills `range` of the output, past the caches if that is large.
    #[inline]
    unsafe fn take_part(&self, from: *const u8, range: Range<usize>) {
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
    fn combine(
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

    #[inline]
    async fn reduce(&mut self) -> Result<(), Stop> {
        if self.board.regions.may_hold(self.op, &self.board.tuning)
            && self.reduce_where_it_lies().await?
        {
            return Ok(());
        }
        self.reduce_in_slots().await
    }

    #[inline]
    pub(super) async fn reduce_in_slots(&mut self) -> Result<(), Stop> {
        let (Op { input, output, .. }, board) = (self.op, &*self.board);
        let bytes = input.bytes();
        if bytes > board.capacity() || bytes * (board.size() - 1) > board.tuning.one_shot_bytes {
            return self.reduce_in_parts().await;
        }
        // SAFETY: see above.
        unsafe { put(board.outbox(bytes), *input, 0..bytes) };
        self.exchange().await?;
        if self.receives() {
            self.combine(bytes, |_| 0, 0..bytes, output.ptr, None);
        }
        Ok(())
    }

    /// Each rank reduces one part of each chunk. A slot holds this rank's input to the others'
    /// parts of one chunk and, in the gap that leaves, its finished part of the chunk before.
    async fn reduce_in_parts(&mut self) -> Result<(), Stop> {
        let Op { input, output, .. } = *self.op;
        let (me, size, bytes) = (self.board.rank(), self.board.size(), input.bytes());
        let stride = (self.board.capacity() / size / 64 * 64)
            .min(bytes.div_ceil(size).next_multiple_of(64))
            .max(64);
        let (span, chunks) = (size * stride, bytes.div_ceil(size * stride));
        let part =
            |chunk: usize, rank: usize| window(0..bytes, chunk * span + rank * stride, stride);
        for round in 0..chunks + 2 {
            let outbox = self.board.outbox(span);
            if (1..=chunks).contains(&round) {
                let mine = part(round - 1, me);
                let copy = self.receives().then(|| output.ptr.wrapping_add(mine.start));
                self.combine(span, |_| me * stride, mine, outbox.wrapping_add(me * stride), copy);
            }
            for rank in self.board.others() {
                // SAFETY: see above. Past the last chunk, parts are empty.
                unsafe {
                    if round >= 2 && self.receives() {
                        let finished = self.board.posted_by(rank, span).add(rank * stride);
                        match size {
                            // Only with two ranks is the range still cached from being posted.
                            2 => take(finished, output, part(round - 2, rank)),
                            _ => self.take_part(finished, part(round - 2, rank)),
                        }
                    }
                    put(outbox.add(rank * stride), input, part(round, rank));
                }
            }
            if round <= chunks {
                self.exchange().await?;
            }
        }
        Ok(())
    }

    async fn broadcast(&mut self) -> Result<(), Stop> {
        let Op { output: buffer, peer: root, .. } = *self.op;
        let span = buffer.bytes().min(self.board.capacity());
        for offset in offsets(buffer.bytes(), span) {
            let range = window(0..buffer.bytes(), offset, span);
            if self.board.rank() == root {
                // SAFETY: see above.
                unsafe { put(self.board.outbox(span), buffer, range) };
                self.exchange().await?;
            } else {
                self.board.exchange(self.call, span > 32, self.waiter).await?;
                // SAFETY: see above.
                unsafe { take(self.board.posted_by(root, span), buffer, range) };
            }
        }
        Ok(())
    }

    async fn gather(&mut self) -> Result<(), Stop> {
        let Op { input, output, kind, peer: root, output_counts, .. } = *self.op;
        let (me, size) = (self.board.rank(), self.board.size());
        let longest = longest(output_counts, input.count) * input.dtype.size();
        let span = longest.min(self.board.capacity());
        for offset in offsets(longest, span) {
            let mine = window(0..input.bytes(), offset, span);
            if kind == OpKind::AllGather || me != root {
                // SAFETY: see above.
                unsafe { put(self.board.outbox(span), input, mine.clone()) };
            }
            self.exchange().await?;
            if !self.receives() {
                continue;
            }
            for (rank, part) in self.op.output_parts(size).enumerate() {
                let from = match rank == me {
                    true => input.ptr.wrapping_add(mine.start).cast_const(),
                    false => self.board.posted_by(rank, span),
                };
                // SAFETY: see above.
                unsafe { self.take_part(from, window(in_bytes(part, output), offset, span)) };
            }
        }
        Ok(())
    }

    /// The calls in which a rank has something different for each other rank.
    async fn deal(&mut self) -> Result<(), Stop> {
        let Op { input, output, kind, peer: root, input_counts, output_counts, .. } = *self.op;
        let (me, size) = (self.board.rank(), self.board.size());
        let longest = input.dtype.size()
            * match (kind, input_counts.zip(output_counts)) {
                (_, Some((sent, expected))) => self.compare_counts(sent, expected).await?,
                (OpKind::AllToAll, None) => input.count / size,
                _ => longest(input_counts, output.count),
            };
        let most = self.board.capacity() / (size - 1) / 64 * 64;
        let stride = if longest < 64 { longest } else { longest.next_multiple_of(64).min(most) };
        let span = (size - 1) * stride;
        // By distance, so that of two ranks each writes the lines that it has just read.
        let position =
            |from: usize, to: usize| stride * (to + size * usize::from(to < from) - from - 1);
        for offset in offsets(longest, stride) {
            let mut mine = 0..0;
            if kind != OpKind::Scatter || me == root {
                for (rank, part) in self.op.input_parts(size).enumerate() {
                    let part = window(in_bytes(part, input), offset, stride);
                    if rank == me {
                        mine = part;
                    } else {
                        // SAFETY: see above.
                        unsafe {
                            put(self.board.outbox(span).add(position(me, rank)), input, part)
                        };
                    }
                }
            }
            self.exchange().await?;
            if kind == OpKind::ReduceScatter {
                let result = output.ptr.wrapping_add(offset);
                self.combine(span, |rank| position(rank, me), mine, result, None);
                continue;
            }
            let collect = |rank: usize, part: Range<usize>| {
                let from = match rank == me {
                    true => input.ptr.wrapping_add(mine.start).cast_const(),
                    false => self.board.posted_by(rank, span).wrapping_add(position(rank, me)),
                };
                // SAFETY: see above.
                unsafe { self.take_part(from, window(in_bytes(part, output), offset, stride)) };
            };
            match kind {
                OpKind::Scatter => collect(root, 0..output.count),
                _ => self
                    .op
                    .output_parts(size)
                    .enumerate()
                    .for_each(|(rank, part)| collect(rank, part)),
            }
        }
        Ok(())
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
