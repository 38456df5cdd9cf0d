//! What every store must do. dist-etcd's tests use this file too.

use std::thread;
use std::time::{Duration, Instant};

use dist_core::{ErrorKind, RollCall, Store};
use dist_store::limits;

use crate::{LONG, SHORT};

/// `a` and `b` are two handles on one empty store.
pub(crate) fn check(a: &dyn Store, b: &dyn Store) {
    values_are_kept_exactly(a, b);
    counters_are_decimal_text(a, b);
    compare_set_tells_absent_from_empty(a, b);
    batches_keep_their_order(a, b);
    a_timeout_leaves_the_store_usable(a);
    a_waiting_get_blocks_nobody(a, b);
    racing_writers_lose_nothing(a, b);
    roll_calls_follow_each_other(a, b);
}

pub(crate) fn check_limits(store: &dyn Store, value_bytes: usize) {
    let (key, value) = ("k".repeat(limits::KEY_BYTES), vec![7; value_bytes]);
    store.set(&key, &value).unwrap();
    for refused in
        [store.set(&format!("{key}k"), b""), store.set(&key, &[&value[..], b"+"].concat())]
    {
        assert_eq!(refused.unwrap_err().kind(), ErrorKind::LimitExceeded);
    }
    assert!(store.get(&key, LONG).unwrap() == value);
    let refused = store.multi_write(&[(format!("{key}k"), None)]);
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::LimitExceeded);
    // More than one reply holds.
    assert!(store.multi_get(&vec![key; 5]).unwrap() == vec![value; 5]);
}

pub(crate) fn check_leases(holder: impl Store, other: &dyn Store) {
    for key in ["seat", "rewritten"] {
        assert_eq!(holder.lease(key, b"holder").unwrap(), None);
        for claimant in [&holder, other] {
            assert_eq!(claimant.lease(key, b"again").unwrap().unwrap(), b"holder");
        }
    }
    other.set("rewritten", b"other").unwrap();
    holder.set("left behind", b"holder").unwrap();
    drop(holder);
    crate::eventually(|| other.lease("seat", b"other").unwrap().is_none());
    let kept = other.multi_get(&["seat", "rewritten", "left behind"].map(String::from));
    assert_eq!(kept.unwrap(), [&b"other"[..], b"other", b"holder"]);
}

fn batches_keep_their_order(a: &dyn Store, b: &dyn Store) {
    let keys = Vec::from_iter((0..2500).map(|at| format!("batch/{at}")));
    let last = |at: usize| (!at.is_multiple_of(3)).then(|| at.to_string().repeat(20).into_bytes());
    let first = keys.iter().map(|key| (key.clone(), Some(vec![1; 100])));
    let second = keys.iter().enumerate().map(|(at, key)| (key.clone(), last(at)));
    a.multi_write(&Vec::from_iter(first.chain(second))).unwrap();
    let expected = Vec::from_iter((0..keys.len()).map(|at| last(at).unwrap_or_default()));
    assert!(b.multi_get(&keys).unwrap() == expected);
    assert_eq!([0, 1].map(|at| b.try_get(&keys[at]).unwrap()), [0, 1].map(last));
    b.multi_write(&Vec::from_iter(keys.into_iter().map(|key| (key, None)))).unwrap();
    assert_eq!((a.multi_get(&[]), a.try_get("batch/1")), (Ok(Vec::new()), Ok(None)));
}

fn values_are_kept_exactly(a: &dyn Store, b: &dyn Store) {
    let every_byte: Vec<u8> = (0..=255).cycle().take(200_000).collect();
    for key in ["", "plain", "/with//slashes/", "späce \0\n"] {
        assert_eq!(b.try_get(key).unwrap(), None);
        for value in [&every_byte[..], b"", b"x"] {
            a.set(key, value).unwrap();
            assert_eq!(b.try_get(key).unwrap().as_deref(), Some(value));
            assert_eq!(b.get(key, Duration::ZERO).unwrap(), value);
        }
        assert!(b.delete(key).unwrap());
        assert!(!a.delete(key).unwrap());
        assert_eq!(a.try_get(key).unwrap(), None);
    }
}

fn counters_are_decimal_text(a: &dyn Store, b: &dyn Store) {
    assert_eq!(a.add("count", 5).unwrap(), 5);
    assert_eq!(b.add("count", -7).unwrap(), -2);
    assert_eq!(a.get("count", LONG).unwrap(), b"-2");
    a.set("count", i64::MAX.to_string().as_bytes()).unwrap();
    assert_eq!(b.add("count", 1).unwrap(), i64::MIN);
    for text in [&b"12 monkeys"[..], b""] {
        a.set("count", text).unwrap();
        assert_eq!(a.add("count", 1).unwrap_err().kind(), ErrorKind::InvalidArgument);
        assert_eq!(a.get("count", LONG).unwrap(), text);
    }
}

fn compare_set_tells_absent_from_empty(a: &dyn Store, b: &dyn Store) {
    let texts = ["", "x", "y"];
    for before in [None, Some(""), Some("x")] {
        for (expected, desired) in texts.into_iter().flat_map(|e| texts.map(|d| (e, d))) {
            a.delete("cas").unwrap();
            before.inspect(|value| a.set("cas", value.as_bytes()).unwrap());
            let after = if before.unwrap_or("") == expected { Some(desired) } else { before };
            let reply = b.compare_set("cas", expected.as_bytes(), desired.as_bytes()).unwrap();
            assert_eq!(reply.as_deref(), after.map(str::as_bytes), "{before:?} {expected:?}");
            assert_eq!(a.try_get("cas").unwrap(), reply);
        }
    }
}

fn a_timeout_leaves_the_store_usable(store: &dyn Store) {
    for timeout in [Duration::ZERO, SHORT] {
        let start = Instant::now();
        let error = store.get("never", timeout).unwrap_err();
        assert!(start.elapsed() >= timeout);
        assert_eq!(error.kind(), ErrorKind::Timeout);
        assert!(error.message().contains("never"), "{error}");
    }
    store.set("never", b"after all").unwrap();
    assert_eq!(store.get("never", Duration::MAX).unwrap(), b"after all");
}

fn a_waiting_get_blocks_nobody(a: &dyn Store, b: &dyn Store) {
    thread::scope(|scope| {
        let waits = ["by set", "by add", "by cas"].map(|key| scope.spawn(|| a.get(key, LONG)));
        thread::sleep(SHORT);
        // PyTorch's server wakes the waiter here, though the key stays absent.
        assert_eq!(b.compare_set("by cas", b"other", b"0").unwrap(), None);
        thread::sleep(SHORT);
        a.set("by set", b"1").unwrap();
        a.add("by add", 2).unwrap();
        b.compare_set("by cas", b"", b"3").unwrap();
        assert_eq!(waits.map(|wait| wait.join().unwrap().unwrap()), [b"1", b"2", b"3"]);
    });
}

fn racing_writers_lose_nothing(a: &dyn Store, b: &dyn Store) {
    let race = |store: &dyn Store, me: u8| {
        let winner = store.compare_set("claim", b"", &[me]).unwrap();
        let mut tickets = Vec::new();
        for _ in 0..25 {
            // Timeouts that race with the write must leave no stray reply behind.
            _ = store.get(&format!("ticket {}", tickets.last().unwrap_or(&0) + 1), SHORT / 100);
            tickets.push(store.add("tickets", 1).unwrap());
            store.set(&format!("ticket {}", tickets.last().unwrap()), b"").unwrap();
        }
        (winner, tickets)
    };
    let results = thread::scope(|scope| {
        let racers = [(a, 0), (a, 1), (b, 2), (b, 3)];
        racers.map(|(store, me)| scope.spawn(move || race(store, me))).map(|t| t.join().unwrap())
    });
    assert!(results.iter().all(|(winner, _)| winner.is_some() && *winner == results[0].0));
    let mut tickets: Vec<i64> = results.into_iter().flat_map(|(_, tickets)| tickets).collect();
    tickets.sort_unstable();
    assert_eq!(tickets, (1..=100).collect::<Vec<_>>());
}

fn roll_calls_follow_each_other(a: &dyn Store, b: &dyn Store) {
    thread::scope(|scope| {
        for (rank, store) in [a, b, b].into_iter().enumerate() {
            scope.spawn(move || {
                for round in 0..3 {
                    let call = RollCall::new(store, rank, 3, "host", LONG);
                    let total =
                        |cards: Vec<(_, usize)>| Ok(vec![cards.iter().map(|c| c.1).sum(); 3]);
                    let (_, answer): (_, usize) = call.run(rank + round, total).unwrap();
                    assert_eq!(answer, 3 + 3 * round);
                }
            });
        }
    });
}
