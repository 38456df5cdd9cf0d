//! What launchers tell the coordinator. Only that one reads it, each entry once.
//!
//! A writer takes a number and then fills that entry, so one that dies in between leaves a gap.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use dist_core::membership::entry_key;
use dist_core::{Result, Store};
use serde::{Deserialize, Serialize};

use super::history::Terms;
use super::{Node, decode, encode, get_within, presence_key};
use crate::{Failure, Outcome};

const INBOX: &str = "inbox";

/// Who a launcher is.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Card {
    pub(super) host: String,
    pub(super) pid: u32,
    pub(super) nproc: usize,
    pub(super) node_rank: Option<usize>,
    /// `None` for one that joins a running job.
    pub(super) terms: Option<Terms>,
    pub(super) max_failures: usize,
    pub(super) grace: Duration,
    pub(super) join_timeout: Duration,
    pub(super) pytorch_store: Option<String>,
}

/// One node's part of an attempt's outcome.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Report {
    pub(crate) outcome: Outcome,
    /// The failures that the job went on after.
    pub(crate) allowed: Vec<Failure>,
    /// Those of newcomers that were never admitted, which are this node's concern alone.
    #[serde(skip)]
    pub(crate) unadmitted: Vec<Failure>,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Message {
    /// The entry's number is the node's from then on.
    Arrived(Card),
    Exited {
        attempt: usize,
        rank: usize,
        succeeded: bool,
    },
    /// The node's workers are gone.
    Done {
        attempt: usize,
        node: Node,
        report: Box<Report>,
    },
}

fn take_number(keys: &dyn Store) -> Result<usize> {
    Ok(usize::try_from(keys.add(INBOX, 1)? - 1).unwrap_or_default())
}

/// Whether a launcher has come to the first job on this `store`.
pub(super) fn has_arrivals(store: &dyn Store) -> Result<bool> {
    Ok(store.try_get(&format!("launch/0/{INBOX}"))?.is_some())
}

pub(super) fn post(keys: &dyn Store, messages: &[Message]) -> Result<()> {
    keys.set(&entry_key(INBOX, take_number(keys)?), &encode(&messages)?)
}

pub(super) fn register(keys: &dyn Store, card: Card) -> Result<Node> {
    let node = take_number(keys)?;
    keys.lease(&presence_key(node), b"+")?;
    keys.set(&entry_key(INBOX, node), &encode(&vec![Message::Arrived(card)])?).map(|()| node)
}

/// A launcher, and when this coordinator heard of it.
pub(super) struct Arrival {
    pub(super) node: Node,
    pub(super) card: Card,
    pub(super) at: Instant,
}

/// All that has been read.
#[derive(Default)]
pub(super) struct Inbox {
    length: usize,
    gaps: Vec<usize>,
    /// A gap that has just appeared, and is likely to be filled next.
    new_gap: Option<usize>,
    pub(super) arrivals: BTreeMap<Node, Arrival>,
    /// Whether it succeeded, by attempt and rank.
    pub(super) exits: HashMap<(usize, usize), bool>,
    /// By attempt and node.
    pub(super) reports: HashMap<(usize, Node), Report>,
}

impl Inbox {
    pub(super) fn read(&mut self, keys: &dyn Store) -> Result<()> {
        let count = keys.try_get(INBOX)?.unwrap_or_default();
        let length = String::from_utf8_lossy(&count).parse().unwrap_or(0);
        let unread = Vec::from_iter(self.gaps.drain(..).chain(self.length..length));
        let entries =
            keys.multi_get(&Vec::from_iter(unread.iter().map(|&at| entry_key(INBOX, at))));
        for (at, entry) in unread.into_iter().zip(entries?) {
            if entry.is_empty() {
                self.gaps.push(at);
            } else {
                decode::<Vec<Message>>(&entry)?.into_iter().for_each(|it| self.take(at, it));
            }
        }
        // Until one stays empty for a whole wait.
        let is_new = |at: &usize| *at >= self.length || self.new_gap.is_some_and(|it| *at < it);
        self.new_gap = self.gaps.last().copied().filter(is_new);
        self.length = length;
        Ok(())
    }

    fn take(&mut self, at: usize, message: Message) {
        match message {
            Message::Arrived(card) => {
                self.arrivals.insert(at, Arrival { node: at, card, at: Instant::now() });
            }
            Message::Exited { attempt, rank, succeeded } => {
                self.exits.insert((attempt, rank), succeeded);
            }
            Message::Done { attempt, node, report } => {
                self.reports.insert((attempt, node), *report);
            }
        }
    }

    /// Waits up to `time` for more.
    pub(super) fn wait(&self, keys: &dyn Store, time: Duration) -> Result<()> {
        get_within(keys, &entry_key(INBOX, self.new_gap.unwrap_or(self.length)), time).map(drop)
    }

    pub(super) fn forget_before(&mut self, attempt: usize) {
        self.exits.retain(|key, _| key.0 >= attempt);
        self.reports.retain(|key, _| key.0 >= attempt);
    }
}
