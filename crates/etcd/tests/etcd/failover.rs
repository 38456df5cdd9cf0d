//! Three members, each in a network namespace of its own, and the loss of one.

use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use dist_core::{ErrorKind, Store};

use crate::cluster::{Etcd, Place};
use crate::system::{KEEPALIVE, can_have_own_network, succeeds};
use crate::{BRIEF, LONG, SHORT, assert_fails, connect, eventually};

const OWN_ADDRESS: &str = "192.0.2.100";

fn run(commands: &str) {
    commands.split("; ").for_each(|command| assert!(succeeds(command), "{command}"));
}

/// Runs `test` beside three hosts on a bridge.
fn with_hosts(test: impl FnOnce([Place; 3])) {
    needs_etcd!();
    if !can_have_own_network() || !succeeds("nft --version") {
        dist_test::skip!("needs network namespaces (unshare, ip, nft)");
    }
    dist_test::Ranks::new(1).wrapper(["unshare", "-rnm"]).run_bare(|_| {
        run(&format!(
            "mount -t tmpfs none /run; ip link set lo up; ip link add hub up type bridge; \
             ip address add {OWN_ADDRESS}/24 dev hub"
        ));
        test([0, 1, 2].map(|host| {
            let (name, address) = (format!("host{host}"), format!("192.0.2.{}", host + 1));
            run(&format!(
                "ip netns add {name}; \
                 ip link add {name} up master hub type veth peer eth0 netns {name}; \
                 ip -n {name} address add {address}/24 dev eth0; \
                 ip -n {name} link set eth0 up; ip -n {name} link set lo up"
            ));
            Place::in_namespace(&name, &address)
        }));
        Ok(())
    });
}

/// Drops the packets of `host` that match `rule`, at its `input` or `output` hook.
fn drop_packets(host: usize, hook: &str, rule: &str) {
    let nft = format!("ip netns exec host{host} nft add");
    run(&format!(
        "{nft} table ip cut; {nft} chain ip cut {hook} {{type filter hook {hook} priority 0;}}"
    ));
    run(&format!("{nft} rule ip cut {hook} {rule} drop"));
}

fn cut(host: usize) {
    ["input", "output"].into_iter().for_each(|hook| drop_packets(host, hook, "ip protocol tcp"));
}

/// Loses the leader or a follower while clients of every member count, claim and wait.
fn goes_on(loses_leader: bool, lose: impl FnOnce(&mut Etcd, usize)) {
    with_hosts(|places| {
        let mut etcd = Etcd::start(&places, &[]);
        let connect = |first| connect(&etcd.url_from(first), &BRIEF).unwrap();
        let (busy, idle) = ([0, 1, 2].map(connect), [0, 1, 2].map(connect));
        let seats = [0, 1, 2].map(|at| format!("seat {at}"));
        for (store, seat) in idle.iter().zip(&seats) {
            assert_eq!(store.lease(seat, b"+"), Ok(None));
        }
        let (victim, is_over) =
            ((etcd.leader() + usize::from(!loses_leader)) % 3, AtomicBool::new(false));
        let count = |at: usize| {
            let (store, own, mut tickets) = (&busy[at], format!("own {at}"), Vec::new());
            while !is_over.load(Relaxed) {
                let [old, new] = [0, 1].map(|more| vec![1; tickets.len() + more]);
                assert_eq!(store.compare_set(&own, &old, &new), Ok(Some(new)));
                tickets.push(store.add("tickets", 1).unwrap());
                thread::sleep(SHORT);
            }
            tickets
        };
        let mut tickets = thread::scope(|scope| {
            let counters = [0, 1, 2].map(|at| scope.spawn(move || count(at)));
            let waits = idle.each_ref().map(|store| scope.spawn(|| store.get("late", LONG)));
            thread::sleep(10 * SHORT);
            lose(&mut etcd, victim);
            let written = busy[victim].set("late", b"1");
            // Long enough for a lease to lapse that the new leader has extended.
            thread::sleep(2 * KEEPALIVE);
            is_over.store(true, Relaxed);
            written.unwrap();
            assert_eq!(waits.map(|wait| wait.join().unwrap().unwrap()), [b"1"; 3]);
            counters.map(|counter| counter.join().unwrap()).concat()
        });
        tickets.sort_unstable();
        assert_eq!(tickets, Vec::from_iter(1..busy[0].add("tickets", 1).unwrap()));
        let late = crate::connect(&etcd.url_from(victim), &BRIEF).unwrap();
        assert_eq!(late.multi_get(&seats).unwrap(), [b"+"; 3]);
        assert_eq!(late.local_ip(), OWN_ADDRESS.parse::<IpAddr>().unwrap());
    });
}

#[test]
fn the_leader_is_killed() {
    goes_on(true, Etcd::kill);
}

#[test]
fn the_leader_is_cut_off() {
    goes_on(true, |_, host| cut(host));
}

#[test]
fn a_follower_is_cut_off() {
    goes_on(false, |_, host| cut(host));
}

#[test]
fn a_client_on_the_minority_side_reads_nothing_stale_and_is_counted_dead() {
    with_hosts(|places| {
        let etcd = Etcd::start(&places, &[]);
        let majority = connect(&etcd.url(), &BRIEF).unwrap();
        let leader = etcd.leader();
        let minority = connect(&format!("etcd://{}", etcd.endpoints[leader]), &BRIEF).unwrap();
        assert_eq!(minority.lease("seat", b""), Ok(None));
        thread::scope(|scope| {
            let wait = scope.spawn(|| minority.get("never", LONG));
            drop_packets(leader, "input", &format!("ip saddr != {OWN_ADDRESS}"));
            drop_packets(leader, "output", &format!("ip daddr != {OWN_ADDRESS}"));
            majority.set("new", b"").unwrap();
            assert_fails(
                minority.try_get("new"),
                ErrorKind::PeerLost,
                "no member of etcd answered",
            );
            assert_fails(wait.join().unwrap(), ErrorKind::PeerLost, &etcd.endpoints[leader]);
        });
        eventually(|| majority.try_get("seat").unwrap().is_none());
    });
}

#[test]
fn a_client_of_its_own_hosts_member_finds_the_address_that_others_reach() {
    with_hosts(|[other, ..]| {
        let own = Place { wrapper: Vec::new(), address: OWN_ADDRESS.into(), ports: [2379, 2380] };
        let flags = ["--listen-client-urls", "http://0.0.0.0:2379"];
        let _etcd = Etcd::start(&[own, other], &flags);
        let store = connect("etcd://127.0.0.1", &[]).unwrap();
        assert_eq!(store.local_ip(), OWN_ADDRESS.parse::<IpAddr>().unwrap());
    });
}
