//! `Spawn::lead`, with the test's own process as rank 0.

use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, Instant};

use dist_affinity::allowed_cpus;
use dist_runtime::topology::Sizes;
use dist_runtime::{
    Engine, EngineConfig, Environment, ErrorKind, Result, Spawn, World, serve_spawned,
};

use crate::assert_says;
use crate::process::{Process, role};

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

fn ranks(count: usize) -> Spawn {
    Spawn::new(count).args(["--exact", std::thread::current().name().unwrap(), "--nocapture"])
}

fn is_running(pid: u32) -> bool {
    std::fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

fn pids(world: &World) -> Result<Vec<u32>> {
    world.all_gather_value(&std::process::id())
}

#[test]
fn the_caller_is_rank_0_and_keeps_its_state_alone_and_under_a_launcher() {
    let worker = |world: &World, lines: usize| {
        // More than a pipe holds, while the leader has the stream's lock.
        (0..lines).for_each(|_| eprintln!("{}", "x".repeat(1000)));
        pids(world).map(drop)
    };
    serve_spawned(worker);
    if role().is_none() {
        let launcher = "RANK=1 WORLD_SIZE=5 LOCAL_RANK=1 MASTER_ADDR=127.0.0.1 MASTER_PORT=1 \
                        TORCHELASTIC_RESTART_COUNT=2 DIST_STORE_HOST=torch";
        return ["", launcher]
            .into_iter()
            .for_each(|it| drop(Process::start("lead", it).ends(true)));
    }
    let (variables, mut state) = (Environment::current(), Rc::new(0));
    for size in [3, 1] {
        let led = ranks(size).env("DIST_TIMEOUT", "2m").lead(&100, worker, |world| {
            let _held = std::io::stderr().lock();
            assert_eq!((world.rank(), world.job().local_rank(), world.job().attempt()), (0, 0, 0));
            assert_eq!(world.timeout(), Duration::from_secs(120));
            assert_eq!(Environment::current(), variables);
            state = Rc::new(*state + world.size());
            pids(world)
        });
        let pids = led.unwrap();
        assert_eq!((pids.len(), pids[0]), (size, std::process::id()));
        assert!(pids[1..].iter().all(|pid| !Path::new(&format!("/proc/{pid}")).exists()));
    }
    assert_eq!(*state, 4);
}

/// Rank `culprit` fails as `how` says. Rank 2 is stuck in its own code, and the third waits.
fn fail(world: &World, (culprit, how): (usize, String)) -> Outcome {
    world.barrier()?;
    match how.as_str() {
        _ if world.rank() == 2 => std::thread::sleep(Duration::from_secs(600)),
        _ if world.rank() != culprit => world.barrier().map_err(|error| error.to_string())?,
        "error" => return Err("no such checkpoint".into()),
        "panic" => panic!("shapes differ"),
        _ => std::process::exit(how.parse()?),
    }
    Ok(())
}

#[test]
fn a_failure_on_either_side_ends_all_and_is_named() {
    serve_spawned(fail);
    for (culprit, how, words) in [
        (0, "error", "rank 0 failed: no such checkpoint"),
        (0, "panic", "shapes differ"),
        (1, "error", "rank 1 failed: no such checkpoint"),
        (1, "9", "status 9"),
        (1, "0", "rank 1 exited without a result"),
    ] {
        let plan = (culprit, how.to_owned());
        let error = ranks(3).lead(&plan, fail, |world| fail(world, plan.clone())).unwrap_err();
        assert_says(&error, &[words]);
        assert_eq!(error.peer(), Some(culprit));
    }
}

#[test]
fn a_job_that_cannot_start_does_not_keep_the_caller_waiting() {
    let worker = |world: &World, (): ()| world.barrier();
    serve_spawned(worker);
    let lead = |spawn: Spawn| spawn.lead(&(), worker, |world| world.barrier()).unwrap_err();
    assert_says(&lead(ranks(2).args(["--list", "no such test"])), &["rank 1", "never reached"]);
    assert_says(&lead(ranks(2).args(["--no-such-flag"])), &["rank 1 (", "no-such-flag"]);
    assert_says(&lead(ranks(0)), &["at least one rank"]);
    let error = lead(ranks(2).env("CUDA_VISIBLE_DEVICES", "7,6"));
    assert_eq!(error.kind(), ErrorKind::Config);
    assert_says(&error, &["CUDA_VISIBLE_DEVICES", "start the program with it"]);
}

#[test]
fn a_caller_that_comes_after_the_store_has_gone_does_not_wait_for_it() {
    let worker = |world: &World, (): ()| world.barrier();
    serve_spawned(worker);
    let directory = tempfile::tempdir().unwrap();
    let settings = directory.path().join("dist.toml");
    assert!(std::process::Command::new("mkfifo").arg(&settings).status().unwrap().success());
    let spawn = ranks(2).args(["--no-such-flag"]).env("DIST_CONFIG", &settings);
    // Each reading of the settings is slow, so the worker fails before the caller dials.
    std::thread::spawn(move || {
        while std::fs::File::options().write(true).open(&settings).is_ok() {
            std::thread::sleep(Duration::from_millis(400));
        }
    });
    let error = spawn.lead(&(), worker, |world| world.barrier()).unwrap_err();
    assert_says(&error, &["rank 1 (", "no-such-flag"]);
}

#[test]
fn no_worker_outlives_a_caller_that_is_killed() {
    let worker =
        |world: &World, (): ()| pids(world).map(|_| std::thread::sleep(Duration::from_secs(600)));
    serve_spawned(worker);
    if let Some(file) = role() {
        let _ = ranks(3).lead(&(), worker, |world| {
            std::fs::write(file, serde_json::to_vec(&pids(world)?).unwrap()).unwrap();
            eprintln!("started");
            let _ = rustix::process::kill_process(
                rustix::process::getpid(),
                rustix::process::Signal::KILL,
            );
            Ok(())
        });
        return;
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    // Kept to the end, since its drop would end the workers too.
    let caller = Process::start(file.path().to_str().unwrap(), "");
    caller.wait_until_it_says("started");
    let (pids, began): (Vec<u32>, _) = (serde_json::from_reader(&file).unwrap(), Instant::now());
    while pids.iter().any(|&pid| is_running(pid)) {
        assert!(began.elapsed() < Duration::from_secs(60), "{pids:?}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[test]
fn an_engines_caller_is_pinned_like_any_rank_and_gets_its_cores_back() {
    let cores = |engine: &Engine| {
        engine.world().all_gather_value(&allowed_cpus().ok().map(|it| it.to_string()))
    };
    let worker = move |engine: &Engine, (): ()| cores(engine).map(drop);
    let spawned = move |engine: &Engine, (): ()| cores(engine);
    serve_spawned(worker);
    serve_spawned(spawned);
    if role().is_none() {
        return drop(Process::start("lead", "").ends(true));
    }
    let mut config = EngineConfig::new(Sizes::default().attn_tp(2));
    config.min_memory_percent = Some(0);
    let masks = || {
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        let main_thread =
            status.lines().find(|it| it.starts_with("Cpus_allowed")).map(str::to_owned);
        let maps = std::fs::read_to_string("/proc/thread-self/numa_maps").unwrap_or_default();
        (allowed_cpus().ok(), main_thread, maps.split(' ').nth(1).map(str::to_owned))
    };
    let (before, expected) = (masks(), ranks(2).run_engine(&config, &(), spawned).unwrap());
    for _ in 0..2 {
        assert_eq!(ranks(2).lead_engine(&config, &(), worker, cores).unwrap(), expected[0]);
        assert_eq!(masks(), before);
    }
}
