//! Launchers that meet on a real etcd, where no node is special.

#[path = "../../../../etcd/tests/etcd/cluster.rs"]
pub(super) mod cluster;

use cluster::Etcd;
use dist_test::skip;
use rustix::process::Signal;

use super::elastic::{Job, MEMBER, PLAIN};
use super::{LONG, is_running, pid_in, run, within, works};

fn meet(etcd: &Etcd) -> String {
    let conf = "keep_alive_interval=1,last_call_timeout=1";
    format!("--rdzv-backend etcd --rdzv-endpoint {} --rdzv-conf {conf}", etcd.endpoints[0])
}

#[test]
fn a_job_goes_on_with_none_of_its_first_nodes_and_leaves_no_key() {
    if !cluster::is_installed() {
        skip!("{}", cluster::NEEDS);
    }
    let etcd = Etcd::single();
    let job = Job::at(meet(&etcd));
    let [first, second] = job.nodes("--nnodes 2 --max-failures 1", MEMBER);
    second.says("[0, 1] local");
    first.signal(Signal::KILL);
    second.says("[1] local");
    let mut joined = job.node("--join", MEMBER);
    joined.says("[1, 2] local");
    second.signal(Signal::KILL);
    joined.says("[2] local");
    job.finish([&mut joined]);
    joined.says("lost the launcher of node 1");
    assert!(within(LONG, || etcd.keys().is_empty()));
}

#[test]
fn a_job_restarts_without_a_suspended_node_0_which_then_ends_its_workers() {
    if !cluster::is_installed() {
        skip!("{}", cluster::NEEDS);
    }
    let etcd = Etcd::single();
    let (job, flags) = (Job::at(meet(&etcd)), "--nnodes 1:2 --max-restarts 1");
    let mut first = job.node(flags, PLAIN);
    first.says("0/1 restart 0");
    let mut second = job.node(flags, PLAIN);
    let worker = first.says("0/2 restart 0");
    first.signal(Signal::STOP);
    second.says("0/1 restart 1");
    first.signal(Signal::CONT);
    first.wait().assert_fails(1, &["lost the store"]);
    assert!(!is_running(pid_in(&worker)));
    job.finish([&mut second]);
}

#[test]
fn one_id_serves_job_after_job_even_at_once_after_a_kill() {
    if !cluster::is_installed() {
        skip!("{}", cluster::NEEDS);
    }
    let etcd = Etcd::single();
    let killed = Job::at(meet(&etcd)).nodes::<2>("--nnodes 2", "sh -c 'echo; sleep 300'");
    killed.iter().for_each(|launcher| drop(launcher.lines(1)));
    killed.iter().for_each(|launcher| launcher.signal(Signal::KILL));
    let node = format!("distctl run --nnodes 2 {}", meet(&etcd));
    let twice = |rank| format!("{node} true && {node} --node-rank {rank} all_reduce");
    run(&format!("({}) & {} && wait $!", twice(1), twice(0))).assert_summed(&[0, 1]);
    assert!(within(LONG, || etcd.keys().is_empty()));
}

#[test]
fn the_tls_files_of_rdzv_conf_serve_launchers_and_workers() {
    if !cluster::is_installed() || !works("openssl version") {
        skip!("{}, and openssl", cluster::NEEDS);
    }
    let folder = tempfile::tempdir().unwrap();
    let etcd = Etcd::with_tls(folder.path());
    let job = |conf: &str| {
        let (folder, meet) = (folder.path().display(), meet(&etcd));
        run(&format!("cd {folder}; distctl run -n 2 {meet},{conf} all_reduce"))
    };
    job("protocol=https,ca_cert=ca.pem,ssl_cert=client.pem,ssl_cert_key=client.key")
        .assert_summed(&[0, 0]);
    job("cacert=ca.pem,cert=client.pem,key=client.key").assert_summed(&[0, 0]);
    job("ca_cert=ca.pem,join_timeout=0.3").assert_fails(1, &["accepts etcd.cert"]);
    job("protocol=http,ca_cert=ca.pem").assert_fails(1, &["drop one"]);
}

#[test]
fn ranks_in_init_hear_that_node_0_is_lost() {
    if !cluster::is_installed() {
        skip!("{}", cluster::NEEDS);
    }
    let etcd = Etcd::single();
    let job = Job::at(meet(&etcd));
    let flags = |rank| format!("--nnodes 2 --max-failures 1 --node-rank {rank}");
    let first = job.node(&flags(0), PLAIN);
    let mut second = job.node(&flags(1), MEMBER);
    first.lines(1);
    first.signal(Signal::KILL);
    second.wait().assert_fails(1, &["cannot form without rank 0,"]);
}
