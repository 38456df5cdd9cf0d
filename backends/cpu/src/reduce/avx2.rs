//! Sums of `f32` and of halves, written for AVX2 by hand: nearly all calls are these, and the
//! compiler's loops take up to twice as long. The bits are those of [`kernel`](super::kernel).
#![allow(unsafe_code)]

use std::arch::x86_64::*;
use std::ops::Range;

use half::{bf16, f16};

use super::kernel::{BLOCK, Format, Sum, block};
use super::{Job, Kernel, Stage};

/// How far ahead halves are fetched, in elements. A block of them is one cache line and many
/// instructions, so by itself the processor asks another core for too few lines at a time.
const AHEAD: usize = 16 * BLOCK;

/// A block of elements, as `f32`.
type Lanes = [__m256; BLOCK / 8];

/// How a block lies in memory. The methods need AVX2 and F16C, and a whole block at their pointers.
/// Unless `in_order`, the lanes are in an order that only this type's `store` undoes.
pub(super) trait Packing: Format<f32> {
    unsafe fn load(from: *const Self, in_order: bool) -> Lanes;
    /// `lanes` has no NaN.
    unsafe fn store(lanes: Lanes, to: *mut Self, copy: Option<*mut Self>, in_order: bool);
}

impl Packing for f32 {
    #[inline(always)]
    unsafe fn load(from: *const Self, _: bool) -> Lanes {
        // SAFETY: the caller's promise.
        unsafe { from.cast::<Lanes>().read_unaligned() }
    }

    #[inline(always)]
    unsafe fn store(lanes: Lanes, to: *mut Self, copy: Option<*mut Self>, _: bool) {
        // SAFETY: the caller's promise.
        unsafe { write(lanes, to.cast(), copy.map(<*mut _>::cast)) }
    }
}

impl Packing for f16 {
    #[inline(always)]
    unsafe fn load(from: *const Self, _: bool) -> Lanes {
        // SAFETY: the caller's promise.
        unsafe {
            let [a, b, c, d] = from.cast::<[__m128i; 4]>().read_unaligned();
            [_mm256_cvtph_ps(a), _mm256_cvtph_ps(b), _mm256_cvtph_ps(c), _mm256_cvtph_ps(d)]
        }
    }

    #[inline(always)]
    unsafe fn store([a, b, c, d]: Lanes, to: *mut Self, copy: Option<*mut Self>, _: bool) {
        const NEAREST: i32 = _MM_FROUND_TO_NEAREST_INT;
        // SAFETY: the caller's promise.
        unsafe {
            let halves = [
                _mm256_set_m128i(_mm256_cvtps_ph::<NEAREST>(b), _mm256_cvtps_ph::<NEAREST>(a)),
                _mm256_set_m128i(_mm256_cvtps_ph::<NEAREST>(d), _mm256_cvtps_ph::<NEAREST>(c)),
            ];
            write(halves, to.cast(), copy.map(<*mut _>::cast))
        }
    }
}

/// Even elements go to one register and odd ones to another, which needs no shuffle.
impl Packing for bf16 {
    #[inline(always)]
    unsafe fn load(from: *const Self, in_order: bool) -> Lanes {
        // SAFETY: the caller's promise.
        unsafe {
            let [a, b] = from.cast::<[__m256i; 2]>().read_unaligned();
            let ([a, b], [c, d]) = (widen(a, in_order), widen(b, in_order));
            [a, b, c, d]
        }
    }

    #[inline(always)]
    unsafe fn store([a, b, c, d]: Lanes, to: *mut Self, copy: Option<*mut Self>, in_order: bool) {
        // SAFETY: the caller's promise.
        unsafe {
            let (a, b) = (round(a, b), round(c, d));
            let halves = if in_order { [evens_first(a), evens_first(b)] } else { [a, b] };
            write(halves, to.cast(), copy.map(<*mut _>::cast))
        }
    }
}

/// Swaps the two middle quarters of a register.
const MIDDLE_SWAPPED: i32 = 0b11_01_10_00;

#[inline]
#[target_feature(enable = "avx2")]
fn widen(halves: __m256i, in_order: bool) -> [__m256; 2] {
    let (a, b) = if in_order {
        let (zero, halves) =
            (_mm256_setzero_si256(), _mm256_permute4x64_epi64::<MIDDLE_SWAPPED>(halves));
        (_mm256_unpacklo_epi16(zero, halves), _mm256_unpackhi_epi16(zero, halves))
    } else {
        (_mm256_slli_epi32::<16>(halves), _mm256_and_si256(halves, _mm256_set1_epi32(-1 << 16)))
    };
    [_mm256_castsi256_ps(a), _mm256_castsi256_ps(b)]
}

#[inline]
#[target_feature(enable = "avx2")]
fn evens_first(halves: __m256i) -> __m256i {
    let order = _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
    _mm256_permute4x64_epi64::<MIDDLE_SWAPPED>(_mm256_shuffle_epi8(
        halves,
        _mm256_broadcastsi128_si256(order),
    ))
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

/// For elements of `T` and partial sums of `f32`. It needs AVX2 and F16C.
pub(super) fn kernel<T: Packing>(stage: Stage) -> Kernel {
    match (stage.first, stage.last) {
        (true, true) => sum::<T, T>,
        (true, false) => sum::<T, f32>,
        (false, true) => sum::<f32, T>,
        (false, false) => sum::<f32, f32>,
    }
}

/// # Safety
/// As for [`Reducer::run`](super::Reducer::run), reading `S` and writing `D`.
#[target_feature(enable = "avx2,f16c")]
unsafe fn sum<S: Packing, D: Packing>(job: Job<'_>, divisor: usize) {
    let (whole, mut at) = (job.count / BLOCK * BLOCK, 0);
    // SAFETY: the caller's promise is passed on, and every block lies within `job.count` elements.
    unsafe {
        while at < whole {
            at = match *job.sources {
                // A known number of sources keeps their pointers in registers.
                [a, b] if divisor == 1 => sum_until_nan::<S, D>(a, &[b], job, at..whole, 1),
                [first, ref rest @ ..] => {
                    sum_until_nan::<S, D>(first, rest, job, at..whole, divisor)
                }
                [] => return,
            };
            if at < whole {
                block_with_nan::<S, D>(job, at, divisor);
                at += BLOCK;
            }
        }
        for at in whole..job.count {
            block::<S, f32, D, Sum, 1, true>(job, at, divisor);
        }
    }
}

/// Returns where it stopped: at the end of `range`, or at a block whose sum has a NaN.
#[inline(always)]
unsafe fn sum_until_nan<S: Packing, D: Packing>(
    first: *const u8,
    rest: &[*const u8],
    job: Job<'_>,
    range: Range<usize>,
    divisor: usize,
) -> usize {
    let (in_order, reads_halves) = (size_of::<S>() != size_of::<D>(), size_of::<S>() == 2);
    // SAFETY: every block lies within `range`, and is loaded before it is stored.
    unsafe {
        let fetch = |at: usize| {
            _mm_prefetch::<_MM_HINT_T0>(first.cast::<S>().add(at).cast());
            for source in rest {
                _mm_prefetch::<_MM_HINT_T0>(source.cast::<S>().add(at).cast());
            }
        };
        let mut at = range.start;
        if reads_halves && at == 0 {
            (0..range.end.min(AHEAD)).step_by(BLOCK).for_each(fetch);
        }
        while at < range.end {
            // Not past the end, where another rank may be writing.
            if reads_halves && at + AHEAD < range.end {
                fetch(at + AHEAD);
            }
            let mut total = S::load(first.cast::<S>().add(at), in_order);
            for source in rest {
                let next = S::load(source.cast::<S>().add(at), in_order);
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
            if _mm256_movemask_ps(nans) != 0 {
                break;
            }
            let copy = job.copy.map(|copy| copy.cast::<D>().add(at));
            D::store(total, job.result.cast::<D>().add(at), copy, in_order);
            at += BLOCK;
        }
        at
    }
}

#[cold]
#[inline(never)]
#[target_feature(enable = "avx2,f16c")]
unsafe fn block_with_nan<S: Packing, D: Packing>(job: Job<'_>, at: usize, divisor: usize) {
    // SAFETY: the caller keeps the block within every buffer.
    unsafe { block::<S, f32, D, Sum, BLOCK, true>(job, at, divisor) }
}
