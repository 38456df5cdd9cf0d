//! `distctl status` on running jobs, and the same verdict in errors, logs and records.

use std::cell::RefCell;
use std::fs;

use dist_test::skip;
use rustix::process::Signal;
use serde_json::{Value, json};

use super::launchers::{MPI, isolated, open_mpi, under_slurm};
use super::namespaces::Hosts;
use super::{Ended, LONG, Script, pid_in, port, run, send, start, within, works};

/// For scripts: asks `$1` until the job has five lines in `job` and somebody waits, and lets it go on.
const ASK: &str = r#"ask() {
    for try in $(seq 300); do
        [ "$(wc -l < job)" = 5 ] && distctl status --json $1 > answer && grep -q 'ranks 0-3 wait' answer && break
        sleep 0.2
    done
    cat answer; touch go; wait $1
}"#;

/// Asks until `is_right`, since ranks take a moment to reach their waits.
#[track_caller]
fn ask(command: &str, is_right: impl Fn(&Value) -> bool) -> Value {
    let last = RefCell::new((Value::Null, String::new()));
    let is_answered = || {
        let ended = run(&format!("{command} --json"));
        last.replace((serde_json::from_str(&ended.out).unwrap_or_default(), ended.err));
        is_right(&last.borrow().0)
    };
    assert!(within(LONG / 4, is_answered), "{:#?}", last.borrow());
    last.take().0
}

#[track_caller]
fn verdict_of(pid: impl ToString, waiting_for: &[usize], phrase: &str) -> Value {
    ask(&format!("distctl status {}", pid.to_string()), |it| {
        it["waiting_for"] == json!(waiting_for) && it["verdict"].as_str().unwrap().contains(phrase)
    })
}

#[track_caller]
fn assert_names_rank_4(ended: &Ended) {
    let answer: Value = serde_json::from_str(&ended.lines()[0]).unwrap();
    assert_eq!(answer["waiting_for"], json!([4]), "{ended:#?}");
}

fn let_go(job: &mut Script) -> Ended {
    fs::write(job.dir.path().join("go"), "").unwrap();
    job.wait()
}

/// The line of `stuck.rs` that has `text`, as a call site begins.
fn site_of(text: &str) -> String {
    let line = include_str!("stuck.rs").lines().position(|line| line.contains(text)).unwrap();
    format!("stuck.rs:{}:", line + 1)
}

#[test]
fn the_chain_of_waits_is_followed_across_groups_from_any_pid_and_disturbs_nothing() {
    let mut job = start("exec distctl run -n 5 stuck");
    let ranks = job.lines(5);
    let blame = format!(", pid {}), which has been in its own code for ", pid_in(&ranks[4]));
    let answer = verdict_of(job.tree.id(), &[4], "ranks 0-3 wait for rank 4 (");
    let verdict = answer["verdict"].as_str().unwrap();
    assert!(
        verdict.contains(&blame) && verdict.contains("since all_reduce #1 on group world"),
        "{verdict}"
    );
    assert!(verdict.contains(&site_of("[1.0_f32]")), "{verdict}");
    for (rank, line) in ranks.iter().enumerate() {
        let state = &verdict_of(pid_in(line), &[4], &blame)["ranks"][rank];
        assert_eq!((&state["rank"], state["pid"].to_string()), (&json!(rank), pid_in(line).into()));
        let wait = &state["waits"][0];
        let (call, group, site) = match rank {
            4 => continue,
            1 => ("barrier #1", "pair", site_of("pair.barrier()")),
            _ => ("all_reduce #1", "rest", site_of("rest.start(")),
        };
        assert_eq!((&wait["call"], &wait["group"]), (&json!(call), &json!(group)));
        assert!(
            wait["site"].as_str().unwrap().contains(&site) && wait["seconds"].as_f64() > Some(0.2),
            "{wait}"
        );
        assert!(state["waited_seconds"].as_f64() > Some(0.2), "a wait in progress counts: {state}");
    }
    let table = run(&format!("distctl status {}", job.tree.id())).out;
    assert!(
        table.starts_with("ranks 0-3 wait for rank 4") && table.lines().count() == 8,
        "{table}"
    );
    assert_eq!(let_go(&mut job).err, "");
}

#[test]
fn ranks_that_wait_for_each_other_are_shown_as_a_cycle() {
    let job = start("exec distctl run -n 3 stuck receive");
    let cycle = "ranks 0-1 wait for each other, and rank 2 waits for them:\n  rank 0: barrier #2 on group world";
    let answer = verdict_of(job.tree.id(), &[0, 1], cycle);
    assert!(answer["verdict"].as_str().unwrap().contains("rank 1: recv from rank 0"), "{answer}");
    let job = start("exec distctl run -n 2 stuck order");
    verdict_of(job.tree.id(), &[0, 1], "rank 1: barrier #1 on group b");
}

#[test]
fn forming_a_group_and_taking_steps_are_waits_too_and_an_idle_job_has_none() {
    let job = start("exec distctl run -n 2 stuck subgroup");
    let answer = verdict_of(job.tree.id(), &[1], "rank 0 waits for rank 1");
    assert_eq!(answer["ranks"][0]["waits"][0]["group"], "late");
    // Rank 2 relays steps to rank 3, on a thread that waits for the leader.
    let job = start("exec distctl run -n 4 sh -c 'DIST_HOST_NAME=h$((RANK / 2)) exec stuck queue'");
    verdict_of(job.tree.id(), &[2], "ranks 0-1, 3 wait for rank 2");
    let job = start("exec distctl run -n 2 stuck idle");
    job.lines(2);
    verdict_of(job.tree.id(), &[], "nobody waits");
}

#[test]
fn a_stopped_rank_is_named_even_by_its_own_pid_and_if_it_hosts_the_store() {
    let rank = format!("WORLD_SIZE=3 MASTER_ADDR=127.0.0.1 MASTER_PORT={} stuck steps", port());
    let mut job = start(&format!("RANK=1 {rank} & RANK=2 {rank} & RANK=0 {rank} && wait"));
    let ranks = job.lines(3);
    send(pid_in(&ranks[0]), Signal::STOP);
    for asked in [0, 2] {
        let answer = verdict_of(pid_in(&ranks[asked]), &[0], "which does not answer");
        assert_eq!(answer["ranks"][0]["state"], "silent");
        assert_eq!(answer["ranks"][0]["pid"].to_string(), pid_in(&ranks[0]));
    }
    send(pid_in(&ranks[0]), Signal::CONT);
    let_go(&mut job).lines();
}

#[test]
fn a_slow_rank_is_the_straggler_and_watching_ends_with_the_job() {
    let mut job = start("exec distctl run -n 3 stuck slow");
    job.lines(3);
    let answer = verdict_of(job.tree.id(), &[1], "is the straggler");
    let rate = answer["ranks"][0]["calls_per_second"].as_f64().unwrap();
    assert!(answer["straggler"] == 1 && rate > 0.0 && rate < 40.0, "{answer}");
    let mut watch = start(&format!("distctl status --watch --json {}", job.tree.id()));
    watch.lines(2);
    let_go(&mut job).lines();
    watch.wait().assert_fails(0, &["the job has ended"]);
}

#[test]
fn a_silent_rank_that_was_left_out_does_not_hide_the_straggler() {
    let rank = format!("WORLD_SIZE=3 MASTER_ADDR=127.0.0.1 MASTER_PORT={} stuck shrink", port());
    let job = start(&format!("RANK=1 {rank} & RANK=2 {rank} & RANK=0 {rank} && wait"));
    let ranks = job.lines(3);
    let pid_of = |rank| pid_in(ranks.iter().find(|it| it.starts_with(rank)).unwrap());
    send(pid_of("rank 2"), Signal::STOP);
    let answer = verdict_of(pid_of("rank 0"), &[1], "is the straggler");
    assert_eq!(answer["ranks"][2]["state"], "silent");
}

#[test]
fn equal_states_share_a_row() {
    let job = start("exec distctl run -n 40 stuck");
    verdict_of(job.tree.id(), &[39], "ranks 0-38 wait for rank 39");
    let table = run(&format!("distctl status --timeout 10s {}", job.tree.id())).out;
    let rows = Vec::from_iter(table.lines().skip(3).map(|row| row.split("  ").next().unwrap()));
    assert_eq!(rows, ["39", "0, 2-38", "1"], "{table}");
    assert_eq!(
        run(&format!("distctl status --timeout 10s --all {}", job.tree.id())).lines().len(),
        43
    );
}

#[test]
fn the_address_needs_the_token_and_a_pid_must_be_of_a_job() {
    let at = format!("127.0.0.1:{}", port());
    let job = start(&format!("DIST_TOKEN=right exec distctl run -n 5 --rdzv-endpoint {at} stuck"));
    job.lines(5);
    ask(&format!("DIST_TOKEN=right distctl status {at}"), |it| it["waiting_for"] == json!([4]));
    for variables in ["DIST_TOKEN=wrong", "DIST_INSECURE=1"] {
        let refused = run(&format!("{variables} distctl status {at}"));
        refused.assert_fails(1, &["DIST_TOKEN"]);
        assert_eq!(refused.out, "");
    }
    run("distctl status $$").assert_fails(1, &["is no rank"]);
    run("distctl status 4194305").assert_fails(1, &["no process 4194305"]);
    run("distctl status node0").assert_fails(2, &["port"]);
}

#[test]
fn another_user_learns_nothing() {
    let as_nobody = "setpriv --reuid 65534 --regid 65534 --clear-groups";
    if !works(&format!("{as_nobody} true")) {
        skip!("acting as another user needs root and setpriv");
    }
    let job = start("exec distctl run -n 5 stuck");
    for pid in [pid_in(&job.lines(5)[0]), &job.tree.id().to_string()] {
        let refused = run(&format!(
            "chmod 755 .; cp \"$(command -v distctl)\" .; {as_nobody} ./distctl status {pid}"
        ));
        refused.assert_fails(1, &["another user's"]);
        assert_eq!(refused.out, "");
    }
}

#[test]
fn under_mpirun() {
    let Some(mpirun) = open_mpi() else { skip!("Open MPI is not installed") };
    assert_names_rank_4(&isolated(&format!(
        "{MPI}; {ASK}; {mpirun} --oversubscribe -n 5 stuck > job & ask $!"
    )));
}

#[test]
fn under_slurm_by_the_pid_of_srun() {
    let Some([ended]) = under_slurm([&format!("{ASK}; srun -O -N 2 -n 5 stuck > job & ask $!")])
    else {
        skip!("Slurm is not installed, or this is not root");
    };
    assert_names_rank_4(&ended);
}

#[test]
fn across_hosts_and_from_outside_their_namespaces() {
    let Some(hosts) = Hosts::new() else { skip!("network namespaces need root and iproute2") };
    let node = |ranks| {
        format!("distctl run -n {ranks} --nnodes 2 --node-rank $NODE --master-addr a stuck")
    };
    let launchers = [(0, 3), (1, 2)]
        .map(|(host, ranks)| start(&format!("NODE={host}; {}", hosts.on(host, &node(ranks)))));
    launchers[0].lines(3);
    verdict_of(launchers[0].tree.id(), &[4], "ranks 0-3 wait for rank 4 (b, ");
    ask(&hosts.on(1, "distctl status a:29500"), |it| it["waiting_for"] == json!([4]));
    run(&hosts.on(1, "ip link set eth0 down")).lines();
    verdict_of(launchers[0].tree.id(), &[3, 4], "does not answer");
}

#[test]
fn a_timeout_the_summary_and_the_doctor_lead_with_the_rank_behind_the_chain() {
    // Rank 1, which is between, would wait on.
    for longer in ["", "[ $RANK = 1 ] && export DIST_TIMEOUT=120;"] {
        let mut job = start(&format!(
            "DIST_FLIGHT_DIR=flight distctl run -n 5 sh -c 'export DIST_TIMEOUT=5; {longer} exec stuck'"
        ));
        let culprit = format!("pid {})", pid_in(&job.lines(5)[4]));
        let ended = job.wait();
        let errors = Vec::from_iter(ended.err.lines().filter(|line| line.starts_with("Error: ")));
        let leads = |error: &&str| {
            error.contains("timed out") && error.contains("rank 4") && !error.contains("for rank 1")
        };
        assert!(
            errors.len() >= 3 && errors.iter().any(|it| it.contains("because of rank 4 (")),
            "{ended:#?}"
        );
        assert!(errors.iter().all(leads), "{ended:#?}");
        let doctor = run(&format!("distctl doctor {}/flight", job.dir.path().display())).out;
        let summary = ended.err.lines().find_map(|line| line.strip_prefix("distctl: "));
        for first in [summary.unwrap(), doctor.lines().next().unwrap()] {
            assert!(
                first.starts_with("ranks 0-3 wait for rank 4 (") && first.contains(&culprit),
                "{doctor}{ended:#?}"
            );
        }
    }
}

#[test]
fn a_warning_at_the_same_time_does_not_take_the_verdict_from_a_timeout() {
    run("DIST_TIMEOUT=5 DIST_WARN_AFTER=4.9 distctl run -n 5 stuck")
        .assert_fails(1, &["distctl: ranks 0-3 wait for rank 4 ("]);
}

#[test]
fn a_timeout_in_a_cycle_shows_it() {
    let ended = run("DIST_TIMEOUT=5 distctl run -n 2 stuck order");
    ended.assert_fails(
        1,
        &[
            "timed out because of ranks 0-1, which wait for each other",
            "rank 1: barrier #1 on group b",
        ],
    );
}

#[test]
fn a_thread_that_listens_does_not_move_the_blame_for_a_timeout() {
    let ended = run("distctl run -n 3 stuck listeners");
    ended.assert_fails(1, &["distctl: rank 0 waits for rank 1 (", "in its own code"]);
    assert!(!ended.err.contains("because of rank 2"), "{ended:#?}");
}

#[test]
fn a_long_wait_is_logged_once() {
    let mut job = start("DIST_WARN_AFTER=1 exec distctl run -n 5 stuck");
    job.lines(5);
    let logged = || job.read("err").matches(": ranks 0-3 wait for rank 4 (").count();
    assert!(within(LONG, || logged() > 0), "{}", job.read("err"));
    let before = logged();
    std::thread::sleep(std::time::Duration::from_secs(3));
    // Under load, ranks can miss each other's promise of a verdict.
    assert!(logged() <= 4 && logged() <= before + 1, "{}", job.read("err"));
    let_go(&mut job).lines();
}

#[test]
fn a_long_wait_in_init_names_the_absent() {
    let late = "[ $RANK = 1 ] && until grep -q waited err; do sleep 0.1; done";
    let ended = run(&format!("DIST_WARN_AFTER=1 distctl run -n 2 sh -c '{late}; exec all_reduce'"));
    assert_eq!(ended.lines().len(), 2);
    assert_eq!(ended.err.matches("rank 0 has waited 1.0 s for rank 1 to join").count(), 1);
}

#[test]
fn a_signal_to_the_launcher_or_a_request_saves_every_record() {
    for signal in [Signal::TERM, Signal::QUIT] {
        let mut job = start("ulimit -c 0; DIST_FLIGHT_DIR=flight exec distctl run -n 5 stuck");
        verdict_of(job.tree.id(), &[4], "ranks 0-3 wait");
        let here = job.dir.path().to_owned();
        run(&format!("distctl status --save {}/asked {}", here.display(), job.tree.id())).lines();
        if signal == Signal::QUIT {
            send(pid_in(&job.lines(5)[4]), Signal::STOP);
        }
        job.signal(signal);
        assert_ne!(job.wait().code, Some(0));
        for directory in ["asked", "flight"].map(|name| here.join(name)) {
            assert_eq!(directory.read_dir().unwrap().count(), 5);
            let doctor = run(&format!("distctl doctor {}", directory.display())).out;
            assert!(
                doctor.starts_with("ranks 0-3 wait for rank 4 (")
                    && doctor.contains("its own code"),
                "{doctor}"
            );
        }
    }
}

#[test]
fn a_finished_job_gives_a_timeline_in_which_the_others_wait_for_the_slow_rank() {
    let mut job = start(
        "DIST_FLIGHT_DIR=flight DIST_FLIGHT_CALLS=1000 distctl run -n 3 stuck slow >&2 && distctl trace flight",
    );
    assert!(within(LONG, || job.read("err").lines().count() == 3));
    std::thread::sleep(std::time::Duration::from_secs(4));
    let ended = let_go(&mut job);
    let trace: Value = serde_json::from_str(&ended.out).unwrap_or_else(|_| panic!("{ended:#?}"));
    let of = |pid: usize, category: &'static str| {
        trace["traceEvents"]
            .as_array()
            .unwrap()
            .iter()
            .filter(move |it| it["pid"] == pid && it["cat"] == category)
    };
    let calls = of(1, "call").count();
    assert!([2, 3].iter().all(|&pid| of(pid, "call").count() == calls));
    assert!(
        of(1, "call").next().unwrap()["args"]["call"]
            .as_str()
            .unwrap()
            .starts_with("all_reduce #1 ")
    );
    let for_rank_1 = of(1, "waiting").filter(|it| it["args"]["for_rank"] == 1);
    let waited: f64 = for_rank_1.map(|it| it["dur"].as_f64().unwrap()).sum();
    assert!(waited > 20_000.0 * (calls - 1) as f64, "{waited} us in {calls} calls");
}
