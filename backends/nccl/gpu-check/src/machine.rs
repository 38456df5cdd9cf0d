//! The checks of NVML and of pinning.

use dist_affinity::{PciId, allowed_cpus, plan_here};
use dist_core::Group;

use crate::checks::{note, require};
use crate::{Outcome, suite};

pub(crate) fn nvml(group: &Group) -> Outcome {
    const TAKEN: u64 = 512 << 20;
    let stream = suite::stream_for(group)?;
    let gpus = dist_device::visible()?;
    let gpu = gpus.get(stream.context().ordinal()).ok_or("NVML lists fewer GPUs than CUDA")?;
    let uuid = u128::from_be_bytes(stream.context().uuid()?.bytes.map(|byte| byte as u8));
    let same = gpu.uuid().is_some_and(|it| it.replace('-', "").ends_with(&format!("{uuid:032x}")));
    require(same, || format!("NVML has {gpu} where CUDA has UUID {uuid:032x}"))?;
    // Ranks may share a GPU, so none frees memory while another is between its readings.
    group.barrier()?;
    let before = gpu.memory()?;
    let _taken = stream.alloc_zeros::<u8>(TAKEN as usize)?;
    stream.synchronize()?;
    let grown = gpu.memory()?.used.saturating_sub(before.used);
    group.barrier()?;
    note(group, format_args!("{gpu}: {} of {} MiB free", before.free >> 20, before.total >> 20));
    require(grown >= TAKEN / 2, || format!("NVML saw {grown} of {TAKEN} allocated bytes"))
}

pub(crate) fn pinning(group: &Group) -> Outcome {
    let gpus = dist_device::visible()?;
    let devices = gpus.iter().cycle().take(group.size());
    let devices = devices.map(|gpu| gpu.pci_id().parse().map(Some));
    let devices: Vec<Option<PciId>> = devices.collect::<Result<_, _>>()?;
    let placement = plan_here(&devices).into_iter().nth(group.rank()).ok_or("NVML has no GPU")?;
    let applied = placement.apply();
    require(applied.pinned, || applied.warnings.join("; "))?;
    let (planned, allowed) = (placement.cpus(), allowed_cpus()?);
    note(group, format_args!("rank 0 has CPUs {allowed}, of node {:?}", placement.numa_node()));
    require(allowed == *planned, || format!("the plan has CPUs {planned}, the kernel {allowed}"))
}
