//! What is known of one group from outside its calls: who it is, how it failed, and what it has done.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use super::clock::Clock;
use super::record::GroupRecord;
use super::ring::{Noted, Ring};
use crate::backend::{Communicator, DeviceTally};
use crate::{Error, Stats, lock};

#[derive(Debug)]
pub(crate) struct Recorder {
    /// The same on all members, and different from every other group's.
    pub(crate) id: String,
    pub(crate) name: String,
    pub(crate) members: Arc<[usize]>,
    pub(crate) ring: Ring,
    pub(crate) device_tally: OnceLock<Arc<DeviceTally>>,
    /// The group's first failure, and then the same with the rank behind a timeout.
    cause: OnceLock<Error>,
    pub(crate) explained: OnceLock<Error>,
    /// The call that met it, and its number or 0.
    pub(crate) met_during: OnceLock<(&'static str, u64)>,
    /// A failure in any group, and how many calls had begun in this one by then.
    excuse: Mutex<Option<(u64, Error)>>,
    /// How many wait for calls that other threads make for them.
    waiters: AtomicUsize,
    /// Used only under the lock, and removed before the group drops them, so that an onlooker
    /// never ends up as their owner.
    pub(crate) communicators: Mutex<Vec<Weak<dyn Communicator>>>,
}

/// While it lives, the rank counts as waiting for a group's calls in the background.
#[derive(Debug)]
pub struct Waiting(Arc<Recorder>);

impl Drop for Waiting {
    fn drop(&mut self) {
        self.0.waiters.fetch_sub(1, Relaxed);
    }
}

impl Recorder {
    pub(crate) fn new(id: String, name: String, members: Arc<[usize]>, calls: usize) -> Self {
        let (device_tally, cause, explained, met_during, excuse, waiters, communicators) =
            Default::default();
        Self {
            id,
            name,
            members,
            ring: Ring::new(calls),
            device_tally,
            cause,
            explained,
            met_during,
            excuse,
            waiters,
            communicators,
        }
    }

    /// Notes `error` unless the group has failed already, and returns the first cause.
    pub(crate) fn fail(&self, error: Error) -> Error {
        self.in_context(self.cause.get_or_init(|| error))
    }

    pub(crate) fn failure(&self) -> Option<Error> {
        self.cause.get().map(|cause| self.in_context(cause))
    }

    /// A cause that comes from another group or rank keeps its own call.
    fn in_context(&self, cause: &Error) -> Error {
        let cause = self.explained.get().unwrap_or(cause);
        if cause.group().is_some_and(|group| group != self.name) {
            return cause.clone();
        }
        let error = cause.clone().with_group(&self.name);
        match self.met_during.get() {
            Some(&(operation, sequence))
                if cause.operation().is_none() && cause.reporter().is_none() =>
            {
                error.with_call(operation, (sequence != 0).then_some(sequence))
            }
            _ => error,
        }
    }

    pub(crate) fn stats(&self) -> Stats {
        let communicators = lock(&self.communicators);
        let waited = communicators.iter().filter_map(Weak::upgrade).map(|it| it.waited()).sum();
        Stats { calls: self.ring.calls(), bytes: self.ring.bytes(), waited }
    }

    /// Why this rank would leave the group now. A failure that it has carried on from is no reason.
    pub(crate) fn excuse(&self) -> Option<Error> {
        let excuse = lock(&self.excuse).clone();
        excuse.filter(|(calls, _)| *calls == self.ring.calls()).map(|(_, it)| it)
    }

    /// Takes `error` unless there is an excuse already, other than the one that it `replaces`.
    pub(super) fn offer_excuse(&self, error: &Error, replaces: Option<&Error>) {
        if self.excuse().is_none_or(|old| replaces.is_some_and(|it| it.message() == old.message()))
        {
            *lock(&self.excuse) = Some((self.ring.calls(), error.clone()));
        }
    }

    pub(crate) fn waiting(self: &Arc<Self>) -> Waiting {
        self.waiters.fetch_add(1, Relaxed);
        Waiting(self.clone())
    }

    /// The oldest call that has not ended, with its group and call site.
    pub(crate) fn first_pending(&self) -> Option<String> {
        let Noted { signature, site, .. } = self.ring.read().into_iter().find(Noted::is_pending)?;
        Some(format!("{signature} on group {} at {site}", self.name))
    }

    /// When each call began that the program waits for with a deadline.
    pub(super) fn waits_since(&self) -> Vec<u64> {
        let all_awaited = self.waiters.load(Relaxed) > 0;
        self.ring
            .read()
            .iter()
            .filter(|it| it.can_be_overdue(all_awaited))
            .map(|it| it.start)
            .collect()
    }

    /// A brief record has only the unfinished calls, and the last on the host and on the device.
    pub(super) fn record(&self, clock: &Clock, is_brief: bool) -> GroupRecord {
        let (calls, all_awaited) = (self.ring.read(), self.waiters.load(Relaxed) > 0);
        let last = [false, true].map(|on| calls.iter().rposition(|it| it.is_on_device() == on));
        let kept = (calls.iter().enumerate())
            .filter(|(at, call)| !is_brief || call.is_unfinished() || last.contains(&Some(*at)));
        let failure = self.failure();
        GroupRecord {
            id: self.id.clone(),
            name: self.name.clone(),
            members: self.members.to_vec(),
            failure: failure.as_ref().map(Error::to_string),
            failure_kind: failure.as_ref().map(Error::kind),
            collectives: Some(self.ring.collectives()),
            device_messages: self.device_tally.get().map(|it| it.messages()).unwrap_or_default(),
            calls: kept.filter_map(|(_, call)| call.record(clock, all_awaited)).collect(),
        }
    }
}
