//! cudarc's slices and streams, as a group takes them.
#![allow(unsafe_code)]

use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, SyncOnDrop, sys};
use dist_core::backend::RawBuf;
use dist_core::{Buf, BufMut, Device, Element, Error, ErrorKind, Group, Result};

use crate::cuda;
use crate::poll::poll;

/// Device memory that calls may read; `&Input` converts to a [`Buf`]. See [`input`].
#[derive(Debug)]
pub struct Input<'a> {
    raw: RawBuf,
    _marks_the_read: SyncOnDrop<'a>,
}

/// Device memory that calls may write; `&mut Output` converts to a [`BufMut`]. See [`output`].
#[derive(Debug)]
pub struct Output<'a> {
    raw: RawBuf,
    _marks_the_write: SyncOnDrop<'a>,
}

/// Lends a `CudaSlice` or a view of one to calls that read it on `stream`.
///
/// cudarc orders the slice's uses on other streams around those calls, as it does for a kernel.
pub fn input<'a, T: Element>(
    slice: &'a impl DevicePtr<T>,
    stream: &'a CudaStream,
) -> Result<Input<'a>> {
    let mut raw = describe(slice, stream)?;
    let (address, mark) = slice.device_ptr(stream);
    raw.ptr = address as *mut u8;
    Ok(Input { raw, _marks_the_read: mark })
}

/// Lends a `CudaSlice` or a view of one to calls that write it, and perhaps read it, on `stream`.
///
/// cudarc orders the slice's uses on other streams around those calls, as it does for a kernel.
pub fn output<'a, T: Element>(
    slice: &'a mut impl DevicePtrMut<T>,
    stream: &'a CudaStream,
) -> Result<Output<'a>> {
    let mut raw = describe(slice, stream)?;
    let (address, mark) = slice.device_ptr_mut(stream);
    raw.ptr = address as *mut u8;
    Ok(Output { raw, _marks_the_write: mark })
}

fn describe<T: Element>(slice: &impl DeviceSlice<T>, stream: &CudaStream) -> Result<RawBuf> {
    let (ordinal, other) = (slice.stream().context().ordinal(), stream.context().ordinal());
    if ordinal != other {
        let message = format!("the slice is on cuda:{ordinal}, but the stream is on cuda:{other}");
        return Err(Error::new(ErrorKind::InvalidArgument, message));
    }
    let raw = RawBuf::host(std::ptr::null_mut(), slice.len(), T::DTYPE);
    Ok(raw.on(Device::Cuda(ordinal as u32), stream.cu_stream().cast()))
}

impl<'a> From<&'a Input<'_>> for Buf<'a> {
    fn from(input: &'a Input<'_>) -> Self {
        // SAFETY: the slice and the stream are borrowed, and cudarc orders later writes and the
        // slice's release after the mark that `Input` leaves in the stream.
        unsafe { Self::from_raw(input.raw) }
    }
}

impl<'a> From<&'a mut Output<'_>> for BufMut<'a> {
    fn from(output: &'a mut Output<'_>) -> Self {
        // SAFETY: as for `Input`, and the borrow is exclusive.
        unsafe { Self::from_raw(output.raw) }
    }
}

/// Waits until `stream` is done, and fails if `group` has failed or its ranks' calls differ.
///
/// A failure ends NCCL's kernels early, so a stream that is done does not prove that its results
/// are right. Use this in place of `stream.synchronize()`, or call
/// [`Group::confirm_device_calls`] after that.
/// If the group's timeout passes first, the group is aborted: this is the only deadline that a
/// replayed graph has.
pub fn wait(group: &Group, stream: &CudaStream) -> Result<()> {
    stream.context().bind_to_thread().map_err(|cause| cuda::failed("select the GPU", cause))?;
    let ended = poll(group.timeout(), || {
        // SAFETY: the stream is borrowed.
        let done = cuda::is_done(unsafe { sys::cuStreamQuery(stream.cu_stream()) }.result());
        match (done, group.failure()) {
            (_, Some(failure)) | (Err(failure), _) => Some(Err(failure)),
            (Ok(done), None) => done.then(|| group.confirm_device_calls()),
        }
    });
    ended.unwrap_or_else(|| {
        // The watchdog's error names the call, and for the same deadline it comes a little later.
        poll(crate::watchdog::LAG, || group.failure()).map_or(Ok(()), Err)?;
        let reason = format!("its stream did not finish within {:?}", group.timeout());
        group.abort(&reason);
        let message = format!("rank {} gave up: {reason}", group.global_rank());
        Err(Error::new(ErrorKind::Timeout, message).with_group(group.name()))
    })
}
