//! Hearing of a failure while making no call.

use std::sync::{Arc, Mutex};
use std::thread::{self, Thread};
use std::time::Duration;

use super::Group;
use super::work::this_thread;
use crate::fork::{Owner, lock};
use crate::{Error, Result};

/// How often a backend that wakes nobody is asked.
const PERIOD: Duration = Duration::from_millis(50);

/// Watches a group until it is dropped. See [`Group::watch`].
#[derive(Debug)]
#[must_use = "dropping it ends the watch"]
pub struct Watch {
    /// The thread only borrows the group, so it never delays leaving it.
    group: Arc<Mutex<Option<Group>>>,
    thread: Thread,
    owner: Owner,
}

impl Group {
    /// Calls `report` on another thread as soon as this group fails. While it is watched, a member
    /// that leaves it fails it too, even if no call needs that member.
    pub fn watch(&self, report: impl FnOnce(Error) + Send + 'static) -> Result<Watch> {
        self.engine.owner.check()?;
        let group = Arc::new(Mutex::new(Some(self.clone())));
        let watched = group.clone();
        let watch = move || {
            let waker = Arc::new(this_thread());
            let is_woken = lock(&watched).as_ref().is_some_and(|group| {
                let progress = group.engine.host.progress();
                progress.inspect(|it| it.subscribe(Arc::downgrade(&waker), true)).is_some()
            });
            loop {
                let news = lock(&watched).as_ref().map(Group::loss);
                match news {
                    Some(Some(failure)) => return report(failure),
                    Some(None) if is_woken => thread::park(),
                    Some(None) => thread::park_timeout(PERIOD),
                    None => return,
                }
            }
        };
        let started = thread::Builder::new().name("dist-watch".into()).spawn(watch);
        let thread = started.map_err(|cause| Error::io("start a thread", cause))?.thread().clone();
        Ok(Watch { group, thread, owner: self.engine.owner })
    }

    fn loss(&self) -> Option<Error> {
        let mut others = (0..self.size()).filter(|&rank| rank != self.rank());
        let left = || others.find_map(|rank| self.engine.host.departure(rank));
        self.failure().or_else(left).map(|error| self.engine.poison(error))
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        if !self.owner.is_inherited() {
            lock(&self.group).take();
            self.thread.unpark();
        }
    }
}
