//! The host's time to enqueue a small all-reduce, through a group and with bare NCCL.
#![allow(unsafe_code)]

#[allow(dead_code, reason = "the backend uses the rest")]
#[path = "../../src/sys.rs"]
mod sys;

use std::time::Instant;

use dist_core::{Backend, Group, ReduceOp};
use dist_nccl::NcclBackend;
use dist_nccl::cudarc::driver::DevicePtr;

use self::sys::{Code, Comm, Config, Table, UniqueId};
use crate::checks::{note, require};
use crate::{Outcome, suite};

/// Few enough that CUDA's queue never fills, so no call waits for the GPU.
const CALLS: u32 = 100;
const ROUNDS: usize = 11;

struct Bare<'a> {
    table: &'a Table,
    comm: Comm,
}

impl<'a> Bare<'a> {
    fn connect(table: &'a Table, group: &Group, blocking: bool) -> Outcome<Self> {
        let (mut id, mut bare) = (UniqueId([0; 128]), Self { table, comm: std::ptr::null_mut() });
        if group.rank() == 0 {
            // SAFETY: it writes one id.
            bare.settle(unsafe { (table.ncclGetUniqueId)(&mut id) })?;
        }
        group.broadcast(&mut id.0, 0)?;
        let (size, rank) = (group.size() as i32, group.rank() as i32);
        let mut config = Config { blocking: blocking.into(), ..Config::NON_BLOCKING };
        // SAFETY: NCCL writes the handle and copies the configuration before it returns.
        let code =
            unsafe { (table.ncclCommInitRankConfig)(&mut bare.comm, size, id, rank, &mut config) };
        bare.settle(code).map(|()| bare)
    }

    /// The parent's hard timeout is this wait's deadline.
    fn settle(&self, mut code: Code) -> Outcome {
        while code == sys::IN_PROGRESS {
            // SAFETY: only a call on a live communicator can be in progress.
            unsafe { (self.table.ncclCommGetAsyncError)(self.comm, &mut code) };
            if code == sys::IN_PROGRESS {
                std::thread::yield_now();
            }
        }
        require(code == sys::SUCCESS, || format!("bare NCCL gave error {code}"))
    }
}

impl Drop for Bare<'_> {
    fn drop(&mut self) {
        // SAFETY: the communicator is ours, or null, which is allowed.
        unsafe { (self.table.ncclCommAbort)(self.comm) };
    }
}

/// The library that the backend has chosen, which need not be the loader's.
fn loaded_table(group: &Group) -> Outcome<Table> {
    let found = NcclBackend::new().probe(group.options())?;
    let path = found.split_once(" (").and_then(|(_, rest)| rest.rsplit_once("), "));
    // SAFETY: it is NCCL, and loaded already.
    unsafe {
        let library = libloading::Library::new(path.ok_or("the backend names no library")?.0)?;
        Ok(Table::resolve(Box::leak(Box::new(library)))?)
    }
}

pub(crate) fn measure(group: &Group) -> Outcome {
    let stream = suite::stream_for(group)?;
    let mut data = stream.alloc_zeros::<f32>(2)?;
    let (address, on) = (data.device_ptr(&stream).0 as *mut _, stream.cu_stream().cast());
    let mut data = dist_nccl::output(&mut data, &stream)?;
    let table = loaded_table(group)?;
    let bare = [Bare::connect(&table, group, false)?, Bare::connect(&table, group, true)?];
    let mut call = |way: usize| match bare.get(way) {
        // SAFETY: the buffer holds two floats, and outlives the stream's work.
        Some(bare) => bare.settle(unsafe {
            (table.ncclAllReduce)(address, address, 2, sys::F32, sys::SUM, bare.comm, on)
        }),
        None => Ok(group.all_reduce(&mut data, ReduceOp::Sum)?),
    };
    let mut micros = [const { Vec::new() }; 3];
    for way in (0..3).cycle().take(3 * ROUNDS) {
        group.barrier()?;
        let started = Instant::now();
        (0..CALLS).try_for_each(|_| call(way))?;
        micros[way].push(started.elapsed().as_secs_f64() * 1e6 / f64::from(CALLS));
        dist_nccl::wait(group, &stream)?;
    }
    group.barrier()?;
    let [bare, blocking, ours] = micros.map(|mut all| {
        all.sort_by(f64::total_cmp);
        all[ROUNDS / 2]
    });
    let (over, verdict) = (ours - bare, if ours - bare < 1.0 { "met" } else { "MISSED" });
    note(
        group,
        format_args!("µs a call: ours {ours:.2}, bare {bare:.2}, bare blocking {blocking:.2}"),
    );
    note(group, format_args!("overhead {over:.2} µs; the target of under 1 µs is {verdict}"));
    Ok(())
}
