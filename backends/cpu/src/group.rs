//! What one rank keeps of a group, and how a call that cannot go on becomes the group's failure.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::task::Waker;
use std::time::Duration;

use dist_core::backend::{Connect, DeviceTally, FailureWatch, Signature, WaitClock, contain};
use dist_core::fork::lock;
use dist_core::{Error, ErrorKind};

use crate::collectives::Collectives;
use crate::control::{Departure, Question, Status};
use crate::endpoint::{Endpoint, State};
use crate::members::{GroupId, Members};
use crate::shm::BoardMemory;
use crate::wait::{Look, Stop, Wait};

pub(crate) struct Group {
    pub(crate) id: GroupId,
    pub(crate) members: Arc<Members>,
    pub(crate) endpoint: Arc<Endpoint>,
    pub(crate) this: Weak<Self>,
    pub(crate) collectives: Collectives,
    pub(crate) board: OnceLock<Arc<BoardMemory>>,
    /// In nanoseconds.
    pub(crate) waited: WaitClock,
    /// Set under the endpoint's lock, once the transport has let go of the group's buffers.
    failure: OnceLock<Error>,
    /// The last collective begun, and the first not completed.
    call: [AtomicU64; 3],
    next: AtomicU64,
    subscribers: Mutex<Vec<Weak<Waker>>>,
    world_failure: FailureWatch,
    device_tally: Option<Arc<DeviceTally>>,
    pub(crate) only_compares: bool,
}

impl Group {
    /// A group that is forming, until it [`complete`](Self::complete)s collective number 0.
    pub(crate) fn join(
        endpoint: &Arc<Endpoint>,
        (id, parent): (GroupId, Option<GroupId>),
        members: Arc<Members>,
        request: &Connect,
    ) -> Arc<Self> {
        let (collectives, board, waited, failure, call, next, subscribers) = Default::default();
        let group = Arc::new_cyclic(|this| Self {
            id,
            members,
            endpoint: endpoint.clone(),
            this: this.clone(),
            collectives,
            board,
            waited,
            failure,
            call,
            next,
            subscribers,
            world_failure: request.world_failure.clone(),
            device_tally: request.device_tally.clone(),
            only_compares: request.only_compares,
        });
        endpoint.act(|state| state.join(&group, parent));
        group
    }

    pub(crate) fn leave(&self) {
        let departure = self.departure();
        self.endpoint.act(|state| {
            state.leave(self, Error::new(ErrorKind::Aborted, "the group was dropped"));
            state.protocol.leave(self.id, departure);
        });
        self.advance(Look::Check);
    }

    pub(crate) fn departure(&self) -> Departure {
        Departure {
            peer: self.members.peers[self.members.rank],
            call: Some(self.call()),
            next: self.next.load(Relaxed),
            device_calls: self.device_tally.as_ref().map(|tally| tally.snapshot()),
            cause: self.world_failure.get(),
        }
    }

    #[inline]
    pub(crate) fn wait(&self, timeout: Duration) -> Wait<'_> {
        Wait::new(&self.endpoint, &self.waited, timeout)
    }

    #[inline]
    pub(crate) fn begin(&self, call: Signature) {
        let [head, count, detail] = call.to_words();
        self.call[1].store(count, Relaxed);
        self.call[2].store(detail, Relaxed);
        self.call[0].store(head, Release);
    }

    #[inline]
    pub(crate) fn complete(&self, sequence: u64) {
        self.next.store(sequence + 1, Relaxed);
    }

    /// It can mix two calls only while the rank is moving on.
    fn call(&self) -> Signature {
        Signature::from_words(self.call.each_ref().map(|word| word.load(Acquire)))
    }

    pub(crate) fn status(&self, pending: Option<String>) -> Status {
        Status { call: self.call(), next: self.next.load(Relaxed), pending }
    }

    #[inline(always)]
    pub(crate) fn failure(&self) -> Option<Error> {
        self.failure.get().cloned()
    }

    /// Returns the first cause.
    pub(crate) fn set_failure(&self, error: Error) -> Error {
        self.failure.get_or_init(|| error).clone()
    }

    pub(crate) fn announce_failure(&self) {
        // It writes the flight record and logs, and a subscriber may panic.
        contain(|| self.failure.get().inspect(|error| self.world_failure.report(error)));
        self.wake();
    }

    /// Has all that waits in this group look again.
    pub(crate) fn wake(&self) {
        self.advance(Look::Check);
        self.board.get().inspect(|board| board.ring());
        let subscribers = lock(&self.subscribers).clone();
        subscribers.iter().filter_map(Weak::upgrade).for_each(|waker| waker.wake_by_ref());
    }

    pub(crate) fn subscribe(&self, waker: Weak<Waker>, departures: bool) {
        let mut subscribers = lock(&self.subscribers);
        subscribers.retain(|it| it.strong_count() > 0);
        subscribers.push(waker);
        drop(subscribers);
        if departures {
            let peers = self.members.others().map(|rank| self.members.peers[rank]);
            self.endpoint.act(|state| peers.for_each(|peer| state.protocol.watch(self.id, peer)));
        }
    }

    /// The error for needing `peer`, which has left. It may have done so after a call that differs.
    pub(crate) fn missed(&self, state: &State, peer: usize) -> Error {
        let (members, call) = (&self.members, self.call());
        let departure = state.protocol.departures(self.id).find(|it| it.peer == peer);
        let theirs = departure.filter(|it| it.cause.is_none()).and_then(|it| it.call);
        let theirs =
            theirs.filter(|it| it.sequence() == call.sequence()).zip(members.rank_of(peer));
        let compare = |(theirs, rank): (_, usize)| {
            Signature::compare([
                (members.globals[members.rank], call),
                (members.globals[rank], theirs),
            ])
        };
        theirs.and_then(compare).unwrap_or_else(|| state.protocol.missed(self.id, peer))
    }

    /// Why collective number `sequence` will never end, if that is known.
    pub(crate) fn obstacle(&self, state: &State, sequence: u64) -> Option<Error> {
        let left = || state.protocol.left_before(self.id, sequence);
        self.failure().or_else(|| Some(state.protocol.missed(self.id, left()?)))
    }

    /// Has the group fail, because a collective with this `timeout` has come to `stop`.
    #[cold]
    pub(crate) fn stop(&self, state: &mut State, stop: Stop, timeout: Duration) {
        let call = self.call();
        let question = match stop {
            Stop::Failed(error) => return state.protocol.fail(self.id, &error),
            Stop::TimedOut if self.next.load(Relaxed) == 0 => Question::Forming { timeout },
            Stop::TimedOut => Question::Timeout { call, timeout },
            Stop::Differs(other) => {
                Question::Mismatch { call, other: self.members.peers[other.0], theirs: other.1 }
            }
        };
        state.ask(self.id, question);
    }

    /// Like [`stop`](Self::stop), and returns the first cause.
    #[cold]
    pub(crate) fn fail(&self, stop: Stop, timeout: Duration) -> Error {
        self.endpoint.act(|state| self.stop(state, stop, timeout));
        self.await_failure()
    }

    /// The group must have been told to fail, which takes at most an inquiry.
    pub(crate) fn await_failure(&self) -> Error {
        loop {
            let bell = self.endpoint.bell();
            let armed = bell.arm();
            match self.failure() {
                Some(failure) => return failure,
                None => bell.sleep(armed, Duration::from_secs(1)),
            }
        }
    }

    /// Ends the group if this rank has made a device call that another has left without.
    pub(crate) fn check_device_calls(&self) {
        let Some(tally) = &self.device_tally else { return };
        self.endpoint.act(|state| {
            let is_missed = |it: &&Departure| {
                let theirs = self.members.rank_of(it.peer).zip(it.device_calls.as_ref());
                theirs.is_some_and(|(rank, calls)| tally.is_ahead_of(rank, calls))
            };
            let Some(missed) = state.protocol.departures(self.id).find(is_missed) else { return };
            let how = "exited or dropped the group, and was missed in a call on the device";
            let error =
                missed.cause.clone().unwrap_or_else(|| state.protocol.lost(missed.peer, how));
            state.protocol.fail(self.id, &error);
        });
    }
}
