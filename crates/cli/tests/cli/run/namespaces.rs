//! Two network namespaces as hosts `a` (10.9.0.1) and `b` (10.9.0.2).

use std::fs;

use dist_test::skip;
use rustix::process::Signal;

use super::{LONG, Script, pid_in, run, send, start, within, works};

/// Each host's own name resolves to loopback, and both have one address on a docker bridge.
pub(super) struct Hosts([Script; 2]);

impl Hosts {
    pub(super) fn new() -> Option<Self> {
        if !works("unshare --net --uts --mount ip link add x type veth peer name y") {
            return None;
        }
        let hosts = Self([("a", "10.9.0.2 b"), ("b", "10.9.0.1 a")].map(|(name, other)| {
            start(&format!(
                "printf '127.0.0.1 localhost\n127.0.1.1 {name}\n{other}\n' > hosts
                 exec unshare --net --uts --mount sh -ec '
                 hostname {name}; mount --bind hosts /etc/hosts; ip link set lo up
                 ip link add docker0 type bridge; ip addr add 172.17.0.1/32 dev docker0
                 ip link set docker0 up; echo ready; exec sleep 600'"
            ))
        }));
        hosts.0.iter().for_each(|host| drop(host.lines(1)));
        let link =
            format!("ip link add eth0 type veth peer name eth0 netns {}", hosts.0[1].tree.id());
        run(&hosts.on(0, &link)).lines();
        for host in 0..2 {
            run(&hosts.on(host, &format!("ip addr add 10.9.0.{}/24 dev eth0", host + 1))).lines();
            run(&hosts.on(host, "ip link set eth0 up")).lines();
        }
        Some(hosts)
    }

    pub(super) fn on(&self, host: usize, command: &str) -> String {
        format!("exec nsenter --target {} --net --uts --mount {command}", self.0[host].tree.id())
    }

    fn bytes_received(&self, interface: &str) -> u64 {
        let table = fs::read_to_string(format!("/proc/{}/net/dev", self.0[1].tree.id())).unwrap();
        let row = table.lines().find_map(|row| row.trim().strip_prefix(&format!("{interface}:")));
        row.unwrap().split_whitespace().next().unwrap().parse().unwrap()
    }
}

#[test]
fn a_job_on_two_hosts_loses_a_rank_restarts_and_finishes() {
    let Some(hosts) = Hosts::new() else { skip!("network namespaces need root and iproute2") };
    let node = "distctl run -n 2 --nnodes 2 --rdzv-endpoint a --max-restarts 1 \
                sh -c 'exec all_reduce $((TORCHELASTIC_RESTART_COUNT ? 100 : 999999999999))'";
    let mut launchers = [0, 1].map(|host| start(&hosts.on(host, node)));
    launchers[0].lines(2);
    let victim = launchers[1].lines(2).remove(1);

    // Host b's two ranks exchange their data through memory, not through loopback.
    let before = hosts.bytes_received("lo");
    let enough = hosts.bytes_received("eth0") + (1 << 20);
    assert!(within(LONG, || hosts.bytes_received("eth0") > enough));
    assert!(hosts.bytes_received("lo") - before < 100 << 10);

    send(pid_in(&victim), Signal::KILL);
    for (host, launcher) in launchers.iter_mut().enumerate() {
        let ended = launcher.wait();
        ended.assert_fails(0, &["WARN rank 3 (b, ", "SIGKILL", "restart 1 of 1"]);
        assert!(!ended.err.contains("no token"), "{ended:?}");
        let lines = ended.lines();
        assert_eq!(lines.len(), 4);
        let (place, address) =
            (format!("sum 10, node {host}/2"), format!("address 10.9.0.{}", host + 1));
        assert!(
            lines.iter().all(|line| line.contains(&place) && line.contains(&address)),
            "{lines:?}"
        );
    }
}

#[test]
fn ranks_advertise_the_address_that_reaches_the_store_or_the_one_that_is_set() {
    let Some(hosts) = Hosts::new() else { skip!("network namespaces need root and iproute2") };
    let dir = tempfile::tempdir().unwrap();
    let file = format!("DIST_INIT_METHOD=file://{}/meet", dir.path().display());
    let job = |variables: &str| {
        let rank = |host| format!("env RANK={host} WORLD_SIZE=2 {variables} all_reduce");
        [0, 1].map(|host| start(&hosts.on(host, &rank(host)))).map(|mut rank| rank.wait())
    };
    let by_name = "MASTER_ADDR=a MASTER_PORT=29500";
    for (variables, warnings) in [
        (by_name.to_owned(), 0),
        (format!("{by_name} DIST_INSECURE=1"), 1),
        (format!("{by_name} DIST_TOKEN=s3cret"), 0),
        (format!("{file} DIST_ADVERTISE_ADDR=eth0"), 0),
        (format!("{file} DIST_ADVERTISE_ADDR=eth0 DIST_INSECURE=1"), 1),
    ] {
        let ranks = job(&variables);
        for (host, ended) in ranks.iter().enumerate() {
            let expected =
                format!("sum 3, node {host}/2, local rank 0/1, address 10.9.0.{}", host + 1);
            assert!(ended.out.contains(&expected), "{ended:?}");
        }
        let warned =
            |ended: &super::Ended| (ended.out.clone() + &ended.err).matches("no token").count();
        assert_eq!(ranks.iter().map(warned).sum::<usize>(), warnings, "{ranks:?}");
    }
    job(&file).iter().for_each(|ended| ended.assert_fails(1, &["DIST_ADVERTISE_ADDR", "eth0"]));
}

#[test]
fn with_nowhere_to_keep_a_secret_nothing_listens_beyond_loopback() {
    let Some(hosts) = Hosts::new() else { skip!("network namespaces need root and iproute2") };
    let dir = tempfile::tempdir().unwrap();
    let dir = dir.path().display();
    for command in [
        "MASTER_ADDR=a MASTER_PORT=29500 WORLD_SIZE=2 RANK=$host all_reduce".to_owned(),
        format!(
            "DIST_INIT_METHOD=file://{dir}/meet DIST_ADVERTISE_ADDR=eth0 WORLD_SIZE=2 RANK=$host \
             all_reduce"
        ),
        "distctl run --nnodes 2 --node-rank $host --master-addr a all_reduce".to_owned(),
        "distctl store serve --listen 0.0.0.0:29500".to_owned(),
    ] {
        let command = format!("env XDG_CONFIG_HOME=/dev/null TMPDIR={dir} {command}");
        let on = |host| start(&format!("host={host}; {}", hosts.on(host, &command)));
        for mut process in [0, 1].map(on) {
            process.wait().assert_fails(1, &["/dev/null/dist/secret", "set DIST_TOKEN"]);
        }
    }
}

fn has_pytorch() -> bool {
    works("python3 -c 'import importlib.util as u; assert u.find_spec(\"torch\")'")
}

/// Host `stays` runs alone, with the other host, and alone again once the link is cut.
fn pytorch_follows_the_hosts(hosts: &Hosts, meet: &str, stays: usize) {
    let node = |host| {
        let command = format!(
            "env GLOO_SOCKET_IFNAME=eth0 distctl run --nnodes 1:2 {meet} --max-restarts 1 \
             --rdzv-conf last_call_timeout=0,keep_alive_interval=1 --node-rank {host} \
             \"$PROJECT/crates/cli/tests/cli/run/elastic_script.py\""
        );
        start(&hosts.on(host, &command))
    };
    let mut first = node(stays);
    first.says("restart 0, rank 0 of 1: sum 1");
    let mut second = node(1 - stays);
    first.says(&format!("restart 0, rank {stays} of 2: sum 3"));
    second.says(&format!("restart 0, rank {} of 2: sum 3", 1 - stays));
    run(&hosts.on(1 - stays, "ip addr flush dev eth0")).lines();
    first.wait().assert_fails(0, &["lost the launcher of node", "restart 1 of 1"]);
    first.says("restart 1, rank 0 of 1: sum 1");
    second.wait().assert_fails(1, &["lost the store"]);
}

#[test]
fn a_pytorch_script_restarts_as_a_host_comes_and_is_cut_off() {
    let Some(hosts) = Hosts::new() else { skip!("network namespaces need root and iproute2") };
    if !has_pytorch() {
        skip!("python3 has no PyTorch");
    }
    pytorch_follows_the_hosts(&hosts, "--rdzv-endpoint a", 0);
}

#[test]
#[cfg(feature = "etcd")]
fn on_etcd_a_pytorch_script_restarts_without_node_0() {
    use super::etcd::cluster::{self, Etcd, Place};
    let Some(hosts) = Hosts::new() else { skip!("network namespaces need root and iproute2") };
    if !has_pytorch() || !cluster::is_installed() {
        skip!("needs PyTorch and etcd");
    }
    let wrapper = format!("nsenter --target {} --net", hosts.0[1].tree.id());
    let wrapper = wrapper.split(' ').map(String::from).collect();
    let _etcd =
        Etcd::start(&[Place { wrapper, address: "10.9.0.2".into(), ports: [2379, 2380] }], &[]);
    pytorch_follows_the_hosts(&hosts, "--rdzv-backend etcd --rdzv-endpoint 10.9.0.2", 1);
}

#[test]
fn a_pytorch_script_runs_on_two_hosts_with_no_flag_and_other_hosts_stay_out() {
    let Some(hosts) = Hosts::new() else { skip!("network namespaces need root and iproute2") };
    if !has_pytorch() {
        skip!("python3 has no PyTorch");
    }
    let node = |host| {
        let command = format!(
            "env GLOO_SOCKET_IFNAME=eth0 distctl run --nnodes 2 --node-rank {host} \
             --master-addr 10.9.0.1 \"$PROJECT/crates/cli/tests/cli/run/gloo_script.py\""
        );
        start(&hosts.on(host, &command))
    };
    let first = node(0);
    // A PyTorch client's opening and ping, from a host whose launcher has not yet come.
    let ping = r#"bash -c 'until exec 3<>/dev/tcp/a/29500; do sleep 0.05; done 2>/dev/null
        printf "\x00\xce\xf7\x85\x3c\x0dping" >&3; head -c 4 <&3'"#;
    assert_eq!(run(&hosts.on(1, ping)).out, "");
    for (host, mut launcher) in [first, node(1)].into_iter().enumerate() {
        assert_eq!(launcher.wait().lines(), [format!("attempt 0, rank {host}: sum 3")]);
    }
}
