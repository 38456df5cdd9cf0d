//! A rank's device, and the check that no rank is short of memory on it.

use std::collections::HashMap;
use std::fmt;

use dist_core::{Device, Error, ErrorKind, Result};
use dist_device::Gpu;

use super::DeviceKind;
use crate::{World, config_error, unavailable};

/// The device that a rank has been given.
#[derive(Clone, Debug)]
pub(super) struct Seat {
    pub(super) device: Device,
    gpu: Option<Gpu>,
    pub(super) free_at_start: u64,
}

impl Seat {
    pub(super) fn select(kind: DeviceKind, device_index: usize) -> Result<Self> {
        let (device, gpu) = match kind {
            DeviceKind::Cpu => (Device::Host, None),
            DeviceKind::Cuda => {
                let gpus = dist_device::visible().map_err(unavailable)?;
                let ordinal = gpus.ordinal_for(device_index).map_err(unavailable)?;
                (Device::Cuda(ordinal as u32), Some(gpus[ordinal].clone()))
            }
        };
        Ok(Self { device, free_at_start: free_memory(gpu.as_ref())?, gpu })
    }

    pub(super) fn pci_id(&self) -> Option<String> {
        self.gpu.as_ref().map(|gpu| gpu.pci_id().to_owned())
    }

    /// A name for its GPU's memory, which is the same for the ranks of a node that share it.
    fn gpu_memory(&self) -> Option<String> {
        let gpu = self.gpu.as_ref()?;
        if gpu.uses_host_memory() { Some("host".into()) } else { gpu.uuid().map(str::to_owned) }
    }
}

fn free_memory(gpu: Option<&Gpu>) -> Result<u64> {
    Ok(gpu.map_or_else(dist_device::host_memory, Gpu::memory).map_err(unavailable)?.free)
}

/// This rank's free memory, and the least that any rank can take. Every rank gets the same verdict.
///
/// Ranks are compared only `at_start`, since later some hold a model and newcomers do not.
pub(super) fn check(world: &World, seat: &Seat, at_start: bool) -> Result<(u64, u64)> {
    let percent = world.options().param::<u64>("min_memory_percent")?.unwrap_or_default();
    if percent > 100 {
        return Err(config_error(format!("min_memory_percent must be 0 to 100, not {percent}")));
    }
    // Ranks that share memory must not read it while others are still allocating.
    world.barrier()?;
    let pool = seat.gpu_memory().map(|name| (world.job().node_rank(), name));
    let reading = (world.job().host().to_owned(), free_memory(seat.gpu.as_ref()), pool);
    let readings = world.all_gather_value(&reading)?;
    let who = |rank: usize| format!("rank {} on {}", world.members()[rank], readings[rank].0);
    let mut free = Vec::new();
    for (rank, (_, reading, _)) in readings.iter().enumerate() {
        free.push(*reading.as_ref().map_err(|cause| {
            Error::new(cause.kind(), format!("{}: {}", who(rank), cause.message()))
                .with_peer(world.members()[rank])
        })?);
    }

    let short = (0..free.len()).min_by_key(|&rank| free[rank]).unwrap_or(0);
    let ample = (0..free.len()).max_by_key(|&rank| free[rank]).unwrap_or(0);
    if at_start && u128::from(free[short]) * 100 < u128::from(free[ample]) * u128::from(percent) {
        let message = format!(
            "{} has {} of memory free, under {percent}% of the {} of {}\n  \
             end what else uses its memory, or lower min_memory_percent (DIST_MIN_MEMORY_PERCENT)",
            who(short),
            Gibibytes(free[short]),
            Gibibytes(free[ample]),
            who(ample),
        );
        return Err(Error::new(ErrorKind::Unavailable, message).with_peer(short));
    }

    let mut sharers = HashMap::<_, u64>::new();
    for pool in readings.iter().filter_map(|(_, _, pool)| pool.as_ref()) {
        *sharers.entry(pool).or_default() += 1;
    }
    let share = |rank: usize| free[rank] / readings[rank].2.as_ref().map_or(1, |it| sharers[it]);
    Ok((free[world.rank()], (0..free.len()).map(share).min().unwrap_or(0)))
}

pub(super) struct Gibibytes(pub(super) u64);

impl fmt::Display for Gibibytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.2} GiB", self.0 as f64 / f64::from(1 << 30))
    }
}
