use std::time::Duration;

use dist_core::{ErrorKind, ReduceOp};
use dist_test::ThreadRanks;

use crate::mailbox::{Fault, backends};

fn ranks(size: usize) -> ThreadRanks {
    ThreadRanks::new(size, backends(Fault::None))
}

#[test]
fn each_rank_gets_its_options_and_returns_its_result() {
    let ranks = ranks(3).options(|rank, options| options.host = format!("node{rank}"));
    let results = ranks.run(|group| {
        let mut sum = [group.rank() as i32];
        group.all_reduce(&mut sum, ReduceOp::Sum)?;
        Ok(format!("{} {}", group.options().host, sum[0]))
    });
    assert_eq!(results, ["node0 3", "node1 3", "node2 3"]);
}

#[test]
fn a_panic_is_reported_and_wakes_the_other_ranks() {
    let outcome = ranks(3).try_run(|group| {
        assert_ne!(group.rank(), 1, "the odd one out");
        group.barrier()
    });
    let error = outcome.unwrap_err();
    assert_eq!((error.kind(), error.peer()), (ErrorKind::Remote, Some(1)));
    assert!(error.message().contains("the odd one out"), "{error}");
}

#[test]
fn a_hang_ends_at_the_deadline_with_each_last_call() {
    let outcome = ranks(2).deadline(Duration::from_secs(3)).try_run(|group| match group.rank() {
        0 => group.barrier(),
        _ => group.recv(&mut [0_u8], 0, 9),
    });
    let error = outcome.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Timeout);
    for part in ["barrier #1 at", "from group rank 0, tag 9", "still running"] {
        assert!(error.message().contains(part), "{error}");
    }
}
