//! NVIDIA GPUs, through NVML.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};

use crate::gpu::Source;
use crate::{Error, ErrorKind, Gpu, Memory};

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
            match self.0.device_by_index(index).and_then(|gpu| self.describe(&gpu, gpus.len())) {
                Ok(gpu) => gpus.push(gpu),
                // A device cgroup withholds it, so CUDA does not number it either.
                Err(NvmlError::NoPermission) => {}
                Err(cause) => return Err(failed(&format!("describe GPU {index}"), &cause)),
            }
        }
        Ok(gpus)
    }

    fn describe(&self, device: &Device<'_>, index: usize) -> Result<Gpu, NvmlError> {
        let pci = device.pci_info()?;
        let function = pci.bus_id.rsplit_once('.').map_or("0", |(_, function)| function);
        // GPUs without MIG refuse the count, and unused slots refuse the handle.
        let instances = (0..device.mig_device_count().unwrap_or(0))
            .filter_map(|slot| device.mig_device_by_index(slot).ok())
            .map(|instance| instance.uuid())
            .collect::<Result<_, _>>()?;
        Ok(Gpu {
            index,
            pci_id: format!("{:04x}:{:02x}:{:02x}.{function}", pci.domain, pci.bus, pci.device),
            uuid: Some(device.uuid()?),
            instances,
            source: Source::Nvml(self.clone()),
        })
    }

    pub(crate) fn memory(&self, gpu: &Gpu) -> Result<Memory, Error> {
        self.0
            .device_by_uuid(gpu.uuid().unwrap_or_default())
            .and_then(|device| device.memory_info())
            .map(|info| Memory { total: info.total, used: info.used, free: info.free })
            .map_err(|cause| failed(&format!("read the memory of {gpu}"), &cause))
    }
}

fn failed(action: &str, cause: &NvmlError) -> Error {
    Error::new(ErrorKind::Query, format!("NVML cannot {action}: {cause}"))
}
