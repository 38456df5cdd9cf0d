//! Builds the stand-in for NVIDIA's driver. Other crates' tests share this file.

use std::path::Path;
use std::process::Command;

/// Puts NVML and CUDA into `directory`, as they behave on one of `driver_stand_in.rs`'s machines.
pub(crate) fn install(machine: &str, directory: &Path) {
    let nvml = directory.join("libnvidia-ml.so.1");
    std::fs::create_dir_all(directory).unwrap();
    let built = Command::new("rustc")
        .args(["--edition=2021", "--crate-type=cdylib", "-o"])
        .arg(&nvml)
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/../device/tests/device/driver_stand_in.rs"))
        .env("MACHINE", machine)
        .status();
    assert!(built.unwrap().success());
    std::fs::copy(nvml, directory.join("libcuda.so.1")).unwrap();
}
