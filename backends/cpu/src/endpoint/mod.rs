//! One rank's end of a world: a listener, control links, a thread, and a stream to each peer.
//!
//! All the world's groups share it. Whoever waits advances everything that is pending, and the
//! thread does so when nobody waits.

mod activity;
mod busy;
mod closing;
mod exit;
mod link;
mod links;
mod state;
mod thread;

/// What `activity` is built on here; the model checker has its own.
mod sync {
    pub(super) use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};
}

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::Duration;

use activity::Activity;
use busy::Busy;
use dist_core::fork::lock;
pub(crate) use state::State;
pub(crate) use thread::{Identity, Running};

use crate::config::Config;
use crate::group::Group;
use crate::pace::Pace;
use crate::reduce::Vectors;
use crate::shm::{Bell, Segment};
use crate::wait::Look;

pub(crate) struct Endpoint {
    pub(crate) config: Config,
    pub(crate) pace: Pace,
    pub(crate) vectors: Vectors,
    /// Never held while a group's queue of collectives is taken, or while other code runs.
    state: Mutex<State>,
    /// Whether the state holds work that [`act_within`](Self::act_within) has left.
    has_deferred: AtomicBool,
    busy: Busy,
    activity: Activity,
    /// Whether there may be work that no caller waits in.
    has_background_work: AtomicBool,
    /// How many callers sleep until a socket is ready.
    sleepers: AtomicUsize,
    /// Where callers sleep until there is shared memory, and if there never is.
    bell: Bell,
    segment: OnceLock<Arc<Segment>>,
    waker: mio::Waker,
    /// Describes the calls that this rank is in, in all its groups.
    pending_calls: Box<dyn Fn() -> Vec<String> + Send + Sync>,
    /// How long closing waits for peers to take what was sent.
    linger: Duration,
}

/// Keeps the thread watching the sockets for a caller that sleeps.
pub(crate) struct Sleeper<'a>(&'a AtomicUsize);

impl Drop for Sleeper<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

impl Endpoint {
    /// For a change from which nothing follows.
    #[inline]
    pub(crate) fn lock(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// Changes the state, and then does what follows from that.
    #[inline(always)]
    pub(crate) fn act<T>(&self, action: impl FnOnce(&mut State) -> T) -> T {
        let mut state = lock(&self.state);
        let result = action(&mut state);
        if state.settle() {
            state::follow_up(self, state);
        }
        result
    }

    /// Like [`act`](Self::act), from within a started collective. What follows may need that one's
    /// queue, so it waits for [`catch_up`](Self::catch_up).
    #[inline(always)]
    pub(crate) fn act_within<T>(&self, action: impl FnOnce(&mut State) -> T) -> T {
        let mut state = lock(&self.state);
        let result = action(&mut state);
        if state.settle() {
            self.has_deferred.store(true, Relaxed);
        }
        result
    }

    #[inline]
    pub(crate) fn catch_up(&self) {
        if self.has_deferred.load(Relaxed) && self.has_deferred.swap(false, Relaxed) {
            self.act(|_| ());
        }
    }

    /// A caller's turn at all that is pending. While it only spins, the started collectives of
    /// groups other than its `own` wait. It says whether anything moved, and what `ask` found.
    #[inline]
    pub(crate) fn drive<T>(
        &self,
        look: Look,
        own: &Group,
        ask: impl FnOnce(&mut State) -> T,
    ) -> (bool, T) {
        self.activity.drive();
        let (moved, found) = self.act(|state| (state.pump(look), ask(state)));
        let advanced = own.advance(look) | (look > Look::Spin && self.advance_all(look));
        // The thread may be asleep on other sockets than the background work now needs.
        if (moved | advanced) && self.has_background_work.load(Relaxed) && self.activity.post() {
            self.wake_thread();
        }
        (moved | advanced, found)
    }

    /// For a caller whose own call needs no turn: takes one only if there is other work.
    pub(crate) fn assist(&self, look: Look, own: &Group) -> bool {
        self.has_background_work.load(Relaxed) && self.drive(look, own, |_| ()).0
    }

    #[inline]
    pub(crate) fn has_background_work(&self) -> bool {
        self.has_background_work.load(Relaxed)
    }

    #[inline]
    pub(crate) fn note_caller(&self) {
        self.activity.drive();
    }

    fn advance_all(&self, look: Look) -> bool {
        !self.busy.is_empty() && {
            let ready = self.lock().transport.take_ready();
            self.busy.advance(look, ready)
        }
    }

    /// Called under the lock of the group's queue, when that becomes empty or ceases to be.
    pub(crate) fn set_busy(&self, group: &Group, is_busy: bool) {
        self.busy.set(group, is_busy);
    }

    /// Makes sure that work which no caller waits in will advance.
    #[inline]
    pub(crate) fn leave_to_thread(&self) {
        self.has_background_work.store(true, Relaxed);
        if self.activity.post() {
            self.wake_thread();
        }
    }

    /// Has the thread advance all work from now on, with no delay.
    pub(crate) fn hand_over(&self) {
        self.activity.hand_over();
        self.wake_thread();
    }

    fn wake_thread(&self) {
        // It fails only if the counter is full, and then the thread wakes anyway.
        let _ = self.waker.wake();
    }

    /// Leaves to the thread what will not wake a caller that sleeps on `bell`.
    pub(crate) fn before_sleep(&self, bell: &Bell) -> Option<Sleeper<'_>> {
        if !std::ptr::eq(bell, self.bell()) {
            self.has_background_work.load(Relaxed).then(|| self.hand_over());
            return None;
        }
        lock(&self.state).transport.awaits_sockets().then(|| {
            self.sleepers.fetch_add(1, Relaxed);
            self.hand_over();
            Sleeper(&self.sleepers)
        })
    }

    /// Where this rank's callers sleep, but for those on a board.
    #[inline]
    pub(crate) fn bell(&self) -> &Bell {
        self.segment.get().map_or(&self.bell, |segment| segment.own_bell())
    }

    #[inline]
    pub(crate) fn ring(&self) {
        if self.bell().ring() {
            self.wake_thread();
        }
    }

    pub(crate) fn segment(&self) -> Option<&Arc<Segment>> {
        self.segment.get()
    }

    /// From now on the peers of this host are reached through `segment`.
    pub(crate) fn share(&self, segment: Arc<Segment>) {
        self.act(|state| state.transport.share(segment.clone()));
        let _ = self.segment.set(segment);
        self.wake_thread();
    }
}
