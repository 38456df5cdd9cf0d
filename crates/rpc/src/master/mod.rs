//! What global rank 0 does for everyone, with no socket or clock: it admits members, reports who
//! comes and goes, and gathers rounds. Members keep the deadlines, and say when they give up.

mod rounds;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;
use std::{fmt, mem};

use dist_core::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};

use crate::net::ChannelId;
use crate::roster::MemberInfo;
use crate::{Member, Role, Roles, invalid};
use dist_core::codec::Payload;
use rounds::Round;
pub(crate) use rounds::{Gathered, Scope};

/// What all members must agree on.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Terms {
    pub(crate) roles: Roles,
    pub(crate) dynamic: bool,
    pub(crate) encrypt: bool,
}

impl Terms {
    /// Whether members of `role` come and go. The others, the static members, join at the start.
    pub(crate) fn is_transient(&self, role: Role) -> bool {
        self.dynamic && role == Role::Client
    }

    fn static_count(&self) -> usize {
        self.roles.total() - if self.dynamic { self.roles.clients } else { 0 }
    }
}

impl fmt::Display for Terms {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.roles, if self.dynamic { "dynamic" } else { "static" })
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum MasterRequest {
    /// Answered with a [`Welcome`] once the world has formed.
    Join(Terms, MemberInfo),
    /// Answered with [`Gathered`] once the round is complete.
    Arrive { scope: Scope, purpose: String, value: Payload },
    /// The asker's deadline for its round, or with no scope for joining, has passed.
    GiveUp(Option<Scope>, Duration),
    /// A dynamic client leaves in good order.
    Leave,
}

/// All who are present, or `None` if this world is ending and a new one must be waited for.
pub(crate) type Welcome = Option<Vec<MemberInfo>>;

/// Where an answer goes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct ReplyTo {
    pub(crate) channel: ChannelId,
    pub(crate) id: u64,
}

#[derive(Debug)]
pub(crate) enum Output {
    Answer(ReplyTo, Result<Payload>),
    /// A member, and whether it is present.
    News(ChannelId, Payload),
}

#[derive(Debug)]
enum Phase {
    Forming(Vec<ReplyTo>),
    Failed(Error),
    Running,
    Ending,
}

#[derive(Debug)]
struct Presence {
    info: MemberInfo,
    channel: ChannelId,
    /// The number of its next round in each scope.
    next_round: [u64; Scope::COUNT],
}

#[derive(Debug)]
pub(crate) struct Master {
    terms: Terms,
    phase: Phase,
    groups: HashMap<Role, String>,
    /// Those who are present, by global rank.
    present: BTreeMap<usize, Presence>,
    by_channel: HashMap<ChannelId, usize>,
    static_seen: BTreeSet<usize>,
    /// Static members who are gone for good, and the error that says so.
    lost: BTreeMap<usize, Error>,
    last_serial: u64,
    rounds: [Round; Scope::COUNT],
    outputs: Vec<Output>,
}

impl Master {
    pub(crate) fn new(terms: Terms, me: &Member) -> Self {
        Self {
            terms,
            phase: Phase::Forming(Vec::new()),
            groups: HashMap::from([(me.role, me.group.clone())]),
            present: BTreeMap::new(),
            by_channel: HashMap::new(),
            static_seen: BTreeSet::new(),
            lost: BTreeMap::new(),
            last_serial: 0,
            rounds: Default::default(),
            outputs: Vec::new(),
        }
    }

    pub(crate) fn handle(&mut self, reply_to: ReplyTo, ask: MasterRequest) -> Vec<Output> {
        match (ask, self.by_channel.get(&reply_to.channel).copied()) {
            (MasterRequest::Join(terms, info), None) => self.join(reply_to, terms, info),
            (MasterRequest::Arrive { scope, purpose, value }, Some(rank)) => {
                self.arrive(reply_to, rank, scope, purpose, value);
            }
            (MasterRequest::GiveUp(scope, waited), Some(rank)) => {
                match scope {
                    Some(scope) => self.give_up_round(rank, scope, waited),
                    None => self.give_up_joining(reply_to.channel, rank, waited),
                }
                self.answer([reply_to], Payload::encode(&()));
            }
            (MasterRequest::Leave, Some(_)) => {
                self.remove(reply_to.channel, true);
                self.answer([reply_to], Payload::encode(&()));
            }
            _ => {
                self.answer([reply_to], Err(invalid("the request does not fit the asker's state")))
            }
        }
        mem::take(&mut self.outputs)
    }

    /// A connection has closed.
    pub(crate) fn lose(&mut self, channel: ChannelId) -> Vec<Output> {
        self.remove(channel, false);
        mem::take(&mut self.outputs)
    }

    fn join(&mut self, reply_to: ReplyTo, terms: Terms, mut info: MemberInfo) {
        let Member { role, global_rank, .. } = info.member;
        let objection = match &self.phase {
            Phase::Failed(error) => Some(error.clone()),
            Phase::Forming(_) => self.objection(terms, &info),
            Phase::Running if !self.lost.contains_key(&global_rank) => self.objection(terms, &info),
            // A static member that comes back is early for the next world.
            Phase::Running | Phase::Ending => {
                return self.answer([reply_to], Payload::encode(&Welcome::None));
            }
        };
        if let Some(error) = objection {
            if !self.terms.is_transient(role) {
                self.fail_forming(error.clone());
            }
            return self.answer([reply_to], Err(error));
        }
        self.last_serial += 1;
        info.serial = self.last_serial;
        self.groups.insert(role, info.member.group.clone());
        self.tell_all(&info, true);
        let next_round = self.rounds.each_ref().map(Round::number);
        self.present.insert(global_rank, Presence { info, channel: reply_to.channel, next_round });
        self.by_channel.insert(reply_to.channel, global_rank);
        if !self.terms.is_transient(role) {
            self.static_seen.insert(global_rank);
        }

        let mut welcomed = vec![reply_to];
        if let Phase::Forming(waiting) = &mut self.phase {
            if self.static_seen.len() < self.terms.static_count() {
                return waiting.push(reply_to);
            }
            welcomed.append(waiting);
            self.phase = Phase::Running;
        }
        let infos: Vec<_> = self.present.values().map(|presence| &presence.info).collect();
        self.answer(welcomed, Payload::encode(&Some(infos)));
    }

    fn objection(&self, terms: Terms, info: &MemberInfo) -> Option<Error> {
        let Member { role, group, rank, global_rank } = &info.member;
        let clashes = |(other, name): &(&Role, &String)| (*other == role) != (*name == group);
        let message = if terms.encrypt != self.terms.encrypt {
            let (master, theirs, ours) = (self.name(0), terms.encrypt, self.terms.encrypt);
            format!(
                "members disagree on the setting encrypt (DIST_ENCRYPT): {info} has {theirs}, but \
                 {master} has {ours}"
            )
        } else if terms != self.terms {
            let (master, ours) = (self.name(0), self.terms);
            format!("members disagree on the roles: {info} has {terms}, but {master} has {ours}")
        } else if terms.roles.global_rank(*role, *rank) != Ok(*global_rank) {
            format!("{info} has no place among {terms}")
        } else if let Some(Presence { info: holder, .. }) = self.present.get(global_rank) {
            format!("two processes claim {role} rank {rank}: {holder} and {info}")
        } else if let Some((other, name)) = self.groups.iter().find(clashes) {
            format!(
                "each role needs one group name of its own: {info} is a {role}, but the {other}s \
                 are named {name:?}"
            )
        } else {
            return None;
        };
        Some(info.blame(ErrorKind::Mismatch, message))
    }

    fn give_up_joining(&mut self, channel: ChannelId, rank: usize, waited: Duration) {
        let Terms { roles, dynamic, .. } = self.terms;
        let is_static = |rank: &usize| !dynamic || !roles.global_ranks(Role::Client).contains(rank);
        let absent =
            (0..roles.total()).filter(is_static).filter(|it| !self.present.contains_key(it));
        let error = self.missed(absent.collect(), "join", waited);
        if is_static(&rank) {
            self.fail_forming(error);
        } else if let Phase::Forming(waiting) = &mut self.phase {
            let askers: Vec<_> =
                waiting.extract_if(.., |reply_to| reply_to.channel == channel).collect();
            self.answer(askers, Err(error));
        }
    }

    fn fail_forming(&mut self, error: Error) {
        if let Phase::Forming(waiting) = &mut self.phase {
            let waiting = mem::take(waiting);
            self.phase = Phase::Failed(error.clone());
            self.answer(waiting, Err(error));
        }
    }

    fn remove(&mut self, channel: ChannelId, graceful: bool) {
        let Some(rank) = self.by_channel.remove(&channel) else { return };
        let Some(Presence { info, .. }) = self.present.remove(&rank) else { return };
        let error = info.blame(ErrorKind::PeerLost, format!("{info} has died or left"));
        if !self.terms.is_transient(info.member.role) {
            if matches!(self.phase, Phase::Running) {
                dist_core::log::warn!("{error}");
            }
            self.lost.insert(rank, error.clone());
            self.fail_forming(error.clone());
        }
        self.tell_all(&info, false);
        self.remove_from_rounds(rank, &error, graceful);
    }

    fn tell_all(&mut self, info: &MemberInfo, present: bool) {
        if let (Phase::Running, Ok(news)) = (&self.phase, Payload::encode(&(info, present))) {
            let channels = self.present.values().map(|presence| presence.channel);
            self.outputs.extend(channels.map(|channel| Output::News(channel, news.clone())));
        }
    }

    fn answer(&mut self, askers: impl IntoIterator<Item = ReplyTo>, result: Result<Payload>) {
        self.outputs.extend(askers.into_iter().map(|to| Output::Answer(to, result.clone())));
    }

    /// A timeout that names `absent`.
    fn missed(&self, absent: Vec<usize>, what: &str, waited: Duration) -> Error {
        const NAMED: usize = 20;
        let names: Vec<_> = absent.iter().take(NAMED).map(|&rank| self.name(rank)).collect();
        let mut names = names.join(", ");
        if absent.len() > NAMED {
            names += &format!(" and {} more", absent.len() - NAMED);
        }
        let message = format!("{names} did not {what} within {waited:?}");
        Error::new(ErrorKind::Timeout, message).with_peer(absent.first().copied().unwrap_or(0))
    }

    /// A member's name, or its role and rank if nobody of that role has given the group's name.
    fn name(&self, global_rank: usize) -> String {
        match self.terms.roles.locate(global_rank) {
            Ok((role, rank)) => match self.groups.get(&role) {
                Some(group) => format!("{group}_{rank}"),
                None => format!("{role} {rank}"),
            },
            Err(_) => format!("global rank {global_rank}"),
        }
    }
}
