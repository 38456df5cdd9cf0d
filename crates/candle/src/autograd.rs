//! Makes a call's result a tensor, at which a backward pass fails.
//!
//! A result with no history would make `backward` return without the gradients behind it. And a
//! call's gradient depends on whether each rank has a loss of its own, which we cannot know.

use std::sync::Mutex;

use candle_core::op::BackpropOp;
use candle_core::{CpuStorage, CudaStorage, CustomOp1, Layout, Shape, Storage, Tensor, bail};
use dist_core::fork::lock;

use crate::Result;
use crate::memory::Output;

/// The result of `call`, which depends on `input`.
pub(crate) fn result(
    call: &'static str,
    input: Option<&Tensor>,
    output: Output,
    dims: &[usize],
) -> Result<Tensor> {
    let (storage, shape) = (output.storage, Shape::from(dims));
    Ok(match input.filter(|input| input.track_op()) {
        None => Tensor::from_storage(storage, shape, BackpropOp::none(), false),
        Some(input) => input.apply_op1(Made { call, storage: Mutex::new(Some(storage)), shape })?,
    })
}

/// An op that hands over a finished result, since only an op can enter candle's graph.
struct Made {
    call: &'static str,
    storage: Mutex<Option<Storage>>,
    shape: Shape,
}

impl CustomOp1 for Made {
    fn name(&self) -> &'static str {
        self.call
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> candle_core::Result<(CpuStorage, Shape)> {
        match lock(&self.storage).take() {
            Some(Storage::Cpu(storage)) => Ok((storage, self.shape.clone())),
            _ => bail!("{} has no result on the CPU", self.call),
        }
    }

    fn cuda_fwd(&self, _: &CudaStorage, _: &Layout) -> candle_core::Result<(CudaStorage, Shape)> {
        match lock(&self.storage).take() {
            Some(Storage::Cuda(storage)) => Ok((storage, self.shape.clone())),
            _ => bail!("{} has no result on a GPU", self.call),
        }
    }

    fn bwd(&self, _: &Tensor, _: &Tensor, _: &Tensor) -> candle_core::Result<Option<Tensor>> {
        bail!(
            "no gradient flows through dist_candle::{}; detach its input, or call it from a \
             CustomOp1 whose bwd gives the gradient",
            self.call
        )
    }
}
