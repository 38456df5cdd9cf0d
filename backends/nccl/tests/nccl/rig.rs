//! Ranks as threads, each on a GPU of the stand-in that no other test uses.
#![allow(unsafe_code)]

use std::ffi::{CString, c_char};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use dist_core::{Backends, Device, Error, Group, GroupOptions, MemoryStore, ReduceOp, Result};
use dist_nccl::cudarc::driver::{CudaGraph, CudaSlice, CudaStream, sys};
use dist_nccl::{NcclBackend, output};
use dist_test::ThreadRanks;
use libloading::Library;

use crate::suite::{cuda, stream_for};

pub(crate) const SHORT: Duration = Duration::from_millis(300);

static STAND_IN: LazyLock<Library> =
    // SAFETY: it is our own library.
    LazyLock::new(|| unsafe { Library::new(dist_nccl_stand_in::path()) }.unwrap());

/// Calls one of the functions that control the stand-in.
macro_rules! control {
    ($name:ident($($argument:expr => $kind:ty),*) -> $result:ty) => {{
        type Function = unsafe extern "C" fn($($kind),*) -> $result;
        // SAFETY: these are the types that the stand-in exports.
        unsafe { STAND_IN.get::<Function>(stringify!($name).as_bytes()).unwrap()($($argument),*) }
    }};
}

/// Makes the library claim this version to the calling thread.
pub(crate) fn claim_version(code: i32) {
    control!(standInVersion(code => i32) -> ());
}

#[derive(Clone, Copy)]
pub(crate) struct Gpu(pub(crate) u32);

impl Gpu {
    pub(crate) fn of(options: &GroupOptions) -> Self {
        let Device::Cuda(ordinal) = options.device else { panic!("no GPU") };
        Self(ordinal)
    }

    pub(crate) fn inject(self, fault: &str) {
        let fault = CString::new(fault).unwrap();
        control!(standInInject(self.0 as usize => usize, fault.as_ptr() => *const c_char) -> ());
    }

    pub(crate) fn heal(self) {
        control!(standInHeal(self.0 as usize => usize) -> ());
    }

    pub(crate) fn calls(self, function: &str) -> u64 {
        let name = CString::new(function).unwrap();
        control!(standInCalls(self.0 as usize => usize, name.as_ptr() => *const c_char) -> u64)
    }
}

pub(crate) fn backends() -> Backends {
    Backends::new(Arc::new(dist_cpu::CpuBackend::new())).with_device(Arc::new(NcclBackend::new()))
}

/// Gives `options` a fresh GPU.
pub(crate) fn equip(options: &mut GroupOptions) {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    LazyLock::force(&STAND_IN);
    options.device = Device::Cuda(NEXT.fetch_add(1, Ordering::Relaxed));
    options.timeout = Duration::from_secs(60);
    set(options, "nccl.library", dist_nccl_stand_in::path().display());
}

pub(crate) fn set(options: &mut GroupOptions, key: &str, value: impl ToString) {
    options.params.insert(key.into(), value.to_string());
}

pub(crate) fn ranks(size: usize) -> ThreadRanks {
    ThreadRanks::new(size, backends()).options(|_, options| equip(options))
}

/// Like [`ranks`], but each `body` owns its group, or gets the error of connecting. `prepare` runs
/// on the rank's thread, and each rank has its own backend.
pub(crate) fn each_rank<T: Send>(
    size: usize,
    prepare: impl Fn(usize, &mut GroupOptions) + Sync,
    body: impl Fn(Result<Group>) -> T + Sync,
) -> Vec<T> {
    let store = Arc::new(MemoryStore::new());
    let rank = |rank| {
        let mut options = GroupOptions::default();
        equip(&mut options);
        prepare(rank, &mut options);
        body(Group::connect(backends(), store.clone(), rank, size, options))
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..size).map(|it| scope.spawn(move || rank(it))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// One rank's stream, with four elements on it that start as its global rank plus 1.
pub(crate) struct Bench {
    pub(crate) gpu: Gpu,
    pub(crate) stream: Arc<CudaStream>,
    pub(crate) data: CudaSlice<f32>,
}

impl Bench {
    pub(crate) fn new(group: &Group) -> Result<Self> {
        let stream = stream_for(group)?;
        let data = cuda(stream.clone_htod(&[group.global_rank() as f32 + 1.0; 4]))?;
        Ok(Self { gpu: Gpu::of(group.options()), stream, data })
    }

    /// Like [`new`](Self::new), without cudarc's events, which cannot enter a capture.
    pub(crate) fn without_events(group: &Group) -> Result<Self> {
        let bench = Self::new(group)?;
        // SAFETY: these tests order their streams themselves.
        unsafe { bench.stream.context().disable_event_tracking() };
        Ok(bench)
    }

    pub(crate) fn enqueue_sum(&mut self, group: &Group) -> Result<()> {
        group.all_reduce(&mut output(&mut self.data, &self.stream)?, ReduceOp::Sum)
    }

    pub(crate) fn sum(&mut self, group: &Group) -> Result<f32> {
        self.enqueue_sum(group)?;
        self.result(group)
    }

    pub(crate) fn result(&self, group: &Group) -> Result<f32> {
        dist_nccl::wait(group, &self.stream)?;
        let all = cuda(self.stream.clone_dtoh(&self.data))?;
        assert_eq!(all, [all[0]; 4]);
        Ok(all[0])
    }

    pub(crate) fn capture(
        &mut self,
        body: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<CudaGraph> {
        cuda(self.stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL))?;
        body(self)?;
        Ok(cuda(self.stream.end_capture(sys::CUgraphInstantiate_flags(0)))?.unwrap())
    }
}

#[track_caller]
pub(crate) fn eventually(mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < Duration::from_secs(30), "it never happened");
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// The failure that the group comes to with no further call.
#[track_caller]
pub(crate) fn failure_of(group: &Group) -> Error {
    eventually(|| group.failure().is_some());
    group.failure().unwrap()
}

#[track_caller]
pub(crate) fn assert_says(error: &Error, parts: &[&str]) {
    for part in parts {
        assert!(error.to_string().contains(part), "{part:?} is not in: {error}");
    }
}
