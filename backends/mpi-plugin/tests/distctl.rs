//! `distctl` under real launchers, with this package's library on its plugin path.
//!
//! It is the `distctl` that was last built. The tests in `rendezvous` pass with MPI built in too.

#[path = "../../mpi/tests/mpi/launcher.rs"]
mod launcher;

use std::path::PathBuf;
use std::process::{Command, Output};

use serde_json::Value;

const BENCH: [&str; 8] =
    ["bench", "--json", "--ops", "all_reduce", "--sizes", "8,4096", "--seconds", "0.01"];

fn built() -> PathBuf {
    std::env::current_exe().unwrap().parent().unwrap().to_owned()
}

fn distctl() -> PathBuf {
    let path = built().with_file_name("distctl");
    assert!(path.exists(), "run `cargo build -p dist-cli` first");
    path
}

fn command(program: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = launcher::command(program);
    command.env("DIST_PLUGIN_PATH", built()).env("DIST_TIMEOUT", "120");
    // Some jobs span hosts that share no memory.
    command.env("OMPI_MCA_btl", "self,tcp");
    command
}

fn bench(launcher: &mut Command, backend: &str) -> Output {
    launcher.arg(distctl()).args(BENCH).args(["--backend", backend]).output().unwrap()
}

/// `bench` checks its own sums. It would warn if the job listened beyond loopback with no token.
#[track_caller]
fn assert_ran(output: Output, ranks: usize) {
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && !errors.contains("token"), "{errors}");
    let lines = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>();
    assert_eq!(lines.map(|line| line.unwrap()["ranks"].clone()).collect::<Vec<_>>(), [ranks; 2]);
}

#[track_caller]
fn assert_refused(output: Output, phrase: &str) {
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && errors.contains(phrase), "{errors}");
}

#[test]
fn a_distctl_without_mpi_runs_it_once_the_plugin_is_there() {
    let mut absent = command("env");
    assert_refused(bench(absent.env_remove("DIST_PLUGIN_PATH"), "mpi"), "cargo feature `mpi`");
    assert_ran(bench(command("mpirun").args(["-n", "3"]), "mpi"), 3);
    let report = command(distctl()).arg("doctor").output().unwrap().stdout;
    assert!(String::from_utf8(report).unwrap().contains("ok  plugin: Open MPI"));
}

#[test]
fn ranks_that_no_mpi_launcher_started_are_told_so() {
    assert_refused(bench(command(distctl()).args(["run", "-n", "2"]), "mpi"), "one mpirun or srun");
}

mod rendezvous {
    use super::*;

    #[test]
    fn under_an_unknown_launcher_mpi_says_who_each_rank_is() {
        let mut mpirun = command("mpirun");
        mpirun.args(["-n", "3", "env", "-u", "OMPI_COMM_WORLD_RANK", "-u", "OMPI_COMM_WORLD_SIZE"]);
        assert_ran(bench(mpirun.env("DIST_LAUNCHER", "mpi"), "cpu"), 3);
    }

    #[test]
    fn a_launcher_and_an_mpi_that_disagree_are_an_error() {
        let mut foreign = command("env");
        foreign.args(["PMI_RANK=1", "PMI_SIZE=2", "MPI_LOCALRANKID=1", "MPI_LOCALNRANKS=2"]);
        assert_refused(bench(&mut foreign, "mpi"), "rank 1 of 2 to its launcher, but rank 0 of 1");
    }

    #[test]
    fn ranks_on_two_hosts_meet_with_no_address_and_use_any_backend() {
        let namespaces = ["--net", "--mount", "--uts"];
        let allowed = Command::new("unshare").args(namespaces).arg("true").output();
        if !allowed.is_ok_and(|output| output.status.success()) {
            dist_test::skip!("needs the right to make namespaces");
        }
        for backend in ["cpu", "mpi"] {
            let mut hosts = command("unshare");
            hosts.args(namespaces).arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/two-hosts.sh"));
            assert_ran(bench(&mut hosts, backend), 4);
        }
    }

    #[test]
    fn ranks_meet_under_srun() {
        for (backend, launcher) in [("cpu", "mpi"), ("mpi", "auto")] {
            let mut slurm =
                command(concat!(env!("CARGO_MANIFEST_DIR"), "/../../xtask/tools/with-slurm"));
            slurm.args(["srun", "--mpi=pmix", "-N", "2", "-n", "4"]).env("DIST_LAUNCHER", launcher);
            let output = bench(&mut slurm, backend);
            if output.status.code() == Some(77) {
                dist_test::skip!("needs root and Slurm");
            }
            assert_ran(output, 4);
        }
    }
}
