//! Calls that differ between ranks, and started calls, whose order must not.

use dist_core::{Call, ErrorKind, Group, ReduceOp};
use dist_nccl::{output, wait};

use crate::Outcome;
use crate::checks::{Sum, note, require};

/// The last rank sums integers where the others sum floats. NCCL itself would finish that.
pub(crate) fn dtype(group: &Group) -> Outcome {
    let (Sum { stream, mut data }, odd) = (Sum::warm(group)?, group.size() - 1);
    let mut integers = stream.alloc_zeros::<i32>(data.len())?;
    group.barrier()?;
    let enqueued = match group.rank() == odd {
        true => group.all_reduce(&mut output(&mut integers, &stream)?, ReduceOp::Sum),
        false => group.all_reduce(&mut output(&mut data, &stream)?, ReduceOp::Sum),
    };
    let error = enqueued.and_then(|()| wait(group, &stream)).err().ok_or("the wait succeeded")?;
    note(group, &error);
    stream.synchronize()?;
    require((error.kind(), error.peer()) == (ErrorKind::Mismatch, Some(odd)), || {
        format!("rank {odd} is not named for a mismatch: {error:?}")
    })
}

/// Started calls of two groups are on their stream before anybody waits for them.
pub(crate) fn started(world: &Group) -> Outcome {
    let twin = world.split("twin", 0, 0)?;
    let Sum { stream, .. } = Sum::warm(world)?;
    for round in 1..=50_u64 {
        let (mut sum, mut most) = (stream.clone_htod(&[round])?, stream.clone_htod(&[round])?);
        let (mut first, mut second) = (output(&mut sum, &stream)?, output(&mut most, &stream)?);
        let are_enqueued = world.scope(|outer| {
            let first = outer.start(Call::all_reduce(&mut first, ReduceOp::Sum))?.is_done();
            twin.scope(|inner| {
                Ok(inner.start(Call::all_reduce(&mut second, ReduceOp::Max))?.is_done() && first)
            })
        })?;
        drop((first, second));
        [world, &twin].into_iter().try_for_each(|group| wait(group, &stream))?;
        let found = [stream.clone_dtoh(&sum)?, stream.clone_dtoh(&most)?].concat();
        require(are_enqueued && found == [round * world.size() as u64, round], || {
            format!("round {round} gave {found:?}; enqueued at once: {are_enqueued}")
        })?;
    }
    Ok(())
}
