//! Started calls that own their buffers.
//!
//! There is no handle that borrows a buffer and waits in `Drop`: `mem::forget` would turn it into
//! a use after free. Either a [scope](Group::scope) outlives the call, or the call owns its buffer.
#![allow(unsafe_code)]

use std::fmt;
use std::mem::ManuallyDrop;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::pin::Pin;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Sender};
use std::task::{Context, Poll};
use std::time::Duration;

use super::Group;
use super::engine::Engine;
use super::work::Work;
use crate::backend::contain;
use crate::{Call, Error, ErrorKind, Result};

/// A heap value that nothing can reach, not even `Debug`, while a call borrows from it. Moving a
/// `Box` would claim that nothing does.
struct Lent<B>(NonNull<B>);

// SAFETY: it owns its `B`.
unsafe impl<B: Send> Send for Lent<B> {}
// SAFETY: a shared reference gives no access at all.
unsafe impl<B: Send> Sync for Lent<B> {}

impl<B> Lent<B> {
    fn into_inner(self) -> B {
        // SAFETY: it came from a box, and `drop` will not run.
        *unsafe { Box::from_raw(ManuallyDrop::new(self).0.as_ptr()) }
    }
}

impl<B> Drop for Lent<B> {
    fn drop(&mut self) {
        // SAFETY: it came from a box, and this is its last use.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

/// Keeps a group open for a call whose handle was dropped.
struct KeepOpen(Arc<Engine>);

impl Drop for KeepOpen {
    fn drop(&mut self) {
        self.0.calls.orphans.fetch_sub(1, Relaxed);
    }
}

impl Engine {
    /// Called as a handle goes. A rank that leaves because of a failure does not stay for its
    /// dropped calls, since peers may be waiting for a receive that it has cancelled.
    #[inline]
    pub(super) fn release_handle(self: &Arc<Self>) {
        let orphans = self.calls.orphans.load(Relaxed);
        if orphans > 0 && Arc::strong_count(self) == orphans + 1 && !self.owner.is_inherited() {
            self.recorder.excuse().map(|cause| self.poison(cause));
        }
    }
}

/// What a call whose handle was dropped needs until it ends.
struct Orphan(Option<(Box<dyn Send>, KeepOpen)>, Sender<Box<dyn Send>>);

impl Drop for Orphan {
    /// Calls end within others, where a user's `drop` could wait for a lock that their caller holds.
    fn drop(&mut self) {
        let _ = self.1.send(Box::new(self.0.take()));
    }
}

/// Starts the thread that drops a world's orphans.
fn start_dropping() -> Sender<Box<dyn Send>> {
    let (sender, orphans) = mpsc::channel();
    let run = || orphans.into_iter().for_each(|orphan| _ = contain(|| drop(orphan)));
    // With no thread, sending fails, and so drops them in place.
    let _ = std::thread::Builder::new().name("dist-drop".into()).spawn(run);
    sender
}

/// A call that owns its buffers, from [`Group::start`]. It is a future too, under any executor.
///
/// Dropping it [cancels](Self::cancel) receives that have not matched; all else still runs. Where
/// the backend cannot cancel, that ends the group, since the receive would swallow a message.
#[must_use = "wait for the call, to get its buffers and its error"]
pub struct Pending<B> {
    work: Work,
    /// `None` once they have been given back.
    buffers: Option<Lent<B>>,
    /// Lets `drop` use bounds that the type does not have.
    erase: fn(Lent<B>) -> Box<dyn Send>,
}

impl<B> Pending<B> {
    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_done(&self) -> bool {
        self.work.is_done()
    }

    /// Waits for the call to end, and gives the buffers back if it succeeded.
    pub fn wait(self) -> Result<B> {
        let (buffers, result) = self.finish();
        result.map(|()| buffers)
    }

    /// Waits for the call to end, and gives the buffers back even if it failed.
    ///
    /// # Panics
    /// If this was polled to its end as a future.
    pub fn finish(mut self) -> (B, Result<()>) {
        self.work.wait_timeout(Duration::MAX);
        (self.take_buffers(), self.work.result())
    }

    /// Waits up to `timeout`, and says whether the call has ended. If not, it goes on unharmed.
    pub fn wait_timeout(&self, timeout: Duration) -> bool {
        self.work.wait_timeout(timeout)
    }

    /// Ends when the call has, so that [`finish`](Self::finish) will not wait. Dropping this
    /// future harms nothing.
    pub fn done(&self) -> impl Future<Output = ()> {
        self.work.done()
    }

    /// See [`Work::cancel`].
    pub fn cancel(&self) -> Result<bool> {
        self.work.cancel()
    }

    /// The call must have ended.
    fn take_buffers(&mut self) -> B {
        self.buffers.take().expect("the buffers were given back already").into_inner()
    }
}

impl<B> Unpin for Pending<B> {}
impl<B: UnwindSafe> UnwindSafe for Pending<B> {}
impl<B> RefUnwindSafe for Pending<B> {}

impl<B> Future for Pending<B> {
    type Output = Result<B>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<B>> {
        self.work.poll_done(context).map(|()| self.work.result().map(|()| self.take_buffers()))
    }
}

impl<B> AsRef<Work> for Pending<B> {
    fn as_ref(&self) -> &Work {
        &self.work
    }
}

impl<B> fmt::Debug for Pending<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pending").field(&self.work).finish()
    }
}

impl<B> Drop for Pending<B> {
    fn drop(&mut self) {
        let (work, Some(buffers)) = (&self.work, self.buffers.take()) else { return };
        // A panic below must not free them.
        let buffers = ManuallyDrop::new(buffers);
        if let Err(cannot) = work.cancel() {
            let rank = work.engine.world.global_rank;
            let message = format!("rank {rank} dropped a pending receive, and {cannot}");
            work.engine.poison(Error::new(ErrorKind::Aborted, message).with_peer(rank));
        }
        let (has_ended, engine) = (work.has_ended(), &work.engine);
        let buffers = ManuallyDrop::into_inner(buffers);
        if let Some(request) = work.request.as_ref().filter(|_| !has_ended) {
            let sender = engine.world.orphans.get_or_init(start_dropping).clone();
            engine.calls.orphans.fetch_add(1, Relaxed);
            let orphan = Orphan(Some(((self.erase)(buffers), KeepOpen(engine.clone()))), sender);
            request.keep_until_done(Box::new(orphan));
        }
    }
}

impl Group {
    /// Starts the call that `make` builds on `buffers`, which it owns until it is waited for.
    ///
    /// Calls are ordered as in [`scope`](Self::scope).
    #[track_caller]
    pub fn start<B: Send + 'static>(
        &self,
        buffers: B,
        make: impl for<'a> FnOnce(&'a mut B) -> Call<'a>,
    ) -> Result<Pending<B>> {
        let caller = self.caller();
        // SAFETY: the call borrows only from what is lent, or from what lives for ever.
        lend(buffers, |buffers| unsafe {
            self.engine.start(Call::ops(&mut [make(buffers)], self), caller)
        })
    }

    /// Like [`start`](Self::start), for a [batch](Self::batch).
    #[track_caller]
    pub fn start_batch<B: Send + 'static>(
        &self,
        buffers: B,
        make: impl for<'a> FnOnce(&'a mut B) -> Vec<Call<'a>>,
    ) -> Result<Pending<B>> {
        let caller = self.caller();
        // SAFETY: as in `start`.
        lend(buffers, |buffers| unsafe {
            self.engine.start(Call::ops(&mut make(buffers), self), caller)
        })
    }
}

/// Keeps what `start` gets valid and out of reach until its work is done.
fn lend<B: Send + 'static>(
    buffers: B,
    start: impl FnOnce(&mut B) -> Result<Work>,
) -> Result<Pending<B>> {
    // A panic may come after the call was posted, and then leaks the buffers.
    let mut place = NonNull::from(Box::leak(Box::new(buffers)));
    // SAFETY: nothing else points to it yet.
    let work = start(unsafe { place.as_mut() });
    let buffers = Some(Lent(place));
    Ok(Pending { work: work?, buffers, erase: |buffers| Box::new(buffers) })
}
