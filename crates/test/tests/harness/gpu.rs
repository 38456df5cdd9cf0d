use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use dist_core::ErrorKind;
use dist_device::Gpus;
use dist_test::wait_for_gpu_memory;

use crate::assert_mentions;

const MIB: u64 = 1 << 20;

fn device(sysfs: &Path, index: usize) -> PathBuf {
    sysfs.join(format!("bus/pci/devices/0000:0{}:00.0", index + 1))
}

fn set_used(sysfs: &Path, index: usize, bytes: u64) {
    let device = device(sysfs, index);
    fs::write(device.join("next"), bytes.to_string()).unwrap();
    fs::rename(device.join("next"), device.join("mem_info_vram_used")).unwrap();
}

/// AMD devices in a sysfs of our own making.
fn gpus_using(sysfs: &Path, used: &[u64]) -> Gpus {
    for (index, &used) in used.iter().enumerate() {
        let node = sysfs.join(format!("class/kfd/kfd/topology/nodes/{index}"));
        fs::create_dir_all(&node).unwrap();
        fs::create_dir_all(device(sysfs, index)).unwrap();
        let properties = format!("simd_count 1\nlocation_id {}\n", (index + 1) << 8);
        fs::write(node.join("properties"), properties).unwrap();
        fs::write(device(sysfs, index).join("mem_info_vram_total"), "17179869184").unwrap();
        set_used(sysfs, index, used);
    }
    Gpus::from_sysfs(sysfs).unwrap()
}

#[test]
fn the_wait_ends_when_every_device_is_under_the_threshold() {
    let sysfs = tempfile::tempdir().unwrap();
    let gpus = gpus_using(sysfs.path(), &[MIB, 900 * MIB]);
    wait_for_gpu_memory(&gpus[..1], 100 * MIB, Duration::ZERO).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            std::thread::sleep(Duration::from_millis(200));
            set_used(sysfs.path(), 1, 99 * MIB);
        });
        wait_for_gpu_memory(&gpus, 100 * MIB, Duration::from_secs(60)).unwrap();
        assert_eq!(gpus[1].memory().unwrap().used, 99 * MIB);
    });
}

#[test]
fn the_deadline_lists_each_device() {
    let sysfs = tempfile::tempdir().unwrap();
    let gpus = gpus_using(sysfs.path(), &[MIB, 900 * MIB]);
    let error = wait_for_gpu_memory(&gpus, 100 * MIB, Duration::from_millis(50)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Timeout);
    assert_mentions(
        error.message(),
        &["under 100.0 MiB", "01:00.0: 1.0 MiB", "02:00.0: 900.0 MiB"],
    );
}

#[test]
fn real_devices_can_be_read() {
    dist_test::skip_without_gpu!();
    let gpus = dist_device::visible().unwrap();
    wait_for_gpu_memory(&gpus, u64::MAX, Duration::ZERO).unwrap();
    assert_eq!(
        wait_for_gpu_memory(&gpus, 0, Duration::ZERO).unwrap_err().kind(),
        ErrorKind::Timeout
    );
}
