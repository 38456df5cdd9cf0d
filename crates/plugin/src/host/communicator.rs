//! A plugin's communicator, as the host sees it.

use std::ops::{Deref, DerefMut};
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::Duration;

use dist_core::backend::{Communicator, Connect, Context, Derivation, Op, SharedMemory};
use dist_core::{Device, Error, ErrorKind, ReduceOp, Result};

use super::Functions;
use super::services::{Watches, lend_request};
use crate::abi::{self, Handle, Reply, Status};
use crate::convert::from_nanos;
use crate::reply::{ask, demand};

#[derive(Debug)]
pub(super) struct Loaded {
    functions: Functions,
    handle: Handle,
    _watches: Arc<Watches>,
}

// SAFETY: the header lets any thread call a communicator, under `Communicator`'s own rules.
unsafe impl Send for Loaded {}
// SAFETY: as for `Send`.
unsafe impl Sync for Loaded {}

impl Loaded {
    /// Lends `request` to `open`, which is the plugin's `connect` or `derive`.
    pub(super) fn open(
        functions: Functions,
        request: &Connect,
        open: impl FnOnce(&abi::Connect, *mut Handle, *const Reply) -> Status,
    ) -> Result<Option<Box<dyn Communicator>>> {
        let (watches, mut handle) = (Watches::of(request), null_mut());
        let opened =
            lend_request(request, &watches, |lent| ask(|reply| open(lent, &mut handle, reply)))?;
        Ok(opened.map(|_| Box::new(Self { functions, handle, _watches: watches }) as _))
    }
}

// SAFETY: the header asks the same of `run`, and whoever loaded the plugin vouched for it.
unsafe impl Communicator for Loaded {
    unsafe fn run(&self, ops: &[Op<'_>], context: Context) -> Result<()> {
        let averages_integers =
            |op: &Op<'_>| op.reduce == Some(ReduceOp::Avg) && op.input.dtype.is_integer();
        if self.functions.table.promises & abi::EXACT_INTEGER_AVG == 0
            && ops.iter().any(averages_integers)
        {
            let message = "the plugin does not promise an exact `avg` of integers; rebuild it with \
                           this version of dist, and in C set DIST_EXACT_INTEGER_AVG";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        // The group itself compares the calls on a device.
        if self.functions.table.promises & abi::COMPARES_LABELS == 0
            && ops.iter().any(|op| op.label != 0 && op.input.device == Device::Host)
        {
            let message = "the plugin does not promise to compare labels; rebuild it with this \
                           version of dist, and in C set DIST_COMPARES_LABELS";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let context = abi::Context::new(context);
        let run = |ops: &[abi::Op]| {
            // SAFETY: our caller's promises are the header's.
            demand(|reply| unsafe {
                (self.functions.run)(self.handle, ops.as_ptr(), ops.len(), &context, reply)
            })
        };
        match ops {
            [op] => run(&[abi::Op::lend(op)]).map(drop),
            _ => run(&ops.iter().map(abi::Op::lend).collect::<Vec<_>>()).map(drop),
        }
    }

    fn abort(&self, cause: &Error) {
        // SAFETY: the handle is live, and the cause outlives the call.
        unsafe { (self.functions.abort)(self.handle, &abi::Error::lend(cause)) }
    }

    fn failure(&self) -> Option<Error> {
        let failure = self.functions.table.failure?;
        // SAFETY: the handle is live.
        ask(|reply| unsafe { failure(self.handle, reply) }).err()
    }

    fn departure(&self, rank: usize) -> Option<Error> {
        let departure = self.functions.table.departure?;
        // SAFETY: the handle is live.
        ask(|reply| unsafe { departure(self.handle, rank, reply) }).err()
    }

    fn waited(&self) -> Duration {
        // SAFETY: the handle is live.
        from_nanos(self.functions.table.waited_ns.map_or(0, |ask| unsafe { ask(self.handle) }))
    }

    unsafe fn alloc_shared(
        &self,
        bytes: usize,
        context: Context,
    ) -> Result<Option<Box<dyn SharedMemory>>> {
        let table = &self.functions.table;
        let Some((alloc, free)) = table.alloc_shared.zip(table.free_shared) else {
            return Ok(None);
        };
        let (context, mut ptr, mut handle) = (abi::Context::new(context), null_mut(), null_mut());
        // SAFETY: our caller's promise is the header's.
        let given = ask(|reply| unsafe {
            alloc(self.handle, bytes, &context, &mut ptr, &mut handle, reply)
        })?;
        if given.is_none() {
            return Ok(None);
        }
        let memory = Memory { ptr, len: bytes, handle, free };
        if ptr.is_null() || !ptr.addr().is_multiple_of(8) {
            let message = format!("the plugin gave {ptr:p} as shared memory aligned to 8 bytes");
            return Err(Error::new(ErrorKind::Backend, message));
        }
        Ok(Some(Box::new(memory)))
    }

    fn derive(
        &self,
        how: Derivation<'_>,
        request: &Connect,
    ) -> Result<Option<Box<dyn Communicator>>> {
        let Some((derive, how)) = self.functions.table.derive.zip(abi::Derivation::lend(how))
        else {
            return Ok(None);
        };
        // SAFETY: the handle is live, and all that is lent outlives the call.
        Self::open(self.functions, request, |request, derived, reply| unsafe {
            derive(self.handle, &how, request, derived, reply)
        })
    }
}

impl Drop for Loaded {
    fn drop(&mut self) {
        // SAFETY: this is the last use of the handle, and the watches are dropped after it.
        unsafe { (self.functions.destroy)(self.handle) }
    }
}

#[derive(Debug)]
struct Memory {
    ptr: *mut u8,
    len: usize,
    handle: Handle,
    free: unsafe extern "C" fn(Handle),
}

// SAFETY: it owns its bytes as a `Box` would, and any thread may free them.
unsafe impl Send for Memory {}
// SAFETY: as for `Send`.
unsafe impl Sync for Memory {}

impl SharedMemory for Memory {}

impl Deref for Memory {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the plugin gave `len` zeroed bytes, which live until they are freed.
        unsafe { std::slice::from_raw_parts(self.ptr, self.len) }
    }
}

impl DerefMut for Memory {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`.
        unsafe { std::slice::from_raw_parts_mut(self.ptr, self.len) }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: this is the last use of the memory.
        unsafe { (self.free)(self.handle) }
    }
}
