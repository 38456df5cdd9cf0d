//! Borrowed buffers, on any device.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::fmt;
use std::marker::PhantomData;

use crate::{DType, Element, Error, ErrorKind, Result};

/// Where memory lives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Device {
    /// Ordinary memory.
    #[default]
    Host,
    /// The CUDA device with this ordinal.
    Cuda(u32),
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host => f.write_str("cpu"),
            Self::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
        }
    }
}

/// A buffer as backends see it: a description that borrows nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RawBuf {
    /// The first element, aligned for `dtype`.
    pub ptr: *mut u8,
    /// The number of elements.
    pub count: usize,
    /// The type of the elements.
    pub dtype: DType,
    /// Where the memory lives.
    pub device: Device,
    /// For device memory, the stream that orders the call; null is the default stream.
    pub stream: *mut c_void,
}

// SAFETY: plain data; every use of the pointers is unsafe and makes its own argument.
unsafe impl Send for RawBuf {}
// SAFETY: as for `Send`.
unsafe impl Sync for RawBuf {}

impl RawBuf {
    /// Describes host memory.
    #[inline]
    pub const fn host(ptr: *mut u8, count: usize, dtype: DType) -> Self {
        Self { ptr, count, dtype, device: Device::Host, stream: std::ptr::null_mut() }
    }

    /// Describes memory on `device`, used in the order of `stream`.
    #[must_use]
    pub const fn on(self, device: Device, stream: *mut c_void) -> Self {
        Self { device, stream, ..self }
    }

    /// The length in bytes.
    #[inline]
    pub const fn bytes(&self) -> usize {
        self.count * self.dtype.size()
    }

    /// Describes `count` elements from element `start` on.
    #[inline]
    #[must_use]
    pub const fn part(self, start: usize, count: usize) -> Self {
        Self { ptr: self.ptr.wrapping_add(start * self.dtype.size()), count, ..self }
    }

    #[inline]
    fn from_bytes(bytes: &[u8], dtype: DType) -> Result<Self> {
        let (len, size) = (bytes.len(), dtype.size());
        // An empty slice of bytes has no reason to be aligned.
        let ptr = if len == 0 { std::ptr::without_provenance(size) } else { bytes.as_ptr() };
        // Another rank may receive these into real bools.
        if (len | ptr.addr()) & (size - 1) != 0 || dtype == DType::Bool && !are_bools(bytes) {
            return Err(misfit(ptr, len, dtype));
        }
        Ok(Self::host(ptr.cast_mut(), len >> size.trailing_zeros(), dtype))
    }
}

fn are_bools(bytes: &[u8]) -> bool {
    bytes.iter().fold(0, |all, byte| all | byte) <= 1
}

#[cold]
fn misfit(ptr: *const u8, len: usize, dtype: DType) -> Error {
    let size = dtype.size();
    let problem = if dtype == DType::Bool {
        "a buffer of bool must hold only zeros and ones, even before it is written".into()
    } else if len.is_multiple_of(size) {
        format!("a buffer of {dtype} must start at a multiple of {size} bytes, not at {ptr:p}")
    } else {
        format!("{len} bytes are not a whole number of {dtype} elements")
    };
    Error::new(ErrorKind::InvalidArgument, problem)
}

/// Stands for the element type of a buffer whose [`DType`] is known only at run time.
#[derive(Clone, Copy, Debug)]
pub enum Untyped {}

/// A buffer that a call reads. Slices, arrays and vectors of any [`Element`] convert to it.
///
/// A call's input and output have one `T`, so the compiler infers one from the other:
///
/// ```
/// let mut all = vec![0; 1];
/// dist_core::Group::solo()?.all_gather(&[7_u64], &mut all)?;
/// assert_eq!(all[0].to_ne_bytes(), 7_u64.to_ne_bytes());
/// # Ok::<(), dist_core::Error>(())
/// ```
///
/// ```compile_fail,E0277
/// dist_core::Group::solo()?.all_gather(&[7_u64], &mut [0.0_f32])?;
/// # Ok::<(), dist_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Buf<'a, T = Untyped>(pub(crate) RawBuf, PhantomData<&'a [T]>);

/// A buffer that a call writes. Slices, arrays and vectors of any [`Element`] convert to it.
#[derive(Debug)]
pub struct BufMut<'a, T = Untyped>(pub(crate) RawBuf, PhantomData<&'a mut [T]>);

impl<'a, T> Buf<'a, T> {
    /// The same buffer, whose dtype calls now compare at run time.
    #[inline]
    pub fn untyped(self) -> Buf<'a> {
        Buf(self.0, PhantomData)
    }

    /// What it borrows.
    #[doc(hidden)]
    pub fn raw(&self) -> RawBuf {
        self.0
    }
}

impl<'a, T> BufMut<'a, T> {
    /// The same buffer, whose dtype calls now compare at run time.
    #[inline]
    pub fn untyped(self) -> BufMut<'a> {
        BufMut(self.0, PhantomData)
    }

    /// What it borrows.
    #[doc(hidden)]
    pub fn raw(&self) -> RawBuf {
        self.0
    }
}

impl<'a> Buf<'a> {
    /// Views `bytes` as elements of a dtype chosen at run time.
    #[inline]
    pub fn from_bytes(bytes: &'a [u8], dtype: DType) -> Result<Self> {
        Ok(Self(RawBuf::from_bytes(bytes, dtype)?, PhantomData))
    }

    /// Wraps memory that Rust does not track, such as a GPU's.
    ///
    /// # Safety
    /// `raw` must describe aligned, readable memory that nobody writes during `'a`. For device
    /// memory that must hold until its stream has passed the call, and the stream must be valid.
    /// Bools must be 0 or 1.
    pub unsafe fn from_raw(raw: RawBuf) -> Self {
        Self(raw, PhantomData)
    }
}

impl<'a> BufMut<'a> {
    /// Views `bytes` as elements of a dtype chosen at run time.
    #[inline]
    pub fn from_bytes(bytes: &'a mut [u8], dtype: DType) -> Result<Self> {
        let raw = RawBuf::from_bytes(bytes, dtype)?;
        // Only a pointer from the exclusive borrow may write.
        Ok(Self(RawBuf { ptr: bytes.as_mut_ptr().with_addr(raw.ptr.addr()), ..raw }, PhantomData))
    }

    /// Wraps memory that Rust does not track, such as a GPU's.
    ///
    /// # Safety
    /// `raw` must describe aligned, writable memory that nobody else uses during `'a`. For device
    /// memory that must hold until its stream has passed the call, and the stream must be valid.
    /// Bools must be 0 or 1.
    pub unsafe fn from_raw(raw: RawBuf) -> Self {
        Self(raw, PhantomData)
    }
}

impl<'a, T: Element> From<&'a [T]> for Buf<'a, T> {
    #[inline]
    fn from(slice: &'a [T]) -> Self {
        Self(RawBuf::host(slice.as_ptr().cast_mut().cast(), slice.len(), T::DTYPE), PhantomData)
    }
}

impl<'a, T: Element> From<&'a mut [T]> for BufMut<'a, T> {
    #[inline]
    fn from(slice: &'a mut [T]) -> Self {
        Self(RawBuf::host(slice.as_mut_ptr().cast(), slice.len(), T::DTYPE), PhantomData)
    }
}

/// Lets `&container` and `&mut container` stand for the container's slice.
macro_rules! convert_as_slice {
    ($([$($generics:tt)*] $container:ty),*) => {$(
        impl<'a, $($generics)*> From<&'a $container> for Buf<'a, T> {
            #[inline]
            fn from(container: &'a $container) -> Self {
                Self::from(&container[..])
            }
        }

        impl<'a, $($generics)*> From<&'a mut $container> for BufMut<'a, T> {
            #[inline]
            fn from(container: &'a mut $container) -> Self {
                Self::from(&mut container[..])
            }
        }
    )*};
}

convert_as_slice!(
    [T: Element] Vec<T>,
    [T: Element, const N: usize] [T; N],
    [T: Element] crate::SharedBuffer<T>
);
