//! After a timeout or a mismatch: asking every member where it stands.
//!
//! A rank that learns of an inquiry wakes all its contacts. From then on it tells two of them at
//! each tick all that it knows, the nearest first, until each has heard the latest. That gets round
//! silent ranks as a flood would, but takes O(log n) ticks, and so O(log n) frames a rank, however
//! many ask.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use dist_core::backend::Signature;
use dist_core::{Error, OpKind};

use super::message::{Message, Status};
use super::statuses::{Digest, Statuses};
use super::verdict::Answers;
use super::{Protocol, Time};
use crate::members::GroupId;

/// How long the members have to answer. The endpoint's thread answers, so only a paused or
/// cut-off rank stays silent.
const ANSWER_WAIT: Duration = Duration::from_secs(1);
/// How often a member passes on what it knows meanwhile, and for how long.
const TICK: Duration = Duration::from_millis(10);
const LONGEST: Duration = Duration::from_secs(3);

#[derive(Clone, Debug)]
pub(crate) enum Question {
    /// This rank is in `call`, and peer `other` in `theirs`.
    Mismatch { call: Signature, other: usize, theirs: Signature },
    /// A collective has waited so long.
    Timeout { call: Signature, timeout: Duration },
    /// Forming the group has.
    Forming { timeout: Duration },
    /// A send or receive has. With no peer, it would take a message from any.
    Silence { kind: OpKind, peer: Option<usize>, tag: u32, timeout: Duration },
}

#[derive(Debug, Default)]
pub(super) struct Inquiry {
    statuses: Statuses,
    /// The contacts that have been woken, and the edition of the statuses that each has had.
    told: HashMap<usize, u64>,
    /// Which contact is next, and when.
    turn: usize,
    next_tick: Time,
    /// This rank's own, and when it must be answered.
    question: Option<(Question, Time)>,
    ends: Time,
}

impl Protocol {
    fn inquiry(&mut self, id: GroupId, now: Time) -> Option<&mut Inquiry> {
        let group = self.groups.get_mut(&id).filter(|group| group.failure.is_none())?;
        self.inquiring.insert(id);
        let inquiry = group.inquiry.get_or_insert_default();
        inquiry.ends = now + LONGEST;
        Some(inquiry)
    }

    /// The group fails once there is an answer.
    pub(crate) fn ask(&mut self, id: GroupId, question: Question, now: Time) {
        // A rank with no roster can ask nobody, and blames its parent. So that its parent's own
        // answer comes first, it waits the longer the deeper it is in the tree.
        let depth = if self.roster.is_some() { 0 } else { self.me().count_ones() };
        let wait = (1 + depth) * ANSWER_WAIT;
        if let Question::Silence { peer: Some(peer), .. } = question {
            // Only its contacts are sure to hear what it is waiting in.
            self.watch(id, peer);
        }
        self.inquiry(id, now).map(|inquiry| inquiry.question.get_or_insert((question, now + wait)));
    }

    pub(super) fn hear_statuses(&mut self, id: GroupId, from: usize, digest: Digest, now: Time) {
        let members = self.groups.get(&id).map(|group| &group.members);
        let Some((me, size)) =
            members.filter(|it| it.contains(from)).map(|it| (it.place(), it.size()))
        else {
            return self.ending_for(id, from).into_iter().for_each(|it| self.send(from, it));
        };
        let Some(Inquiry { statuses, told, .. }) = self.inquiry(id, now) else { return };
        if digest.positions.is_empty() {
            // It has just woken, and may have joined the group too late for what it was told.
            told.entry(from).and_modify(|edition| *edition = 0);
        }
        statuses.merge(digest, me, size);
    }

    pub(super) fn advance_inquiries(
        &mut self,
        now: Time,
        status: impl Fn(GroupId) -> Status,
    ) -> Option<Time> {
        let mut ticks = Vec::new();
        for id in std::mem::take(&mut self.inquiring) {
            let Some(group) = self.groups.get_mut(&id) else { continue };
            let inquiry = group.inquiry.as_mut();
            let Some(inquiry) = inquiry.filter(|it| now < it.ends || it.question.is_some()) else {
                continue;
            };
            let is_due = inquiry.next_tick <= now;
            if is_due {
                inquiry.next_tick = now + TICK;
                inquiry.statuses.note_own(group.members.place(), status(id));
            }
            let next_tick = inquiry.next_tick;
            if is_due {
                self.pass_on_statuses(id);
            }
            match self.verdict(id, now) {
                Some(error) => self.fail(id, &error),
                None => {
                    self.inquiring.insert(id);
                    ticks.push(next_tick);
                }
            }
        }
        ticks.into_iter().min()
    }

    fn pass_on_statuses(&mut self, id: GroupId) -> Option<()> {
        let group = self.groups.get(&id)?;
        let (members, mut seen) = (group.members.clone(), BTreeSet::new());
        let (left, present): (Vec<_>, Vec<_>) =
            group.contacts(id).filter(|&it| seen.insert(it)).partition(|&it| self.has_left(id, it));
        let Inquiry { statuses, told, turn, .. } = self.groups.get_mut(&id)?.inquiry.as_mut()?;
        let left = left.into_iter().filter_map(|peer| members.position(peer));
        left.for_each(|place| statuses.note_left(place..place + 1));
        let (digest, mut frames) = (statuses.digest(members.place()), Vec::new());
        // More than two if that is what it takes to go round all in O(log n) ticks.
        let mut quota = present.len().div_ceil(members.distances().count().max(1)).max(2);
        for at in (*turn..).take(present.len()).map(|at| at % present.len()) {
            let edition = told.entry(present[at]).or_insert_with(|| {
                frames.push((present[at], Digest::default()));
                0
            });
            if quota > 0 && *edition < statuses.edition {
                frames.push((present[at], digest.clone()));
                (*edition, *turn, quota) = (statuses.edition, at + 1, quota - 1);
            }
        }
        for (peer, digest) in frames {
            self.send(peer, Message::Statuses { group: id, digest });
        }
        Some(())
    }

    fn verdict(&self, id: GroupId, now: Time) -> Option<Error> {
        let group = self.groups.get(&id)?;
        let Inquiry { statuses, question, .. } = group.inquiry.as_ref()?;
        let (question, deadline) = question.as_ref()?;
        let suffice = || match *question {
            Question::Mismatch { call, .. } => {
                statuses.positions.iter().all(|(_, it)| it.call().sequence() >= call.sequence())
            }
            Question::Silence { peer: Some(peer), .. } => {
                group.members.position(peer).is_none_or(|it| statuses.pending.contains_key(&it))
            }
            _ => true,
        };
        let all_in = statuses.positions.gaps(&(0..group.members.size())).next().is_none();
        let answers = Answers { protocol: self, id, group, statuses };
        (all_in && suffice() || now >= *deadline).then(|| answers.explain(question))
    }
}
