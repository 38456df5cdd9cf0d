//! All-to-all. Every byte crosses once whichever way it goes, so the ways differ in their messages.
//!
//! | way | for | messages between two hosts | sockets a rank |
//! |---|---|---|---|
//! | direct | few ranks, or one a host | one for each pair of ranks | one for each other rank |
//! | gathered | small parts | one | one for each host, shared among a host's ranks |
//! | relayed | large parts, many ranks | one for each receiving rank | one for each host |

use std::ops::Range;

use dist_core::backend::{Op, RawBuf};
use dist_core::{DType, OpKind};

use super::plan::Plan;
use super::slices::Blocks;
use super::step::Scratch;
use super::{Area, Pattern, Phase, Shape, Span, Step, Work, common};

const PEERS_AT_ONCE: usize = 16;

/// The caller's buffers, cut into a part for each rank.
struct Parts {
    width: usize,
    input: Blocks,
    output: Blocks,
}

impl Parts {
    fn new(plan: &Plan, op: &Op<'_>) -> Self {
        let input = Blocks::of_lengths(op.input_parts(plan.size).map(|part| part.len()));
        let output = Blocks::of_lengths(op.output_parts(plan.size).map(|part| part.len()));
        Self { width: op.input.dtype.size(), input, output }
    }

    fn span(&self, area: Area, elements: Range<usize>) -> Span {
        Span { area, start: elements.start * self.width, len: elements.len() * self.width }
    }

    /// What `rank`'s part in `area` has of the elements `window`.
    fn of(&self, area: Area, rank: usize, window: &Range<usize>) -> Span {
        let part = if area == Area::Input { &self.input } else { &self.output }.of(rank);
        let run = common(&(0..part.len()), window);
        let start = part.start + run.start.min(part.len());
        self.span(area, start..start + run.len())
    }
}

pub(super) struct Direct<'a> {
    plan: &'a Plan,
    parts: Parts,
}

impl<'a> Direct<'a> {
    pub(super) fn new(plan: &'a Plan, op: &Op<'_>) -> Self {
        Self { plan, parts: Parts::new(plan, op) }
    }
}

impl Pattern for Direct<'_> {
    fn shape(&self) -> Shape {
        let acrosses = (self.plan.size - 1).div_ceil(PEERS_AT_ONCE);
        Shape { chunks: 1, ups: 0, acrosses, radix: PEERS_AT_ONCE + 1 }
    }

    /// Empty parts are sent too, so that their receivers see if they expect more.
    fn write(&self, phase: Phase, _: usize, step: &mut Step) {
        let (Phase::Across(phase), &Plan { rank, size, .. }) = (phase, self.plan) else { return };
        let part = |area, rank| self.parts.of(area, rank, &(0..usize::MAX));
        if phase == 0 {
            Work::copy(&mut step.beside, part(Area::Input, rank), part(Area::Output, rank));
        }
        for shift in (1 + phase * PEERS_AT_ONCE..size).take(PEERS_AT_ONCE) {
            let (to, from) = ((rank + shift) % size, (rank + size - shift) % size);
            step.sends.push((to, part(Area::Input, to)));
            step.receives.push((from, part(Area::Output, from)));
        }
    }
}

/// An even all-to-all ahead of an uneven one that goes by host. Each rank tells each other how much
/// it has for it, and its longest part; and a relay notes what its host has for those it serves.
#[derive(Debug)]
pub(crate) struct Survey {
    size: usize,
    pub(super) told: Vec<u64>,
    /// As `told`, and then for each rank of this host, for each rank that is served, the count.
    pub(super) heard: Vec<u64>,
    /// Known once it has been made.
    longest: Option<usize>,
}

impl Survey {
    pub(crate) fn of(plan: &Plan, op: &Op<'_>) -> Option<Self> {
        let is_by_host =
            op.kind == OpKind::AllToAll && plan.hosts.most > 1 && plan.size > plan.sizes.peers;
        let counts = op.input_counts.filter(|_| is_by_host)?;
        let longest = counts.iter().copied().max().unwrap_or(0) as u64;
        let told = counts.iter().flat_map(|&count| [count as u64, longest]).collect();
        let heard = vec![0; 2 * plan.size + plan.hosts.here().len() * served(plan).count()];
        Some(Self { size: plan.size, told, heard, longest: None })
    }

    /// The call that makes it, to be scheduled with it.
    pub(crate) fn op(&mut self) -> Op<'static> {
        let buffer = |it: &mut Vec<u64>| RawBuf::host(it.as_mut_ptr().cast(), it.len(), DType::U64);
        Op::new(OpKind::AllToAll, buffer(&mut self.told), buffer(&mut self.heard))
    }

    /// The error is a rank, and how much it sends, which is not what `op` expects.
    pub(crate) fn conclude(&mut self, op: &Op<'_>) -> Result<(), (usize, usize)> {
        let heard = || self.heard.chunks(2).take(self.size);
        let coming = heard().map(|it| it[0] as usize).zip(op.output_parts(self.size)).enumerate();
        let differs = coming.into_iter().find(|(_, (count, part))| *count != part.len());
        self.longest = heard().map(|it| it[1] as usize).max();
        differs.map_or(Ok(()), |(rank, (count, _))| Err((rank, count)))
    }
}

/// The ranks of other hosts for which this one relays what its host has.
fn served(plan: &Plan) -> impl Iterator<Item = usize> {
    let hosts = &plan.hosts;
    let of_host = |shift| {
        hosts.ranks[hosts.ahead(shift)].iter().skip(hosts.local).step_by(hosts.here().len())
    };
    (1..hosts.count()).flat_map(of_host).copied()
}

/// All ranks of a host post the same window of all their parts, with room for the longest.
pub(super) struct ByHost<'a> {
    plan: &'a Plan,
    parts: Parts,
    survey: Option<&'a Survey>,
    longest: usize,
    /// The length of a window.
    stride: usize,
    is_gathered: bool,
}

impl<'a> ByHost<'a> {
    pub(super) fn new(plan: &'a Plan, op: &Op<'_>, survey: Option<&'a Survey>) -> Option<Self> {
        let (hosts, sizes, width) = (&plan.hosts, plan.sizes, op.input.dtype.size());
        if hosts.most == 1 || op.input_counts.is_some() && survey.is_none() {
            return None;
        }
        let longest = survey.and_then(|it| it.longest).unwrap_or(op.input.count / plan.size);
        let from_host = hosts.most.saturating_mul(longest * width);
        let is_gathered = from_host <= sizes.small_bytes / 2
            && (hosts.count() + hosts.most) * from_host <= sizes.chunk_bytes;
        let stride = longest.min(sizes.chunk_bytes / plan.size / width);
        let mut parts = Parts::new(plan, op);
        if survey.is_some_and(|it| it.longest.is_none()) {
            parts.output = parts.input.clone();
        }
        (is_gathered || plan.size > sizes.peers).then_some(Self {
            plan,
            parts,
            survey,
            longest,
            stride,
            is_gathered,
        })
    }

    /// The place of the `index`th window in `area`, from its element `start` on.
    fn cell(&self, area: Area, start: usize, index: usize, bytes: usize) -> Span {
        Span { area, start: start + index * self.stride * self.parts.width, len: bytes }
    }

    /// The first `bytes` of what the rank with index `local` has for rank `to`, or all there is.
    fn given(&self, local: usize, to: usize, window: &Range<usize>, bytes: usize) -> Span {
        let own = self.parts.of(Area::Input, to, window);
        match local == self.plan.hosts.local {
            true => Span { len: own.len.min(bytes), ..own },
            false => self.cell(Area::Posted(local), 0, to, bytes),
        }
    }

    /// The work that stays on this host.
    fn keep(&self, window: &Range<usize>, step: &mut Step) {
        let (plan, here) = (self.plan, self.plan.hosts.here());
        for (local, &from) in here.iter().enumerate() {
            let to = self.parts.of(Area::Output, from, window);
            Work::copy(&mut step.beside, self.given(local, plan.rank, window, to.len), to);
        }
        if self.survey.is_some_and(|it| it.longest.is_none()) {
            let pairs = (0..here.len()).flat_map(|local| served(plan).map(move |to| (local, to)));
            for ((local, to), at) in pairs.zip(2 * plan.size..) {
                let note = self.parts.span(Area::Output, at..at + 1);
                Work::copy(&mut step.beside, self.given(local, to, window, note.len), note);
            }
        }
    }

    /// The hosts that this rank exchanges with for its own, each with its rank that does.
    fn counterparts(&self) -> impl Iterator<Item = (usize, usize)> {
        let hosts = &self.plan.hosts;
        let theirs = (hosts.local..hosts.count()).step_by(hosts.here().len());
        let counterpart =
            |host: usize| (host, hosts.ranks[host][hosts.host % hosts.ranks[host].len()]);
        theirs.filter(|&host| host != hosts.host).map(counterpart)
    }

    /// Where the message from `host` lies, in scratch and then in a slot: by sender, by receiver.
    fn gathered(&self, area: Area, host: usize) -> Span {
        let (hosts, here) = (&self.plan.hosts, self.plan.hosts.here().len());
        let start =
            if matches!(area, Area::Scratch(_)) { 0 } else { 2 * self.plan.sizes.region_bytes };
        let bytes = hosts.ranks[host].len() * here * self.stride * self.parts.width;
        self.cell(area, start, host / here * hosts.most * here, bytes)
    }

    fn write_gathered(&self, phase: Phase, window: &Range<usize>, step: &mut Step) {
        let (hosts, here) = (&self.plan.hosts, self.plan.hosts.here().len());
        let (staged, received) = (Scratch::Staged.area(0), Scratch::Received.area(0));
        match phase {
            Phase::Across(0) => {
                for (host, counterpart) in self.counterparts().filter(|_| self.stride > 0) {
                    let message = self.gathered(staged, host);
                    let pairs =
                        (0..here).flat_map(|it| hosts.ranks[host].iter().map(move |&to| (it, to)));
                    for (index, (local, to)) in pairs.enumerate() {
                        let from = self.given(local, to, window, self.stride * self.parts.width);
                        Work::copy(
                            &mut step.before,
                            from,
                            self.cell(staged, message.start, index, from.len),
                        );
                    }
                    step.sends.push((counterpart, message));
                    step.receives.push((counterpart, self.gathered(received, host)));
                }
            }
            Phase::Down if here > 1 => {
                for (host, _) in self.counterparts() {
                    let [from, to] = [received, Area::Outbox].map(|area| self.gathered(area, host));
                    Work::copy(&mut step.beside, from, to);
                }
            }
            Phase::End => {
                for host in (1..hosts.count()).map(|shift| hosts.ahead(shift)) {
                    let area = if here > 1 { Area::Posted(host % here) } else { received };
                    let start = self.gathered(area, host).start;
                    for (index, &from) in hosts.ranks[host].iter().enumerate() {
                        let to = self.parts.of(Area::Output, from, window);
                        let from = self.cell(area, start, index * here + hosts.local, to.len);
                        Work::copy(&mut step.beside, from, to);
                    }
                }
            }
            _ => {}
        }
    }

    fn write_relayed(&self, phase: Phase, window: &Range<usize>, step: &mut Step) {
        let (plan, hosts) = (self.plan, &self.plan.hosts);
        let Phase::Across(phase) = phase else { return };
        let mut start = 0;
        for host in (1..hosts.count()).map(|shift| hosts.behind(shift)) {
            let mut message = Span { area: Scratch::Received.area(0), start, len: 0 };
            for &from in &hosts.ranks[host] {
                let to = self.parts.of(Area::Output, from, window);
                if phase == 1 {
                    Work::copy(
                        &mut step.before,
                        Span { start: message.end(), len: to.len, ..message },
                        to,
                    );
                }
                message.len += to.len;
            }
            let relay = hosts.ranks[host][hosts.local % hosts.ranks[host].len()];
            step.receives.extend((phase == 0 && message.len > 0).then_some((relay, message)));
            start = message.end();
        }
        let (count, mut start) = (served(plan).count(), 0);
        let noted =
            self.survey.filter(|it| it.longest.is_some()).map(|it| &it.heard[2 * plan.size..]);
        for (index, to) in served(plan).enumerate().filter(|_| phase == 0) {
            let mut message = Span { area: Scratch::Staged.area(0), start, len: 0 };
            for local in 0..hosts.here().len() {
                let len =
                    noted.map_or(self.longest, |counts| counts[local * count + index] as usize);
                let len = common(&(0..len), window).len() * self.parts.width;
                let from = self.given(local, to, window, len);
                Work::copy(&mut step.before, from, Span { start: message.end(), len, ..message });
                message.len += len;
            }
            step.sends.extend((message.len > 0).then_some((to, message)));
            start = message.end();
        }
    }
}

impl Pattern for ByHost<'_> {
    fn shape(&self) -> Shape {
        let chunks = self.longest.div_ceil(self.stride.max(1)).max(1);
        Shape { chunks, ups: 1, acrosses: 1, radix: self.plan.sizes.peers.min(4) }
    }

    fn write(&self, phase: Phase, chunk: usize, step: &mut Step) {
        let window = &(chunk * self.stride..(chunk + 1) * self.stride);
        match phase {
            Phase::Up(_) if self.plan.hosts.has_board() => {
                for to in 0..self.plan.size {
                    let from = self.parts.of(Area::Input, to, window);
                    Work::copy(&mut step.beside, from, self.cell(Area::Outbox, 0, to, from.len));
                }
            }
            Phase::Across(0) => self.keep(window, step),
            _ => {}
        }
        match self.is_gathered {
            true => self.write_gathered(phase, window, step),
            false => self.write_relayed(phase, window, step),
        }
    }
}
