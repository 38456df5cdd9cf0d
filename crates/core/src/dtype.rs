//! Element types and the ways to combine them.

use std::fmt;
use std::str::FromStr;

use half::{bf16, f16};
use serde::{Deserialize, Serialize};

use crate::{Error, ErrorKind};

/// Declares an enum whose variants have a stable number and a name that people type.
macro_rules! named_enum {
    ($(#[$doc:meta])* $name:ident, $what:literal {
        $($(#[$variant_doc:meta])* $variant:ident = $code:literal, $text:literal;)*
    }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[non_exhaustive]
        #[repr(u8)]
        pub enum $name {
            $($(#[$variant_doc])* #[serde(rename = $text)] $variant = $code,)*
        }

        impl $name {
            /// Every value.
            pub const ALL: &'static [Self] = &[$(Self::$variant),*];

            /// The name used in messages, settings and flags.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $text,)*
                }
            }

            /// The value whose number (`value as u8`) is `code`. The numbers never change.
            pub const fn from_code(code: u8) -> Option<Self> {
                match code {
                    $($code => Some(Self::$variant),)*
                    _ => None,
                }
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(self.name())
            }
        }

        impl FromStr for $name {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self, Error> {
                let named = |value: &Self| value.name().eq_ignore_ascii_case(text.trim());
                Self::ALL.iter().copied().find(named).ok_or_else(|| {
                    let choices = [$($text),*].join(", ");
                    let message = format!("unknown {} {text:?}; use one of {choices}", $what);
                    Error::new(ErrorKind::InvalidArgument, message)
                })
            }
        }
    };
}

named_enum! {
    /// The type of a buffer's elements.
    DType, "dtype" {
        /// Raw bytes, which can be moved but not reduced.
        Bytes = 0, "bytes";
        /// [`f32`]
        F32 = 1, "f32";
        /// [`f64`]
        F64 = 2, "f64";
        /// IEEE half precision.
        F16 = 3, "f16";
        /// The upper half of an `f32`.
        BF16 = 4, "bf16";
        /// [`i8`]
        I8 = 5, "i8";
        /// [`u8`]
        U8 = 6, "u8";
        /// [`i32`]
        I32 = 7, "i32";
        /// [`u32`]
        U32 = 8, "u32";
        /// [`i64`]
        I64 = 9, "i64";
        /// [`u64`]
        U64 = 10, "u64";
        /// [`i16`]
        I16 = 11, "i16";
        /// [`u16`]
        U16 = 12, "u16";
        /// [`bool`]: a byte that is 0 or 1.
        Bool = 13, "bool";
        /// An 8-bit float with 4 bits of exponent, which can be moved but not reduced.
        F8E4M3 = 14, "f8e4m3";
        /// An 8-bit float with 5 bits of exponent, which can be moved but not reduced.
        F8E5M2 = 15, "f8e5m2";
    }
}

named_enum! {
    /// How the ranks' elements are combined.
    ///
    /// Halves are widened to `f32`, combined, and rounded once. Sums and products of integers wrap on
    /// overflow. If any rank's element is NaN, the result is NaN, for `Min` and `Max` too.
    ReduceOp, "reduce op" {
        /// The sum.
        Sum = 1, "sum";
        /// The product.
        Product = 2, "product";
        /// The least; -0 is less than +0.
        Min = 3, "min";
        /// The greatest; +0 is greater than -0.
        Max = 4, "max";
        /// The sum divided by the number of ranks. For integers, the exact mean, rounded toward
        /// zero: the sum does not wrap. A backend that cannot give that refuses the call.
        Avg = 5, "avg";
        /// Bitwise and, for integers and bools.
        And = 6, "and";
        /// Bitwise or, for integers and bools.
        Or = 7, "or";
        /// Bitwise exclusive or, for integers and bools.
        Xor = 8, "xor";
    }
}

named_enum! {
    /// What a call does.
    OpKind, "operation" {
        /// Every rank waits for all.
        Barrier = 1, "barrier";
        /// Every rank gets the reduction of all inputs.
        AllReduce = 2, "all_reduce";
        /// The root gets the reduction of all inputs.
        Reduce = 3, "reduce";
        /// Every rank gets the root's input.
        Broadcast = 4, "broadcast";
        /// Every rank gets all inputs, in rank order.
        AllGather = 5, "all_gather";
        /// The root gets all inputs, in rank order.
        Gather = 6, "gather";
        /// Rank `r` gets part `r` of the root's input.
        Scatter = 7, "scatter";
        /// Rank `r` gets the reduction of part `r` of all inputs.
        ReduceScatter = 8, "reduce_scatter";
        /// Rank `r` gets part `r` of all inputs, in rank order.
        AllToAll = 9, "all_to_all";
        /// One rank sends to another.
        Send = 10, "send";
        /// One rank receives from another.
        Recv = 11, "recv";
    }
}

impl DType {
    /// Bytes per element, which is also the alignment.
    #[inline]
    pub const fn size(self) -> usize {
        match self {
            Self::Bytes | Self::I8 | Self::U8 | Self::Bool | Self::F8E4M3 | Self::F8E5M2 => 1,
            Self::F16 | Self::BF16 | Self::I16 | Self::U16 => 2,
            Self::F32 | Self::I32 | Self::U32 => 4,
            Self::F64 | Self::I64 | Self::U64 => 8,
        }
    }

    /// Whether the elements are integers, signed or not.
    #[inline]
    pub const fn is_integer(self) -> bool {
        matches!(
            self,
            Self::I8
                | Self::U8
                | Self::I16
                | Self::U16
                | Self::I32
                | Self::U32
                | Self::I64
                | Self::U64
        )
    }

    /// Whether elements of this type can be combined with `op`.
    #[inline]
    pub const fn supports(self, op: ReduceOp) -> bool {
        match self {
            Self::Bytes | Self::F8E4M3 | Self::F8E5M2 => false,
            Self::Bool => !matches!(op, ReduceOp::Sum | ReduceOp::Product | ReduceOp::Avg),
            Self::F32 | Self::F64 | Self::F16 | Self::BF16 => {
                !matches!(op, ReduceOp::And | ReduceOp::Or | ReduceOp::Xor)
            }
            _ => true,
        }
    }
}

impl OpKind {
    /// Whether every rank of the group takes part: all but send and receive.
    #[inline]
    pub const fn is_collective(self) -> bool {
        !matches!(self, Self::Send | Self::Recv)
    }

    /// Whether the call names a root.
    #[inline]
    pub const fn has_root(self) -> bool {
        matches!(self, Self::Reduce | Self::Broadcast | Self::Gather | Self::Scatter)
    }
}

mod sealed {
    pub trait Sealed: bytemuck::NoUninit + bytemuck::Zeroable {}
}

/// A Rust type that has a [`DType`]. That of `usize` is the unsigned one of its size.
pub trait Element: sealed::Sealed + Copy + Send + Sync + 'static {
    /// This type's dtype.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),*) => {$(
        impl sealed::Sealed for $rust {}
        impl Element for $rust {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}

elements!(f32 => F32, f64 => F64, f16 => F16, bf16 => BF16, i8 => I8, u8 => U8, bool => Bool);
elements!(i16 => I16, u16 => U16, i32 => I32, u32 => U32, i64 => I64, u64 => U64);
#[cfg(target_pointer_width = "64")]
elements!(usize => U64);
#[cfg(target_pointer_width = "32")]
elements!(usize => U32);
