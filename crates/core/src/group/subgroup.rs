//! Groups made of another's ranks.
//!
//! A subgroup's id is a hash of its parent's id, its name, its set of members and how many such
//! calls came before. So only its members take part, and no counter is shared between groups.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::Group;
use super::form::Founding;
use super::validate::refusal;
use crate::auth::digest;
use crate::backend::{Derivation, FailureWatch, disagreement};
use crate::fork::lock;
use crate::rollcall::encode;
use crate::{Error, ErrorKind, PrefixStore, Result, Store};

fn hash(value: &impl serde::Serialize) -> Result<u128> {
    Ok(u128::from_le_bytes(digest(encode(value)?)))
}

impl Group {
    /// Forms a group of the given `ranks` of this one, numbered in that order.
    ///
    /// Only those ranks make the call, all with the same `name` and list. What other groups they
    /// or anyone else have formed does not matter.
    #[track_caller]
    pub fn subgroup(&self, name: &str, ranks: &[usize]) -> Result<Self> {
        self.child(name, ranks, None)
    }

    /// Divides this group: ranks with the same `colour` form a group, ordered by `key` and then
    /// by their rank here. Every rank makes the call, and those of one colour give one `name`.
    ///
    /// If one of the new groups cannot be formed, this one fails too, so that no rank waits in vain.
    #[track_caller]
    pub fn split(&self, name: &str, colour: u64, key: i64) -> Result<Self> {
        let mut all = vec![[0_u64; 3]; self.size()];
        self.all_gather(&[colour, key as u64, hash(&name)? as u64], all.as_flattened_mut())?;
        let mut names = BTreeMap::new();
        if let Some(odd) = all.iter().find(|it| *names.entry(it[0]).or_insert(it[2]) != it[2]) {
            let given =
                self.members().iter().copied().zip(self.all_gather_value(&name.to_owned())?);
            let given = given.zip(&all).filter(|(_, it)| it[0] == odd[0]).map(|(given, _)| given);
            if let Some(error) = disagreement("name of the new group", given) {
                return Err(error.with_call("split", None).with_group(self.name()));
            }
        }
        let mut ranks: Vec<_> = (0..self.size()).filter(|&rank| all[rank][0] == colour).collect();
        ranks.sort_by_key(|&rank| all[rank][1] as i64);
        let how = Derivation::Split { colour: names.range(..colour).count() };
        // A backend's split can need every rank, and only this group can tell the other colours.
        self.child(name, &ranks, Some(how))
            .inspect_err(|error| _ = self.engine.poison(error.clone()))
    }

    #[track_caller]
    fn child(&self, name: &str, ranks: &[usize], how: Option<Derivation<'_>>) -> Result<Self> {
        self.engine.owner.check()?;
        let rank = self.place_in(ranks).map_err(|error| {
            refusal(format_args!("cannot form group {name}: {}", error.message()))
        })?;
        if let Some(failure) = self.failure() {
            return Err(self.engine.poison(failure));
        }
        let set: BTreeSet<_> = ranks.iter().collect();
        let key = hash(&(&self.engine.recorder.id, name, set))?;
        let count = self.begin_forming(key as u64, name)?;
        let founding = Founding {
            name,
            members: ranks.iter().map(|&rank| self.members()[rank]).collect(),
            rank,
            store: self.engine.world.store.clone(),
            origin: how.map(|how| (&*self.engine, how)),
            wait: self.timeout,
            parent_failure: FailureWatch::default(),
            early_exit: FailureWatch::default(),
        };
        let _shown = self.engine.world.logbook.begin_forming(
            "subgroup",
            name,
            founding.members.clone(),
            self.site(),
        );
        let group = hash(&(key, count)).and_then(|id| self.form(founding, ranks, key, id));
        lock(&self.engine.calls.children).insert(key as u64, (count + 1, false));
        group.inspect_err(|error| self.engine.world.logbook.report(None, error))
    }

    /// How many groups with this `key` came before.
    fn begin_forming(&self, key: u64, name: &str) -> Result<u32> {
        let mut children = lock(&self.engine.calls.children);
        let (count, is_forming) = children.entry(key).or_default();
        if !std::mem::replace(is_forming, true) {
            return Ok(*count);
        }
        drop(children);
        let rank = self.global_rank();
        let message = format!(
            "two threads of rank {rank} form a group {name} at once; give each its own name"
        );
        Err(self.engine.poison(Error::new(ErrorKind::Mismatch, message).with_peer(rank)))
    }

    fn form(&self, founding: Founding<'_>, ranks: &[usize], key: u128, id: u128) -> Result<Self> {
        let world = &self.engine.world;
        if let Some(group) = founding.derive_from(&self.engine, ranks, id, self.timeout)? {
            return Ok(group);
        }
        let place = Arc::new(PrefixStore::new(format!("{key:x}"), world.store.clone()));
        // A member that has its new group may rightly leave this one while others still connect.
        let unfinished = |place_in_parent: usize| format!("unfinished/{place_in_parent}");
        let marks = place.clone();
        let is_unfinished = move |it| matches!(marks.try_get(&unfinished(it)), Ok(Some(_)));
        let founding =
            Founding { parent_failure: self.watch_members(ranks, is_unfinished), ..founding };
        // A lost store fails the meeting too, which says why.
        let _ = place.set(&unfinished(self.rank()), b"");
        let until = self.watch_members(ranks, |_| true);
        let id = founding.meet(&*place, &world.backends, &world.options, &until)?;
        let group = founding.connect(id, world.clone(), self.timeout)?;
        let _ = place.delete(&unfinished(self.rank()));
        Ok(group)
    }

    /// A watch for this group's failure, or the departure of one of `ranks` that `is_needed`.
    fn watch_members(
        &self,
        ranks: &[usize],
        is_needed: impl Fn(usize) -> bool + Send + Sync + 'static,
    ) -> FailureWatch {
        let (engine, ranks) = (Arc::downgrade(&self.engine), ranks.to_vec());
        FailureWatch::new(move || {
            let engine = engine.upgrade()?;
            let missed = |&rank: &usize| engine.host.departure(rank).filter(|_| is_needed(rank));
            engine.failure().or_else(|| ranks.iter().find_map(missed))
        })
    }

    fn place_in(&self, ranks: &[usize]) -> Result<usize> {
        let mut seen = BTreeSet::new();
        for &rank in ranks {
            if rank >= self.size() {
                let (parent, last) = (self.name(), self.size() - 1);
                return Err(refusal(format_args!("{parent} has ranks 0 to {last}, but no {rank}")));
            }
            if !seen.insert(rank) {
                return Err(refusal(format_args!("rank {rank} is listed twice")));
            }
        }
        ranks.iter().position(|&rank| rank == self.rank()).ok_or_else(|| {
            refusal(format_args!("rank {} is not listed; only members make this call", self.rank()))
        })
    }
}
