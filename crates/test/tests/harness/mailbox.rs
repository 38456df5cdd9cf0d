//! A small backend for ranks that are threads, with faults that can be switched on.
#![allow(unsafe_code)]

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex};

use dist_core::backend::{Connect, Context, Op, RawBuf};
use dist_core::{
    Backend, Backends, Communicator, DType, Error, ErrorKind, GroupOptions, OpKind, ReduceOp,
    Result, bf16, f16,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Fault {
    None,
    RoundsHalvesAtEachStep,
    DropsNanInMinMax,
    IgnoresTheSignOfZero,
    StartsSumsAtZero,
    Saturates,
    AveragesRoundDown,
    AveragesWrap,
    ReducesInReverse,
    ReducesItsOwnPartFirst,
    ChangesOrderOverTime,
    RefusesBitwise,
    RefusesBitwiseNamelessly,
    IgnoresTags,
    DeliversNewestFirst,
    LosesTheEndOfLongOutputs,
    WritesPastTheOutput,
    WritesTheInput,
    ReducesOnEveryRank,
    SkipsBarriers,
    RunsOneCallAtATime,
}

pub(crate) fn backends(fault: Fault) -> Backends {
    Backends::new(Arc::new(Mailboxes { fault, offices: Mutex::default() }))
}

#[derive(Debug)]
struct Mailboxes {
    fault: Fault,
    offices: Mutex<HashMap<String, Arc<Office>>>,
}

/// The mail of one group: a box for each receiver, with a queue for each sender and tag.
#[derive(Debug)]
struct Office {
    boxes: Vec<(Mutex<Queues>, Condvar)>,
    failure: Mutex<Option<Error>>,
}

type Queues = HashMap<(usize, Option<u32>), VecDeque<Vec<u8>>>;

impl Backend for Mailboxes {
    fn name(&self) -> &str {
        "mailbox"
    }

    fn probe(&self, _: &GroupOptions) -> Result<String> {
        Ok("in memory".to_owned())
    }

    fn connect(&self, request: &Connect) -> Result<Box<dyn Communicator>> {
        static GROUPS: AtomicUsize = AtomicUsize::new(0);
        let proposal = GROUPS.fetch_add(1, Ordering::Relaxed).to_string();
        let id = request.store.compare_set("office", b"", proposal.as_bytes())?.unwrap();
        let boxes = request.members.iter().map(|_| Default::default()).collect();
        let mut offices = self.offices.lock().unwrap();
        let office = offices.entry(String::from_utf8(id).unwrap());
        let office = office.or_insert(Arc::new(Office { boxes, failure: Mutex::default() }));
        Ok(Box::new(Member {
            office: office.clone(),
            rank: request.rank,
            fault: self.fault,
            turn: Mutex::default(),
        }))
    }
}

#[derive(Debug)]
struct Member {
    office: Arc<Office>,
    rank: usize,
    fault: Fault,
    turn: Mutex<()>,
}

impl Member {
    fn post(&self, to: usize, tag: Option<u32>, bytes: Vec<u8>) {
        let (queues, arrived) = &self.office.boxes[to];
        queues.lock().unwrap().entry((self.rank, tag)).or_default().push_back(bytes);
        arrived.notify_all();
    }

    fn fetch(&self, from: usize, tag: Option<u32>, context: Context) -> Result<Vec<u8>> {
        let (queues, arrived) = &self.office.boxes[self.rank];
        let is_empty = |queues: &mut Queues| {
            queues.entry((from, tag)).or_default().is_empty() && self.failure().is_none()
        };
        let waited = arrived.wait_timeout_while(queues.lock().unwrap(), context.timeout, is_empty);
        let mut queues = waited.unwrap().0;
        let queue = queues.entry((from, tag)).or_default();
        let newest = self.fault == Fault::DeliversNewestFirst && tag.is_some();
        (if newest { queue.pop_back() } else { queue.pop_front() }).ok_or_else(|| {
            self.failure().unwrap_or_else(|| Error::new(ErrorKind::Timeout, "no mail came"))
        })
    }

    /// Every rank sends to every rank, and then works out its own output.
    fn collective(&self, op: &Op<'_>, input: &[u8], context: Context) -> Result<Option<Vec<u8>>> {
        let (size, width) = (self.office.boxes.len(), op.input.dtype.size());
        let is_dealt =
            matches!(op.kind, OpKind::Scatter | OpKind::ReduceScatter | OpKind::AllToAll);
        for (to, part) in op.input_parts(size).enumerate() {
            let bytes = if is_dealt { &input[part.start * width..part.end * width] } else { input };
            self.post(to, None, bytes.to_vec());
        }
        let parts = (0..size).map(|from| self.fetch(from, None, context));
        let mut parts = parts.collect::<Result<Vec<_>>>()?;
        let is_root = op.peer == self.rank;
        Ok(match (op.kind, op.reduce) {
            (OpKind::Gather, _) if !is_root => None,
            (OpKind::Reduce, _) if !is_root && self.fault != Fault::ReducesOnEveryRank => None,
            (OpKind::Broadcast | OpKind::Scatter, _) => Some(parts.swap_remove(op.peer)),
            (_, None) => Some(parts.concat()),
            (_, Some(reduce)) => {
                match self.fault {
                    Fault::ReducesInReverse => parts.reverse(),
                    Fault::ReducesItsOwnPartFirst if op.kind == OpKind::AllReduce => {
                        parts.rotate_left(self.rank)
                    }
                    Fault::ChangesOrderOverTime => {
                        parts.rotate_left(context.sequence as usize % size)
                    }
                    _ => {}
                }
                Some(combine(op.input.dtype, reduce, &parts, self.fault))
            }
        })
    }

    /// # Safety
    /// `op` must be one that `run` was given.
    unsafe fn deliver(&self, op: &Op<'_>, mut bytes: Vec<u8>) {
        bytes.truncate(op.output.bytes());
        let is_plain = op.input.dtype == DType::F64 && op.rows == 1;
        match self.fault {
            Fault::LosesTheEndOfLongOutputs => bytes.truncate(4096),
            Fault::WritesPastTheOutput if is_plain && !bytes.is_empty() => bytes.push(0),
            _ => {}
        }
        // SAFETY: the output is this long. The faults break the contract only for f64, which is
        // used by none but the suite's own buffers, and those are writable and have a margin.
        unsafe {
            op.output.ptr.copy_from(bytes.as_ptr(), bytes.len());
            if self.fault == Fault::WritesTheInput && is_plain && op.input.ptr != op.output.ptr {
                op.input.ptr.write_bytes(0, op.input.bytes());
            }
        }
    }
}

// SAFETY: all copies are made before `run` returns.
unsafe impl Communicator for Member {
    unsafe fn run(&self, ops: &[Op<'_>], context: Context) -> Result<()> {
        let _turn = (self.fault == Fault::RunsOneCallAtATime).then(|| self.turn.lock());
        // SAFETY: the caller vouches for the buffers.
        let read =
            |raw: RawBuf| unsafe { std::slice::from_raw_parts(raw.ptr, raw.bytes()) }.to_vec();
        let tag = |op: &Op<'_>| Some(if self.fault == Fault::IgnoresTags { 0 } else { op.tag });
        for op in ops.iter().filter(|op| op.kind == OpKind::Send) {
            self.post(op.peer, tag(op), read(op.input));
        }
        for op in ops {
            let bitwise = op.reduce.filter(|&reduce| !DType::F32.supports(reduce));
            let output = match (op.kind, self.fault, bitwise) {
                (_, Fault::RefusesBitwise, Some(reduce)) => {
                    return Err(Error::new(
                        ErrorKind::Unsupported,
                        format!("there is no {reduce}"),
                    ));
                }
                (_, Fault::RefusesBitwiseNamelessly, Some(_)) => {
                    return Err(Error::new(ErrorKind::Unsupported, "no"));
                }
                (OpKind::Send, ..) | (OpKind::Barrier, Fault::SkipsBarriers, _) => None,
                (OpKind::Recv, ..) => Some(self.fetch(op.peer, tag(op), context)?),
                _ => self.collective(op, &read(op.input), context)?,
            };
            if let Some(bytes) = output {
                // SAFETY: it is one of ours.
                unsafe { self.deliver(op, bytes) };
            }
        }
        Ok(())
    }

    fn overlaps_calls(&self) -> bool {
        self.fault != Fault::RunsOneCallAtATime
    }

    fn abort(&self, cause: &Error) {
        self.office.failure.lock().unwrap().get_or_insert_with(|| cause.clone());
        for (queues, arrived) in &self.office.boxes {
            let _held = queues.lock().unwrap();
            arrived.notify_all();
        }
    }

    fn failure(&self) -> Option<Error> {
        self.office.failure.lock().unwrap().clone()
    }
}

/// Reduces in native arithmetic, where the suite's reference uses `f64` and `i128`.
fn combine(dtype: DType, op: ReduceOp, parts: &[Vec<u8>], fault: Fault) -> Vec<u8> {
    macro_rules! fold {
        ($stored:ty, $first:expr, $step:expr, $finish:expr) => {{
            let mut output = Vec::new();
            for at in (0..parts[0].len()).step_by(size_of::<$stored>()) {
                let load =
                    |part: &[u8]| <$stored>::from_ne_bytes(*part[at..].first_chunk().unwrap());
                let mut total = $first(load(&parts[0]));
                for part in &parts[1..] {
                    total = $step(total, load(part));
                }
                output.extend_from_slice(&$finish(total).to_ne_bytes());
            }
            output
        }};
    }
    macro_rules! floats {
        ($stored:ty, $wide:ty, $narrow:expr) => {{
            let first = |a: $stored| match (op, fault) {
                (ReduceOp::Sum, Fault::StartsSumsAtZero) => 0.0 + <$wide>::from(a),
                _ => <$wide>::from(a),
            };
            let step = |a: $wide, b: $stored| {
                let b = <$wide>::from(b);
                let next = match op {
                    ReduceOp::Sum | ReduceOp::Avg => a + b,
                    ReduceOp::Product => a * b,
                    _ if a.is_nan() || b.is_nan() => match fault {
                        Fault::DropsNanInMinMax => a.min(b),
                        _ => <$wide>::NAN,
                    },
                    _ if a == b && fault == Fault::IgnoresTheSignOfZero => a,
                    _ if a.total_cmp(&b).is_lt() == (op == ReduceOp::Min) => a,
                    _ => b,
                };
                if fault == Fault::RoundsHalvesAtEachStep { $narrow(next).into() } else { next }
            };
            let divisor = if op == ReduceOp::Avg { parts.len() } else { 1 };
            fold!($stored, first, step, |total: $wide| $narrow(total / divisor as $wide))
        }};
    }
    macro_rules! integers {
        ($stored:ty) => {{
            let step = |a: i128, b: $stored| {
                let (narrow, wide) = (a as $stored, i128::from(b));
                match op {
                    ReduceOp::Sum if fault == Fault::Saturates => narrow.saturating_add(b).into(),
                    ReduceOp::Avg if fault == Fault::AveragesWrap => narrow.wrapping_add(b).into(),
                    ReduceOp::Sum | ReduceOp::Avg => a + wide,
                    ReduceOp::Product => a.wrapping_mul(wide),
                    ReduceOp::Min => a.min(wide),
                    ReduceOp::Max => a.max(wide),
                    ReduceOp::And => a & wide,
                    ReduceOp::Or => a | wide,
                    _ => a ^ wide,
                }
            };
            let finish = |total: i128| match (op, fault) {
                (ReduceOp::Avg, Fault::AveragesRoundDown) => total.div_euclid(parts.len() as _),
                (ReduceOp::Avg, _) => total / parts.len() as i128,
                _ => total,
            };
            fold!($stored, i128::from, step, |total| finish(total) as $stored)
        }};
    }
    match dtype {
        DType::F32 => floats!(f32, f32, f32::from),
        DType::F64 => floats!(f64, f64, f64::from),
        DType::F16 => floats!(f16, f32, f16::from_f32),
        DType::BF16 => floats!(bf16, f32, bf16::from_f32),
        DType::I8 => integers!(i8),
        DType::U8 | DType::Bool => integers!(u8),
        DType::I16 => integers!(i16),
        DType::U16 => integers!(u16),
        DType::I32 => integers!(i32),
        DType::U32 => integers!(u32),
        DType::I64 => integers!(i64),
        _ => integers!(u64),
    }
}
