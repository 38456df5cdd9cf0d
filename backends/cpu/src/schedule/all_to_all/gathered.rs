//! Small parts, in one chunk and one message for each pair of hosts. Each has a cell as long as the
//! longest, so that those who carry them need not know their lengths.

use super::{Parts, Survey};
use crate::schedule::step::Scratch;
use crate::schedule::{Area, Pattern, Phase, Plan, Shape, Span, Step, Work};

pub(super) struct Gathered<'a> {
    pub(super) plan: &'a Plan,
    pub(super) parts: Parts,
    pub(super) survey: Option<&'a Survey>,
    pub(super) longest: usize,
}

impl Gathered<'_> {
    pub(super) fn suits(Plan { hosts, sizes, .. }: &Plan, longest_bytes: usize) -> bool {
        let from_host = hosts.most.saturating_mul(longest_bytes);
        (from_host <= sizes.small_bytes / 2 || from_host <= sizes.slice_bytes / 2 / hosts.most)
            && (hosts.count() + hosts.most) * from_host <= sizes.chunk_bytes
    }

    fn cell_bytes(&self) -> usize {
        self.longest * self.parts.width
    }

    /// The first `len` bytes of a cell, of those from `first` on.
    fn cell(&self, first: Span, index: usize, len: usize) -> Span {
        Span { start: first.start + index * self.cell_bytes(), len, ..first }
    }

    /// What the rank with index `local` has for rank `to`.
    fn given(&self, local: usize, to: usize) -> Span {
        match local == self.plan.hosts.local {
            true => self.parts.to(to),
            false => self.cell(
                Span { area: Area::Posted(local), ..Span::NOTHING },
                to,
                self.cell_bytes(),
            ),
        }
    }

    /// How far ahead the hosts are that this rank sends to for its own, and so how far behind those
    /// that it receives from.
    fn shifts(&self) -> impl Iterator<Item = usize> {
        let hosts = &self.plan.hosts;
        (1 + hosts.local..hosts.count()).step_by(hosts.here().len()).filter(|_| self.longest > 0)
    }

    /// The message of a `shift`, with `host` at its other end, in scratch or in a slot's last
    /// region: by sender, by receiver.
    fn message(&self, area: Area, shift: usize, host: usize) -> Span {
        let (hosts, here) = (&self.plan.hosts, self.plan.hosts.here().len());
        let start = if let Area::Scratch(_) = area { 0 } else { 2 * self.plan.sizes.region_bytes };
        let len = hosts.ranks[host].len() * here * self.cell_bytes();
        self.cell(Span { area, start, len: 0 }, (shift - 1) / here * hosts.most * here, len)
    }

    fn cross(&self, step: &mut Step) {
        let (plan, here) = (self.plan, self.plan.hosts.here());
        for shift in self.shifts() {
            let (ahead, behind) = (plan.hosts.ahead(shift), plan.hosts.behind(shift));
            let counterpart =
                |host: usize| plan.hosts.ranks[host][(shift - 1) % plan.hosts.ranks[host].len()];
            let (message, theirs) =
                (self.message(Scratch::Staged.area(0), shift, ahead), &plan.hosts.ranks[ahead]);
            let pairs = (0..here.len()).flat_map(|local| theirs.iter().map(move |&to| (local, to)));
            for (index, part) in pairs.map(|(local, to)| self.given(local, to)).enumerate() {
                Work::copy(&mut step.before, part, self.cell(message, index, part.len));
            }
            step.sends.push((counterpart(ahead), message));
            step.receives.push((
                counterpart(behind),
                self.message(Scratch::Received.area(0), shift, behind),
            ));
        }
        for (local, to) in here.iter().map(|&from| self.parts.from(from)).enumerate() {
            Work::copy(&mut step.beside, Span { len: to.len, ..self.given(local, plan.rank) }, to);
        }
        if let Some(survey) = self.survey {
            survey.take_notes(plan, |local, to| self.given(local, to), &mut step.beside);
        }
    }
}

impl Pattern for Gathered<'_> {
    fn shape(&self) -> Shape {
        Shape { chunks: 1, ups: 1, acrosses: 1, radix: self.plan.sizes.peers.min(4) }
    }

    fn write(&self, phase: Phase, _: usize, step: &mut Step) {
        let (hosts, received) = (&self.plan.hosts, Scratch::Received.area(0));
        match phase {
            Phase::Up(_) if hosts.has_board() => {
                let outbox = Span { area: Area::Outbox, ..Span::NOTHING };
                for (to, part) in (0..self.plan.size).map(|to| self.parts.to(to)).enumerate() {
                    Work::copy(&mut step.beside, part, self.cell(outbox, to, part.len));
                }
            }
            Phase::Across(0) => self.cross(step),
            Phase::Down if hosts.has_board() => {
                for shift in self.shifts() {
                    let [from, to] = [received, Area::Outbox]
                        .map(|area| self.message(area, shift, hosts.behind(shift)));
                    Work::copy(&mut step.beside, from, to);
                }
            }
            Phase::End => {
                for (shift, host) in (1..hosts.count()).map(|shift| (shift, hosts.behind(shift))) {
                    let here = hosts.here().len();
                    let area =
                        if hosts.has_board() { Area::Posted((shift - 1) % here) } else { received };
                    for (index, to) in
                        hosts.ranks[host].iter().map(|&it| self.parts.from(it)).enumerate()
                    {
                        let cell = self.cell(
                            self.message(area, shift, host),
                            index * here + hosts.local,
                            to.len,
                        );
                        Work::copy(&mut step.beside, cell, to);
                    }
                }
            }
            _ => {}
        }
    }
}
