//! Sums of `f32` and of `bf16`, written for AVX2 by hand: nearly all calls are these, and the
//! compiler's `bf16` loop takes twice as long. The bits are those of [`kernel`](super::kernel).
#![allow(unsafe_code)]

use std::arch::x86_64::*;

use half::bf16;

use super::Job;
use super::kernel::{BLOCK, Format, Sum, block};

/// A block of elements, as `f32`.
type Lanes = [__m256; BLOCK / 8];

/// How a block lies in memory. The methods need AVX2, and a whole block at their pointers.
pub(super) trait Packing: Format<f32> {
    unsafe fn load(from: *const Self) -> Lanes;
    /// `lanes` has no NaN.
    unsafe fn store(lanes: Lanes, to: *mut Self, copy: Option<*mut Self>);
}

impl Packing for f32 {
    #[inline(always)]
    unsafe fn load(from: *const Self) -> Lanes {
        // SAFETY: the caller's promise.
        unsafe { from.cast::<Lanes>().read_unaligned() }
    }

    #[inline(always)]
    unsafe fn store(lanes: Lanes, to: *mut Self, copy: Option<*mut Self>) {
        // SAFETY: the caller's promise.
        unsafe { write(lanes, to.cast(), copy.map(<*mut _>::cast)) }
    }
}

/// Even elements go to one register and odd ones to another, which needs no shuffle.
impl Packing for bf16 {
    #[inline(always)]
    unsafe fn load(from: *const Self) -> Lanes {
        // SAFETY: the caller's promise.
        unsafe {
            let [a, b] = from.cast::<[__m256i; 2]>().read_unaligned();
            let upper = _mm256_set1_epi32(-1 << 16);
            [
                _mm256_castsi256_ps(_mm256_slli_epi32::<16>(a)),
                _mm256_castsi256_ps(_mm256_and_si256(a, upper)),
                _mm256_castsi256_ps(_mm256_slli_epi32::<16>(b)),
                _mm256_castsi256_ps(_mm256_and_si256(b, upper)),
            ]
        }
    }

    #[inline(always)]
    unsafe fn store([a, b, c, d]: Lanes, to: *mut Self, copy: Option<*mut Self>) {
        // SAFETY: the caller's promise.
        unsafe { write([round(a, b), round(c, d)], to.cast(), copy.map(<*mut _>::cast)) }
    }
}

/// Rounds to nearest, ties to even, 16 elements at a time.
#[inline]
#[target_feature(enable = "avx2")]
fn round(even: __m256, odd: __m256) -> __m256i {
    const ODD: i32 = 0b1010_1010;
    let (even, odd) = (_mm256_castps_si256(even), _mm256_castps_si256(odd));
    let kept = _mm256_blend_epi16::<ODD>(_mm256_srli_epi32::<16>(even), odd);
    let cut = _mm256_blend_epi16::<ODD>(even, _mm256_slli_epi32::<16>(odd));
    let is_even = _mm256_andnot_si256(kept, _mm256_set1_epi16(1));
    // The top bit is set above the halfway point, and at it if the kept part is odd.
    let carry = _mm256_cmpgt_epi16(_mm256_setzero_si256(), _mm256_subs_epu16(cut, is_even));
    _mm256_sub_epi16(kept, carry)
}

#[inline(always)]
unsafe fn write<T: Copy>(value: T, to: *mut T, copy: Option<*mut T>) {
    // SAFETY: the caller has room for a `T` at both.
    unsafe {
        to.write_unaligned(value);
        if let Some(copy) = copy {
            copy.write_unaligned(value);
        }
    }
}

/// # Safety
/// As for [`Reducer::run`](super::Reducer::run) with elements of `T`, and the processor has AVX2.
#[target_feature(enable = "avx2")]
pub(super) unsafe fn sum<T: Packing>(job: Job<'_>, divisor: usize) {
    // SAFETY: the caller's promise is passed on.
    unsafe {
        match *job.sources {
            // A known number of sources keeps their pointers in registers.
            [a, b] => sum_of::<T>(a, &[b], job, divisor),
            [first, ref rest @ ..] => sum_of::<T>(first, rest, job, divisor),
            [] => {}
        }
    }
}

#[inline(always)]
unsafe fn sum_of<T: Packing>(first: *const u8, rest: &[*const u8], job: Job<'_>, divisor: usize) {
    let whole = job.count / BLOCK * BLOCK;
    // SAFETY: every block lies within `job.count` elements, and is loaded before it is stored.
    unsafe {
        for at in (0..whole).step_by(BLOCK) {
            let mut total = T::load(first.cast::<T>().add(at));
            for source in rest {
                let next = T::load(source.cast::<T>().add(at));
                for lane in 0..total.len() {
                    total[lane] = _mm256_add_ps(total[lane], next[lane]);
                }
            }
            if divisor > 1 {
                for lanes in &mut total {
                    *lanes = _mm256_div_ps(*lanes, _mm256_set1_ps(divisor as f32));
                }
            }
            let nans = _mm256_or_ps(
                _mm256_cmp_ps::<_CMP_UNORD_Q>(total[0], total[1]),
                _mm256_cmp_ps::<_CMP_UNORD_Q>(total[2], total[3]),
            );
            if _mm256_movemask_ps(nans) == 0 {
                let copy = job.copy.map(|copy| copy.cast::<T>().add(at));
                T::store(total, job.result.cast::<T>().add(at), copy);
            } else {
                block_with_nan::<T>(&job, at, divisor);
            }
        }
        for at in whole..job.count {
            block::<T, f32, T, Sum, 1, false>(job, at, divisor);
        }
    }
}

#[cold]
#[inline(never)]
#[target_feature(enable = "avx2")]
unsafe fn block_with_nan<T: Packing>(job: &Job<'_>, at: usize, divisor: usize) {
    // SAFETY: the caller keeps the block within every buffer.
    unsafe { block::<T, f32, T, Sum, BLOCK, false>(*job, at, divisor) }
}
