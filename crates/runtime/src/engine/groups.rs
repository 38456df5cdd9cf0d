//! One group for each distinct member list.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use dist_core::{Group, Result};
use dist_topology::{Axis, Place};

/// Inference seldom communicates along these, and each group costs buffers and start-up time.
const ON_FIRST_USE: [Axis; 4] = [Axis::DenseDp, Axis::MoeDp, Axis::VisionTp, Axis::VisionDp];

#[derive(Debug)]
pub(super) struct Groups {
    slots: BTreeMap<Axis, Arc<Slot>>,
    world: Group,
}

#[derive(Debug)]
struct Slot {
    /// The first axis with these members. All of them find the same one.
    name: &'static str,
    members: Vec<usize>,
    /// A failure is kept, since a second attempt would find the other members gone.
    group: OnceLock<Result<Group>>,
}

impl Groups {
    pub(super) fn form(world: &Group, place: Place) -> Result<Self> {
        let (lazy, eager): (Vec<Axis>, _) =
            Axis::ALL.iter().partition(|axis| ON_FIRST_USE.contains(axis));
        let mut slots: BTreeMap<Axis, Arc<Slot>> = BTreeMap::new();
        for &axis in eager.iter().chain(&lazy) {
            let members = place.group(axis);
            let slot = slots.values().find(|slot| slot.members == members).cloned();
            let slot = slot.unwrap_or_else(|| {
                Arc::new(Slot { name: axis.name(), members, group: OnceLock::new() })
            });
            slots.insert(axis, slot);
        }
        let groups = Self { slots, world: world.clone() };
        for axis in eager {
            // Ranks outside the failed group would otherwise wait for this one in their next.
            groups.get(axis).inspect_err(|error| world.abort(&error.to_string()))?;
        }
        Ok(groups)
    }

    pub(super) fn get(&self, axis: Axis) -> Result<&Group> {
        let Slot { name, members, group } = &*self.slots[&axis];
        if members.len() == self.world.size() {
            return Ok(&self.world);
        }
        group.get_or_init(|| self.world.subgroup(name, members)).as_ref().map_err(Clone::clone)
    }
}
