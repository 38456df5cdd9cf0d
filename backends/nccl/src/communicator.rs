//! The communicators: NCCL's for several ranks, and plain copies for one.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use dist_core::backend::{Connect, Context, Derivation, Op};
use dist_core::{Communicator, Error, Result};

use crate::calls::{Calls, admit};
use crate::cuda::{self, Gpu};
use crate::library::Nccl;
use crate::link::CommState;
use crate::ordered::{Resources, Staging};
use crate::per_thread::{PER_THREAD, SideStreams};
use crate::sys::Stream;
use crate::watchdog::Watchdog;
use crate::{derive, lock};

#[derive(Debug)]
pub(crate) struct NcclCommunicator {
    /// First, so that NCCL has ended before its side streams are destroyed.
    watchdog: Watchdog,
    /// Held from a call's start until it is on its stream: NCCL takes no other call meanwhile.
    pub(crate) turn: Mutex<(Option<Staging>, SideStreams)>,
}

impl NcclCommunicator {
    /// A communicator that is already watched, but still lacks NCCL's handle.
    pub(crate) fn unconnected(
        nccl: Arc<Nccl>,
        gpu: Gpu,
        request: &Connect,
        staging: Option<(Staging, Resources)>,
    ) -> Result<Self> {
        let (staging, resources) = staging.unzip();
        let watchdog = Watchdog::start(CommState::new(nccl, gpu, request), resources)?;
        Ok(Self { turn: Mutex::new((staging, SideStreams::default())), watchdog })
    }

    #[inline]
    pub(crate) fn link(&self) -> &CommState {
        &self.watchdog.link
    }

    /// # Safety
    /// As for [`Communicator::run`], and the ops have passed [`admit`].
    #[inline]
    unsafe fn enqueue(&self, ops: &[Op<'_>], context: Context) -> Result<()> {
        let link = self.link();
        let own = |error| link.own(error);
        let _entered = link.gpu.enter().map_err(own)?;
        let (staging, side_streams) = &mut *lock(&self.turn);
        let stream = ops[0].input.stream;
        // SAFETY: the caller vouches for the stream.
        let capture = unsafe { link.gpu.capture_of(stream) }.map_err(own)?;
        link.ledger.capturing.store(capture.is_some(), Ordering::Relaxed);
        if capture.is_some() {
            // A graph that is replayed on a revoked communicator would wait for ever.
            link.keep_for_shrink.store(false, Ordering::Relaxed);
        }
        let side = (stream == PER_THREAD).then(|| side_streams.fork(&link.gpu, capture));
        let side = side.transpose().map_err(own)?;
        let stream = side.map_or(stream, |side| side.handle());
        // SAFETY: the caller's promise, and a side stream follows the buffers' own.
        let launched = unsafe { self.launch(ops, staging, stream, capture, context) };
        // After a failure too, since some of the work may be on its way.
        launched.and(side.map_or(Ok(()), |side| side.join()).map_err(own))
    }

    /// # Safety
    /// As for [`enqueue`](Self::enqueue), and the buffers may be used on `stream`.
    #[inline]
    unsafe fn launch(
        &self,
        ops: &[Op<'_>],
        staging: &mut Option<Staging>,
        stream: Stream,
        capture: Option<u64>,
        context: Context,
    ) -> Result<()> {
        let link = self.link();
        let own = |error| link.own(error);
        // All ranks must group collectives alike, but need not batch them alike. The rows of one
        // all-gather are sure to be the same everywhere.
        let as_one = !ops[0].kind.is_collective() || ops[0].rows > 1;
        for (ops, index) in ops.chunks(if as_one { ops.len() } else { 1 }).zip(0..) {
            let context = Context::new(context.sequence + index, context.timeout);
            let ordered = staging.as_mut().and_then(|it| Some((it.kernel_for(&ops[0])?, it)));
            // SAFETY: the caller's promise. `issue` passes the link's communicator under its lock,
            // and the watchdog keeps the staging resources until `self` is dropped.
            unsafe {
                match ordered {
                    Some((kernel, it)) => {
                        it.reduce(link, &ops[0], kernel, stream, capture, context)
                    }
                    None => link.issue(context.timeout, |comm| {
                        Calls::group(link, comm, stream, |calls| {
                            ops.iter().for_each(|op| calls.add(op))
                        })
                    }),
                }?;
                if capture.is_none() {
                    link.ledger.track(ops, stream, context).map_err(own)?;
                }
            }
        }
        Ok(())
    }
}

// SAFETY: it refuses host buffers, and touches device buffers only through their stream. NCCL and
// our kernels write nothing but outputs and the staging buffer.
unsafe impl Communicator for NcclCommunicator {
    unsafe fn run(&self, ops: &[Op<'_>], context: Context) -> Result<()> {
        ops.iter().try_for_each(admit)?;
        // SAFETY: the caller's promise is passed on.
        unsafe { self.enqueue(ops, context) }.map_err(|error| {
            // Named here, since the watchdog may tell the peers before the group could name it.
            let sequence = ops[0].kind.is_collective().then_some(context.sequence);
            self.link().fail(error.with_call(ops[0].kind.name(), sequence))
        })
    }

    fn abort(&self, cause: &Error) {
        self.link().fail(cause.clone());
    }

    fn failure(&self) -> Option<Error> {
        self.link().failure.get().cloned()
    }

    fn derive(
        &self,
        how: Derivation<'_>,
        request: &Connect,
    ) -> Result<Option<Box<dyn Communicator>>> {
        match how {
            Derivation::Split { colour } => derive::split(self, colour, request),
            Derivation::Shrink { lost } => derive::shrink(self, lost, request),
            _ => Ok(None),
        }
    }
}

/// A group of one rank, which needs none of NCCL's memory or threads.
#[derive(Debug)]
pub(crate) struct Alone(pub(crate) Gpu);

// SAFETY: it refuses host buffers, and only enqueues copies from inputs to outputs.
unsafe impl Communicator for Alone {
    unsafe fn run(&self, ops: &[Op<'_>], _: Context) -> Result<()> {
        ops.iter().try_for_each(admit)?;
        let _entered = self.0.enter()?;
        let mut copies =
            ops.iter().filter(|op| op.input.ptr != op.output.ptr && op.input.count > 0);
        // SAFETY: with one rank, every collective's output is as long as its input, and the
        // caller vouches for both.
        copies.try_for_each(|op| unsafe { cuda::copy(op.input, op.output) })
    }

    fn abort(&self, _: &Error) {}

    fn failure(&self) -> Option<Error> {
        None
    }
}
