//! Forming a group on the store: the roll call, and ending early with one cause on every member.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::form::Founding;
use super::regroup::is_loss;
use crate::backend::{Backends, FailureWatch, disagreement, fingerprint};
use crate::rollcall::{decode, encode};
use crate::{Error, ErrorKind, GroupOptions, Result, RollCall, Store};

/// How long a lost store waits for the parent group to say which rank took it along.
const EXPLANATION_WAIT: Duration = Duration::from_millis(500);
const FAILURE: &str = "failure";
const MOST_SHOWN: usize = 16;

impl Backends {
    /// What the ranks of a world must agree on before they call a backend.
    #[doc(hidden)]
    pub fn terms(&self, deterministic: bool, check_device_calls: bool) -> String {
        format!(
            "backend {}, device backend {}, deterministic {deterministic}, \
             check_device_calls {check_device_calls}",
            self.host.name(),
            self.device.as_ref().map_or("none", |backend| backend.name()),
        )
    }
}

impl Founding<'_> {
    /// Waits for all members, compares their settings, and returns the group's unique id.
    pub(super) fn meet(
        &self,
        place: &dyn Store,
        backends: &Backends,
        options: &GroupOptions,
        until: &FailureWatch,
    ) -> Result<String> {
        let settings = backends.terms(options.deterministic, options.check_device_calls);
        let order = match self.members.split_at_checked(MOST_SHOWN) {
            Some((first, rest)) => {
                format!("{first:?}, then {:x}", fingerprint(rest.iter().copied()))
            }
            None => format!("{:?}", self.members),
        };
        // In sorted order, so that ranks which list the members differently still meet.
        let mut sorted = self.members.to_vec();
        sorted.sort_unstable();
        let me = self.members.get(self.rank);
        let rank = me.map_or(self.rank, |me| sorted.partition_point(|other| other < me));
        let roll_call = RollCall::new(place, rank, sorted.len(), &options.host, self.wait);
        let met =
            roll_call.with_global_ranks(&sorted).until(until).run([settings, order], |cards| {
                let all =
                    |at: usize| cards.iter().map(move |(process, it)| (process.rank, &it[at]));
                disagreement("configuration", all(0))
                    .or_else(|| disagreement("order of the members", all(1)))
                    .map_or(Ok(vec![(); cards.len()]), Err)
            });
        met.map(|(id, ())| id).map_err(|error| self.explain(trace(error, &self.parent_failure)))
    }
}

/// A watch for the cause that a member has [`share`]d on `store`, or else for `parent`'s.
pub(super) fn watch(store: Arc<dyn Store>, parent: FailureWatch) -> FailureWatch {
    FailureWatch::new(move || parent.get().or_else(|| decode(&store.try_get(FAILURE).ok()??).ok()))
}

/// `later` is asked first, so that `first` has the last words of a rank that it shows as gone.
pub(super) fn or_else(first: FailureWatch, later: FailureWatch) -> FailureWatch {
    FailureWatch::new(move || {
        let later = later.get();
        first.get().or(later)
    })
}

/// Tells the other members why `rank` gives up, and returns the first such cause.
pub(super) fn share(store: &dyn Store, rank: usize, error: Error) -> Error {
    let mut told = error.clone().reported_by(rank);
    if error.peer().is_none() && !is_loss(&error) && error.kind() != ErrorKind::Mismatch {
        told = told.with_peer(rank);
    }
    let first = || decode(&store.compare_set(FAILURE, b"", &encode(&told).ok()?).ok()??).ok();
    first().filter(|first| *first != told && is_loss(&error)).unwrap_or(error)
}

/// The failure of `parent`, if `error` may be no more than its echo.
pub(super) fn trace(error: Error, parent: &FailureWatch) -> Error {
    let started = Instant::now();
    while is_loss(&error) {
        if let Some(cause) = parent.get() {
            return cause;
        }
        let is_store_lost = error.kind() == ErrorKind::PeerLost && error.peer().is_none();
        if !is_store_lost || started.elapsed() > EXPLANATION_WAIT {
            break;
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    error
}
