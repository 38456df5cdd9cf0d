//! Frames and bytes at 100 ranks and at 1,000.

use dist_core::backend::name_ranks;
use dist_core::{ErrorKind, OpKind};

use super::TIMEOUT;
use super::network::{Network, barrier};
use crate::control::Question;

/// Ten times the ranks have 10/7 of the links each, so n log n grows 14 times, and n² 100 times.
fn assert_scales(what: &str, most_bytes: usize, exchange: impl Fn(&mut Network, usize)) {
    let [small, large] = [100, 1000].map(|size| {
        let mut network = Network::formed(size, 0);
        exchange(&mut network, size);
        network.settle();
        println!("{what}, {size} ranks: {} frames, {} bytes", network.messages, network.bytes);
        (network.messages, network.bytes)
    });
    assert!(
        large.0 < 25 * small.0 && large.1 < most_bytes * small.1,
        "{what}: {small:?} {large:?}"
    );
}

/// All but the `absent` are in a barrier, and `askers` of them time out at once.
fn time_out(network: &mut Network, absent: &[usize], askers: usize) -> String {
    let size = network.ranks.len();
    for (me, rank) in network.ranks.iter_mut().enumerate() {
        rank.is_in_barrier = !absent.contains(&me);
        (rank.barriers, rank.pending) = (rank.is_in_barrier.into(), Some(format!("call {me}")));
    }
    for me in (0..size).filter(|me| !absent.contains(me)).take(askers) {
        let question = Question::Timeout { call: barrier(1), timeout: TIMEOUT };
        network.act(me, |protocol, now| protocol.ask(0, question, now));
    }
    network.settle();
    let message = network.ranks[1].failures[&0].message().to_owned();
    let first_line = format!("timed out after 60s waiting for {}\n", name_ranks(absent.to_vec()));
    assert!(message.starts_with(&first_line), "{message}");
    assert!(network.ranks.iter().all(|rank| rank.failures[&0].message() == message));
    message
}

#[test]
#[ignore = "slow; CI runs it"]
fn a_timeout_scales_whether_one_rank_asks_or_all() {
    for (what, askers) in [("one rank times out", 1), ("all time out", usize::MAX)] {
        assert_scales(what, 30, |network, _| {
            let absent = Vec::from_iter(40..60);
            let message = time_out(network, &absent, askers);
            assert!((40..56).all(|me| message.contains(&format!("is waiting in call {me};"))));
        });
    }
}

#[test]
#[ignore = "slow; CI runs it"]
fn a_timeout_scales_and_names_only_the_suspended_ranks() {
    assert_scales("all time out on suspended ranks", 30, |network, size| {
        let absent = Vec::from_iter([0].into_iter().chain(size / 2..size / 2 + size / 10));
        absent.iter().for_each(|&me| network.pause(me, TIMEOUT));
        assert!(time_out(network, &absent, usize::MAX).contains("it is suspended or cut off"));
    });
}

#[test]
#[ignore = "slow; CI runs it"]
fn timeouts_of_receives_scale_though_each_rank_waits_in_another_call() {
    assert_scales("all receives time out", 30, |network, size| {
        for me in 0..size {
            network.ranks[me].pending = Some(format!("call {me}"));
            let (kind, peer) = (OpKind::Recv, Some((me + 37) % size));
            let question = Question::Silence { kind, peer, tag: 0, timeout: TIMEOUT };
            network.act(me, |protocol, now| protocol.ask(0, question, now));
        }
        network.settle();
        for error in network.ranks.iter().map(|rank| &rank.failures[&0]) {
            let waits = format!("is waiting in call {};", error.peer().unwrap());
            assert!(error.message().contains(&waits), "{error}");
        }
    });
}

#[test]
#[ignore = "slow; CI runs it"]
fn exits_scale_with_a_cause_or_without() {
    assert_scales("all exit", 20, |network, size| (0..size).for_each(|me| network.exit(me)));
    assert_scales("all drop a group for a cause", 20, |network, size| {
        for me in 0..size {
            let cause = dist_core::Error::new(ErrorKind::Aborted, "in another group");
            network.ranks[me].failures.insert(1, cause);
            network.leave(me, 0);
        }
    });
}

#[test]
#[ignore = "slow; CI runs it"]
fn the_deaths_of_a_tenth_of_the_ranks_share_frames() {
    // Every rank must learn of every death, which may end a group of its own, so bytes do grow.
    assert_scales("a tenth die", 200, |network, size| {
        let pairs = (size / 10..2 * size / 10).map(|dead| [dead, dead + size / 2]);
        (1..).zip(pairs.clone()).for_each(|(id, pair)| network.form(id, &pair));
        pairs.clone().for_each(|[dead, _]| network.kill(dead));
        network.settle();
        for (id, [dead, other]) in (1..).zip(pairs) {
            assert_eq!(network.ranks[other].failures[&id].peer(), Some(dead));
        }
    });
}
