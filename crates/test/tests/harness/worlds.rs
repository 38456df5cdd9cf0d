use std::time::Duration;

use dist_core::{ErrorKind, ReduceOp};
use dist_test::conformance::Suite;
use dist_test::{Ranks, deny_warnings, grid, ranks};

use crate::assert_mentions;

#[test]
fn ranks_are_processes_that_communicate() {
    ranks(3, |world| {
        let mut pids = world.all_gather_value(&std::process::id())?;
        pids.push(std::os::unix::process::parent_id());
        pids.sort_unstable();
        pids.dedup();
        assert_eq!(pids.len(), 4);
        Ok(())
    });
}

#[test]
fn a_grid_has_its_groups_ready() {
    grid(3, 2, |grid| {
        let rank = grid.world.rank();
        assert_eq!(grid.tp.all_gather_value(&rank)?, [[0, 1, 2], [3, 4, 5]][rank / 3]);
        assert_eq!(grid.pp.all_gather_value(&rank)?, [[0, 3], [1, 4], [2, 5]][rank % 3]);
        Ok(())
    });
}

#[test]
fn processes_pass_the_conformance_suite_without_a_warning() {
    ranks(3, |world| Ok(deny_warnings(|| Suite::new().run(world)).map(drop)?));
}

#[test]
fn a_failure_shows_the_first_rank_with_its_assertion_and_output() {
    let outcome = Ranks::new(3).try_run(|world| {
        println!("said by rank {}", world.rank());
        assert_ne!(world.rank(), 2, "the odd one out");
        Ok(world.all_reduce(&mut [1.0_f32], ReduceOp::Sum)?)
    });
    let error = outcome.unwrap_err();
    assert_eq!(error.peer(), Some(2), "{error}");
    let parts = ["rank 2 of 3 panicked", "the odd one out", "said by rank 2", "worlds.rs:"];
    assert_mentions(error.message(), &parts);
}

#[test]
fn the_cause_is_blamed_though_its_peers_fail_sooner() {
    let outcome = Ranks::new(2).try_run(|world| {
        let pair = world.subgroup("pair", &[0, 1])?;
        if world.rank() == 0 {
            return Ok(pair.barrier()?);
        }
        drop(pair);
        std::thread::sleep(Duration::from_millis(300));
        Err("the real trouble".into())
    });
    assert_mentions(outcome.unwrap_err().message(), &["rank 1 of 2 returned", "the real trouble"]);
}

#[test]
fn a_crash_is_blamed_on_the_rank_that_crashed() {
    let outcome = Ranks::new(3).try_run(|world| {
        if world.rank() == 1 {
            rustix::process::kill_process(
                rustix::process::getpid(),
                rustix::process::Signal::KILL,
            )?;
        }
        Ok(world.barrier()?)
    });
    assert_mentions(outcome.unwrap_err().message(), &["rank 1 of 3 ended (signal: 9"]);
}

#[test]
fn a_hang_ends_at_the_deadline_with_each_last_call() {
    let outcome = Ranks::new(2).deadline(Duration::from_secs(6)).try_run(|world| {
        world.barrier()?;
        if world.rank() == 0 {
            world.recv(&mut [0_u8], 1, 9)?;
        }
        println!("dozing off");
        loop {
            std::thread::park();
        }
    });
    let error = outcome.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Timeout);
    let parts = ["from group rank 1, tag 9) at", "still running", "barrier #1 at", "dozing off"];
    assert_mentions(error.message(), &parts);
}
