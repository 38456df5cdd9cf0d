//! The deserializer.

use std::fmt::Debug;

use rmp::Marker;
use serde::de::value::{MapAccessDeserializer, SeqDeserializer, StrDeserializer};
use serde::de::{DeserializeSeed, Deserializer, Error as _, MapAccess, SeqAccess, Visitor};

use super::{Error, deeper, extension, packed};
use crate::DType;

type Result<T> = std::result::Result<T, Error>;

/// A scalar, or the start of an array or a map.
pub(super) enum Head<'de> {
    Nil,
    Bool(bool),
    Unsigned(u64),
    Signed(i64),
    F32(f32),
    F64(f64),
    Str(&'de [u8]),
    Bin(&'de [u8]),
    Array(usize),
    Map(usize),
    Extension(i8, &'de [u8]),
}

#[cold]
fn cut_short() -> Error {
    Error::custom("the encoding is cut short")
}

#[inline]
pub(super) fn fixed<const N: usize>(rest: &mut &[u8]) -> Result<[u8; N]> {
    let (bytes, after) = rest.split_first_chunk().ok_or_else(cut_short)?;
    *rest = after;
    Ok(*bytes)
}

impl<'de> Head<'de> {
    #[inline]
    fn take(rest: &mut &'de [u8]) -> Result<Self> {
        macro_rules! number {
            ($kind:ty) => {
                <$kind>::from_be_bytes(fixed(rest)?)
            };
        }
        macro_rules! bytes {
            ($len:expr) => {{
                let len = $len as usize;
                rest.split_off(..len).ok_or_else(cut_short)?
            }};
        }
        macro_rules! extension {
            ($len:expr) => {{
                let len = $len;
                Self::Extension(number!(i8), bytes!(len))
            }};
        }
        Ok(match Marker::from_u8(number!(u8)) {
            Marker::Null => Self::Nil,
            Marker::False => Self::Bool(false),
            Marker::True => Self::Bool(true),
            Marker::FixPos(value) => Self::Unsigned(value.into()),
            Marker::U8 => Self::Unsigned(number!(u8).into()),
            Marker::U16 => Self::Unsigned(number!(u16).into()),
            Marker::U32 => Self::Unsigned(number!(u32).into()),
            Marker::U64 => Self::Unsigned(number!(u64)),
            Marker::FixNeg(value) => Self::Signed(value.into()),
            Marker::I8 => Self::Signed(number!(i8).into()),
            Marker::I16 => Self::Signed(number!(i16).into()),
            Marker::I32 => Self::Signed(number!(i32).into()),
            Marker::I64 => Self::Signed(number!(i64)),
            Marker::F32 => Self::F32(number!(f32)),
            Marker::F64 => Self::F64(number!(f64)),
            Marker::FixStr(len) => Self::Str(bytes!(len)),
            Marker::Str8 => Self::Str(bytes!(number!(u8))),
            Marker::Str16 => Self::Str(bytes!(number!(u16))),
            Marker::Str32 => Self::Str(bytes!(number!(u32))),
            Marker::Bin8 => Self::Bin(bytes!(number!(u8))),
            Marker::Bin16 => Self::Bin(bytes!(number!(u16))),
            Marker::Bin32 => Self::Bin(bytes!(number!(u32))),
            Marker::FixArray(len) => Self::Array(len.into()),
            Marker::Array16 => Self::Array(number!(u16).into()),
            Marker::Array32 => Self::Array(number!(u32) as usize),
            Marker::FixMap(len) => Self::Map(len.into()),
            Marker::Map16 => Self::Map(number!(u16).into()),
            Marker::Map32 => Self::Map(number!(u32) as usize),
            Marker::FixExt1 => extension!(1),
            Marker::FixExt2 => extension!(2),
            Marker::FixExt4 => extension!(4),
            Marker::FixExt8 => extension!(8),
            Marker::FixExt16 => extension!(16),
            Marker::Ext8 => extension!(number!(u8)),
            Marker::Ext16 => extension!(number!(u16)),
            Marker::Ext32 => extension!(number!(u32)),
            Marker::Reserved => return Err(Error::custom("the encoding is not MessagePack")),
        })
    }

    #[inline]
    fn peek(mut bytes: &'de [u8]) -> Result<Self> {
        Self::take(&mut bytes)
    }
}

/// Whether `bytes` start with nil, bare or in the extension for `Some`.
#[inline]
pub(super) fn is_nil_within_somes(bytes: &[u8]) -> bool {
    matches!(Head::peek(bytes), Ok(Head::Nil | Head::Extension(extension::SOME, _)))
}

#[inline]
fn text(bytes: &[u8]) -> Result<&str> {
    str::from_utf8(bytes).map_err(Error::custom)
}

#[inline]
fn packed_dtype(extension: i8) -> Option<DType> {
    DType::from_code(extension.checked_sub(extension::PACKED)?.try_into().ok()?)
}

#[cold]
fn inexact(number: impl Debug, float: &str) -> Error {
    Error::custom(format_args!("{number:?} has no exact {float}"))
}

pub(super) struct Reader<'de> {
    rest: &'de [u8],
    depth: usize,
    /// The key, and all that follows it, if its value comes next.
    entry: Option<&'de [u8]>,
    /// The name of the struct that was begun last.
    name: Option<&'static str>,
    /// Set if `rest` is the memory of such numbers.
    packed: Option<DType>,
}

impl<'de> Reader<'de> {
    /// Has `read` read `bytes`, to their end.
    pub(super) fn whole<T>(
        bytes: &'de [u8],
        depth: usize,
        read: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let mut reader = Self { rest: bytes, depth, entry: None, name: None, packed: None };
        let value = read(&mut reader)?;
        match reader.rest.len() {
            0 => Ok(value),
            left => Err(Error::custom(format_args!("{left} bytes are left over"))),
        }
    }

    #[inline]
    fn head(&mut self) -> Result<Head<'de>> {
        self.entry = None;
        match self.packed {
            None => Head::take(&mut self.rest),
            Some(dtype) => packed::take(dtype, &mut self.rest),
        }
    }

    #[inline]
    fn nested<T>(&mut self, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.depth = deeper(self.depth)?;
        let value = read(self);
        self.depth -= 1;
        value
    }

    /// Has `read` read `len` elements or entries, to their end.
    fn items<T>(
        &mut self,
        len: usize,
        read: impl FnOnce(&mut Items<'_, 'de>) -> Result<T>,
    ) -> Result<T> {
        self.nested(|reader| {
            let mut items = Items { reader, left: len };
            let value = read(&mut items)?;
            match items.left {
                0 => Ok(value),
                left => Err(Error::custom(format_args!("{left} of {len} elements are left over"))),
            }
        })
    }

    #[inline]
    fn visit<V: Visitor<'de>>(&mut self, head: Head<'de>, visitor: V) -> Result<V::Value> {
        match head {
            Head::Nil => visitor.visit_unit(),
            Head::Bool(value) => visitor.visit_bool(value),
            Head::Unsigned(value) => visitor.visit_u64(value),
            Head::Signed(value) => visitor.visit_i64(value),
            Head::F32(value) => visitor.visit_f32(value),
            Head::F64(value) => visitor.visit_f64(value),
            Head::Str(bytes) => visitor.visit_borrowed_str(text(bytes)?),
            Head::Bin(bytes) => visitor.visit_borrowed_bytes(bytes),
            Head::Array(len) => self.items(len, |items| visitor.visit_seq(items)),
            Head::Map(len) => self.items(len, |items| visitor.visit_map(items)),
            Head::Extension(kind, bytes) => self.visit_extension(kind, bytes, visitor),
        }
    }

    fn visit_extension<V: Visitor<'de>>(
        &self,
        kind: i8,
        bytes: &'de [u8],
        visitor: V,
    ) -> Result<V::Value> {
        Self::whole(bytes, self.depth, |inner| match kind {
            extension::SOME => inner.nested(|inner| visitor.visit_some(inner)),
            extension::OPAQUE => inner.nested(|inner| visitor.visit_newtype_struct(inner)),
            extension::I128 => visitor.visit_i128(i128::from_be_bytes(fixed(&mut inner.rest)?)),
            extension::U128 => visitor.visit_u128(u128::from_be_bytes(fixed(&mut inner.rest)?)),
            _ => {
                let unknown =
                    || Error::custom(format_args!("the extension type {kind} is unknown"));
                let dtype = *inner.packed.insert(packed_dtype(kind).ok_or_else(unknown)?);
                inner.items(bytes.len() / dtype.size(), |items| visitor.visit_seq(items))
            }
        })
    }
}

/// Serde's own floats take any number, and round it.
macro_rules! floats {
    ($($method:ident: $float:ty;)*) => {$(
        #[inline]
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
            let name = stringify!($float);
            match self.head()? {
                Head::F64(it) if f64::from(it as $float).to_bits() != it.to_bits() => {
                    Err(inexact(it, name))
                }
                Head::Unsigned(it) if it as $float as i128 != it.into() => Err(inexact(it, name)),
                Head::Signed(it) if it as $float as i128 != it.into() => Err(inexact(it, name)),
                head => self.visit(head, visitor),
            }
        }
    )*};
}

impl<'de> Deserializer<'de> for &mut Reader<'de> {
    type Error = Error;

    #[inline]
    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        let head = self.head()?;
        self.visit(head, visitor)
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 char str string bytes byte_buf unit
        unit_struct tuple_struct map identifier
    }

    floats! {
        deserialize_f32: f32;
        deserialize_f64: f64;
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        if self.packed.is_some() || !is_nil_within_somes(self.rest) {
            return self.nested(|reader| visitor.visit_some(reader));
        }
        match self.head()? {
            Head::Nil => visitor.visit_none(),
            head => self.visit(head, visitor),
        }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        name: &str,
        visitor: V,
    ) -> Result<V::Value> {
        match name {
            super::OPAQUE => self.deserialize_any(visitor),
            _ => self.nested(|reader| visitor.visit_newtype_struct(reader)),
        }
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        let head = self.head()?;
        if let Head::Extension(kind, bytes) = head
            && let Some(dtype) = packed_dtype(kind).filter(|it| bytes.len() % it.size() == 0)
            && let Some(vector) = packed::vector::<V>(dtype, bytes)
        {
            return Ok(vector);
        }
        match head {
            Head::Bin(bytes) => {
                SeqDeserializer::new(bytes.iter().copied()).deserialize_any(visitor)
            }
            head => self.visit(head, visitor),
        }
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, _: usize, visitor: V) -> Result<V::Value> {
        self.deserialize_seq(visitor)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        _: &[&str],
        visitor: V,
    ) -> Result<V::Value> {
        self.name = Some(name);
        self.deserialize_any(visitor)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        _: &[&str],
        visitor: V,
    ) -> Result<V::Value> {
        match self.head()? {
            Head::Str(variant) => visitor.visit_enum(StrDeserializer::new(text(variant)?)),
            Head::Map(1) => self.items(1, |it| visitor.visit_enum(MapAccessDeserializer::new(it))),
            head => self.visit(head, visitor),
        }
    }

    /// This is how a struct skips a field that it does not have.
    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match (self.entry.map(Head::peek), self.head()?) {
            // A struct with `#[serde(tag)]` writes its name as a field, and never reads it.
            (_, Head::Str(tag)) if self.name.map(str::as_bytes) == Some(tag) => {
                visitor.visit_unit()
            }
            (Some(Ok(Head::Str(key))), _) => {
                Err(Error::custom(format_args!("the field `{}` would be lost", text(key)?)))
            }
            _ => Err(Error::custom("a part of it would be lost")),
        }
    }

    fn is_human_readable(&self) -> bool {
        false
    }
}

/// An array or a map that is being read.
struct Items<'a, 'de> {
    reader: &'a mut Reader<'de>,
    left: usize,
}

impl<'de> SeqAccess<'de> for Items<'_, 'de> {
    type Error = Error;

    #[inline]
    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        let Some(left) = self.left.checked_sub(1) else { return Ok(None) };
        self.left = left;
        seed.deserialize(&mut *self.reader).map(Some)
    }

    fn size_hint(&self) -> Option<usize> {
        Some(self.left.min(self.reader.rest.len()))
    }
}

impl<'de> MapAccess<'de> for Items<'_, 'de> {
    type Error = Error;

    #[inline]
    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        let entry = self.reader.rest;
        let key = self.next_element_seed(seed)?;
        self.reader.entry = key.is_some().then_some(entry);
        Ok(key)
    }

    #[inline]
    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value> {
        seed.deserialize(&mut *self.reader)
    }

    fn size_hint(&self) -> Option<usize> {
        SeqAccess::size_hint(self)
    }
}
