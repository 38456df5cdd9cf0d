//! A `torch.distributed.Store` as one of ours.

use std::sync::Mutex;
use std::time::Duration;

use dist_net::Deadline;
use dist_runtime::fork::lock;
use dist_runtime::{Error, ErrorKind, Result, Store};
use pyo3::call::PyCallArgs;
use pyo3::prelude::*;

/// No key has this value.
const ABSENT: &[u8] = b"\0dist: no such key\0";

/// It serves only the rendezvous. Later calls would need the GIL, maybe as Python shuts down.
#[derive(Debug)]
pub(crate) struct TorchStore(Mutex<Option<Py<PyAny>>>);

impl TorchStore {
    pub(crate) fn new(store: Py<PyAny>) -> Self {
        Self(Mutex::new(Some(store)))
    }

    pub(crate) fn close(&self) {
        let store = lock(&self.0).take();
        drop(store);
    }

    fn call<T: for<'py> FromPyObjectOwned<'py>>(
        &self,
        method: &str,
        arguments: impl for<'py> PyCallArgs<'py>,
    ) -> Result<T> {
        let closed = || Error::new(ErrorKind::Unavailable, "PyTorch's store serves only `init`");
        lock(&self.0).as_ref().ok_or_else(closed)?;
        let call = |py: Python<'_>| {
            let store = lock(&self.0).as_ref().map(|store| store.bind(py).clone());
            let returned = store.ok_or_else(closed)?.call_method1(method, arguments);
            let lost =
                |why| Error::new(ErrorKind::PeerLost, format!("lost PyTorch's store: {why}"));
            returned.and_then(|it| it.extract().map_err(Into::into)).map_err(lost)
        };
        Python::try_attach(call).ok_or_else(closed)?
    }
}

impl Store for TorchStore {
    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.call::<Option<bool>>("set", (key, value)).map(drop)
    }

    /// It polls, since PyTorch logs each wait that times out.
    fn get(&self, key: &str, timeout: Duration) -> Result<Vec<u8>> {
        let deadline = Deadline::after(timeout);
        loop {
            if let Some(value) = self.try_get(key)? {
                return Ok(value);
            }
            if !deadline.pause() {
                return Err(Error::new(ErrorKind::Timeout, format!("{key} was not set in time")));
            }
        }
    }

    /// `check` and then `get` would block if the key were deleted in between.
    fn try_get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        let value: Vec<u8> = self.call("compare_set", (key, ABSENT, ABSENT))?;
        Ok(Some(value).filter(|value| value != ABSENT))
    }

    fn add(&self, key: &str, delta: i64) -> Result<i64> {
        self.call("add", (key, delta))
    }

    fn compare_set(&self, key: &str, expected: &[u8], desired: &[u8]) -> Result<Option<Vec<u8>>> {
        let value: Vec<u8> = self.call("compare_set", (key, expected, desired))?;
        // PyTorch answers with `expected` for a key that is absent.
        if value == expected && !expected.is_empty() { self.try_get(key) } else { Ok(Some(value)) }
    }

    fn delete(&self, key: &str) -> Result<bool> {
        self.call("delete_key", (key,))
    }
}
