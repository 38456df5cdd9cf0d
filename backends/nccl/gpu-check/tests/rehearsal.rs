//! Runs `gpu-check` on the stand-in, so that its own faults do not wait for a GPU to be found.
#![cfg(target_os = "linux")]

use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use dist_nccl_stand_in::install;

fn run(gpus: Option<&str>, arguments: &[&str]) -> (Option<i32>, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_gpu-check"));
    if let Some(gpus) = gpus {
        let stand_in = dist_nccl_stand_in::path();
        command.env("LD_PRELOAD", &stand_in).env("DIST_NCCL_LIBRARY", stand_in);
        command.env("STAND_IN_GPUS", gpus);
    }
    finish(command.args(arguments))
}

fn finish(command: &mut Command) -> (Option<i32>, String) {
    let output = command.output().unwrap();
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
fn the_checks_of_streams_and_first_messages_pass() {
    let checks = "per-thread-stream,order,first-messages,new-peer,crossed-sends";
    assert_ends(run(Some("4"), &["--only", checks, "--ranks", "2"]), 0, &["5 passed, 0 failed"]);
}

#[test]
fn started_calls_keep_their_order_and_a_mismatch_is_named() {
    let parts = ["rank 2: all_reduce #2 (i32, sum, count 4096)", "2 passed, 0 failed"];
    assert_ends(run(Some("3"), &["--only", "started,mismatch"]), 0, &parts);
}

#[test]
fn failures_in_a_call_or_a_split_reach_every_rank() {
    let parts = ["did not connect within 1s", "no room for this group", "2 passed, 0 failed"];
    assert_ends(run(Some("3"), &["--only", "failure-in-flight,failed-split"]), 0, &parts);
}

#[test]
fn an_old_nccl_is_passed_over_with_a_warning_unless_the_program_is_linked_with_it() {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let folder = folder.path();
    let old = install(&folder.join("lib"), "2.26.6").unwrap();
    let wheel = install(&folder.join("nvidia/nccl/lib"), "2.28.9").unwrap();
    // `printf` is built into the shell, so `PATH` needs nothing else.
    let python = folder.join("python3");
    std::fs::write(&python, format!("#!/bin/sh\nprintf '%s\\n' '{}'", folder.display())).unwrap();
    std::fs::set_permissions(python, PermissionsExt::from_mode(0o755)).unwrap();
    let run = |driver| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_gpu-check"));
        command.env("PATH", folder).env("LD_LIBRARY_PATH", folder.join("lib"));
        command.env("LD_PRELOAD", driver).env_remove("DIST_NCCL_LIBRARY");
        finish(command.args(["--only", "overhead", "--ranks", "2"]))
    };
    let chosen = format!("NCCL 2.28.9 ({})", wheel.display());
    let parts = ["passed over", "is NCCL 2.26.6, but 2.27.0 or later", &chosen, "1 passed"];
    assert_ends(run(&wheel), 0, &parts);
    assert_ends(run(&old), 1, &["is NCCL 2.28.9, but the program is linked with NCCL 2.26.6"]);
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
