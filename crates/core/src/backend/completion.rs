//! How the end of a started call gets from the backend to whoever waits for it.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::atomic::{AtomicU8, AtomicU64};
use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::{fmt, mem};

use super::Op;
use crate::flight::{Recorder, Waiting};
use crate::fork::lock;
use crate::group::Transposition;
use crate::{Error, ErrorKind, OpKind, Result};

/// Runs others' code where a panic must not unwind, and returns `None` if it panics.
pub fn contain<T>(code: impl FnOnce() -> T) -> Option<T> {
    // Dropping the payload could panic again.
    catch_unwind(AssertUnwindSafe(code)).map_err(mem::forget).ok()
}

/// How a started call ended.
#[derive(Clone, Debug, Default)]
pub(crate) enum Outcome {
    #[default]
    Done,
    Cancelled,
    Failed(Error),
}

#[derive(Default)]
struct State {
    outcome: Outcome,
    wakers: Vec<Waker>,
    /// What the call needs until it ends, once its handle has been dropped.
    orphan: Option<Box<dyn Send>>,
    transpositions: Vec<Transposition>,
    waiting: Option<Waiting>,
}

/// The bits of a request's flags. Most calls end with no more than setting the first.
const DONE: u8 = 1;
/// The state is in use, and then the lock orders the call's end with what else it guards.
const HAS_STATE: u8 = 2;

/// A call that the backend itself has started.
pub(crate) struct Posted {
    /// What the backend calls it.
    pub(crate) id: AtomicU64,
    pub(crate) kind: OpKind,
    pub(crate) sequence: u64,
    pub(crate) recorder: Arc<Recorder>,
    pub(crate) entries: Range<u64>,
}

/// The waiting end of a [`Completion`].
pub(crate) struct Request {
    flags: AtomicU8,
    pub(crate) has_receives: bool,
    pub(crate) posted: Option<Posted>,
    state: Mutex<Option<Box<State>>>,
}

impl Request {
    #[inline]
    pub(crate) fn is_done(&self) -> bool {
        self.flags.load(Acquire) & DONE != 0
    }

    /// Whether the call has ended, and has not failed.
    #[inline]
    pub(crate) fn is_well_done(&self) -> bool {
        self.is_done() && !matches!(self.outcome(), Outcome::Failed(_))
    }

    /// Changes the state, unless the call has ended.
    fn before_end(&self, change: impl FnOnce(&mut State)) {
        let mut state = lock(&self.state);
        if self.flags.fetch_or(HAS_STATE, AcqRel) & DONE == 0 {
            change(state.get_or_insert_default());
        }
    }

    /// Meaningful once the call is done.
    #[inline]
    pub(crate) fn outcome(&self) -> Outcome {
        match self.flags.load(Acquire) {
            DONE => Outcome::Done,
            _ => lock(&self.state).as_ref().map_or(Outcome::Done, |state| state.outcome.clone()),
        }
    }

    /// Wakes `waker` when the call ends, and says whether it has ended already.
    pub(crate) fn is_done_or_wake(&self, waker: &Waker) -> bool {
        self.before_end(|State { wakers, .. }| {
            if !wakers.iter().any(|known| known.will_wake(waker)) {
                wakers.push(waker.clone());
            }
        });
        self.is_done()
    }

    /// Shows the rank as waiting for the group of `recorder`, until the call has ended.
    pub(crate) fn show_waiting(&self, recorder: &Arc<Recorder>) {
        self.before_end(|state| _ = state.waiting.get_or_insert_with(|| recorder.waiting()));
    }

    /// Drops `orphan` once the call has ended.
    pub(crate) fn keep_until_done(&self, orphan: Box<dyn Send>) {
        self.before_end(|state| state.orphan = Some(orphan));
    }

    #[inline]
    fn record_end(&self, error: Option<&Error>) {
        self.posted.iter().for_each(|it| it.recorder.ring.end(it.entries.clone(), error));
    }

    /// Ends a call whose state is in use.
    #[inline(never)]
    fn end_with_state(&self) {
        let mut guard = lock(&self.state);
        let State { outcome, wakers, orphan, transpositions, waiting } =
            &mut **guard.get_or_insert_default();
        match outcome {
            Outcome::Done => transpositions.drain(..).for_each(Transposition::apply),
            Outcome::Cancelled | Outcome::Failed(_) => transpositions.clear(),
        }
        *waiting = None;
        let (wakers, orphan) = (mem::take(wakers), orphan.take());
        self.flags.fetch_or(DONE, AcqRel);
        drop(guard);
        // This is the user's code, on a thread that other calls depend on.
        wakers.into_iter().for_each(|waker| _ = contain(|| waker.wake()));
        contain(|| drop(orphan));
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").field("done", &self.is_done()).finish()
    }
}

/// A backend's means to end a started call.
///
/// Ending it wakes tasks, so hold no lock meanwhile. Dropping it
/// fails the call.
pub struct Completion {
    request: Arc<Request>,
    has_outcome: bool,
}

impl Completion {
    #[inline(always)]
    pub(crate) fn new(ops: &[Op<'_>], posted: Option<Posted>) -> (Self, Arc<Request>) {
        let (flags, state) = Default::default();
        let has_receives = ops.iter().any(|op| op.kind == OpKind::Recv);
        let request = Arc::new(Request { flags, has_receives, posted, state });
        (Self { request: request.clone(), has_outcome: false }, request)
    }

    /// Has these applied if the call succeeds.
    pub(crate) fn then_apply(&self, transpositions: Vec<Transposition>) {
        self.request.before_end(|state| state.transpositions = transpositions);
    }

    /// Ends the call.
    #[inline]
    pub fn finish(mut self, outcome: Result<()>) {
        self.note(outcome);
    }

    /// Ends a call some of whose receives were withdrawn.
    pub fn cancel(mut self) {
        self.has_outcome = true;
        self.request.before_end(|state| state.outcome = Outcome::Cancelled);
    }

    /// Notes how a part of the call ended. The first error counts.
    #[inline]
    pub(crate) fn note(&mut self, outcome: Result<()>) {
        self.has_outcome = true;
        outcome.unwrap_or_else(|error| self.fail(error));
    }

    #[cold]
    fn fail(&self, error: Error) {
        self.request.before_end(|state| {
            if !matches!(state.outcome, Outcome::Failed(_)) {
                state.outcome = Outcome::Failed(error);
            }
        });
    }
}

impl Drop for Completion {
    #[inline]
    fn drop(&mut self) {
        if !self.has_outcome {
            self.fail(Error::new(ErrorKind::Backend, "the backend gave the call up"));
        }
        let request = &*self.request;
        match request.flags.load(Acquire) {
            0 => request.record_end(None),
            _ => match request.outcome() {
                Outcome::Failed(error) => request.record_end(Some(&error)),
                _ => request.record_end(None),
            },
        }
        if request.flags.compare_exchange(0, DONE, AcqRel, Acquire).is_err() {
            request.end_with_state();
        }
    }
}

impl fmt::Debug for Completion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Completion").finish_non_exhaustive()
    }
}
