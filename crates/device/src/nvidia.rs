//! NVIDIA GPUs, through NVML.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};

use crate::gpu::{Mig, Source};
use crate::{Error, ErrorKind, Gpu, Memory};

/// The first driver that shows one process several MIG instances, and whole GPUs beside them.
const MANY_INSTANCES_SINCE: u32 = 570;

#[derive(Clone)]
pub(crate) struct Driver(Arc<Nvml>);

impl fmt::Debug for Driver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("NVML")
    }
}

impl Driver {
    pub(crate) fn load(library: &Path) -> Result<Self, Error> {
        let absent = |why| Error::new(ErrorKind::NoDriver, format!("no NVIDIA driver ({why})"));
        match Nvml::builder().lib_path(library.as_os_str()).init() {
            Ok(nvml) => Ok(Self(Arc::new(nvml))),
            Err(NvmlError::LibloadingError(cause)) => Err(absent(cause.to_string())),
            Err(NvmlError::DriverNotLoaded) => {
                Err(absent("its kernel module is not loaded".into()))
            }
            Err(cause) => Err(failed("start", &cause)),
        }
    }

    pub(crate) fn gpus(&self) -> Result<Vec<Gpu>, Error> {
        let count = self.0.device_count().map_err(|cause| failed("count the GPUs", &cause))?;
        let mut gpus = Vec::new();
        for index in 0..count {
            match self.describe(index, gpus.len()) {
                Ok(gpu) => gpus.push(gpu),
                // A device cgroup withholds it, so CUDA does not number it either.
                Err(NvmlError::NoPermission) => {}
                Err(cause) => return Err(failed(&format!("describe GPU {index}"), &cause)),
            }
        }
        Ok(gpus)
    }

    fn describe(&self, nvml_index: u32, index: usize) -> Result<Gpu, NvmlError> {
        let device = self.0.device_by_index(nvml_index)?;
        let pci_id = if_supported(device.pci_info())?.map(|pci| {
            let function = pci.bus_id.rsplit_once('.').map_or("0", |(_, function)| function);
            format!("{:04x}:{:02x}:{:02x}.{function}", pci.domain, pci.bus, pci.device)
        });
        // Jetson leaves the prefix out.
        let uuid = if_supported(device.uuid())?
            .map(|uuid| format!("GPU-{}", uuid.trim_start_matches("GPU-")));
        let source = match device.memory_info().map(|memory| memory.total) {
            Ok(0) | Err(NvmlError::NotSupported) => Source::Host,
            _ => Source::Nvml(self.clone(), nvml_index),
        };
        let gpu = Gpu { index, pci_id: pci_id.unwrap_or_default(), uuid, mig: Mig::Off, source };
        // GPUs without MIG refuse the count, and unused slots refuse the handle.
        let instances = (0..device.mig_device_count().unwrap_or(0))
            .filter_map(|slot| device.mig_device_by_index(slot).ok())
            .map(|instance| {
                let mig = Mig::Instance { gpu_instance: self.gpu_instance_id(&instance) };
                Ok(Gpu { uuid: if_supported(instance.uuid())?, mig, ..gpu.clone() })
            })
            .collect::<Result<Vec<_>, NvmlError>>()?;
        let is_whole = instances.is_empty() && !device.mig_mode().is_ok_and(|it| it.current != 0);
        Ok(if is_whole { gpu } else { Gpu { mig: Mig::Parent(instances), ..gpu } })
    }

    #[allow(unsafe_code, reason = "nvml-wrapper has no safe form of this call")]
    fn gpu_instance_id(&self, instance: &Device<'_>) -> Option<u32> {
        let (function, mut id) = (self.0.lib().nvmlDeviceGetGpuInstanceId.as_ref().ok()?, 0);
        // SAFETY: the handle is this library's, and the call writes one integer.
        (unsafe { function(instance.handle(), &mut id) } == 0).then_some(id)
    }

    pub(crate) fn shows_many_instances(&self) -> bool {
        let version = self.0.sys_driver_version().unwrap_or_default();
        let branch = version.split('.').next().and_then(|branch| branch.parse::<u32>().ok());
        branch.is_some_and(|branch| branch >= MANY_INSTANCES_SINCE)
    }

    pub(crate) fn memory(&self, gpu: &Gpu, nvml_index: u32) -> Result<Memory, Error> {
        let device = match gpu.mig {
            Mig::Instance { .. } => self.0.device_by_uuid(gpu.uuid().unwrap_or_default()),
            Mig::Off | Mig::Parent(_) => self.0.device_by_index(nvml_index),
        };
        device
            .and_then(|device| device.memory_info())
            .map(|info| Memory { total: info.total, used: info.used, free: info.free })
            .map_err(|cause| failed(&format!("read the memory of {gpu}"), &cause))
    }
}

/// Jetson's NVML answers few questions.
fn if_supported<T>(answer: Result<T, NvmlError>) -> Result<Option<T>, NvmlError> {
    use NvmlError::{FailedToLoadSymbol, FunctionNotFound, NotSupported};
    match answer {
        Err(NotSupported | FunctionNotFound | FailedToLoadSymbol(_)) => Ok(None),
        answer => answer.map(Some),
    }
}

fn failed(action: &str, cause: &NvmlError) -> Error {
    Error::new(ErrorKind::Query, format!("NVML cannot {action}: {cause}"))
}
