//! Telling a peer's death from its exit, a cut network and a connection that was only reset.
//!
//! The kernel closes a dead process's idle link in order, so the end of a control link with no
//! goodbye is a death. Any other break makes the peer a suspect, which is asked whether it lives.

use std::time::Duration;

use dist_core::backend::Absence;

use super::message::{Loss, LossKind, Message};
use super::{Action, Order, Protocol, Time};
use crate::members::GroupId;

/// A suspect that neither answers nor refuses for this long is only paused.
const ANSWER_WAIT: Duration = Duration::from_secs(2);
const LULL: Duration = Duration::from_millis(10);

/// Why a connection has ended, or could not be made.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Cause {
    /// Closed in order; or, of a dial, refused.
    Closed,
    Reset,
    Other(String),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Gone {
    InOrder,
    /// Nothing listens at its address, and nobody has said why.
    Unexplained,
    Lost,
}

#[derive(Debug)]
pub(super) struct Suspect {
    since: Time,
    /// Whether it had a control link, on which it would have said goodbye.
    was_linked: bool,
}

/// The time after a flood in which further losses are saved up, since hosts die with all their
/// ranks, and a flood for each would take frames by the square.
#[derive(Debug, Default)]
pub(super) struct Lull {
    /// Set at the next tick.
    ends: Option<Time>,
    saved: Vec<Loss>,
}

impl Protocol {
    /// A new link must hear what the others have.
    pub(crate) fn linked(&mut self, peer: usize) {
        if !self.losses.is_empty() {
            self.order(Order::Send(peer, Message::Lost(self.losses.clone())));
        }
    }

    fn flood(&mut self, losses: Vec<Loss>) {
        self.order(Order::Flood(Message::Lost(losses)));
        self.lull = Some(Lull::default());
    }

    pub(super) fn end_lull(&mut self, now: Time) -> Option<Time> {
        let over = self.lull.take_if(|lull| lull.ends.is_some_and(|ends| ends <= now));
        if let Some(lull) = over.filter(|lull| !lull.saved.is_empty()) {
            self.flood(lull.saved);
        }
        Some(*self.lull.as_mut()?.ends.get_or_insert(now + LULL))
    }

    /// What the next flood would have said.
    pub(super) fn saved_losses(&self) -> Option<Message> {
        let lull = self.lull.as_ref().filter(|lull| !lull.saved.is_empty())?;
        Some(Message::Lost(lull.saved.clone()))
    }

    pub(crate) fn link_ended(&mut self, peer: usize, cause: Cause, now: Time) {
        match cause {
            Cause::Closed => self.witness(peer, LossKind::Died),
            Cause::Reset => self.suspect(peer, true, now),
            Cause::Other(cause) => self.witness(peer, LossKind::Unreachable(cause)),
        }
    }

    /// The end of a stream can overtake the goodbye.
    pub(crate) fn stream_ended(&mut self, peer: usize, cause: Cause, now: Time) {
        match cause {
            Cause::Closed | Cause::Reset => self.suspect(peer, false, now),
            Cause::Other(cause) => self.witness(peer, LossKind::Unreachable(cause)),
        }
    }

    /// Dialling `peer` has failed for long enough that news of it would have come.
    pub(crate) fn unreachable(&mut self, peer: usize, cause: Cause) {
        let was_linked = self.suspects.get(&peer).is_some_and(|suspect| suspect.was_linked);
        match cause {
            _ if self.gone.contains_key(&peer) => {
                self.actions.push_back(Action::Gone { peer, has_stream: false })
            }
            Cause::Other(cause) => self.witness(peer, LossKind::Unreachable(cause)),
            _ if was_linked => self.witness(peer, LossKind::Died),
            _ => self.let_go(peer, Gone::Unexplained, false),
        }
    }

    /// This rank cannot open or accept a connection.
    pub(crate) fn exhausted(&mut self, cause: String) {
        self.witness(self.me(), LossKind::Exhausted(cause));
    }

    fn suspect(&mut self, peer: usize, was_linked: bool, since: Time) {
        if !self.gone.contains_key(&peer) {
            self.suspects.entry(peer).or_insert(Suspect { since, was_linked }).was_linked |=
                was_linked;
            self.send(peer, Message::Ping);
        }
    }

    pub(super) fn answered(&mut self, peer: usize) {
        if self.suspects.remove(&peer).is_some() {
            self.witness(peer, LossKind::Reset);
        }
    }

    pub(super) fn judge_suspects(&mut self, now: Time) -> Option<Time> {
        let due = self.suspects.iter().filter(|(_, suspect)| suspect.since + ANSWER_WAIT <= now);
        for peer in Vec::from_iter(due.map(|(&peer, _)| peer)) {
            // With no roster there was no address to ask at. A living peer would have asked itself.
            let unasked = || LossKind::Unreachable("it hung up, and did not call again".into());
            let kind = self.roster.as_ref().map_or_else(unasked, |_| LossKind::Reset);
            self.suspects.remove(&peer);
            self.witness(peer, kind);
        }
        self.suspects.values().map(|suspect| suspect.since + ANSWER_WAIT).min()
    }

    pub(super) fn let_go(&mut self, peer: usize, how: Gone, has_stream: bool) {
        self.suspects.remove(&peer);
        self.gone.entry(peer).or_insert(how);
        self.actions.push_back(Action::Gone { peer, has_stream });
        let holding = self.groups.iter().filter(|(_, group)| group.members.contains(peer));
        self.actions.extend(holding.map(|(&id, _)| Action::Departed(id)));
    }

    /// The ranks of group `id` that are gone, and why.
    pub(crate) fn absences(&self, id: GroupId) -> Vec<(usize, Absence)> {
        let Some(group) = self.groups.get(&id) else { return Vec::new() };
        let left = self.gone.iter().filter(|(_, how)| **how != Gone::Lost).map(|(peer, _)| peer);
        let left = left.chain(group.departures.keys()).map(|&peer| (peer, Absence::Left));
        let lost = self.losses.iter().filter_map(|loss| match loss.kind {
            LossKind::Died => Some((loss.peer, Absence::Died)),
            LossKind::Unreachable(_) if loss.witness == self.me() => {
                Some((loss.peer, Absence::Unreachable))
            }
            LossKind::Unreachable(_) => Some((loss.peer, Absence::Doubted)),
            LossKind::Reset | LossKind::Exhausted(_) => None,
        });
        let rank = |(peer, how)| Some((group.members.rank_of(peer)?, how));
        left.chain(lost).filter_map(rank).collect()
    }

    pub(super) fn witness(&mut self, peer: usize, kind: LossKind) {
        if !self.gone.contains_key(&peer) {
            self.lose(Loss { peer, witness: self.me(), kind });
        }
    }

    pub(super) fn lose(&mut self, loss: Loss) {
        if self.losses.iter().any(|known| known.covers(&loss)) {
            return;
        }
        match &mut self.lull {
            Some(lull) => lull.saved.push(loss.clone()),
            None => self.flood(vec![loss.clone()]),
        }
        let cut_off = loss.cuts_off(self.me());
        if let Some(peer) = cut_off {
            self.suspects.remove(&peer);
            self.gone.insert(peer, Gone::Lost);
        }
        let hit =
            self.groups.iter().filter(|(_, group)| loss.hits(|it| group.members.contains(it)));
        let (hit, error) = (Vec::from_iter(hit.map(|(&id, _)| id)), self.describe_loss(&loss));
        hit.into_iter().for_each(|id| self.fail_quietly(id, &error));
        self.actions.extend(cut_off.map(Action::Cut));
        self.losses.push(loss);
    }
}

impl Loss {
    /// Whether it ends a group whose members are those that it `holds`.
    pub(super) fn hits(&self, holds: impl Fn(usize) -> bool) -> bool {
        holds(self.peer) && (self.kind != LossKind::Reset || holds(self.witness))
    }

    /// Whether it ends every group that `other` does.
    fn covers(&self, other: &Self) -> bool {
        self.hits(|it| it == other.peer || (other.kind == LossKind::Reset && it == other.witness))
    }

    /// The peer that `me` can no longer exchange frames with.
    fn cuts_off(&self, me: usize) -> Option<usize> {
        match self.kind {
            LossKind::Reset if me == self.peer => Some(self.witness).filter(|&peer| peer != me),
            LossKind::Reset if me != self.witness => None,
            _ => Some(self.peer).filter(|&peer| peer != me),
        }
    }
}
