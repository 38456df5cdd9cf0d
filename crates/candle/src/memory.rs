//! Candle's storage on either kind of device: allocating it, rearranging it and lending it.

use std::ops::Range;

use candle_core::backend::BackendStorage;
use candle_core::{CpuStorage, Device, Layout, Storage, StorageRef, Tensor};
use dist_core::{Buf, BufMut, ErrorKind, Group};

use crate::dtype::{Format, new_storage, with_cells};
use crate::layout::{self, Join};
use crate::{Error, Result};

/// On a GPU. Candle's copy kernels count in 32 bits, and step past the end by up to as much again.
const MOST_REARRANGED: usize = i32::MAX as usize;

/// A device that a group can use.
#[derive(Clone)]
pub(crate) enum Memory {
    Host,
    #[cfg(feature = "cuda")]
    Cuda(crate::cuda::Gpu),
}

pub(crate) fn unsupported(device: impl std::fmt::Debug) -> Error {
    let offered = match cfg!(feature = "cuda") {
        true => "the CPU and CUDA",
        false => "the CPU, and CUDA only with its feature `cuda`",
    };
    let message = format!("cannot use {device:?}: dist-candle supports {offered}");
    Error::new(ErrorKind::Unsupported, message)
}

impl Memory {
    #[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
    pub(crate) fn of(group: &Group, device: &Device) -> Result<Self> {
        match device {
            Device::Cpu => Ok(Self::Host),
            #[cfg(feature = "cuda")]
            Device::Cuda(device) => crate::cuda::Gpu::of(group, device).map(Self::Cuda),
            other => Err(unsupported(other.location())),
        }
    }

    pub(crate) fn is_host(&self) -> bool {
        matches!(self, Self::Host)
    }

    fn check_rearrangement(&self, cells: usize) -> Result<()> {
        if self.is_host() || cells <= MOST_REARRANGED {
            return Ok(());
        }
        let message = format!(
            "on a GPU at most {MOST_REARRANGED} elements can be rearranged, and this takes \
             {cells}; use a contiguous tensor and axis 0, or several calls"
        );
        Err(Error::new(ErrorKind::LimitExceeded, message))
    }

    /// New storage, for a call or a copy to fill.
    pub(crate) fn allocate(&self, format: Format, cells: usize) -> Result<Output> {
        let lacks = |()| {
            let message = format!("cannot allocate {} bytes", cells * format.cell_bytes());
            Error::new(ErrorKind::LimitExceeded, message)
        };
        let storage = match self {
            Self::Host => Storage::Cpu(new_storage!(
                CpuStorage,
                format.dtype,
                bytemuck::try_zeroed_vec(cells).map_err(lacks)?
            )),
            #[cfg(feature = "cuda")]
            Self::Cuda(gpu) => Storage::Cuda(gpu.allocate(format, cells)?),
        };
        Ok(Output { memory: self.clone(), format, storage, cells })
    }

    fn read<'a>(
        &'a self,
        storage: &'a Storage,
        format: Format,
        cells: Range<usize>,
    ) -> Result<(Buf<'a>, Mark<'a>)> {
        match (self, storage) {
            (Self::Host, Storage::Cpu(storage)) => {
                let bytes =
                    with_cells!(CpuStorage, storage, it => bytemuck::cast_slice(&it[cells]));
                Ok((Buf::from_bytes(bytes, format.wire)?, Mark::default()))
            }
            #[cfg(feature = "cuda")]
            (Self::Cuda(gpu), Storage::Cuda(storage)) => Ok(gpu.read(storage, format, cells)),
            _ => Err(elsewhere()),
        }
    }
}

pub(crate) fn describe(is_host: bool) -> &'static str {
    if is_host { "the CPU" } else { "a GPU" }
}

fn elsewhere() -> Error {
    Error::invalid("the tensor's storage is not on its device")
}

/// Keep it until the call has been made: on a GPU it then records the call as a use of the buffer.
#[derive(Default)]
pub(crate) struct Mark<'a> {
    #[cfg(feature = "cuda")]
    pub(crate) _event: Option<dist_nccl::cudarc::driver::SyncOnDrop<'a>>,
    #[cfg(not(feature = "cuda"))]
    _borrow: std::marker::PhantomData<&'a ()>,
}

/// A tensor's cells, in the order in which a call takes them.
pub(crate) struct Input<'a> {
    pub(crate) memory: Memory,
    pub(crate) format: Format,
    source: Source<'a>,
}

enum Source<'a> {
    Tensor(StorageRef<'a>, Range<usize>),
    Copy(Output),
}

impl<'a> Input<'a> {
    /// The `view` of `tensor`'s storage, which is copied only if it is not contiguous.
    pub(crate) fn new(group: &Group, tensor: &'a Tensor, view: &Layout) -> Result<Self> {
        let (memory, format) = (Memory::of(group, tensor.device())?, Format::of(tensor.dtype())?);
        let (view, (storage, _)) = (layout::in_cells(view, format)?, tensor.storage_and_layout());
        let stored = match &*storage {
            Storage::Cpu(storage) => with_cells!(CpuStorage, storage, it => it.len()),
            #[cfg(feature = "cuda")]
            Storage::Cuda(storage) => crate::cuda::len(storage),
            _ => return Err(elsewhere()),
        };
        let cells = view.start_offset()..view.start_offset() + layout::span(&view);
        if cells.end > stored {
            let shape = tensor.shape();
            return Err(Error::invalid(format!("the storage is too short for shape {shape:?}")));
        }
        let source = match view.is_contiguous() {
            true => Source::Tensor(storage, cells),
            false => {
                memory.check_rearrangement(cells.len().max(view.shape().elem_count()))?;
                Source::Copy(Output::copy_of(&memory, format, &storage, &view)?)
            }
        };
        Ok(Self { memory, format, source })
    }

    /// Such as `f32 [2, 3] on the CPU`, with `_` along an axis that is `free` to differ.
    pub(crate) fn describe(&self, dims: &[usize], free: Option<usize>) -> String {
        use std::fmt::Write;
        let mut text = String::with_capacity(96) + self.format.name() + " [";
        for (axis, dim) in dims.iter().enumerate() {
            let comma = if axis == 0 { "" } else { ", " };
            let _ = match Some(axis) == free {
                true => write!(text, "{comma}_"),
                false => write!(text, "{comma}{dim}"),
            };
        }
        text + "] on " + describe(self.memory.is_host())
    }

    pub(crate) fn lend(&self) -> Result<(Buf<'_>, Mark<'_>)> {
        match &self.source {
            Source::Tensor(storage, cells) => self.memory.read(storage, self.format, cells.clone()),
            Source::Copy(copy) => self.memory.read(&copy.storage, self.format, 0..copy.cells),
        }
    }

    pub(crate) fn is_copy(&self) -> bool {
        matches!(self.source, Source::Copy(_))
    }

    /// The cells in storage that no tensor shares.
    pub(crate) fn into_copy(self) -> Result<Output> {
        match self.source {
            Source::Copy(copy) => Ok(copy),
            Source::Tensor(storage, cells) => {
                let view = Layout::contiguous_with_offset(cells.len(), cells.start);
                Output::copy_of(&self.memory, self.format, &storage, &view)
            }
        }
    }
}

/// Storage that no tensor has yet.
pub(crate) struct Output {
    memory: Memory,
    format: Format,
    pub(crate) storage: Storage,
    cells: usize,
}

impl Output {
    fn copy_of(memory: &Memory, format: Format, from: &Storage, view: &Layout) -> Result<Self> {
        let mut copy = memory.allocate(format, view.shape().elem_count())?;
        match (memory, from, &mut copy.storage) {
            (_, Storage::Cpu(from), Storage::Cpu(to)) => from.copy_strided_src(to, 0, view)?,
            #[cfg(feature = "cuda")]
            (Memory::Cuda(gpu), Storage::Cuda(from), Storage::Cuda(to)) => {
                gpu.copy(format, from, view, to)?;
            }
            _ => return Err(elsewhere()),
        }
        Ok(copy)
    }

    pub(crate) fn lend(&mut self) -> Result<(BufMut<'_>, Mark<'_>)> {
        match (&self.memory, &mut self.storage) {
            (Memory::Host, Storage::Cpu(storage)) => {
                let bytes = with_cells!(CpuStorage, storage, it => bytemuck::cast_slice_mut(it));
                Ok((BufMut::from_bytes(bytes, self.format.wire)?, Mark::default()))
            }
            #[cfg(feature = "cuda")]
            (Memory::Cuda(gpu), Storage::Cuda(storage)) => {
                Ok(gpu.write(storage, self.format, self.cells))
            }
            _ => Err(elsewhere()),
        }
    }

    /// Puts the parts that have arrived in their places.
    pub(crate) fn joined(self, join: &Join) -> Result<Self> {
        if join.is_in_order() {
            return Ok(self);
        }
        self.memory.check_rearrangement(self.cells)?;
        let mut whole = self.memory.allocate(self.format, self.cells)?;
        match (&self.memory, &self.storage, &mut whole.storage) {
            (_, Storage::Cpu(from), Storage::Cpu(to)) => join.apply(from, to)?,
            #[cfg(feature = "cuda")]
            (Memory::Cuda(gpu), Storage::Cuda(from), Storage::Cuda(to)) => {
                gpu.join(self.format, from, join, to)?;
            }
            _ => return Err(elsewhere()),
        }
        Ok(whole)
    }
}
