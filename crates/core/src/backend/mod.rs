//! What a backend implements, and what it gets.
//!
//! A backend moves and combines bytes. Checking arguments, numbering and recording calls and
//! keeping the first failure are [`Group`](crate::Group)'s work. So is running calls in the
//! background, unless the backend has [`Progress`] of its own.
#![allow(unsafe_code)]

mod completion;
mod copy;
mod op;
mod progress;
mod signature;
mod tally;
mod wait_clock;

use std::fmt::{self, Debug};
use std::ops::DerefMut;
use std::sync::Arc;
use std::time::Duration;

pub use completion::{Completion, contain};
pub(crate) use completion::{Outcome, Posted, Request};
#[doc(hidden)]
pub use copy::copy;
pub use op::{EnvelopeSlot, Op};
pub use progress::{Background, Progress};
pub use signature::{Signature, disagreement, fingerprint, name_ranks};
pub use tally::DeviceTally;
pub use wait_clock::WaitClock;

pub use crate::buffer::RawBuf;
use crate::flight::Logbook;
use crate::{Error, GroupOptions, Result, RollCall, Store};

/// A way to connect ranks.
pub trait Backend: Debug + Send + Sync {
    /// The name that users select it by.
    fn name(&self) -> &str;

    /// What was found if the backend can work here, such as a version, or why it cannot.
    /// Never panics.
    fn probe(&self, options: &GroupOptions) -> Result<String>;

    /// Whether its communicators take an all-gather or reduce-scatter [in place](Op::in_place). If
    /// not, they get a broadcast or a reduce for each rank. One with [`Progress`] must.
    fn works_in_place(&self) -> bool {
        false
    }

    /// Connects this rank to the other members, which all make the same call.
    ///
    /// Settings that choose an algorithm must be compared across ranks here. A group of one rank
    /// has no host communicator, so only a device backend is asked for one.
    fn connect(&self, request: &Connect) -> Result<Box<dyn Communicator>>;
}

/// The backends of a world: one for host memory, and perhaps one for device memory.
#[derive(Clone, Debug)]
pub struct Backends {
    pub(crate) host: Arc<dyn Backend>,
    pub(crate) device: Option<Arc<dyn Backend>>,
}

impl Backends {
    /// `host` runs every call on host memory, barriers and serde values.
    pub fn new(host: Arc<dyn Backend>) -> Self {
        Self { host, device: None }
    }

    /// `device` runs the calls on the memory of [`GroupOptions::device`].
    #[must_use]
    pub fn with_device(self, device: Arc<dyn Backend>) -> Self {
        Self { device: Some(device), ..self }
    }
}

/// Asks, without blocking, whether something else has failed.
#[derive(Clone, Default)]
pub struct FailureWatch {
    ask: Option<Arc<dyn Fn() -> Option<Error> + Send + Sync>>,
    report: Option<Arc<Report>>,
}

type Report = dyn Fn(&Error) + Send + Sync;

impl FailureWatch {
    /// A watch that calls `ask`. The default one never reports a failure.
    pub fn new(ask: impl Fn() -> Option<Error> + Send + Sync + 'static) -> Self {
        Self { ask: Some(Arc::new(ask)), report: None }
    }

    /// Makes [`report`](Self::report) call `report`. Otherwise it does nothing.
    #[must_use]
    pub fn with_report(self, report: impl Fn(&Error) + Send + Sync + 'static) -> Self {
        Self { report: Some(Arc::new(report)), ..self }
    }

    /// Ends what is watched with `cause`.
    pub fn report(&self, cause: &Error) {
        self.report.iter().for_each(|report| report(cause));
    }

    /// The failure, if there has been one.
    pub fn get(&self) -> Option<Error> {
        self.ask.as_ref().and_then(|ask| ask())
    }
}

impl Debug for FailureWatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("FailureWatch").field(&self.get()).finish()
    }
}

/// One rank's request to join a group.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Connect {
    /// The group's name.
    pub name: String,
    /// This rank's index in `members`.
    pub rank: usize,
    /// The global rank of each member. Errors name ranks by these.
    pub members: Arc<[usize]>,
    /// Keys that nobody has used before and that only this group's backend sees. Delete what you
    /// set, do not keep it past `connect`, and ask [`host_failure`](Self::host_failure) between
    /// short waits, as [`roll_call`](Self::roll_call) does.
    pub store: Arc<dyn Store>,
    /// The world's settings.
    pub options: GroupOptions,
    /// For a device backend: the failure of the same group's host communicator, which is the
    /// first to notice a dead peer. Reporting a failure to it tells the other ranks.
    ///
    /// For a host backend, during `connect`: why the group will never form, if a member has given
    /// up or the parent group has failed.
    pub host_failure: FailureWatch,
    /// The first failure that this rank saw, in any group of its world, since its last call in
    /// this one. A rank that leaves can pass it on, so that its peers blame the cause and not the
    /// messenger. Reporting this group's failure to it writes the flight record at once.
    pub world_failure: FailureWatch,
    /// For a host backend, if the group has a device backend too.
    pub device_tally: Option<Arc<DeviceTally>>,
    /// Whether the communicator will only compare calls on a device, and so move few bytes.
    pub only_compares: bool,
    pub(crate) logbook: Option<Arc<Logbook>>,
}

impl Connect {
    /// A request whose watches never report a failure.
    pub fn new(
        name: impl Into<String>,
        rank: usize,
        members: Arc<[usize]>,
        store: Arc<dyn Store>,
        options: GroupOptions,
    ) -> Self {
        let (name, (host_failure, world_failure, device_tally, logbook)) =
            (name.into(), Default::default());
        Self {
            name,
            rank,
            members,
            store,
            options,
            host_failure,
            world_failure,
            device_tally,
            only_compares: false,
            logbook,
        }
    }

    /// A function that describes the oldest call that this rank is in, in each group of its world.
    pub fn pending_calls(&self) -> impl Fn() -> Vec<String> + Send + Sync + use<> {
        let logbook = self.logbook.clone();
        move || logbook.iter().flat_map(|logbook| logbook.pending_calls()).collect()
    }

    /// A roll call of the members, on [`store`](Self::store).
    pub fn roll_call(&self) -> RollCall<'_> {
        let GroupOptions { host, timeout, .. } = &self.options;
        RollCall::new(&*self.store, self.rank, self.members.len(), host, *timeout)
            .with_global_ranks(&self.members)
            .until(&self.host_failure)
    }
}

/// What a batch of ops runs under.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Context {
    /// The number of the batch's first collective, counted from 1; 0 for sends and receives.
    pub sequence: u64,
    /// How long the batch may wait. It can be `Duration::MAX`, so add it to no `Instant`.
    pub timeout: Duration,
    /// On a device, a number that no other batch of the group has.
    pub batch: u64,
}

impl Context {
    /// A context with these values.
    pub const fn new(sequence: u64, timeout: Duration) -> Self {
        Self { sequence, timeout, batch: 0 }
    }
}

/// How a new group comes from an existing one.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Derivation<'a> {
    /// Every rank takes part; those with one colour form a group, ordered as in the request.
    Split {
        /// This rank's colour, renumbered from 0.
        colour: usize,
    },
    /// The group has been aborted, and all but the `lost` ranks of it take part.
    Shrink {
        /// Ranks of the old group.
        lost: &'a [usize],
    },
}

/// Why a rank is gone. The later ones say more.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize,
)]
#[non_exhaustive]
pub enum Absence {
    /// Another rank has said that it cannot reach it.
    Doubted,
    /// This rank cannot reach it. It may be running behind a cut network.
    Unreachable,
    /// Its process has ended.
    Died,
    /// It has dropped the group, or exited.
    Left,
}

/// Zeroed memory, aligned to 8 bytes or more, that a communicator can reduce with no staging copy.
pub trait SharedMemory: DerefMut<Target = [u8]> + Debug + Send + Sync {
    /// Where the same allocation of `rank` is mapped in this process, if it is.
    fn part_of(&self, rank: usize) -> Option<*mut u8> {
        let _ = rank;
        None
    }
}

/// One rank's connection to a group.
///
/// Dropping it waits for no peer, except to hand over what was sent with `Ok`.
///
/// # Safety
/// Once [`run`](Self::run) returns, even with an error, the implementation must never touch the
/// ops' host buffers again; device buffers only through work enqueued on their stream. It must
/// not write inputs, the root's buffer in a broadcast, or anything outside the outputs. It must
/// write only 0 and 1 to bools.
pub unsafe trait Communicator: Debug + Send + Sync {
    /// Runs `ops`: collectives, one after the other, or else sends and receives, all at once.
    ///
    /// It returns when host buffers are done with, or when device work is enqueued. An error of
    /// kind `Unsupported` or `InvalidArgument` promises that nothing was sent; any other is final
    /// and is followed by [`abort`](Self::abort). The group adds its name and the call to errors.
    ///
    /// # Safety
    /// `ops` is not empty and is as [`Op`] describes; its buffers are valid and on one device and
    /// stream. No two threads run collectives at once. Sends and receives may run on other
    /// threads meanwhile.
    unsafe fn run(&self, ops: &[Op<'_>], context: Context) -> Result<()>;

    /// For a device: the refusal that [`run`](Self::run) would give for `op`, if that is known.
    fn admit(&self, op: &Op<'_>) -> Result<()> {
        let _ = op;
        Ok(())
    }

    /// For a device: each collective, and each batch of sends and receives, that it is sure not to
    /// have finished. The group then awaits no comparison of them.
    fn running(&self) -> Vec<Context> {
        Vec::new()
    }

    /// Whether a thread of the group's may `run` calls while the program does something else.
    fn allows_background_calls(&self) -> bool {
        true
    }

    /// Whether a `run` that waits lets those of other threads go on. If so, a started batch of
    /// sends and receives is run in parts, and a later send need not wait for its receives.
    fn overlaps_calls(&self) -> bool {
        true
    }

    /// Makes every wait, present and future, fail with `cause`, on the other ranks too if it can.
    /// It may be called from any thread, any number of times; the first failure stands.
    fn abort(&self, cause: &Error);

    /// The failure that has ended this communicator, even if no call has met it yet.
    fn failure(&self) -> Option<Error>;

    /// The error for waiting on `rank`, if it is known to have left the group without failing it.
    fn departure(&self, rank: usize) -> Option<Error> {
        let _ = rank;
        None
    }

    /// The ranks that are known to be gone, even after a failure. `None` if the backend cannot tell
    /// a death from a cut, and then a rank that a failure calls lost counts as dead.
    fn absences(&self) -> Option<Vec<(usize, Absence)>> {
        None
    }

    /// How long calls have waited for other ranks so far, if the backend knows. Any thread may ask,
    /// during a wait too.
    fn waited(&self) -> Duration {
        Duration::ZERO
    }

    /// Allocates `bytes` (more than 0) on every rank, or returns `None` on every rank if shared
    /// memory would not help.
    ///
    /// # Safety
    /// This is a collective, numbered by `context`, as far as [`run`](Self::run)'s rule goes.
    unsafe fn alloc_shared(
        &self,
        bytes: usize,
        context: Context,
    ) -> Result<Option<Box<dyn SharedMemory>>> {
        let _ = (bytes, context);
        Ok(None)
    }

    /// How this communicator starts calls, if it can without a thread for each.
    fn progress(&self) -> Option<&dyn Progress> {
        None
    }

    /// Connects these `ranks` of this group, which alone make the call, with no store.
    ///
    /// Their `id` is no other group's, but does not cover the order of `ranks`: compare that. If
    /// every rank gets `None`, they meet on the store instead.
    fn subgroup(
        &self,
        id: u64,
        ranks: &[usize],
        request: &Connect,
    ) -> Result<Option<Box<dyn Communicator>>> {
        let _ = (id, ranks, request);
        Ok(None)
    }

    /// A shortcut to a new communicator. If every rank gets `None`, [`Backend::connect`] is used.
    fn derive(
        &self,
        how: Derivation<'_>,
        request: &Connect,
    ) -> Result<Option<Box<dyn Communicator>>> {
        let _ = (how, request);
        Ok(None)
    }
}
