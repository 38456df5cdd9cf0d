//! Ranks, their control links and the kernel between them, in virtual time.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use dist_core::backend::{Op, RawBuf, Signature};
use dist_core::{DType, Error, OpKind};
use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

use crate::control::{Action, Cause, Departure, Member, Message, Order, Protocol, Status, Time};
use crate::members::{GroupId, Members};

/// As in `endpoint::links`.
const REDIAL_FOR: Duration = Duration::from_millis(900);
/// How long the kernel takes to give up on a silent host.
const KEEPALIVE: Duration = Duration::from_secs(20);

/// What `endpoint::links` and the streams tell the protocol.
#[derive(Debug)]
enum Input {
    Linked,
    Heard(Message),
    Ended(Cause),
    Unreachable(Cause),
    Left(GroupId, Departure),
    Tick,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Life {
    Running,
    Paused { until: Time },
    Cut,
    Ended,
}

pub(super) struct Rank {
    pub(super) protocol: Protocol,
    pub(super) failures: BTreeMap<GroupId, Error>,
    /// How many barriers it has begun, in every group.
    pub(super) barriers: u64,
    /// What it says that it is waiting in.
    pub(super) pending: Option<String>,
    /// Whether the last of its barriers is still going on.
    pub(super) is_in_barrier: bool,
    life: Life,
    /// What it could not send yet, with no roster to dial from.
    held: Vec<(usize, Input)>,
    groups: BTreeSet<GroupId>,
    next_tick: Option<Time>,
}

pub(super) struct Network {
    pub(super) ranks: Vec<Rank>,
    pub(super) now: Time,
    pub(super) messages: usize,
    pub(super) bytes: usize,
    /// By time and then order of sending: to whom, from whom, and what.
    queue: BTreeMap<(Time, usize), (usize, usize, Input)>,
    queued: usize,
    /// Each open link in both directions, and when the last thing on it arrives.
    links: BTreeMap<(usize, usize), Time>,
    random: TestRng,
}

pub(super) fn barrier(sequence: u64) -> Signature {
    let nothing = RawBuf::host(std::ptr::null_mut(), 0, DType::U8);
    Signature::of(&Op::new(OpKind::Barrier, nothing, nothing), sequence)
}

fn members(me: usize, peers: &[usize]) -> Arc<Members> {
    let rank = peers.iter().position(|&peer| peer == me).unwrap();
    Arc::new(Members::new(rank, peers.into(), peers.into()))
}

impl Network {
    /// Ranks that have joined the world, group 0, and have no roster yet.
    pub(super) fn new(size: usize, seed: u8) -> Self {
        let all = Vec::from_iter(0..size);
        let rank = |me| Rank {
            protocol: Protocol::new(members(me, &all)),
            failures: BTreeMap::new(),
            barriers: 0,
            pending: None,
            is_in_barrier: false,
            life: Life::Running,
            held: Vec::new(),
            groups: BTreeSet::new(),
            next_tick: None,
        };
        let (now, messages, bytes, queue, queued, links) = Default::default();
        let random = TestRng::from_seed(RngAlgorithm::ChaCha, &[seed; 32]);
        let ranks = (0..size).map(rank).collect();
        let mut this = Self { ranks, now, messages, bytes, queue, queued, links, random };
        this.form(0, &all);
        this
    }

    /// A world that has formed, with all its links idle.
    pub(super) fn formed(size: usize, seed: u8) -> Self {
        let mut this = Self::new(size, seed);
        let member = |peer: usize| {
            let process = postcard::to_stdvec(&(peer, "host", 100 + peer as u32)).unwrap();
            let (process, address) = (postcard::from_bytes(&process).unwrap(), ([0; 4], 1).into());
            Member { process, address, host: 0, local_name: String::new() }
        };
        this.act(0, |protocol, _| protocol.learn_roster((0..size).map(member).collect()));
        this.settle();
        (this.messages, this.bytes) = (0, 0);
        this
    }

    pub(super) fn form(&mut self, id: GroupId, peers: &[usize]) {
        for &me in peers {
            self.ranks[me].groups.insert(id);
            self.act(me, |protocol, _| {
                protocol.join(id, (id != 0).then_some(0), members(me, peers));
                protocol.formed(id);
            });
        }
    }

    pub(super) fn is_running(&self, me: usize) -> bool {
        self.ranks[me].life == Life::Running
    }

    /// Does something on rank `me`, unless that has ended or is paused.
    pub(super) fn act(&mut self, me: usize, action: impl FnOnce(&mut Protocol, Time)) {
        let rank = &mut self.ranks[me];
        if !matches!(rank.life, Life::Running | Life::Cut) {
            return;
        }
        action(&mut rank.protocol, self.now);
        let call = barrier(rank.barriers);
        let next = call.sequence() + u64::from(!rank.is_in_barrier);
        let status = |_| Status { call, next, pending: rank.pending.clone() };
        let next = rank.protocol.tick(self.now, status);
        if let Some(next) = next.filter(|&it| rank.next_tick.is_none_or(|known| it < known)) {
            rank.next_tick = Some(next);
            self.schedule(next, me, me, Input::Tick);
        }
        while let Some(action) = self.ranks[me].protocol.actions.pop_front() {
            self.obey(me, action);
        }
        for (peer, input) in std::mem::take(&mut self.ranks[me].held) {
            self.send(me, peer, input);
        }
    }

    fn obey(&mut self, me: usize, action: Action) {
        match action {
            Action::Link(Order::Reach(peer)) => _ = self.reach(me, peer),
            Action::Link(Order::Send(peer, message)) => self.send(me, peer, Input::Heard(message)),
            Action::Link(Order::Flood(message)) => {
                for peer in self.linked(me) {
                    self.send(me, peer, Input::Heard(message.clone()));
                }
            }
            Action::SendLeft(peer, id, departure) => {
                self.send(me, peer, Input::Left(id, departure))
            }
            Action::Fail(id, error) => {
                let earlier = self.ranks[me].failures.insert(id, error);
                assert!(earlier.is_none(), "group {id} has failed twice on rank {me}");
            }
            _ => {}
        }
    }

    fn linked(&self, me: usize) -> Vec<usize> {
        self.links.range((me, 0)..(me + 1, 0)).map(|(&(_, peer), _)| peer).collect()
    }

    fn schedule(&mut self, when: Time, to: usize, from: usize, input: Input) {
        self.queued += 1;
        self.queue.insert((when, self.queued), (to, from, input));
    }

    pub(super) fn reach(&mut self, me: usize, peer: usize) -> bool {
        if self.links.contains_key(&(me, peer)) {
            return true;
        }
        let (after, cause) = match [me, peer].map(|it| self.ranks[it].life) {
            [Life::Cut, _] | [_, Life::Cut] => (KEEPALIVE, Cause::Other("timed out".into())),
            [_, Life::Ended] => (REDIAL_FOR, Cause::Closed),
            _ => {
                for (from, to) in [(me, peer), (peer, me)] {
                    self.links.insert((from, to), self.now);
                    self.carry(from, to, Input::Linked);
                }
                return true;
            }
        };
        self.schedule(self.now + after, me, peer, Input::Unreachable(cause));
        false
    }

    fn count(&mut self, input: &Input) {
        self.messages += 1;
        if let Input::Heard(message) = input {
            self.bytes += message.to_frame().len();
        }
    }

    fn send(&mut self, me: usize, peer: usize, input: Input) {
        if self.ranks[me].protocol.roster().is_none() && !self.links.contains_key(&(me, peer)) {
            return self.ranks[me].held.push((peer, input));
        }
        self.count(&input);
        if self.reach(me, peer) {
            self.carry(me, peer, input);
        }
    }

    /// A link keeps its order. Most things take microseconds, and some a tenth of a second.
    fn carry(&mut self, from: usize, to: usize, input: Input) {
        let longest = if self.random.next_u32().is_multiple_of(8) { 100_000 } else { 200 };
        let delay = Duration::from_micros(self.random.next_u64() % longest);
        let last = self.links.get_mut(&(from, to)).unwrap();
        *last = (self.now + delay).max(*last);
        let when = *last;
        self.schedule(when, to, from, input);
    }

    /// Closes the link, and loses what is on its way to `me`. Says whether there was any.
    fn unlink(&mut self, me: usize, peer: usize) -> bool {
        self.links.remove(&(me, peer));
        self.links.remove(&(peer, me));
        self.lose_input(me, peer)
    }

    fn lose_input(&mut self, me: usize, peer: usize) -> bool {
        let before = self.queue.len();
        self.queue.retain(|_, (to, from, _)| (*to, *from) != (me, peer));
        self.queue.len() < before
    }

    pub(super) fn kill(&mut self, me: usize) {
        for peer in self.linked(me) {
            // The kernel resets a connection that is closed with unread input.
            let cause = if self.lose_input(me, peer) { Cause::Reset } else { Cause::Closed };
            self.carry(me, peer, Input::Ended(cause));
            self.unlink(me, peer);
        }
        self.ranks[me].life = Life::Ended;
    }

    pub(super) fn cut(&mut self, me: usize) {
        for peer in self.linked(me) {
            self.break_link(me, peer, KEEPALIVE, Cause::Other("timed out".into()));
        }
        self.ranks[me].life = Life::Cut;
    }

    pub(super) fn reset(&mut self, me: usize, peer: usize) {
        assert!(self.links.contains_key(&(me, peer)));
        self.break_link(me, peer, Duration::from_millis(1), Cause::Reset);
    }

    fn break_link(&mut self, a: usize, b: usize, after: Duration, cause: Cause) {
        for (me, peer) in [(a, b), (b, a)] {
            self.unlink(me, peer);
            self.schedule(self.now + after, me, peer, Input::Ended(cause.clone()));
        }
    }

    pub(super) fn pause(&mut self, me: usize, time: Duration) {
        let until = self.now + time;
        self.ranks[me].life = Life::Paused { until };
        self.schedule(until, me, me, Input::Tick);
    }

    pub(super) fn leave(&mut self, me: usize, id: GroupId) {
        let rank = &mut self.ranks[me];
        let (next, cause) = (rank.barriers + 1, rank.failures.values().next().cloned());
        let departure = Departure { peer: me, next, cause, ..Departure::default() };
        rank.groups.remove(&id);
        self.act(me, |protocol, _| protocol.leave(id, departure));
    }

    pub(super) fn exit(&mut self, me: usize) {
        self.ranks[me].groups.clone().into_iter().rev().for_each(|id| self.leave(me, id));
        for peer in self.linked(me) {
            for message in self.ranks[me].protocol.farewell(peer, false) {
                self.send(me, peer, Input::Heard(message));
            }
            self.unlink(me, peer);
        }
        self.ranks[me].life = Life::Ended;
    }

    /// Delivers the next thing, if there is one.
    pub(super) fn step(&mut self) -> bool {
        let Some(((when, _), (me, from, input))) = self.queue.pop_first() else { return false };
        self.now = when;
        if let Life::Paused { until } = self.ranks[me].life {
            if when < until {
                self.schedule(until, me, from, input);
                return true;
            }
            self.ranks[me].life = Life::Running;
        }
        self.ranks[me].next_tick.take_if(|&mut next| next <= when);
        self.act(me, |protocol, now| match input {
            Input::Linked => protocol.linked(from),
            Input::Heard(message) => protocol.hear(from, message, now),
            Input::Ended(cause) => protocol.link_ended(from, cause, now),
            Input::Unreachable(cause) => protocol.unreachable(from, cause),
            Input::Left(id, departure) => protocol.departed(id, departure),
            Input::Tick => {}
        });
        true
    }

    /// Runs until nothing is left to happen.
    pub(super) fn settle(&mut self) {
        let steps = (0..5_000_000).take_while(|_| self.step()).count();
        assert!(self.queue.is_empty(), "still talking after {steps} steps");
    }
}
