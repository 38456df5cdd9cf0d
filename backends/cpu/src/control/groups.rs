//! Joining, watching, failing and leaving a group.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use dist_core::Error;

use super::inquiry::Inquiry;
use super::message::{Departure, Message};
use super::{Action, Protocol};
use crate::members::{GroupId, Members};

/// Past this many, a rank that asks about an old group is told only that this one has left it.
const ENDINGS_KEPT: usize = 256;

#[derive(Debug)]
pub(super) struct Group {
    pub(super) members: Arc<Members>,
    pub(super) failure: Option<Error>,
    pub(super) departures: BTreeMap<usize, Departure>,
    /// The least `next` of those.
    first_missed: u64,
    has_passed_on_a_departure: bool,
    watching: BTreeSet<usize>,
    /// Who watches this rank here, or in a child of this group that it has not joined yet.
    watchers: BTreeSet<(GroupId, usize)>,
    pub(super) inquiry: Option<Inquiry>,
}

impl Group {
    /// The members that this rank is in touch with, nearest first. Some come twice.
    pub(super) fn contacts(&self, id: GroupId) -> impl Iterator<Item = usize> {
        let watchers = self.watchers.iter().filter(move |(it, _)| *it == id).map(|&(_, peer)| peer);
        self.members.neighbours().chain(watchers).chain(self.watching.iter().copied())
    }
}

#[derive(Debug)]
pub(super) enum Ending {
    Left(Arc<Members>, Departure),
    /// With no members if this rank had not joined it yet.
    Failed(Option<Arc<Members>>, Error),
}

impl Protocol {
    /// The group counts as forming until it is [`formed`](Self::formed).
    pub(crate) fn join(&mut self, id: GroupId, parent: Option<GroupId>, members: Arc<Members>) {
        let (failure, departures, watching, mut watchers, inquiry) = Default::default();
        let mut inherited = None;
        if let Some(parent) = parent.and_then(|parent| self.groups.get_mut(&parent)) {
            watchers = parent.watchers.range((id, 0)..=(id, usize::MAX)).copied().collect();
            for watcher in &watchers {
                parent.watchers.remove(watcher);
            }
            inherited = parent.failure.clone();
        }
        let loss = self.losses.iter().find(|loss| loss.hits(|peer| members.contains(peer)));
        let early = loss.map(|loss| self.describe_loss(loss)).or(inherited);
        let (first_missed, has_passed_on_a_departure) = (u64::MAX, false);
        let group = Group {
            members,
            failure,
            departures,
            first_missed,
            has_passed_on_a_departure,
            watching,
            watchers,
            inquiry,
        };
        self.groups.insert(id, group);
        self.forming.insert(id, parent);
        match (self.endings.remove(&id), early) {
            (Some(Ending::Failed(_, error)), _) | (_, Some(error)) => self.fail_quietly(id, &error),
            _ => {}
        }
    }

    pub(crate) fn formed(&mut self, id: GroupId) {
        self.forming.remove(&id);
    }

    pub(crate) fn has_ended(&self, id: GroupId) -> bool {
        self.endings.contains_key(&id)
    }

    /// Asks `peer` to say when it leaves the group.
    pub(crate) fn watch(&mut self, id: GroupId, peer: usize) {
        if self.groups.get_mut(&id).is_some_and(|group| group.watching.insert(peer)) {
            let parent = self.forming.get(&id).copied().flatten();
            self.send(peer, Message::Watch { group: id, parent });
        }
    }

    pub(super) fn watched(&mut self, id: GroupId, parent: Option<GroupId>, watcher: usize) {
        let is_known = self.groups.contains_key(&id) || self.has_ended(id);
        let source = parent.filter(|_| !is_known).unwrap_or(id);
        if let Some(group) = self.groups.get_mut(&source).filter(|it| it.failure.is_none()) {
            group.watchers.insert((id, watcher));
            return;
        }
        let failure = match (self.groups.get(&source), self.endings.get(&source)) {
            (Some(Group { failure: Some(error), .. }), _) | (_, Some(Ending::Failed(_, error))) => {
                error
            }
            (_, Some(Ending::Left(_, departure))) => {
                return self.send_left(watcher, id, source, departure.clone());
            }
            _ => {
                let unknown = Departure { peer: self.me(), ..Departure::default() };
                return self.send_left(watcher, id, source, unknown);
            }
        };
        self.send(watcher, Message::Failed { group: id, error: self.as_told(failure) });
    }

    /// Tells `watcher`, which watches group `id`, of this rank's `departure` from `left`.
    fn send_left(&mut self, watcher: usize, id: GroupId, left: GroupId, mut departure: Departure) {
        if id != left {
            (departure.call, departure.next, departure.device_calls) = (None, 0, None);
        }
        if !self.gone.contains_key(&watcher) {
            self.actions.push_back(Action::SendLeft(watcher, id, departure));
            self.send(watcher, Message::Drain { closing: false });
        }
    }

    /// Sends `message` to the members that this rank is in touch with.
    pub(super) fn pass_on(&mut self, id: GroupId, message: &Message) {
        let Some(group) = self.groups.get(&id) else { return };
        let present = group.contacts(id).filter(|peer| !group.departures.contains_key(peer));
        for peer in BTreeSet::from_iter(present) {
            self.send(peer, message.clone());
        }
    }

    fn as_told(&self, error: &Error) -> Error {
        error.clone().reported_by(self.global(self.me()))
    }

    /// Ends the group on every member, unless it has failed already.
    pub(crate) fn fail(&mut self, id: GroupId, error: &Error) {
        if self.groups.get(&id).is_some_and(|group| group.failure.is_none()) {
            self.pass_on(id, &Message::Failed { group: id, error: self.as_told(error) });
            self.fail_quietly(id, error);
        }
    }

    /// Ends the group with a cause that the other members hear of by themselves. Watchers are
    /// told all the same, since too many ranks may have left for a flood to reach them.
    pub(super) fn fail_quietly(&mut self, id: GroupId, error: &Error) {
        let Some(group) = self.groups.get_mut(&id).filter(|it| it.failure.is_none()) else {
            return;
        };
        (group.failure, group.inquiry) = (Some(error.clone()), None);
        for (watched, watcher) in std::mem::take(&mut group.watchers) {
            self.send(watcher, Message::Failed { group: watched, error: self.as_told(error) });
        }
        self.actions.push_back(Action::Fail(id, error.clone()));
        let children = self.forming.iter().filter(|&(_, &parent)| parent == Some(id));
        for child in Vec::from_iter(children.map(|(&child, _)| child)) {
            self.fail(child, error);
        }
    }

    pub(super) fn hear_failure(&mut self, id: GroupId, error: Error) {
        if self.groups.contains_key(&id) {
            self.fail(id, &error);
        } else if !self.has_ended(id) {
            // It has failed to form, and this rank may yet come to join it.
            self.actions.push_back(Action::Fail(id, error.clone()));
            self.end(id, Ending::Failed(None, error));
        }
    }

    pub(crate) fn departed(&mut self, id: GroupId, departure: Departure) {
        let Some(group) = self.groups.get_mut(&id) else { return };
        if !group.members.contains(departure.peer) || group.departures.contains_key(&departure.peer)
        {
            return;
        }
        group.first_missed = group.first_missed.min(departure.next);
        group.departures.insert(departure.peer, departure.clone());
        self.actions.push_back(Action::Departed(id));
        if departure.is_news() && !std::mem::replace(&mut group.has_passed_on_a_departure, true) {
            self.pass_on(id, &Message::Left { group: id, departure });
        }
    }

    pub(crate) fn leave(&mut self, id: GroupId, mut departure: Departure) {
        departure.cause = departure.cause.as_ref().map(|cause| self.as_told(cause));
        if departure.is_news() && self.groups.get(&id).is_some_and(|it| it.failure.is_none()) {
            self.pass_on(id, &Message::Left { group: id, departure: departure.clone() });
        }
        let Some(Group { members, failure, watchers, .. }) = self.groups.remove(&id) else {
            return;
        };
        self.forming.remove(&id);
        for (watched, watcher) in watchers {
            self.send_left(watcher, watched, id, departure.clone());
        }
        self.end(
            id,
            match failure {
                Some(error) => Ending::Failed(Some(members), error),
                None => Ending::Left(members, departure),
            },
        );
    }

    fn end(&mut self, id: GroupId, ending: Ending) {
        self.endings.insert(id, ending);
        self.ended.push_back(id);
        if self.ended.len() > ENDINGS_KEPT {
            self.ended.pop_front().map(|oldest| self.endings.remove(&oldest));
        }
    }

    /// How group `id` ended here, for `peer` if that is a member.
    pub(super) fn ending_for(&self, id: GroupId, peer: usize) -> Option<Message> {
        match self.endings.get(&id)? {
            Ending::Left(members, departure) if members.contains(peer) => {
                Some(Message::Left { group: id, departure: departure.clone() })
            }
            Ending::Failed(Some(members), error) if members.contains(peer) => {
                Some(Message::Failed { group: id, error: self.as_told(error) })
            }
            _ => None,
        }
    }

    /// This rank's last words to `peer`, which cannot ask about any group afterwards.
    pub(crate) fn farewell(&self, peer: usize, has_stream: bool) -> Vec<Message> {
        let endings = self.ended.iter().filter_map(|&id| self.ending_for(id, peer));
        self.saved_losses()
            .into_iter()
            .chain(endings)
            .chain([Message::Goodbye { has_stream }])
            .collect()
    }

    pub(crate) fn departures(&self, id: GroupId) -> impl Iterator<Item = &Departure> {
        self.groups.get(&id).into_iter().flat_map(|group| group.departures.values())
    }

    pub(crate) fn is_gone(&self, peer: usize) -> bool {
        self.gone.contains_key(&peer)
    }

    pub(crate) fn has_left(&self, id: GroupId, peer: usize) -> bool {
        let has_departed = |group: &Group| group.departures.contains_key(&peer);
        self.gone.contains_key(&peer) || self.groups.get(&id).is_some_and(has_departed)
    }

    /// A member that has left without completing collective number `sequence`.
    pub(crate) fn left_before(&self, id: GroupId, sequence: u64) -> Option<usize> {
        let group = self.groups.get(&id).filter(|group| group.first_missed <= sequence)?;
        group.departures.values().min_by_key(|it| it.next).map(|it| it.peer)
    }
}
