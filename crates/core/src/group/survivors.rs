//! One round of regrouping: agreeing through the store on the members.
//!
//! Each rank reports, and waits for the list. One of them reads the reports, and shows that it
//! lives by changing `reader`. Whoever finds that key unchanged takes over.

use std::collections::{BTreeMap, HashMap};
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::grow::waiting;
use super::quorum::{Quorum, Report};
use super::regroup::Terms;
use crate::auth::random_id;
use crate::backend::{Absence, name_ranks};
use crate::membership::{Change, Leases, alive_key};
use crate::rollcall::{decode, encode};
use crate::store::{Gather, get_within, once};
use crate::{Error, ErrorKind, Result, Store};

const LIST: &str = "list";
const READER: &str = "reader";
const CLOSER: &str = "closer";
/// How long the reader may be silent, in a group of up to 1,000 ranks.
const PATIENCE: Duration = Duration::from_secs(1);
const FIRST_LOOK: Duration = Duration::from_millis(5);

#[derive(Serialize, Deserialize)]
pub(super) struct Survivors {
    /// Global ranks, with those that are admitted last.
    pub(super) members: Vec<usize>,
    /// Whether all shrink straight from one group, which a backend may then reuse.
    pub(super) of_one_group: bool,
    pub(super) change: Change,
    /// Those of the admitted in the log of arrivals, and how many of all have been dealt with.
    pub(super) entries: Vec<usize>,
    pub(super) arrivals: Option<usize>,
}

#[derive(Serialize, Deserialize)]
struct List {
    /// Indices into the round's candidates.
    kept: Vec<RangeInclusive<usize>>,
    of_one_group: bool,
    change: Change,
    entries: Vec<usize>,
    arrivals: Option<usize>,
}

/// Whether any rank has reported to the round with these `keys`.
pub(super) fn has_begun(keys: &dyn Store) -> bool {
    matches!(keys.try_get(READER), Ok(Some(_)))
}

type Absences<'a> = dyn Fn(&[usize]) -> Vec<(usize, Absence)> + 'a;

/// One rank's view of a round. Its ranks are global.
pub(super) struct Round<'a> {
    pub(super) keys: &'a dyn Store,
    /// Where the leases and the log of arrivals are.
    pub(super) world: &'a dyn Store,
    /// The same on all ranks.
    pub(super) candidates: &'a [usize],
    pub(super) me: usize,
    pub(super) leases: Leases,
    /// The first entry of the log of arrivals that is new, if there is such a log.
    pub(super) arrivals: Option<usize>,
    /// What this rank knows now, given the ranks that are missing.
    pub(super) absences: &'a Absences<'a>,
    pub(super) wait: Duration,
}

impl Round<'_> {
    pub(super) fn agree(&self, terms: Terms, is_first_try: bool) -> Result<Survivors> {
        let report = Report { terms, is_first_try, absences: self.known(&[]) };
        self.keys.set(&self.me.to_string(), &encode(&report)?)?;
        let List { kept, of_one_group, change, entries, arrivals } = decode(&self.await_list()?)?;
        self.keys.delete(&self.me.to_string())?;
        let kept = kept.into_iter().filter_map(|ranks| self.candidates.get(ranks)).flatten();
        let members = kept.chain(&change.admitted).copied().collect();
        Ok(Survivors { members, of_one_group, change, entries, arrivals })
    }

    fn globals(&self, indices: &[usize]) -> Vec<usize> {
        indices.iter().map(|&index| self.candidates[index]).collect()
    }

    /// This rank's absences, by index.
    fn known(&self, missing: &[usize]) -> Vec<(usize, Absence)> {
        let mut known = (self.absences)(&self.globals(missing));
        known.sort_unstable();
        let known = HashMap::<_, _>::from_iter(known);
        let others = self.candidates.iter().enumerate().filter(|(_, rank)| **rank != self.me);
        others.filter_map(|(index, rank)| Some((index, *known.get(rank)?))).collect()
    }

    fn await_list(&self) -> Result<Vec<u8>> {
        let (keys, started) = (self.keys, Instant::now());
        let left = || self.wait.saturating_sub(started.elapsed());
        let read_all = || Gather::start(keys, self.candidates.iter().map(usize::to_string));
        // Longer in a large group, so that all ranks together poll at a bounded rate.
        let patience = PATIENCE.max(Duration::from_millis(self.candidates.len() as u64));
        let (mut reader, mut gathered) = (Vec::new(), None::<Gather<'_>>);
        while !left().is_zero() {
            let sign = random_id()?.into_bytes();
            reader = keys.compare_set(READER, &reader, &sign)?.unwrap_or_default();
            let time = if reader == sign { Duration::ZERO } else { left().min(patience) };
            if let Some(list) = get_within(keys, LIST, time)? {
                return Ok(list);
            }
            if reader != sign {
                continue;
            }
            let reports = match &mut gathered {
                Some(reports) => reports.read().map(|()| reports)?,
                None => gathered.insert(read_all()?),
            };
            let quorum = self.count(reports)?;
            if quorum.awaited.is_empty() && quorum.is_met() || quorum.is_hopeless() {
                return self.close(&quorum);
            }
            // News of a death comes by other ways than the key that this waits for.
            let time = (started.elapsed() / 4).clamp(FIRST_LOOK, patience / 10).min(left());
            let awaited = reports.awaited(|rank| quorum.awaited.binary_search(&rank).is_ok());
            get_within(keys, awaited.unwrap_or(LIST), time)?;
        }
        let stale = keys.try_get(CLOSER)?.unwrap_or_default();
        if let Some(list) = keys.try_get(LIST)? {
            return Ok(list);
        }
        let close = || encode(&self.close(&self.count(&read_all()?)?));
        decode(&once(keys, CLOSER, stale, close)?)?
    }

    fn count(&self, gathered: &Gather<'_>) -> Result<Quorum> {
        let read = |value: &Vec<u8>| (!value.is_empty()).then(|| decode(value)).transpose();
        let mut reports: Vec<Option<Report>> =
            gathered.values.iter().map(read).collect::<Result<_>>()?;
        let own = self.candidates.iter().position(|&rank| rank == self.me);
        if let Some(own) = own.and_then(|own| reports[own].as_mut()) {
            own.absences = self.known(&gathered.missing);
        }
        let leases = match self.leases {
            Leases::None => Vec::new(),
            _ => self
                .world
                .multi_get(&Vec::from_iter(self.candidates.iter().copied().map(alive_key)))?,
        };
        let lapsed = leases.iter().enumerate().filter(|(_, lease)| lease.is_empty());
        let how = if self.leases == Leases::Renewed { Absence::Died } else { Absence::Left };
        Ok(Quorum::of(&reports, lapsed.map(|(index, _)| (index, how))))
    }

    /// Proposes the list if there is a quorum, and returns the list that counts.
    fn close(&self, quorum: &Quorum) -> Result<Vec<u8>> {
        if !quorum.is_met() {
            // Those who are absent may have taken their reports away, having got the list.
            return self.keys.try_get(LIST)?.ok_or_else(|| self.too_few(quorum));
        }
        let (mut waiting, arrivals) = match self.arrivals {
            Some(from) if quorum.admits => {
                waiting(self.world, from).map(|(all, end)| (all, Some(end)))?
            }
            from => (BTreeMap::new(), from),
        };
        self.candidates.iter().for_each(|rank| _ = waiting.remove(rank));
        let (admitted, entries) = waiting.into_iter().unzip();
        let runs = quorum.kept.chunk_by(|a, b| a + 1 == *b);
        let list = List {
            kept: runs.map(|run| run[0]..=run[run.len() - 1]).collect(),
            of_one_group: quorum.of_one_group,
            change: Change { admitted, left_out: self.globals(&quorum.left_out) },
            entries,
            arrivals,
        };
        Ok(self.keys.compare_set(LIST, b"", &encode(&list)?)?.unwrap_or_default())
    }

    fn too_few(&self, quorum: &Quorum) -> Error {
        let Quorum { kept, needed, absent, .. } = quorum;
        let kept = name_ranks(self.globals(kept));
        let Some(&first) = absent.first().filter(|_| !quorum.is_hopeless()) else {
            let message = format!("the new group needs {needed} ranks, but fewer are left");
            return Error::new(ErrorKind::PeerLost, message);
        };
        let message = format!(
            "{} did not join the new group within {:?}, and it needs {needed} ranks but has only \
             {kept}\n  call again to wait longer, or ask for fewer with `shrink_to`",
            name_ranks(self.globals(absent)),
            self.wait
        );
        Error::new(ErrorKind::Timeout, message).with_peer(self.candidates[first])
    }
}
