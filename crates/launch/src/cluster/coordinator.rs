//! The launcher that watches all nodes and proposes the job's decisions.
//!
//! It is the store's host or, on etcd, whoever leases a key. All that it knows comes from the
//! store, so another can take over, and two at once are harmless.

use std::collections::HashSet;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use dist_core::membership::{Change, announce_loss};
use dist_core::{Result, Store};

use super::history::{Decision, History};
use super::inbox::{Arrival, Inbox};
use super::{Link, Node, presence_key};

const COORDINATOR: &str = "coordinator";
/// How often it looks for lost launchers and for changes of the world.
const GLANCE: Duration = Duration::from_millis(250);

pub(super) struct Coordinator<'a> {
    pub(super) link: &'a Link,
    pub(super) history: History,
    pub(super) inbox: Inbox,
    /// The nodes whose leases have ended.
    pub(super) absent: HashSet<Node>,
    /// Since when enough nodes have been waiting for a plan.
    pub(super) enough_since: Option<Instant>,
}

/// Coordinates whenever it is this launcher's turn, until `quit` is closed or the job ends.
pub(super) fn serve(link: &Link, quit: &Receiver<()>) -> Result<()> {
    let keys = &link.keys;
    let has_quit = |wait| quit.recv_timeout(wait) != Err(RecvTimeoutError::Timeout);
    let mut coordinator = Coordinator {
        link,
        history: History::default(),
        inbox: Inbox::default(),
        absent: HashSet::new(),
        enough_since: None,
    };
    if !link.is_on_etcd() {
        return coordinator.run(&has_quit);
    }
    // Longer for later nodes, so that a large job does not poll much faster than a small one.
    let pause = GLANCE.max(Duration::from_millis(link.node.min(5_000) as u64));
    loop {
        if keys.try_get(COORDINATOR)?.is_none() && keys.lease(COORDINATOR, b"+")?.is_none() {
            coordinator.run(&has_quit)?;
            _ = keys.delete(COORDINATOR);
            break;
        }
        if has_quit(pause) {
            break;
        }
    }
    // The others need not wait for the lease to end. But this launcher must first hear the end.
    _ = quit.recv();
    keys.delete(&presence_key(link.node)).map(drop)
}

impl Coordinator<'_> {
    fn run(&mut self, has_quit: &dyn Fn(Duration) -> bool) -> Result<()> {
        let keys = &self.link.keys;
        let mut looked = None::<Instant>;
        loop {
            // In this order. A node in the log has its card in the inbox, one that has left has
            // reported before, and a rank has told of a change before it exits.
            self.history.catch_up(keys)?;
            let is_dismissed = self.history.dismissed.contains(&self.link.node);
            if self.history.has_ended || is_dismissed || has_quit(Duration::ZERO) {
                return Ok(());
            }
            let looks = looked.is_none_or(|at| at.elapsed() >= GLANCE);
            if looks {
                self.find_absent()?;
                looked = Some(Instant::now());
            }
            self.inbox.read(keys)?;
            let change = if looks { self.next_change()? } else { None };
            let wish =
                change.map_or_else(|| self.decide(), |it| Ok(Some(Decision::Changed(it))))?;
            let Some(wish) = wish else {
                self.inbox.wait(keys, GLANCE)?;
                continue;
            };
            // Nothing is decided on an old look.
            if looks {
                self.announce_losses(&wish)?;
                let decision = self.history.propose(keys, &wish)?;
                self.history.apply(&decision);
                self.history.round.iter().for_each(|it| self.inbox.forget_before(it.attempt));
            }
            looked = None;
        }
    }

    /// The nodes that have arrived and were not dismissed.
    pub(super) fn present(&self) -> impl Iterator<Item = &Arrival> {
        self.inbox.arrivals.values().filter(|it| !self.history.dismissed.contains(&it.node))
    }

    fn find_absent(&mut self) -> Result<()> {
        // One who takes over must not take the nodes of the past for living.
        self.inbox.read(&self.link.keys)?;
        let nodes = Vec::from_iter(self.present().map(|it| it.node));
        let keys = Vec::from_iter(nodes.iter().copied().map(presence_key));
        let leases = nodes.into_iter().zip(self.link.keys.multi_get(&keys)?);
        self.absent = leases.filter(|(_, lease)| lease.is_empty()).map(|(node, _)| node).collect();
        Ok(())
    }

    /// Before the decision, so that a coordinator which is lost in between leaves nobody waiting.
    fn announce_losses(&self, wish: &Decision) -> Result<()> {
        let (Decision::Dismiss(dismissals), Some(round)) = (wish, &self.history.round) else {
            return Ok(());
        };
        let allowed =
            dismissals.iter().filter(|it| it.loss.as_ref().is_some_and(|it| it.is_allowed));
        let node_ranks = allowed.filter_map(|it| round.node_rank(it.node));
        let ranks = node_ranks.map(|node_rank| round.seats[node_rank].first_ranks.clone());
        let keys = self.link.ranks_keys(round.attempt);
        ranks.filter(|it| it.start < round.world_size).try_for_each(|it| announce_loss(&keys, it))
    }

    fn next_change(&self) -> Result<Option<Change>> {
        match self.history.round.as_ref().filter(|round| round.restart.is_none()) {
            Some(round) => self.link.change(round.attempt, round.changes),
            None => Ok(None),
        }
    }

    fn decide(&mut self) -> Result<Option<Decision>> {
        let round = self.history.round.as_ref();
        let mut dismissals = self.departures();
        if dismissals.is_empty() {
            let mut left = round.iter().flat_map(|round| {
                let seats = round.seats.iter().filter(|seat| round.is_member(seat));
                seats.filter(|seat| !self.history.dismissed.contains(&seat.node))
            });
            if round.is_some() && left.next().is_none() {
                return Ok(Some(Decision::Abandon));
            }
            let ending = round.filter(|it| it.restart.is_none()).and_then(|it| self.conclude(it));
            if ending.is_some() {
                return Ok(ending);
            }
            dismissals = self.refusals();
        }
        if !dismissals.is_empty() {
            return Ok(Some(Decision::Dismiss(dismissals)));
        }
        if round.is_some_and(|round| round.restart.is_none()) {
            self.enough_since = None;
            return Ok(None);
        }
        self.plan()
    }
}
