//! What ranks ask of the store grows no faster than their number. Ranks are threads.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Barrier};
use std::time::Duration;

use dist_core::backend::{Backend, Communicator, Connect, Context, Op};
use dist_core::{
    Backends, Error, ErrorKind, Group, GroupOptions, MemoryStore, Result, RollCall, Store,
};

const LONG: Duration = Duration::from_secs(120);
const SHORT: Duration = Duration::from_millis(1500);

/// One rank's view of the store.
#[derive(Debug, Default)]
struct Counting {
    store: Arc<MemoryStore>,
    requests: AtomicUsize,
    keys: AtomicUsize,
    bytes_read: AtomicUsize,
}

impl Counting {
    fn count(&self, keys: usize) -> &MemoryStore {
        self.requests.fetch_add(1, Relaxed);
        self.keys.fetch_add(keys, Relaxed);
        &self.store
    }

    fn read(&self, value: &[u8]) {
        self.bytes_read.fetch_add(value.len(), Relaxed);
    }
}

impl Store for Counting {
    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.count(1).set(key, value)
    }

    fn get(&self, key: &str, timeout: Duration) -> Result<Vec<u8>> {
        self.count(1).get(key, timeout).inspect(|value| self.read(value))
    }

    fn try_get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        self.count(1).try_get(key).inspect(|value| value.iter().for_each(|it| self.read(it)))
    }

    fn add(&self, key: &str, delta: i64) -> Result<i64> {
        self.count(1).add(key, delta)
    }

    fn compare_set(&self, key: &str, old: &[u8], new: &[u8]) -> Result<Option<Vec<u8>>> {
        let value = self.count(1).compare_set(key, old, new);
        value.inspect(|value| value.iter().for_each(|it| self.read(it)))
    }

    fn delete(&self, key: &str) -> Result<bool> {
        self.count(1).delete(key)
    }

    fn multi_get(&self, keys: &[String]) -> Result<Vec<Vec<u8>>> {
        let values = self.count(keys.len()).multi_get(keys);
        values.inspect(|values| values.iter().for_each(|it| self.read(it)))
    }

    fn multi_write(&self, changes: &[(String, Option<Vec<u8>>)]) -> Result<()> {
        self.count(changes.len()).multi_write(changes)
    }
}

/// Runs `rank` for each of `size`, and returns the requests of rank 0.
///
/// The bounds for each rank are the same at any size. They leave room for polling on a slow
/// machine, and are far below what one look at each of 1,000 ranks would take.
fn run(what: &str, size: usize, rank: impl Fn(usize, Arc<Counting>) + Sync) -> usize {
    let store = Arc::new(MemoryStore::new());
    let view = |_| Arc::new(Counting { store: store.clone(), ..Counting::default() });
    let (views, start) = (Vec::from_iter((0..size).map(view)), Barrier::new(size));
    std::thread::scope(|threads| {
        for (me, view) in views.iter().enumerate() {
            let (rank, start) = (&rank, &start);
            threads.spawn(move || {
                start.wait();
                rank(me, view.clone());
            });
        }
    });
    let total = |count: fn(&Counting) -> &AtomicUsize| -> usize {
        views.iter().map(|view| count(view).load(Relaxed)).sum()
    };
    let (requests, keys) = (total(|it| &it.requests), total(|it| &it.keys));
    let (bytes, first) = (total(|it| &it.bytes_read), views[0].requests.load(Relaxed));
    let counts = format!(
        "{what}, {size} ranks: {requests} requests ({first} by rank 0), {keys} keys, {bytes} bytes"
    );
    println!("{counts}");
    assert!(keys < 80 * size && bytes < 2000 * size, "{counts}");
    first
}

fn attend(store: &Counting, rank: usize, size: usize, timeout: Duration) -> Result<usize> {
    let call = RollCall::new(store, rank, size, "here", timeout);
    call.run(rank, |cards| Ok(cards.iter().map(|(_, card)| 2 * card).collect())).map(|it| it.1)
}

#[test]
fn rank_0_holds_a_roll_call_in_few_requests() {
    for size in [100, 1000] {
        let requests = run("a roll call", size, |rank, store| {
            assert_eq!(attend(&store, rank, size, LONG), Ok(2 * rank));
        });
        assert!(requests < 150, "{requests} requests for {size} ranks");
    }
}

#[test]
fn a_join_timeout_is_linear_whoever_is_absent() {
    for (size, absent) in [(100, 0), (1000, 0), (100, 7), (1000, 7)] {
        run(&format!("a timeout for rank {absent}"), size, |rank, store| {
            // Rank 0 is the last to give up, so the others cannot leave the search to it.
            let timeout = if rank == 0 { LONG } else { 2 * SHORT };
            if rank != absent && rank != 50 {
                let error = attend(&store, rank, size, timeout).unwrap_err();
                assert_eq!(error.message(), format!("ranks {absent}, 50 did not join within 3s"));
            }
        });
    }
}

#[test]
fn another_rank_names_the_absent_if_the_first_to_try_has_stalled() {
    let store = Counting::default();
    std::thread::scope(|threads| {
        let waiting = threads.spawn(|| attend(&store, 1, 3, SHORT));
        store.get("early/1", LONG).unwrap();
        std::thread::sleep(SHORT / 3);
        store.set("early/absent", b"a rank that is suspended").unwrap();
        assert!(waiting.join().unwrap().unwrap_err().message().starts_with("ranks 0, 2 did not"));
    });
}

/// A backend that moves nothing, and on which `dead` is known to have died.
#[derive(Clone, Copy, Debug)]
struct Bereft {
    dead: Option<usize>,
}

impl Backend for Bereft {
    fn name(&self) -> &str {
        "bereft"
    }

    fn probe(&self, _: &GroupOptions) -> Result<String> {
        Ok(String::new())
    }

    fn connect(&self, _: &Connect) -> Result<Box<dyn Communicator>> {
        Ok(Box::new(*self))
    }
}

// SAFETY: it touches no buffer.
#[allow(unsafe_code)]
unsafe impl Communicator for Bereft {
    unsafe fn run(&self, _: &[Op<'_>], _: Context) -> Result<()> {
        Ok(())
    }

    fn abort(&self, _: &Error) {}

    fn failure(&self) -> Option<Error> {
        Some(Error::new(ErrorKind::PeerLost, "a rank died").with_peer(self.dead?))
    }
}

#[test]
fn a_shrink_is_linear_whoever_is_absent() {
    for size in [100, 1000] {
        for (absent, dead, wait) in [(0, Some(0), LONG), (7, None, 2 * SHORT)] {
            let formed = Barrier::new(size);
            run(&format!("forming, and a shrink without rank {absent}"), size, |rank, store| {
                // Not every rank knows of the death.
                let backends = Backends::new(Arc::new(Bereft { dead: dead.filter(|_| rank > 9) }));
                let world = Group::connect(backends, store, rank, size, GroupOptions::default());
                formed.wait();
                if rank != absent {
                    let rest = world.unwrap().shrink(wait).unwrap();
                    assert!(
                        rest.members().iter().copied().eq((0..size).filter(|&it| it != absent))
                    );
                }
            });
        }
    }
}
