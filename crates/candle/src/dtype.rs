//! How each of candle's dtypes is stored, and what a group takes it for.

use candle_core::DType;
use dist_core::{DType as Wire, ErrorKind, ReduceOp};

use crate::{Error, Result};

/// Each dtype, its bits, and what it travels as. Headers name a dtype by its place here.
const FORMATS: [Format; 14] = [
    Format::new(DType::F32, 32, Wire::F32),
    Format::new(DType::F64, 64, Wire::F64),
    Format::new(DType::F16, 16, Wire::F16),
    Format::new(DType::BF16, 16, Wire::BF16),
    Format::new(DType::U8, 8, Wire::U8),
    Format::new(DType::U32, 32, Wire::U32),
    Format::new(DType::I32, 32, Wire::I32),
    Format::new(DType::I64, 64, Wire::I64),
    Format::new(DType::I16, 16, Wire::Bytes),
    Format::new(DType::F8E4M3, 8, Wire::Bytes),
    Format::new(DType::F8E8M0, 8, Wire::Bytes),
    Format::new(DType::F6E2M3, 6, Wire::Bytes),
    Format::new(DType::F6E3M2, 6, Wire::Bytes),
    Format::new(DType::F4, 4, Wire::Bytes),
];

/// Storage is a vector of *cells*. A cell is an element, or a byte of packed smaller elements.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Format {
    pub(crate) dtype: DType,
    bits: usize,
    pub(crate) wire: Wire,
}

impl Format {
    const fn new(dtype: DType, bits: usize, wire: Wire) -> Self {
        Self { dtype, bits, wire }
    }

    pub(crate) fn of(dtype: DType) -> Result<Self> {
        FORMATS.into_iter().find(|format| format.dtype == dtype).ok_or_else(|| unknown(dtype))
    }

    pub(crate) fn code(self) -> u64 {
        FORMATS.iter().take_while(|&&format| format != self).count() as u64
    }

    pub(crate) fn from_code(code: u64) -> Option<Self> {
        FORMATS.get(usize::try_from(code).ok()?).copied()
    }

    pub(crate) fn name(self) -> &'static str {
        self.dtype.as_str()
    }

    pub(crate) fn cell_bytes(self) -> usize {
        self.bits.div_ceil(8)
    }

    /// The cells that hold a tensor with these `dims`.
    pub(crate) fn cells(self, dims: &[usize]) -> Result<usize> {
        // Zeros are left out, so that no stride or product of some of the dims overflows either.
        let bits = dims.iter().try_fold(self.bits, |bits, &dim| bits.checked_mul(dim.max(1)));
        match bits {
            None => Err(Error::new(ErrorKind::LimitExceeded, format!("{dims:?} is too large"))),
            Some(_) if dims.contains(&0) => Ok(0),
            Some(bits) if bits.is_multiple_of(8) => Ok(bits / 8 / self.cell_bytes()),
            Some(_) => Err(Error::invalid(format!(
                "{} is packed, and this view or part of it does not begin and end on whole bytes",
                self.name()
            ))),
        }
    }

    /// What a group counts `cells` as.
    pub(crate) fn count(self, cells: usize) -> usize {
        cells * self.cell_bytes() / self.wire.size()
    }

    pub(crate) fn check_reduction(self, op: ReduceOp) -> Result<()> {
        let name = self.name();
        match self.wire {
            Wire::Bytes => Err(Error::new(
                ErrorKind::Unsupported,
                format!("{name} can be moved but not reduced; use a wider dtype"),
            )),
            wire if wire.supports(op) => Ok(()),
            _ => Err(Error::invalid(format!("{name} cannot be reduced by {op}"))),
        }
    }
}

pub(crate) fn unknown(dtype: DType) -> Error {
    let message = format!("the dtype {} is newer than dist-candle", dtype.as_str());
    Error::new(ErrorKind::Unsupported, message)
}

/// Evaluates `$body` with `$cells` bound to the contents of `$storage`, of the enum `$kind`.
macro_rules! with_cells {
    ($kind:ident, $storage:expr, $cells:ident => $body:expr) => {
        match $storage {
            $kind::F32($cells) => $body,
            $kind::F64($cells) => $body,
            $kind::F16($cells) => $body,
            $kind::BF16($cells) => $body,
            $kind::U32($cells) => $body,
            $kind::I16($cells) => $body,
            $kind::I32($cells) => $body,
            $kind::I64($cells) => $body,
            $kind::F8E4M3($cells) => $body,
            $kind::U8($cells)
            | $kind::F8E8M0($cells)
            | $kind::F6E2M3($cells)
            | $kind::F6E3M2($cells)
            | $kind::F4($cells) => $body,
        }
    };
}
pub(crate) use with_cells;

/// Storage of the enum `$kind` for `$dtype`, with the contents `$cells`.
macro_rules! new_storage {
    ($kind:ident, $dtype:expr, $cells:expr) => {
        match $dtype {
            candle_core::DType::F32 => $kind::F32($cells),
            candle_core::DType::F64 => $kind::F64($cells),
            candle_core::DType::F16 => $kind::F16($cells),
            candle_core::DType::BF16 => $kind::BF16($cells),
            candle_core::DType::U8 => $kind::U8($cells),
            candle_core::DType::U32 => $kind::U32($cells),
            candle_core::DType::I16 => $kind::I16($cells),
            candle_core::DType::I32 => $kind::I32($cells),
            candle_core::DType::I64 => $kind::I64($cells),
            candle_core::DType::F8E4M3 => $kind::F8E4M3($cells),
            candle_core::DType::F8E8M0 => $kind::F8E8M0($cells),
            candle_core::DType::F6E2M3 => $kind::F6E2M3($cells),
            candle_core::DType::F6E3M2 => $kind::F6E3M2($cells),
            candle_core::DType::F4 => $kind::F4($cells),
            other => return Err($crate::dtype::unknown(other)),
        }
    };
}
pub(crate) use new_storage;
