//! Who may join.
//!
//! A restarted master begins as a first one does. Members that outlived the last tell it that the
//! world has formed, and who else was in it.

use std::mem;
use std::time::Duration;

use dist_core::codec::Payload;
use dist_core::{Error, ErrorKind};
use serde::{Deserialize, Serialize};

use super::{INSTEAD, Master, Output, Phase, Presence, ReplyTo, Round, Scope};
use crate::net::ChannelId;
use crate::roster::MemberInfo;
use crate::terms::Terms;
use crate::{Member, Role};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Application {
    pub(crate) terms: Terms,
    pub(crate) info: MemberInfo,
    /// This process has been a member, and lost its master.
    pub(crate) returning: bool,
    /// The members that it knows of, and whether it takes each to be present.
    pub(crate) known: Vec<(MemberInfo, bool)>,
    /// The holder of its rank, which did not answer it.
    pub(crate) replaces: Option<MemberInfo>,
}

impl Application {
    pub(crate) fn new(terms: Terms, info: MemberInfo) -> Self {
        Self { terms, info, returning: false, known: Vec::new(), replaces: None }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Welcome {
    /// With all who are present.
    Admitted(Vec<MemberInfo>),
    /// This process has the rank, unless it has died unnoticed.
    Taken(MemberInfo),
    /// The applicant must wait for the next world.
    Ending,
}

pub(crate) fn taken(holder: &MemberInfo, info: &MemberInfo) -> Error {
    let Member { role, rank, .. } = info.member;
    let message = format!("two processes claim {role} rank {rank}: {holder} and {info}");
    info.blame(ErrorKind::Mismatch, message)
}

impl Master {
    pub(super) fn join(&mut self, reply_to: ReplyTo, application: Application) {
        let welcome = match self.refusal(&application) {
            Ok(Some(welcome)) => Payload::encode(&welcome),
            Ok(None) => return self.admit(reply_to, application),
            Err(error) => {
                let Application { info, returning, .. } = application;
                if !returning && !self.terms.is_transient(info.member.global_rank) {
                    self.fail_forming(error.clone());
                }
                Err(error)
            }
        };
        self.answer([reply_to], welcome);
    }

    fn refusal(&self, application: &Application) -> Result<Option<Welcome>, Error> {
        let Application { terms, info, returning, replaces, .. } = application;
        let Member { role, global_rank, .. } = info.member;
        let holder = self.present.get(&global_rank).map(|presence| &presence.info);
        let may_return = match &self.phase {
            Phase::Failed(error) => return Err(error.clone()),
            Phase::Ending => return Ok(Some(Welcome::Ending)),
            Phase::Forming(_) => *returning || self.terms.is_transient(global_rank),
            Phase::Running => {
                let may_return = *returning || (self.terms.may_return(role) && global_rank > 0);
                // Any other member that comes back is early for the next world.
                if !may_return && holder.is_none() && self.lost.contains_key(&global_rank) {
                    return Ok(Some(Welcome::Ending));
                }
                may_return
            }
        };
        self.check_terms(*terms, info)?;
        match holder {
            Some(holder) if !may_return => Err(taken(holder, info)),
            Some(holder) if !holder.is(info) && !replaces.iter().any(|it| it.is(holder)) => {
                Ok(Some(Welcome::Taken(holder.clone())))
            }
            _ => Ok(None),
        }
    }

    fn check_terms(&self, terms: Terms, info: &MemberInfo) -> Result<(), Error> {
        let Member { role, group, .. } = &info.member;
        let clashes = |(other, name): &(&Role, &String)| (*other == role) != (*name == group);
        let message = if terms.encrypt != self.terms.encrypt {
            let (master, theirs, ours) = (self.name(0), terms.encrypt, self.terms.encrypt);
            format!(
                "members disagree on the setting encrypt (DIST_ENCRYPT): {info} has {theirs}, but \
                 {master} has {ours}"
            )
        } else if terms != self.terms {
            let (master, ours) = (self.name(0), self.terms);
            let adds = ours.dynamic && terms.roles.servers > ours.roles.servers;
            let fix = if adds {
                "; an added server states the roles that the world began with"
            } else {
                ""
            };
            format!(
                "members disagree on the roles: {info} has {terms}, but {master} has {ours}{fix}"
            )
        } else if !self.has_place(&info.member) {
            format!("{info} has no place among {terms}")
        } else if let Some((other, name)) = self.groups.iter().find(clashes) {
            format!(
                "each role needs one group name of its own: {info} is a {role}, but the {other}s \
                 are named {name:?}"
            )
        } else {
            return Ok(());
        };
        Err(info.blame(ErrorKind::Mismatch, message))
    }

    fn has_place(&self, member: &Member) -> bool {
        self.terms.global_rank(member.role, member.rank) == Ok(member.global_rank)
    }

    fn admit(&mut self, reply_to: ReplyTo, application: Application) {
        let Application { mut info, returning, known, .. } = application;
        let Member { role, global_rank, .. } = info.member;
        let serials = known.iter().map(|(info, _)| info.serial);
        self.last_serial = serials.fold(self.last_serial, u64::max).saturating_add(1);
        info.serial = self.last_serial;
        self.groups.insert(role, info.member.group.clone());
        self.awaited.remove(&global_rank);
        self.dead.remove(&global_rank);
        self.resumed |= returning;
        let replaced = self.present.remove(&global_rank);
        if let Some(Presence { channel, .. }) = replaced {
            self.by_channel.remove(&channel);
            self.outputs.push(Output::Close(channel));
        }
        self.tell_all(&info, true);
        let next_round = self.rounds.each_ref().map(Round::number);
        let presence = Presence { info: info.clone(), channel: reply_to.channel, next_round };
        self.present.insert(global_rank, presence);
        self.by_channel.insert(reply_to.channel, global_rank);
        if !self.terms.is_transient(global_rank) {
            self.static_seen.insert(global_rank);
        }
        known.into_iter().for_each(|(info, present)| self.reconcile(info, present));

        // Rounds are matched by their order alone, and this process has missed some.
        if returning || replaced.is_some() || self.lost.contains_key(&global_rank) {
            let how = if returning { "has lost its master once" } else { "has restarted" };
            let message = format!("{info} {how}, so rounds that include it fail; {INSTEAD}");
            let error = info.blame(ErrorKind::PeerLost, message);
            self.remove_from_rounds(global_rank, &error, false);
            match role == Role::Client && !returning {
                true => self.lost.remove(&global_rank),
                false => self.lost.insert(global_rank, error),
            };
            let numbers = self.rounds.each_ref().map(Round::number);
            self.present.entry(global_rank).and_modify(|it| it.next_round = numbers);
        }
        self.welcome(reply_to);
    }

    fn welcome(&mut self, reply_to: ReplyTo) {
        let mut welcomed = vec![reply_to];
        if let Phase::Forming(waiting) = &mut self.phase {
            let has_resumed = self.resumed && self.present.contains_key(&0);
            if self.static_seen.len() < self.terms.static_count() && !has_resumed {
                return waiting.push(reply_to);
            }
            welcomed.append(waiting);
            self.phase = Phase::Running;
        }
        // One with no serial was only found in the store, and may be long dead.
        let awaited = self.awaited.values().filter(|info| info.serial > 0);
        let infos = self.present.values().map(|presence| &presence.info).chain(awaited);
        self.answer(welcomed, Payload::encode(&Welcome::Admitted(infos.cloned().collect())));
    }

    /// Takes in what an applicant believes of one rank.
    fn reconcile(&mut self, theirs: MemberInfo, present: bool) {
        let rank = theirs.member.global_rank;
        if let Some(Presence { info, .. }) = self.present.get_mut(&rank) {
            // The higher serial wins everywhere, so the truth must have it.
            if theirs.serial >= info.serial && !(present && theirs.is(info)) {
                self.last_serial = self.last_serial.saturating_add(1);
                info.serial = self.last_serial;
                let info = info.clone();
                self.tell_all(&info, true);
            }
        } else if present
            && rank > 0
            && self.has_place(&theirs.member)
            && self.awaited.get(&rank).is_none_or(|ours| ours.serial < theirs.serial)
        {
            if theirs.serial > 0 {
                self.tell_all(&theirs, true);
            }
            if !self.awaited.insert(rank, theirs.clone()).is_some_and(|ours| ours.is(&theirs)) {
                self.outputs.push(Output::Summon(theirs));
            }
        }
    }

    /// A member that was summoned has died or declined.
    pub(crate) fn stop_awaiting(&mut self, member: &MemberInfo) -> Vec<Output> {
        let rank = member.member.global_rank;
        if self.awaited.get(&rank).is_some_and(|awaited| awaited.is(member)) {
            if let Some(info) = self.awaited.remove(&rank).filter(|info| info.serial > 0) {
                self.tell_all(&info, false);
            }
            self.end_round_if_complete(Scope::Exit);
        }
        mem::take(&mut self.outputs)
    }

    pub(super) fn give_up_joining(&mut self, channel: ChannelId, rank: usize, waited: Duration) {
        let is_absent =
            |it: &usize| !self.terms.is_transient(*it) && !self.present.contains_key(it);
        let absent = (0..self.terms.roles.total()).filter(is_absent);
        let error = self.missed(absent.collect(), "join", waited);
        if !self.terms.is_transient(rank) {
            self.fail_forming(error);
        } else if let Phase::Forming(waiting) = &mut self.phase {
            let askers: Vec<_> =
                waiting.extract_if(.., |reply_to| reply_to.channel == channel).collect();
            self.answer(askers, Err(error));
        }
    }

    pub(super) fn fail_forming(&mut self, error: Error) {
        if let Phase::Forming(waiting) = &mut self.phase {
            let waiting = mem::take(waiting);
            self.phase = Phase::Failed(error.clone());
            self.answer(waiting, Err(error));
        }
    }
}
