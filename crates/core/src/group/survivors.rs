//! One round of a shrink: agreeing through the store on who is left.
//!
//! Each rank reports, and waits for the list. One of them reads the reports, and shows that it
//! lives by changing `reader`. Whoever finds that key unchanged takes over.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::auth::random_id;
use crate::rollcall::{decode, encode};
use crate::store::{Gather, get_within, once};
use crate::{Result, Store};

const LIST: &str = "list";
const READER: &str = "reader";
const CLOSER: &str = "closer";
/// How long the reader may be silent, in a group of up to 1,000 ranks.
const PATIENCE: Duration = Duration::from_secs(1);

pub(super) struct Survivors {
    /// Global ranks.
    pub(super) members: Vec<usize>,
    /// Whether all come straight from one group, which a backend may then reuse.
    pub(super) of_one_group: bool,
}

/// Here and in [`List`], a rank is an index into the round's candidates.
#[derive(Serialize, Deserialize)]
struct Report {
    is_first_try: bool,
    dead: Option<usize>,
}

#[derive(Serialize, Deserialize)]
struct List {
    ranks: Vec<RangeInclusive<usize>>,
    of_one_group: bool,
}

/// `candidates` are the same on all ranks. They, `me` and `dead` are global ranks.
pub(super) fn agree(
    round: &dyn Store,
    candidates: &[usize],
    me: usize,
    dead: Option<usize>,
    is_first_try: bool,
    wait: Duration,
) -> Result<Survivors> {
    let dead = candidates.iter().position(|&rank| Some(rank) == dead && rank != me);
    round.set(&me.to_string(), &encode(&Report { is_first_try, dead })?)?;
    let list: List = decode(&await_list(round, candidates, wait)?)?;
    round.delete(&me.to_string())?;
    let members = list.ranks.into_iter().filter_map(|ranks| candidates.get(ranks)).flatten();
    Ok(Survivors { members: members.copied().collect(), of_one_group: list.of_one_group })
}

fn await_list(round: &dyn Store, candidates: &[usize], wait: Duration) -> Result<Vec<u8>> {
    let started = Instant::now();
    let left = || wait.saturating_sub(started.elapsed());
    let read_all = || Gather::start(round, candidates.iter().map(usize::to_string));
    let propose = |list| Ok(round.compare_set(LIST, b"", &encode(&list)?)?.unwrap_or_default());
    // Longer in a large group, so that all ranks together poll at a bounded rate.
    let patience = PATIENCE.max(Duration::from_millis(candidates.len() as u64));
    let (mut reader, mut gathered) = (Vec::new(), None::<Gather<'_>>);
    while !left().is_zero() {
        let sign = random_id()?.into_bytes();
        reader = round.compare_set(READER, &reader, &sign)?.unwrap_or_default();
        let time = if reader == sign { Duration::ZERO } else { left().min(patience) };
        if let Some(list) = get_within(round, LIST, time)? {
            return Ok(list);
        }
        if reader != sign {
            continue;
        }
        let reports = match &mut gathered {
            Some(reports) => reports.read().map(|()| reports)?,
            None => gathered.insert(read_all()?),
        };
        let tally = Tally::of(reports)?;
        match reports.awaited(|rank| !tally.called_dead.contains_key(&rank)) {
            Some(key) if !tally.lacks_only_the_dead => {
                get_within(round, key, left().min(patience / 10))?
            }
            _ => return propose(tally.list()),
        };
    }
    once(round, CLOSER, Vec::new(), || propose(Tally::of(&read_all()?)?.list()))
}

struct Tally {
    reports: Vec<(usize, Report)>,
    /// By how many.
    called_dead: BTreeMap<usize, usize>,
    /// Whether just one rank is missing, and no other is called dead by more.
    lacks_only_the_dead: bool,
}

impl Tally {
    fn of(gathered: &Gather<'_>) -> Result<Self> {
        let (mut reports, mut called_dead) = (Vec::new(), BTreeMap::new());
        for (rank, report) in gathered.values.iter().enumerate().filter(|(_, it)| !it.is_empty()) {
            let report: Report = decode(report)?;
            report.dead.inspect(|&dead| *called_dead.entry(dead).or_default() += 1);
            reports.push((rank, report));
        }
        // One that is cut off from its peers calls a living one dead, but more call it so.
        let is_dead =
            |rank| called_dead.get(rank).is_some_and(|it| called_dead.values().max() == Some(it));
        let lacks_only_the_dead = matches!(&gathered.missing[..], [rank] if is_dead(rank));
        Ok(Self { reports, called_dead, lacks_only_the_dead })
    }

    /// A rank that is called dead can report all the same, if it is only cut off from its peers.
    fn list(mut self) -> List {
        let dead = self.called_dead.iter().max_by_key(|&(_, count)| count).map(|(&rank, _)| rank);
        self.reports.retain(|&(rank, _)| self.lacks_only_the_dead || Some(rank) != dead);
        let runs = self.reports.chunk_by(|a, b| a.0 + 1 == b.0);
        List {
            ranks: runs.map(|run| run[0].0..=run[run.len() - 1].0).collect(),
            of_one_group: self.reports.iter().all(|(_, report)| report.is_first_try),
        }
    }
}
