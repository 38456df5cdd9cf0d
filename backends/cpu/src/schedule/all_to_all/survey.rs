//! An even all-to-all ahead of an uneven one that goes by host, since a rank knows only its own counts.

use std::ops::Range;

use dist_core::backend::{Op, RawBuf};
use dist_core::{DType, OpKind};

use super::relayed::served;
use crate::schedule::{Area, Plan, Span, Work};

/// A rank tells each other where in its input that one's part begins and ends, how long its longest
/// part is, and how long its larger buffer.
const WORDS: usize = 4;

#[derive(Debug)]
pub(crate) struct Survey {
    size: usize,
    pub(in crate::schedule) told: Vec<u64>,
    /// As `told`. Then notes: for each rank that this one would relay to, for each rank of this
    /// host, where that part begins and ends.
    pub(in crate::schedule) heard: Vec<u64>,
    found: Option<(usize, usize)>,
}

impl Survey {
    /// `None` if `op` needs none.
    pub(crate) fn of(plan: &Plan, op: &Op<'_>) -> Option<Self> {
        let is_by_host =
            op.kind == OpKind::AllToAll && plan.hosts.most > 1 && plan.size > plan.sizes.peers;
        let longest = op.input_counts.filter(|_| is_by_host)?.iter().copied().max()?;
        let words =
            |it: Range<usize>| [it.start, it.end, longest, op.input.count.max(op.output.count)];
        let told = op.input_parts(plan.size).flat_map(words).map(|it| it as u64).collect();
        let heard = vec![0; WORDS * plan.size + 2 * plan.hosts.here().len() * served(plan).count()];
        Some(Self { size: plan.size, told, heard, found: None })
    }

    /// The call that makes it, to be scheduled with it.
    pub(crate) fn op(&mut self) -> Op<'static> {
        let buffer = |it: &mut Vec<u64>| RawBuf::host(it.as_mut_ptr().cast(), it.len(), DType::U64);
        Op::new(OpKind::AllToAll, buffer(&mut self.told), buffer(&mut self.heard))
    }

    /// While it is being made, takes its notes from what each rank of this host has `given`.
    pub(super) fn take_notes(
        &self,
        plan: &Plan,
        given: impl Fn(usize, usize) -> Span,
        work: &mut Vec<Work>,
    ) {
        let pairs =
            served(plan).flat_map(|to| (0..plan.hosts.here().len()).map(move |it| (it, to)));
        for (index, (local, to)) in pairs.enumerate().take_while(|_| self.found.is_none()) {
            let note =
                Span { area: Area::Output, start: 8 * (WORDS * self.size + 2 * index), len: 16 };
            Work::copy(work, Span { len: note.len, ..given(local, to) }, note);
        }
    }

    /// The error is a rank, how much it sends, and how much `op` expects instead.
    pub(crate) fn conclude(&mut self, op: &Op<'_>) -> Result<(), [usize; 3]> {
        let most = |word| (0..self.size).map(|it| self.heard[WORDS * it + word] as usize).max();
        self.found = most(2).zip(most(3));
        let counts = op.output_parts(self.size).enumerate();
        let mut counts = counts.map(|(rank, part)| [rank, self.part_from(rank).len(), part.len()]);
        counts.find(|[_, coming, expected]| coming != expected).map_or(Ok(()), Err)
    }

    /// The longest part and the largest buffer of any rank, once it has been made.
    pub(super) fn found(&self) -> Option<(usize, usize)> {
        self.found
    }

    /// Where this rank's part lies in the input of `rank`.
    pub(super) fn part_from(&self, rank: usize) -> Range<usize> {
        self.range_at(WORDS * rank)
    }

    pub(super) fn note(&self, index: usize) -> Range<usize> {
        self.range_at(WORDS * self.size + 2 * index)
    }

    fn range_at(&self, word: usize) -> Range<usize> {
        self.heard[word] as usize..self.heard[word + 1] as usize
    }
}
