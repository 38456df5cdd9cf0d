//! One call, described so that every rank can tell what each rank gives and must get.

use std::fmt;
use std::ops::Range;

use dist_core::{DType, ReduceOp};

/// A method of `Group`, with the arguments that are not buffers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Form {
    AllReduce(ReduceOp),
    AllReduceInto(ReduceOp),
    Reduce {
        op: ReduceOp,
        root: usize,
    },
    ReduceScatter(ReduceOp),
    ReduceScatterInPlace(ReduceOp),
    ReduceScatterUneven {
        op: ReduceOp,
        counts: Vec<usize>,
    },
    Broadcast {
        root: usize,
    },
    AllGather,
    AllGatherInPlace,
    AllGatherUneven {
        counts: Vec<usize>,
    },
    AllGatherInner {
        rows: usize,
    },
    Gather {
        root: usize,
    },
    Scatter {
        root: usize,
    },
    AllToAll,
    /// `counts[from][to]`
    AllToAllUneven {
        counts: Vec<Vec<usize>>,
    },
    /// A send on one rank and a receive on the other.
    Message {
        from: usize,
        to: usize,
        tag: u32,
    },
}

#[derive(Clone, Debug)]
pub(super) struct Case {
    pub(super) form: Form,
    pub(super) dtype: DType,
    /// The length of one rank's part, or of one row of it, unless the form has counts.
    pub(super) count: usize,
    /// Chooses the values.
    pub(super) seed: u64,
    /// Whether the ranks' buffers start at different offsets in their allocations.
    pub(super) skewed: bool,
}

/// Where a run of output elements comes from.
pub(super) enum Source {
    /// These elements of one rank's input.
    Copy(usize, Range<usize>),
    /// The reduction of these elements of every input.
    Reduction(Range<usize>),
    /// So many elements that the call must leave alone.
    Untouched(usize),
}

impl Source {
    pub(super) fn len(&self) -> usize {
        match self {
            Self::Copy(_, range) | Self::Reduction(range) => range.len(),
            Self::Untouched(len) => *len,
        }
    }
}

fn part(counts: &[usize], rank: usize) -> Range<usize> {
    let start = counts[..rank].iter().sum();
    start..start + counts[rank]
}

impl Case {
    pub(super) fn reduce_op(&self) -> Option<ReduceOp> {
        match self.form {
            Form::AllReduce(op) | Form::AllReduceInto(op) | Form::ReduceScatter(op) => Some(op),
            Form::ReduceScatterInPlace(op)
            | Form::Reduce { op, .. }
            | Form::ReduceScatterUneven { op, .. } => Some(op),
            _ => None,
        }
    }

    pub(super) fn is_in_place(&self) -> bool {
        matches!(
            self.form,
            Form::AllReduce(_)
                | Form::Reduce { .. }
                | Form::Broadcast { .. }
                | Form::AllGatherInPlace
                | Form::ReduceScatterInPlace(_)
        )
    }

    pub(super) fn is_all_reduce(&self) -> bool {
        matches!(self.form, Form::AllReduce(_) | Form::AllReduceInto(_))
    }

    pub(super) fn involves(&self, rank: usize) -> bool {
        !matches!(self.form, Form::Message { from, to, .. } if rank != from && rank != to)
    }

    pub(super) fn input_len(&self, rank: usize, size: usize) -> usize {
        match &self.form {
            Form::Scatter { root: giver } | Form::Message { from: giver, .. } if rank != *giver => {
                0
            }
            Form::ReduceScatter(_) | Form::Scatter { .. } | Form::AllToAll => self.count * size,
            Form::AllGatherInPlace | Form::ReduceScatterInPlace(_) => self.count * size,
            Form::ReduceScatterUneven { counts, .. } => counts.iter().sum(),
            Form::AllGatherUneven { counts } => counts[rank],
            Form::AllGatherInner { rows } => self.count * rows,
            Form::AllToAllUneven { counts } => counts[rank].iter().sum(),
            _ => self.count,
        }
    }

    /// The definition of each operation: what the output of `rank` consists of, in order.
    pub(super) fn output(&self, rank: usize, size: usize) -> Vec<Source> {
        let nth = |index: usize| index * self.count..(index + 1) * self.count;
        let from_each = |range: &dyn Fn(usize) -> Range<usize>| -> Vec<Source> {
            (0..size).map(|from| Source::Copy(from, range(from))).collect()
        };
        match &self.form {
            Form::Reduce { root, .. } if rank != *root => vec![Source::Copy(rank, nth(0))],
            Form::AllReduce(_) | Form::AllReduceInto(_) | Form::Reduce { .. } => {
                vec![Source::Reduction(nth(0))]
            }
            Form::ReduceScatter(_) => vec![Source::Reduction(nth(rank))],
            Form::ReduceScatterUneven { counts, .. } => vec![Source::Reduction(part(counts, rank))],
            Form::ReduceScatterInPlace(_) => {
                Vec::from_iter((0..size).map(|part| match part == rank {
                    true => Source::Reduction(nth(part)),
                    false => Source::Copy(rank, nth(part)),
                }))
            }
            Form::AllGatherInPlace => from_each(&nth),
            Form::Broadcast { root } => vec![Source::Copy(*root, nth(0))],
            // Away from the root the output may have any length, so try none and the full one.
            Form::Gather { root } if rank != *root => {
                vec![Source::Untouched(rank % 2 * self.count * size)]
            }
            Form::AllGather | Form::Gather { .. } => from_each(&|_| nth(0)),
            Form::AllGatherUneven { counts } => from_each(&|from| 0..counts[from]),
            Form::AllGatherInner { rows } => {
                (0..*rows).flat_map(|row| from_each(&|_| nth(row))).collect()
            }
            Form::Scatter { root } => vec![Source::Copy(*root, nth(rank))],
            Form::AllToAll => from_each(&|_| nth(rank)),
            Form::AllToAllUneven { counts } => from_each(&|from| part(&counts[from], rank)),
            Form::Message { from, to, .. } if rank == *to => vec![Source::Copy(*from, nth(0))],
            Form::Message { .. } => Vec::new(),
        }
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} of {}", self.form, self.dtype)?;
        match self.form {
            Form::ReduceScatterUneven { .. }
            | Form::AllGatherUneven { .. }
            | Form::AllToAllUneven { .. } => Ok(()),
            _ => write!(f, ", count {}", self.count),
        }
    }
}
