use std::fs;

use dist_affinity::{Error, Machine};

use crate::{device, planned};

fn read(files: &[(impl AsRef<str>, &str)]) -> Result<Machine, Error> {
    let sysfs = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let path = sysfs.path().join(name.as_ref());
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{text}\n")).unwrap();
    }
    Machine::from_sysfs(sysfs.path())
}

/// Nodes 0 and 8 have interleaved CPUs, of which 7 is offline. Node 252 has only memory.
fn server() -> Machine {
    let mut files = vec![("devices/system/cpu/online".to_owned(), "0-6")];
    for (node, cpus) in [(0, "0,2,4,6"), (8, "1,3,5,7"), (252, "")] {
        files.push((format!("devices/system/node/node{node}/cpulist"), cpus));
    }
    for (cpu, siblings) in ["0,4", "1,5", "2,6", "3", "0,4", "1,5", "2,6"].iter().enumerate() {
        files
            .push((format!("devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"), siblings));
    }
    for (bus, node) in ["0", "8", "252", "-1"].iter().enumerate() {
        files.push((format!("bus/pci/devices/{}/numa_node", device(bus)), node));
    }
    read(&files).unwrap()
}

#[test]
fn finds_nodes_cores_and_devices() {
    let devices = [0, 0, 1, 1].map(|bus| Some(device(bus)));
    assert_eq!(planned(&server(), "0-7", &devices), ["0,4@0", "2,6@0", "1,5@8", "3@8"]);
}

#[test]
fn devices_without_nearby_cpus_are_skipped_with_the_reason() {
    let expected = [
        "device 0000:02:00.0 is on NUMA node 252, which has no CPUs",
        "the NUMA node of device 0000:03:00.0 is unknown",
        "the machine has no PCI device 0000:04:00.0",
    ];
    assert_eq!(planned(&server(), "0-7", &[2, 3, 4].map(|bus| Some(device(bus)))), expected);
}

#[test]
fn a_kernel_without_numa_or_topology_is_one_node_of_single_threads() {
    let machine = read(&[("devices/system/cpu/online", "0-3")]).unwrap();
    assert_eq!(planned(&machine, "0-3", &[None; 2]), ["0-1@0", "2-3@0"]);
}

#[test]
fn an_unreadable_tree_names_the_file() {
    for files in [[("devices/system/cpu/online", "junk")], [("other", "")]] {
        assert!(read(&files).unwrap_err().to_string().contains("cpu/online"));
    }
}

#[test]
#[cfg(all(feature = "hwloc", target_os = "linux"))]
fn hwloc_and_sysfs_agree_on_this_machine() {
    let [sysfs, hwloc] = [Machine::from_sysfs("/sys").unwrap(), Machine::from_hwloc().unwrap()];
    let all = sysfs.cpus().to_string();
    let ranks = vec![None; sysfs.cpus().len()];
    assert_eq!(planned(&hwloc, &all, &ranks), planned(&sysfs, &all, &ranks));
}
