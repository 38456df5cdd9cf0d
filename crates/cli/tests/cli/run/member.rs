//! A worker that stays in its job whoever comes and goes, until the file `$1` exists.
//!
//! It prints the members of each group that it is in. With `$2` it admits nobody.

use std::time::Duration;

use dist_runtime::{ReduceOp, Result};

const WAIT: Duration = Duration::from_secs(3);

fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let mut group = dist_runtime::init()?.group().clone().with_timeout(WAIT);
    loop {
        let local_rank = std::env::var("LOCAL_RANK").unwrap_or_default();
        println!("{:?} local {local_rank} pid {}", group.members(), std::process::id());
        group = loop {
            let mut done = [u8::from(std::path::Path::new(&arguments[0]).exists())];
            let step = group.all_reduce(&mut done, ReduceOp::Max);
            match step.and_then(|()| Ok(done == [0] && group.has_newcomers()?)) {
                Ok(_) if done == [1] => return Ok(()),
                Ok(true) if arguments.len() == 1 => break group.grow(WAIT)?,
                Ok(_) => std::thread::sleep(Duration::from_millis(20)),
                Err(_) => break group.shrink(WAIT)?,
            }
        };
    }
}
