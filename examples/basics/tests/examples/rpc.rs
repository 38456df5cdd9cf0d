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
