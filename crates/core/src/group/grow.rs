//! Taking in ranks that were started after the world had formed.
//!
//! A newcomer leases its key and adds itself to a log. Members admit those in the log by regrouping.

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use super::Group;
use super::regroup::{Admission, Regrouping, Terms, admission_key};
use crate::membership::{Supervision, alive_key, append, entry_key};
use crate::rollcall::{decode, encode};
use crate::store::get_within;
use crate::{Backends, Error, ErrorKind, GroupOptions, Result, Store, lock};

const ARRIVALS: &str = "arrivals";
/// How often rank 0 looks at the store, and how long it waits there for an answer.
const LOOK_EVERY: Duration = Duration::from_millis(50);
const LOOK_FOR: Duration = Duration::from_millis(1);

/// The living newcomers from entry `from` of the log on, and the number of entries.
pub(super) fn waiting(store: &dyn Store, from: usize) -> Result<(Vec<usize>, usize)> {
    let mut ranks = Vec::new();
    while let Some(rank) = store.try_get(&entry_key(ARRIVALS, from + ranks.len()))? {
        ranks.push(decode(&rank)?);
    }
    let end = from + ranks.len();
    let mut leases =
        store.multi_get(&Vec::from_iter(ranks.iter().copied().map(alive_key)))?.into_iter();
    ranks.retain(|_| leases.next().is_some_and(|lease| !lease.is_empty()));
    Ok((ranks, end))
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
            let from = lineage.job.as_ref().map(|job| job.arrivals);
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
        self.regroup(Terms { least: None, admits: true }, wait, || None)
    }

    /// Tells a world that has just connected about its job.
    #[doc(hidden)]
    pub fn supervise(&self, supervision: Supervision) {
        if let Some(lineage) = &mut *lock(&self.engine.lineage) {
            lineage.job = supervision.launchers.is_some().then(Default::default);
        }
        _ = self.engine.world.supervision.set(supervision);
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
        append(&*store, ARRIVALS, 0, &encode(&me)?)?;
        let Some(admission) = get_within(&*store, &admission_key(me), options.timeout)? else {
            let message = format!(
                "rank {me} was not admitted within {:?}; the running ranks must call `grow`",
                options.timeout
            );
            return Err(Error::new(ErrorKind::Timeout, message).with_peer(me));
        };
        let Admission { name, wait, lineage, survivors } = decode(&admission)?;
        store.delete(&admission_key(me))?;
        let (terms, old) = (Terms { least: None, admits: true }, None);
        let (backends, options, supervision) = (&backends, &options, &supervision);
        let regrouping = Regrouping {
            name: &name,
            me,
            store: &store,
            backends,
            options,
            supervision,
            terms,
            wait,
            old,
        };
        regrouping.connect_until_formed(lineage, survivors)
    }
}
