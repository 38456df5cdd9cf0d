//! The ranks compare configs, and learn with whom they share cores.
//!
//! Pinning waits for this, because no rank can see alone which devices and CPUs its neighbours
//! have: launchers may give each a device list and a mask of its own.

use std::collections::BTreeMap;

use dist_affinity::{CpuSet, plan_here};
use dist_core::backend::disagreement;
use dist_core::{Error, PrefixStore, Process, Result, RollCall};
use dist_topology::{Axis, Mapping, Place};
use serde::{Deserialize, Serialize};

use super::EngineConfig;
use super::memory::Seat;
use crate::{Job, World};

#[derive(Serialize, Deserialize)]
pub(super) struct RankInfo {
    terms: Vec<(String, String)>,
    /// Why this rank cannot start, if it cannot.
    trouble: Option<Error>,
    node: usize,
    local_rank: usize,
    allowed_cpus: String,
    pci_id: Option<String>,
}

/// The ranks of one node that inherited the same CPUs, and so must divide them.
#[derive(Serialize, Deserialize)]
pub(super) struct Neighbours {
    pci_ids: Vec<Option<String>>,
    own_position: usize,
    /// Whether another rank is a thread of this process.
    shares_process: bool,
}

impl RankInfo {
    /// `allowed_cpus` are those that the rank was started with.
    pub(super) fn new(
        config: &EngineConfig,
        job: &Job,
        place: &Result<Place>,
        seat: &Result<Seat>,
        allowed_cpus: &CpuSet,
    ) -> Self {
        Self {
            terms: config.terms(job, place.as_ref().ok()),
            trouble: seat.as_ref().err().cloned(),
            node: job.node_rank(),
            local_rank: job.local_rank(),
            allowed_cpus: allowed_cpus.to_string(),
            pci_id: seat.as_ref().ok().and_then(Seat::pci_id),
        }
    }

    /// Fails on every rank, with the same error, if configs differ or any rank cannot start.
    pub(super) fn meet(self, job: &Job, place: &Result<Place>) -> Result<Neighbours> {
        let store = PrefixStore::new("engine", job.store());
        let early_loss = job.supervision.early_loss();
        let roll_call = RollCall::new(
            &store,
            job.rank(),
            job.world_size(),
            job.host(),
            job.settings().timeout(),
        )
        .until(&early_loss);
        let decide = |infos: Vec<(Process, Self)>| {
            check(&infos)?;
            place.iter().for_each(|place| warn_of_crossings(place.mapping(), &infos));
            Ok(find_neighbours(&infos))
        };
        roll_call.run(self, decide).map(|(_, neighbours)| neighbours)
    }

    /// [`meet`](Self::meet), in a world that has formed.
    pub(super) fn exchange(self, world: &World, place: &Result<Place>) -> Result<Neighbours> {
        let process = Process::this(world.global_rank(), world.job().host());
        let infos = world.all_gather_value(&(process, self))?;
        check(&infos)?;
        let place = place.iter().filter(|_| world.rank() == 0);
        place.for_each(|place| warn_of_crossings(place.mapping(), &infos));
        Ok(find_neighbours(&infos).swap_remove(world.rank()))
    }
}

fn check(infos: &[(Process, RankInfo)]) -> Result<()> {
    for (index, (name, _)) in infos[0].1.terms.iter().enumerate() {
        let values = infos
            .iter()
            .filter_map(|(process, info)| Some((process.rank, &info.terms.get(index)?.1)));
        if let Some(mismatch) = disagreement(&format!("engine's {name}"), values) {
            return Err(mismatch);
        }
    }
    match infos.iter().find_map(|(process, info)| Some((process, info.trouble.as_ref()?))) {
        Some((process, trouble)) => {
            let message = format!("{process} cannot start: {}", trouble.message());
            Err(Error::new(trouble.kind(), message).with_peer(process.rank))
        }
        None => Ok(()),
    }
}

/// Goes by where the ranks really are, which a cyclic launch makes differ from the mapping.
fn warn_of_crossings(mapping: &Mapping, infos: &[(Process, RankInfo)]) {
    for &axis in Axis::TENSOR_PARALLEL {
        let apart = mapping.groups(axis).find_map(|group| {
            let (first, info) = &infos[group[0]];
            let far = group.iter().find(|&&rank| infos[rank].1.node != info.node)?;
            Some((first, &infos[*far].0))
        });
        if let Some((first, far)) = apart {
            dist_core::log::warn!(
                "{first} and {far} share a group along {axis} across nodes, so its all-reduces use the network"
            );
        }
    }
}

fn find_neighbours(infos: &[(Process, RankInfo)]) -> Vec<Neighbours> {
    let mut sharers: BTreeMap<_, Vec<usize>> = BTreeMap::new();
    let mut ranks_in_process: BTreeMap<_, usize> = BTreeMap::new();
    for (index, (process, info)) in infos.iter().enumerate() {
        sharers.entry((info.node, &info.allowed_cpus)).or_default().push(index);
        *ranks_in_process.entry((info.node, process.pid)).or_default() += 1;
    }
    // A replacement comes last in the world, and has the local rank of the one that was lost.
    sharers.values_mut().for_each(|ranks| ranks.sort_by_key(|&rank| infos[rank].1.local_rank));
    let neighbours_of = |(index, (process, info)): (usize, &(Process, RankInfo))| {
        let ranks = &sharers[&(info.node, &info.allowed_cpus)];
        Neighbours {
            pci_ids: ranks.iter().map(|&rank| infos[rank].1.pci_id.clone()).collect(),
            own_position: ranks.iter().take_while(|&&rank| rank != index).count(),
            shares_process: ranks_in_process[&(info.node, process.pid)] > 1,
        }
    };
    infos.iter().enumerate().map(neighbours_of).collect()
}

impl Neighbours {
    /// Pins this rank to its share, and returns that if it worked.
    pub(super) fn pin(&self, job: &Job) -> Option<CpuSet> {
        if !job.settings().is_on("pin") {
            return None;
        }
        let devices: Vec<_> = self.pci_ids.iter().map(|id| id.as_ref()?.parse().ok()).collect();
        let placement = plan_here(&devices).into_iter().nth(self.own_position)?;
        let applied =
            if self.shares_process { placement.apply_to_thread() } else { placement.apply() };
        for warning in &applied.warnings {
            dist_core::log::warn!("rank {}: {warning}", job.rank());
        }
        applied.pinned.then(|| placement.cpus().clone())
    }
}
