//! The key-value store through which ranks find each other.

mod gather;
mod memory;
mod prefix;

use std::fmt::Debug;
use std::time::Duration;

pub(crate) use gather::{Gather, get_within, once};
pub use memory::MemoryStore;
pub use prefix::PrefixStore;

use crate::{Error, ErrorKind, Result};

/// A key-value store that all ranks of a job share.
///
/// Each call takes effect before it returns, and atomically for each key.
pub trait Store: Debug + Send + Sync {
    /// Stores `value` under `key`, replacing what was there.
    fn set(&self, key: &str, value: &[u8]) -> Result<()>;

    /// Waits until `key` exists and returns its value. Never blocks another thread's call.
    ///
    /// Fails with [`Timeout`](crate::ErrorKind::Timeout) if the key is still absent after
    /// `timeout`; the store stays usable.
    fn get(&self, key: &str, timeout: Duration) -> Result<Vec<u8>>;

    /// The value of `key`, if it exists now. An empty value is not an absent one.
    fn try_get(&self, key: &str) -> Result<Option<Vec<u8>>>;

    /// Adds `delta` to the counter at `key` and returns the new total.
    ///
    /// An absent key counts as 0, the total wraps, and it is stored as decimal text. A value
    /// that is no number is an error.
    fn add(&self, key: &str, delta: i64) -> Result<i64>;

    /// Stores `desired` if the value is `expected`, and returns the value now stored.
    ///
    /// As in PyTorch, an empty `expected` also matches an absent key, so `b""` claims a key for
    /// the first caller. `None` means that the key is still absent.
    fn compare_set(&self, key: &str, expected: &[u8], desired: &[u8]) -> Result<Option<Vec<u8>>>;

    /// Removes `key`, and says whether it existed.
    fn delete(&self, key: &str) -> Result<bool>;

    /// Claims `key` if it is absent and returns `None`, or else returns its value.
    ///
    /// The store deletes a claimed key once this client is dropped, or its process has ended or is
    /// cut off. A store that cannot fails with [`Unsupported`](crate::ErrorKind::Unsupported).
    fn lease(&self, key: &str, value: &[u8]) -> Result<Option<Vec<u8>>> {
        let _ = (key, value);
        Err(Error::new(ErrorKind::Unsupported, "this store cannot lease keys"))
    }

    /// The values of `keys` now. As in PyTorch, an absent key reads as empty.
    ///
    /// A store whose calls are costly should override this and [`multi_write`](Self::multi_write),
    /// and one that wraps another should pass both on.
    fn multi_get(&self, keys: &[String]) -> Result<Vec<Vec<u8>>> {
        keys.iter().map(|key| Ok(self.try_get(key)?.unwrap_or_default())).collect()
    }

    /// Sets each key that has a value and deletes each that has none, in order. After an error,
    /// any of the changes may have been made.
    fn multi_write(&self, changes: &[(String, Option<Vec<u8>>)]) -> Result<()> {
        changes.iter().try_for_each(|(key, value)| match value {
            Some(value) => self.set(key, value),
            None => self.delete(key).map(drop),
        })
    }
}
