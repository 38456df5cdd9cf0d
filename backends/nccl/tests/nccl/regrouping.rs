use std::time::Duration;

use dist_core::GroupOptions;

use crate::rig::{
    Bench, Gpu, assert_says, claim_version, each_rank, eventually, failure_of, ranks,
};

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
    for error in errors {
        assert_says(&error, &["rank 3", "out of memory"]);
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
    assert_eq!(shrink(|_, _| claim_version(21801)), [[0, 2]; 3]);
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
