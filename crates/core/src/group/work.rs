//! Waiting for a started call: on this thread, in a task, or beside others.

use std::fmt;
use std::future::poll_fn;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::engine::Engine;
use crate::backend::{Outcome, Posted, Progress, Request};
use crate::flight::Waiting;
use crate::{Device, Error, ErrorKind, Result};

/// How long a wait for calls of several worlds advances them itself, before it sleeps.
const SPIN: Duration = Duration::from_micros(50);

/// A started call. It is a future too, under any executor.
pub struct Work {
    /// `None` if the call ended well as it was started.
    pub(super) request: Option<Arc<Request>>,
    pub(super) engine: Arc<Engine>,
}

impl Work {
    #[inline]
    fn is_request_done(&self) -> bool {
        self.request.as_deref().is_none_or(Request::is_done)
    }

    fn is_done_or_wake(&self, waker: &Waker) -> bool {
        self.request.as_ref().is_none_or(|request| request.is_done_or_wake(waker))
    }

    #[inline]
    fn posted(&self) -> Option<&Posted> {
        self.request.as_ref()?.posted.as_ref()
    }

    #[inline]
    fn progress(&self) -> Option<&dyn Progress> {
        self.posted().and_then(|_| self.engine.host.progress())
    }

    #[inline]
    fn set_awaited(&self, is_awaited: bool) {
        self.posted().inspect(|it| it.recorder.ring.set_awaited(it.entries.clone(), is_awaited));
    }

    /// In a forked child there is nothing to wait for.
    #[inline]
    pub(super) fn has_ended(&self) -> bool {
        self.is_request_done() || self.engine.owner.is_inherited()
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_done(&self) -> bool {
        self.wait_timeout(Duration::ZERO)
    }

    /// Waits for the call to end.
    #[inline]
    pub fn wait(self) -> Result<()> {
        self.wait_timeout(Duration::MAX);
        self.result()
    }

    /// Waits up to `timeout`, and says whether the call has ended. If not, it goes on unharmed.
    #[inline]
    pub fn wait_timeout(&self, timeout: Duration) -> bool {
        self.has_ended()
            || match self.progress() {
                Some(progress) if timeout.is_zero() => {
                    progress.wait(&|| self.is_request_done(), timeout)
                }
                Some(progress) => {
                    let _shown = Awaited::new(self);
                    progress.wait(&|| self.is_request_done(), timeout)
                }
                None => wait_any([self], timeout).is_some(),
            }
    }

    /// Ends when the call has. Dropping this future harms nothing.
    pub fn done(&self) -> impl Future<Output = ()> {
        poll_fn(|context| self.poll_done(context))
    }

    /// Withdraws the call's receives that have matched no message yet, and says whether there were
    /// any. The call then ends as [`Aborted`](ErrorKind::Aborted), and the group goes on.
    pub fn cancel(&self) -> Result<bool> {
        if self.has_ended() || !self.request.as_ref().is_some_and(|it| it.has_receives) {
            return Ok(false);
        }
        match self.progress().zip(self.posted()) {
            Some((progress, posted)) => Ok(progress.cancel(posted.id.load(Relaxed))),
            None => Err(self.engine.lacks(Device::Host, "cancel a receive")),
        }
    }

    pub(super) fn poll_done(&self, context: &Context<'_>) -> Poll<()> {
        if self.is_done() || self.is_done_or_wake(context.waker()) {
            return Poll::Ready(());
        }
        match &self.request {
            Some(request) if request.posted.is_none() => {
                request.show_waiting(&self.engine.recorder)
            }
            _ => self.set_awaited(true),
        }
        self.progress().inspect(|progress| progress.hand_over());
        Poll::Pending
    }

    /// How the call ended, which it has; `false` if it was cancelled.
    #[inline]
    pub(super) fn outcome(&self) -> Result<bool> {
        self.engine.owner.check()?;
        match (self.request.as_deref().map_or(Outcome::Done, Request::outcome), self.posted()) {
            (Outcome::Done, _) => Ok(true),
            (Outcome::Cancelled, _) => Ok(false),
            (Outcome::Failed(error), None) => Err(error),
            (Outcome::Failed(error), Some(&Posted { kind, sequence, .. })) => {
                Err(self.engine.failed(kind, sequence, error))
            }
        }
    }

    #[inline]
    pub(super) fn result(&self) -> Result<()> {
        self.outcome()?.then_some(()).ok_or_else(|| {
            Error::new(ErrorKind::Aborted, "the receive was cancelled")
                .with_group(&self.engine.recorder.name)
        })
    }
}

/// Shows in the flight record, while it lives, that a thread waits for a call.
struct Awaited<'a> {
    call: &'a Work,
    /// For a call that runs on a thread, whose entry in the record is not known here.
    _group: Option<Waiting>,
}

impl<'a> Awaited<'a> {
    #[inline]
    fn new(call: &'a Work) -> Self {
        call.set_awaited(true);
        Self { call, _group: call.posted().is_none().then(|| call.engine.recorder.waiting()) }
    }
}

impl Drop for Awaited<'_> {
    /// A call that has failed goes on showing it.
    #[inline]
    fn drop(&mut self) {
        if !self.call.is_request_done() {
            self.call.set_awaited(false);
        }
    }
}

impl Drop for Work {
    #[inline]
    fn drop(&mut self) {
        self.engine.release_handle();
    }
}

impl UnwindSafe for Work {}
impl RefUnwindSafe for Work {}

impl Future for Work {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        self.poll_done(context).map(|()| self.result())
    }
}

impl AsRef<Work> for Work {
    fn as_ref(&self) -> &Work {
        self
    }
}

impl fmt::Debug for Work {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let group = &self.engine.recorder.name;
        f.debug_struct("Work").field("group", group).field("done", &self.has_ended()).finish()
    }
}

/// Waits until one of `calls` has ended, and returns the index of the first that has.
///
/// The calls may be of any groups. `None` means that `timeout` has passed, which harms none of
/// them, or that there are none.
pub fn wait_any<'a, W: AsRef<Work> + ?Sized + 'a>(
    calls: impl IntoIterator<Item = &'a W>,
    timeout: Duration,
) -> Option<usize> {
    let calls: Vec<&Work> = calls.into_iter().map(W::as_ref).collect();
    let first_ended = || calls.iter().position(|call| call.has_ended());
    if calls.is_empty() || first_ended().is_some() {
        return first_ended();
    }
    let mut groups: Vec<_> = calls.iter().filter(|call| call.posted().is_some()).collect();
    // The groups of a world advance together.
    groups.sort_unstable_by_key(|call| Arc::as_ptr(&call.engine.world));
    groups.dedup_by_key(|call| Arc::as_ptr(&call.engine.world));
    let backends = || groups.iter().filter_map(|call| call.progress());
    let started = Instant::now();
    while !groups.is_empty() && first_ended().is_none() {
        backends().for_each(|progress| _ = progress.wait(&|| false, Duration::ZERO));
        if started.elapsed() >= SPIN.min(timeout) {
            break;
        }
    }
    let mut shown = None;
    loop {
        let left = timeout.saturating_sub(started.elapsed());
        if left.is_zero() || first_ended().is_some() {
            return first_ended();
        }
        shown.get_or_insert_with(|| Vec::from_iter(calls.iter().map(|call| Awaited::new(call))));
        let waker = this_thread();
        if !calls.iter().any(|call| call.is_done_or_wake(&waker)) {
            backends().for_each(Progress::hand_over);
            thread::park_timeout(left);
        }
    }
}

/// A waker that unparks this thread. It is the same each time, so a call keeps it only once.
pub(super) fn this_thread() -> Waker {
    struct Unpark(Thread);

    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }

    fn make() -> Waker {
        Arc::new(Unpark(thread::current())).into()
    }

    thread_local!(static WAKER: Waker = make());
    WAKER.try_with(Waker::clone).unwrap_or_else(|_| make())
}
