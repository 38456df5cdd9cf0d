//! What global rank 0 does for everyone, with no socket or clock: it admits members, reports who
//! comes and goes, and gathers rounds. Members keep the deadlines, and say when they give up.

mod rounds;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;
use std::{fmt, mem};

use dist_core::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};

use crate::net::LinkId;
use crate::payload::Payload;
use crate::roster::Card;
use crate::{Member, Role, Roles, invalid};
use rounds::Round;
pub(crate) use rounds::{Circle, Gathered};

/// What all members must agree on.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Terms {
    pub(crate) roles: Roles,
    pub(crate) dynamic: bool,
}

impl Terms {
    /// Whether members of `role` come and go. The others, the founders, join at the start.
    pub(crate) fn is_visitor(&self, role: Role) -> bool {
        self.dynamic && role == Role::Client
    }

    fn founders(&self) -> usize {
        self.roles.total() - if self.dynamic { self.roles.clients } else { 0 }
    }
}

impl fmt::Display for Terms {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.roles, if self.dynamic { "dynamic" } else { "static" })
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Ask {
    /// Answered with a [`Welcome`] once the world has formed.
    Join(Terms, Card),
    /// Answered with [`Gathered`] once the round is complete.
    Arrive { circle: Circle, purpose: String, value: Payload },
    /// The asker's deadline for its round, or with no circle for joining, has passed.
    GiveUp(Option<Circle>, Duration),
    /// A visitor leaves in good order.
    Leave,
}

/// The cards of all who are present, or `None` if this world is ending and a new one must be
/// waited for.
pub(crate) type Welcome = Option<Vec<Card>>;

/// Where an answer goes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Ticket {
    pub(crate) link: LinkId,
    pub(crate) id: u64,
}

#[derive(Debug)]
pub(crate) enum Output {
    Answer(Ticket, Result<Payload>),
    /// A card, and whether its member is present.
    News(LinkId, Payload),
}

#[derive(Debug)]
enum Phase {
    Forming(Vec<Ticket>),
    Failed(Error),
    Running,
    Ending,
}

#[derive(Debug)]
struct Seat {
    card: Card,
    link: LinkId,
    /// The number of its next round in each circle.
    next_round: [u64; Circle::COUNT],
}

#[derive(Debug)]
pub(crate) struct Master {
    terms: Terms,
    phase: Phase,
    groups: HashMap<Role, String>,
    /// Those who are present, by global rank.
    seats: BTreeMap<usize, Seat>,
    by_link: HashMap<LinkId, usize>,
    founders_seen: BTreeSet<usize>,
    /// Founders who are gone for good, and the error that says so.
    lost: BTreeMap<usize, Error>,
    last_serial: u64,
    rounds: [Round; Circle::COUNT],
    outputs: Vec<Output>,
}

impl Master {
    pub(crate) fn new(terms: Terms, me: &Member) -> Self {
        Self {
            terms,
            phase: Phase::Forming(Vec::new()),
            groups: HashMap::from([(me.role, me.group.clone())]),
            seats: BTreeMap::new(),
            by_link: HashMap::new(),
            founders_seen: BTreeSet::new(),
            lost: BTreeMap::new(),
            last_serial: 0,
            rounds: Default::default(),
            outputs: Vec::new(),
        }
    }

    pub(crate) fn handle(&mut self, ticket: Ticket, ask: Ask) -> Vec<Output> {
        match (ask, self.by_link.get(&ticket.link).copied()) {
            (Ask::Join(terms, card), None) => self.join(ticket, terms, card),
            (Ask::Arrive { circle, purpose, value }, Some(rank)) => {
                self.arrive(ticket, rank, circle, purpose, value);
            }
            (Ask::GiveUp(circle, waited), Some(rank)) => {
                match circle {
                    Some(circle) => self.give_up_round(rank, circle, waited),
                    None => self.give_up_joining(ticket.link, rank, waited),
                }
                self.answer([ticket], Payload::encode(&()));
            }
            (Ask::Leave, Some(_)) => {
                self.vacate(ticket.link, true);
                self.answer([ticket], Payload::encode(&()));
            }
            _ => self.answer([ticket], Err(invalid("the request does not fit the asker's state"))),
        }
        mem::take(&mut self.outputs)
    }

    /// A connection has closed.
    pub(crate) fn lose(&mut self, link: LinkId) -> Vec<Output> {
        self.vacate(link, false);
        mem::take(&mut self.outputs)
    }

    fn join(&mut self, ticket: Ticket, terms: Terms, mut card: Card) {
        let Member { role, global_rank, .. } = card.member;
        let objection = match &self.phase {
            Phase::Failed(error) => Some(error.clone()),
            Phase::Forming(_) => self.objection(terms, &card),
            Phase::Running if !self.lost.contains_key(&global_rank) => self.objection(terms, &card),
            // A founder that comes back is early for the next world.
            Phase::Running | Phase::Ending => {
                return self.answer([ticket], Payload::encode(&Welcome::None));
            }
        };
        if let Some(error) = objection {
            if !self.terms.is_visitor(role) {
                self.fail_forming(error.clone());
            }
            return self.answer([ticket], Err(error));
        }
        self.last_serial += 1;
        card.serial = self.last_serial;
        self.groups.insert(role, card.member.group.clone());
        self.tell_all(&card, true);
        let next_round = self.rounds.each_ref().map(Round::number);
        self.seats.insert(global_rank, Seat { card, link: ticket.link, next_round });
        self.by_link.insert(ticket.link, global_rank);
        if !self.terms.is_visitor(role) {
            self.founders_seen.insert(global_rank);
        }

        let mut welcomed = vec![ticket];
        if let Phase::Forming(waiting) = &mut self.phase {
            if self.founders_seen.len() < self.terms.founders() {
                return waiting.push(ticket);
            }
            welcomed.append(waiting);
            self.phase = Phase::Running;
        }
        let cards: Vec<_> = self.seats.values().map(|seat| &seat.card).collect();
        self.answer(welcomed, Payload::encode(&Some(cards)));
    }

    fn objection(&self, terms: Terms, card: &Card) -> Option<Error> {
        let Member { role, group, rank, global_rank } = &card.member;
        let clashes = |(other, name): &(&Role, &String)| (*other == role) != (*name == group);
        let message = if terms != self.terms {
            let (master, ours) = (self.name(0), self.terms);
            format!("members disagree on the roles: {card} has {terms}, but {master} has {ours}")
        } else if terms.roles.global_rank(*role, *rank) != Ok(*global_rank) {
            format!("{card} has no place among {terms}")
        } else if let Some(Seat { card: holder, .. }) = self.seats.get(global_rank) {
            format!("two processes claim {role} rank {rank}: {holder} and {card}")
        } else if let Some((other, name)) = self.groups.iter().find(clashes) {
            format!(
                "each role needs one group name of its own: {card} is a {role}, but the {other}s \
                 are named {name:?}"
            )
        } else {
            return None;
        };
        Some(card.blame(ErrorKind::Mismatch, message))
    }

    fn give_up_joining(&mut self, link: LinkId, rank: usize, waited: Duration) {
        let Terms { roles, dynamic } = self.terms;
        let is_founder =
            |rank: &usize| !dynamic || !roles.global_ranks(Role::Client).contains(rank);
        let absent =
            (0..roles.total()).filter(is_founder).filter(|it| !self.seats.contains_key(it));
        let error = self.missed(absent.collect(), "join", waited);
        if is_founder(&rank) {
            self.fail_forming(error);
        } else if let Phase::Forming(waiting) = &mut self.phase {
            let tickets: Vec<_> = waiting.extract_if(.., |ticket| ticket.link == link).collect();
            self.answer(tickets, Err(error));
        }
    }

    fn fail_forming(&mut self, error: Error) {
        if let Phase::Forming(waiting) = &mut self.phase {
            let waiting = mem::take(waiting);
            self.phase = Phase::Failed(error.clone());
            self.answer(waiting, Err(error));
        }
    }

    fn vacate(&mut self, link: LinkId, in_good_order: bool) {
        let Some(rank) = self.by_link.remove(&link) else { return };
        let Some(Seat { card, .. }) = self.seats.remove(&rank) else { return };
        let error = card.blame(ErrorKind::PeerLost, format!("{card} has died or left"));
        if !self.terms.is_visitor(card.member.role) {
            if matches!(self.phase, Phase::Running) {
                tracing::warn!("{error}");
            }
            self.lost.insert(rank, error.clone());
            self.fail_forming(error.clone());
        }
        self.tell_all(&card, false);
        self.excuse_from_rounds(rank, &error, in_good_order);
    }

    fn tell_all(&mut self, card: &Card, present: bool) {
        if let (Phase::Running, Ok(news)) = (&self.phase, Payload::encode(&(card, present))) {
            let links = self.seats.values().map(|seat| seat.link);
            self.outputs.extend(links.map(|link| Output::News(link, news.clone())));
        }
    }

    fn answer(&mut self, tickets: impl IntoIterator<Item = Ticket>, result: Result<Payload>) {
        self.outputs.extend(tickets.into_iter().map(|to| Output::Answer(to, result.clone())));
    }

    /// A timeout that names `absent`.
    fn missed(&self, absent: Vec<usize>, what: &str, waited: Duration) -> Error {
        const NAMED: usize = 20;
        let names: Vec<_> = absent.iter().take(NAMED).map(|&rank| self.name(rank)).collect();
        let mut names = names.join(", ");
        if absent.len() > NAMED {
            names += &format!(" and {} more", absent.len() - NAMED);
        }
        let message = format!("{names} did not {what} within {waited:?}");
        Error::new(ErrorKind::Timeout, message).with_peer(absent.first().copied().unwrap_or(0))
    }

    /// A member's name, or its role and rank if nobody of that role has given the group's name.
    fn name(&self, global_rank: usize) -> String {
        match self.terms.roles.locate(global_rank) {
            Ok((role, rank)) => match self.groups.get(&role) {
                Some(group) => format!("{group}_{rank}"),
                None => format!("{role} {rank}"),
            },
            Err(_) => format!("global rank {global_rank}"),
        }
    }
}
