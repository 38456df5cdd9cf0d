//! Forming groups: the world, subgroups and splits.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::Group;
use super::engine::Engine;
use super::setback::{self, UntilFailure};
use super::shrink::Lineage;
use super::solo::Solo;
use super::validate::refusal;
use super::world::World;
use crate::auth::digest;
use crate::backend::{
    Backend, Backends, Communicator, Connect, Derivation, DeviceTally, FailureWatch, disagreement,
};
use crate::flight::{Logbook, Recorder};
use crate::rollcall::encode;
use crate::{Error, ErrorKind, GroupOptions, PrefixStore, Result, RollCall, Store};

const WORLD: &str = "world";
const MOST_RANKS: usize = 1 << 20;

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
}

impl Founding<'_> {
    /// Waits for all members, compares their settings, and returns the group's unique id.
    pub(super) fn meet(
        &self,
        place: &dyn Store,
        backends: &Backends,
        options: &GroupOptions,
    ) -> Result<String> {
        let settings = format!(
            "backend {}, device backend {}, deterministic {}, check_device_calls {}",
            backends.host.name(),
            backends.device.as_ref().map_or("none", |backend| backend.name()),
            options.deterministic,
            options.check_device_calls,
        );
        let roll_call =
            RollCall::new(place, self.rank, self.members.len(), &options.host, self.wait);
        let met = roll_call.with_global_ranks(&self.members).run(settings, |cards| {
            let settings = cards.iter().map(|(process, settings)| (process.rank, settings));
            disagreement("configuration", settings).map_or(Ok(vec![(); cards.len()]), Err)
        });
        met.map(|(id, ())| id)
            .map_err(|error| self.explain(setback::trace(error, &self.parent_failure)))
    }

    fn explain(&self, error: Error) -> Error {
        match error.group() {
            Some(_) => error,
            None => error.with_call("set-up", None).with_group(self.name),
        }
    }

    fn connect(self, id: String, world: Arc<World>, timeout: Duration) -> Result<Group> {
        let recorder = Arc::new(Recorder::new(id.clone(), self.name.into(), self.members.clone()));
        world.logbook.adopt(&recorder);
        let store: Arc<dyn Store> = Arc::new(PrefixStore::new(&id, self.store.clone()));
        let setback = setback::watch(store.clone(), self.parent_failure.clone());
        let device_tally = (world.backends.device.is_some())
            .then(|| Arc::new(DeviceTally::new(self.rank, self.members.len())));
        let request = |side: &str, host_failure: FailureWatch| {
            let (host, setback) = (host_failure.clone(), setback.clone());
            let watch = FailureWatch::new(move || host.get().or_else(|| setback.get()));
            let store = Arc::new(PrefixStore::new(side, store.clone()));
            let store = Arc::new(UntilFailure { store, watch });
            let timeout = world.options.timeout.min(self.wait);
            let options = GroupOptions { timeout, ..world.options.clone() };
            Connect {
                host_failure,
                world_failure: world.logbook.watch(&recorder),
                device_tally: device_tally.clone(),
                logbook: Some(world.logbook.clone()),
                ..Connect::new(self.name, self.rank, self.members.clone(), store, options)
            }
        };
        let open = |backend: &dyn Backend, parent: Option<&dyn Communicator>, request: Connect| {
            let derived = match parent.zip(self.origin) {
                Some((parent, (_, how))) => parent.derive(how, &request),
                None => Ok(None),
            };
            derived.transpose().unwrap_or_else(|| backend.connect(&request)).map_err(|error| {
                let error = setback::trace(error, &setback);
                self.explain(setback::share(&*store, world.global_rank, error))
            })
        };
        let parent = self.origin.map(|(parent, _)| parent);
        let host: Arc<dyn Communicator> = if self.members.len() == 1 {
            Arc::new(Solo)
        } else {
            let request = request("host", FailureWatch::default());
            open(&*world.backends.host, parent.map(|parent| &*parent.host), request)?.into()
        };
        let device = world.backends.device.as_deref().map(|backend| {
            let mut request = request("device", watch_over(&host));
            if matches!(self.origin, Some((_, Derivation::Shrink { .. }))) {
                // The survivors are all here by now, but NCCL can take minutes to connect them.
                request.options.timeout = world.options.timeout;
            }
            open(backend, parent.and_then(|parent| parent.device.as_deref()), request)
                .inspect_err(|error| host.abort(error))
        });
        let device = device.transpose()?;
        tracing::debug!(group = self.name, rank = self.rank, size = self.members.len(), "formed");
        let engine = Arc::new(Engine {
            rank: self.rank,
            recorder,
            order: Arc::default(),
            host_collectives: Mutex::new(0),
            device_collectives: Mutex::new(0),
            lineage: Mutex::new(Some(Lineage { ancestor: id, round: 0 })),
            device_tally,
            device,
            host,
            world,
        });
        engine.world.adopt(&engine);
        Ok(Group { engine, timeout })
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
            id: id.clone(),
            global_rank,
            backends,
            options,
            engines: Mutex::default(),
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
        if size > MOST_RANKS {
            let message = format!("a world of {size} ranks is past the limit of {MOST_RANKS}");
            return Err(Error::new(ErrorKind::LimitExceeded, message));
        }
        // Not keyed by the members, so that ranks which disagree on the size still meet.
        let meeting = PrefixStore::new(WORLD, store.clone());
        let founding = Founding {
            name: WORLD,
            members: (0..size).collect(),
            rank,
            store,
            origin: None,
            wait: options.timeout,
            parent_failure: FailureWatch::default(),
        };
        let id = founding.meet(&meeting, &backends, &options)?;
        founding.found_world(id, backends, options)
    }

    /// Forms a group of the given `ranks` of this one, numbered in that order.
    ///
    /// Only those ranks make the call, all with the same `name` and list. What other groups they
    /// or anyone else have formed does not matter.
    pub fn subgroup(&self, name: &str, ranks: &[usize]) -> Result<Self> {
        self.child(name, ranks, None)
    }

    /// Divides this group: ranks with the same `colour` form a group, ordered by `key` and then
    /// by their rank here. Every rank makes the call.
    #[track_caller]
    pub fn split(&self, name: &str, colour: u64, key: i64) -> Result<Self> {
        let mut all = vec![0_u64; 2 * self.size()];
        self.all_gather(&[colour, key as u64], &mut all)?;
        let mut ranks: Vec<_> = (0..self.size()).filter(|rank| all[2 * rank] == colour).collect();
        ranks.sort_by_key(|rank| all[2 * rank + 1] as i64);
        let lower: BTreeSet<_> = all.iter().step_by(2).filter(|&&other| other < colour).collect();
        self.child(name, &ranks, Some(Derivation::Split { colour: lower.len() }))
    }

    fn child(&self, name: &str, ranks: &[usize], how: Option<Derivation<'_>>) -> Result<Self> {
        let rank = self.place_in(ranks).map_err(|error| {
            refusal(format_args!("cannot form group {name}: {}", error.message()))
        })?;
        if let Some(failure) = self.failure() {
            return Err(self.engine.poison(failure));
        }
        let world = &self.engine.world;
        let members: Arc<[usize]> = ranks.iter().map(|&rank| self.members()[rank]).collect();
        let store = Arc::new(PrefixStore::new(&world.id, world.store.clone()));
        let key = u128::from_le_bytes(digest(encode(&(name, &*members))?));
        let place = Arc::new(PrefixStore::new(format!("{key:x}"), store.clone()));
        // A member that has its new group may rightly leave this one while others still connect.
        let unfinished = |place_in_parent: usize| format!("unfinished/{place_in_parent}");
        let marks = place.clone();
        let is_unfinished = move |it| matches!(marks.try_get(&unfinished(it)), Ok(Some(_)));
        let founding = Founding {
            name,
            members,
            rank,
            store,
            origin: how.map(|how| (&*self.engine, how)),
            wait: self.timeout,
            parent_failure: self.watch_members(ranks, is_unfinished),
        };
        let lobby =
            UntilFailure { store: place.clone(), watch: self.watch_members(ranks, |_| true) };
        // A lost store fails the meeting too, which says why.
        let _ = place.set(&unfinished(self.rank()), b"");
        let group = founding
            .meet(&lobby, &world.backends, &world.options)
            .and_then(|id| founding.connect(id, world.clone(), self.timeout))
            .inspect_err(|error| world.logbook.report(None, error))?;
        let _ = place.delete(&unfinished(self.rank()));
        Ok(group)
    }

    /// A watch for this group's failure, or the departure of one of `ranks` that `is_needed`.
    fn watch_members(
        &self,
        ranks: &[usize],
        is_needed: impl Fn(usize) -> bool + Send + Sync + 'static,
    ) -> FailureWatch {
        let (engine, ranks) = (Arc::downgrade(&self.engine), ranks.to_vec());
        FailureWatch::new(move || {
            let engine = engine.upgrade()?;
            let missed = |&rank: &usize| engine.host.departure(rank).filter(|_| is_needed(rank));
            engine.failure().or_else(|| ranks.iter().find_map(missed))
        })
    }

    fn place_in(&self, ranks: &[usize]) -> Result<usize> {
        let mut seen = BTreeSet::new();
        for &rank in ranks {
            if rank >= self.size() {
                let (parent, last) = (self.name(), self.size() - 1);
                return Err(refusal(format_args!("{parent} has ranks 0 to {last}, but no {rank}")));
            }
            if !seen.insert(rank) {
                return Err(refusal(format_args!("rank {rank} is listed twice")));
            }
        }
        ranks.iter().position(|&rank| rank == self.rank()).ok_or_else(|| {
            refusal(format_args!("rank {} is not listed; only members make this call", self.rank()))
        })
    }
}

fn watch_over(host: &Arc<dyn Communicator>) -> FailureWatch {
    let (asked, told) = (Arc::downgrade(host), Arc::downgrade(host));
    FailureWatch::new(move || asked.upgrade()?.failure())
        .with_report(move |cause| told.upgrade().iter().for_each(|host| host.abort(cause)))
}
