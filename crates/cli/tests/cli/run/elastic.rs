//! Jobs that lose nodes and gain them, all on loopback.

use std::time::Duration;

use rustix::process::Signal;
use tempfile::TempDir;

use super::{LONG, Script, is_running, pid_in, port, send, start, within};

/// Prints its place, and runs until the job is told to finish.
pub(super) const PLAIN: &str =
    "sh -c 'echo $RANK/$WORLD_SIZE restart $TORCHELASTIC_RESTART_COUNT pid $$
                     until [ -e $DONE ]; do sleep 0.05; done'";
pub(super) const MEMBER: &str = "member $DONE";

pub(super) struct Job {
    meet: String,
    dir: TempDir,
}

impl Job {
    fn new() -> Self {
        Self::at(format!("--rdzv-endpoint 127.0.0.1:{}", port()))
    }

    pub(super) fn at(meet: String) -> Self {
        Self { meet, dir: tempfile::tempdir().unwrap() }
    }

    pub(super) fn node(&self, flags: &str, worker: &str) -> Script {
        let (meet, dir) = (&self.meet, self.dir.path().display());
        start(&format!("export DONE={dir}/done; exec distctl run {meet} {flags} {worker}"))
    }

    pub(super) fn nodes<const N: usize>(&self, flags: &str, worker: &str) -> [Script; N] {
        std::array::from_fn(|rank| self.node(&format!("--node-rank {rank} {flags}"), worker))
    }

    /// Has the workers finish, and checks that each of `launchers` succeeds.
    #[track_caller]
    pub(super) fn finish<'a>(&self, launchers: impl IntoIterator<Item = &'a mut Script>) {
        std::fs::write(self.dir.path().join("done"), "").unwrap();
        launchers.into_iter().for_each(|launcher| drop(launcher.wait().lines()));
    }
}

impl Script {
    /// Waits for a whole line with `words` on either stream.
    #[track_caller]
    pub(super) fn says(&self, words: &str) -> String {
        let all = || self.read("out") + &self.read("err");
        let find = || {
            let whole = |line: &&str| line.contains(words) && line.ends_with('\n');
            all().split_inclusive('\n').find(whole).map(|line| line.trim_end().to_owned())
        };
        assert!(within(LONG / 3, || find().is_some()), "no {words:?} in:\n{}", all());
        find().unwrap()
    }
}

#[test]
fn a_lost_nodes_ranks_count_against_its_own_limit() {
    for (limit, goes_on) in [(2, true), (1, false)] {
        let job = Job::new();
        let mut first = job.node("--nnodes 2 --node-rank 0 -n 3", MEMBER);
        let second =
            job.node(&format!("--nnodes 2 --node-rank 1 -n 2 --max-failures {limit}"), MEMBER);
        second.lines(2);
        second.signal(Signal::KILL);
        if goes_on {
            first.says("[0, 1, 2] local");
            assert!(first.says("lost the launcher of node 1").ends_with("the job goes on"));
            job.finish([&mut first]);
        } else {
            first.wait().assert_fails(1, &["lost the launcher of node 1"]);
        }
    }
}

#[test]
fn a_job_whose_ranks_all_fail_within_their_limits_has_failed() {
    for mut launcher in Job::new().nodes::<2>("--nnodes 2 --max-failures 1", "false") {
        launcher.wait().assert_fails(1, &["distctl: rank "]);
    }
}

#[test]
fn a_stopped_rank_that_is_left_out_is_ended_and_replaced() {
    let job = Job::new();
    let mut launcher = job.node("-n 3 --max-failures 2 --replace", MEMBER);
    let stopped = launcher.says("[0, 1, 2] local 1");
    send(pid_in(&stopped), Signal::STOP);
    launcher.says("was left out of its group");
    assert!(!is_running(pid_in(&stopped)));
    // Ranks are never used twice, and a replacement can itself be replaced.
    send(pid_in(&launcher.says("[0, 2, 3] local 1")), Signal::KILL);
    send(pid_in(&launcher.says("[0, 2, 4] local 1")), Signal::KILL);
    launcher.wait().assert_fails(137, &["then rank 4 ("]);
}

#[test]
fn a_node_that_joins_is_a_full_member_and_outlasts_the_first_ranks() {
    let job = Job::new();
    let [mut first, second] = job.nodes("--nnodes 2 --max-failures 1", MEMBER);
    let rank_0 = first.says("[0, 1] local");
    // It has more ranks than the world that it joins.
    let mut joined = job.node("--join -n 4", MEMBER);
    joined.says(", 5");
    let has_all = |line: &str| line.matches(',').count() == 5;
    assert!(within(LONG, || first.read("out").lines().any(has_all)));
    second.signal(Signal::KILL);
    send(pid_in(&rank_0), Signal::KILL);
    let is_alone = |line: &str| line.matches(',').count() == 3 && !line.contains("[0");
    assert!(within(LONG, || joined.read("out").lines().any(is_alone)));
    assert_eq!(first.tree.try_wait().unwrap(), None);
    job.finish([&mut first, &mut joined]);
}

#[test]
fn a_joined_nodes_failure_restarts_the_job_with_it_and_its_signal_ends_it() {
    let job = Job::new();
    let [mut first, _second] = job.nodes("--nnodes 2 --max-restarts 1", MEMBER);
    first.lines(1);
    let mut joined = job.node("--join", MEMBER);
    send(pid_in(&joined.says("[0, 1, 2] local")), Signal::KILL);
    first.says("restart 1 of 1");
    assert!(joined.lines(2).iter().all(|line| line.starts_with("[0, 1, 2] ")));
    joined.signal(Signal::TERM);
    first.wait().assert_fails(143, &["rank 2 (", "SIGTERM"]);
    joined.wait().assert_fails(143, &["rank 2 (", "SIGTERM"]);
}

#[test]
fn newcomers_that_are_never_admitted_do_not_touch_the_job() {
    let job = Job::new();
    let [mut first, mut second] = job.nodes("--nnodes 2", "member $DONE closed");
    first.lines(1);
    job.node("--join", "sh -c 'echo oops; exit 9'").wait().assert_fails(9, &["rank 2 (", "| oops"]);
    job.node("--join", "./absent").wait().assert_fails(1, &["./absent"]);
    let waits =
        "sh -c 'echo $DIST_NEWCOMER $RANK/$WORLD_SIZE node $GROUP_RANK pid $$; exec member x'";
    for (signal, code) in [(Signal::KILL, None), (Signal::TERM, Some(143))] {
        let mut joined = job.node("--join", waits);
        joined.lines(1);
        joined.signal(signal);
        assert_eq!(joined.wait().code, code);
    }
    let mut joined = job.node("--join", waits);
    let newcomer = joined.says("1 6/7 node 6 pid");
    job.finish([&mut first, &mut second, &mut joined]);
    assert!(!is_running(pid_in(&newcomer)));
    assert_eq!(first.read("err") + &joined.read("err"), "");
}

#[test]
fn a_newcomer_with_other_settings_fails_alone() {
    let job = Job::new();
    let [mut first, mut second] = job.nodes("--nnodes 2", MEMBER);
    first.lines(1);
    let mut odd = job.node("--join env DIST_DETERMINISTIC=1", MEMBER);
    odd.wait().assert_fails(1, &["configuration differs", "before it was admitted"]);
    job.finish([&mut first, &mut second]);
}

#[test]
fn a_fixed_job_uses_a_restart_and_waits_for_a_replacement() {
    let job = Job::new();
    let flags = "--nnodes 3 --max-restarts 2 --rdzv-conf join_timeout=5";
    let [mut first, second, third] = job.nodes(flags, PLAIN);
    second.lines(1);
    second.signal(Signal::KILL);
    first.says("restart 1 of 2");
    let replacement = job.node(flags, PLAIN);
    replacement.says("1/3 restart 1");
    third.says("2/3 restart 1");
    third.signal(Signal::KILL);
    first.wait().assert_fails(1, &["restart 2 of 2", "node 2 did not join within 5s"]);
}

#[test]
fn a_launcher_that_hangs_is_lost_and_learns_it() {
    let job = Job::new();
    let flags = "--nnodes 2 -n 2 --max-failures 2 --rdzv-conf keep_alive_interval=1";
    let [mut first, mut second] = job.nodes(flags, MEMBER);
    let pids = second.lines(2);
    second.signal(Signal::STOP);
    // Its launcher can tell nobody of the one, and cannot end the other.
    send(pid_in(&pids[0]), Signal::KILL);
    send(pid_in(&pids[1]), Signal::STOP);
    first.says("[0, 1] local");
    assert!(first.says("lost the launcher of node 1").ends_with("the job goes on"));
    second.signal(Signal::CONT);
    second.wait().assert_fails(1, &["has gone on without this node"]);
    assert!(!is_running(pid_in(&pids[1])));
    job.finish([&mut first]);
}

#[test]
fn an_elastic_job_restarts_as_nodes_come_and_go() {
    let job = Job::new();
    let flags =
        "--nnodes 1:2 --max-restarts 2 --rdzv-conf last_call_timeout=0.2,keep_alive_interval=1";
    let mut first = job.node(flags, PLAIN);
    let alone = first.says("0/1 restart 0");
    let second = job.node(flags, PLAIN);
    second.says("1/2 restart 0");
    assert!(!is_running(pid_in(&alone)));
    job.node("--nnodes 1:3", PLAIN).wait().assert_fails(1, &["--nnodes is 1:2", "but 1:3"]);

    let mut spare = job.node(flags, PLAIN);
    spare.says("waits for a place");
    second.signal(Signal::KILL);
    spare.says("1/2 restart 1");
    spare.signal(Signal::TERM);
    spare.wait().assert_fails(143, &["SIGTERM"]);
    first.says("0/1 restart 2");
    job.finish([&mut first]);
}

#[test]
fn ranks_in_init_hear_of_a_node_that_is_lost_before_it_came() {
    let late = format!(
        "sh -c '[ $GROUP_RANK$TORCHELASTIC_RESTART_COUNT = 10 ] && echo && exec sleep 300
                exec {MEMBER}'"
    );
    for restarts in [0, 1] {
        let job = Job::new();
        let flags = format!(
            "--nnodes 1:2 -n 2 --max-failures 2 --max-restarts {restarts} --rdzv-conf \
             last_call_timeout=2"
        );
        let [mut first, second] = job.nodes(&flags, &late);
        second.lines(2);
        second.signal(Signal::KILL);
        first.says("cannot form without ranks 2-3,");
        if restarts == 0 {
            first.wait().assert_fails(1, &["lost the launcher of node 1"]);
        } else {
            first.says("[0, 1] local");
            job.finish([&mut first]);
        }
    }
}

#[test]
fn ranks_in_init_hear_of_a_rank_that_fails_before_it_came() {
    for rank in 0..2 {
        let worker = format!("sh -c '[ $RANK = {rank} ] && exit 7; exec {MEMBER}'");
        let job = Job::new();
        let mut launcher = job.node("-n 3 --max-failures 1 --replace", &worker);
        launcher.says(&format!("cannot form without rank {rank},"));
        launcher.wait().assert_fails(7, &[&format!("distctl: rank {rank} (")]);
    }
}

#[test]
fn a_newcomer_that_fails_is_replaced_a_bounded_number_of_times_and_does_not_count() {
    let job = Job::new();
    let worker = format!("sh -c 'case $RANK in 2|4) exit 7;; esac; exec {MEMBER}'");
    let mut launcher = job.node("-n 2 --max-failures 2 --replace", &worker);
    send(pid_in(&launcher.says("[0, 1] local 1")), Signal::KILL);
    send(pid_in(&launcher.says("[0, 3] local 1")), Signal::KILL);
    launcher.says("[0, 5] local 1");
    job.finish([&mut launcher]);

    let job = Job::new();
    let first = job.node("--nnodes 1:2 --rdzv-conf last_call_timeout=0", PLAIN);
    first.lines(1);
    let ended = job.node("--join --max-failures 2 --replace", "sh -c 'echo; exit 9'").wait();
    assert_eq!((ended.code, ended.out.len()), (Some(9), 3), "{ended:?}");
}

#[test]
fn a_job_that_goes_on_below_its_fewest_nodes_restarts_only_once_it_has_enough() {
    let job = Job::new();
    let flags = "--nnodes 3:4 --max-failures 1 --rdzv-conf last_call_timeout=0";
    let [mut first, second, third] = job.nodes(flags, PLAIN);
    let worker = first.says("0/3");
    for (rank, lost) in [(1, second), (2, third)] {
        lost.lines(1);
        lost.signal(Signal::KILL);
        first.says(&format!("lost the launcher of node {rank}"));
    }
    let mut fourth = job.node(flags, PLAIN);
    fourth.says("waits for a place");
    assert!(!within(Duration::from_secs(2), || !is_running(pid_in(&worker))));
    let mut fifth = job.node(flags, PLAIN);
    fifth.says("2/3 restart 0");
    job.finish([&mut first, &mut fourth, &mut fifth]);
}

#[test]
fn is_host_says_which_launcher_is_node_0() {
    let job = Job::new();
    let conf = |conf| format!("--nnodes 2 --rdzv-conf {conf}");
    // By its address it would host the store, and then miss node 1.
    let mut alone = job.node(&conf("is_host=false,join_timeout=0.3"), PLAIN);
    alone.wait().assert_fails(1, &["node 0 did not join"]);
    let [mut guest, mut host] = ["is_host=0", "is_host=1"].map(|it| job.node(&conf(it), PLAIN));
    host.says("0/2");
    guest.says("1/2");
    job.node(&conf("is_host=true"), PLAIN).wait().assert_fails(1, &["in use"]);
    job.finish([&mut host, &mut guest]);
}

#[test]
fn read_timeout_bounds_the_wait_for_a_suspended_node_0() {
    let job = Job::new();
    let [first, mut second] = job.nodes("--nnodes 2 --rdzv-conf read_timeout=2", PLAIN);
    let worker = second.says("1/2");
    first.signal(Signal::STOP);
    send(pid_in(&worker), Signal::KILL);
    second.wait().assert_fails(1, &["lost the launcher of node 0", " 2s", "SIGKILL"]);
}

#[test]
fn close_timeout_bounds_node_0s_wait_for_a_launcher_that_has_not_heard_the_end() {
    for (time, waits) in [("1h", true), ("0.1", false)] {
        let job = Job::new();
        let flags = format!("--nnodes 1:2 --rdzv-conf last_call_timeout=60,close_timeout={time}");
        let [mut first, mut second] = job.nodes(&flags, PLAIN);
        second.lines(1);
        let mut spare = job.node(&flags, PLAIN);
        spare.says("waits for a place");
        spare.signal(Signal::STOP);
        job.finish([&mut second]);
        // Both are below the default.
        let patience = Duration::from_secs(if waits { 2 } else { 9 });
        assert_eq!(first.tree.wait_for_exit(patience).unwrap().is_none(), waits);
        spare.signal(Signal::CONT);
        job.finish([&mut first]);
        assert!(spare.wait().code == Some(0) || !waits);
    }
}
