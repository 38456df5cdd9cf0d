//! The side that is a plugin: the C functions behind [`export!`](crate::export).
//!
//! Every function here is called by a host that keeps to the header, which is the reason for
//! each `unsafe` block that gives no other.

mod logger;
mod request;

use std::ffi::c_void;
use std::fmt;
use std::sync::OnceLock;

use dist_core::Result;
use dist_core::backend::{Backend, Communicator, Connect, SharedMemory};

use self::request::{Watches, with_request};
use crate::Bootstrap;
use crate::abi::{self, Bytes, Handle, Reply, Status};
use crate::convert::{from_nanos, to_nanos};
use crate::reply::{DONE, answer, guard};

/// What [`export!`](crate::export) makes a plugin of.
pub struct Export {
    backend: Box<dyn Backend>,
    memory: u32,
    bootstrap: Option<Box<dyn Bootstrap>>,
}

impl Export {
    /// A backend for host memory.
    pub fn host(backend: impl Backend + 'static) -> Self {
        Self { backend: Box::new(backend), memory: abi::MEMORY_HOST, bootstrap: None }
    }

    /// A backend for CUDA memory.
    pub fn cuda(backend: impl Backend + 'static) -> Self {
        Self { memory: abi::MEMORY_CUDA, ..Self::host(backend) }
    }

    /// Also offers a way for ranks to meet before they have a store.
    #[must_use]
    pub fn with_bootstrap(self, bootstrap: impl Bootstrap + 'static) -> Self {
        Self { bootstrap: Some(Box::new(bootstrap)), ..self }
    }
}

impl fmt::Debug for Export {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Export").field(&self.backend).finish()
    }
}

struct Exported {
    export: Export,
    /// How errors refer to this plugin.
    title: String,
    table: abi::Table,
}

/// Each shared library has its own copy of this.
static EXPORTED: OnceLock<Exported> = OnceLock::new();

fn exported() -> &'static Exported {
    EXPORTED.get().expect("the host got these functions from the entry")
}

/// The body of `dist_plugin_v1`.
///
/// # Safety
/// The arguments are as the header describes.
pub unsafe fn enter(
    host: *const c_void,
    reply: *const c_void,
    make: fn() -> Export,
) -> *const c_void {
    // SAFETY: see the module's note.
    let host = unsafe { *host.cast::<abi::Host>() };
    let start = || {
        // A plugin may have chosen a subscriber of its own.
        let _ = tracing::subscriber::set_global_default(logger::Logger(host));
        let export = make();
        let name: &str = export.backend.name().to_owned().leak();
        let bootstraps = export.bootstrap.is_some();
        let in_place = if export.backend.works_in_place() { abi::WORKS_IN_PLACE } else { 0 };
        let table = abi::Table {
            size: size_of::<abi::Table>(),
            name: Bytes::lend(name),
            memory: export.memory,
            probe: Some(probe),
            connect: Some(connect),
            run: Some(run),
            abort: Some(abort),
            destroy: Some(destroy),
            failure: Some(failure),
            departure: Some(departure),
            waited_ns: Some(waited_ns),
            alloc_shared: Some(alloc_shared),
            free_shared: Some(free_shared),
            derive: Some(derive),
            identify: bootstraps.then_some(identify),
            broadcast: bootstraps.then_some(broadcast),
            promises: abi::EXACT_INTEGER_AVG | abi::COMPARES_LABELS | in_place,
        };
        Exported { export, title: format!("the plugin {name}"), table }
    };
    let mut table = std::ptr::null();
    // SAFETY: see the module's note.
    unsafe {
        answer("it", reply.cast(), || {
            table = &raw const EXPORTED.get_or_init(start).table;
            Ok(DONE)
        })
    };
    table.cast()
}

/// # Safety
/// `reply` is valid.
#[inline]
unsafe fn serve(reply: *const Reply, work: impl FnOnce() -> Result<Option<Vec<u8>>>) -> Status {
    // SAFETY: the caller's promise.
    unsafe { answer(&exported().title, reply, work) }
}

/// For the functions that cannot return an error.
fn serve_quietly<T: Default>(work: impl FnOnce() -> T) -> T {
    guard(&exported().title, work)
        .inspect_err(|error| tracing::error!("{error}"))
        .unwrap_or_default()
}

/// What a communicator's handle points to.
struct Opened {
    communicator: Box<dyn Communicator>,
    members: usize,
    /// After the communicator, which may poll them as it is dropped.
    _watches: Watches,
}

/// # Safety
/// `handle` came from `open`, and is not destroyed during `'a`.
unsafe fn opened<'a>(handle: Handle) -> &'a Opened {
    // SAFETY: the caller's promise.
    unsafe { &*handle.cast() }
}

/// # Safety
/// `request` is valid and `handle` is writable.
unsafe fn open(
    request: *const abi::Connect,
    handle: *mut Handle,
    how: impl FnOnce(&Connect) -> Result<Option<Box<dyn Communicator>>>,
) -> Result<Option<Vec<u8>>> {
    // SAFETY: the caller's promise.
    unsafe {
        let (Some(communicator), watches) = with_request(&*request, how)? else { return Ok(None) };
        let opened = Opened { communicator, members: (*request).member_count, _watches: watches };
        handle.write(Box::into_raw(Box::new(opened)).cast());
    }
    Ok(DONE)
}

unsafe extern "C" fn probe(options: *const abi::Options, reply: *const Reply) -> Status {
    let backend = &exported().export.backend;
    // SAFETY: see the module's note.
    unsafe { serve(reply, || Ok(Some(backend.probe(&(*options).read()?)?.into_bytes()))) }
}

unsafe extern "C" fn connect(
    request: *const abi::Connect,
    handle: *mut Handle,
    reply: *const Reply,
) -> Status {
    let backend = &exported().export.backend;
    // SAFETY: see the module's note.
    unsafe { serve(reply, || open(request, handle, |request| backend.connect(request).map(Some))) }
}

unsafe extern "C" fn derive(
    parent: Handle,
    how: *const abi::Derivation,
    request: *const abi::Connect,
    handle: *mut Handle,
    reply: *const Reply,
) -> Status {
    // SAFETY: see the module's note.
    unsafe {
        serve(reply, || {
            let Some(how) = (*how).read() else { return Ok(None) };
            open(request, handle, |request| opened(parent).communicator.derive(how, request))
        })
    }
}

unsafe extern "C" fn run(
    handle: Handle,
    ops: *const abi::Op,
    count: usize,
    context: *const abi::Context,
    reply: *const Reply,
) -> Status {
    // SAFETY: see the module's note; the header's rules for `run` are `Communicator::run`'s.
    unsafe {
        serve(reply, || {
            let Opened { communicator, members, .. } = opened(handle);
            let op = |index: usize| {
                abi::read_sized(ops.byte_add(index * ops.cast::<usize>().read())).read(*members)
            };
            let run = |ops: &[_]| communicator.run(ops, (*context).read()).map(|()| DONE);
            match count {
                1 => run(&[op(0)?]),
                _ => run(&(0..count).map(op).collect::<Result<Vec<_>>>()?),
            }
        })
    }
}

unsafe extern "C" fn abort(handle: Handle, cause: *const abi::Error) {
    // SAFETY: see the module's note.
    serve_quietly(|| unsafe { opened(handle).communicator.abort(&abi::Error::read(cause)) });
}

unsafe extern "C" fn destroy(handle: Handle) {
    // SAFETY: the handle came from `open`, and this is its last use.
    serve_quietly(|| drop(unsafe { Box::from_raw(handle.cast::<Opened>()) }));
}

unsafe extern "C" fn failure(handle: Handle, reply: *const Reply) -> Status {
    // SAFETY: see the module's note.
    unsafe { serve(reply, || opened(handle).communicator.failure().map_or(Ok(DONE), Err)) }
}

unsafe extern "C" fn departure(handle: Handle, rank: usize, reply: *const Reply) -> Status {
    // SAFETY: see the module's note.
    unsafe { serve(reply, || opened(handle).communicator.departure(rank).map_or(Ok(DONE), Err)) }
}

unsafe extern "C" fn waited_ns(handle: Handle) -> u64 {
    // SAFETY: see the module's note.
    serve_quietly(|| to_nanos(unsafe { opened(handle) }.communicator.waited()))
}

unsafe extern "C" fn alloc_shared(
    handle: Handle,
    bytes: usize,
    context: *const abi::Context,
    memory: *mut *mut u8,
    memory_handle: *mut Handle,
    reply: *const Reply,
) -> Status {
    // SAFETY: see the module's note.
    unsafe {
        serve(reply, || {
            let given = opened(handle).communicator.alloc_shared(bytes, (*context).read())?;
            let Some(given) = given else { return Ok(None) };
            let given = Box::into_raw(Box::new(given));
            // Indexing checks that there is as much as the host will use.
            memory.write((&mut **given)[..bytes].as_mut_ptr());
            memory_handle.write(given.cast());
            Ok(DONE)
        })
    }
}

unsafe extern "C" fn free_shared(handle: Handle) {
    // SAFETY: the handle came from `alloc_shared`, and this is its last use.
    serve_quietly(|| drop(unsafe { Box::from_raw(handle.cast::<Box<dyn SharedMemory>>()) }));
}

unsafe extern "C" fn identify(
    timeout_ns: u64,
    rank: *mut usize,
    size: *mut usize,
    reply: *const Reply,
) -> Status {
    let Some(bootstrap) = &exported().export.bootstrap else { return abi::NONE };
    // SAFETY: see the module's note.
    unsafe {
        serve(reply, || {
            (*rank, *size) = bootstrap.identify(from_nanos(timeout_ns))?;
            Ok(DONE)
        })
    }
}

unsafe extern "C" fn broadcast(message: Bytes, timeout_ns: u64, reply: *const Reply) -> Status {
    let Some(bootstrap) = &exported().export.bootstrap else { return abi::NONE };
    // SAFETY: see the module's note.
    unsafe { serve(reply, || bootstrap.broadcast(message.get(), from_nanos(timeout_ns)).map(Some)) }
}
