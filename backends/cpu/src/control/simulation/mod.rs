//! The protocol in virtual time: a fault strikes after each step of an exchange in turn.

mod network;
mod scale;

use std::time::Duration;

use dist_core::{Error, ErrorKind, OpKind};
use network::{Network, barrier};

use super::Question;
use crate::members::GroupId;

const SIZE: usize = 7;
/// By id. Group 1 is the one that is busy, and rank 6 is in no subgroup.
const GROUPS: [&[usize]; 4] = [&[0, 1, 2, 3, 4, 5, 6], &[5, 0, 3, 2], &[1, 2, 4], &[4, 5]];
const TIMEOUT: Duration = Duration::from_secs(60);

fn groups() -> impl Iterator<Item = (GroupId, &'static [usize])> {
    (0..).zip(GROUPS)
}

/// Every member of every group waits for the next one, as in a ring that has stalled.
fn watch_rings(network: &mut Network) {
    for (id, peers) in groups() {
        for (&me, &next) in peers.iter().zip(peers.iter().cycle().skip(1)) {
            network.act(me, |protocol, _| protocol.watch(id, next));
        }
    }
}

/// Rank 0 aborts group 1.
fn abort(network: &mut Network) {
    watch_rings(network);
    network.act(0, |protocol, _| protocol.fail(1, &Error::new(ErrorKind::Aborted, "on purpose")));
}

/// All of group 1 but rank 3 are in a barrier, and rank 0 times out.
fn time_out(network: &mut Network) {
    watch_rings(network);
    [5, 0, 2].into_iter().for_each(|me| network.ranks[me].barriers = 1);
    let question = Question::Timeout { call: barrier(1), timeout: TIMEOUT };
    network.act(0, |protocol, now| protocol.ask(1, question, now));
}

/// Runs `exchange` once for each of its steps, with `fault` after that step, and then `check`s.
fn at_every_step(
    exchange: fn(&mut Network),
    fault: impl Fn(&mut Network),
    check: impl Fn(&Network),
) {
    for (seed, steps) in (0..=u8::MAX).cycle().zip(0..) {
        let mut network = Network::formed(SIZE, seed);
        groups().skip(1).for_each(|(id, peers)| network.form(id, peers));
        exchange(&mut network);
        let is_over = (0..steps).any(|_| !network.step());
        fault(&mut network);
        network.settle();
        check(&network);
        if is_over {
            return assert!(steps > 10, "only {steps} steps");
        }
    }
}

/// Each running member of each group, and how the group has failed there.
fn outcomes(network: &Network) -> impl Iterator<Item = (GroupId, usize, Option<&Error>)> {
    let all = groups().flat_map(|(id, peers)| peers.iter().map(move |&me| (id, me)));
    let running = all.filter(|&(_, me)| network.is_running(me));
    running.map(|(id, me)| (id, me, network.ranks[me].failures.get(&id)))
}

fn holds(id: GroupId, peer: usize) -> bool {
    GROUPS[id as usize].contains(&peer)
}

/// The groups that hold one of `victims` name one, and the others live. `busy` may fail anyhow.
fn assert_lost(network: &Network, victims: &[usize], busy: Option<GroupId>) {
    for (id, me, failure) in outcomes(network) {
        let is_hit = victims.iter().any(|&victim| holds(id, victim));
        let names_victim = failure.is_some_and(|it| {
            it.kind() == ErrorKind::PeerLost && it.peer().is_some_and(|it| victims.contains(&it))
        });
        let is_right = match is_hit {
            _ if busy == Some(id) => failure.is_some() || !is_hit,
            true => names_victim,
            false => failure.is_none(),
        };
        assert!(is_right, "group {id} on rank {me} without {victims:?}: {failure:?}");
    }
}

#[test]
fn a_death_or_a_cut_fails_the_groups_of_that_rank_and_no_other() {
    for (exchange, busy) in
        [(watch_rings as fn(&mut _), None), (abort, Some(1)), (time_out, Some(1))]
    {
        for (victim, fault) in
            (0..SIZE).flat_map(|it| [Network::kill, Network::cut].map(|f| (it, f)))
        {
            at_every_step(exchange, |it| fault(it, victim), |it| assert_lost(it, &[victim], busy));
        }
    }
}

#[test]
fn a_second_death_during_the_news_of_the_first_hides_neither() {
    let first = |network: &mut Network| {
        watch_rings(network);
        network.kill(3);
    };
    for victim in [0, 1, 2, 4, 5, 6] {
        at_every_step(first, |it| it.kill(victim), |it| assert_lost(it, &[3, victim], None));
    }
}

#[test]
fn a_reset_fails_the_groups_that_hold_both_ends_and_blames_neither() {
    for (a, b) in [(0, 2), (4, 5), (1, 2), (0, 6)] {
        let check = |network: &Network| {
            for (id, me, failure) in outcomes(network) {
                let ends = [a, b].map(|it| format!("rank {it} (host, pid {})", 100 + it));
                let wanted =
                    format!("the connection between {} and {} was reset", ends[0], ends[1]);
                let wanted = (holds(id, a) && holds(id, b)).then_some((&*wanted, None));
                let found = failure.map(|it| (it.message(), it.peer()));
                assert_eq!(found, wanted, "group {id} on rank {me}");
            }
        };
        at_every_step(watch_rings, |it| it.reset(a, b), check);
    }
}

#[test]
fn a_failure_reaches_its_group_alone_past_ranks_that_pause_or_exit() {
    let check = |network: &Network| {
        for (id, me, failure) in outcomes(network) {
            let found = failure.map(|it| (it.kind(), it.reporter()));
            let wanted = (id == 1).then_some((ErrorKind::Aborted, (me != 0).then_some(0)));
            assert_eq!(found, wanted, "group {id} on rank {me}");
        }
    };
    for victim in 0..SIZE {
        at_every_step(abort, |it| it.pause(victim, 2 * TIMEOUT), check);
        at_every_step(abort, |it| it.exit(victim), check);
    }
}

#[test]
fn an_exit_fails_nothing_and_reaches_those_who_watch() {
    for victim in 0..SIZE {
        let check = |network: &Network| {
            assert!(outcomes(network).all(|(_, _, failure)| failure.is_none()));
            for (id, peers) in groups().filter(|&(id, _)| holds(id, victim)) {
                let place = peers.iter().position(|&peer| peer == victim).unwrap();
                let watcher = peers[(place + peers.len() - 1) % peers.len()];
                assert!(network.ranks[watcher].protocol.has_left(id, victim), "group {id}");
            }
        };
        at_every_step(watch_rings, |it| it.exit(victim), check);
    }
}

#[test]
fn a_timeout_names_the_absent_rank_whether_it_runs_or_pauses() {
    let check = |network: &Network| {
        for (id, me, failure) in outcomes(network) {
            let wanted = (id == 1).then_some((ErrorKind::Timeout, Some(3)));
            assert_eq!(failure.map(|it| (it.kind(), it.peer())), wanted, "group {id} on rank {me}");
        }
    };
    for paused in [3, 1, 4, 6] {
        at_every_step(time_out, |it| it.pause(paused, TIMEOUT), check);
    }
}

#[test]
fn a_send_that_times_out_blames_a_suspended_rank_and_none_that_has_left() {
    for (size, leavers, suspended) in [(7, 2..3, Some(5)), (7, 2..7, None), (40, 2..39, Some(39))] {
        for seed in 0..20 {
            let mut network = Network::formed(size, seed);
            // They leave in good order, or for a cause that names somebody else.
            let cause = Error::new(ErrorKind::Timeout, "in another group").with_peer(1);
            network.ranks[2].failures.extend((seed % 2 == 0).then_some((9, cause)));
            leavers.clone().for_each(|me| network.exit(me));
            network.settle();
            suspended.inspect(|&me| network.pause(me, TIMEOUT));
            network.ranks[1].pending = Some("a barrier on another group".into());
            let (kind, peer) = (OpKind::Send, Some(1));
            let question = Question::Silence { kind, peer, tag: 0, timeout: TIMEOUT };
            network.act(0, |protocol, now| protocol.ask(0, question, now));
            network.settle();
            let error = &network.ranks[0].failures[&0];
            assert_eq!(error.peer(), suspended.or(peer), "{error}");
            assert_eq!(error.message().lines().count(), 2 + suspended.iter().count(), "{error}");
            assert!(
                error.message().contains("is waiting in a barrier on another group"),
                "{error}"
            );
        }
    }
}

#[test]
fn where_rank_0_never_hands_the_roster_down_the_first_to_give_up_names_it() {
    let mut network = Network::new(SIZE, 0);
    network.kill(0);
    for me in (1..SIZE).rev() {
        network
            .act(me, |protocol, now| protocol.ask(0, Question::Forming { timeout: TIMEOUT }, now));
    }
    while network.ranks.iter().all(|rank| rank.failures.is_empty()) {
        assert!(network.step());
    }
    let first = network.ranks.iter().find_map(|rank| rank.failures.get(&0));
    assert_eq!(first.and_then(Error::peer), Some(0));
}

#[test]
fn a_rank_that_dies_between_dialling_and_handing_the_roster_down_is_named() {
    let mut network = Network::new(SIZE, 0);
    network.reach(0, 1);
    network.kill(0);
    network.settle();
    let error = &network.ranks[1].failures[&0];
    assert!(error.peer() == Some(0) && error.message().contains("hung up"), "{error}");
}

#[test]
fn groups_form_and_go_without_a_message() {
    let mut network = Network::formed(SIZE, 0);
    for id in 1..1000 {
        network.form(id, GROUPS[1]);
        GROUPS[1].iter().for_each(|&me| network.leave(me, id));
    }
    network.settle();
    assert_eq!(network.messages, 0);
}

#[test]
#[ignore = "slow; CI runs it"]
fn news_costs_each_rank_a_logarithmic_number_of_messages() {
    let abort = |network: &mut Network| {
        network.act(1, |protocol, _| protocol.fail(0, &Error::new(ErrorKind::Aborted, "")));
    };
    for size in [16, 160, 1600_usize] {
        for fault in [abort, |network: &mut Network| network.kill(1)] {
            let mut network = Network::formed(size, 0);
            fault(&mut network);
            network.settle();
            assert!((2..size).all(|me| network.ranks[me].failures.contains_key(&0)));
            let most = size * 2 * size.next_power_of_two().ilog2() as usize;
            assert!(network.messages <= most, "{} messages among {size}", network.messages);
        }
    }
}
