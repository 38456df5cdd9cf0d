//! The result of a call that is under way.

use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

use dist_core::Result;
use dist_core::fork::Owner;
use dist_net::Deadline;
use serde::de::DeserializeOwned;

use crate::roster::MemberInfo;
use crate::spin::Spinner;
use crate::{invalid, lock};
use dist_core::codec::Payload;

/// What a call's [`Reply`] shares with the connection that will fill it.
#[derive(Debug)]
pub(crate) struct Slot {
    pub(crate) method: Cow<'static, str>,
    callee: Arc<MemberInfo>,
    spinner: Arc<Spinner>,
    done: AtomicBool,
    state: Mutex<(Option<Result<Payload>>, Option<Waker>)>,
}

impl Slot {
    pub(crate) fn new(
        method: Cow<'static, str>,
        callee: Arc<MemberInfo>,
        spinner: Arc<Spinner>,
    ) -> Self {
        Self { method, callee, spinner, done: AtomicBool::new(false), state: Mutex::default() }
    }

    pub(crate) fn fill(&self, result: Result<Payload>) {
        let waker = {
            let (stored, waker) = &mut *lock(&self.state);
            *stored = Some(result);
            self.done.store(true, Ordering::Release);
            waker.take()
        };
        waker.into_iter().for_each(Waker::wake);
    }

    fn is_done_or_wakes(&self, waker: &Waker) -> bool {
        let mut state = lock(&self.state);
        let done = self.done.load(Ordering::Acquire);
        state.1 = (!done).then(|| waker.clone());
        done
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// A call that is under way. [`wait`](Self::wait) for it, or `.await` it under any executor.
///
/// It always ends by the call's deadline. Dropping it discards the result; the call still runs,
/// unless its deadline passes or this process leaves before the callee has begun it.
#[must_use = "the call goes on, but its error would go unseen"]
pub struct Reply<R> {
    owner: Owner,
    slot: Arc<Slot>,
    result: PhantomData<fn() -> R>,
}

impl<R: DeserializeOwned> Reply<R> {
    pub(crate) fn new(slot: Arc<Slot>) -> Self {
        Self { owner: Owner::current(), slot, result: PhantomData }
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_done(&self) -> bool {
        self.slot.done.load(Ordering::Acquire) || self.owner.is_inherited()
    }

    /// Blocks until the call has ended, and returns its result.
    pub fn wait(self) -> Result<R> {
        self.ends_within(Duration::MAX);
        self.take()
    }

    pub(crate) fn ends_within(&self, time: Duration) -> bool {
        if self.slot.spinner.spin(|| self.is_done()) {
            return true;
        }
        let (deadline, waker) = (Deadline::after(time), Arc::new(Unpark(thread::current())).into());
        while !self.slot.is_done_or_wakes(&waker) && !deadline.is_over() {
            thread::park_timeout(deadline.left());
        }
        self.is_done()
    }

    pub(crate) fn poll_done(&self, context: &Context<'_>) -> Poll<()> {
        if self.is_done() || self.slot.is_done_or_wakes(context.waker()) {
            Poll::Ready(())
        } else {
            Poll::Pending
        }
    }

    fn take(&self) -> Result<R> {
        self.owner.check()?;
        let Slot { method, callee, state, .. } = &*self.slot;
        let result = lock(state).0.take();
        let payload = result.unwrap_or_else(|| Err(invalid("the reply was taken already")))?;
        let result = payload.decode(|| format!("the result of {method} on {}", callee.member));
        result.map_err(|error| error.with_peer(callee.member.global_rank))
    }
}

impl<R: DeserializeOwned> Future for Reply<R> {
    type Output = Result<R>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<R>> {
        self.poll_done(context).map(|()| self.take())
    }
}

impl<R> fmt::Debug for Reply<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Reply({} on {})", self.slot.method, self.slot.callee.member)
    }
}
