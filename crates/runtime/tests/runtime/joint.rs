//! Joint worlds. A job is a world of one here, unless a test needs its other ranks.

use std::net::TcpListener;
use std::sync::Arc;
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use dist_runtime::ErrorKind::{Config, Mismatch, PeerLost, Timeout, Unauthorized, Unavailable};
use dist_runtime::backend::Connect;
use dist_runtime::{
    Backend, Backends, Communicator, Environment, Error, ErrorKind, Init, ReduceOp, Result, Spawn,
    World, serve_spawned, spawn_threads,
};

use crate::process::{Process, role};
use crate::{assert_says, port};

const SECRET: &str = "hush-hush";
const LONG: Duration = Duration::from_secs(60);

fn address() -> String {
    format!("127.0.0.1:{}", port())
}

fn job(variables: &[(&str, &str)]) -> World {
    let variables = Environment::from_iter(variables.iter().copied());
    Init::new().environment(variables).timeout(LONG).connect().unwrap()
}

fn place(rank: usize, size: usize) -> Init {
    Init::new().rank(rank).world_size(size)
}

fn join(at: &str, rank: usize, size: usize) -> Result<World> {
    place(rank, size).connect_jobs(&job(&[]), at, SECRET)
}

fn sum(world: &World) -> Result<usize> {
    let mut sum = [world.rank() + 1];
    world.all_reduce(&mut sum, ReduceOp::Sum).map(|()| sum[0])
}

fn each<T: Send, const N: usize>(body: impl Fn(usize) -> T + Sync) -> [T; N] {
    let body = &body;
    scope(|scope| {
        std::array::from_fn(|i| scope.spawn(move || body(i))).map(|it| it.join().unwrap())
    })
}

#[track_caller]
fn refused(outcome: Result<World>, kind: ErrorKind, words: &[&str]) -> Error {
    let error = outcome.unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    assert_says(&error, words);
    assert!(!error.to_string().contains("hush") && !error.to_string().contains("DIST_TOKEN"));
    error
}

#[test]
fn a_rank_keeps_what_describes_it_and_nothing_of_its_launcher() {
    let at = address();
    let launchers: [&[_]; 2] = [
        &[
            ("RANK", "0"),
            ("WORLD_SIZE", "1"),
            ("TORCHELASTIC_RESTART_COUNT", "3"),
            ("DIST_LAUNCHER", "torchrun"),
            ("DIST_JOB_ID", "a"),
            ("DIST_TOKEN", "a"),
            ("DIST_STORE_HOST", "torch"),
            ("DIST_HOST_NAME", "trainer"),
        ],
        &[
            ("DIST_INIT_METHOD", "file:///nowhere"),
            ("DIST_INSECURE", "1"),
            ("DIST_HOST_NAME", "server"),
            ("DIST_ADVERTISE_ADDR", "127.0.0.2"),
        ],
    ];
    let seen = each(|rank| {
        let (own, secret) = (job(launchers[rank]), [SECRET, " hush-hush\n"][rank]);
        let joint = place(rank, 2).connect_jobs(&own, &at, secret).unwrap();
        assert!(!format!("{joint:?}").contains(SECRET));
        let job = joint.job();
        assert_eq!((sum(&joint), job.attempt(), job.nnodes()), (Ok(3), 0, 2));
        format!("{} {}", job.host(), job.address())
    });
    assert_eq!(seen, ["trainer 127.0.0.1", "server 127.0.0.2"]);
}

#[test]
fn bad_arguments_are_refused_before_any_wait() {
    let (own, at) = (job(&[]), address());
    refused(place(0, 2).connect_jobs(&own, &at, " \n"), Config, &["secret", "empty"]);
    refused(place(0, 2).connect_jobs(&own, SECRET, &at), Config, &["HOST:PORT"]);
    refused(place(0, 2).connect_jobs(&own, "localhost:0", SECRET), Config, &["other than 0"]);
    refused(place(2, 2).connect_jobs(&own, &at, SECRET), Config, &["rank=2 is not below"]);
    refused(Init::new().connect_jobs(&own, &at, SECRET), Config, &["Init::rank"]);
    refused(place(0, 2).method("env://").connect_jobs(&own, &at, SECRET), Config, &["method"]);
    refused(place(0, 2).backend("mpi").connect_jobs(&own, &at, SECRET), Config, &["one job"]);
}

#[test]
fn settings_that_differ_are_named_on_both_sides_and_can_be_overridden() {
    for (name, key, value) in [
        ("DIST_DETERMINISTIC", "deterministic", "true"),
        ("DIST_TRANSPORT", "transport", "tcp"),
        ("DIST_ENCRYPT", "encrypt", "false"),
    ] {
        let at = address();
        each::<_, 2>(|rank| {
            let own = job(&[(name, value)][..rank]);
            let outcome = place(rank, 2).connect_jobs(&own, &at, SECRET);
            refused(outcome, Mismatch, &["joint world", key, "Init::set"]);
            let joint = place(rank, 2).set(key, value).connect_jobs(&own, &at, SECRET);
            assert_eq!(sum(&joint.unwrap()), Ok(3));
        });
    }
}

#[test]
fn strangers_and_latecomers_are_refused_and_end_nothing() {
    let at = address();
    let worlds: [_; 2] = each(|rank| {
        if rank == 1 {
            for rank in [1, 0] {
                let outcome = place(rank, 2).connect_jobs(&job(&[]), &at, "hush");
                refused(outcome, Unauthorized, &["another secret", &at]);
            }
        }
        join(&at, rank, 2).unwrap()
    });
    refused(join(&at, 2, 3), Mismatch, &["world size", "in all the jobs"]);
    assert_eq!(each(|rank| sum(&worlds[rank])), [Ok(3), Ok(3)]);
}

#[test]
fn a_taken_rank_a_taken_port_and_an_absent_rank_are_named() {
    let at = address();
    each::<_, 3>(|index| {
        let words = ["two processes claim rank 1", "all the jobs together"];
        refused(join(&at, index.min(1), 3), Mismatch, &words);
    });
    each::<_, 2>(|rank| {
        let init = place(rank, 3).timeout(Duration::from_secs(2 - rank as u64));
        let outcome = init.connect_jobs(&job(&[]), &at, SECRET);
        let error = refused(outcome, Timeout, &["rank 2 did not join", "joint world"]);
        assert_eq!(error.peer(), Some(2));
    });
    // The port of a job's own store, and then another program's.
    each::<_, 2>(|rank| {
        let own = place(rank, 2).method(&format!("tcp://{at}")).connect().unwrap();
        refused(place(rank, 2).connect_jobs(&own, &at, SECRET), Unauthorized, &["free port"]);
        assert_eq!(sum(&own), Ok(3));
    });
    let other = TcpListener::bind("127.0.0.1:0").unwrap();
    let at = other.local_addr().unwrap().to_string();
    let outcome =
        place(0, 2).timeout(Duration::from_millis(300)).connect_jobs(&job(&[]), &at, SECRET);
    refused(outcome, Unavailable, &["in use", "another port"]);
}

#[test]
fn init_points_to_the_call_when_a_rank_looks_for_another_job() {
    let launched = |rank, id: &str| {
        let variables = [("RANK", "0"), ("WORLD_SIZE", "1"), ("DIST_JOB_ID", id)];
        place(rank, 2)
            .environment(Environment::from_iter(variables))
            .timeout(Duration::from_secs(2))
    };
    let url = format!("tcp://{}", address());
    let errors = each(|rank| launched(rank, ["a", "b"][rank]).method(&url).connect().unwrap_err());
    errors.iter().for_each(|error| assert_says(error, &["Init::connect_jobs"]));
    assert_eq!(errors.map(|error| error.kind()), [Timeout, Unauthorized]);
}

/// A trainer of one rank, whose role says where it joins and how it ends.
fn train(role: &str) {
    let [at, rank, size, end] = Vec::from_iter(role.split(' '))[..] else { panic!("{role}") };
    eprintln!("joining");
    let joint = join(at, rank.parse().unwrap(), size.parse().unwrap()).unwrap();
    sum(&joint).unwrap();
    eprintln!("summed");
    match end {
        "stays" => sleep(LONG),
        "exits" => std::process::exit(0),
        _ => {}
    }
}

#[test]
fn a_server_outlives_one_trainer_after_another_at_one_address() {
    if let Some(role) = role() {
        return train(&role);
    }
    for trainer in [0, 2] {
        let at = address();
        let first = usize::from(trainer == 0);
        let ends = ["stays", "returns", "stays", "exits", "returns"];
        let servers = std::sync::Barrier::new(3);
        let serve = |own: &World| {
            for (round, end) in ends.into_iter().enumerate() {
                let joint = place(first + own.rank(), 3).connect_jobs(own, &at, SECRET)?;
                assert_eq!(sum(&joint), Ok(6));
                // The trainer ends while this rank holds the world: idle, or once in a call.
                let in_call = (round == 0).then(|| joint.barrier());
                servers.wait();
                let error = in_call.unwrap_or_else(|| joint.barrier()).unwrap_err();
                assert_eq!(
                    (error.kind(), error.peer()),
                    (PeerLost, Some(trainer)),
                    "{end}: {error}"
                );
                assert_eq!(error.group(), Some("joint"));
                assert_eq!((sum(own), own.recent_failures()), (Ok(3), vec![]));
            }
            Result::<_>::Ok(())
        };
        scope(|scope| {
            scope.spawn(|| spawn_threads(2, serve).unwrap());
            for end in ends {
                let process = Process::start(&format!("{at} {trainer} 3 {end}"), "");
                process.wait_until_it_says("summed");
                if end == "stays" {
                    // Lets the server's ranks finish the sum.
                    sleep(Duration::from_millis(200));
                    drop(process);
                } else {
                    assert!(!process.ends(true).contains("store"));
                }
                servers.wait();
            }
        });
        TcpListener::bind(&at).unwrap();
    }
}

#[test]
fn the_warning_about_a_stranger_speaks_of_the_secret() {
    if let Some(role) = role() {
        return train(&role);
    }
    let at = address();
    let process = Process::start(&format!("{at} 0 2 returns"), "");
    refused(place(1, 2).connect_jobs(&job(&[]), &at, "hush"), Unauthorized, &["another secret"]);
    assert_eq!(sum(&join(&at, 1, 2).unwrap()), Ok(3));
    let said = process.ends(true);
    assert!(said.contains("another secret") && !said.contains("DIST_TOKEN"), "{said}");
}

#[test]
fn a_rank_that_dies_while_it_waits_is_replaced() {
    if let Some(role) = role() {
        return train(&role);
    }
    for (waiting, doomed) in [(0, 1), (1, 0)] {
        let at = address();
        let process = Process::start(&format!("{at} {doomed} 3 stays"), "");
        scope(|scope| {
            let patient = scope.spawn(|| sum(&join(&at, waiting, 3)?));
            process.wait_until_it_says("joining");
            sleep(Duration::from_millis(500));
            drop(process);
            assert_eq!(each(|index| sum(&join(&at, [doomed, 2][index], 3)?)), [Ok(6), Ok(6)]);
            assert_eq!(patient.join().unwrap(), Ok(6));
        });
    }
}

/// The CPU backend, in a process that dies before it has links: rank 0 once it has answered the
/// backend's roll calls, and any other rank before them.
#[derive(Debug)]
struct Dying;

impl Backend for Dying {
    fn name(&self) -> &str {
        "cpu"
    }

    fn probe(&self, _: &dist_runtime::GroupOptions) -> Result<String> {
        Ok(String::new())
    }

    fn connect(&self, request: &Connect) -> Result<Box<dyn Communicator>> {
        if request.rank == 0 {
            let alone = (0_usize, 1_usize, Vec::<String>::new());
            request.roll_call().run((), |all| Ok(vec![alone; all.len()]))?;
            request.roll_call().run((), |all| Ok(vec![false; all.len()]))?;
            sleep(Duration::from_millis(300));
        }
        std::process::exit(9)
    }
}

#[test]
fn a_rank_that_dies_before_it_has_links_is_noticed() {
    if let Some(role) = role() {
        let (at, rank) = role.split_once(' ').unwrap();
        let init = place(rank.parse().unwrap(), 2).backends(Backends::new(Arc::new(Dying)));
        return drop(init.connect_jobs(&job(&[]), at, SECRET));
    }
    for (doomed, words) in [(1, ["rank 1 died", "formed"]), (0, ["lost the store", "has ended"])] {
        let at = address();
        let _process = Process::start(&format!("{at} {doomed}"), "");
        refused(join(&at, 1 - doomed, 2), PeerLost, &words);
    }
}

#[test]
fn spawned_jobs_join_again_and_again_and_leak_nothing() {
    let rounds = |own: &World, (at, first): (String, usize)| -> Result<()> {
        let open =
            |what| std::fs::read_dir(format!("/proc/self/{what}")).map_or(0, Iterator::count);
        let before = (open("fd"), open("task"));
        for _ in 0..5 {
            let joint = place(first + own.rank(), 4).connect_jobs(own, &at, SECRET)?;
            assert_eq!((sum(&joint)?, sum(own)?), (10, 3));
            assert_eq!(joint.job().local_rank(), joint.rank());
        }
        let began = Instant::now();
        while open("fd") > before.0 || open("task") > before.1 {
            assert!(began.elapsed() < LONG, "{before:?} at first");
            sleep(Duration::from_millis(10));
        }
        own.barrier()
    };
    serve_spawned(rounds);
    let (at, test) = (address(), std::thread::current());
    let ranks = || Spawn::new(2).args(["--exact", test.name().unwrap()]);
    each::<_, 2>(|job| ranks().run(&(at.clone(), 2 * job), rounds).unwrap());
}
