//! Schedulers' shells, services, firewalls, and ranks that die before the world has formed.

use dist_test::skip;
use rustix::process::Signal;

use super::launchers::under_slurm;
use super::namespaces::Hosts;
use super::{LONG, Script, port, run, start, within};

fn on_both(hosts: &Hosts, command: impl Fn(usize) -> String) -> [Script; 2] {
    [0, 1].map(|host| start(&hosts.on(host, &format!("env {}", command(host)))))
}

#[track_caller]
fn assert_both_sum(scripts: [Script; 2], sum: usize) {
    for mut script in scripts {
        let lines = script.wait().lines();
        assert!(lines.iter().all(|it| it.contains(&format!("sum {sum},"))) && !lines.is_empty());
    }
}

fn filter(hosts: &Hosts, host: usize, rules: &str) {
    run(&format!("echo 'table ip site {{ {rules} }}' | ({})", hosts.on(host, "nft -f -"))).lines();
}

#[test]
fn launchers_that_are_known_only_by_their_variables_form_a_world() {
    for variables in [
        "PALS_RANKID=$r PALS_LOCAL_RANKID=$r PALS_LOCAL_SIZE=2 PALS_NODEID=0 PALS_APID=$$ WORLD_SIZE=2",
        "MV2_COMM_WORLD_RANK=$r MV2_COMM_WORLD_SIZE=2 MV2_COMM_WORLD_LOCAL_SIZE=2",
        "FLUX_TASK_RANK=$r FLUX_JOB_SIZE=2 FLUX_JOB_NNODES=1 FLUX_JOB_ID=ƒ$$",
        &format!("PMI_RANK=$r PMI_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT={}", port()),
    ] {
        run(&format!("for r in 0 1; do {variables} all_reduce & done; wait"))
            .assert_summed(&[0; 2]);
    }
    // Launchers take a rank from PALS, and need nothing of one that tells too little.
    for node in
        ["PALS_RANKID=$r distctl run", "LSF_PM_TASKID=$((r + 1)) distctl run --node-rank $r"]
    {
        let flags = format!("--nnodes 2 --master-addr 127.0.0.1 --master-port {}", port());
        run(&format!("for r in 0 1; do {node} {flags} all_reduce & done; wait"))
            .assert_summed(&[0, 1]);
    }
}

#[test]
fn the_shell_of_srun_pty_is_like_any_other() {
    let in_terminal = |task: &str, typed: &str| {
        format!(
            "printf '%s\\n' '{typed} >typed; exit' | script -qec \"srun -N1 -n4 --pty {task}\" /dev/null >&2
             code=$?; cat typed; exit $code"
        )
    };
    let Some([alone, launched, step, nested, direct]) = under_slurm([
        &in_terminal("--mpi=pmi2 bash --norc", "all_reduce"),
        &in_terminal("bash --norc", "distctl run -n 2 all_reduce"),
        &in_terminal("bash --norc", "srun --overlap -n 3 all_reduce </dev/null"),
        &in_terminal("--mpi=pmi2 bash --norc", "PMI_RANK=1 distctl env --json"),
        &in_terminal("sh -c 'all_reduce >>ranks; cp ranks typed; exit'", ":"),
    ]) else {
        skip!("Slurm is not installed, or this is not root");
    };
    alone.assert_summed(&[0]);
    launched.assert_summed(&[0; 2]);
    step.assert_summed(&[0; 3]);
    assert!(nested.out.contains(r#""launcher":"pmi""#), "{nested:?}");
    assert!(direct.out.contains("/4: sum 10"), "{direct:?}");
}

#[test]
fn a_master_that_is_localhost_on_its_own_host_serves_others_that_are_known_of() {
    let Some(hosts) = Hosts::new() else { skip!("network namespaces need root and iproute2") };
    let master = |host: usize| ["localhost", "a"][host];
    let ranks = |variables: &str| {
        on_both(&hosts, |host| {
            let at = format!("MASTER_ADDR={} MASTER_PORT=29500", master(host));
            format!("{at} RANK={host} WORLD_SIZE=2 {variables} all_reduce")
        })
    };
    assert_both_sum(ranks("LOCAL_WORLD_SIZE=1"), 3);
    assert_both_sum(ranks("KUBERNETES_SERVICE_HOST=k HOSTNAME=train-master-0"), 3);
    let node = |host| {
        format!(
            "distctl run -n 2 --nnodes 2 --node-rank {host} --master-addr {} all_reduce",
            master(host)
        )
    };
    assert_both_sum(on_both(&hosts, node), 10);
    for variables in ["DIST_TIMEOUT=2", "DIST_TIMEOUT=2 LOCAL_WORLD_SIZE=1 DIST_INSECURE=1"] {
        let [mut first, mut other] = ranks(variables);
        first.wait().assert_fails(1, &["rank 1 did not join", "listens on loopback only"]);
        other.wait().assert_fails(1, &["a:29500"]);
    }
}

#[test]
fn a_node_behind_a_translated_address_hosts_the_store_when_told_to() {
    let Some(hosts) = Hosts::new() else { skip!("network namespaces need root and iproute2") };
    // Only the store's port is translated, and only for host b.
    for host in 0..2 {
        run(&hosts.on(host, "ip route add 10.9.1.0/24 dev eth0")).lines();
    }
    filter(
        &hosts,
        1,
        "chain out { type nat hook output priority -100; \
                       ip daddr 10.9.1.1 tcp dport 29400 dnat to 10.9.0.1; };",
    );
    let nodes = |at: &str, flags: [&str; 2]| {
        on_both(&hosts, |host| {
            format!(
                "distctl run -n 2 --nnodes 2 --rdzv-backend c10d --rdzv-endpoint {at} {} all_reduce",
                flags[host]
            )
        })
    };
    assert_both_sum(nodes("10.9.1.1", ["--rdzv-conf is_host=1", ""]), 10);
    assert_both_sum(nodes("10.9.1.1", ["--node-rank 0", "--node-rank 1"]), 10);
    // A node rank does not override an address that is some node's own.
    assert_both_sum(nodes("a", ["--node-rank 1", "--node-rank 0"]), 10);
    for mut node in nodes("10.9.1.1", ["--rdzv-conf join_timeout=1"; 2]) {
        node.wait().assert_fails(1, &["10.9.1.1:29400", "is_host=1 or --node-rank 0"]);
    }
}

#[test]
fn behind_a_firewall_a_port_range_works_and_a_closed_port_is_named_early() {
    let Some(hosts) = Hosts::new() else { skip!("network namespaces need root and iproute2") };
    for host in 0..2 {
        filter(
            &hosts,
            host,
            "chain in { type filter hook input priority 0; \
                              iifname eth0 tcp flags == syn tcp dport != 29500-29600 drop; };",
        );
    }
    let nodes = |variables: &str, flags: &str| {
        on_both(&hosts, |host| {
            format!(
                "{variables} distctl run -n 2 --nnodes 2 --node-rank {host} --master-addr a {flags}"
            )
        })
    };
    assert_both_sum(nodes("DIST_PORT_RANGE=29500-29600", "all_reduce"), 10);
    let idle = nodes("DIST_PORT_RANGE=29500-29600", "stuck idle");
    idle.iter().for_each(|node| drop(node.lines(2)));
    let status = run(&format!("distctl status --json --timeout 5s {}", idle[0].tree.id()));
    assert_eq!(status.out.matches("own_code").count(), 4, "{status:?}");
    drop(idle);

    let [mut first, mut other] = nodes("DIST_TIMEOUT=8", "all_reduce");
    other.wait().assert_fails(1, &[]);
    first.wait().assert_fails(
        1,
        &["has not answered for", "DIST_PORT_RANGE", "cannot be reached from rank", " at 10.9.0."],
    );
    let [first, other] = nodes("", "--master-port 29400 all_reduce");
    assert!(within(LONG / 4, || other.read("err").contains("answered at a:29400")));
    first.signal(Signal::TERM);
}

#[test]
fn a_rank_that_dies_in_init_is_named_while_another_has_yet_to_come() {
    let mut store = start("exec distctl store serve --listen 127.0.0.1:0");
    let served = store.lines(1)[0].rsplit_once(':').unwrap().1.to_owned();
    for (index, (port, host, victim)) in
        [(port().to_string(), "auto", 1), (served.clone(), "external", 1), (served, "external", 0)]
            .into_iter()
            .enumerate()
    {
        let mut ranks = [0, 1, 2].map(|rank| {
            start(&format!(
                "MASTER_ADDR=127.0.0.1 MASTER_PORT={port} DIST_STORE_HOST={host} DIST_JOB_ID={index} \
                 DIST_WARN_AFTER=2 DIST_TIMEOUT=1h RANK={rank} WORLD_SIZE=4 exec all_reduce"
            ))
        });
        assert!(within(LONG, || ranks[0].read("err").contains("for rank 3 to join")));
        ranks[victim].signal(Signal::KILL);
        let named = format!("pid {}) died", ranks[victim].tree.id());
        for rank in (0..3).filter(|&rank| rank != victim) {
            ranks[rank].wait().assert_fails(1, &[&format!("rank {victim} ("), &named]);
        }
    }
    assert_eq!(store.tree.try_wait(), Ok(None));
}

#[test]
fn a_rank_that_gives_up_between_the_rendezvous_and_the_backend_is_named() {
    let (master, taken) = (port(), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let taken = taken.local_addr().unwrap().port();
    let mut ranks = ["", "", &format!("DIST_PORT_RANGE={taken}-{taken}")].iter().enumerate().map(|(rank, variables)| {
        start(&format!(
            "MASTER_ADDR=127.0.0.1 MASTER_PORT={master} DIST_TIMEOUT=1h {variables} RANK={rank} WORLD_SIZE=3 all_reduce"
        ))
    }).collect::<Vec<_>>();
    ranks.iter_mut().for_each(|rank| rank.wait().assert_fails(1, &["rank 2"]));
}
