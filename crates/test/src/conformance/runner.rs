//! Runs cases on one group, in each of the ways that a call can be made.

use std::cell::{Cell, RefCell};
use std::fmt::Debug;
use std::rc::Rc;
use std::time::Duration;

use dist_core::{DType, Error, ErrorKind, Group, ReduceOp, Result};

use super::buffer::Upload;
use super::case::{Case, Form};
use super::staged::Staged;
use super::values::mix;
use super::{Promise, Suite, Summary};

pub(super) fn wrong(problem: String) -> Error {
    Error::new(ErrorKind::Backend, problem)
}

pub(super) fn require_eq<T: PartialEq + Debug>(what: &str, got: T, expected: T) -> Result<()> {
    if got == expected {
        Ok(())
    } else {
        Err(wrong(format!("{what} is {got:?} but must be {expected:?}")))
    }
}

/// How several cases are handed to the group.
#[derive(Clone, Copy)]
pub(super) enum Mode {
    Blocking,
    Batch,
    /// Each is started in a scope, and must end before anyone waits for it.
    Scoped,
    ScopedBatch,
    /// Each owns its buffers, and they are waited for last to first.
    Owned,
    OwnedBatch,
}

impl Mode {
    pub(super) const ALL: [Self; 6] = [
        Self::Blocking,
        Self::Batch,
        Self::Scoped,
        Self::ScopedBatch,
        Self::Owned,
        Self::OwnedBatch,
    ];
    pub(super) const BATCHES: [Self; 3] = [Self::Batch, Self::ScopedBatch, Self::OwnedBatch];
}

pub(super) struct Runner<'a> {
    pub(super) suite: &'a Suite,
    pub(super) group: &'a Group,
    upload: &'a Upload<'a>,
    /// All ranks of the group draw the same numbers, so none may skip a draw.
    random: Cell<u64>,
    /// Each all-reduce and the checksum of its output, until the ranks compare them.
    all_reduced: RefCell<Vec<(Case, u64)>>,
    summary: Rc<Cell<Summary>>,
}

impl<'a> Runner<'a> {
    pub(super) fn new(suite: &'a Suite, group: &'a Group, upload: &'a Upload<'a>) -> Self {
        let summary = Rc::new(Cell::new(Summary { calls: 0, digest: 0 }));
        let (random, all_reduced) = (Cell::new(suite.seed), RefCell::default());
        Self { suite, group, upload, random, all_reduced, summary }
    }

    /// Runs `body` on another group, whose ranks must all pass the same `seed`.
    pub(super) fn on(
        &self,
        group: &Group,
        seed: u64,
        body: impl FnOnce(&Runner<'_>) -> Result<()>,
    ) -> Result<()> {
        let fresh = Runner::new(self.suite, group, self.upload);
        let inner = Runner { random: Cell::new(seed), summary: self.summary.clone(), ..fresh };
        inner.or_abort(|| body(&inner))
    }

    /// Runs `body`, and on a failure ends the group, so that no rank waits for this one.
    pub(super) fn or_abort(&self, body: impl FnOnce() -> Result<()>) -> Result<()> {
        body().and_then(|()| self.compare_ranks()).map_err(|error| {
            let error = match error.group() {
                Some(_) => error,
                None => {
                    let (rank, size, seed) = (self.rank(), self.size(), self.suite.seed);
                    let message = format!("{error} (rank {rank} of {size}, suite seed {seed})");
                    Error::new(error.kind(), message).with_group(self.group.name())
                }
            };
            self.group.abort(&error.to_string());
            error
        })
    }

    fn compare_ranks(&self) -> Result<()> {
        let (cases, ours): (Vec<Case>, Vec<u64>) = self.all_reduced.take().into_iter().unzip();
        let mut first = ours.clone();
        self.group.broadcast(&mut first, 0)?;
        if let Some(index) = (0..ours.len()).find(|&index| ours[index] != first[index]) {
            return Err(wrong(format!("{}: the bits differ from those on rank 0", cases[index])));
        }
        self.group.barrier()
    }

    pub(super) fn summary(&self) -> Summary {
        self.summary.get()
    }

    pub(super) fn rank(&self) -> usize {
        self.group.rank()
    }

    pub(super) fn size(&self) -> usize {
        self.group.size()
    }

    pub(super) fn draw(&self) -> u64 {
        self.random.set(mix(self.random.get(), 0));
        self.random.get()
    }

    pub(super) fn below(&self, bound: usize) -> usize {
        (self.draw() % bound as u64) as usize
    }

    pub(super) fn pick<T: Copy>(&self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// A case with values of its own.
    pub(super) fn case(&self, form: Form, dtype: DType, count: usize) -> Case {
        Case { form, dtype, count, seed: self.draw(), skewed: self.below(2) == 0 }
    }

    pub(super) fn stage(&self, case: &Case) -> Result<Staged> {
        Staged::new(case, self.suite, self.group, self.upload)
    }

    /// Checks a call that has ended, and returns a checksum of its output.
    pub(super) fn verify(&self, staged: &Staged) -> Result<u64> {
        let checksum = staged.verify(self.suite, self.group)?;
        if staged.case.is_all_reduce() {
            self.all_reduced.borrow_mut().push((staged.case.clone(), checksum));
        }
        let Summary { calls, digest } = self.summary.get();
        self.summary.set(Summary { calls: calls + 1, digest: mix(digest, checksum) });
        Ok(checksum)
    }

    pub(super) fn may_refuse(&self, dtype: DType, op: ReduceOp) -> bool {
        let is_short = matches!(dtype, DType::I16 | DType::U16);
        is_short && !self.suite.keeps(Promise::ShortIntegerReductions)
            || !self.suite.keeps(match op {
                ReduceOp::And | ReduceOp::Or | ReduceOp::Xor => Promise::BitwiseReductions,
                ReduceOp::Avg if dtype.is_integer() => Promise::IntegerAverages,
                _ => return false,
            })
    }

    /// Makes one blocking call and checks it.
    pub(super) fn check(&self, case: &Case) -> Result<()> {
        let mut staged = self.stage(case)?;
        match (self.group.run(staged.call()), case.reduce_op()) {
            (Err(error), Some(op))
                if error.kind() == ErrorKind::Unsupported && self.may_refuse(case.dtype, op) =>
            {
                let mut words = error.message().split(|letter: char| !letter.is_alphabetic());
                if words.any(|word| word.eq_ignore_ascii_case(op.name())) {
                    return Ok(());
                }
                Err(wrong(format!("{case}: the refusal must name `{op}`, but it is: {error}")))
            }
            (outcome, _) => outcome.and_then(|()| self.verify(&staged)).map(drop),
        }
    }

    /// Makes the calls of `cases` that involve this rank, and checks them.
    pub(super) fn check_all(&self, mode: Mode, cases: &[Case]) -> Result<()> {
        let ours = cases.iter().filter(|case| case.involves(self.rank()));
        let mut staged = ours.map(|case| self.stage(case)).collect::<Result<Vec<_>>>()?;
        let group = self.group;
        match mode {
            Mode::Blocking => staged.iter_mut().try_for_each(|it| group.run(it.call()))?,
            Mode::Batch => {
                group.batch(&mut staged.iter_mut().map(Staged::call).collect::<Vec<_>>())?
            }
            Mode::Scoped => group.scope(|scope| {
                let started = staged.iter_mut().map(|it| scope.start(it.call()));
                for work in started.collect::<Result<Vec<_>>>()? {
                    // The call's own deadline ends this loop.
                    while !work.is_done() {
                        std::thread::sleep(Duration::from_micros(200));
                    }
                }
                Ok(())
            })?,
            Mode::ScopedBatch => {
                group.scope(|scope| {
                    scope.start_batch(staged.iter_mut().map(Staged::call))?.wait()
                })?;
            }
            Mode::Owned => {
                let started = staged.into_iter().map(|it| group.start(it, Staged::call));
                let last_first = started.collect::<Result<Vec<_>>>()?.into_iter().rev();
                staged = last_first.map(|pending| pending.wait()).collect::<Result<_>>()?;
            }
            Mode::OwnedBatch => {
                staged = group
                    .start_batch(staged, |all| all.iter_mut().map(Staged::call).collect())?
                    .wait()?;
            }
        }
        staged.iter().try_for_each(|it| self.verify(it).map(drop))
    }
}
