//! What all groups that descend from one `Group::connect` have in common.

use std::sync::{Arc, Mutex, OnceLock, Weak};

use crate::backend::Backends;
use crate::flight::{FlightRecord, Recorder};
use crate::{Error, GroupOptions, Store, lock};

#[derive(Debug)]
pub(super) struct World {
    /// The same on all ranks, and different from every other world's.
    pub(super) id: String,
    pub(super) global_rank: usize,
    pub(super) backends: Backends,
    pub(super) options: GroupOptions,
    /// Apart from the rest, so that a backend's thread can hold it without holding the store.
    pub(super) first_failure: Arc<OnceLock<Error>>,
    pub(super) recorders: Mutex<Vec<Weak<Recorder>>>,
    pub(super) store: Arc<dyn Store>,
}

impl World {
    pub(super) fn adopt(&self, recorder: &Arc<Recorder>) {
        let mut recorders = lock(&self.recorders);
        recorders.retain(|recorder| recorder.strong_count() > 0);
        recorders.push(Arc::downgrade(recorder));
    }

    pub(super) fn flight_record(&self) -> FlightRecord {
        let recorders: Vec<_> = lock(&self.recorders).iter().filter_map(Weak::upgrade).collect();
        FlightRecord::take(&self.id, self.global_rank, &self.options.host, &recorders)
    }

    pub(super) fn report(&self, error: &Error) {
        let _ = self.first_failure.set(error.clone());
        tracing::debug!(rank = self.global_rank, %error, "a group failed");
        self.write_flight_record();
    }

    pub(super) fn write_flight_record(&self) {
        let Some(directory) = &self.options.flight_dir else { return };
        match self.flight_record().write(directory) {
            Ok(path) => tracing::info!(path = %path.display(), "wrote the flight record"),
            Err(error) => tracing::warn!("{error}"),
        }
    }
}
