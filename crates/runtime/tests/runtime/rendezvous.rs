//! Ranks are threads here; what needs separate processes is tested with the examples.

use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use dist_runtime::{Environment, ErrorKind, Init, Job, MemoryStore, Result, Secret, Store};
use dist_store::{FileStore, ServerOptions, TcpServer};

use crate::{assert_says, port};

const LONG: Duration = Duration::from_secs(60);

fn tcp() -> String {
    format!("tcp://127.0.0.1:{}", port())
}

fn init(url: &str, rank: usize, size: usize) -> Init {
    Init::new()
        .environment(Environment::default())
        .method(url)
        .rank(rank)
        .world_size(size)
        .timeout(LONG)
}

fn each<T: Send>(ranks: usize, body: impl Fn(usize) -> T + Sync) -> Vec<T> {
    thread::scope(|scope| {
        let body = &body;
        let threads: Vec<_> = (0..ranks).map(|rank| scope.spawn(move || body(rank))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// Sums the ranks' values through the job's store.
fn sum(job: &Job, value: u8) -> Result<u8> {
    let store = job.store();
    assert_eq!(store.try_get(&job.rank().to_string())?, None, "a key of an earlier job");
    store.set(&job.rank().to_string(), &[value])?;
    (0..job.world_size()).map(|rank| Ok(store.get(&rank.to_string(), LONG)?[0])).sum()
}

#[test]
fn ranks_meet_again_and_again_on_one_address() {
    let dir = tempfile::tempdir().unwrap();
    let file = format!("file://{}/store", dir.path().display());
    let any_job =
        Secret::load(&Environment::default(), &Default::default()).unwrap().credentials("");
    let standalone = TcpServer::bind("127.0.0.1", 0, &ServerOptions::new(any_job)).unwrap();
    for url in [tcp(), file, format!("tcp://{}", standalone.local_addr())] {
        each(3, |rank| {
            for round in 0..8 {
                let job = init(&url, rank, 3).join().unwrap();
                assert_eq!(sum(&job, round + rank as u8), Ok(3 * round + 3), "{url}");
                // A different rank is the slow one each time.
                if usize::from(round) % 3 == rank {
                    thread::sleep(Duration::from_millis(20));
                }
            }
        });
    }
    assert_eq!(dir.path().read_dir().unwrap().count(), 0);
}

#[test]
fn ranks_meet_over_ipv6() {
    if TcpListener::bind("[::1]:0").is_err() {
        dist_test::skip!("this host has no IPv6 loopback");
    }
    let url = format!("tcp://[::1]:{}", port());
    each(2, |rank| {
        let job = init(&url, rank, 2).join().unwrap();
        assert_eq!((sum(&job, 2), job.address().to_string()), (Ok(4), "::1".into()));
    });
}

#[test]
fn two_jobs_of_one_process_share_an_address_and_drop_in_any_order() {
    let url = tcp();
    each(2, |rank| {
        let first = init(&url, rank, 2).join().unwrap();
        let second = init(&url, rank, 2).join().unwrap();
        assert_eq!(sum(&first, 1), Ok(2));
        drop(first);
        assert_eq!(sum(&second, 2), Ok(4));
    });
}

#[test]
#[cfg(feature = "cpu")]
fn ranks_form_a_subgroup_after_rank_0_has_finished() {
    let url = tcp();
    each(3, |rank| {
        let world = init(&url, rank, 3).connect().unwrap();
        if rank != 0 {
            // Longer than a closing server waits for clients that do not hold it.
            thread::sleep(Duration::from_millis(1500));
            let late = world.subgroup("late", &[1, 2]).unwrap();
            assert_eq!(late.all_gather_value(&rank), Ok(vec![1, 2]));
        }
    });
}

#[test]
fn nodes_and_local_ranks_are_worked_out_from_host_names() {
    let url = tcp();
    let places = each(5, |rank| {
        let job = init(&url, rank, 5).set("host_name", ["b", "a"][rank % 2]).join().unwrap();
        (job.node_rank(), job.nnodes(), job.local_rank(), job.local_world_size())
    });
    assert_eq!(places, [(0, 2, 0, 3), (1, 2, 0, 2), (0, 2, 1, 3), (1, 2, 1, 2), (0, 2, 2, 3)]);
}

#[test]
fn a_loopback_master_is_listened_for_on_that_address_only() {
    let port = port();
    each(2, |rank| {
        let job = init(&format!("tcp://127.0.0.1:{port}"), rank, 2).join().unwrap();
        assert!(job.address().is_loopback());
        // A listener on every interface would answer here too.
        assert!(TcpStream::connect(("127.0.0.2", port)).is_err());
    });
}

#[test]
fn the_advertised_address_can_be_chosen_but_must_be_this_hosts() {
    let alone = |address| init("env://", 0, 1).set("advertise_addr", address).join();
    assert_eq!(alone("127.0.0.3").unwrap().address().to_string(), "127.0.0.3");
    assert_says(
        &alone("192.0.2.1").unwrap_err(),
        &["DIST_ADVERTISE_ADDR", "192.0.2.1", "127.0.0.1"],
    );
}

#[test]
fn absent_ranks_are_listed_at_the_deadline() {
    let url = tcp();
    let short = |rank| init(&url, rank, 5).timeout(Duration::from_secs(3)).join().unwrap_err();
    for error in each(3, |index| short([0, 1, 3][index])) {
        assert_eq!((error.kind(), error.peer()), (ErrorKind::Timeout, Some(2)), "{error}");
        assert_says(&error, &["2", "4 did not join"]);
    }
    let no_leader = init(&tcp(), 1, 2).timeout(Duration::from_millis(200)).join().unwrap_err();
    assert_says(&no_leader, &["rank 0 did not join", "127.0.0.1"]);
}

#[test]
fn differing_world_sizes_are_both_named() {
    let url = tcp();
    for error in each(2, |rank| init(&url, rank, 3 + rank).join().unwrap_err()) {
        assert_says(&error, &["world size", "has 3", "has 4"]);
    }
}

#[test]
fn another_jobs_rank_is_told_why_and_the_job_goes_on() {
    let url = tcp();
    let member = |rank| init(&url, rank, 2).set("job_id", "a").set("token", "s3cret");
    thread::scope(|scope| {
        let leader = scope.spawn(|| sum(&member(0).join()?, 1));
        let strangers = [
            (init(&url, 1, 2), "another job"),
            (member(1).set("job_id", "b"), "another job"),
            (member(1).set("token", "s3cret2"), "tokens differ"),
        ];
        for (stranger, why) in strangers {
            assert!(!format!("{stranger:?}").contains("s3cret"));
            let error = stranger.join().unwrap_err();
            assert_says(&error, &[why]);
            assert!(!error.to_string().contains("s3cret"));
        }
        let job = member(1).join().unwrap();
        assert!(!format!("{job:?}").contains("s3cret"));
        assert_eq!(sum(&job, 2), Ok(3));
        drop(job);
        assert_eq!(leader.join().unwrap(), Ok(3));
    });
}

#[test]
fn on_a_given_store_every_rank_learns_that_the_tokens_differ() {
    let store = Arc::new(MemoryStore::new());
    let join = |rank| init("env://", rank, 3).store(store.clone()).set("token", rank / 2).join();
    for error in each(3, |rank| join(rank).unwrap_err()) {
        assert_eq!((error.kind(), error.peer()), (ErrorKind::Unauthorized, Some(2)), "{error}");
        assert_says(&error, &["set DIST_TOKEN"]);
    }
}

#[test]
fn a_file_left_by_a_crash_or_shared_by_two_jobs_connects_nobody_wrongly() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("store");
    FileStore::open(&path, LONG).unwrap().set("dist/a/init/open", b"left by a crash").unwrap();
    let url = format!("file://{}", path.display());
    let sums = each(4, |index| {
        let (job, value) = [("a", 1), ("b", 10)][index / 2];
        sum(&init(&url, index % 2, 2).set("job_id", job).join()?, value)
    });
    assert_eq!(sums, [Ok(2), Ok(2), Ok(20), Ok(20)]);
}

#[test]
fn a_port_held_by_another_program_is_named_by_every_rank() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let web_server = thread::spawn(move || {
        let answer = |_| {
            let mut stream = listener.accept().unwrap().0;
            stream.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n").unwrap();
            stream
        };
        ([0, 1].map(answer), listener)
    });
    let errors = each(2, |rank| init(&format!("tcp://{address}"), rank, 2).join().unwrap_err());
    assert_says(&errors[0], &[&format!("port {} is in use", address.port())]);
    assert_says(&errors[1], &["no store", &address.to_string()]);
    web_server.join().unwrap();
}

#[test]
fn backends_that_are_misspelt_or_not_built_in_fail_before_any_wait() {
    let connect = |name| init(&tcp(), 1, 2).backend(name).connect().unwrap_err();
    assert_says(&connect("Glo"), &["\"glo\"", "did you mean gloo"]);
    if dist_runtime::find_backend("mpi", &Default::default()).is_err() {
        assert_says(&connect("MPI"), &["feature `mpi`"]);
    }
}

#[test]
#[cfg(not(feature = "etcd"))]
fn a_build_without_etcd_names_the_feature() {
    dist_test::Ranks::new(2).env("DIST_INIT_METHOD", "etcd://localhost").run_bare(|_| {
        let error = dist_runtime::init().unwrap_err();
        assert!(error.message().contains("the feature `etcd`"), "{error}");
        Ok(())
    });
}
