//! The streams to all peers, and what the groups that use them have in common.

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::Event;
use super::frame::{Header, Kind};
use super::stream::{Frame, Stream};
use super::wire::Wire;
use crate::members::GroupId;
use crate::shm::{Pipe, Segment};

#[derive(Debug)]
pub(super) struct Streams {
    /// By peer. Each is made when it is first used.
    all: Box<[Option<Box<Stream>>]>,
    pub(super) open: Vec<usize>,
    pub(super) segment: Option<Arc<Segment>>,
    /// How much of a peer's eager messages may wait here for their receives.
    stash_bytes: usize,
    /// The peers whose streams have got frames since they were last flushed.
    pub(super) unflushed: Vec<usize>,
    /// How many receives and probes would take a frame from any peer.
    pub(super) expected_from_any: usize,
    /// How many started calls are pending.
    pub(super) started: usize,
    /// Whether a request has ended or a message has been kept, which a sleeper may wait for.
    pub(super) has_news: bool,
    /// The groups whose started collective can go on.
    pub(super) ready: FxHashSet<GroupId>,
    pub(super) events: VecDeque<Event>,
}

impl Streams {
    pub(super) fn new(peers: usize, stash_bytes: usize) -> Self {
        let all = (0..peers).map(|_| None).collect();
        let (open, segment, unflushed, expected_from_any, started, has_news, events) =
            Default::default();
        Self {
            all,
            open,
            segment,
            stash_bytes,
            unflushed,
            expected_from_any,
            started,
            has_news,
            ready: FxHashSet::default(),
            events,
        }
    }

    /// Credit goes back this much at a time. A sender has that much beyond the stated limit.
    #[inline]
    fn credit_step(&self) -> usize {
        self.stash_bytes / 4
    }

    #[inline]
    pub(super) fn existing(&mut self, peer: usize) -> Option<&mut Stream> {
        self.all[peer].as_deref_mut()
    }

    #[inline(always)]
    pub(super) fn get(&mut self, peer: usize) -> &mut Stream {
        if self.all[peer].is_none() {
            self.make(peer);
        }
        self.all[peer].as_deref_mut().expect("it has just been made")
    }

    #[cold]
    fn make(&mut self, peer: usize) {
        let credit = self.stash_bytes.saturating_add(self.credit_step());
        let pipe = self.segment.as_ref().and_then(|segment| Pipe::new(segment, peer));
        let stream = Stream::new(pipe.map_or(Wire::Absent(false), Wire::Pipe), credit);
        self.all[peer] = Some(Box::new(stream));
        self.open.push(peer);
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (usize, &Stream)> {
        self.open.iter().filter_map(|&peer| Some((peer, self.all[peer].as_deref()?)))
    }

    /// Whether anybody waits for a frame on `stream`. Frames that nobody does stay where they are,
    /// so that most go straight to their receives.
    #[inline]
    pub(super) fn is_awaited(&self, stream: &Stream) -> bool {
        stream.expected > 0 || self.expected_from_any > 0 || stream.is_due()
    }

    #[inline]
    pub(super) fn should_read(&self, peer: usize) -> bool {
        self.all[peer].as_deref().is_some_and(|stream| self.is_awaited(stream))
    }

    #[inline]
    pub(super) fn send(&mut self, peer: usize, frame: Frame) {
        let stream = self.get(peer);
        stream.push(frame);
        if let Wire::Absent(is_asked_for @ false) = &mut stream.wire {
            *is_asked_for = true;
            self.events.push_back(Event::Connect(peer));
        }
        if self.unflushed.last() != Some(&peer) {
            self.unflushed.push(peer);
        }
    }

    /// Notes that a message of `peer`'s, which took this much credit, is out of the way.
    #[inline(always)]
    pub(super) fn owe(&mut self, peer: usize, charge: usize) {
        let (step, stream) = (self.credit_step(), self.get(peer));
        stream.owed += charge;
        if stream.owed > step {
            let header =
                Header::numbered(Kind::Credit, 0, std::mem::take(&mut stream.owed) as u64, 0);
            self.send(peer, Frame::bare(header));
        }
    }
}
