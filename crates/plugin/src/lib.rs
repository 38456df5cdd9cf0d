//! Backends as shared libraries, so that a program need not be built with MPI or NCCL to use them.
//!
//! - **A C ABI**, in `include/dist_plugin.h`. Host and plugin may come from different compilers,
//!   and a plugin may be written in C.
//! - **One macro.** [`export!`] makes a plugin of any [`Backend`](dist_core::Backend), and a
//!   loaded [`Plugin`] is a `Backend` again.
//! - **Nothing is shared but callbacks.** The store, logging and failure watches are the host's.
//!   No memory changes owner, no panic crosses, and nothing is ever unloaded.
//!
//! Most programs only set `DIST_PLUGIN_PATH` and `DIST_BACKEND`, and `dist_runtime` does this:
//!
//! ```
//! use dist_core::Backend;
//! use dist_plugin::{Plugin, SearchPath};
//!
//! match SearchPath::new("/opt/dist/plugins").find("mpi") {
//!     // SAFETY: only trusted plugins are installed there.
//!     Ok(file) => println!("loaded {}", unsafe { Plugin::load(file) }?.name()),
//!     Err(error) => assert!(error.message().contains("libdist_mpi_plugin")),
//! }
//! # Ok::<(), dist_core::Error>(())
//! ```

#[allow(unsafe_code)]
mod abi;
#[allow(unsafe_code)]
mod convert;
#[allow(unsafe_code)]
mod guest;
#[cfg(test)]
mod header_tests;
#[allow(unsafe_code)]
mod host;
#[allow(unsafe_code)]
mod reply;
mod search;

use std::time::Duration;

use dist_core::Result;
pub use guest::Export;
#[doc(hidden)]
pub use guest::enter as __enter;
pub use host::Plugin;
pub use search::SearchPath;

/// A library that knows a job's processes before they have a store, as MPI does.
///
/// Every process of the job makes the same calls, `identify` first.
pub trait Bootstrap: Send + Sync {
    /// This process's rank, and the number of processes.
    fn identify(&self, timeout: Duration) -> Result<(usize, usize)>;

    /// Returns rank 0's `message` on every rank.
    fn broadcast(&self, message: &[u8], timeout: Duration) -> Result<Vec<u8>>;
}

/// Makes this `cdylib` a plugin. The argument is an [`Export`], evaluated once, at loading.
///
/// Name the crate `dist-NAME-plugin`, and [`SearchPath`] finds its library as `NAME`. A panic
/// inside becomes an error, and `tracing` events go to the host's subscriber.
///
/// ```
/// # use dist_core::{backend::*, *};
/// # #[derive(Debug)]
/// # struct Pigeons;
/// # fn no_loft() -> Error { Error::new(ErrorKind::Unavailable, "this host has no loft") }
/// # impl Backend for Pigeons {
/// #     fn name(&self) -> &str { "pigeons" }
/// #     fn probe(&self, _: &GroupOptions) -> Result<String> { Err(no_loft()) }
/// #     fn connect(&self, _: &Connect) -> Result<Box<dyn Communicator>> { Err(no_loft()) }
/// # }
/// dist_plugin::export!(dist_plugin::Export::host(Pigeons));
/// # fn main() {}
/// ```
#[macro_export]
macro_rules! export {
    ($export:expr $(,)?) => {
        const _: () = {
            #[cfg(panic = "abort")]
            ::core::compile_error!(
                "build a plugin with panic = \"unwind\", or it can kill its host"
            );

            #[allow(unsafe_code)]
            #[unsafe(no_mangle)]
            unsafe extern "C" fn dist_plugin_v1(
                host: *const ::core::ffi::c_void,
                reply: *const ::core::ffi::c_void,
            ) -> *const ::core::ffi::c_void {
                let make = || $export;
                // SAFETY: the host's arguments are passed on.
                unsafe { $crate::__enter(host, reply, make) }
            }
        };
    };
}
