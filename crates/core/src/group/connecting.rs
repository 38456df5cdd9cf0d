//! Forming the group that a round has listed.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use super::Group;
use super::form::Founding;
use super::regroup::{Lineage, RoundId};
use super::survivors::{Survivors, has_begun};
use crate::backend::{Derivation, FailureWatch};
use crate::membership::{Change, Leases, Supervision, alive_key};
use crate::{Backends, Error, ErrorKind, GroupOptions, Result, Store, lock};

/// The least time that ranks which have just reported get to connect.
const CONNECTING: Duration = Duration::from_secs(5);

/// A member's or a newcomer's part.
pub(super) struct Connecting<'a> {
    pub(super) name: &'a str,
    /// Its global rank.
    pub(super) me: usize,
    pub(super) store: &'a Arc<dyn Store>,
    pub(super) backends: &'a Backends,
    pub(super) options: &'a GroupOptions,
    pub(super) supervision: &'a Supervision,
    pub(super) wait: Duration,
}

impl Connecting<'_> {
    /// Succeeds only if all members have connected. A group that others may have finished, although
    /// this rank could not, is put in `unfinished`.
    pub(super) fn form(
        &self,
        round: &RoundId,
        survivors: &Survivors,
        old: Option<&Group>,
        unfinished: &mut Option<Group>,
    ) -> Result<Group> {
        let me = self.me;
        let rank = survivors.members.iter().position(|&rank| rank == me).ok_or_else(|| {
            let message = format!("rank {me} came too late: the others have gone on without it");
            Error::new(ErrorKind::Timeout, message).with_peer(me).with_group(self.name)
        })?;
        let group = self.connect(round, survivors, rank, old)?;
        let barrier = group.with_timeout(self.wait.max(CONNECTING)).barrier();
        barrier.inspect_err(|_| *unfinished = Some(group.clone()))?;
        let admitted = survivors.change.admitted.clone();
        if let Some(launchers) = &self.supervision.launchers
            && !admitted.is_empty()
            && (rank == 0 || old.is_none())
        {
            let told = Change { admitted, left_out: Vec::new() }.publish(&**launchers);
            told.inspect_err(|_| *unfinished = Some(group.clone()))?;
        }
        group.engine.world.supervise(self.supervision.clone(), group.members());
        *lock(&group.engine.lineage) = Some(Lineage::at(round.next(), survivors.arrivals));
        Ok(group)
    }

    fn connect(
        &self,
        round: &RoundId,
        survivors: &Survivors,
        rank: usize,
        old: Option<&Group>,
    ) -> Result<Group> {
        let origin = old.filter(|_| survivors.of_one_group);
        let kept: HashSet<_> = survivors.members.iter().collect();
        let old_members = origin.into_iter().flat_map(|old| old.members().iter().enumerate());
        let lost = Vec::from_iter(old_members.filter(|it| !kept.contains(it.1)).map(|it| it.0));
        let watch = self.watch(round, &survivors.members, rank);
        let founding = Founding {
            name: self.name,
            members: survivors.members.as_slice().into(),
            rank,
            store: self.store.clone(),
            origin: origin.map(|old| (&*old.engine, Derivation::Shrink { lost: &lost })),
            wait: self.wait.max(CONNECTING),
            parent_failure: watch.clone(),
            early_exit: FailureWatch::default(),
        };
        let id = founding.meet(&round.keys(self.store), self.backends, self.options, &watch)?;
        founding.found_world(id, self.backends.clone(), self.options.clone())
    }

    /// A watch for a sign that these `members` will never connect. The first looks for all others.
    fn watch(&self, round: &RoundId, members: &[usize], rank: usize) -> FailureWatch {
        let (store, next) = (self.store.clone(), round.next().keys(self.store));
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
