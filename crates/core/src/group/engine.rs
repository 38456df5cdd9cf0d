//! The one path from a checked call to a communicator: numbering, recording and failing.
#![allow(unsafe_code)]

use std::cell::OnceCell;
use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::device::OnDevice;
use super::in_place::rank_by_rank;
use super::lanes::Lanes;
use super::regroup::Lineage;
use super::rows::{Transposition, has_rows, row_by_row};
use super::sequence::{Inside, Refusals, Refused, Sequence};
use super::validate::{self, refusal};
use super::world::World;
use crate::backend::{Backend, Communicator, Context, Op, SharedMemory};
use crate::flight::{Origin, Recorder, Site};
use crate::fork::Owner;
use crate::{Device, Error, ErrorKind, OpKind, Result};

/// Up to this size, a collective that need not wait takes about a microsecond.
const SMALL_BYTES: usize = 16 << 10;

/// What a call brings along besides its ops.
#[derive(Clone, Copy)]
pub(super) struct Caller {
    pub(super) timeout: Duration,
    pub(super) site: Site,
    /// Whether it runs on a thread that is not the program's.
    pub(super) in_background: bool,
}

impl Caller {
    #[inline(always)]
    pub(super) fn origin(self) -> Origin {
        let is_endless = self.timeout.as_secs() > u64::from(u32::MAX);
        Origin { site: self.site, in_background: self.in_background, is_endless }
    }
}

/// One rank's state in one group.
pub(super) struct Engine {
    pub(super) rank: usize,
    pub(super) owner: Owner,
    /// The group's identity, first failure and recent calls.
    pub(super) recorder: Arc<Recorder>,
    pub(super) calls: Calls,
    /// `None` once the group has shrunk or grown.
    pub(super) lineage: Mutex<Option<Lineage>>,
    pub(super) device: Option<OnDevice>,
    pub(super) host: Arc<dyn Communicator>,
    /// Last, so that peers see this rank leave before a store hosted here waits for them.
    pub(super) world: Arc<World>,
}

/// What a group remembers of its calls so far.
#[derive(Default)]
pub(super) struct Calls {
    pub(super) on_host: Sequence,
    pub(super) on_device: Sequence,
    pub(super) lanes: Arc<Lanes>,
    /// Found on the callers' threads, in the order of the program.
    pub(super) refusals: Refusals,
    /// Found by the host backend, in the order of execution.
    pub(super) host_refusals: Refusals,
    /// How often each name and set of members has been asked for, and whether it is forming now.
    pub(super) children: Mutex<HashMap<u64, (u32, bool)>>,
    /// How many calls are pending whose handles were dropped.
    pub(super) orphans: AtomicUsize,
    /// Whether a call has met the failure, and so the communicators have been aborted.
    is_aborted: AtomicBool,
}

impl Engine {
    #[inline]
    pub(super) fn size(&self) -> usize {
        self.recorder.members.len()
    }

    #[inline(always)]
    pub(super) fn check(&self, ops: &[Op<'_>], site: Site) -> Result<()> {
        self.owner.check()?;
        for op in ops {
            validate::check(op, &ops[0], self.rank, self.size())
                .and_then(|()| self.check_support(op))
                .map_err(|error| self.refuse(ops, op.kind, site, error))?;
        }
        Ok(())
    }

    #[inline]
    fn check_support(&self, op: &Op<'_>) -> Result<()> {
        let (device, ours) = (op.input.device, self.world.options.device);
        if op.envelope.is_some() && (device != Device::Host || self.host.progress().is_none()) {
            return Err(self.lacks(device, "receive from any rank, or up to a buffer's length"));
        }
        match &self.device {
            _ if device == Device::Host => Ok(()),
            Some(it) if device == ours => it.communicator.admit(op),
            Some(_) => Err(refusal(format_args!("the buffer is on {device}, the group on {ours}"))),
            None => Err(refusal(format_args!(
                "the buffer is on {device}, but the group has no device backend; select `nccl`"
            ))),
        }
    }

    fn backend_for(&self, device: Device) -> &dyn Backend {
        let backends = &self.world.backends;
        &**backends.device.as_ref().filter(|_| device != Device::Host).unwrap_or(&backends.host)
    }

    #[cold]
    pub(super) fn lacks(&self, device: Device, ability: &str) -> Error {
        let name = self.backend_for(device).name();
        Error::new(ErrorKind::Unsupported, format!("the {name} backend cannot {ability}"))
    }

    /// Notes that `ops` will not run, so that ranks which do run them find out.
    #[cold]
    pub(super) fn refuse(&self, ops: &[Op<'_>], kind: OpKind, site: Site, error: Error) -> Error {
        let refused = Refused::of(ops);
        if !refused.is_empty() && self.size() > 1 {
            let device = self.device.as_ref().filter(|_| ops[0].input.device != Device::Host);
            let _inside =
                match self.enter(device.map_or(Device::Host, |_| ops[0].input.device), site) {
                    Ok(inside) => inside,
                    Err(failure) => return failure,
                };
            if let Some(device) = device {
                self.compare_refusal(device, ops);
            } else if self.calls.refusals.add(refused) {
                let caller = Caller { timeout: Duration::MAX, site, in_background: true };
                self.start_marker(refused.notice(), caller);
            }
        }
        self.refused(kind, error)
    }

    #[cold]
    pub(super) fn refused(&self, kind: OpKind, error: Error) -> Error {
        Error::new(error.kind(), format!("{kind} refused: {}", error.message()))
            .with_group(&self.recorder.name)
    }

    /// Keeps other threads out of the collectives on `device`.
    #[inline(always)]
    fn enter(&self, device: Device, site: Site) -> Result<Inside<'_>> {
        let Calls { on_host, on_device, .. } = &self.calls;
        let sequence = if device == Device::Host { on_host } else { on_device };
        loop {
            match sequence.enter(site) {
                Ok(inside) => return Ok(inside),
                // A rank on its own has nobody to keep an order with, or to wait for.
                Err(_) if self.size() == 1 => std::thread::yield_now(),
                Err(other) => return Err(self.two_threads([other, site])),
            }
        }
    }

    #[cold]
    fn two_threads(&self, [first, second]: [Site; 2]) -> Error {
        let rank = self.world.global_rank;
        let message = format!(
            "two threads of rank {rank} are in collectives at once\n  one at {first}\n  \
             one at {second}\n  give each thread a subgroup of its own"
        );
        let error = Error::new(ErrorKind::Mismatch, message).with_peer(rank);
        self.poison(error.with_group(&self.recorder.name))
    }

    /// What a collective needs before it takes its place: sole entry, and the refusals before it.
    #[inline(always)]
    pub(super) fn admit(&self, op: &Op<'_>, site: Site) -> Result<(Option<Inside<'_>>, Refused)> {
        if !op.kind.is_collective() {
            return Ok((None, Refused::default()));
        }
        let inside = self.enter(op.input.device, site)?;
        let is_on_host = op.input.device == Device::Host;
        Ok((Some(inside), if is_on_host { self.calls.refusals.take() } else { Refused::default() }))
    }

    /// Whether `op` is a send that could be done there and then.
    ///
    /// # Safety
    /// As for [`run`](Self::run).
    #[inline(always)]
    pub(super) unsafe fn try_send(&self, op: &Op<'_>, site: Site) -> bool {
        let is_sent = (op.kind, op.input.device) == (OpKind::Send, Device::Host)
            && !self.calls.is_aborted.load(Ordering::Acquire)
            // SAFETY: the caller's promise is passed on.
            && self.host.progress().is_some_and(|progress| unsafe { progress.try_send(op) });
        if is_sent {
            let origin = Origin { site, in_background: false, is_endless: false };
            self.recorder.ring.note_done(op, 0, origin);
        }
        is_sent
    }

    /// [`run`](Self::run), compiled without its loops.
    ///
    /// # Safety
    /// As for `run`.
    pub(super) unsafe fn run_one(&self, op: &Op<'_>, caller: Caller) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.run(std::slice::from_ref(op), caller) }
    }

    /// Runs `ops`, which have passed [`check`](Self::check), after the calls that they must follow.
    ///
    /// # Safety
    /// The ops' buffers and counts must be valid, and not in use elsewhere, until this returns.
    #[inline(always)]
    pub(super) unsafe fn run(&self, ops: &[Op<'_>], caller: Caller) -> Result<()> {
        let Some(first) = ops.first() else { return self.ensure_alive() };
        let (_inside, refused) = self.admit(first, caller.site)?;
        if self.calls.lanes.is_busy() && first.input.device == Device::Host {
            // The record gets this call only in its turn, and until then shows those ahead of it.
            let shown = (!caller.in_background).then(|| self.recorder.waiting());
            let turn = self.calls.lanes.turn(ops, caller.timeout);
            let _shown_if_overdue = shown.filter(|_| turn.time_left.is_none());
            // SAFETY: the caller's promise is passed on.
            return unsafe { self.execute_in_turn(ops, refused, caller, turn.time_left) };
        }
        // SAFETY: the caller's promise is passed on.
        unsafe { self.execute(ops, refused, caller) }
    }

    /// # Safety
    /// As for [`execute`](Self::execute).
    #[cold]
    pub(super) unsafe fn execute_in_turn(
        &self,
        ops: &[Op<'_>],
        refused: Refused,
        caller: Caller,
        time_left: Option<Duration>,
    ) -> Result<()> {
        let timeout = time_left.ok_or_else(|| self.overdue(ops[0].kind, caller.timeout))?;
        // SAFETY: the caller's promise is passed on.
        unsafe { self.execute(ops, refused, Caller { timeout, ..caller }) }
    }

    fn overdue(&self, kind: OpKind, timeout: Duration) -> Error {
        let rank = self.world.global_rank;
        let ahead = self.recorder.first_pending().unwrap_or_else(|| "an earlier call".into());
        let message = format!(
            "timed out after {timeout:?} in the queue\n  rank {rank} is waiting in {ahead}"
        );
        self.failed(kind, 0, Error::new(ErrorKind::Timeout, message))
    }

    /// # Safety
    /// As for [`run`](Self::run); `ops` is not empty, and it is their turn.
    #[inline(always)]
    unsafe fn execute(&self, ops: &[Op<'_>], refused: Refused, caller: Caller) -> Result<()> {
        self.ensure_alive()?;
        let refused = match ops[0].kind.is_collective() && ops[0].input.device == Device::Host {
            true => self.calls.host_refusals.take().then(refused),
            false => refused,
        };
        if !refused.is_empty() {
            self.run_marker(refused, ops, caller)?;
        }
        // SAFETY: the caller's promise is passed on.
        let outcome = unsafe {
            match ops.iter().any(|op| has_rows(op) || op.in_place) {
                true => self.execute_in_parts(ops, caller),
                false => self.submit(ops, caller),
            }
        };
        outcome.map_err(|error| self.not_run(ops, error))
    }

    #[inline]
    pub(super) fn ensure_alive(&self) -> Result<()> {
        match self.calls.is_aborted.load(Ordering::Acquire) {
            true => self.recorder.failure().map_or(Ok(()), |cause| Err(self.poison(cause))),
            false => Ok(()),
        }
    }

    #[cold]
    fn run_marker(&self, refused: Refused, next: &[Op<'_>], caller: Caller) -> Result<()> {
        // SAFETY: a marker has no buffers, and it is this thread's turn.
        unsafe { self.submit(&[refused.marker()], caller) }.map_err(|error| {
            self.calls.host_refusals.add(refused);
            self.not_run(next, error)
        })
    }

    /// # Safety
    /// As for [`execute`](Self::execute), and `ops` are on the host.
    #[inline(always)]
    unsafe fn run_on_record(&self, ops: &[Op<'_>], sequence: u64, caller: Caller) -> Result<()> {
        let (ring, context) = (&self.recorder.ring, Context::new(sequence, caller.timeout));
        let entries = OnceCell::new();
        let note = || _ = entries.get_or_init(|| ring.begin(ops, sequence, caller.origin()));
        let is_small = |op: &Op<'_>| op.input.bytes().max(op.output.bytes()) <= SMALL_BYTES;
        // SAFETY: the ops are checked, and the caller vouches for their memory and their turn.
        let outcome = unsafe {
            let tried = match ops {
                [op] if sequence != 0 && is_small(op) => {
                    self.host.progress().and_then(|it| it.try_run(op, context, &note))
                }
                _ => None,
            };
            tried.unwrap_or_else(|| {
                note();
                self.host.run(ops, context)
            })
        };
        match entries.get() {
            Some(entries) => ring.end(entries.clone(), outcome.as_ref().err()),
            None => ring.note_done(&ops[0], sequence, caller.origin()),
        }
        outcome
    }

    /// # Safety
    /// As for [`execute`](Self::execute).
    #[inline(always)]
    unsafe fn submit(&self, ops: &[Op<'_>], caller: Caller) -> Result<()> {
        if let Some(device) = self.device.as_ref().filter(|_| ops[0].input.device != Device::Host) {
            // SAFETY: the caller's promise is passed on.
            return unsafe { self.enqueue(device, ops, caller) };
        }
        let (is_collective, numbers) = (ops[0].kind.is_collective(), &self.calls.on_host);
        let sequence = if is_collective { numbers.next() } else { 0 };
        // SAFETY: the caller's promise is passed on.
        match unsafe { self.run_on_record(ops, sequence, caller) } {
            Ok(()) if is_collective => numbers.advance(ops.len()),
            Err(error) if !error.is_refusal() => {
                return Err(self.failed(ops[0].kind, sequence, error));
            }
            outcome => return outcome,
        }
        Ok(())
    }

    /// # Safety
    /// As for [`execute`](Self::execute).
    #[cold]
    unsafe fn execute_in_parts(&self, ops: &[Op<'_>], caller: Caller) -> Result<()> {
        let works_in_place = self.backend_for(ops[0].input.device).works_in_place();
        let by_rank = (!works_in_place).then(|| rank_by_rank(ops, self.size()));
        let ops = by_rank.as_deref().unwrap_or(ops);
        // SAFETY: these are disjoint parts of the caller's buffers, which outlive this call.
        unsafe {
            if ops[0].input.device != Device::Host {
                return ops.iter().try_for_each(|op| self.submit(&row_by_row(op), caller));
            }
            let (ops, transpositions) = Transposition::prepare(ops);
            self.submit(&ops, caller)?;
            transpositions.into_iter().for_each(Transposition::apply);
        }
        Ok(())
    }

    /// Shared memory for every rank, which has just agreed with the others on `bytes`.
    pub(super) fn alloc_shared(
        &self,
        bytes: usize,
        caller: Caller,
    ) -> Result<Option<Box<dyn SharedMemory>>> {
        let _inside = self.enter(Device::Host, caller.site)?;
        let sequence = self.calls.on_host.next();
        self.calls.on_host.advance(1);
        // SAFETY: other threads are kept out, and the agreement came after all started collectives.
        let memory =
            unsafe { self.host.alloc_shared(bytes, Context::new(sequence, caller.timeout)) };
        memory.map_err(|error| self.poison_during("alloc_shared", sequence, error))
    }

    /// Notes it if `error` is a backend's refusal of `ops`.
    #[cold]
    fn not_run(&self, ops: &[Op<'_>], error: Error) -> Error {
        if self.calls.is_aborted.load(Ordering::Acquire) || !error.is_refusal() {
            return error;
        }
        if self.size() > 1 && ops[0].input.device == Device::Host {
            self.calls.host_refusals.add(Refused::of(ops));
        }
        self.refused(ops[0].kind, error)
    }

    #[cold]
    pub(super) fn failed(&self, kind: OpKind, sequence: u64, error: Error) -> Error {
        self.poison_during(kind.name(), sequence, error)
    }

    fn poison_during(&self, operation: &'static str, sequence: u64, error: Error) -> Error {
        let is_first = !self.calls.is_aborted.load(Ordering::Acquire)
            && self.recorder.met_during.set((operation, sequence)).is_ok();
        let cause = self.poison(error);
        if is_first { self.explain(cause) } else { cause }
    }

    /// Ends the group with `error`, unless it has failed already, and returns the first cause.
    #[cold]
    pub(super) fn poison(&self, error: Error) -> Error {
        let cause = self.recorder.fail(self.host.failure().unwrap_or(error));
        if !self.calls.is_aborted.swap(true, Ordering::AcqRel) {
            self.host.abort(&cause);
            self.device.iter().for_each(|device| device.abort(&cause));
            self.world.logbook.report(Some(&self.recorder), &cause);
        } else {
            // The rank may have carried on in other groups, and only now meet the failure.
            self.world.logbook.excuse_all(&cause, None);
        }
        cause
    }

    /// The first failure, even one that no call has met yet.
    pub(super) fn failure(&self) -> Option<Error> {
        if let Err(inherited) = self.owner.check() {
            return Some(inherited);
        }
        // Not every backend reports a failure that no call has met.
        self.recorder.failure().or_else(|| {
            let error = self.host.failure().or_else(|| self.device.as_ref()?.failure())?;
            self.world.logbook.overhear(&self.recorder, &error);
            self.recorder.failure()
        })
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        if self.owner.is_inherited() {
            // The threads, connections and shared memory behind these are the parent's.
            return std::mem::forget((self.host.clone(), self.device.take(), self.world.clone()));
        }
        self.failure();
        self.world.logbook.retire(&self.recorder);
        if let Some(device) = self.device.take() {
            device.close(self.world.options.timeout);
        }
    }
}
