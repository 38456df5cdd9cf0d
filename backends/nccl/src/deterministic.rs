//! Reductions in rank order, for `deterministic`.
//!
//! NCCL only moves the data: each element's owner gets every rank's copy into a staging buffer,
//! and a kernel of ours combines them. With `n` ranks and `m` bytes:
//!
//! | call | owners | NCCL steps | bytes a rank receives |
//! |---|---|---|---|
//! | small all-reduce | everyone, of everything | 1 | `n m` |
//! | all-reduce | each rank, of an `n`th | `m / staging + 1` | `2 m` |
//! | reduce-scatter | each rank, of its part | `m / staging` | `m` |
//! | reduce | the root | `n m / staging` | `n m`, the root alone |
#![allow(unsafe_code)]

use std::ops::Range;

use dist_core::backend::{Op, RawBuf};
use dist_core::{DType, OpKind, ReduceOp, Result};

use crate::calls::part;
use crate::cuda::{Event, Kernel, Memory, Module, Shared};
use crate::launch::Launch;
use crate::ptx;
use crate::sys::Stream;

/// Each rank's slot is a multiple of this, the width of NCCL's fastest copies.
pub(crate) const SLOT_ALIGNMENT: usize = 16;
/// Up to this many staged bytes, saving a step is worth more than saving bandwidth.
const SMALL: usize = 1 << 20;
/// A launch blocks once CUDA's queue is full, so a long call needs its deadline before then.
const ROUNDS_UNWATCHED: u64 = 32;

/// What a [`Staging`] points to. It must outlive every call.
pub(crate) type Resources = (Memory, Module);

#[derive(Debug)]
pub(crate) struct Staging {
    address: u64,
    bytes: usize,
    kernels: Vec<((DType, ReduceOp), Kernel)>,
    /// For calls that run at once, and for captured ones, whose events mean nothing elsewhere.
    last_use: [LastUse; 2],
}

#[derive(Debug)]
struct LastUse {
    over: Event,
    place: Option<(Shared<Stream>, Option<u64>)>,
}

impl Staging {
    /// Allocates and compiles everything now, since neither is allowed during a graph capture.
    pub(crate) fn new(bytes: usize) -> Result<(Self, Resources)> {
        let memory = Memory::new(bytes, "for deterministic mode (setting nccl.staging_bytes)")?;
        let module = Module::compile(ptx::module())?;
        let kernel = |(dtype, op)| Ok(((dtype, op), module.kernel(ptx::name(dtype, op))?));
        let kernels = ptx::kinds().map(kernel).collect::<Result<_>>()?;
        let unused = || Event::new().map(|over| LastUse { over, place: None });
        let staging = Self { address: memory.0, bytes, kernels, last_use: [unused()?, unused()?] };
        Ok((staging, (memory, module)))
    }

    /// The kernel for `op`, if its result depends on the order.
    pub(crate) fn kernel_for(&self, op: &Op<'_>) -> Option<Kernel> {
        let kind = (op.input.dtype, op.reduce?);
        self.kernels.iter().find(|(its, _)| *its == kind).map(|&(_, kernel)| kernel)
    }

    /// Enqueues the reduction `op`.
    ///
    /// # Safety
    /// As for [`Launch`]; `kernel` is `op`'s, and the [`Resources`] are alive.
    pub(crate) unsafe fn reduce(
        &mut self,
        launch: Launch<'_>,
        op: &Op<'_>,
        kernel: Kernel,
    ) -> Result<()> {
        let Launch { stream, capture, .. } = launch;
        let mut slots = op.input;
        (slots.ptr, slots.count) = (self.address as *mut u8, self.bytes / slots.dtype.size());
        let last = &mut self.last_use[usize::from(capture.is_some())];
        // SAFETY: the caller's promise.
        unsafe {
            if last.place.is_some_and(|(other, its)| other.0 != stream && its == capture) {
                last.over.hold_back(stream)?;
            }
            Reduction { launch, op, kernel, slots }.enqueue()?;
            last.place = Some((Shared(stream), capture));
            last.over.record(stream)
        }
    }
}

/// Its methods are safe to call when [`Staging::reduce`] is.
struct Reduction<'a> {
    launch: Launch<'a>,
    op: &'a Op<'a>,
    kernel: Kernel,
    slots: RawBuf,
}

impl Reduction<'_> {
    unsafe fn enqueue(&self) -> Result<()> {
        let Op { kind, input, output, peer: root, .. } = *self.op;
        let (rank, size, count) = (self.launch.state.rank, self.launch.state.size(), input.count);
        let is_small = input.bytes().saturating_mul(size) <= SMALL.min(self.slots.bytes());
        // SAFETY: the caller's promise, and every part lies within its buffer.
        unsafe {
            match kind {
                _ if count == 0 => Ok(()),
                OpKind::AllReduce if is_small => {
                    let gather =
                        Op::new(OpKind::AllGather, input, self.slots.part(0, count * size));
                    self.launch.group(|calls| calls.add(&gather))?;
                    self.fold(output, count)
                }
                OpKind::AllReduce => {
                    let each = count.div_ceil(size).next_multiple_of(SLOT_ALIGNMENT);
                    let share = |rank: usize| count.min(rank * each)..count.min(rank * each + each);
                    let mine = part(output, share(rank));
                    self.reduce_parts((0..size).map(share), mine)?;
                    self.launch.group(|calls| {
                        for peer in (0..size).filter(|&peer| peer != rank) {
                            calls.send(mine, peer);
                            calls.recv(part(output, share(peer)), peer);
                        }
                    })
                }
                OpKind::Reduce => {
                    let share = |rank| 0..if rank == root { count } else { 0 };
                    self.reduce_parts((0..size).map(share), part(output, share(rank)))
                }
                _ => self.reduce_parts(self.op.input_parts(size), output),
            }
        }
    }

    /// Gives each rank the reduction of its part of the input, a slot's length at a time.
    unsafe fn reduce_parts(
        &self,
        parts: impl Iterator<Item = Range<usize>> + Clone,
        mine: RawBuf,
    ) -> Result<()> {
        let slot_bytes =
            self.slots.bytes() / self.launch.state.size() / SLOT_ALIGNMENT * SLOT_ALIGNMENT;
        let slot = slot_bytes / mine.dtype.size();
        let longest = parts.clone().map(|part| part.len()).max().unwrap_or(0);
        for (start, round) in (0..longest).step_by(slot).zip(1_u64..) {
            let chunk = |it: RawBuf| part(it, start.min(it.count)..it.count.min(start + slot));
            let result = chunk(mine);
            // SAFETY: the caller's promise, and a chunk fits its slot. In place, the kernel
            // overwrites only what the exchange before it has copied.
            unsafe {
                self.launch.group(|calls| {
                    for (peer, theirs) in parts.clone().enumerate() {
                        calls.send(chunk(part(self.op.input, theirs)), peer);
                        calls.recv(self.slots.part(peer * slot, result.count), peer);
                    }
                })?;
                self.fold(result, slot)?;
                if round % ROUNDS_UNWATCHED == 0 && self.launch.capture.is_none() {
                    self.launch.track(&[*self.op])?;
                }
            }
        }
        Ok(())
    }

    /// Combines the slots, which start `stride` elements apart, into `result`.
    unsafe fn fold(&self, result: RawBuf, stride: usize) -> Result<()> {
        if result.count == 0 {
            return Ok(());
        }
        let (output, slots) = (result.ptr as usize, self.slots.ptr as usize);
        let arguments =
            [output, slots, result.count, stride * result.dtype.size(), self.launch.state.size()];
        // SAFETY: the caller's promise, and these are the arguments that `ptx` lists.
        unsafe {
            self.kernel.launch(result.count, arguments.map(|it| it as u64), self.launch.stream)
        }
    }
}
