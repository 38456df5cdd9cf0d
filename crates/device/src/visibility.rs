//! How each runtime turns its variable into a list of devices.

use std::collections::HashSet;
use std::mem::discriminant;

use crate::gpu::{Mig, Source};
use crate::{DeviceId, Error, ErrorKind, Gpu, Gpus, Vendor, cuda, parse_device_list};

const CUDA_LIST: &str = "CUDA_VISIBLE_DEVICES";

#[derive(Clone, Copy, PartialEq)]
enum Runtime {
    Cuda,
    Rocr,
    Hip,
}

pub(crate) fn own_variable(name: &str) -> Option<String> {
    Some(std::env::var_os(name)?.to_string_lossy().into_owned())
}

/// CUDA's `devices`, with what NVML knows of each. JetPack 5 and some containers have no NVML.
pub(crate) fn as_cuda_lists(devices: Vec<cuda::Device>, all: Result<Gpus, Error>) -> Gpus {
    let describe = |(ordinal, device): (usize, cuda::Device)| {
        let mut known = all.iter().flat_map(|all| all.iter()).flat_map(Gpu::and_instances);
        let known = known.find(|gpu| gpu.uuid().is_some_and(|uuid| uuid.ends_with(&device.uuid)));
        let gpu = known.cloned().unwrap_or_else(|| {
            let unlisted = || Error::new(ErrorKind::Query, "NVML does not list it".into());
            Gpu {
                index: ordinal,
                // CUDA makes an address up for a GPU that is not on the bus.
                pci_id: if device.is_integrated { String::new() } else { device.pci_id },
                uuid: Some(format!("GPU-{}", device.uuid)),
                mig: Mig::Off,
                source: Source::Unreadable(all.as_ref().err().cloned().unwrap_or_else(unlisted)),
            }
        });
        if device.is_integrated { Gpu { source: Source::Host, ..gpu } } else { gpu }
    };
    Gpus {
        gpus: devices.into_iter().enumerate().map(describe).collect(),
        narrowed_by: Vec::from_iter(
            own_variable(CUDA_LIST).map(|it| format!("{CUDA_LIST}={it:?}")),
        ),
    }
}

pub(crate) fn narrow(mut list: Gpus, variable: &dyn Fn(&str) -> Option<String>) -> Gpus {
    // Each layer chooses among what the one before left, by the first of its variables that is set.
    let layers: &[(Runtime, &[&str])] = match list.vendor() {
        Some(Vendor::Nvidia) => &[(Runtime::Cuda, &[CUDA_LIST])],
        Some(Vendor::Amd) => &[
            (Runtime::Rocr, &["ROCR_VISIBLE_DEVICES"]),
            (Runtime::Hip, &["HIP_VISIBLE_DEVICES", CUDA_LIST]),
        ],
        None => &[],
    };
    for (runtime, names) in layers {
        if let Some((name, value)) = names.iter().find_map(|name| Some((name, variable(name)?))) {
            list.gpus = choose(*runtime, &list.gpus, &parse_device_list(&value));
            list.narrowed_by.push(format!("{name}={value:?}"));
        }
    }
    list.gpus = apply_mig(list.gpus);
    list
}

/// The rules of "CUDA Device Enumeration" in NVIDIA's MIG user guide.
fn apply_mig(gpus: Vec<Gpu>) -> Vec<Gpu> {
    let usable = gpus.into_iter().flat_map(|gpu| match gpu.mig {
        Mig::Parent(instances) => instances,
        Mig::Off | Mig::Instance { .. } => vec![gpu],
    });
    let (mut listed, mut gpu_instances) = (Vec::new(), HashSet::new());
    for gpu in usable {
        match (&gpu.mig, &gpu.source) {
            (Mig::Instance { .. }, Source::Nvml(driver, _)) if !driver.shows_many_instances() => {
                return vec![gpu];
            }
            (Mig::Instance { gpu_instance }, _)
                if !gpu_instances.insert((gpu.index, *gpu_instance)) => {}
            _ => listed.push(gpu),
        }
    }
    listed
}

fn choose(runtime: Runtime, gpus: &[Gpu], ids: &[DeviceId]) -> Vec<Gpu> {
    let mut chosen: Vec<Gpu> = Vec::new();
    for id in ids {
        if runtime == Runtime::Cuda && discriminant(id) != discriminant(&ids[0]) {
            break;
        }
        let Some(gpu) = find(gpus, id) else { break };
        let repeated = chosen.iter().any(|seen| seen.index == gpu.index && seen.uuid == gpu.uuid);
        match (repeated, runtime) {
            (false, _) => chosen.push(gpu),
            (true, Runtime::Cuda) => return Vec::new(),
            (true, Runtime::Rocr) => break,
            (true, Runtime::Hip) => {}
        }
    }
    chosen
}

fn find(gpus: &[Gpu], id: &DeviceId) -> Option<Gpu> {
    let wanted = match id {
        DeviceId::Index(index) => return gpus.get(*index).cloned(),
        DeviceId::Uuid(wanted) => wanted,
    };
    // The older spelling of an instance: MIG-<GPU's UUID>/<GPU instance>/<compute instance>.
    if let Some((parent, ids)) = wanted.strip_prefix("MIG-").and_then(|rest| rest.split_once('/')) {
        let mig = Mig::Instance { gpu_instance: ids.split('/').next()?.parse().ok() };
        let parent = find(gpus, &DeviceId::Uuid(parent.to_owned()))?;
        return Some(Gpu { uuid: Some(wanted.clone()), mig, ..parent });
    }
    let matches = |gpu: &&Gpu| {
        let start = gpu.uuid().and_then(|uuid| uuid.get(..wanted.len()));
        start.is_some_and(|start| start.eq_ignore_ascii_case(wanted))
    };
    let mut found = gpus.iter().flat_map(Gpu::and_instances).filter(matches);
    found.next().filter(|_| found.next().is_none()).cloned()
}
