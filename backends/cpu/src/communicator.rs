//! One rank's end of a group: hands each op to its engine, and turns a stop into an error.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::time::Duration;

use dist_core::backend::{Communicator, Context, Op, RawBuf, SharedMemory, Signature};
use dist_core::{DType, Error, OpKind, ReduceOp, Result};

use crate::control::{Control, Membership};
use crate::net::{Mailroom, Runner};
use crate::reduce::{Reducer, Vectors};
use crate::shm::{Board, Handoff};
use crate::wait::{Pace, Stop, Waiter};

#[derive(Debug)]
pub(crate) enum Collectives {
    /// All ranks are on one host.
    Board(Board, Handoff),
    Scheduled(Runner),
}

#[derive(Debug)]
pub(crate) struct CpuCommunicator {
    /// First, so that the goodbye is said, and the monitor gone, before any data socket closes.
    membership: Membership,
    pace: Pace,
    vectors: Vectors,
    collectives: UnsafeCell<Collectives>,
    mailroom: Mailroom,
}

// SAFETY: only collectives reach into the cell, and callers promise to run one at a time.
unsafe impl Sync for CpuCommunicator {}

impl CpuCommunicator {
    pub(crate) fn new(
        membership: Membership,
        pace: Pace,
        collectives: Collectives,
        mailroom: Mailroom,
    ) -> Self {
        let collectives = UnsafeCell::new(collectives);
        Self { membership, pace, vectors: Vectors::best(), collectives, mailroom }
    }

    #[inline]
    fn control(&self) -> &Control {
        &self.membership.control
    }

    #[cold]
    fn fail(&self, stop: Stop, op: &Op<'_>, call: Signature, timeout: Duration) -> Error {
        let control = self.control();
        control.fail(match stop {
            Stop::Failed(error) => error,
            Stop::Differs(other) => control.explain_mismatch(call, *other),
            Stop::TimedOut if op.kind.is_collective() => control.explain_timeout(call, timeout),
            Stop::TimedOut => control.explain_silence(op, timeout),
        })
    }
}

// SAFETY: buffers are touched only by the calling thread, during the call, and within the op's
// lengths. Peers write a shared one only during the call: a failed call takes its pages away.
unsafe impl Communicator for CpuCommunicator {
    unsafe fn run(&self, ops: &[Op<'_>], Context { sequence, timeout, .. }: Context) -> Result<()> {
        let control = self.control();
        if let Some(failure) = control.failure() {
            return Err(failure);
        }
        let waiter = &mut Waiter::new(control, &self.pace, timeout);
        if !ops[0].kind.is_collective() {
            // SAFETY: the caller's promise is passed on.
            return unsafe { self.mailroom.run(ops, waiter) }.map_err(|(stop, index)| {
                self.fail(stop, &ops[index], Signature::of(&ops[index], 0), timeout)
            });
        }
        // SAFETY: no other thread is running a collective.
        let collectives = unsafe { &mut *self.collectives.get() };
        for (op, sequence) in ops.iter().zip(sequence..) {
            let call = Signature::of(op, sequence);
            let reducer = Reducer {
                vectors: self.vectors,
                dtype: op.input.dtype,
                op: op.reduce.unwrap_or(ReduceOp::Sum),
                ranks: control.size(),
            };
            control.begin(call);
            // SAFETY: the caller's promise is passed on.
            let outcome = unsafe {
                match collectives {
                    Collectives::Board(board, _) => board.run(op, call, reducer, waiter),
                    Collectives::Scheduled(runner) => runner.run(op, call, reducer, waiter),
                }
            };
            outcome.map_err(|stop| self.fail(stop, op, call, timeout))?;
            control.complete(call);
        }
        Ok(())
    }

    fn abort(&self, cause: &Error) {
        self.control().fail(cause.clone());
    }

    fn failure(&self) -> Option<Error> {
        self.control().failure().or_else(|| self.control().missed_on_device())
    }

    fn departure(&self, rank: usize) -> Option<Error> {
        self.control().look_for(rank)
    }

    fn waited(&self) -> Duration {
        self.pace.waited()
    }

    unsafe fn alloc_shared(
        &self,
        bytes: usize,
        context: Context,
    ) -> Result<Option<Box<dyn SharedMemory>>> {
        let control = self.control();
        // SAFETY: no other thread is running a collective.
        let memory = match unsafe { &mut *self.collectives.get() } {
            Collectives::Board(board, handoff) => {
                let map = handoff.map(board.region_bytes(bytes), control, context.timeout);
                Some(board.adopt_region(map.map_err(|error| control.fail(error))?, bytes))
            }
            Collectives::Scheduled(_) => None,
        };
        // All ranks get their buffer or none does, and the sequence number is used up.
        let nothing = RawBuf::host(std::ptr::dangling_mut(), 0, DType::Bytes);
        // SAFETY: a barrier has no buffers, and the borrow above has ended.
        unsafe { self.run(&[Op::new(OpKind::Barrier, nothing, nothing)], context)? };
        Ok(memory)
    }
}
