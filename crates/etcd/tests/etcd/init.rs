//! Jobs that meet through etcd.

use dist_core::{ErrorKind, Group, Result};
use dist_runtime::ReduceOp;
use dist_test::Ranks;
use rustix::process::Signal;

use crate::cluster::Etcd;
use crate::system::signal;
use crate::{LONG, assert_fails, eventually};

/// Ranks run the test from its first line, and must not each start an etcd.
fn ranks(size: usize) -> (Ranks, Option<Etcd>) {
    let etcd = std::env::var_os("DIST_INIT_METHOD").is_none().then(Etcd::single);
    let url = etcd.as_ref().map(Etcd::url).unwrap_or_default();
    (Ranks::new(size).env("DIST_INIT_METHOD", url).env("DIST_KEEPALIVE", "4"), etcd)
}

fn sum_of_ranks(group: &Group) -> Result<usize> {
    let mut sum = [group.global_rank() + 1];
    group.all_reduce(&mut sum, ReduceOp::Sum).map(|()| sum[0])
}

#[test]
fn a_world_outlives_rank_0_and_leaves_no_key() {
    needs_etcd!();
    let (ranks, etcd) = ranks(3);
    ranks.expendable(0).run(|world| {
        let store = world.job().store();
        assert_eq!(sum_of_ranks(world)?, 6);
        store.set(&format!("summed {}", world.rank()), b"+")?;
        if world.rank() == 0 {
            store.get("summed 1", LONG).and(store.get("summed 2", LONG))?;
            signal(std::process::id(), Signal::KILL);
        }
        assert_fails(world.barrier(), ErrorKind::PeerLost, "rank 0");
        let rest = world.shrink(LONG)?;
        assert_eq!((rest.members(), sum_of_ranks(&rest)?), (&[1, 2][..], 5));
        assert_eq!(store.try_get("summed 0")?.unwrap(), b"+");
        Ok(())
    });
    let etcd = etcd.unwrap();
    eventually(|| etcd.keys().is_empty());
}

#[test]
fn ranks_with_different_job_ids_are_told_of_it() {
    needs_etcd!();
    let (ranks, etcd) = ranks(2);
    etcd.iter().for_each(|etcd| drop(etcd.keys()));
    ranks.env("DIST_TIMEOUT", "2").env_on(1, "DIST_JOB_ID", "typo").run_bare(|_| {
        assert_fails(dist_runtime::init(), ErrorKind::Timeout, "DIST_JOB_ID");
        Ok(())
    });
}
