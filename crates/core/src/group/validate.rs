//! The checks that a call passes before anything is sent.

use crate::backend::Op;
use crate::{Error, ErrorKind, OpKind, Result};

macro_rules! require {
    ($condition:expr, $($message:tt)*) => {
        if !$condition {
            return Err(refusal(format_args!($($message)*)));
        }
    };
}

#[cold]
#[inline(never)]
pub(super) fn refusal(message: std::fmt::Arguments<'_>) -> Error {
    Error::new(ErrorKind::InvalidArgument, message.to_string())
}

/// Checks `op`, which is in a batch that starts with `first`.
#[inline(always)]
pub(super) fn check(op: &Op<'_>, first: &Op<'_>, rank: usize, size: usize) -> Result<()> {
    let Op { kind, input, output, peer, .. } = *op;
    require!(
        kind.is_collective() == first.kind.is_collective(),
        "a batch holds either collectives, or sends and receives, but not both"
    );
    require!(
        input.dtype == output.dtype,
        "the input is {} but the output is {}",
        op.input.dtype,
        op.output.dtype
    );
    let place = (first.input.device, first.input.stream);
    require!(
        (input.device, input.stream) == place && (output.device, output.stream) == place,
        "all buffers of a call or batch must be on one device and one stream"
    );
    if let Some(reduce) = op.reduce {
        require!(input.dtype.supports(reduce), "{} cannot be reduced by {reduce}", op.input.dtype);
    }
    require!(
        peer < size,
        "{} {} is not a rank of this group, whose ranks are 0 to {}",
        if kind.has_root() { "root" } else { "peer" },
        op.peer,
        size - 1
    );
    require!(
        !op.in_place || input.count.max(output.count).is_multiple_of(size),
        "a buffer of {} elements cannot be cut into {size} equal parts; pad it",
        op.input.count.max(op.output.count)
    );
    let (input, output) = (("input", input.count), ("output", output.count));
    match (kind, op.input_counts, op.output_counts) {
        (OpKind::AllReduce, ..) => same_length(input, output),
        (OpKind::AllGather, _, Some(counts)) => uneven(input, output, counts, rank, size),
        (OpKind::ReduceScatter, Some(counts), _) => uneven(output, input, counts, rank, size),
        (OpKind::AllGather, ..) => {
            require!(
                op.rows == 1 || input.1.is_multiple_of(op.rows),
                "an input of {} elements does not have {} rows of equal length",
                op.input.count,
                op.rows
            );
            one_part_each(input, output, size)
        }
        (OpKind::Gather, ..) if rank == peer => one_part_each(input, output, size),
        (OpKind::Scatter, ..) if rank == peer => one_part_each(output, input, size),
        (OpKind::ReduceScatter, ..) => one_part_each(output, input, size),
        (OpKind::AllToAll, Some(sent), Some(received)) => {
            counts_cover(input, sent, size)?;
            counts_cover(output, received, size)?;
            same_length(
                ("part sent to this rank itself", sent[rank]),
                ("part received from it", received[rank]),
            )
        }
        (OpKind::AllToAll, ..) => {
            require!(
                input.1.is_multiple_of(size),
                "an input of {} elements cannot be cut into {size} equal parts; give counts",
                op.input.count
            );
            same_length(input, output)
        }
        (OpKind::Send | OpKind::Recv, ..) => {
            require!(op.label == 0, "only collectives take a label; give a message a tag");
            let has_peer = if op.any_peer { size > 1 } else { peer != rank };
            require!(has_peer, "a rank cannot send to or receive from itself; copy instead");
            Ok(())
        }
        _ => Ok(()),
    }
}

/// What a buffer is called, and how many elements it has.
type Named = (&'static str, usize);

#[inline]
fn same_length((a, a_len): Named, (b, b_len): Named) -> Result<()> {
    require!(a_len == b_len, "the {a} has {a_len} elements but the {b} has {b_len}");
    Ok(())
}

#[inline]
fn one_part_each((part, part_len): Named, (whole, len): Named, size: usize) -> Result<()> {
    require!(
        part_len.checked_mul(size) == Some(len),
        "the {whole} has {len} elements but must have {size} ranks × the {part}'s {part_len}"
    );
    Ok(())
}

fn uneven(part: Named, whole: Named, counts: &[usize], rank: usize, size: usize) -> Result<()> {
    counts_cover(whole, counts, size)?;
    same_length(part, ("count for this rank", counts[rank]))
}

fn counts_cover((whole, len): Named, counts: &[usize], size: usize) -> Result<()> {
    require!(counts.len() == size, "there are {} counts for {size} ranks", counts.len());
    let total: u128 = counts.iter().map(|&count| count as u128).sum();
    require!(total == len as u128, "the {whole} has {len} elements but its counts add to {total}");
    Ok(())
}
