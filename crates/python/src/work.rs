//! Waiting without the GIL, and answering Ctrl-C meanwhile.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{OnceLock, PoisonError, RwLock};
use std::time::{Duration, Instant};

use dist_runtime::{Error, ErrorKind, Pending, Result};
use pyo3::prelude::*;

use crate::calls::{Arguments, Received};
use crate::{invalid, raise};

/// How soon a signal is noticed.
pub(crate) const SLICE: Duration = Duration::from_millis(50);

pub(crate) fn duration(seconds: f64) -> PyResult<Duration> {
    match seconds >= 0.0 {
        true => Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)),
        false => Err(raise(invalid(format!("a timeout cannot be {seconds} seconds")))),
    }
}

/// Runs `body`, which cannot be polled, on a thread. After Ctrl-C its result is dropped there.
pub(crate) fn interruptibly<T: Send + 'static>(
    py: Python<'_>,
    body: impl FnOnce() -> Result<T> + Send + 'static,
) -> PyResult<T> {
    let (sender, mut receiver) = mpsc::channel();
    let thread = std::thread::Builder::new().name("dist-python".into());
    thread
        .spawn(move || drop(sender.send(body())))
        .map_err(|it| raise(Error::io("start a thread", it)))?;
    loop {
        let receiver = &mut receiver;
        match py.detach(move || receiver.recv_timeout(SLICE)) {
            Ok(result) => return result.map_err(raise),
            Err(RecvTimeoutError::Timeout) => py.check_signals()?,
            Err(RecvTimeoutError::Disconnected) => {
                return Err(raise(Error::new(ErrorKind::Backend, "a thread of dist panicked")));
            }
        }
    }
}

#[pyclass(frozen, module = "dist_rs")]
pub(crate) struct Work {
    /// Locked only without the GIL. `None` once it has ended, so that its arrays are let go.
    pending: RwLock<Option<Pending<Arguments>>>,
    outcome: OnceLock<Result<Received>>,
}

impl Work {
    pub(crate) fn new(pending: Pending<Arguments>) -> Self {
        Self { pending: RwLock::new(Some(pending)), outcome: OnceLock::new() }
    }

    fn ends_within(&self, py: Python<'_>, time: Duration) -> Option<&Result<Received>> {
        let wait = || {
            let pending = self.pending.read().unwrap_or_else(PoisonError::into_inner);
            pending.as_ref().filter(|pending| pending.wait_timeout(time))?;
            drop(pending);
            let mut pending = self.pending.write().unwrap_or_else(PoisonError::into_inner);
            let (arguments, result) = pending.take()?.finish();
            self.outcome.get_or_init(|| result.map(|()| arguments.received()));
            Some(arguments)
        };
        self.outcome.get().or_else(|| {
            drop(py.detach(wait));
            self.outcome.get()
        })
    }
}

#[pymethods]
impl Work {
    #[pyo3(signature = (timeout = None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Received> {
        let (timeout, began) = (timeout.map_or(Ok(Duration::MAX), duration)?, Instant::now());
        loop {
            let left = timeout.saturating_sub(began.elapsed());
            if let Some(outcome) = self.ends_within(py, left.min(SLICE)) {
                return outcome.clone().map_err(raise);
            }
            py.check_signals()?;
            if left.is_zero() {
                let message = format!("the call has not ended within {timeout:?}, and goes on");
                return Err(raise(Error::new(ErrorKind::Timeout, message)));
            }
        }
    }

    fn is_done(&self, py: Python<'_>) -> bool {
        self.ends_within(py, Duration::ZERO).is_some()
    }

    fn cancel(&self, py: Python<'_>) -> PyResult<bool> {
        let pending = || self.pending.read().unwrap_or_else(PoisonError::into_inner);
        py.detach(|| pending().as_ref().map_or(Ok(false), Pending::cancel)).map_err(raise)
    }
}
