//! Making one call, and checking its result against what the members' ranks imply.

use std::fmt::Debug;

use dist_core::{Call as Request, DType, Element, Group, ReduceOp, Result};

use super::plan::{Call, Operation};

/// # Panics
/// If the call succeeds with a wrong result.
pub(super) fn make(group: &Group, call: Call, step: usize) -> Result<()> {
    match call.dtype {
        DType::I32 => make_of::<i32>(group, call, step),
        DType::I64 => make_of::<i64>(group, call, step),
        DType::F32 => make_of::<f32>(group, call, step),
        _ => make_of::<f64>(group, call, step),
    }
}

fn make_of<T>(group: &Group, call: Call, step: usize) -> Result<()>
where
    T: Element + From<i16> + PartialEq + Debug,
{
    let Call { count, reduce, .. } = call;
    let (me, size, root) = (group.rank(), group.size(), call.root % group.size());
    // Small whole numbers, whose sums are exact in any order.
    let value = |rank: usize, index: usize| {
        ((group.members()[rank] + 1) * (index + 31 * step + 7) % 2003) as i16 - 1000
    };
    let part = |rank: usize, part: usize, len: usize| -> Vec<T> {
        (0..len).map(|index| value(rank, part * count + index).into()).collect()
    };
    let join = |parts: &dyn Fn(usize) -> Vec<T>| (0..size).flat_map(parts).collect::<Vec<T>>();
    let reduced = |part: usize| -> Vec<T> {
        let combine = if reduce == ReduceOp::Sum { i16::wrapping_add } else { i16::max };
        let at = |index| (0..size).map(|rank| value(rank, part * count + index)).reduce(combine);
        (0..count).filter_map(at).map(T::from).collect()
    };
    let (mine, for_each_rank) = (part(me, 0, count), || join(&|to| part(me, to, count)));
    let blank = |len: usize| vec![T::from(i16::MAX); len];
    let mut output = mine.clone();
    let expected = match call.operation {
        Operation::Barrier => return group.barrier(),
        Operation::AllReduce => group.all_reduce(&mut output, reduce).map(|()| reduced(0))?,
        Operation::BackgroundAllReduce => {
            output = group.start(output, |it| Request::all_reduce(it, reduce))?.wait()?;
            reduced(0)
        }
        Operation::SharedAllReduce => {
            let mut shared = group.alloc_shared(count)?;
            shared.copy_from_slice(&mine);
            group.all_reduce(&mut *shared, reduce)?;
            output = shared.to_vec();
            reduced(0)
        }
        Operation::Reduce => {
            group.reduce(&mut output, reduce, root)?;
            if me == root { reduced(0) } else { mine }
        }
        Operation::Broadcast => {
            group.broadcast(&mut output, root).map(|()| part(root, 0, count))?
        }
        Operation::AllGather => {
            output = blank(size * count);
            group.all_gather(&mine, &mut output)?;
            join(&|from| part(from, 0, count))
        }
        Operation::Gather => {
            let len = if me == root { count } else { 0 };
            output = blank(size * len);
            group.gather(&mine, &mut output, root)?;
            join(&|from| part(from, 0, len))
        }
        Operation::Scatter => {
            group.scatter(&for_each_rank(), &mut output, root).map(|()| part(root, me, count))?
        }
        Operation::ReduceScatter => {
            group.reduce_scatter(&for_each_rank(), &mut output, reduce).map(|()| reduced(me))?
        }
        Operation::AllToAll => {
            output = blank(size * count);
            group.all_to_all(&for_each_rank(), &mut output)?;
            join(&|from| part(from, me, count))
        }
        Operation::UnevenAllToAll => {
            let len = |from: usize, to: usize| count * ((from + 2 * to + step) % 4) / 3;
            let (sent, coming): (Vec<_>, Vec<_>) =
                (0..size).map(|peer| (len(me, peer), len(peer, me))).unzip();
            output = blank(coming.iter().sum());
            let input = join(&|to| part(me, to, sent[to]));
            group.all_to_all_uneven(&input, &sent, &mut output, &coming)?;
            join(&|from| part(from, me, coming[from]))
        }
        Operation::Ring if size == 1 => return Ok(()),
        Operation::Ring => {
            let (to, from, tag) = ((me + 1) % size, (me + size - 1) % size, step as u32);
            group.batch(&mut [
                Request::send(&mine, to, tag),
                Request::recv(&mut output, from, tag),
            ])?;
            part(from, 0, count)
        }
    };
    assert!(output == expected, "a wrong result in step {step}, {call:?} on {group:?}");
    Ok(())
}
