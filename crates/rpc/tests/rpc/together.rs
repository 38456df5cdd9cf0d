//! Barriers, all-gathers, registration and partitions.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use dist_core::ErrorKind::{InvalidArgument, Mismatch, PeerLost, Timeout};
use dist_rpc::{Among, Bytes, Method, Roles, Router};

use crate::{SHORT, assert_fails, at_once, eventually, workers, world};

#[test]
fn all_gather_and_barrier_work_within_a_role_and_across_roles() {
    let all: [_; 5] = world(Roles::serving(2, 3), |builder| builder);
    let arrivals = AtomicUsize::new(0);
    at_once(&all, |rpc| {
        // Roles make different numbers of rounds among themselves.
        for round in 0..rpc.names(Among::Role).len() {
            let value = |name: &str| (round, Bytes::from(name.repeat(1000).into_bytes()));
            let expected =
                rpc.names(Among::Role).into_iter().map(|name| (name.clone(), value(&name)));
            let gathered = rpc.all_gather(Among::Role, &value(&rpc.me().name())).unwrap();
            assert_eq!(gathered, BTreeMap::from_iter(expected));
        }
        for round in 1..=50 {
            arrivals.fetch_add(1, SeqCst);
            rpc.barrier(Among::All).unwrap();
            assert!(arrivals.load(SeqCst) >= 5 * round);
        }
        let ranks = rpc.all_gather(Among::All, &rpc.me().global_rank).unwrap();
        assert_eq!(ranks, BTreeMap::from_iter(rpc.names(Among::All).into_iter().zip(0..)));
    });
}

#[test]
fn a_failed_round_names_the_missing_and_the_late_are_not_counted_into_the_next() {
    let all: [_; 3] = workers(|builder| builder);
    let missing = ["worker_0, worker_2 did not reach all_gather"];
    assert_fails(all[1].with_timeout(SHORT).all_gather(Among::Role, &0), Timeout, &missing);
    at_once(&all, |rpc| {
        if rpc.me().rank != 1 {
            assert_fails(rpc.all_gather(Among::Role, &0), Timeout, &missing);
        }
        assert!(rpc.all_gather(Among::Role, &1).unwrap().into_values().eq([1; 3]));
    });
}

#[test]
fn differing_calls_fail_the_round_for_all() {
    let all: [_; 3] = workers(|builder| builder);
    at_once(&all, |rpc| {
        let result = match rpc.me().rank {
            1 => rpc.all_gather(Among::All, &()).map(drop),
            _ => rpc.barrier(Among::All),
        };
        assert_fails(result, Mismatch, &["worker_1", "all_gather", "barrier"]);
        rpc.barrier(Among::All).unwrap();
    });
}

#[test]
fn registration_succeeds_or_fails_on_every_member() {
    const RANK: Method<(), usize> = Method::new("rank");
    let all: [_; 3] = workers(|builder| builder);
    at_once(&all, |rpc| {
        let rank = rpc.me().rank;
        let register = |method: &Method<(), usize>| rpc.register(method, move |_, ()| Ok(rank));
        let named = register(&if rank == 2 { Method::new("other") } else { RANK });
        assert_fails(named, Mismatch, &["worker_0 registers rank", "worker_2 other"]);
        let typed = match rank {
            1 => rpc.register(&Method::<(), f32>::new("rank"), |_, ()| Ok(0.0)),
            _ => register(&RANK),
        };
        assert_fails(typed, Mismatch, &["usize", "f32"]);
        assert_fails(rpc.call(rank, &RANK, &()), InvalidArgument, &["no such handler"]);

        register(&RANK).unwrap();
        assert_eq!([0, 1, 2].map(|other| rpc.call(other, &RANK, &()).unwrap()), [0, 1, 2]);
        assert_fails(register(&RANK), InvalidArgument, &["on worker_0", "already"]);
        assert_eq!(rpc.call(rank, &RANK, &()).unwrap(), rank);
    });
}

#[test]
fn bad_partition_tables_fail_on_every_member() {
    let all: [_; 2] = workers(|builder| builder);
    at_once(&all, |rpc| {
        let rank = rpc.me().rank;
        let share = |count, held| rpc.share_partitions(Among::Role, count, &[held]);
        assert_fails(share(2 + rank, rank), Mismatch, &["worker_0 has 2", "worker_1 3"]);
        assert_fails(share(2, 2 * rank), InvalidArgument, &["worker_1 holds partition 2"]);
        assert_fails(share(3, 2 * rank), InvalidArgument, &["nobody holds partition 1"]);
        assert_fails(share(usize::MAX, rank), InvalidArgument, &["nobody holds partition 2"]);
    });
}

#[test]
fn a_router_takes_holders_in_turn_and_passes_over_dead_ones() {
    let all: [_; 4] = workers(|builder| builder);
    let held: [&[usize]; 4] = [&[0], &[1], &[1, 2, 1], &[1]];
    let tables =
        at_once(&all, |it| it.share_partitions(Among::Role, 3, held[it.me().rank]).unwrap());
    assert!(tables.iter().all(|table| *table == tables[0]));
    let router = Router::new(&all[0], tables[0].clone());
    assert_eq!([1; 6].map(|it| router.pick(it).unwrap()), [1, 2, 3, 1, 2, 3]);
    assert_fails(router.pick(3), InvalidArgument, &["no partition 3"]);

    all[2].shutdown_now();
    eventually(|| !all[0].is_alive(2));
    assert_eq!([1; 4].map(|it| router.pick(it).unwrap()), [1, 3, 1, 3]);
    assert_fails(router.pick(2), PeerLost, &["partition 2"]);
}
