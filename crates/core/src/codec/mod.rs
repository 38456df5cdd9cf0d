//! How users' serde values travel, in groups, steps, `spawn` and RPC: they arrive equal, or there
//! is an error.
//!
//! The format is MessagePack, with structs as maps and enums by name, so that untagged, internally
//! tagged and flattened types work. Extension types hold what MessagePack would confuse or lacks.
//! Reading refuses to round a number, to skip a field and to leave anything over.

mod bytes;
mod packed;
mod payload;
mod read;
pub mod spare;
mod write;

pub use bytes::Bytes;
pub use payload::{LARGE, MOST_BYTES, Payload, decode_attached};
use serde::Serialize;
pub use serde::de::value::Error;
use serde::de::{DeserializeOwned, Error as _};

/// The name of a newtype struct that stays one when it is read, where others are just their
/// contents. It is the name that other MessagePack libraries give an extension value.
const OPAQUE: &str = "_ExtStruct";

/// How many collections, structs, variants, `Some`s and newtypes may enclose a value. Serde
/// recurses, so this keeps it within a thread's stack.
const MOST_DEPTH: usize = 256;

/// The extension types.
mod extension {
    /// Holds the encoding of what is in a `Some`, if that could be taken for `None` or for this.
    pub(super) const SOME: i8 = 1;
    /// Holds the encoding of what is in an [`OPAQUE`](super::OPAQUE) newtype.
    pub(super) const OPAQUE: i8 = 2;
    /// Big-endian integers that do not fit 64 bits.
    pub(super) const I128: i8 = 3;
    pub(super) const U128: i8 = 4;
    /// Plus a dtype's code: holds the memory of a sequence of such numbers.
    pub(super) const PACKED: i8 = 64;
}

/// The encoding of `value`.
pub fn encode(value: &(impl Serialize + ?Sized)) -> Result<Vec<u8>, Error> {
    let mut writer = write::Writer::new();
    value.serialize(&mut writer)?;
    Ok(writer.into_bytes())
}

/// The value that all of `bytes` encode.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Error> {
    read::Reader::whole(bytes, 0, |reader| T::deserialize(reader))
}

/// The depth of what lies within a value at `depth`.
#[inline]
fn deeper(depth: usize) -> Result<usize, Error> {
    if depth >= MOST_DEPTH {
        let problem = format_args!("its depth is over {MOST_DEPTH} levels; make it flatter");
        return Err(Error::custom(problem));
    }
    Ok(depth + 1)
}
