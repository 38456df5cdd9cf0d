//! The control protocol: who has gone, and what failed first. It knows no sockets or clocks.
//!
//! Each peer keeps a link to those a power of two away, and dials any other when it has something
//! to say. Links are idle while all is well, even as groups form and are dropped.
//!
//! - A death or a cut is flooded to the world, and fails the groups that hold that peer.
//! - A group's failure is flooded to its members alone.
//! - A departure is not announced. A rank that has waited long for another watches it, and is then
//!   told; the answer travels behind the leaver's last message.

#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod groups;
mod inquiry;
mod message;
mod peers;
#[cfg(test)]
mod simulation;
mod statuses;
mod verdict;
mod wording;

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use dist_core::Error;
use groups::{Ending, Group};
pub(crate) use inquiry::Question;
pub(crate) use message::{Departure, Member, Message, Status};
use message::{Loss, LossKind};
pub(crate) use peers::Cause;
use peers::{Gone, Lull, Suspect};

use crate::members::{GroupId, Members};

/// Since any fixed moment.
pub(crate) type Time = Duration;

/// What the protocol needs done.
#[derive(Debug)]
pub(crate) enum Action {
    Link(Order),
    /// The group has failed on this rank.
    Fail(GroupId, Error),
    /// A member of the group is now known to have left.
    Departed(GroupId),
    /// Tell the peer, behind all frames so far, that this rank has left the group.
    SendLeft(usize, GroupId, Departure),
    Drain {
        peer: usize,
        closing: bool,
    },
    /// The peer will write no more. What it wrote on a stream, if it has one, is still to be read.
    Gone {
        peer: usize,
        has_stream: bool,
    },
    /// Nothing more can pass between this rank and the peer.
    Cut(usize),
}

/// What the links must do.
#[derive(Debug)]
pub(crate) enum Order {
    /// Make sure that there is a control link.
    Reach(usize),
    /// Send this, dialling if need be.
    Send(usize, Message),
    /// Send this on every link.
    Flood(Message),
    DialStream(usize),
}

/// The peer that hands `peer` the roster.
pub(crate) fn parent(peer: usize) -> Option<usize> {
    Some(peer - (1 << peer.checked_ilog2()?))
}

#[derive(Debug)]
pub(crate) struct Protocol {
    /// All peers, as a group.
    world: Arc<Members>,
    roster: Option<Arc<[Member]>>,
    groups: HashMap<GroupId, Group>,
    /// The groups that are forming, and their parents.
    forming: BTreeMap<GroupId, Option<GroupId>>,
    /// The groups with an inquiry.
    inquiring: BTreeSet<GroupId>,
    /// How the last groups ended here, and their ids from oldest to newest.
    endings: BTreeMap<GroupId, Ending>,
    ended: VecDeque<GroupId>,
    losses: Vec<Loss>,
    lull: Option<Lull>,
    suspects: BTreeMap<usize, Suspect>,
    gone: HashMap<usize, Gone>,
    pub(crate) actions: VecDeque<Action>,
}

impl Protocol {
    pub(crate) fn new(world: Arc<Members>) -> Self {
        let (roster, groups, forming, inquiring, endings, ended) = Default::default();
        let (losses, lull, suspects, gone, actions) = Default::default();
        Self {
            world,
            roster,
            groups,
            forming,
            inquiring,
            endings,
            ended,
            losses,
            lull,
            suspects,
            gone,
            actions,
        }
    }

    fn me(&self) -> usize {
        self.world.rank
    }

    pub(crate) fn roster(&self) -> Option<&Arc<[Member]>> {
        self.roster.as_ref()
    }

    fn order(&mut self, order: Order) {
        self.actions.push_back(Action::Link(order));
    }

    pub(crate) fn send(&mut self, peer: usize, message: Message) {
        if peer != self.me() && !self.gone.contains_key(&peer) {
            self.order(Order::Send(peer, message));
        }
    }

    /// Has the stream to `peer` connected, and a control link that watches over it.
    pub(crate) fn connect_stream(&mut self, peer: usize) {
        if peer > self.me() {
            self.send(peer, Message::Dial);
        } else if !self.gone.contains_key(&peer) {
            self.order(Order::Reach(peer));
            self.order(Order::DialStream(peer));
        }
    }

    /// Passes the roster down the tree, and links this rank to its lower neighbours.
    pub(crate) fn learn_roster(&mut self, roster: Vec<Member>) {
        if self.roster.is_some() {
            return;
        }
        let (me, neighbours) = (self.me(), BTreeSet::from_iter(self.world.neighbours()));
        for peer in neighbours {
            if parent(peer) == Some(me) {
                self.send(peer, Message::Roster(roster.clone()));
            } else if peer < me {
                self.order(Order::Reach(peer));
            }
        }
        self.roster = Some(roster.into());
    }

    pub(crate) fn hear(&mut self, from: usize, message: Message, now: Time) {
        let is_peer = |peer| peer < self.world.size();
        match message {
            Message::Roster(roster) if roster.len() == self.world.size() => {
                self.learn_roster(roster)
            }
            Message::Ping => self.send(from, Message::Pong),
            Message::Pong => self.answered(from),
            Message::Dial if from < self.me() => self.connect_stream(from),
            Message::Drain { closing } => {
                self.actions.push_back(Action::Drain { peer: from, closing })
            }
            Message::Watch { group, parent } => self.watched(group, parent, from),
            Message::Left { group, departure } => self.departed(group, departure),
            Message::Failed { group, error } => self.hear_failure(group, error),
            Message::Statuses { group, digest } => self.hear_statuses(group, from, digest, now),
            Message::Lost(losses) if losses.iter().all(|it| is_peer(it.peer.max(it.witness))) => {
                losses.into_iter().for_each(|loss| self.lose(loss))
            }
            Message::Goodbye { has_stream } => self.let_go(from, Gone::InOrder, has_stream),
            _ => self.witness(from, LossKind::Unreachable("it sent what makes no sense".into())),
        }
    }

    /// Does what is due, and says when to call again. `status` is this rank's in a group.
    pub(crate) fn tick(&mut self, now: Time, status: impl Fn(GroupId) -> Status) -> Option<Time> {
        let next =
            [self.judge_suspects(now), self.end_lull(now), self.advance_inquiries(now, status)];
        next.into_iter().flatten().min()
    }
}
