//! One rank's communicator: waiting, failing and leaving.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::{Duration, Instant};

use dist_core::backend::{Communicator, Connect, Context, FailureWatch, Op, name_ranks};
use dist_core::{Device, Error, ErrorKind, Result};

use crate::collectives::{self, Staging};
use crate::calls::{A_GROUP_FAILED, Comm, check_thread};
use crate::mailbox::{Farewell, Mailbox, Notice, brief};
use crate::messages::{self, Ledger};
use crate::pending::{Pace, Pending, poll_for};
use crate::{closing, lock};

/// In a larger group, telling everyone on leaving would connect every pair of ranks.
const MOST_FAREWELLS: usize = 256;
/// How long ranks get to answer once a deadline has passed.
const ROLL_CALL: Duration = Duration::from_millis(500);
/// How long a failure is pushed out for, since MPI may send nothing unless it is called.
const FLUSH: Duration = Duration::from_millis(50);

#[derive(Debug)]
pub(crate) struct MpiCommunicator {
    pub(crate) comm: Comm,
    pub(crate) rank: usize,
    pub(crate) members: Arc<[usize]>,
    pub(crate) chunk_bytes: usize,
    pub(crate) deterministic: bool,
    pub(crate) ledger: Mutex<Ledger>,
    staging: Mutex<Pending<Staging>>,
    mailbox: Arc<Mutex<Mailbox>>,
    failure: OnceLock<Error>,
    peers_know: AtomicBool,
    waited_nanos: AtomicU64,
    world_failure: FailureWatch,
}

/// A batch's time limit. It starts when the batch first has to wait.
pub(crate) struct Deadline {
    pub(crate) timeout: Duration,
    since: Option<Instant>,
}

impl MpiCommunicator {
    pub(crate) fn new(comm: Comm, request: &Connect, chunk_bytes: usize) -> Result<Self> {
        Ok(Self {
            comm,
            rank: request.rank,
            members: request.members.clone(),
            chunk_bytes,
            deterministic: request.options.deterministic,
            ledger: Mutex::default(),
            staging: Mutex::default(),
            mailbox: Arc::new(Mutex::new(Mailbox::open(comm, request.members.len() - 1)?)),
            failure: OnceLock::new(),
            peers_know: AtomicBool::new(false),
            waited_nanos: AtomicU64::new(0),
            world_failure: request.world_failure.clone(),
        })
    }

    fn peers(&self) -> impl Iterator<Item = usize> {
        (0..self.members.len()).filter(|&rank| rank != self.rank)
    }

    /// The mailbox with the latest notices filed, unless the group has failed.
    pub(crate) fn news(&self) -> Result<MutexGuard<'_, Mailbox>> {
        if let Some(failure) = self.failure.get() {
            return Err(failure.clone());
        }
        let mut mailbox = lock(&self.mailbox);
        mailbox.pump()?;
        let Some(reported) = &mailbox.reported else { return Ok(mailbox) };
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
            (long, deadline.since) = (since.is_some(), deadline.since.or(since));
        };
        self.waited_nanos.fetch_add(pace.waited().as_nanos() as u64, Ordering::Relaxed);
        outcome
    }

    /// The error for a call that needs `rank`, which has left.
    pub(crate) fn lost(&self, rank: usize, farewell: &Farewell) -> Error {
        farewell.cause.clone().unwrap_or_else(|| {
            let rank = self.members[rank];
            Error::new(ErrorKind::PeerLost, format!("rank {rank} left the group")).with_peer(rank)
        })
    }

    /// Finds out who kept collective number `sequence` from ending within `timeout`.
    ///
    /// MPI does not say. But ranks that are waiting in this group answer when asked.
    pub(crate) fn blame(&self, sequence: u64, timeout: Duration) -> Result<Error> {
        let absent = |mailbox: &Mailbox| -> Vec<usize> {
            let begun = |rank| {
                mailbox.here.get(&rank).or(mailbox.left.get(&rank).map(|it| &it.begun)).copied()
            };
            let absent = self.peers().filter(|&rank| begun(rank) < Some(sequence));
            absent.map(|rank| self.members[rank]).collect()
        };
        let mut mailbox = self.news()?;
        self.peers().try_for_each(|rank| mailbox.post(&Notice::WhoIsThere, rank))?;
        drop(mailbox);
        poll_for(ROLL_CALL, || Ok(absent(&*self.news()?).is_empty()))?;
        let missing = absent(&*self.news()?);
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
    fn fail(&self, error: Error) -> Error {
        let cause = self.failure.get_or_init(|| error);
        A_GROUP_FAILED.store(true, Ordering::Relaxed);
        // A thread that may not call MPI leaves this to the one that is waiting, or leaves last.
        if check_thread().is_ok() && !self.peers_know.swap(true, Ordering::Relaxed) {
            let (mut mailbox, notice) = (lock(&self.mailbox), Notice::Failed(self.as_told(cause)));
            let posted = self.peers().try_for_each(|rank| mailbox.post(&notice, rank));
            if let Err(error) = posted.and_then(|()| poll_for(FLUSH, || mailbox.is_flushed())) {
                tracing::debug!(%error, "cannot tell the other ranks of a failure");
            }
        }
        cause.clone()
    }

    /// # Safety
    /// As for [`Communicator::run`].
    unsafe fn run_checked(&self, ops: &[Op<'_>], context: Context) -> Result<()> {
        let mut deadline = Deadline { timeout: context.timeout, since: None };
        if !ops[0].kind.is_collective() {
            // SAFETY: the caller's promise.
            return unsafe { messages::run(self, ops, &mut deadline) };
        }
        let mut staging = lock(&self.staging);
        for (op, sequence) in ops.iter().zip(context.sequence..) {
            self.news()?.begun = sequence;
            // SAFETY: the caller's promise.
            unsafe { collectives::run(self, op, sequence, &mut staging, &mut deadline)? };
        }
        Ok(())
    }

    fn leave(&self) -> Result<()> {
        let cause = self.world_failure.get().map(|cause| self.as_told(&cause));
        let (mut mailbox, ledger) = (self.news()?, lock(&self.ledger));
        if self.members.len() > MOST_FAREWELLS {
            return Ok(());
        }
        for rank in self.peers() {
            let (begun, received) = (mailbox.begun, ledger.received_from(rank));
            mailbox
                .post(&Notice::Left(Farewell { begun, received, cause: cause.clone() }), rank)?;
        }
        drop(mailbox);
        closing::add(Arc::clone(&self.mailbox));
        Ok(())
    }
}

// SAFETY: only this thread copies to and from the ops' buffers; MPI sees none but our own.
unsafe impl Communicator for MpiCommunicator {
    unsafe fn run(&self, ops: &[Op<'_>], context: Context) -> Result<()> {
        if ops[0].input.device != Device::Host {
            return Err(Error::new(ErrorKind::Unsupported, "the mpi backend takes host memory"));
        }
        check_thread()?;
        // SAFETY: the caller's promise.
        unsafe { self.run_checked(ops, context) }.map_err(|error| self.fail(error))
    }

    fn abort(&self, cause: &Error) {
        self.fail(cause.clone());
    }

    fn failure(&self) -> Option<Error> {
        match check_thread() {
            Ok(()) => self.news().err().map(|error| self.fail(error)),
            Err(_) => self.failure.get().cloned(),
        }
    }

    fn departure(&self, rank: usize) -> Option<Error> {
        Some(self.lost(rank, self.news().ok()?.left.get(&rank)?))
    }

    fn waited(&self) -> Duration {
        Duration::from_nanos(self.waited_nanos.load(Ordering::Relaxed))
    }
}

impl Drop for MpiCommunicator {
    fn drop(&mut self) {
        if let Err(error) = self.leave() {
            self.fail(error);
        }
    }
}
