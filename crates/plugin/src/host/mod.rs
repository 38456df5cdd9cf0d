//! The side that loads plugins.

mod communicator;
mod library;
mod services;

use std::path::{Path, PathBuf};
use std::time::Duration;

use dist_core::backend::{Backend, Communicator, Connect};
use dist_core::{Error, ErrorKind, GroupOptions, Result};

use self::communicator::Loaded;
use crate::Bootstrap;
use crate::abi::{self, Bytes, Handle, Reply, Status};
use crate::convert::to_nanos;
use crate::reply::demand;

/// A backend in a shared library. The library stays loaded for the life of the process.
///
/// Its backend is not told of the rank's calls in other groups or on a device: there,
/// [`Connect::pending_calls`] lists nothing and [`Connect::device_tally`] is absent.
#[derive(Clone, Debug)]
pub struct Plugin {
    name: String,
    path: PathBuf,
    functions: Functions,
}

/// A plugin's table, and those of its functions that cannot be null.
#[derive(Clone, Copy, Debug)]
struct Functions {
    table: abi::Table,
    probe: unsafe extern "C" fn(*const abi::Options, *const Reply) -> Status,
    connect: unsafe extern "C" fn(*const abi::Connect, *mut Handle, *const Reply) -> Status,
    run: unsafe extern "C" fn(
        Handle,
        *const abi::Op,
        usize,
        *const abi::Context,
        *const Reply,
    ) -> Status,
    abort: unsafe extern "C" fn(Handle, *const abi::Error),
    destroy: unsafe extern "C" fn(Handle),
}

impl Functions {
    /// The error is the name of what the table lacks.
    fn of(table: abi::Table) -> Result<Self, &'static str> {
        if table.name.ptr.is_null() || table.name.len == 0 {
            return Err("name");
        }
        Ok(Self {
            table,
            probe: table.probe.ok_or("probe")?,
            connect: table.connect.ok_or("connect")?,
            run: table.run.ok_or("run")?,
            abort: table.abort.ok_or("abort")?,
            destroy: table.destroy.ok_or("destroy")?,
        })
    }
}

impl Plugin {
    /// Loads the plugin at `path`, which must name a directory too: write `./libx.so`.
    ///
    /// # Safety
    /// Loading runs the library's code, and everything after trusts it to keep to the header.
    pub unsafe fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        // SAFETY: the caller's promise.
        unsafe { Self::open(path) }.map_err(|reason| {
            let message = format!("cannot load the plugin {}: {reason}", path.display());
            Error::new(ErrorKind::Unavailable, message)
        })
    }

    /// # Safety
    /// As for [`load`](Self::load).
    unsafe fn open(path: &Path) -> Result<Self, String> {
        // SAFETY: the caller's promise.
        let entry = unsafe { library::entry_of(path) }?;
        let mut table = std::ptr::null();
        let started = demand(|reply| {
            // SAFETY: the symbol's name says that it is this version's entry.
            table = unsafe { entry(&services::HOST, reply) };
            if table.is_null() { abi::FAILED } else { abi::OK }
        });
        started.map_err(|error| error.to_string())?;
        // SAFETY: the entry returned a table, and a table is valid as zeroes.
        let table = unsafe { abi::read_sized(table) };
        let functions = Functions::of(table)
            .map_err(|field| format!("its table has no `{field}`; is the table's `size` set?"))?;
        if !matches!(table.memory, abi::MEMORY_HOST | abi::MEMORY_CUDA) {
            return Err(format!("it is for memory of kind {}; use a newer dist", table.memory));
        }
        // SAFETY: the name lives as long as the process.
        Ok(Self { name: unsafe { table.name.text() }, path: path.to_owned(), functions })
    }

    /// The file that it was loaded from.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whether it runs the calls on device memory, beside another backend for host memory.
    pub fn is_device_backend(&self) -> bool {
        self.functions.table.memory != abi::MEMORY_HOST
    }

    fn cannot_bootstrap(&self) -> Error {
        let message = format!("the plugin {} cannot introduce a job's ranks", self.path.display());
        Error::new(ErrorKind::Unsupported, message)
    }
}

impl Backend for Plugin {
    fn name(&self) -> &str {
        &self.name
    }

    fn works_in_place(&self) -> bool {
        self.functions.table.promises & abi::WORKS_IN_PLACE != 0
    }

    fn probe(&self, options: &GroupOptions) -> Result<String> {
        let found = abi::Options::lend(options, |options| {
            // SAFETY: all that is lent outlives the call.
            demand(|reply| unsafe { (self.functions.probe)(options, reply) })
        })?;
        Ok(String::from_utf8_lossy(&found).into_owned())
    }

    fn connect(&self, request: &Connect) -> Result<Box<dyn Communicator>> {
        // SAFETY: all that is lent outlives the call.
        let opened = Loaded::open(self.functions, request, |request, handle, reply| unsafe {
            (self.functions.connect)(request, handle, reply)
        })?;
        opened.ok_or_else(|| Error::new(ErrorKind::Backend, "the plugin gave no communicator"))
    }
}

/// Fails with [`ErrorKind::Unsupported`] unless the plugin was exported with a bootstrap.
impl Bootstrap for Plugin {
    fn identify(&self, timeout: Duration) -> Result<(usize, usize)> {
        let identify = self.functions.table.identify.ok_or_else(|| self.cannot_bootstrap())?;
        let (mut rank, mut size) = (0, 0);
        // SAFETY: both numbers outlive the call.
        demand(|reply| unsafe { identify(to_nanos(timeout), &mut rank, &mut size, reply) })?;
        Ok((rank, size))
    }

    fn broadcast(&self, message: &[u8], timeout: Duration) -> Result<Vec<u8>> {
        let broadcast = self.functions.table.broadcast.ok_or_else(|| self.cannot_bootstrap())?;
        // SAFETY: the message outlives the call.
        demand(|reply| unsafe { broadcast(Bytes::lend(message), to_nanos(timeout), reply) })
    }
}
