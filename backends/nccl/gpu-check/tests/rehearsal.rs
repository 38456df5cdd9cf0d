//! Runs `gpu-check` on the stand-in, so that its own faults do not wait for a GPU to be found.
#![cfg(target_os = "linux")]

use std::process::Command;

fn run(gpus: Option<&str>, arguments: &[&str]) -> (Option<i32>, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_gpu-check"));
    if let Some(gpus) = gpus {
        let stand_in = dist_nccl_stand_in::path();
        command.env("LD_PRELOAD", &stand_in).env("DIST_NCCL_LIBRARY", stand_in);
        command.env("STAND_IN_GPUS", gpus);
    }
    let output = command.args(arguments).output().unwrap();
    (output.status.code(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[track_caller]
fn assert_ends((code, printed): (Option<i32>, String), expected: i32, parts: &[&str]) {
    assert_eq!(code, Some(expected), "{printed}");
    for part in parts {
        assert!(printed.contains(part), "{part:?} is not in:\n{printed}");
    }
}

#[test]
fn the_checks_of_calls_pass_with_processes_that_share_one_gpu() {
    let checks = "conformance,deterministic,graph,deterministic-graph,overhead";
    let parts =
        ["is stand-in", "correctness only", "calls match", "overhead", "5 passed, 0 failed"];
    assert_ends(run(Some("1"), &["--only", checks]), 0, &parts);
}

#[test]
fn a_killed_or_idle_process_is_named_and_survivors_go_on() {
    let parts = ["waiting for rank 1", "after the kill: rank 1", "after the kill: rank 2"];
    assert_ends(run(Some("2"), &["--only", "deadline,killed-peer,shrink"]), 0, &parts);
}

#[test]
fn a_check_that_fails_is_reported_and_the_next_one_runs() {
    // No NVML agrees with the stand-in.
    let parts = ["FAILED  nvml", "ok      graph", "1 passed, 1 failed"];
    assert_ends(run(Some("2"), &["--only", "nvml,graph"]), 1, &parts);
}

#[test]
fn a_driver_without_gpus_is_explained() {
    assert_ends(run(Some("0"), &[]), 1, &["no CUDA-capable device", "CUDA_VISIBLE_DEVICES"]);
}

#[test]
fn a_host_without_a_driver_or_nccl_is_told_of_both() {
    let ended = run(None, &["--library", "/nowhere"]);
    // A host with a driver can only lack NCCL.
    if !std::path::Path::new("/proc/driver/nvidia").exists() {
        assert!(["libcuda.so.1", "nvidia-smi"].iter().any(|it| ended.1.contains(it)), "{ended:?}");
    }
    assert_ends(ended, 1, &["cannot load NCCL", "/nowhere", "pip install"]);
}
