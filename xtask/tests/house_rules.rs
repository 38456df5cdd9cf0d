//! The rules in docs/architecture.md that a program can check.

use std::process::Command;

use serde_json::Value;

/// Each library, and the only crates of ours that it may depend on.
const LAYERS: &[(&str, &[&str])] = &[
    ("dist-core", &[]),
    ("dist-topology", &[]),
    ("dist-affinity", &[]),
    ("dist-device", &[]),
    ("dist-env", &["dist-core"]),
    ("dist-net", &["dist-core"]),
    ("dist-store", &["dist-core", "dist-net"]),
    ("dist-status", &["dist-core", "dist-net"]),
    ("dist-etcd", &["dist-core", "dist-env", "dist-net", "dist-store"]),
    ("dist-plugin", &["dist-core"]),
    ("dist-cpu", &["dist-core", "dist-net"]),
    ("dist-nccl", &["dist-core"]),
    ("dist-mpi", &["dist-core"]),
    ("dist-cpu-plugin", &["dist-cpu", "dist-plugin"]),
    ("dist-nccl-plugin", &["dist-nccl", "dist-plugin"]),
    ("dist-mpi-plugin", &["dist-core", "dist-mpi", "dist-plugin"]),
    ("dist-candle", &["dist-core", "dist-nccl"]),
    (
        "dist-launch",
        &["dist-core", "dist-env", "dist-etcd", "dist-net", "dist-status", "dist-store"],
    ),
    ("dist-rpc", &["dist-core", "dist-env", "dist-net", "dist-store"]),
    ("dist-test", &["dist-core", "dist-device", "dist-launch", "dist-runtime", "dist-store"]),
];

/// These put the others together, and may know any of them.
const FRONT_DOORS: &[&str] = &["dist-runtime", "dist-cli", "dist-python"];

fn workspace_of(folder: &str) -> Value {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(format!("{}/../{folder}", env!("CARGO_MANIFEST_DIR")));
    let output = cargo.args(["metadata", "--no-deps", "--format-version", "1"]).output().unwrap();
    serde_json::from_slice(&output.stdout).unwrap()
}

/// The main workspace, with the one library that is built apart from it.
fn metadata() -> Value {
    let (mut metadata, apart) = (workspace_of("."), workspace_of("crates/candle"));
    let (_, candle) = packages(&apart).find(|(name, _)| *name == "dist-candle").unwrap();
    metadata["packages"].as_array_mut().unwrap().push(candle.clone());
    metadata
}

fn packages(metadata: &Value) -> impl Iterator<Item = (&str, &Value)> {
    let all = metadata["packages"].as_array().unwrap().iter();
    all.map(|package| (package["name"].as_str().unwrap(), package))
}

fn dependencies(package: &Value) -> impl Iterator<Item = &str> {
    let all = package["dependencies"].as_array().unwrap().iter();
    all.filter(|dependency| dependency["kind"] != "dev").map(|it| it["name"].as_str().unwrap())
}

#[test]
fn each_crate_knows_only_the_layers_below_it() {
    let metadata = metadata();
    let mut checked = 0;
    for (name, package) in packages(&metadata).filter(|(name, _)| !FRONT_DOORS.contains(name)) {
        let Some((_, allowed)) = LAYERS.iter().find(|(layer, _)| *layer == name) else {
            assert_eq!(
                package["publish"],
                Value::Array(Vec::new()),
                "{name} has no place in LAYERS"
            );
            continue;
        };
        for ours in dependencies(package).filter(|dependency| dependency.starts_with("dist-")) {
            assert!(allowed.contains(&ours), "{name} must not depend on {ours}");
        }
        checked += 1;
    }
    assert_eq!(checked, LAYERS.len(), "LAYERS names a crate that does not exist");
}

#[test]
fn sockets_and_async_runtimes_stay_where_they_belong() {
    for (name, package) in packages(&metadata()) {
        let is_pure = ["dist-core", "dist-topology", "dist-env"].contains(&name);
        for dependency in dependencies(package) {
            assert!(
                !is_pure || !["mio", "socket2"].contains(&dependency),
                "{name} uses {dependency}"
            );
            assert!(
                ["dist-examples", "dist-etcd"].contains(&name) || dependency != "tokio",
                "{name} uses an async runtime"
            );
        }
    }
}

#[test]
fn the_default_build_needs_no_system_library_and_no_candle() {
    let metadata = metadata();
    let defaults = metadata["workspace_default_members"].as_array().unwrap();
    // The stand-in is built as a dependency of the tests that load it.
    for (name, package) in packages(&metadata).filter(|(name, _)| *name != "dist-nccl-stand-in") {
        let is_left_out =
            ["dist-etcd", "dist-mpi", "dist-mpi-plugin", "dist-candle", "dist-python"]
                .contains(&name);
        assert_eq!(defaults.contains(&package["id"]), !is_left_out, "{name}");
    }
    assert!(!include_str!("../../Cargo.lock").contains("candle"));
}

#[test]
fn every_crate_takes_the_workspaces_lints_licence_and_rust_version() {
    let metadata = metadata();
    for (name, package) in packages(&metadata) {
        for key in ["version", "license", "rust_version"] {
            assert_eq!(package[key], metadata["packages"][0][key], "the {key} of {name}");
        }
        let manifest = std::fs::read_to_string(package["manifest_path"].as_str().unwrap()).unwrap();
        for line in ["[lints]\nworkspace = true", "license.workspace", "rust-version.workspace"] {
            assert!(manifest.contains(line), "{name} lacks {line:?}");
        }
    }
}

#[test]
fn libraries_warn_through_the_macros_that_need_no_subscriber() {
    // A plugin's own side always has a subscriber, which passes events to the host.
    let (mut lost, mut paths) = (Vec::new(), Vec::new());
    for (_, package) in packages(&metadata()).filter(|(name, _)| !name.ends_with("plugin")) {
        let manifest = std::path::Path::new(package["manifest_path"].as_str().unwrap());
        paths.push(manifest.with_file_name("src"));
    }
    while let Some(path) = paths.pop() {
        if path.is_dir() {
            paths.extend(path.read_dir().unwrap().map(|entry| entry.unwrap().path()));
        } else if let Ok(text) = std::fs::read_to_string(&path)
            && ["tracing::warn!", "tracing::error!"].iter().any(|call| text.contains(call))
        {
            lost.push(path);
        }
    }
    assert!(lost.is_empty(), "use dist_core::log::warn! or error! in {lost:?}");
}
