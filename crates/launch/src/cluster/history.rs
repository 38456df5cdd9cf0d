//! The log of a job's decisions, and the state that every launcher works out from it.
//!
//! An entry is written once, by `compare_set`, so all launchers see one order whoever proposed.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::time::{Duration, Instant};

use dist_core::membership::{Change, append, entry_key};
use dist_core::{Error, Result, Store};
use serde::{Deserialize, Serialize};

use super::{Node, decode, encode, get_within};
use crate::Outcome;

const LOG: &str = "decisions";

/// The flags that all launchers of a job must give alike.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct Terms {
    pub(super) least: usize,
    pub(super) most: usize,
    pub(super) max_restarts: usize,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Plan {
    pub(super) session: String,
    pub(super) terms: Terms,
    pub(super) restarts: usize,
    /// Each with its number of ranks, by node rank.
    pub(super) nodes: Vec<(Node, usize)>,
    /// The first node's, if the job's own store is no place for PyTorch.
    pub(super) pytorch_store: Option<String>,
}

/// Why an attempt's workers are stopped.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) enum Cause {
    Node(Node),
    /// An elastic job has room for a node that waits.
    Arrival,
    /// No member is running.
    Finished,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Loss {
    pub(super) error: Error,
    pub(super) is_allowed: bool,
}

/// The end of one node's part in the job.
#[derive(Serialize, Deserialize)]
pub(super) struct Dismissal {
    pub(super) node: Node,
    /// With none, it exits as its own ranks did.
    pub(super) error: Option<Error>,
    /// What it means to the attempt, if anything.
    pub(super) loss: Option<Loss>,
}

/// Those that name an attempt may come from any launcher, and too late. The rest are the
/// coordinator's, which proposes each for the very place after all that it has read.
#[derive(Serialize, Deserialize)]
pub(super) enum Decision {
    Plan(Plan),
    Join {
        attempt: usize,
        node: Node,
        nproc: usize,
    },
    Replace {
        attempt: usize,
        node: Node,
        rank: usize,
        local_rank: usize,
    },
    Changed(Change),
    Dismiss(Vec<Dismissal>),
    Stop {
        attempt: usize,
        cause: Cause,
    },
    Restart {
        why: String,
        restarts: usize,
    },
    End(Outcome),
    /// No member is left to hear a verdict.
    Abandon,
}

impl Decision {
    /// Adds this to the log, which has at least `known` entries.
    pub(super) fn append(&self, keys: &dyn Store, known: usize) -> Result<()> {
        append(keys, LOG, known, &encode(self)?).map(drop)
    }
}

/// One node's part in an attempt.
pub(super) struct Seat {
    pub(super) node: Node,
    pub(super) first_ranks: Range<usize>,
    replacements: Vec<usize>,
    pub(super) loss: Option<Loss>,
}

impl Seat {
    pub(super) fn ranks(&self) -> impl Iterator<Item = usize> {
        self.first_ranks.clone().chain(self.replacements.iter().copied())
    }
}

/// One attempt. Its times are when this launcher heard.
pub(super) struct Round {
    pub(super) attempt: usize,
    pub(super) plan: Plan,
    /// By node rank, with those that joined last.
    pub(super) seats: Vec<Seat>,
    node_ranks: HashMap<Node, usize>,
    pub(super) world_size: usize,
    pub(super) next_rank: usize,
    pub(super) changes: usize,
    admitted: HashSet<usize>,
    pub(super) left_out: HashMap<usize, Instant>,
    pub(super) stop: Option<(Cause, Instant)>,
    /// Once it is over: the next attempt's count of restarts.
    pub(super) restart: Option<(usize, Instant)>,
}

impl Round {
    fn new(attempt: usize, plan: &Plan) -> Self {
        let mut this = Self {
            attempt,
            plan: plan.clone(),
            seats: Vec::new(),
            node_ranks: HashMap::new(),
            world_size: 0,
            next_rank: 0,
            changes: 0,
            admitted: HashSet::new(),
            left_out: HashMap::new(),
            stop: None,
            restart: None,
        };
        plan.nodes.iter().for_each(|&(node, nproc)| this.add_seat(node, nproc));
        Self { world_size: this.next_rank, ..this }
    }

    fn add_seat(&mut self, node: Node, nproc: usize) {
        let first_ranks = self.next_rank..self.next_rank.saturating_add(nproc);
        self.next_rank = first_ranks.end;
        self.node_ranks.insert(node, self.seats.len());
        self.seats.push(Seat { node, first_ranks, replacements: Vec::new(), loss: None });
    }

    pub(super) fn node_rank(&self, node: Node) -> Option<usize> {
        self.node_ranks.get(&node).copied()
    }

    pub(super) fn is_running(&self) -> bool {
        self.stop.is_none() && self.restart.is_none()
    }

    /// The ranks of `seat` that are or were in the world.
    pub(super) fn members(&self, seat: &Seat) -> impl Iterator<Item = usize> {
        seat.ranks().filter(|rank| *rank < self.world_size || self.admitted.contains(rank))
    }

    pub(super) fn is_member(&self, seat: &Seat) -> bool {
        self.members(seat).next().is_some()
    }

    fn apply(&mut self, decision: &Decision) -> Option<()> {
        let is_due = |attempt: usize| attempt == self.attempt && self.is_running();
        match *decision {
            Decision::Join { attempt, node, nproc } if is_due(attempt) => {
                self.add_seat(node, nproc)
            }
            Decision::Replace { attempt, node, .. } if is_due(attempt) => {
                let node_rank = self.node_rank(node)?;
                self.seats[node_rank].replacements.push(self.next_rank);
                self.next_rank += 1;
            }
            Decision::Stop { attempt, cause } if is_due(attempt) => {
                self.stop = Some((cause, Instant::now()));
            }
            Decision::Changed(ref change) => {
                self.changes += 1;
                self.admitted.extend(&change.admitted);
                self.left_out.extend(change.left_out.iter().map(|&rank| (rank, Instant::now())));
            }
            Decision::Restart { restarts, .. } => self.restart = Some((restarts, Instant::now())),
            _ => return None,
        }
        Some(())
    }
}

#[derive(Default)]
pub(super) struct History {
    pub(super) length: usize,
    /// The latest attempt.
    pub(super) round: Option<Round>,
    pub(super) dismissed: HashSet<Node>,
    pub(super) has_ended: bool,
}

impl History {
    /// Takes in all decisions so far.
    pub(super) fn catch_up(&mut self, keys: &dyn Store) -> Result<()> {
        while !self.has_ended
            && let Some(entry) = keys.try_get(&entry_key(LOG, self.length))?
        {
            self.apply(&decode(&entry)?);
        }
        Ok(())
    }

    /// Waits for the next decision. A job may run for any time, and a lost store ends the wait.
    pub(super) fn next(&self, keys: &dyn Store) -> Result<Decision> {
        loop {
            let day = Duration::from_secs(86_400);
            if let Some(entry) = get_within(keys, &entry_key(LOG, self.length), day)? {
                return decode(&entry);
            }
        }
    }

    /// The next decision, which is `wish` unless another came first.
    pub(super) fn propose(&self, keys: &dyn Store, wish: &Decision) -> Result<Decision> {
        let entry = keys.compare_set(&entry_key(LOG, self.length), b"", &encode(wish)?)?;
        decode(&entry.unwrap_or_default())
    }

    /// Stops `attempt` for `node`, in a log of at least `known` entries. All nodes may ask at once
    /// and all read every entry, so one that is not the first adds none.
    pub(super) fn stop(
        &mut self,
        keys: &dyn Store,
        known: usize,
        attempt: usize,
        node: Node,
    ) -> Result<()> {
        let wish = Decision::Stop { attempt, cause: Cause::Node(node) };
        let entry = encode(&wish)?;
        if keys.compare_set(&entry_key(LOG, known), b"", &entry)? == Some(entry) {
            return Ok(());
        }
        self.catch_up(keys)?;
        while !self.has_ended
            && !self.is_forgiven(node)
            && self.round.as_ref().is_some_and(|it| it.attempt == attempt && it.is_running())
        {
            self.apply(&self.propose(keys, &wish)?);
        }
        Ok(())
    }

    /// Takes in the next decision, and says whether it has any effect.
    pub(super) fn apply(&mut self, decision: &Decision) -> bool {
        self.length += 1;
        match decision {
            Decision::Plan(plan) => {
                let attempt = self.round.as_ref().map_or(0, |last| last.attempt + 1);
                self.round = Some(Round::new(attempt, plan));
            }
            Decision::Dismiss(dismissals) => {
                for Dismissal { node, loss, .. } in dismissals {
                    self.dismissed.insert(*node);
                    if let Some(round) = &mut self.round
                        && let Some(node_rank) = round.node_rank(*node)
                    {
                        round.seats[node_rank].loss = loss.clone();
                    }
                }
            }
            Decision::End(_) | Decision::Abandon => self.has_ended = true,
            Decision::Join { node, .. } | Decision::Replace { node, .. }
                if self.dismissed.contains(node) =>
            {
                return false;
            }
            Decision::Stop { cause: Cause::Node(node), .. } if self.is_forgiven(*node) => {
                return false;
            }
            _ => return self.round.as_mut().and_then(|round| round.apply(decision)).is_some(),
        }
        true
    }

    /// Whether the job has gone on without `node`, which can then no longer stop it.
    fn is_forgiven(&self, node: Node) -> bool {
        let seat = self.round.as_ref().and_then(|it| Some(&it.seats[it.node_rank(node)?]));
        seat.and_then(|seat| seat.loss.as_ref()).is_some_and(|loss| loss.is_allowed)
    }
}

#[cfg(test)]
mod tests {
    use dist_core::MemoryStore;

    use super::*;

    #[test]
    fn nodes_that_all_ask_for_a_stop_log_one_that_counts() {
        let (keys, terms) = (MemoryStore::new(), Terms { least: 50, most: 50, max_restarts: 0 });
        let nodes = (0..50).map(|node| (node, 1)).collect();
        let plan = Plan { session: "s".into(), terms, restarts: 0, nodes, pytorch_store: None };
        let loss =
            Some(Loss { error: Error::new(dist_core::ErrorKind::PeerLost, ""), is_allowed: true });
        Decision::Plan(plan).append(&keys, 0).unwrap();
        Decision::Dismiss(vec![Dismissal { node: 0, error: None, loss }]).append(&keys, 1).unwrap();
        (0..50).for_each(|node| History::default().stop(&keys, 2, 0, node).unwrap());

        let mut history = History::default();
        history.catch_up(&keys).unwrap();
        // The job has gone on without node 0, whose entry has no effect.
        assert_eq!(history.length, 4);
        assert!(matches!(history.round.unwrap().stop, Some((Cause::Node(1), _))));
    }
}
