//! Collectives, sends and receives on [candle](https://github.com/huggingface/candle)'s tensors.
//!
//! ```
//! use candle_core::{D, Device, Tensor};
//! use dist_runtime::ReduceOp;
//!
//! let world = dist_runtime::init()?;
//! let part = Tensor::new(&[[1_f32, 2.], [3., 4.]], &Device::Cpu)?.t()?;
//! let sum = dist_candle::all_reduce(&world, &part, ReduceOp::Sum)?;
//! let wide = dist_candle::all_gather(&world, &sum, D::Minus1)?;
//! assert_eq!(wide.dims(), [2, 2 * world.size()]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! - **Inputs are only read**, in any layout. A result is contiguous and has storage of its own.
//! - **Ranks compare dtypes, shapes and arguments** before a collective moves anything. If they
//!   differ, or a rank refuses the call, all get an error and the group stays usable.
//! - **No gradient flows through a call.** A backward pass that reaches one is an error.
//! - **On CUDA**, with the feature `cuda`, a call returns once it is on the device's stream. Call
//!   [`wait`] before you trust a result. This has not run on a GPU; see `docs/tested.md`.
//!
//! # Limits
//!
//! | dtypes | moved | reduced |
//! |---|---|---|
//! | `f32`, `f64`, `f16`, `bf16`, `u8`, `u32`, `i32`, `i64` | yes | yes |
//! | `i16`, `f8e4m3`, `f8e8m0` | yes | refused |
//! | `f4`, `f6e2m3`, `f6e3m2`, packed as in safetensors | if each view and part begins and ends on whole bytes | refused |
//!
//! A tensor that is sent or broadcast has at most 29 axes. One thread at a time may send to a peer
//! with one tag, or receive from it. On a GPU, a copy that rearranges a tensor spans at most 2³¹ −
//! 1 elements, since candle's kernels count in 32 bits. What `recv` returns has no history, nor has
//! a broadcast but on its root.

mod agreement;
mod autograd;
mod collectives;
#[cfg(feature = "cuda")]
mod cuda;
mod dtype;
mod error;
mod header;
mod layout;
mod memory;
mod messages;

use candle_core::Device;
pub use collectives::{
    all_gather, all_reduce, all_to_all, all_to_all_uneven, broadcast, reduce_scatter,
};
use dist_core::Group;
pub use error::{Error, Result};
use memory::Memory;
pub use messages::{recv, send, send_recv};

/// Opens the device that `group` was connected with. Open it once: candle takes each for another.
///
/// A GPU gets a stream of its own, so that its tensors can pass between threads.
pub fn device(group: &Group) -> Result<Device> {
    match group.options().device {
        dist_core::Device::Host => Ok(Device::Cpu),
        #[cfg(feature = "cuda")]
        dist_core::Device::Cuda(ordinal) => Ok(Device::new_cuda_with_stream(ordinal as usize)?),
        other => Err(memory::unsupported(other)),
    }
}

/// Waits until `device` has done its work, and fails unless `group`'s results on it are right.
///
/// A failure ends a GPU's calls early and leaves garbage in their results. So call this before a
/// result is read, or is passed to a call of another group. The device of `Device::new_cuda` has
/// a stream for each thread, so call it on the thread that made the calls.
///
/// On the CPU a result is right once its call has returned, and this does nothing.
pub fn wait(group: &Group, device: &Device) -> Result<()> {
    match Memory::of(group, device)? {
        Memory::Host => Ok(()),
        #[cfg(feature = "cuda")]
        Memory::Cuda(gpu) => gpu.wait(group),
    }
}

#[cfg(doctest)]
#[doc = include_str!("../../../docs/candle.md")]
struct Manual;
