//! What streams and graphs are made of.

use std::sync::{Arc, OnceLock};

pub(crate) type Work = Arc<dyn Fn() + Send + Sync>;

/// A point in a stream.
#[derive(Clone, Default)]
pub(crate) struct Mark(Arc<OnceLock<()>>);

impl Mark {
    pub(crate) fn pass(&self) {
        let _ = self.0.set(());
    }

    pub(crate) fn is_passed(&self) -> bool {
        self.0.get().is_some()
    }

    pub(crate) fn wait(&self) {
        self.0.wait();
    }
}
