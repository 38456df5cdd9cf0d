//! The smallest distributed program: it runs alone or under any launcher.
//!
//! ```text
//! distctl run -n 4 target/debug/all_reduce [ROUNDS]
//! ```

use dist_runtime::ReduceOp;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let rounds: u64 = std::env::args().nth(1).map_or(Ok(1), |rounds| rounds.parse())?;
    let world = dist_runtime::init()?;
    let (job, size) = (world.job(), world.size() as u64);
    for round in 0..rounds {
        let mut sums = [world.rank() as u64 + 1; 1024];
        world.all_reduce(&mut sums, ReduceOp::Sum)?;
        assert_eq!(sums, [size * (size + 1) / 2; 1024]);
        if round == 0 {
            println!(
                "rank {}/{size}: sum {}, node {}/{}, local rank {}/{}, address {}, pid {}",
                world.rank(),
                sums[0],
                job.node_rank(),
                job.nnodes(),
                job.local_rank(),
                job.local_world_size(),
                job.address(),
                std::process::id(),
            );
        }
    }
    Ok(())
}
