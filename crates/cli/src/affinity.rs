//! `distctl affinity`: the pinning plan for a node's ranks.

use std::error::Error;
use std::num::NonZeroU16;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use dist_affinity::{CpuSet, Machine, PciId, Placement};
use serde_json::{Value, json};

use crate::{Outcome, print};

/// Show which cores and NUMA node each local rank would be pinned to.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  distctl affinity -n 4
  distctl affinity --devices 0000:03:00.0,0000:83:00.0 --machine server.xml --allowed 0-11")]
pub(crate) struct Args {
    /// Local ranks [default: one for each device, or 1]
    #[arg(short = 'n', value_name = "N")]
    ranks: Option<NonZeroU16>,
    /// The PCI id of each rank's device; without devices, ranks spread over the NUMA nodes
    #[arg(long, value_name = "BUSID,...", value_delimiter = ',')]
    devices: Vec<PciId>,
    /// Take the visible GPUs as the devices
    #[arg(long, conflicts_with_all = ["devices", "machine"])]
    gpus: bool,
    /// Plan for the machine in this file from `lstopo` (needs a build with feature hwloc)
    #[arg(long, value_name = "FILE.xml")]
    machine: Option<PathBuf>,
    /// Use no CPUs but these, such as 0-3,8
    #[arg(long, value_name = "CPUS")]
    allowed: Option<CpuSet>,
    /// Print JSON; the reasons for unpinned ranks go to standard error
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: Args) -> Outcome {
    let (machine, inherited) = match &args.machine {
        Some(file) => from_xml(file).map(|machine| (machine.clone(), machine.cpus()))?,
        None => (Machine::detect()?, dist_affinity::allowed_cpus()?),
    };
    let allowed = args.allowed.as_ref().unwrap_or(&inherited).intersection(&inherited);
    let devices = device_of_each_rank(&args)?;
    let placements = dist_affinity::plan(&machine, &allowed, &devices);
    let text = if args.json { json(&placements) } else { table(&placements, &devices) };
    print::result(text)?;
    Ok(ExitCode::SUCCESS)
}

#[cfg(feature = "hwloc")]
fn from_xml(file: &Path) -> Result<Machine, Box<dyn Error>> {
    Ok(Machine::from_hwloc_xml(file)?)
}

#[cfg(not(feature = "hwloc"))]
fn from_xml(_file: &Path) -> Result<Machine, Box<dyn Error>> {
    Err("--machine needs hwloc: install libhwloc and build distctl with `--features hwloc`".into())
}

fn device_of_each_rank(args: &Args) -> Result<Vec<Option<PciId>>, Box<dyn Error>> {
    let mut devices: Vec<_> = args.devices.iter().copied().map(Some).collect();
    if args.gpus {
        let gpus = dist_device::visible()?;
        gpus.ordinal_for(0)?;
        devices = gpus.iter().map(|gpu| gpu.pci_id().parse().ok()).collect();
    }
    let count = devices.len();
    let ranks = args.ranks.map_or(count.max(1), |ranks| ranks.get().into());
    match count {
        0 | 1 => Ok(vec![devices.pop().flatten(); ranks]),
        _ if ranks <= count => Ok(devices.into_iter().take(ranks).collect()),
        _ => Err(format!("{ranks} ranks cannot each have one of {count} devices; list a device once for each rank that uses it").into()),
    }
}

fn json(placements: &[Placement]) -> String {
    let entries = placements.iter().enumerate().map(|(rank, placement)| {
        if let Some(reason) = placement.skipped() {
            print::note(format_args!("local rank {rank} is not pinned: {reason}"));
        }
        let cpus: Vec<usize> = placement.cpus().iter().collect();
        json!({"local_rank": rank, "cpus": cpus, "numa_node": placement.numa_node()})
    });
    format!("{}\n", Value::from_iter(entries))
}

fn table(placements: &[Placement], devices: &[Option<PciId>]) -> String {
    let row = |rank: &str, device: &str, node: &str, cpus: &str| {
        format!("{rank:<11} {device:<13} {node:<10} {cpus}\n")
    };
    let mut text = row("LOCAL RANK", "DEVICE", "NUMA NODE", "CPUS");
    for (rank, (placement, device)) in placements.iter().zip(devices).enumerate() {
        let device = device.map_or("-".into(), |device| device.to_string());
        let node = placement.numa_node().map_or("-".into(), |node| node.to_string());
        let cpus = placement
            .skipped()
            .map_or(placement.cpus().to_string(), |why| format!("not pinned: {why}"));
        text += &row(&rank.to_string(), &device, &node, &cpus);
    }
    text
}
