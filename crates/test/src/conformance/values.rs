//! Inputs. An element is held as its bits, in the low end of a `u64`.

use dist_core::{DType, ReduceOp, bf16, f16};

use super::case::Case;

/// Values repeat after this many elements, which keeps the reference cheap. It is prime, so a
/// chunk in the wrong place still shows.
pub(super) const PERIOD: usize = 127;

/// The finaliser of SplitMix64, on a pair.
pub(super) fn mix(a: u64, b: u64) -> u64 {
    let mut x = a.wrapping_add(b.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ x >> 31
}

pub(super) fn mask(dtype: DType) -> u64 {
    if dtype == DType::Bool { 1 } else { u64::MAX >> (64 - 8 * dtype.size()) }
}

/// The number that an integer element stands for.
pub(super) fn integer(dtype: DType, bits: u64) -> i128 {
    match dtype {
        DType::I8 => (bits as i8).into(),
        DType::I16 => (bits as i16).into(),
        DType::I32 => (bits as i32).into(),
        DType::I64 => (bits as i64).into(),
        _ => (bits & mask(dtype)).into(),
    }
}

/// A floating-point format. Every value of each is exact as an `f64`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Float {
    F16,
    BF16,
    F32,
    F64,
}

impl Float {
    pub(super) fn of(dtype: DType) -> Option<Self> {
        match dtype {
            DType::F16 => Some(Self::F16),
            DType::BF16 => Some(Self::BF16),
            DType::F32 => Some(Self::F32),
            DType::F64 => Some(Self::F64),
            _ => None,
        }
    }

    pub(super) fn decode(self, bits: u64) -> f64 {
        match self {
            Self::F16 => f16::from_bits(bits as u16).to_f64(),
            Self::BF16 => f32::from_bits((bits as u32) << 16).into(),
            Self::F32 => f32::from_bits(bits as u32).into(),
            Self::F64 => f64::from_bits(bits),
        }
    }

    pub(super) fn encode(self, value: f64) -> u64 {
        match self {
            Self::F16 => f16::from_f32(value as f32).to_bits().into(),
            Self::BF16 => bf16::from_f32(value as f32).to_bits().into(),
            Self::F32 => (value as f32).to_bits().into(),
            Self::F64 => value.to_bits(),
        }
    }

    pub(super) fn round(self, value: f64) -> f64 {
        self.decode(self.encode(value))
    }

    pub(super) fn epsilon(self) -> f64 {
        self.decode(self.encode(1.0) + 1) - 1.0
    }

    fn largest(self) -> f64 {
        self.decode(self.encode(f64::INFINITY) - 1)
    }
}

/// What all ranks give to one case.
pub(super) struct Inputs<'a> {
    pub(super) case: &'a Case,
    pub(super) size: usize,
    pub(super) halves_in_f32: bool,
}

impl Inputs<'_> {
    /// Element `index` of the input of `rank`.
    pub(super) fn bits(&self, rank: usize, index: usize) -> u64 {
        let (dtype, index) = (self.case.dtype, (index % PERIOD) as u64);
        let column = mix(self.case.seed, index);
        let noise = mix(column, rank as u64);
        // Every pattern comes up in any 24 neighbours, and in each vector lane in some case.
        let pattern = (self.case.seed % 24 + index) % 24;
        mask(dtype)
            & match (self.case.reduce_op(), Float::of(dtype)) {
                (None, _) => noise,
                (Some(op), None) => integer_bits(dtype, op, pattern, noise, self.size),
                (Some(op), Some(float)) => {
                    let place = (rank + (column >> 32) as usize) % self.size;
                    float.encode(self.float(float, op, pattern, place, noise))
                }
            }
    }

    /// `place` is the rank, counted from a random one. Whether a result is NaN, infinite or zero
    /// never depends on the order of the reduction.
    fn float(&self, float: Float, op: ReduceOp, pattern: u64, place: usize, noise: u64) -> f64 {
        let sign = if noise & 1 == 0 { 1.0 } else { -1.0 };
        let fraction = (noise >> 11) as f64 / (1_u64 << 53) as f64;
        let (is_product, is_average) = (op == ReduceOp::Product, op == ReduceOp::Avg);
        let has_headroom = float == Float::F16 && self.halves_in_f32 && !is_product;
        match (pattern, place) {
            (1, 0) => f64::NAN,
            (3, _) => -0.0,
            (5, _) => 0.0 * sign,
            (7, 0) => f64::INFINITY * sign,
            (9, 0) => f64::INFINITY,
            (9, 1) => f64::NEG_INFINITY,
            (11, _) if !is_average || has_headroom => float.largest(),
            // Partial sums overflow an f16, but not an f32.
            (13, 0 | 1) if has_headroom => float.largest(),
            (13, 2) if has_headroom => -float.largest(),
            (15, _) if !is_product => sign * float.decode(1 + (noise >> 58)),
            // How much of the small values survives these two depends on the order.
            (17 | 19, 0) if !is_product => 16384.0,
            (17 | 19, 1) if !is_product => -16384.0,
            _ if is_product => sign * (0.75 + fraction * 0.55),
            _ => sign * (1.0 + fraction) * f64::from(1_u32 << (noise >> 1 & 7)) / 64.0,
        }
    }
}

fn integer_bits(dtype: DType, op: ReduceOp, pattern: u64, noise: u64, size: usize) -> u64 {
    // Random bits would soon make every `and` zero and every `or` all ones.
    let rare = || (0..size.ilog2()).fold(noise, |bits, round| bits & mix(noise, round.into()));
    match (pattern % 8, op) {
        (1, _) => mask(dtype) >> 1,
        (3, _) => !(mask(dtype) >> 1),
        (5, _) => u64::MAX,
        (6 | 7, _) => (noise % 19).wrapping_sub(9),
        // Next to each extreme, where a mean that went through a float is off.
        (2, ReduceOp::Avg) => (mask(dtype) >> (pattern / 8 % 2)) - noise % 4,
        (4, ReduceOp::Avg) => !(mask(dtype) >> 1) + noise % 4,
        (_, ReduceOp::Product) => noise | 1,
        (_, ReduceOp::And) => !rare(),
        (_, ReduceOp::Or) => rare(),
        _ => noise,
    }
}
