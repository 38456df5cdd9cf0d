//! Candle's storage on a GPU.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use candle_core::backend::BackendStorage;
use candle_core::cuda::CudaStorageSlice as Slice;
use candle_core::{CudaDevice, CudaStorage, Layout};
use dist_core::backend::RawBuf;
use dist_core::{Buf, BufMut, Device, Group};
use dist_nccl::cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut};

use crate::dtype::{Format, new_storage, with_cells};
use crate::layout::Join;
use crate::memory::Mark;
use crate::{Error, Result};

/// A group's GPU, and the stream on which candle works.
#[derive(Clone)]
pub(crate) struct Gpu {
    device: CudaDevice,
    stream: Arc<CudaStream>,
}

pub(crate) fn len(storage: &CudaStorage) -> usize {
    with_cells!(Slice, &storage.slice, it => it.len())
}

impl Gpu {
    pub(crate) fn of(group: &Group, device: &CudaDevice) -> Result<Self> {
        let gpu = Self { device: device.clone(), stream: device.cuda_stream() };
        match (gpu.place(), group.options().device) {
            (ours, theirs) if ours == theirs => Ok(gpu),
            (ours, Device::Host) => Err(Error::invalid(format!(
                "the tensor is on {ours}, but the group has no GPU; select the backend `nccl`"
            ))),
            (ours, theirs) => {
                Err(Error::invalid(format!("the tensor is on {ours}, the group on {theirs}")))
            }
        }
    }

    fn place(&self) -> Device {
        Device::Cuda(self.stream.context().ordinal() as u32)
    }

    pub(crate) fn wait(&self, group: &Group) -> Result<()> {
        Ok(dist_nccl::wait(group, &self.stream)?)
    }

    pub(crate) fn allocate(&self, format: Format, cells: usize) -> Result<CudaStorage> {
        // A GPU without memory pools refuses to allocate nothing.
        let cells = cells.max(1);
        // SAFETY: any bits are a value of these types, and the host never refers to them.
        let slice = new_storage!(Slice, format.dtype, unsafe { self.device.alloc(cells) }?);
        Ok(CudaStorage { slice, device: self.device.clone() })
    }

    fn describe(&self, address: u64, format: Format, cells: Range<usize>) -> RawBuf {
        let first = address as usize + cells.start * format.cell_bytes();
        RawBuf::host(first as *mut u8, format.count(cells.len()), format.wire)
            .on(self.place(), self.stream.cu_stream().cast())
    }

    pub(crate) fn read<'a>(
        &'a self,
        storage: &'a CudaStorage,
        format: Format,
        cells: Range<usize>,
    ) -> (Buf<'a>, Mark<'a>) {
        assert!(cells.end <= len(storage));
        let (address, event) =
            with_cells!(Slice, &storage.slice, it => it.device_ptr(&self.stream));
        // SAFETY: the cells lie within the storage. Candle writes and frees that in the order of
        // this stream, and cudarc orders other streams after the event.
        let buffer = unsafe { Buf::from_raw(self.describe(address, format, cells)) };
        (buffer, Mark { _event: Some(event) })
    }

    pub(crate) fn write<'a>(
        &'a self,
        storage: &'a mut CudaStorage,
        format: Format,
        cells: usize,
    ) -> (BufMut<'a>, Mark<'a>) {
        assert!(cells <= len(storage));
        let (address, event) =
            with_cells!(Slice, &mut storage.slice, it => it.device_ptr_mut(&self.stream));
        // SAFETY: as in `read`, and the borrow is exclusive.
        let buffer = unsafe { BufMut::from_raw(self.describe(address, format, 0..cells)) };
        (buffer, Mark { _event: Some(event) })
    }

    pub(crate) fn copy(
        &self,
        format: Format,
        from: &CudaStorage,
        view: &Layout,
        to: &mut CudaStorage,
    ) -> Result<()> {
        self.by_width(format, from, to, |from, to| Ok(from.copy_strided_src(to, 0, view)?))
    }

    pub(crate) fn join(
        &self,
        format: Format,
        from: &CudaStorage,
        join: &Join,
        to: &mut CudaStorage,
    ) -> Result<()> {
        self.by_width(format, from, to, |from, to| join.apply(from, to))
    }

    /// Runs `copy` on the same memory under a dtype of the same width. Candle has no kernels that
    /// copy `i16`, `i32` or the small floats.
    fn by_width(
        &self,
        format: Format,
        from: &CudaStorage,
        to: &mut CudaStorage,
        copy: impl FnOnce(&CudaStorage, &mut CudaStorage) -> Result<()>,
    ) -> Result<()> {
        let (stream, from_len, to_len) = (&self.stream, len(from), len(to));
        let (from, _read) = with_cells!(Slice, &from.slice, it => it.device_ptr(stream));
        let (to, _written) = with_cells!(Slice, &mut to.slice, it => it.device_ptr_mut(stream));
        let alias = |address, cells| {
            // SAFETY: the address is that of so many cells of this width, which stay borrowed.
            // Any bits are a value, and an `Alias` frees nothing.
            let slice = unsafe {
                match format.cell_bytes() {
                    8 => Slice::I64(stream.upgrade_device_ptr(address, cells)),
                    4 => Slice::U32(stream.upgrade_device_ptr(address, cells)),
                    2 => Slice::F16(stream.upgrade_device_ptr(address, cells)),
                    _ => Slice::U8(stream.upgrade_device_ptr(address, cells)),
                }
            };
            Alias(Some(CudaStorage { slice, device: self.device.clone() }))
        };
        let (from, mut to) = (alias(from, from_len), alias(to, to_len));
        from.0.as_ref().zip(to.0.as_mut()).map_or(Ok(()), |(from, to)| copy(from, to))
    }
}

/// Storage whose memory is another's. It is `None` only while it is dropped.
struct Alias(Option<CudaStorage>);

impl Drop for Alias {
    fn drop(&mut self) {
        if let Some(storage) = self.0.take() {
            with_cells!(Slice, storage.slice, it => it.leak());
        }
    }
}
