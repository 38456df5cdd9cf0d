//! Runs all ranks' schedules on made-up memory, with no buffering: a message moves only when both
//! of its ends wait for it. What works here cannot deadlock on full sockets.

use std::collections::{BTreeMap, VecDeque};

use super::super::{Area, Span, Step, Work};
use crate::reduce::Stage;

/// Stands for one byte. An element's value is in its first byte, and the others must be `FILLER`.
pub(super) type Cell = u32;
pub(super) const FILLER: Cell = 0xf111_e400;
pub(super) const UNWRITTEN: Cell = 0xdead_0000;

#[derive(Clone, Copy, Default, PartialEq)]
enum State {
    #[default]
    Ready,
    InRound,
    Exchanging,
}

#[derive(Default)]
pub(super) struct Rank {
    pub(super) steps: VecDeque<Step>,
    /// In place, the input is in the output's. Its own last slot is `Posted(0)`.
    pub(super) memory: BTreeMap<Area, Vec<Cell>>,
    pub(super) is_in_place: bool,
    state: State,
    /// A bit for each rank that this one has heard from, directly or not; and that with what has
    /// come in this step, which its own messages carry only in the next.
    heard: Vec<u64>,
    hearing: Vec<u64>,
}

impl Rank {
    fn locate(&self, span: Span) -> (Area, usize, usize) {
        let is_output = self.is_in_place && span.area == Area::Input;
        (if is_output { Area::Output } else { span.area }, span.start, span.end())
    }

    fn write(&mut self, span: Span, cells: &[Cell]) {
        if span.len == 0 {
            return assert!(cells.is_empty());
        }
        assert!(!matches!(span.area, Area::Input | Area::Posted(_)));
        let memory = self.memory.entry(span.area).or_default();
        if span.area != Area::Output && memory.len() < span.end() {
            memory.resize(span.end(), UNWRITTEN);
        }
        memory[span.start..span.end()].copy_from_slice(cells);
    }

    /// Nothing may write what is being sent, and receives may not overlap each other.
    fn check_overlaps(&self, step: &Step) {
        let sent = step.sends.iter().map(|&(_, span)| span);
        let received = || step.receives.iter().map(|&(_, span)| span);
        let on_board = |it: Span| matches!(it.area, Area::Outbox | Area::Posted(_));
        assert!(!sent.clone().chain(received()).any(on_board));
        let written = step.beside.iter().map(Work::target).chain(received()).map(|it| (it, true));
        let all = written.chain(sent.map(|span| (span, false))).filter(|(span, _)| span.len > 0);
        let mut all = Vec::from_iter(all.map(|(span, is_written)| (self.locate(span), is_written)));
        all.sort_unstable();
        let (mut read_to, mut written_to) = ((Area::Input, 0), (Area::Input, 0));
        for ((area, start, end), is_written) in all {
            assert!((area, start) >= written_to && (!is_written || (area, start) >= read_to));
            let reach = if is_written { &mut written_to } else { &mut read_to };
            *reach = (area, end).max(*reach);
        }
    }
}

pub(super) struct Machine<'a> {
    pub(super) ranks: Vec<Rank>,
    pub(super) hosts: &'a [Vec<usize>],
    /// With none, no data moves.
    pub(super) arithmetic: Option<Arithmetic>,
}

impl Machine<'_> {
    /// `here` is the host of `me`.
    fn read(&self, me: usize, here: &[usize], span: Span) -> Vec<Cell> {
        let (rank, area) = match self.ranks[me].locate(span).0 {
            Area::Posted(local) => (here[local], Area::Posted(0)),
            area => (me, area),
        };
        assert_ne!(area, Area::Outbox);
        let memory = self.ranks[rank].memory.get(&area).map_or(&[][..], |it| it);
        assert!(span.end() <= memory.len() || !matches!(area, Area::Input | Area::Output));
        (span.start..span.end()).map(|at| memory.get(at).copied().unwrap_or(UNWRITTEN)).collect()
    }

    fn work(&mut self, me: usize, here: &[usize], work: &Work) {
        let Some(arithmetic) = &self.arithmetic else { return };
        let target @ (area, start, end) = self.ranks[me].locate(work.target());
        for place in work.sources().iter().map(|&source| self.ranks[me].locate(source)) {
            assert!(place == target || area != place.0 || end <= place.1 || start >= place.2);
        }
        let mut sources = Vec::from_iter(work.sources().iter().map(|&it| self.read(me, here, it)));
        let cells = match *work {
            Work::Copy { .. } => sources.remove(0),
            Work::Reduce { count, stage, .. } => arithmetic.reduce(&sources, count, stage),
        };
        self.ranks[me].write(work.target(), &cells);
    }

    /// Takes `me` as far as it can go now, and returns the ranks that may go on because of it.
    fn advance(&mut self, me: usize, here: &[usize]) -> Vec<usize> {
        let mut woken = Vec::new();
        while let Some(step) = self.ranks[me].steps.pop_front() {
            if self.ranks[me].state == State::Ready {
                self.ranks[me].check_overlaps(&step);
                step.before.iter().chain(&step.beside).for_each(|work| self.work(me, here, work));
                self.ranks[me].state =
                    if step.has_round { State::InRound } else { State::Exchanging };
            }
            let outward = step.sends.iter().map(|&(peer, _)| (me, peer));
            let pairs = Vec::from_iter(outward.chain(step.receives.iter().map(|it| (it.0, me))));
            self.ranks[me].steps.push_front(step);
            if here.iter().all(|&rank| self.ranks[rank].state == State::InRound) {
                self.complete_round(here);
                woken.extend(here);
            }
            woken.extend(pairs.into_iter().filter(|&it| self.deliver(it)).map(|(a, b)| a + b - me));
            let rank = &mut self.ranks[me];
            if rank.state == State::InRound
                || rank.steps[0].sends.len() + rank.steps[0].receives.len() > 0
            {
                break;
            }
            rank.steps.pop_front();
            rank.state = State::Ready;
            rank.heard.clone_from(&rank.hearing);
        }
        woken
    }

    fn complete_round(&mut self, here: &[usize]) {
        let mut heard = self.ranks[here[0]].heard.clone();
        here.iter().for_each(|&rank| merge(&mut heard, &self.ranks[rank].heard));
        for &rank in here {
            let rank = &mut self.ranks[rank];
            let posted = rank.memory.remove(&Area::Outbox).unwrap_or_default();
            rank.memory.insert(Area::Posted(0), posted);
            merge(&mut rank.hearing, &heard);
            rank.state = State::Exchanging;
        }
    }

    /// Moves the next message between these two, if both wait for it.
    fn deliver(&mut self, (from, to): (usize, usize)) -> bool {
        let [sender, receiver] = self.ranks.get_disjoint_mut([from, to]).unwrap();
        if [sender.state, receiver.state] != [State::Exchanging; 2] {
            return false;
        }
        let (sends, receives) = (&mut sender.steps[0].sends, &mut receiver.steps[0].receives);
        let send = sends.iter().position(|it| it.0 == to);
        let Some((send, receive)) = send.zip(receives.iter().position(|it| it.0 == from)) else {
            return false;
        };
        let (source, target) = (sends.remove(send).1, receives.remove(receive).1);
        assert_eq!(source.len, target.len);
        merge(&mut receiver.hearing, &sender.heard);
        if self.arithmetic.is_some() {
            let cells = self.read(from, &[], source);
            self.ranks[to].write(target, &cells);
        }
        true
    }

    /// Runs every rank to its end, and checks that each has heard from all.
    pub(super) fn run(&mut self) {
        let size = self.ranks.len();
        let mut host_of = vec![0; size];
        for (host, ranks) in self.hosts.iter().enumerate() {
            ranks.iter().for_each(|&rank| host_of[rank] = host);
        }
        for (index, rank) in self.ranks.iter_mut().enumerate() {
            rank.heard = vec![0; size.div_ceil(64)];
            rank.heard[index / 64] |= 1 << (index % 64);
            rank.hearing = rank.heard.clone();
        }
        let (mut awake, mut is_awake) = (VecDeque::from_iter(0..size), vec![true; size]);
        while let Some(me) = awake.pop_front() {
            is_awake[me] = false;
            let woken = self.advance(me, &self.hosts[host_of[me]]);
            awake.extend(
                woken.into_iter().filter(|&it| !std::mem::replace(&mut is_awake[it], true)),
            );
        }
        for (index, rank) in self.ranks.iter().enumerate() {
            assert!(rank.steps.is_empty(), "rank {index} is stuck");
            let heard: u32 = rank.heard.iter().map(|word| word.count_ones()).sum();
            assert_eq!(heard as usize, size, "rank {index} finished without hearing from all");
        }
    }
}

fn merge(ours: &mut [u64], theirs: &[u64]) {
    ours.iter_mut().zip(theirs).for_each(|(ours, theirs)| *ours |= theirs);
}

#[derive(Clone, Copy)]
pub(super) struct Arithmetic {
    pub(super) width: usize,
    pub(super) partial_width: usize,
    pub(super) combine: fn(Cell, Cell) -> Cell,
}

impl Arithmetic {
    fn reduce(&self, sources: &[Vec<Cell>], count: usize, stage: Stage) -> Vec<Cell> {
        let width_of = |is_final| if is_final { self.width } else { self.partial_width };
        let width = width_of(stage.first);
        assert!(sources.iter().all(|source| source.len() == count * width));
        let element = |index: usize| {
            let values = sources.iter().map(|source| {
                let cells = &source[index * width..][..width];
                assert!(cells[0] != FILLER && cells[1..].iter().all(|&cell| cell == FILLER));
                cells[0]
            });
            let total = values.reduce(self.combine).unwrap();
            if stage.last { finish(total) } else { total }
        };
        encode((0..count).map(element), width_of(stage.last))
    }
}

/// Stands for an average's division, which must happen exactly once.
pub(super) fn finish(total: Cell) -> Cell {
    total.wrapping_mul(3)
}

pub(super) fn encode(values: impl IntoIterator<Item = Cell>, width: usize) -> Vec<Cell> {
    let cells = |value| [value].into_iter().chain(std::iter::repeat_n(FILLER, width - 1));
    values.into_iter().flat_map(cells).collect()
}
