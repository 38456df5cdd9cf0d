//! Reads parts of tensors from a checkpoint, so that a rank never holds more than its shard.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use candle_core::safetensors::SliceSafetensors;
use candle_core::{DType, Device, Tensor};

pub(crate) struct Weights<'a> {
    file: SliceSafetensors<'a>,
    prefix: &'static str,
    device: Device,
    /// The size of all that has been read.
    pub(crate) loaded_bytes: usize,
}

impl<'a> Weights<'a> {
    pub(crate) fn new(checkpoint: &'a [u8], device: &Device) -> Result<Self> {
        let file = SliceSafetensors::new(checkpoint)?;
        let prefix = if file.get("wte.weight").is_ok() { "" } else { "transformer." };
        Ok(Self { file, prefix, device: device.clone(), loaded_bytes: 0 })
    }

    pub(crate) fn whole(&mut self, name: &str, shape: &[usize]) -> Result<Tensor> {
        self.rows(name, shape, 0..shape[0])
    }

    pub(crate) fn rows(
        &mut self,
        name: &str,
        shape: &[usize],
        rows: Range<usize>,
    ) -> Result<Tensor> {
        self.slices(name, shape, 0, &[rows])
    }

    /// These `ranges` along `axis` of the tensor `name`, joined, as `f32`. The stored tensor
    /// must have this `shape`.
    pub(crate) fn slices(
        &mut self,
        name: &str,
        shape: &[usize],
        axis: usize,
        ranges: &[Range<usize>],
    ) -> Result<Tensor> {
        let stored = self.file.get(&format!("{}{name}", self.prefix))?;
        ensure!(
            stored.shape() == shape,
            "{name} has shape {:?}, but config.json implies {shape:?}",
            stored.shape()
        );
        let dtype = DType::try_from(stored.dtype()).with_context(|| format!("in {name}"))?;
        let stride = shape[axis + 1..].iter().product::<usize>() * dtype.size_in_bytes();
        let mut bytes = Vec::new();
        for outer in stored.data().chunks_exact(shape[axis] * stride) {
            for range in ranges {
                bytes.extend_from_slice(&outer[range.start * stride..range.end * stride]);
            }
        }
        self.loaded_bytes += bytes.len();
        let mut shape = shape.to_vec();
        shape[axis] = ranges.iter().map(Range::len).sum();
        let stored = Tensor::from_raw_buffer(&bytes, dtype, &shape, &Device::Cpu)?;
        Ok(stored.to_dtype(DType::F32)?.to_device(&self.device)?)
    }
}
