//! What a world and its launchers tell each other as ranks are lost and admitted.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::backend::{FailureWatch, name_ranks};
use crate::flight::Observer;
use crate::rollcall::{decode, encode};
use crate::store::get_within;
use crate::{Error, ErrorKind, Result, Store};

/// Whether each rank has leased its [`alive_key`] in the world's store.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Leases {
    /// No.
    #[default]
    None,
    /// Yes, for as long as its connection lasts.
    Connected,
    /// Yes, for as long as it renews it, which a suspended rank does not.
    Renewed,
}

/// What a world knows of the job around it.
#[derive(Clone, Debug, Default)]
pub struct Supervision {
    /// The same on all ranks.
    pub leases: Leases,
    /// The keys that the launchers of this attempt read.
    pub launchers: Option<Arc<dyn Store>>,
    /// Who is told of the world, and of those that come of it.
    pub observers: Vec<Arc<dyn Observer>>,
}

impl Supervision {
    /// Shows a rank that the launchers have [lost](announce_loss) before its `init` had returned.
    pub fn early_loss(&self) -> FailureWatch {
        let launchers = self.launchers.clone();
        FailureWatch::new(move || decode(&launchers.as_ref()?.try_get(EARLY_LOSS).ok()??).ok())
    }

    /// Shows a rank of a world of `size` whose lease in `store` has ended before the world formed.
    /// Rank 0 looks for all others, and they for it.
    pub fn early_exit(&self, store: Arc<dyn Store>, rank: usize, size: usize) -> FailureWatch {
        if self.leases == Leases::None {
            return FailureWatch::default();
        }
        let watched = if rank == 0 { 1..size } else { 0..1 };
        FailureWatch::new(move || {
            let leases = store.multi_get(&Vec::from_iter(watched.clone().map(alive_key))).ok()?;
            let lost = watched.start + leases.iter().position(Vec::is_empty)?;
            let message =
                format!("rank {lost} died, was cut off or gave up before the world had formed");
            let error = Error::new(ErrorKind::PeerLost, message).with_peer(lost);
            store.try_get(FORMED).ok()?.is_none().then_some(error)
        })
    }

    /// For a rank that has the world, and may be gone before the others have it.
    pub fn note_formed(&self, store: &dyn Store) {
        // If the store has ended, nobody can see an early exit either.
        if self.leases != Leases::None {
            _ = store.set(FORMED, b"+");
        }
    }

    /// From now on, the loss of `rank` fails no other rank's `init`.
    pub fn finish_init(&self, rank: usize) -> Result<()> {
        self.launchers.iter().try_for_each(|it| it.set(&entry_key(READY, rank), b"+"))
    }
}

const FORMED: &str = "formed";
const READY: &str = "ready";
const EARLY_LOSS: &str = "early_loss";

/// For launchers that go on without these of an attempt's first `ranks`. Ends the `init` of the
/// others, if that needs any of them.
pub fn announce_loss(launchers: &dyn Store, ranks: Range<usize>) -> Result<()> {
    let keys = Vec::from_iter(ranks.clone().map(|rank| entry_key(READY, rank)));
    let marks = ranks.zip(launchers.multi_get(&keys)?);
    let early = Vec::from_iter(marks.filter(|(_, mark)| mark.is_empty()).map(|(rank, _)| rank));
    let Some(&first) = early.first() else { return Ok(()) };
    let message =
        format!("the world cannot form without {}, which the job lost", name_ranks(early));
    let error = Error::new(ErrorKind::PeerLost, message).with_peer(first);
    launchers.compare_set(EARLY_LOSS, b"", &encode(&error)?).map(drop)
}

/// The key that shows that the rank with this global number can still reach the store.
pub fn alive_key(rank: usize) -> String {
    format!("alive/{rank}")
}

/// How a world's members changed when it regrouped. Ranks are global.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Change {
    /// The newcomers that are members from now on.
    pub admitted: Vec<usize>,
    /// The members that it went on without, and that may still be running.
    pub left_out: Vec<usize>,
}

const CHANGES: &str = "changes";

impl Change {
    /// The change with this `index` among the `launchers`' keys, if it comes within `wait`.
    pub fn read(launchers: &dyn Store, index: usize, wait: Duration) -> Result<Option<Self>> {
        let value = get_within(launchers, &entry_key(CHANGES, index), wait)?;
        value.as_deref().map(decode).transpose()
    }

    /// Tells the launchers. They may hear it twice.
    pub fn publish(&self, launchers: &dyn Store) -> Result<()> {
        push(launchers, CHANGES, &encode(self)?).map(drop)
    }
}

/// [`append`], from about the end of the log.
pub(crate) fn push(store: &dyn Store, log: &str, value: &[u8]) -> Result<usize> {
    let hint = format!("{log}/last");
    let from = store.try_get(&hint)?.map_or(Ok(0), |last| decode(&last))?;
    let index = append(store, log, from, value)?;
    store.set(&hint, &encode(&index)?).map(|()| index)
}

/// The key of an entry in a log, which has no gaps.
pub fn entry_key(log: &str, index: usize) -> String {
    format!("{log}/{index}")
}

/// Adds `value` to `log` unless it is there, at `from` or later, and returns its index.
pub fn append(store: &dyn Store, log: &str, from: usize, value: &[u8]) -> Result<usize> {
    let mut index = from;
    while store.compare_set(&entry_key(log, index), b"", value)?.as_deref() != Some(value) {
        index += 1;
    }
    Ok(index)
}
