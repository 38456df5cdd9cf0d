//! The rounds in which a group shrinks or grows.
//!
//! In each round the ranks report to the store, and the first list of members to be stored counts.
//! If its group cannot be formed, the next round starts from that list. A rank that did form it
//! gets to the same round by regrouping again, so two groups never go on. Newcomers have no vote:
//! if their round fails, the members go on without them and they wait for another.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Group;
use super::connecting::Connecting;
use super::grow::Lookout;
use super::survivors::{Round, Survivors};
use super::validate::refusal;
use crate::backend::Absence;
use crate::membership::Change;
use crate::rollcall::encode;
use crate::{Error, ErrorKind, PrefixStore, Result, Store, lock};

const MOST_ROUNDS: usize = 8;
/// How many of the missing ranks a backend is asked to look for at a time.
const MOST_SOUGHT: usize = 16;

/// A round of the groups that come of one.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct RoundId {
    /// The id of the group that was not itself made by regrouping.
    ancestor: String,
    number: u64,
}

impl RoundId {
    pub(super) fn keys(&self, store: &Arc<dyn Store>) -> PrefixStore {
        PrefixStore::new(format!("{}/shrink/{}", self.ancestor, self.number), store.clone())
    }

    pub(super) fn next(&self) -> Self {
        Self { ancestor: self.ancestor.clone(), number: self.number + 1 }
    }
}

/// Where a group's ranks will next meet.
pub(super) struct Lineage {
    round: RoundId,
    /// How many arrivals have been dealt with, if the ancestor is the world of a job with launchers.
    pub(super) arrivals: Option<usize>,
    pub(super) lookout: Lookout,
    /// The round before, if this rank could not form its group.
    failed: Option<Failed>,
}

struct Failed {
    round: RoundId,
    survivors: Survivors,
    cause: Error,
}

impl Lineage {
    pub(super) fn of(ancestor: String) -> Self {
        Self::at(RoundId { ancestor, number: 0 }, None)
    }

    pub(super) fn at(round: RoundId, arrivals: Option<usize>) -> Self {
        Self { round, arrivals, lookout: Lookout::default(), failed: None }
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

/// For the newcomer with this `entry` in the log of arrivals.
pub(super) fn admission_key(entry: usize) -> String {
    format!("admission/{entry}")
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
        let mut lineage = lock(&self.engine.lineage).take().ok_or_else(|| {
            refusal(format_args!("a group shrinks once, or grows; use the group that came of it"))
                .with_group(self.name())
        })?;
        let world = &self.engine.world;
        let connecting = Connecting {
            name: self.name(),
            me: world.global_rank,
            store: &world.store,
            backends: &world.backends,
            options: &world.options,
            supervision: world.supervision.get_or_init(Default::default),
            wait,
        };
        let (cause, mut unfinished) = (begin(), None);
        for rounds in 1.. {
            let agreed = self.agree(&lineage, terms, cause.as_ref(), wait);
            // Until now, or a rank that did finish it would take this one to have left.
            drop(unfinished.take());
            let survivors = match agreed {
                Ok(survivors) => survivors,
                Err(error) => {
                    *lock(&self.engine.lineage) = Some(lineage);
                    return Err(error.with_group(self.name()));
                }
            };
            if survivors.members.first() == Some(&world.global_rank) {
                // The last round's first rank may have died before it could.
                let last = lineage.failed.iter().map(|it| (&it.round, &it.survivors));
                for (round, survivors) in last.chain([(&lineage.round, &survivors)]) {
                    self.announce(round, survivors, wait)
                        .map_err(|it| it.with_group(self.name()))?;
                }
            }
            let cause =
                match connecting.form(&lineage.round, &survivors, Some(self), &mut unfinished) {
                    Ok(group) => return Ok(group.with_timeout(self.timeout)),
                    Err(error) if rounds < MOST_ROUNDS && self.may_retry(&error, &survivors) => {
                        error
                    }
                    Err(error) => return Err(error),
                };
            let (round, next) =
                (lineage.round.clone(), Lineage::at(lineage.round.next(), survivors.arrivals));
            lineage = Lineage { failed: Some(Failed { round, survivors, cause }), ..next };
        }
        unreachable!("the rounds are counted")
    }

    fn agree(
        &self,
        lineage: &Lineage,
        terms: Terms,
        cause: Option<&Error>,
        wait: Duration,
    ) -> Result<Survivors> {
        let (world, failed) = (&self.engine.world, lineage.failed.as_ref());
        let round = Round {
            keys: &lineage.round.keys(&world.store),
            world: &*world.store,
            candidates: failed.map_or(self.members(), |it| &it.survivors.members),
            me: world.global_rank,
            leases: world.supervision.get().map(|it| it.leases).unwrap_or_default(),
            arrivals: lineage.arrivals,
            absences: &|missing| self.absences(missing, cause, failed),
            wait,
        };
        round.agree(Terms { admits: terms.admits && failed.is_none(), ..terms }, failed.is_none())
    }

    /// What this rank knows now. It also looks for those that are `missing`. Ranks are global.
    fn absences(
        &self,
        missing: &[usize],
        cause: Option<&Error>,
        failed: Option<&Failed>,
    ) -> Vec<(usize, Absence)> {
        let lost = |cause: &Error| cause.peer().filter(|_| cause.kind() == ErrorKind::PeerLost);
        let host = &self.engine.host;
        let sought = missing.iter().take(MOST_SOUGHT).filter_map(|&rank| self.rank_of(rank));
        let departed = Vec::from_iter(sought.filter(|&rank| host.departure(rank).is_some()));
        let (known, named) = match host.absences() {
            Some(known) => (known, None),
            None => {
                (departed.into_iter().map(|it| (it, Absence::Left)).collect(), cause.and_then(lost))
            }
        };
        let known = known.into_iter().map(|(rank, how)| (self.members()[rank], how));
        let mut known = Vec::from_iter(known.chain(named.map(|rank| (rank, Absence::Died))));
        if let Some(Failed { survivors, cause, .. }) = failed {
            // A rank that formed the last round's group has left this one too.
            known.retain(|&(_, how)| how != Absence::Left);
            match &survivors.change.admitted[..] {
                [] => known.extend(lost(cause).map(|rank| (rank, Absence::Unreachable))),
                // Whoever the cause names, it may be a newcomer's word.
                newcomers => known.extend(newcomers.iter().map(|&rank| (rank, Absence::Left))),
            }
        }
        known
    }

    /// Tells the launchers and the newcomers of a round's list. Doing so twice is harmless.
    fn announce(&self, round: &RoundId, survivors: &Survivors, wait: Duration) -> Result<()> {
        let (world, left_out) = (&self.engine.world, &survivors.change.left_out);
        let launchers = world.supervision.get().and_then(|it| it.launchers.as_deref());
        let Some(launchers) = launchers.filter(|_| survivors.arrivals.is_some()) else {
            return Ok(());
        };
        if !left_out.is_empty() {
            Change { admitted: Vec::new(), left_out: left_out.clone() }.publish(launchers)?;
        }
        let admission = encode(&(self.name(), wait, round, survivors))?;
        let admissions =
            survivors.entries.iter().map(|&entry| (admission_key(entry), Some(admission.clone())));
        world.store.multi_write(&Vec::from_iter(admissions))
    }

    fn may_retry(&self, error: &Error, survivors: &Survivors) -> bool {
        let me = self.global_rank();
        // Whatever is wrong with a newcomer, such as its settings, must not end the job.
        let has_newcomers = !survivors.change.admitted.is_empty();
        survivors.members.contains(&me)
            && (has_newcomers || is_loss(error) && error.peer() != Some(me))
    }
}

pub(super) fn is_loss(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::PeerLost | ErrorKind::Timeout | ErrorKind::Aborted)
}
