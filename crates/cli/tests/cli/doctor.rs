//! `distctl doctor`.

use std::path::Path;
use std::process::Command;

use dist_core::ReduceOp;
use serde_json::Value;

/// The exit code, standard output and standard error of a run in `directory`.
fn doctor(directory: &Path, variables: &[(&str, &str)], args: &[&str]) -> (i32, String, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_distctl"));
    command.env_remove("DIST_PLUGIN_PATH").envs(variables.iter().copied());
    let output = command.current_dir(directory).arg("doctor").args(args).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
}

#[track_caller]
fn assert_row(json: &str, kind: &str, name: &str, usable: bool, phrase: &str) {
    let rows: Vec<Value> = serde_json::from_str(json).unwrap();
    let matches = |row: &Value| {
        (row["kind"] == kind && row["name"] == name && row["usable"] == usable)
            && row["detail"].as_str().unwrap().contains(phrase)
    };
    assert!(rows.iter().any(matches), "no {kind} {name} with {phrase:?} in {rows:#?}");
}

#[test]
fn it_lists_what_works_and_says_why_the_rest_does_not() {
    let here = tempfile::tempdir().unwrap();
    let hidden = [("CUDA_VISIBLE_DEVICES", "-1"), ("HIP_VISIBLE_DEVICES", "-1")];
    let (code, json, _) = doctor(here.path(), &hidden, &["--json"]);
    assert_eq!(code, 0);
    assert_row(&json, "backend", "cpu", true, "built in");
    assert_row(&json, "transport", "tcp", true, "between hosts");
    assert_row(&json, "device", "-", false, "no ");
    let mpi = cfg!(feature = "mpi");
    assert_row(&json, "backend", "mpi", mpi, if mpi { "MPI" } else { "cargo feature `mpi`" });
    let (_, table, _) = doctor(here.path(), &[], &[]);
    assert!(table.starts_with("backend    cpu   ok  built in: "), "{table}");

    let (code, _, errors) = doctor(here.path(), &[("DIST_TIMEOUT", "soon")], &[]);
    assert!(code == 1 && errors.contains("DIST_TIMEOUT"), "{errors}");
}

#[test]
#[cfg(all(feature = "plugin", target_os = "linux"))]
fn plugins_are_tried_but_never_from_the_current_directory() {
    let here = tempfile::tempdir().unwrap();
    let (here, path) = (here.path(), here.path().to_str().unwrap());
    std::fs::write(here.join("libdist_junk_plugin.so"), "junk").unwrap();
    let plugin = concat!(env!("CARGO_MANIFEST_DIR"), "/../plugin");
    let mut cc = Command::new("cc");
    cc.args(["-shared", "-fPIC", "-Iinclude", "examples/board.c", "-o"]).current_dir(plugin);
    let Ok(status) = cc.arg(here.join("libdist_board_plugin.so")).status() else {
        dist_test::skip!("needs a C compiler");
    };
    assert!(status.success());

    let json = |variables| doctor(here, variables, &["--json"]).1;
    let by_name = [("DIST_PLUGIN_PATH", path)];
    assert_row(&json(&by_name), "plugin", "board", true, "a shared file");
    assert_row(&json(&by_name), "plugin", "junk", false, "no shared library");
    let file = "./libdist_board_plugin.so";
    let by_path = [("DIST_BACKEND", file)];
    assert_row(&json(&by_path), "plugin", file, true, "a shared file");
    assert_row(&json(&[]), "plugin", "-", false, "names no directory");
    assert_row(&json(&[("DIST_PLUGIN_PATH", ":.")]), "plugin", "-", false, "not an absolute path");

    std::fs::write(here.join("dist.toml"), format!("plugin_path = {path:?}")).unwrap();
    assert_row(&json(&[]), "plugin", "board", false, "DIST_CONFIG=./dist.toml");
    assert_row(&json(&[("DIST_CONFIG", "./dist.toml")]), "plugin", "board", true, "a shared file");
}

#[test]
fn it_reads_flight_records_and_says_where_the_ranks_diverged() {
    let here = tempfile::tempdir().unwrap();
    let (here, flight) = (here.path(), here.path().join("flight"));
    let store = std::sync::Arc::new(dist_core::MemoryStore::new());
    std::thread::scope(|threads| {
        for rank in 0..3 {
            let init = dist_runtime::Init::new().rank(rank).world_size(3).store(store.clone());
            let init = init.set("flight_dir", flight.display());
            threads.spawn(move || {
                let op = if rank == 2 { ReduceOp::Max } else { ReduceOp::Sum };
                init.connect().unwrap().all_reduce(&mut [1.0_f32], op).unwrap_err();
            });
        }
    });
    std::fs::write(flight.join("notes.txt"), "no record").unwrap();
    let (code, report, errors) = doctor(here, &[], &["flight"]);
    assert_eq!((code, &*errors), (0, ""));
    for phrase in ["the ranks made different calls", "rank 2: all_reduce #1 (f32, max", "doctor.rs"]
    {
        assert!(report.contains(phrase), "{report}");
    }

    let (code, partial, errors) = doctor(here, &[], &["flight", "flight/notes.txt", "absent"]);
    assert_eq!((code, partial), (1, report));
    assert!(
        errors.contains("notes.txt is no flight record") && errors.contains("absent"),
        "{errors}"
    );
    let (code, _, errors) = doctor(here, &[], &["."]);
    assert!(code == 1 && errors.contains("DIST_FLIGHT_DIR"), "{errors}");
}
