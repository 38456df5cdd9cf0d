//! How a call's elements are cut up, and who carries which.
//!
//! A chunk has a *slice* for each *lane*: one rank of every host, which carry it between the hosts
//! for all their ranks. Lanes take turns. A slice has the same fraction of what each host's ranks
//! own, host after host, so all hosts have work in it however ranks are placed.

use std::ops::Range;

use dist_core::OpKind;
use dist_core::backend::Op;

use super::map::Map;
use super::plan::{Hosts, Plan};
use super::{Area, Step, common, piece};

/// A slice cut into a block for each host.
#[derive(Clone, Debug)]
pub(super) struct Blocks(Vec<usize>);

impl Blocks {
    pub(super) fn of_lengths(lengths: impl IntoIterator<Item = usize>) -> Self {
        let mut ends = vec![0];
        lengths.into_iter().for_each(|len| ends.push(ends[ends.len() - 1] + len));
        Self(ends)
    }

    pub(super) fn even(hosts: usize, len: usize) -> Self {
        Self::of_lengths((0..hosts).map(|host| piece(len, hosts, host).len()))
    }

    pub(super) fn all_at(host: usize, hosts: usize, len: usize) -> Self {
        Self::of_lengths((0..hosts).map(|it| if it == host { len } else { 0 }))
    }

    pub(super) fn of(&self, host: usize) -> Range<usize> {
        self.0[host]..self.0[host + 1]
    }

    pub(super) fn all(&self) -> Range<usize> {
        0..self.0[self.0.len() - 1]
    }

    pub(super) fn lengths(&self) -> impl Iterator<Item = usize> {
        self.0.windows(2).map(|ends| ends[1] - ends[0])
    }

    /// Blocks for every `every`th of three or more hosts to pass to all, so that the busiest sends
    /// the least. A host sends what it owns once, and its new block to all but itself and an owner.
    pub(super) fn balanced(&self, every: usize) -> Self {
        let (hosts, len) = (self.0.len() - 1, self.all().len());
        let mut owned = Vec::from_iter(self.lengths().step_by(every));
        owned.sort_unstable();
        // The hosts that own least are filled up to one level.
        let mut load = (hosts - 2) * len;
        let levels = owned.iter().zip(1..).map(|(own, count)| {
            load += own;
            load / count + 1
        });
        let level = levels.min().unwrap_or(1);
        let weight = |(host, own)| if host % every == 0 { level.saturating_sub(own) } else { 0 };
        let weights = Self::of_lengths(self.lengths().enumerate().map(weight));
        let total = weights.all().len() as u128;
        Self(weights.0.iter().map(|&sum| (sum as u128 * len as u128 / total) as usize).collect())
    }
}

/// What one rank owns: it gives it in a gather, and gets it in a scatter.
#[derive(Clone, Copy)]
struct Part {
    host: usize,
    local: usize,
    len: usize,
    /// Where it begins among its host's elements, and among all in rank order.
    in_host: usize,
    in_whole: usize,
}

pub(super) struct Slicing<'a> {
    pub(super) hosts: &'a Hosts,
    pub(super) width: usize,
    region_bytes: usize,
    /// Host after host, and none empty. In a call on one buffer, the root owns all of it.
    parts: Vec<Part>,
    pub(super) owned: Blocks,
    pub(super) chunks: usize,
    pub(super) lanes: usize,
    /// No slice is longer.
    pub(super) stride: usize,
}

impl<'a> Slicing<'a> {
    /// On its way an element takes up to `wide` bytes.
    pub(super) fn new(plan: &Plan, hosts: &'a Hosts, op: &Op<'_>, wide: usize) -> Self {
        let len = |rank: usize| match (op.kind, op.input_counts.or(op.output_counts)) {
            (_, Some(counts)) => counts[rank],
            (OpKind::AllGather | OpKind::Gather, _) => op.input.count,
            (OpKind::ReduceScatter | OpKind::Scatter, _) => op.output.count,
            (OpKind::AllReduce, _) if rank == 0 => op.input.count,
            (OpKind::Broadcast | OpKind::Reduce, _) if rank == op.peer => op.input.count,
            _ => 0,
        };
        let (whole, mut parts) = (Blocks::of_lengths((0..plan.size).map(len)), Vec::new());
        let owned = Blocks::of_lengths(hosts.ranks.iter().enumerate().map(|(host, ranks)| {
            ranks.iter().enumerate().fold(0, |in_host, (local, &rank)| {
                let (len, in_whole) = (len(rank), whole.of(rank).start);
                parts.extend((len > 0).then_some(Part { host, local, len, in_host, in_whole }));
                in_host + len
            })
        }));
        let (sizes, bytes) = (plan.sizes, owned.all().len() * wide);
        // A lane's messages to all hosts are large from here on.
        let worth_a_lane = (hosts.count() * sizes.small_bytes).max(1);
        // One that passes a board is copied more often, and should stay in the cache.
        let slice_bytes = (sizes.slice_bytes / hosts.most.min(2)).max(worth_a_lane);
        let chunks = bytes.div_ceil((hosts.fewest * slice_bytes).min(sizes.chunk_bytes)).max(1);
        let lanes = (bytes / chunks / worth_a_lane).clamp(1, hosts.fewest);
        let stride = owned.lengths().map(|len| len.div_ceil(chunks * lanes)).sum();
        let (width, region_bytes) = (op.input.dtype.size(), sizes.region_bytes);
        Self { hosts, width, region_bytes, parts, owned, chunks, lanes, stride }
    }

    pub(super) fn bytes(&self) -> usize {
        self.owned.all().len() * self.width
    }

    /// Whether each host's block of a slice is one run of the caller's buffer.
    pub(super) fn has_plain_blocks(&self) -> bool {
        self.hosts.is_in_order || self.has_plain_slices()
    }

    /// Whether all of a slice is.
    pub(super) fn has_plain_slices(&self) -> bool {
        self.parts.len() <= 1
    }

    /// If the hosts own so unevenly that [`balanced`](Blocks::balanced) blocks pay, its argument.
    pub(super) fn spacing(&self, plan: &Plan) -> Option<usize> {
        let (hosts, most) = (self.hosts.count(), self.owned.lengths().max().unwrap_or(0));
        let is_uneven = most * hosts > self.owned.all().len() / 20 * 21 + hosts;
        let carriers = self.bytes() / (plan.sizes.small_bytes / 2).max(1);
        (hosts > 2 && is_uneven && carriers > 2)
            .then(|| hosts.div_ceil(carriers.min(plan.sizes.peers)))
    }

    pub(super) fn slices(&self, chunk: usize) -> impl Iterator<Item = Slice<'_>> {
        (0..self.lanes).map(move |lane| {
            let (index, count) = (chunk * self.lanes + lane, self.chunks * self.lanes);
            let window = |host: usize| piece(self.owned.of(host).len(), count, index);
            let owned = Blocks::of_lengths((0..self.hosts.count()).map(|it| window(it).len()));
            let cut = |part: &Part| {
                let window = window(part.host);
                let run = common(&window, &(part.in_host..part.in_host + part.len));
                let at = owned.of(part.host).start + run.start - window.start;
                (!run.is_empty()).then(|| (at..at + run.len(), *part, run.start - part.in_host))
            };
            let runs = self.parts.iter().filter_map(cut).collect();
            Slice { slicing: self, chunk, lane, carrier: index % self.hosts.fewest, owned, runs }
        })
    }
}

pub(super) struct Slice<'a> {
    slicing: &'a Slicing<'a>,
    pub(super) chunk: usize,
    pub(super) lane: usize,
    /// The index on each host of the rank that carries it.
    pub(super) carrier: usize,
    pub(super) owned: Blocks,
    /// Its elements, whose they are, and where they begin in that part.
    runs: Vec<(Range<usize>, Part, usize)>,
}

impl Slice<'_> {
    pub(super) fn all(&self) -> Range<usize> {
        self.owned.all()
    }

    pub(super) fn is_mine(&self) -> bool {
        self.carrier == self.slicing.hosts.local
    }

    /// In a buffer that holds all parts, in rank order.
    pub(super) fn in_whole(&self, area: Area) -> Map {
        let width = self.slicing.width;
        let place = |(run, part, at): &(Range<usize>, Part, _)| {
            (run.clone(), area, (part.in_whole + at) * width)
        };
        Map::new(width, self.runs.iter().map(place))
    }

    /// In a buffer that holds this rank's part.
    pub(super) fn in_own(&self, area: Area) -> Map {
        let Slicing { hosts, width, .. } = *self.slicing;
        let mine =
            self.runs.iter().filter(|(_, it, _)| (it.host, it.local) == (hosts.host, hosts.local));
        Map::new(width, mine.map(|(run, _, at)| (run.clone(), area, at * width)))
    }

    pub(super) fn nowhere(&self) -> Map {
        Map::new(self.slicing.width, None)
    }

    /// On its way up, in the first region of a slot.
    pub(super) fn in_slot(&self, area: Area) -> Map {
        let Slicing { width, stride, .. } = *self.slicing;
        Map::new(width, [(self.all(), area, self.lane * stride * width)])
    }

    /// The parts that the other ranks of this host have put there.
    pub(super) fn posted_by_owners(&self) -> Map {
        let Slicing { hosts, width, stride, .. } = *self.slicing;
        let others =
            self.runs.iter().filter(|(_, it, _)| it.host == hosts.host && it.local != hosts.local);
        let place = |(run, part, _): &(Range<usize>, Part, _)| {
            (run.clone(), Area::Posted(part.local), (self.lane * stride + run.start) * width)
        };
        Map::new(width, others.map(place))
    }

    /// Where a slot's second region begins, for the partial results of a host.
    pub(super) fn partials_at(&self) -> usize {
        self.slicing.region_bytes
    }

    fn on_way_down(&self, area: Area) -> Map {
        Map::new(self.slicing.width, [(self.all(), area, 2 * self.slicing.region_bytes)])
    }

    /// Has the carrier, which has `ranges` at `from`, post them and take what it has `wanted`.
    pub(super) fn hand_down(
        &self,
        from: &Map,
        wanted: &Map,
        ranges: &[Range<usize>],
        step: &mut Step,
    ) {
        let outbox = self.slicing.hosts.has_board().then(|| self.on_way_down(Area::Outbox));
        for to in outbox.iter().chain([wanted]) {
            ranges.iter().for_each(|range| from.copy(to, range.clone(), &mut step.beside));
        }
    }

    /// Has another rank take what it has `wanted` of those.
    pub(super) fn take_down(&self, wanted: &Map, ranges: &[Range<usize>], step: &mut Step) {
        let posted = self.on_way_down(Area::Posted(self.carrier));
        ranges.iter().for_each(|range| posted.copy(wanted, range.clone(), &mut step.beside));
    }
}
