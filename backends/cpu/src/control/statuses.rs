//! What a rank knows of where a group's members stand, in a size that grows with how they differ.
//!
//! A member is named by its place in the order of the roster, so equal statuses make ranges.

use std::collections::BTreeMap;
use std::ops::Range;

use dist_core::backend::Signature;
use rangemap::{RangeMap, RangeSet};
use serde::{Deserialize, Serialize};

use super::message::Status;

/// How many members an error describes.
pub(super) const MOST_LISTED: usize = 16;

/// A [`Status`] less its pending call, which may be different on every rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Position {
    /// How often it has changed during the inquiry.
    pub(super) version: u64,
    pub(super) call: [u64; 3],
    pub(super) next: u64,
}

impl Position {
    pub(super) fn call(&self) -> Signature {
        Signature::from_words(self.call)
    }

    pub(super) fn is_between_calls(&self) -> bool {
        self.next > self.call().sequence()
    }
}

/// A member's pending call, after its version.
type Pending = (u64, Option<String>);

/// [`Statuses`] as they are sent.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Digest {
    pub(super) positions: Vec<(Position, Vec<Range<usize>>)>,
    /// The sender's own, and those that an error about a collective could list.
    pub(super) pending: Vec<(usize, Pending)>,
    pub(super) left: Vec<Range<usize>>,
}

#[derive(Debug, Default)]
pub(super) struct Statuses {
    pub(super) positions: RangeMap<usize, Position>,
    pub(super) pending: BTreeMap<usize, Pending>,
    /// Those that some member knows to have left the group.
    pub(super) left: RangeSet<usize>,
    /// Rises whenever there is something new to pass on.
    pub(super) edition: u64,
    /// Whose pending calls were in the last digest.
    listed: Vec<(usize, u64)>,
}

impl Statuses {
    pub(super) fn note_own(&mut self, me: usize, Status { call, next, pending }: Status) {
        let (known, call) = (self.positions.get(&me), call.to_words());
        if known.is_none_or(|it| (it.call, it.next) != (call, next)) {
            let version = known.map_or(0, |it| it.version + 1);
            self.positions.insert(me..me + 1, Position { version, call, next });
            self.edition += 1;
        }
        let known = self.pending.get(&me);
        if known.is_none_or(|(_, known)| *known != pending) {
            self.pending.insert(me, (known.map_or(0, |(version, _)| version + 1), pending));
        }
    }

    pub(super) fn note_left(&mut self, places: Range<usize>) {
        if self.left.gaps(&places).next().is_some() {
            self.left.insert(places);
            self.edition += 1;
        }
    }

    /// Takes what is newer. Only this rank speaks for itself.
    pub(super) fn merge(&mut self, digest: Digest, me: usize, size: usize) {
        let others = |it: Range<usize>| {
            let parts = [it.start..it.end.min(me), it.start.max(me + 1)..it.end.min(size)];
            parts.into_iter().filter(|part| !part.is_empty())
        };
        for (position, places) in digest.positions {
            for places in places.into_iter().flat_map(others) {
                let older = self.positions.overlapping(&places).filter(|(_, it)| **it < position);
                let older = older.map(|(it, _)| it.start.max(places.start)..it.end.min(places.end));
                for news in Vec::from_iter(older.chain(self.positions.gaps(&places))) {
                    self.positions.insert(news, position);
                    self.edition += 1;
                }
            }
        }
        for (place, pending) in digest.pending {
            if place != me && self.pending.get(&place).is_none_or(|known| known.0 < pending.0) {
                self.pending.insert(place, pending);
            }
        }
        digest.left.into_iter().flat_map(others).for_each(|places| self.note_left(places));
    }

    /// Also raises the edition if the pending calls in it have changed.
    pub(super) fn digest(&mut self, me: usize) -> Digest {
        let mut positions = BTreeMap::<_, Vec<_>>::new();
        for (places, position) in self.positions.iter() {
            positions.entry(*position).or_default().push(places.clone());
        }
        // An error lists the first of those that are behind, and all of one position are or none.
        let idle = positions.iter().filter(|(position, _)| position.is_between_calls());
        let listed =
            idle.flat_map(|(_, places)| places.iter().cloned().flatten().take(MOST_LISTED));
        let known = |place| Some((place, self.pending.get(&place)?.clone()));
        let pending = Vec::from_iter(listed.chain([me]).filter_map(known));
        let listed = Vec::from_iter(pending.iter().map(|&(place, (version, _))| (place, version)));
        self.edition += u64::from(listed != self.listed);
        self.listed = listed;
        let left = self.left.iter().cloned().collect();
        Digest { positions: positions.into_iter().collect(), pending, left }
    }
}
