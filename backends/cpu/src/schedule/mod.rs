//! Collectives between hosts, as steps of messages and rounds on each host's board. There are no
//! sockets or clocks here, so the tests run these for thousands of ranks.
//!
//! A call is cut into chunks, and each chunk passes through the same [`Phase`]s: up from a host's
//! ranks to those that speak for it, across to other hosts, and down again. Chunk `c` is in its
//! phase `p` at step `c + p`, so the board and the network are busy at once.
//!
//! Every schedule keeps two rules, which make a mismatch an error and never a hang or a wrong sum:
//! - It begins with a round on the board, and then each host's first rank sends to the next host's.
//!   If any two ranks differ in their calls, one of these shows it.
//! - No rank finishes before it has heard, directly or not, from every other.

mod all_to_all;
mod lane;
mod map;
mod movement;
mod plan;
mod reduction;
#[cfg(test)]
mod simulation;
mod slices;
mod step;

use std::ops::Range;

pub(crate) use all_to_all::Survey;
use dist_core::OpKind;
use dist_core::backend::Op;
pub(crate) use plan::{Plan, Sizes};
pub(crate) use step::{Area, Span, Step, Work};

/// Hosts hear from each other again after so many steps. Else one that only sends could get any
/// distance ahead, and its messages pile up.
const HEAR_EVERY: usize = 16;

#[derive(Clone, Copy, Debug)]
enum Phase {
    /// Ends with a round, after which the next phase reads what was posted.
    Up(usize),
    /// Ends with messages. One more than the [`Shape`] has comes just ahead of `Down`, in its step.
    Across(usize),
    /// Ends with a round.
    Down,
    End,
}

#[derive(Clone, Copy, Debug)]
struct Shape {
    chunks: usize,
    /// How many phases go up. With none, the call's data stays off the boards.
    ups: usize,
    acrosses: usize,
    /// A host hears from all in rounds of this many, itself included.
    radix: usize,
}

/// One kind of call's work in each phase.
trait Pattern {
    fn shape(&self) -> Shape;
    fn write(&self, phase: Phase, chunk: usize, step: &mut Step);
}

struct Barrier;

impl Pattern for Barrier {
    fn shape(&self) -> Shape {
        Shape { chunks: 1, ups: 0, acrosses: 0, radix: 2 }
    }

    fn write(&self, _: Phase, _: usize, _: &mut Step) {}
}

/// This rank's part in the collective `op`, which has had its survey if it [needs](Survey::of) one.
pub(crate) fn steps<'a>(
    plan: &'a Plan,
    op: &'a Op<'a>,
    survey: Option<&'a Survey>,
) -> Box<dyn Iterator<Item = Step> + 'a> {
    use OpKind::*;
    match op.kind {
        AllReduce | Reduce | ReduceScatter => follow(plan, reduction::Reduction::new(plan, op)),
        Broadcast | AllGather | Gather | Scatter => follow(plan, movement::Movement::new(plan, op)),
        AllToAll => all_to_all::steps(plan, op, survey),
        // Its rank may leave at once, so nothing that others need may wait for the round.
        _ if op.is_refusal_notice() => {
            let mut step = Step { has_round: plan.hosts.has_board(), ..Step::default() };
            hear(plan, 2, 0, &mut step);
            Box::new([step].into_iter())
        }
        _ => follow(plan, self::Barrier),
    }
}

fn follow<'a>(plan: &'a Plan, pattern: impl Pattern + 'a) -> Box<dyn Iterator<Item = Step> + 'a> {
    let Shape { chunks, ups, acrosses, radix } = pattern.shape();
    let boards = usize::from(plan.hosts.most > 1);
    // The steps at which the first chunk goes across, at which it goes down, and by which the
    // hosts have heard from each other.
    let across = ups.max(boards);
    let (down, heard) = (across + acrosses, across + rounds(plan.hosts.count(), radix));
    let count = (down + chunks).max(heard) + boards;
    let step = move |index: usize| {
        let mut step = Step::default();
        let mut has_round = index == 0 || index == heard.max(down);
        for age in (index + 1).saturating_sub(chunks)..=index.min(down + 1) {
            let mut write = |phase| pattern.write(phase, index - age, &mut step);
            if age < ups {
                write(Phase::Up(age));
            } else if (across..=down).contains(&age) {
                write(Phase::Across(age - across));
            } else if age > down && ups > 0 {
                write(Phase::End);
            }
            if age == down {
                write(Phase::Down);
            }
            has_round |= ups > 0 && (age < ups || age == down);
        }
        let round = index.checked_sub(across).map(|it| it % HEAR_EVERY.max(heard - across));
        if let Some(round) = round.filter(|it| across + it < heard) {
            hear(plan, radix, round, &mut step);
        }
        Step { has_round: has_round && plan.hosts.has_board(), ..step }
    };
    Box::new((0..count).map(step).filter(|step| !step.is_empty()))
}

/// Makes `step` a round of a barrier between the hosts' first ranks, with empty messages where it
/// has no others.
fn hear(plan: &Plan, radix: usize, round: usize, step: &mut Step) {
    let hosts = &plan.hosts;
    if hosts.local > 0 {
        return;
    }
    for shift in shifts(hosts.count(), radix, round) {
        let ends =
            [(&mut step.sends, hosts.ahead(shift)), (&mut step.receives, hosts.behind(shift))];
        for (transfers, host) in ends {
            let leader = hosts.ranks[host][0];
            if transfers.iter().all(|&(rank, _)| rank != leader) {
                transfers.push((leader, Span::NOTHING));
            }
        }
    }
}

/// How many rounds it takes `hosts` to hear from each other, `radix` at a time.
fn rounds(hosts: usize, radix: usize) -> usize {
    (hosts - 1).checked_ilog(radix).map_or(0, |last| last as usize + 1)
}

/// How far ahead the hosts are that one sends to in such a round.
fn shifts(hosts: usize, radix: usize, round: usize) -> impl Iterator<Item = usize> {
    let distance = radix.pow(round as u32);
    (distance..hosts.min(distance * radix)).step_by(distance)
}

/// Piece `index` of `count` elements cut into `pieces`, whose lengths differ by one at most.
fn piece(count: usize, pieces: usize, index: usize) -> Range<usize> {
    let start = |index: usize| index * (count / pieces) + index.min(count % pieces);
    start(index)..start(index + 1)
}

/// What two ranges have in common.
fn common(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    let start = a.start.max(b.start);
    start..a.end.min(b.end).max(start)
}

/// What lies in `a`, before and after `b`.
fn apart(a: &Range<usize>, b: &Range<usize>) -> [Range<usize>; 2] {
    match b.is_empty() {
        true => [a.clone(), 0..0],
        false => [common(a, &(0..b.start)), common(a, &(b.end..usize::MAX))],
    }
}
