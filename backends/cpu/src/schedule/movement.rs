//! Broadcast, all-gather, gather and scatter.
//!
//! A slice goes up from the ranks that give it, is redistributed among the hosts or spread to all
//! or both, and goes down to the ranks that want it. A large broadcast, or an all-gather from hosts
//! that own unevenly, is first redistributed so that all share the sending. A small gather or
//! scatter is spread, which takes no host more than one message a step.

use std::ops::Range;

use dist_core::OpKind::{self, AllGather, Broadcast, Gather, Scatter};
use dist_core::backend::Op;

use super::lane::Lane;
use super::map::Map;
use super::plan::Plan;
use super::slices::{Blocks, Slice, Slicing};
use super::step::Scratch;
use super::{Area, Pattern, Phase, Shape, Step, apart, rounds};

pub(super) struct Movement<'a> {
    slicing: Slicing<'a>,
    kind: OpKind,
    is_root: bool,
    root_host: usize,
    /// The root's index on its host.
    root_local: usize,
    spacing: Option<usize>,
    spreads: bool,
    radix: usize,
    /// Whether a carrier's messages use the caller's buffers, and no room of their own.
    is_direct: bool,
}

impl<'a> Movement<'a> {
    pub(super) fn new(plan: &'a Plan, op: &Op<'_>) -> Self {
        let (hosts, kind, count) = (&plan.hosts, op.kind, plan.hosts.count());
        let mut slicing = Slicing::new(plan, hosts, op, op.input.dtype.size());
        let root = if kind == AllGather { 0 } else { op.peer };
        let (root_host, is_root) = (hosts.of(root), plan.rank == root);
        let root_local = hosts.ranks[root_host].partition_point(|&rank| rank < root);
        let is_for_all = matches!(kind, AllGather | Broadcast);
        let spacing = slicing.spacing(plan).filter(|_| is_for_all);
        let spreads = is_for_all || count > 2 && slicing.bytes() <= plan.sizes.small_bytes;
        let radix = plan.radix(count, slicing.bytes());
        let is_plain = (!spreads || is_for_all && radix >= count)
            && slicing.has_plain_blocks()
            && (spacing.is_none() || slicing.has_plain_slices());
        if is_plain && hosts.most == 1 && spacing.is_none() {
            slicing.chunks = 1;
        }
        let is_direct = is_plain && (is_for_all || !hosts.has_board() || kind == Gather && is_root);
        Self { slicing, kind, is_root, root_host, root_local, spacing, spreads, radix, is_direct }
    }

    fn redistributes(&self) -> bool {
        self.spacing.is_some() || !self.spreads
    }

    fn given(&self, slice: &Slice<'_>) -> Map {
        match self.kind {
            Scatter if self.is_root => slice.in_whole(Area::Input),
            Scatter => slice.nowhere(),
            Broadcast => slice.in_own(Area::Output),
            _ => slice.in_own(Area::Input),
        }
    }

    /// What the other ranks of this host have given.
    fn posted(&self, slice: &Slice<'_>) -> Map {
        match self.kind {
            Scatter if self.is_root || self.root_host != self.slicing.hosts.host => slice.nowhere(),
            Scatter => slice.in_slot(Area::Posted(self.root_local)),
            _ => slice.posted_by_owners(),
        }
    }

    fn wanted(&self, slice: &Slice<'_>) -> Map {
        match self.kind {
            Gather if !self.is_root => slice.nowhere(),
            Scatter => slice.in_own(Area::Output),
            _ => slice.in_whole(Area::Output),
        }
    }

    /// The blocks that the hosts begin with, and those after any redistribution.
    fn blocks(&self, slice: &Slice<'_>) -> [Blocks; 2] {
        let owned = slice.owned.clone();
        let at_root =
            || Blocks::all_at(self.root_host, self.slicing.hosts.count(), slice.all().len());
        match (self.kind, self.spreads, self.spacing) {
            (_, _, Some(every)) => [owned, slice.owned.balanced(every)],
            (Scatter, true, _) => [at_root(), at_root()],
            (Scatter, false, _) => [at_root(), owned],
            (_, true, _) => [owned.clone(), owned],
            (_, false, _) => [owned, at_root()],
        }
    }

    /// What the ranks of this host want of other hosts.
    fn needed(&self, slice: &Slice<'_>) -> [Range<usize>; 2] {
        let host = self.slicing.hosts.host;
        match (self.kind, host == self.root_host) {
            (Gather, false) | (Scatter, true) => [0..0, 0..0],
            (Scatter, false) => [slice.owned.of(host), 0..0],
            _ => apart(&slice.all(), &slice.owned.of(host)),
        }
    }

    fn lane(&self, slice: &Slice<'_>) -> Lane<'_> {
        Lane { hosts: self.slicing.hosts, carrier: slice.carrier, radix: self.radix }
    }

    /// Where the carrier keeps the slice.
    fn room(&self, slice: &Slice<'_>, held: &Blocks) -> Map {
        let area = Scratch::Staged.area(slice.chunk % (self.shape().acrosses + 1));
        match self.is_direct {
            true => self.wanted(slice),
            false => self.lane(slice).room_to_spread(held, self.slicing.width, area),
        }
    }

    fn cross(&self, slice: &Slice<'_>, phase: usize, step: &mut Step) {
        let ([old, new], lane) = (self.blocks(slice), self.lane(slice));
        let (room, given) = (self.room(slice, &new), self.given(slice));
        let has_given_all = self.is_direct && !self.slicing.hosts.has_board() && phase == 0;
        if phase == 0 && !has_given_all {
            given.copy(&room, slice.all(), &mut step.before);
            self.posted(slice).copy(&room, slice.all(), &mut step.before);
        }
        let maps = [if has_given_all { &given } else { &room }, &room];
        match phase.checked_sub(usize::from(self.redistributes())) {
            None => lane.redistribute([&old, &new], maps, step),
            Some(round) => lane.spread(round, (&new, self.spacing.map(|_| &old)), maps, step),
        }
    }
}

impl Pattern for Movement<'_> {
    fn shape(&self) -> Shape {
        let (hosts, radix) = (self.slicing.hosts, self.radix);
        let spreading = if self.spreads { rounds(hosts.count(), radix) } else { 0 };
        Shape {
            chunks: self.slicing.chunks,
            ups: usize::from(hosts.most > 1),
            acrosses: usize::from(self.redistributes()) + spreading,
            radix: if self.redistributes() { radix.min(4) } else { radix },
        }
    }

    fn write(&self, phase: Phase, chunk: usize, step: &mut Step) {
        let has_board = self.slicing.hosts.has_board();
        for slice in &Vec::from_iter(self.slicing.slices(chunk)) {
            let is_mine = slice.is_mine();
            match phase {
                Phase::Up(_) if has_board => {
                    let outbox = slice.in_slot(Area::Outbox);
                    self.given(slice).copy(&outbox, slice.all(), &mut step.beside);
                }
                Phase::Across(phase) if phase < self.shape().acrosses => {
                    if is_mine {
                        self.cross(slice, phase, step);
                    }
                    if phase == 0 && !(is_mine && self.is_direct && has_board) {
                        let wanted = self.wanted(slice);
                        self.given(slice).copy(&wanted, slice.all(), &mut step.beside);
                        self.posted(slice).copy(&wanted, slice.all(), &mut step.beside);
                    }
                }
                Phase::Down if is_mine => {
                    let room = self.room(slice, &self.blocks(slice)[1]);
                    slice.hand_down(&room, &self.wanted(slice), &self.needed(slice), step);
                }
                Phase::End if !is_mine => {
                    slice.take_down(&self.wanted(slice), &self.needed(slice), step)
                }
                _ => {}
            }
        }
    }
}
