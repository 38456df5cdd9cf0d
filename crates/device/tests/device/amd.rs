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
        let bank = format!("class/kfd/kfd/topology/nodes/{}/mem_banks/0/properties", 8 + gpu);
        write(sysfs.path(), &bank, format!("heap_type 1\nsize_in_bytes {}", 64u64 << 30));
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

const GIB: u64 = 1 << 30;
const CARD: &str = "bus/pci/devices/0000:1b:00.0";

/// The nodes of a card in CPX mode, with 24 GiB each, and two processes that hold 9 GiB of them.
fn eight_partitions(location: impl Fn(u64) -> u64) -> TempDir {
    let sysfs = tempfile::tempdir().unwrap();
    let kfd =
        |path: &str, text: String| write(sysfs.path(), &format!("class/kfd/kfd/{path}"), text);
    for partition in 0..8 {
        let (node, location) = (format!("topology/nodes/{partition}"), location(partition));
        kfd(&format!("{node}/properties"), format!("simd_count 152\nlocation_id {location}"));
        kfd(&format!("{node}/gpu_id"), (500 + partition).to_string());
        kfd(&format!("{node}/mem_banks/0/properties"), format!("size_in_bytes {}", 24 * GIB));
    }
    for (file, gibibytes) in [("70/vram_501", 2), ("70/vram_507", 4), ("71/vram_501", 3)] {
        kfd(&format!("proc/{file}"), (gibibytes * GIB).to_string());
    }
    sysfs
}

fn free_gibibytes(gpus: &Gpus) -> Vec<u64> {
    gpus.iter().map(|gpu| gpu.memory().unwrap().free / GIB).collect()
}

#[test]
fn a_partition_has_its_cards_address_and_its_own_memory() {
    for shift in [0, 28] {
        let sysfs = eight_partitions(|partition| 0x1b00 | partition << shift);
        write(sysfs.path(), &format!("{CARD}/mem_info_vram_total"), 192 * GIB);
        write(sysfs.path(), &format!("{CARD}/mem_info_vram_used"), 10 * GIB);
        // Another device may really be the next function.
        write(sysfs.path(), "bus/pci/devices/0000:1b:00.1/numa_node", 0);
        let gpus = Gpus::from_sysfs(sysfs.path()).unwrap();
        assert_eq!(Vec::from_iter(gpus.iter().map(|gpu| gpu.pci_id())), ["0000:1b:00.0"; 8]);
        assert_eq!(free_gibibytes(&gpus), [24, 19, 24, 24, 24, 24, 24, 20]);
        let chosen = under(&gpus, &[("HIP_VISIBLE_DEVICES", "7,1")]);
        let memory = chosen[1].memory().unwrap();
        assert_eq!((memory.total, memory.used), (24 * GIB, 5 * GIB));

        write(sysfs.path(), &format!("{CARD}/mem_info_vram_used"), 190 * GIB);
        assert_eq!(free_gibibytes(&chosen), [2, 2], "no more than the card has left");
    }
}

#[test]
fn the_partitions_of_an_apu_need_no_figures_from_the_card() {
    let sysfs = eight_partitions(|partition| 0x1b00 | partition);
    let gpus = Gpus::from_sysfs(sysfs.path()).unwrap();
    assert_eq!(free_gibibytes(&gpus)[..2], [24, 19]);
}

#[test]
fn whole_gpus_may_be_functions_of_one_slot() {
    let sysfs = eight_partitions(|function| 0x1b00 | function);
    for function in 0..8 {
        let card = format!("bus/pci/devices/0000:1b:00.{function}");
        write(sysfs.path(), &format!("{card}/mem_info_vram_total"), 24 * GIB);
        write(sysfs.path(), &format!("{card}/mem_info_vram_used"), function * GIB);
    }
    let gpus = Gpus::from_sysfs(sysfs.path()).unwrap();
    assert_eq!(gpus[5].pci_id(), "0000:1b:00.5");
    assert_eq!(free_gibibytes(&gpus), [24, 23, 22, 21, 20, 19, 18, 17]);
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
