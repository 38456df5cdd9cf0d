//! Going on without the ranks that were lost.
//!
//! The survivors regroup in numbered rounds. In each they report to the store, and the first list
//! of reporters to be stored counts. If its group cannot be formed, the next round starts from that
//! list. A rank that did form it gets to the same round by shrinking again, so there are never two
//! groups of survivors.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use super::Group;
use super::form::Founding;
use super::survivors::{self, Survivors};
use super::validate::refusal;
use crate::backend::{Derivation, FailureWatch};
use crate::{Error, ErrorKind, PrefixStore, Result, Store, lock};

/// The least time that ranks which have just reported get to connect.
const CONNECTING: Duration = Duration::from_secs(5);
const MOST_ROUNDS: usize = 4;

/// The round in which a group's survivors will meet.
#[derive(Clone, Debug)]
pub(super) struct Lineage {
    /// The id of the group that was not itself made by a shrink.
    pub(super) ancestor: String,
    pub(super) round: u64,
}

impl Group {
    /// After a failure, forms a new group of the ranks that are left, in their old order.
    ///
    /// Every survivor makes this call once, and all get the same members. A rank that is known to
    /// be dead is not waited for; one that does not call within `wait` is left out, and gets an
    /// error if it comes later. The store must still be running. Global ranks keep their numbers.
    ///
    /// This group is aborted, and so is every other made only of its members, where a survivor
    /// might be waiting. Form them anew from the result.
    pub fn shrink(&self, wait: Duration) -> Result<Self> {
        self.engine.owner.check()?;
        let mut lineage = lock(&self.engine.lineage).take().ok_or_else(|| {
            refusal(format_args!("a group shrinks once; shrink the group that came of it"))
                .with_group(self.name())
        })?;
        let mut cause = self.call_off();
        let mut candidates = self.members().to_vec();
        let mut retries = 0;
        loop {
            let dead = cause.peer().filter(|_| cause.kind() == ErrorKind::PeerLost);
            let prefix = format!("{}/shrink/{}", lineage.ancestor, lineage.round);
            let round = Arc::new(PrefixStore::new(prefix, self.engine.world.store.clone()));
            let me = self.global_rank();
            let survivors = survivors::agree(&*round, &candidates, me, dead, retries == 0, wait)?;
            lineage.round += 1;
            match self.regroup(&*round, &survivors, wait) {
                Ok(group) => {
                    *lock(&group.engine.lineage) = Some(lineage);
                    return Ok(group.with_timeout(self.timeout));
                }
                Err(error) if retries + 1 < MOST_ROUNDS && self.may_retry(&error) => {
                    (cause, candidates, retries) = (error, survivors.members, retries + 1);
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Ends this group and those within it, and returns the first cause.
    fn call_off(&self) -> Error {
        // The news may have come through another group first.
        let known = self.failure().or_else(|| self.engine.recorder.excuse());
        let cause = self.engine.poison(known.unwrap_or_else(|| {
            let me = self.global_rank();
            let message = format!("rank {me} aborted (it is regrouping with the survivors)");
            Error::new(ErrorKind::Aborted, message).with_peer(me).with_group(self.name())
        }));
        let ours: HashSet<_> = self.members().iter().collect();
        for engine in self.engine.world.engines.live() {
            if engine.recorder.members.iter().all(|member| ours.contains(member)) {
                engine.poison(engine.failure().unwrap_or_else(|| cause.clone()));
            }
        }
        cause
    }

    fn may_retry(&self, error: &Error) -> bool {
        matches!(error.kind(), ErrorKind::PeerLost | ErrorKind::Timeout)
            && error.peer().is_some_and(|peer| peer != self.global_rank())
    }

    fn regroup(&self, round: &dyn Store, survivors: &Survivors, wait: Duration) -> Result<Self> {
        let (world, me) = (&self.engine.world, self.global_rank());
        let rank = survivors.members.iter().position(|&rank| rank == me).ok_or_else(|| {
            let message = format!("rank {me} came too late: the others have gone on without it");
            Error::new(ErrorKind::Timeout, message).with_peer(me).with_group(self.name())
        })?;
        let kept: HashSet<_> = survivors.members.iter().collect();
        let is_lost = |&rank: &usize| !kept.contains(&self.members()[rank]);
        let lost: Vec<_> = (0..self.size()).filter(is_lost).collect();
        let how = survivors.of_one_group.then_some(Derivation::Shrink { lost: &lost });
        let founding = Founding {
            name: self.name(),
            members: survivors.members.as_slice().into(),
            rank,
            store: world.store.clone(),
            origin: how.map(|how| (&*self.engine, how)),
            wait: wait.max(CONNECTING),
            parent_failure: FailureWatch::default(),
        };
        let id = founding.meet(round, &world.backends, &world.options, &FailureWatch::default())?;
        founding.found_world(id, world.backends.clone(), world.options.clone())
    }
}
