//! What schedules take with the default settings, at real sizes: bytes, steps, messages and sockets.

use std::collections::BTreeSet;

use dist_core::DType;
use dist_core::OpKind::{self, *};

use super::case::{COLLECTIVES, Case, Counts, blocks, cyclic};

const MIB: usize = 1 << 20;

#[derive(Debug, Default)]
struct Cost {
    /// Sent to other hosts, by the busiest.
    bytes: usize,
    /// Of the rank with the most.
    steps: usize,
    /// The size that the mean message with a payload has.
    message_bytes: usize,
    /// The most messages that a host sends in all, and how many of its ranks send payloads.
    messages: usize,
    senders: usize,
    /// Of the rank with the most. Each peer on another host takes a stream and a control link, and
    /// the world's own links go to a power of two ahead and behind.
    descriptors: usize,
}

impl Case<'_> {
    /// A call whose largest buffer has about `bytes`.
    fn of_bytes(kind: OpKind, hosts: &[Vec<usize>], bytes: usize) -> Case<'_> {
        let case = Case::new(kind, hosts, bytes / 4);
        let parts = if matches!(kind, AllReduce | Reduce | Broadcast) { 1 } else { case.size };
        Case { count: (case.count / parts).max(1), ..case }
    }

    fn cost(&self) -> Cost {
        let mut host_of = vec![0; self.size];
        for (host, ranks) in self.hosts.iter().enumerate() {
            ranks.iter().for_each(|&rank| host_of[rank] = host);
        }
        let mut hosts = vec![(0, 0, BTreeSet::new()); self.hosts.len()];
        let (mut ranks, mut payloads) = (vec![(0, BTreeSet::new()); self.size], 0);
        self.run(false, |me, steps| {
            let ((bytes, messages, senders), (count, peers)) =
                (&mut hosts[host_of[me]], &mut ranks[me]);
            let is_remote = |it: &&(usize, _)| host_of[it.0] != host_of[me];
            for step in steps {
                *count += usize::from(step.has_round || step.sends.len() + step.receives.len() > 0);
                peers.extend(
                    step.sends.iter().chain(&step.receives).filter(is_remote).map(|it| it.0),
                );
                for (_, span) in step.sends.iter().filter(is_remote) {
                    (*bytes, *messages) = (*bytes + span.len, *messages + 1);
                    payloads += usize::from(span.len > 0);
                    senders.extend((span.len > 0).then_some(me));
                }
            }
        });
        let links = 2 * self.size.ilog2() as usize;
        Cost {
            bytes: hosts.iter().map(|it| it.0).max().unwrap(),
            steps: ranks.iter().map(|it| it.0).max().unwrap(),
            message_bytes: hosts.iter().map(|it| it.0).sum::<usize>() / payloads.max(1),
            messages: hosts.iter().map(|it| it.1).max().unwrap(),
            senders: hosts.iter().map(|it| it.2.len()).max().unwrap(),
            descriptors: ranks.iter().map(|it| 2 * it.1.len() + links).max().unwrap(),
        }
    }

    /// What the busiest host must send, whatever the algorithm. Halves are added up as `f32`.
    fn least_bytes(&self) -> usize {
        let (hosts, width) = (self.hosts.len(), self.dtype.size());
        let (count, wide) = (self.count, width.max(4));
        let sum = |of: &dyn Fn(usize) -> usize, ranks: &[usize]| {
            ranks.iter().map(|&it| of(it)).sum::<usize>()
        };
        let each =
            |of: &dyn Fn(usize) -> usize| Vec::from_iter(self.hosts.iter().map(|it| sum(of, it)));
        let most = |all: &[usize]| *all.iter().max().unwrap();
        let elsewhere = |it: &&Vec<usize>| !it.contains(&self.root());
        match self.kind {
            AllReduce => (width + wide) * count * (hosts - 1) / hosts,
            Reduce => wide * count,
            Broadcast => width * count,
            ReduceScatter => {
                let owned = each(&|rank| self.between(0, rank));
                wide * (owned.iter().sum::<usize>() - owned.iter().min().unwrap())
            }
            AllGather => {
                let owned = each(&|rank| self.between(rank, 0));
                width * most(&owned).max(owned.iter().sum::<usize>() * (hosts - 1) / hosts)
            }
            Gather => {
                width * count * self.hosts.iter().filter(elsewhere).map(Vec::len).max().unwrap()
            }
            Scatter => {
                width * count * self.hosts.iter().filter(elsewhere).map(Vec::len).sum::<usize>()
            }
            AllToAll => {
                let from = |here: &Vec<usize>| {
                    let others = self.hosts.iter().filter(|it| it[0] != here[0]).flatten();
                    others.map(|&to| sum(&|from| self.between(from, to), here)).sum()
                };
                width * most(&Vec::from_iter(self.hosts.iter().map(from)))
            }
            _ => 0,
        }
    }

    fn assert_least_bytes(&self) -> Cost {
        let (cost, least) = (self.cost(), self.least_bytes());
        assert!((least..=least * 11 / 10).contains(&cost.bytes), "{self:?}: {cost:?}, not {least}");
        cost
    }
}

#[test]
fn the_busiest_host_sends_within_a_tenth_of_the_least() {
    let sizes: [&[usize]; 8] = [
        &[4, 4],
        &[2, 2, 2],
        &[1, 7],
        &[1, 2, 5],
        &[8, 8, 1],
        &[3, 2, 2, 3, 2],
        &[1; 11],
        &[2; 23],
    ];
    let layouts = sizes.map(blocks).into_iter().chain([cyclic(8, 2), cyclic(6, 3), cyclic(17, 5)]);
    for hosts in layouts {
        for kind in COLLECTIVES {
            for counts in [Counts::Even, Counts::Uneven, Counts::Skewed] {
                Case { counts, ..Case::of_bytes(kind, &hosts, 3 * MIB) }.assert_least_bytes();
            }
            let halves = Case { dtype: DType::BF16, ..Case::of_bytes(kind, &hosts, 6 * MIB) };
            assert!(halves.cost().bytes <= halves.least_bytes() * 11 / 10, "{halves:?}");
        }
    }
}

fn check_large_calls(hosts: &[Vec<usize>], senders: usize) {
    for kind in COLLECTIVES.into_iter().filter(|&kind| kind != Barrier) {
        let case = Case::of_bytes(kind, hosts, 4 * MIB);
        let cost = case.assert_least_bytes();
        assert!(cost.steps <= 8 && cost.message_bytes >= 16 << 10, "{case:?}: {cost:?}");
        assert!(cost.senders >= senders && cost.descriptors < 300, "{case:?}: {cost:?}");
    }
}

/// A call of a few bytes takes a round, a message a host in each of log n steps, and a round.
fn check_small_calls(hosts: &[Vec<usize>]) {
    let log = hosts.len().ilog2() as usize;
    for kind in COLLECTIVES {
        let case = Case::of_bytes(kind, hosts, 8);
        let cost = case.cost();
        let messages = if kind == AllToAll { hosts.len() + 2 * log } else { log };
        assert!(cost.steps <= log + 2 && cost.messages <= messages, "{case:?}: {cost:?}");
        assert!(cost.descriptors < 150, "{case:?}: {cost:?}");
    }
}

/// `gather_value` is such a call too. Here each rank has nearly all for one other.
fn check_uneven_all_to_all(hosts: &[Vec<usize>]) {
    let case = Case { counts: Counts::Skewed, ..Case::of_bytes(AllToAll, hosts, 4 * MIB) };
    let cost = case.assert_least_bytes();
    assert!(cost.steps <= 16 && cost.descriptors < 400, "{case:?}: {cost:?}");
}

#[test]
#[ignore = "slow; CI runs it"]
fn sixteen_hosts_of_64_ranks() {
    let hosts = blocks(&[64; 16]);
    check_large_calls(&hosts, 8);
    check_small_calls(&hosts);
    check_uneven_all_to_all(&hosts);
}

#[test]
#[ignore = "slow; CI runs it"]
fn a_hundred_and_twenty_eight_hosts_of_8_ranks() {
    let hosts = blocks(&[8; 128]);
    check_large_calls(&hosts, 2);
    check_small_calls(&hosts);
    check_uneven_all_to_all(&hosts);
}

#[test]
#[ignore = "slow; CI runs it"]
fn sockets_stay_few_on_a_thousand_hosts_even_in_rank_order() {
    let hosts = cyclic(1021, 1021);
    for kind in [AllReduce, Reduce, Broadcast, AllGather, ReduceScatter] {
        for deterministic in [false, kind == AllReduce] {
            let case = Case { deterministic, ..Case::of_bytes(kind, &hosts, 2 * MIB) };
            let cost = case.cost();
            assert!(cost.descriptors < 400, "{case:?}: {cost:?}");
            assert!(
                deterministic || cost.bytes <= case.least_bytes() * 21 / 10,
                "{case:?}: {cost:?}"
            );
        }
    }
}
