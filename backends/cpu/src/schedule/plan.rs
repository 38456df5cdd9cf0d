//! What one rank needs to know of its group to schedule any call.

use crate::config::Tuning;

/// The hosts of a group, as one rank sees them.
#[derive(Debug)]
pub(super) struct Hosts {
    /// The ranks of each, in order.
    pub(super) ranks: Vec<Vec<usize>>,
    /// This rank's host, and its index there.
    pub(super) host: usize,
    pub(super) local: usize,
    /// How many ranks a host has.
    pub(super) fewest: usize,
    pub(super) most: usize,
    /// Whether each host's ranks follow those of the one before.
    pub(super) is_in_order: bool,
}

impl Hosts {
    fn new(rank: usize, ranks: Vec<Vec<usize>>) -> Self {
        let (host, local) = find(&ranks, rank);
        let counts = || ranks.iter().map(Vec::len);
        let (fewest, most) = (counts().min().unwrap_or(1), counts().max().unwrap_or(1));
        let is_in_order = ranks.iter().flatten().is_sorted();
        Self { ranks, host, local, fewest, most, is_in_order }
    }

    pub(super) fn count(&self) -> usize {
        self.ranks.len()
    }

    pub(super) fn here(&self) -> &[usize] {
        &self.ranks[self.host]
    }

    pub(super) fn has_board(&self) -> bool {
        self.here().len() > 1
    }

    pub(super) fn of(&self, rank: usize) -> usize {
        find(&self.ranks, rank).0
    }

    pub(super) fn ahead(&self, shift: usize) -> usize {
        (self.host + shift) % self.count()
    }

    pub(super) fn behind(&self, shift: usize) -> usize {
        (self.host + self.count() - shift) % self.count()
    }
}

fn find(hosts: &[Vec<usize>], rank: usize) -> (usize, usize) {
    let mut hosts = hosts.iter().enumerate();
    let found = hosts.find_map(|(host, ranks)| Some((host, ranks.binary_search(&rank).ok()?)));
    found.expect("every rank is on a host")
}

/// The limits that a group's schedules keep. They are the same on all its ranks.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sizes {
    /// The most that passes a board in one chunk.
    pub(super) chunk_bytes: usize,
    /// What one rank carries of a chunk, unless that would make its messages small.
    pub(super) slice_bytes: usize,
    /// Up to here a call saves steps rather than bytes, and a message is not worth cutting.
    pub(super) small_bytes: usize,
    /// The most hosts, or ranks, that all send to each other directly.
    pub(super) peers: usize,
    /// The length of each of a slot's three regions: a chunk, and what rounding adds to it.
    pub(super) region_bytes: usize,
}

impl Sizes {
    /// For a group of `size` ranks. Where room for boards `is_scarce`, chunks are smaller.
    pub(crate) fn new(size: usize, tuning: &Tuning, is_scarce: bool) -> Self {
        let slice_bytes = tuning.tcp_chunk_bytes;
        let chunk_bytes = if is_scarce { slice_bytes / 8 } else { 4 * slice_bytes }.max(32 * size);
        // Rounded, so that groups of other sizes can use the board again.
        let region_bytes =
            (chunk_bytes + 16 * size).next_multiple_of((slice_bytes / 32).next_multiple_of(64));
        let (small_bytes, peers) = (tuning.tcp_one_shot_bytes, tuning.tcp_peers);
        Self { chunk_bytes, slice_bytes, small_bytes, peers, region_bytes }
    }

    pub(crate) fn slot_bytes(&self) -> usize {
        3 * self.region_bytes
    }
}

#[derive(Debug)]
pub(crate) struct Plan {
    pub(super) rank: usize,
    pub(super) size: usize,
    pub(super) sizes: Sizes,
    pub(super) hosts: Hosts,
    /// If reductions go in rank order: each rank as a host of its own.
    pub(super) in_order: Option<Hosts>,
}

impl Plan {
    /// `hosts` lists the ranks of each host, in order. Those of more than one have a board.
    pub(crate) fn new(rank: usize, hosts: Vec<Vec<usize>>, sizes: Sizes, in_order: bool) -> Self {
        let size = hosts.iter().map(Vec::len).sum();
        let in_order = in_order.then(|| Hosts::new(rank, Self::apart(size)));
        Self { rank, size, sizes, hosts: Hosts::new(rank, hosts), in_order }
    }

    /// The hosts of `size` ranks that share no board.
    pub(crate) fn apart(size: usize) -> Vec<Vec<usize>> {
        (0..size).map(|rank| vec![rank]).collect()
    }

    /// How many of `hosts` exchange blocks in one round, when those add up to `bytes`.
    pub(super) fn radix(&self, hosts: usize, bytes: usize) -> usize {
        let Sizes { small_bytes, peers, .. } = self.sizes;
        if bytes <= small_bytes {
            2
        } else if bytes / hosts < small_bytes / 2 {
            peers.min(4)
        } else {
            let rounds = super::rounds(hosts, peers);
            (2..peers).find(|&radix| super::rounds(hosts, radix) == rounds).unwrap_or(peers)
        }
    }
}
