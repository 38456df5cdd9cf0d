//! Programs that NCCL makes hard, and that need no injected fault. `gpu-check` includes this file too.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::sync::Arc;
use std::time::Duration;

use dist_core::backend::{Connect, Context, Op, Progress};
use dist_core::{
    Backend, Call, Communicator, Error, ErrorKind, Group, GroupOptions, ReduceOp, Result,
};
use dist_cpu::CpuBackend;
use dist_nccl::cudarc::driver::CudaStream;
use dist_nccl::cudarc::driver::result::stream::launch_host_function;
use dist_nccl::{input, output, wait};

use crate::suite::{cuda, stream_for};

/// Holds `stream` up, as a long kernel would.
pub(crate) fn delay(stream: &CudaStream, time: Duration) -> Result<()> {
    extern "C" fn sleep(millis: *mut c_void) {
        std::thread::sleep(Duration::from_millis(millis.addr() as u64));
    }
    let millis = std::ptr::without_provenance_mut(time.as_millis() as usize);
    // SAFETY: the stream is borrowed, and the function makes no CUDA call.
    cuda(unsafe { launch_host_function(stream.cu_stream(), sleep, millis) })
}

/// Each two ranks exchange their first messages: one in a batch, the other call by call.
pub(crate) fn one_sided_batches(group: &Group) -> Result<()> {
    let (stream, rank) = (stream_for(group)?, group.rank());
    let ours = cuda(stream.clone_htod(&[rank as u64; 3]))?;
    let mut theirs = cuda(stream.alloc_zeros::<u64>(3))?;
    for peer in (0..group.size()).filter(|&peer| peer != rank) {
        let (from, mut to) = (input(&ours, &stream)?, output(&mut theirs, &stream)?);
        let mut calls = [Call::send(&from, peer, 0), Call::recv(&mut to, peer, 0)];
        calls.rotate_left((rank + peer) % 2);
        match rank < peer {
            true => group.batch(&mut calls)?,
            false => calls.into_iter().try_for_each(|call| group.run(call))?,
        }
        drop(to);
        wait(group, &stream)?;
        assert_eq!(cuda(stream.clone_dtoh(&theirs))?, [peer as u64; 3]);
    }
    Ok(())
}

/// Rank 0 sends a value round a ring of three, and awaits it in the same batch. It has exchanged a
/// message with rank 2 before, and none with rank 1.
pub(crate) fn ring_with_one_new_peer(trio: &Group) -> Result<()> {
    let (stream, rank) = (stream_for(trio)?, trio.rank());
    let (token, mut all) =
        (cuda(stream.clone_htod(&[7_u64]))?, cuda(stream.alloc_zeros::<u64>(3))?);
    trio.gather(&input(&token, &stream)?, &mut output(&mut all, &stream)?, 2)?;
    let mut passed = cuda(stream.alloc_zeros::<u64>(1))?;
    if rank == 0 {
        let (from, mut to) = (input(&token, &stream)?, output(&mut passed, &stream)?);
        trio.batch(&mut [Call::send(&from, 1, 0), Call::recv(&mut to, 2, 0)])?;
    } else {
        trio.recv(&mut output(&mut passed, &stream)?, rank - 1, 0)?;
        trio.send(&input(&passed, &stream)?, (rank + 1) % 3, 0)?;
    }
    wait(trio, &stream)?;
    assert_eq!(cuda(stream.clone_dtoh(&passed))?, [7]);
    Ok(())
}

/// Both of two ranks send first. That works if NCCL buffers the message, and otherwise times out.
pub(crate) fn crossed_sends(pair: &Group) -> Result<()> {
    let (stream, peer) = (stream_for(pair)?, 1 - pair.rank());
    let mut data = cuda(stream.clone_htod(&[pair.rank() as u64]))?;
    let sent = pair.send(&input(&data, &stream)?, peer, 0);
    let outcome = sent
        .and_then(|()| pair.recv(&mut output(&mut data, &stream)?, peer, 0))
        .and_then(|()| wait(pair, &stream));
    // Either way the CUDA context is unharmed.
    let received = cuda(stream.clone_dtoh(&data))?;
    match outcome {
        Ok(()) => assert_eq!(received, [peer as u64]),
        Err(error) => assert_eq!(error.kind(), ErrorKind::Timeout, "{error}"),
    }
    Ok(())
}

fn count_ranks(group: &Group, stream: &Arc<CudaStream>) -> Result<()> {
    let mut count = cuda(stream.clone_htod(&[1_u64]))?;
    group.all_reduce(&mut output(&mut count, stream)?, ReduceOp::Sum)?;
    wait(group, stream)?;
    assert_eq!(cuda(stream.clone_dtoh(&count))?, [group.size() as u64]);
    Ok(())
}

/// One thread uses two groups. One of them fails while NCCL's thread is in a call of rank 0's,
/// which waits for a rank that never sends, and the other goes on.
pub(crate) fn failure_in_flight(world: &Group, timeout: Duration) -> Result<Error> {
    let (doomed, stream) = (world.split("doomed", 0, 0)?, stream_for(world)?);
    let mut data = cuda(stream.alloc_zeros::<u8>(1))?;
    [world, &doomed, world].into_iter().try_for_each(|group| count_ranks(group, &stream))?;
    world.barrier()?;
    let outcome = match world.rank() {
        0 => doomed.with_timeout(timeout).recv(&mut output(&mut data, &stream)?, 1, 0),
        _ => doomed.recv(&mut [0_u8], 0, 0),
    };
    let error = outcome.expect_err("nobody sends");
    assert_eq!((error.kind(), error.peer()), (ErrorKind::Timeout, Some(1)), "{error}");
    count_ranks(world, &stream).map(|()| error)
}

/// A split of four ranks or more on [`FailingHost`], in which one colour never gets to NCCL.
pub(crate) fn failed_colour(world: &Group) -> Result<Error> {
    let colour = world.rank() % 2;
    let error = world.split(["sound", UNFORMABLE][colour], colour as u64, 0).unwrap_err();
    assert_eq!((error.kind(), error.message()), (ErrorKind::Io, NO_ROOM), "{error}");
    Ok(error)
}

const UNFORMABLE: &str = "unformable";
const NO_ROOM: &str = "the host has no room for this group";

/// The CPU backend, but for one name of a subgroup.
#[derive(Debug)]
pub(crate) struct FailingHost;

#[derive(Debug)]
struct FailingParent(Box<dyn Communicator>);

impl Backend for FailingHost {
    fn name(&self) -> &str {
        "failing"
    }

    fn probe(&self, options: &GroupOptions) -> Result<String> {
        CpuBackend::new().probe(options)
    }

    fn connect(&self, request: &Connect) -> Result<Box<dyn Communicator>> {
        Ok(Box::new(FailingParent(CpuBackend::new().connect(request)?)))
    }
}

// SAFETY: every call is the CPU backend's.
unsafe impl Communicator for FailingParent {
    unsafe fn run(&self, ops: &[Op<'_>], context: Context) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.0.run(ops, context) }
    }

    fn abort(&self, cause: &Error) {
        self.0.abort(cause);
    }

    fn failure(&self) -> Option<Error> {
        self.0.failure()
    }

    fn progress(&self) -> Option<&dyn Progress> {
        self.0.progress()
    }

    fn subgroup(
        &self,
        id: u64,
        ranks: &[usize],
        request: &Connect,
    ) -> Result<Option<Box<dyn Communicator>>> {
        match &*request.name {
            UNFORMABLE => Err(Error::new(ErrorKind::Io, NO_ROOM)),
            _ => self.0.subgroup(id, ranks, request),
        }
    }
}
