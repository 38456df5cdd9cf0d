//! Our operations as NCCL calls.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::ops::Range;

use dist_core::backend::{Op, RawBuf};
use dist_core::{DType, Device, Error, ErrorKind, OpKind, ReduceOp, Result};

use crate::sys::{self, Code, Comm, DataType, RedOp, Stream, Table};

#[inline]
fn data_type(dtype: DType) -> Option<DataType> {
    Some(match dtype {
        DType::Bytes | DType::U8 | DType::Bool | DType::F8E4M3 | DType::F8E5M2 => sys::U8,
        DType::I8 => sys::I8,
        DType::I32 => sys::I32,
        DType::U32 => sys::U32,
        DType::I64 => sys::I64,
        DType::U64 => sys::U64,
        // NCCL has no 16-bit integers, but it moves any bits.
        DType::F16 | DType::I16 | DType::U16 => sys::F16,
        DType::BF16 => sys::BF16,
        DType::F32 => sys::F32,
        DType::F64 => sys::F64,
        _ => return None,
    })
}

#[inline]
fn red_op(op: ReduceOp, dtype: DType) -> Option<RedOp> {
    Some(match op {
        _ if matches!(dtype, DType::I16 | DType::U16) => return None,
        ReduceOp::And if dtype == DType::Bool => sys::MIN,
        ReduceOp::Or if dtype == DType::Bool => sys::MAX,
        ReduceOp::Sum => sys::SUM,
        ReduceOp::Product => sys::PRODUCT,
        ReduceOp::Min => sys::MIN,
        ReduceOp::Max => sys::MAX,
        ReduceOp::Avg => sys::AVG,
        _ => return None,
    })
}

/// Refuses what NCCL cannot do.
#[inline]
pub(crate) fn admit(op: &Op<'_>) -> Result<()> {
    use OpKind::*;
    let moves =
        matches!(op.kind, Broadcast | AllGather | Gather | Scatter | AllToAll | Send | Recv);
    let problem = match op.reduce {
        _ if op.input.device == Device::Host => {
            "NCCL works on device memory; make `cpu` the backend for host memory".to_owned()
        }
        _ if !moves && !matches!(op.kind, AllReduce | Reduce | ReduceScatter) => {
            format!("NCCL has no {}", op.kind)
        }
        _ if data_type(op.input.dtype).is_none() => format!("NCCL has no {}", op.input.dtype),
        Some(reduce) if red_op(reduce, op.input.dtype).is_none() => {
            format!("NCCL has no `{reduce}` of {}; reduce a copy in host memory", op.input.dtype)
        }
        // `ncclAvg` sums in the elements' own type, and divides what has wrapped.
        Some(ReduceOp::Avg) if op.input.dtype.is_integer() => format!(
            "NCCL has no exact `avg` of {}; use `sum` in a type that holds it and divide, or \
             reduce a copy in host memory",
            op.input.dtype
        ),
        // Ignoring tags would hand a message to the wrong receive.
        _ if op.tag != 0 => format!(
            "NCCL has no tags, so tag {} cannot be kept; use tag 0 and receive in the order sent",
            op.tag
        ),
        _ => return Ok(()),
    };
    Err(Error::new(ErrorKind::Unsupported, problem))
}

#[inline]
pub(crate) fn part(whole: RawBuf, range: Range<usize>) -> RawBuf {
    whole.part(range.start, range.len())
}

/// The calls of one NCCL group. They all run at once, and the first error stands.
///
/// # Safety
/// For every method: the ops must have passed [`admit`], and the buffers and stream be valid.
pub(crate) struct Calls<'a> {
    table: &'a Table,
    comm: Comm,
    /// In place of the buffers' own.
    stream: Stream,
    rank: usize,
    size: usize,
    /// If set, no call is made, and the peers of the messages are told to this.
    survey: Option<&'a mut dyn FnMut(usize)>,
    error: Option<Code>,
}

impl<'a> Calls<'a> {
    /// Runs `body` in one NCCL group, and returns what NCCL said.
    ///
    /// # Safety
    /// `comm` must be this thread's for now, and `rank` and `size` its own.
    #[inline]
    pub(crate) unsafe fn group(
        table: &'a Table,
        comm: Comm,
        stream: Stream,
        (rank, size): (usize, usize),
        body: impl FnOnce(&mut Self),
    ) -> Code {
        let mut calls = Self { table, comm, stream, rank, size, survey: None, error: None };
        // SAFETY: groups are local to the thread, and this one is always ended.
        calls.note(unsafe { (table.ncclGroupStart)() });
        body(&mut calls);
        // SAFETY: as above.
        let ended = unsafe { (table.ncclGroupEnd)() };
        calls.error.unwrap_or(ended)
    }

    /// Tells `found` the peer of each message of `body`, and makes no call.
    #[inline]
    pub(crate) fn survey(
        table: &'a Table,
        (rank, size): (usize, usize),
        found: &'a mut dyn FnMut(usize),
        body: impl FnOnce(&mut Self),
    ) {
        let (comm, stream) = (std::ptr::null_mut(), std::ptr::null_mut());
        body(&mut Self { table, comm, stream, rank, size, survey: Some(found), error: None });
    }

    #[inline]
    fn note(&mut self, code: Code) {
        if !matches!(code, sys::SUCCESS | sys::IN_PROGRESS) {
            self.error.get_or_insert(code);
        }
    }

    /// An empty message to `peer`, and one from it.
    pub(crate) unsafe fn connect(&mut self, peer: usize) {
        let (Self { table, comm, stream, .. }, unused) = (&*self, std::ptr::null_mut());
        let (table, comm, stream, peer) = (*table, *comm, *stream, peer as c_int);
        // SAFETY: the caller's promise, and no memory is touched.
        unsafe {
            self.note((table.ncclSend)(unused, 0, sys::U8, peer, comm, stream));
            self.note((table.ncclRecv)(unused, 0, sys::U8, peer, comm, stream));
        }
    }

    /// Whether to make the call for a message to or from `peer`.
    #[inline]
    fn is_due(&mut self, peer: usize) -> bool {
        self.survey.as_mut().map(|found| found(peer)).is_none()
    }

    /// Empty messages are left out, which the other side does too.
    pub(crate) unsafe fn send(&mut self, buffer: RawBuf, to: usize) {
        let (RawBuf { ptr, count, dtype, .. }, stream) = (buffer, self.stream);
        if let Some(dtype) = data_type(dtype).filter(|_| count > 0 && self.is_due(to)) {
            let send = self.table.ncclSend;
            // SAFETY: the caller's promise.
            self.note(unsafe { send(ptr.cast(), count, dtype, to as c_int, self.comm, stream) });
        }
    }

    pub(crate) unsafe fn recv(&mut self, buffer: RawBuf, from: usize) {
        let (RawBuf { ptr, count, dtype, .. }, stream) = (buffer, self.stream);
        if let Some(dtype) = data_type(dtype).filter(|_| count > 0 && self.is_due(from)) {
            let recv = self.table.ncclRecv;
            // SAFETY: the caller's promise.
            self.note(unsafe { recv(ptr.cast(), count, dtype, from as c_int, self.comm, stream) });
        }
    }

    #[inline]
    pub(crate) unsafe fn add(&mut self, op: &Op<'_>) {
        // SAFETY: the caller's promise.
        unsafe {
            // An empty one connects too: were the peer's not, it would wait before it is compared.
            if !op.kind.is_collective() && !self.is_due(op.peer) {
                return;
            }
            match op.kind {
                OpKind::AllGather if op.output_counts.is_some() => self.by_messages(op),
                OpKind::Gather | OpKind::Scatter | OpKind::AllToAll => self.by_messages(op),
                OpKind::Send => self.send(op.input, op.peer),
                OpKind::Recv => self.recv(op.output, op.peer),
                OpKind::ReduceScatter if op.input_counts.is_some() => {
                    for (root, range) in op.input_parts(self.size).enumerate() {
                        let mut reduce = Op::new(OpKind::Reduce, part(op.input, range), op.output);
                        (reduce.reduce, reduce.peer) = (op.reduce, root);
                        self.collective(&reduce);
                    }
                }
                _ => self.collective(op),
            }
        }
    }

    /// One of NCCL's own five collectives.
    #[inline]
    unsafe fn collective(&mut self, op: &Op<'_>) {
        let (RawBuf { count, dtype, .. }, stream) = (op.input, self.stream);
        let (Some(dtype), 1.., None) = (data_type(dtype), count, &self.survey) else { return };
        let (input, output) = (op.input.ptr.cast_const().cast(), op.output.ptr.cast());
        let reduce = op.reduce.and_then(|it| red_op(it, op.input.dtype)).unwrap_or(sys::SUM);
        let (table, comm, root) = (self.table, self.comm, op.peer as c_int);
        // SAFETY: the caller's promise. The group has checked the lengths.
        let code = unsafe {
            match op.kind {
                OpKind::AllReduce => {
                    (table.ncclAllReduce)(input, output, count, dtype, reduce, comm, stream)
                }
                OpKind::Reduce => {
                    // Only the root's output is written, and another's may be too short to pass.
                    let output = if op.peer == self.rank { output } else { input.cast_mut() };
                    (table.ncclReduce)(input, output, count, dtype, reduce, root, comm, stream)
                }
                OpKind::ReduceScatter => {
                    let each = op.output.count;
                    (table.ncclReduceScatter)(input, output, each, dtype, reduce, comm, stream)
                }
                OpKind::Broadcast => {
                    (table.ncclBroadcast)(input, output, count, dtype, root, comm, stream)
                }
                _ => (table.ncclAllGather)(input, output, count, dtype, comm, stream),
            }
        };
        self.note(code);
    }

    /// A collective made of sends and receives. A rank's own part is a message to itself.
    unsafe fn by_messages(&mut self, op: &Op<'_>) {
        let (size, root) = (self.size, op.peer);
        let takes_all = !op.kind.has_root() || root == self.rank;
        // SAFETY: the caller's promise. The parts lie within the buffers that are in use here.
        unsafe {
            match op.kind {
                OpKind::Gather => self.send(op.input, root),
                OpKind::AllGather => (0..size).for_each(|to| self.send(op.input, to)),
                _ if takes_all => (op.input_parts(size).enumerate())
                    .for_each(|(to, range)| self.send(part(op.input, range), to)),
                _ => {}
            }
            match op.kind {
                OpKind::Scatter => self.recv(op.output, root),
                _ if takes_all => (op.output_parts(size).enumerate())
                    .for_each(|(from, range)| self.recv(part(op.output, range), from)),
                _ => {}
            }
        }
    }
}
