//! Servers of a dynamic world that are killed, paused, restarted and added, as processes.

use std::sync::Arc;
use std::{process, thread};

use dist_core::ErrorKind::{Aborted, InvalidArgument, Mismatch, PeerLost};
use dist_core::auth::Credentials;
use dist_core::{MemoryStore, Result};
use dist_rpc::{Among, Builder, Method, Role, Roles, Router, Rpc};
use dist_store::{ClientOptions, ServerOptions, TcpServer, TcpStore};
use rustix::process::Signal;

use crate::system::{
    KEEPALIVE, can_have_own_network, exits_well, fork, in_own_network, signal, succeeds,
};
use crate::{BLOCK, Gate, LONG, SHORT, WHO, assert_fails, at_once, eventually, member, world};

const ROLES: Roles = Roles::serving(2, 1);
const PID: Method<(), u32> = Method::new("pid");
/// Asks the callee for the pid of the server with this rank.
const RELAY: Method<usize, u32> = Method::new("relay");

fn dynamic(role: Role, rank: usize) -> Builder {
    let builder =
        Rpc::builder(role, rank, ROLES).credentials(crate::credentials()).restartable_master();
    Gate::default()
        .guard(builder.keepalive(KEEPALIVE).timeout(LONG).join_timeout(LONG))
        .expose(&PID, |_, ()| Ok(process::id()))
        .expose(&RELAY, |call, rank| Ok(call.agent().call((Role::Server, rank), &PID, &())?))
}

/// Where members meet: at the master's own store, or at one that outlives it.
#[derive(Clone)]
struct Meeting(u16, Option<Arc<TcpServer>>);

impl Meeting {
    /// Other tests pick free ports on 127.0.0.1, so one here is not taken in between.
    const HOST: &str = if cfg!(target_os = "linux") { "127.0.0.4" } else { "127.0.0.1" };

    fn new(outlives_master: bool) -> Self {
        let server = TcpServer::bind(Self::HOST, 0, &ServerOptions::default()).unwrap();
        Self(server.local_addr().port(), outlives_master.then(|| Arc::new(server)))
    }

    fn join(&self, role: Role, rank: usize) -> Result<Rpc> {
        if self.1.is_none() {
            return dynamic(role, rank).connect(Self::HOST, self.0);
        }
        let options = ClientOptions::new(Credentials::default(), LONG);
        dynamic(role, rank).join(&TcpStore::connect(Self::HOST, self.0, &options)?)
    }

    /// A process that serves until the world ends.
    fn server(&self, rank: usize) -> u32 {
        fork(|| self.join(Role::Server, rank).unwrap().shutdown().unwrap())
    }

    /// The client comes first, for a world with none would end at once.
    fn start(&self) -> (Rpc, [u32; 2]) {
        let servers = [0, 1].map(|rank| {
            fork(|| {
                let rpc = self.join(Role::Server, rank).unwrap();
                eventually(|| rpc.is_alive("client_0"));
                rpc.shutdown().unwrap();
            })
        });
        let client = self.join(Role::Client, 0).unwrap();
        thread::sleep(SHORT);
        (client, servers)
    }
}

#[track_caller]
fn reaches(rpc: &Rpc, rank: usize, pid: u32) {
    eventually(|| rpc.call(&format!("server_{rank}"), &PID, &()) == Ok(pid));
}

fn ranks(rpc: &Rpc) -> Vec<usize> {
    rpc.servers().iter().map(|server| server.rank).collect()
}

fn kill(pid: u32) {
    signal(pid, Signal::KILL);
    assert!(!exits_well(pid));
}

fn any_server_restarts_and_more_are_added(meeting: &Meeting) -> Result<()> {
    let (client, [first, second]) = meeting.start();
    let mut pids = [first, second, meeting.server(5)];
    reaches(&client, 5, pids[2]);
    assert_eq!(client.servers()[2].global_rank, 6);
    for (index, rank) in [(1, 1), (0, 0), (2, 5), (0, 0), (1, 1)] {
        let pending = client.start((Role::Server, rank), &BLOCK, &())?;
        kill(pids[index]);
        assert_fails(pending.wait(), PeerLost, &[&format!("server_{rank}")]);
        eventually(|| !ranks(&client).contains(&rank));
        pids[index] = meeting.server(rank);
        reaches(&client, rank, pids[index]);
        eventually(|| ranks(&client) == [0, 1, 5]);
        for other in [0, 1, 5] {
            eventually(|| client.call((Role::Server, other), &RELAY, &rank) == Ok(pids[index]));
        }
    }
    assert_fails(meeting.join(Role::Server, 1), Mismatch, &["two processes claim server rank 1"]);

    // Nobody sees this death but the next master.
    kill(pids[0]);
    kill(pids[2]);
    pids[0] = meeting.server(0);
    eventually(|| ranks(&client) == [0, 1]);
    client.shutdown()?;
    assert!(exits_well(pids[0]) && exits_well(pids[1]));
    Ok(())
}

#[test]
fn any_server_restarts_at_the_masters_address() {
    dist_test::isolated(|| Ok(any_server_restarts_and_more_are_added(&Meeting::new(false))?));
}

#[test]
fn any_server_restarts_through_a_store() {
    dist_test::isolated(|| Ok(any_server_restarts_and_more_are_added(&Meeting::new(true))?));
}

#[test]
fn a_paused_server_is_replaced_and_ends_when_it_wakes() {
    dist_test::isolated(|| {
        let meeting = Meeting::new(true);
        let old = fork(|| {
            let rpc = meeting.join(Role::Server, 1).unwrap();
            assert_fails(rpc.shutdown(), Aborted, &["replaced", "two processes claim"]);
        });
        let _master = meeting.join(Role::Server, 0)?;
        let client = meeting.join(Role::Client, 0)?;
        reaches(&client, 1, old);
        signal(old, Signal::STOP);
        let pending = client.start(1, &PID, &())?;
        let _new = meeting.join(Role::Server, 1)?;
        assert_fails(pending.wait(), PeerLost, &[&format!("pid {old}"), "has taken its place"]);
        signal(old, Signal::CONT);
        assert!(exits_well(old));
        thread::sleep(SHORT);
        assert_eq!(client.call(1, &PID, &())?, process::id());
        Ok(())
    });
}

#[test]
fn members_find_each_other_again_after_a_cut() {
    if !can_have_own_network() {
        dist_test::skip!("needs network namespaces (unshare, ip)");
    }
    in_own_network(|| {
        let meeting = Meeting::new(false);
        let all = at_once(0..3, |rank| {
            let (role, rank) = ROLES.locate(rank).unwrap();
            meeting.join(role, rank).unwrap()
        });
        // The master's connection to itself is cut too.
        assert!(succeeds("ip link set lo down"));
        eventually(|| !all[2].is_alive(0) && !all[1].is_alive(0));
        thread::sleep(KEEPALIVE);
        assert!(succeeds("ip link set lo up"));
        for rpc in &all {
            eventually(|| ranks(rpc) == [0, 1] && rpc.is_alive(2));
            (0..2).for_each(|rank| reaches(rpc, rank, process::id()));
        }
        at_once(all, |rpc| rpc.shutdown().unwrap());
    });
}

#[test]
fn a_server_leaves_with_its_calls_answered_and_the_world_goes_on() {
    let (store, gate) = (MemoryStore::new(), Gate::default());
    let join = |rank| gate.guard(member(ROLES, rank)).dynamic().join(&store).unwrap();
    let [master, old, client] = at_once(0..3, join).try_into().unwrap();
    let share = |rpc: &Rpc| rpc.share_partitions(Among::Role, 1, &[0]).unwrap();
    let router = Router::new(&client, at_once([&master, &old], share).remove(0));

    let pending = client.start(1, &BLOCK, &()).unwrap();
    eventually(|| gate.arrivals() == 1);
    let leaving = thread::spawn(|| old.leave());
    eventually(|| ranks(&client) == [0]);
    assert_eq!([0; 2].map(|it| router.pick(it).unwrap()), [0, 0]);
    let new = join(1);
    eventually(|| router.pick(0) == Ok(1));
    gate.open();
    pending.wait().unwrap();
    leaving.join().unwrap().unwrap();
    assert_eq!(client.call(1, &WHO, &()).unwrap().0, "server_1");
    at_once([master, new, client], |rpc| rpc.shutdown().unwrap());

    let [worker] = world(Roles::workers(1), |builder| builder);
    assert_fails(worker.leave(), InvalidArgument, &["worker_0 cannot leave"]);
    let [master] = world(Roles::serving(1, 0), Builder::dynamic);
    assert_fails(master.leave(), InvalidArgument, &["server_0 cannot leave", "restartable_master"]);
}

#[test]
fn rounds_leave_out_added_servers_and_refuse_restarted_ones() {
    let store = MemoryStore::new();
    let join = |rank| dynamic(Role::Server, rank).join(&store).unwrap();
    let [master, old, added] = at_once(0..3, join).try_into().unwrap();
    assert_fails(added.barrier(Among::Role), InvalidArgument, &["server_2 was added", "expose"]);
    at_once([&master, &old], |rpc| assert_eq!(rpc.all_gather(Among::Role, &0).unwrap().len(), 2));
    drop(old);
    let new = join(1);
    let registered = new.register(&WHO, |_, ()| Ok(Default::default()));
    for result in [registered, master.barrier(Among::Role), new.barrier(Among::All)] {
        assert_fails(result, PeerLost, &["server_1", "has restarted", "Builder::expose"]);
    }
    drop(master);
    let master = join(0);
    eventually(|| ranks(&master) == [0, 1, 2]);
    assert_fails(master.barrier(Among::Role), PeerLost, &["server_1", "lost its master"]);

    let fixed = Rpc::builder(Role::Server, 2, ROLES).join(&store);
    assert_fails(fixed, InvalidArgument, &["no server of rank 2"]);
}

#[test]
fn shutdown_gives_up_on_a_master_that_stays_away() {
    let store = MemoryStore::new();
    let join = |rank| dynamic(Role::Server, rank).join_timeout(20 * SHORT).join(&store).unwrap();
    let [master, server] = at_once(0..2, join).try_into().unwrap();
    drop(master);
    assert_fails(server.shutdown(), PeerLost, &["server_0", "no master came back within 1s"]);
}

#[test]
fn by_default_shutdown_does_not_wait_for_a_lost_master() {
    let [master, server] = world(ROLES, |builder| builder.dynamic().join_timeout(100 * SHORT));
    drop(master);
    let error = server.shutdown().unwrap_err();
    assert!(error.kind() == PeerLost && !error.message().contains("came back"), "{error}");
}

#[test]
fn by_default_a_new_master_leaves_the_last_worlds_members_alone() {
    let port = Meeting::new(false).0;
    for store in [Some(MemoryStore::new()), None] {
        let join = |rank| {
            let builder = member(ROLES, rank).dynamic();
            match &store {
                Some(store) => builder.join(store).unwrap(),
                None => builder.connect(Meeting::HOST, port).unwrap(),
            }
        };
        let [master, late, _old_client] = at_once(0..3, join).try_into().unwrap();
        drop(master);
        let next = thread::scope(|scope| {
            let master = scope.spawn(|| join(0));
            thread::sleep(15 * SHORT);
            assert!(!master.is_finished(), "the next world formed with a member of the last");
            drop(late);
            [join(1), master.join().unwrap()]
        });
        at_once(next, |rpc| {
            rpc.barrier(Among::Role).unwrap();
            assert!(!rpc.is_alive("client_0"));
            rpc.shutdown().unwrap();
        });
    }
}
