//! The memory of a NumPy array, a tensor or any other buffer, with no copy.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char};

use dist_runtime::backend::RawBuf;
use dist_runtime::{Buf, BufMut, DType, Error, Result};
use pyo3::prelude::*;
use pyo3::types::PyMemoryView;
use pyo3::{ffi, intern};

use crate::{dlpack, invalid};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Number {
    Signed,
    Unsigned,
    Float,
    BrainFloat,
    Complex,
    Bool,
    F8E4M3,
    F8E5M2,
    /// It can be moved as bytes.
    Other,
    /// Pointers, or another byte order.
    Unfit,
}

/// What an object says of its memory.
pub(crate) struct View {
    pub(crate) start: *mut u8,
    pub(crate) bytes: usize,
    pub(crate) number: Number,
    /// Of one element, in bytes.
    pub(crate) width: usize,
    pub(crate) is_contiguous: bool,
    pub(crate) is_writable: bool,
}

impl View {
    /// The result is valid while `memory` lives.
    fn of(memory: &Bound<'_, PyMemoryView>) -> PyResult<Self> {
        // SAFETY: the call fills in the buffer, with a format as asked. It is released at the end.
        unsafe {
            let mut buffer = ffi::Py_buffer::new();
            if ffi::PyObject_GetBuffer(memory.as_ptr(), &mut buffer, ffi::PyBUF_FULL_RO) != 0 {
                return Err(PyErr::fetch(memory.py()));
            }
            let view = Self {
                start: buffer.buf.cast(),
                bytes: buffer.len as usize,
                number: number_of(CStr::from_ptr(buffer.format).to_bytes()),
                width: buffer.itemsize as usize,
                is_contiguous: ffi::PyBuffer_IsContiguous(&buffer, b'C' as c_char) != 0,
                is_writable: buffer.readonly == 0,
            };
            ffi::PyBuffer_Release(&mut buffer);
            Ok(view)
        }
    }

    /// A complex number is two floats.
    fn dtype(&self) -> DType {
        match (self.number, self.width) {
            (Number::Signed, 1) => DType::I8,
            (Number::Signed, 2) => DType::I16,
            (Number::Signed, 4) => DType::I32,
            (Number::Signed, 8) => DType::I64,
            (Number::Unsigned, 1) => DType::U8,
            (Number::Unsigned, 2) => DType::U16,
            (Number::Unsigned, 4) => DType::U32,
            (Number::Unsigned, 8) => DType::U64,
            (Number::Float, 2) | (Number::Complex, 4) => DType::F16,
            (Number::Float, 4) | (Number::Complex, 8) => DType::F32,
            (Number::Float, 8) | (Number::Complex, 16) => DType::F64,
            (Number::BrainFloat, 2) => DType::BF16,
            (Number::Bool, 1) => DType::Bool,
            (Number::F8E4M3, 1) => DType::F8E4M3,
            (Number::F8E5M2, 1) => DType::F8E5M2,
            _ => DType::Bytes,
        }
    }
}

/// From a format of the `struct` module.
fn number_of(format: &[u8]) -> Number {
    let native = if cfg!(target_endian = "little") { b'<' } else { b'>' };
    let code = match format {
        [order, code @ ..] if [b'@', b'=', native].contains(order) => code,
        code => code,
    };
    match code {
        [b'b' | b'h' | b'i' | b'l' | b'q' | b'n'] => Number::Signed,
        [b'B' | b'H' | b'I' | b'L' | b'Q' | b'N'] => Number::Unsigned,
        [b'e' | b'f' | b'd'] => Number::Float,
        [b'Z', b'f' | b'd'] => Number::Complex,
        [b'?'] => Number::Bool,
        _ => Number::Unfit,
    }
}

/// Keeps the memory alive.
enum Owner {
    Object(Py<PyAny>),
    Copy(#[expect(dead_code)] Vec<u64>),
    None,
}

/// Contiguous, aligned memory that a call may use.
pub(crate) struct Array {
    raw: RawBuf,
    /// How many elements of `raw` make one of the user's.
    pub(crate) parts: usize,
    owner: Owner,
}

impl Array {
    /// One that the call reads.
    pub(crate) fn source(object: &Bound<'_, PyAny>, name: &str) -> Result<Self> {
        Self::new(object, name, false)?.checked()
    }

    /// One that the call writes.
    pub(crate) fn target(object: &Bound<'_, PyAny>, name: &str) -> Result<Self> {
        Self::new(object, name, true)
    }

    fn new(object: &Bound<'_, PyAny>, name: &str, is_written: bool) -> Result<Self> {
        let unfit = |why: &str| invalid(format!("cannot use the {name}: {why}"));
        let look = || {
            // SAFETY: it is a live object.
            let has_buffer = unsafe { ffi::PyObject_CheckBuffer(object.as_ptr()) } != 0;
            if let Some(view) = (!has_buffer).then(|| dlpack::view(object)).transpose()?.flatten() {
                return Ok((view, object.clone()));
            }
            // It keeps the object from being resized, too.
            let memory = PyMemoryView::from(object)?;
            PyResult::Ok((View::of(&memory)?, memory.into_any()))
        };
        let (view, owner) = look().map_err(|why| {
            unfit(&format!("{}; give a NumPy array or a CPU tensor", why.value(object.py())))
        })?;
        let dtype = view.dtype();
        let problem = match view {
            View { number: Number::Unfit, .. } => {
                "its elements are no numbers in this host's byte order"
            }
            View { bytes: 0, .. } => return Ok(Self::empty(dtype, view.width / dtype.size())),
            View { is_contiguous: false, .. } => {
                "it is not contiguous in row-major order; copy it first"
            }
            View { is_writable: false, .. } if is_written => "it is read-only",
            _ if view.start.is_null() => "it has no memory of its own; give its local tensor",
            _ if !view.start.addr().is_multiple_of(dtype.size()) => {
                "it is not aligned; copy it first"
            }
            _ => {
                let raw = RawBuf::host(view.start, view.bytes / dtype.size(), dtype);
                let (parts, owner) = (view.width / dtype.size(), Owner::Object(owner.unbind()));
                return Ok(Self { raw, parts, owner });
            }
        };
        Err(unfit(problem))
    }

    pub(crate) fn empty(dtype: DType, parts: usize) -> Self {
        let raw = RawBuf::host(std::ptr::dangling_mut::<u64>().cast(), 0, dtype);
        Self { raw, parts, owner: Owner::None }
    }

    /// For a call that outlasts its caller, who may give a tensor other memory meanwhile.
    pub(crate) fn hold_storage(&mut self, py: Python<'_>) {
        if let Owner::Object(object) = &mut self.owner
            && !object.bind(py).is_instance_of::<PyMemoryView>()
            && let Ok(storage) = object.call_method0(py, intern!(py, "untyped_storage"))
        {
            *object = storage;
        }
    }

    pub(crate) fn dtype(&self) -> DType {
        self.raw.dtype
    }

    fn bytes(&self) -> &[u8] {
        // SAFETY: the owner keeps this memory alive.
        unsafe { std::slice::from_raw_parts(self.raw.ptr, self.raw.bytes()) }
    }

    /// For one that is read. A Rust rank may receive it into real bools.
    pub(crate) fn checked(self) -> Result<Self, Error> {
        Buf::from_bytes(self.bytes(), self.dtype())?;
        Ok(self)
    }

    /// Whether this is exactly part `index` of `count` equal parts of `whole`.
    pub(crate) fn is_part_of(&self, whole: &Self, index: usize, count: usize) -> bool {
        let size = whole.raw.count / count;
        size * count == whole.raw.count && self.raw == whole.raw.part(index * size, size)
    }

    /// This, or a copy if it shares memory with `other`.
    pub(crate) fn apart_from(self, other: &Self) -> Self {
        let (mine, theirs) = (self.bytes().as_ptr_range(), other.bytes().as_ptr_range());
        if mine.start.max(theirs.start) >= mine.end.min(theirs.end) {
            return self;
        }
        let mut copy = vec![0_u64; self.raw.bytes().div_ceil(8)];
        let raw = RawBuf::host(copy.as_mut_ptr().cast(), self.raw.count, self.dtype());
        // SAFETY: the copy is new, and at least as long.
        unsafe { raw.ptr.copy_from_nonoverlapping(self.raw.ptr, raw.bytes()) };
        Self { raw, parts: self.parts, owner: Owner::Copy(copy) }
    }

    pub(crate) fn read(&self) -> Buf<'_> {
        // SAFETY: it is aligned and alive, and its bools were checked. As with any extension,
        // Python code must leave it alone until the call has ended.
        unsafe { Buf::from_raw(self.raw) }
    }

    /// For a [`target`](Self::target).
    pub(crate) fn write(&mut self) -> BufMut<'_> {
        // SAFETY: as above. It is writable, and the call's input lies apart from it.
        unsafe { BufMut::from_raw(self.raw) }
    }
}
