//! The host's request, store and watches as Rust values, which a backend may keep too long.

use std::sync::{Arc, PoisonError, RwLock};
use std::time::Duration;

use dist_core::backend::{Connect, FailureWatch};
use dist_core::{Error, ErrorKind, Result, Store};

use crate::abi::{self, Bytes};
use crate::convert::{slice, to_nanos};
use crate::reply::{ask, demand};

/// Callbacks that the host lends for a time. Afterwards they are out of reach.
#[derive(Debug)]
struct Lent<T>(RwLock<Option<T>>);

// SAFETY: the header lets any thread use the host's callbacks.
unsafe impl<T> Send for Lent<T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Lent<T> {}

impl<T> Lent<T> {
    fn with<R>(&self, work: impl FnOnce(&T) -> R) -> Option<R> {
        self.0.read().unwrap_or_else(PoisonError::into_inner).as_ref().map(work)
    }
}

/// Ends a loan when dropped, once the calls that are using it have returned.
pub(super) struct Loan<T>(Arc<Lent<T>>);

impl<T> Loan<T> {
    fn new(callbacks: T) -> Self {
        Self(Arc::new(Lent(RwLock::new(Some(callbacks)))))
    }
}

impl<T> Drop for Loan<T> {
    fn drop(&mut self) {
        *self.0.0.write().unwrap_or_else(PoisonError::into_inner) = None;
    }
}

pub(super) type Watches = Loan<[abi::Watch; 2]>;

/// Runs `open` on the request. The watches that come back must go before `destroy` returns.
///
/// # Safety
/// `raw` is a valid `dist_connect`.
pub(super) unsafe fn with_request<T>(
    raw: &abi::Connect,
    open: impl FnOnce(&Connect) -> Result<T>,
) -> Result<(T, Watches)> {
    // SAFETY: the caller's promise.
    let (name, members, options, store) = unsafe {
        let members = slice(raw.members, raw.member_count).unwrap_or_default();
        (raw.name.text(), members, (*raw.options).read()?, Loan::new(*raw.store))
    };
    // SAFETY: the caller's promise.
    let watches = Loan::new(unsafe { [*raw.host_failure, *raw.world_failure] });
    let watch = |index: usize| {
        let (asked, told) = (Arc::clone(&watches.0), Arc::clone(&watches.0));
        // SAFETY: it is called only while the loan lasts.
        let poll = |it: abi::Watch| ask(|reply| unsafe { (it.poll)(it.this, reply) }).err();
        // SAFETY: as above, and the cause outlives the call.
        let report = |it: abi::Watch, cause: &Error| unsafe {
            (it.report)(it.this, &abi::Error::lend(cause))
        };
        FailureWatch::new(move || asked.with(|all| poll(all[index]))?).with_report(move |cause| {
            told.with(|all| report(all[index], cause));
        })
    };
    let mut request = Connect::new(name, raw.rank, members.into(), store.0.clone(), options);
    (request.host_failure, request.world_failure) = (watch(0), watch(1));
    Ok((open(&request)?, watches))
}

impl Lent<abi::Store> {
    fn call<T>(&self, work: impl FnOnce(&abi::Store) -> Result<T>) -> Result<T> {
        self.with(work).unwrap_or_else(|| {
            Err(Error::new(ErrorKind::Backend, "the plugin used its store after connecting"))
        })
    }
}

impl Store for Lent<abi::Store> {
    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        let (key, value) = (Bytes::lend(key), Bytes::lend(value));
        // SAFETY: the loan has not ended, and what we lend outlives the call.
        self.call(|it| demand(|reply| unsafe { (it.set)(it.this, key, value, reply) })).map(drop)
    }

    fn get(&self, key: &str, timeout: Duration) -> Result<Vec<u8>> {
        let (key, timeout) = (Bytes::lend(key), to_nanos(timeout));
        // SAFETY: as in `set`.
        self.call(|it| demand(|reply| unsafe { (it.get)(it.this, key, timeout, reply) }))
    }

    fn try_get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        // SAFETY: as in `set`.
        self.call(|it| ask(|reply| unsafe { (it.try_get)(it.this, Bytes::lend(key), reply) }))
    }

    fn add(&self, key: &str, delta: i64) -> Result<i64> {
        let (key, mut total) = (Bytes::lend(key), 0);
        self.call(|it| {
            // SAFETY: as in `set`.
            demand(|reply| unsafe { (it.add)(it.this, key, delta, &mut total, reply) })
        })?;
        Ok(total)
    }

    fn compare_set(&self, key: &str, expected: &[u8], desired: &[u8]) -> Result<Option<Vec<u8>>> {
        let [key, old, new] = [key.as_bytes(), expected, desired].map(Bytes::lend);
        // SAFETY: as in `set`.
        self.call(|it| ask(|reply| unsafe { (it.compare_set)(it.this, key, old, new, reply) }))
    }

    fn delete(&self, key: &str) -> Result<bool> {
        let key = Bytes::lend(key);
        // SAFETY: as in `set`.
        Ok(self.call(|it| ask(|reply| unsafe { (it.remove)(it.this, key, reply) }))?.is_some())
    }
}
