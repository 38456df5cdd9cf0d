//! Reading a tensor through DLPack's C exchange API, which takes no call into Python.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};

use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyString};
use pyo3::{ffi, intern};

use crate::array::{Number, View};

const CPU: i32 = 1;
/// Pinned by CUDA or ROCm, and still ordinary memory.
const PINNED: [i32; 2] = [3, 11];

const LARGEST_OFFSET: usize = 1 << 40;

/// `DLTensor`
#[repr(C)]
struct Tensor {
    data: *mut u8,
    device: [i32; 2],
    dimensions: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// The start of `DLPackExchangeAPI`, which is the same in all of major version 1.
#[repr(C)]
struct Api {
    version: [u32; 2],
    unused: [*const c_void; 4],
    describe: Option<unsafe extern "C" fn(*mut ffi::PyObject, *mut Tensor) -> c_int>,
}

/// `None` if the object's type lacks the API.
pub(crate) fn view(object: &Bound<'_, PyAny>) -> PyResult<Option<View>> {
    let py = object.py();
    let Some(api) = object.get_type().getattr_opt(intern!(py, "__dlpack_c_exchange_api__"))? else {
        return Ok(None);
    };
    let api = api.cast::<PyCapsule>()?.pointer_checked(Some(c"dlpack_exchange_api"))?.cast::<Api>();
    // SAFETY: a capsule of that name points to a table that lives for ever, and starts with its version.
    let describe =
        unsafe { if api.cast::<u32>().read() == 1 { api.as_ref().describe } else { None } };
    let Some(describe) = describe else { return Ok(None) };
    // SAFETY: all zeros is a valid `Tensor`, and the function fills it in for an object of its type.
    // Shape and strides have `dimensions` entries, and stay valid until Python runs again.
    let (tensor, shape, strides) = unsafe {
        let mut tensor: Tensor = std::mem::zeroed();
        if describe(object.as_ptr(), &mut tensor) != 0 {
            return Err(PyErr::fetch(py));
        }
        let list = |first: *const i64| match first.is_null() {
            true => &[][..],
            false => std::slice::from_raw_parts(first, tensor.dimensions as usize),
        };
        let (shape, strides) = (list(tensor.shape), list(tensor.strides));
        (tensor, shape, strides)
    };
    if tensor.device[0] != CPU && !PINNED.contains(&tensor.device[0]) {
        return Err(PyBufferError::new_err("it is not in host memory; move it with .cpu()"));
    }
    let mut expected = 1;
    let is_dense = |(&size, &stride): (&i64, &i64)| {
        let is_dense = stride == expected || size == 1;
        expected *= size;
        is_dense
    };
    let is_contiguous = shape.iter().zip(strides).rev().all(is_dense);
    let number = match (tensor.code, tensor.lanes) {
        (0, 1) => Number::Signed,
        (1, 1) => Number::Unsigned,
        (2, 1) => Number::Float,
        (4, 1) => Number::BrainFloat,
        (5, 1) => Number::Complex,
        (6, 1) => Number::Bool,
        (10, 1) => Number::F8E4M3,
        (12, 1) => Number::F8E5M2,
        _ => Number::Other,
    };
    let width = (usize::from(tensor.bits) * usize::from(tensor.lanes)).div_ceil(8);
    let view = View {
        start: tensor.data.wrapping_add(tensor.byte_offset as usize),
        bytes: shape.iter().product::<i64>() as usize * width,
        number,
        width,
        is_contiguous,
        is_writable: true,
    };
    // In a view of a storage that has been freed, as FSDP's are, that address is only an offset.
    if view.start.addr() < LARGEST_OFFSET
        && view.bytes > 0
        && let Some(storage) = object.getattr_opt(intern!(py, "untyped_storage"))?
        && !storage.call0()?.call_method0(intern!(py, "nbytes"))?.is_truthy()?
    {
        return Err(PyBufferError::new_err("its storage has been freed"));
    }
    // PyTorch conjugates lazily. The imaginary part of that is negated lazily, and has gaps unless
    // it is one number.
    let flag = if number == Number::Complex { "is_conj" } else { "is_neg" };
    if (number == Number::Complex || number == Number::Float && view.bytes == width)
        && let Some(is_set) = object.getattr_opt(PyString::intern(py, flag))?
        && is_set.call0()?.is_truthy()?
    {
        return Err(PyBufferError::new_err("call .resolve_conj().resolve_neg() on it first"));
    }
    Ok(Some(view))
}
