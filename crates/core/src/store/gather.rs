//! Hearing from all ranks through a store, at a cost that is linear whoever is absent.

use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use crate::auth::random_id;
use crate::{ErrorKind, Result, Store};

/// One key from each of many ranks, none of which has an empty value.
pub(crate) struct Gather<'a> {
    store: &'a dyn Store,
    keys: Vec<String>,
    /// Empty where none has been read yet.
    pub(crate) values: Vec<Vec<u8>>,
    /// The indices of those, in order.
    pub(crate) missing: Vec<usize>,
}

impl<'a> Gather<'a> {
    /// Reads those of `keys` that exist.
    pub(crate) fn start(store: &'a dyn Store, keys: impl Iterator<Item = String>) -> Result<Self> {
        let keys = Vec::from_iter(keys);
        let (values, missing) = (vec![Vec::new(); keys.len()], (0..keys.len()).collect());
        let mut this = Self { store, keys, values, missing };
        this.read().map(|()| this)
    }

    /// Reads those that have come since.
    pub(crate) fn read(&mut self) -> Result<()> {
        let keys = Vec::from_iter(self.missing.iter().map(|&at| self.keys[at].clone()));
        for (&at, value) in self.missing.iter().zip(self.store.multi_get(&keys)?) {
            self.values[at] = value;
        }
        self.missing.retain(|&at| self.values[at].is_empty());
        Ok(())
    }

    /// A missing key to wait for before the next read, of those that are `likely` if there is one.
    ///
    /// It is drawn at random, so in whatever order the ranks come, half of the missing ones are
    /// expected before it: log n reads then take in all, and ask for 2n keys between them.
    pub(crate) fn awaited(&self, likely: impl Fn(usize) -> bool) -> Option<&str> {
        let random = RandomState::new();
        let drawn = self.missing.iter().max_by_key(|&&at| (likely(at), random.hash_one(at)))?;
        Some(&self.keys[*drawn])
    }
}

/// [`Store::get`], for which a timeout is no error.
pub(crate) fn get_within(store: &dyn Store, key: &str, time: Duration) -> Result<Option<Vec<u8>>> {
    match store.get(key, time) {
        Err(error) if error.kind() == ErrorKind::Timeout => Ok(None),
        other => other.map(Some),
    }
}

/// Has the first caller do `work` for all. If that one stalls, another takes over.
///
/// `stale` is what `key` held before any of these callers could have come, if anything.
pub(crate) fn once(
    store: &dyn Store,
    key: &str,
    mut stale: Vec<u8>,
    work: impl FnOnce() -> Result<Vec<u8>>,
) -> Result<Vec<u8>> {
    let (ticket, mut patience) = (random_id()?, Duration::from_secs(1));
    loop {
        let worker = store.compare_set(key, &stale, ticket.as_bytes())?.unwrap_or_default();
        let result_key = format!("{key}/{}", String::from_utf8_lossy(&worker));
        if worker == ticket.as_bytes() {
            let result = work()?;
            return store.set(&result_key, &result).map(|()| result);
        }
        if let Some(result) = get_within(store, &result_key, patience)? {
            return Ok(result);
        }
        // Doubled, or work that is merely slow would be done by every caller in turn.
        (stale, patience) = (worker, 2 * patience);
    }
}
