//! The checks of NVML and of pinning.

use dist_affinity::{PciId, allowed_cpus, plan_here};
use dist_core::Group;
use dist_device::Gpus;

use crate::checks::{note, require};
use crate::{Outcome, suite};

pub(crate) fn nvml(group: &Group) -> Outcome {
    const TAKEN: u64 = 512 << 20;
    let stream = suite::stream_for(group)?;
    let gpus = dist_device::visible()?;
    let gpu = gpus.get(stream.context().ordinal()).ok_or("too few GPUs are visible")?;
    let uuid = u128::from_be_bytes(stream.context().uuid()?.bytes.map(|byte| byte as u8));
    let same = gpu.uuid().is_some_and(|it| it.replace('-', "").ends_with(&format!("{uuid:032x}")));
    require(same, || format!("we list {gpu} where CUDA has UUID {uuid:032x}"))?;
    // The order is not compared, since only CUDA knows which GPU is the fastest.
    let (listed, predicted) = (gpus.len(), Gpus::detect().map(|all| all.visible().len()));
    let agree = predicted.as_ref().map_or(gpu.uses_host_memory(), |&count| count == listed);
    require(agree, || format!("CUDA lists {listed} devices, but NVML predicts {predicted:?}"))?;
    // Ranks may share a GPU, so none frees memory while another is between its readings.
    group.barrier()?;
    let before = gpu.memory()?;
    let _taken = stream.alloc_zeros::<u8>(TAKEN as usize)?;
    stream.synchronize()?;
    let grown = gpu.memory()?.used.saturating_sub(before.used);
    group.barrier()?;
    note(group, format_args!("{gpu}: {} of {} MiB free", before.free >> 20, before.total >> 20));
    // A cgroup's limit hides an integrated GPU's allocations, since they are not charged to it.
    let seen = grown >= TAKEN / 2 || gpu.uses_host_memory();
    require(seen, || format!("NVML saw {grown} of {TAKEN} allocated bytes"))
}

pub(crate) fn pinning(group: &Group) -> Outcome {
    let gpus = dist_device::visible()?;
    let devices = gpus.iter().cycle().take(group.size());
    let devices: Vec<Option<PciId>> = devices.map(|gpu| gpu.pci_id().parse().ok()).collect();
    let placement = plan_here(&devices).into_iter().nth(group.rank()).ok_or("NVML has no GPU")?;
    let applied = placement.apply();
    require(applied.pinned, || applied.warnings.join("; "))?;
    let (planned, allowed) = (placement.cpus(), allowed_cpus()?);
    note(group, format_args!("rank 0 has CPUs {allowed}, of node {:?}", placement.numa_node()));
    require(allowed == *planned, || format!("the plan has CPUs {planned}, the kernel {allowed}"))
}
