//! The few CUDA driver calls that the backend makes.
#![allow(unsafe_code)]

use std::ffi::{CString, c_int, c_void};
use std::sync::OnceLock;

use cudarc::driver::{DriverError, result, sys};
use dist_core::backend::RawBuf;
use dist_core::{Error, ErrorKind, Result};

use crate::sys::Stream;

/// The first driver with every function used here. cudarc panics on one that is missing.
const OLDEST: c_int = 11040;

/// cudarc binds this function under a different name for each CUDA version. Drivers keep the first.
type CaptureInfo = unsafe extern "C" fn(Stream, *mut c_int, *mut u64) -> sys::CUresult;

#[cold]
pub(crate) fn failed(action: &str, cause: DriverError) -> Error {
    let words = cause.error_string().map_or("unknown error".into(), |text| text.to_string_lossy());
    Error::new(ErrorKind::Backend, format!("CUDA cannot {action}: {words} ({:?})", cause.0))
        .with_vendor_code(cause.0 as i64)
}

/// The loaded and initialised driver.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Driver {
    version: c_int,
    pub(crate) gpus: c_int,
    capture_info: CaptureInfo,
}

impl Driver {
    pub(crate) fn get() -> Result<Self> {
        static DRIVER: OnceLock<Result<Driver, String>> = OnceLock::new();
        let driver = DRIVER.get_or_init(Self::load).clone();
        driver.map_err(|message| Error::new(ErrorKind::Unavailable, message))
    }

    fn load() -> Result<Self, String> {
        // SAFETY: loading runs only the driver's initialisers.
        let open = |name| unsafe { libloading::Library::new(name) };
        // In cudarc's order, so that both get the same library. It panics if there is none.
        let library = open("libcuda.so").or_else(|_| open("libcuda.so.1")).map_err(|cause| {
            format!(
                "cannot load the NVIDIA driver\n  the loader's path: {cause}\n  install the \
                 driver; in a container, pass the GPUs in, as with `docker run --gpus all`"
            )
        })?;
        let library: &'static _ = Box::leak(Box::new(library));
        let unusable = |cause| {
            format!(
                "{}\n  check `nvidia-smi` and CUDA_VISIBLE_DEVICES, and that the CUDA toolkit's \
                 `stubs` directory is not on the loader's path",
                failed("start", cause).message()
            )
        };
        result::init().map_err(unusable)?;
        let mut version = 0;
        // SAFETY: it writes one integer.
        unsafe { sys::cuDriverGetVersion(&mut version) }.result().map_err(unusable)?;
        // SAFETY: this is the function's type, and the library is never unloaded.
        match unsafe { library.get::<CaptureInfo>(b"cuStreamGetCaptureInfo") } {
            Ok(capture_info) if version >= OLDEST => {
                let gpus = result::device::get_count().map_err(unusable)?;
                Ok(Self { version, gpus, capture_info: *capture_info })
            }
            _ => Err(format!(
                "the NVIDIA driver is for CUDA {}; install one for {} or later",
                release(version),
                release(OLDEST)
            )),
        }
    }

    pub(crate) fn release(&self) -> String {
        release(self.version)
    }

    pub(crate) fn check_ordinal(&self, ordinal: u32) -> Result<c_int> {
        c_int::try_from(ordinal).ok().filter(|&ordinal| ordinal < self.gpus).ok_or_else(|| {
            let message = format!(
                "there is no cuda:{ordinal}: {} GPUs are visible\n  \
                 start fewer ranks on this node, or list more GPUs in CUDA_VISIBLE_DEVICES",
                self.gpus
            );
            Error::new(ErrorKind::Unavailable, message)
        })
    }

    /// The primary context of a GPU. Like CUDA's runtime, we keep it until the process ends.
    pub(crate) fn open(self, ordinal: u32) -> Result<Gpu> {
        let failed = |cause| failed(&format!("open cuda:{ordinal}"), cause);
        let device = result::device::get(self.check_ordinal(ordinal)?).map_err(failed)?;
        let mut uuid = sys::CUuuid { bytes: [0; 16] };
        // SAFETY: the device is valid. This form of the call tells MIG instances apart.
        unsafe { sys::cuDeviceGetUuid_v2(&mut uuid, device) }.result().map_err(failed)?;
        // SAFETY: the device is valid.
        let context = unsafe { result::primary_ctx::retain(device) }.map_err(failed)?;
        let uuid = u128::from_be_bytes(uuid.bytes.map(|byte| byte as u8));
        Ok(Gpu { context: Shared(context), capture_info: self.capture_info, ordinal, uuid })
    }
}

fn release(version: c_int) -> String {
    format!("{}.{}", version / 1000, version % 1000 / 10)
}

/// A handle of CUDA's or NCCL's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Shared<T>(pub(crate) T);

// SAFETY: these handles are tied to no thread, and every use is an unsafe call with its own reason.
unsafe impl<T> Send for Shared<*mut T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Shared<*mut T> {}

/// One GPU's context.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Gpu {
    context: Shared<sys::CUcontext>,
    capture_info: CaptureInfo,
    pub(crate) ordinal: u32,
    pub(crate) uuid: u128,
}

/// Puts the thread's earlier context back when dropped.
pub(crate) struct Entered(Option<sys::CUcontext>);

impl Drop for Entered {
    #[inline]
    fn drop(&mut self) {
        if let Some(earlier) = self.0 {
            // SAFETY: it was this thread's context a moment ago.
            let _ = unsafe { result::ctx::set_current(earlier) };
        }
    }
}

impl Gpu {
    /// Makes this GPU the thread's current one, which all calls below need.
    #[inline]
    pub(crate) fn enter(&self) -> Result<Entered> {
        let failed = |cause| failed("select the GPU", cause);
        let earlier = result::ctx::get_current().map_err(failed)?;
        if earlier == Some(self.context.0) {
            return Ok(Entered(None));
        }
        // SAFETY: the context is never released.
        unsafe { result::ctx::set_current(self.context.0) }.map_err(failed)?;
        Ok(Entered(earlier))
    }

    /// The id of the graph capture that `stream` is part of, if any.
    ///
    /// # Safety
    /// The stream must be valid.
    #[inline]
    pub(crate) unsafe fn capture_of(&self, stream: Stream) -> Result<Option<u64>> {
        let (mut status, mut id) = (0, 0);
        // SAFETY: the caller vouches for the stream.
        unsafe { (self.capture_info)(stream, &mut status, &mut id) }
            .result()
            .map_err(|cause| failed("use the call's stream", cause))?;
        Ok((status != 0).then_some(id))
    }
}

/// Keeps this thread's CUDA calls from invalidating another thread's graph capture.
pub(crate) fn stay_out_of_captures() {
    let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
    // SAFETY: it swaps one value. It fails only for a mode that does not exist.
    let _ = unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) };
}

/// Turns the result of a query into whether the work is done.
pub(crate) fn is_done(query: Result<(), DriverError>) -> Result<bool> {
    match query {
        Ok(()) => Ok(true),
        Err(DriverError(sys::CUresult::CUDA_ERROR_NOT_READY)) => Ok(false),
        Err(cause) => Err(failed("finish the stream's work", cause)),
    }
}

/// Enqueues a copy of `from` to `to`.
///
/// # Safety
/// Both must be valid device memory of one length, and the stream valid.
pub(crate) unsafe fn copy(from: RawBuf, to: RawBuf) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { result::memcpy_dtod_async(to.ptr as _, from.ptr as _, from.bytes(), to.stream.cast()) }
        .map_err(|cause| failed("copy", cause))
}

/// A stream that does not wait for the legacy default stream.
#[derive(Debug)]
pub(crate) struct OwnedStream(Shared<sys::CUstream>);

impl OwnedStream {
    pub(crate) fn new() -> Result<Self> {
        let stream = result::stream::create(result::stream::StreamKind::NonBlocking);
        stream.map(|stream| Self(Shared(stream))).map_err(|cause| failed("create a stream", cause))
    }

    pub(crate) fn handle(&self) -> Stream {
        self.0.0.cast()
    }
}

impl Drop for OwnedStream {
    fn drop(&mut self) {
        // SAFETY: the stream is ours. CUDA finishes its work first, and this does not wait.
        let _ = unsafe { result::stream::destroy(self.0.0) };
    }
}

/// A mark in a stream.
#[derive(Debug)]
pub(crate) struct Event(Shared<sys::CUevent>);

impl Event {
    pub(crate) fn new() -> Result<Self> {
        let event = result::event::create(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING);
        event.map(|event| Self(Shared(event))).map_err(|cause| failed("create an event", cause))
    }

    /// # Safety
    /// The stream must be valid.
    #[inline]
    pub(crate) unsafe fn record(&self, stream: Stream) -> Result<()> {
        // SAFETY: the event is ours, and the caller vouches for the stream.
        unsafe { result::event::record(self.0.0, stream.cast()) }
            .map_err(|cause| failed("record an event on the call's stream", cause))
    }

    /// Makes later work on `stream` wait for the mark. The host does not wait.
    ///
    /// # Safety
    /// The stream must be valid.
    pub(crate) unsafe fn hold_back(&self, stream: Stream) -> Result<()> {
        let flags = sys::CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT;
        // SAFETY: the event is ours, and the caller vouches for the stream.
        unsafe { result::stream::wait_event(stream.cast(), self.0.0, flags) }
            .map_err(|cause| failed("order two streams", cause))
    }

    pub(crate) fn is_passed(&self) -> Result<bool> {
        // SAFETY: the event is ours.
        is_done(unsafe { result::event::query(self.0.0) })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours. CUDA frees a pending one later.
        let _ = unsafe { result::event::destroy(self.0.0) };
    }
}

/// Device memory. Dropping it waits for the GPU.
#[derive(Debug)]
pub(crate) struct Memory(pub(crate) sys::CUdeviceptr);

impl Memory {
    pub(crate) fn new(bytes: usize, purpose: &str) -> Result<Self> {
        // SAFETY: Rust never reads this memory.
        let memory = unsafe { result::malloc_sync(bytes) };
        memory
            .map(Self)
            .map_err(|cause| failed(&format!("allocate {bytes} bytes {purpose}"), cause))
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: the memory is ours.
        let _ = unsafe { result::free_sync(self.0) };
    }
}

/// Compiled kernels.
#[derive(Debug)]
pub(crate) struct Module(Shared<sys::CUmodule>);

/// A kernel of a [`Module`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct Kernel(Shared<sys::CUfunction>);

impl Module {
    pub(crate) fn compile(ptx: String) -> Result<Self> {
        let ptx = CString::new(ptx).expect("our PTX has no NUL");
        // SAFETY: the image is terminated text.
        let module = unsafe { result::module::load_data(ptx.as_ptr().cast()) };
        module.map(|module| Self(Shared(module))).map_err(|cause| failed("compile a kernel", cause))
    }

    pub(crate) fn kernel(&self, name: String) -> Result<Kernel> {
        let name = CString::new(name).expect("our kernels' names have no NUL");
        // SAFETY: the module is ours.
        let kernel = unsafe { result::module::get_function(self.0.0, name) };
        kernel.map(|kernel| Kernel(Shared(kernel))).map_err(|cause| failed("load a kernel", cause))
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: the module is ours.
        let _ = unsafe { result::module::unload(self.0.0) };
    }
}

impl Kernel {
    /// Enqueues at least `threads` threads.
    ///
    /// # Safety
    /// The module must be alive, the stream valid, and the arguments as the kernel needs them.
    pub(crate) unsafe fn launch<const N: usize>(
        self,
        threads: usize,
        mut arguments: [u64; N],
        stream: Stream,
    ) -> Result<()> {
        const BLOCK: u32 = 256;
        let grid = (threads.div_ceil(BLOCK as usize) as u32, 1, 1);
        let mut arguments = arguments.each_mut().map(|it| std::ptr::from_mut(it).cast::<c_void>());
        // SAFETY: the caller's promise. CUDA copies the arguments before it returns.
        unsafe {
            result::launch_kernel(self.0.0, grid, (BLOCK, 1, 1), 0, stream.cast(), &mut arguments)
        }
        .map_err(|cause| failed("launch a kernel", cause))
    }
}
