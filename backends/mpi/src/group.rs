//! What one rank's calls in a group share: waiting, failing and leaving.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::{Duration, Instant};

use dist_core::backend::{Connect, FailureWatch, WaitClock, name_ranks};
use dist_core::fork::lock;
use dist_core::{Error, ErrorKind, Result};

use crate::calls::{A_GROUP_FAILED, Comm, check_thread};
use crate::closing;
use crate::control::{ControlChannel, Departure, Packet, brief};
use crate::pending::{Pace, poll_for};

/// In a larger group, telling everyone on leaving would connect every pair of ranks.
const MOST_TOLD_OF_LEAVING: usize = 256;
/// How long ranks get to answer once a deadline has passed.
const STATUS_WAIT: Duration = Duration::from_millis(500);
/// How long a failure is pushed out for, since MPI may send nothing unless it is called.
const FLUSH: Duration = Duration::from_millis(50);

#[derive(Debug)]
pub(crate) struct GroupState {
    pub(crate) comm: Comm,
    pub(crate) rank: usize,
    pub(crate) members: Arc<[usize]>,
    pub(crate) chunk_bytes: usize,
    pub(crate) deterministic: bool,
    control: Arc<Mutex<ControlChannel>>,
    failure: OnceLock<Error>,
    peers_know: AtomicBool,
    waited: WaitClock,
    formed: Instant,
    world_failure: FailureWatch,
}

/// A batch's time limit. It starts when the batch first has to wait.
pub(crate) struct Deadline {
    pub(crate) timeout: Duration,
    since: Option<Instant>,
}

impl Deadline {
    pub(crate) fn new(timeout: Duration) -> Self {
        Self { timeout, since: None }
    }
}

impl GroupState {
    pub(crate) fn new(comm: Comm, request: &Connect, chunk_bytes: usize) -> Result<Self> {
        Ok(Self {
            comm,
            rank: request.rank,
            members: request.members.clone(),
            chunk_bytes,
            deterministic: request.options.deterministic,
            control: Arc::new(Mutex::new(ControlChannel::open(comm, request.members.len() - 1)?)),
            failure: OnceLock::new(),
            peers_know: AtomicBool::new(false),
            waited: WaitClock::default(),
            formed: Instant::now(),
            world_failure: request.world_failure.clone(),
        })
    }

    fn peers(&self) -> impl Iterator<Item = usize> {
        (0..self.members.len()).filter(|&rank| rank != self.rank)
    }

    /// The control channel with the latest packets filed, unless the group has failed.
    pub(crate) fn poll_control(&self) -> Result<MutexGuard<'_, ControlChannel>> {
        if let Some(failure) = self.failure.get() {
            return Err(failure.clone());
        }
        let mut control = lock(&self.control);
        control.poll()?;
        let Some(reported) = &control.reported else { return Ok(control) };
        self.peers_know.store(true, Ordering::Relaxed);
        Err(reported.clone())
    }

    /// Polls until `ready` holds, or gives `false` at the deadline. `ready` is told when the wait
    /// has become a long one.
    pub(crate) fn wait(
        &self,
        deadline: &mut Deadline,
        mut ready: impl FnMut(bool) -> Result<bool>,
    ) -> Result<bool> {
        let (mut pace, mut long) = (Pace::default(), false);
        let outcome = loop {
            // Read before the poll, so that a rank that was itself paused gets a last look.
            let expired = deadline.since.is_some_and(|since| since.elapsed() > deadline.timeout);
            match ready(long) {
                Ok(false) if !expired => {}
                outcome => break outcome,
            }
            let since = pace.pause();
            if since.is_some() && !long {
                self.waited.begin(self.age());
            }
            (long, deadline.since) = (since.is_some(), deadline.since.or(since));
        };
        if long {
            self.waited.end(self.age());
        }
        outcome
    }

    fn age(&self) -> u64 {
        self.formed.elapsed().as_nanos() as u64
    }

    /// The error for a call that needs `rank`, which has left.
    pub(crate) fn lost(&self, rank: usize, departure: &Departure) -> Error {
        departure.cause.clone().unwrap_or_else(|| {
            let rank = self.members[rank];
            Error::new(ErrorKind::PeerLost, format!("rank {rank} left the group")).with_peer(rank)
        })
    }

    /// Finds out who kept collective number `sequence` from ending within `timeout`.
    ///
    /// MPI does not say. But ranks that are waiting in this group answer when asked.
    pub(crate) fn blame(&self, sequence: u64, timeout: Duration) -> Result<Error> {
        let absent = |control: &ControlChannel| -> Vec<usize> {
            let begun = |rank| {
                control.statuses.get(&rank).or(control.left.get(&rank).map(|it| &it.begun)).copied()
            };
            let absent = self.peers().filter(|&rank| begun(rank) < Some(sequence));
            absent.map(|rank| self.members[rank]).collect()
        };
        let mut control = self.poll_control()?;
        self.peers().try_for_each(|rank| control.post(&Packet::StatusRequest, rank))?;
        drop(control);
        poll_for(STATUS_WAIT, || Ok(absent(&*self.poll_control()?).is_empty()))?;
        let missing = absent(&*self.poll_control()?);
        let message = match missing.len() {
            0 => format!("all ranks have arrived, but MPI did not finish within {timeout:?}"),
            _ => format!("{} did not arrive within {timeout:?}", name_ranks(missing.clone())),
        };
        let error = Error::new(ErrorKind::Timeout, message);
        Ok(missing.into_iter().take(1).fold(error, Error::with_peer))
    }

    fn as_told(&self, error: &Error) -> Error {
        brief(error).reported_by(error.reporter().unwrap_or(self.members[self.rank]))
    }

    /// Ends the group with `error`, unless it has failed already, and returns the first cause.
    pub(crate) fn fail(&self, error: Error) -> Error {
        let cause = self.failure.get_or_init(|| error);
        A_GROUP_FAILED.store(true, Ordering::Relaxed);
        // A thread that may not call MPI leaves this to the one that is waiting, or leaves last.
        if check_thread().is_ok() && !self.peers_know.swap(true, Ordering::Relaxed) {
            let (mut control, packet) = (lock(&self.control), Packet::Failed(self.as_told(cause)));
            let posted = self.peers().try_for_each(|rank| control.post(&packet, rank));
            if let Err(error) = posted.and_then(|()| poll_for(FLUSH, || control.is_flushed())) {
                tracing::debug!(%error, "cannot tell the other ranks of a failure");
            }
        }
        cause.clone()
    }

    /// The group's failure, if it has one by now.
    pub(crate) fn failure(&self) -> Option<Error> {
        match check_thread() {
            Ok(()) => self.poll_control().err().map(|error| self.fail(error)),
            Err(_) => self.failure.get().cloned(),
        }
    }

    pub(crate) fn waited(&self) -> Duration {
        self.waited.read(|| self.age())
    }

    /// Tells each peer that this rank is leaving, and how many of its messages were `received`.
    pub(crate) fn leave(&self, received: impl Fn(usize) -> u64) -> Result<()> {
        let cause = self.world_failure.get().map(|cause| self.as_told(&cause));
        let mut control = self.poll_control()?;
        if self.members.len() > MOST_TOLD_OF_LEAVING {
            return Ok(());
        }
        for rank in self.peers() {
            let (begun, received) = (control.begun, received(rank));
            control
                .post(&Packet::Left(Departure { begun, received, cause: cause.clone() }), rank)?;
        }
        drop(control);
        closing::add(Arc::clone(&self.control));
        Ok(())
    }
}
