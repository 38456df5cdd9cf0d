use std::time::Duration;

use dist_core::{Error, ErrorKind, MemoryStore, Result, RollCall, Store};

const LONG: Duration = Duration::from_secs(60);

/// Runs one thread for each rank and size; each hands in its rank, and gets the sum plus that.
fn meet(
    store: &MemoryStore,
    callers: &[(usize, usize)],
    timeout: Duration,
) -> Vec<Result<(String, usize)>> {
    let call = |rank, size| {
        RollCall::new(store, rank, size, "here", timeout).run(rank, |cards: Vec<(_, usize)>| {
            let sum: usize = cards.iter().map(|(_, card)| card).sum();
            Ok(cards.iter().map(|(process, _)| sum + process.rank).collect())
        })
    };
    std::thread::scope(|threads| {
        let start = |&(rank, size)| threads.spawn(move || call(rank, size));
        let started: Vec<_> = callers.iter().map(start).collect();
        started.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[test]
fn each_rank_gets_its_answer_and_no_key_is_left() {
    let store = MemoryStore::new();
    let mut sessions = Vec::new();
    for _ in 0..3 {
        let met = meet(&store, &[(0, 3), (1, 3), (2, 3)], LONG);
        let (ids, answers): (Vec<_>, Vec<_>) = met.into_iter().map(Result::unwrap).unzip();
        assert_eq!(answers, [3, 4, 5]);
        assert!(ids.iter().all(|id| *id == ids[0]) && !sessions.contains(&ids[0]));
        assert_eq!(store.key_count(), 0);
        sessions.extend(ids);
    }
}

#[test]
fn the_keys_of_a_crashed_run_mislead_nobody() {
    let store = MemoryStore::new();
    std::thread::scope(|threads| {
        threads.spawn(|| meet(&store, &[(1, 2)], Duration::from_secs(2)));
        let crash = |_: Vec<(_, usize)>| -> Result<Vec<usize>> { panic!("rank 0 crashes") };
        let leader = RollCall::new(&store, 0, 2, "old", LONG);
        assert!(threads.spawn(move || leader.run(0, crash)).join().is_err());
    });
    let left_behind = store.key_count();
    assert!(left_behind > 0);
    std::thread::scope(|threads| {
        let early = threads.spawn(|| meet(&store, &[(1, 3), (2, 3)], LONG));
        // Rank 0 comes only when another rank has taken the dead session for a live one.
        while store.key_count() == left_behind {
            std::thread::yield_now();
        }
        let met = meet(&store, &[(0, 3)], LONG).into_iter().chain(early.join().unwrap());
        assert_eq!(met.map(|met| met.unwrap().1).collect::<Vec<_>>(), [3, 4, 5]);
    });
}

#[test]
fn rank_zeros_refusal_reaches_every_rank() {
    let (store, refusal) = (MemoryStore::new(), Error::new(ErrorKind::Config, "no"));
    std::thread::scope(|threads| {
        let follower = threads.spawn(|| meet(&store, &[(1, 2)], LONG));
        let refuse = |_: Vec<(_, usize)>| Err::<Vec<usize>, _>(refusal.clone());
        assert_eq!(RollCall::new(&store, 0, 2, "here", LONG).run(0, refuse), Err(refusal.clone()));
        assert_eq!(follower.join().unwrap(), [Err(refusal.clone().reported_by(0))]);
    });
}

/// Its user dies in the first long wait, which is rank 0's for ranks that are still to hear of an error.
#[derive(Debug)]
struct DiesWaiting<'a>(&'a MemoryStore);

impl Store for DiesWaiting<'_> {
    fn get(&self, key: &str, timeout: Duration) -> Result<Vec<u8>> {
        assert!(timeout < Duration::from_secs(1), "rank 0 crashes");
        self.0.get(key, timeout)
    }

    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.0.set(key, value)
    }

    fn try_get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        self.0.try_get(key)
    }

    fn add(&self, key: &str, delta: i64) -> Result<i64> {
        self.0.add(key, delta)
    }

    fn compare_set(&self, key: &str, expected: &[u8], desired: &[u8]) -> Result<Option<Vec<u8>>> {
        self.0.compare_set(key, expected, desired)
    }

    fn delete(&self, key: &str) -> Result<bool> {
        self.0.delete(key)
    }
}

#[test]
fn the_error_of_a_crashed_run_is_not_the_next_ones() {
    let store = MemoryStore::new();
    let dying = DiesWaiting(&store);
    std::thread::scope(|threads| {
        threads.spawn(|| meet(&store, &[(1, 2)], Duration::from_secs(1)));
        let leader = RollCall::new(&dying, 0, 3, "old", LONG);
        let crashed = threads.spawn(move || leader.run(0, |_: Vec<(_, usize)>| Ok(vec![0; 3])));
        assert!(crashed.join().is_err());
    });
    let left_behind = store.key_count();
    std::thread::scope(|threads| {
        let early = threads.spawn(|| meet(&store, &[(1, 3), (2, 3)], LONG));
        while store.key_count() == left_behind {
            std::thread::yield_now();
        }
        std::thread::sleep(Duration::from_millis(200));
        let met = meet(&store, &[(0, 3)], Duration::from_secs(10));
        let met = met.into_iter().chain(early.join().unwrap());
        assert_eq!(met.map(|met| met.unwrap().1).collect::<Vec<_>>(), [3, 4, 5]);
    });
}

/// Leases, of which rank 1's has passed to a successor by the time that anyone looks.
#[derive(Debug, Default)]
struct Succeeded(MemoryStore);

impl Store for Succeeded {
    fn lease(&self, key: &str, value: &[u8]) -> Result<Option<Vec<u8>>> {
        self.set(key, if key.ends_with("/1") { b"a successor" } else { value }).map(|()| None)
    }

    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.0.set(key, value)
    }

    fn get(&self, key: &str, timeout: Duration) -> Result<Vec<u8>> {
        self.0.get(key, timeout)
    }

    fn try_get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        self.0.try_get(key)
    }

    fn add(&self, key: &str, delta: i64) -> Result<i64> {
        self.0.add(key, delta)
    }

    fn compare_set(&self, key: &str, old: &[u8], new: &[u8]) -> Result<Option<Vec<u8>>> {
        self.0.compare_set(key, old, new)
    }

    fn delete(&self, key: &str) -> Result<bool> {
        self.0.delete(key)
    }
}

#[test]
fn a_successors_lease_does_not_hide_a_death() {
    let (store, leases) = (MemoryStore::new(), Succeeded::default());
    let call = |rank| {
        let roll_call = RollCall::new(&store, rank, 2, "here", LONG).with_leases(Some(&leases));
        roll_call.run((), |_| Ok(vec![(); 2])).unwrap_err()
    };
    std::thread::scope(|threads| {
        let ranks = [0, 1].map(|rank| threads.spawn(move || call(rank)));
        for error in ranks.map(|it| it.join().unwrap()) {
            assert_eq!((error.kind(), error.peer()), (ErrorKind::PeerLost, Some(1)), "{error}");
        }
    });
}
