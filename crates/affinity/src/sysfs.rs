use std::fs;
use std::path::{Path, PathBuf};

use crate::{CpuSet, Error, Machine};

impl Machine {
    /// Describes the machine whose sysfs is mounted at `sysfs`, normally `/sys`.
    pub fn from_sysfs(sysfs: impl AsRef<Path>) -> Result<Self, Error> {
        let sysfs = sysfs.as_ref();
        let system = sysfs.join("devices/system");
        let online = read_list(&system.join("cpu/online"))?;

        let mut nodes = Vec::new();
        for (name, path) in entries(&system.join("node")) {
            if let Some(node) = name.strip_prefix("node").and_then(|number| number.parse().ok()) {
                nodes.push((node, read_list(&path.join("cpulist"))?.intersection(&online)));
            }
        }
        let built_without_numa = nodes.is_empty();
        if built_without_numa {
            nodes.push((0, online));
        }

        let mut machine = Self::default();
        for (node, cpus) in nodes {
            // Sandboxes may hide the topology; each CPU then counts as a core.
            let core = |cpu| {
                read_list(&system.join(format!("cpu/cpu{cpu}/topology/thread_siblings_list")))
                    .map_or_else(|_| CpuSet::from_iter([cpu]), |all| all.intersection(&cpus))
            };
            machine = machine.with_numa_node(node, cpus.iter().map(core));
        }
        for (name, path) in entries(&sysfs.join("bus/pci/devices")) {
            // The kernel writes -1 when the firmware does not say.
            let node = fs::read_to_string(path.join("numa_node")).unwrap_or_default();
            if let Ok(device) = name.parse() {
                machine = machine.with_device(device, node.trim().parse().ok());
            }
        }
        Ok(machine)
    }
}

fn read_list(path: &Path) -> Result<CpuSet, Error> {
    fs::read_to_string(path)
        .map_err(|cause| Error(cause.to_string()))
        .and_then(|text| text.parse())
        .map_err(|cause| Error(format!("cannot read {}: {cause}", path.display())))
}

/// Names and paths in a directory that some kernels lack.
fn entries(directory: &Path) -> impl Iterator<Item = (String, PathBuf)> + use<> {
    let found = fs::read_dir(directory).into_iter().flatten().flatten();
    found.map(|entry| (entry.file_name().to_string_lossy().into_owned(), entry.path()))
}
