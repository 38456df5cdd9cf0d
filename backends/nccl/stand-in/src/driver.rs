//! The CUDA driver's functions, as far as the backend and cudarc's safe types call them.
#![allow(clippy::unit_arg, reason = "`ok(action)` is a call that cannot fail")]

use std::ffi::{c_char, c_void};
use std::sync::Mutex;

use crate::gpu::{self, Gpu, require_no_capture};
use crate::graph::{Capture, Graph};
use crate::ptx::{Kernel, Module};
use crate::stream::{On, Stream};
use crate::work::Mark;
use crate::{leak, lock, memory, require, text};

const OK: i32 = 0;
const OUT_OF_MEMORY: i32 = 2;
const NO_DEVICE: i32 = 100;
const NOT_FOUND: i32 = 500;
const NOT_READY: i32 = 600;
const ILLEGAL_ADDRESS: i32 = 700;
const RELAXED: i32 = 2;

struct Event {
    gpu: &'static Gpu,
    /// The last mark, and the capture that it was made in.
    recorded: Mutex<Option<(Mark, Option<Capture>)>>,
}

/// Stores a result where C wants it, which may be uninitialised.
fn give<T>(place: *mut T, value: T) -> i32 {
    // SAFETY: only result pointers from the caller of an exported function are passed.
    unsafe { place.write(value) };
    OK
}

fn readiness(ready: bool) -> i32 {
    require_no_capture();
    match ready {
        _ if gpu::current().has("a kernel crashed") => ILLEGAL_ADDRESS,
        true => OK,
        false => NOT_READY,
    }
}

fn ok((): ()) -> i32 {
    OK
}

export! {
    fn cuInit(_: u32) -> i32 { if gpu::ALL.is_empty() { NO_DEVICE } else { OK } }
    fn cuDriverGetVersion(version: *mut i32) -> i32 { give(version, 13000) }
    fn cuGetErrorString(code: i32, words: *mut *const c_char) -> i32 {
        let meaning = match code {
            OUT_OF_MEMORY => c"out of memory",
            NO_DEVICE => c"no CUDA-capable device is detected",
            ILLEGAL_ADDRESS => c"an illegal memory access was encountered",
            _ => c"some error",
        };
        give(words, meaning.as_ptr())
    }

    fn cuDeviceGetCount(count: *mut i32) -> i32 { give(count, gpu::ALL.len() as i32) }
    fn cuDeviceGet(device: *mut i32, ordinal: i32) -> i32 { give(device, ordinal) }
    // Only whether there are memory pools is asked, and only that answer has to be "no".
    fn cuDeviceGetAttribute(value: *mut i32, _: i32, _: i32) -> i32 { give(value, 0) }
    fn cuDeviceGetName(name: *mut [u8; 9], _: i32, _: i32) -> i32 { give(name, *b"stand-in\0") }
    fn cuDeviceGetUuid_v2(uuid: *mut [u8; 16], device: i32) -> i32 {
        give(uuid, (device as u128).to_be_bytes())
    }
    fn cuDevicePrimaryCtxRetain(context: *mut &'static Gpu, device: i32) -> i32 {
        give(context, gpu::numbered(device as usize))
    }
    fn cuDevicePrimaryCtxRelease_v2(_: i32) -> i32 { OK }
    fn cuCtxGetCurrent(context: *mut Option<&'static Gpu>) -> i32 {
        give(context, gpu::CURRENT.get())
    }
    fn cuCtxSetCurrent(context: Option<&'static Gpu>) -> i32 { ok(gpu::CURRENT.set(context)) }
    fn cuCtxSynchronize() -> i32 {
        require_no_capture();
        ok(gpu::current().synchronize())
    }

    fn cuMemAlloc_v2(address: *mut u64, bytes: usize) -> i32 {
        require_no_capture();
        match gpu::current().has("out of memory") {
            true => OUT_OF_MEMORY,
            false => give(address, memory::allocate(bytes)),
        }
    }
    fn cuMemFree_v2(address: u64) -> i32 {
        require_no_capture();
        gpu::current().synchronize();
        ok(memory::free(address))
    }
    fn cuMemcpyHtoDAsync_v2(to: u64, from: *const u8, bytes: usize, on: On) -> i32 {
        // SAFETY: the caller passes that many bytes.
        let copy = unsafe { std::slice::from_raw_parts(from, bytes) }.to_vec();
        ok(Stream::named(on).push(move || memory::write(to, &copy)))
    }
    // Like a copy to pageable memory, it returns when it is done.
    fn cuMemcpyDtoHAsync_v2(to: *mut u8, from: u64, bytes: usize, on: On) -> i32 {
        require_no_capture();
        Stream::named(on).mark().wait();
        // SAFETY: the caller passes room for that many bytes.
        ok(unsafe { to.copy_from(memory::read(from, bytes).as_ptr(), bytes) })
    }
    fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, bytes: usize, on: On) -> i32 {
        ok(Stream::named(on).push(move || memory::write(to, &memory::read(from, bytes))))
    }
    fn cuMemsetD8Async(to: u64, byte: u8, bytes: usize, on: On) -> i32 {
        ok(Stream::named(on).push(move || memory::write(to, &vec![byte; bytes])))
    }

    fn cuStreamCreate(out: *mut &'static Stream, _: u32) -> i32 { give(out, Stream::create()) }
    fn cuStreamDestroy_v2(stream: &Stream) -> i32 { ok(stream.destroy()) }
    fn cuStreamQuery(on: On) -> i32 { readiness(Stream::named(on).is_idle()) }
    fn cuStreamSynchronize(on: On) -> i32 {
        require_no_capture();
        ok(Stream::named(on).mark().wait())
    }
    fn cuLaunchHostFunc(on: On, function: extern "C" fn(usize), argument: usize) -> i32 {
        ok(Stream::named(on).push(move || function(argument)))
    }
    fn cuStreamWaitEvent(on: On, event: &Event, _: u32) -> i32 {
        let stream = Stream::named(on);
        let Some((mark, capture)) = lock(&event.recorded).clone() else { return OK };
        let rule = "a dependency may not cross the edge of a capture";
        let Some(theirs) = capture else {
            require(stream.capture().is_none(), rule);
            return ok(stream.push(move || mark.wait()));
        };
        let mut ours = stream.capture();
        let ours = ours.get_or_insert_with(|| theirs.clone());
        require(ours.id == theirs.id && theirs.is_open(), rule);
        ok(ours.wait_for(&theirs))
    }

    fn cuEventCreate(event: *mut &'static Event, _: u32) -> i32 {
        give(event, leak(Event { gpu: gpu::current(), recorded: Mutex::default() }))
    }
    fn cuEventDestroy_v2(_: &Event) -> i32 { OK }
    fn cuEventRecord(event: &Event, on: On) -> i32 {
        let stream = Stream::named(on);
        require(std::ptr::eq(event.gpu, stream.gpu), "an event and its stream share a context");
        ok(*lock(&event.recorded) = Some((stream.mark(), stream.capture().clone())))
    }
    fn cuEventQuery(event: &Event) -> i32 {
        let Some((mark, capture)) = lock(&event.recorded).clone() else { return OK };
        require(capture.is_none(), "an event that was recorded in a capture cannot be queried");
        readiness(mark.is_passed())
    }

    fn cuThreadExchangeStreamCaptureMode(mode: &mut i32) -> i32 {
        ok(*mode = if gpu::IGNORES_CAPTURES.replace(*mode == RELAXED) { RELAXED } else { 0 })
    }
    fn cuStreamGetCaptureInfo(on: On, status: *mut i32, id: *mut u64) -> i32 {
        let capture = Stream::named(on).capture().as_ref().map(|capture| capture.id);
        give(id, capture.unwrap_or(0));
        give(status, capture.is_some().into())
    }
    fn cuStreamBeginCapture_v2(on: On, _: i32) -> i32 { ok(Stream::named(on).begin_capture()) }
    fn cuStreamEndCapture(on: On, graph: *mut Box<Graph>) -> i32 {
        give(graph, Box::new(Stream::named(on).end_capture()))
    }
    fn cuGraphInstantiateWithFlags(runnable: *mut Box<Graph>, graph: &Graph, _: u64) -> i32 {
        give(runnable, Box::new(graph.clone()))
    }
    fn cuGraphLaunch(runnable: &Graph, on: On) -> i32 {
        let graph = runnable.clone();
        ok(Stream::named(on).push(move || graph.run()))
    }
    fn cuGraphExecDestroy(_: Box<Graph>) -> i32 { OK }
    fn cuGraphDestroy(_: Box<Graph>) -> i32 { OK }

    fn cuModuleLoadData(module: *mut &'static Module, ptx: *const c_char) -> i32 {
        require_no_capture();
        give(module, leak(Module::parse(text(ptx).leak())))
    }
    fn cuModuleUnload(_: &Module) -> i32 { OK }
    fn cuModuleGetFunction(
        kernel: *mut &'static Kernel, module: &'static Module, name: *const c_char,
    ) -> i32 {
        module.kernel(&text(name)).map_or(NOT_FOUND, |found| give(kernel, found))
    }
    fn cuLaunchKernel(
        kernel: &'static Kernel, blocks: u32, _: u32, _: u32, block: u32, _: u32, _: u32, _: u32,
        on: On, arguments: *const &u64, _: *mut c_void,
    ) -> i32 {
        require(blocks > 0 && (1..=1024).contains(&block), "a launch needs a valid shape");
        // SAFETY: there is a pointer for each parameter, and all of those are 64 bits wide.
        let arguments = unsafe { std::slice::from_raw_parts(arguments, kernel.parameters.len()) };
        let arguments: Vec<u64> = arguments.iter().map(|argument| **argument).collect();
        let stream = Stream::named(on);
        stream.wait_for_room();
        ok(stream.push(move || {
            crate::wait_until(|| !stream.gpu.has("our kernels are slow"));
            kernel.run(blocks, block, &arguments);
        }))
    }
}
