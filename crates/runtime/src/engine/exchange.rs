//! Runs a layer's plan on rows in host memory.

use dist_core::{Element, Error, ErrorKind, Group, ReduceOp, Result};
use dist_topology::{Collective, LayerPlan, Mlp};

use super::Engine;

impl Engine {
    /// This rank's collectives around one MLP, for a batch with these token counts, one for each
    /// attention replica. See [`Place::plan`](dist_topology::Place::plan).
    pub fn plan(&self, mlp: Mlp, replica_tokens: &[usize]) -> Result<LayerPlan> {
        let plan = self.place.plan(mlp, replica_tokens);
        plan.map_err(|cause| Error::new(ErrorKind::InvalidArgument, cause.to_string()))
    }

    /// Runs one half of a [`LayerPlan`] on `rows`, each of `width` elements, and returns the rows
    /// that this rank then holds.
    ///
    /// An engine with device memory runs the same collectives on [`group`](Self::group) itself.
    #[track_caller]
    pub fn exchange<T: Element + Default>(
        &self,
        collectives: &[Collective],
        mut rows: Vec<T>,
        width: usize,
    ) -> Result<Vec<T>> {
        for collective in collectives {
            match collective {
                Collective::AllReduce { axis } => {
                    self.group(*axis)?.all_reduce(&mut rows, ReduceOp::Sum)?
                }
                Collective::ReduceScatter { axis, tokens } => {
                    let group = self.group(*axis)?;
                    let counts = element_counts(group, tokens, width)?;
                    expect_elements(&rows, counts.iter().sum(), width)?;
                    let mut own = vec![T::default(); counts[group.rank()]];
                    group.reduce_scatter_uneven(&rows, &mut own, &counts, ReduceOp::Sum)?;
                    rows = own;
                }
                Collective::AllGather { axis, tokens } => {
                    let group = self.group(*axis)?;
                    let counts = element_counts(group, tokens, width)?;
                    expect_elements(&rows, counts[group.rank()], width)?;
                    let mut all = vec![T::default(); counts.iter().sum()];
                    group.all_gather_uneven(&rows, &mut all, &counts)?;
                    rows = all;
                }
                other => {
                    let message = format!("cannot run {other:?}; update dist-runtime");
                    return Err(Error::new(ErrorKind::Unsupported, message));
                }
            }
        }
        Ok(rows)
    }
}

fn element_counts(group: &Group, tokens: &[usize], width: usize) -> Result<Vec<usize>> {
    let total =
        tokens.iter().try_fold(0_usize, |sum, count| sum.checked_add(count.checked_mul(width)?));
    if tokens.len() != group.size() || total.is_none() {
        let message = format!(
            "{tokens:?} rows of width {width} do not fit {group:?}; use this engine's own plan"
        );
        return Err(Error::new(ErrorKind::InvalidArgument, message));
    }
    Ok(tokens.iter().map(|count| count * width).collect())
}

fn expect_elements<T>(rows: &[T], expected: usize, width: usize) -> Result<()> {
    if rows.len() == expected {
        return Ok(());
    }
    let message = format!(
        "the plan expects {expected} elements in rows of {width}, but there are {}",
        rows.len()
    );
    Err(Error::new(ErrorKind::InvalidArgument, message))
}
