//! Messages between ranks: one stream to each peer, shared by all groups.
//!
//! A message of up to 1 MiB goes at once, within the peer's credit. Any other sends a request,
//! and its payload follows the grant that the posted receive sends back. Nothing here blocks.
#![allow(unsafe_code)]

mod arrival;
mod direct;
mod frame;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod matcher;
mod pump;
mod stream;
mod streams;
mod traffic;
mod wire;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub(crate) use arrival::{counts_differ, forming};
pub(crate) use direct::Address;
use direct::Deferred;
use dist_core::backend::Completion;
use dist_core::{Envelope, Error};
use frame::{Header, Kind};
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;
use stream::{Frame, Payload};
use streams::Streams;
use traffic::Traffic;
pub(crate) use traffic::{RequestId, Started, Transfer};

use crate::control::{Cause, Departure, Question};
use crate::members::{GroupId, Members};
use crate::shm::Segment;

/// What the transport needs done, or has found out.
#[derive(Debug)]
pub(crate) enum Event {
    /// A started call has ended; and whether a receive of it was cancelled.
    Finished(Completion, bool),
    Connect(usize),
    Watch(GroupId, usize),
    /// A transfer needs a peer that has left.
    Missed(GroupId, usize),
    Ask(GroupId, Question),
    Fail(GroupId, Error),
    Left(GroupId, Departure),
    /// A frame is being kept for a group that this rank has not joined.
    Early(GroupId),
    Broken(usize, Cause),
}

#[derive(Debug)]
pub(crate) struct Transport {
    streams: Streams,
    groups: FxHashMap<GroupId, Traffic>,
    /// The frames with which others have begun to form a group.
    early: HashMap<GroupId, Vec<(usize, Frame)>>,
    deferred: Option<Deferred>,
    /// No started call is overdue before this.
    pub(crate) next_deadline: Option<Instant>,
    /// Whether there is new work that no caller waits in.
    pub(crate) needs_thread: bool,
}

impl Transport {
    pub(crate) fn new(peers: usize, stash_bytes: usize) -> Self {
        let (groups, early, deferred, next_deadline, needs_thread) = Default::default();
        Self {
            streams: Streams::new(peers, stash_bytes),
            groups,
            early,
            deferred,
            next_deadline,
            needs_thread,
        }
    }

    /// The peers of this host are reached through `segment` from now on.
    pub(crate) fn share(&mut self, segment: Arc<Segment>) {
        self.streams.segment = Some(segment);
    }

    #[inline]
    pub(crate) fn has_events(&self) -> bool {
        !self.streams.events.is_empty()
    }

    #[inline]
    pub(crate) fn next_event(&mut self) -> Option<Event> {
        self.streams.events.pop_front()
    }

    /// Whether something has happened, since the last call, that a sleeper may be waiting for.
    #[inline]
    pub(crate) fn take_news(&mut self) -> bool {
        std::mem::take(&mut self.streams.has_news)
    }

    pub(crate) fn join(&mut self, id: GroupId, members: Arc<Members>) {
        self.groups.insert(id, Traffic::new(id, members));
        for (peer, frame) in self.early.remove(&id).unwrap_or_default() {
            let _ = self.arrived(peer, frame);
        }
    }

    /// Ends the group's transfers, after which none of their buffers is touched again, and returns
    /// the started calls among them.
    pub(crate) fn fail(&mut self, id: GroupId) -> Vec<Completion> {
        self.post_deferred();
        self.early.remove(&id);
        let Some(traffic) = self.groups.get_mut(&id) else { return Vec::new() };
        traffic.has_failed = true;
        let completions = traffic.release(&mut self.streams);
        self.flush_all();
        completions
    }

    /// Like [`fail`](Self::fail), but what has been sent is still delivered.
    pub(crate) fn leave(&mut self, id: GroupId) -> Vec<Completion> {
        self.post_deferred();
        self.streams.ready.remove(&id);
        let left = self.groups.remove(&id).map(|mut traffic| traffic.release(&mut self.streams));
        self.flush_all();
        left.unwrap_or_default()
    }

    /// # Safety
    /// The group has not failed or been left, and `transfers` is not empty. Their buffers stay
    /// valid and unused until the request has ended, or the group has.
    #[inline]
    pub(crate) unsafe fn post(
        &mut self,
        id: GroupId,
        transfers: SmallVec<[Transfer; 2]>,
        started: Option<Started>,
    ) -> RequestId {
        self.post_deferred();
        let traffic = self.groups.get_mut(&id).expect("the group is live");
        let started = started.map(|started| {
            let deadline = Instant::now().checked_add(started.timeout);
            self.next_deadline = self.next_deadline.into_iter().chain(deadline).min();
            self.needs_thread = true;
            (started, deadline)
        });
        let request = traffic.post(&mut self.streams, transfers, started);
        self.flush_all();
        request
    }

    /// Whether a request that was not started has ended. If so, it is forgotten.
    #[inline]
    pub(crate) fn take_finished(&mut self, id: GroupId, request: RequestId) -> bool {
        self.groups.get_mut(&id).is_some_and(|traffic| traffic.take_finished(request))
    }

    /// Has the group count as [ready](Self::take_ready), `at_once` or when a request of its ends.
    pub(crate) fn want_turn(&mut self, id: GroupId, at_once: bool) {
        match self.groups.get_mut(&id) {
            Some(_) if at_once => _ = self.streams.ready.insert(id),
            traffic => traffic.into_iter().for_each(|traffic| traffic.wants_turn = true),
        }
    }

    /// The groups whose started collective can go on. The caller must poll them.
    pub(crate) fn take_ready(&mut self) -> FxHashSet<GroupId> {
        std::mem::take(&mut self.streams.ready)
    }

    /// Watches a rank that `request` waits for. One at a time will do, and needs few links.
    pub(crate) fn watch_awaited(&mut self, id: GroupId, request: RequestId) {
        let Some(traffic) = self.groups.get_mut(&id) else { return };
        if let Some(rank) = traffic.awaited(request) {
            traffic.watch(&mut self.streams, rank);
        }
    }

    pub(crate) fn question(
        &self,
        id: GroupId,
        request: RequestId,
        timeout: Duration,
    ) -> Option<Question> {
        self.groups.get(&id)?.question(request, timeout)
    }

    pub(crate) fn cancel(&mut self, id: GroupId, request: RequestId) -> bool {
        self.post_deferred();
        self.groups.get_mut(&id).is_some_and(|traffic| traffic.cancel(&mut self.streams, request))
    }

    /// Until [`end_probe`](Self::end_probe) all streams are read, so that their messages show.
    pub(crate) fn begin_probe(&mut self, id: GroupId) {
        self.streams.expected_from_any += 1;
        self.groups.get_mut(&id).into_iter().for_each(|it| it.open_all(&mut self.streams));
    }

    pub(crate) fn end_probe(&mut self) {
        self.streams.expected_from_any -= 1;
    }

    /// The error is a peer that has left, if none is there to send such a message.
    pub(crate) fn probe(
        &mut self,
        id: GroupId,
        from: Option<usize>,
        tag: u32,
    ) -> Result<Option<Envelope>, usize> {
        self.post_deferred();
        let (Some(traffic), streams) = (self.groups.get_mut(&id), &mut self.streams) else {
            return Ok(None);
        };
        if let Some(key) = traffic.matcher.find_unexpected(tag.into(), from) {
            return Ok(traffic.matcher.unexpected[&key].header.envelope(key.sender()));
        }
        match from {
            Some(rank) => traffic.watch(streams, rank),
            None => traffic.listen_to_all(streams),
        }
        let senders = || {
            from.map_or(0..traffic.members.size(), |rank| rank..rank + 1)
                .filter(|&it| it != traffic.members.rank)
        };
        match senders().all(|rank| traffic.has_left(streams, rank)) {
            true => senders().next().map_or(Ok(None), |rank| Err(traffic.members.peers[rank])),
            false => Ok(None),
        }
    }

    pub(crate) fn check_deadlines(&mut self, now: Instant) {
        self.post_deferred();
        if self.next_deadline.is_some_and(|deadline| deadline <= now) {
            let next =
                self.groups.values().filter_map(|it| it.check_deadlines(&mut self.streams, now));
            self.next_deadline = next.min();
        }
    }

    pub(crate) fn send_left(&mut self, peer: usize, id: GroupId, departure: &Departure) {
        let encode = |it: &Departure| postcard::to_stdvec(it).expect("it holds only plain data");
        let bytes = Some(encode(departure)).filter(|bytes| bytes.len() <= frame::FRAME_BYTES);
        let brief =
            || Departure { peer: departure.peer, next: departure.next, ..Departure::default() };
        let bytes = bytes.unwrap_or_else(|| encode(&brief()));
        let header = Header::numbered(Kind::Left, id, 0, bytes.len());
        self.streams.send(peer, Frame { header, payload: Payload::Owned(bytes) });
        self.flush_all();
    }
}
