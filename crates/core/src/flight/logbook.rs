//! What one rank knows of all its groups in a world: their calls, and what has failed.

use std::collections::{HashMap, VecDeque};
use std::fmt::Debug;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::clock::{Clock, Moment, ticks};
use super::record::{FormingRecord, VERSION};
use super::{Finding, FlightRecord, Recorder, Site, Status};
use crate::backend::FailureWatch;
use crate::fork::Owner;
use crate::weak_list::WeakList;
use crate::{Error, GroupOptions, Result, Stats, lock};

const FAILED_GROUPS_KEPT: usize = 16;
/// For a timeline.
const DROPPED_GROUPS_KEPT: usize = 64;
/// The totals of groups with further names go under [`OTHER_NAMES`].
const MOST_NAMES: usize = 1024;
const OTHER_NAMES: &str = "other";

/// Looks on while a rank's worlds come and go.
pub trait Observer: Debug + Send + Sync {
    /// A world of these global ranks has formed, the job's first or one that has come of it.
    fn watch(&self, logbook: &Arc<Logbook>, members: &[usize]);

    /// Who is behind this rank's wait, which has timed out after `waited`. It may take a second.
    fn explain_timeout(&self, waited: Duration) -> Option<Finding> {
        let _ = waited;
        None
    }
}

/// A call that is making a group.
#[derive(Debug)]
pub(crate) struct Forming {
    operation: &'static str,
    name: String,
    members: Arc<[usize]>,
    site: Site,
    start: u64,
}

#[derive(Debug, Default)]
struct Dropped {
    totals: HashMap<String, Stats>,
    recorders: VecDeque<Arc<Recorder>>,
}

/// One rank's groups in one world. It holds no store or communicator, so any thread may keep it.
#[derive(Debug)]
pub struct Logbook {
    world: String,
    rank: usize,
    owner: Owner,
    host: String,
    directory: Option<PathBuf>,
    /// Whether the record is for a timeline, and so must outlast the groups.
    is_for_timeline: bool,
    is_ending: AtomicBool,
    formed: Moment,
    recorders: WeakList<Recorder>,
    forming: WeakList<Forming>,
    dropped: Mutex<Dropped>,
    /// Kept past their groups, or a later record would replace the one that shows the cause.
    /// Whoever writes the record holds this lock.
    failed: Mutex<VecDeque<Arc<Recorder>>>,
}

/// One death fails many groups at once. It is noted for the first, and for those with a call in it.
fn is_noted(failed: &VecDeque<Arc<Recorder>>, group: &Recorder, error: &Error) -> bool {
    let last = failed.front().and_then(|it| it.failure());
    group.met_during.get().is_none() && last.is_some_and(|last| last.message() == error.message())
}

fn add_to(totals: &mut HashMap<String, Stats>, group: &Recorder) {
    match totals.get_mut(&group.name) {
        Some(total) => *total += group.stats(),
        None => *totals.entry(OTHER_NAMES.into()).or_default() += group.stats(),
    }
}

impl Logbook {
    pub(crate) fn new(world: &str, rank: usize, options: &GroupOptions) -> Self {
        let (recorders, forming, dropped, failed) = Default::default();
        Self {
            world: world.to_owned(),
            rank,
            owner: Owner::current(),
            host: options.host.clone(),
            directory: options.flight_dir.clone(),
            is_for_timeline: options.flight_calls.is_some(),
            is_ending: AtomicBool::new(false),
            formed: Moment::now(),
            recorders,
            forming,
            dropped,
            failed,
        }
    }

    pub(crate) fn adopt(&self, recorder: &Arc<Recorder>) {
        self.recorders.add(recorder);
        let totals = &mut lock(&self.dropped).totals;
        if totals.len() < MOST_NAMES && !totals.contains_key(&recorder.name) {
            totals.insert(recorder.name.clone(), Stats::default());
        }
    }

    /// Shows the call for as long as the result lives.
    pub(crate) fn begin_forming(
        &self,
        operation: &'static str,
        name: &str,
        members: Arc<[usize]>,
        site: Site,
    ) -> Arc<Forming> {
        let name = name.to_owned();
        let forming = Arc::new(Forming { operation, name, members, site, start: ticks() });
        self.forming.add(&forming);
        forming
    }

    /// Keeps the totals of a group that is being dropped.
    pub(crate) fn retire(&self, recorder: &Arc<Recorder>) {
        let Dropped { totals, recorders } = &mut *lock(&self.dropped);
        add_to(totals, recorder);
        lock(&recorder.communicators).clear();
        if self.is_for_timeline {
            recorders.truncate(DROPPED_GROUPS_KEPT - 1);
            recorders.push_front(recorder.clone());
        }
    }

    /// Called once all groups have been dropped.
    pub(crate) fn close(&self) {
        if self.is_for_timeline && !self.owner.is_inherited() {
            self.write(&lock(&self.failed));
        }
    }

    fn open_groups(&self) -> impl Iterator<Item = Arc<Recorder>> {
        self.recorders.live().into_iter().filter(|it| !lock(&it.communicators).is_empty())
    }

    /// Whether all its groups have been dropped.
    pub fn is_closed(&self) -> bool {
        self.open_groups().next().is_none()
    }

    /// What all groups with each name have done, dropped ones too.
    pub fn totals(&self) -> HashMap<String, Stats> {
        let dropped = lock(&self.dropped);
        let mut totals = dropped.totals.clone();
        self.open_groups().for_each(|group| add_to(&mut totals, &group));
        totals
    }

    /// The last calls of the live and the failed groups.
    pub fn record(&self) -> FlightRecord {
        self.take(false)
    }

    /// What the rank is doing now.
    pub fn status(&self) -> Status {
        let mut status = Status::of(&self.take(true), true);
        self.totals().into_values().for_each(|stats| status.totals += stats);
        status
    }

    fn take(&self, is_brief: bool) -> FlightRecord {
        // In a forked child, a thread that did not come along may hold the locks.
        let (mut groups, forming) = match self.owner.is_inherited() {
            true => Default::default(),
            false => (self.recorders.live(), self.forming.live()),
        };
        groups.retain(|it| {
            !is_brief || it.failure().is_some() || !lock(&it.communicators).is_empty()
        });
        let clock = Clock::since(self.formed);
        let forming = forming.iter().map(|it| FormingRecord {
            operation: it.operation.into(),
            name: it.name.clone(),
            members: it.members.to_vec(),
            site: it.site.to_string(),
            start: clock.unix_nanos(it.start),
        });
        FlightRecord {
            version: VERSION,
            world: self.world.clone(),
            rank: self.rank,
            host: self.host.clone(),
            pid: std::process::id(),
            formed: Some(clock.unix_nanos(self.formed.ticks)),
            time: Some(clock.now.unix_nanos),
            groups: groups.iter().map(|group| group.record(&clock, is_brief)).collect(),
            forming: forming.collect(),
        }
    }

    /// How long the program has been in each wait that has a deadline.
    pub fn waits(&self) -> Vec<Duration> {
        let clock = Clock::since(self.formed);
        let calls = self.open_groups().flat_map(|group| group.waits_since());
        let starts = calls.chain(self.forming.live().into_iter().map(|it| it.start));
        starts.map(|start| clock.age(start)).collect()
    }

    /// Writes the record to `flight_dir`, if that is set.
    pub fn save(&self) -> Result<Option<PathBuf>> {
        let _only_writer = lock(&self.failed);
        self.directory.as_ref().map(|directory| self.record().write(directory)).transpose()
    }

    /// Says that a signal is about to end the job. The deaths that follow are no news, and a rank
    /// that is killed while it writes them down would leave half a file.
    pub fn expect_end(&self) {
        self.is_ending.store(true, Relaxed);
    }

    pub(crate) fn failures(&self) -> Vec<Error> {
        lock(&self.failed).iter().filter_map(|group| group.failure()).collect()
    }

    /// Each group's oldest call that has not ended.
    pub(crate) fn pending_calls(&self) -> Vec<String> {
        self.recorders.live().iter().filter_map(|group| group.first_pending()).collect()
    }

    /// What the backend of `group` gets as [`world_failure`](crate::backend::Connect).
    pub(crate) fn watch(self: &Arc<Self>, group: &Arc<Recorder>) -> FailureWatch {
        let (logbook, asked, told) = (self.clone(), group.clone(), group.clone());
        FailureWatch::new(move || asked.excuse())
            .with_report(move |error| logbook.overhear(&told, error))
    }

    /// Notes a failure that this rank has met: in `group`, or while forming one.
    pub(crate) fn report(&self, group: Option<&Arc<Recorder>>, error: &Error) {
        let mut failed = lock(&self.failed);
        match group.is_some_and(|group| is_noted(&failed, group, error)) {
            true => self.excuse_all(error, None),
            false => self.note(&mut failed, group, error),
        }
    }

    /// Notes a failure that no call has met. The rank at fault may never make another call, yet
    /// its record matters most.
    pub(crate) fn overhear(&self, group: &Arc<Recorder>, error: &Error) {
        let mut failed = lock(&self.failed);
        if group.failure().is_some() {
            return;
        }
        let error = group.fail(error.clone());
        match is_noted(&failed, group, &error) {
            true => group.offer_excuse(&error, None),
            false => self.note(&mut failed, Some(group), &error),
        }
    }

    /// Makes `error` this rank's reason to leave its groups, until it carries on in them. It
    /// displaces only a reason that it `replaces`.
    #[cold]
    pub(crate) fn excuse_all(&self, error: &Error, replaces: Option<&Error>) {
        self.recorders.live().iter().for_each(|recorder| recorder.offer_excuse(error, replaces));
    }

    fn note(
        &self,
        failed: &mut VecDeque<Arc<Recorder>>,
        group: Option<&Arc<Recorder>>,
        error: &Error,
    ) {
        tracing::debug!(rank = self.rank, %error, "a group failed");
        self.excuse_all(error, None);
        if let Some(group) = group.filter(|group| failed.iter().all(|it| it.id != group.id)) {
            failed.truncate(FAILED_GROUPS_KEPT - 1);
            failed.push_front(group.clone());
        }
        if !self.is_ending.load(Relaxed) {
            self.write(failed);
        }
    }

    fn write(&self, _locked: &VecDeque<Arc<Recorder>>) {
        match self.directory.as_ref().map(|directory| self.record().write(directory)) {
            Some(Ok(path)) => tracing::info!(path = %path.display(), "wrote the flight record"),
            Some(Err(error)) => crate::log::error!("{error}"),
            None => {}
        }
    }
}
