//! Many ranks, many calls and many groups.

use std::time::Duration;

use dist_runtime::{Call, Group, ReduceOp, Result, init};

use crate::process::{descriptors, shared_mappings, status};
use crate::{LAYOUTS, Layout, sum};

#[test]
#[ignore = "slow; CI runs it"]
fn sixty_four_ranks_reduce_on_few_sockets_and_exchange_all_to_all() {
    const SIZE: usize = 64;
    for layout in LAYOUTS {
        layout.ranks(SIZE).deadline(Duration::from_secs(300)).run_bare(|rank| {
            let world = init()?;
            [1, 1000, 20_000].into_iter().try_for_each(|len| sum(&world, len))?;
            let sockets = descriptors().iter().filter(|it| it.starts_with("socket:")).count();
            let most = world.all_gather_value(&sockets)?.into_iter().max().unwrap();
            assert!(most <= 9 * SIZE.ilog2() as usize, "{layout:?}: {most} sockets");

            let part = |from: usize, to: usize| [(from * SIZE + to) as u32; 10];
            let input: Vec<_> = (0..SIZE).flat_map(|to| part(rank, to)).collect();
            let mut output = vec![0_u32; input.len()];
            world.all_to_all(&input, &mut output)?;
            assert!(output.into_iter().eq((0..SIZE).flat_map(|from| part(from, rank))));
            Ok(())
        });
    }
}

/// Checks that `times` runs of `work` leave no more in use than the first tenth of them did.
fn assert_flat(world: &Group, times: usize, work: impl Fn(usize) -> Result<()>) -> Result<()> {
    let in_use = || {
        world.barrier()?;
        let counts = [descriptors().len(), shared_mappings().len(), status("Threads")];
        world.barrier().map(|()| (counts, status("RssAnon")))
    };
    in_use()?;
    (0..times / 10).try_for_each(&work)?;
    let (counts, memory) = in_use()?;
    (times / 10..times).try_for_each(&work)?;
    let (later_counts, later_memory) = in_use()?;
    // A thread that has been joined can stay in the count for a moment.
    assert!(
        later_counts[..2] == counts[..2] && later_counts[2] <= counts[2] + 1,
        "{counts:?} became {later_counts:?}"
    );
    assert!(later_memory <= memory + 128, "{memory} KiB became {later_memory} KiB");
    Ok(())
}

/// The first tenth must fill the bounded lists, of which the longest has the stats of 1,024 names.
/// Later groups reuse its names, since a parent keeps a count for each.
const GROUPS: usize = 24_000;

fn stay_flat(layout: Layout, calls: usize, groups: usize) {
    layout.ranks(3).deadline(Duration::from_secs(1200)).run_bare(|rank| {
        let world = init()?;
        assert_flat(&world, calls, |index| match index % 4 {
            0 => world.barrier(),
            1 => world.broadcast(&mut [0_u8; 100], index % 3),
            2 => world.all_gather(&[0_f32; 4], &mut [0_f32; 12]),
            _ => world.run(Call::all_reduce(&mut [1_u32; 16], ReduceOp::Sum)),
        })?;
        // Memory grows until the lists of past groups are full.
        (0..800).try_for_each(|_| sum(&world.subgroup("early", &[2, 0, 1])?, 100))?;
        assert_flat(&world, groups, |index| match index % 2 {
            0 => sum(&world.subgroup(&format!("group{}", index % (GROUPS / 10)), &[2, 0, 1])?, 100),
            _ => sum(&world.split("split", u64::from(rank == index % 3), 0)?, 100),
        })?;
        let memory = status("RssAnon");
        for index in 0..groups {
            sum(&world.subgroup(&format!("new{index}"), &[2, 0, 1])?, 100)?;
        }
        // Each new name leaves its count in a hash table, and nothing else.
        let (later, most) = (status("RssAnon"), memory + 128 + groups * 48 / 1024);
        assert!(later <= most, "{memory} KiB became {later} KiB with {groups} new names");
        Ok(())
    });
}

#[test]
fn memory_and_descriptors_stay_flat() {
    LAYOUTS.into_iter().for_each(|layout| stay_flat(layout, 2000, 40));
}

#[test]
#[ignore = "takes minutes"]
fn a_million_calls_and_thousands_of_groups_leak_nothing_in_shared_memory() {
    stay_flat(Layout::Shm, 1_000_000, GROUPS);
}

#[test]
#[ignore = "takes minutes"]
fn a_million_calls_and_thousands_of_groups_leak_nothing_over_tcp() {
    stay_flat(Layout::Tcp, 1_000_000, GROUPS);
}

#[test]
#[ignore = "takes minutes"]
fn a_million_calls_and_thousands_of_groups_leak_nothing_in_a_mixed_group() {
    stay_flat(Layout::Mixed, 1_000_000, GROUPS);
}
