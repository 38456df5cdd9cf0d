use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use dist_affinity::CpuSet;
use serde_json::Value;

fn affinity(flags: &str, machine: Option<&Path>) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_distctl"));
    command.args(["affinity", "--json"]).args(flags.split_whitespace());
    if let Some(machine) = machine {
        command.arg("--machine").arg(machine);
    }
    command.output().unwrap()
}

/// Each rank's CPUs and node, as `0-3@0`.
fn plan(flags: &str, machine: Option<&Path>) -> Vec<String> {
    let output = affinity(flags, machine);
    assert!(output.status.success(), "{output:?}");
    let ranks: Vec<Value> = serde_json::from_slice(&output.stdout).unwrap();
    let describe = |(rank, entry): (usize, &Value)| {
        assert_eq!(entry["local_rank"], rank);
        let cpus: Vec<usize> = serde_json::from_value(entry["cpus"].clone()).unwrap();
        format!("{}@{}", CpuSet::from_iter(cpus), entry["numa_node"])
    };
    ranks.iter().enumerate().map(describe).collect()
}

fn errors(output: Output) -> String {
    String::from_utf8(output.stderr).unwrap()
}

fn real_machine(name: &str) -> Option<PathBuf> {
    let machines = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/machines");
    Some(machines.join(name)).filter(|file| file.exists())
}

#[test]
#[cfg(target_os = "linux")]
fn this_machines_plan_stays_within_the_allowed_cpus() {
    let cpu = dist_affinity::allowed_cpus().unwrap().iter().last().unwrap();
    let ranks = plan(&format!("-n 3 --allowed {cpu},16000"), None);
    assert_eq!(ranks.len(), 3);
    assert!(ranks.iter().all(|rank| rank.starts_with(&format!("{cpu}@"))), "{ranks:?}");

    assert_eq!(plan("--devices abcd:ff:1f.7", None), ["@null"]);
    assert!(
        errors(affinity("--devices abcd:ff:1f.7", None)).contains("no PCI device abcd:ff:1f.7")
    );
}

#[test]
fn bad_arguments_name_the_cause() {
    for (flags, status, cause) in [
        ("--allowed 3-1", 2, "backwards"),
        ("--devices 0,1", 2, "no PCI id"),
        ("-n 0", 2, "-n"),
        ("-n 3 --devices 01:00.0,02:00.0", 1, "3 ranks"),
        ("--machine Cargo.toml", 1, "hwloc"),
    ] {
        let output = affinity(flags, None);
        assert_eq!(output.status.code(), Some(status), "{flags}");
        assert!(errors(output).contains(cause), "{flags}");
    }
}

#[test]
#[cfg_attr(not(feature = "hwloc"), ignore = "needs feature hwloc")]
fn a_server_with_uneven_gpus_per_socket() {
    let Some(file) = real_machine("32em64t-2n8c2t-pci-normalio.xml") else {
        dist_test::skip!("needs ../shared/machines");
    };
    let gpus = "--devices 0000:03:00.0,0000:83:00.0,0000:84:00.0";
    assert_eq!(plan(gpus, Some(&file)), ["0-7,16-23@0", "8-11,24-27@1", "12-15,28-31@1"]);
    assert_eq!(plan("-n 2", Some(&file)), ["0-7,16-23@0", "8-15,24-31@1"]);

    let in_container = format!("{gpus} --allowed 0-3");
    assert_eq!(plan(&in_container, Some(&file)), ["0-3@0", "@null", "@null"]);
    assert!(
        errors(affinity(&in_container, Some(&file))).contains("outside the allowed ones (0-3)")
    );
}

#[test]
#[cfg_attr(not(feature = "hwloc"), ignore = "needs feature hwloc")]
fn a_server_with_sparse_cpus_and_several_pci_domains() {
    let Some(file) = real_machine("power8gpudistances.xml") else {
        dist_test::skip!("needs ../shared/machines");
    };
    let ranks = plan("--devices 0002:01:00.0,0003:01:00.0,000a:01:00.0,000b:01:00.0", Some(&file));
    assert_eq!(ranks, ["0-1,8-9@0", "16-17,24-25@0", "80-81,88-89@1", "96-97,104-105@1"]);
}

#[test]
#[cfg_attr(not(feature = "hwloc"), ignore = "needs feature hwloc")]
fn a_server_with_more_gpus_than_cores() {
    let Some(file) = real_machine("nvidiaDGX2.xml") else {
        dist_test::skip!("needs ../shared/machines");
    };
    let buses = "34 36 39 3b 57 59 5c 5e b7 b9 bc be e0 e2 e5 e7".split(' ');
    let gpus: Vec<_> = buses.map(|bus| format!("{bus}:00.0")).collect();
    let expected = [["0@0", "1@0"].repeat(4), ["24@1", "25@1"].repeat(4)].concat();
    assert_eq!(plan(&format!("--devices {}", gpus.join(",")), Some(&file)), expected);
}
