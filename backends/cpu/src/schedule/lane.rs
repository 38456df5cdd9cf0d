//! The three ways in which the carriers of one slice exchange its blocks.
//!
//! Spreading and combining go in rounds, for any number of hosts. In round `k` a host sends to the
//! next `radix - 1` that are a multiple of `radix^k` ahead. Either way it sends one block for each
//! other host in all, whatever the radix.

use std::ops::Range;

use super::map::Map;
use super::plan::Hosts;
use super::slices::Blocks;
use super::{Area, Span, Step, apart, common, rounds, shifts};

pub(super) struct Lane<'a> {
    pub(super) hosts: &'a Hosts,
    /// The carriers' index on their hosts.
    pub(super) carrier: usize,
    pub(super) radix: usize,
}

impl Lane<'_> {
    pub(super) fn rounds(&self) -> usize {
        rounds(self.hosts.count(), self.radix)
    }

    /// Both ends know if there is nothing to send.
    pub(super) fn shift(&self, shift: usize, send: Span, receive: Span, step: &mut Step) {
        let carrier = |host: usize| self.hosts.ranks[host][self.carrier];
        step.sends.extend((send.len > 0).then(|| (carrier(self.hosts.ahead(shift)), send)));
        step.receives
            .extend((receive.len > 0).then(|| (carrier(self.hosts.behind(shift)), receive)));
    }

    /// Turns the `old` blocks, at `from`, into the `new` ones, at `to`.
    pub(super) fn redistribute(
        &self,
        [old, new]: [&Blocks; 2],
        [from, to]: [&Map; 2],
        step: &mut Step,
    ) {
        let hosts = self.hosts;
        for shift in 1..hosts.count() {
            let send = common(&old.of(hosts.host), &new.of(hosts.ahead(shift)));
            let receive = common(&old.of(hosts.behind(shift)), &new.of(hosts.host));
            self.shift(shift, from.span([send]), to.span([receive]), step);
        }
    }

    /// Room in `area` in which each message of a spread is one run.
    pub(super) fn room_to_spread(&self, blocks: &Blocks, width: usize, area: Area) -> Map {
        Map::packed(width, self.behind(blocks, 0..self.hosts.count()), area, 0)
    }

    fn behind(&self, blocks: &Blocks, shifts: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        shifts.map(|shift| blocks.of(self.hosts.behind(shift)))
    }

    /// One round of giving every host all `blocks`. If it is the only one, none gets what it `had`.
    pub(super) fn spread(
        &self,
        round: usize,
        (blocks, had): (&Blocks, Option<&Blocks>),
        [from, to]: [&Map; 2],
        step: &mut Step,
    ) {
        let (hosts, count) = (self.hosts, self.hosts.count());
        for shift in shifts(count, self.radix, round) {
            if let Some(had) = had.filter(|_| self.rounds() == 1) {
                let sends = apart(&blocks.of(hosts.host), &had.of(hosts.ahead(shift)));
                let receives = apart(&blocks.of(hosts.behind(shift)), &had.of(hosts.host));
                for (send, receive) in sends.into_iter().zip(receives) {
                    self.shift(shift, from.span([send]), to.span([receive]), step);
                }
                continue;
            }
            let run = self.radix.pow(round as u32).min(count - shift);
            let receive = to.span(self.behind(blocks, shift..shift + run));
            self.shift(shift, from.span(self.behind(blocks, 0..run)), receive, step);
        }
    }

    /// The blocks, from `first` ahead and below `end`, that travel together in a round of combining.
    fn strided(
        &self,
        blocks: &Blocks,
        round: usize,
        Range { start: first, end }: Range<usize>,
    ) -> impl Iterator<Item = Range<usize>> {
        let stride = self.radix.pow(round as u32 + 1);
        (first..end).step_by(stride).map(|shift| blocks.of(self.hosts.ahead(shift)))
    }

    /// Room in `area` in which each message of combining is one run.
    pub(super) fn room_to_combine(&self, blocks: &Blocks, width: usize, area: Area) -> Map {
        let count = self.hosts.count();
        let sent = (0..self.rounds()).flat_map(|round| {
            shifts(count, self.radix, round)
                .flat_map(move |it| self.strided(blocks, round, it..count))
        });
        Map::packed(width, sent.chain([blocks.of(self.hosts.host)]), area, 0)
    }

    /// The blocks that this host still has after `round` of combining.
    pub(super) fn kept(&self, blocks: &Blocks, round: usize) -> impl Iterator<Item = Range<usize>> {
        self.strided(blocks, round, 0..self.hosts.count())
    }

    /// For each shift of that round, where in `area` its share of the first few kept blocks arrives,
    /// and how many those are.
    pub(super) fn arrivals(
        &self,
        blocks: &Blocks,
        round: usize,
        (width, area): (usize, Area),
    ) -> Vec<(usize, Map, usize)> {
        let (count, mut start) = (self.hosts.count(), 0);
        let arrival = |shift: usize| {
            let shares = || self.strided(blocks, round, 0..count - shift);
            let map = Map::packed(width, shares(), area, start);
            start += map.bytes();
            (shift, map, shares().count())
        };
        shifts(count, self.radix, round).map(arrival).collect()
    }

    /// One round of bringing each host the others' shares of its block, from this one's `partial`.
    pub(super) fn combine(
        &self,
        round: usize,
        blocks: &Blocks,
        partial: &Map,
        room: (usize, Area),
        step: &mut Step,
    ) {
        for (shift, map, count) in self.arrivals(blocks, round, room) {
            let send = partial.span(self.strided(blocks, round, shift..self.hosts.count()));
            self.shift(shift, send, map.span(self.kept(blocks, round).take(count)), step);
        }
    }
}
