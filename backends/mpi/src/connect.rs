//! From a group's members to an MPI communicator of just those processes.

use std::collections::HashMap;
use std::ffi::c_int;
use std::sync::atomic::Ordering;
use std::sync::mpsc;
use std::time::Duration;

use dist_core::backend::{Connect, disagreement};
use dist_core::{Error, ErrorKind, GroupOptions, Process, Result};
use mpi::ffi;
use serde::{Deserialize, Serialize};

use crate::calls::{self, Comm, Threads, checked};
use crate::collectives::MOST_CHUNKS;
use crate::communicator::MpiCommunicator;
use crate::group::GroupState;
use crate::{closing, library, world};

const CHUNK_SETTING: &str = "mpi.chunk_bytes";
const DEFAULT_CHUNK: usize = 1 << 20;
const CHUNKS: std::ops::RangeInclusive<usize> = 64..=(1 << 30) / MOST_CHUNKS;
const ADVICE_FOR_SOME_PROCESSES: &str = "
  a wildcard receive on MPI_COMM_WORLD may have taken one of its messages; call \
    dist_mpi::identify on every process of the job first, so that groups form on a duplicate";

#[derive(Serialize, Deserialize)]
struct MpiInfo {
    mpi_rank: c_int,
    mpi_size: c_int,
    chunk_bytes: usize,
    has_duplicate: bool,
}

/// How a group forms, which rank 0 decides for all.
#[derive(Clone, Serialize, Deserialize)]
struct Plan {
    /// Each member's rank in `MPI_COMM_WORLD`; `None` if those are the global ranks.
    mpi_ranks: Option<Vec<c_int>>,
    /// Whether the members have the duplicate, or are all the processes and so can make it.
    on_duplicate: bool,
}

pub(crate) fn chunk_bytes(options: &GroupOptions) -> Result<usize> {
    let bytes = options.param(CHUNK_SETTING)?.unwrap_or(DEFAULT_CHUNK);
    if CHUNKS.contains(&bytes) {
        return Ok(bytes);
    }
    let (least, most) = CHUNKS.into_inner();
    let message = format!("setting {CHUNK_SETTING} is {bytes}; it must be from {least} to {most}");
    Err(Error::new(ErrorKind::Config, message))
}

pub(crate) fn connect(request: &Connect) -> Result<MpiCommunicator> {
    let timeout = request.options.timeout;
    let ready = library::start(timeout).and_then(|it| Ok((it, chunk_bytes(&request.options)?)));
    // A rank that cannot go on says why, so that the others do not wait for it.
    let info = ready.clone().map(|(library, chunk_bytes)| MpiInfo {
        mpi_rank: library.rank,
        mpi_size: library.size,
        chunk_bytes,
        has_duplicate: world::is_duplicated(),
    });
    let met = request.roll_call().run(info, plan);
    let ((library, chunk_bytes), (id, plan)) = (ready?, met?);
    let ranks =
        plan.mpi_ranks.unwrap_or_else(|| request.members.iter().map(|&it| it as c_int).collect());
    // Tells apart the groups that other threads are forming. Every MPI has tags of 15 bits.
    let tag = id.bytes().fold(0, |hash: c_int, byte| (hash * 31 + c_int::from(byte)) % 32749);
    closing::sweep();
    let parent = match plan.on_duplicate {
        true => world::duplicate(timeout)?,
        // SAFETY: a constant.
        false => Comm(unsafe { ffi::RSMPI_COMM_WORLD }),
    };
    let create = move || create(parent, &ranks, tag, library.threads);
    let comm =
        if library.threads == Threads::Any { within(timeout, create)? } else { Some(create()?) };
    let comm = comm.ok_or_else(|| {
        calls::A_GROUP_FAILED.store(true, Ordering::Relaxed);
        let advice = if plan.on_duplicate { "" } else { ADVICE_FOR_SOME_PROCESSES };
        let message =
            format!("all ranks came, but MPI did not form their group within {timeout:?}{advice}");
        Error::new(ErrorKind::Timeout, message)
    })?;
    GroupState::new(comm, request, chunk_bytes).map(MpiCommunicator::new)
}

fn plan(infos: Vec<(Process, Result<MpiInfo>)>) -> Result<Vec<Plan>> {
    let ready = infos.into_iter().map(|(process, info)| match info {
        Ok(info) => Ok((process, info)),
        Err(error) => {
            let message = format!("{process} cannot use MPI: {}", error.message());
            Err(Error::new(error.kind(), message).with_peer(process.rank))
        }
    });
    let infos = ready.collect::<Result<Vec<_>>>()?;
    let mut holders = HashMap::new();
    for (process, info) in &infos {
        if let Some(other) = holders.insert(info.mpi_rank, process) {
            let message = format!(
                "{other} and {process} are both rank {} of {} to MPI\n  the mpi backend needs one \
                 process for each rank, all started by one mpirun or srun that belongs to {}",
                info.mpi_rank,
                info.mpi_size,
                library::version()?
            );
            return Err(Error::new(ErrorKind::Config, message));
        }
    }
    let settings = infos.iter().map(|(process, MpiInfo { mpi_size, chunk_bytes, .. })| {
        (process.rank, format!("{mpi_size} MPI processes, {CHUNK_SETTING} {chunk_bytes}"))
    });
    disagreement("configuration", settings).map_or(Ok(()), Err)?;
    let alike = infos.iter().all(|(process, info)| process.rank == info.mpi_rank as usize);
    let mpi_ranks = (!alike).then(|| infos.iter().map(|(_, info)| info.mpi_rank).collect());
    let on_duplicate =
        infos.iter().all(|(_, info)| info.has_duplicate || info.mpi_size as usize == infos.len());
    Ok(vec![Plan { mpi_ranks, on_duplicate }; infos.len()])
}

fn create(parent: Comm, ranks: &[c_int], tag: c_int, threads: Threads) -> Result<Comm> {
    // SAFETY: every pointer is to a local or to `ranks`, and each group is freed once.
    unsafe {
        let mut comm = ffi::RSMPI_COMM_NULL;
        let (mut everyone, mut members) = (ffi::RSMPI_GROUP_NULL, ffi::RSMPI_GROUP_NULL);
        checked!(MPI_Comm_group(parent.0, &mut everyone))?;
        checked!(MPI_Group_incl(everyone, ranks.len() as c_int, ranks.as_ptr(), &mut members))?;
        checked!(MPI_Group_free(&mut everyone))?;
        let mut create = || ffi::MPI_Comm_create_group(parent.0, members, tag, &mut comm);
        let created = match threads {
            // This may never return, and must not then keep MPI from being finalised.
            Threads::Any => calls::check("MPI_Comm_create_group", create()),
            _ => calls::call("MPI_Comm_create_group", create),
        };
        checked!(MPI_Group_free(&mut members))?;
        created?;
        checked!(MPI_Comm_set_errhandler(comm, ffi::RSMPI_ERRORS_RETURN))?;
        Ok(Comm(comm))
    }
}

/// MPI has no non-blocking way for some ranks to form a communicator, so a thread is risked.
fn within(
    timeout: Duration,
    create: impl FnOnce() -> Result<Comm> + Send + 'static,
) -> Result<Option<Comm>> {
    let (sender, receiver) = mpsc::channel();
    let thread = std::thread::Builder::new().name("dist-mpi-group".into());
    let started = thread.spawn(move || sender.send(create()));
    started.map_err(|cause| Error::io("start a thread to form a group", cause))?;
    receiver.recv_timeout(timeout).ok().transpose()
}
