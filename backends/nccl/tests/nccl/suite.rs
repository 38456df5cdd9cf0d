//! The conformance suite on CUDA memory. `gpu-check` includes this file too.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use dist_core::backend::RawBuf;
use dist_core::{Buf, BufMut, DType, Device, Error, ErrorKind, Group, Result};
use dist_nccl::cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtr, DriverError};
use dist_test::conformance::{Buffer, Promise, Suite, Summary};

pub(crate) fn cuda<T>(result: Result<T, DriverError>) -> Result<T> {
    result.map_err(|cause| Error::new(ErrorKind::Backend, cause.to_string()))
}

/// A new stream on the group's GPU.
pub(crate) fn stream_for(group: &Group) -> Result<Arc<CudaStream>> {
    let Device::Cuda(ordinal) = group.options().device else { panic!("{group:?} has no GPU") };
    cuda(CudaContext::new(ordinal as usize).and_then(|context| context.new_stream()))
}

/// The suite, less what docs/nccl.md says that the backend does not promise.
pub(crate) fn promised(deterministic: bool) -> Suite {
    let always = [
        Promise::BitwiseReductions,
        Promise::IntegerAverages,
        Promise::ShortIntegerReductions,
        Promise::Tags,
        Promise::IndependentProgress,
    ];
    let by_nccl = [Promise::HalvesInF32, Promise::NanInMinMax, Promise::SignedZerosInMinMax];
    let waived = always.into_iter().chain(by_nccl.into_iter().filter(|_| !deterministic));
    waived.fold(Suite::new(), Suite::waive)
}

pub(crate) fn run(suite: &Suite, group: &Group) -> Result<Summary> {
    let stream = stream_for(group)?;
    suite.run_on(group, |bytes| Ok(OnGpu(cuda(stream.clone_htod(bytes))?)))
}

struct OnGpu(CudaSlice<u8>);

impl OnGpu {
    fn describe(&self, bytes: Range<usize>, dtype: DType) -> RawBuf {
        let stream = self.0.stream();
        let start = self.0.device_ptr(stream).0 as usize + bytes.start;
        RawBuf::host(start as *mut u8, bytes.len() / dtype.size(), dtype)
            .on(Device::Cuda(self.0.ordinal() as u32), stream.cu_stream().cast())
    }
}

impl Buffer for OnGpu {
    fn view(&self, bytes: Range<usize>, dtype: DType) -> Buf<'_> {
        // SAFETY: the range is in bounds, and every use of the slice is on its own stream.
        unsafe { Buf::from_raw(self.describe(bytes, dtype)) }
    }

    fn view_mut(&mut self, bytes: Range<usize>, dtype: DType) -> BufMut<'_> {
        // SAFETY: as in `view`.
        unsafe { BufMut::from_raw(self.describe(bytes, dtype)) }
    }

    fn download(&self) -> Result<Vec<u8>> {
        let bytes = cuda(self.0.stream().clone_dtoh(&self.0))?;
        cuda(self.0.stream().synchronize()).map(|()| bytes)
    }
}
