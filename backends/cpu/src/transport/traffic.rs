//! One group's pending transfers, from their posting to their end.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use dist_core::OpKind;
use dist_core::backend::{Completion, EnvelopeSlot, Op, Signature};
use slab::Slab;
use smallvec::SmallVec;

use super::Event;
use super::frame::{COLLECTIVE_TAG, EAGER_BYTES, FRAME_BYTES, Header, Kind};
use super::matcher::{Key, Matcher};
use super::stream::{Frame, Payload};
use super::streams::Streams;
use crate::control::Question;
use crate::members::{GroupId, Members};

/// One message to send or to receive.
#[derive(Debug)]
pub(crate) struct Transfer {
    pub(crate) is_send: bool,
    /// `None` in a receive from any rank, until it has matched.
    pub(crate) rank: Option<usize>,
    /// What a send carries, and what a receive expects.
    pub(super) call: Signature,
    pub(super) start: *mut u8,
    pub(super) len: usize,
    pub(super) envelope: Option<EnvelopeSlot>,
    /// Of a granted message.
    pub(super) moved: usize,
    /// While it is a posted receive.
    pub(super) key: Option<Key>,
    /// Whether it counts in its stream's `expected`.
    expects: bool,
    is_done: bool,
}

// SAFETY: its buffer is not in use elsewhere, and the endpoint's lock orders its uses here.
unsafe impl Send for Transfer {}

impl Transfer {
    /// A message of the collective `call`.
    #[inline]
    pub(crate) fn new(
        is_send: bool,
        rank: usize,
        call: Signature,
        start: *mut u8,
        len: usize,
    ) -> Self {
        let (envelope, moved, key, expects, is_done) = Default::default();
        Self { is_send, rank: Some(rank), call, start, len, envelope, moved, key, expects, is_done }
    }

    #[inline(always)]
    pub(crate) fn sending(op: &Op<'_>) -> Self {
        // Spelt out, so that the signature is compiled for sends alone.
        let mut send = Op::new(OpKind::Send, op.input, op.output);
        (send.peer, send.tag) = (op.peer, op.tag);
        Self::new(true, op.peer, Signature::of(&send, 0), op.input.ptr, op.input.bytes())
    }

    /// The send or receive `op` of rank `me`.
    #[inline(always)]
    pub(crate) fn of(op: &Op<'_>, me: usize) -> Self {
        if op.kind == OpKind::Send {
            return Self::sending(op);
        }
        let mut send = Op::new(OpKind::Send, op.output, op.input);
        (send.peer, send.tag) = (me, op.tag);
        let call = Signature::of(&send, 0);
        let receive = Self::new(false, op.peer, call, op.output.ptr, op.output.bytes());
        Self { rank: (!op.any_peer).then_some(op.peer), envelope: op.envelope, ..receive }
    }

    #[inline]
    pub(super) fn header(&self, kind: Kind, group: GroupId) -> Header {
        Header::of_message(kind, group, self.call, self.len)
    }

    /// An eager message of a collective needs nothing of its peer: that one's absence shows in
    /// what it does not send.
    #[inline]
    fn needs_peer(&self) -> bool {
        !self.is_send || self.len > FRAME_BYTES || self.is_message()
    }

    /// Whether it is a user's, and no collective's.
    #[inline(always)]
    pub(super) fn is_message(&self) -> bool {
        self.call.is(OpKind::Send)
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct TransferId {
    request: u32,
    index: u32,
}

/// Names a request even after its place has gone to another.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RequestId(pub(crate) u64);

/// What a call that nobody waits in brings along.
#[derive(Debug)]
pub(crate) struct Started {
    pub(crate) completion: Completion,
    pub(crate) timeout: Duration,
}

/// Transfers that end together.
#[derive(Debug)]
struct Request {
    id: u64,
    transfers: SmallVec<[Transfer; 2]>,
    remaining: usize,
    is_cancelled: bool,
    started: Option<Started>,
    deadline: Option<Instant>,
}

#[derive(Debug)]
pub(super) struct Unexpected {
    pub(super) header: Header,
    pub(super) body: Body,
}

#[derive(Debug)]
pub(super) enum Body {
    /// With the credit that it took.
    Arrived(Vec<u8>, usize),
    /// The number of its request.
    Requested(u64),
}

/// Where a request of another rank's stands here.
#[derive(Clone, Copy, Debug)]
pub(super) enum Offer {
    Unexpected(Key),
    Granted(TransferId),
}

#[derive(Clone, Debug, Default)]
pub(super) struct Peer {
    requests_sent: u64,
    pub(super) requests_seen: u64,
    /// How many pending transfers need it.
    needed: usize,
    pub(super) is_watched: bool,
    /// It has left, and all that it sent has been read.
    pub(super) has_left: bool,
}

#[derive(Debug)]
pub(super) struct Traffic {
    pub(super) id: GroupId,
    pub(super) members: Arc<Members>,
    /// By rank.
    pub(super) peers: Box<[Peer]>,
    pub(super) matcher: Matcher<TransferId, Unexpected>,
    requests: Slab<Request>,
    pub(super) posts: u64,
    /// By rank and number: this rank's requests that await a grant, and the others'.
    pub(super) requested: HashMap<(usize, u64), TransferId>,
    pub(super) offers: HashMap<(usize, u64), Offer>,
    /// How many posted receives take any sender.
    any_source: usize,
    has_opened_all: bool,
    pub(super) has_failed: bool,
    /// Whether a started collective waits for one of its requests.
    pub(super) wants_turn: bool,
}

impl Traffic {
    pub(super) fn new(id: GroupId, members: Arc<Members>) -> Self {
        let peers = vec![Peer::default(); members.size()].into();
        let (matcher, requests, posts, requested, offers) = Default::default();
        let (any_source, has_opened_all, has_failed, wants_turn) = Default::default();
        Self {
            id,
            members,
            peers,
            matcher,
            requests,
            posts,
            requested,
            offers,
            any_source,
            has_opened_all,
            has_failed,
            wants_turn,
        }
    }

    #[inline]
    pub(super) fn transfer(&mut self, id: TransferId) -> &mut Transfer {
        &mut self.requests[id.request as usize].transfers[id.index as usize]
    }

    /// If no request is pending, what the next one that is posted will be called.
    #[inline]
    pub(super) fn lone_request(&self) -> Option<RequestId> {
        self.requests.is_empty().then(|| self.next_request())
    }

    #[inline]
    fn next_request(&self) -> RequestId {
        RequestId(self.posts << 32 | self.requests.vacant_key() as u64)
    }

    /// The group must not have failed.
    #[inline]
    pub(super) fn post(
        &mut self,
        streams: &mut Streams,
        transfers: SmallVec<[Transfer; 2]>,
        started: Option<(Started, Option<Instant>)>,
    ) -> RequestId {
        let (RequestId(id), count) = (self.next_request(), transfers.len());
        let (request, (started, deadline)) = (id as u32, started.unzip());
        self.posts += 1;
        streams.started += usize::from(started.is_some());
        let (remaining, deadline) = (count, deadline.flatten());
        self.requests.insert(Request {
            id,
            transfers,
            remaining,
            is_cancelled: false,
            started,
            deadline,
        });
        for id in (0..count as u32).map(|index| TransferId { request, index }) {
            let transfer = self.transfer(id);
            let (is_send, needs_peer) = (transfer.is_send, transfer.needs_peer());
            let (rank, tag) = (transfer.rank, transfer.header(Kind::Eager, 0).tag());
            if let Some(rank) = rank {
                self.peers[rank].needed += usize::from(needs_peer);
                if tag != COLLECTIVE_TAG {
                    self.watch(streams, rank);
                }
            }
            match rank {
                Some(rank) if is_send => self.post_send(streams, id, rank),
                _ => self.post_receive(streams, id, tag, rank),
            }
        }
        RequestId(id)
    }

    #[inline]
    pub(super) fn watch(&mut self, streams: &mut Streams, rank: usize) {
        if !std::mem::replace(&mut self.peers[rank].is_watched, true) {
            streams.events.push_back(Event::Watch(self.id, self.members.peers[rank]));
        }
    }

    #[inline]
    pub(super) fn has_left(&self, streams: &mut Streams, rank: usize) -> bool {
        let has_ended = |stream: &mut super::stream::Stream| stream.has_ended;
        self.peers[rank].has_left
            || streams.existing(self.members.peers[rank]).is_some_and(has_ended)
    }

    fn miss(&self, streams: &mut Streams, rank: usize) {
        streams.events.push_back(Event::Missed(self.id, self.members.peers[rank]));
    }

    #[inline]
    fn post_send(&mut self, streams: &mut Streams, id: TransferId, rank: usize) {
        let (group, peer, has_left) =
            (self.id, self.members.peers[rank], self.has_left(streams, rank));
        let transfer = self.transfer(id);
        if has_left && transfer.needs_peer() {
            return self.miss(streams, rank);
        }
        let (header, stream) = (transfer.header(Kind::Eager, group), streams.get(peer));
        let is_small =
            transfer.len <= if transfer.is_message() { EAGER_BYTES } else { FRAME_BYTES };
        if is_small && header.charge() <= stream.credit {
            stream.credit -= header.charge();
            return streams
                .send(peer, Frame { header, payload: Payload::Lent(transfer.start, id) });
        }
        let number = self.peers[rank].requests_sent;
        self.peers[rank].requests_sent += 1;
        self.requested.insert((rank, number), id);
        stream.starved.extend(is_small.then_some((group, number)));
        self.expect(streams, id, rank);
        streams.send(peer, Frame::bare(Header { kind: Kind::Request, ..header }));
    }

    #[inline]
    fn post_receive(
        &mut self,
        streams: &mut Streams,
        id: TransferId,
        tag: u64,
        from: Option<usize>,
    ) {
        let found = self.matcher.find_unexpected(tag, from);
        if let Some((key, message)) = found.and_then(|it| self.matcher.unexpected.remove_entry(&it))
        {
            return self.deliver(streams, id, key.sender(), message);
        }
        self.transfer(id).key = Some(self.matcher.post(tag, from, id));
        match from {
            Some(rank) => self.expect(streams, id, rank),
            None => {
                self.any_source += 1;
                streams.expected_from_any += 1;
                self.listen_to_all(streams);
            }
        }
    }

    /// Has the stream from `rank` read until the transfer ends.
    #[inline]
    pub(super) fn expect(&mut self, streams: &mut Streams, id: TransferId, rank: usize) {
        if !std::mem::replace(&mut self.transfer(id).expects, true) {
            streams.get(self.members.peers[rank]).expected += 1;
        }
        if self.has_left(streams, rank) {
            self.miss(streams, rank);
        }
    }

    /// A send that has been granted has nothing more to read, and reading would slow its writing.
    pub(super) fn stop_expecting(&mut self, streams: &mut Streams, id: TransferId, rank: usize) {
        let did_expect = std::mem::take(&mut self.transfer(id).expects);
        streams.get(self.members.peers[rank]).expected -= usize::from(did_expect);
    }

    /// Makes the streams from all members, since a pipe is read only once it has one.
    pub(super) fn open_all(&mut self, streams: &mut Streams) {
        if !std::mem::replace(&mut self.has_opened_all, true) {
            self.members.others().for_each(|rank| _ = streams.get(self.members.peers[rank]));
        }
    }

    /// Prepares a wait for any rank. It is in vain once all have left, so one at a time is watched.
    pub(super) fn listen_to_all(&mut self, streams: &mut Streams) {
        self.open_all(streams);
        let members = self.members.clone();
        match members.others().find(|&rank| !self.has_left(streams, rank)) {
            Some(rank) => self.watch(streams, rank),
            None if self.any_source > 0 => {
                members.others().take(1).for_each(|it| self.miss(streams, it))
            }
            None => {}
        }
    }

    /// Notes that a receive is out of the matcher, and waits for `rank` from now on, if for any.
    #[inline]
    pub(super) fn unpost(&mut self, streams: &mut Streams, id: TransferId, rank: Option<usize>) {
        let transfer = self.transfer(id);
        let was_posted = transfer.key.take().is_some();
        if transfer.rank.is_none() {
            transfer.rank = rank;
            rank.inspect(|&rank| self.peers[rank].needed += 1);
            self.any_source -= usize::from(was_posted);
            streams.expected_from_any -= usize::from(was_posted);
        }
    }

    /// Rank `rank` has left, and all that it sent has been read.
    pub(super) fn end_peer(&mut self, streams: &mut Streams, rank: usize) {
        self.peers[rank].has_left = true;
        streams.has_news = true;
        if self.peers[rank].needed > 0 {
            self.miss(streams, rank);
        } else if self.any_source > 0 {
            self.listen_to_all(streams);
        }
    }

    #[inline]
    pub(super) fn finish(&mut self, streams: &mut Streams, id: TransferId) {
        let request = &mut self.requests[id.request as usize];
        let transfer = &mut request.transfers[id.index as usize];
        transfer.is_done = true;
        if let Some(rank) = transfer.rank {
            self.peers[rank].needed -= usize::from(transfer.needs_peer());
            if transfer.expects {
                streams.get(self.members.peers[rank]).expected -= 1;
            }
        }
        request.remaining -= 1;
        if request.remaining > 0 {
            return;
        }
        streams.has_news = true;
        if let Some(Started { completion, .. }) = request.started.take() {
            streams.started -= 1;
            streams.events.push_back(Event::Finished(completion, request.is_cancelled));
            self.requests.remove(id.request as usize);
        } else if std::mem::take(&mut self.wants_turn) {
            streams.ready.insert(self.id);
        }
    }

    #[inline]
    fn request(&self, RequestId(id): RequestId) -> Option<&Request> {
        self.requests.get(id as u32 as usize).filter(|request| request.id == id)
    }

    /// Whether a request that was not started has ended. If so, it is forgotten.
    #[inline]
    pub(super) fn take_finished(&mut self, id: RequestId) -> bool {
        let is_finished = self.request(id).is_some_and(|request| request.remaining == 0);
        is_finished && self.requests.try_remove(id.0 as u32 as usize).is_some()
    }

    /// A rank that a request still waits for.
    pub(super) fn awaited(&self, id: RequestId) -> Option<usize> {
        self.request(id)?.transfers.iter().find(|it| !it.is_done)?.rank
    }

    pub(super) fn cancel(&mut self, streams: &mut Streams, id: RequestId) -> bool {
        let transfers = self.request(id).into_iter().flat_map(|request| &request.transfers);
        let keys = Vec::from_iter(transfers.filter_map(|transfer| transfer.key));
        for id in Vec::from_iter(keys.iter().filter_map(|key| self.matcher.posted.remove(key))) {
            self.requests[id.request as usize].is_cancelled = true;
            self.unpost(streams, id, None);
            self.finish(streams, id);
        }
        !keys.is_empty()
    }

    /// What to ask about a request of sends and receives that has waited for `timeout`.
    pub(super) fn question(&self, id: RequestId, timeout: Duration) -> Option<Question> {
        let transfer = self.request(id)?.transfers.iter().find(|it| !it.is_done)?;
        let kind = if transfer.is_send { OpKind::Send } else { OpKind::Recv };
        let peer = transfer.rank.map(|rank| self.members.peers[rank]);
        Some(Question::Silence { kind, peer, tag: transfer.call.tag(), timeout })
    }

    /// Reports a started request that is overdue, and otherwise returns the next deadline.
    pub(super) fn check_deadlines(&self, streams: &mut Streams, now: Instant) -> Option<Instant> {
        let timed = self.requests.iter().filter_map(|(_, it)| Some((it.deadline?, it)));
        let (deadline, request) = timed.min_by_key(|&(deadline, _)| deadline)?;
        if now < deadline {
            return Some(deadline);
        }
        let question = self.question(RequestId(request.id), request.started.as_ref()?.timeout)?;
        streams.events.push_back(Event::Ask(self.id, question));
        None
    }

    /// Lets go of every buffer and message, and returns the started calls that this ends.
    pub(super) fn release(&mut self, streams: &mut Streams) -> Vec<Completion> {
        for &peer in &self.members.peers {
            streams.existing(peer).into_iter().for_each(|it| it.release(self.id, self.has_failed));
        }
        for (key, message) in std::mem::take(&mut self.matcher).unexpected {
            if let Body::Arrived(_, charge) = message.body {
                streams.owe(self.members.peers[key.sender()], charge);
            }
        }
        let mut completions = Vec::new();
        self.requests.retain(|_, request| {
            let expecting = request.transfers.iter().filter(|it| it.expects && !it.is_done);
            for rank in expecting.filter_map(|transfer| transfer.rank) {
                streams.get(self.members.peers[rank]).expected -= 1;
            }
            completions.extend(request.started.take().map(|started| started.completion));
            request.remaining == 0
        });
        streams.started -= completions.len();
        streams.expected_from_any -= std::mem::take(&mut self.any_source);
        (self.requested, self.offers) = Default::default();
        self.peers.iter_mut().for_each(|peer| peer.needed = 0);
        completions
    }
}
