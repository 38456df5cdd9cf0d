//! Carries out schedules on real streams, boards and buffers.
#![allow(unsafe_code)]

use dist_core::backend::{Op, Signature, copy};
use rustc_hash::FxHashMap;

use super::Waiter;
use crate::reduce::{Job, Reducer};
use crate::schedule::{self, Area, Plan, Span, Step, Survey, Work};
use crate::shm::{Board, stream};
use crate::transport::{Transfer, counts_differ};
use crate::wait::Stop;

/// How many schedules are kept, and how many spans each may have. A longer one is made step by step.
const KEPT: usize = 64;
const KEPT_SPANS: usize = 4096;

pub(crate) struct Runner {
    plan: Plan,
    /// The schedules of recent calls, since a small call takes less time than its scheduling.
    kept: FxHashMap<Signature, Vec<Step>>,
    memory: Memory,
}

struct Memory {
    /// That of this rank's host, if it has other ranks.
    board: Option<Board>,
    uncached_bytes: usize,
    scratch: Vec<Vec<u8>>,
    sources: Vec<*const u8>,
}

// SAFETY: the pointers in `sources` are only used during the work that stores them.
unsafe impl Send for Memory {}

impl Runner {
    pub(crate) fn new(plan: Plan, board: Option<Board>, uncached_bytes: usize) -> Self {
        let (kept, scratch, sources) = Default::default();
        Self { plan, kept, memory: Memory { board, uncached_bytes, scratch, sources } }
    }

    /// # Safety
    /// `op` is a collective that has passed the group's checks. Its buffers stay valid, and this
    /// runner unused, until it returns `Ok` or the group has failed.
    #[inline]
    pub(super) async unsafe fn run(
        &mut self,
        op: &Op<'_>,
        call: Signature,
        reducer: Reducer,
        waiter: &mut Waiter<'_>,
    ) -> Result<(), Stop> {
        // A signature has only a checksum of uneven counts, if that.
        let key = op.input_counts.or(op.output_counts).is_none().then(|| Signature::of(op, 0));
        let Some(steps) = key.and_then(|key| self.kept.get(&key)) else {
            // SAFETY: the caller's promise is passed on.
            return Box::pin(unsafe { self.schedule(op, key, call, reducer, waiter) }).await;
        };
        for step in steps {
            // SAFETY: the caller's promise is passed on, and scratch never shrinks.
            unsafe { self.memory.carry_out(step, op, call, reducer, waiter).await? };
        }
        Ok(())
    }

    /// # Safety
    /// As for [`run`](Self::run).
    async unsafe fn schedule(
        &mut self,
        op: &Op<'_>,
        key: Option<Signature>,
        call: Signature,
        reducer: Reducer,
        waiter: &mut Waiter<'_>,
    ) -> Result<(), Stop> {
        let Self { plan, kept, memory } = self;
        let mut survey = Survey::of(plan, op);
        if let Some(survey) = &mut survey {
            let asking = survey.op();
            for step in Vec::from_iter(schedule::steps(plan, &asking, Some(survey))) {
                memory.make_room(&step);
                // SAFETY: the survey's buffers fit its call, and only scratch is in its messages.
                unsafe { memory.carry_out(&step, &asking, call, reducer, waiter).await? };
            }
            survey.conclude(op).map_err(|[rank, coming, expected]| {
                Stop::Failed(counts_differ(&waiter.group.members, rank, coming, expected))
            })?;
        }
        let (mut all, mut spans) = (key.map(|key| (key, Vec::new())), 0);
        for step in schedule::steps(plan, op, survey.as_ref()) {
            spans += 1 + memory.make_room(&step);
            // SAFETY: the caller's promise is passed on.
            unsafe { memory.carry_out(&step, op, call, reducer, waiter).await? };
            all = all.filter(|_| spans <= KEPT_SPANS);
            if let Some((_, steps)) = &mut all {
                steps.push(step);
            }
        }
        if all.is_some() && kept.len() == KEPT {
            kept.clear();
        }
        kept.extend(all);
        Ok(())
    }
}

impl Memory {
    /// Grows scratch for `step`, and says how many spans that has.
    fn make_room(&mut self, step: &Step) -> usize {
        let grow = |span: &Span| {
            if let Area::Scratch(index) = span.area {
                self.scratch.resize_with(self.scratch.len().max(index + 1), Vec::new);
                let area = &mut self.scratch[index];
                area.resize(area.len().max(span.end()), 0);
            }
        };
        step.spans().inspect(grow).count()
    }

    #[inline]
    fn locate(&mut self, op: &Op<'_>, span: Span) -> *mut u8 {
        let slot = |board: &Board, start: *const u8| (start.cast_mut(), board.capacity());
        let (start, len) = match (span.area, &self.board) {
            (Area::Input, _) => (op.input.ptr, op.input.bytes()),
            (Area::Output, _) => (op.output.ptr, op.output.bytes()),
            (Area::Scratch(index), _) => {
                (self.scratch[index].as_mut_ptr(), self.scratch[index].len())
            }
            (Area::Outbox, Some(board)) => slot(board, board.outbox(usize::MAX)),
            (Area::Posted(local), Some(board)) => slot(board, board.posted_by(local, usize::MAX)),
            (_, None) => unreachable!("a rank that is alone on its host has no slots"),
        };
        assert!(span.end() <= len, "a schedule stays within its buffers");
        start.wrapping_add(span.start)
    }

    /// # Safety
    /// As for [`Runner::run`].
    #[inline]
    unsafe fn work(&mut self, all: &[Work], op: &Op<'_>, reducer: Reducer) {
        for work in all {
            let result = self.locate(op, work.target());
            self.sources.clear();
            for &span in work.sources() {
                let source = self.locate(op, span);
                self.sources.push(source);
            }
            // SAFETY: the spans lie in valid buffers. The simulation checks that each holds `count`
            // elements, that a target is a source exactly or apart from all, and that nobody else
            // writes a source or reads a target meanwhile.
            unsafe {
                match *work {
                    // An all-gather in place has its own part already.
                    Work::Copy { .. } if self.sources[0] == result => {}
                    Work::Copy { to, .. } if to.len >= self.uncached_bytes => {
                        stream::copy(self.sources[0], result, to.len)
                    }
                    Work::Copy { to, .. } => copy(self.sources[0], result, to.len),
                    Work::Reduce { count, stage, .. } => reducer
                        .run(Job { sources: &self.sources, result, copy: None, count }, stage),
                }
            }
        }
    }

    /// # Safety
    /// As for [`Runner::run`], and there is room for `step`.
    #[inline]
    async unsafe fn carry_out(
        &mut self,
        step: &Step,
        op: &Op<'_>,
        call: Signature,
        reducer: Reducer,
        waiter: &mut Waiter<'_>,
    ) -> Result<(), Stop> {
        let transfer = |memory: &mut Self, is_send, &(rank, span): &(usize, Span)| {
            Transfer::new(is_send, rank, call, memory.locate(op, span), span.len)
        };
        // SAFETY: the caller's promise is passed on. The simulation checks that nothing writes what
        // is being sent, and that no receive of a step overlaps another.
        unsafe {
            self.work(&step.before, op, reducer);
            let sending = waiter.send(step.sends.iter().map(|it| transfer(self, true, it)))?;
            self.work(&step.beside, op, reducer);
            if let Some(board) = self.board.as_mut().filter(|_| step.has_round) {
                board.exchange(call, waiter).await?;
            }
            let receives = step.receives.iter().map(|it| transfer(self, false, it));
            waiter.receive(receives, sending, call.sequence()).await
        }
    }
}
