//! One rank's buffers for a case: filled, lent to a call, and compared afterwards.

use std::hash::{DefaultHasher, Hasher};
use std::ops::Range;

use dist_core::{Buf, BufMut, Call, DType, Group, Result};

use super::buffer::{Buffer, Upload};
use super::case::{Case, Form, Source};
use super::reference::{Expected, Reference, describe};
use super::runner::wrong;
use super::values::{Inputs, PERIOD, mask, mix};
use super::{Promise, Suite};

/// How many elements surround a buffer, to catch stray writes and to vary its alignment.
const MARGIN: usize = 16;
const FILLER: u8 = 0xa5;

/// A buffer inside a larger allocation.
struct Window {
    memory: Box<dyn Buffer>,
    bytes: Range<usize>,
    dtype: DType,
    before: Vec<u8>,
}

impl Window {
    fn new(upload: &Upload<'_>, dtype: DType, lead: usize, content: &[u8]) -> Result<Self> {
        let bytes = lead * dtype.size()..lead * dtype.size() + content.len();
        let mut before = vec![FILLER; content.len() + MARGIN * dtype.size()];
        before[bytes.clone()].copy_from_slice(content);
        Ok(Self { memory: upload(&before)?, bytes, dtype, before })
    }

    fn view(&self) -> Buf<'_> {
        self.memory.view(self.bytes.clone(), self.dtype)
    }

    fn view_mut(&mut self) -> BufMut<'_> {
        self.memory.view_mut(self.bytes.clone(), self.dtype)
    }

    /// The buffer's bytes, or `None` if anything around them has changed.
    fn content(&self) -> Result<Option<Vec<u8>>> {
        let (now, Range { start, end }) = (self.memory.download()?, self.bytes.clone());
        let intact = now.get(..start) == self.before.get(..start)
            && now.get(end..self.before.len()) == self.before.get(end..);
        Ok(intact.then(|| now[start..end].to_vec()))
    }
}

pub(super) struct Staged {
    pub(super) case: Case,
    rank: usize,
    /// `None` for a call in place.
    input: Option<Window>,
    output: Window,
    /// What this rank gets from each, for an uneven all-to-all.
    received: Vec<usize>,
}

fn inputs<'a>(case: &'a Case, suite: &Suite, group: &Group) -> Inputs<'a> {
    Inputs { case, size: group.size(), halves_in_f32: suite.keeps(Promise::HalvesInF32) }
}

impl Staged {
    pub(super) fn new(
        case: &Case,
        suite: &Suite,
        group: &Group,
        upload: &Upload<'_>,
    ) -> Result<Self> {
        let (rank, size, dtype) = (group.rank(), group.size(), case.dtype);
        let (inputs, len) = (inputs(case, suite, group), case.input_len(rank, size));
        let mut period = Vec::new();
        for index in 0..len.min(PERIOD) {
            push_element(&mut period, inputs.bits(rank, index), dtype.size());
        }
        let mut given = period.repeat(len.div_ceil(PERIOD));
        given.truncate(len * dtype.size());

        let lead = mix(case.seed, if case.skewed { rank as u64 } else { 0 }) as usize;
        let given = Window::new(upload, dtype, lead % MARGIN, &given)?;
        let sources = case.output(rank, size);
        let received: Vec<_> = sources.iter().map(Source::len).collect();
        let (input, output) = if case.is_in_place() {
            (None, given)
        } else {
            let blank =
                vec![FILLER & mask(dtype) as u8; received.iter().sum::<usize>() * dtype.size()];
            (Some(given), Window::new(upload, dtype, lead / MARGIN % MARGIN, &blank)?)
        };
        Ok(Self { case: case.clone(), rank, input, output, received })
    }

    pub(super) fn output(&mut self) -> BufMut<'_> {
        self.output.view_mut()
    }

    pub(super) fn call(&mut self) -> Call<'_> {
        let input = || self.input.as_ref().expect("the call is not in place").view();
        let output = self.output.view_mut();
        match self.case.form {
            Form::AllReduce(op) => Call::all_reduce(output, op),
            Form::AllReduceInto(op) => Call::all_reduce_into(input(), output, op),
            Form::Reduce { op, root } => Call::reduce(output, op, root),
            Form::ReduceScatter(op) => Call::reduce_scatter(input(), output, op),
            Form::ReduceScatterUneven { op, ref counts } => {
                Call::reduce_scatter_uneven(input(), output, counts, op)
            }
            Form::Broadcast { root } => Call::broadcast(output, root),
            Form::ReduceScatterInPlace(op) => Call::reduce_scatter_in_place(output, op),
            Form::AllGatherInPlace => Call::all_gather_in_place(output),
            Form::AllGather => Call::all_gather(input(), output),
            Form::AllGatherUneven { ref counts } => {
                Call::all_gather_uneven(input(), output, counts)
            }
            Form::AllGatherInner { rows } => Call::all_gather_inner(input(), output, rows),
            Form::Gather { root } => Call::gather(input(), output, root),
            Form::Scatter { root } => Call::scatter(input(), output, root),
            Form::AllToAll => Call::all_to_all(input(), output),
            Form::AllToAllUneven { ref counts } => {
                Call::all_to_all_uneven(input(), &counts[self.rank], output, &self.received)
            }
            Form::Message { from, to, tag } if from == self.rank => Call::send(input(), to, tag),
            Form::Message { from, tag, .. } => Call::recv(output, from, tag),
        }
    }

    /// Compares the buffers with the reference, and returns a checksum of the output.
    pub(super) fn verify(&self, suite: &Suite, group: &Group) -> Result<u64> {
        let fail = |problem: &str| wrong(format!("{}: {problem}", self.case));
        if let Some(input) = &self.input
            && input.content()?.as_deref() != Some(&input.before[input.bytes.clone()])
        {
            return Err(fail("the input was written to"));
        }
        let output = self.output.content()?;
        let output = output.ok_or_else(|| fail("memory next to the output was written to"))?;
        if let Some(problem) = self.first_difference(&output, suite, group) {
            return Err(fail(&problem));
        }
        let mut hasher = DefaultHasher::new();
        hasher.write(&output);
        Ok(hasher.finish())
    }

    fn first_difference(&self, output: &[u8], suite: &Suite, group: &Group) -> Option<String> {
        let (inputs, dtype) = (inputs(&self.case, suite, group), self.case.dtype);
        let reference = Reference { suite, deterministic: group.options().deterministic };
        let column =
            |index| (0..group.size()).map(|rank| inputs.bits(rank, index)).collect::<Vec<_>>();
        let mut elements = output.chunks_exact(dtype.size()).map(element).enumerate();
        for source in self.case.output(self.rank, group.size()) {
            let expected_at = |offset| match (&source, self.case.reduce_op()) {
                (Source::Copy(from, range), _) => {
                    Expected::Bits(inputs.bits(*from, range.start + offset))
                }
                (Source::Reduction(range), Some(op)) => {
                    reference.reduce(dtype, op, &column(range.start + offset))
                }
                _ => Expected::Bits(u64::from_ne_bytes([FILLER; 8]) & mask(dtype)),
            };
            let period: Vec<_> = (0..source.len().min(PERIOD)).map(expected_at).collect();
            for (offset, (index, bits)) in elements.by_ref().take(source.len()).enumerate() {
                let expected = period[offset % PERIOD];
                if expected.allows(bits) {
                    continue;
                }
                let origin = match &source {
                    Source::Copy(from, range) => {
                        format!("element {} of rank {from}", range.start + offset)
                    }
                    Source::Reduction(range) => {
                        let given = column(range.start + offset).into_iter();
                        let given: Vec<_> = given.map(|bits| describe(dtype, bits)).collect();
                        format!("the reduction of {}", given.join(", "))
                    }
                    Source::Untouched(_) => "what it was before".to_owned(),
                };
                let (got, expected) = (describe(dtype, bits), expected.describe(dtype));
                return Some(format!("element {index} is {got} but must be {expected}, {origin}"));
            }
        }
        None
    }
}

fn push_element(bytes: &mut Vec<u8>, bits: u64, size: usize) {
    match size {
        1 => bytes.push(bits as u8),
        2 => bytes.extend_from_slice(&(bits as u16).to_ne_bytes()),
        4 => bytes.extend_from_slice(&(bits as u32).to_ne_bytes()),
        _ => bytes.extend_from_slice(&bits.to_ne_bytes()),
    }
}

fn element(bytes: &[u8]) -> u64 {
    match *bytes {
        [a] => a.into(),
        [a, b] => u16::from_ne_bytes([a, b]).into(),
        [a, b, c, d] => u32::from_ne_bytes([a, b, c, d]).into(),
        _ => bytemuck::pod_read_unaligned(bytes),
    }
}
