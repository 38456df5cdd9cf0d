//! Collectives, as rounds of MPI's non-blocking ones.
//!
//! Each round copies a window of every part in, runs one MPI collective and copies the result
//! out. That bounds the memory, and keeps MPI's counts within an `int` whatever ours are.

mod agree;
mod staging;
mod wire;

use std::ops::Range;

use dist_core::backend::{Op, RawBuf};
use dist_core::{Error, ErrorKind, OpKind, Result};

pub(crate) use self::staging::Staging;
use self::staging::Step;
use self::wire::Wire;
use crate::group::{Deadline, GroupState};
use crate::pending::Pending;

/// The most chunks that one side of a round holds, however many ranks there are.
pub(crate) const MOST_CHUNKS: usize = 64;

/// Ranges of elements of a buffer: one, one for each rank, or none on a rank that has no share.
#[derive(Clone, Copy)]
struct Parts<'a>(RawBuf, &'a [Range<usize>]);

impl Parts<'_> {
    fn longest(self) -> usize {
        self.1.iter().map(Range::len).max().unwrap_or(0)
    }

    fn are_even(self) -> bool {
        self.1.iter().all(|part| part.len() == self.1[0].len())
    }

    /// What lies in `window` of each part.
    fn within(self, window: &Range<usize>) -> impl Iterator<Item = RawBuf> {
        self.1.iter().map(move |part| {
            let [start, end] = [window.start, window.end].map(|at| at.min(part.len()));
            self.0.part(part.start + start, end - start)
        })
    }
}

struct Collective<'a> {
    group: &'a GroupState,
    op: &'a Op<'a>,
    sequence: u64,
    pending: &'a mut Pending<Staging>,
    deadline: &'a mut Deadline,
}

/// # Safety
/// `op` is a checked collective whose buffers are valid, on the host, and not in use elsewhere.
pub(crate) unsafe fn run(
    group: &GroupState,
    op: &Op<'_>,
    sequence: u64,
    pending: &mut Pending<Staging>,
    deadline: &mut Deadline,
) -> Result<()> {
    let mut collective = Collective { group, op, sequence, pending, deadline };
    collective.agree()?;
    collective.run()
}

impl Collective<'_> {
    fn size(&self) -> usize {
        self.group.members.len()
    }

    fn run(&mut self) -> Result<()> {
        let (op, size, rank) = (self.op, self.size(), self.group.rank);
        let (wire, root) = (Wire::new(op.input.dtype, op.reduce), op.peer);
        let whole = [0..op.input.count, 0..op.output.count];
        let (input, output) = (Parts(op.input, &whole[..1]), Parts(op.output, &whole[1..]));
        let at_root = |parts| if rank == root { parts } else { Parts(op.output, &[]) };
        let in_rank_order = self.group.deterministic && wire.rounds();
        let cut_input = || op.input_parts(size).collect::<Vec<_>>();
        let cut_output = || op.output_parts(size).collect::<Vec<_>>();
        let count = op.input.count;
        match op.kind {
            OpKind::Barrier => Ok(()),
            OpKind::AllReduce if in_rank_order => {
                let end = |rank: usize| (rank * count.div_ceil(size)).min(count);
                let shares: Vec<_> = (0..size).map(|rank| end(rank)..end(rank + 1)).collect();
                let ours = Parts(op.output, &shares[rank..=rank]);
                self.reduce_scatter(wire, Parts(op.input, &shares), ours)?;
                self.all_gather(wire.moved(), ours, Parts(op.output, &shares))
            }
            OpKind::AllReduce => {
                self.rounds(wire, Step::AllReduce(wire.reduction()?), input, output, count)
            }
            OpKind::Reduce if in_rank_order => {
                self.rounds(wire, Step::Gather(root), input, at_root(output), count)
            }
            OpKind::Reduce => {
                let step = Step::Reduce(wire.reduction()?, root);
                self.rounds(wire, step, input, at_root(output), count)
            }
            OpKind::Broadcast => self.broadcast(wire, output),
            OpKind::AllGather => self.all_gather(wire, input, Parts(op.output, &cut_output())),
            OpKind::Gather => {
                let parts = if rank == root { cut_output() } else { Vec::new() };
                self.rounds(wire, Step::Gather(root), input, Parts(op.output, &parts), count)
            }
            OpKind::Scatter => {
                let parts = if rank == root { cut_input() } else { Vec::new() };
                let input = Parts(op.input, &parts);
                self.rounds(wire, Step::Scatter(root), input, output, op.output.count)
            }
            OpKind::ReduceScatter => {
                self.reduce_scatter(wire, Parts(op.input, &cut_input()), output)
            }
            OpKind::AllToAll => {
                let (even, longest) = match op.input_counts.zip(op.output_counts) {
                    Some((sent, expected)) => (false, self.agree_on_counts(sent, expected)?),
                    None => (true, count / size),
                };
                let (from, to) = (cut_input(), cut_output());
                let (input, output) = (Parts(op.input, &from), Parts(op.output, &to));
                self.rounds(wire, Step::AllToAll { even }, input, output, longest)
            }
            other => Err(Error::new(ErrorKind::Backend, format!("the mpi backend has no {other}"))),
        }
    }

    fn all_gather(&mut self, wire: Wire, input: Parts<'_>, output: Parts<'_>) -> Result<()> {
        let step = Step::AllGather { even: output.are_even() };
        self.rounds(wire, step, input, output, output.longest())
    }

    /// Each rank gets its part of every input and combines them itself, so always in rank order.
    fn reduce_scatter(&mut self, wire: Wire, input: Parts<'_>, output: Parts<'_>) -> Result<()> {
        let step = Step::AllToAll { even: input.are_even() };
        self.rounds(wire, step, input, output, input.longest())
    }

    fn broadcast(&mut self, wire: Wire, buffer: Parts<'_>) -> Result<()> {
        let is_root = self.group.rank == self.op.peer;
        for window in self.windows(wire, 1, buffer.longest()) {
            let staged = &mut self.pending.memory().receive;
            staged.lay_out(buffer.within(&window).map(|piece| piece.bytes()));
            if is_root {
                copy_in(wire, buffer.within(&window), staged);
            }
            self.step(Step::Broadcast(self.op.peer))?;
            if !is_root {
                copy_out(wire, &mut self.pending.memory().receive, buffer.within(&window), 1);
            }
        }
        Ok(())
    }

    /// Runs `step` on each window of the parts, the `longest` of which, on any rank, is given.
    fn rounds(
        &mut self,
        wire: Wire,
        step: Step,
        input: Parts<'_>,
        output: Parts<'_>,
        longest: usize,
    ) -> Result<()> {
        let (size, mpi_reduces) =
            (self.size(), matches!(step, Step::AllReduce(_) | Step::Reduce(..)));
        let we_reduce = wire.reduces() && !mpi_reduces && !output.1.is_empty();
        let copies = if we_reduce { size } else { 1 };
        let staged_len = |piece: RawBuf| piece.count * wire.width();
        for window in self.windows(wire, if mpi_reduces { 1 } else { size }, longest) {
            let Staging { send, receive } = self.pending.memory();
            send.lay_out(input.within(&window).map(staged_len));
            let coming = output.within(&window).map(staged_len);
            receive.lay_out(coming.flat_map(|len| std::iter::repeat_n(len, copies)));
            copy_in(wire, input.within(&window), send);
            self.step(step)?;
            let receive = &mut self.pending.memory().receive;
            if we_reduce {
                wire.reduction()?.fold(receive)?;
            }
            copy_out(wire, receive, output.within(&window), size);
        }
        Ok(())
    }

    /// Cuts `0..longest` so that a window of each of `parts` parts fits the staging buffers.
    fn windows(
        &self,
        wire: Wire,
        parts: usize,
        longest: usize,
    ) -> impl Iterator<Item = Range<usize>> + use<> {
        let chunk = self.group.chunk_bytes;
        let step = (chunk.min(MOST_CHUNKS * chunk / parts) / wire.width()).max(1);
        (0..longest).step_by(step).map(move |start| start..start + step)
    }

    /// Runs one MPI collective on what has been staged for it.
    fn step(&mut self, step: Step) -> Result<()> {
        let Self { group, sequence, pending, deadline, .. } = self;
        // SAFETY: every caller has just laid out both sides for this step.
        unsafe { step.start(pending, group.comm)? };
        let done = group.wait(deadline, |long| {
            if pending.is_done()? {
                return Ok(true);
            }
            let Some(control) = long.then(|| group.poll_control()).transpose()? else {
                return Ok(false);
            };
            match control.left.iter().find(|(_, departure)| departure.begun < *sequence) {
                Some((&rank, departure)) => Err(group.lost(rank, departure)),
                None => Ok(false),
            }
        })?;
        if done { Ok(()) } else { Err(group.blame(*sequence, deadline.timeout)?) }
    }
}

fn copy_in(wire: Wire, pieces: impl Iterator<Item = RawBuf>, staged: &mut staging::Side) {
    for (index, piece) in pieces.enumerate() {
        // SAFETY: a piece lies within a buffer that `run`'s caller vouches for.
        wire.encode(
            unsafe { std::slice::from_raw_parts(piece.ptr, piece.bytes()) },
            staged.part(index),
        );
    }
}

fn copy_out(
    wire: Wire,
    staged: &mut staging::Side,
    pieces: impl Iterator<Item = RawBuf>,
    ranks: usize,
) {
    for (index, piece) in pieces.enumerate() {
        // SAFETY: a piece lies within the output, which `run`'s caller vouches for.
        let piece = unsafe { std::slice::from_raw_parts_mut(piece.ptr, piece.bytes()) };
        wire.decode(staged.part(index), piece, ranks);
    }
}
