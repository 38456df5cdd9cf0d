//! Which GPUs a process may use, where they sit on the PCI bus, and how much memory is free.
//!
//! NVIDIA devices come from the CUDA driver and NVML, both loaded at run time, and AMD devices from
//! sysfs. Nothing here creates a context on a device.
//!
//! ```
//! match dist_device::visible() {
//!     Ok(gpus) => {
//!         for (ordinal, gpu) in gpus.iter().enumerate() {
//!             println!("{ordinal}: {gpu}, {} bytes free", gpu.memory()?.free);
//!         }
//!     }
//!     Err(why) => println!("no GPU here: {why}"),
//! }
//! # Ok::<(), dist_device::Error>(())
//! ```
//!
//! | `CUDA_VISIBLE_DEVICES` | visible |
//! |---|---|
//! | unset | all |
//! | empty, or `-1` | none |
//! | `0,-1,2` | GPU 0: the list ends at the first entry that names no device |
//! | `GPU-8932f937` | the one GPU whose UUID starts so |
//! | `MIG-…` | that instance, with its own memory and its parent's PCI id |
//! | `0,1,0` | none: CUDA refuses a repeat |
//!
//! | device | is listed as | its memory |
//! |---|---|---|
//! | a GPU in MIG mode, driver R570 or later | one device for each GPU instance | the instance's |
//! | the same, older drivers | the first visible instance, which hides all other devices | the instance's |
//! | GB10, Jetson | one GPU | the host's, within the cgroup's limit |
//! | an AMD card in partitions | one device for each, with the card's PCI id and NUMA node | the partition's |
//!
//! NVML must have `nvmlDeviceGetMemoryInfo_v2`. On AMD, `ROCR_VISIBLE_DEVICES` applies first, and
//! then `HIP_VISIBLE_DEVICES` or else `CUDA_VISIBLE_DEVICES`.

mod amd;
#[allow(unsafe_code)]
mod cuda;
mod error;
mod gpu;
mod host;
mod list;
mod nvidia;
mod visibility;

pub use error::{Error, ErrorKind};
pub use gpu::{Gpu, Gpus, Memory, Vendor};
pub use host::host_memory;
pub use list::{DeviceId, parse_device_list};

/// The GPUs that this process may use, in the order of their ordinals.
///
/// NVIDIA's are those that CUDA itself lists, so this initialises CUDA: a later change of
/// `CUDA_VISIBLE_DEVICES` has no effect on this process, and a child that is forked without `exec`
/// cannot use CUDA. [`Gpus::detect`] and then [`Gpus::visible`] predict the list without that.
pub fn visible() -> Result<Gpus, Error> {
    let all = Gpus::detect();
    match cuda::Cuda::load().map(|cuda| cuda.devices()) {
        Some(Ok(devices)) if !devices.is_empty() => Ok(visibility::as_cuda_lists(devices, all)),
        Some(none) if all.as_ref().is_ok_and(|all| all.vendor() == Some(Vendor::Nvidia)) => {
            Ok(visibility::as_cuda_lists(none?, all))
        }
        _ => Ok(all?.visible()),
    }
}
