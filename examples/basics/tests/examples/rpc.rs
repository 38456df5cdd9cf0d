use std::collections::BTreeSet;
use std::process::Command;

use dist_rpc::{Among, Role, Roles, Rpc};
use dist_runtime::{Init, ReduceOp};
use dist_test::Ranks;

#[test]
fn neighbour_sampling_over_two_servers_equals_one_process() {
    let output = Command::new(env!("CARGO_BIN_EXE_neighbour_sampling")).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let printed = String::from_utf8_lossy(&output.stdout);
    let edges = |line: &str| line.split(' ').nth(2).unwrap().parse::<usize>().unwrap();
    assert_eq!(printed.lines().filter(|line| edges(line) > 500).count(), 3, "{printed}");
}

#[test]
fn prefill_hands_pages_to_decode_across_a_restart_and_equals_one_process() {
    let output = Command::new(env!("CARGO_BIN_EXE_prefill_decode")).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let printed = String::from_utf8_lossy(&output.stdout);
    let prompts: Vec<_> = printed.lines().filter_map(|it| it.split_once(" pid ")).collect();
    let (pids, tokens): (BTreeSet<_>, BTreeSet<_>) =
        prompts.iter().filter_map(|(_, rest)| rest.split_once(':')).unzip();
    assert_eq!((prompts.len(), pids.len(), tokens.len()), (8, 3, 4), "{printed}");
    assert!(printed.contains("2 servers are present"), "{printed}");
}

#[test]
fn groups_form_straight_after_an_rpc_barrier() {
    Ranks::new(3).run_bare(|rank| {
        let job = Init::new().join()?;
        let rpc = Rpc::builder(Role::Worker, rank, Roles::workers(3))
            .credentials(job.credentials().clone())
            .address(job.address())
            .join(&*job.store())?;
        for _ in 0..10 {
            rpc.barrier(Among::Role)?;
            let world = dist_runtime::init()?;
            rpc.barrier(Among::All)?;
            let mut sum = [rank as u64];
            world.subgroup("reversed", &[2, 1, 0])?.all_reduce(&mut sum, ReduceOp::Sum)?;
            assert_eq!(sum, [3]);
        }
        Ok(rpc.shutdown()?)
    });
}
