//! AMD GPUs, through the kernel's compute topology (KFD), which is what ROCm enumerates.

use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::gpu::{Mig, Source};
use crate::host::{field, read_number};
use crate::{Error, ErrorKind, Gpu, Memory};

/// One node of the topology: a GPU, or a compute partition of one.
#[derive(Clone, Debug)]
pub(crate) struct Node {
    directory: PathBuf,
    /// The directory of the whole card.
    pci_device: PathBuf,
    /// Holds a directory for each process of the host that computes on a GPU.
    processes: PathBuf,
}

pub(crate) fn gpus(sysfs: &Path) -> Result<Vec<Gpu>, Error> {
    let nodes = sysfs.join("class/kfd/kfd/topology/nodes");
    if !nodes.is_dir() {
        let message = format!("no AMD driver ({} does not exist)", nodes.display());
        return Err(Error::new(ErrorKind::NoDriver, message));
    }
    let mut gpus = Vec::new();
    let pci_devices = sysfs.join("bus/pci/devices");
    for node in 0.. {
        let directory = nodes.join(node.to_string());
        let path = directory.join("properties");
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
        let pci_id = pci_id(&pci_devices, property("domain"), property("location_id"));
        let (pci_device, processes) = (pci_devices.join(&pci_id), sysfs.join("class/kfd/kfd/proc"));
        gpus.push(Gpu {
            index: gpus.len(),
            uuid: Some(property("unique_id"))
                .filter(|&id| id != 0)
                .map(|id| format!("GPU-{id:016x}")),
            mig: Mig::Off,
            source: Source::Sysfs(Node { directory, pci_device, processes }),
            pci_id,
        });
    }
    Ok(gpus)
}

/// The kernel puts a partition's number in the function bits of `location`, or in some versions
/// above the bus. But a whole GPU may be any function, as it is in some virtual machines.
fn pci_id(pci_devices: &Path, domain: u64, location: u64) -> String {
    let (bus, device) = (location >> 8 & 0xff, location >> 3 & 0x1f);
    let id = |function| format!("{domain:04x}:{bus:02x}:{device:02x}.{function}");
    let as_given = id(location & 7);
    let is_gpu = ["drm", "mem_info_vram_total"].map(|it| pci_devices.join(&as_given).join(it));
    if is_gpu.iter().any(|path| path.exists()) { as_given } else { id(0) }
}

impl Node {
    pub(crate) fn memory(&self) -> Result<Memory, Error> {
        let bank = fs::read_to_string(self.directory.join("mem_banks/0/properties"));
        let size = field(&bank.unwrap_or_default(), "size_in_bytes").filter(|&size| size > 0);
        let Some(total) = size else { return self.card_memory() };
        // An APU may have no such figures.
        let has_figures = self.pci_device.join("mem_info_vram_total").exists();
        let card = has_figures.then(|| self.card_memory()).transpose()?;
        if let Some(whole) = card.filter(|card| card.total == total) {
            return Ok(whole);
        }
        let used = self.allocated()?;
        let card_free = card.filter(|card| card.total > total).map_or(total, |card| card.free);
        Ok(Memory { total, used, free: total.saturating_sub(used).min(card_free) })
    }

    fn card_memory(&self) -> Result<Memory, Error> {
        let total = read_number(&self.pci_device.join("mem_info_vram_total"))?;
        let used = read_number(&self.pci_device.join("mem_info_vram_used"))?;
        Ok(Memory { total, used, free: total.saturating_sub(used) })
    }

    /// What all processes hold on this node. The card's own figure is that of all its partitions.
    fn allocated(&self) -> Result<u64, Error> {
        let name = format!("vram_{}", read_number(&self.directory.join("gpu_id"))?);
        let processes = fs::read_dir(&self.processes);
        let processes = processes.map_err(|cause| Error::unreadable(&self.processes, cause))?;
        // A process may end meanwhile, or have no access to this node.
        let held = processes.flatten().filter_map(|it| read_number(&it.path().join(&name)).ok());
        Ok(held.fold(0, u64::saturating_add))
    }
}
