//! Calls that run while the caller computes.
//!
//! There is no handle that borrows a buffer and waits in `Drop`: `mem::forget` would turn it into
//! a use after free. Either a scope outlives the call, or the call owns its buffer.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use super::Group;
use crate::backend::Op;
use crate::{Call, Error, ErrorKind, Result, lock};

#[derive(Debug, Default)]
struct Completion {
    outcome: Mutex<Option<Result<()>>>,
    done: Condvar,
}

impl Completion {
    fn finish(&self, outcome: Result<()>) {
        *lock(&self.outcome) = Some(outcome);
        self.done.notify_all();
    }

    fn is_done(&self) -> bool {
        lock(&self.outcome).is_some()
    }

    /// The call has a deadline, so this wait has one too.
    fn wait(&self) -> Result<()> {
        let outcome = self.done.wait_while(lock(&self.outcome), |outcome| outcome.is_none());
        outcome.unwrap_or_else(PoisonError::into_inner).clone().unwrap_or(Ok(()))
    }
}

/// A call started in a [`Scope`].
#[derive(Debug)]
pub struct Work(Arc<Completion>);

impl Work {
    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_done(&self) -> bool {
        self.0.is_done()
    }

    /// Waits for the call to end.
    pub fn wait(self) -> Result<()> {
        self.0.wait()
    }
}

/// Where calls on borrowed buffers run in the background. See [`Group::scope`].
#[derive(Debug)]
pub struct Scope<'scope, 'env: 'scope> {
    group: &'env Group,
    started: Mutex<Vec<Arc<Completion>>>,
    invariant: PhantomData<(&'scope mut &'scope (), &'env mut &'env ())>,
}

impl<'scope> Scope<'scope, '_> {
    /// Starts `call`. Its arguments are checked now.
    #[track_caller]
    pub fn start(&'scope self, call: Call<'scope>) -> Result<Work> {
        self.start_batch([call])
    }

    /// Starts `calls` as one [batch](Group::batch).
    #[track_caller]
    pub fn start_batch(
        &'scope self,
        calls: impl IntoIterator<Item = Call<'scope>>,
    ) -> Result<Work> {
        let calls = calls.into_iter().collect();
        let mut started = lock(&self.started);
        started.retain(|earlier| *lock(&earlier.outcome) != Some(Ok(())));
        // SAFETY: the buffers are borrowed for `'scope`, and `Group::scope` waits for all of
        // `started` before that ends.
        let completion = unsafe { self.group.launch(calls, ())? };
        started.push(Arc::clone(&completion));
        Ok(Work(completion))
    }
}

/// A call that owns its buffers, from [`Group::start`]. If this is dropped, the call still runs.
#[derive(Debug)]
#[must_use = "wait for the call, to get its buffers and its error"]
pub struct Pending<B> {
    completion: Arc<Completion>,
    buffers: Arc<Mutex<Option<B>>>,
}

impl<B> Pending<B> {
    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_done(&self) -> bool {
        self.completion.is_done()
    }

    /// Waits for the call to end, and gives the buffers back.
    pub fn wait(self) -> Result<B> {
        self.completion.wait()?;
        Ok(lock(&self.buffers).take().expect("only `wait` takes the buffers"))
    }
}

impl Group {
    /// Runs `body`, which can start calls on borrowed buffers, and then waits for all of them.
    ///
    /// The calls advance on another thread. Collectives run in the order they were started,
    /// before any later blocking one; so do sends, or receives, with the same peer and tag. The
    /// result is `body`'s error, else that of the first call that failed. If `body` fails or
    /// panics with calls pending, the group is aborted, since they might wait for what it left undone.
    pub fn scope<'env, T>(
        &'env self,
        body: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> Result<T>,
    ) -> Result<T> {
        let scope = Scope { group: self, started: Mutex::default(), invariant: PhantomData };
        let result = catch_unwind(AssertUnwindSafe(|| body(&scope)));
        let started = std::mem::take(&mut *lock(&scope.started));
        if !matches!(result, Ok(Ok(_))) && !started.iter().all(|call| call.is_done()) {
            self.abort("it failed with calls pending");
        }
        let outcomes: Vec<_> = started.iter().map(|call| call.wait()).collect();
        let value = result.unwrap_or_else(|panic| resume_unwind(panic))?;
        outcomes.into_iter().collect::<Result<()>>().map(|()| value)
    }

    /// Starts the call that `make` builds on `buffers`, which it owns until it is waited for.
    ///
    /// Calls are ordered as in [`scope`](Self::scope).
    #[track_caller]
    pub fn start<B: Send + 'static>(
        &self,
        buffers: B,
        make: impl for<'a> FnOnce(&'a mut B) -> Call<'a>,
    ) -> Result<Pending<B>> {
        self.start_batch(buffers, |buffers| vec![make(buffers)])
    }

    /// Like [`start`](Self::start), for a [batch](Self::batch).
    #[track_caller]
    pub fn start_batch<B: Send + 'static>(
        &self,
        buffers: B,
        make: impl for<'a> FnOnce(&'a mut B) -> Vec<Call<'a>>,
    ) -> Result<Pending<B>> {
        let buffers = Arc::new(Mutex::new(Some(buffers)));
        let mut guard = lock(&buffers);
        let calls = make(guard.as_mut().expect("just stored"));
        // SAFETY: the calls borrow from the heap value that the job keeps alive, and `Pending`
        // touches it only after the completion.
        let completion = unsafe { self.launch(calls, Arc::clone(&buffers))? };
        drop(guard);
        Ok(Pending { completion, buffers })
    }

    /// # Safety
    /// What `calls` borrow must stay valid and unused until the completion, or for as long as
    /// `owner` lives.
    #[track_caller]
    unsafe fn launch(
        &self,
        calls: Vec<Call<'_>>,
        owner: impl Send + 'static,
    ) -> Result<Arc<Completion>> {
        let ops = Call::ops(&calls);
        self.engine.check(ops)?;
        let completion = Arc::new(Completion::default());
        if ops.is_empty() {
            completion.finish(Ok(()));
            return Ok(completion);
        }
        // SAFETY: only the lifetime changes, and the caller keeps the borrows alive.
        let owned = unsafe { std::mem::transmute::<Vec<Op<'_>>, Vec<Op<'static>>>(ops.to_vec()) };
        let (engine, caller, done) = (self.engine.clone(), self.caller(), completion.clone());
        let job = move || -> Box<dyn FnOnce()> {
            // SAFETY: the ops were checked, and the caller keeps their buffers alive.
            let run = AssertUnwindSafe(|| unsafe { engine.execute(&owned, caller) });
            let outcome = catch_unwind(run).unwrap_or_else(|_| {
                Err(engine.poison(Error::new(ErrorKind::Backend, "the backend panicked")))
            });
            // Let go first: once the caller's wait returns, dropping its group must close it.
            drop(engine);
            Box::new(move || {
                done.finish(outcome);
                drop(owner);
            })
        };
        self.engine.order.start(ops, Box::new(job))?;
        Ok(completion)
    }
}
