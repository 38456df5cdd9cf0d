//! The calls, from the places where programs make them.

use std::thread;

use dist_core::{ErrorKind, Store};
use dist_etcd::VALUE_BYTES;

use crate::cluster::Etcd;
use crate::system::{exits_well, fork};
use crate::{LONG, SHORT, assert_fails, connect, contract};

#[test]
fn it_keeps_the_contract() {
    needs_etcd!();
    let etcd = Etcd::single();
    let [a, b] = [(); 2].map(|()| connect(&etcd.url(), &[]).unwrap());
    contract::check(&a, &b);
    contract::check_limits(&a, VALUE_BYTES);

    let keys = ["x", "y", "x"].map(String::from);
    let changes = [0, 1, 2].map(|at| (keys[at].clone(), Some(vec![at as u8; VALUE_BYTES])));
    a.multi_write(&changes).unwrap();
    assert!(b.multi_get(&keys).unwrap() == [2, 1, 2].map(|byte| vec![byte; VALUE_BYTES]));
    a.multi_write(&[Some(vec![1]), None, Some(vec![2])].map(|it| ("x".into(), it))).unwrap();
    assert_eq!(b.try_get("x"), Ok(Some(vec![2])));

    contract::check_leases(a, &b);
}

#[test]
fn a_wait_outlasts_a_compaction() {
    needs_etcd!();
    let etcd = Etcd::single();
    let store = connect(&etcd.url(), &[]).unwrap();
    thread::scope(|scope| {
        let wait = scope.spawn(|| store.get("late", LONG));
        thread::sleep(SHORT);
        (0..10).for_each(|_| store.set("other", b"").unwrap());
        etcd.ctl(&["compact", "12", "--physical"]);
        store.set("late", b"1").unwrap();
        assert_eq!(wait.join().unwrap().unwrap(), b"1");
    });
}

#[test]
fn it_works_inside_a_task_of_the_users_runtime() {
    needs_etcd!();
    let etcd = Etcd::single();
    let (url, runtime) = (etcd.url(), tokio::runtime::Builder::new_current_thread().build());
    let runtime = runtime.unwrap();
    // Far more than a task may do between two yields.
    let task = runtime.spawn(async move {
        let store = connect(&url, &[])?;
        assert_fails(store.get("never", SHORT), ErrorKind::Timeout, "never");
        (0..200).try_fold(0, |_, _| store.add("count", 1))
    });
    assert_eq!(runtime.block_on(task).unwrap(), Ok(200));
}

#[test]
fn a_forked_child_is_refused_and_its_copy_is_inert() {
    needs_etcd!();
    dist_test::isolated(|| {
        let etcd = Etcd::single();
        let mut store = Some(connect(&etcd.url(), &[])?);
        store.as_ref().unwrap().lease("seat", b"parent")?;
        assert!(exits_well(fork(|| {
            let inherited = store.take().unwrap();
            assert_fails(inherited.add("count", 1), ErrorKind::InvalidArgument, "forked child");
            drop(inherited);
            assert_eq!(connect(&etcd.url(), &[]).unwrap().add("count", 5), Ok(5));
        })));
        let store = store.unwrap();
        assert_eq!((store.add("count", 1)?, store.get("seat", SHORT)?), (6, b"parent".into()));
        Ok(())
    });
}
