//! Members that are processes, and are killed or paused.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;
use std::{env, thread};

use dist_core::ErrorKind::PeerLost;
use dist_core::auth::{Credentials, Token};
use dist_rpc::{Among, Builder, Bytes, Method, Roles, Rpc, limits};
use dist_store::{ClientOptions, TcpStore};
use dist_test::Ranks;
use rustix::process::{Pid, Signal, getpid, kill_process};

use crate::{LONG, SHORT, WHO, assert_fails, eventually, member};

const DIE: Method<(), ()> = Method::new("die");

fn join(builder: Builder) -> dist_core::Result<Rpc> {
    let variable = |name| env::var(name).unwrap_or_default();
    let credentials =
        Credentials::new(variable("DIST_JOB_ID"), env::var("DIST_TOKEN").ok().map(Token::new));
    let (host, port) = (variable("MASTER_ADDR"), variable("MASTER_PORT").parse().unwrap());
    let store = TcpStore::connect(&host, port, &ClientOptions::new(credentials, LONG))?;
    builder.expose(&DIE, |_, ()| Ok(kill_process(getpid(), Signal::KILL)?)).join(&store)
}

#[test]
fn a_killed_member_fails_calls_and_rounds_at_once_while_the_rest_serve_on() {
    Ranks::new(4).expendable(2).run_bare(|rank| {
        let rpc = join(member(Roles::workers(4), rank).timeout(Duration::MAX))?;
        rpc.barrier(Among::All)?;
        if rank == 1 {
            thread::sleep(SHORT);
            assert_fails(rpc.call(2, &DIE, &()), PeerLost, &["lost worker_2", "pid", "die"]);
            assert!(!rpc.is_alive(2));
            assert_fails(rpc.call(2, &WHO, &()), PeerLost, &["worker_2"]);
            thread::sleep(SHORT);
            assert_eq!(rpc.call(3, &WHO, &())?.0, "worker_3");
        }
        if rank < 2 {
            assert_fails(rpc.barrier(Among::All), PeerLost, &["worker_2", "barrier"]);
        }
        assert_fails(rpc.shutdown(), PeerLost, &["worker_2"]);
        Ok(())
    });
}

#[test]
fn workers_that_wait_in_shutdown_notice_a_killed_driver() {
    for driver in [0, 1] {
        Ranks::new(3).expendable(driver).run_bare(|rank| {
            let rpc = join(member(Roles::workers(3), rank))?;
            for other in (0..3).filter(|_| rank == driver) {
                rpc.call(other, &WHO, &())?;
            }
            if rank == driver {
                thread::sleep(SHORT);
                rpc.call(rank, &DIE, &())?;
            }
            assert_fails(rpc.shutdown(), PeerLost, &[&format!("worker_{driver}")]);
            Ok(())
        });
    }
}

#[test]
fn a_paused_caller_blocks_nobody_and_its_results_do_not_pile_up() {
    const FETCH: Method<(), Bytes> = Method::new("fetch");
    const PAUSE_ME: Method<i32, ()> = Method::new("pause_me");
    const CALLS: usize = 100;
    const SIZE: usize = limits::BYTES_IN_FLIGHT / 16;
    Ranks::new(2).run_bare(|rank| {
        let (served, gate) = (Arc::new(AtomicUsize::new(0)), crate::Gate::default());
        let (counter, held, result) =
            (Arc::clone(&served), gate.clone(), Bytes::from(vec![7; SIZE]));
        let (tell, told) = std::sync::mpsc::channel();
        let builder = member(Roles::workers(2), rank).threads(2).expose(&FETCH, move |_, ()| {
            held.pass();
            counter.fetch_add(1, SeqCst);
            Ok(result.clone())
        });
        let rpc = join(builder.expose(&PAUSE_ME, move |_, pid| Ok(tell.send(pid)?)))?;
        if rank == 1 {
            rpc.call(0, &PAUSE_ME, &getpid().as_raw_nonzero().get())?;
            let replies: Result<Vec<_>, _> =
                (0..CALLS).map(|_| rpc.start(0, &FETCH, &())).collect();
            rpc.barrier(Among::All)?;
            for reply in replies? {
                assert_eq!(reply.wait()?.len(), SIZE);
            }
            return Ok(rpc.shutdown()?);
        }
        let caller = Pid::from_raw(told.recv()?).unwrap();
        rpc.barrier(Among::All)?;
        thread::sleep(SHORT);
        kill_process(caller, Signal::STOP)?;
        gate.open();
        eventually(|| served.load(SeqCst) >= 16);
        // This call queues behind all the others.
        assert_eq!(rpc.call(0, &WHO, &())?.0, "worker_0");
        let while_paused = served.load(SeqCst);
        kill_process(caller, Signal::CONT)?;
        assert!(while_paused < 30, "{while_paused} results were made for a paused caller");
        Ok(rpc.shutdown()?)
    });
}
