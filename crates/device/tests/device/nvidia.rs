use std::sync::LazyLock;

use dist_device::{ErrorKind, Gpus, Vendor};

use crate::{indices, machine, under};

static ALL: LazyLock<Gpus> = LazyLock::new(|| gpus_of("r570"));

fn gpus_of(machine: &str) -> Gpus {
    let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    machine::install(machine, directory.path());
    Gpus::from_nvml(directory.path().join("libnvidia-ml.so.1")).unwrap()
}

fn visible(list: &str) -> Gpus {
    under(&ALL, &[("CUDA_VISIBLE_DEVICES", list)])
}

#[test]
fn lists_the_permitted_gpus_with_their_addresses_and_memory() {
    let addresses: Vec<_> = ALL.iter().map(|gpu| gpu.pci_id()).collect();
    assert_eq!(addresses, ["0000:3b:00.0", "0000:3d:00.0", "0000:3e:00.0", "0000:3f:00.0"]);
    assert_eq!(ALL[0].vendor(), Vendor::Nvidia);
    let memory = visible("2,0")[0].memory().unwrap();
    assert_eq!((memory.total, memory.used, memory.free), (80 << 30, 3 << 30, 77 << 30));
}

#[test]
fn the_list_is_read_as_cuda_reads_it() {
    let cases: &[(&str, &[usize])] = &[
        ("", &[]),
        ("-1", &[]),
        ("NoDevFiles", &[]),
        ("0,-1,2", &[0]),
        ("2,1", &[2, 1]),
        (" 2 , +1 ,", &[2, 1]),
        ("1gpu2,2ampere", &[1, 2]),
        ("0,9,1", &[0]),
        ("0,1,0", &[]),
        ("GPU-8932f937-d72c-4106-c12f-20bd9faed9f6", &[0]),
        ("GPU-5E3B,GPU-89a", &[2, 1]),
        ("GPU-5e,GPU-89", &[2]),
        ("GPU-ffff,GPU-5e", &[]),
        ("GPU-5e,0", &[2]),
        ("MIG-33cc44dd-0000-5000-8000-000000000005", &[3]),
        ("MIG-GPU-c4d2e6a8-0000-4000-8000-000000000003/1/0", &[3]),
    ];
    for (list, expected) in cases {
        assert_eq!(indices(&visible(list)), *expected, "{list:?}");
    }
    assert_eq!(indices(&under(&ALL, &[("HIP_VISIBLE_DEVICES", "1")])), [0, 1, 2, 3, 3]);
}

#[test]
fn a_mig_instance_has_its_own_memory_and_its_parents_address() {
    let named = &visible("MIG-33cc")[0];
    assert_eq!((named.pci_id(), named.memory().unwrap().used), ("0000:3f:00.0", 6 << 30));
    assert_eq!(visible("3")[0].memory().unwrap().used, 5 << 30, "the first instance");
}

#[test]
fn how_many_mig_instances_are_visible_depends_on_the_driver() {
    let older = gpus_of("r535");
    let uuids = |all: &Gpus, list: Option<&str>| {
        let visible = under(all, list.map(|list| ("CUDA_VISIBLE_DEVICES", list)).as_slice());
        visible.iter().map(|gpu| &gpu.uuid().unwrap()[..6]).collect::<Vec<_>>().join(" ")
    };
    let cases = [
        (None, "MIG-11", "GPU-89 GPU-89 GPU-5e MIG-11 MIG-33"),
        (Some("2,0"), "GPU-5e GPU-89", "GPU-5e GPU-89"),
        (Some("2,3"), "MIG-11", "GPU-5e MIG-11 MIG-33"),
        (Some("MIG-55,MIG-33,MIG-11"), "MIG-55", "MIG-55 MIG-11"),
    ];
    for (list, on_older, on_newer) in cases {
        assert_eq!([uuids(&older, list), uuids(&ALL, list)], [on_older, on_newer], "{list:?}");
    }
}

#[test]
#[cfg(target_os = "linux")]
fn an_integrated_gpu_has_the_hosts_memory_and_maybe_no_address() {
    for (machine, place) in [("gb10", "GPU 0 at 0000:3b:00.0"), ("orin", "GPU 0")] {
        let gpu = &under(&gpus_of(machine), &[("CUDA_VISIBLE_DEVICES", "GPU-8932")])[0];
        assert_eq!(gpu.to_string(), format!("{place} (GPU-8932f937-d72c-4106-c12f-20bd9faed9f6)"));
        assert_eq!(gpu.memory().unwrap().total, dist_device::host_memory().unwrap().total);
    }
    let withheld = ALL[3].memory().unwrap_err().to_string();
    assert!(withheld.contains("permission"), "only \"not supported\" means the host's: {withheld}");
}

#[test]
fn every_local_rank_uses_the_only_visible_gpu() {
    for local_rank in 0..8 {
        assert_eq!(visible("2").ordinal_for(local_rank), Ok(0));
    }
}

#[test]
fn three_gpus_serve_three_ranks_and_a_fourth_sees_the_list() {
    let gpus = visible("2,0,1");
    for local_rank in 0..3 {
        assert_eq!(gpus.ordinal_for(local_rank), Ok(local_rank));
    }
    let error = gpus.ordinal_for(3).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NoSuchDevice);
    for part in ["device 3", "CUDA_VISIBLE_DEVICES=\"2,0,1\"", "0: GPU 2 at 0000:3e:00.0"] {
        assert!(error.to_string().contains(part), "{error}");
    }
    assert!(visible("").ordinal_for(0).unwrap_err().to_string().contains("0 GPUs"));
}

#[test]
fn a_missing_library_means_no_driver() {
    let error = Gpus::from_nvml("/nowhere/libnvidia-ml.so.1").unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NoDriver);
    assert!(error.to_string().contains("/nowhere/libnvidia-ml.so.1"), "{error}");
}
