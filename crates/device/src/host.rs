//! The host's memory, which is a CPU rank's device memory.

use std::fs;
use std::path::Path;

use sysinfo::{MemoryRefreshKind, System};

use crate::{Error, Memory};

/// Where one version of the memory controller keeps its figures.
struct Controller {
    /// Its name in `/proc/self/cgroup`.
    name: &'static str,
    mount: &'static str,
    limit: &'static str,
    usage: &'static str,
    /// Fields of `memory.stat` that count page cache, which the kernel gives back on demand.
    cache: [&'static str; 2],
}

const CONTROLLERS: [Controller; 2] = [
    Controller {
        name: "",
        mount: "sys/fs/cgroup",
        limit: "memory.max",
        usage: "memory.current",
        cache: ["active_file", "inactive_file"],
    },
    Controller {
        name: "memory",
        mount: "sys/fs/cgroup/memory",
        limit: "memory.limit_in_bytes",
        usage: "memory.usage_in_bytes",
        cache: ["total_active_file", "total_inactive_file"],
    },
];

/// The host's memory, within the limits of this process's cgroup and those above it.
///
/// Page cache counts as free.
pub fn host_memory() -> Result<Memory, Error> {
    let mut system = System::new();
    system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
    match system.total_memory() {
        0 => Err(Error::unreadable(Path::new("/proc/meminfo"), "the host reports no memory")),
        total => Ok(within_cgroups(Path::new("/"), total, system.available_memory())),
    }
}

/// With `proc` and `sys` mounted under `root`. `sysinfo` reads only the root cgroup, which misses
/// the limit of a Slurm job.
fn within_cgroups(root: &Path, mut total: u64, mut free: u64) -> Memory {
    let memberships = fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
    for controller in &CONTROLLERS {
        let Some(own) = controller.membership(&memberships) else { continue };
        for cgroup in own.ancestors() {
            if let Some((limit, room)) = controller.room(&root.join(controller.mount).join(cgroup))
            {
                total = total.min(limit);
                free = free.min(room);
            }
        }
    }
    Memory { total, used: total.saturating_sub(free), free }
}

impl Controller {
    fn membership<'a>(&self, memberships: &'a str) -> Option<&'a Path> {
        memberships.lines().find_map(|line| {
            let (names, path) = line.split_once(':')?.1.split_once(":/")?;
            names.split(',').any(|name| name == self.name).then(|| Path::new(path))
        })
    }

    /// A cgroup's limit and what is left of it; `None` if it has none, or lies above a container's
    /// view.
    fn room(&self, cgroup: &Path) -> Option<(u64, u64)> {
        let limit = read_number(&cgroup.join(self.limit)).ok()?;
        let usage = read_number(&cgroup.join(self.usage)).ok()?;
        let stat = fs::read_to_string(cgroup.join("memory.stat")).unwrap_or_default();
        let cache = self.cache.iter().filter_map(|name| field(&stat, name));
        Some((limit, limit.saturating_sub(cache.fold(usage, u64::saturating_sub))))
    }
}

/// The number after `name`, in a file whose lines are a name and a number.
pub(crate) fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        words.next().filter(|&first| first == name).and(words.next()?.parse().ok())
    })
}

pub(crate) fn read_number(path: &Path) -> Result<u64, Error> {
    let text = fs::read_to_string(path).map_err(|cause| Error::unreadable(path, cause))?;
    text.trim().parse().map_err(|cause| Error::unreadable(path, cause))
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;

    /// Total and free memory of a 64 GiB host that has 48 GiB available.
    fn memory(cgroups: &str, files: &[(&str, String)]) -> (u64, u64) {
        let root = tempfile::tempdir().unwrap();
        let write = |path: &str, text: &str| {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        };
        write("proc/self/cgroup", cgroups);
        for (path, text) in files {
            write(&format!("sys/fs/cgroup/{path}"), text);
        }
        let memory = within_cgroups(root.path(), 64 * GIB, 48 * GIB);
        (memory.total, memory.free)
    }

    #[test]
    fn without_a_limit_the_hosts_available_memory_is_free() {
        let files = [("job/memory.max", "max".into()), ("job/memory.current", GIB.to_string())];
        assert_eq!(memory("0::/job", &files), (64 * GIB, 48 * GIB));
    }

    #[test]
    fn the_tightest_cgroup_above_the_process_counts_and_its_cache_is_free() {
        let files = [
            ("job/step/memory.max", (16 * GIB).to_string()),
            ("job/step/memory.current", GIB.to_string()),
            ("job/memory.max", (8 * GIB).to_string()),
            ("job/memory.current", (6 * GIB).to_string()),
            ("job/memory.stat", format!("anon 5\ninactive_file {}\nactive_file {GIB}", 2 * GIB)),
        ];
        assert_eq!(memory("0::/job/step", &files), (8 * GIB, 5 * GIB));
    }

    #[test]
    fn a_version_1_container_sees_its_own_cgroup_at_the_root() {
        let files = [
            ("memory/memory.limit_in_bytes", (4 * GIB).to_string()),
            ("memory/memory.usage_in_bytes", GIB.to_string()),
        ];
        assert_eq!(memory("5:cpu:/other\n4:memory:/docker/0abc\n0::/", &files), (4 * GIB, 3 * GIB));
    }

    #[test]
    fn this_host_has_memory() {
        let memory = host_memory().unwrap();
        assert!(0 < memory.free && memory.free <= memory.total, "{memory:?}");
    }
}
