//! Forming groups: the world, subgroups, splits, and the survivors of a failure.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::Group;
use super::engine::Engine;
use super::solo::Solo;
use super::validate::refusal;
use super::world::World;
use crate::auth::digest;
use crate::backend::{
    Backend, Backends, Communicator, Connect, Derivation, FailureWatch, disagreement,
};
use crate::flight::Recorder;
use crate::rollcall::{decode, encode};
use crate::{Error, ErrorKind, GroupOptions, PrefixStore, Result, RollCall, Store, lock};

const WORLD: &str = "world";
const MOST_RANKS: usize = 1 << 20;

/// A group that is about to be formed.
struct Founding<'a> {
    name: &'a str,
    members: Arc<[usize]>,
    rank: usize,
    store: Arc<dyn Store>,
    origin: Option<(&'a Engine, Derivation<'a>)>,
}

impl Founding<'_> {
    /// Waits for all members, compares their settings, and returns the group's unique id.
    fn meet(&self, backends: &Backends, options: &GroupOptions, wait: Duration) -> Result<String> {
        let key = digest(encode(&(self.name, &*self.members))?);
        let store = PrefixStore::new(format!("{:x}", u128::from_le_bytes(key)), self.store.clone());
        self.meet_on(&store, backends, options, wait)
    }

    fn meet_on(
        &self,
        store: &dyn Store,
        backends: &Backends,
        options: &GroupOptions,
        wait: Duration,
    ) -> Result<String> {
        let settings = format!(
            "backend {}, device backend {}, deterministic {}, check_device_calls {}",
            backends.host.name(),
            backends.device.as_ref().map_or("none", |backend| backend.name()),
            options.deterministic,
            options.check_device_calls,
        );
        let roll_call = RollCall::new(store, self.rank, self.members.len(), &options.host, wait);
        let met = roll_call.with_global_ranks(&self.members).run(settings, |cards| {
            let settings = cards.iter().map(|(process, settings)| (process.rank, settings));
            disagreement("configuration", settings).map_or(Ok(vec![(); cards.len()]), Err)
        });
        met.map(|(id, ())| id).map_err(|error| self.explain(error))
    }

    fn explain(&self, error: Error) -> Error {
        match error.group() {
            Some(_) => error,
            None => error.with_call("set-up", None).with_group(self.name),
        }
    }

    fn connect(self, id: String, world: Arc<World>, timeout: Duration) -> Result<Group> {
        let first_failure = Arc::clone(&world.first_failure);
        let request = |side: &str, host_failure| {
            let store = Arc::new(PrefixStore::new(format!("{id}/{side}"), self.store.clone()));
            let (members, options) = (self.members.clone(), world.options.clone());
            let first_failure = first_failure.clone();
            Connect {
                host_failure,
                world_failure: FailureWatch::new(move || first_failure.get().cloned()),
                ..Connect::new(self.name, self.rank, members, store, options)
            }
        };
        let open = |backend: &dyn Backend, parent: Option<&dyn Communicator>, request: Connect| {
            let derived = match parent.zip(self.origin) {
                Some((parent, (_, how))) => parent.derive(how, &request),
                None => Ok(None),
            };
            let connected = derived.transpose().unwrap_or_else(|| backend.connect(&request));
            connected.map_err(|error| self.explain(error))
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
            let watch = request.host_failure.clone();
            request.store = Arc::new(UntilFailure { store: request.store, watch });
            open(backend, parent.and_then(|parent| parent.device.as_deref()), request)
                .inspect_err(|error| host.abort(error))
        });
        let device = device.transpose()?;
        let recorder = Arc::new(Recorder::new(id.clone(), self.name.into(), self.members.clone()));
        world.adopt(&recorder);
        tracing::debug!(group = self.name, rank = self.rank, size = self.members.len(), "formed");
        let engine = Engine {
            rank: self.rank,
            recorder,
            order: Arc::default(),
            host_collectives: Mutex::new(0),
            device_collectives: Mutex::new(0),
            shrinks: Mutex::new(0),
            device,
            host,
            world,
        };
        Ok(Group { engine: Arc::new(engine), timeout })
    }

    /// Connects the members as a new world, which knows nothing of any earlier failure.
    fn found_world(self, id: String, backends: Backends, options: GroupOptions) -> Result<Group> {
        let timeout = options.timeout;
        let world = World {
            id: id.clone(),
            global_rank: self.members[self.rank],
            backends,
            options,
            first_failure: Arc::default(),
            recorders: Mutex::default(),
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
        let members = (0..size).collect();
        let founding = Founding { name: WORLD, members, rank, store, origin: None };
        let id = founding.meet_on(&meeting, &backends, &options, options.timeout)?;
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
            return Err(failure);
        }
        let world = &self.engine.world;
        let store = Arc::new(PrefixStore::new(&world.id, world.store.clone()));
        let parent = Arc::downgrade(&self.engine);
        let watch = FailureWatch::new(move || parent.upgrade()?.failure());
        let founding = Founding {
            name,
            members: ranks.iter().map(|&rank| self.members()[rank]).collect(),
            rank,
            store: Arc::new(UntilFailure { store, watch }),
            origin: how.map(|how| (&*self.engine, how)),
        };
        let id = founding.meet(&world.backends, &world.options, self.timeout)?;
        founding.connect(id, world.clone(), self.timeout)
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

    /// After a failure, forms a new group of the ranks that are left, in their old order.
    ///
    /// Every survivor makes this call, and all get the same members. A rank that is known to be
    /// dead is not waited for; one that does not call within `wait` is left out, and gets an
    /// error if it comes later. This group is aborted, and the store must still be running.
    /// Global ranks keep their numbers.
    pub fn shrink(&self, wait: Duration) -> Result<Self> {
        self.abort("it is regrouping with the survivors");
        let world = &self.engine.world;
        let survivors = self.agree_on_survivors(wait)?;
        let rank = self.place_in(&survivors).map_err(|_| {
            let me = self.global_rank();
            let message = format!("rank {me} came too late: the others have gone on without it");
            Error::new(ErrorKind::Timeout, message).with_peer(me).with_group(self.name())
        })?;
        let lost: Vec<_> = (0..self.size()).filter(|rank| !survivors.contains(rank)).collect();
        let founding = Founding {
            name: self.name(),
            members: survivors.iter().map(|&rank| self.members()[rank]).collect(),
            rank,
            store: world.store.clone(),
            origin: Some((&self.engine, Derivation::Shrink { lost: &lost })),
        };
        let id =
            founding.meet(&world.backends, &world.options, wait.max(Duration::from_secs(5)))?;
        let group = founding.found_world(id, world.backends.clone(), world.options.clone())?;
        Ok(group.with_timeout(self.timeout))
    }

    /// Each rank draws up a list of who has reported, and the first list in the store counts.
    fn agree_on_survivors(&self, wait: Duration) -> Result<Vec<usize>> {
        const SLICE: Duration = Duration::from_millis(100);
        let mut shrinks = lock(&self.engine.shrinks);
        *shrinks += 1;
        let prefix = format!("{}/shrink/{shrinks}", self.engine.recorder.id);
        let store = PrefixStore::new(prefix, self.engine.world.store.clone());
        let lost = self.failure().filter(|failure| failure.kind() == ErrorKind::PeerLost);
        let dead = lost.and_then(|failure| self.rank_of(failure.peer()?));
        store.set(&self.rank().to_string(), b"")?;
        let started = Instant::now();
        let mut alive = Vec::new();
        for rank in (0..self.size()).filter(|&rank| Some(rank) != dead || rank == self.rank()) {
            loop {
                let left = wait.saturating_sub(started.elapsed());
                match store.get(&rank.to_string(), left.min(SLICE)) {
                    Ok(_) => break alive.push(rank),
                    Err(error) if error.kind() != ErrorKind::Timeout => return Err(error),
                    Err(_) if left.is_zero() || store.try_get("list")?.is_some() => break,
                    Err(_) => {}
                }
            }
        }
        decode(&store.compare_set("list", b"", &encode(&alive)?)?.unwrap_or_default())
    }
}

fn watch_over(host: &Arc<dyn Communicator>) -> FailureWatch {
    let (asked, told) = (Arc::downgrade(host), Arc::downgrade(host));
    FailureWatch::new(move || asked.upgrade()?.failure())
        .with_report(move |cause| told.upgrade().iter().for_each(|host| host.abort(cause)))
}

/// A store whose waits end when a group fails, since the rank they wait for may be the cause.
#[derive(Debug)]
struct UntilFailure {
    store: Arc<dyn Store>,
    watch: FailureWatch,
}

impl Store for UntilFailure {
    fn get(&self, key: &str, timeout: Duration) -> Result<Vec<u8>> {
        self.store.get(key, timeout).map_err(|error| match self.watch.get() {
            // A timeout would only make a roll call wait for another slice.
            Some(cause) if cause.kind() == ErrorKind::Timeout => {
                cause.with_kind(ErrorKind::Aborted)
            }
            cause => cause.unwrap_or(error),
        })
    }

    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.store.set(key, value)
    }

    fn try_get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        self.store.try_get(key)
    }

    fn add(&self, key: &str, delta: i64) -> Result<i64> {
        self.store.add(key, delta)
    }

    fn compare_set(&self, key: &str, expected: &[u8], desired: &[u8]) -> Result<Option<Vec<u8>>> {
        self.store.compare_set(key, expected, desired)
    }

    fn delete(&self, key: &str) -> Result<bool> {
        self.store.delete(key)
    }
}
