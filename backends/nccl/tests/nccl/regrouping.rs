use std::sync::Arc;
use std::time::Duration;

use dist_core::{Backends, GroupOptions};
use dist_nccl::NcclBackend;
use dist_test::ThreadRanks;

use crate::rig::{
    Bench, Gpu, SHORT, assert_says, claim_version, each_rank, equip, eventually, failure_of, ranks,
};
use crate::scenarios::{FailingHost, failed_colour, failure_in_flight};

#[test]
fn a_split_is_nccls_own_and_a_rank_left_alone_takes_no_communicator() {
    let sums = ranks(4).run(|world| {
        let rank = world.rank();
        let part = world.split("part", u64::from(rank == 1), -(rank as i64))?;
        let mut bench = Bench::new(&part)?;
        let made = ["ncclCommInitRankConfig", "ncclCommSplit"].map(|it| bench.gpu.calls(it));
        assert_eq!(made, [1, 1]);
        Ok((bench.sum(&part)?, Bench::new(world)?.sum(world)?))
    });
    assert_eq!(sums, [(8.0, 10.0), (2.0, 10.0), (8.0, 10.0), (8.0, 10.0)]);
}

#[test]
fn a_rank_that_cannot_take_part_in_a_split_fails_it_for_all() {
    let errors = ranks(4).options(|_, options| options.deterministic = true).run(|world| {
        if world.rank() == 3 {
            Gpu::of(world.options()).inject("out of memory");
        }
        Ok(world.split("pair", world.rank() as u64 / 2, 0).unwrap_err())
    });
    assert_says(&errors[3], &["out of memory"]);
    errors[..3].iter().for_each(|error| assert_says(error, &["rank 3", "out of memory"]));
}

#[test]
fn a_colour_that_fails_before_nccls_split_ends_the_others_wait() {
    let backends = Backends::new(Arc::new(FailingHost)).with_device(Arc::new(NcclBackend::new()));
    let ranks = ThreadRanks::new(4, backends).options(|_, options| equip(options));
    ranks.run(|world| failed_colour(&world.with_timeout(Duration::MAX)));
}

#[test]
fn the_child_of_a_split_that_fails_is_freed() {
    ranks(2).run(|world| {
        let gpu = Gpu::of(world.options());
        if world.rank() == 0 {
            gpu.inject("connecting hangs");
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    eventually(|| gpu.calls("ncclCommSplit") == 1);
                    std::thread::sleep(SHORT);
                    world.abort("it has waited enough");
                });
                world.split("child", 0, 0).unwrap_err();
            });
            eventually(|| gpu.calls("ncclCommAbort") == 2);
        } else {
            world.split("child", 0, 0).unwrap_err();
        }
        Ok(())
    });
}

#[test]
fn a_group_that_fails_with_a_call_in_flight_is_aborted_and_its_parent_goes_on() {
    ranks(3).run(|world| {
        let error = failure_in_flight(world, SHORT)?;
        assert_says(
            &error,
            &["rank 0 did not connect within 300ms, waiting for rank 1", "all_to_all"],
        );
        Ok(())
    });
}

#[test]
fn a_rank_whose_last_call_did_not_settle_does_not_revoke_and_all_connect_afresh() {
    for fault in ["enqueuing hangs", "launching fails"] {
        ranks(3).run(move |world| {
            let mut bench = Bench::new(world)?;
            let _ = world.barrier();
            if world.rank() == 0 {
                bench.gpu.inject(fault);
                bench.enqueue_sum(&world.with_timeout(SHORT)).unwrap_err();
                bench.gpu.heal();
            }
            failure_of(world);
            if world.rank() != 1 {
                let rest = world.shrink(10 * SHORT)?;
                assert_eq!(Bench::new(&rest)?.sum(&rest)?, 4.0);
                let calls = ["ncclCommRevoke", "ncclCommShrink"].map(|it| bench.gpu.calls(it));
                assert_eq!(calls, [u64::from(world.rank() == 2), 0]);
            }
            Ok(())
        });
    }
}

/// Rank 1 of 4 gives up while the others' kernels wait for it. Returns how often each survivor
/// shrank and connected.
fn shrink(prepare: impl Fn(usize, &mut GroupOptions) + Sync) -> Vec<[u64; 2]> {
    let counts = each_rank(4, prepare, |world| {
        let world = world.unwrap();
        let mut stuck = Bench::new(&world).unwrap();
        if world.rank() != 1 {
            stuck.enqueue_sum(&world).unwrap();
        }
        let _ = world.barrier();
        if world.rank() == 1 {
            world.abort("it is leaving");
            return None;
        }
        failure_of(&world);
        let rest = world.shrink(Duration::from_secs(3)).unwrap();
        assert_eq!(rest.members(), [0, 2, 3]);
        stuck.stream.synchronize().unwrap();
        assert_eq!(Bench::new(&rest).unwrap().sum(&rest).unwrap(), 8.0);
        eventually(|| stuck.gpu.calls("ncclCommAbort") >= 1);
        Some(["ncclCommShrink", "ncclCommInitRankConfig"].map(|it| stuck.gpu.calls(it)))
    });
    counts.into_iter().flatten().collect()
}

#[test]
fn survivors_shrink_the_communicator() {
    assert_eq!(shrink(|_, _| {}), [[1, 1]; 3]);
}

#[test]
fn survivors_connect_afresh_with_a_library_that_cannot_shrink() {
    assert_eq!(shrink(|_, _| claim_version(22707)), [[0, 2]; 3]);
}

#[test]
fn all_survivors_connect_afresh_if_shrinking_fails_on_one() {
    let counts = shrink(|rank, options| {
        if rank == 2 {
            Gpu::of(options).inject("shrinking fails");
        }
    });
    assert_eq!(counts, [[1, 2]; 3]);
}
