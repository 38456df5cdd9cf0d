//! Starting a call: in the backend if that can, and otherwise on a thread.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::engine::{Caller, Engine};
use super::rows::{Transposition, has_rows};
use super::sequence::Refused;
use super::work::Work;
use crate::backend::{Completion, Context, Op, Posted, Progress, Request, contain};
use crate::flight::Origin;
use crate::{Device, Error, ErrorKind, OpKind, Result};

impl Engine {
    /// # Safety
    /// What `ops` point to must stay valid and unused until the work is done.
    #[inline(always)]
    pub(super) unsafe fn start(self: &Arc<Self>, ops: &[Op<'_>], caller: Caller) -> Result<Work> {
        self.check(ops, caller.site)?;
        let is_receive = |op: &Op<'_>| (op.kind, op.input.device) == (OpKind::Recv, Device::Host);
        // SAFETY: the caller's promise is passed on.
        let request = unsafe {
            match ops {
                [op] if self.try_send(op, caller.site) => None,
                _ => Some(match self.host.progress() {
                    Some(it) if matches!(ops, [op] if is_receive(op)) => self.post(it, ops, caller),
                    _ => self.start_any(ops, caller)?,
                }),
            }
        };
        Ok(Work { request, engine: self.clone() })
    }

    /// # Safety
    /// As for [`start`](Self::start), and `ops` have been checked.
    unsafe fn start_any(self: &Arc<Self>, ops: &[Op<'_>], caller: Caller) -> Result<Arc<Request>> {
        // Work on a device is only enqueued, which must happen in the order of the program.
        if ops.first().is_none_or(|op| op.input.device != Device::Host) || self.size() == 1 {
            let (completion, request) = Completion::new(ops, None);
            // SAFETY: the caller's promise is passed on.
            completion.finish(unsafe { self.run(ops, caller) });
            return Ok(request);
        }
        let (inside, refused) = self.admit(&ops[0], caller.site)?;
        if let Some(progress) = self.host.progress() {
            let earlier = inside.as_ref().map(|_| self.calls.host_refusals.take());
            let refused = earlier.unwrap_or_default().then(refused);
            if !refused.is_empty() {
                self.start_marker(refused.marker(), caller);
            }
            // SAFETY: the caller's promise is passed on.
            return Ok(unsafe { self.post(progress, ops, caller) });
        }
        let (completion, request) = Completion::new(ops, None);
        // SAFETY: the caller's promise is passed on.
        unsafe { self.queue(ops, refused, caller, completion) }.map_err(|error| {
            self.calls.refusals.add(refused);
            drop(inside);
            self.refuse(ops, ops[0].kind, caller.site, error)
        })?;
        Ok(request)
    }

    /// Like [`run`](Self::run). Behind started calls, each part of a batch takes its own turn.
    ///
    /// # Safety
    /// As for `run`.
    pub(super) unsafe fn run_batch(self: &Arc<Self>, ops: &[Op<'_>], caller: Caller) -> Result<()> {
        let has_messages = ops.first().is_some_and(|op| !op.kind.is_collective());
        // SAFETY: the caller's promise is passed on, and the wait returns once the work is done.
        unsafe {
            match has_messages && self.calls.lanes.is_busy() {
                true => self.start(ops, caller)?.wait(),
                false => self.run(ops, caller),
            }
        }
    }

    /// Starts `marker` if the backend can. The calls behind it meet its failure.
    pub(super) fn start_marker(&self, marker: Op<'_>, caller: Caller) {
        if let Some(progress) = self.host.progress() {
            // SAFETY: a marker has no buffers.
            unsafe { self.post(progress, &[marker], caller) };
        }
    }

    /// # Safety
    /// As for [`start`](Self::start), and a collective has been admitted.
    #[inline(always)]
    unsafe fn post(&self, progress: &dyn Progress, ops: &[Op<'_>], caller: Caller) -> Arc<Request> {
        let (kind, mut sequence) = (ops[0].kind, 0);
        if kind.is_collective() {
            sequence = self.calls.on_host.next();
            self.calls.on_host.advance(ops.len());
        }
        let entries = self.recorder.ring.begin(
            ops,
            sequence,
            Origin { in_background: true, ..caller.origin() },
        );
        let posted =
            Posted { id: 0.into(), kind, sequence, recorder: self.recorder.clone(), entries };
        let (completion, request) = Completion::new(ops, Some(posted));
        let context = Context::new(sequence, caller.timeout);
        // SAFETY: the caller's promise is passed on, and the completion owns any added buffer.
        let id = unsafe {
            if ops.iter().any(has_rows) {
                let (redirected, transpositions) = Transposition::prepare(ops);
                completion.then_apply(transpositions);
                progress.start(&redirected, context, completion)
            } else {
                progress.start(ops, context, completion)
            }
        };
        request.posted.iter().for_each(|posted| posted.id.store(id, Relaxed));
        request
    }

    /// # Safety
    /// As for [`post`](Self::post).
    unsafe fn queue(
        self: &Arc<Self>,
        ops: &[Op<'_>],
        refused: Refused,
        caller: Caller,
        completion: Completion,
    ) -> Result<()> {
        let (engine, caller) = (self.clone(), Caller { in_background: true, ..caller });
        let run = move |ops: &[Op<'_>], time_left| {
            // SAFETY: the ops were checked, and the caller keeps their buffers alive.
            let run = || unsafe { engine.execute_in_turn(ops, refused, caller, time_left) };
            contain(run).unwrap_or_else(|| {
                Err(engine.poison(Error::new(ErrorKind::Backend, "the backend panicked")))
            })
        };
        let overlaps = self.host.overlaps_calls();
        // SAFETY: the caller's promise is passed on.
        unsafe { self.calls.lanes.queue(ops, overlaps, caller.timeout, completion, run) }
    }
}
