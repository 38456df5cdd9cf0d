//! Ending the formation of a group early, and with the same cause on every member.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::backend::FailureWatch;
use crate::rollcall::{decode, encode};
use crate::{Error, ErrorKind, Result, Store};

/// How long a lost store waits for the parent group to say which rank took it along.
const EXPLANATION_WAIT: Duration = Duration::from_millis(500);
const KEY: &str = "setback";

/// A watch for the cause that a member has [`share`]d on `store`, or else for `parent`'s.
pub(super) fn watch(store: Arc<dyn Store>, parent: FailureWatch) -> FailureWatch {
    FailureWatch::new(move || parent.get().or_else(|| decode(&store.try_get(KEY).ok()??).ok()))
}

/// Tells the other members why `rank` gives up, and returns the first such cause.
pub(super) fn share(store: &dyn Store, rank: usize, error: Error) -> Error {
    let told = match error.peer() {
        None if !is_second_hand(&error) && error.kind() != ErrorKind::Mismatch => {
            let message = format!("rank {rank} cannot join: {}", error.message());
            Error::new(error.kind(), message).with_peer(rank)
        }
        _ => error.clone(),
    };
    let first = || decode(&store.compare_set(KEY, b"", &encode(&told).ok()?).ok()??).ok();
    first().filter(|_| is_second_hand(&error)).unwrap_or(error)
}

/// The failure of `parent`, if `error` may be no more than its echo.
pub(super) fn trace(error: Error, parent: &FailureWatch) -> Error {
    let started = Instant::now();
    while is_second_hand(&error) {
        if let Some(cause) = parent.get() {
            return cause;
        }
        let is_store_lost = error.kind() == ErrorKind::PeerLost && error.peer().is_none();
        if !is_store_lost || started.elapsed() > EXPLANATION_WAIT {
            break;
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    error
}

fn is_second_hand(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::PeerLost | ErrorKind::Timeout | ErrorKind::Aborted)
}

/// A store whose waits end on a failure, since the rank that they wait for may be its cause.
#[derive(Debug)]
pub(super) struct UntilFailure {
    pub(super) store: Arc<dyn Store>,
    pub(super) watch: FailureWatch,
}

impl Store for UntilFailure {
    fn get(&self, key: &str, timeout: Duration) -> Result<Vec<u8>> {
        self.store.get(key, timeout).map_err(|error| match self.watch.get() {
            // A timeout that blames nobody would only make a roll call wait for another slice.
            Some(cause) if cause.kind() == ErrorKind::Timeout && cause.peer().is_none() => {
                cause.with_kind(ErrorKind::Aborted)
            }
            cause => cause.unwrap_or(error),
        })
    }

    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.store.set(key, value)
    }

    fn try_get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        self.store.try_get(key)
    }

    fn add(&self, key: &str, delta: i64) -> Result<i64> {
        self.store.add(key, delta)
    }

    fn compare_set(&self, key: &str, expected: &[u8], desired: &[u8]) -> Result<Option<Vec<u8>>> {
        self.store.compare_set(key, expected, desired)
    }

    fn delete(&self, key: &str) -> Result<bool> {
        self.store.delete(key)
    }
}
