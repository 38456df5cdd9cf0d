//! How each runtime turns its variable into a list of devices.

use std::mem::discriminant;

use crate::{DeviceId, Gpu, Gpus, Vendor, parse_device_list};

#[derive(Clone, Copy, PartialEq)]
enum Runtime {
    Cuda,
    Rocr,
    Hip,
}

pub(crate) fn narrow(mut list: Gpus, variable: &dyn Fn(&str) -> Option<String>) -> Gpus {
    // Each layer chooses among what the one before left, by the first of its variables that is set.
    let layers: &[(Runtime, &[&str])] = match list.first().map(Gpu::vendor) {
        Some(Vendor::Nvidia) => &[(Runtime::Cuda, &["CUDA_VISIBLE_DEVICES"])],
        Some(Vendor::Amd) => &[
            (Runtime::Rocr, &["ROCR_VISIBLE_DEVICES"]),
            (Runtime::Hip, &["HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"]),
        ],
        None => &[],
    };
    for (runtime, names) in layers {
        if let Some((name, value)) = names.iter().find_map(|name| Some((name, variable(name)?))) {
            list.gpus = choose(*runtime, &list.gpus, &parse_device_list(&value));
            list.narrowed_by.push(format!("{name}={value:?}"));
        }
    }
    // CUDA cannot use a partitioned GPU as a whole, and takes its first instance.
    for gpu in &mut list.gpus {
        if let Some(first) = gpu.instances.first() {
            *gpu = instance(gpu, first);
        }
    }
    list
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
    if let Some((parent, _)) = wanted.strip_prefix("MIG-").and_then(|rest| rest.split_once('/')) {
        return Some(instance(&find(gpus, &DeviceId::Uuid(parent.to_owned()))?, wanted));
    }
    let matches = |uuid: &&String| {
        uuid.get(..wanted.len()).is_some_and(|start| start.eq_ignore_ascii_case(wanted))
    };
    let mut found = gpus.iter().flat_map(|gpu| {
        let whole = gpu.uuid.iter().filter(matches).map(|_| gpu.clone());
        whole.chain(gpu.instances.iter().filter(matches).map(|uuid| instance(gpu, uuid)))
    });
    found.next().filter(|_| found.next().is_none())
}

fn instance(parent: &Gpu, uuid: &str) -> Gpu {
    Gpu { uuid: Some(uuid.to_owned()), instances: Vec::new(), ..parent.clone() }
}
