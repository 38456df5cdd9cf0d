//! MPI requests that own their memory, and waiting for them.
//!
//! A collective cannot be cancelled, nor can a transfer that has begun. So MPI is never given a
//! caller's buffer: only memory that can be abandoned to it when a wait ends early.

use std::ffi::c_int;
use std::time::{Duration, Instant};

use dist_core::Result;
use mpi::ffi;

use crate::calls::{call, checked};

/// Heap memory, and the request, if any, that is using it.
#[derive(Debug, Default)]
pub(crate) struct Pending<T: Default> {
    request: Option<ffi::MPI_Request>,
    memory: T,
}

// SAFETY: a request belongs to no thread, and `call` keeps MPI's rules for threads.
unsafe impl<T: Default + Send> Send for Pending<T> {}

fn no_request() -> ffi::MPI_Request {
    // SAFETY: a constant.
    unsafe { ffi::RSMPI_REQUEST_NULL }
}

impl<T: Default> Pending<T> {
    pub(crate) fn new(memory: T) -> Self {
        Self { request: None, memory }
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.request.is_none()
    }

    pub(crate) fn memory(&mut self) -> &mut T {
        assert!(self.is_idle(), "MPI is still using this memory");
        &mut self.memory
    }

    /// Runs `function`, which is the non-blocking MPI call `name`. The only memory that it may
    /// hand to MPI is what `T` owns on the heap.
    pub(crate) fn start(
        &mut self,
        name: &str,
        function: impl FnOnce(&mut T, *mut ffi::MPI_Request) -> c_int,
    ) -> Result<()> {
        let mut request = no_request();
        let memory = self.memory();
        let started = call(name, || function(memory, &mut request));
        self.request = Some(request).filter(|it| *it != no_request());
        started
    }

    /// Whether the memory is free again. It also lets MPI make progress.
    pub(crate) fn is_done(&mut self) -> Result<bool> {
        Ok(self.is_idle() || self.test()?.is_some())
    }

    /// The request's status, if it ends now.
    pub(crate) fn test(&mut self) -> Result<Option<ffi::MPI_Status>> {
        let Some(request) = &mut self.request else { return Ok(None) };
        // SAFETY: the request is live, and a status is plain numbers.
        unsafe {
            let (mut done, mut status) = (0, std::mem::zeroed());
            let tested = checked!(MPI_Test(request, &mut done, &mut status));
            // MPI also frees a request that ends in an error, and using it again would be fatal.
            self.request.take_if(|it| *it == no_request());
            tested.map(|()| (done != 0).then_some(status))
        }
    }

    /// Withdraws a receive, if no message has matched it.
    pub(crate) fn cancel(&mut self) -> Result<bool> {
        if let Some(request) = &mut self.request {
            // SAFETY: the request is live.
            unsafe { checked!(MPI_Cancel(request))? };
        }
        self.is_done()
    }
}

impl<T: Default> Drop for Pending<T> {
    fn drop(&mut self) {
        if self.request.is_some() {
            std::mem::forget(std::mem::take(&mut self.memory));
        }
    }
}

/// Paces one wait: MPI must be polled, so this spins, then yields, then sleeps ever longer.
#[derive(Default)]
pub(crate) struct Pace {
    polls: u32,
    since: Option<Instant>,
}

impl Pace {
    const SPINS: u32 = 64;
    const YIELD_FOR: Duration = Duration::from_micros(500);
    const LONGEST_SLEEP: Duration = Duration::from_millis(4);

    /// Call it after each poll in vain. Once the spinning is over, it returns when that was.
    pub(crate) fn pause(&mut self) -> Option<Instant> {
        if self.polls < Self::SPINS {
            self.polls += 1;
            return None;
        }
        let since = *self.since.get_or_insert_with(Instant::now);
        match since.elapsed() {
            waited if waited < Self::YIELD_FOR => std::thread::yield_now(),
            waited => std::thread::sleep((waited / 16).min(Self::LONGEST_SLEEP)),
        }
        Some(since)
    }

    pub(crate) fn waited(&self) -> Duration {
        self.since.map_or(Duration::ZERO, |since| since.elapsed())
    }
}

/// Polls until `ready` holds or `limit` passes, and says which.
pub(crate) fn poll_for(limit: Duration, mut ready: impl FnMut() -> Result<bool>) -> Result<bool> {
    let mut pace = Pace::default();
    while !ready()? {
        if pace.waited() > limit {
            return Ok(false);
        }
        pace.pause();
    }
    Ok(true)
}
