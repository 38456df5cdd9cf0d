//! Joining, at the start or later.

use std::thread;

use dist_core::ErrorKind::{InvalidArgument, Mismatch, PeerLost, Timeout, Unauthorized};
use dist_core::auth::{Credentials, Token};
use dist_core::{MemoryStore, Result};
use dist_rpc::{Among, Builder, Method, Role, Roles, Rpc};

use crate::{SHORT, WHO, assert_fails, at_once, eventually, member};

fn join_all(builders: impl IntoIterator<Item = Builder>) -> Vec<Result<Rpc>> {
    let store = MemoryStore::new();
    at_once(builders, |builder| builder.join(&store))
}

#[test]
fn disagreements_fail_every_member_and_name_both_sides() {
    let (roles, three) = (Roles::serving(1, 1), Roles::workers(3));
    let cases: [(_, &[&str]); 6] = [
        (
            vec![member(roles, 0), member(Roles::serving(1, 2), 1)],
            &["client_0", "1 server and 2 clients", "server_0 has 1 server and 1 client"],
        ),
        (vec![member(Roles::workers(2), 0), member(Roles::workers(2), 1).dynamic()], &["dynamic"]),
        (
            vec![member(three, 0), member(three, 1), member(three, 1)],
            &["claim worker rank 1", "pid"],
        ),
        (vec![member(three, 0), member(three, 0), member(three, 1)], &["claim worker rank 0"]),
        (vec![member(three, 0), member(three, 1).group("other")], &["other_1", "\"worker\""]),
        (
            vec![member(roles, 0).group("x"), member(roles, 1).group("x")],
            &["group name of its own"],
        ),
    ];
    at_once(cases, |(builders, words)| {
        join_all(builders).into_iter().for_each(|result| assert_fails(result, Mismatch, words));
    });
}

#[test]
fn what_is_wrong_on_its_own_is_refused_at_once() {
    let refused = |builder: Builder, words| {
        assert_fails(builder.join(&MemoryStore::new()), InvalidArgument, &[words]);
    };
    refused(Rpc::builder(Role::Worker, 2, Roles::workers(2)), "no worker of rank 2");
    refused(Rpc::builder(Role::Client, 0, Roles::serving(0, 1)), "at least one server");
    refused(Rpc::builder(Role::Server, 0, Roles::serving(usize::MAX, 9)), "limit");
    refused(member(Roles::workers(1), 0).threads(0), "thread");
    refused(member(Roles::workers(1), 0).group(""), "name");
    refused(member(Roles::workers(1), 0).expose(&WHO, |_, ()| Err("".into())), "already");
}

#[test]
fn the_deadline_names_the_absent() {
    let roles = Roles::serving(4, 2);
    let second = std::time::Duration::from_secs(2);
    let present = [0, 2, 4].map(|rank| member(roles, rank).dynamic());
    let [master, server, client] = present;
    for result in join_all([master, server.join_timeout(second), client]) {
        assert_fails(result, Timeout, &["server_1, server_3 did not join within 2s"]);
    }
    let alone = member(roles, 1).join_timeout(SHORT).join(&MemoryStore::new());
    assert_fails(alone, Timeout, &["the master, server 0"]);
}

#[test]
fn a_member_with_another_token_is_told_so() {
    let (roles, store) = (Roles::serving(1, 1), MemoryStore::new());
    let server = member(roles, 0).dynamic().join(&store).unwrap();
    let guess = Credentials::new("job", Some(Token::new("guess")));
    let stranger = member(roles, 1).dynamic().credentials(guess).join(&store);
    assert_fails(stranger, Unauthorized, &["tokens differ"]);
    assert_eq!(server.names(Among::All), ["server_0"]);
}

#[test]
fn members_that_disagree_on_encryption_are_told_so() {
    let (roles, store) = (Roles::workers(2), MemoryStore::new());
    let mut plain = Credentials::new("job", Some(Token::new("secret")));
    plain.encrypt = false;
    let members = [member(roles, 0), member(roles, 1).credentials(plain)];
    for result in at_once(members, |member| member.join(&store)) {
        assert_fails(result, Mismatch, &["encrypt (DIST_ENCRYPT)", "has false"]);
    }
}

#[test]
fn dynamic_clients_come_go_and_come_back() {
    const CALL_BACK: Method<(), String> = Method::new("call_back");
    let (roles, store) = (Roles::serving(2, 2), MemoryStore::new());
    let join = |rank| {
        let builder = member(roles, rank).dynamic();
        let call_back =
            |call: &dist_rpc::Context<'_>, ()| Ok(call.agent().call(call.caller(), &WHO, &())?.0);
        builder.expose(&CALL_BACK, call_back).join(&store)
    };
    let [master, server, early] = at_once(0..3, |rank| join(rank).unwrap()).try_into().unwrap();
    assert_fails(server.call((Role::Client, 1), &WHO, &()), PeerLost, &["client 1 has not joined"]);
    assert_fails(join(2), Mismatch, &["two processes claim client rank 0"]);

    for visit in 0..20 {
        let client = join(3).unwrap();
        assert_eq!(client.names(Among::Role), ["client_0", "client_1"]);
        assert_eq!(client.call("server_1", &CALL_BACK, &()).unwrap(), "client_1");
        if visit % 2 == 0 {
            client.shutdown().unwrap();
        }
    }
    eventually(|| server.names(Among::All) == ["server_0", "server_1", "client_0"]);
    assert_fails(server.call("client_1", &WHO, &()), PeerLost, &["client_1", "died or left"]);

    let ending = [master, server].map(|server| thread::spawn(|| server.shutdown()));
    thread::sleep(SHORT);
    assert!(join(3).unwrap().call(1, &WHO, &()).is_ok());
    assert!(ending.iter().all(|it| !it.is_finished()), "a client is still present");
    early.shutdown().unwrap();
    ending.into_iter().for_each(|it| it.join().unwrap().unwrap());
}

#[test]
fn worlds_follow_each_other_on_one_store_or_port() {
    // Other tests pick free ports on 127.0.0.1, so this one cannot be taken in between.
    let host = if cfg!(target_os = "linux") { "127.0.0.3" } else { "127.0.0.1" };
    let port = member(Roles::workers(1), 0).connect(host, 0).unwrap().master_addr().port();
    let store = MemoryStore::new();
    at_once(0..3, |rank| {
        for world in 0..24 {
            let builder = member(Roles::workers(3), rank).group(format!("w{world}"));
            let rpc = if world < 12 { builder.join(&store) } else { builder.connect(host, port) };
            let rpc = rpc.unwrap();
            assert!(world < 12 || rpc.master_addr().to_string() == format!("{host}:{port}"));
            assert_eq!(rpc.call(0, &WHO, &()).unwrap().0, format!("w{world}_0"));
            // Members leave at different times, so some are early for the next world.
            if world % 2 == 0 {
                rpc.shutdown().unwrap();
            } else if rank == 0 {
                eventually(|| !rpc.is_alive(1) && !rpc.is_alive(2));
            }
        }
    });
}
