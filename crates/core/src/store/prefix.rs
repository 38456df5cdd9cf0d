use std::sync::Arc;
use std::time::Duration;

use crate::{Result, Store};

/// A view of another store in which key `k` is that store's `prefix/k`.
#[derive(Clone, Debug)]
pub struct PrefixStore {
    prefix: String,
    inner: Arc<dyn Store>,
}

impl PrefixStore {
    /// The part of `inner` under `prefix`.
    pub fn new(prefix: impl Into<String>, inner: Arc<dyn Store>) -> Self {
        Self { prefix: prefix.into(), inner }
    }

    fn key(&self, key: &str) -> String {
        format!("{}/{key}", self.prefix)
    }
}

impl Store for PrefixStore {
    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.inner.set(&self.key(key), value)
    }

    fn get(&self, key: &str, timeout: Duration) -> Result<Vec<u8>> {
        self.inner.get(&self.key(key), timeout)
    }

    fn try_get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        self.inner.try_get(&self.key(key))
    }

    fn add(&self, key: &str, delta: i64) -> Result<i64> {
        self.inner.add(&self.key(key), delta)
    }

    fn compare_set(&self, key: &str, expected: &[u8], desired: &[u8]) -> Result<Option<Vec<u8>>> {
        self.inner.compare_set(&self.key(key), expected, desired)
    }

    fn delete(&self, key: &str) -> Result<bool> {
        self.inner.delete(&self.key(key))
    }

    fn lease(&self, key: &str, value: &[u8]) -> Result<Option<Vec<u8>>> {
        self.inner.lease(&self.key(key), value)
    }

    fn multi_get(&self, keys: &[String]) -> Result<Vec<Vec<u8>>> {
        self.inner.multi_get(&Vec::from_iter(keys.iter().map(|key| self.key(key))))
    }

    fn multi_write(&self, changes: &[(String, Option<Vec<u8>>)]) -> Result<()> {
        let changes = changes.iter().map(|(key, value)| (self.key(key), value.clone()));
        self.inner.multi_write(&Vec::from_iter(changes))
    }
}
