//! The engine example, on 8 processes.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

const EXAMPLE: &str = env!("CARGO_BIN_EXE_engine");

/// Each rank's success, and all that it printed.
fn run(command_of: impl Fn(usize, &Path) -> Command) -> Vec<(bool, String)> {
    let directory = tempfile::tempdir().unwrap();
    let log = |rank| directory.path().join(format!("{rank}.log"));
    let start = |rank: usize| {
        let output = File::create(log(rank)).unwrap();
        command_of(rank, directory.path())
            .envs([("RANK", &*rank.to_string()), ("WORLD_SIZE", "8"), ("DIST_TIMEOUT", "60")])
            .env("DIST_INIT_METHOD", format!("file://{}/store", directory.path().display()))
            .stdout(output.try_clone().unwrap())
            .stderr(output)
            .spawn()
            .unwrap()
    };
    let ranks: Vec<_> = (0..8).map(start).collect();
    let outcome = |(rank, mut child): (usize, std::process::Child)| {
        (child.wait().unwrap().success(), fs::read_to_string(log(rank)).unwrap())
    };
    ranks.into_iter().enumerate().map(outcome).collect()
}

fn example(variables: &[(&str, &str)]) -> Command {
    let mut command = Command::new(EXAMPLE);
    command.envs(variables.iter().copied());
    command
}

#[test]
fn a_dense_and_an_moe_layer_match_one_process_and_each_rank_logs_a_line() {
    for (rank, (succeeded, output)) in
        run(|_, _| example(&[("DIST_LOG", "info")])).iter().enumerate()
    {
        let tokens = [5, 0, 1, 10][rank / 2];
        assert!(*succeeded && output.contains(&format!(": {tokens} tokens match")), "{output}");
        let logged: Vec<_> =
            output.lines().filter(|line| line.contains("dist_runtime::engine")).collect();
        assert_eq!(logged.len(), 1, "{output}");
        for part in [&format!("moe.ep {rank}/8"), "; cores ", " GiB free before, "] {
            assert!(logged[0].contains(part), "{output}");
        }
    }
}

#[test]
fn ranks_dealt_over_two_hosts_get_the_same_result_and_a_warning() {
    let ranks = run(|rank, _| {
        example(&[
            ("DIST_HOST_NAME", ["a", "b"][rank % 2]),
            ("DIST_ADVERTISE_ADDR", "127.0.0.1"),
            ("DIST_LOG", "warn"),
        ])
    });
    assert!(ranks.iter().all(|(succeeded, _)| *succeeded), "{ranks:?}");
    assert!(ranks[0].1.contains("along attn.tp across nodes"), "{}", ranks[0].1);
}

#[test]
fn a_rank_whose_cgroup_is_short_of_memory_fails_every_rank_alike() {
    let private_mounts = || {
        let mut command = Command::new("unshare");
        command.args(["--map-current-user", "--keep-caps", "--mount"]);
        command
    };
    if !private_mounts().arg("true").status().is_ok_and(|status| status.success()) {
        dist_test::skip!("needs unshare and user namespaces");
    }
    // Rank 5 alone sees a made-up cgroup, of either version, with 0.25 GiB left.
    let command_of = |rank, directory: &Path| {
        if rank != 5 {
            return example(&[]);
        }
        let cgroup = directory.join("cgroup");
        fs::create_dir_all(cgroup.join("memory")).unwrap();
        for (file, mebibytes) in [
            ("memory.max", 512),
            ("memory.current", 256),
            ("memory/memory.limit_in_bytes", 512),
            ("memory/memory.usage_in_bytes", 256),
        ] {
            fs::write(cgroup.join(file), (mebibytes << 20).to_string()).unwrap();
        }
        let mut command = private_mounts();
        command
            .args(["sh", "-c", r#"mount --bind "$0" /sys/fs/cgroup && exec "$1""#])
            .arg(cgroup)
            .arg(EXAMPLE);
        command
    };
    let command_with = |percent: &'static str| {
        move |rank, directory: &Path| {
            let mut command = command_of(rank, directory);
            command.envs([
                ("DIST_HOST_NAME", "box"),
                ("DIST_TRANSPORT", "tcp"),
                ("DIST_MIN_MEMORY_PERCENT", percent),
            ]);
            command
        }
    };
    let ranks = run(command_with(""));
    assert!(ranks.iter().all(|outcome| *outcome == (false, ranks[0].1.clone())), "{ranks:?}");
    assert!(
        ranks[0].1.contains("rank 5 on box has 0.25 GiB of memory free, under 90% of the "),
        "{ranks:?}"
    );

    let ranks = run(command_with("0"));
    assert!(ranks.iter().all(|(succeeded, _)| *succeeded), "{ranks:?}");
}
