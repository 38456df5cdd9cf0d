//! Which nodes take part in the next attempt, in what order, and which are turned away.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use dist_core::auth::random_id;
use dist_core::backend::name_ranks;
use dist_core::{Error, ErrorKind, Result};
use dist_env::MAX_WORLD_SIZE;

use super::coordinator::Coordinator;
use super::history::{Decision, Dismissal, Plan, Terms};
use super::inbox::Arrival;
use crate::Outcome;

/// The nodes that are present, as a plan made now would have them.
#[derive(Default)]
pub(super) struct Choice<'a> {
    pub(super) chosen: Vec<&'a Arrival>,
    refused: Vec<(&'a Arrival, Error)>,
}

impl Coordinator<'_> {
    fn last_rank(&self, arrival: &Arrival) -> Option<usize> {
        self.history.round.as_ref()?.node_rank(arrival.node)
    }

    pub(super) fn choose(&self) -> Choice<'_> {
        let round = self.history.round.as_ref();
        let mut present = Vec::from_iter(self.present());
        present.sort_by_key(|it| {
            (self.last_rank(it).is_none(), it.card.terms.is_none(), it.card.node_rank.is_none())
        });
        let (mut choice, mut claims) = (Choice::default(), HashMap::new());
        for arrival in present {
            let Some(terms) = arrival.card.terms else {
                choice.chosen.extend(round.map(|_| arrival));
                continue;
            };
            let rival = arrival.card.node_rank.and_then(|rank| Some((rank, *claims.get(&rank)?)));
            let odds = round.and_then(|round| differ(round.plan.terms, "in the job", arrival));
            if let Some(error) = odds.or(rival.map(|(rank, it)| doubled(rank, it, arrival))) {
                choice.refused.push((arrival, error));
                continue;
            }
            let is_new = self.last_rank(arrival).is_none();
            let is_full = choice.chosen.len() >= terms.most;
            let is_fixed = terms.least == terms.most;
            if is_new && is_fixed && round.is_some_and(|round| round.is_running()) {
                choice.refused.push((arrival, too_many(terms.most)));
            } else if !is_new || !is_full {
                claims.extend(arrival.card.node_rank.map(|rank| (rank, arrival)));
                choice.chosen.push(arrival);
            }
        }
        choice
    }

    pub(super) fn refusals(&self) -> Vec<Dismissal> {
        let round = self.history.round.as_ref();
        if round.is_some_and(|round| round.stop.is_some() && round.restart.is_none()) {
            return Vec::new();
        }
        // It may have come to replace a node whose lease has yet to end.
        let may_restart = round.is_some_and(|it| {
            it.restart.is_some() || it.plan.restarts < it.plan.terms.max_restarts
        });
        let patience = match may_restart || self.link.is_on_etcd() {
            true => self.link.me.client.keepalive + Duration::from_secs(2),
            false => Duration::ZERO,
        };
        let mut refused = self.choose().refused;
        refused.retain(|(it, _)| it.at.elapsed() >= patience);
        for it in self.present().filter(|it| round.is_none() && it.card.terms.is_none()) {
            let time = it.card.join_timeout;
            if it.at.elapsed() >= time {
                let message = format!(
                    "no job was running to join within {time:?}; check the address and --rdzv-id"
                );
                refused.push((it, Error::new(ErrorKind::Timeout, message)));
            }
        }
        let dismiss = |(it, error): (&Arrival, _)| Dismissal {
            node: it.node,
            error: Some(error),
            loss: None,
        };
        refused.into_iter().map(dismiss).collect()
    }

    /// The next attempt, or the job's end if there can be none.
    pub(super) fn plan(&mut self) -> Result<Option<Decision>> {
        let fail = |error| Ok(Some(Decision::End(Outcome::troubled(error))));
        let (round, chosen) = (self.history.round.as_ref(), self.choose().chosen);
        let Some(first) = chosen.first() else { return Ok(None) };
        let Some(terms) = round.map(|it| it.plan.terms).or(first.card.terms) else {
            return Ok(None);
        };
        let restart = round.and_then(|round| round.restart);
        let waited = |it: &Arrival| restart.map_or(it.at, |(_, at)| at.max(it.at)).elapsed();
        // A node that has only just come does not decide when a job gives up.
        let mut owners = chosen.iter().filter(|it| round.is_none() || self.last_rank(it).is_some());
        let impatient = owners.find(|it| waited(it) >= it.card.join_timeout);
        let since = self.enough_since.unwrap_or_else(Instant::now);
        let is_enough = chosen.len() >= terms.least;
        let is_time = chosen.len() >= terms.most
            || is_enough && (impatient.is_some() || since.elapsed() >= self.link.me.last_call);

        // Where all can be expected, they first come, so that all are told.
        let sizes = |it: Terms| (it.least, it.most);
        let is_told = |it: &&Arrival| is_time || it.card.terms.map(sizes) != Some(sizes(terms));
        let whose = format!("for {}", name(first));
        let odds = self.present().filter(is_told).find_map(|it| differ(terms, &whose, it));
        if let Some(error) = odds.filter(|_| round.is_none()) {
            return fail(error);
        }
        if !is_time {
            let Some(time) = impatient.map(|it| it.card.join_timeout) else {
                self.enough_since = is_enough.then_some(since);
                return Ok(None);
            };
            let places = self.arrange(&chosen, terms.least);
            let absent = name_ranks((0..terms.least).filter(|&rank| places[rank].is_none()));
            let message =
                format!("{} did not join within {time:?}", absent.replace("rank", "node"));
            return fail(Error::new(ErrorKind::Timeout, message));
        }
        let world_size = chosen.iter().fold(0usize, |sum, it| sum.saturating_add(it.card.nproc));
        if world_size > MAX_WORLD_SIZE {
            let message = format!("{world_size} workers are past the limit of {MAX_WORLD_SIZE}");
            return fail(Error::new(ErrorKind::LimitExceeded, message));
        }
        let nodes = Vec::from_iter(self.arrange(&chosen, chosen.len()).into_iter().flatten());
        Ok(Some(Decision::Plan(Plan {
            session: round.map_or_else(random_id, |round| Ok(round.plan.session.clone()))?,
            terms,
            restarts: restart.map_or(0, |(restarts, _)| restarts),
            pytorch_store: nodes[0].card.pytorch_store.clone(),
            nodes: nodes.iter().map(|it| (it.node, it.card.nproc)).collect(),
        })))
    }

    /// Gives each node the rank that it asked for, or else the one that it had, or else a free one.
    fn arrange<'a>(&self, chosen: &[&'a Arrival], count: usize) -> Vec<Option<&'a Arrival>> {
        let (mut places, mut rest) = (vec![None; count], chosen.to_vec());
        let mut place = |rank: Option<usize>, arrival| {
            let free = rank.and_then(|rank| places.get_mut(rank)).filter(|it| it.is_none());
            free.map(|free| *free = Some(arrival)).is_some()
        };
        rest.retain(|&it| !place(it.card.node_rank, it));
        rest.retain(|&it| !place(self.last_rank(it), it));
        let free = places.iter_mut().filter(|place| place.is_none());
        free.zip(rest).for_each(|(place, arrival)| *place = Some(arrival));
        places
    }
}

fn name(arrival: &Arrival) -> String {
    format!("pid {} on {}", arrival.card.pid, arrival.card.host)
}

fn differ(terms: Terms, whose: &str, other: &Arrival) -> Option<Error> {
    let theirs = other.card.terms.filter(|theirs| *theirs != terms)?;
    let nnodes = |it: Terms| match it.least == it.most {
        true => it.most.to_string(),
        false => format!("{}:{}", it.least, it.most),
    };
    let (flag, [ours, theirs]) = match [terms, theirs].map(nnodes) {
        [a, b] if a == b => {
            ("--max-restarts", [terms, theirs].map(|it| it.max_restarts.to_string()))
        }
        sizes => ("--nnodes", sizes),
    };
    let message = format!("mismatch: {flag} is {ours} {whose}, but {theirs} for {}", name(other));
    Some(Error::new(ErrorKind::Mismatch, message))
}

fn doubled(rank: usize, first: &Arrival, second: &Arrival) -> Error {
    let message = format!(
        "two launchers claim node rank {rank}: {} and {}; give each node its own --node-rank, and \
         each job its own port or --rdzv-id",
        name(first),
        name(second)
    );
    Error::new(ErrorKind::Mismatch, message)
}

pub(super) fn too_many(count: usize) -> Error {
    let message = format!(
        "the job has its {count} nodes already; start exactly --nnodes launchers, and give each \
         job its own port or --rdzv-id. To add a node to a running job, pass --join"
    );
    Error::new(ErrorKind::Mismatch, message)
}
