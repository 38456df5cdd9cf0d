//! What the backend computes.

use dist_core::{Call, ErrorKind, ReduceOp, Result};
use dist_test::conformance::Suite;

use crate::job::{PATIENCE, Rank, assert_fails, ranks, ranks_with};
use crate::spy;

/// The whole suite, with no promise waived.
fn conform(rank: &Rank, deterministic: bool, chunk_bytes: Option<usize>) -> Result<()> {
    let world = rank.world_with(|options| {
        options.deterministic = deterministic;
        options.params.extend(chunk_bytes.map(|it| ("mpi.chunk_bytes".into(), it.to_string())));
    })?;
    Suite::new().seed(world.size() as u64).run(&world).map(drop)
}

#[test]
fn two_ranks_conform() {
    ranks(2, |rank| conform(rank, false, None).and_then(|()| conform(rank, true, Some(1000))));
}

#[test]
fn three_ranks_conform_in_small_chunks() {
    ranks(3, |rank| {
        conform(rank, false, Some(1001)).and_then(|()| conform(rank, true, Some(1001)))
    });
}

#[test]
fn five_ranks_conform_in_rank_order() {
    ranks(5, |rank| conform(rank, true, None));
}

#[test]
fn four_ranks_conform_over_tcp() {
    let tcp = [("OMPI_MCA_btl", "self,tcp")];
    ranks_with(4, &tcp, |rank| conform(rank, false, Some(8192)));
}

#[test]
fn counts_may_pass_i32() {
    const COUNT: usize = (1 << 31) + 4099;
    ranks(2, |rank| {
        let world = rank.world()?;
        // Marks a prime distance apart, and at the end, show any chunk that is lost or misplaced.
        let places = || (0..COUNT).step_by(65_521).chain([COUNT - 1]);
        let mut bytes = vec![0_u8; COUNT];
        let mark =
            |bytes: &mut [u8], salt| places().for_each(|at| bytes[at] = (at % 251 + salt) as u8);
        let marked = |bytes: &[u8], salt| places().all(|at| bytes[at] == (at % 251 + salt) as u8);
        mark(&mut bytes, 1 + world.rank());
        world.broadcast(&mut bytes, 0)?;
        assert!(marked(&bytes, 1));
        if world.rank() == 0 {
            mark(&mut bytes, 3);
            world.send(&bytes, 1, 0)
        } else {
            world.recv(&mut bytes, 0, 0).inspect(|()| assert!(marked(&bytes, 3)))
        }
    });
}

#[test]
fn a_world_may_be_some_of_the_processes_in_another_order() {
    ranks(3, |rank| {
        let (me, _) = dist_mpi::identify(PATIENCE)?;
        if me > 0 {
            let mut all = [0_u64; 2];
            rank.connect(2 - me, 2, |_| {})?.all_gather(&[me as u64], &mut all)?;
            assert_eq!(all, [2, 1]);
        }
        Ok(())
    });
}

/// MPICH has ids for about 2000 communicators, and every MPI reuses those that are freed.
#[test]
fn groups_are_freed_and_their_unread_messages_go_with_them() {
    ranks(2, |rank| {
        let world = rank.world()?;
        for round in 0..100_u64 {
            let (group, mut got) = (world.subgroup("again", &[0, 1])?, [0_u64]);
            let peer = 1 - group.rank();
            group.batch(&mut [Call::send(&[round], peer, 0), Call::recv(&mut got, peer, 0)])?;
            assert_eq!(got, [round]);
            group.send(&[u64::MAX], peer, 0)?;
            group.all_reduce(&mut got, ReduceOp::Sum)?;
        }
        assert!((1..10).contains(&spy::live_communicators().len()));
        Ok(())
    });
}

#[test]
fn rank_zero_tells_the_others_up_to_a_limit() {
    ranks(3, |_| {
        let (me, size) = dist_mpi::identify(PATIENCE)?;
        assert_eq!(size, 3);
        for len in [0, 5, 4094] {
            assert_eq!(dist_mpi::broadcast(&vec![me as u8 + 1; len], PATIENCE)?, vec![1; len]);
        }
        let long = vec![0; if me == 0 { 70_000 } else { 0 }];
        assert_fails(dist_mpi::broadcast(&long, PATIENCE), ErrorKind::LimitExceeded, &["4094"]);
        Ok(())
    });
}
