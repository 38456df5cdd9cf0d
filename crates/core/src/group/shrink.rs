//! Going on without the ranks that were lost.

use std::collections::HashSet;
use std::time::Duration;

use super::Group;
use super::engine::Engine;
use super::regroup::Terms;
use crate::{Error, ErrorKind, Result};

impl Group {
    /// After a failure, forms a new group of the ranks that are left, in their old order.
    ///
    /// Every survivor makes this call once, and all get the same members. A rank that is known to
    /// have died or exited is not waited for; one that does not call within `wait` is left out, and
    /// gets an error if it comes later. The store must still be running. Global ranks keep their
    /// numbers.
    ///
    /// The new group needs more than half of the ranks that are not known to have died or exited.
    /// With fewer the error is a `Timeout` that names the absent, and the call can be made again.
    ///
    /// This group is aborted, and so is every other made only of its members, where a survivor
    /// might be waiting. Form them anew from the result.
    #[track_caller]
    pub fn shrink(&self, wait: Duration) -> Result<Self> {
        let _shown = self.show_forming("shrink");
        self.regroup(Terms { least: None, admits: false }, wait, || Some(self.call_off()))
    }

    /// [`shrink`](Self::shrink), to a group of at `least` this many ranks in place of a majority.
    /// If ranks ask for different numbers, the largest counts.
    #[track_caller]
    pub fn shrink_to(&self, least: usize, wait: Duration) -> Result<Self> {
        let _shown = self.show_forming("shrink");
        self.regroup(Terms { least: Some(least), admits: false }, wait, || Some(self.call_off()))
    }

    /// Shows that this rank regroups, for as long as the result lives.
    #[track_caller]
    pub(super) fn show_forming(&self, operation: &'static str) -> Option<impl Sized> {
        let Engine { owner, world, recorder, .. } = &*self.engine;
        owner.check().ok()?;
        Some(world.logbook.begin_forming(
            operation,
            self.name(),
            recorder.members.clone(),
            self.site(),
        ))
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
}
