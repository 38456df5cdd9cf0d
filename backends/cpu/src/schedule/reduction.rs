//! All-reduce, reduce and reduce-scatter.
//!
//! The ranks of a host post their inputs, and the carrier of a slice combines them, with the help
//! of the others if they are many. The hosts' partial results then meet in one of three [`Way`]s.
//! Where sums go in rank order, every rank counts as a host.

use std::ops::Range;

use dist_core::OpKind::{self, AllReduce, Reduce};
use dist_core::backend::Op;

use super::lane::Lane;
use super::map::Map;
use super::plan::Plan;
use super::slices::{Blocks, Slice, Slicing};
use super::step::Scratch;
use super::{Area, Pattern, Phase, Shape, Span, Step, piece, rounds};
use crate::reduce::{Stage, partial_size};

const WITHIN_HOST: Stage = Stage { first: true, last: false };

#[derive(Clone, Copy, PartialEq, Eq)]
enum Way {
    /// Every host gets all partial results, and combines them itself.
    Whole,
    /// Every host combines one block, which is then spread, or brought to its owners if need be.
    Blocks,
    /// Each adds its own to what the one before sends, and the last one's result is spread. That
    /// keeps the order among more ranks than may all send to each other.
    Chain,
}

pub(super) struct Reduction<'a> {
    slicing: Slicing<'a>,
    kind: OpKind,
    is_root: bool,
    way: Way,
    spacing: Option<usize>,
    radix: usize,
    ups: usize,
    /// How many phases across bring partial results together, and how many then move results.
    combining: usize,
    moving: usize,
    /// The size of an element that crosses before it is final.
    wide: usize,
    /// Whether those are the inputs themselves, and whether results go straight to the output.
    sends_inputs: bool,
    is_direct: bool,
}

impl<'a> Reduction<'a> {
    pub(super) fn new(plan: &'a Plan, op: &Op<'_>) -> Self {
        let (hosts, sizes, kind) =
            (plan.in_order.as_ref().unwrap_or(&plan.hosts), plan.sizes, op.kind);
        let (width, partial) = (op.input.dtype.size(), partial_size(op.input.dtype, op.reduce));
        let slicing = Slicing::new(plan, hosts, op, partial);
        let (count, bytes, is_in_order) = (hosts.count(), slicing.bytes(), plan.in_order.is_some());
        // Two hosts send the same bytes either way, so they save the step while one chunk does.
        let is_pair = count == 2 && (hosts.most == 1 || partial == width) && slicing.chunks == 1;
        let is_small = (count - 1) * bytes <= sizes.small_bytes;
        let way = match kind {
            AllReduce if is_pair || is_small => Way::Whole,
            _ if !is_in_order || count == 2 => Way::Blocks,
            _ if count * bytes <= sizes.slice_bytes => Way::Whole,
            _ if count <= sizes.peers => Way::Blocks,
            _ => Way::Chain,
        };
        let radix = match way {
            Way::Blocks if is_in_order => count,
            _ => plan.radix(count, bytes),
        };
        // A host that owns next to nothing sends nearly all anyway, so this costs no bytes.
        let owns_little = slicing.owned.lengths().any(|len| len * 12 <= slicing.owned.all().len());
        let spacing = match way {
            Way::Blocks if kind != AllReduce && owns_little => slicing.spacing(plan),
            Way::Chain => Some(count.div_ceil(sizes.peers)),
            _ => None,
        };
        let rounds = rounds(count, radix);
        let (combining, moving) = match way {
            Way::Whole => (rounds, 0),
            Way::Blocks if kind == AllReduce => (rounds, rounds),
            Way::Blocks => (rounds, usize::from(spacing.is_some())),
            Way::Chain => (count - 1, 1 + rounds),
        };
        let has_helpers = hosts.most > 2 * slicing.lanes
            && hosts.most * slicing.stride * width > 8 * sizes.small_bytes;
        let stays_narrow =
            hosts.most == 1 && (way == Way::Whole || way == Way::Blocks && rounds == 1);
        let wide = if stays_narrow { width } else { partial };
        let is_plain = match spacing.is_some() || way == Way::Whole {
            true => slicing.has_plain_slices(),
            false => slicing.has_plain_blocks(),
        };
        let is_root = plan.rank == op.peer;
        let wants_all = kind == AllReduce || kind == Reduce && is_root;
        let has_own_only = !hosts.has_board() && way == Way::Blocks && moving == 0;
        Self {
            kind,
            is_root,
            way,
            spacing,
            radix,
            ups: usize::from(hosts.most > 1) + usize::from(has_helpers),
            combining,
            moving,
            wide,
            sends_inputs: !hosts.has_board()
                && way != Way::Chain
                && rounds == 1
                && wide == width
                && is_plain,
            is_direct: has_own_only || wants_all && (rounds == 1 || moving == 0),
            slicing,
        }
    }

    fn wanted(&self, slice: &Slice<'_>) -> Map {
        match self.kind {
            AllReduce => slice.in_whole(Area::Output),
            Reduce if !self.is_root => slice.nowhere(),
            _ => slice.in_own(Area::Output),
        }
    }

    fn needed(&self, slice: &Slice<'_>) -> [Range<usize>; 1] {
        [if self.kind == AllReduce { slice.all() } else { slice.owned.of(self.slicing.hosts.host) }]
    }

    fn lane(&self, slice: &Slice<'_>) -> Lane<'_> {
        Lane { hosts: self.slicing.hosts, carrier: slice.carrier, radix: self.radix }
    }

    fn chain_end(&self, slice: &Slice<'_>) -> Blocks {
        let count = self.slicing.hosts.count();
        Blocks::all_at(count - 1, count, slice.all().len())
    }

    /// The blocks of the result that the hosts finish, or spread.
    fn blocks(&self, slice: &Slice<'_>) -> Blocks {
        match self.spacing {
            Some(every) if self.way == Way::Chain => self.chain_end(slice).balanced(every),
            Some(every) => slice.owned.balanced(every),
            None if self.kind == AllReduce => {
                Blocks::even(self.slicing.hosts.count(), slice.all().len())
            }
            None => slice.owned.clone(),
        }
    }

    /// Where the carrier keeps the result.
    fn room(&self, slice: &Slice<'_>) -> Map {
        let (width, area) =
            (self.slicing.width, Scratch::Staged.area(slice.chunk % (self.moving + 1)));
        match self.is_direct {
            true => self.wanted(slice),
            false => self.lane(slice).room_to_spread(&self.blocks(slice), width, area),
        }
    }

    /// Combines `range` of the inputs of this host's ranks.
    fn combine_inputs(
        &self,
        slice: &Slice<'_>,
        range: Range<usize>,
        to: &Map,
        work: &mut Vec<super::Work>,
    ) {
        let hosts = self.slicing.hosts;
        let input = |local| match local == hosts.local {
            true => slice.in_whole(Area::Input),
            false => slice.in_slot(Area::Posted(local)),
        };
        let inputs = Vec::from_iter((0..hosts.here().len()).map(input));
        to.reduce(&Vec::from_iter(&inputs), range, WITHIN_HOST, work);
    }

    /// What the rank with index `local` combines of the inputs on this host.
    fn share(&self, slice: &Slice<'_>, local: usize) -> Range<usize> {
        let (lanes, ranks) = (self.slicing.lanes, self.slicing.hosts.here().len());
        match self.ups {
            2 if local % lanes == slice.lane => {
                piece(slice.all().len(), (ranks - slice.lane).div_ceil(lanes), local / lanes)
            }
            1 if local == slice.carrier => slice.all(),
            _ => 0..0,
        }
    }

    fn go_up(&self, slice: &Slice<'_>, phase: usize, step: &mut Step) {
        let share = self.share(slice, self.slicing.hosts.local);
        if phase == 0 {
            let (input, outbox) = (slice.in_whole(Area::Input), slice.in_slot(Area::Outbox));
            for range in super::apart(&slice.all(), &share) {
                input.copy(&outbox, range, &mut step.beside);
            }
        } else if !share.is_empty() {
            let outbox = Map::packed(self.wide, [share.clone()], Area::Outbox, slice.partials_at());
            self.combine_inputs(slice, share, &outbox, &mut step.beside);
        }
    }

    /// Puts this host's partial result at `to`.
    fn collect(&self, slice: &Slice<'_>, to: &Map, step: &mut Step) {
        let hosts = self.slicing.hosts;
        if !hosts.has_board() && self.wide == self.slicing.width {
            slice.in_whole(Area::Input).copy(to, slice.all(), &mut step.before);
        } else if !hosts.has_board() || self.ups == 1 {
            self.combine_inputs(slice, slice.all(), to, &mut step.before);
        } else {
            let posted =
                |local| (self.share(slice, local), Area::Posted(local), slice.partials_at());
            let posted = Map::new(self.wide, (0..hosts.here().len()).map(posted));
            posted.copy(to, slice.all(), &mut step.before);
        }
    }

    /// Elements of the inputs' size are as good as inputs.
    fn stage(&self, last: bool) -> Stage {
        Stage { first: self.wide == self.slicing.width, last }
    }

    fn partial_area(&self, slice: &Slice<'_>) -> Area {
        Scratch::Partial.area(slice.chunk % (self.combining + 1))
    }

    fn cross_whole(&self, slice: &Slice<'_>, phase: usize, step: &mut Step) {
        let (hosts, lane, len) = (self.slicing.hosts, self.lane(slice), slice.all().len());
        let blocks = Blocks::of_lengths(vec![len; hosts.count()]);
        let gathered = lane.room_to_spread(&blocks, self.wide, self.partial_area(slice));
        let of = |host: usize| match gathered.span([blocks.of(host)]) {
            _ if self.sends_inputs && host == hosts.host => slice.in_whole(Area::Input),
            Span { area, start, .. } => Map::new(self.wide, [(slice.all(), area, start)]),
        };
        if phase == self.combining {
            let all = Vec::from_iter((0..hosts.count()).map(of));
            let sources = Vec::from_iter(&all);
            return self.room(slice).reduce(
                &sources,
                self.needed(slice)[0].clone(),
                self.stage(true),
                &mut step.before,
            );
        }
        let mut from = gathered.clone();
        if self.sends_inputs {
            let Span { area, start, .. } = of(hosts.host).span([slice.all()]);
            from = Map::new(self.wide, [(blocks.of(hosts.host), area, start)]);
        } else if phase == 0 {
            self.collect(slice, &of(hosts.host), step);
        }
        lane.spread(phase, (&blocks, None), [&from, &gathered], step);
    }

    fn cross_in_blocks(&self, slice: &Slice<'_>, phase: usize, step: &mut Step) {
        let (hosts, lane) = (self.slicing.hosts, self.lane(slice));
        let (blocks, room) = (self.blocks(slice), self.room(slice));
        let partial = match self.sends_inputs {
            true => slice.in_whole(Area::Input),
            false => lane.room_to_combine(&blocks, self.wide, self.partial_area(slice)),
        };
        let received = |round: usize| (self.wide, Scratch::Received.area(round));
        if phase == 0 && !self.sends_inputs {
            self.collect(slice, &partial, step);
        } else if (1..=self.combining).contains(&phase) {
            let arrivals = lane.arrivals(&blocks, phase - 1, received(phase - 1));
            let is_last = phase == self.combining;
            for (index, block) in lane.kept(&blocks, phase - 1).enumerate() {
                let shares = arrivals.iter().filter(|(_, _, count)| index < *count);
                let shares = shares.map(|(shift, map, _)| (hosts.behind(*shift), map));
                let mut sources = Vec::from_iter(shares.chain([(hosts.host, &partial)]));
                sources.sort_unstable_by_key(|&(host, _)| host);
                let sources = Vec::from_iter(sources.into_iter().map(|(_, map)| map));
                if sources.len() > 1 {
                    let to = if is_last { &room } else { &partial };
                    to.reduce(&sources, block, self.stage(is_last), &mut step.before);
                }
            }
        }
        match phase.checked_sub(self.combining) {
            None => lane.combine(phase, &blocks, &partial, received(phase), step),
            Some(round) if round == self.moving => {}
            Some(round) if self.kind == AllReduce => {
                lane.spread(round, (&blocks, None), [&room; 2], step)
            }
            Some(_) => lane.redistribute([&blocks, &slice.owned], [&room; 2], step),
        }
    }

    fn cross_along_chain(&self, slice: &Slice<'_>, phase: usize, step: &mut Step) {
        let (host, lane, all) = (self.slicing.hosts.host, self.lane(slice), slice.all());
        let [own, received] = [Scratch::Partial, Scratch::Received]
            .map(|it| Map::packed(self.wide, [all.clone()], it.area(0), 0));
        if phase == host {
            self.collect(slice, &own, step);
            let is_last = host == self.combining;
            if host > 0 {
                let to = if is_last { &self.room(slice) } else { &own };
                to.reduce(&[&received, &own], all.clone(), self.stage(is_last), &mut step.before);
            }
        }
        let Some(moved) = phase.checked_sub(self.combining) else {
            let span_if =
                |it: bool, map: &Map| if it { map.span([all.clone()]) } else { Span::NOTHING };
            return lane.shift(
                1,
                span_if(phase == host, &own),
                span_if(phase + 1 == host, &received),
                step,
            );
        };
        let (end, blocks, room) = (self.chain_end(slice), self.blocks(slice), self.room(slice));
        if moved == 0 {
            lane.redistribute([&end, &blocks], [&room; 2], step);
        } else if moved < self.moving {
            lane.spread(moved - 1, (&blocks, Some(&end)), [&room; 2], step);
        }
    }
}

impl Pattern for Reduction<'_> {
    fn shape(&self) -> Shape {
        let radix = if self.spacing.is_some() { self.radix.min(4) } else { self.radix };
        Shape {
            chunks: self.slicing.chunks,
            ups: self.ups,
            acrosses: self.combining + self.moving,
            radix,
        }
    }

    fn write(&self, phase: Phase, chunk: usize, step: &mut Step) {
        let hosts = self.slicing.hosts;
        if let (Way::Chain, Phase::Across(link)) = (self.way, phase)
            && link < self.combining
            && !(link..=link + 1).contains(&hosts.host)
        {
            return;
        }
        for slice in &Vec::from_iter(self.slicing.slices(chunk)) {
            match (phase, slice.is_mine(), self.way) {
                (Phase::Up(phase), ..) if hosts.has_board() => self.go_up(slice, phase, step),
                (Phase::Across(phase), true, Way::Whole) => self.cross_whole(slice, phase, step),
                (Phase::Across(phase), true, Way::Blocks) => {
                    self.cross_in_blocks(slice, phase, step)
                }
                (Phase::Across(phase), true, Way::Chain) => {
                    self.cross_along_chain(slice, phase, step)
                }
                (Phase::Down, true, _) => slice.hand_down(
                    &self.room(slice),
                    &self.wanted(slice),
                    &self.needed(slice),
                    step,
                ),
                (Phase::End, false, _) => {
                    slice.take_down(&self.wanted(slice), &self.needed(slice), step)
                }
                _ => {}
            }
        }
    }
}
