//! A thread that reports a group's failure while nobody makes a call in it.

use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use dist_core::{Error, Group, Result};

use crate::lock;

/// A backend can be asked for its failure, but not waited on.
const PERIOD: Duration = Duration::from_millis(50);

/// Watches until it is dropped. The thread only borrows the group, so it never delays leaving it.
pub(super) struct Watch(Arc<Mutex<Option<Group>>>);

impl Watch {
    pub(super) fn start(
        group: &Group,
        report: impl FnOnce(Error) + Send + 'static,
    ) -> Result<Self> {
        let watched = Arc::new(Mutex::new(Some(group.clone())));
        let this = Self(watched.clone());
        let watch = move || {
            loop {
                let news = lock(&watched).as_ref().map(Group::failure);
                match news {
                    Some(Some(failure)) => return report(failure),
                    Some(None) => thread::sleep(PERIOD),
                    None => return,
                }
            }
        };
        let started = thread::Builder::new().name("dist-steps".into()).spawn(watch);
        started.map(|_| this).map_err(|cause| Error::io("start a thread", cause))
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        lock(&self.0).take();
    }
}
