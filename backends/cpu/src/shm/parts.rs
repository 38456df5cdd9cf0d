//! Large reductions on the board, in which each rank reduces one part of each chunk.
//!
//! A slot holds this rank's input to the others' parts of one chunk and, in the gap that leaves,
//! its finished part of the chunk before.
#![allow(unsafe_code)]

use dist_core::backend::Op;

use super::collectives::{Cut, Running, put, take, window};
use crate::wait::Stop;

impl Running<'_, '_> {
    pub(super) async fn reduce_in_parts(&mut self) -> Result<(), Stop> {
        let (cut, chunks) = self.cut_in_parts();
        for round in 0..=chunks {
            self.pass_parts(cut, round);
            self.exchange().await?;
        }
        self.pass_parts(cut, chunks + 1);
        Ok(())
    }

    /// The same for a waiter that blocks.
    #[inline(never)]
    pub(super) fn reduce_in_parts_blocking(&mut self) -> Result<(), Stop> {
        let (cut, chunks) = self.cut_in_parts();
        for round in 0..=chunks {
            self.pass_parts(cut, round);
            self.board.exchange_blocking(self.call, cut.span, self.waiter)?;
        }
        self.pass_parts(cut, chunks + 1);
        Ok(())
    }

    /// The cut, whose span is a chunk, and the number of chunks.
    fn cut_in_parts(&self) -> (Cut, usize) {
        let (size, bytes) = (self.board.size(), self.op.input.bytes());
        let stride = (self.board.capacity() / size / 64 * 64)
            .min(bytes.div_ceil(size).next_multiple_of(64))
            .max(64);
        (Cut { longest: bytes, stride, span: size * stride }, bytes.div_ceil(size * stride))
    }

    /// Gives chunk `round`, reduces this rank's part of the one before, and gets the one before that.
    fn pass_parts(&mut self, Cut { longest, stride, span }: Cut, round: usize) {
        let Op { input, output, .. } = *self.op;
        let (me, outbox) = (self.board.rank(), self.board.outbox(span));
        let part =
            |chunk: usize, rank: usize| window(0..longest, chunk * span + rank * stride, stride);
        if let Some(mine) = round.checked_sub(1).map(|it| part(it, me)).filter(|it| !it.is_empty())
        {
            let copy = self.receives().then(|| output.ptr.wrapping_add(mine.start));
            self.combine(span, |_| me * stride, mine, outbox.wrapping_add(me * stride), copy);
        }
        for rank in self.board.others() {
            // SAFETY: as for the other collectives. Past the last chunk, parts are empty.
            unsafe {
                if round >= 2 && self.receives() {
                    let finished = self.board.posted_by(rank, span).add(rank * stride);
                    match self.board.size() {
                        // Only with two ranks is the range still cached from being posted.
                        2 => take(finished, output, part(round - 2, rank)),
                        _ => self.take_part(finished, part(round - 2, rank)),
                    }
                }
                put(outbox.add(rank * stride), input, part(round, rank));
            }
        }
    }
}
