//! Graceful and immediate endings.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;

use dist_core::ErrorKind::{Aborted, PeerLost, Timeout};
use dist_rpc::{Among, Method};

use crate::{BLOCK, Gate, SHORT, WHO, assert_fails, at_once, eventually, workers};

#[test]
fn an_immediate_shutdown_fails_pending_calls_on_both_sides_and_later_use() {
    let gate = Gate::default();
    let [a, b] = workers(|builder| gate.guard(builder));
    let (outgoing, incoming) = (b.start(0, &BLOCK, &()).unwrap(), a.start(1, &BLOCK, &()).unwrap());
    eventually(|| gate.arrivals() == 2);
    let agent = b.agent();
    let in_barrier = thread::spawn({
        let agent = agent.clone();
        move || agent.barrier(Among::All)
    });
    drop(b);
    assert_fails(outgoing.wait(), Aborted, &["shut down", "block"]);
    assert_fails(incoming.wait(), PeerLost, &["worker_1", "block"]);
    assert_fails(in_barrier.join().unwrap(), Aborted, &[]);
    assert_fails(agent.call(0, &WHO, &()), Aborted, &["shut down"]);
    assert_fails(agent.expose(&Method::new("new"), |_, ()| Ok(())), Aborted, &[]);
    gate.open();
}

#[test]
fn workers_wait_in_shutdown_past_any_deadline_and_go_on_serving() {
    let [driver, a, b] = workers(|builder| builder.timeout(SHORT));
    let waiting = [a, b].map(|worker| thread::spawn(|| worker.shutdown()));
    thread::sleep(10 * SHORT);
    assert_eq!(driver.with_timeout(crate::LONG).call(2, &WHO, &()).unwrap().0, "worker_2");
    assert!(waiting.iter().all(|it| !it.is_finished()));
    driver.shutdown().unwrap();
    waiting.into_iter().for_each(|it| it.join().unwrap().unwrap());
}

#[test]
fn a_graceful_shutdown_finishes_chains_of_calls_that_nobody_waits_for() {
    const RELAY: Method<usize, ()> = Method::new("relay");
    let hops = Arc::new(AtomicUsize::new(0));
    let all: [_; 3] = workers(|builder| {
        let hops = Arc::clone(&hops);
        builder.expose(&RELAY, move |call, left| {
            thread::sleep(SHORT / 5);
            hops.fetch_add(1, SeqCst);
            if left > 0 {
                drop(call.agent().start(left % 3, &RELAY, &(left - 1))?);
            }
            Ok(())
        })
    });
    let first = all[0].start(1, &RELAY, &19).unwrap();
    at_once(all, |rpc| rpc.shutdown().unwrap());
    assert_eq!(hops.load(SeqCst), 20);
    first.wait().unwrap();
    assert_eq!(Arc::strong_count(&hops), 1, "handlers outlived the shutdown");
}

#[test]
fn a_stuck_handler_is_reported_and_does_not_hold_shutdown_for_ever() {
    let gate = Gate::default();
    let all: [_; 2] = workers(|builder| gate.guard(builder).timeout(SHORT));
    assert_fails(all[0].call(1, &BLOCK, &()), Timeout, &[]);
    eventually(|| gate.arrivals() == 1);
    let [fine, stuck] = at_once(all, |rpc| rpc.shutdown()).try_into().unwrap();
    fine.unwrap();
    assert_fails(stuck, Timeout, &["a handler on worker_1"]);
    gate.open();
}
