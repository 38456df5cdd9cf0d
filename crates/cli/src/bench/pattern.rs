//! Benchmark inputs, and the results that they must give.
//!
//! Inputs are small integers that repeat, so that results are exact in any order of reduction.

use dist_core::{DType, ReduceOp, bf16, f16};

/// One period of a buffer's elements, encoded.
pub(super) struct Pattern {
    bytes: Vec<u8>,
    width: usize,
}

#[derive(Clone, Copy)]
pub(super) struct Inputs {
    pub(super) dtype: DType,
    pub(super) reduce: ReduceOp,
    pub(super) ranks: usize,
}

impl Inputs {
    const PERIOD: usize = 251;

    fn value(self, rank: usize, index: usize) -> i64 {
        match self.reduce {
            ReduceOp::Product => 1 + i64::from(index % self.ranks == rank),
            _ if self.dtype == DType::Bool => i64::from((index + rank).is_multiple_of(3)),
            _ if self.dtype.size() < 4 => ((index + rank) % 3) as i64,
            _ => (index + rank + 1) as i64,
        }
    }

    pub(super) fn of_rank(self, rank: usize) -> Pattern {
        self.pattern(|index| (self.value(rank, index), 1))
    }

    pub(super) fn reduced(self) -> Pattern {
        let combine = |a: i64, b: i64| match self.reduce {
            ReduceOp::Product => a * b,
            ReduceOp::Min => a.min(b),
            ReduceOp::Max => a.max(b),
            ReduceOp::And => a & b,
            ReduceOp::Or => a | b,
            ReduceOp::Xor => a ^ b,
            _ => a + b,
        };
        let divisor = if self.reduce == ReduceOp::Avg { self.ranks as i64 } else { 1 };
        let values = |index| (0..self.ranks).map(move |rank| self.value(rank, index));
        self.pattern(|index| (values(index).reduce(combine).unwrap_or(0), divisor))
    }

    /// `fraction` gives each element as a numerator and a divisor.
    fn pattern(self, fraction: impl Fn(usize) -> (i64, i64)) -> Pattern {
        let width = self.dtype.size();
        let encode = |(value, divisor): (i64, i64)| {
            let float = value as f32 / divisor as f32;
            match self.dtype {
                DType::F32 => float.to_ne_bytes().to_vec(),
                DType::F64 => (value as f64 / divisor as f64).to_ne_bytes().to_vec(),
                DType::F16 => f16::from_f32(float).to_ne_bytes().to_vec(),
                DType::BF16 => bf16::from_f32(float).to_ne_bytes().to_vec(),
                _ if width == 2 => ((value / divisor) as u16).to_ne_bytes().to_vec(),
                _ if width == 1 => vec![(value / divisor) as u8],
                _ if width == 4 => ((value / divisor) as u32).to_ne_bytes().to_vec(),
                _ => (value / divisor).to_ne_bytes().to_vec(),
            }
        };
        Pattern { bytes: (0..Self::PERIOD).map(fraction).flat_map(encode).collect(), width }
    }
}

impl Pattern {
    pub(super) fn fill(&self, buffer: &mut [u8]) {
        for period in buffer.chunks_mut(self.bytes.len()) {
            period.copy_from_slice(&self.bytes[..period.len()]);
        }
    }

    /// Whether `buffer` holds this pattern from element `start` on.
    pub(super) fn matches(&self, buffer: &[u8], start: usize) -> bool {
        let mut expected = self.bytes.clone();
        expected.rotate_left(start % Inputs::PERIOD * self.width);
        buffer.chunks(expected.len()).all(|period| period == &expected[..period.len()])
    }
}
