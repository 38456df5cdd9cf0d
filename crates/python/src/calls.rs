//! One call, from its Python arguments to its end.

use std::sync::atomic::Ordering::Relaxed;

use dist_runtime::fork::lock;
use dist_runtime::{
    Call, DType, Envelope, Error, ErrorKind, Label, OpKind, Pending, ReduceOp, Result,
};
use pyo3::prelude::*;

use crate::array::Array;
use crate::group::Group;
use crate::work::{SLICE, Work};
use crate::{invalid, raise};

/// The sender and the count of a message from any rank.
pub(crate) type Received = Option<(usize, usize)>;

/// What a call borrows until it has ended.
pub(crate) struct Arguments {
    pub(crate) input: Array,
    pub(crate) output: Array,
    pub(crate) counts: [Option<Vec<usize>>; 2],
    pub(crate) op: ReduceOp,
    pub(crate) envelope: Option<Envelope>,
}

impl Arguments {
    pub(crate) fn new(input: Option<Array>, output: Option<Array>) -> Self {
        let like = input.as_ref().or(output.as_ref());
        let (dtype, parts) = like.map_or((DType::Bytes, 1), |it| (it.dtype(), it.parts));
        let [input, output] =
            [input, output].map(|it| it.unwrap_or_else(|| Array::empty(dtype, parts)));
        let input = input.apart_from(&output);
        Self { input, output, counts: [None, None], op: ReduceOp::Sum, envelope: None }
    }

    pub(crate) fn in_place(array: Array) -> Self {
        Self::new(None, Some(array))
    }

    pub(crate) fn reduced_by(mut self, op: &str) -> Result<Self> {
        self.op = match (op.parse()?, self.output.dtype()) {
            // As in NumPy.
            (ReduceOp::Sum, DType::Bool) => ReduceOp::Or,
            (ReduceOp::Product, DType::Bool) => ReduceOp::And,
            (op @ (ReduceOp::Sum | ReduceOp::Avg), _) => op,
            (op, _) if self.output.parts > 1 => {
                return Err(invalid(format!("complex numbers cannot be reduced by {op}")));
            }
            (op, _) => op,
        };
        Ok(self)
    }

    /// Of the input's parts and the output's, in the user's elements.
    pub(crate) fn with_counts(mut self, counts: [Option<Vec<usize>>; 2]) -> Self {
        self.counts = counts;
        for (counts, array) in self.counts.iter_mut().zip([&self.input, &self.output]) {
            counts
                .iter_mut()
                .flatten()
                .for_each(|count| *count = count.saturating_mul(array.parts));
        }
        self
    }

    pub(crate) fn received(&self) -> Received {
        self.envelope.map(|it| (it.from, it.count / self.output.parts.max(1)))
    }
}

#[derive(FromPyObject)]
pub(crate) enum LabelArgument {
    Number(u64),
    Text(String),
}

impl From<LabelArgument> for Label {
    fn from(label: LabelArgument) -> Self {
        match label {
            LabelArgument::Number(number) => number.into(),
            LabelArgument::Text(text) => (&text).into(),
        }
    }
}

pub(crate) struct Request {
    pub(crate) kind: OpKind,
    pub(crate) arguments: Result<Arguments>,
    pub(crate) label: Option<LabelArgument>,
    pub(crate) is_async: bool,
}

#[derive(IntoPyObject)]
pub(crate) enum Returned {
    Ended(Received),
    Started(Work),
}

impl Group {
    /// A blocking call is a started one too, since only that can stop to look for signals.
    pub(crate) fn submit(
        &self,
        py: Python<'_>,
        Request { kind, arguments, label, is_async }: Request,
        make: impl for<'a> FnOnce(&'a mut Arguments) -> Call<'a> + Send,
    ) -> PyResult<Returned> {
        let (group, shared) = (self.handle(py)?, &*self.shared);
        let mut arguments = arguments.map_err(|why| {
            raise(py.detach(|| {
                let _turn = lock(&shared.starting);
                group.refuse(kind, why)
            }))
        })?;
        if is_async {
            arguments.input.hold_storage(py);
            arguments.output.hold_storage(py);
        }
        let occupies = kind.is_collective() && !is_async && group.size() > 1;
        if occupies && shared.is_occupied.swap(true, Relaxed) {
            return Err(raise(group.fail(two_threads(group.global_rank()))));
        }
        let started = py.detach(|| {
            let turn = lock(&shared.starting);
            let pending =
                group.start(arguments, |it| label.into_iter().fold(make(it), Call::label))?;
            drop(turn);
            let has_ended = !is_async && pending.wait_timeout(SLICE);
            Ok((pending, has_ended))
        });
        let returned = match started {
            Ok((pending, _)) if is_async => Ok(Returned::Started(Work::new(pending))),
            Ok((pending, has_ended)) => finish(py, &group, pending, has_ended).map(Returned::Ended),
            Err(error) => Err(raise(error)),
        };
        if occupies {
            shared.is_occupied.store(false, Relaxed);
        }
        returned
    }
}

fn finish(
    py: Python<'_>,
    group: &dist_runtime::Group,
    pending: Pending<Arguments>,
    has_ended: bool,
) -> PyResult<Received> {
    if !has_ended {
        let mut signalled = py.check_signals();
        while signalled.is_ok() && !py.detach(|| pending.wait_timeout(SLICE)) {
            signalled = py.check_signals();
        }
        // The caller gets its arrays back with the exception, so the call must end first.
        if signalled.is_err() && !pending.is_done() && pending.cancel() != Ok(true) {
            group.abort("a signal interrupted its call");
        }
        // Explaining a timeout takes a while.
        let (arguments, result) = py.detach(|| pending.finish());
        return signalled.and(result.map_err(raise)).map(|()| arguments.received());
    }
    pending.wait().map(|arguments| arguments.received()).map_err(raise)
}

fn two_threads(rank: usize) -> Error {
    let message = format!(
        "two threads of rank {rank} are in collectives at once; give each a subgroup of its own"
    );
    Error::new(ErrorKind::Mismatch, message).with_peer(rank)
}
