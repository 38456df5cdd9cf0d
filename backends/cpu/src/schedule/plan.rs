//! Who reduces with whom.
//!
//! A reduction goes down through levels of small teams and comes back up. The first level is a
//! host's ranks; the others cut the hosts by factors of their number. A rank talks to its
//! teammates only, so it needs O(log n) sockets.

use crate::config::Tuning;

/// The most ranks that all talk to each other, for large and for small messages.
pub(super) const WIDEST_TEAM: usize = 8;
const WIDEST_QUICK_TEAM: usize = 4;

/// The team of one rank at one level.
#[derive(Debug)]
pub(super) struct Team {
    pub(super) members: Vec<usize>,
    /// This rank's index in `members`.
    pub(super) me: usize,
    /// The first so many members each take a piece to the next level. The others wait.
    pub(super) owners: usize,
}

#[derive(Debug)]
pub(super) struct Plan {
    /// This rank's teams, down to the last level or to the one where it owns nothing.
    pub(super) teams: Vec<Team>,
    /// Whether the only team is the whole group, in rank order.
    pub(super) is_flat: bool,
}

/// What one rank needs to know of its group to schedule any call.
#[derive(Debug)]
pub(crate) struct Plans {
    pub(super) rank: usize,
    pub(super) size: usize,
    pub(super) deterministic: bool,
    pub(super) chunk_bytes: usize,
    pub(super) small_bytes: usize,
    pub(super) small: Plan,
    pub(super) large: Plan,
}

impl Plans {
    /// `hosts` lists the ranks of each host, in order.
    pub(crate) fn new(
        rank: usize,
        hosts: &[Vec<usize>],
        tuning: &Tuning,
        deterministic: bool,
    ) -> Self {
        let size = hosts.iter().map(Vec::len).sum();
        let fewest = hosts.iter().map(Vec::len).min().unwrap_or(1);
        let plan = |owners, widest| match deterministic {
            true => Plan::flat(rank, size),
            false => Plan::layered(rank, hosts, owners, widest),
        };
        Self {
            rank,
            size,
            deterministic,
            chunk_bytes: tuning.tcp_chunk_bytes,
            small_bytes: tuning.tcp_one_shot_bytes,
            small: plan(1, WIDEST_QUICK_TEAM),
            large: plan(fewest, WIDEST_TEAM),
        }
    }
}

impl Plan {
    fn flat(rank: usize, size: usize) -> Self {
        Self {
            teams: vec![Team { members: (0..size).collect(), me: rank, owners: size }],
            is_flat: true,
        }
    }

    /// `owners` ranks of each host go on to the other hosts, in teams of at most `widest`.
    fn layered(rank: usize, hosts: &[Vec<usize>], owners: usize, widest: usize) -> Self {
        let (host, local) = (hosts.iter().enumerate())
            .find_map(|(host, ranks)| Some((host, ranks.binary_search(&rank).ok()?)))
            .expect("every rank is on a host");
        let (kept, factors) = (1..=hosts.len())
            .rev()
            .find_map(|kept| Some((kept, factorise(kept, widest)?)))
            .expect("1 has no factors");
        let has_local_level = hosts.iter().any(|ranks| ranks.len() > 1);
        let is_flat = !has_local_level && kept == hosts.len() && factors.len() == 1;

        let mut teams = Vec::new();
        if has_local_level {
            teams.push(Team { members: hosts[host].clone(), me: local, owners });
            if local >= owners {
                return Self { teams, is_flat };
            }
        }
        let counterpart = |host: usize| hosts[host][local];
        if kept < hosts.len() {
            // The hosts that the factors leave over hand their share to the first ones.
            let members = (host % kept..hosts.len()).step_by(kept).map(counterpart).collect();
            teams.push(Team { members, me: host / kept, owners: 1 });
            if host >= kept {
                return Self { teams, is_flat };
            }
        }
        let mut stride = 1;
        for factor in factors {
            let me = host / stride % factor;
            let members =
                (0..factor).map(|i| counterpart(host - me * stride + i * stride)).collect();
            teams.push(Team { members, me, owners: factor });
            stride *= factor;
        }
        Self { teams, is_flat }
    }
}

/// Factors of at most `widest` whose product is `number`, if there are such.
fn factorise(mut number: usize, widest: usize) -> Option<Vec<usize>> {
    let mut factors = Vec::new();
    while number > 1 {
        let factor = (2..=widest).rev().find(|&factor| number.is_multiple_of(factor))?;
        factors.push(factor);
        number /= factor;
    }
    Some(factors)
}
