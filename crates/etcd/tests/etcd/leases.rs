//! How long keys last.

use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use dist_core::{ErrorKind, Store};
use rustix::process::Signal;

use crate::cluster::Etcd;
use crate::retries::{Gate, relay};
use crate::system::{KEEPALIVE, exits_well, fork, signal};
use crate::{BRIEF, LONG, assert_fails, connect, connect_as, eventually};

/// Starts a process that takes `seat`, sets `written`, and waits to be killed.
fn start_victim(etcd: &Etcd) -> u32 {
    let victim = fork(|| {
        let store = connect(&etcd.url(), &BRIEF).unwrap();
        store.lease("seat", b"victim").unwrap();
        store.set("written", b"victim").unwrap();
        thread::sleep(LONG);
    });
    eventually(|| etcd.keys().iter().filter(|key| key.contains("/keys/")).count() == 2);
    victim
}

#[test]
fn the_last_client_to_leave_takes_all_keys_along() {
    needs_etcd!();
    let etcd = Etcd::single();
    // They race to begin the run, and must end up in one.
    let stores = thread::scope(|scope| {
        [(); 6].map(|()| scope.spawn(|| connect(&etcd.url(), &[]))).map(|it| it.join().unwrap())
    });
    for (store, count) in stores.into_iter().zip(1..) {
        assert_eq!(store.unwrap().add("count", 1), Ok(count));
    }
    assert_eq!(etcd.keys(), [""; 0]);
    assert_eq!(connect(&etcd.url(), &[]).unwrap().try_get("count"), Ok(None));
}

#[test]
fn a_killed_job_leaves_no_key() {
    needs_etcd!();
    dist_test::isolated(|| {
        let etcd = Etcd::single();
        signal(start_victim(&etcd), Signal::KILL);
        eventually(|| etcd.keys().is_empty());
        assert!(etcd.ctl(&["lease", "list"]).starts_with(b"found 0 leases"));

        // A successor with another token waits until that has happened.
        signal(start_victim(&etcd), Signal::KILL);
        assert_eq!(connect_as(&etcd.url(), "job", "another", &BRIEF)?.try_get("written")?, None);
        Ok(())
    });
}

#[test]
fn a_killed_job_is_waited_out_also_after_a_long_wait_for_etcd() {
    needs_etcd!();
    dist_test::isolated(|| {
        let (etcd, port) = (Etcd::single(), TcpListener::bind("127.0.0.1:0")?);
        let (victim, url) = (start_victim(&etcd), format!("etcd://{}", port.local_addr()?));
        let successor = thread::spawn(move || connect_as(&url, "job", "another", &BRIEF));
        // Longer than a client waits for a run to end.
        thread::sleep(Duration::from_millis(4200));
        signal(victim, Signal::KILL);
        let (client, server) = (port.accept()?.0, TcpStream::connect(&etcd.endpoints[0])?);
        relay(client.try_clone()?, server.try_clone()?, Gate::default());
        relay(server, client, Gate::default());
        assert_eq!(successor.join().unwrap()?.try_get("written")?, None);
        Ok(())
    });
}

#[test]
fn keys_outlive_their_killed_writer_but_for_those_that_it_leased() {
    needs_etcd!();
    dist_test::isolated(|| {
        let etcd = Etcd::single();
        let victim = start_victim(&etcd);
        // Its own lease is longer than the run's, which it must renew in time all the same.
        let heir = connect(&etcd.url(), &[])?;
        assert_eq!(heir.lease("seat", b"heir")?.unwrap(), b"victim");
        signal(victim, Signal::KILL);
        eventually(|| heir.lease("seat", b"heir").unwrap().is_none());
        thread::sleep(KEEPALIVE);
        assert_eq!(heir.try_get("written")?.unwrap(), b"victim");
        Ok(())
    });
}

#[test]
fn a_client_that_wakes_after_its_lease_has_lapsed_can_do_nothing() {
    needs_etcd!();
    dist_test::isolated(|| {
        let etcd = Etcd::single();
        let sleeper = fork(|| {
            let store = connect(&etcd.url(), &BRIEF).unwrap();
            store.lease("seat", b"").unwrap();
            store.get("go", LONG).unwrap();
            rustix::process::kill_process(rustix::process::getpid(), Signal::STOP).unwrap();
            assert_fails(store.set("late", b""), ErrorKind::PeerLost, "lapsed");
            assert_fails(store.try_get("go"), ErrorKind::PeerLost, "lapsed");
        });
        let store = connect(&etcd.url(), &BRIEF)?;
        store.get("seat", LONG)?;
        store.set("go", b"")?;
        eventually(|| store.try_get("seat").unwrap().is_none());
        signal(sleeper, Signal::CONT);
        assert!(exits_well(sleeper));
        assert_eq!(store.try_get("late")?, None);
        Ok(())
    });
}

/// etcd deletes a lapsed lease's keys up to 500 ms late, and until then the run looks alive.
#[test]
fn a_job_that_starts_as_its_last_run_lapses_does_not_end_with_it() {
    needs_etcd!();
    dist_test::isolated(|| {
        const JOBS: u32 = 30;
        let etcd = Etcd::single();
        let url = etcd.url();
        let start = |job: u32| connect_as(&url, &job.to_string(), "the token", &BRIEF);
        let victim = fork(|| {
            let _stores = Vec::from_iter((0..JOBS).map(|job| start(job).unwrap()));
            thread::sleep(LONG);
        });
        eventually(|| etcd.keys().len() == 2 * JOBS as usize);
        signal(victim, Signal::KILL);
        let restart = |job: u32| {
            thread::sleep(Duration::from_millis(1500 + 35 * u64::from(job)));
            let store = start(job)?;
            thread::sleep(Duration::from_millis(700));
            store.set("step", b"1")
        };
        thread::scope(|scope| {
            let jobs = Vec::from_iter((0..JOBS).map(|job| scope.spawn(move || restart(job))));
            jobs.into_iter().try_for_each(|job| job.join().unwrap())
        })?;
        Ok(())
    });
}
