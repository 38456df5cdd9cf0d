//! Splitting and shrinking, which reuse what NCCL has learnt of the parent's ranks.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::time::Duration;

use dist_core::backend::Connect;
use dist_core::fork::lock;
use dist_core::{Communicator, Error, ErrorKind, Result};

use crate::alone::Alone;
use crate::communicator::NcclCommunicator;
use crate::connect::{adopt, prepare};
use crate::poll::poll;
use crate::state::{CommState, Handle};
use crate::sys::{self, Comm, Config};
use crate::watchdog;

/// How long a shrink may take before the survivors connect afresh.
const SHRINK_PATIENCE: Duration = Duration::from_secs(60);

/// The parent's other ranks are in this call too. If it fails, the group tells them.
pub(crate) fn split(
    parent: &NcclCommunicator,
    colour: usize,
    request: &Connect,
) -> Result<Option<Box<dyn Communicator>>> {
    let (state, timeout) = (parent.state(), request.options.timeout);
    let child =
        (request.members.len() > 1).then(|| prepare(state.nccl.clone(), state.gpu, request));
    let child = child.transpose()?;
    let _entered = state.gpu.enter()?;
    let _turn = lock(&parent.turn);
    let colour = if child.is_some() { colour as c_int } else { sys::NO_COLOUR };
    let mut config = Config::NON_BLOCKING;
    // SAFETY: `with_comm` passes a live communicator under its lock, and `state` outlives it.
    let code = state.with_comm(|comm| unsafe {
        let key = request.rank as c_int;
        (state.nccl.table.ncclCommSplit)(comm, colour, key, state.child.as_ptr(), &mut config)
    })?;
    if !matches!(code, sys::SUCCESS | sys::IN_PROGRESS) {
        return Err(state.explain(code));
    }
    // It is the parent whose state shows the progress, even after `ncclSuccess`.
    state.settle(timeout, || state.overdue("split", timeout, None))?;
    let Some(child) = child else { return Ok(Some(Box::new(Alone(state.gpu)))) };
    Ok(Some(Box::new(adopt(child, settled_child(state)?, request)?)))
}

/// It is missing if the parent has failed since, and the watchdog has aborted both.
fn settled_child(parent: &CommState) -> Result<Comm> {
    let missing = || Error::new(ErrorKind::Backend, "NCCL made no new communicator");
    parent.take_child().ok_or_else(|| parent.failure.get().cloned().unwrap_or_else(missing))
}

/// Shrinks if every survivor still has the parent and it works on all. Otherwise all get `None`.
pub(crate) fn shrink(
    parent: &NcclCommunicator,
    lost: &[usize],
    request: &Connect,
) -> Result<Option<Box<dyn Communicator>>> {
    let state = parent.state();
    let all = |mine: bool| {
        let answers = request
            .roll_call()
            .run(mine, |votes| Ok(vec![votes.iter().all(|&(_, theirs)| theirs); votes.len()]));
        answers.map(|(_, all)| all)
    };
    let _turn = lock(&parent.turn);
    let stopped = || Some(*lock(&state.handle)).filter(|it| !matches!(it, Handle::Live(_)));
    let worthwhile = !lost.is_empty() && request.members.len() > 1;
    let kept = matches!(poll(3 * watchdog::PATIENCE, stopped), Some(Handle::Revoked(_)));
    let mut child = None;
    if all(worthwhile && kept)? {
        child = try_shrink(state, lost, request)
            .inspect_err(|error| tracing::info!("NCCL cannot shrink: {error}"))
            .ok();
        if !all(child.is_some())? {
            child = None;
        }
    }
    // The parent has no further use, and holds GPU memory.
    state.close();
    Ok(child.map(|child| Box::new(child) as _))
}

fn try_shrink(state: &CommState, lost: &[usize], request: &Connect) -> Result<NcclCommunicator> {
    let timeout = request.options.timeout.min(SHRINK_PATIENCE);
    let overdue = || state.overdue("shrink", timeout, None);
    let _entered = state.gpu.enter()?;
    let child = prepare(state.nccl.clone(), state.gpu, request)?;
    let mut lost: Vec<_> = lost.iter().map(|&rank| rank as c_int).collect();
    let mut config = Config::NON_BLOCKING;
    // The watchdog takes a revoked communicator only once it is closed, which is after this.
    let handle = lock(&state.handle);
    let Handle::Revoked(comm) = *handle else { return Err(overdue()) };
    let shrink = state.nccl.table.ncclCommShrink;
    // SAFETY: we hold the lock, NCCL copies the list, and `state` outlives the communicator.
    let code = unsafe {
        let (ranks, count) = (lost.as_mut_ptr(), lost.len() as c_int);
        shrink(comm.0, ranks, count, state.child.as_ptr(), &mut config, sys::SHRINK_DEFAULT)
    };
    if !matches!(code, sys::SUCCESS | sys::IN_PROGRESS) {
        return Err(state.explain(code));
    }
    // SAFETY: we hold the lock.
    let ended = || match (unsafe { state.status(comm.0) }, request.host_failure.get()) {
        (_, Some(failure)) => Some(Err(failure)),
        (sys::IN_PROGRESS, _) => None,
        (sys::SUCCESS, _) => Some(Ok(())),
        (code, _) => Some(Err(state.explain(code))),
    };
    poll(timeout, ended).ok_or_else(overdue)??;
    adopt(child, settled_child(state)?, request)
}
