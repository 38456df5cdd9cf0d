//! Loses a rank in the middle of a loop, and finishes on the others.
//!
//! Run it with `distctl run -n 4 --max-failures 1 -- target/debug/survive`.

use std::time::Duration;

use dist_runtime::{ErrorKind, Group, ReduceOp, Result};

const STEPS: u64 = 10;
const ITEMS: u64 = 1000;

/// Sums all items, however many ranks share them.
fn step(group: &Group) -> Result<u64> {
    let mut total = [(1..=ITEMS).skip(group.rank()).step_by(group.size()).sum::<u64>()];
    group.all_reduce(&mut total, ReduceOp::Sum)?;
    Ok(total[0])
}

fn main() -> Result<()> {
    let world = dist_runtime::init()?;
    // Not rank 0, which under some launchers hosts the store.
    let is_doomed = world.rank() > 0 && world.rank() + 1 == world.size();
    let mut group = world.group().clone();
    let mut totals = Vec::new();
    while (totals.len() as u64) < STEPS {
        if is_doomed && totals.len() == 5 {
            std::process::abort();
        }
        match step(&group) {
            Ok(total) => totals.push(total),
            Err(error) if error.kind() == ErrorKind::PeerLost => {
                // One write, so that the ranks do not tear each other's lines.
                let line = format!("{error}\n");
                eprint!("{line}");
                group = group.shrink(Duration::from_secs(30))?;
                // Some ranks may have finished the step that failed on others.
                let mut done = [totals.len() as u64];
                group.all_reduce(&mut done, ReduceOp::Min)?;
                totals.truncate(done[0] as usize);
            }
            Err(error) => return Err(error),
        }
    }
    if group.rank() == 0 {
        let total: u64 = totals.iter().sum();
        println!("ranks {:?} finished {STEPS} steps with a total of {total}", group.members());
    }
    Ok(())
}
