//! Who holds which part of the data.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use dist_core::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};

use crate::{Agent, Among, invalid};

/// The holders of each partition. A handler can return it to a client that joins later.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Partitions {
    holders: Vec<Vec<usize>>,
}

impl Partitions {
    /// The number of partitions.
    pub fn count(&self) -> usize {
        self.holders.len()
    }

    /// The global ranks that hold `partition`, in order.
    pub fn holders(&self, partition: usize) -> Result<&[usize]> {
        let holders = self.holders.get(partition).map(Vec::as_slice);
        holders.ok_or_else(|| {
            invalid(format!("there is no partition {partition} of {}", self.count()))
        })
    }
}

impl Agent {
    /// States how many partitions there are and which this process holds, and returns the table.
    ///
    /// All in `among` make the call. It fails on all of them if the counts differ, an index is out
    /// of range or a partition has no holder.
    pub fn share_partitions(
        &self,
        among: Among,
        count: usize,
        held: &[usize],
    ) -> Result<Partitions> {
        let held: BTreeSet<_> = held.iter().copied().collect();
        let claims = self.gather(among, "share_partitions", &(count, held))?;
        let Some((first, (count, _))) = claims.first() else { return Err(invalid("no members")) };
        if let Some((other, (theirs, _))) = claims.iter().find(|(_, (theirs, _))| theirs != count) {
            let message =
                format!("members disagree: {first} has {count} partitions, but {other} {theirs}");
            return Err(Error::new(ErrorKind::Mismatch, message));
        }
        let mut holders = BTreeMap::<usize, Vec<usize>>::new();
        for (global_rank, (name, (_, held))) in self.global_ranks(among).zip(&claims) {
            if let Some(index) = held.range(count..).next() {
                let message = format!("{name} holds partition {index}, but there are {count}");
                return Err(invalid(message).with_peer(global_rank));
            }
            held.iter().for_each(|&index| holders.entry(index).or_default().push(global_rank));
        }
        match (0..*count).find(|index| !holders.contains_key(index)) {
            Some(index) => Err(invalid(format!("nobody holds partition {index} of {count}"))),
            None => Ok(Partitions { holders: holders.into_values().collect() }),
        }
    }
}

/// Picks among a partition's holders in turn, and passes over dead ones.
#[derive(Debug)]
pub struct Router {
    agent: Agent,
    partitions: Partitions,
    turns: Vec<AtomicUsize>,
}

impl Router {
    /// A router that goes by what `agent` knows of who is alive.
    pub fn new(agent: &Agent, partitions: Partitions) -> Self {
        // Members start at different holders, so that their first calls are spread too.
        let turns = (0..partitions.count()).map(|_| AtomicUsize::new(agent.me().rank)).collect();
        Self { agent: agent.clone(), partitions, turns }
    }

    /// The table that it routes by.
    pub fn partitions(&self) -> &Partitions {
        &self.partitions
    }

    /// The global rank of the next living holder of `partition`.
    pub fn pick(&self, partition: usize) -> Result<usize> {
        self.agent.node.joined()?;
        let holders = self.partitions.holders(partition)?;
        let living: Vec<_> = holders.iter().filter(|&&rank| self.agent.is_alive(rank)).collect();
        let turn = self.turns[partition].fetch_add(1, Relaxed).checked_rem(living.len());
        turn.map(|turn| *living[turn]).ok_or_else(|| {
            let message =
                format!("every holder of partition {partition} is gone: global ranks {holders:?}");
            Error::new(ErrorKind::PeerLost, message)
        })
    }
}
