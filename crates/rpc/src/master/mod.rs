//! What global rank 0 does for everyone, with no socket or clock: it admits members, reports who
//! comes and goes, and gathers rounds. Members keep the deadlines, and say when they give up.

mod admission;
mod rounds;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::mem;
use std::time::Duration;

use dist_core::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};

use crate::net::ChannelId;
use crate::roster::MemberInfo;
use crate::terms::Terms;
use crate::{Member, Role, invalid};
pub(crate) use admission::{Application, Welcome, taken};
use dist_core::codec::Payload;
use rounds::Round;
pub(crate) use rounds::{Gathered, Scope};

/// What a server that cannot take part in rounds should do.
const INSTEAD: &str = "give it its handlers with Builder::expose, and what it needs by a call";

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum MasterRequest {
    /// Answered with a [`Welcome`] once the world has formed.
    Join(Box<Application>),
    /// Answered with [`Gathered`] once the round is complete.
    Arrive { scope: Scope, purpose: String, value: Payload },
    /// The asker's deadline for its round, or with no scope for joining, has passed.
    GiveUp(Option<Scope>, Duration),
    /// A dynamic server or client leaves in good order.
    Leave,
    /// Any member's I/O thread answers this.
    Ping,
}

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
    /// The connection of a process that has been replaced.
    Close(ChannelId),
    /// Invite this member of the last master, and say if it [will not come](Master::stop_awaiting).
    Summon(MemberInfo),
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
    /// Members of the last master who may be alive, and have not joined this one yet.
    awaited: BTreeMap<usize, MemberInfo>,
    /// A member of the last master has joined, so the world had formed before.
    resumed: bool,
    /// Members whose rounds fail from now on, and the error that says why.
    lost: BTreeMap<usize, Error>,
    /// Servers and static members who have died and not come back.
    dead: BTreeMap<usize, Error>,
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
            awaited: BTreeMap::new(),
            resumed: false,
            lost: BTreeMap::new(),
            dead: BTreeMap::new(),
            last_serial: 0,
            rounds: Default::default(),
            outputs: Vec::new(),
        }
    }

    pub(crate) fn handle(&mut self, reply_to: ReplyTo, ask: MasterRequest) -> Vec<Output> {
        match (ask, self.by_channel.get(&reply_to.channel).copied()) {
            (MasterRequest::Join(application), None) => self.join(reply_to, *application),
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

    fn remove(&mut self, channel: ChannelId, graceful: bool) {
        let Some(rank) = self.by_channel.remove(&channel) else { return };
        let Some(Presence { info, .. }) = self.present.remove(&rank) else { return };
        let error = info.blame(ErrorKind::PeerLost, format!("{info} has died or left"));
        let is_client = self.terms.dynamic && info.member.role == Role::Client;
        if is_client {
            self.lost.remove(&rank);
        } else {
            if !graceful {
                if matches!(self.phase, Phase::Running) {
                    dist_core::log::warn!("{error}");
                }
                self.dead.insert(rank, error.clone());
            }
            self.lost.insert(rank, error.clone());
        }
        if !self.terms.is_transient(rank) {
            self.fail_forming(error.clone());
        }
        self.tell_all(&info, false);
        self.remove_from_rounds(rank, &error, graceful && is_client);
    }

    fn tell_all(&mut self, info: &MemberInfo, present: bool) {
        // While a world forms, only the members of the last master know of anyone.
        let is_heard = match self.phase {
            Phase::Forming(_) => self.resumed,
            Phase::Running => true,
            Phase::Failed(_) | Phase::Ending => false,
        };
        if is_heard && let Ok(news) = Payload::encode(&(info, present)) {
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
        match self.terms.locate(global_rank) {
            Ok((role, rank)) => match self.groups.get(&role) {
                Some(group) => format!("{group}_{rank}"),
                None => format!("{role} {rank}"),
            },
            Err(_) => format!("global rank {global_rank}"),
        }
    }
}
