//! Combining buffers, with the widest vector instructions that the processor has.
#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
mod avx2;
mod kernel;
mod mean;
#[cfg(test)]
mod tests;

use dist_core::{DType, ReduceOp, bf16, f16};
use kernel::{Accumulator, And, Combine, Format, Max, Min, Or, Product, Sum, Xor};

/// The instruction sets that the kernel is compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Vectors {
    /// What the target always has: SSE2 on x86-64, NEON on AArch64.
    Baseline,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
}

impl Vectors {
    /// Those that this processor has, the best last.
    fn available() -> Vec<Self> {
        #[allow(unused_mut)]
        let mut sets = vec![Self::Baseline];
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c") {
            sets.push(Self::Avx2);
            if is_x86_feature_detected!("avx512f")
                && is_x86_feature_detected!("avx512bw")
                && is_x86_feature_detected!("avx512vl")
            {
                sets.push(Self::Avx512);
            }
        }
        sets
    }

    pub(crate) fn best() -> Self {
        Self::available().pop().unwrap_or(Self::Baseline)
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Baseline if cfg!(target_arch = "aarch64") => "NEON",
            Self::Baseline => "baseline",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => "AVX2",
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => "AVX-512",
        }
    }
}

/// Where a step stands in a reduction. Between steps, elements have their [`partial_size`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stage {
    /// The sources are the ranks' inputs, not partial results.
    pub(crate) first: bool,
    /// The result is the final one.
    pub(crate) last: bool,
}

impl Stage {
    pub(crate) const ONLY: Self = Self { first: true, last: true };
}

/// The size of one element of a partial result. Halves are kept as `f32`, and the integers of an
/// average wide enough that their sum is exact.
pub(crate) fn partial_size(dtype: DType, op: Option<ReduceOp>) -> usize {
    match (dtype, op) {
        (DType::F16 | DType::BF16, _) => 4,
        (DType::I16 | DType::U16, Some(ReduceOp::Avg)) => 8,
        (_, Some(ReduceOp::Avg)) if dtype.is_integer() => (2 * dtype.size()).max(4),
        _ => dtype.size(),
    }
}

/// `result[i] = sources[0][i] op sources[1][i] op ...`, from left to right.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Job<'a> {
    pub(crate) sources: &'a [*const u8],
    pub(crate) result: *mut u8,
    /// A second place for the result, written in the same pass.
    pub(crate) copy: Option<*mut u8>,
    pub(crate) count: usize,
}

type Kernel = unsafe fn(Job<'_>, usize);

/// One call's way of combining elements.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Reducer {
    pub(crate) vectors: Vectors,
    pub(crate) dtype: DType,
    pub(crate) op: ReduceOp,
    pub(crate) ranks: usize,
}

impl Reducer {
    /// # Safety
    /// Every pointer of `job` is valid for `job.count` elements of the size that `stage` implies.
    /// A destination either is a source of the same element size, or overlaps none.
    #[inline]
    pub(crate) unsafe fn run(&self, job: Job<'_>, stage: Stage) {
        let divisor = if self.op == ReduceOp::Avg && stage.last { self.ranks } else { 1 };
        // SAFETY: the kernel is one for this dtype and for an instruction set that was detected.
        unsafe { self.kernel(stage)(job, divisor) }
    }

    #[inline]
    fn kernel(&self, stage: Stage) -> Kernel {
        #[cfg(target_arch = "x86_64")]
        if self.vectors != Vectors::Baseline && matches!(self.op, ReduceOp::Sum | ReduceOp::Avg) {
            match self.dtype {
                DType::F32 => return avx2::kernel::<f32>(Stage::ONLY),
                DType::BF16 => return avx2::kernel::<bf16>(stage),
                DType::F16 => return avx2::kernel::<f16>(stage),
                _ => {}
            }
        }
        let is_mean = self.op == ReduceOp::Avg;
        match self.dtype {
            DType::F32 => self.arithmetic::<f32, f32, f32>(),
            DType::F64 => self.arithmetic::<f64, f64, f64>(),
            DType::F16 => self.halves::<f16>(stage),
            DType::BF16 => self.halves::<bf16>(stage),
            DType::I8 if is_mean => mean::kernel::<i8, i32>(stage),
            DType::U8 if is_mean => mean::kernel::<u8, i32>(stage),
            DType::I16 if is_mean => mean::kernel::<i16, i64>(stage),
            DType::U16 if is_mean => mean::kernel::<u16, i64>(stage),
            DType::I32 if is_mean => mean::kernel::<i32, i64>(stage),
            DType::U32 if is_mean => mean::kernel::<u32, i64>(stage),
            DType::I64 if is_mean => mean::kernel::<i64, i128>(stage),
            DType::U64 if is_mean => mean::kernel::<u64, i128>(stage),
            DType::I8 => self.signed::<i8, u8>(),
            DType::I16 => self.signed::<i16, u16>(),
            DType::I32 => self.signed::<i32, u32>(),
            DType::I64 => self.signed::<i64, u64>(),
            DType::U16 => self.unsigned::<u16>(),
            DType::U32 => self.unsigned::<u32>(),
            DType::U64 => self.unsigned::<u64>(),
            _ => self.unsigned::<u8>(),
        }
    }

    fn halves<H: Format<f32>>(&self, stage: Stage) -> Kernel {
        match (stage.first, stage.last) {
            (true, true) => self.arithmetic::<H, f32, H>(),
            (true, false) => self.arithmetic::<H, f32, f32>(),
            (false, true) => self.arithmetic::<f32, f32, H>(),
            (false, false) => self.arithmetic::<f32, f32, f32>(),
        }
    }

    /// Only comparisons tell a signed integer from its unsigned twin.
    fn signed<I: Accumulator, U: Bits>(&self) -> Kernel {
        match self.op {
            ReduceOp::Min => self.compiled::<I, I, I, Min>(),
            ReduceOp::Max => self.compiled::<I, I, I, Max>(),
            _ => self.unsigned::<U>(),
        }
    }

    fn unsigned<U: Bits>(&self) -> Kernel {
        match self.op {
            ReduceOp::And => self.compiled::<U, U, U, And>(),
            ReduceOp::Or => self.compiled::<U, U, U, Or>(),
            ReduceOp::Xor => self.compiled::<U, U, U, Xor>(),
            _ => self.arithmetic::<U, U, U>(),
        }
    }

    #[inline]
    fn arithmetic<S: Format<A>, A: Accumulator, D: Format<A>>(&self) -> Kernel {
        match self.op {
            ReduceOp::Product => self.compiled::<S, A, D, Product>(),
            ReduceOp::Min => self.compiled::<S, A, D, Min>(),
            ReduceOp::Max => self.compiled::<S, A, D, Max>(),
            _ => self.compiled::<S, A, D, Sum>(),
        }
    }

    #[inline]
    fn compiled<S: Format<A>, A: Accumulator, D: Format<A>, C: Combine<A>>(&self) -> Kernel {
        macro_rules! compiled_with {
            ($f16c:literal $(, $features:literal)?) => {{
                $(#[target_feature(enable = $features)])?
                unsafe fn run<S: Format<A>, A: Accumulator, D: Format<A>, C: Combine<A>>(
                    job: Job<'_>,
                    divisor: usize,
                ) {
                    // SAFETY: the caller's promise is passed on.
                    unsafe { kernel::reduce::<S, A, D, C, $f16c>(job, divisor) }
                }
                run::<S, A, D, C>
            }};
        }
        match self.vectors {
            Vectors::Baseline => compiled_with!(false),
            #[cfg(target_arch = "x86_64")]
            Vectors::Avx2 => compiled_with!(true, "avx2,f16c"),
            #[cfg(target_arch = "x86_64")]
            Vectors::Avx512 => compiled_with!(true, "avx2,f16c,avx512f,avx512bw,avx512vl"),
        }
    }
}

trait Bits:
    Accumulator
    + std::ops::BitAnd<Output = Self>
    + std::ops::BitOr<Output = Self>
    + std::ops::BitXor<Output = Self>
{
}

impl Bits for u8 {}
impl Bits for u16 {}
impl Bits for u32 {}
impl Bits for u64 {}
