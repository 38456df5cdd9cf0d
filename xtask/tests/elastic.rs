//! The training example loses a host, goes on, takes a new one in, and has the weights of one process.

use std::path::Path;
use std::process::Command;

use dist_test::skip;

fn succeeds(line: &str) -> bool {
    Command::new("sh").args(["-c", line]).output().unwrap().status.success()
}

fn run(scenario: &str) {
    if !succeeds("unshare --net ip link add x type veth peer y") {
        skip!("network namespaces need root and iproute2");
    }
    let xtask = Path::new(env!("CARGO_BIN_EXE_xtask"));
    let built = xtask.parent().unwrap();
    assert!(
        built.join("elastic_training").exists(),
        "test the whole workspace, to build the example"
    );
    let mut command = Command::new(xtask);
    let output = command
        .args(["chaos-nodes", "--scenario", scenario, "--built"])
        .arg(built)
        .output()
        .unwrap();
    let (summary, log) =
        (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(
        output.status.success() && summary.contains("1 finished, 1 shrank, 1 grew"),
        "{summary}{log}"
    );
}

#[test]
fn a_host_that_is_killed_is_replaced() {
    run("killed");
}

#[test]
fn a_host_whose_link_is_cut_is_replaced() {
    run("cut");
}

#[test]
#[cfg(feature = "etcd")]
fn node_0_is_replaced_although_it_had_a_member_of_etcd() {
    if !succeeds("etcd --version") {
        skip!("etcd is not installed");
    }
    run("etcd");
}
