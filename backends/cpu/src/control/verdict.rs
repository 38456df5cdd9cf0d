//! From the members' statuses to the error that names the one at fault.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::time::Duration;

use dist_core::backend::{Signature, name_ranks};
use dist_core::{Error, ErrorKind, OpKind};

use super::groups::Group;
use super::statuses::{MOST_LISTED, Position, Statuses};
use super::{Protocol, Question, parent};
use crate::members::GroupId;

pub(super) struct Answers<'a> {
    pub(super) protocol: &'a Protocol,
    pub(super) id: GroupId,
    pub(super) group: &'a Group,
    pub(super) statuses: &'a Statuses,
}

impl Answers<'_> {
    pub(super) fn explain(&self, question: &Question) -> Error {
        let during = |error: Error, call: Signature| match call.kind() {
            Some(kind) if error.group().is_none() => {
                error.with_call(kind.name(), Some(call.sequence()))
            }
            _ => error,
        };
        match *question {
            Question::Mismatch { call, other, theirs } => {
                let mut calls = self.calls_numbered(call.sequence());
                calls.extend([(self.protocol.me(), call), (other, theirs)]);
                let differ = || Error::new(ErrorKind::Mismatch, "the calls differ");
                during(self.compare(calls).unwrap_or_else(differ), call)
            }
            Question::Timeout { call, timeout } => {
                during(self.explain_timeout(call, timeout), call)
            }
            Question::Forming { timeout } => self.explain_absence(timeout),
            Question::Silence { kind, peer, tag, timeout } => {
                self.explain_silence(kind, peer, tag, timeout).with_call(kind.name(), None)
            }
        }
    }

    fn all(&self) -> impl Iterator<Item = (usize, &Position)> {
        self.statuses.positions.iter().flat_map(move |(places, position)| {
            places.clone().map(move |place| (self.group.members.peer_at(place), position))
        })
    }

    fn silent(&self) -> Vec<usize> {
        let (members, all) = (&self.group.members, 0..self.group.members.size());
        self.statuses.positions.gaps(&all).flatten().map(|it| members.peer_at(it)).collect()
    }

    /// Whether a silent `peer` is still in the group: a neighbour would know if it had left.
    fn has_stayed(&self, peer: usize) -> bool {
        let (members, Statuses { positions, left, .. }) = (&self.group.members, self.statuses);
        let Some(place) = members.position(peer).filter(|it| !left.contains(it)) else {
            return false;
        };
        let mut neighbours = members.distances().flat_map(|it| members.places_around(place, it));
        neighbours.any(|it| positions.contains_key(&it) && !left.contains(&it))
    }

    fn name(&self, peers: &[usize]) -> String {
        name_ranks(peers.iter().map(|&peer| self.protocol.global(peer)))
    }

    fn calls_numbered(&self, sequence: u64) -> BTreeMap<usize, Signature> {
        let calls = self.all().map(|(peer, status)| (peer, status.call()));
        calls.filter(|(_, call)| call.sequence() == sequence).collect()
    }

    fn compare(&self, calls: BTreeMap<usize, Signature>) -> Option<Error> {
        Signature::compare(calls.into_iter().map(|(it, call)| (self.protocol.global(it), call)))
    }

    /// A rank that gave up during the inquiry is silent too, but has said why.
    fn departure_before(&self, sequence: u64) -> Option<Error> {
        Some(self.protocol.missed(self.id, self.protocol.left_before(self.id, sequence)?))
    }

    fn explain_timeout(&self, call: Signature, timeout: Duration) -> Error {
        let sequence = call.sequence();
        let mismatch = self.compare(self.calls_numbered(sequence));
        if let Some(cause) = mismatch.or_else(|| self.departure_before(sequence)) {
            return cause;
        }
        // A rank that is behind may only be waiting for a silent one, so those come first.
        let mut absent = self.silent();
        let is_absent = |it: &Position| it.call().sequence() < sequence && it.is_between_calls();
        absent.extend(self.all().filter(|(_, status)| is_absent(status)).map(|(peer, _)| peer));
        self.waited_in_vain(timeout, &self.name(&absent), &absent)
    }

    fn explain_absence(&self, timeout: Duration) -> Error {
        let absent = match self.protocol.roster {
            Some(_) => self.silent(),
            None => Vec::from_iter(parent(self.protocol.me())),
        };
        self.departure_before(0).unwrap_or_else(|| match absent.first() {
            None => self.waited_in_vain(timeout, "", &[]),
            Some(&first) => {
                let message = format!("{} did not join within {timeout:?}", self.name(&absent));
                Error::new(ErrorKind::Timeout, message).with_peer(self.protocol.global(first))
            }
        })
    }

    fn explain_silence(
        &self,
        kind: OpKind,
        peer: Option<usize>,
        tag: u32,
        timeout: Duration,
    ) -> Error {
        // The peer may only be waiting for a silent rank. But ranks that have left are silent too,
        // so after a departure a rank is suspect only if one that left has blamed it, or else if
        // it is known to have stayed.
        let mut suspects = self.silent();
        let blamed =
            BTreeSet::from_iter(self.group.departures.values().map(|it| it.cause.as_ref()?.peer()));
        if peer.is_some_and(|peer| suspects.contains(&peer)) {
            suspects.clear();
        }
        let is_blamed = |it: &usize| blamed.contains(&Some(self.protocol.global(*it)));
        if suspects.iter().any(is_blamed) {
            suspects.retain(is_blamed);
        } else if !blamed.is_empty() || !self.statuses.left.is_empty() {
            suspects.retain(|&it| self.has_stayed(it));
        }
        suspects.extend(peer);
        let verb = if kind == OpKind::Send { "receive" } else { "send" };
        let who = peer.map_or("any rank".to_owned(), |peer| self.name(&[peer]));
        match suspects[..] {
            [] => {
                let message =
                    format!("timed out after {timeout:?} waiting for {who} to {verb} tag {tag}");
                Error::new(ErrorKind::Timeout, message)
            }
            _ => self.waited_in_vain(timeout, &format!("{who} to {verb} tag {tag}"), &suspects),
        }
    }

    /// Blames the first of `suspects`.
    fn waited_in_vain(&self, timeout: Duration, awaited: &str, suspects: &[usize]) -> Error {
        let Some(&first) = suspects.first() else {
            let message =
                format!("timed out after {timeout:?}, though every rank had arrived by then");
            return Error::new(ErrorKind::Timeout, message);
        };
        let mut message = format!("timed out after {timeout:?} waiting for {awaited}");
        for &peer in suspects.iter().take(MOST_LISTED) {
            let _ = write!(message, "\n  {}: ", self.protocol.describe(peer));
            let known = |place| Some((place, self.statuses.positions.get(&place)?.call()));
            let Some((place, call)) = self.group.members.position(peer).and_then(known) else {
                message.push_str("does not answer; it is suspended or cut off");
                continue;
            };
            let _ = match self.statuses.pending.get(&place).and_then(|(_, it)| it.as_ref()) {
                Some(pending) => write!(message, "is waiting in {pending}"),
                None => write!(message, "is running"),
            };
            let _ = match call.sequence() {
                0 => write!(message, "; it has made no collective call in this group"),
                _ => write!(message, "; its last collective in this group was {call}"),
            };
        }
        Error::new(ErrorKind::Timeout, message).with_peer(self.protocol.global(first))
    }
}
