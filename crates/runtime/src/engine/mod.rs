//! An inference engine's start-up in one call: sizes in, a pinned process and ready groups out.

mod config;
mod exchange;
mod groups;
mod memory;
mod roster;

use std::collections::BTreeSet;
use std::fmt;

use dist_affinity::{CpuSet, allowed_cpus};
use dist_core::{Backends, Device, Group, Result};
use dist_topology::{Axis, Mapping, Place};

pub use self::config::{DeviceKind, EngineConfig};
use self::groups::Groups;
use self::memory::{Gibibytes, Seat};
use self::roster::RankInfo;
use crate::{Init, Job, World, config_error};

/// One rank of an inference engine: its place in the layout, its device and its groups.
///
/// ```
/// use dist_runtime::topology::{Axis, Sizes};
/// use dist_runtime::{Engine, EngineConfig, ReduceOp};
///
/// let engine = Engine::start(&EngineConfig::new(Sizes::default().attn_tp(1)))?;
/// let mut partial_sums = [0.5_f32; 8];
/// engine.group(Axis::AttnTp)?.all_reduce(&mut partial_sums, ReduceOp::Sum)?;
/// let cache_bytes = engine.least_free_memory() / 10 * 8;
/// # Ok::<(), dist_runtime::Error>(())
/// ```
#[derive(Debug)]
pub struct Engine {
    // Dropped before the world, which may linger for the other ranks.
    groups: Groups,
    world: World,
    place: Place,
    seat: Seat,
    /// The CPUs that it was started with, and those that it is pinned to.
    allowed: CpuSet,
    cpus: Option<CpuSet>,
    free_after: u64,
    least_free: u64,
}

impl Engine {
    /// Joins the job that launched this process, selects a device, pins the process, forms the
    /// groups and checks memory. Every rank makes this call, with the same `config`.
    ///
    /// On a [newcomer](Job::is_newcomer) it waits for the others to `grow` and [`reform`](Self::reform).
    pub fn start(config: &EngineConfig) -> Result<Self> {
        Self::start_with(config, Init::new())
    }

    /// Like [`start`](Self::start), with explicit values such as the rank or a store.
    pub fn start_with(config: &EngineConfig, init: Init) -> Result<Self> {
        let mut init = config.override_settings(init);
        // Sizes and names that cannot work are refused before waiting for any other rank.
        if let Ok(me) = init.identity()
            && !init.is_for_newcomer()
        {
            Mapping::new(me.world_size, &config.mapping)
                .map_err(|cause| config_error(cause.to_string()))?;
        }
        let backends = config.backends(&mut init)?;
        Self::assemble(config, init.join_for(Some(&backends))?, backends)
    }

    fn assemble(config: &EngineConfig, job: Job, backends: Backends) -> Result<Self> {
        let allowed = allowed_cpus().unwrap_or_default();
        let select = || Seat::select(config.device, config.device_index(job.local_rank())?);
        if job.is_newcomer() {
            let seat = select()?;
            let options = config.group_options(&job, seat.device);
            let world = job.form_world(World::NAME, backends, options)?;
            return Self::form_on(world, config, (seat, allowed), None);
        }
        let place = config.place(job.rank(), job.world_size(), job.nnodes());
        let seat = place.clone().and_then(|_| select());
        let neighbours = RankInfo::new(config, &job, &place, &seat, &allowed).meet(&job, &place)?;
        let (place, seat) = (place?, seat?);
        // Before any communicator exists, so that its buffers land on the right NUMA node.
        let cpus = neighbours.pin(&job);

        let options = config.group_options(&job, seat.device);
        let world = job.form_world(World::NAME, backends, options)?;
        Self::finish(world, place, (seat, allowed), cpus, true)
    }

    /// Forms the engine again on `group`, which has come of its world by [`Group::shrink`] or
    /// [`Group::grow`]. Every rank of it makes this call next, with a `config` that fits its size.
    ///
    /// A rank keeps its device and cores, and gets a new [`place`](Self::place). Of the config, only
    /// the sizes can change. Free memory is read again, but not compared.
    pub fn reform(&self, group: &Group, config: &EngineConfig) -> Result<Self> {
        let (world, own) =
            (self.world.with_group(group.clone()), (self.seat.clone(), self.allowed.clone()));
        Self::form_on(world, config, own, Some(self.cpus.clone()))
    }

    /// `cpus` is `None` on a rank that has yet to be pinned.
    fn form_on(
        world: World,
        config: &EngineConfig,
        (seat, allowed): (Seat, CpuSet),
        cpus: Option<Option<CpuSet>>,
    ) -> Result<Self> {
        let nodes = BTreeSet::from_iter(world.all_gather_value(&world.job().node_rank())?);
        let place = config.place(world.rank(), world.size(), nodes.len());
        let trouble = place.clone().map(|_| seat.clone());
        let info = RankInfo::new(config, world.job(), &place, &trouble, &allowed);
        let neighbours = info.exchange(&world, &place)?;
        let cpus = cpus.unwrap_or_else(|| neighbours.pin(world.job()));
        Self::finish(world, place?, (seat, allowed), cpus, false)
    }

    fn finish(
        world: World,
        place: Place,
        (seat, allowed): (Seat, CpuSet),
        cpus: Option<CpuSet>,
        at_start: bool,
    ) -> Result<Self> {
        let groups = Groups::form(&world, place)?;
        let (free_after, least_free) = memory::check(&world, &seat, at_start)?;
        let engine = Self { groups, world, place, seat, allowed, cpus, free_after, least_free };
        tracing::info!("{engine}");
        Ok(engine)
    }

    /// The group of all ranks, and the job behind it.
    pub fn world(&self) -> &World {
        &self.world
    }

    /// This rank's group along `axis`. Axes with the same members share one group.
    ///
    /// `dense.dp`, `moe.dp` and the vision axes connect on first use, which waits for the other
    /// members to ask too. For the other axes this cannot fail.
    pub fn group(&self, axis: Axis) -> Result<&Group> {
        self.groups.get(axis)
    }

    /// This rank's coordinates, layers and plans.
    ///
    /// Its node and device arithmetic assumes equal blocks of consecutive ranks. [`World::job`] and
    /// [`device`](Self::device) tell where the launcher really put this rank.
    pub fn place(&self) -> &Place {
        &self.place
    }

    /// The device that this rank's groups use.
    pub fn device(&self) -> Device {
        self.world.device()
    }

    /// The free bytes of the rank that had the fewest once the groups were formed.
    ///
    /// It is the same on every rank, so caches sized from it agree. Ranks that share a GPU each
    /// count an equal part of it. CPU ranks each count all of their host's memory.
    pub fn least_free_memory(&self) -> u64 {
        self.least_free
    }
}

/// The line that start-up logs: coordinates, cores, and free memory before and after.
impl fmt::Display for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { world, place, .. } = self;
        write!(
            f,
            "rank {} of {} on {}, {}",
            world.rank(),
            world.size(),
            world.job().host(),
            self.device()
        )?;
        for &axis in Axis::ALL.iter().filter(|&&axis| place.mapping().size(axis) > 1) {
            write!(f, ", {axis} {}/{}", place.coordinate(axis), place.mapping().size(axis))?;
        }
        match &self.cpus {
            Some(cpus) => write!(f, "; cores {cpus}")?,
            None => write!(f, "; not pinned")?,
        }
        write!(
            f,
            "; {} free before, {} after",
            Gibibytes(self.seat.free_at_start),
            Gibibytes(self.free_after)
        )
    }
}
