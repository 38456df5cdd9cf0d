//! Candle's CPU tensors in `dist` calls, with no copy.

use candle_core::{
    CpuStorage, DType, Device, Error, InplaceOp1, Layout, Result, Shape, Storage, Tensor, bail,
};
use dist_runtime::{Buf, BufMut, Group, ReduceOp};

/// Evaluates `$body` with `$elements` bound to the vector in `$storage`, whatever its type.
macro_rules! with_elements {
    ($storage:expr, $elements:ident => $body:expr) => {
        match $storage {
            CpuStorage::F32($elements) => $body,
            CpuStorage::F64($elements) => $body,
            CpuStorage::F16($elements) => $body,
            CpuStorage::BF16($elements) => $body,
            CpuStorage::U8($elements) => $body,
            CpuStorage::U32($elements) => $body,
            CpuStorage::I32($elements) => $body,
            CpuStorage::I64($elements) => $body,
            _ => bail!("dist has no such dtype; convert the tensor first"),
        }
    };
}

/// Lends the elements of `tensor`, in row-major order, to a call that reads them.
pub fn read(tensor: &Tensor, call: impl FnOnce(Buf<'_>) -> Result<()>) -> Result<()> {
    let tensor = tensor.contiguous()?;
    let (storage, layout) = tensor.storage_and_layout();
    let Storage::Cpu(storage) = &*storage else { bail!("the tensor must be on the CPU") };
    let (start, len) = (layout.start_offset(), tensor.elem_count());
    call(with_elements!(storage, all => Buf::from(&all[start..][..len]).untyped()))
}

/// Lends the elements of a contiguous `tensor` to a call that writes them. Views of the same
/// storage see the change.
pub fn write(tensor: &Tensor, call: impl Fn(BufMut<'_>) -> dist_runtime::Result<()>) -> Result<()> {
    struct Lend<F>(F);

    impl<F: Fn(BufMut<'_>) -> dist_runtime::Result<()>> InplaceOp1 for Lend<F> {
        fn name(&self) -> &'static str {
            "dist"
        }

        fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> Result<()> {
            let Some((start, end)) = layout.contiguous_offsets() else {
                bail!("a tensor that a call writes must be contiguous")
            };
            let buffer =
                with_elements!(storage, all => BufMut::from(&mut all[start..end]).untyped());
            self.0(buffer).map_err(Error::wrap)
        }
    }

    tensor.inplace_op1(&Lend(call))
}

/// Replaces `tensor` with the sum of every rank's.
pub fn all_reduce(group: &Group, tensor: &Tensor) -> Result<()> {
    write(tensor, |buffer| group.all_reduce(buffer, ReduceOp::Sum))
}

/// Joins the ranks' tensors into one vector. Rank `r` gives `counts[r]` elements.
pub fn all_gather(group: &Group, part: &Tensor, counts: &[usize]) -> Result<Tensor> {
    let whole = Tensor::zeros(counts.iter().sum::<usize>(), part.dtype(), &Device::Cpu)?;
    read(part, |part| write(&whole, |whole| group.all_gather_uneven(part, whole, counts)))?;
    Ok(whole)
}

/// Sends `tensor` to rank `to`.
pub fn send(group: &Group, tensor: &Tensor, to: usize) -> Result<()> {
    read(tensor, |buffer| group.send(buffer, to, 0).map_err(Error::wrap))
}

/// Receives a tensor from rank `from`.
pub fn recv(group: &Group, shape: impl Into<Shape>, dtype: DType, from: usize) -> Result<Tensor> {
    let tensor = Tensor::zeros(shape, dtype, &Device::Cpu)?;
    write(&tensor, |buffer| group.recv(buffer, from, 0))?;
    Ok(tensor)
}
