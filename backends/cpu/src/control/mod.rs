//! The control plane: who is in the group, who has gone, and what failed first.
//!
//! Each rank keeps a TCP link to the ranks a power of two away, and to every rank that it
//! exchanges messages with. The links are idle while all is well. A rank's death closes them, a
//! cut network fails their keepalive probes, and whoever notices floods the cause to everyone.

mod exit;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod inquiry;
mod link;
pub(crate) mod message;
mod monitor;
mod switchboard;
mod wording;

use std::collections::BTreeSet;
use std::net::{SocketAddr, TcpStream};
use std::os::fd::RawFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::JoinHandle;
use std::time::Duration;

use dist_core::backend::{Connect, DeviceTally, FailureWatch, Signature};
use dist_core::{Error, Result};
use link::Identity;
pub(crate) use message::Member;
use message::{Departure, Message, Status};
use mio::net::TcpListener;
use mio::{Interest, Waker};
use monitor::State;
use switchboard::{Switchboard, WAKER};

use crate::lock;
use crate::net::Lane;
use crate::shm::{Bell, Segment};

/// How long a broken connection waits for the control links to name the real cause.
pub(crate) const EXPLANATION_WAIT: Duration = Duration::from_millis(900);

/// The rank that hands `rank` the roster; it is one of its neighbours.
pub(crate) fn parent(rank: usize) -> Option<usize> {
    Some(rank - (1 << rank.checked_ilog2()?))
}

/// The ranks that `rank` always has a link to. Losing a few does not divide the group.
pub(crate) fn neighbours(rank: usize, size: usize) -> BTreeSet<usize> {
    let distances = (0..size.next_power_of_two().ilog2()).map(|power| 1 << power);
    distances
        .flat_map(|distance| [(rank + distance) % size, (rank + size - distance) % size])
        .collect()
}

/// How a rank finds its way into the group.
pub(crate) enum Entrance {
    Roster(Vec<Member>),
    Parent(SocketAddr),
}

/// Describes the calls that this rank is in, in all its groups.
struct PendingCalls(Box<dyn Fn() -> Vec<String> + Send + Sync>);

impl std::fmt::Debug for PendingCalls {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0().fmt(f)
    }
}

#[derive(Debug)]
pub(crate) struct Control {
    pub(crate) rank: usize,
    /// The group's unique id, which only its members know.
    pub(crate) session: String,
    members: Arc<[usize]>,
    world_failure: FailureWatch,
    device_tally: Option<Arc<DeviceTally>>,
    pending_calls: PendingCalls,
    roster: OnceLock<Vec<Member>>,
    failure: OnceLock<Error>,
    /// The last collective begun, and how many have been completed.
    call: [AtomicU64; 3],
    completed: AtomicU64,
    /// Where calls sleep until there is shared memory, and if there never is.
    bell: Bell,
    segment: OnceLock<Arc<Segment>>,
    state: Mutex<State>,
    waker: Waker,
}

/// Keeps a rank in its group. Dropping it says goodbye and ends the monitor.
#[derive(Debug)]
pub(crate) struct Membership {
    pub(crate) control: Arc<Control>,
    monitor: Option<JoinHandle<()>>,
}

impl Membership {
    pub(crate) fn begin(
        request: &Connect,
        session: String,
        listener: TcpListener,
        keepalive: Duration,
        entrance: Entrance,
    ) -> std::io::Result<Self> {
        let (rank, size, poll) = (request.rank, request.members.len(), mio::Poll::new()?);
        let credentials = request.options.credentials.clone();
        let me = Identity { rank, size, session: session.clone(), credentials, keepalive };
        let switchboard = Switchboard::new(me, poll.registry().try_clone()?, listener)?;
        let control = Arc::new(Control {
            rank,
            session,
            members: request.members.clone(),
            world_failure: request.world_failure.clone(),
            device_tally: request.device_tally.clone(),
            pending_calls: PendingCalls(Box::new(request.pending_calls())),
            roster: OnceLock::new(),
            failure: OnceLock::new(),
            call: Default::default(),
            completed: AtomicU64::new(0),
            bell: Bell::default(),
            segment: OnceLock::new(),
            state: Mutex::new(State::new(switchboard)),
            waker: Waker::new(poll.registry(), WAKER)?,
        });
        control.act(|state| match entrance {
            Entrance::Roster(roster) => control.learn_roster(state, roster),
            Entrance::Parent(address) => {
                state.switchboard.reach(parent(rank).unwrap_or(0), address, Lane::Control);
            }
        });
        let (thread, monitored) =
            (std::thread::Builder::new().name("dist-monitor".into()), control.clone());
        let monitor = Some(thread.spawn(move || monitored.monitor(poll))?);
        exit::say_goodbye_at_exit(&control);
        Ok(Self { control, monitor })
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        self.control.leave(&mut lock(&self.control.state));
        if self.control.waker.wake().is_ok() {
            let _ = self.monitor.take().map(JoinHandle::join);
        }
    }
}

impl Control {
    pub(crate) fn size(&self) -> usize {
        self.members.len()
    }

    pub(crate) fn global(&self, rank: usize) -> usize {
        self.members[rank]
    }

    /// Empty until it has arrived.
    pub(crate) fn roster(&self) -> &[Member] {
        self.roster.get().map_or(&[], Vec::as_slice)
    }

    fn act<T>(&self, action: impl FnOnce(&mut State) -> T) -> T {
        let mut state = lock(&self.state);
        let result = action(&mut state);
        self.digest_news(&mut state);
        result
    }

    /// The neighbours that have not yet shown themselves ready.
    pub(crate) fn unready_neighbours(&self) -> Vec<usize> {
        let state = lock(&self.state);
        let mut neighbours = neighbours(self.rank, self.size());
        neighbours.retain(|peer| !state.ready.contains(peer));
        neighbours.into_iter().collect()
    }

    /// From now on calls sleep in `segment`, where the ranks of this host can wake them.
    pub(crate) fn sleep_in(&self, segment: Arc<Segment>) {
        let _ = self.segment.set(segment);
    }

    /// Where this rank's calls sleep, but for those on the board.
    #[inline]
    pub(crate) fn bell(&self) -> &Bell {
        self.segment.get().map_or(&self.bell, |segment| segment.own_bell())
    }

    fn wake(&self) {
        // A call that sleeps in the segment has set it before arming, and `ring` fences.
        self.bell.ring();
        if let Some(segment) = self.segment.get() {
            segment.own_bell().ring();
            segment.board_bell().ring();
        }
    }

    #[inline]
    pub(crate) fn failure(&self) -> Option<Error> {
        self.failure.get().cloned()
    }

    /// Ends the group on every rank, and returns the first cause.
    #[cold]
    pub(crate) fn fail(&self, error: Error) -> Error {
        self.act(|state| self.fail_locked(state, &error));
        self.failure().unwrap_or(error)
    }

    #[inline]
    pub(crate) fn begin(&self, call: Signature) {
        let [head, count, detail] = call.to_words();
        self.call[1].store(count, Relaxed);
        self.call[2].store(detail, Relaxed);
        self.call[0].store(head, Release);
    }

    #[inline]
    pub(crate) fn complete(&self, call: Signature) {
        self.completed.store(call.sequence(), Relaxed);
    }

    /// It can mix two calls only while the rank is moving on, and is then read again.
    fn status(&self) -> Status {
        let call = Signature::from_words(self.call.each_ref().map(|word| word.load(Acquire)));
        let completed = self.completed.load(Relaxed);
        Status { call, completed, pending: self.pending_calls.0().into_iter().next() }
    }

    fn leave(&self, state: &mut State) {
        if !std::mem::replace(&mut state.has_left, true) {
            let (completed, cause) = (self.completed.load(Relaxed), self.world_failure.get());
            let device_calls = self.device_tally.iter().flat_map(|it| it.snapshot()).collect();
            let departure = Departure { rank: self.rank, completed, device_calls, cause };
            state.switchboard.tell(&Message::Left(departure), |_| true);
        }
    }

    /// Starts to connect to `peer` on `lane`, and to watch over it.
    pub(crate) fn reach(&self, peer: usize, lane: Lane) {
        self.act(|state| self.reach_locked(state, peer, lane));
    }

    pub(crate) fn take_socket(&self, peer: usize, lane: Lane) -> Option<TcpStream> {
        lock(&self.state).switchboard.sockets.remove(&(peer, lane))
    }

    /// Rings this rank's bell once `socket`, which outlives the monitor, is ready for `interest`.
    pub(crate) fn wake_when(&self, socket: RawFd, interest: Interest) -> Result<()> {
        let watched = lock(&self.state).switchboard.watch(socket, interest);
        watched.map_err(|cause| Error::io("wait for a socket", cause))
    }

    /// The error for collective number `sequence`, if a rank has left without completing it.
    #[cold]
    pub(crate) fn left_before(&self, sequence: u64) -> Option<Error> {
        let state = lock(&self.state);
        let first = state.first_departure.as_ref().filter(|first| first.completed < sequence)?;
        Some(self.departed(first))
    }

    /// Ends the group if a rank has left without a device call that this one has made.
    pub(crate) fn missed_on_device(&self) -> Option<Error> {
        let tally = self.device_tally.as_ref()?;
        let is_missed = |it: &&Departure| tally.is_ahead_of(it.rank, &it.device_calls);
        let Departure { rank, cause, .. } =
            lock(&self.state).departures.values().find(is_missed)?.clone();
        let how = "exited or dropped the group, and was missed in a call on the device";
        Some(self.fail(cause.unwrap_or_else(|| self.lost(rank, how))))
    }

    /// The error for waiting on `peer`, if it has left or was gone before we could link to it.
    pub(crate) fn departure_of(&self, peer: usize) -> Option<Error> {
        self.departure_in(&lock(&self.state), peer)
    }

    /// Like [`departure_of`](Self::departure_of). Once ranks have begun to leave, news of `peer`
    /// may find no way here, so this links to it.
    pub(crate) fn check_on(&self, peer: usize) -> Option<Error> {
        self.act(|state| {
            if state.first_departure.is_some() {
                self.reach_locked(state, peer, Lane::Control);
            }
            self.departure_in(state, peer)
        })
    }

    /// Like [`departure_of`](Self::departure_of), for a rank that this one may have no link to.
    ///
    /// Only the first departure is flooded, so from then on such a rank has to be dialled.
    pub(crate) fn look_for(&self, peer: usize) -> Option<Error> {
        self.act(|state| {
            if peer != self.rank && state.first_departure.is_some() {
                self.reach_locked(state, peer, Lane::Control);
            }
            let missed = self.departure_in(state, peer)?;
            // A rank that had gone before it was dialled could not pass its cause on.
            let mut known =
                state.departures.values().filter(|_| !state.departures.contains_key(&peer));
            Some(known.find_map(|departure| departure.cause.clone()).unwrap_or(missed))
        })
    }

    fn departure_in(&self, state: &State, peer: usize) -> Option<Error> {
        state.departures.get(&peer).map(|departure| self.departed(departure)).or_else(|| {
            let (since, cause) = state.switchboard.unreachable.get(&peer)?;
            (since.elapsed() > EXPLANATION_WAIT).then(|| self.cut_off(peer, cause))
        })
    }

    /// The error for waiting on a socket to `peer`, if none will come.
    pub(crate) fn unreachable(&self, peer: usize, lane: Lane) -> Option<Error> {
        let state = lock(&self.state);
        self.departure_in(&state, peer).filter(|_| !state.switchboard.is_connecting(peer, lane))
    }

    /// The error for a rank found to be gone, once the links have had time to say why.
    pub(crate) fn gone(&self, peer: usize) -> Error {
        let known = || self.failure().or_else(|| self.departure_of(peer));
        self.watch_for(EXPLANATION_WAIT, known)
            .unwrap_or_else(|| self.cut_off(peer, &std::io::ErrorKind::ConnectionRefused.into()))
    }

    /// Waits up to `at_most` for news that makes `look` find something.
    pub(crate) fn watch_for<T>(
        &self,
        at_most: Duration,
        look: impl Fn() -> Option<T>,
    ) -> Option<T> {
        let started = std::time::Instant::now();
        loop {
            let armed = self.bell.arm();
            let left = at_most.saturating_sub(started.elapsed());
            match look() {
                None if !left.is_zero() => self.bell.sleep(armed, left.min(EXPLANATION_WAIT)),
                found => return found,
            }
        }
    }
}
