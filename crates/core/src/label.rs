//! What a program calls a collective, so that ranks can tell equal ones apart.

use std::fmt;

use crate::backend::fingerprint;

const PRESENT: u64 = 1 << 32;
const CHECKSUM: u64 = 1 << 33;

/// A number or a text, for [`Call::label`](crate::Call::label).
///
/// A number below 2³² is compared and shown as it is. Any other label is compared and shown by a
/// checksum of 32 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label(pub(crate) u64);

impl Label {
    fn checksum(numbers: impl IntoIterator<Item = usize>) -> Self {
        Self(PRESENT | CHECKSUM | fingerprint(numbers) >> 32)
    }
}

macro_rules! numbers {
    ($($number:ty),*) => {$(
        impl From<$number> for Label {
            #[inline]
            fn from(number: $number) -> Self {
                match u32::try_from(number as u64) {
                    Ok(number) => Self(PRESENT | u64::from(number)),
                    Err(_) => Self::checksum((number as u64).to_le_bytes().map(usize::from)),
                }
            }
        }
    )*};
}

numbers!(i32, u32, i64, u64, usize);

impl From<&str> for Label {
    fn from(text: &str) -> Self {
        Self::checksum(text.bytes().map(usize::from))
    }
}

impl From<&String> for Label {
    fn from(text: &String) -> Self {
        text.as_str().into()
    }
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 & CHECKSUM {
            0 => write!(f, "label {}", self.0 as u32),
            _ => write!(f, "a label with checksum {:08x}", self.0 as u32),
        }
    }
}
