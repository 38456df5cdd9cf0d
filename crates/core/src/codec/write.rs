//! The serializer.

use rmp::encode::{self as msgpack, ByteBuf};
use serde::ser::{self, Error as _, Serialize, Serializer};

use super::read::is_nil_within_somes;
use super::{Error, OPAQUE, deeper, extension, packed, spare};

type Result<T = ()> = std::result::Result<T, Error>;

pub(super) struct Writer {
    /// Writes to it cannot fail.
    out: ByteBuf,
    depth: usize,
}

#[inline]
fn length(len: usize) -> Result<u32> {
    len.try_into().map_err(|_| Error::custom(format_args!("a length of {len} is over 2³² - 1")))
}

#[inline]
fn write_header(out: &mut ByteBuf, is_map: bool, len: usize) -> Result {
    let Ok(_) = match is_map {
        true => msgpack::write_map_len(out, length(len)?),
        false => msgpack::write_array_len(out, length(len)?),
    };
    Ok(())
}

impl Writer {
    pub(super) fn new() -> Self {
        Self { out: ByteBuf::with_capacity(128), depth: 0 }
    }

    pub(super) fn into_bytes(self) -> Vec<u8> {
        self.out.into_vec()
    }

    #[inline]
    fn position(&self) -> usize {
        self.out.as_slice().len()
    }

    /// Makes room for `bytes` and a little more, in used memory if they are many.
    #[inline]
    fn reserve(&mut self, bytes: usize) -> &mut Vec<u8> {
        let out = self.out.as_mut_vec();
        if bytes > out.capacity() {
            let mut larger = spare::take(out.len() + bytes + bytes.min(4096));
            larger.extend_from_slice(out);
            *out = larger;
        }
        out
    }

    fn nested(&mut self, value: &(impl Serialize + ?Sized)) -> Result {
        self.depth = deeper(self.depth)?;
        value.serialize(&mut *self)?;
        self.depth -= 1;
        Ok(())
    }

    fn extension(&mut self, kind: i8, contents: &[u8]) -> Result {
        let Ok(_) = msgpack::write_ext_meta(&mut self.out, length(contents.len())?, kind);
        self.out.as_mut_vec().extend(contents);
        Ok(())
    }

    /// Makes an extension value of all that was written from `start` on.
    fn enclose(&mut self, kind: i8, start: usize) -> Result {
        let contents = self.out.as_mut_vec().split_off(start);
        self.extension(kind, &contents)
    }

    /// Begins a map whose one key is `variant`.
    fn variant(&mut self, variant: &str) -> Result {
        write_header(&mut self.out, true, 1)?;
        self.serialize_str(variant)
    }

    /// Begins an array or a map, as the contents of `variant` if there is one.
    #[inline]
    fn begin(&mut self, variant: Option<&str>, is_map: bool, len: usize) -> Result<Items<'_>> {
        let outer_depth = self.depth;
        if let Some(variant) = variant {
            self.variant(variant)?;
            self.depth = deeper(self.depth)?;
        }
        self.depth = deeper(self.depth)?;
        let start = self.position();
        write_header(&mut self.out, is_map, len)?;
        let header = start..self.position();
        Ok(Items { writer: self, is_map, header, announced: len, count: 0, outer_depth })
    }
}

macro_rules! scalars {
    ($($method:ident($kind:ty) => $write:ident;)*) => {$(
        #[inline]
        fn $method(self, value: $kind) -> Result {
            let Ok(_) = msgpack::$write(&mut self.out, value.into());
            Ok(())
        }
    )*};
}

impl<'a> Serializer for &'a mut Writer {
    type Ok = ();
    type Error = Error;
    type SerializeSeq = Items<'a>;
    type SerializeTuple = Items<'a>;
    type SerializeTupleStruct = Items<'a>;
    type SerializeTupleVariant = Items<'a>;
    type SerializeMap = Items<'a>;
    type SerializeStruct = Items<'a>;
    type SerializeStructVariant = Items<'a>;

    scalars! {
        serialize_bool(bool) => write_bool;
        serialize_i8(i8) => write_sint;
        serialize_i16(i16) => write_sint;
        serialize_i32(i32) => write_sint;
        serialize_i64(i64) => write_sint;
        serialize_u8(u8) => write_uint;
        serialize_u16(u16) => write_uint;
        serialize_u32(u32) => write_uint;
        serialize_u64(u64) => write_uint;
        serialize_f32(f32) => write_f32;
        serialize_f64(f64) => write_f64;
    }

    fn serialize_i128(self, value: i128) -> Result {
        match (u128::try_from(value), i64::try_from(value)) {
            (Ok(value), _) => self.serialize_u128(value),
            (_, Ok(value)) => self.serialize_i64(value),
            _ => self.extension(extension::I128, &value.to_be_bytes()),
        }
    }

    fn serialize_u128(self, value: u128) -> Result {
        match u64::try_from(value) {
            Ok(value) => self.serialize_u64(value),
            Err(_) => self.extension(extension::U128, &value.to_be_bytes()),
        }
    }

    fn serialize_char(self, value: char) -> Result {
        self.serialize_str(value.encode_utf8(&mut [0; 4]))
    }

    #[inline]
    fn serialize_str(self, value: &str) -> Result {
        length(value.len())?;
        let Ok(()) = msgpack::write_str(&mut self.out, value);
        Ok(())
    }

    fn serialize_bytes(self, value: &[u8]) -> Result {
        length(value.len())?;
        let Ok(()) = msgpack::write_bin(&mut self.out, value);
        Ok(())
    }

    #[inline]
    fn serialize_unit(self) -> Result {
        let Ok(()) = msgpack::write_nil(&mut self.out);
        Ok(())
    }

    fn serialize_unit_struct(self, _: &str) -> Result {
        self.serialize_unit()
    }

    #[inline]
    fn serialize_none(self) -> Result {
        self.serialize_unit()
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result {
        let start = self.position();
        self.nested(value)?;
        if is_nil_within_somes(&self.out.as_slice()[start..]) {
            self.enclose(extension::SOME, start)?;
        }
        Ok(())
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, name: &str, value: &T) -> Result {
        let start = self.position();
        self.nested(value)?;
        if name == OPAQUE { self.enclose(extension::OPAQUE, start) } else { Ok(()) }
    }

    fn serialize_unit_variant(self, _: &str, _: u32, variant: &str) -> Result {
        self.serialize_str(variant)
    }

    fn serialize_newtype_variant<T>(self, _: &str, _: u32, variant: &str, value: &T) -> Result
    where
        T: Serialize + ?Sized,
    {
        self.variant(variant)?;
        self.nested(value)
    }

    #[inline]
    fn serialize_seq(self, len: Option<usize>) -> Result<Items<'a>> {
        self.begin(None, false, len.unwrap_or(0))
    }

    #[inline]
    fn collect_seq<I: IntoIterator<Item: Serialize>>(self, items: I) -> Result {
        let mut items = items.into_iter();
        let len = Some(items.size_hint().0).filter(|&len| items.size_hint().1 == Some(len));
        let Some((dtype, len)) = packed::dtype_of::<I::Item>().zip(len) else {
            let mut all = self.serialize_seq(len)?;
            items.try_for_each(|item| all.add(&item))?;
            return all.finish();
        };
        deeper(self.depth)?;
        let (bytes, kind) = (len.saturating_mul(dtype.size()), extension::PACKED + dtype as i8);
        let Ok(_) = msgpack::write_ext_meta(&mut self.out, length(bytes)?, kind);
        let (end, out) = (self.position() + bytes, self.reserve(bytes));
        packed::append(items, out);
        (out.len() == end)
            .then_some(())
            .ok_or_else(|| Error::custom("a sequence has another length than it says"))
    }

    #[inline]
    fn serialize_tuple(self, len: usize) -> Result<Items<'a>> {
        self.begin(None, false, len)
    }

    fn serialize_tuple_struct(self, _: &str, len: usize) -> Result<Items<'a>> {
        self.begin(None, false, len)
    }

    fn serialize_tuple_variant(self, _: &str, _: u32, name: &str, len: usize) -> Result<Items<'a>> {
        self.begin(Some(name), false, len)
    }

    fn serialize_map(self, len: Option<usize>) -> Result<Items<'a>> {
        self.begin(None, true, len.unwrap_or(0))
    }

    #[inline]
    fn serialize_struct(self, _: &str, len: usize) -> Result<Items<'a>> {
        self.begin(None, true, len)
    }

    fn serialize_struct_variant(
        self,
        _: &str,
        _: u32,
        name: &str,
        len: usize,
    ) -> Result<Items<'a>> {
        self.begin(Some(name), true, len)
    }

    fn is_human_readable(&self) -> bool {
        false
    }
}

/// An array or a map that is being written.
pub(super) struct Items<'a> {
    writer: &'a mut Writer,
    is_map: bool,
    header: std::ops::Range<usize>,
    announced: usize,
    count: usize,
    outer_depth: usize,
}

impl Items<'_> {
    #[inline]
    fn add(&mut self, value: &(impl Serialize + ?Sized)) -> Result {
        self.count += 1;
        value.serialize(&mut *self.writer)
    }

    /// Corrects the header if the length was unknown, as a flattened struct's is, or wrong.
    #[inline]
    fn finish(self) -> Result {
        self.writer.depth = self.outer_depth;
        if self.count != self.announced {
            let mut header = ByteBuf::new();
            write_header(&mut header, self.is_map, self.count)?;
            self.writer.out.as_mut_vec().splice(self.header, header.into_vec());
        }
        Ok(())
    }
}

macro_rules! items {
    ($($name:ident::$method:ident($($key:ident)?);)*) => {$(
        impl ser::$name for Items<'_> {
            type Ok = ();
            type Error = Error;

            #[inline]
            fn $method<T: Serialize + ?Sized>(&mut self, $($key: &str,)? value: &T) -> Result {
                $(self.writer.serialize_str($key)?;)?
                self.add(value)
            }

            #[inline]
            fn end(self) -> Result {
                self.finish()
            }
        }
    )*};
}

items! {
    SerializeSeq::serialize_element();
    SerializeTuple::serialize_element();
    SerializeTupleStruct::serialize_field();
    SerializeTupleVariant::serialize_field();
    SerializeStruct::serialize_field(key);
    SerializeStructVariant::serialize_field(key);
}

impl ser::SerializeMap for Items<'_> {
    type Ok = ();
    type Error = Error;

    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Result {
        key.serialize(&mut *self.writer)
    }

    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Result {
        self.add(value)
    }

    fn end(self) -> Result {
        self.finish()
    }
}
