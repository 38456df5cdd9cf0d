use std::ops::Range;

use crate::plan::share;
use crate::{Axis, Error, Mapping};

/// One rank's view of a [`Mapping`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    pub(crate) mapping: Mapping,
    pub(crate) rank: usize,
}

impl Place {
    /// The whole layout.
    pub fn mapping(&self) -> &Mapping {
        &self.mapping
    }

    /// Its rank in the world.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// Its position in its group along `axis`. Along [`Axis::Pp`] that is its stage.
    pub fn coordinate(&self, axis: Axis) -> usize {
        self.mapping.span(axis).coordinate(self.rank)
    }

    /// The world's ranks in its group along `axis`, itself included, lowest first.
    pub fn group(&self, axis: Axis) -> Vec<usize> {
        self.mapping.span(axis).group(self.rank).collect()
    }

    /// The index of its node.
    pub fn node_rank(&self) -> usize {
        self.rank / self.mapping.local_world_size()
    }

    /// Its position on its node.
    pub fn local_rank(&self) -> usize {
        self.rank % self.mapping.local_world_size()
    }

    /// The device that it should use on its node.
    pub fn device_index(&self) -> usize {
        self.mapping.device_index(self.local_rank())
    }

    /// The stage that it receives activations from; none in the first.
    ///
    /// A stage's number is also the peer's rank in the group along [`Axis::Pp`], which is
    /// what that group's `send` and `recv` take.
    pub fn previous_stage(&self) -> Option<usize> {
        self.coordinate(Axis::Pp).checked_sub(1)
    }

    /// The stage that it sends activations to; none in the last. See
    /// [`previous_stage`](Self::previous_stage).
    pub fn next_stage(&self) -> Option<usize> {
        let next = self.coordinate(Axis::Pp) + 1;
        (next < self.mapping.size(Axis::Pp)).then_some(next)
    }

    /// Its part of `count` heads, columns or experts that are split along `axis`.
    ///
    /// The parts have the lengths that [`split_evenly`](crate::split_evenly) gives, so one may be
    /// empty.
    pub fn share(&self, axis: Axis, count: usize) -> Range<usize> {
        share(count, self.mapping.size(axis), self.coordinate(axis))
    }

    /// Its stage's share of a model's layers. The earliest stages take the remainder.
    pub fn layers(&self, layer_count: usize) -> Result<Range<usize>, Error> {
        let stages = self.mapping.size(Axis::Pp);
        if layer_count < stages {
            return Err(Error(format!(
                "pp {stages} is more stages than the model's {layer_count} layers"
            )));
        }
        Ok(self.share(Axis::Pp, layer_count))
    }
}
