//! The groups that have started collectives, and which of them are worth polling.
//!
//! Only a look at a board shows whether its round is complete, but a host has few boards. A group
//! without one is polled when the transport says so, and now and then for its deadlines.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};

use dist_core::fork::lock;
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use crate::group::Group;
use crate::members::GroupId;
use crate::pace::{self, MICROSECOND, MILLISECOND, Nanos};
use crate::wait::Look;

const ALL_EVERY: Nanos = 10 * MILLISECOND;
/// About ten times what a poll takes, so that the cost of many groups grows as they do.
const ALL_EVERY_A_GROUP: Nanos = 4 * MICROSECOND;

#[derive(Default)]
pub(super) struct Busy {
    /// Those without a board, and those with one.
    groups: Mutex<[FxHashMap<GroupId, Arc<Group>>; 2]>,
    count: AtomicUsize,
    all_due: AtomicU64,
}

impl Busy {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.count.load(Relaxed) == 0
    }

    pub(super) fn set(&self, group: &Group, is_busy: bool) {
        let mut groups = lock(&self.groups);
        let its_kind = &mut groups[usize::from(group.board.get().is_some())];
        match is_busy {
            true => its_kind.extend(group.this.upgrade().map(|it| (it.id, it))),
            false => _ = its_kind.remove(&group.id),
        }
        self.count.store(groups[0].len() + groups[1].len(), Relaxed);
    }

    /// Polls those that may be able to go on, such as the `ready` ones. Says whether any did.
    pub(super) fn advance(&self, look: Look, ready: FxHashSet<GroupId>) -> bool {
        let due =
            (look >= Look::Check).then(pace::now).filter(|&now| now >= self.all_due.load(Relaxed));
        let chosen: SmallVec<[_; 4]> = match &*lock(&self.groups) {
            [plain, on_boards] if due.is_some() => {
                plain.values().chain(on_boards.values()).cloned().collect()
            }
            [plain, on_boards] => {
                let ready = ready.iter().filter_map(|id| plain.get(id));
                ready.chain(on_boards.values()).cloned().collect()
            }
        };
        let moved = chosen.iter().fold(false, |moved, group| group.advance(look) | moved);
        if due.is_some() {
            let rest = ALL_EVERY.max(chosen.len() as Nanos * ALL_EVERY_A_GROUP);
            self.all_due.store(pace::now() + rest, Relaxed);
        }
        moved
    }
}
