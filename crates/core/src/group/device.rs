//! A group's calls on device memory: enqueuing them, and confirming that all ranks made the same.
#![allow(unsafe_code)]

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::Group;
use super::comparisons::{Comparison, Comparisons};
use super::engine::{Caller, Engine};
use super::rows::has_rows;
use crate::backend::{Communicator, Context, DeviceTally, Op};
use crate::fork::lock;
use crate::{Error, ErrorKind, Result};

/// How often a wait for a comparison asks whether the group has failed.
const TICK: Duration = Duration::from_millis(20);
/// A comparison's own timeout names the rank, so it gets this long to come first.
const GRACE: Duration = Duration::from_secs(2);
/// How long dropping a group waits for its device and its comparisons together.
const DROP_PATIENCE: Duration = Duration::from_secs(2);

pub(super) struct OnDevice {
    pub(super) communicator: Arc<dyn Communicator>,
    /// `None` in a group of one rank.
    pub(super) comparisons: Option<Arc<Comparisons>>,
    tally: Option<Arc<DeviceTally>>,
    batches: AtomicU64,
    /// That of a call which the backend refused after it had been compared. Until it agrees, the
    /// next collective could meet that call on the other ranks.
    late_refusal: Mutex<Option<Comparison>>,
}

impl OnDevice {
    pub(super) fn new(
        communicator: Box<dyn Communicator>,
        comparisons: Option<Arc<Comparisons>>,
        tally: Option<Arc<DeviceTally>>,
    ) -> Self {
        let (batches, late_refusal) = Default::default();
        Self { communicator: communicator.into(), comparisons, tally, batches, late_refusal }
    }

    pub(super) fn failure(&self) -> Option<Error> {
        let compared = || self.comparisons.as_ref()?.failure();
        self.communicator.failure().or_else(compared)
    }

    pub(super) fn abort(&self, cause: &Error) {
        self.comparisons.iter().for_each(|comparisons| comparisons.abort(cause));
        self.communicator.abort(cause);
    }

    /// Leaves the group. Comparisons that wait for slower ranks go on until their deadlines, and
    /// those of refusals, which have none, for `timeout`.
    pub(super) fn close(self, timeout: Duration) {
        let began = Instant::now();
        drop(self.communicator);
        let patience = DROP_PATIENCE.saturating_sub(began.elapsed());
        if let Some(comparisons) = self.comparisons.filter(|it| !it.drain(patience)) {
            let needed = comparisons.pending().into_iter().filter(|it| it.is_needed);
            let timeout = needed.map(|it| it.call.timeout).fold(timeout, Ord::max);
            // With no thread, the others learn that this rank has left.
            let thread = std::thread::Builder::new().name("dist-compare".into());
            let _ = thread.spawn(move || comparisons.drain(timeout));
        }
    }
}

impl Engine {
    /// # Safety
    /// As for [`Communicator::run`], and a collective has been admitted.
    #[inline(never)]
    pub(super) unsafe fn enqueue(
        &self,
        device: &OnDevice,
        ops: &[Op<'_>],
        caller: Caller,
    ) -> Result<()> {
        let (kind, numbers) = (ops[0].kind, &self.calls.on_device);
        let sequence = if kind.is_collective() { numbers.next() } else { 0 };
        let batch = device.batches.fetch_add(1, Relaxed);
        let context = Context { sequence, timeout: caller.timeout, batch };
        let entries = self.recorder.ring.begin(ops, sequence, caller.origin());
        // Counted and compared first, since even enqueuing can wait for a peer.
        device.tally.iter().for_each(|tally| tally.add(ops, 1));
        let outcome = self.compare_first(device, ops, context).and_then(|()| {
            // SAFETY: the caller's promise is passed on.
            unsafe { device.communicator.run(ops, context) }
        });
        self.recorder.ring.end(entries, outcome.as_ref().err());
        if kind.is_collective() {
            numbers.advance(ops.len());
        }
        let Err(error) = outcome else {
            // Only now, or a refused receive would wait for its message.
            let comparisons = device.comparisons.as_ref().filter(|_| !kind.is_collective());
            comparisons.inspect(|comparisons| comparisons.of_messages(ops, context));
            return Ok(());
        };
        device.tally.iter().for_each(|tally| tally.add(ops, -1));
        if !error.is_refusal() {
            return Err(self.failed(kind, sequence, error));
        }
        if kind.is_collective() {
            *lock(&device.late_refusal) = self.compare_refusal(device, ops);
        }
        Err(error)
    }

    fn compare_first(&self, device: &OnDevice, ops: &[Op<'_>], context: Context) -> Result<()> {
        let Some(comparisons) = &device.comparisons else { return Ok(()) };
        let mut awaited = Vec::from_iter(comparisons.make_room()?);
        if ops[0].kind.is_collective() {
            awaited.extend(lock(&device.late_refusal).take());
            // The rows of one all-gather are all alike.
            let distinct = if has_rows(&ops[0]) { &ops[..1] } else { ops };
            for (op, sequence) in distinct.iter().zip(context.sequence..) {
                let comparison = comparisons.of_collective(op, Context { sequence, ..context });
                awaited.extend(self.world.options.check_device_calls.then_some(comparison));
            }
        }
        self.await_agreement(comparisons, &awaited, context.timeout)
    }

    /// Gives each collective among the refused `ops` its number, and returns the last comparison.
    /// The caller keeps other threads out.
    #[cold]
    pub(super) fn compare_refusal(&self, device: &OnDevice, ops: &[Op<'_>]) -> Option<Comparison> {
        let (comparisons, numbers) = (device.comparisons.as_ref()?, &self.calls.on_device);
        ops.iter().filter(|op| op.kind.is_collective()).fold(None, |_, op| {
            let sequence = numbers.next();
            numbers.advance(1);
            Some(comparisons.of_refusal(op.kind, sequence))
        })
    }

    fn await_agreement(
        &self,
        comparisons: &Comparisons,
        awaited: &[Comparison],
        timeout: Duration,
    ) -> Result<()> {
        let mut began = None;
        for comparison in awaited {
            while !comparisons.has_agreed(comparison)? {
                self.failure().map_or(Ok(()), Err)?;
                if began.get_or_insert_with(Instant::now).elapsed() > timeout.saturating_add(GRACE)
                {
                    let rank = self.world.global_rank;
                    let message = format!(
                        "timed out after {timeout:?}\n  rank {rank} is waiting for the other ranks \
                         to make its calls on the device"
                    );
                    return Err(Error::new(ErrorKind::Timeout, message));
                }
                comparisons.wait(comparison, TICK);
            }
        }
        Ok(())
    }
}

impl Group {
    /// Says whether the results that the device has finished can be trusted. Call it after waiting
    /// for a stream in your own way; `dist_nccl::wait` does both.
    ///
    /// It fails if the group has failed, or if another rank made a different call. Calls are compared
    /// while the device works, so it seldom waits.
    pub fn confirm_device_calls(&self) -> Result<()> {
        let engine = &*self.engine;
        engine.owner.check()?;
        if let Some(OnDevice { communicator, comparisons: Some(comparisons), .. }) = &engine.device
        {
            let mut awaited = comparisons.pending();
            if !awaited.is_empty() {
                // A call that is not on the device yet, or runs there, may wait for a rank that waits
                // for this one.
                let next = engine.calls.on_device.next();
                let key = |call: &Context| (call.batch, call.sequence);
                let running: HashSet<_> = communicator.running().iter().map(key).collect();
                awaited.retain(|it| {
                    it.is_needed && it.call.sequence < next && !running.contains(&key(&it.call))
                });
            }
            (engine.await_agreement(comparisons, &awaited, self.timeout))
                .map_err(|error| engine.poison(error))?;
        }
        engine.failure().map_or(Ok(()), |cause| Err(engine.poison(cause)))
    }
}
