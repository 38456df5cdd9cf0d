//! What all groups that descend from one `Group::connect` have in common.

use std::sync::{Arc, Mutex, Weak};

use super::engine::Engine;
use crate::backend::Backends;
use crate::flight::Logbook;
use crate::{GroupOptions, Store, lock};

#[derive(Debug)]
pub(super) struct World {
    /// The same on all ranks, and different from every other world's.
    pub(super) id: String,
    pub(super) global_rank: usize,
    pub(super) backends: Backends,
    pub(super) options: GroupOptions,
    pub(super) logbook: Arc<Logbook>,
    pub(super) engines: Mutex<Vec<Weak<Engine>>>,
    pub(super) store: Arc<dyn Store>,
}

impl World {
    pub(super) fn adopt(&self, engine: &Arc<Engine>) {
        let mut engines = lock(&self.engines);
        engines.retain(|engine| engine.strong_count() > 0);
        engines.push(Arc::downgrade(engine));
    }

    /// This rank's live groups.
    pub(super) fn engines(&self) -> Vec<Arc<Engine>> {
        lock(&self.engines).iter().filter_map(Weak::upgrade).collect()
    }
}
