//! AMD GPUs, through the kernel's compute topology (KFD), which is what ROCm enumerates.

use std::path::Path;
use std::{fs, io};

use crate::gpu::Source;
use crate::host::{field, read_number};
use crate::{Error, ErrorKind, Gpu, Memory};

pub(crate) fn gpus(sysfs: &Path) -> Result<Vec<Gpu>, Error> {
    let nodes = sysfs.join("class/kfd/kfd/topology/nodes");
    if !nodes.is_dir() {
        let message = format!("no AMD driver ({} does not exist)", nodes.display());
        return Err(Error::new(ErrorKind::NoDriver, message));
    }
    let mut gpus = Vec::new();
    for node in 0.. {
        let path = nodes.join(format!("{node}/properties"));
        let properties = match fs::read_to_string(&path) {
            Ok(properties) => properties,
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => break,
            // A device cgroup withholds it, so ROCm does not number it either.
            Err(cause) if cause.kind() == io::ErrorKind::PermissionDenied => continue,
            Err(cause) => return Err(Error::unreadable(&path, cause)),
        };
        let property = |name| field(&properties, name).unwrap_or(0);
        let is_cpu = property("simd_count") == 0;
        if is_cpu {
            continue;
        }
        let location = property("location_id");
        let (bus, device, function) = (location >> 8, location >> 3 & 0x1f, location & 7);
        let pci_id = format!("{:04x}:{bus:02x}:{device:02x}.{function}", property("domain"));
        gpus.push(Gpu {
            index: gpus.len(),
            uuid: Some(property("unique_id"))
                .filter(|&id| id != 0)
                .map(|id| format!("GPU-{id:016x}")),
            instances: Vec::new(),
            source: Source::Sysfs(sysfs.join("bus/pci/devices").join(&pci_id)),
            pci_id,
        });
    }
    Ok(gpus)
}

pub(crate) fn memory(device: &Path) -> Result<Memory, Error> {
    let total = read_number(&device.join("mem_info_vram_total"))?;
    let used = read_number(&device.join("mem_info_vram_used"))?;
    Ok(Memory { total, used, free: total.saturating_sub(used) })
}
