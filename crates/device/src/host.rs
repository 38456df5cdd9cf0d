//! The host's memory, which is a CPU rank's device memory.

use std::fs;
use std::path::Path;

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
/// Page cache counts as free. Linux only.
pub fn host_memory() -> Result<Memory, Error> {
    host_memory_under("/")
}

/// Like [`host_memory`], with `proc` and `sys` mounted under `root`.
pub fn host_memory_under(root: impl AsRef<Path>) -> Result<Memory, Error> {
    let root = root.as_ref();
    let path = root.join("proc/meminfo");
    let meminfo = fs::read_to_string(&path).map_err(|cause| Error::unreadable(&path, cause))?;
    let bytes = |name| match field(&meminfo, name) {
        Some(kibibytes) => Ok(kibibytes.saturating_mul(1024)),
        None => Err(Error::unreadable(&path, format_args!("it has no line `{name}`"))),
    };
    let (mut total, mut free) = (bytes("MemTotal:")?, bytes("MemAvailable:")?);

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
    Ok(Memory { total, used: total.saturating_sub(free), free })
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
