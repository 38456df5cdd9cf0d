//! What each rank does in each check.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::{Duration, Instant};

use clap::ValueEnum;
use dist_core::{ErrorKind, Group, GroupOptions, ReduceOp};
use dist_nccl::cudarc::driver::{CudaSlice, CudaStream, sys};
use rustix::process::{Signal, getpid, kill_process};

use crate::{Outcome, machine, mismatch, overhead, scenarios, streams, suite};

/// Time for two ranks to connect.
const CONNECTING: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum Check {
    /// The conformance suite, with NCCL's arithmetic
    Conformance,
    /// The conformance suite, bit for bit in rank order, on three ranks or more
    Deterministic,
    /// Capturing calls into a graph and replaying it
    Graph,
    /// The same in deterministic mode
    DeterministicGraph,
    /// Calls on the per-thread default stream, at once and captured
    PerThreadStream,
    /// Two groups on two streams keep the order of their calls, at once and captured
    Order,
    /// First messages between ranks, batched on one side only
    FirstMessages,
    /// A batch with a first message and a later one that depends on it
    NewPeer,
    /// Two ranks that both send first
    CrossedSends,
    /// One of two groups fails while NCCL is in a call, and the other goes on
    FailureInFlight,
    /// A split in which one colour fails before it gets to NCCL
    FailedSplit,
    /// Started calls of two groups are enqueued in the order of the program
    Started,
    /// One of three ranks or more sums another dtype
    Mismatch,
    /// A rank that never makes its call
    Deadline,
    /// A rank that is killed while the others' kernels wait for it
    KilledPeer,
    /// The same on three ranks or more, whose survivors then go on
    Shrink,
    /// NVML's and CUDA's views of each GPU
    Nvml,
    /// Pinning each rank near its GPU
    Pinning,
    /// Our time a call, over that of bare NCCL
    Overhead,
}

pub(crate) fn require(holds: bool, otherwise: impl FnOnce() -> String) -> Outcome {
    if holds { Ok(()) } else { Err(otherwise().into()) }
}

/// Prints a finding, on one rank only.
pub(crate) fn note(group: &Group, finding: impl std::fmt::Display) {
    if group.rank() == 0 {
        println!("        {finding}");
    }
}

impl Check {
    pub(crate) fn name(self) -> String {
        self.to_possible_value().expect("none is skipped").get_name().to_owned()
    }

    /// A sum of two has only one order, and one survivor needs no NCCL.
    pub(crate) fn ranks(self, usual: usize) -> usize {
        match self {
            Self::Deterministic | Self::Shrink | Self::FailureInFlight | Self::Mismatch => {
                usual.max(3)
            }
            // NCCL connects ranks that are opposite each other in its ring in another way.
            Self::FirstMessages | Self::FailedSplit => usual.max(4) / 2 * 2,
            Self::NewPeer => 3,
            Self::CrossedSends => 2,
            _ => usual,
        }
    }

    pub(crate) fn kills_last_rank(self) -> bool {
        matches!(self, Self::KilledPeer | Self::Shrink)
    }

    pub(crate) fn adjust(self, options: &mut GroupOptions) {
        options.deterministic = matches!(self, Self::Deterministic | Self::DeterministicGraph);
        // Small enough that the suite's larger buffers take several rounds.
        options.params.insert("nccl.staging_bytes".into(), "8192".into());
    }

    pub(crate) fn run(self, group: &Group) -> Outcome {
        match self {
            Self::Conformance | Self::Deterministic => {
                let suite = suite::promised(group.options().deterministic).random_rounds(1);
                let calls = suite::run(&suite, group)?.calls;
                note(group, format_args!("{calls} calls match the reference"));
                Ok(())
            }
            Self::Graph | Self::DeterministicGraph => Sum::warm(group)?.replay(group),
            Self::PerThreadStream => streams::per_thread(group),
            Self::Order => streams::order(group),
            Self::FirstMessages => {
                scenarios::one_sided_batches(group)?;
                Ok(scenarios::one_sided_batches(&group.split("again", 0, 0)?)?)
            }
            Self::NewPeer => Ok(scenarios::ring_with_one_new_peer(group)?),
            Self::CrossedSends => Ok(scenarios::crossed_sends(&group.with_timeout(CONNECTING))?),
            Self::FailureInFlight => {
                note(group, scenarios::failure_in_flight(group, Duration::from_secs(1))?);
                Ok(())
            }
            Self::FailedSplit => {
                note(group, scenarios::failed_colour(group)?);
                Ok(())
            }
            Self::Started => mismatch::started(group),
            Self::Mismatch => mismatch::dtype(group),
            Self::Deadline => deadline(group),
            Self::KilledPeer | Self::Shrink => killed_peer(group),
            Self::Nvml => machine::nvml(group),
            Self::Pinning => machine::pinning(group),
            Self::Overhead => overhead::measure(group),
        }
    }
}

/// A buffer to sum, on a stream of its own.
pub(crate) struct Sum {
    pub(crate) stream: Arc<CudaStream>,
    pub(crate) data: CudaSlice<f32>,
}

impl Sum {
    const LEN: usize = 4096;

    /// It has run once, so NCCL has connected and later calls wait on the GPU.
    pub(crate) fn warm(group: &Group) -> Outcome<Self> {
        let stream = suite::stream_for(group)?;
        // SAFETY: the checks order their streams themselves. cudarc's events could not enter a capture.
        unsafe { stream.context().disable_event_tracking() };
        let mut sum = Self { data: stream.alloc_zeros(Self::LEN)?, stream };
        sum.fill(group, 1.0)?;
        sum.enqueue(group)?;
        sum.verify(group, 1.0)?;
        Ok(sum)
    }

    pub(crate) fn fill(&mut self, group: &Group, scale: f32) -> Outcome {
        let values: Vec<_> = (0..Self::LEN).map(|at| scale * (at + group.rank()) as f32).collect();
        self.stream.memcpy_htod(&values, &mut self.data)?;
        Ok(self.stream.synchronize()?)
    }

    pub(crate) fn enqueue(&mut self, group: &Group) -> dist_core::Result<()> {
        group.all_reduce(&mut dist_nccl::output(&mut self.data, &self.stream)?, ReduceOp::Sum)
    }

    pub(crate) fn verify(&self, group: &Group, scale: f32) -> Outcome {
        dist_nccl::wait(group, &self.stream)?;
        let found = self.stream.clone_dtoh(&self.data)?;
        self.stream.synchronize()?;
        let expected = |at| scale * (0..group.size()).map(|rank| at + rank).sum::<usize>() as f32;
        match (0..Self::LEN).find(|&at| found[at] != expected(at)) {
            Some(at) => Err(format!("element {at} is {}, not {}", found[at], expected(at)).into()),
            None => Ok(()),
        }
    }

    /// Captures the sum, and replays it on three inputs.
    pub(crate) fn replay(&mut self, group: &Group) -> Outcome {
        self.stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
        // Time for the watchdog to disturb the capture, if it would.
        std::thread::sleep(Duration::from_millis(100));
        self.enqueue(group)?;
        let graph = self.stream.end_capture(sys::CUgraphInstantiate_flags(0))?.ok_or("no graph")?;
        for scale in [2.0, 3.0, 4.0] {
            self.fill(group, scale)?;
            graph.launch()?;
            self.verify(group, scale)?;
        }
        Ok(())
    }

    /// Waits in CUDA, so that only the watchdog can end the wait, and returns the failure.
    fn fail(&mut self, group: &Group) -> Outcome<dist_core::Error> {
        let enqueued = self.enqueue(group);
        self.stream.synchronize()?;
        Ok(enqueued.err().or(group.failure()).ok_or("the stream went on with no failure")?)
    }
}

fn deadline(group: &Group) -> Outcome {
    let mut sum = Sum::warm(group)?;
    group.barrier()?;
    let error = if group.rank() == 0 {
        sum.fail(&group.with_timeout(Duration::from_secs(1)))?
    } else {
        group.recv(&mut [0_u8], 0, 0).err().ok_or("a message came from nowhere")?
    };
    note(group, &error);
    require(error.operation() == Some("all_reduce") && error.kind() == ErrorKind::Timeout, || {
        format!("the error is not the all-reduce's timeout: {error:?}")
    })
}

fn killed_peer(group: &Group) -> Outcome {
    const HEAD_START: Duration = Duration::from_millis(500);
    let (mut sum, victim) = (Sum::warm(group)?, group.size() - 1);
    group.barrier()?;
    let started = Instant::now();
    if group.rank() == victim {
        std::thread::sleep(HEAD_START);
        kill_process(getpid(), Signal::KILL)?;
    }
    let error = sum.fail(group)?;
    let delay = started.elapsed().saturating_sub(HEAD_START);
    note(group, format_args!("the stream was free {delay:.0?} after the kill: {error}"));
    require(error.peer() == Some(victim), || format!("rank {victim} is not named: {error:?}"))?;
    let rest = group.shrink(group.timeout())?;
    require(rest.size() == victim, || format!("the survivors are {:?}", rest.members()))?;
    Sum::warm(&rest).map(drop)
}
