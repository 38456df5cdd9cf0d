//! A group's collectives, one after the other.
//!
//! Each is an `async fn` over a [`Waiter`]. A blocking call polls it once, on its own stack, and
//! that waiter never returns `Pending`. A started call boxes it, for whoever advances the endpoint.
#![allow(unsafe_code)]

mod queue;
mod runner;
mod waiter;

use std::cell::UnsafeCell;
use std::pin::pin;
use std::task::{Context, Waker};
use std::time::Duration;

use dist_core::backend::{Op, Signature};
use dist_core::{ReduceOp, Result};
use queue::Queue;
pub(crate) use runner::Runner;
pub(crate) use waiter::Waiter;

use crate::group::Group;
use crate::reduce::Reducer;
use crate::shm::Board;
use crate::wait::Stop;

pub(crate) enum Algorithm {
    /// All ranks are on one host.
    Board(Board),
    Scheduled(Box<Runner>),
}

#[derive(Default)]
pub(crate) struct Collectives {
    /// For the first in the queue or, while that is empty, for the caller of a blocking one.
    algorithm: UnsafeCell<Option<Algorithm>>,
    queue: Queue,
}

// SAFETY: the queue's lock, or else the callers' promise to make one collective at a time, gives
// the cells here one user.
unsafe impl Sync for Collectives {}

/// Runs `future`, whose waiter blocks.
#[inline(always)]
pub(crate) fn block_on<T>(future: impl Future<Output = T>) -> T {
    match pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
        std::task::Poll::Ready(outcome) => outcome,
        std::task::Poll::Pending => unreachable!("a blocking waiter is never pending"),
    }
}

impl Group {
    pub(crate) fn has_started_collectives(&self) -> bool {
        !self.collectives.queue.is_empty()
    }

    /// # Safety
    /// No collective is pending or running, until the reference is dropped.
    #[allow(clippy::mut_from_ref)]
    pub(crate) unsafe fn algorithm(&self) -> &mut Option<Algorithm> {
        // SAFETY: the caller's promise.
        unsafe { &mut *self.collectives.algorithm.get() }
    }

    /// # Safety
    /// As for [`Communicator::run`](dist_core::Communicator::run), and `ops` are collectives.
    #[inline]
    pub(crate) unsafe fn run_collectives(
        &self,
        ops: &[Op<'_>],
        sequence: u64,
        timeout: Duration,
    ) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe {
            let tried = match ops {
                [op] => self.try_run(op, sequence, timeout, &|| ()),
                _ => None,
            };
            tried.unwrap_or_else(|| self.block_in_turn(ops, sequence, timeout))
        }
    }

    /// Runs the usual call as straight-line code. `None` if `op` needs more. A second copy of
    /// this would keep what it calls from being inlined.
    ///
    /// # Safety
    /// As for [`Progress::try_run`](dist_core::backend::Progress::try_run).
    #[inline(never)]
    pub(crate) unsafe fn try_run(
        &self,
        op: &Op<'_>,
        sequence: u64,
        timeout: Duration,
        note: &dyn Fn(),
    ) -> Option<Result<()>> {
        if !self.collectives.queue.is_empty() || self.failure().is_some() {
            return None;
        }
        // SAFETY: the queue is empty, and the caller keeps other threads from adding to it.
        let Some(Algorithm::Board(board)) = (unsafe { self.algorithm() }) else { return None };
        let (call, mut waiter) = (Signature::of(op, sequence), Waiter::blocking(self, timeout));
        waiter.note = note;
        let mut running = board.prepare(op, call, self.reducer(op), &mut waiter);
        if running.needs_agreement() || op.is_refusal_notice() {
            return None;
        }
        self.begin(call);
        // SAFETY: the caller's promise is passed on.
        Some(unsafe { running.run_blocking() }.map(|()| self.complete(sequence)).map_err(|stop| {
            note();
            self.fail(stop, timeout)
        }))
    }

    /// # Safety
    /// As for [`run_collectives`](Self::run_collectives).
    #[inline(never)]
    unsafe fn block_in_turn(&self, ops: &[Op<'_>], first: u64, timeout: Duration) -> Result<()> {
        let mut waiter = Waiter::blocking(self, timeout);
        if !self.collectives.queue.is_empty() {
            waiter.await_turn().map_err(|stop| self.fail(stop, timeout))?;
        }
        if let Some(failure) = self.failure() {
            return Err(failure);
        }
        // SAFETY: the queue is empty, and the caller keeps other threads from adding to it.
        let outcome = block_on(unsafe { self.run_in_turn(ops, first, &mut waiter) });
        outcome.map_err(|stop| self.fail(stop, timeout))
    }

    #[inline(always)]
    fn reducer(&self, op: &Op<'_>) -> Reducer {
        Reducer {
            vectors: self.endpoint.vectors,
            dtype: op.input.dtype,
            op: op.reduce.unwrap_or(ReduceOp::Sum),
            ranks: self.members.size(),
        }
    }

    /// # Safety
    /// `ops` have passed the group's checks, their buffers are valid, and it is their turn.
    #[inline(always)]
    async unsafe fn run_in_turn(
        &self,
        ops: &[Op<'_>],
        first: u64,
        waiter: &mut Waiter<'_>,
    ) -> Result<(), Stop> {
        // SAFETY: it is this call's turn.
        let algorithm = unsafe { self.algorithm() }.as_mut().expect("the group has formed");
        for (op, sequence) in ops.iter().zip(first..) {
            let (call, reducer) = (Signature::of(op, sequence), self.reducer(op));
            self.begin(call);
            if op.is_refusal_notice() {
                // Its first step is all that the others need of this rank.
                self.complete(sequence);
            }
            // SAFETY: the caller's promise is passed on.
            unsafe {
                match algorithm {
                    Algorithm::Board(board) => {
                        board.prepare(op, call, reducer, waiter).run().await?
                    }
                    Algorithm::Scheduled(it) => it.run(op, call, reducer, waiter).await?,
                }
            }
            self.complete(sequence);
        }
        Ok(())
    }
}
