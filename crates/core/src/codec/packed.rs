//! Vectors of numbers as their own memory, which is some thirty times faster than one at a time.
//!
//! Serde shows a format no vector, only its elements, so they are recognised by their types.
#![allow(unsafe_code)]

use std::any::TypeId;
use std::mem::{ManuallyDrop, transmute_copy};

use bytemuck::Pod;
use serde::de::{Deserialize, Deserializer, Error as _, Visitor};

use super::Error;
use super::read::{Head, fixed};
use crate::{DType, Element, bf16, f16};

macro_rules! numbers {
    ($($number:ty => $head:ident),*) => {
        /// The dtype of `I`, if that is a reference to a number.
        #[inline]
        pub(super) fn dtype_of<I>() -> Option<DType> {
            let is = |id| typeid::of::<I>() == id;
            match () {
                $(() if is(TypeId::of::<&$number>()) => Some(<$number>::DTYPE),)*
                () if is(TypeId::of::<&usize>()) => Some(usize::DTYPE),
                // The crate `half` gives serde their bits.
                () if is(TypeId::of::<&f16>()) || is(TypeId::of::<&bf16>()) => Some(DType::U16),
                () => None,
            }
        }

        /// Takes one number from the front of `rest`.
        pub(super) fn take<'de>(dtype: DType, rest: &mut &[u8]) -> Result<Head<'de>, Error> {
            match dtype {
                $(<$number>::DTYPE => Ok(Head::$head(<$number>::from_ne_bytes(fixed(rest)?).into())),)*
                _ => Err(Error::custom(format_args!("a vector of {dtype} makes no sense"))),
            }
        }

        /// What `V` would make of `bytes`, if it is serde's own visitor for a `Vec` of `dtype`.
        #[inline]
        pub(super) fn vector<'de, V: Visitor<'de>>(dtype: DType, bytes: &[u8]) -> Option<V::Value> {
            None$(.or_else(|| vector_of::<$number, V>(dtype, bytes)))*
                .or_else(|| vector_of::<usize, V>(dtype, bytes))
        }
    };
}

numbers!(
    u8 => Unsigned, u16 => Unsigned, u32 => Unsigned, u64 => Unsigned,
    i8 => Signed, i16 => Signed, i32 => Signed, i64 => Signed, f32 => F32, f64 => F64
);

/// Appends the memory of `numbers`.
///
/// # Panics
/// Unless they have a [dtype](dtype_of).
#[inline]
pub(super) fn append<I>(numbers: impl Iterator<Item = I>, out: &mut Vec<u8>) {
    fn sized<I, const N: usize>(numbers: impl Iterator<Item = I>, out: &mut Vec<u8>) {
        // SAFETY: `I` is a reference to a number of `N` bytes.
        out.extend(numbers.flat_map(|it| *unsafe { transmute_copy::<I, &[u8; N]>(&it) }));
    }
    match dtype_of::<I>().expect("they are numbers").size() {
        1 => sized::<I, 1>(numbers, out),
        2 => sized::<I, 2>(numbers, out),
        4 => sized::<I, 4>(numbers, out),
        _ => sized::<I, 8>(numbers, out),
    }
}

#[inline]
fn vector_of<'de, T, V>(dtype: DType, bytes: &[u8]) -> Option<V::Value>
where
    T: Element + Pod + Deserialize<'static>,
    V: Visitor<'de>,
{
    if typeid::of::<V::Value>() != TypeId::of::<Vec<T>>() || dtype != T::DTYPE {
        return None;
    }
    // Another visitor could make other numbers of these.
    let mut visitor = None;
    _ = Vec::<T>::deserialize(NoteVisitor(&mut visitor));
    (visitor == Some(typeid::of::<V>())).then(|| {
        let numbers = bytes.chunks_exact(size_of::<T>()).map(bytemuck::pod_read_unaligned::<T>);
        // SAFETY: the types are the same, and the original is not dropped.
        unsafe { transmute_copy::<Vec<T>, V::Value>(&ManuallyDrop::new(numbers.collect())) }
    })
}

/// Notes the type of the visitor that it is given, and fails.
struct NoteVisitor<'a>(&'a mut Option<TypeId>);

impl<'de> Deserializer<'de> for NoteVisitor<'_> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Error> {
        *self.0 = Some(typeid::of::<V>());
        Err(Error::custom(""))
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit
        unit_struct newtype_struct seq tuple tuple_struct map struct enum identifier ignored_any
    }
}
