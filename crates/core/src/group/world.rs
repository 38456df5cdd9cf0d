//! What all groups that descend from one `Group::connect` have in common.

use std::sync::mpsc::Sender;
use std::sync::{Arc, OnceLock};

use super::engine::Engine;
use crate::backend::Backends;
use crate::flight::Logbook;
use crate::membership::Supervision;
use crate::weak_list::WeakList;
use crate::{GroupOptions, Store};

pub(super) struct World {
    pub(super) global_rank: usize,
    pub(super) backends: Backends,
    pub(super) options: GroupOptions,
    pub(super) logbook: Arc<Logbook>,
    pub(super) engines: WeakList<Engine>,
    /// Takes what calls with no handle leave behind.
    pub(super) orphans: OnceLock<Sender<Box<dyn Send>>>,
    pub(super) supervision: OnceLock<Supervision>,
    pub(super) store: Arc<dyn Store>,
}

impl World {
    /// Tells it, once it has formed with these `members`, about its job.
    pub(super) fn supervise(&self, supervision: Supervision, members: &[usize]) {
        supervision.observers.iter().for_each(|observer| observer.watch(&self.logbook, members));
        _ = self.supervision.set(supervision);
    }
}

impl Drop for World {
    fn drop(&mut self) {
        self.logbook.close();
    }
}
