//! One operation at one size: its buffers, its call, its timing and its check.

use std::ops::DerefMut;
use std::time::Instant;

use dist_core::{Buf, BufMut, DType, Error, ErrorKind, Group, ReduceOp, Result};

use super::Args;
use super::pattern::Inputs;

const BATCH_SECONDS: f64 = 0.005;
const BATCHES: std::ops::RangeInclusive<usize> = 5..=101;
const MOST_CALLS: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, serde::Serialize)]
#[value(rename_all = "snake_case")]
#[serde(rename_all = "snake_case")]
pub(super) enum Operation {
    AllReduce,
    AllGather,
    ReduceScatter,
    Broadcast,
    AllToAll,
    Barrier,
    PingPong,
    Reduce,
}

impl Operation {
    fn is_split(self) -> bool {
        matches!(self, Self::AllGather | Self::ReduceScatter | Self::AllToAll)
    }

    /// Bus bandwidth over algorithm bandwidth, as nccl-tests defines them.
    pub(super) fn bus_factor(self, ranks: usize) -> f64 {
        let others = (ranks - 1) as f64 / ranks as f64;
        match self {
            Self::AllReduce => 2.0 * others,
            _ if self.is_split() => others,
            _ => 1.0,
        }
    }
}

type Buffer = Box<dyn DerefMut<Target = [u8]>>;

pub(super) struct Case<'a> {
    group: &'a Group,
    args: &'a Args,
    operation: Operation,
    /// The bytes that one rank gives or gets, where the operation splits its buffer.
    part: usize,
    input: Buffer,
    output: Buffer,
    /// The root of the next broadcast or reduce.
    root: usize,
}

impl<'a> Case<'a> {
    pub(super) fn new(
        group: &'a Group,
        args: &'a Args,
        operation: Operation,
        size: usize,
    ) -> Result<Self> {
        let (parts, width) =
            (if operation.is_split() { group.size() } else { 1 }, args.dtype.size());
        let part =
            if operation == Operation::Barrier { 0 } else { (size / width / parts).max(1) * width };
        let allocate = |len: usize| -> Result<Buffer> {
            if args.shared_buffers {
                return Ok(Box::new(group.alloc_shared::<u8>(len)?));
            }
            let mut bytes = Vec::new();
            bytes.try_reserve_exact(len).map_err(|cause| {
                Error::new(
                    ErrorKind::LimitExceeded,
                    format!("cannot allocate {len} bytes: {cause}"),
                )
            })?;
            bytes.resize(len, 0);
            Ok(Box::new(bytes))
        };
        let input = allocate(part * parts)?;
        let output = allocate(if operation.is_split() { part * parts } else { 0 })?;
        Ok(Self { group, args, operation, part, input, output, root: 0 })
    }

    pub(super) fn bytes(&self) -> usize {
        self.input.len()
    }

    fn inputs(&self) -> Inputs {
        Inputs { dtype: self.args.dtype, reduce: self.args.reduce, ranks: self.group.size() }
    }

    fn refill(&mut self) {
        self.inputs().of_rank(self.group.rank()).fill(&mut self.input);
        let filler = if self.inputs().dtype == DType::Bool { 1 } else { 0xff };
        self.output.fill(filler);
    }

    fn repeat(&mut self, calls: usize) -> Result<()> {
        let (group, part, Args { dtype, reduce, .. }) = (self.group, self.part, self.args);
        let (input, output) = (&mut **self.input, &mut **self.output);
        let read = |bytes| Buf::from_bytes(bytes, *dtype);
        fn write<'b>(bytes: &'b mut [u8], args: &Args) -> Result<BufMut<'b>> {
            BufMut::from_bytes(bytes, args.dtype)
        }
        let mut calls = 0..calls;
        let args = self.args;
        match self.operation {
            Operation::AllReduce => {
                calls.try_for_each(|_| group.all_reduce(write(input, args)?, *reduce))
            }
            Operation::AllGather => calls
                .try_for_each(|_| group.all_gather(read(&input[..part])?, write(output, args)?)),
            Operation::ReduceScatter => calls.try_for_each(|_| {
                group.reduce_scatter(read(input)?, write(&mut output[..part], args)?, *reduce)
            }),
            Operation::AllToAll => {
                calls.try_for_each(|_| group.all_to_all(read(input)?, write(output, args)?))
            }
            Operation::Barrier => calls.try_for_each(|_| group.barrier()),
            // The root rotates, so that no rank can run ahead.
            Operation::Broadcast | Operation::Reduce => calls.try_for_each(|_| {
                let root = self.root;
                self.root = if root + 1 == group.size() { 0 } else { root + 1 };
                match self.operation {
                    Operation::Reduce => group.reduce(write(input, args)?, *reduce, root),
                    _ => group.broadcast(write(input, args)?, root),
                }
            }),
            Operation::PingPong => calls.try_for_each(|_| match group.rank() {
                0 => group
                    .send(Buf::from_bytes(input, *dtype)?, 1, 0)
                    .and_then(|()| group.recv(write(input, args)?, 1, 0)),
                1 => group
                    .recv(write(input, args)?, 0, 0)
                    .and_then(|()| group.send(Buf::from_bytes(input, *dtype)?, 0, 0)),
                _ => Ok(()),
            }),
        }
    }

    /// The seconds that the slowest rank needs for `calls` calls.
    fn batch(&mut self, calls: usize) -> Result<f64> {
        self.group.barrier()?;
        let started = Instant::now();
        if self.args.rewrite {
            for _ in 0..calls {
                self.input.fill(0);
                self.repeat(1)?;
            }
        } else {
            self.repeat(calls)?;
        }
        let mut seconds = [started.elapsed().as_secs_f64()];
        self.group.all_reduce(&mut seconds, ReduceOp::Max)?;
        Ok(seconds[0])
    }

    /// The median seconds a call; for a ping-pong, half a round trip.
    pub(super) fn measure(&mut self) -> Result<f64> {
        self.refill();
        // The first call may set up connections.
        self.batch(1)?;
        let mut calls = 1;
        while calls < MOST_CALLS && self.batch(calls)? < BATCH_SECONDS {
            calls *= 2;
        }
        let mut samples: Vec<f64> = Vec::new();
        while samples.len() < *BATCHES.start()
            || samples.len() < *BATCHES.end()
                && samples.iter().sum::<f64>() < self.args.seconds.as_secs_f64()
        {
            samples.push(self.batch(calls)?);
        }
        self.check()?;
        samples.sort_by(f64::total_cmp);
        let median = (samples[(samples.len() - 1) / 2] + samples[samples.len() / 2]) / 2.0;
        Ok(median / calls as f64 / if self.operation == Operation::PingPong { 2.0 } else { 1.0 })
    }

    /// Makes one more call, on fresh data, and compares every element.
    fn check(&mut self) -> Result<()> {
        self.refill();
        self.root = 0;
        self.repeat(1)?;
        let (inputs, rank) = (self.inputs(), self.group.rank());
        let mine = rank * self.part / self.args.dtype.size();
        let from_each = |start| {
            let mut parts = self.output.chunks(self.part).enumerate();
            parts.all(|(from, part)| inputs.of_rank(from).matches(part, start))
        };
        let is_right = match self.operation {
            Operation::Reduce if rank > 0 => true,
            Operation::AllReduce | Operation::Reduce => inputs.reduced().matches(&self.input, 0),
            Operation::AllGather => from_each(0),
            Operation::ReduceScatter => inputs.reduced().matches(&self.output[..self.part], mine),
            Operation::AllToAll => from_each(mine),
            Operation::PingPong if rank > 1 => true,
            Operation::Broadcast | Operation::PingPong => inputs.of_rank(0).matches(&self.input, 0),
            Operation::Barrier => true,
        };
        if !is_right {
            self.group.abort(&format!(
                "{:?} of {} bytes gave it a wrong result",
                self.operation,
                self.bytes()
            ));
        }
        // No figure is printed unless every rank's check has passed.
        self.group.barrier()
    }
}
