use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use rustix::process::Signal;

use super::{is_running, pid_in, port, run, send, start, within, works};

#[test]
fn one_program_runs_alone_and_launched() {
    run("all_reduce").assert_summed(&[0]);
    run("distctl run -n 3 all_reduce").assert_summed(&[0; 3]);
    run("PET_NPROC_PER_NODE=2 PET_STANDALONE=1 distctl run all_reduce").assert_summed(&[0; 2]);
    assert_eq!(run("distctl run -n 2 sh -c 'all_reduce && all_reduce'").lines().len(), 4);
    let cpus = std::thread::available_parallelism().unwrap().get();
    assert_eq!(run("distctl run --nproc_per_node=CPU echo").lines().len(), cpus);
}

#[test]
fn workers_get_torchruns_variables_and_their_arguments_untouched() {
    let port = port();
    let flags = format!("--nproc_per_node 2 --master_port {port} --rdzv_id j --max_restarts 3");
    let lines = run(&format!("distctl run {flags} env")).lines();
    let count = |line: &str| lines.iter().filter(|other| *other == line).count();
    for once in ["RANK=1", "LOCAL_RANK=1", "ROLE_RANK=1"] {
        assert_eq!(count(once), 1, "{once}");
    }
    let both = format!(
        "WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 ROLE_WORLD_SIZE=2 GROUP_RANK=0 GROUP_WORLD_SIZE=1 \
         ROLE_NAME=default MASTER_ADDR=127.0.0.1 MASTER_PORT={port} TORCHELASTIC_RUN_ID=j \
         TORCHELASTIC_RESTART_COUNT=0 TORCHELASTIC_MAX_RESTARTS=3 TORCHELASTIC_USE_AGENT_STORE=True"
    );
    both.split(' ').for_each(|line| assert_eq!(count(line), 2, "{line}"));
    assert_eq!(run("distctl run printf '%s|' -n --help '$a b;' -- ''").out, "-n|--help|$a b;|--||");
    assert_eq!(run("echo in | distctl run -n 2 -t 1 cat").lines(), ["[rank 0] in"]);
}

#[test]
fn bad_usage_is_refused_by_name() {
    for (flags, word) in [
        ("--rdzv_conf a=b", "--rdzv-conf"),
        ("--rdzv-backend etcd", "etcd"),
        ("--nnodes 4:1", "MIN:MAX"),
        ("--rdzv-conf store_type=file", "store_type is not supported"),
        ("--rdzv-conf join_timeout=soon", "join_timeout"),
        ("--rdzv-endpoint a,b", "one host"),
        ("--replace", "--max-failures"),
        ("-n 0", "--nproc-per-node"),
        ("--master-addr a:1", "--master-port"),
        ("--standalone --nnodes 2", "--standalone"),
    ] {
        run(&format!("distctl run {flags} true")).assert_fails(2, &[word]);
    }
    run("PET_LOGS_SPECS=mine distctl run true").assert_fails(2, &["--logs-specs"]);
    run("distctl run --nnodes 2 --node-rank 2 true").assert_fails(1, &["--node-rank", "0 to 1"]);
    run("distctl run --nnodes 2 --node-rank 1 true").assert_fails(1, &["--master-addr"]);
    run("distctl run --rdzv-conf protocol=https true").assert_fails(1, &["needs ca_cert"]);
    #[cfg(not(feature = "etcd"))]
    run("distctl run --rdzv-backend etcd-v2 --rdzv-endpoint localhost true")
        .assert_fails(1, &["feature `etcd`"]);
    run("distctl run --join true").assert_fails(1, &["--join", "--rdzv-endpoint"]);
    run("distctl run -n 99999999999 true").assert_fails(1, &["limit"]);
    run("distctl run -n 2 ./absent").assert_fails(1, &["./absent", "No such file"]);
}

#[test]
fn lines_are_tagged_logged_and_never_torn() {
    let mut script = start(
        r#"distctl run -n 4 --tee 1 --log-dir logs sh -c '
           for i in $(seq 20); do printf $RANK; printf "%0100000d" 0; echo $RANK; done
           printf "no newline" >&2'"#,
    );
    let ended = script.wait();
    let line = |rank| format!("{rank}{}{rank}", "0".repeat(100_000));
    let expected = (0..80).map(|index| format!("[rank {}] {}", index / 20, line(index / 20)));
    assert!(ended.lines().into_iter().eq(expected));
    assert_eq!(ended.err, "no newline\n".repeat(4));
    let logs = script.dir.path().join("logs").read_dir().unwrap().next().unwrap().unwrap().path();
    let log = logs.join("attempt_0/3/stdout.log");
    assert!(std::fs::read_to_string(&log).unwrap() == format!("{}\n", line(3)).repeat(20));
    assert_eq!(log.metadata().unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
fn a_reader_that_leaves_ends_the_job() {
    assert_eq!(run("distctl run -n 2 yes | head -n 1").lines(), ["y"]);
}

#[test]
fn the_first_failure_leads_the_summary_and_the_rest_get_term_then_kill() {
    let ended = run(r#"distctl run -n 3 --shutdown-timeout 2s sh -c '
        case $RANK in
        0) trap "echo got TERM; exit" TERM ;;
        1) trap "" TERM ;;
        2) until [ -e 0 ] && [ -e 1 ]; do sleep 0.05; done; echo "disk full" >&2; exit 7 ;;
        esac
        echo $$; touch $RANK; while :; do sleep 0.1; done'"#);
    ended.assert_fails(7, &["distctl: rank 2 (", "status 7\n  | disk full", "stopped: 2"]);
    assert!(ended.out.ends_with("got TERM\n"), "{ended:?}");
    assert!(!ended.out.lines().take(2).any(is_running));
}

#[test]
fn a_killed_rank_is_named_before_those_that_noticed() {
    let mut job = start("exec distctl run -n 4 all_reduce 999999999999");
    let pid = pid_in(&job.lines(4)[2]).to_owned();
    send(&pid, Signal::KILL);
    job.wait()
        .assert_fails(137, &["distctl: rank 2 (", &format!("pid {pid}) was killed by SIGKILL")]);
}

#[test]
fn a_job_may_be_allowed_to_lose_ranks() {
    let job = |most| {
        run(&format!(
            "distctl run -n 3 --max-failures {most} sh -c '[ $RANK = 0 ] || exit 5; sleep 2; echo done'"
        ))
    };
    let survived = job(2);
    assert_eq!(
        (survived.lines(), survived.err.matches("status 5").count()),
        (vec!["done".into()], 2)
    );
    job(1).assert_fails(5, &["status 5"]);
    run("distctl run -n 2 --max-failures 2 false").assert_fails(1, &["status 1"]);
}

#[test]
fn signals_are_passed_on_and_cause_no_restart() {
    let mut job = start(
        r#"exec distctl run -n 2 --max-restarts 5 sh -c '
           trap "echo USR1" USR1; echo ready; while :; do sleep 0.1; done 2>/dev/null'"#,
    );
    job.lines(2);
    job.signal(Signal::USR1);
    job.lines(4);
    job.signal(Signal::TERM);
    let ended = job.wait();
    ended.assert_fails(143, &["killed by SIGTERM"]);
    assert_eq!(ended.out, "ready\nready\nUSR1\nUSR1\n");
}

#[test]
#[cfg(target_os = "linux")]
fn nothing_outlives_a_launcher_that_is_killed_or_done() {
    let family = r#"distctl run -n 2 sh -c '
        sleep 300 & echo $!
        (setsid sleep 300 & echo $!)
        echo $$; $0'"#;
    let job = start(&format!("exec {family} wait"));
    let pids = job.lines(6);
    assert!(pids.iter().all(|pid| is_running(pid)));
    job.signal(Signal::KILL);
    assert!(within(Duration::from_secs(2), || !pids.iter().any(|pid| is_running(pid))));

    let mut job = start(&format!("{family} true"));
    let pids = job.wait().lines();
    assert!(within(Duration::from_secs(2), || !pids.iter().any(|pid| is_running(pid))));
}

#[test]
fn restarts_are_counted_and_end() {
    let flaky =
        "sh -c 'all_reduce >/dev/null; [ $RANK = 0 -o $TORCHELASTIC_RESTART_COUNT = 2 ] || exit 4'";
    run(&format!("distctl run -n 2 --max-restarts 2 {flaky}")).assert_fails(0, &["restart 2 of 2"]);
    run(&format!("distctl run -n 2 --max-restarts 1 {flaky}")).assert_fails(4, &["restart 1 of 1"]);
}

#[test]
fn each_job_gets_a_token_that_keeps_strangers_out_and_is_never_shown() {
    let port = port();
    let mut job = start(&format!(
        "DIST_LOG=trace exec distctl run -n 2 --rdzv-id j --master-port {port} sh -c '
         all_reduce >/dev/null; echo $DIST_TOKEN; until [ -e go ]; do sleep 0.05; done; exit 1'"
    ));
    let token = job.lines(2).remove(0);
    assert_eq!(token.len(), 32);
    assert_ne!(run("distctl run printenv DIST_TOKEN").lines(), [token.as_str()]);
    let stranger = format!("RANK=1 WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT={port}");
    run(&format!("{stranger} all_reduce")).assert_fails(1, &["another job"]);
    run(&format!("{stranger} DIST_JOB_ID=j all_reduce")).assert_fails(1, &["DIST_TOKEN"]);
    run(&format!("distctl run --master-port {port} true"))
        .assert_fails(1, &[&format!("port {port}")]);
    std::fs::write(job.dir.path().join("go"), "").unwrap();
    let ended = job.wait();
    ended.assert_fails(1, &["| (hidden)"]);
    assert!(!ended.err.contains(&token));
}

#[test]
fn pinned_ranks_get_cores_of_their_own() {
    if !works("distctl affinity -n 2 --json | grep -q '\"cpus\":\\[[0-9]'") {
        dist_test::skip!("this host has no CPUs to pin to");
    }
    let plan: serde_json::Value =
        serde_json::from_str(&run("distctl affinity -n 2 --json").out).unwrap();
    let masks = run("distctl run -n 2 --pin -t 1 grep Cpus_allowed_list /proc/self/status").lines();
    for rank in 0..2 {
        let mask: dist_affinity::CpuSet =
            masks[rank].split_whitespace().last().unwrap().parse().unwrap();
        assert_eq!(serde_json::json!(mask.iter().collect::<Vec<_>>()), plan[rank]["cpus"]);
    }
}
