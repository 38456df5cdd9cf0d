//! Each rank of these tests is this binary again, running the one test.

use std::path::Path;
use std::time::Duration;

use dist_runtime::topology::{Axis, Sizes};
use dist_runtime::{
    Device, Engine, EngineConfig, ErrorKind, ReduceOp, Result, Spawn, World, serve_spawned,
    spawn_threads,
};
use rustix::process::{Signal, getppid, kill_process};

use crate::assert_says;

fn ranks(count: usize) -> Spawn {
    Spawn::new(count).args(["--exact", std::thread::current().name().unwrap()])
}

#[test]
fn ranks_get_their_place_payload_and_variables_and_return_values() {
    let describe = |world: &World, payload: String| -> Result<_> {
        let job = world.job();
        assert_eq!((world.device(), world.timeout()), (Device::Host, Duration::from_secs(120)));
        let place =
            [world.rank(), world.size(), job.local_rank(), job.local_world_size(), job.node_rank()];
        let token = job.credentials().token.as_ref().unwrap().expose();
        assert!(!std::env::args().any(|argument| argument.contains(token)));
        let mut sum = [payload.len() as u64];
        world.all_reduce(&mut sum, ReduceOp::Sum)?;
        Ok((place, sum[0], std::process::id(), payload))
    };
    // More than a store's value or a pipe holds.
    let payload = "é".repeat(5 << 20);
    let values = ranks(3).env("DIST_TIMEOUT", "2m").run(&payload, describe).unwrap();
    assert_eq!(values.len(), 3);
    for (rank, (place, sum, pid, echo)) in values.into_iter().enumerate() {
        assert_eq!((place, sum), ([rank, 3, rank, 3, 0], 30 << 20));
        assert!(echo == payload && pid != std::process::id());
    }
}

/// Rank 1 fails as `how` says, while rank 0 waits for it in a subgroup and rank 2 in the world.
fn fail_on_rank_1(world: &World, how: String) -> Result<(), Box<dyn std::error::Error>> {
    let pair = world.split("pair", world.rank() as u64 / 2, 0)?;
    world.barrier()?;
    match (world.rank(), how.as_str()) {
        (0, _) => Ok(pair.barrier()?),
        (1, "error") => Err("no such checkpoint".into()),
        (1, "panic") => panic!("shapes differ"),
        (1, _) => std::process::exit(9),
        _ => Ok(world.barrier()?),
    }
}

#[test]
fn the_first_error_panic_or_crash_comes_back_with_its_rank() {
    let expected: [(_, &[_]); 3] = [
        ("error", &["rank 1 failed: no such checkpoint"]),
        ("panic", &["rank 1 panicked", "shapes differ", "fail_on_rank_1"]),
        ("exit", &["rank 1 (", "status 9"]),
    ];
    for (how, words) in expected {
        let mut errors = vec![ranks(3).run(&how.to_owned(), fail_on_rank_1).unwrap_err()];
        if how != "exit" {
            errors.push(spawn_threads(3, |world| fail_on_rank_1(world, how.into())).unwrap_err());
        }
        for error in errors {
            assert_says(&error, words);
            assert_eq!((error.kind(), error.peer()), (ErrorKind::Remote, Some(1)));
        }
    }
}

#[test]
fn an_echo_that_hides_its_type_is_not_taken_for_the_cause() {
    let error = spawn_threads(2, |world| {
        let pair = world.subgroup("pair", &[0, 1]).unwrap();
        world.barrier().unwrap();
        if world.rank() == 0 {
            return pair.barrier().map_err(|error| error.to_string());
        }
        drop(pair);
        // Rank 0 has reported by the time that this fails.
        world.barrier().unwrap_err();
        Err("no such checkpoint".to_owned())
    });
    assert_says(&error.unwrap_err(), &["rank 1 failed: no such checkpoint"]);
}

#[test]
fn engines_are_spawned_and_their_stages_send_to_each_other() {
    let pass_on = |engine: &Engine, first: u32| -> Result<u32> {
        let (place, pipeline) = (engine.place(), engine.group(Axis::Pp)?);
        let mut value = [first];
        if let Some(previous) = place.previous_stage() {
            pipeline.recv(&mut value, previous, 0)?;
        }
        value[0] += place.rank() as u32;
        if let Some(next) = place.next_stage() {
            pipeline.send(&value, next, 0)?;
        }
        Ok(value[0])
    };
    serve_spawned(pass_on);
    let mut config = EngineConfig::new(Sizes::default().pp(2));
    (config.min_memory_percent, config.timeout) = (Some(0), Some(Duration::from_secs(60)));
    assert_eq!(ranks(4).run_engine(&config, &10, pass_on), Ok(vec![10, 11, 12, 14]));
    let error = ranks(3).run_engine(&config, &10, pass_on).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Config);
    assert_says(&error, &["pp 2 does not divide"]);
}

#[test]
fn a_forwarded_signal_ends_the_ranks_and_spares_the_caller() {
    let signal_the_caller = |world: &World, (): ()| -> Result<()> {
        if world.rank() == 0 {
            kill_process(getppid().unwrap(), Signal::TERM).unwrap();
        }
        std::thread::sleep(Duration::from_secs(60));
        Ok(())
    };
    serve_spawned(signal_the_caller);
    dist_test::isolated(|| {
        let error = ranks(2).forward_signals().run(&(), signal_the_caller).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Aborted);
        assert_says(&error, &["signal 15"]);
        Ok(())
    });
}

#[test]
fn a_rank_that_ignores_the_failure_is_ended() {
    let worker = |world: &World, (): ()| match world.all_gather_value(&std::process::id()) {
        Ok(pids) if world.rank() == 0 => Err::<(), _>(pids[1].to_string()),
        _ => loop {
            std::thread::sleep(Duration::from_secs(1));
        },
    };
    let error = ranks(2).run(&(), worker).unwrap_err();
    let pid: u32 = error.message().rsplit(' ').next().unwrap().parse().unwrap();
    assert!(!Path::new(&format!("/proc/{pid}")).exists());
}

#[test]
fn a_second_function_needs_serving_and_says_so() {
    let first = |_: &World, (): ()| Result::<_>::Ok(1);
    let served = |_: &World, (): ()| Result::<_>::Ok(2);
    let unserved = |_: &World, (): ()| Result::<_>::Ok(3);
    serve_spawned(served);
    assert_eq!(ranks(2).run(&(), first), Ok(vec![1, 1]));
    assert_eq!(ranks(2).run(&(), served), Ok(vec![2, 2]));
    assert_says(&ranks(2).run(&(), unserved).unwrap_err(), &["serve_spawned"]);
    let lost = ranks(1).args(["--list", "no such test"]).run(&(), first);
    assert_says(&lost.unwrap_err(), &["never reached"]);
}

#[test]
fn threads_form_a_world_of_one_node() {
    let places = spawn_threads(3, |world| {
        let mut sum = [world.rank() as u32];
        world.all_reduce(&mut sum, ReduceOp::Sum)?;
        Result::<_>::Ok((sum[0], world.job().local_rank(), world.job().nnodes()))
    });
    assert_eq!(places, Ok(vec![(3, 0, 1), (3, 1, 1), (3, 2, 1)]));
    assert_says(&spawn_threads(0, |world| world.barrier()).unwrap_err(), &["world_size=0"]);
}

#[test]
fn spawns_on_two_nodes_form_one_world() {
    let place = |world: &World, (): ()| world.all_gather_value(&world.job().node_rank());
    serve_spawned(place);
    let port = crate::port();
    let calls = [2, 1].into_iter().enumerate().map(|(node, count)| {
        let mut nodes = dist_runtime::Nodes::default();
        (nodes.nnodes, nodes.node_rank) = (Some(2), Some(node));
        (nodes.master_addr, nodes.master_port) = (Some("127.0.0.1".into()), Some(port));
        let spawn = ranks(count).nodes(nodes);
        (count, std::thread::spawn(move || spawn.run(&(), place)))
    });
    for (count, call) in calls.collect::<Vec<_>>() {
        assert_eq!(call.join().unwrap(), Ok(vec![vec![0, 0, 1]; count]));
    }
}
