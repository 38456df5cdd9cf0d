//! What each GPU keeps, and which one a thread uses.

use std::cell::Cell;
use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{LazyLock, Mutex, OnceLock};

use crate::stream::Stream;
use crate::{lock, require};

thread_local! {
    /// The current context, which is a GPU.
    pub(crate) static CURRENT: Cell<Option<&'static Gpu>> = const { Cell::new(None) };
    pub(crate) static IGNORES_CAPTURES: Cell<bool> = const { Cell::new(false) };
}

pub(crate) static ALL: LazyLock<Vec<Gpu>> = LazyLock::new(|| {
    let count = std::env::var("STAND_IN_GPUS").map_or(1024, |it| it.parse().expect("a number"));
    (0..count).map(|_| Gpu::default()).collect()
});

#[derive(Default)]
pub(crate) struct Gpu {
    pub(crate) faults: Mutex<Vec<String>>,
    pub(crate) calls: Mutex<HashMap<&'static str, u64>>,
    pub(crate) streams: Mutex<Vec<&'static Stream>>,
    pub(crate) default_stream: OnceLock<&'static Stream>,
    pub(crate) open_captures: AtomicUsize,
    /// Whether a kernel that fills the GPU is running.
    pub(crate) full: AtomicBool,
}

impl Gpu {
    pub(crate) fn has(&self, fault: &str) -> bool {
        lock(&self.faults).iter().any(|injected| injected == fault)
    }

    pub(crate) fn synchronize(&self) {
        let streams = lock(&self.streams).clone();
        streams.iter().for_each(|stream| stream.mark().wait());
    }
}

pub(crate) fn numbered(ordinal: usize) -> &'static Gpu {
    &ALL[ordinal]
}

#[track_caller]
pub(crate) fn current() -> &'static Gpu {
    require(CURRENT.get().is_some(), "this call needs a current context");
    CURRENT.get().unwrap()
}

pub(crate) fn count(function: &'static str) {
    if let Some(gpu) = CURRENT.get() {
        *lock(&gpu.calls).entry(function).or_default() += 1;
    }
}

#[track_caller]
pub(crate) fn require_no_capture() {
    let allowed = IGNORES_CAPTURES.get() || current().open_captures.load(Ordering::SeqCst) == 0;
    require(allowed, "this call invalidates a graph capture");
}
