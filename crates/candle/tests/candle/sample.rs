//! Tensors of every dtype and layout, and what they should hold.
//!
//! Candle cannot compute with some dtypes, so the reference works on `u32` *labels*, with candle's
//! own operations in one process. Each label stands for one bit pattern of each dtype.

use candle_core::{CpuStorage, DType, Device, Result, Storage, Tensor};
use dist_runtime::Group;

pub(crate) const REDUCIBLE: [DType; 8] = {
    use DType::*;
    [F32, F64, F16, BF16, U8, U32, I32, I64]
};

pub(crate) const ONLY_MOVED: [DType; 6] = {
    use DType::*;
    [I16, F8E4M3, F8E8M0, F6E2M3, F6E3M2, F4]
};

fn bits(dtype: DType) -> usize {
    match dtype {
        DType::F4 => 4,
        DType::F6E2M3 | DType::F6E3M2 => 6,
        _ => 8 * dtype.size_in_bytes(),
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum View {
    Whole,
    Offset,
    Narrowed,
    Transposed,
    Reversed,
    Broadcast,
    Empty,
}

impl View {
    pub(crate) fn all(dtype: DType) -> impl Iterator<Item = Self> {
        use View::*;
        let all = [Whole, Offset, Narrowed, Transposed, Reversed, Broadcast, Empty];
        all.into_iter().filter(move |&view| view != Reversed || bits(dtype) >= 8)
    }

    /// This view, with `dims` unless it is empty, of the tensor that `make` gives for some shape.
    pub(crate) fn of(
        self,
        [a, b, c]: [usize; 3],
        make: impl FnOnce([usize; 3]) -> Result<Tensor>,
    ) -> Result<Tensor> {
        match self {
            Self::Whole => make([a, b, c]),
            Self::Offset => make([a + 3, b, c])?.narrow(0, 2, a),
            Self::Narrowed => make([a, b + 1, c + 8])?.narrow(1, 1, b)?.narrow(2, 4, c),
            Self::Transposed => make([b, a, c])?.transpose(0, 1),
            Self::Reversed => make([c, b, a])?.permute((2, 1, 0)),
            Self::Broadcast => make([1, b, c])?.broadcast_as((a, b, c)),
            Self::Empty => make([a, b + 1, c])?.narrow(1, 1, 0),
        }
    }
}

/// Labels that no other rank has.
pub(crate) fn labels(rank: usize, dims: [usize; 3]) -> Result<Tensor> {
    let (first, count) = (100_000 * rank as u32, dims.iter().product::<usize>() as u32);
    Tensor::arange(first, first + count, &Device::Cpu)?.reshape(&dims)
}

/// The bit patterns of `labels`, packed.
pub(crate) fn patterns(labels: &Tensor, dtype: DType) -> Result<Vec<u8>> {
    let (mut bytes, mut pending, mut held) = (Vec::new(), 0_u128, 0);
    for label in elements::<u32>(labels)? {
        let pattern = u64::from(label + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        pending |= u128::from(pattern >> (64 - bits(dtype))) << held;
        held += bits(dtype);
        while held >= 8 {
            bytes.push(pending as u8);
            (pending, held) = (pending >> 8, held - 8);
        }
    }
    Ok(bytes)
}

pub(crate) fn elements<T: candle_core::WithDType>(tensor: &Tensor) -> Result<Vec<T>> {
    match tensor.elem_count() {
        0 => Ok(Vec::new()),
        _ => tensor.flatten_all()?.to_vec1(),
    }
}

pub(crate) fn tensor(labels: &Tensor, dtype: DType, device: &Device) -> Result<Tensor> {
    Tensor::from_raw_buffer(&patterns(labels, dtype)?, dtype, labels.dims(), device)
}

/// The bytes of a result of `group`'s.
pub(crate) fn bytes(group: &Group, result: &Tensor) -> Result<Vec<u8>> {
    dist_candle::wait(group, result.device())?;
    let (storage, layout) = result.storage_and_layout();
    assert_eq!(layout.contiguous_offsets(), Some((0, result.elem_count())));
    if result.elem_count() == 0 {
        return Ok(Vec::new());
    }
    match &*storage {
        Storage::Cpu(storage) => Ok(host_bytes(storage)),
        #[cfg(feature = "cuda")]
        Storage::Cuda(storage) => {
            use candle_core::backend::BackendStorage;
            use candle_core::cuda::CudaStorageSlice::{F4, F6E2M3, F6E3M2, F8E8M0};
            match &storage.slice {
                F4(it) | F6E2M3(it) | F6E3M2(it) | F8E8M0(it) => storage.device.clone_dtoh(it),
                _ => Ok(host_bytes(&storage.to_cpu_storage()?)),
            }
        }
        _ => unreachable!(),
    }
}

fn host_bytes(storage: &CpuStorage) -> Vec<u8> {
    use CpuStorage::*;
    use bytemuck::cast_slice;
    let bytes: &[u8] = match storage {
        U8(it) | F4(it) | F6E2M3(it) | F6E3M2(it) | F8E8M0(it) => it,
        F32(it) => cast_slice(it),
        F64(it) => cast_slice(it),
        F16(it) => cast_slice(it),
        BF16(it) => cast_slice(it),
        U32(it) => cast_slice(it),
        I16(it) => cast_slice(it),
        I32(it) => cast_slice(it),
        I64(it) => cast_slice(it),
        F8E4M3(it) => cast_slice(it),
    };
    bytes.to_vec()
}

/// A result of `group`'s as numbers, whatever its dtype.
pub(crate) fn numbers(group: &Group, result: &Tensor) -> Result<Vec<f64>> {
    dist_candle::wait(group, result.device())?;
    elements(&result.to_device(&Device::Cpu)?.to_dtype(DType::F64)?)
}
