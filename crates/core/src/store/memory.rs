use std::collections::HashMap;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use crate::{Error, ErrorKind, Result, Store, lock};

/// A store for ranks that are threads of one process.
#[derive(Debug, Default)]
pub struct MemoryStore {
    values: Mutex<HashMap<String, Vec<u8>>>,
    /// One for each key that is waited for, so that a write wakes no other key's readers.
    awaited: Mutex<HashMap<String, Arc<Condvar>>>,
}

impl MemoryStore {
    /// An empty store.
    pub fn new() -> Self {
        Self::default()
    }

    /// How many keys the store holds.
    pub fn key_count(&self) -> usize {
        lock(&self.values).len()
    }

    fn wake(&self, key: &str) {
        lock(&self.awaited).get(key).inspect(|written| written.notify_all());
    }
}

impl Store for MemoryStore {
    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        lock(&self.values).insert(key.to_owned(), value.to_vec());
        self.wake(key);
        Ok(())
    }

    fn get(&self, key: &str, timeout: Duration) -> Result<Vec<u8>> {
        let written = lock(&self.awaited).entry(key.to_owned()).or_default().clone();
        let (values, _) = written
            .wait_timeout_while(lock(&self.values), timeout, |values| !values.contains_key(key))
            .unwrap_or_else(PoisonError::into_inner);
        drop(written);
        let mut awaited = lock(&self.awaited);
        if awaited.get(key).is_some_and(|written| Arc::strong_count(written) == 1) {
            awaited.remove(key);
        }
        values.get(key).cloned().ok_or_else(|| {
            Error::new(ErrorKind::Timeout, format!("key {key:?} was not set within {timeout:?}"))
        })
    }

    fn try_get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        Ok(lock(&self.values).get(key).cloned())
    }

    fn add(&self, key: &str, delta: i64) -> Result<i64> {
        let mut values = lock(&self.values);
        let current = match values.get(key) {
            None => 0,
            Some(text) => String::from_utf8_lossy(text).parse::<i64>().map_err(|_| {
                let message = format!("cannot add to key {key:?}: its value is not a number");
                Error::new(ErrorKind::InvalidArgument, message)
            })?,
        };
        let total = current.wrapping_add(delta);
        values.insert(key.to_owned(), total.to_string().into_bytes());
        self.wake(key);
        Ok(total)
    }

    fn compare_set(&self, key: &str, expected: &[u8], desired: &[u8]) -> Result<Option<Vec<u8>>> {
        let mut values = lock(&self.values);
        if values.get(key).map_or(&[][..], Vec::as_slice) == expected {
            values.insert(key.to_owned(), desired.to_vec());
            self.wake(key);
        }
        Ok(values.get(key).cloned())
    }

    fn delete(&self, key: &str) -> Result<bool> {
        Ok(lock(&self.values).remove(key).is_some())
    }
}
