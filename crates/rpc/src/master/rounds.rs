//! Rounds: everyone in a circle hands in a value, and all get them all.
//!
//! Rounds are numbered, so a member that comes late to a failed one gets that failure and is not
//! counted into the next. Only the open round has any state.

use std::collections::BTreeMap;
use std::mem;
use std::ops::Range;
use std::time::Duration;

use dist_core::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};

use super::{Master, Phase, Ticket};
use crate::payload::Payload;
use crate::{Role, invalid};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Circle {
    Role(Role),
    All,
    /// Whoever is present. Visitors never arrive here, so its rounds wait until they have left.
    Exit,
}

impl Circle {
    pub(crate) const COUNT: usize = 5;

    pub(crate) fn index(self) -> usize {
        match self {
            Self::Role(role) => role as usize,
            Self::All => 3,
            Self::Exit => 4,
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Gathered {
    /// With each member's name, in rank order.
    pub(crate) values: Vec<(String, Payload)>,
    /// The first founder that was lost, if any.
    pub(crate) lost: Option<Error>,
}

#[derive(Debug, Default)]
pub(super) struct Round {
    number: u64,
    purpose: String,
    pub(super) arrived: BTreeMap<usize, (Ticket, Payload)>,
    last_failure: Option<Error>,
}

impl Round {
    pub(super) fn number(&self) -> u64 {
        self.number
    }
}

impl Master {
    pub(super) fn arrive(
        &mut self,
        ticket: Ticket,
        rank: usize,
        circle: Circle,
        purpose: String,
        value: Payload,
    ) {
        let (ranks, index) = (self.ranks_of(circle), circle.index());
        let round = &mut self.rounds[index];
        let expected = ranks.contains(&rank) && !round.arrived.contains_key(&rank);
        let Some(seat) = self.seats.get_mut(&rank).filter(|_| expected) else {
            return self.answer([ticket], Err(invalid("the member has no place in this round")));
        };
        seat.next_round[index] += 1;
        if seat.next_round[index] <= round.number
            && let Some(failure) = round.last_failure.clone()
        {
            return self.answer([ticket], Err(failure));
        }
        let first = round.arrived.keys().next().copied();
        let theirs = mem::replace(&mut round.purpose, purpose.clone());
        round.arrived.insert(rank, (ticket, value));

        let lost = self.lost.range(ranks).next().filter(|_| circle != Circle::Exit);
        if let Some((_, error)) = lost {
            self.end_round(circle, Err(error.clone().with_call(purpose, None)));
        } else if let Some(first) = first.filter(|_| theirs != purpose) {
            let (first, me) = (self.name(first), self.name(rank));
            let message = format!("members disagree: {first} called {theirs}, but {me} {purpose}");
            self.end_round(circle, Err(Error::new(ErrorKind::Mismatch, message).with_peer(rank)));
        } else {
            self.end_round_if_complete(circle);
        }
    }

    pub(super) fn give_up_round(&mut self, rank: usize, circle: Circle, waited: Duration) {
        let Round { arrived, purpose, .. } = &self.rounds[circle.index()];
        if arrived.contains_key(&rank) {
            let absent = self.ranks_of(circle).filter(|other| !arrived.contains_key(other));
            let error = self.missed(absent.collect(), &format!("reach {purpose}"), waited);
            self.end_round(circle, Err(error));
        }
    }

    /// Fails the rounds that waited for a member who is gone. A visitor who left in good order
    /// may yet come back to them.
    pub(super) fn excuse_from_rounds(&mut self, rank: usize, error: &Error, in_good_order: bool) {
        for circle in Role::ALL.map(Circle::Role).into_iter().chain([Circle::All]) {
            let Round { arrived, purpose, .. } = &self.rounds[circle.index()];
            let awaited = !arrived.is_empty() && self.ranks_of(circle).contains(&rank);
            if arrived.contains_key(&rank) || (awaited && !in_good_order) {
                self.end_round(circle, Err(error.clone().with_call(purpose, None)));
            }
        }
        self.rounds[Circle::Exit.index()].arrived.remove(&rank);
        self.end_round_if_complete(Circle::Exit);
    }

    fn end_round_if_complete(&mut self, circle: Circle) {
        let size =
            if circle == Circle::Exit { self.seats.len() } else { self.ranks_of(circle).len() };
        let arrived = &self.rounds[circle.index()].arrived;
        if arrived.len() < size.max(1) {
            return;
        }
        let values = arrived.iter().map(|(&rank, (_, value))| (self.name(rank), value.clone()));
        let gathered =
            Gathered { values: values.collect(), lost: self.lost.values().next().cloned() };
        if circle == Circle::Exit {
            self.phase = Phase::Ending;
        }
        self.end_round(circle, Payload::encode(&gathered));
    }

    fn end_round(&mut self, circle: Circle, result: Result<Payload>) {
        let round = &mut self.rounds[circle.index()];
        round.number += 1;
        if let Err(failure) = &result {
            round.last_failure = Some(failure.clone());
        }
        let arrived = mem::take(&mut round.arrived);
        self.answer(arrived.into_values().map(|(ticket, _)| ticket), result);
    }

    fn ranks_of(&self, circle: Circle) -> Range<usize> {
        match circle {
            Circle::Role(role) => self.terms.roles.global_ranks(role),
            Circle::All | Circle::Exit => 0..self.terms.roles.total(),
        }
    }
}
