//! Large parts among many ranks. A chunk has the same fraction of every part. All that a host has
//! for a rank of another goes in one message, from the rank that has about the same index here.

use std::ops::Range;

use super::{Parts, Survey};
use crate::schedule::step::Scratch;
use crate::schedule::{Area, Pattern, Phase, Plan, Shape, Span, Step, Work, piece};

/// The ranks of other hosts for which this one relays what its host has.
pub(super) fn served(plan: &Plan) -> impl Iterator<Item = usize> {
    let hosts = &plan.hosts;
    let of_host = |shift| {
        hosts.ranks[hosts.ahead(shift)].iter().skip(hosts.local).step_by(hosts.here().len())
    };
    (1..hosts.count()).flat_map(of_host).copied()
}

pub(super) struct Relayed<'a> {
    pub(super) plan: &'a Plan,
    pub(super) parts: Parts,
    pub(super) survey: Option<&'a Survey>,
    pub(super) chunks: usize,
}

impl Relayed<'_> {
    /// What `chunk` has of `part`, in the caller's buffer.
    fn in_buffer(&self, area: Area, part: Range<usize>, chunk: usize) -> Span {
        let run = piece(part.len(), self.chunks, chunk);
        self.parts.span(area, part.start + run.start..part.start + run.end)
    }

    /// The same in a slot, where an element more for each part makes up for rounding.
    fn in_slot(&self, area: Area, (to, part): (usize, Range<usize>), chunk: usize) -> Span {
        let start = part.start / self.chunks + to;
        self.parts.span(area, start..start + piece(part.len(), self.chunks, chunk).len())
    }

    /// What the rank with index `local` has for rank `to`. Uneven parts lie where `surveyed` says.
    fn given(
        &self,
        local: usize,
        to: usize,
        chunk: usize,
        surveyed: impl Fn(&Survey) -> Range<usize>,
    ) -> Span {
        let survey = self.survey.filter(|it| it.found().is_some());
        let part = survey.map_or(self.parts.input.of(to), surveyed);
        match local == self.plan.hosts.local {
            true => self.in_buffer(Area::Input, part, chunk),
            false => self.in_slot(Area::Posted(local), (to, part), chunk),
        }
    }

    fn wanted(&self, from: usize, chunk: usize) -> Span {
        self.in_buffer(Area::Output, self.parts.output.of(from), chunk)
    }

    fn send(&self, chunk: usize, step: &mut Step) {
        let (plan, here) = (self.plan, self.plan.hosts.here());
        let mut message = Span { area: Scratch::Staged.area(0), ..Span::NOTHING };
        for (index, to) in served(plan).enumerate() {
            for local in 0..here.len() {
                let part = self.given(local, to, chunk, |it| it.note(index * here.len() + local));
                Work::copy(&mut step.before, part, message.grow(part.len));
            }
            step.sends.extend((message.len > 0).then_some((to, message)));
            message = Span { start: message.end(), len: 0, ..message };
        }
        for (local, &from) in here.iter().enumerate() {
            let part = self.given(local, plan.rank, chunk, |it| it.part_from(from));
            Work::copy(&mut step.beside, part, self.wanted(from, chunk));
        }
        if let Some(survey) = self.survey {
            survey.take_notes(
                plan,
                |local, to| self.given(local, to, chunk, |_| 0..0),
                &mut step.beside,
            );
        }
    }

    /// Receives each host's message or, if that `has_come`, deals it out.
    fn receive(&self, chunk: usize, has_come: bool, step: &mut Step) {
        let hosts = &self.plan.hosts;
        let mut message = Span { area: Scratch::Received.area(0), ..Span::NOTHING };
        for theirs in (1..hosts.count()).map(|shift| &hosts.ranks[hosts.behind(shift)]) {
            for to in theirs.iter().map(|&from| self.wanted(from, chunk)) {
                let part = message.grow(to.len);
                if has_come {
                    Work::copy(&mut step.before, part, to);
                }
            }
            let relay = theirs[hosts.local % theirs.len()];
            step.receives.extend((!has_come && message.len > 0).then_some((relay, message)));
            message = Span { start: message.end(), len: 0, ..message };
        }
    }
}

impl Pattern for Relayed<'_> {
    fn shape(&self) -> Shape {
        Shape { chunks: self.chunks, ups: 1, acrosses: 1, radix: self.plan.sizes.peers.min(4) }
    }

    fn write(&self, phase: Phase, chunk: usize, step: &mut Step) {
        match phase {
            Phase::Up(_) if self.plan.hosts.has_board() => {
                for (to, part) in (0..self.plan.size).map(|to| (to, self.parts.input.of(to))) {
                    let from = self.in_buffer(Area::Input, part.clone(), chunk);
                    Work::copy(
                        &mut step.beside,
                        from,
                        self.in_slot(Area::Outbox, (to, part), chunk),
                    );
                }
            }
            Phase::Across(0) => {
                self.send(chunk, step);
                self.receive(chunk, false, step);
            }
            Phase::Across(_) => self.receive(chunk, true, step),
            _ => {}
        }
    }
}
