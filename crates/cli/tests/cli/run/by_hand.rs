//! Ranks that are started one by one, with variables or an init method.

use rustix::process::Signal;

use super::{Script, port, run, start};

/// Starts ranks of a fresh job, each with its own idea of the world's size.
fn rank_of_job() -> impl Fn(usize, usize, &str) -> Script {
    let address = format!("MASTER_ADDR=127.0.0.1 MASTER_PORT={}", port());
    move |rank, size, rounds| {
        start(&format!("{address} RANK={rank} WORLD_SIZE={size} exec all_reduce {rounds}"))
    }
}

const FOR_EVER: &str = "999999999999";

#[test]
fn env_tcp_and_file_methods_each_run_programs_back_to_back() {
    for method in
        ["env://".into(), format!("tcp://localhost:{}", port()), "file://$PWD/meet".into()]
    {
        let ended = run(&format!(
            "export WORLD_SIZE=3 MASTER_ADDR=127.0.0.1 MASTER_PORT={} DIST_INIT_METHOD={method}
             for rank in 2 1 0; do
                 (export RANK=$rank; all_reduce >/dev/null && all_reduce >/dev/null && all_reduce) &
             done; wait",
            port()
        ));
        ended.assert_summed(&[0; 3]);
    }
}

#[test]
fn a_rank_claimed_twice_names_both_processes() {
    for doubled in [0, 1] {
        let rank = rank_of_job();
        // Rank 2 never starts, so the world cannot form before the double arrives.
        let mut ranks = [doubled, doubled, 1 - doubled].map(|index| rank(index, 3, "1"));
        let [one, other] = [0, 1].map(|index| format!("pid {}", ranks[index].tree.id()));
        for rank in &mut ranks[..2] {
            rank.wait().assert_fails(1, &[&format!("claim rank {doubled}"), &one, &other]);
        }
    }
}

#[test]
fn ranks_that_come_after_the_world_formed_are_told_and_do_no_harm() {
    let rank = rank_of_job();
    let mut running = [0, 1].map(|index| rank(index, 2, FOR_EVER));
    for (index, first) in running.iter().enumerate() {
        first.lines(1);
        let first = format!("pid {}", first.tree.id());
        rank(index, 2, "1").wait().assert_fails(1, &[&format!("claim rank {index}"), &first]);
    }
    rank(2, 3, "1").wait().assert_fails(1, &["world size", "has 3", "has 2"]);
    assert!(running.iter_mut().all(|rank| rank.tree.try_wait() == Ok(None)));
    running[1].signal(Signal::KILL);
    running[0].wait().assert_fails(1, &["rank 1 ("]);
}

#[test]
fn a_file_left_by_killed_ranks_does_not_mislead_the_next_run() {
    run(r#"export WORLD_SIZE=2 DIST_INIT_METHOD=file://$PWD/meet
           RANK=0 all_reduce & until [ -s meet ]; do sleep 0.05; done
           sleep 0.2; kill -9 $!; wait
           RANK=1 all_reduce & sleep 0.2; RANK=0 all_reduce; wait $!"#)
    .assert_summed(&[0, 0]);
}

#[test]
fn env_prints_the_identity_or_what_is_wrong() {
    let json = |variables: &str| -> serde_json::Value {
        serde_json::from_str(&run(&format!("{variables} distctl env --json")).lines()[0]).unwrap()
    };
    let alone = serde_json::json!({
        "launcher": null, "rank": 0, "world_size": 1, "local_rank": 0, "local_world_size": 1,
        "node_rank": 0, "nnodes": 1, "master_addr": null, "master_port": null,
    });
    assert_eq!(json(""), alone);
    let step =
        "SLURM_JOB_ID=1 SLURM_STEP_ID=0 SLURM_PROCID=1 SLURM_NTASKS=2 SLURM_NODELIST='a[08-09]'";
    assert_eq!(json(step)["hosts"], serde_json::json!(["a08", "a09"]));
    let table =
        run("echo 'timeout = \"5m\"' > dist.toml; DIST_TIMEOUT= DIST_TOKEN=s3cret distctl env")
            .lines();
    assert!(table.iter().any(|row| row.split_whitespace().eq(["timeout", "300", "dist.toml"])));
    assert!(!table.concat().contains("s3cret"));
    run("RANK=1 distctl env").assert_fails(1, &["RANK=1", "WORLD_SIZE"]);
}
