//! One call on one layout: its schedules, and their result against what the call is defined to give.

use dist_core::backend::{Op, RawBuf};
use dist_core::{DType, GroupOptions, OpKind};

use super::super::{Area, Plan, Sizes, Step, Survey, steps};
use super::machine::{Arithmetic, Cell, Machine, Rank, UNWRITTEN, encode, finish};
use crate::config::{Config, Tuning};
use crate::reduce::partial_size;

pub(super) const COLLECTIVES: [OpKind; 9] = {
    use OpKind::*;
    [Barrier, AllReduce, Reduce, Broadcast, AllGather, Gather, Scatter, ReduceScatter, AllToAll]
};

/// Hosts of so many consecutive ranks.
pub(super) fn blocks(sizes: &[usize]) -> Vec<Vec<usize>> {
    let mut ranks = 0..;
    sizes.iter().map(|&size| ranks.by_ref().take(size).collect()).collect()
}

/// Ranks dealt out to the hosts in turn.
pub(super) fn cyclic(size: usize, hosts: usize) -> Vec<Vec<usize>> {
    (0..hosts).map(|host| (host..size).step_by(hosts).collect()).collect()
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Counts {
    Even,
    Uneven,
    /// The first ranks have nearly all.
    Skewed,
}

#[derive(Clone, Copy)]
pub(super) struct Case<'a> {
    pub(super) kind: OpKind,
    pub(super) size: usize,
    pub(super) hosts: &'a [Vec<usize>],
    pub(super) deterministic: bool,
    pub(super) dtype: DType,
    /// The elements of a buffer, or of one rank's part of it.
    pub(super) count: usize,
    pub(super) counts: Counts,
    pub(super) tuning: Tuning,
}

impl std::fmt::Debug for Case<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { kind, size, hosts, deterministic, dtype, count, counts, tuning } = self;
        let (first, tuning) = (&hosts[0], (tuning.tcp_chunk_bytes, tuning.tcp_peers));
        write!(
            f,
            "{kind} of {count} {dtype} ({counts:?}, in order: {deterministic}, {tuning:?}) "
        )?;
        write!(f, "by {size} ranks on {} hosts, the first with {first:?}", hosts.len())
    }
}

/// Names the case of a failed assertion.
struct Naming<'a>(&'a Case<'a>);

impl Drop for Naming<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("in {:?}", self.0);
        }
    }
}

fn value(rank: usize, index: usize) -> Cell {
    (rank as Cell).wrapping_mul(0x9e37_79b9).wrapping_add(index as Cell).wrapping_mul(0x85eb_ca6b)
}

impl<'a> Case<'a> {
    /// With the default settings.
    pub(super) fn new(kind: OpKind, hosts: &'a [Vec<usize>], count: usize) -> Self {
        let tuning = Config::from_options(&GroupOptions::default()).unwrap().tuning;
        let (size, dtype, counts) = (hosts.iter().map(Vec::len).sum(), DType::F32, Counts::Even);
        Self { kind, size, hosts, deterministic: false, dtype, count, counts, tuning }
    }

    pub(super) fn root(&self) -> usize {
        self.size * 2 / 3
    }

    /// The elements that go from one rank to another, in the calls that have parts.
    pub(super) fn between(&self, from: usize, to: usize) -> usize {
        let varying = match self.kind {
            OpKind::AllGather if self.counts != Counts::Even => from,
            OpKind::ReduceScatter if self.counts != Counts::Even => to,
            OpKind::AllToAll if self.counts != Counts::Even => from + 2 * to,
            _ => return self.count,
        };
        match self.counts {
            Counts::Skewed if varying % self.size < 2 => self.count * self.size / 2,
            Counts::Skewed => varying % 2,
            _ => self.count * (varying * 7 % 5) / 2,
        }
    }

    fn arithmetic(&self) -> Arithmetic {
        let in_order: fn(Cell, Cell) -> Cell = |a, b| a.wrapping_mul(31).wrapping_add(b);
        let combine = if self.deterministic { in_order } else { Cell::wrapping_add };
        Arithmetic {
            width: self.dtype.size(),
            partial_width: partial_size(self.dtype, None),
            combine,
        }
    }

    fn with_op<T>(&self, me: usize, then: impl FnOnce(&Op<'_>) -> T) -> T {
        let Self { kind, size, count, dtype, .. } = *self;
        let sent: Vec<_> = (0..size).map(|to| self.between(me, to)).collect();
        let received: Vec<_> = (0..size).map(|from| self.between(from, me)).collect();
        let at_root = if me == self.root() { size * count } else { 0 };
        let (input, output) = match kind {
            OpKind::Barrier => (0, 0),
            OpKind::AllGather => (sent[me], received.iter().sum()),
            OpKind::Gather => (count, at_root),
            OpKind::Scatter => (at_root, count),
            OpKind::ReduceScatter => (sent.iter().sum(), sent[me]),
            OpKind::AllToAll => (sent.iter().sum(), received.iter().sum()),
            _ => (count, count),
        };
        let buffer = |count| RawBuf::host(std::ptr::null_mut(), count, dtype);
        let mut op = Op::new(kind, buffer(input), buffer(output));
        op.peer = self.root();
        if self.counts != Counts::Even {
            op.input_counts =
                matches!(kind, OpKind::ReduceScatter | OpKind::AllToAll).then_some(&sent);
            op.output_counts =
                matches!(kind, OpKind::AllGather | OpKind::AllToAll).then_some(&received);
        }
        then(&op)
    }

    /// Checks the rule of first steps, and that the steps keep within a slot.
    fn schedule(&self, plan: &Plan, op: &Op<'_>, survey: Option<&Survey>) -> Vec<Step> {
        let (steps, hosts) = (Vec::from_iter(steps(plan, op, survey)), &plan.hosts);
        let is_on_board = |area| matches!(area, Area::Outbox | Area::Posted(_));
        let slots = || steps.iter().flat_map(Step::spans).filter(|it| is_on_board(it.area));
        assert!(slots().all(|it| hosts.has_board() && it.end() <= plan.sizes.slot_bytes()));
        let first = steps.iter().position(|it| it.sends.len() + it.receives.len() > 0);
        assert!(!hosts.has_board() || steps[0].has_round && first != Some(0));
        if hosts.local == 0 {
            let Step { sends, receives, .. } = &steps[first.unwrap()];
            assert!(sends.iter().any(|it| it.0 == self.hosts[hosts.ahead(1)][0]));
            assert!(receives.iter().any(|it| it.0 == self.hosts[hosts.behind(1)][0]));
        }
        steps
    }

    /// Makes the surveys, if the call needs them.
    fn survey(&self, plans: &[Plan], inspect: &mut impl FnMut(usize, &[Step])) -> Vec<Survey> {
        let of = |plan: &Plan| self.with_op(plan.rank, |op| Survey::of(plan, op));
        let mut surveys = Vec::from_iter(plans.iter().map_while(of));
        let begin = |(survey, plan): (&mut Survey, &Plan)| {
            let (op, mut rank) = (survey.op(), Rank::default());
            let steps = self.schedule(plan, &op, Some(survey));
            inspect(plan.rank, &steps);
            rank.steps = steps.into();
            rank.memory.insert(Area::Input, encode(survey.told.iter().map(|&it| it as Cell), 8));
            rank.memory.insert(Area::Output, vec![UNWRITTEN; op.output.bytes()]);
            rank
        };
        let ranks = Vec::from_iter(surveys.iter_mut().zip(plans).map(begin));
        if !ranks.is_empty() {
            let mut machine =
                Machine { ranks, hosts: self.hosts, arithmetic: Some(self.arithmetic()) };
            machine.run();
            for (me, (survey, rank)) in surveys.iter_mut().zip(machine.ranks).enumerate() {
                survey.heard =
                    rank.memory[&Area::Output].iter().step_by(8).map(|&it| it.into()).collect();
                self.with_op(me, |op| survey.conclude(op)).unwrap();
            }
        }
        surveys
    }

    /// Runs the case, with or without data, and shows each rank's steps to `inspect`.
    pub(super) fn run(
        &self,
        has_data: bool,
        mut inspect: impl FnMut(usize, &[Step]),
    ) -> Machine<'a> {
        let (_naming, sizes) = (Naming(self), Sizes::new(self.size, &self.tuning, false));
        let plan = |me| Plan::new(me, self.hosts.to_vec(), sizes, self.deterministic);
        let has_survey = self.with_op(0, |op| Survey::of(&plan(0), op).is_some());
        let plans = Vec::from_iter((0..self.size).filter(|_| has_survey).map(plan));
        let surveys = self.survey(&plans, &mut inspect);
        let mut begin = |me: usize, op: &Op<'_>| {
            let (mut steps, mut rank) =
                (self.schedule(&plan(me), op, surveys.get(me)), Rank::default());
            inspect(me, &steps);
            rank.is_in_place = matches!(op.kind, OpKind::Broadcast | OpKind::Reduce)
                || op.kind == OpKind::AllReduce && me % 2 == 1;
            if has_data {
                let values = encode((0..op.input.count).map(|it| value(me, it)), self.dtype.size());
                rank.memory.insert(Area::Output, vec![UNWRITTEN; op.output.bytes()]);
                rank.memory
                    .insert(if rank.is_in_place { Area::Output } else { Area::Input }, values);
            } else {
                steps.iter_mut().for_each(|step| (step.before, step.beside) = Default::default());
            }
            rank.steps = steps.into();
            rank
        };
        let ranks = (0..self.size).map(|me| self.with_op(me, |op| begin(me, op))).collect();
        let mut machine =
            Machine { ranks, hosts: self.hosts, arithmetic: has_data.then(|| self.arithmetic()) };
        machine.run();
        machine
    }

    /// Runs the case with data, and checks its result.
    pub(super) fn check(&self) {
        let Self { kind, size, count, .. } = *self;
        let (machine, arithmetic) = (self.run(true, |_, _| ()), self.arithmetic());
        let reduce = |index| {
            finish((0..size).map(|rank| value(rank, index)).reduce(arithmetic.combine).unwrap())
        };
        let of = |rank, start, len| (start..start + len).map(move |index| value(rank, index));
        let reduced: Vec<_> = if matches!(kind, OpKind::AllReduce | OpKind::Reduce) {
            (0..count).map(reduce).collect()
        } else {
            Vec::new()
        };
        // Where each rank's part for the rank being checked starts.
        let mut starts = vec![0; size];
        for (me, rank) in machine.ranks.iter().enumerate() {
            let from_each = |starts: &[usize]| {
                (0..size).flat_map(|from| of(from, starts[from], self.between(from, me))).collect()
            };
            let expected: Vec<_> = match kind {
                OpKind::Reduce if me != self.root() => of(me, 0, count).collect(),
                OpKind::AllReduce | OpKind::Reduce => reduced.clone(),
                OpKind::Broadcast => of(self.root(), 0, count).collect(),
                OpKind::Gather if me != self.root() => Vec::new(),
                OpKind::AllGather | OpKind::Gather => from_each(&vec![0; size]),
                OpKind::Scatter => of(self.root(), me * count, count).collect(),
                OpKind::ReduceScatter => {
                    (starts[0]..starts[0] + self.between(0, me)).map(reduce).collect()
                }
                OpKind::AllToAll => from_each(&starts),
                _ => Vec::new(),
            };
            assert!(
                rank.memory[&Area::Output] == encode(expected, arithmetic.width),
                "rank {me} of {self:?}"
            );
            starts
                .iter_mut()
                .enumerate()
                .for_each(|(from, start)| *start += self.between(from, me));
        }
    }
}
