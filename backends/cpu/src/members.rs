//! A group's ranks, and their places in the endpoint's roster.
//!
//! In this crate a *peer* is an index into the roster, and a *rank* is a group's own.

use std::sync::Arc;

/// The same on all members, and different from every other group's of the endpoint.
pub(crate) type GroupId = u64;

#[derive(Debug)]
pub(crate) struct Members {
    /// This rank.
    pub(crate) rank: usize,
    /// By rank.
    pub(crate) peers: Box<[usize]>,
    /// By rank. Errors name ranks by these.
    pub(crate) globals: Arc<[usize]>,
    /// Each peer and its rank, in an order that does not depend on how the members were listed.
    sorted: Box<[(usize, usize)]>,
}

impl Members {
    pub(crate) fn new(rank: usize, peers: Box<[usize]>, globals: Arc<[usize]>) -> Self {
        let mut sorted: Box<[_]> = peers.iter().copied().zip(0..).collect();
        sorted.sort_unstable();
        Self { rank, peers, globals, sorted }
    }

    #[inline]
    pub(crate) fn size(&self) -> usize {
        self.peers.len()
    }

    #[inline]
    pub(crate) fn position(&self, peer: usize) -> Option<usize> {
        self.sorted.binary_search_by_key(&peer, |&(peer, _)| peer).ok()
    }

    #[inline]
    pub(crate) fn rank_of(&self, peer: usize) -> Option<usize> {
        self.position(peer).map(|at| self.sorted[at].1)
    }

    pub(crate) fn contains(&self, peer: usize) -> bool {
        self.position(peer).is_some()
    }

    pub(crate) fn others(&self) -> impl Iterator<Item = usize> {
        (0..self.size()).filter(|&rank| rank != self.rank)
    }

    /// Where this rank stands among the members in the order of the roster.
    pub(crate) fn place(&self) -> usize {
        self.position(self.peers[self.rank]).unwrap_or(0)
    }

    /// The peer at `place` in that order.
    pub(crate) fn peer_at(&self, place: usize) -> usize {
        self.sorted[place].0
    }

    /// The ranks that are `distance` ahead of this one in that order, and as far behind.
    pub(crate) fn around(&self, distance: usize) -> [usize; 2] {
        self.places_around(self.place(), distance).map(|at| self.sorted[at].1)
    }

    pub(crate) fn places_around(&self, place: usize, distance: usize) -> [usize; 2] {
        [place + distance, place + self.size() - distance].map(|at| at % self.size())
    }

    /// 1, 2, 4 and so on, below the size.
    pub(crate) fn distances(&self) -> impl Iterator<Item = usize> + use<> {
        (0..self.size().next_power_of_two().ilog2()).map(|power| 1 << power)
    }

    /// The peers that news of the group is passed to. Losing a few does not divide it.
    pub(crate) fn neighbours(&self) -> impl Iterator<Item = usize> {
        self.distances().flat_map(|distance| self.around(distance)).map(|rank| self.peers[rank])
    }
}
