//! The form in which elements are handed to MPI, so that its built-in ops give our results.
//!
//! - Halves become `f32`, and are rounded once, on the way back.
//! - Narrow integers become 32 bits wide, since Open MPI's vector code saturates narrow sums.
//! - The integers of an average become at least twice as wide, so that their sum is exact. MPI has no
//!   128-bit type, so a 64-bit one becomes two words, which sum its upper and its lower half.
//! - For min and max, everything becomes a signed integer of the same order. MPI leaves NaN and
//!   signed zeros open, and releases of both Open MPI and MPICH compare unsigned types as signed.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use dist_core::{DType, Error, ErrorKind, ReduceOp, Result, bf16, f16};
use mpi::ffi;

use super::staging::Reduction;

#[derive(Clone, Copy)]
pub(super) struct Wire {
    dtype: DType,
    /// `None` for elements that are only moved.
    reduce: Option<ReduceOp>,
}

fn map<A: Pod, B: Pod>(from: &[u8], to: &mut [u8], convert: impl Fn(A) -> B) {
    for (to, &from) in cast_slice_mut(to).iter_mut().zip(cast_slice(from)) {
        *to = convert(from);
    }
}

fn halve(value: i128) -> [i64; 2] {
    [(value >> 32) as i64, i64::from(value as u32)]
}

fn rejoin([upper, lower]: [i64; 2]) -> i128 {
    (i128::from(upper) << 32) + i128::from(lower)
}

/// Floats' bits in the floats' order, and back: it is its own inverse.
macro_rules! reorder {
    ($bits:expr, $int:ty) => {{
        let bits = $bits as $int;
        if bits < 0 { bits ^ <$int>::MAX } else { bits }
    }};
}

impl Wire {
    pub(super) fn new(dtype: DType, reduce: Option<ReduceOp>) -> Self {
        Self { dtype, reduce }
    }

    pub(super) fn moved(self) -> Self {
        Self { reduce: None, ..self }
    }

    /// Bytes per element.
    pub(super) fn width(self) -> usize {
        match self.dtype.size() {
            2 if self.averages_integers() => 8,
            size if self.averages_integers() => (2 * size).max(4),
            size if self.reduces() => size.max(4),
            size => size,
        }
    }

    fn averages_integers(self) -> bool {
        self.reduce == Some(ReduceOp::Avg) && self.dtype.is_integer()
    }

    pub(super) fn reduces(self) -> bool {
        self.reduce.is_some()
    }

    fn compares(self) -> bool {
        matches!(self.reduce, Some(ReduceOp::Min | ReduceOp::Max))
    }

    /// Whether the order of the ranks can change the result's bits.
    pub(super) fn rounds(self) -> bool {
        matches!(self.dtype, DType::F32 | DType::F64 | DType::F16 | DType::BF16) && !self.compares()
    }

    pub(super) fn reduction(self) -> Result<Reduction> {
        // SAFETY: constants.
        unsafe {
            let op = match self.reduce {
                Some(ReduceOp::Sum | ReduceOp::Avg) => ffi::RSMPI_SUM,
                Some(ReduceOp::Product) => ffi::RSMPI_PROD,
                Some(ReduceOp::Min) => ffi::RSMPI_MIN,
                Some(ReduceOp::Max) => ffi::RSMPI_MAX,
                Some(ReduceOp::And) => ffi::RSMPI_BAND,
                Some(ReduceOp::Or) => ffi::RSMPI_BOR,
                Some(ReduceOp::Xor) => ffi::RSMPI_BXOR,
                other => {
                    let message = format!("the mpi backend cannot reduce by {other:?}");
                    return Err(Error::new(ErrorKind::Backend, message));
                }
            };
            let [narrow, wide] = match () {
                () if self.compares() => [ffi::RSMPI_INT32_T, ffi::RSMPI_INT64_T],
                () if self.rounds() => [ffi::RSMPI_FLOAT, ffi::RSMPI_DOUBLE],
                () => [ffi::RSMPI_UINT32_T, ffi::RSMPI_UINT64_T],
            };
            let width = self.width().min(8);
            Ok(Reduction { datatype: if width == 4 { narrow } else { wide }, op, width })
        }
    }

    pub(super) fn encode(self, from: &[u8], to: &mut [u8]) {
        // NaN becomes the integer that wins, whose bits are again a NaN's.
        let (nan32, nan64) = match self.reduce {
            None => return to.copy_from_slice(from),
            Some(ReduceOp::Min) => (i32::MIN, i64::MIN),
            Some(_) => (i32::MAX, i64::MAX),
        };
        let key = |x: f32| if x.is_nan() { nan32 } else { reorder!(x.to_bits(), i32) };
        let is_mean = self.averages_integers();
        match (self.dtype, self.compares()) {
            (DType::I16, _) if is_mean => map(from, to, |x: i16| i64::from(x)),
            (DType::U16, _) if is_mean => map(from, to, |x: u16| i64::from(x)),
            (DType::I32, _) if is_mean => map(from, to, |x: i32| i64::from(x)),
            (DType::U32, _) if is_mean => map(from, to, |x: u32| i64::from(x)),
            (DType::I64, _) if is_mean => map(from, to, |x: i64| halve(x.into())),
            (DType::U64, _) if is_mean => map(from, to, |x: u64| halve(x.into())),
            (DType::I8, _) => map(from, to, |x: i8| i32::from(x)),
            (DType::U8 | DType::Bool, _) => map(from, to, |x: u8| i32::from(x)),
            (DType::I16, _) => map(from, to, |x: i16| i32::from(x)),
            (DType::U16, _) => map(from, to, |x: u16| i32::from(x)),
            (DType::F16, false) => map(from, to, f16::to_f32),
            (DType::BF16, false) => map(from, to, bf16::to_f32),
            (DType::F16, true) => map(from, to, |x: f16| key(x.to_f32())),
            (DType::BF16, true) => map(from, to, |x: bf16| key(x.to_f32())),
            (DType::F32, true) => map(from, to, key),
            (DType::F64, true) => {
                map(from, to, |x: f64| if x.is_nan() { nan64 } else { reorder!(x.to_bits(), i64) });
            }
            (DType::U32, true) => map(from, to, |x: i32| x ^ i32::MIN),
            (DType::U64, true) => map(from, to, |x: i64| x ^ i64::MIN),
            _ => to.copy_from_slice(from),
        }
    }

    /// The inverse of `encode`, for the reduction of `ranks` ranks' elements.
    pub(super) fn decode(self, from: &[u8], to: &mut [u8], ranks: usize) {
        let n = match self.reduce {
            None => return to.copy_from_slice(from),
            Some(ReduceOp::Avg) => ranks,
            Some(_) => 1,
        };
        let unkey = |key: i32| f32::from_bits(reorder!(key, i32) as u32);
        let is_mean = self.averages_integers();
        // A mean fits its type, so signed and unsigned ones have the same low bits.
        match (self.dtype, self.compares()) {
            (DType::I8 | DType::U8 | DType::Bool, _) => {
                map(from, to, |x: i32| (x / n as i32) as u8)
            }
            (DType::I16 | DType::U16, _) if is_mean => {
                map(from, to, |x: i64| (x / n as i64) as u16)
            }
            (DType::I16 | DType::U16, _) => map(from, to, |x: i32| x as u16),
            (DType::I32 | DType::U32, _) if is_mean => {
                map(from, to, |x: i64| (x / n as i64) as u32)
            }
            (DType::I64 | DType::U64, _) if is_mean => {
                map(from, to, |x| (rejoin(x) / n as i128) as u64);
            }
            (DType::F16, false) => map(from, to, |x: f32| f16::from_f32(x / n as f32)),
            (DType::BF16, false) => map(from, to, |x: f32| bf16::from_f32(x / n as f32)),
            (DType::F16, true) => map(from, to, |x| f16::from_f32(unkey(x))),
            (DType::BF16, true) => map(from, to, |x| bf16::from_f32(unkey(x))),
            (DType::F32, true) => map(from, to, unkey),
            (DType::F64, true) => map(from, to, |x: i64| reorder!(x, i64)),
            (DType::U32 | DType::U64, true) => self.encode(from, to),
            (DType::F32, _) if n > 1 => map(from, to, |x: f32| x / n as f32),
            (DType::F64, _) if n > 1 => map(from, to, |x: f64| x / n as f64),
            _ => to.copy_from_slice(from),
        }
    }
}
