//! All-to-all. Every byte crosses once whichever way it goes, so the ways differ in their messages.
//!
//! | way | for | messages between two hosts | sockets a rank |
//! |---|---|---|---|
//! | [`Direct`] | few ranks, or one a host | one for each pair of ranks | one for each other rank |
//! | [`Gathered`] | small parts | one | one for each host, shared among a host's ranks |
//! | [`Relayed`] | large parts, many ranks | one for each receiving rank | one for each host |

mod gathered;
mod relayed;
mod survey;

use std::ops::Range;

use dist_core::backend::Op;
use gathered::Gathered;
use relayed::Relayed;
pub(crate) use survey::Survey;

use super::plan::Plan;
use super::slices::Blocks;
use super::{Area, Pattern, Phase, Shape, Span, Step, Work, follow};

const PEERS_AT_ONCE: usize = 16;

pub(super) fn steps<'a>(
    plan: &'a Plan,
    op: &Op<'_>,
    survey: Option<&'a Survey>,
) -> Box<dyn Iterator<Item = Step> + 'a> {
    let parts = Parts::new(plan, op, survey);
    if plan.hosts.most > 1 && (op.input_counts.is_none() || survey.is_some()) {
        let even = (op.input.count / plan.size, op.input.count);
        let (longest, largest) = survey.and_then(Survey::found).unwrap_or(even);
        if Gathered::suits(plan, longest * parts.width) {
            return follow(plan, Gathered { plan, parts, survey, longest });
        }
        if plan.size > plan.sizes.peers {
            let chunks = (largest * parts.width).div_ceil(plan.sizes.chunk_bytes).max(1);
            return follow(plan, Relayed { plan, parts, survey, chunks });
        }
    }
    // All ranks must come to the same number, and none knows the others' uneven counts.
    let part_bytes = if op.input_counts.is_none() { parts.to(0).len } else { 0 };
    let at_once = (2 * plan.sizes.slice_bytes / part_bytes.max(1)).clamp(1, PEERS_AT_ONCE);
    follow(plan, Direct { plan, parts, at_once })
}

/// The caller's buffers, cut into a part for each rank.
struct Parts {
    width: usize,
    input: Blocks,
    output: Blocks,
}

impl Parts {
    fn new(plan: &Plan, op: &Op<'_>, survey: Option<&Survey>) -> Self {
        let input = Blocks::of_lengths(op.input_parts(plan.size).map(|part| part.len()));
        let output = match survey.is_some_and(|it| it.found().is_none()) {
            // A survey's own output has its notes after the parts.
            true => input.clone(),
            false => Blocks::of_lengths(op.output_parts(plan.size).map(|part| part.len())),
        };
        Self { width: op.input.dtype.size(), input, output }
    }

    fn span(&self, area: Area, elements: Range<usize>) -> Span {
        Span { area, start: elements.start * self.width, len: elements.len() * self.width }
    }

    fn to(&self, rank: usize) -> Span {
        self.span(Area::Input, self.input.of(rank))
    }

    fn from(&self, rank: usize) -> Span {
        self.span(Area::Output, self.output.of(rank))
    }
}

struct Direct<'a> {
    plan: &'a Plan,
    parts: Parts,
    /// How many ranks it sends to in a step: fewer if their parts would crowd each other out of the cache.
    at_once: usize,
}

impl Pattern for Direct<'_> {
    fn shape(&self) -> Shape {
        let acrosses = (self.plan.size - 1).div_ceil(self.at_once);
        Shape { chunks: 1, ups: 0, acrosses, radix: self.at_once + 1 }
    }

    /// Empty parts are sent too, so that their receivers see if they expect more.
    fn write(&self, phase: Phase, _: usize, step: &mut Step) {
        let (Phase::Across(phase), &Plan { rank, size, .. }) = (phase, self.plan) else { return };
        if phase == 0 {
            Work::copy(&mut step.beside, self.parts.to(rank), self.parts.from(rank));
        }
        for shift in (1 + phase * self.at_once..size).take(self.at_once) {
            let (to, from) = ((rank + shift) % size, (rank + size - shift) % size);
            step.sends.push((to, self.parts.to(to)));
            step.receives.push((from, self.parts.from(from)));
        }
    }
}
