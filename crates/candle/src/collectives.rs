//! The collectives. Each prepares its input, agrees with the other ranks, and then moves data.
//!
//! Once they have agreed the others are in the call, so a rank with no memory for its result ends
//! the group.

use candle_core::shape::Dim;
use candle_core::{Device, Tensor};
use dist_core::{Group, ReduceOp};

use crate::agreement::{Offer, agree};
use crate::layout::{self, Join, axis_of};
use crate::memory::{Input, Memory, Output, describe};
use crate::{Error, Result, autograd, header};

fn room(group: &Group, input: &Input<'_>, dims: &[usize]) -> Result<Output> {
    let room = input.format.cells(dims).and_then(|it| input.memory.allocate(input.format, it));
    room.map_err(|error| error.ending(group))
}

/// The reduction of all ranks' tensors, which have one dtype and shape.
#[track_caller]
pub fn all_reduce(group: &Group, tensor: &Tensor, op: ReduceOp) -> Result<Tensor> {
    const CALL: &str = "all_reduce";
    let dims = tensor.dims();
    let (input, _) = agree(group, CALL, || {
        let input = Input::new(group, tensor, tensor.layout())?;
        input.format.check_reduction(op)?;
        Offer::new(input.describe(dims, None) + " by " + op.name(), input)
    })?;
    let mut output;
    if input.is_copy() {
        output = input.into_copy()?;
        group.all_reduce(output.lend()?.0, op)?;
    } else {
        output = room(group, &input, dims)?;
        group.all_reduce_into(input.lend()?.0, output.lend()?.0, op)?;
        drop(input);
    }
    autograd::result(CALL, Some(tensor), output, dims)
}

/// All ranks' tensors, joined along `axis` in rank order, as by `Tensor::cat`.
///
/// Their lengths along that axis may differ.
#[track_caller]
pub fn all_gather(group: &Group, tensor: &Tensor, axis: impl Dim) -> Result<Tensor> {
    const CALL: &str = "all_gather";
    let dims = tensor.dims();
    let ((input, axis), lens) = agree(group, CALL, || {
        let axis = axis_of(tensor.shape(), axis)?;
        let input = Input::new(group, tensor, tensor.layout())?;
        let terms = input.describe(dims, Some(axis));
        Ok(Offer { terms, len: dims[axis], prepared: (input, axis) })
    })?;
    // All ranks have the same lengths now, so all refuse or none does.
    let join = Join::new(input.format, dims, axis, &lens).map_err(|it| it.refusing(CALL, group))?;
    let mut output = room(group, &input, &join.dims)?;
    if lens.iter().all(|&len| len == lens[0]) {
        group.all_gather(input.lend()?.0, output.lend()?.0)?;
    } else {
        group.all_gather_uneven(input.lend()?.0, output.lend()?.0, &join.counts(input.format))?;
    }
    drop(input);
    autograd::result(CALL, Some(tensor), output.joined(&join)?, &join.dims)
}

/// This rank's part of the reduction of all ranks' tensors, which is cut into equal parts along
/// `axis`.
#[track_caller]
pub fn reduce_scatter(
    group: &Group,
    tensor: &Tensor,
    axis: impl Dim,
    op: ReduceOp,
) -> Result<Tensor> {
    const CALL: &str = "reduce_scatter";
    let ((input, parts), _) = agree(group, CALL, || {
        let axis = axis_of(tensor.shape(), axis)?;
        let parts = layout::split(tensor.layout(), axis, group.size())?;
        let input = Input::new(group, tensor, &parts)?;
        input.format.check_reduction(op)?;
        let terms = format!("{} along axis {axis} by {op}", input.describe(tensor.dims(), None));
        Offer::new(terms, (input, parts))
    })?;
    let dims = &parts.dims()[1..];
    let mut output = room(group, &input, dims)?;
    group.reduce_scatter(input.lend()?.0, output.lend()?.0, op)?;
    drop(input);
    autograd::result(CALL, Some(tensor), output, dims)
}

/// Cuts `tensor` into equal parts along `split_axis`, and sends part `r` to rank `r`. The parts
/// that arrive are joined along `join_axis`, in rank order.
#[track_caller]
pub fn all_to_all(
    group: &Group,
    tensor: &Tensor,
    split_axis: impl Dim,
    join_axis: impl Dim,
) -> Result<Tensor> {
    const CALL: &str = "all_to_all";
    let ((input, join), _) = agree(group, CALL, || {
        let from = axis_of(tensor.shape(), split_axis)?;
        let to = axis_of(tensor.shape(), join_axis)?;
        let parts = layout::split(tensor.layout(), from, group.size())?;
        let (input, dims) = (Input::new(group, tensor, &parts)?, &parts.dims()[1..]);
        let join = Join::new(input.format, dims, to, &vec![dims[to]; group.size()])?;
        let terms = format!("{} from axis {from} to {to}", input.describe(tensor.dims(), None));
        Offer::new(terms, (input, join))
    })?;
    let mut output = room(group, &input, &join.dims)?;
    group.all_to_all(input.lend()?.0, output.lend()?.0)?;
    drop(input);
    autograd::result(CALL, Some(tensor), output.joined(&join)?, &join.dims)
}

/// Sends `lens[r]` consecutive rows of `tensor`, along its first axis, to rank `r`.
///
/// Returns the rows that arrive, in rank order, and how many came from each rank.
#[track_caller]
pub fn all_to_all_uneven(
    group: &Group,
    tensor: &Tensor,
    lens: &[usize],
) -> Result<(Tensor, Vec<usize>)> {
    const CALL: &str = "all_to_all_uneven";
    let (dims, size) = (tensor.dims(), group.size());
    let ((input, sent), _) = agree(group, CALL, || {
        let rows = dims[axis_of(tensor.shape(), 0)?];
        let input = Input::new(group, tensor, tensor.layout())?;
        let sent = Join::new(input.format, dims, 0, lens)?;
        if (lens.len(), sent.dims[0]) != (size, rows) {
            return Err(Error::invalid(format!(
                "there must be {size} lengths that add up to {rows} rows, not {lens:?}"
            )));
        }
        Offer::new(input.describe(dims, Some(0)), (input, sent))
    })?;
    let mut coming = vec![0; size];
    group.all_to_all(&Vec::from_iter(lens.iter().map(|&len| len as u64)), &mut coming)?;
    let lens = Vec::from_iter(coming.into_iter().map(|len| len as usize));
    let join = Join::new(input.format, dims, 0, &lens).map_err(|error| error.ending(group))?;
    let mut output = room(group, &input, &join.dims)?;
    let (sent, received) = (sent.counts(input.format), join.counts(input.format));
    group.all_to_all_uneven(input.lend()?.0, &sent, output.lend()?.0, &received)?;
    drop(input);
    Ok((autograd::result(CALL, Some(tensor), output, &join.dims)?, lens))
}

/// A copy of the root's `tensor` on every rank's `device`. The others' is ignored, and may be
/// `None`: they learn the dtype and shape from the root.
#[track_caller]
pub fn broadcast(
    group: &Group,
    tensor: Option<&Tensor>,
    root: usize,
    device: &Device,
) -> Result<Tensor> {
    const CALL: &str = "broadcast";
    let (is_root, last) = (group.rank() == root, group.size() - 1);
    let tensor = tensor.filter(|_| is_root);
    let ((memory, mut header, ours), _) = agree(group, CALL, || {
        let memory = Memory::of(group, device)?;
        let terms = format!("a tensor on {} from root {root}", describe(memory.is_host()));
        match tensor {
            Some(tensor) if tensor.device().same_device(device) => {
                let input = Input::new(group, tensor, tensor.layout())?;
                let header = header::write(&input, tensor.dims())?;
                Offer::new(
                    terms,
                    (memory, header, Some((input.into_copy()?, tensor.dims().into()))),
                )
            }
            Some(tensor) => Err(Error::invalid(format!(
                "the root's tensor is on {:?}, not on {device:?}",
                tensor.device()
            ))),
            None if is_root => Err(Error::invalid("the root must give a tensor")),
            None if root > last => Err(Error::invalid(format!(
                "root {root} is not a rank of this group, whose ranks are 0 to {last}"
            ))),
            None => Offer::new(terms, (memory, header::BLANK, None)),
        }
    })?;
    group.broadcast(&mut header, root)?;
    let (mut output, dims) = match ours {
        Some(ours) => ours,
        None => header::read(&header, group.members()[root], &memory)
            .map_err(|error| error.ending(group))?,
    };
    group.broadcast(output.lend()?.0, root)?;
    autograd::result(CALL, tensor, output, &dims)
}
