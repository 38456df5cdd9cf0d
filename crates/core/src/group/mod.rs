//! The safe front: one rank's handle on a group.

mod blocking;
mod coalesce;
mod comparisons;
mod connecting;
mod device;
mod engine;
mod form;
mod grow;
mod in_place;
mod lanes;
mod pending;
mod quorum;
mod regroup;
mod rendezvous;
mod rows;
mod scope;
mod sequence;
mod shared;
mod shrink;
mod solo;
mod start;
mod subgroup;
mod survivors;
mod timeouts;
mod validate;
mod values;
mod watch;
mod work;
mod world;

use std::fmt;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use engine::{Caller, Engine};
pub use pending::Pending;
pub(crate) use rows::Transposition;
pub use scope::{Loan, Scope};
pub use shared::SharedBuffer;
pub use watch::Watch;
pub use work::{Work, wait_any};

use crate::backend::{Background, Op};
use crate::flight::{FlightRecord, Site, Waiting};
use crate::{Call, Error, ErrorKind, GroupOptions, OpKind, Result};

/// One rank's handle on a set of ranks that communicate.
///
/// All ranks must make the same collective calls in the same order, one thread at a time. A call
/// with wrong arguments is refused. The group stays usable, unless that was a collective which
/// other ranks did make. A failure in flight ends the group: this call and every later one return
/// the first cause, and outputs hold nothing useful.
///
/// Clones share the connection. When the last is dropped, with the last [`Work`] and [`Pending`],
/// the rank leaves the group; what it has sent is still delivered. In a forked child, calls are
/// refused and dropping does nothing.
#[derive(Clone)]
pub struct Group {
    engine: Arc<Engine>,
    timeout: Duration,
    in_background: bool,
    site: Option<Site>,
}

/// What a rank has done in a group. A straggler is the rank that has waited least.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct Stats {
    /// Calls begun.
    pub calls: u64,
    /// The sum of the sizes of each call's larger buffer.
    pub bytes: u64,
    /// Time spent waiting for other ranks, but for the first microseconds of each wait. A wait in
    /// progress counts.
    pub waited: Duration,
}

impl std::ops::AddAssign for Stats {
    fn add_assign(&mut self, other: Self) {
        self.calls = self.calls.saturating_add(other.calls);
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.waited = self.waited.saturating_add(other.waited);
    }
}

impl Group {
    /// The name that errors use.
    pub fn name(&self) -> &str {
        &self.engine.recorder.name
    }

    /// This rank's number in this group, from 0.
    #[inline]
    pub fn rank(&self) -> usize {
        self.engine.rank
    }

    /// The number of ranks in this group.
    #[inline]
    pub fn size(&self) -> usize {
        self.engine.size()
    }

    /// This rank's number in the world. Errors name ranks by these.
    pub fn global_rank(&self) -> usize {
        self.engine.world.global_rank
    }

    /// The global rank of each rank of this group.
    pub fn members(&self) -> &[usize] {
        &self.engine.recorder.members
    }

    /// The rank in this group of `global_rank`, if it is a member.
    pub fn rank_of(&self, global_rank: usize) -> Option<usize> {
        self.members().iter().position(|&member| member == global_rank)
    }

    /// The settings that the world was connected with.
    pub fn options(&self) -> &GroupOptions {
        &self.engine.world.options
    }

    /// How long calls through this handle may wait.
    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// Another handle on this group, whose calls may wait for `timeout`. With `Duration::MAX`
    /// they have no deadline, and still notice a dead peer.
    #[must_use]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self {
            engine: Arc::clone(&self.engine),
            timeout,
            in_background: self.in_background,
            site: self.site,
        }
    }

    /// A handle for a thread of the library's. The rank counts as waiting in its calls only while
    /// it is [`waiting`](Self::waiting).
    #[doc(hidden)]
    #[must_use]
    pub fn in_background(mut self) -> Self {
        self.in_background = true;
        self
    }

    /// For a binding: a handle whose calls are recorded as made at `site`.
    #[doc(hidden)]
    #[must_use]
    pub fn at(&self, site: Site) -> Self {
        let mut handle = self.clone();
        handle.site = Some(site);
        handle
    }

    /// For a binding that finds a call's arguments wrong: ranks which do make it find out.
    #[doc(hidden)]
    #[track_caller]
    pub fn refuse(&self, kind: OpKind, why: Error) -> Error {
        let op = Op { kind, ..Call::barrier().0 };
        let refuse = |()| self.engine.refuse(&[op], kind, self.site(), why);
        self.engine.owner.check().map_or_else(|inherited| inherited, refuse)
    }

    /// Shows that the program waits for this group's calls [in the background](Self::in_background).
    #[doc(hidden)]
    pub fn waiting(&self) -> Waiting {
        self.engine.recorder.waiting()
    }

    /// Runs `call` on this thread. On device memory it returns once the work is enqueued.
    #[inline(always)]
    #[track_caller]
    #[allow(unsafe_code)]
    pub fn run(&self, mut call: Call<'_>) -> Result<()> {
        // SAFETY: the call borrows its buffers, and is ours.
        unsafe { self.run_ops(Call::ops(std::slice::from_mut(&mut call), self)) }
    }

    /// Runs collectives one after the other, or sends and receives all at once, so that they
    /// cannot deadlock on each other. All are checked before any is run.
    #[track_caller]
    #[allow(unsafe_code)]
    pub fn batch(&self, calls: &mut [Call<'_>]) -> Result<()> {
        // SAFETY: the calls borrow their buffers, and we borrow the calls exclusively.
        unsafe { self.run_ops(Call::ops(calls, self)) }
    }

    /// Inlined, so that the checks which a call's types settle cost nothing.
    ///
    /// # Safety
    /// The ops' buffers and counts are valid, and not in use elsewhere.
    #[inline(always)]
    #[track_caller]
    #[allow(unsafe_code)]
    unsafe fn run_ops(&self, ops: &[Op<'_>]) -> Result<()> {
        self.engine.check(ops, self.site())?;
        // SAFETY: the caller's promise is passed on.
        unsafe {
            match ops {
                [op] if self.engine.try_send(op, self.site()) => Ok(()),
                [op] => self.engine.run_one(op, self.caller()),
                _ => self.engine.run_batch(ops, self.caller()),
            }
        }
    }

    /// Ends the group on every rank, and wakes every wait in it. Any thread may call this.
    pub fn abort(&self, reason: &str) {
        let rank = self.global_rank();
        let error = Error::new(ErrorKind::Aborted, format!("rank {rank} aborted ({reason})"));
        self.fail(error.with_peer(rank).with_group(self.name()));
    }

    /// Ends the group with `error` unless it has failed, and returns the first cause.
    #[doc(hidden)]
    pub fn fail(&self, error: Error) -> Error {
        match self.engine.owner.check() {
            Ok(()) => self.engine.poison(self.failure().unwrap_or(error)),
            Err(inherited) => inherited,
        }
    }

    /// How started calls on host memory run.
    #[doc(hidden)]
    pub fn background(&self) -> Background {
        match (self.engine.host.progress(), self.engine.host.allows_background_calls()) {
            (Some(_), _) => Background::Native,
            (None, true) => Background::OnThreads,
            (None, false) => Background::Never,
        }
    }

    /// Has a [native](Background::Native) backend wake `waker` when this group fails, and perhaps
    /// at other times, until the last handle of the waker is dropped.
    #[doc(hidden)]
    pub fn wake_on_failure(&self, waker: &Arc<Waker>) {
        let progress = self.engine.host.progress().filter(|_| !self.engine.owner.is_inherited());
        progress.inspect(|progress| progress.subscribe(Arc::downgrade(waker), false));
    }

    /// The failure that has ended this group, even if no call has met it yet.
    pub fn failure(&self) -> Option<Error> {
        self.engine.failure()
    }

    /// The failures of the last 16 groups of this world that have failed, the newest first.
    pub fn recent_failures(&self) -> Vec<Error> {
        match self.failure() {
            Some(inherited) if self.engine.owner.is_inherited() => vec![inherited],
            _ => self.engine.world.logbook.failures(),
        }
    }

    /// This rank's totals in this group.
    pub fn stats(&self) -> Stats {
        // In a forked child, a thread that did not come along may hold the lock.
        self.engine.owner.check().map(|()| self.engine.recorder.stats()).unwrap_or_default()
    }

    /// This rank's last calls in the world's live and failed groups. It works while a call is stuck.
    pub fn flight_record(&self) -> FlightRecord {
        self.engine.world.logbook.record()
    }

    #[inline(always)]
    #[track_caller]
    fn site(&self) -> Site {
        self.site.unwrap_or(Site::caller())
    }

    #[inline]
    #[track_caller]
    fn caller(&self) -> Caller {
        Caller { timeout: self.timeout, site: self.site(), in_background: self.in_background }
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.engine.release_handle();
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Group({}: rank {} of {})", self.name(), self.rank(), self.size())
    }
}
