//! Started calls on borrowed buffers.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use smallvec::SmallVec;

use super::Group;
use super::work::Work;
use crate::backend::{Op, Request};
use crate::fork::lock;
use crate::{Call, Error, Result};

/// Where calls on borrowed buffers run in the background. See [`Group::scope`].
#[derive(Debug)]
pub struct Scope<'scope, 'env: 'scope> {
    group: &'env Group,
    /// The calls that may not have ended well yet.
    started: Mutex<SmallVec<[Arc<Request>; 2]>>,
    invariant: PhantomData<(&'scope mut &'scope (), &'env mut &'env ())>,
}

impl<'scope> Scope<'scope, '_> {
    /// Starts `call`. Its arguments are checked now.
    #[inline(always)]
    #[track_caller]
    pub fn start(&'scope self, call: Call<'scope>) -> Result<Work> {
        self.start_ops(Call::ops(&mut [call], self.group))
    }

    /// Starts the call that `make` builds on `buffers`, which can be used again within the scope
    /// once the call has been [waited for](Loan::wait).
    #[track_caller]
    pub fn lend<B: ?Sized>(
        &'scope self,
        buffers: &'scope mut B,
        make: impl for<'a> FnOnce(&'a mut B) -> Call<'a>,
    ) -> Result<Loan<'scope, B>> {
        let mut buffers = NonNull::from(buffers);
        // SAFETY: `make` can keep the reference nowhere but in the call, and the loan gives out no
        // other until that has ended.
        let work = self.start(make(unsafe { buffers.as_mut() }))?;
        Ok(Loan { work, buffers, borrow: PhantomData })
    }

    /// Starts `calls` as one [batch](Group::batch).
    #[track_caller]
    pub fn start_batch(
        &'scope self,
        calls: impl IntoIterator<Item = Call<'scope>>,
    ) -> Result<Work> {
        self.start_ops(Call::ops(&mut Vec::from_iter(calls), self.group))
    }

    #[inline(always)]
    #[track_caller]
    fn start_ops(&self, ops: &[Op<'scope>]) -> Result<Work> {
        // SAFETY: the buffers are borrowed for `'scope`, and `Group::scope` waits for all of
        // `started` before that ends.
        let work = unsafe { self.group.engine.start(ops, self.group.caller())? };
        let Some(request) = work.request.clone() else { return Ok(work) };
        let mut started = lock(&self.started);
        if started.len() == started.capacity() {
            started.retain(|request| !request.is_well_done());
            let kept = started.len();
            started.reserve(kept);
        }
        started.push(request);
        Ok(work)
    }

    fn unsettled(&self) -> Vec<Work> {
        let work = |it: &Arc<Request>| Work {
            request: Some(it.clone()),
            engine: self.group.engine.clone(),
        };
        lock(&self.started).iter().filter(|request| !request.is_well_done()).map(work).collect()
    }
}

/// A call from [`Scope::lend`], and the buffers that it uses. If it is dropped the call goes on.
#[derive(Debug)]
pub struct Loan<'scope, B: ?Sized> {
    work: Work,
    buffers: NonNull<B>,
    borrow: PhantomData<&'scope mut B>,
}

// SAFETY: it stands for an exclusive reference.
unsafe impl<B: ?Sized + Send> Send for Loan<'_, B> {}
// SAFETY: a shared reference gives no access to the buffers.
unsafe impl<B: ?Sized> Sync for Loan<'_, B> {}

impl<'scope, B: ?Sized> Loan<'scope, B> {
    /// Waits for the call to end, and gives the buffers back if it succeeded.
    pub fn wait(mut self) -> Result<&'scope mut B> {
        self.work.wait()?;
        // SAFETY: the call has ended, and it held the only other reference.
        Ok(unsafe { self.buffers.as_mut() })
    }
}

impl<B: ?Sized> AsRef<Work> for Loan<'_, B> {
    fn as_ref(&self) -> &Work {
        &self.work
    }
}

/// Waits for the calls when dropped, so that no panic can end their borrows early.
struct WaitForAll<'a, 'scope, 'env>(&'a Scope<'scope, 'env>);

impl Drop for WaitForAll<'_, '_, '_> {
    fn drop(&mut self) {
        self.0.unsettled().iter().for_each(|work| _ = work.wait_timeout(Duration::MAX));
    }
}

/// Aborts the group when dropped, if calls are pending.
struct AbortIfPending<'a, 'scope, 'env>(&'a Scope<'scope, 'env>);

impl Drop for AbortIfPending<'_, '_, '_> {
    fn drop(&mut self) {
        if !self.0.unsettled().iter().all(Work::has_ended) {
            // A second panic, from a tracing subscriber, would end the process.
            crate::backend::contain(|| self.0.group.abort("it failed with calls pending"));
        }
    }
}

impl Group {
    /// Runs `body`, which can start calls on borrowed buffers, and then waits for all of them.
    ///
    /// The calls advance while `body` computes. Collectives run in the order they were started,
    /// before any later blocking one; so do sends, or receives, with the same peer and tag. The
    /// result is `body`'s error, else that of the first call that failed. If `body` fails or
    /// panics with calls pending, the group is aborted, since they might wait for what it left undone.
    pub fn scope<'env, T>(
        &'env self,
        body: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> Result<T>,
    ) -> Result<T> {
        self.try_scope(body)
    }

    /// [`scope`](Self::scope), for a `body` with an error type of its own.
    pub fn try_scope<'env, T, E: From<Error>>(
        &'env self,
        body: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> Result<T, E>,
    ) -> Result<T, E> {
        let scope = Scope { group: self, started: Mutex::default(), invariant: PhantomData };
        let wait = WaitForAll(&scope);
        let abort = AbortIfPending(&scope);
        let value = body(&scope)?;
        std::mem::forget(abort);
        if lock(&scope.started).iter().all(|request| request.is_well_done()) {
            std::mem::forget(wait);
            return Ok(value);
        }
        drop(wait);
        scope.unsettled().iter().try_for_each(|work| work.outcome().map(drop))?;
        Ok(value)
    }
}
