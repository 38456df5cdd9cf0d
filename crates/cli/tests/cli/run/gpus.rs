//! Counting GPUs, with a stand-in for NVIDIA's driver.

#[path = "../../../../device/tests/device/machine.rs"]
mod machine;

use super::{Ended, run};

const RANKS: &str = "distctl run -n gpu sh -c 'echo $LOCAL_RANK'";

/// Runs scripts on one of the stand-in's machines.
fn on(machine: &str) -> impl Fn(&str) -> Ended + use<> {
    let libraries = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    machine::install(machine, libraries.path());
    move |script| {
        let path = libraries.path().display();
        run(&format!("unset CUDA_VISIBLE_DEVICES; export LD_LIBRARY_PATH='{path}'; {script}"))
    }
}

#[test]
fn there_is_a_rank_for_each_device_that_cuda_lists() {
    let (older, newer) = (on("r535"), on("r570"));
    let cases = [
        ("", 1, 5),
        ("CUDA_VISIBLE_DEVICES=0,1", 2, 2),
        ("CUDA_VISIBLE_DEVICES=0,3", 1, 3),
        ("CUDA_VISIBLE_DEVICES=MIG-11,MIG-33", 1, 2),
        ("CUDA_VISIBLE_DEVICES=MIG-33,MIG-55", 1, 1),
    ];
    for (variable, on_older, on_newer) in cases {
        let script = format!("{variable} {RANKS}");
        let counts = (older(&script).lines().len(), newer(&script).lines().len());
        assert_eq!(counts, (on_older, on_newer), "{variable}");
    }
    newer(&format!("CUDA_VISIBLE_DEVICES= {RANKS}")).assert_fails(1, &["no GPU is visible"]);
    newer(&format!("STAND_IN_INIT=fails {RANKS}")).assert_fails(1, &["not yet initialized", "802"]);
    newer(&format!("STAND_IN_INIT=hangs DIST_TIMEOUT=0.5 {RANKS}"))
        .assert_fails(1, &["did not answer within 500ms"]);
    newer("STAND_IN_INIT=fails distctl run -n auto false")
        .assert_fails(1, &["as if there were no"]);

    let launchers_libraries = newer("distctl run -n gpu --pin sh -c 'cat /proc/$PPID/maps'").out;
    assert!(launchers_libraries.contains("distctl") && !launchers_libraries.contains("libcuda"));
}

#[test]
fn ordinals_are_cudas_when_it_puts_the_fastest_gpu_first() {
    let mixed = on("mixed");
    let devices = |script: &str| -> Vec<String> {
        let table = mixed(&format!("{script} distctl affinity --gpus")).lines();
        table.iter().take(3).map(|row| row.split_whitespace().nth(1).unwrap().into()).collect()
    };
    assert_eq!(devices(""), ["0000:3e:00.0", "0000:3b:00.0", "0000:3d:00.0"]);
    let by_address = devices("CUDA_DEVICE_ORDER=PCI_BUS_ID");
    assert_eq!(by_address, ["0000:3b:00.0", "0000:3d:00.0", "0000:3e:00.0"]);
    let pinned = mixed("CUDA_VISIBLE_DEVICES=0 distctl run -n 2 --pin true");
    assert_eq!(pinned.err.matches("0000:3e:00.0").count(), 2, "{pinned:?}");
}

#[test]
fn jetson_has_one_gpu_with_no_address_with_or_without_nvml() {
    let orin = on("orin");
    for set_up in ["true", "rm \"$LD_LIBRARY_PATH/libnvidia-ml.so.1\""] {
        assert_eq!(orin(&format!("{set_up}; {RANKS}")).lines(), ["0"]);
        assert!(orin("distctl affinity --gpus").lines()[0].starts_with("0           -  "));
        let doctor = orin("distctl doctor | grep ^device").out;
        assert!(doctor.contains(" ok ") && doctor.contains("the host's"), "{doctor}");
    }
}
