//! Bytes that are not copied into an encoding.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use serde::de::{self, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{OPAQUE, payload, spare};

/// Marks a reference to an attachment, which is by its index.
const ATTACHMENT: i8 = 0x64;

/// A byte buffer that travels as it is, wherever it lies in a step, a value or a remote call.
///
/// A large one is sent from its own memory, and received into the memory that the receiver gets. A
/// `Vec<u8>` is copied once more at each end. Clones share the buffer.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Bytes(Arc<Vec<u8>>);

impl Bytes {
    /// The buffer, which is copied only if it has other owners.
    pub fn into_vec(mut self) -> Vec<u8> {
        std::mem::take(Arc::make_mut(&mut self.0))
    }
}

impl Drop for Bytes {
    fn drop(&mut self) {
        if let Some(buffer) = Arc::get_mut(&mut self.0) {
            spare::offer(buffer);
        }
    }
}

impl From<Vec<u8>> for Bytes {
    fn from(bytes: Vec<u8>) -> Self {
        Self(Arc::new(bytes))
    }
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl AsRef<[u8]> for Bytes {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl fmt::Debug for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Bytes({} bytes)", self.len())
    }
}

impl Serialize for Bytes {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if !serializer.is_human_readable()
            && let Some(index) = payload::attach(self)
        {
            // An extension value, which no other type takes for one of its own.
            let reference = (ATTACHMENT, Self::from(index.to_le_bytes().to_vec()));
            return serializer.serialize_newtype_struct(OPAQUE, &reference);
        }
        serializer.serialize_bytes(self)
    }
}

impl<'de> Deserialize<'de> for Bytes {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if payload::has_attachments() {
            return deserializer.deserialize_any(InlineOrAttached);
        }
        deserializer.deserialize_byte_buf(InlineOrAttached)
    }
}

struct InlineOrAttached;

impl<'de> Visitor<'de> for InlineOrAttached {
    type Value = Bytes;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("bytes")
    }

    fn visit_bytes<E>(self, bytes: &[u8]) -> Result<Bytes, E> {
        Ok(bytes.to_vec().into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Bytes, A::Error> {
        Vec::deserialize(de::value::SeqAccessDeserializer::new(items)).map(Bytes::from)
    }

    fn visit_newtype_struct<D: Deserializer<'de>>(self, extension: D) -> Result<Bytes, D::Error> {
        let (kind, index) = <(i8, Bytes)>::deserialize(extension)?;
        let index = <[u8; 2]>::try_from(&*index).ok().filter(|_| kind == ATTACHMENT);
        let attachment = index.map(u16::from_le_bytes).and_then(payload::attachment);
        attachment.ok_or_else(|| de::Error::invalid_type(de::Unexpected::NewtypeStruct, &self))
    }
}
