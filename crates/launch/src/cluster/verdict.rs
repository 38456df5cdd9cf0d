//! Which nodes an attempt has lost, when it stops, and what comes of it.

use std::time::Duration;

use dist_core::{Error, ErrorKind};

use super::abridge;
use super::coordinator::Coordinator;
use super::history::{Cause, Decision, Dismissal, Loss, Round, Seat};
use super::inbox::{Arrival, Report};
use crate::guard::PATIENCE;
use crate::{Outcome, signals};

/// How long a node may take to report after a stop, beyond its grace and the keepalive.
const WINDING_UP: Duration = Duration::from_secs(30);

impl Coordinator<'_> {
    fn report(&self, round: &Round, seat: &Seat) -> Option<&Report> {
        self.inbox.reports.get(&(round.attempt, seat.node)).filter(|_| seat.loss.is_none())
    }

    /// Whether `rank` succeeded, once it has exited.
    fn exit(&self, round: &Round, rank: usize) -> Option<bool> {
        self.inbox.exits.get(&(round.attempt, rank)).copied()
    }

    fn has_workers(&self, round: &Round, seat: &Seat) -> bool {
        seat.ranks().any(|rank| self.exit(round, rank).is_none())
    }

    fn has_success(&self, round: &Round) -> bool {
        let mut members = round.seats.iter().flat_map(|seat| round.members(seat));
        members.any(|rank| self.exit(round, rank) == Some(true))
    }

    /// The nodes that are lost, or have no more to do with the job.
    pub(super) fn departures(&self) -> Vec<Dismissal> {
        self.present().filter_map(|it| self.departure(it)).collect()
    }

    fn departure(&self, arrival: &Arrival) -> Option<Dismissal> {
        let Arrival { node, card, .. } = arrival;
        let is_absent = self.absent.contains(node);
        let lost = |loss| {
            let message = "the job has gone on without this node, which was out of reach too long";
            Dismissal { node: *node, error: Some(Error::new(ErrorKind::PeerLost, message)), loss }
        };
        let round = self.history.round.as_ref().filter(|round| round.restart.is_none());
        let Some((round, node_rank)) = round.and_then(|it| Some((it, it.node_rank(*node)?))) else {
            return is_absent.then(|| lost(None));
        };
        let seat = &round.seats[node_rank];
        let loss = |why: &str, is_allowed| {
            let (host, pid) = (&card.host, card.pid);
            let message =
                format!("lost the launcher of node {node_rank} ({host}, pid {pid}): {why}");
            Loss { error: Error::new(ErrorKind::PeerLost, message), is_allowed }
        };
        let Some(Report { outcome, .. }) = self.report(round, seat) else {
            return (is_absent || self.hangs(round, seat, arrival)).then(|| {
                let failed = round.members(seat).filter(|&it| self.exit(round, it) != Some(true));
                let is_allowed = failed.count().max(1) <= card.max_failures;
                let loss = loss("it was killed, hangs, or cannot be reached", is_allowed);
                lost(round.is_member(seat).then_some(loss))
            });
        };
        let leaves = |loss| Some(Dismissal { node: *node, error: None, loss });
        if !round.is_member(seat) && (round.is_running() || outcome.is_final()) {
            return leaves(None);
        }
        // As under torchrun, a signal takes one node out of an elastic job.
        let (terms, hosts) = (round.plan.terms, *node == self.link.node && !self.link.is_on_etcd());
        let may_leave = terms.least < terms.most && round.plan.restarts < terms.max_restarts;
        match outcome.signal.filter(|_| may_leave && !hosts) {
            Some(signal) => leaves(Some(loss(&format!("it got {}", signals::name(signal)), false))),
            None => is_absent.then(|| lost(None)),
        }
    }

    /// Whether a launcher that holds its lease has failed to end workers, as a suspended one does.
    fn hangs(&self, round: &Round, seat: &Seat, arrival: &Arrival) -> bool {
        let keepalive = self.link.me.client.keepalive;
        let is_late_to_stop = round.stop.is_some_and(|(cause, at)| {
            (cause != Cause::Finished || self.has_workers(round, seat))
                && at.elapsed() > arrival.card.grace.saturating_add(keepalive + WINDING_UP)
        });
        let running = seat.ranks().filter(|&rank| self.exit(round, rank).is_none());
        let mut left_out = running.filter_map(|rank| round.left_out.get(&rank));
        seat.node != self.link.node
            && (is_late_to_stop || left_out.any(|at| at.elapsed() > keepalive + PATIENCE))
    }

    /// The attempt's stop or its verdict, if one is due.
    pub(super) fn conclude(&self, round: &Round) -> Option<Decision> {
        let busy = Vec::from_iter(round.seats.iter().filter(|seat| {
            self.report(round, seat).is_none() && !self.history.dismissed.contains(&seat.node)
        }));
        if busy.is_empty() {
            return Some(self.verdict(round));
        }
        if !round.is_running() {
            return None;
        }
        let has_failed = |seat: &&Seat| {
            seat.loss.as_ref().is_some_and(|loss| !loss.is_allowed)
                || round.is_member(seat)
                    && self.report(round, seat).is_some_and(|it| !it.outcome.success())
        };
        let mut members = busy.iter().flat_map(|seat| round.members(seat));
        let runs = |rank| self.exit(round, rank).is_none() && !round.left_out.contains_key(&rank);
        let is_new = |it: &&Arrival| it.card.terms.is_some() && round.node_rank(it.node).is_none();
        // A job that has gone on after losses may have too few nodes to start again.
        let can_grow =
            |all: &[&Arrival]| all.len() >= round.plan.terms.least && all.iter().any(is_new);
        let cause = if let Some(seat) = round.seats.iter().find(has_failed) {
            Cause::Node(seat.node)
        } else if !members.any(runs) && busy.iter().any(|seat| self.has_workers(round, seat)) {
            Cause::Finished
        } else if can_grow(&self.choose().chosen) && !self.has_success(round) {
            Cause::Arrival
        } else {
            return None;
        };
        Some(Decision::Stop { attempt: round.attempt, cause })
    }

    fn verdict(&self, round: &Round) -> Decision {
        let (cause, has_success) = (round.stop.map(|it| it.0), self.has_success(round));
        let mut seats = Vec::from_iter(round.seats.iter().filter(|seat| round.is_member(seat)));
        seats.sort_by_key(|seat| cause != Some(Cause::Node(seat.node)));
        let mut outcome = Outcome { restarts: round.plan.restarts, ..Outcome::default() };
        for report in seats.iter().filter_map(|seat| self.report(round, seat)) {
            let mut part = report.outcome.clone();
            // Failures are forgiven only if the others went on to succeed.
            if !part.success() || !has_success {
                part.failures.splice(..0, report.allowed.iter().cloned());
            }
            outcome.merge(part);
        }
        outcome.put_cause_first();
        abridge(&mut outcome.failures);
        let mut losses = seats.iter().filter_map(|seat| seat.loss.as_ref());
        let loss = losses.find(|it| !it.is_allowed || !has_success && outcome.success());
        let loss = loss.map(|loss| loss.error.clone());

        let (restarts, most) = (outcome.restarts, round.plan.terms.max_restarts);
        let may_restart = !outcome.is_final() && (loss.is_some() || !outcome.success());
        if may_restart && cause == Some(Cause::Arrival) {
            return Decision::Restart { why: "restarting, since a node has come".into(), restarts };
        }
        if may_restart && restarts < most && (loss.is_some() || !outcome.failures.is_empty()) {
            let why = loss.map_or_else(|| outcome.to_string(), |loss| loss.to_string());
            let why = format!("{why}\n  restart {} of {most}", restarts + 1);
            return Decision::Restart { why, restarts: restarts + 1 };
        }
        // When all nodes are signalled, those of an elastic job leave one by one.
        let loss = loss.filter(|_| outcome.signal.is_none() || outcome.success());
        outcome.trouble = outcome.trouble.take().or(loss);
        Decision::End(outcome)
    }
}
