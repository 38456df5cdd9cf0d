//! NCCL's reductions: in ring order, and rounded at each step.

use half::{bf16, f16};

use crate::ptx::extreme;

const PRODUCT: i32 = 1;
const MAX: i32 = 2;
const MIN: i32 = 3;
const AVG: i32 = 4;

pub(crate) fn size_of(dtype: i32) -> usize {
    [1, 1, 4, 4, 8, 8, 2, 4, 8, 2][dtype as usize]
}

pub(crate) fn bits(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte))
}

/// Where the ring starts depends on an element's place in the buffer, as it does in NCCL.
pub(crate) fn reduce(inputs: &[Vec<u8>], dtype: i32, op: i32) -> Vec<u8> {
    let (size, ranks, len) = (size_of(dtype), inputs.len(), inputs[0].len());
    let element = |at: usize| {
        let ring = (1..=ranks).map(|step| &inputs[(at * ranks / len + step) % ranks]);
        let column = ring.map(|input| bits(&input[at..at + size]));
        match dtype {
            0..=5 => integers(column, ranks, dtype, op),
            _ => floats(column, ranks, dtype, op),
        }
    };
    (0..len).step_by(size).flat_map(|at| element(at).to_le_bytes().into_iter().take(size)).collect()
}

fn integers(column: impl Iterator<Item = u64>, ranks: usize, dtype: i32, op: i32) -> u64 {
    let unused = 128 - 8 * size_of(dtype);
    let wrap = |value: i128| match dtype % 2 {
        0 => value << unused >> unused,
        _ => ((value as u128) << unused >> unused) as i128,
    };
    let total = column.map(|bits| wrap(bits.into())).reduce(|a, b| match op {
        PRODUCT => wrap(a.wrapping_mul(b)),
        MAX => a.max(b),
        MIN => a.min(b),
        _ => wrap(a + b),
    });
    (total.expect("a rank") / if op == AVG { ranks as i128 } else { 1 }) as u64
}

fn floats(column: impl Iterator<Item = u64>, ranks: usize, dtype: i32, op: i32) -> u64 {
    let decode = |bits: u64| match dtype {
        6 => f16::from_bits(bits as u16).to_f64(),
        7 => f32::from_bits(bits as u32).into(),
        8 => f64::from_bits(bits),
        _ => bf16::from_bits(bits as u16).to_f64(),
    };
    let encode = |value: f64| match dtype {
        6 => f16::from_f32(value as f32).to_bits().into(),
        7 => (value as f32).to_bits().into(),
        8 => value.to_bits(),
        _ => bf16::from_f32(value as f32).to_bits().into(),
    };
    let round = |value| decode(encode(value));
    let scale = if op == AVG { round(1.0 / ranks as f64) } else { 1.0 };
    let total = column.map(|bits| round(decode(bits) * scale)).reduce(|a, b| match op {
        PRODUCT => round(a * b),
        MAX | MIN => extreme(a, b, op == MIN),
        _ => round(a + b),
    });
    encode(total.expect("a rank"))
}
