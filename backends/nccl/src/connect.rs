//! Forming a communicator from nothing but the store.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use dist_core::backend::{Connect, disagreement};
use dist_core::fork::lock;
use dist_core::{Communicator, Device, Error, ErrorKind, Process, Result};
use serde::{Deserialize, Serialize};

use crate::alone::Alone;
use crate::communicator::NcclCommunicator;
use crate::cuda::{Driver, Gpu, Shared};
use crate::deterministic::{SLOT_ALIGNMENT, Staging};
use crate::library::Nccl;
use crate::state::{CommState, Handle};
use crate::sys::{self, Comm, Config, UniqueId};

const STAGING_BYTES: usize = 16 << 20;
const MOST_STAGING_BYTES: usize = 64 << 30;

/// What a rank that is ready tells rank 0.
#[derive(Serialize, Deserialize)]
struct GpuInfo {
    settings: String,
    ordinal: u32,
    uuid: u128,
    /// NCCL lets ranks share a GPU if this makes it think that they are on different hosts.
    host_id: Option<String>,
}

pub(crate) fn connect(nccl: Result<Arc<Nccl>>, request: &Connect) -> Result<Box<dyn Communicator>> {
    let found = nccl.and_then(|nccl| Ok((nccl, open_gpu(request.options.device)?)));
    if request.members.len() == 1 {
        return Ok(Box::new(Alone(found?.1)));
    }
    // A rank that cannot start still attends, so that all learn why.
    let prepared = found.and_then(|(nccl, gpu)| prepare(nccl, gpu, request));
    let state = prepared.as_ref().map(NcclCommunicator::state).map_err(Error::clone);
    let info = state.clone().and_then(|state| describe(state, request));
    let (_, id) = request.roll_call().run(info, |infos| {
        check(infos)?;
        let state = state.clone()?;
        let _entered = state.gpu.enter()?;
        Ok(vec![state.nccl.unique_id()?.0.to_vec(); state.size()])
    })?;
    let id = id.try_into().map(UniqueId).map_err(|_| {
        Error::new(ErrorKind::Protocol, "the store holds an NCCL id of the wrong length")
    })?;
    let communicator = prepared?;
    let state = communicator.state();
    let _entered = state.gpu.enter()?;
    let (size, rank) = (state.size() as c_int, state.rank as c_int);
    let (mut comm, mut config) = (std::ptr::null_mut(), Config::NON_BLOCKING);
    // SAFETY: NCCL writes the handle and copies the configuration before it returns.
    let code = unsafe {
        (state.nccl.table.ncclCommInitRankConfig)(&mut comm, size, id, rank, &mut config)
    };
    if !matches!(code, sys::SUCCESS | sys::IN_PROGRESS) {
        state.fail(state.explain(code));
    }
    adopt(communicator, comm, request).map(|it| Box::new(it) as _)
}

fn open_gpu(device: Device) -> Result<Gpu> {
    let Device::Cuda(ordinal) = device else {
        let message = format!(
            "the nccl backend needs a CUDA device, but the group's device is {device}; \
             set `GroupOptions::device`"
        );
        return Err(Error::new(ErrorKind::Config, message));
    };
    Driver::get()?.open(ordinal)
}

/// Does all that this rank can do alone.
pub(crate) fn prepare(nccl: Arc<Nccl>, gpu: Gpu, request: &Connect) -> Result<NcclCommunicator> {
    let _entered = gpu.enter()?;
    let staging = staging_bytes(request)?.map(Staging::new).transpose()?;
    NcclCommunicator::unconnected(nccl, gpu, request, staging)
}

/// Hands `comm`, which may be null after a failure, to the watchdog, and waits until it is ready.
pub(crate) fn adopt(
    communicator: NcclCommunicator,
    comm: Comm,
    request: &Connect,
) -> Result<NcclCommunicator> {
    let state = communicator.state();
    if !comm.is_null() {
        *lock(&state.handle) = Handle::Live(Shared(comm));
    }
    let timeout = request.options.timeout;
    state.settle(timeout, || state.overdue("connect", timeout, None))?;
    // With two ranks, one that is left needs no NCCL.
    state.keep_for_shrink.store(state.nccl.can_shrink() && state.size() > 2, Ordering::Relaxed);
    Ok(communicator)
}

fn staging_bytes(request: &Connect) -> Result<Option<usize>> {
    if !request.options.deterministic {
        return Ok(None);
    }
    let size = request.members.len();
    let allowed = SLOT_ALIGNMENT * size..=MOST_STAGING_BYTES;
    match request.options.param("nccl.staging_bytes")?.unwrap_or(STAGING_BYTES) {
        bytes if allowed.contains(&bytes) => Ok(Some(bytes)),
        bytes => {
            let message = format!(
                "setting nccl.staging_bytes is {bytes}, but {size} ranks need from {} bytes to \
                 64 GiB",
                allowed.start()
            );
            Err(Error::new(ErrorKind::Config, message))
        }
    }
}

fn describe(state: &CommState, request: &Connect) -> Result<GpuInfo> {
    let settings = match staging_bytes(request)? {
        Some(bytes) => format!("NCCL {}, nccl.staging_bytes {bytes}", state.nccl.version),
        None => format!("NCCL {}", state.nccl.version),
    };
    let Gpu { ordinal, uuid, .. } = state.gpu;
    Ok(GpuInfo { settings, ordinal, uuid, host_id: std::env::var("NCCL_HOSTID").ok() })
}

fn check(infos: Vec<(Process, Result<GpuInfo>)>) -> Result<()> {
    let ready = infos.into_iter().map(|(process, info)| match info {
        Ok(info) => Ok((process, info)),
        Err(cause) => {
            let message = format!("{process} cannot join: {}", cause.message());
            let error = Error::new(cause.kind(), message).with_peer(process.rank);
            Err(cause.vendor_code().into_iter().fold(error, Error::with_vendor_code))
        }
    });
    let infos = ready.collect::<Result<Vec<_>>>()?;
    let mut users = HashMap::new();
    for (process, info) in &infos {
        if let Some(rival) = users.insert((info.uuid, &info.host_id), process) {
            let message = format!(
                "{rival} and {process} use the same GPU, which NCCL does not allow\n  it is \
                 cuda:{} of rank {}, with UUID {:032x}\n  give each rank its own: start no more \
                 ranks on a node than it has GPUs, and check CUDA_VISIBLE_DEVICES",
                info.ordinal, process.rank, info.uuid
            );
            return Err(Error::new(ErrorKind::Config, message).with_peer(process.rank));
        }
    }
    let settings = infos.iter().map(|(process, info)| (process.rank, &info.settings));
    disagreement("NCCL configuration", settings).map_or(Ok(()), Err)
}
