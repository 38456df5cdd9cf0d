use std::fmt;

use serde::{Deserialize, Serialize};

/// A direction through a [`Mapping`](crate::Mapping), along which ranks form groups.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Axis {
    /// The ranks that hold the same position in each pipeline stage.
    #[serde(rename = "pp")]
    Pp,
    /// Attention's tensor parallelism: the ranks share tokens and split the heads.
    #[serde(rename = "attn.tp")]
    AttnTp,
    /// Attention's context parallelism: the ranks split one replica's tokens.
    #[serde(rename = "attn.cp")]
    AttnCp,
    /// Attention's replicas, each with its own requests.
    #[serde(rename = "attn.dp")]
    AttnDp,
    /// The ranks that split a dense MLP.
    #[serde(rename = "dense.tp")]
    DenseTp,
    /// Copies of the dense MLP.
    #[serde(rename = "dense.dp")]
    DenseDp,
    /// The ranks that split each expert.
    #[serde(rename = "moe.tp")]
    MoeTp,
    /// The ranks that hold different experts.
    #[serde(rename = "moe.ep")]
    MoeEp,
    /// The two above together: the ranks that hold one whole MoE layer.
    #[serde(rename = "moe.tp_ep")]
    MoeTpEp,
    /// Copies of the MoE layer.
    #[serde(rename = "moe.dp")]
    MoeDp,
    /// The ranks that split the vision tower.
    #[serde(rename = "vision.tp")]
    VisionTp,
    /// Copies of the vision tower within one attention tp group.
    #[serde(rename = "vision.dp")]
    VisionDp,
}

impl Axis {
    /// Every axis.
    pub const ALL: &[Self] = &[
        Self::Pp,
        Self::AttnTp,
        Self::AttnCp,
        Self::AttnDp,
        Self::DenseTp,
        Self::DenseDp,
        Self::MoeTp,
        Self::MoeEp,
        Self::MoeTpEp,
        Self::MoeDp,
        Self::VisionTp,
        Self::VisionDp,
    ];

    /// The axes that split tensors. Their groups all-reduce in every layer, so each should stay
    /// within a node.
    pub const TENSOR_PARALLEL: &[Self] =
        &[Self::AttnTp, Self::DenseTp, Self::MoeTp, Self::VisionTp];

    /// Its name in messages, logs and JSON, such as `attn.tp`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Pp => "pp",
            Self::AttnTp => "attn.tp",
            Self::AttnCp => "attn.cp",
            Self::AttnDp => "attn.dp",
            Self::DenseTp => "dense.tp",
            Self::DenseDp => "dense.dp",
            Self::MoeTp => "moe.tp",
            Self::MoeEp => "moe.ep",
            Self::MoeTpEp => "moe.tp_ep",
            Self::MoeDp => "moe.dp",
            Self::VisionTp => "vision.tp",
            Self::VisionDp => "vision.dp",
        }
    }
}

impl fmt::Display for Axis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// An axis as arithmetic: a group has `size` ranks, `stride` apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Span {
    pub(crate) size: usize,
    pub(crate) stride: usize,
}

impl Span {
    pub(crate) fn coordinate(self, rank: usize) -> usize {
        rank / self.stride % self.size
    }

    pub(crate) fn group(self, rank: usize) -> impl Iterator<Item = usize> {
        let first = rank - self.coordinate(rank) * self.stride;
        (0..self.size).map(move |position| first + position * self.stride)
    }
}
