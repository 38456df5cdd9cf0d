use dist_device::{ErrorKind, Gpus, Vendor};
use tempfile::TempDir;

use crate::{indices, under, write};

/// Eight CPU nodes, so that node numbers pass 9, then four GPUs in falling PCI order.
fn server() -> (TempDir, Gpus) {
    let sysfs = tempfile::tempdir().unwrap();
    let node = |number: u64, properties: String| {
        write(
            sysfs.path(),
            &format!("class/kfd/kfd/topology/nodes/{number}/properties"),
            properties,
        );
    };
    (0..8).for_each(|number| node(number, "cpu_cores_count 16\nsimd_count 0".into()));
    for gpu in 0..4 {
        let (bus, id) = (0xc3 - gpu, 0xdead_beef_0000 + gpu);
        let location = bus << 8 | 2 << 3;
        node(8 + gpu, format!("simd_count 416\nlocation_id {location}\ndomain 1\nunique_id {id}"));
        let device = format!("bus/pci/devices/0001:{bus:x}:02.0");
        write(sysfs.path(), &format!("{device}/mem_info_vram_total"), 64u64 << 30);
        write(sysfs.path(), &format!("{device}/mem_info_vram_used"), gpu << 30);
    }
    let gpus = Gpus::from_sysfs(sysfs.path()).unwrap();
    (sysfs, gpus)
}

#[test]
fn lists_gpus_in_the_kernels_order_and_rereads_their_memory() {
    let (sysfs, gpus) = server();
    assert_eq!(gpus.len(), 4);
    assert_eq!(gpus[3].vendor(), Vendor::Amd);
    assert_eq!(gpus[3].to_string(), "GPU 3 at 0001:c0:02.0 (GPU-0000deadbeef0003)");
    assert_eq!(gpus[3].memory().unwrap().free, 61 << 30);

    let used = "bus/pci/devices/0001:c0:02.0/mem_info_vram_used";
    write(sysfs.path(), used, 7);
    assert_eq!(gpus[3].memory().unwrap().used, 7);
    write(sysfs.path(), used, "junk");
    assert!(gpus[3].memory().unwrap_err().to_string().contains(used));
}

#[test]
fn hip_chooses_among_what_rocr_leaves() {
    let (_sysfs, gpus) = server();
    let [rocr, hip, cuda] = ["ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"];
    let visible = |variables: &[(&str, &str)]| indices(&under(&gpus, variables));
    assert_eq!(visible(&[]), [0, 1, 2, 3]);
    assert_eq!(visible(&[(rocr, "1,GPU-0000DEADBEEF0003")]), [1, 3]);
    assert_eq!(visible(&[(rocr, "3,2,1"), (hip, "2,0")]), [1, 3]);
    assert_eq!(visible(&[(rocr, "3,2"), (cuda, "1")]), [2]);
    assert_eq!(visible(&[(hip, "1"), (cuda, "2")]), [1]);
    assert_eq!(visible(&[(rocr, "1,1,2")]), [1]);
    assert_eq!(visible(&[(hip, "1,1,2")]), [1, 2]);
    for name in [rocr, hip, cuda] {
        assert_eq!(visible(&[(name, "0,-1,2")]), [0]);
        assert_eq!(visible(&[(name, "")]), []);
    }
}

#[test]
fn no_compute_topology_means_no_driver() {
    let empty = tempfile::tempdir().unwrap();
    assert_eq!(Gpus::from_sysfs(empty.path()).unwrap_err().kind(), ErrorKind::NoDriver);
}
