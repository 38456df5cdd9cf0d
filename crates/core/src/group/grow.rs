//! Taking in ranks that were started after the world had formed.
//!
//! A newcomer leases its key and adds itself to a log. Members admit those in the log by regrouping.

use std::collections::BTreeMap;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use super::Group;
use super::connecting::Connecting;
use super::regroup::{RoundId, Terms, admission_key, is_loss};
use super::survivors::Survivors;
use crate::membership::{Supervision, alive_key, entry_key, push};
use crate::rollcall::{decode, encode};
use crate::store::get_within;
use crate::{Backends, Error, ErrorKind, GroupOptions, Result, Store, lock};

/// Its entries are a rank, and how often that has tried before.
const ARRIVALS: &str = "arrivals";
const MOST_TRIES: usize = 4;
/// How often rank 0 looks at the store, and how long it waits there for an answer.
const LOOK_EVERY: Duration = Duration::from_millis(50);
const LOOK_FOR: Duration = Duration::from_millis(1);

/// The living newcomers from entry `from` of the log on, each with its entry, and the log's length.
pub(super) fn waiting(store: &dyn Store, from: usize) -> Result<(BTreeMap<usize, usize>, usize)> {
    let (mut entries, mut end) = (BTreeMap::new(), from);
    while let Some(arrival) = store.try_get(&entry_key(ARRIVALS, end))? {
        entries.insert(decode::<(usize, usize)>(&arrival)?.0, end);
        end += 1;
    }
    let mut leases =
        store.multi_get(&Vec::from_iter(entries.keys().copied().map(alive_key)))?.into_iter();
    entries.retain(|_, _| leases.next().is_some_and(|lease| !lease.is_empty()));
    Ok((entries, end))
}

/// Rank 0's view of the log. It looks on a thread, so that a slow store does not slow the steps.
#[derive(Debug, Default)]
pub(super) struct Lookout {
    last: Option<Instant>,
    answer: Option<mpsc::Receiver<bool>>,
    has_seen_any: bool,
}

impl Lookout {
    fn look(&mut self, store: &Arc<dyn Store>, from: usize) -> bool {
        let mut wait = Duration::ZERO;
        if self.answer.is_none() && self.last.is_none_or(|last| last.elapsed() >= LOOK_EVERY) {
            let (store, (tell, told)) = (store.clone(), mpsc::channel());
            let look = move || tell.send(waiting(&*store, from).is_ok_and(|it| !it.0.is_empty()));
            _ = std::thread::Builder::new().name("dist-arrivals".into()).spawn(look);
            (self.answer, self.last, wait) = (Some(told), Some(Instant::now()), LOOK_FOR);
        }
        match self.answer.as_ref().map(|answer| answer.recv_timeout(wait)) {
            None | Some(Err(mpsc::RecvTimeoutError::Timeout)) => {}
            Some(answer) => (self.answer, self.has_seen_any) = (None, answer == Ok(true)),
        }
        self.has_seen_any
    }
}

impl Group {
    /// Whether ranks are waiting to be admitted by [`grow`](Self::grow). It is a collective of one
    /// byte, so all ranks get the same answer. A rank that has just arrived may show only next time.
    ///
    /// Newcomers wait for the world of a job under `distctl run`, and for the groups that come of
    /// that by `shrink` and `grow`.
    #[track_caller]
    pub fn has_newcomers(&self) -> Result<bool> {
        self.engine.owner.check()?;
        let mut answer = [false];
        if let Some(lineage) = lock(&self.engine.lineage).as_mut().filter(|_| self.rank() == 0) {
            let from = lineage.arrivals;
            answer[0] = from.is_some_and(|it| lineage.lookout.look(&self.engine.world.store, it));
        }
        self.broadcast(&mut answer, 0).map(|()| answer[0])
    }

    /// Forms a new group of this one's ranks, in their order, and then the newcomers that are waiting.
    ///
    /// Every rank makes this call. A newcomer's `init` returns the same group. A rank that is lost
    /// meanwhile is left out, as by [`shrink`](Self::shrink) with this `wait`, or else this group
    /// fails and the error calls for a `shrink`. Form other groups anew from the result.
    #[track_caller]
    pub fn grow(&self, wait: Duration) -> Result<Self> {
        self.barrier()?;
        let _shown = self.show_forming("grow");
        self.regroup(Terms { least: None, admits: true }, wait, || None)
    }

    /// Tells a world that has just connected about its job.
    #[doc(hidden)]
    pub fn supervise(&self, supervision: Supervision) {
        if let Some(lineage) = &mut *lock(&self.engine.lineage) {
            lineage.arrivals = supervision.launchers.is_some().then_some(0);
        }
        self.engine.world.supervise(supervision, self.members());
    }

    /// Waits, as the newcomer with the global number `me`, until the world on `store` has grown.
    /// This rank has leased its key there.
    #[doc(hidden)]
    pub fn enter(
        backends: Backends,
        store: Arc<dyn Store>,
        me: usize,
        options: GroupOptions,
        supervision: Supervision,
    ) -> Result<Self> {
        options.credentials.check_listener(options.address)?;
        let mut tries = 0;
        loop {
            let entry = push(&*store, ARRIVALS, &encode(&(me, tries))?)?;
            let (name, wait, round, survivors) =
                await_admission(&*store, me, entry, options.timeout)?;
            let (store, backends, options, supervision) =
                (&store, &backends, &options, &supervision);
            let connecting =
                Connecting { name: &name, me, store, backends, options, supervision, wait };
            tries += 1;
            match connecting.form(&round, &survivors, None, &mut None) {
                Err(error) if is_loss(&error) && tries < MOST_TRIES => {}
                outcome => return outcome,
            }
        }
    }
}

/// The group's name, the members' `wait`, and the round that has listed `me` for this `entry` of the log.
fn await_admission(
    store: &dyn Store,
    me: usize,
    entry: usize,
    timeout: Duration,
) -> Result<(String, Duration, RoundId, Survivors)> {
    let admission = get_within(store, &admission_key(entry), timeout)?.ok_or_else(|| {
        let message = format!(
            "rank {me} was not admitted within {timeout:?}; the running ranks must call `grow`"
        );
        Error::new(ErrorKind::Timeout, message).with_peer(me)
    })?;
    store.delete(&admission_key(entry))?;
    decode(&admission)
}
