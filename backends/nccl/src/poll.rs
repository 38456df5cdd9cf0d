//! Waiting for what can only be asked.

use std::thread;
use std::time::{Duration, Instant};

/// Calls `step` until it gives a value or `timeout` passes.
///
/// It yields and does not spin, since the thread that it waits for may share this one's core.
#[inline]
pub(crate) fn poll<T>(timeout: Duration, mut step: impl FnMut() -> Option<T>) -> Option<T> {
    const EAGER: Duration = Duration::from_millis(2);
    let mut started = None;
    loop {
        if let Some(value) = step() {
            return Some(value);
        }
        match started.get_or_insert_with(Instant::now).elapsed() {
            waited if waited >= timeout => return None,
            waited if waited < EAGER => thread::yield_now(),
            waited => thread::sleep((waited / 16).min(EAGER)),
        }
    }
}
