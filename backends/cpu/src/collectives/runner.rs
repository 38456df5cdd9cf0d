//! Carries out schedules on real streams and buffers.
#![allow(unsafe_code)]

use std::ops::Range;

use dist_core::backend::{Op, Signature};

use super::Waiter;
use crate::reduce::{Job, Reducer, Stage};
use crate::schedule::{self, Area, Plans, Span, Steps};
use crate::transport::Transfer;
use crate::wait::Stop;

/// Its ranges are of the program's `spans`.
#[derive(Clone)]
enum Step {
    Exchange { sends: Range<usize>, receives: Range<usize> },
    Copy { from: Span, to: Span },
    Reduce { sources: Range<usize>, to: Span, count: usize, stage: Stage },
}

/// A schedule, written down so that it can be left and taken up again.
#[derive(Default)]
struct Program {
    steps: Vec<Step>,
    /// Each with the rank at the other end, if it is a message.
    spans: Vec<(usize, Span)>,
    scratch_bytes: usize,
}

impl Program {
    fn use_span(&mut self, span: Span) {
        if span.area == Area::Scratch {
            self.scratch_bytes = self.scratch_bytes.max(span.end());
        }
    }

    fn add(&mut self, spans: impl IntoIterator<Item = (usize, Span)>) -> Range<usize> {
        let start = self.spans.len();
        for (rank, span) in spans {
            self.use_span(span);
            self.spans.push((rank, span));
        }
        start..self.spans.len()
    }
}

impl Steps for Program {
    fn exchange(
        &mut self,
        sends: impl IntoIterator<Item = schedule::Transfer>,
        receives: impl IntoIterator<Item = schedule::Transfer>,
    ) {
        let step = Step::Exchange { sends: self.add(sends), receives: self.add(receives) };
        self.steps.push(step);
    }

    fn copy(&mut self, from: Span, to: Span) {
        assert_eq!(from.len, to.len);
        [from, to].into_iter().for_each(|span| self.use_span(span));
        self.steps.push(Step::Copy { from, to });
    }

    fn reduce(
        &mut self,
        sources: impl IntoIterator<Item = Span>,
        to: Span,
        count: usize,
        stage: Stage,
    ) {
        let sources = self.add(sources.into_iter().map(|span| (0, span)));
        self.use_span(to);
        self.steps.push(Step::Reduce { sources, to, count, stage });
    }
}

/// All but the plans is kept from call to call, so that few allocate.
pub(crate) struct Runner {
    plans: Plans,
    program: Program,
    scratch: Vec<u8>,
    sources: Vec<*const u8>,
}

// SAFETY: the pointers in `sources` are only used during the step that stores them.
unsafe impl Send for Runner {}

impl Runner {
    pub(crate) fn new(plans: Plans) -> Self {
        let (program, scratch, sources) = Default::default();
        Self { plans, program, scratch, sources }
    }

    /// # Safety
    /// `op` is a collective that has passed the group's checks. Its buffers stay valid, and this
    /// runner unused, until it returns `Ok` or the group has failed.
    pub(super) async unsafe fn run(
        &mut self,
        op: &Op<'_>,
        call: Signature,
        reducer: Reducer,
        waiter: &mut Waiter<'_>,
    ) -> Result<(), Stop> {
        let Self { plans, program, scratch, sources: pointers } = self;
        program.steps.clear();
        program.spans.clear();
        schedule::run(program, plans, op);
        scratch.resize(program.scratch_bytes, 0);
        let [input, output] = [op.input, op.output].map(|buffer| (buffer.ptr, buffer.bytes()));
        let areas = [input, output, (scratch.as_mut_ptr(), scratch.len())];
        let locate = |span: Span| {
            let (start, len) = areas[span.area as usize];
            assert!(span.end() <= len, "a schedule stays within its buffers");
            start.wrapping_add(span.start)
        };
        for step in &program.steps {
            match step.clone() {
                Step::Exchange { sends, receives } => {
                    let transfer = |at: usize| {
                        let (rank, span) = program.spans[at];
                        Transfer::new(at < sends.end, rank, call, locate(span), span.len)
                    };
                    let transfers = (sends.start..receives.end).map(transfer);
                    // SAFETY: the spans lie in valid buffers, and the simulation checks that no
                    // receive of a step overlaps another or a send.
                    unsafe { waiter.exchange(transfers, call.sequence()).await? };
                }
                // SAFETY: both spans lie in valid buffers.
                Step::Copy { from, to } => unsafe { locate(to).copy_from(locate(from), to.len) },
                Step::Reduce { sources, to, count, stage } => {
                    pointers.clear();
                    pointers.extend(
                        program.spans[sources].iter().map(|&(_, it)| locate(it).cast_const()),
                    );
                    let job = Job { sources: pointers, result: locate(to), copy: None, count };
                    // SAFETY: the spans lie in valid buffers. The simulation checks that each holds
                    // `count` elements, and that `to` is a source exactly or apart from all.
                    unsafe { reducer.run(job, stage) };
                }
            }
        }
        Ok(())
    }
}
