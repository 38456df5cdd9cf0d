//! Connecting a group's communicators, and forming the world.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::Group;
use super::comparisons::Comparisons;
use super::device::OnDevice;
use super::engine::{Calls, Engine};
use super::regroup::Lineage;
use super::rendezvous;
use super::solo::Solo;
use super::world::World;
use crate::auth::digest;
use crate::backend::{
    Backend, Backends, Communicator, Connect, Derivation, DeviceTally, FailureWatch,
};
use crate::flight::{Logbook, Recorder};
use crate::fork::Owner;
use crate::{Error, ErrorKind, GroupOptions, PrefixStore, Result, Store, lock};

const WORLD: &str = "world";
const MOST_RANKS: usize = 1 << 20;
/// Of each group, in the flight record.
const CALLS_KEPT: usize = 64;
const MOST_CALLS_KEPT: usize = 1 << 20;

/// A group that is about to be formed.
pub(super) struct Founding<'a> {
    pub(super) name: &'a str,
    pub(super) members: Arc<[usize]>,
    pub(super) rank: usize,
    pub(super) store: Arc<dyn Store>,
    pub(super) origin: Option<(&'a Engine, Derivation<'a>)>,
    /// How long each step may wait for the other members.
    pub(super) wait: Duration,
    pub(super) parent_failure: FailureWatch,
    /// A member that is gone. Any other known cause comes first, since it may have left for that.
    pub(super) early_exit: FailureWatch,
}

impl Founding<'_> {
    pub(super) fn explain(&self, error: Error) -> Error {
        match error.group() {
            Some(_) => error,
            None => error.with_call("set-up", None).with_group(self.name),
        }
    }

    /// The new group's recorder, and the request for its host communicator.
    fn prepare(&self, id: String, world: &World) -> (Arc<Recorder>, Connect) {
        let store = Arc::new(PrefixStore::new(format!("{id}/host"), self.store.clone()));
        let calls = world.options.flight_calls.unwrap_or(0).max(CALLS_KEPT);
        let recorder = Arc::new(Recorder::new(id, self.name.into(), self.members.clone(), calls));
        let timeout = world.options.timeout.min(self.wait);
        let options = GroupOptions { timeout, ..world.options.clone() };
        let request = Connect {
            world_failure: world.logbook.watch(&recorder),
            device_tally: (world.backends.device.is_some())
                .then(|| Arc::new(DeviceTally::new(self.rank, self.members.len()))),
            logbook: Some(world.logbook.clone()),
            ..Connect::new(self.name, self.rank, self.members.clone(), store, options)
        };
        (recorder, request)
    }

    /// Forms the group of these `ranks` of `parent` with no store, if its host backend can.
    pub(super) fn derive_from(
        &self,
        parent: &Engine,
        ranks: &[usize],
        id: u128,
        timeout: Duration,
    ) -> Result<Option<Group>> {
        let (recorder, mut request) = self.prepare(format!("{id:032x}"), &parent.world);
        request.options.timeout = self.wait;
        let host = match ranks {
            [_] => Some(Box::new(Solo) as _),
            _ => parent.host.subgroup(id as u64, ranks, &request).map_err(|it| self.explain(it))?,
        };
        let finish = |host| self.finish(host, recorder, request, parent.world.clone(), timeout);
        host.map(finish).transpose()
    }

    /// Connects the members, who have [met](Self::meet) and been given `id`.
    pub(super) fn connect(self, id: String, world: Arc<World>, timeout: Duration) -> Result<Group> {
        let (recorder, request) = self.prepare(id, &world);
        if self.members.len() == 1 {
            return self.finish(Box::new(Solo), recorder, request, world, timeout);
        }
        let store = Arc::new(PrefixStore::new(&recorder.id, self.store.clone()));
        let host_failure = rendezvous::watch(store.clone(), self.parent_failure.clone());
        let watch = rendezvous::or_else(host_failure.clone(), self.early_exit.clone());
        let request = Connect { host_failure: watch, ..request };
        let parent = self.origin.map(|(parent, _)| &*parent.host);
        let host = self.open(&*world.backends.host, parent, &request).map_err(|error| {
            let error = rendezvous::trace(error, &host_failure);
            self.explain(rendezvous::share(&*store, world.global_rank, error))
        })?;
        self.finish(host, recorder, request, world, timeout)
    }

    fn open(
        &self,
        backend: &dyn Backend,
        parent: Option<&dyn Communicator>,
        request: &Connect,
    ) -> Result<Box<dyn Communicator>> {
        let derive = |(parent, (_, how)): (&dyn Communicator, _)| parent.derive(how, request);
        let derived = parent.zip(self.origin).map(derive).transpose()?.flatten();
        derived.map_or_else(|| backend.connect(request), Ok)
    }

    /// Adds the device's communicator to the `host`'s, which was made for `request`.
    fn finish(
        &self,
        host: Box<dyn Communicator>,
        recorder: Arc<Recorder>,
        request: Connect,
        world: Arc<World>,
        timeout: Duration,
    ) -> Result<Group> {
        let host: Arc<dyn Communicator> = host.into();
        world.logbook.adopt(&recorder);
        request.device_tally.iter().for_each(|tally| _ = recorder.device_tally.set(tally.clone()));
        let device = world.backends.device.as_deref().map(|backend| {
            self.connect_device(backend, &host, &recorder.id, request, &world).map_err(|error| {
                let error = self.explain(rendezvous::trace(error, &watch_over(&host, None)));
                host.abort(&error);
                error
            })
        });
        let device = device.transpose()?;
        let communicators = [&host].into_iter().chain(device.as_ref().map(|it| &it.communicator));
        *lock(&recorder.communicators) = communicators.map(Arc::downgrade).collect();
        tracing::debug!(group = self.name, rank = self.rank, size = self.members.len(), "formed");
        let engine = Arc::new(Engine {
            rank: self.rank,
            owner: Owner::current(),
            lineage: Mutex::new(Some(Lineage::of(recorder.id.clone()))),
            recorder,
            calls: Calls::default(),
            device,
            host,
            world,
        });
        engine.world.engines.add(&engine);
        Ok(Group { engine, timeout, in_background: false, site: None })
    }

    fn connect_device(
        &self,
        backend: &dyn Backend,
        host: &Arc<dyn Communicator>,
        id: &str,
        mut request: Connect,
        world: &World,
    ) -> Result<OnDevice> {
        let store = |side| Arc::new(PrefixStore::new(format!("{id}/{side}"), self.store.clone()));
        let mut comparisons = None;
        if self.members.len() > 1 {
            let excuse = request.world_failure.clone();
            let request = Connect {
                store: store("comparisons"),
                host_failure: watch_over(host, None),
                world_failure: FailureWatch::new(move || excuse.get()),
                device_tally: None,
                only_compares: true,
                ..request.clone()
            };
            let (id, all) =
                (u128::from_le_bytes(digest(id)) as u64, Vec::from_iter(0..self.members.len()));
            let derived = host.subgroup(id, &all, &request)?;
            let communicator = derived.map_or_else(|| world.backends.host.connect(&request), Ok)?;
            comparisons = Some(Arc::new(Comparisons::new(communicator, &request)));
        }
        request.store = store("device");
        request.host_failure = watch_over(host, comparisons.as_ref());
        if matches!(self.origin, Some((_, Derivation::Shrink { .. }))) {
            // The survivors are all here by now, but NCCL can take minutes to connect them.
            request.options.timeout = world.options.timeout;
        }
        let parent = self.origin.and_then(|(parent, _)| parent.device.as_ref());
        let communicator = self.open(backend, parent.map(|it| &*it.communicator), &request)?;
        Ok(OnDevice::new(communicator, comparisons, request.device_tally))
    }

    /// Connects the members as a new world, which knows nothing of any earlier failure.
    pub(super) fn found_world(
        self,
        id: String,
        backends: Backends,
        options: GroupOptions,
    ) -> Result<Group> {
        let (timeout, global_rank) = (options.timeout, self.members[self.rank]);
        let world = World {
            logbook: Arc::new(Logbook::new(&id, global_rank, &options)),
            global_rank,
            backends,
            options,
            engines: Default::default(),
            orphans: Default::default(),
            supervision: Default::default(),
            store: self.store.clone(),
        };
        self.connect(id, Arc::new(world), timeout)
    }
}

impl Group {
    /// Joins the group of all `size` ranks, named `world`. All of them make this call.
    ///
    /// Most programs get their world from `dist_runtime::init` instead. `store` must be this
    /// job's alone, such as a [`PrefixStore`].
    pub fn connect(
        backends: Backends,
        store: Arc<dyn Store>,
        rank: usize,
        size: usize,
        options: GroupOptions,
    ) -> Result<Self> {
        Self::connect_after(Default::default(), WORLD, backends, store, rank, size, options)
    }

    /// [`connect`](Self::connect), less its roll call if all ranks give the `session` of one that
    /// found their [terms](Backends::terms) equal. Errors call the group `name`.
    /// A failure that `until` or else `early_exit` shows ends its waits.
    #[doc(hidden)]
    pub fn connect_after(
        (session, until, early_exit): (Option<String>, FailureWatch, FailureWatch),
        name: &str,
        backends: Backends,
        store: Arc<dyn Store>,
        rank: usize,
        size: usize,
        options: GroupOptions,
    ) -> Result<Self> {
        if size > MOST_RANKS {
            let message = format!("a world of {size} ranks is past the limit of {MOST_RANKS}");
            return Err(Error::new(ErrorKind::LimitExceeded, message));
        }
        if let Some(calls) = options.flight_calls.filter(|&calls| calls > MOST_CALLS_KEPT) {
            let message = format!("flight_calls is {calls}, past the limit of {MOST_CALLS_KEPT}");
            return Err(Error::new(ErrorKind::LimitExceeded, message));
        }
        if size > 1 {
            options.credentials.check_listener(options.address)?;
        }
        // Not keyed by the members, so that ranks which disagree on the size still meet.
        let meeting = PrefixStore::new(WORLD, store.clone());
        let founding = Founding {
            name,
            members: (0..size).collect(),
            rank,
            store,
            origin: None,
            wait: options.timeout,
            parent_failure: until.clone(),
            early_exit: early_exit.clone(),
        };
        let until = rendezvous::or_else(until, early_exit);
        let meet = || founding.meet(&meeting, &backends, &options, &until);
        let id = session.map_or_else(meet, Ok)?;
        founding.found_world(id, backends, options)
    }
}

/// A watch for the failure of either host communicator of a group, which reports to both.
fn watch_over(
    host: &Arc<dyn Communicator>,
    comparisons: Option<&Arc<Comparisons>>,
) -> FailureWatch {
    let asked = (Arc::downgrade(host), comparisons.map(Arc::downgrade).unwrap_or_default());
    let told = asked.clone();
    FailureWatch::new(move || asked.0.upgrade()?.failure().or_else(|| asked.1.upgrade()?.failure()))
        .with_report(move |cause| {
            told.0.upgrade().inspect(|host| host.abort(cause));
            told.1.upgrade().inspect(|comparisons| comparisons.abort(cause));
        })
}
