//! Who holds which tokens, and how they move between attention and the MLP.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{Axis, Error, Place};

/// `count` items over `parts`, with the remainder on the first: 10 over 4 is 3, 3, 2, 2.
pub fn split_evenly(count: usize, parts: usize) -> Vec<usize> {
    (0..parts).map(|part| share(count, parts, part).len()).collect()
}

pub(crate) fn share(count: usize, parts: usize, part: usize) -> Range<usize> {
    let start = |part: usize| part * (count / parts) + part.min(count % parts);
    start(part)..start(part + 1)
}

/// The kind of MLP that follows a layer's attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Mlp {
    /// Split over [`Axis::DenseTp`].
    Dense,
    /// Split over [`Axis::MoeTpEp`].
    Moe,
}

/// One collective over rows of hidden states. Every reduction is a sum.
///
/// Plans for [`Mlp::Dense`] and [`Mlp::Moe`] will never hold another kind than these three.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Collective {
    /// Every member ends with the sum of all rows.
    AllReduce {
        /// The group to run it in.
        axis: Axis,
    },
    /// Every member ends with the sum of its own rows.
    ReduceScatter {
        /// The group to run it in.
        axis: Axis,
        /// How many rows each member keeps.
        tokens: Vec<usize>,
    },
    /// Every member ends with all members' rows, in order.
    AllGather {
        /// The group to run it in.
        axis: Axis,
        /// How many rows each member brings.
        tokens: Vec<usize>,
    },
}

/// One rank's collectives around one MLP. Those in a group of one are left out.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LayerPlan {
    /// Turns attention's partial sums into the MLP's input.
    pub before_mlp: Vec<Collective>,
    /// Turns the MLP's partial sums into the next attention's input.
    pub after_mlp: Vec<Collective>,
    /// How many rows this rank's attention works on.
    pub attention_tokens: usize,
    /// How many rows this rank's MLP works on.
    pub mlp_tokens: usize,
}

impl Place {
    /// How many tokens each member of this rank's group along `axis` holds when every token is on
    /// exactly one rank of a stage, as after a reduce-scatter.
    ///
    /// `replica_tokens` has a count for each attention replica, which is split evenly over cp and
    /// then over tp. An engine that splits context another way gives a count for each attention tp
    /// group instead, in rank order.
    pub fn token_counts(&self, axis: Axis, replica_tokens: &[usize]) -> Result<Vec<usize>, Error> {
        let [tp, cp, dp] =
            [Axis::AttnTp, Axis::AttnCp, Axis::AttnDp].map(|axis| self.mapping.size(axis));
        let given = replica_tokens.len();
        if given != dp && given != dp * cp {
            return Err(Error(format!(
                "there are {given} token counts, but attn.dp {dp} needs one a replica"
            )));
        }
        if replica_tokens.iter().try_fold(0usize, |sum, &count| sum.checked_add(count)).is_none() {
            return Err(Error("the token counts overflow when added up".into()));
        }
        let groups_per_count = dp * cp / given;
        let held_by = |rank: usize| {
            let group = rank / tp % (dp * cp);
            let shard = share(
                replica_tokens[group / groups_per_count],
                groups_per_count,
                group % groups_per_count,
            );
            share(shard.len(), tp, rank % tp).len()
        };
        Ok(self.mapping.span(axis).group(self.rank).map(held_by).collect())
    }

    /// The collectives between a layer's attention and its MLP, and back, for one batch.
    ///
    /// When both are split over the same ranks, each way is an all-reduce. Otherwise it is a
    /// reduce-scatter in the group that is left, then an all-gather in the group that is entered.
    /// `replica_tokens` is as for [`token_counts`](Self::token_counts).
    pub fn plan(&self, mlp: Mlp, replica_tokens: &[usize]) -> Result<LayerPlan, Error> {
        let side =
            |axis| self.token_counts(axis, replica_tokens).map(|tokens| Side { axis, tokens });
        let attention = side(Axis::AttnTp)?;
        let mlp = side(match mlp {
            Mlp::Dense => Axis::DenseTp,
            Mlp::Moe => Axis::MoeTpEp,
        })?;
        Ok(LayerPlan {
            before_mlp: attention.collectives_to(&mlp),
            after_mlp: mlp.collectives_to(&attention),
            attention_tokens: attention.tokens.iter().sum(),
            mlp_tokens: mlp.tokens.iter().sum(),
        })
    }
}

/// A group that works on the same rows, with each member's share of them.
struct Side {
    axis: Axis,
    tokens: Vec<usize>,
}

impl Side {
    fn collectives_to(&self, next: &Self) -> Vec<Collective> {
        let mut calls = Vec::new();
        let same_ranks = self.tokens.len() == next.tokens.len();
        if self.tokens.len() > 1 {
            calls.push(match same_ranks {
                true => Collective::AllReduce { axis: self.axis },
                false => Collective::ReduceScatter { axis: self.axis, tokens: self.tokens.clone() },
            });
        }
        if next.tokens.len() > 1 && !same_ranks {
            calls.push(Collective::AllGather { axis: next.axis, tokens: next.tokens.clone() });
        }
        calls
    }
}
