//! Rounds: everyone in a scope hands in a value, and all get them all.
//!
//! Rounds are numbered, so a member that comes late to a failed one gets that failure and is not
//! counted into the next. Only the open round has any state.

use std::collections::BTreeMap;
use std::mem;
use std::ops::Range;
use std::time::Duration;

use dist_core::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};

use super::{INSTEAD, Master, Phase, ReplyTo};
use crate::limits::MEMBERS;
use crate::{Role, invalid};
use dist_core::codec::Payload;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Scope {
    Role(Role),
    All,
    /// Whoever is present. Dynamic clients never arrive here, so its rounds wait until they leave.
    Exit,
}

impl Scope {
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
    /// The first server or static member that has died and not come back, if any.
    pub(crate) lost: Option<Error>,
}

#[derive(Debug, Default)]
pub(super) struct Round {
    number: u64,
    purpose: String,
    pub(super) arrived: BTreeMap<usize, (ReplyTo, Payload)>,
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
        reply_to: ReplyTo,
        rank: usize,
        scope: Scope,
        purpose: String,
        value: Payload,
    ) {
        let (ranks, index) = (self.ranks_of(scope), scope.index());
        let round = &mut self.rounds[index];
        let expected = ranks.contains(&rank) && !round.arrived.contains_key(&rank);
        let Some(presence) = self.present.get_mut(&rank).filter(|_| expected) else {
            let message = match rank >= self.terms.roles.total() {
                true => format!(
                    "{} was added to a running world, so it takes no part in {purpose}; {INSTEAD}",
                    self.name(rank)
                ),
                false => "the member has no place in this round".into(),
            };
            return self.answer([reply_to], Err(invalid(message)));
        };
        presence.next_round[index] += 1;
        if presence.next_round[index] <= round.number
            && let Some(failure) = round.last_failure.clone()
        {
            return self.answer([reply_to], Err(failure));
        }
        let first = round.arrived.keys().next().copied();
        let theirs = mem::replace(&mut round.purpose, purpose.clone());
        round.arrived.insert(rank, (reply_to, value));

        let lost = self.lost.range(ranks).next().filter(|_| scope != Scope::Exit);
        if let Some((_, error)) = lost {
            self.end_round(scope, Err(error.clone().with_call(purpose, None)));
        } else if let Some(first) = first.filter(|_| theirs != purpose) {
            let (first, me) = (self.name(first), self.name(rank));
            let message = format!("members disagree: {first} called {theirs}, but {me} {purpose}");
            self.end_round(scope, Err(Error::new(ErrorKind::Mismatch, message).with_peer(rank)));
        } else {
            self.end_round_if_complete(scope);
        }
    }

    pub(super) fn give_up_round(&mut self, rank: usize, scope: Scope, waited: Duration) {
        let Round { arrived, purpose, .. } = &self.rounds[scope.index()];
        if arrived.contains_key(&rank) {
            let absent = self.ranks_of(scope).filter(|other| !arrived.contains_key(other));
            let error = self.missed(absent.collect(), &format!("reach {purpose}"), waited);
            self.end_round(scope, Err(error));
        }
    }

    /// Fails the rounds that waited for a member who is gone. A dynamic client who left in good
    /// order may yet come back to them.
    pub(super) fn remove_from_rounds(&mut self, rank: usize, error: &Error, graceful: bool) {
        for scope in Role::ALL.map(Scope::Role).into_iter().chain([Scope::All]) {
            let Round { arrived, purpose, .. } = &self.rounds[scope.index()];
            let awaited = !arrived.is_empty() && self.ranks_of(scope).contains(&rank);
            if arrived.contains_key(&rank) || (awaited && !graceful) {
                self.end_round(scope, Err(error.clone().with_call(purpose, None)));
            }
        }
        self.rounds[Scope::Exit.index()].arrived.remove(&rank);
        self.end_round_if_complete(Scope::Exit);
    }

    pub(super) fn end_round_if_complete(&mut self, scope: Scope) {
        let size = match scope {
            Scope::Exit => self.present.len() + self.awaited.len(),
            _ => self.ranks_of(scope).len(),
        };
        let arrived = &self.rounds[scope.index()].arrived;
        if arrived.len() < size.max(1) {
            return;
        }
        let values = arrived.iter().map(|(&rank, (_, value))| (self.name(rank), value.clone()));
        let gathered =
            Gathered { values: values.collect(), lost: self.dead.values().next().cloned() };
        if scope == Scope::Exit {
            self.phase = Phase::Ending;
        }
        self.end_round(scope, Payload::encode(&gathered));
    }

    fn end_round(&mut self, scope: Scope, result: Result<Payload>) {
        let round = &mut self.rounds[scope.index()];
        round.number += 1;
        if let Err(failure) = &result {
            round.last_failure = Some(failure.clone());
        }
        let arrived = mem::take(&mut round.arrived);
        self.answer(arrived.into_values().map(|(reply_to, _)| reply_to), result);
    }

    fn ranks_of(&self, scope: Scope) -> Range<usize> {
        match scope {
            Scope::Role(role) => self.terms.roles.global_ranks(role),
            Scope::All => 0..self.terms.roles.total(),
            Scope::Exit => 0..MEMBERS,
        }
    }
}
