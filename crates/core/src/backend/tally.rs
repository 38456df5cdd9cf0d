//! Counting calls on a device, so that a rank which leaves too early is missed at once.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::Op;

/// How many calls on device memory a rank has made in a group.
///
/// A rank that leaves in good order is no failure, since its peers may only be slower. So its host
/// backend sends a [`snapshot`](Self::snapshot) with the goodbye, and a peer that has
/// [gone further](Self::is_ahead_of) knows that its device waits in vain.
#[derive(Debug)]
pub struct DeviceTally {
    rank: usize,
    /// Sends and receives by peer, and collectives in this rank's own place.
    counts: Box<[AtomicU64]>,
}

impl DeviceTally {
    pub(crate) fn new(rank: usize, size: usize) -> Self {
        Self { rank, counts: (0..size).map(|_| AtomicU64::new(0)).collect() }
    }

    /// Counts `ops` with `step` 1, and takes them back with -1.
    #[inline]
    pub(crate) fn add(&self, ops: &[Op<'_>], step: i64) {
        for op in ops {
            let place = if op.kind.is_collective() { self.rank } else { op.peer };
            self.counts[place].fetch_add(step as u64, Relaxed);
        }
    }

    /// The counts that are not 0.
    pub fn snapshot(&self) -> Vec<(usize, u64)> {
        let counts = self.counts.iter().map(|count| count.load(Relaxed));
        counts.enumerate().filter(|&(_, count)| count > 0).collect()
    }

    /// The sends and receives of a [`snapshot`](Self::snapshot).
    pub(crate) fn messages(&self) -> Vec<(usize, u64)> {
        self.snapshot().into_iter().filter(|&(place, _)| place != self.rank).collect()
    }

    /// Whether this rank has made a call that needs `peer` and is not in its last `snapshot`.
    pub fn is_ahead_of(&self, peer: usize, snapshot: &[(usize, u64)]) -> bool {
        let ours = |place: usize| self.counts.get(place).map_or(0, |count| count.load(Relaxed));
        let theirs = |place| snapshot.iter().find(|(at, _)| *at == place).map_or(0, |it| it.1);
        ours(self.rank) > theirs(peer) || ours(peer) > theirs(self.rank)
    }
}
