//! Ranks form pairs, all-reduce within each pair and then across all, and check the sums.
//!
//! Started alone it spawns four ranks. Under a launcher it is one rank of that launcher's job.

use dist_runtime::{Init, ReduceOp, Result, World};

/// Rank `r` contributes `r + 1`.
fn sum_up(world: &World, (): ()) -> Result<String> {
    let (rank, size) = (world.rank(), world.size());
    let pair = world.split("pair", rank as u64 / 2, 0)?;

    let mut in_pair = [rank as f32 + 1.0];
    pair.all_reduce(&mut in_pair, ReduceOp::Sum)?;
    let mut in_world = [rank as f32 + 1.0];
    world.all_reduce(&mut in_world, ReduceOp::Sum)?;

    let members = pair.members();
    assert_eq!(in_pair, [members.iter().map(|member| member + 1).sum::<usize>() as f32]);
    assert_eq!(in_world, [(1..=size).sum::<usize>() as f32]);
    Ok(format!(
        "rank {rank} of {size}: pair {members:?} sums to {}, the world to {} (checked)",
        in_pair[0], in_world[0]
    ))
}

fn main() -> Result<()> {
    dist_runtime::serve_spawned(sum_up);
    let lines = match Init::new().identity()?.launcher {
        Some(_) => vec![sum_up(&dist_runtime::init()?, ())?],
        None => dist_runtime::spawn(4, &(), sum_up)?,
    };
    lines.iter().for_each(|line| println!("{line}"));
    Ok(())
}
