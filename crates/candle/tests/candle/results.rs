//! Every call on every dtype and layout, against candle's own operations in one process.

use candle_core::{D, DType, Device, Result, Tensor, Var};
use dist_candle::{
    all_gather, all_reduce, all_to_all, all_to_all_uneven, broadcast, recv, reduce_scatter, send,
    send_recv,
};
use dist_runtime::{Group, ReduceOp};

use crate::sample::{self, ONLY_MOVED, REDUCIBLE, View, labels, numbers};
use crate::{Kind, ranks};

on_each_device!(
    all_gather_is_cat_of_even_and_uneven_parts,
    all_to_all_splits_and_joins_along_any_axes,
    all_to_all_uneven_moves_rows_and_counts_them,
    broadcast_gives_the_roots_tensor,
    messages_keep_their_dtype_shape_and_order,
    reductions_match_candles_arithmetic,
    a_ring_of_large_tensors_does_not_deadlock,
    scalars_and_axes_from_the_end_work,
    results_share_no_storage_with_inputs,
);

/// One rank's part in a call on one dtype and view.
struct Case<'a> {
    world: &'a Group,
    device: &'a Device,
    dtype: DType,
    view: View,
}

impl Case<'_> {
    /// Any axis can be cut into a part for each rank, of whole bytes.
    fn dims(&self) -> [usize; 3] {
        [2, 1, 4].map(|len| len * self.world.size())
    }

    fn ours(&self, dims: [usize; 3]) -> Result<Tensor> {
        let rank = self.world.rank();
        self.view.of(dims, |dims| sample::tensor(&labels(rank, dims)?, self.dtype, self.device))
    }

    fn labels(&self, rank: usize, dims: [usize; 3]) -> Result<Tensor> {
        self.view.of(dims, |dims| labels(rank, dims))
    }

    fn of_each(&self, part: impl FnMut(usize) -> Result<Tensor>) -> Result<Vec<Tensor>> {
        (0..self.world.size()).map(part).collect()
    }

    /// This rank's equal part of `whole`.
    fn share(&self, whole: &Tensor, axis: usize) -> Result<Tensor> {
        let len = whole.dim(axis)? / self.world.size();
        whole.narrow(axis, self.world.rank() * len, len)
    }

    #[track_caller]
    fn check(&self, result: &Tensor, labels: &Tensor) -> Result<()> {
        let Self { dtype, view, .. } = *self;
        assert!(result.device().same_device(self.device));
        assert_eq!((result.dtype(), result.dims()), (dtype, labels.dims()), "{view:?}");
        let (got, wanted) = (sample::bytes(self.world, result)?, sample::patterns(labels, dtype)?);
        assert_eq!(got, wanted, "{dtype:?} {view:?} {:?}", labels.dims());
        Ok(())
    }
}

/// `Tensor::cat`, which panics on some empty views.
fn cat(parts: &[Tensor], axis: usize) -> Result<Tensor> {
    let rebuilt =
        |it: &Tensor| Tensor::from_vec(sample::elements::<u32>(it)?, it.dims(), it.device());
    let mut dims = parts[0].dims().to_vec();
    dims[axis] = parts.iter().map(|part| part.dims()[axis]).sum();
    let filled = parts.iter().filter(|part| part.elem_count() > 0).map(rebuilt);
    match &filled.collect::<Result<Vec<_>>>()?[..] {
        [] => Tensor::zeros(dims, DType::U32, &Device::Cpu),
        filled => Tensor::cat(filled, axis),
    }
}

#[track_caller]
fn each_case(kind: Kind, sizes: &[usize], body: impl Fn(&Case<'_>) -> Result<()>) {
    for &size in sizes {
        ranks(kind, size, |world, device| {
            for dtype in REDUCIBLE.into_iter().chain(ONLY_MOVED) {
                View::all(dtype).try_for_each(|view| body(&Case { world, device, dtype, view }))?;
            }
            Ok(())
        });
    }
}

fn all_gather_is_cat_of_even_and_uneven_parts(kind: Kind) {
    each_case(kind, &[1, 3], |case| {
        for (axis, lens) in (0..3).flat_map(|axis| [(axis, [4, 4, 4]), (axis, [4, 0, 8])]) {
            let dims = |rank: usize| {
                let mut dims = [2, 3, 4];
                dims[axis] = lens[rank];
                dims
            };
            // A GPU cannot allocate nothing, so a part of length 0 is a view.
            let part = |rank, make: &dyn Fn([usize; 3]) -> Result<Tensor>| {
                let part = make(dims(rank).map(|len| if len == 0 { 4 } else { len }))?;
                part.narrow(axis, 0, lens[rank].min(part.dim(axis)?))
            };
            let ours = part(case.world.rank(), &|dims| case.ours(dims))?;
            let all = case.of_each(|rank| part(rank, &|dims| case.labels(rank, dims)))?;
            case.check(&all_gather(case.world, &ours, axis)?, &cat(&all, axis)?)?;
        }
        Ok(())
    });
}

fn all_to_all_splits_and_joins_along_any_axes(kind: Kind) {
    each_case(kind, &[1, 3], |case| {
        let ours = case.ours(case.dims())?;
        for (split, join) in [(0, 0), (0, 2), (1, 0), (2, 1), (2, 2)] {
            let parts = case.of_each(|rank| case.share(&case.labels(rank, case.dims())?, split))?;
            case.check(&all_to_all(case.world, &ours, split, join)?, &cat(&parts, join)?)?;
        }
        Ok(())
    });
}

fn all_to_all_uneven_moves_rows_and_counts_them(kind: Kind) {
    each_case(kind, &[1, 3], |case| {
        let (me, size) = (case.world.rank(), case.world.size());
        let lens = |from: usize| [[2, 0, 1], [0, 0, 4], [1, 0, 0]][from][..size].to_vec();
        let dims = |from| [lens(from).iter().sum(), 2, 4];
        let (result, counts) = all_to_all_uneven(case.world, &case.ours(dims(me))?, &lens(me))?;
        let parts = case.of_each(|from| {
            case.labels(from, dims(from))?.narrow(0, lens(from)[..me].iter().sum(), lens(from)[me])
        })?;
        assert_eq!(counts, Vec::from_iter((0..size).map(|from| lens(from)[me])));
        case.check(&result, &cat(&parts, 0)?)
    });
}

fn broadcast_gives_the_roots_tensor(kind: Kind) {
    each_case(kind, &[1, 3], |case| {
        let (me, root) = (case.world.rank(), case.world.size() - 1);
        let ours = case.ours(if me == root { case.dims() } else { [1, 1, 4] })?;
        let given = Some(&ours).filter(|_| me != 1);
        let result = broadcast(case.world, given, root, case.device)?;
        case.check(&result, &case.labels(root, case.dims())?)
    });
}

fn messages_keep_their_dtype_shape_and_order(kind: Kind) {
    each_case(kind, &[3], |case| {
        let (world, me) = (case.world, case.world.rank());
        for dims in [[2, 3, 4], [3, 2, 4]] {
            match me {
                0 => send(world, &case.ours(dims)?, 2, 0)?,
                2 => case.check(&recv(world, 0, 0, case.device)?, &case.labels(0, dims)?)?,
                _ => {}
            }
        }
        let (to, from) = ((me + 1) % 3, (me + 2) % 3);
        let passed = send_recv(world, &case.ours([1 + me, 2, 4])?, to, from, 0)?;
        case.check(&passed, &case.labels(from, [1 + from, 2, 4])?)
    });
}

fn reductions_match_candles_arithmetic(kind: Kind) {
    type Combine = fn(&Tensor, &Tensor) -> Result<Tensor>;
    let ops: [(ReduceOp, Combine); 4] = [
        (ReduceOp::Sum, Tensor::add),
        (ReduceOp::Product, Tensor::mul),
        (ReduceOp::Min, |a, b| a.minimum(b)),
        (ReduceOp::Max, |a, b| a.maximum(b)),
    ];
    each_case(kind, &[1, 3], |case| {
        if !REDUCIBLE.contains(&case.dtype) {
            return Ok(());
        }
        // Up to 6, so that every dtype holds a product of three. Only the signed go below 0.
        let least = if matches!(case.dtype, DType::U8 | DType::U32) { 0.0 } else { -2.0 };
        let small = |rank, dims| {
            let spread = sample::patterns(&labels(rank, dims)?, DType::U8)?.into_iter();
            let values = Vec::from_iter(spread.map(|byte| f64::from(byte % 7) + least));
            Tensor::from_vec(values, &dims, &Device::Cpu)
        };
        let ours = case.view.of(case.dims(), |dims| {
            small(case.world.rank(), dims)?.to_dtype(case.dtype)?.to_device(case.device)
        })?;
        let all = case.of_each(|rank| case.view.of(case.dims(), |dims| small(rank, dims)))?;
        let check = |result: Tensor, wanted: &Tensor| {
            assert_eq!((result.dtype(), result.dims()), (case.dtype, wanted.dims()));
            let (dtype, view) = (case.dtype, case.view);
            let (got, wanted) = (numbers(case.world, &result)?, sample::elements::<f64>(wanted)?);
            assert_eq!(got, wanted, "{dtype:?} {view:?}");
            Result::Ok(())
        };
        for (axis, (op, combine)) in (0..3).cycle().zip(ops) {
            let rest = &all[1..all.len().min(1 + ours.elem_count())];
            let whole = rest.iter().try_fold(all[0].clone(), |so_far, it| combine(&so_far, it))?;
            check(all_reduce(case.world, &ours, op)?, &whole)?;
            check(reduce_scatter(case.world, &ours, axis, op)?, &case.share(&whole, axis)?)?;
        }
        Ok(())
    });
}

fn a_ring_of_large_tensors_does_not_deadlock(kind: Kind) {
    ranks(kind, 3, |world, device| {
        let (me, from) = (world.rank(), (world.rank() + 2) % 3);
        let ours = labels(me, [1, 512, 1024])?.to_device(device)?;
        let passed = send_recv(world, &ours, (me + 1) % 3, from, 0)?;
        let wanted = labels(from, [1, 512, 1024])?;
        assert!(numbers(world, &passed)? == numbers(world, &wanted)?);
        Ok(())
    });
}

fn scalars_and_axes_from_the_end_work(kind: Kind) {
    ranks(kind, 2, |world, device| {
        let first = 10.0 * world.rank() as f32;
        let row = Tensor::new(&[first, first + 1.0, first + 2.0], device)?;
        let mean = all_reduce(world, &row.get(2)?, ReduceOp::Avg)?;
        assert_eq!((mean.rank(), numbers(world, &mean)?), (0, vec![7.0]));
        let told = broadcast(world, Some(&row.get(1)?), 1, device)?;
        assert_eq!((told.rank(), numbers(world, &told)?), (0, vec![11.0]));
        let columns = all_gather(world, &row.unsqueeze(1)?, D::Minus1)?;
        assert_eq!(numbers(world, &columns)?, [0.0, 10.0, 1.0, 11.0, 2.0, 12.0]);
        Ok(())
    });
}

fn results_share_no_storage_with_inputs(kind: Kind) {
    for size in [1, 2] {
        ranks(kind, size, |world, device| {
            let first = 1.0 + world.rank() as f64;
            let input = Var::new(&[first, 5.0], device)?;
            let results = [
                all_reduce(world, &input, ReduceOp::Sum)?,
                all_gather(world, &input, 0)?,
                reduce_scatter(world, &input, 0, ReduceOp::Sum)?,
                all_to_all(world, &input, 0, 0)?,
                broadcast(world, Some(&input), 0, device)?,
            ];
            assert_eq!(numbers(world, &input)?, [first, 5.0]);
            let read = || results.iter().map(|it| numbers(world, it)).collect::<Result<Vec<_>>>();
            let before = read()?;
            input.set(&Tensor::new(&[-1.0, -1.0], device)?)?;
            assert_eq!(read()?, before);
            Ok(())
        });
    }
}

#[test]
fn tags_keep_tensors_apart() {
    ranks(Kind::Cpu, 2, |world, device| {
        if world.rank() == 0 {
            send(world, &Tensor::new(&[1_u8, 2], device)?, 1, 7)?;
            return Ok(send(world, &Tensor::new(3_i64, device)?, 1, 8)?);
        }
        assert_eq!(recv(world, 0, 8, device)?.to_scalar::<i64>()?, 3);
        assert_eq!(recv(world, 0, 7, device)?.to_vec1::<u8>()?, [1, 2]);
        Ok(())
    });
}
