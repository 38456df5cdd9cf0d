//! The rounds in which a group shrinks or grows.
//!
//! In each round the ranks report to the store, and the first list of members to be stored counts.
//! If its group cannot be formed, the next round starts from that list. A rank that did form it
//! gets to the same round by regrouping again, so two groups never go on.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Group;
use super::form::Founding;
use super::grow::Lookout;
use super::survivors::{Round, Survivors, has_begun};
use super::validate::refusal;
use crate::backend::{Absence, Derivation, FailureWatch};
use crate::membership::{Change, Leases, Supervision, alive_key};
use crate::rollcall::encode;
use crate::{Backends, Error, ErrorKind, GroupOptions, PrefixStore, Result, Store, lock};

/// The least time that ranks which have just reported get to connect.
const CONNECTING: Duration = Duration::from_secs(5);
const MOST_ROUNDS: usize = 8;
/// How many of the missing ranks a backend is asked to look for at a time.
const MOST_SOUGHT: usize = 16;

/// The round in which a group's ranks will next meet.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Lineage {
    /// The id of the group that was not itself made by regrouping.
    ancestor: String,
    round: u64,
    /// Only if that group is the world of a job with launchers.
    pub(super) job: Option<Logs>,
    #[serde(skip)]
    pub(super) lookout: Lookout,
}

/// How many entries of the job's logs the rounds so far have dealt with.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct Logs {
    pub(super) arrivals: usize,
    changes: usize,
}

impl Lineage {
    pub(super) fn of(ancestor: String) -> Self {
        Self { ancestor, round: 0, job: None, lookout: Lookout::default() }
    }

    fn keys(&self, round: u64, store: &Arc<dyn Store>) -> PrefixStore {
        PrefixStore::new(format!("{}/shrink/{round}", self.ancestor), store.clone())
    }
}

/// What a rank asks of the new group.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Terms {
    /// `None` asks for a majority.
    pub(super) least: Option<usize>,
    /// Newcomers are admitted only if all ranks are ready for them.
    pub(super) admits: bool,
}

/// All that a newcomer needs to take part in the round that has listed it.
#[derive(Deserialize)]
pub(super) struct Admission {
    pub(super) name: String,
    pub(super) wait: Duration,
    pub(super) lineage: Lineage,
    pub(super) survivors: Survivors,
}

pub(super) fn admission_key(rank: usize) -> String {
    format!("admission/{rank}")
}

/// One rank's part.
pub(super) struct Regrouping<'a> {
    pub(super) name: &'a str,
    /// Its global rank.
    pub(super) me: usize,
    pub(super) store: &'a Arc<dyn Store>,
    pub(super) backends: &'a Backends,
    pub(super) options: &'a GroupOptions,
    pub(super) supervision: &'a Supervision,
    pub(super) terms: Terms,
    pub(super) wait: Duration,
    /// `None` for a newcomer.
    pub(super) old: Option<&'a Group>,
}

impl Group {
    /// `begin` returns the failure that calls for it, if one does.
    pub(super) fn regroup(
        &self,
        terms: Terms,
        wait: Duration,
        begin: impl FnOnce() -> Option<Error>,
    ) -> Result<Self> {
        self.engine.owner.check()?;
        let lineage = lock(&self.engine.lineage).take().ok_or_else(|| {
            refusal(format_args!("a group shrinks once, or grows; use the group that came of it"))
                .with_group(self.name())
        })?;
        let world = &self.engine.world;
        let regrouping = Regrouping {
            name: self.name(),
            me: world.global_rank,
            store: &world.store,
            backends: &world.backends,
            options: &world.options,
            supervision: world.supervision.get_or_init(Default::default),
            terms,
            wait,
            old: Some(self),
        };
        match regrouping.agree(&lineage, self.members(), begin().as_ref(), true) {
            Ok(survivors) => regrouping.connect_until_formed(lineage, survivors),
            Err(error) => {
                *lock(&self.engine.lineage) = Some(lineage);
                Err(error)
            }
        }
        .map(|group| group.with_timeout(self.timeout))
    }
}

impl Regrouping<'_> {
    fn agree(
        &self,
        lineage: &Lineage,
        candidates: &[usize],
        cause: Option<&Error>,
        is_first_try: bool,
    ) -> Result<Survivors> {
        let round = Round {
            keys: &lineage.keys(lineage.round, self.store),
            world: &**self.store,
            candidates,
            me: self.me,
            leases: self.supervision.leases,
            arrivals: lineage.job.map(|job| job.arrivals),
            absences: &|missing| self.absences(missing, cause, is_first_try),
            wait: self.wait,
        };
        let agreed = round.agree(self.terms, is_first_try, self.old.is_none());
        agreed.map_err(|error| error.with_group(self.name))
    }

    /// What this rank knows now. It also looks for those that are `missing`. Ranks are global.
    fn absences(
        &self,
        missing: &[usize],
        cause: Option<&Error>,
        is_first_try: bool,
    ) -> Vec<(usize, Absence)> {
        let lost = cause.filter(|it| it.kind() == ErrorKind::PeerLost).and_then(Error::peer);
        let known = self.old.map(|old| {
            let ranks = missing.iter().take(MOST_SOUGHT).filter_map(|&rank| old.rank_of(rank));
            let left = Vec::from_iter(ranks.filter(|&it| old.engine.host.departure(it).is_some()));
            let Some(known) = old.engine.host.absences() else {
                let left = left.into_iter().map(|rank| (old.members()[rank], Absence::Left));
                return Vec::from_iter(left.chain(lost.map(|it| (it, Absence::Died))));
            };
            known.into_iter().map(|(rank, how)| (old.members()[rank], how)).collect()
        });
        let mut known = known.unwrap_or_default();
        if !is_first_try {
            // A rank that formed the last round's group has left the old one too.
            known.retain(|&(_, how)| how != Absence::Left);
            known.extend(lost.map(|rank| (rank, Absence::Unreachable)));
        }
        known
    }

    /// Forms the group of `survivors`, who were listed in the round of `lineage`, or of a later round.
    pub(super) fn connect_until_formed(
        &self,
        mut lineage: Lineage,
        mut survivors: Survivors,
    ) -> Result<Group> {
        let mut rounds = 1;
        loop {
            let Some(rank) = survivors.members.iter().position(|&rank| rank == self.me) else {
                let me = self.me;
                let message =
                    format!("rank {me} came too late: the others have gone on without it");
                return Err(Error::new(ErrorKind::Timeout, message)
                    .with_peer(me)
                    .with_group(self.name));
            };
            if rank == 0 {
                self.announce(&lineage, &survivors)?;
            }
            let formed = self.connect(&lineage, &survivors, rank);
            let may_retry =
                |error: &Error| rounds < MOST_ROUNDS && self.may_retry(error, &survivors);
            let formed =
                formed.map(Ok).or_else(|it| if may_retry(&it) { Ok(Err(it)) } else { Err(it) })?;
            if formed.is_err() {
                // The first rank may have died before it could.
                self.announce(&lineage, &survivors)?;
            }
            lineage.round += 1;
            if let Some(job) = &mut lineage.job {
                job.arrivals = survivors.arrivals;
                job.changes += usize::from(!survivors.change.left_out.is_empty());
            }
            survivors = match formed {
                Ok(group) => {
                    // Only now does a newcomer's failure count against its node.
                    if let (None, Some(job), Some(launchers)) =
                        (self.old, lineage.job, &self.supervision.launchers)
                    {
                        let change = Change { admitted: vec![self.me], left_out: Vec::new() };
                        change.publish(&**launchers, job.changes)?;
                    }
                    _ = group.engine.world.supervision.set(self.supervision.clone());
                    *lock(&group.engine.lineage) =
                        Some(Lineage { lookout: Lookout::default(), ..lineage });
                    return Ok(group);
                }
                Err(error) => self.agree(&lineage, &survivors.members, Some(&error), false)?,
            };
            rounds += 1;
        }
    }

    /// Tells the launchers and the newcomers of the list. Doing so twice is harmless.
    fn announce(&self, lineage: &Lineage, survivors: &Survivors) -> Result<()> {
        let (Some(job), Some(launchers)) = (lineage.job, &self.supervision.launchers) else {
            return Ok(());
        };
        if !survivors.change.left_out.is_empty() {
            let change = Change { admitted: Vec::new(), ..survivors.change.clone() };
            change.publish(&**launchers, job.changes)?;
        }
        let admission = encode(&(self.name, self.wait, lineage, survivors))?;
        let admitted = survivors.change.admitted.iter();
        self.store.multi_write(&Vec::from_iter(
            admitted.map(|&it| (admission_key(it), Some(admission.clone()))),
        ))
    }

    fn may_retry(&self, error: &Error, survivors: &Survivors) -> bool {
        use ErrorKind::{Aborted, PeerLost, Timeout};
        let is_loss = matches!(error.kind(), PeerLost | Timeout | Aborted);
        // Whatever is wrong with a newcomer, such as its settings, must not end the job.
        self.old.is_some() && survivors.has_newcomer || is_loss && error.peer() != Some(self.me)
    }

    fn connect(&self, lineage: &Lineage, survivors: &Survivors, rank: usize) -> Result<Group> {
        let origin = self.old.filter(|_| survivors.of_one_group);
        let kept: HashSet<_> = survivors.members.iter().collect();
        let old_members = origin.into_iter().flat_map(|old| old.members().iter().enumerate());
        let lost = Vec::from_iter(old_members.filter(|it| !kept.contains(it.1)).map(|it| it.0));
        let watch = self.watch(lineage, &survivors.members, rank);
        let founding = Founding {
            name: self.name,
            members: survivors.members.as_slice().into(),
            rank,
            store: self.store.clone(),
            origin: origin.map(|old| (&*old.engine, Derivation::Shrink { lost: &lost })),
            wait: self.wait.max(CONNECTING),
            parent_failure: watch.clone(),
        };
        let keys = lineage.keys(lineage.round, self.store);
        let id = founding.meet(&keys, self.backends, self.options, &watch)?;
        founding.found_world(id, self.backends.clone(), self.options.clone())
    }

    /// A watch for a sign that these `members` will never connect. The first looks for all others.
    fn watch(&self, lineage: &Lineage, members: &[usize], rank: usize) -> FailureWatch {
        let (store, next) = (self.store.clone(), lineage.keys(lineage.round + 1, self.store));
        let watched = match (self.supervision.leases, rank) {
            (Leases::None, _) => Vec::new(),
            (_, 0) => members[1..].to_vec(),
            _ => members[..1].to_vec(),
        };
        FailureWatch::new(move || {
            let lost = |what: String| Error::new(ErrorKind::PeerLost, what);
            let leases = store.multi_get(&Vec::from_iter(watched.iter().copied().map(alive_key)));
            if let Some(at) = leases.ok()?.iter().position(Vec::is_empty) {
                return Some(lost(format!("rank {} was lost", watched[at])).with_peer(watched[at]));
            }
            has_begun(&next).then(|| lost("a rank was lost, and the others regroup".into()))
        })
    }
}
