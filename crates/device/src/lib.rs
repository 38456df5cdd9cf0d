//! Which GPUs a process may use, where they sit on the PCI bus, and how much memory is free.
//!
//! NVIDIA devices come from NVML, loaded at run time, and AMD devices from sysfs. Neither source
//! honours `CUDA_VISIBLE_DEVICES` or its twins, so this crate applies them the way CUDA and ROCm
//! do. Nothing here creates a context on a device.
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

mod amd;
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
/// Short for [`Gpus::detect`], then [`Gpus::visible`].
pub fn visible() -> Result<Gpus, Error> {
    Ok(Gpus::detect()?.visible())
}
