//! A communicator of several ranks, and how a call gets onto the GPU.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use dist_core::backend::{Connect, Context, Op};
use dist_core::fork::lock;
use dist_core::{Error, ErrorKind, Result};

use crate::cuda::Gpu;
use crate::deadlines::Deadlines;
use crate::deterministic::{Resources, Staging};
use crate::launch::Launch;
use crate::library::Nccl;
use crate::order::Order;
use crate::per_thread::{PER_THREAD, SideStreams};
use crate::state::CommState;
use crate::watchdog::Watchdog;

#[derive(Debug)]
pub(crate) struct NcclCommunicator {
    /// First, so that NCCL has ended before its side streams are destroyed.
    watchdog: Watchdog,
    /// Held from a call's start until it is on its stream: NCCL takes no other call meanwhile.
    pub(crate) turn: Mutex<Turn>,
}

/// What only the call whose turn it is uses.
#[derive(Debug)]
pub(crate) struct Turn {
    connected: Box<[Cell<bool>]>,
    order: Option<Order>,
    side_streams: SideStreams,
    staging: Option<Staging>,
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
        let turn = Mutex::new(Turn {
            connected: (0..request.members.len()).map(|it| Cell::new(it == request.rank)).collect(),
            order: Order::new(gpu.ordinal)?,
            side_streams: SideStreams::default(),
            staging,
        });
        Ok(Self { watchdog: Watchdog::start(CommState::new(nccl, gpu, request), resources)?, turn })
    }

    #[inline]
    pub(crate) fn state(&self) -> &CommState {
        &self.watchdog.state
    }

    #[inline]
    pub(crate) fn deadlines(&self) -> &Deadlines {
        &self.watchdog.deadlines
    }

    /// An error of kind `Unsupported` means that nothing was enqueued.
    ///
    /// # Safety
    /// As for `Communicator::run`, and the ops have passed [`admit`](crate::calls::admit).
    #[inline]
    pub(crate) unsafe fn enqueue(&self, ops: &[Op<'_>], context: Context) -> Result<()> {
        let (state, deadlines) = (self.state(), self.deadlines());
        let _entered = state.gpu.enter()?;
        let Turn { connected, order, side_streams, staging } = &mut *lock(&self.turn);
        let stream = ops[0].input.stream;
        // SAFETY: the caller vouches for the stream.
        let capture = unsafe { state.gpu.capture_of(stream) }?;
        deadlines.capturing.store(capture.is_some(), Ordering::Relaxed);
        if capture.is_some() {
            admit_to_capture(ops, connected, state)?;
            // A graph that is replayed on a revoked communicator would wait for ever.
            state.keep_for_shrink.store(false, Ordering::Relaxed);
        }
        let side = (stream == PER_THREAD).then(|| side_streams.fork(&state.gpu, capture));
        let side = side.transpose()?;
        let stream = side.map_or(stream, |side| side.handle());
        let launch = Launch { state, deadlines, connected, stream, capture, context };
        // SAFETY: the caller's promise, and it is our turn. The watchdog keeps the staging
        // resources until `self` is dropped.
        let launched = unsafe { launch_in_order(ops, launch, order, staging) };
        // After a failure too, since some of the work may be on its way.
        launched.and(side.map_or(Ok(()), |side| side.join()))
    }
}

/// # Safety
/// As for [`Launch`] and [`Staging::reduce`].
#[inline]
unsafe fn launch_in_order(
    ops: &[Op<'_>],
    mut launch: Launch<'_>,
    order: &mut Option<Order>,
    staging: &mut Option<Staging>,
) -> Result<()> {
    let Launch { stream, capture, .. } = launch;
    // All ranks must group collectives alike, but need not batch them alike. The rows of one
    // all-gather are sure to be the same everywhere.
    let as_one = !ops[0].kind.is_collective() || ops[0].rows > 1 && ops[0].input.count > 0;
    let mut order = order.as_mut().filter(|_| ops[0].kind.is_collective());
    // SAFETY: the caller's promise.
    unsafe {
        order.iter().try_for_each(|order| order.begin(stream, capture))?;
        for ops in ops.chunks(if as_one { ops.len() } else { 1 }) {
            match staging.as_mut().and_then(|it| Some((it.kernel_for(&ops[0])?, it))) {
                Some((kernel, staging)) => staging.reduce(launch, &ops[0], kernel),
                None => launch.group(|calls| ops.iter().for_each(|op| calls.add(op))),
            }?;
            if capture.is_none() {
                let end = launch.track(ops)?;
                order.iter().for_each(|order| order.end(stream, None, &end));
            }
            launch.context.sequence += 1;
        }
        order.take().zip(capture).map_or(Ok(()), |(order, id)| order.end_captured(stream, id))
    }
}

/// The empty messages that connect two ranks would become part of the graph. If the peer's were
/// in another graph, a replay would take them for data.
fn admit_to_capture(ops: &[Op<'_>], connected: &[Cell<bool>], state: &CommState) -> Result<()> {
    let is_first = |op: &&Op<'_>| !op.kind.is_collective() && !connected[op.peer].get();
    let Some(first) = ops.iter().find(is_first) else {
        return Ok(());
    };
    let message = format!(
        "the first message to or from rank {} cannot be captured; run the call once beforehand",
        state.members[first.peer]
    );
    Err(Error::new(ErrorKind::Unsupported, message))
}
