//! For tests: a shared library that plays the CUDA driver and NCCL on host memory.
//!
//! Load it before anything looks for the driver, with `dlopen` or `LD_PRELOAD`, and point the
//! setting `nccl.library` at it. Its ranks can be threads or processes. It has 1024 GPUs, or
//! `STAND_IN_GPUS`, so tests in one process can each take their own.
//!
//! It is as awkward as the real libraries are said to be:
//!
//! - A stream is a thread, and the host cannot read a device address.
//! - A non-blocking call returns `ncclInProgress`, and reaches its stream only after some polls.
//!   The per-thread default stream is then not the caller's.
//! - The first message in each direction waits for a handshake, which both ranks must mirror.
//! - A send waits for its receive. Calls that do not match, a collective that only some ranks
//!   captured, and a dead peer are a silent hang.
//! - With the fault `kernels fill the GPU`, it runs NCCL's kernels one at a time, in any order.
//! - Reductions run in ring order and round at each step. Stopped kernels write garbage.
//! - A communicator is freed only when no graph uses it.
//!
//! What the real libraries forbid ends the process with a message: using a freed or busy
//! communicator, revoking one whose last call has not succeeded, leaving an allocation, or
//! allocating, querying or waiting during a capture.
//!
//! ```no_run
//! std::process::Command::new("distctl").env("LD_PRELOAD", dist_nccl_stand_in::path());
//! ```
#![cfg(target_os = "linux")]
#![allow(unsafe_code, non_snake_case)]

/// Exports C functions, and counts their calls for the thread's current GPU.
macro_rules! export {
    ($(fn $name:ident($($argument:tt: $kind:ty),* $(,)?) -> $result:ty $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $kind),*) -> $result {
            crate::gpu::count(stringify!($name));
            $body
        }
    )*};
}

mod arithmetic;
mod driver;
mod gpu;
mod graph;
mod handshake;
mod kernels;
mod memory;
mod nccl;
mod ptx;
mod stream;
mod version;
mod wire;
mod work;

use std::ffi::{CStr, c_char};
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

pub use version::install;

/// The shared library, for a test whose crate has this one as a dev-dependency.
pub fn path() -> PathBuf {
    let test = std::env::current_exe().expect("the test's own path");
    test.with_file_name("libdist_nccl_stand_in.so")
}

export! {
    // The faults are the texts that `Gpu::has` is called with.
    fn standInInject(ordinal: usize, fault: *const c_char) -> () {
        lock(&gpu::numbered(ordinal).faults).push(text(fault));
    }

    fn standInHeal(ordinal: usize) -> () {
        lock(&gpu::numbered(ordinal).faults).clear();
    }

    fn standInCalls(ordinal: usize, function: *const c_char) -> u64 {
        lock(&gpu::numbered(ordinal).calls).get(&*text(function)).copied().unwrap_or(0)
    }

    // It holds for the calling thread.
    fn standInVersion(code: i32) -> () {
        version::VERSION.set(code);
    }
}

fn text(pointer: *const c_char) -> String {
    // SAFETY: only C strings from the caller of an exported function are passed.
    unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned()
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a panic here ends the process")
}

/// Handles are never freed, so that a use after their destruction can be reported.
fn leak<T>(value: T) -> &'static T {
    Box::leak(Box::new(value))
}

fn wait_until(mut done: impl FnMut() -> bool) {
    while !done() {
        std::thread::sleep(Duration::from_micros(200));
    }
}

/// Ends the process, from any thread, so that no test can miss a misuse.
#[track_caller]
fn require(condition: bool, rule: &str) {
    if !condition {
        eprintln!("misuse of the stand-in ({}): {rule}", std::panic::Location::caller());
        std::process::abort();
    }
}
