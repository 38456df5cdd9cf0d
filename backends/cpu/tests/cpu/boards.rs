//! Groups that span hosts, as the hosts run out of room for boards.

use dist_core::ReduceOp::Sum;

use crate::{Layout, ranks_with, set};

#[test]
fn groups_agree_on_smaller_boards_and_then_on_none() {
    // A host of two ranks has room for 2 large boards of this size, and about 100 small ones.
    let ranks = ranks_with(4, Layout::Blocks(2), |_, it| set(it, "cpu.tcp_chunk_bytes", 2 << 20));
    ranks.run(|world| {
        let (rank, mut groups) = (world.rank(), Vec::new());
        // So the first host runs out of each kind before the second does.
        for _ in (0..3).filter(|_| rank < 3) {
            groups.push(world.subgroup("most", &[0, 1, 2])?);
        }
        for number in 0..130_u32 {
            let group = world.subgroup("all", &[0, 1, 2, 3])?;
            let count = if number % 32 == 0 { 300_000 } else { 10 };
            let mut values = Vec::from_iter((0..count).map(|at| at + number * rank as u32));
            group.all_reduce(&mut values, Sum)?;
            assert!(values.into_iter().eq((0..count).map(|at| 4 * at + 6 * number)));
            groups.push(group);
        }
        world.barrier()
    });
}
