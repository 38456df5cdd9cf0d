//! Closing the endpoints when the process exits without dropping its groups.
//!
//! Otherwise `process::exit` after the last call would lose what that sent, and look like a death.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, Weak};
use std::thread::{self, JoinHandle, ThreadId};
use std::time::Duration;

use dist_core::fork::{Owner, lock};
use dist_net::Deadline;

use super::Endpoint;

const COMPARING: Duration = Duration::from_secs(2);

static ALL: Mutex<Vec<Open>> = Mutex::new(Vec::new());

#[derive(Clone)]
pub(super) struct Open {
    endpoint: Weak<Endpoint>,
    thread: Weak<Mutex<Option<JoinHandle<()>>>>,
    id: ThreadId,
    owner: Owner,
}

impl Open {
    pub(super) fn new(
        endpoint: Weak<Endpoint>,
        thread: Weak<Mutex<Option<JoinHandle<()>>>>,
        id: ThreadId,
    ) -> Self {
        Self { endpoint, thread, id, owner: Owner::current() }
    }

    /// Calls that other threads are in neither end nor fail, since the process is about to.
    pub(super) fn close(&self) {
        let Some(endpoint) = self.endpoint.upgrade() else { return };
        let groups = endpoint.act(|state| Vec::from_iter(state.groups.values().cloned()));
        // The device can be ahead of its calls' comparisons, which the other ranks need.
        let is_comparing =
            || groups.iter().any(|it| it.only_compares && it.has_started_collectives());
        let deadline = Deadline::after(COMPARING);
        while is_comparing() && self.id != thread::current().id() && deadline.pause() {}
        let departures = Vec::from_iter(groups.iter().map(|group| (group.id, group.departure())));
        endpoint.act(|state| {
            departures.into_iter().for_each(|(id, it)| state.protocol.leave(id, it));
            (state.is_closing, state.must_wake) = (true, true);
        });
    }

    pub(super) fn join(&self) {
        if let Some(thread) = self.thread.upgrade().filter(|_| self.id != thread::current().id()) {
            let _ = lock(&thread).take().map(JoinHandle::join);
        }
    }
}

pub(super) fn close_at_exit(open: Open) {
    static REGISTERED: AtomicBool = AtomicBool::new(false);
    if !REGISTERED.swap(true, Ordering::Relaxed) {
        // SAFETY: the function lives as long as the process, since backends are never unloaded.
        unsafe { libc::atexit(close_all) };
    }
    let mut all = lock(&ALL);
    all.retain(|open| open.endpoint.strong_count() > 0);
    all.push(open);
}

extern "C" fn close_all() {
    // In a forked child the lock may be held by a thread that is not there.
    let deadline = Deadline::after(Duration::from_millis(100));
    let mut all = loop {
        match ALL.try_lock() {
            Ok(all) => break all.clone(),
            Err(_) if deadline.pause() => {}
            Err(_) => return,
        }
    };
    all.retain(|open| !open.owner.is_inherited());
    all.iter().for_each(Open::close);
    all.iter().for_each(Open::join);
}
