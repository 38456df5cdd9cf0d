//! Several launchers of one job, all on loopback.

use rustix::process::Signal;

use super::{LONG, Script, is_running, port, run, start, within};

/// The start of a command line for each node of a fresh job.
fn node_of(count: usize) -> impl Fn(usize) -> String {
    let port = port();
    move |rank| {
        format!(
            "exec distctl run --nnodes {count} --node-rank {rank} --master-addr 127.0.0.1 \
             --master-port {port}"
        )
    }
}

const IDLE: &str = "sh -c 'echo $$; exec sleep 300'";

#[test]
fn nodes_may_differ_in_size_and_run_one_job_after_another() {
    let node = node_of(2);
    let twice = |rank, n| format!("({0} -n {n} true) && ({0} -n {n} all_reduce)", node(rank));
    run(&format!("({}) & {} && wait $!", twice(1, 1), twice(0, 2))).assert_summed(&[0, 0, 1]);
}

#[test]
fn with_an_endpoint_nodes_are_numbered_on_arrival_and_one_too_many_is_told() {
    let node = format!("distctl run --nnodes 3 --rdzv-endpoint localhost:{} --rdzv-id j", port());
    run(&format!("for i in 1 2 3; do {node} all_reduce & done; wait")).assert_summed(&[0, 1, 2]);
    let job = start(&format!("for i in 1 2 3; do {node} {IDLE} & done; wait"));
    job.lines(3);
    run(&format!("{node} true")).assert_fails(1, &["has its 3 nodes"]);
}

#[test]
fn a_kubernetes_indexed_job_gives_the_node_rank() {
    let pod =
        format!("distctl run -n 2 --master-addr localhost --master-port {} all_reduce", port());
    run(&format!("for i in 1 0; do PET_NNODES=2 JOB_COMPLETION_INDEX=$i {pod} & done; wait"))
        .assert_summed(&[0, 0, 1, 1]);
    run(&format!("JOB_COMPLETION_INDEX=1 {pod}")).assert_fails(1, &["--nnodes", "completions"]);
}

#[test]
fn a_failure_stops_every_node_and_each_names_it() {
    let node = node_of(3);
    let worker = "sh -c 'case $RANK in 0) ;; 2) echo oops; exit 6 ;; *) sleep 300 ;; esac'";
    for mut launcher in [0, 1, 2].map(|rank| start(&format!("{} {worker}", node(rank)))) {
        launcher.wait().assert_fails(6, &["distctl: rank 2 (", "| oops"]);
    }
}

#[test]
fn all_nodes_agree_on_the_attempt_whichever_fails() {
    let node = node_of(2);
    let worker = "sh -c 'a=$TORCHELASTIC_RESTART_COUNT; all_reduce >/dev/null && echo $a && [ $a != $RANK ]'";
    let launchers = [0, 1].map(|rank| start(&format!("{} --max-restarts 4 {worker}", node(rank))));
    for mut launcher in launchers {
        let ended = launcher.wait();
        assert_eq!(ended.lines().last().unwrap(), "2", "{ended:?}");
    }
}

#[test]
fn a_launcher_that_is_killed_or_signalled_ends_the_job_everywhere() {
    let cases = [
        (1, Signal::KILL, 1, "lost the launcher of node 1"),
        (0, Signal::KILL, 1, "lost the launcher of node 0"),
        (1, Signal::TERM, 143, "got SIGTERM"),
    ];
    for (victim, signal, code, words) in cases {
        let node = node_of(2);
        // Only a lost node that is not the store's would use a restart.
        let restarts = usize::from((victim, signal) != (1, Signal::KILL));
        let mut launchers =
            [0, 1].map(|rank| start(&format!("{} --max-restarts {restarts} {IDLE}", node(rank))));
        let pids = launchers.each_ref().map(|launcher| launcher.lines(1).remove(0));
        launchers[victim].signal(signal);
        launchers[1 - victim].wait().assert_fails(code, &[words]);
        assert!(within(LONG, || !pids.iter().any(|pid| is_running(pid))));
    }
}

#[test]
fn a_launcher_that_waits_for_others_can_be_interrupted() {
    let mut launcher = start(&format!("{} true", node_of(2)(0)));
    let threads = |script: &Script| std::fs::read_dir(format!("/proc/{}/task", script.tree.id()));
    assert!(within(LONG, || threads(&launcher).map_or(true, |threads| threads.count() > 2)));
    launcher.signal(Signal::TERM);
    launcher.wait().assert_fails(143, &["SIGTERM"]);
}

#[test]
fn nodes_that_are_absent_doubled_or_at_odds_are_named() {
    run(&format!("DIST_TIMEOUT=0.5 {} true", node_of(3)(0)))
        .assert_fails(1, &["nodes 1", "did not join"]);
    run(&format!("DIST_TIMEOUT=0.5 {} true", node_of(3)(1)))
        .assert_fails(1, &["node 0 did not join"]);

    let node = node_of(2);
    let running = [0, 1].map(|rank| start(&format!("{} {IDLE}", node(rank))));
    running[1].lines(1);
    let first = format!("pid {}", running[1].tree.id());
    run(&format!("{} true", node(1))).assert_fails(1, &["two launchers claim node rank 1", &first]);

    let node = node_of(2);
    for mut launcher in
        [0, 1].map(|rank| start(&format!("{} --max-restarts {rank} true", node(rank))))
    {
        launcher.wait().assert_fails(1, &["--max-restarts"]);
    }

    let node = node_of(2);
    for mut launcher in
        [(0, IDLE), (1, "./absent")].map(|(rank, it)| start(&format!("{} {it}", node(rank))))
    {
        launcher.wait().assert_fails(1, &["node 1 (", "./absent"]);
    }
}
