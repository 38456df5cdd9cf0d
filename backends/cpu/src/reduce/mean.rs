//! The exact mean of integers: they are summed in a type too wide to overflow, and divided once.

use super::kernel::{self, Accumulator, Combine, Format};
use super::{Kernel, Stage};

pub(super) struct Mean;

macro_rules! sums {
    ($($wide:ty: $($narrow:ty),*;)*) => {$(
        impl Combine<$wide> for Mean {
            #[inline(always)]
            fn apply(a: $wide, b: $wide) -> $wide {
                a.add(b)
            }

            #[inline(always)]
            fn finish<const N: usize>(block: &mut [$wide; N], divisor: usize) {
                if divisor > 1 {
                    block.iter_mut().for_each(|sum| *sum /= divisor as $wide);
                }
            }
        }

        $(impl Format<$wide> for $narrow {
            #[inline(always)]
            fn widen<const N: usize, const F16C: bool>(block: [Self; N]) -> [$wide; N] {
                block.map(<$wide>::from)
            }

            /// A mean lies between its elements, so it fits.
            #[inline(always)]
            fn narrow<const N: usize, const F16C: bool>(block: [$wide; N]) -> [Self; N] {
                block.map(|mean| mean as Self)
            }
        })*
    )*};
}

// Each holds the sum of 2²³ elements or more.
sums!(i32: i8, u8; i64: i16, u16, i32, u32; i128: i64, u64;);

/// The kernel for elements of `T` and partial sums of `W`. One build serves all processors, since
/// none divides integers by the vector.
pub(super) fn kernel<T: Format<W>, W: Accumulator>(stage: Stage) -> Kernel
where
    Mean: Combine<W>,
{
    match (stage.first, stage.last) {
        (true, true) => kernel::reduce::<T, W, T, Mean, false>,
        (true, false) => kernel::reduce::<T, W, W, Mean, false>,
        (false, true) => kernel::reduce::<W, W, T, Mean, false>,
        (false, false) => kernel::reduce::<W, W, W, Mean, false>,
    }
}
