//! What befalls a job: by a seed, or in a scenario with a name.

use std::time::Duration;

use crate::chaos::Random;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Event {
    Sleep(Duration),
    /// Until a group of this many ranks trains.
    Await(usize),
    KillHost(usize),
    KillLauncher(usize),
    KillRank(usize),
    StopRank(usize),
    Cut(usize),
    Mend(usize),
    /// These two hosts lose each other, and both still reach the rest and the store.
    Part(usize, usize),
    /// A new host, with this many ranks.
    Join(usize),
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub(super) enum Scenario {
    /// A host is killed, and a new one joins
    Killed,
    /// A host's link is cut, and a new host joins
    Cut,
    /// Node 0 is killed with one of three etcd members, and a new host joins
    Etcd,
}

#[derive(Debug)]
pub(super) struct Plan {
    /// How many each host has.
    pub(super) ranks: Vec<usize>,
    pub(super) replaces: bool,
    pub(super) has_etcd: bool,
    pub(super) steps: usize,
    pub(super) events: Vec<Event>,
}

impl Plan {
    pub(super) fn of(scenario: Scenario) -> Self {
        let (loss, has_etcd) = match scenario {
            Scenario::Killed => (Event::KillHost(1), false),
            Scenario::Cut => (Event::Cut(1), false),
            Scenario::Etcd => (Event::KillHost(0), true),
        };
        let events = vec![loss, Event::Await(4), Event::Join(2), Event::Await(6)];
        Self { ranks: vec![2; 3], replaces: false, has_etcd, steps: 1000, events }
    }

    pub(super) fn new(seed: u64, has_etcd: bool) -> Self {
        let mut random = Random(seed);
        let hosts = if has_etcd { 3 } else { 2 } + random.below(3);
        let ranks = Vec::from_iter((0..hosts).map(|_| 1 + random.below(2)));
        let (mut events, mut all) = (Vec::new(), hosts);
        for _ in 0..=random.below(4) {
            events.push(Event::Sleep(Duration::from_micros(random.magnitude(18) as u64)));
            // Node 0 has the store, unless etcd does. Now and then it is lost all the same.
            let first = usize::from(!has_etcd && random.below(20) > 0);
            let [host, other] = [(); 2].map(|()| first + random.below(all - first));
            events.push(match random.below(16) {
                0..=2 => Event::KillHost(host),
                3 => Event::KillLauncher(host),
                4 | 5 => Event::KillRank(random.below(all)),
                6 => Event::StopRank(random.below(all)),
                7..=9 => Event::Cut(host),
                10 if host != other => Event::Part(host, other),
                _ => Event::Join(1 + random.below(2)),
            });
            match events[events.len() - 1] {
                Event::Join(_) => all += 1,
                // About when the others give it up.
                Event::Cut(host) if random.below(2) == 0 => {
                    let pause = Duration::from_millis(random.below(3000) as u64);
                    events.extend([Event::Sleep(pause), Event::Mend(host)]);
                }
                _ => {}
            }
        }
        Self { ranks, replaces: random.below(2) == 0, has_etcd, steps: 80, events }
    }

    /// Whether `host` is killed or cut off, or its launcher is.
    pub(super) fn loses(&self, host: usize) -> bool {
        let events = [Event::KillHost(host), Event::KillLauncher(host), Event::Cut(host)];
        events.iter().any(|event| self.events.contains(event))
    }

    /// Whether the store is sure to last, and a rank with the weights, and a majority.
    pub(super) fn must_finish(&self) -> bool {
        let hosts = 0..self.ranks.len();
        let is_store_lost = match self.has_etcd {
            true => (0..3).filter(|&host| self.loses(host)).count() > 1,
            false => self.loses(0),
        };
        let count = |holds: fn(&Event) -> bool| self.events.iter().filter(|it| holds(it)).count();
        let killed = count(|it| matches!(it, Event::KillRank(_)));
        let stopped = count(|it| matches!(it, Event::StopRank(_)));
        // A rank that is cut off from its peers, but not for long enough to lose the store, has a vote.
        let is_mended = |&host: &usize| self.events.contains(&Event::Mend(host));
        let joined = self
            .events
            .iter()
            .filter_map(|it| if let Event::Join(ranks) = it { Some(*ranks) } else { None });
        let all = Vec::from_iter(self.ranks.iter().copied().chain(joined));
        let doubtful: usize = (0..all.len()).filter(is_mended).map(|host| all[host]).sum();
        let sound: usize =
            hosts.filter(|&host| !self.loses(host)).map(|host| self.ranks[host]).sum();
        let is_parted = count(|it| matches!(it, Event::Part(..))) > 0;
        !is_store_lost && !is_parted && sound > killed + 2 * stopped + doubtful
    }
}
