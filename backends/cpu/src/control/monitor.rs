//! The thread that listens to a rank's control links, and what it does on each piece of news.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io;
use std::time::Duration;

use dist_core::{Error, ErrorKind};
use mio::{Events, Poll};

use super::link::invalid;
use super::message::{Departure, Message, Status};
use super::switchboard::{News, STRANGER_PATIENCE, Switchboard};
use super::{Control, neighbours, parent};
use crate::lock;
use crate::net::Lane;

/// How often a rank looks at its own status during an inquiry.
const INQUIRY_TICK: Duration = Duration::from_millis(10);

/// What a rank knows of the others. Any thread may act on it, under the lock.
#[derive(Debug)]
pub(super) struct State {
    pub(super) switchboard: Switchboard,
    /// Those who have said that they have the roster.
    pub(super) ready: HashSet<usize>,
    pub(super) departures: HashMap<usize, Departure>,
    /// The rank that left after the fewest collectives.
    pub(super) first_departure: Option<Departure>,
    /// Each rank's latest word and its version. Not empty once an inquiry has begun.
    pub(super) statuses: BTreeMap<usize, (u64, Status)>,
    pub(super) has_left: bool,
}

impl State {
    pub(super) fn new(switchboard: Switchboard) -> Self {
        let (ready, departures, first_departure, statuses, has_left) = Default::default();
        Self { switchboard, ready, departures, first_departure, statuses, has_left }
    }
}

impl Control {
    pub(super) fn monitor(&self, mut poll: Poll) {
        let mut events = Events::with_capacity(64);
        let (mut timeout, mut has_reported) = (None, false);
        loop {
            let polled = poll.poll(&mut events, timeout);
            let mut state = lock(&self.state);
            if state.has_left {
                return;
            }
            match polled {
                Err(cause) if cause.kind() != io::ErrorKind::Interrupted => {
                    return self
                        .fail_locked(&mut state, &Error::io("watch the other ranks", cause));
                }
                _ => events.iter().for_each(|event| state.switchboard.attend(event.token())),
            }
            self.digest_news(&mut state);
            timeout = state.switchboard.drop_slow_strangers().then_some(STRANGER_PATIENCE / 4);
            if !state.statuses.is_empty() && self.failure.get().is_none() {
                self.share_status(&mut state);
                timeout = Some(INQUIRY_TICK);
            }
            drop(state);
            self.wake();
            if let Some(failure) = self.failure.get().filter(|_| !has_reported) {
                self.world_failure.report(failure);
                has_reported = true;
            }
        }
    }

    pub(super) fn digest_news(&self, state: &mut State) {
        while !state.switchboard.news.is_empty() {
            // A rank's last words may be on one link and its silence on another.
            let (lost, heard): (Vec<_>, Vec<_>) = std::mem::take(&mut state.switchboard.news)
                .into_iter()
                .partition(|news| matches!(news, News::Lost(..)));
            heard.into_iter().chain(lost).for_each(|news| self.digest(state, news));
        }
    }

    fn digest(&self, state: &mut State, news: News) {
        match news {
            News::Linked(token, peer) => {
                let roster = self.roster.get();
                let greetings = [
                    roster
                        .filter(|_| parent(peer) == Some(self.rank))
                        .cloned()
                        .map(Message::Roster),
                    roster.map(|_| Message::Ready),
                    self.failure().map(Message::Failed),
                    state.first_departure.clone().map(Message::Left),
                ];
                for message in greetings.iter().flatten() {
                    state.switchboard.send(token, message);
                }
            }
            News::Heard(peer, message) => {
                if let Err(cause) = self.hear(state, peer, message) {
                    self.fail_locked(state, &self.cut_off(peer, &cause));
                }
            }
            News::Lost(peer, _) if state.departures.contains_key(&peer) => {}
            News::Lost(peer, cause) => self.fail_locked(state, &self.cut_off(peer, &cause)),
            News::Exhausted(cause) => {
                let me = self.describe(self.rank);
                let message = format!("{me} cannot open a connection ({cause}); raise `ulimit -n`");
                let error = Error::new(ErrorKind::LimitExceeded, message);
                self.fail_locked(state, &error.with_peer(self.global(self.rank)));
            }
        }
    }

    fn hear(&self, state: &mut State, peer: usize, message: Message) -> io::Result<()> {
        let others = |rank| rank != peer;
        match message {
            Message::Roster(roster) if roster.len() == self.size() => {
                self.learn_roster(state, roster)
            }
            Message::Ready => drop(state.ready.insert(peer)),
            Message::Dial(lane) if peer < self.rank => self.reach_locked(state, peer, lane),
            Message::Failed(error) => self.fail_locked(state, &error),
            Message::Status { rank, version, ref status } if rank < self.size() => {
                if state.statuses.get(&rank).is_none_or(|&(known, _)| known < version) {
                    state.statuses.insert(rank, (version, status.clone()));
                    state.switchboard.tell(&message, others);
                }
            }
            Message::Left(ref departure) if departure.rank < self.size() => {
                state.departures.insert(departure.rank, departure.clone());
                if state
                    .first_departure
                    .as_ref()
                    .is_none_or(|first| departure.completed < first.completed)
                {
                    state.first_departure = Some(departure.clone());
                    state.switchboard.tell(&message, others);
                }
            }
            _ => return Err(invalid("it sent a message that does not fit this group")),
        }
        Ok(())
    }

    /// Passes the roster down the tree, and links this rank to its lower neighbours.
    pub(super) fn learn_roster(&self, state: &mut State, roster: Vec<super::Member>) {
        if self.roster.set(roster.clone()).is_err() {
            return;
        }
        state.switchboard.tell(&Message::Roster(roster), |peer| parent(peer) == Some(self.rank));
        state.switchboard.tell(&Message::Ready, |_| true);
        for peer in neighbours(self.rank, self.size()).into_iter().filter(|&peer| peer < self.rank)
        {
            self.reach_locked(state, peer, Lane::Control);
        }
    }

    pub(super) fn reach_locked(&self, state: &mut State, peer: usize, lane: Lane) {
        if let Some(roster) = self.roster.get() {
            state.switchboard.reach(peer, roster[peer].address, lane);
        }
    }

    /// Floods this rank's status, unless the others have it already.
    pub(super) fn share_status(&self, state: &mut State) {
        let (rank, status) = (self.rank, self.status());
        let version = match state.statuses.get(&rank) {
            Some((_, shared)) if *shared == status => return,
            shared => shared.map_or(0, |(version, _)| version.wrapping_add(1)),
        };
        state.statuses.insert(rank, (version, status.clone()));
        state.switchboard.tell(&Message::Status { rank, version, status }, |_| true);
    }

    pub(super) fn fail_locked(&self, state: &mut State, error: &Error) {
        if self.failure.set(error.clone()).is_ok() {
            state.switchboard.tell(&Message::Failed(error.clone()), |_| true);
            self.wake();
        }
    }
}
