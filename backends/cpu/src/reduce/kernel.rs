//! The one reduction loop. It is plain Rust on fixed-size blocks, compiled once for each
//! instruction set, so that every build of it gives the same bits.
#![allow(unsafe_code)]

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::Job;

/// Enough to keep four AVX2 registers of `f32` busy.
pub(super) const BLOCK: usize = 32;

/// A type that elements are combined in.
pub(super) trait Accumulator: Copy {
    fn add(self, other: Self) -> Self;
    fn mul(self, other: Self) -> Self;
    fn least(self, other: Self) -> Self;
    fn greatest(self, other: Self) -> Self;

    /// The last step before a block is stored.
    #[inline(always)]
    fn settle<const N: usize>(_block: &mut [Self; N], _divisor: usize) {}
}

macro_rules! floats {
    ($($float:ty),*) => {$(
        impl Accumulator for $float {
            #[inline(always)]
            fn add(self, other: Self) -> Self {
                self + other
            }

            #[inline(always)]
            fn mul(self, other: Self) -> Self {
                self * other
            }

            /// Taking both orders and joining the bits carries NaN and prefers -0.
            #[inline(always)]
            fn least(self, other: Self) -> Self {
                let one = if self < other { self } else { other };
                let another = if other < self { other } else { self };
                Self::from_bits(one.to_bits() | another.to_bits())
            }

            #[inline(always)]
            fn greatest(self, other: Self) -> Self {
                -(-self).least(-other)
            }

            /// Processors differ in which NaN they produce, and ranks must not.
            #[inline(always)]
            fn settle<const N: usize>(block: &mut [Self; N], divisor: usize) {
                if divisor > 1 {
                    for lane in 0..N {
                        block[lane] /= divisor as Self;
                    }
                }
                for lane in 0..N {
                    block[lane] = if block[lane].is_nan() { Self::NAN } else { block[lane] };
                }
            }
        }
    )*};
}

macro_rules! integers {
    ($($integer:ty),*) => {$(
        impl Accumulator for $integer {
            #[inline(always)]
            fn add(self, other: Self) -> Self {
                self.wrapping_add(other)
            }

            #[inline(always)]
            fn mul(self, other: Self) -> Self {
                self.wrapping_mul(other)
            }

            #[inline(always)]
            fn least(self, other: Self) -> Self {
                self.min(other)
            }

            #[inline(always)]
            fn greatest(self, other: Self) -> Self {
                self.max(other)
            }
        }
    )*};
}

floats!(f32, f64);
integers!(i8, u8, i16, u16, i32, u32, i64, u64, i128);

pub(super) trait Combine<A> {
    fn apply(a: A, b: A) -> A;

    /// What follows the last `apply` on a block.
    #[inline(always)]
    fn finish<const N: usize>(_block: &mut [A; N], _divisor: usize) {}
}

macro_rules! combiners {
    ($($name:ident: $bound:path => $method:ident),*) => {$(
        pub(super) struct $name;

        impl<A: $bound> Combine<A> for $name {
            #[inline(always)]
            fn apply(a: A, b: A) -> A {
                a.$method(b)
            }
        }
    )*};
}

combiners!(
    Sum: Accumulator => add,
    Product: Accumulator => mul,
    Min: Accumulator => least,
    Max: Accumulator => greatest,
    And: std::ops::BitAnd<Output = A> => bitand,
    Or: std::ops::BitOr<Output = A> => bitor,
    Xor: std::ops::BitXor<Output = A> => bitxor
);

/// How values of `A` lie in memory. `F16C` may be true only where the processor has it.
pub(super) trait Format<A>: Copy {
    fn widen<const N: usize, const F16C: bool>(block: [Self; N]) -> [A; N];
    fn narrow<const N: usize, const F16C: bool>(block: [A; N]) -> [Self; N];
}

impl<A: Accumulator> Format<A> for A {
    #[inline(always)]
    fn widen<const N: usize, const F16C: bool>(block: [A; N]) -> [A; N] {
        block
    }

    #[inline(always)]
    fn narrow<const N: usize, const F16C: bool>(block: [A; N]) -> [A; N] {
        block
    }
}

impl Format<f32> for bf16 {
    #[inline(always)]
    fn widen<const N: usize, const F16C: bool>(block: [Self; N]) -> [f32; N] {
        let mut wide = [0.0; N];
        for lane in 0..N {
            wide[lane] = f32::from_bits(u32::from(block[lane].to_bits()) << 16);
        }
        wide
    }

    /// Rounds to nearest, ties to even. The only NaN that gets here survives that.
    #[inline(always)]
    fn narrow<const N: usize, const F16C: bool>(block: [f32; N]) -> [Self; N] {
        let mut narrow = [Self::ZERO; N];
        for lane in 0..N {
            let bits = block[lane].to_bits();
            let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
            narrow[lane] = Self::from_bits((rounded >> 16) as u16);
        }
        narrow
    }
}

impl Format<f32> for f16 {
    #[inline(always)]
    fn widen<const N: usize, const F16C: bool>(block: [Self; N]) -> [f32; N] {
        let mut wide = [0.0; N];
        #[cfg(target_arch = "x86_64")]
        if F16C && N.is_multiple_of(8) {
            use std::arch::x86_64::{_mm_loadu_si128, _mm256_cvtph_ps, _mm256_storeu_ps};
            for eighth in 0..N / 8 {
                // SAFETY: the processor has F16C, and both arrays have 8 lanes from here on.
                unsafe {
                    let halves = _mm_loadu_si128(block.as_ptr().add(8 * eighth).cast());
                    _mm256_storeu_ps(wide.as_mut_ptr().add(8 * eighth), _mm256_cvtph_ps(halves));
                }
            }
            return wide;
        } else if F16C {
            use std::arch::x86_64::{_mm_cvtph_ps, _mm_cvtsi32_si128, _mm_cvtss_f32};
            for lane in 0..N {
                let bits = block[lane].to_bits().into();
                // SAFETY: the processor has F16C.
                wide[lane] = unsafe { _mm_cvtss_f32(_mm_cvtph_ps(_mm_cvtsi32_si128(bits))) };
            }
            return wide;
        }
        block.convert_to_f32_slice(&mut wide);
        wide
    }

    #[inline(always)]
    fn narrow<const N: usize, const F16C: bool>(block: [f32; N]) -> [Self; N] {
        let mut narrow = [Self::ZERO; N];
        #[cfg(target_arch = "x86_64")]
        if F16C && N.is_multiple_of(8) {
            use std::arch::x86_64::{
                _MM_FROUND_TO_NEAREST_INT, _mm_storeu_si128, _mm256_cvtps_ph, _mm256_loadu_ps,
            };
            for eighth in 0..N / 8 {
                // SAFETY: the processor has F16C, and both arrays have 8 lanes from here on.
                unsafe {
                    let wide = _mm256_loadu_ps(block.as_ptr().add(8 * eighth));
                    let halves = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(wide);
                    _mm_storeu_si128(narrow.as_mut_ptr().add(8 * eighth).cast(), halves);
                }
            }
            return narrow;
        } else if F16C {
            use std::arch::x86_64::{
                _MM_FROUND_TO_NEAREST_INT, _mm_cvtps_ph, _mm_cvtsi128_si32, _mm_set_ss,
            };
            for lane in 0..N {
                // SAFETY: the processor has F16C.
                let bits = unsafe {
                    _mm_cvtsi128_si32(_mm_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(_mm_set_ss(
                        block[lane],
                    )))
                };
                narrow[lane] = Self::from_bits(bits as u16);
            }
            return narrow;
        }
        narrow.convert_from_f32_slice(&block);
        narrow
    }
}

/// Reads `S`, combines in `A` with `C`, and writes `D`.
///
/// # Safety
/// As for [`Reducer::run`](super::Reducer::run), with these types.
#[inline(always)]
pub(super) unsafe fn reduce<S, A, D, C, const F16C: bool>(job: Job<'_>, divisor: usize)
where
    S: Format<A>,
    A: Accumulator,
    D: Format<A>,
    C: Combine<A>,
{
    let blocks = job.count / BLOCK;
    // SAFETY: every block lies within `job.count` elements.
    unsafe {
        for index in 0..blocks {
            block::<S, A, D, C, BLOCK, F16C>(job, index * BLOCK, divisor);
        }
        for index in blocks * BLOCK..job.count {
            block::<S, A, D, C, 1, F16C>(job, index, divisor);
        }
    }
}

/// All loads come before the store, which is what lets the result replace a source.
#[inline(always)]
pub(super) unsafe fn block<S, A, D, C, const N: usize, const F16C: bool>(
    job: Job<'_>,
    at: usize,
    divisor: usize,
) where
    S: Format<A>,
    A: Accumulator,
    D: Format<A>,
    C: Combine<A>,
{
    let [first, rest @ ..] = job.sources else { return };
    // SAFETY: the caller keeps `at + N` within every buffer.
    unsafe {
        let mut total =
            S::widen::<N, F16C>(first.cast::<S>().add(at).cast::<[S; N]>().read_unaligned());
        for source in rest {
            let next =
                S::widen::<N, F16C>(source.cast::<S>().add(at).cast::<[S; N]>().read_unaligned());
            for lane in 0..N {
                total[lane] = C::apply(total[lane], next[lane]);
            }
        }
        C::finish(&mut total, divisor);
        A::settle(&mut total, divisor);
        let result = D::narrow::<N, F16C>(total);
        job.result.cast::<D>().add(at).cast::<[D; N]>().write_unaligned(result);
        if let Some(copy) = job.copy {
            copy.cast::<D>().add(at).cast::<[D; N]>().write_unaligned(result);
        }
    }
}
