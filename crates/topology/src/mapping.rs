use serde::{Deserialize, Serialize};

use crate::axis::Span;
use crate::fit::{Ranks, Rest};
use crate::{Axis, Error, MAX_WORLD_SIZE, Place, Sizes, check_rank};

/// An engine's layout of a world, with every size worked out and checked.
///
/// Pipeline stages are outermost. Within a stage the same ranks are divided three ways, fastest
/// axis first: attention (tp, cp, dp), dense (tp, dp) and MoE (tp, ep, dp). The vision tower
/// (tp, dp) divides one attention tp group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Stored", into = "Stored")]
pub struct Mapping {
    world_size: usize,
    stage_size: usize,
    attn_tp: usize,
    attn_cp: usize,
    dense_tp: usize,
    moe_tp: usize,
    moe_ep: usize,
    vision_tp: usize,
    local_world_size: usize,
    base_device: usize,
    device_step: usize,
}

impl Mapping {
    /// Lays out 1 to 2²⁴ ranks, with defaults for the sizes that are not given.
    ///
    /// The error for sizes that do not fit shows the arithmetic and the nearest that do.
    pub fn new(world_size: usize, sizes: &Sizes) -> Result<Self, Error> {
        if !(1..=MAX_WORLD_SIZE).contains(&world_size) {
            return Err(Error(format!(
                "the world size must be 1 to {MAX_WORLD_SIZE}, not {world_size}"
            )));
        }
        let world = Ranks { count: world_size, of: "the world" };
        let stage_size = world.divide(&[("pp", sizes.pp)], Rest::Taken)?;
        let stage = if stage_size == world_size {
            world
        } else {
            Ranks { count: stage_size, of: "a stage" }
        };

        let attention =
            [("attn.tp", sizes.attn_tp), ("attn.cp", sizes.attn_cp), ("attn.dp", sizes.attn_dp)];
        let rest =
            if sizes.attn_tp.and(sizes.attn_dp).is_some() { Rest::MustBeOne } else { Rest::Taken };
        let attn_tp = sizes.attn_tp.unwrap_or(stage.divide(&attention, rest)?);
        let attn_cp = sizes.attn_cp.unwrap_or(1);

        stage.divide(&[("dense.tp", sizes.dense_tp)], Rest::Taken)?;
        let experts = [("moe.tp", sizes.moe_tp), ("moe.ep", sizes.moe_ep)];
        let moe_tp = sizes.moe_tp.unwrap_or(stage.divide(&experts, Rest::Taken)?);
        Ranks { count: attn_tp, of: "an attn.tp group" }
            .divide(&[("vision.tp", sizes.vision_tp)], Rest::Taken)?;

        let mapping = Self {
            world_size,
            stage_size,
            attn_tp,
            attn_cp,
            dense_tp: sizes.dense_tp.unwrap_or(attn_tp * attn_cp),
            moe_tp,
            moe_ep: sizes.moe_ep.unwrap_or(1),
            vision_tp: sizes.vision_tp.unwrap_or(attn_tp),
            local_world_size: world.divide(&[("nnodes", sizes.nnodes)], Rest::Taken)?,
            base_device: sizes.base_device.unwrap_or(0),
            device_step: sizes.device_step.unwrap_or(1),
        };
        if mapping.device_step == 0 {
            return Err(Error(
                "device_step 0 puts every rank on one device; it must be at least 1".into(),
            ));
        }
        if mapping.device_index(mapping.local_world_size - 1) == usize::MAX {
            let Self { base_device, device_step, .. } = mapping;
            return Err(Error(format!(
                "base_device {base_device} and device_step {device_step} overflow the device index"
            )));
        }
        Ok(mapping)
    }

    /// How many ranks there are.
    pub fn world_size(&self) -> usize {
        self.world_size
    }

    /// How many ranks a node has.
    pub fn local_world_size(&self) -> usize {
        self.local_world_size
    }

    /// How many ranks each group along `axis` has.
    pub fn size(&self, axis: Axis) -> usize {
        self.span(axis).size
    }

    /// All the sizes, with the defaults filled in.
    pub fn sizes(&self) -> Sizes {
        Sizes {
            pp: Some(self.size(Axis::Pp)),
            attn_tp: Some(self.attn_tp),
            attn_cp: Some(self.attn_cp),
            attn_dp: Some(self.size(Axis::AttnDp)),
            dense_tp: Some(self.dense_tp),
            moe_tp: Some(self.moe_tp),
            moe_ep: Some(self.moe_ep),
            vision_tp: Some(self.vision_tp),
            nnodes: Some(self.world_size / self.local_world_size),
            base_device: Some(self.base_device),
            device_step: Some(self.device_step),
        }
    }

    /// The layout as `rank` sees it.
    pub fn place(&self, rank: usize) -> Result<Place, Error> {
        check_rank(rank, self.world_size).map(|()| Place { mapping: *self, rank })
    }

    /// Every group along `axis`, by lowest member. Each rank is in exactly one.
    pub fn groups(&self, axis: Axis) -> impl Iterator<Item = Vec<usize>> + use<> {
        let span = self.span(axis);
        let firsts = (0..self.world_size).filter(move |&rank| span.coordinate(rank) == 0);
        firsts.map(move |first| span.group(first).collect())
    }

    /// The device of a local rank: `base_device + local_rank × device_step`.
    pub fn device_index(&self, local_rank: usize) -> usize {
        self.base_device.saturating_add(local_rank.saturating_mul(self.device_step))
    }

    /// What works but is probably slow: one line for each tp axis with a group across nodes.
    pub fn warnings(&self) -> Vec<String> {
        let per_node = self.local_world_size;
        let crossing =
            Axis::TENSOR_PARALLEL.iter().filter(|&&axis| !per_node.is_multiple_of(self.size(axis)));
        let describe = |&axis: &Axis| {
            let size = self.size(axis);
            let first = per_node / size * size;
            let last = first + size - 1;
            format!(
                "the {axis} group of ranks {first}-{last} crosses nodes, so its all-reduces use the \
                 network; a size that divides {per_node}, a node's ranks, avoids that"
            )
        };
        crossing.map(describe).collect()
    }

    pub(crate) fn span(&self, axis: Axis) -> Span {
        let Self {
            world_size,
            stage_size,
            attn_tp,
            attn_cp,
            dense_tp,
            moe_tp,
            moe_ep,
            vision_tp,
            ..
        } = *self;
        // An axis steps over `stride` ranks at a time, within a block of `block` ranks.
        let (stride, block) = match axis {
            Axis::Pp => (stage_size, world_size),
            Axis::AttnTp => (1, attn_tp),
            Axis::AttnCp => (attn_tp, attn_tp * attn_cp),
            Axis::AttnDp => (attn_tp * attn_cp, stage_size),
            Axis::DenseTp => (1, dense_tp),
            Axis::DenseDp => (dense_tp, stage_size),
            Axis::MoeTp => (1, moe_tp),
            Axis::MoeEp => (moe_tp, moe_tp * moe_ep),
            Axis::MoeTpEp => (1, moe_tp * moe_ep),
            Axis::MoeDp => (moe_tp * moe_ep, stage_size),
            Axis::VisionTp => (1, vision_tp),
            Axis::VisionDp => (vision_tp, attn_tp),
        };
        Span { size: block / stride, stride }
    }
}

/// A mapping as serde sees it, so that what is read is also checked.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Stored {
    world_size: usize,
    #[serde(default)]
    sizes: Sizes,
}

impl From<Mapping> for Stored {
    fn from(mapping: Mapping) -> Self {
        Self { world_size: mapping.world_size, sizes: mapping.sizes() }
    }
}

impl TryFrom<Stored> for Mapping {
    type Error = Error;

    fn try_from(stored: Stored) -> Result<Self, Error> {
        Self::new(stored.world_size, &stored.sizes)
    }
}
