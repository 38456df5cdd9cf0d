//! Traits for stores and backends, and the safe group that runs collectives over them.

pub mod auth;
mod error;
mod store;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use error::{Error, ErrorKind, Result};
pub use store::{MemoryStore, PrefixStore, Store};

/// Nothing in this crate panics while it holds a lock, so poisoning carries no news.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
