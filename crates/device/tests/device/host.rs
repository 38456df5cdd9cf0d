use dist_device::host_memory_under;

use crate::write;

const GIB: u64 = 1 << 30;

/// Total and free memory of a 64 GiB host that has 48 GiB available.
fn memory(cgroups: &str, files: &[(&str, String)]) -> (u64, u64) {
    let root = tempfile::tempdir().unwrap();
    let meminfo = "MemTotal: 67108864 kB\nMemFree: 1024 kB\nMemAvailable: 50331648 kB";
    write(root.path(), "proc/meminfo", meminfo);
    write(root.path(), "proc/self/cgroup", cgroups);
    for (path, text) in files {
        write(root.path(), &format!("sys/fs/cgroup/{path}"), text);
    }
    let memory = host_memory_under(root.path()).unwrap();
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
#[cfg(target_os = "linux")]
fn this_host_has_memory() {
    let memory = dist_device::host_memory().unwrap();
    assert!(0 < memory.free && memory.free <= memory.total, "{memory:?}");
}
