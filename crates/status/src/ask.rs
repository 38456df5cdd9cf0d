//! Putting a request to many ranks at once.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io;
use std::path::Path;
use std::time::{Duration, Instant};

use dist_core::flight::{Silence, Survey, Verdict};
use dist_core::{Error, Result};
use dist_net::{Dialer, is_exhaustion, is_hangup};
use mio::{Events, Poll, Token};

use crate::contact::{Card, Contact};
use crate::wire::{Answer, Line, MOST_ANSWER_BYTES, Request, Teller, encode};

/// How long a rank may be silent, while no other answers, before it is called so.
pub const PATIENCE: Duration = Duration::from_millis(400);
/// For a flight record, which may be long and go to a slow disk.
const RECORD_PATIENCE: Duration = Duration::from_secs(2);
/// Well below the usual limit on descriptors. Fewer are used if they run out.
const MOST_AT_ONCE: usize = 256;
/// Even on an idle host, ranks answer this far apart.
const LEAST_WAIT: Duration = Duration::from_millis(2);

enum Query {
    Dialing(Dialer),
    Asking(Line),
}

impl Query {
    fn advance(self, request: impl FnOnce() -> Request) -> io::Result<(Self, Option<Answer>)> {
        let mut line = match self {
            Self::Asking(line) => line,
            Self::Dialing(mut dialer) => {
                if !dialer.advance()? {
                    return Ok((Self::Dialing(dialer), None));
                }
                let mut line = Line::new(dialer.finish().stream);
                line.queue(encode(&request()));
                line
            }
        };
        let answer = if line.flush()? { line.read(MOST_ANSWER_BYTES)? } else { None };
        Ok((Self::Asking(line), answer))
    }
}

/// One request to each of some ranks.
pub(crate) struct Round<'a> {
    pub(crate) cards: Vec<Card>,
    /// Whether the ranks that they name are asked too.
    pub(crate) follows: bool,
    pub(crate) patience: Duration,
    pub(crate) request: &'a dyn Fn(usize) -> Request,
}

/// What all ranks of a job said.
#[derive(Clone, Debug, Default)]
pub struct Sample {
    /// The answers.
    pub survey: Survey,
    /// When each rank answered.
    pub times: BTreeMap<usize, Instant>,
    pub(crate) cards: Vec<Card>,
    /// A rank that the asker gave way to, leaving the sample unfinished.
    pub(crate) rival: Option<Teller>,
}

impl Sample {
    /// Of the waits that have lasted at `least` so long, and longer than it took to ask.
    pub fn verdict(&self, least: Duration) -> Verdict {
        let times = self.times.values();
        let spread = times.clone().max().zip(times.min()).map(|(last, first)| *last - *first);
        self.survey.verdict(least.max(LEAST_WAIT).max(spread.unwrap_or_default()))
    }
}

impl Contact {
    /// Asks the lowest ranks first, and passes on each outcome. It stops at news of a lesser teller.
    pub(crate) fn ask(
        &self,
        round: Round<'_>,
        mut hear: impl FnMut(Card, io::Result<Answer>),
    ) -> Result<()> {
        let failed = |cause| Error::io("ask the ranks", cause);
        let (mut poll, mut events) =
            (Poll::new().map_err(failed)?, Events::with_capacity(MOST_AT_ONCE));
        let mut waiting =
            BTreeMap::from_iter(round.cards.into_iter().map(|it| (it.process.rank, it)));
        let mut known: HashSet<_> = waiting.keys().copied().collect();
        let mut open: HashMap<usize, (Card, Query)> = HashMap::new();
        let mut moved = Instant::now();
        while !(waiting.is_empty() && open.is_empty()) {
            while open.len() < MOST_AT_ONCE
                && let Some((rank, card)) = waiting.pop_first()
            {
                let dialled = Dialer::connect(card.address, &self.options(rank))
                    .and_then(|mut it| it.register(poll.registry(), Token(rank)).map(|()| it));
                match dialled {
                    Ok(dialer) => _ = open.insert(rank, (card, Query::Dialing(dialer))),
                    Err(cause) if is_exhaustion(&cause) && open.is_empty() => {
                        return Err(failed(cause));
                    }
                    Err(cause) if is_exhaustion(&cause) => {
                        waiting.insert(rank, card);
                        break;
                    }
                    Err(cause) => hear(card, Err(cause)),
                }
                moved = Instant::now();
            }
            let left = if open.is_empty() {
                Duration::ZERO
            } else {
                round.patience.saturating_sub(moved.elapsed())
            };
            dist_net::attempt(|| poll.poll(&mut events, Some(left))).map_err(failed)?;
            if events.is_empty() && left.is_zero() {
                open.drain()
                    .for_each(|(_, (card, _))| hear(card, Err(io::ErrorKind::TimedOut.into())));
            }
            for Token(rank) in events.iter().map(|event| event.token()) {
                let Some((card, query)) = open.remove(&rank) else { continue };
                match query.advance(|| (round.request)(rank)) {
                    Ok((query, None)) => _ = open.insert(rank, (card, query)),
                    Ok((_, Some(mut answer))) => {
                        let named = answer.neighbours.drain(..).map(|it| (it.process.rank, it));
                        waiting
                            .extend(named.filter(|(rank, _)| round.follows && known.insert(*rank)));
                        let gives_way = matches!(
                            (round.request)(rank),
                            Request::Status { teller } if answer.teller < teller
                        );
                        hear(card, Ok(answer));
                        if gives_way {
                            return Ok(());
                        }
                    }
                    Err(cause) => hear(card, Err(cause)),
                }
                moved = Instant::now();
            }
        }
        Ok(())
    }

    /// Asks all ranks what they are doing.
    pub fn sample(&self, patience: Duration) -> Result<Sample> {
        self.sample_from(self.cards.clone(), patience, None)
    }

    /// The same, with the addresses that an `earlier` sample has found.
    pub fn sample_again(&self, earlier: &Sample, patience: Duration) -> Result<Sample> {
        self.sample_from(earlier.cards.clone(), patience, None)
    }

    pub(crate) fn sample_from(
        &self,
        cards: Vec<Card>,
        patience: Duration,
        teller: Option<Teller>,
    ) -> Result<Sample> {
        let mut sample = Sample::default();
        let request = &|_| Request::Status { teller };
        self.ask(Round { cards, follows: true, patience, request }, |card, answer| {
            let (rank, process) = (card.process.rank, card.process.clone());
            sample.rival =
                answer.as_ref().ok().and_then(|it| it.teller).filter(|&it| Some(it) < teller);
            match answer.map(|answer| answer.status) {
                Ok(Some(status)) => {
                    sample.survey.statuses.insert(rank, status);
                    sample.times.insert(rank, Instant::now());
                }
                Ok(None) => {
                    let silence =
                        Silence { process, has_ended: false, why: "is still in init".into() };
                    sample.survey.silences.insert(rank, silence);
                }
                Err(cause) => _ = sample.survey.silences.insert(rank, silence(&card, &cause)),
            }
            sample.cards.push(card);
        })?;
        Ok(sample)
    }

    /// Writes all ranks' flight records to a `directory` here, and returns the ranks that gave none.
    pub fn collect_records(&self, directory: &Path, patience: Duration) -> Result<Vec<Silence>> {
        let (mut silences, mut written) = (Vec::new(), Ok(()));
        let (cards, patience) = (self.cards.clone(), patience.max(RECORD_PATIENCE));
        let round = Round { cards, follows: true, patience, request: &|_| Request::Records };
        self.ask(round, |card, answer| match answer {
            Ok(answer) if written.is_ok() => {
                written = answer.records.iter().try_for_each(|it| it.write(directory).map(drop));
            }
            Ok(_) => {}
            Err(cause) => silences.push(silence(&card, &cause)),
        })?;
        written.map(|()| silences)
    }

    /// Has each rank that gave one of `contacts` write its record to its own `flight_dir`, if it has
    /// one. Returns the contacts of those that did not answer in time.
    pub fn save_records(mut contacts: Vec<Self>) -> Vec<Self> {
        contacts.retain(|contact| contact.saves && !contact.cards.is_empty());
        contacts.iter_mut().for_each(|contact| contact.cards.truncate(1));
        let mut silent = HashSet::new();
        for job in Self::by_job(contacts.clone()) {
            let (cards, request) = (job.cards.clone(), &|_| Request::Save);
            _ = job.ask(
                Round { cards, follows: false, patience: RECORD_PATIENCE, request },
                |card, answer| {
                    silent.extend(
                        answer
                            .is_err_and(|it| it.kind() == io::ErrorKind::TimedOut)
                            .then_some(card.address),
                    );
                },
            );
        }
        contacts.retain(|contact| silent.contains(&contact.cards[0].address));
        contacts
    }
}

fn silence(card: &Card, cause: &io::Error) -> Silence {
    let has_ended = cause.kind() == io::ErrorKind::ConnectionRefused || is_hangup(cause);
    let why = match cause.kind() {
        _ if has_ended => "has ended".to_owned(),
        io::ErrorKind::TimedOut => "does not answer; it is stopped or cut off".to_owned(),
        io::ErrorKind::PermissionDenied => "refuses the token".to_owned(),
        _ => format!("cannot be asked at {}: {cause}", card.address),
    };
    Silence { process: card.process.clone(), has_ended, why }
}
