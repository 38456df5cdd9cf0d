//! Every collective, over dtypes, reduce ops, sizes and ways to call it.

use dist_core::{DType, ReduceOp, Result};

use super::case::{Case, Form};
use super::runner::{Mode, Runner, wrong};
use super::staged::Staged;

/// Long enough for a vector loop and its tail, and for every pattern of values.
const SHORT: usize = 67;
const FLOATS: [DType; 4] = [DType::F32, DType::F64, DType::F16, DType::BF16];

/// Counts of up to `most`, a quarter of them zero.
fn counts(runner: &Runner<'_>, most: usize) -> Vec<usize> {
    (0..runner.size()).map(|_| runner.below(4).min(1) * runner.below(most + 1)).collect()
}

/// One case of each form that reduces, on buffers of about `total` elements.
pub(super) fn reducing(runner: &Runner<'_>, dtype: DType, op: ReduceOp, total: usize) -> Vec<Case> {
    let part = total.div_ceil(runner.size());
    let forms = [
        (Form::AllReduce(op), total),
        (Form::AllReduceInto(op), total),
        (Form::Reduce { op, root: runner.below(runner.size()) }, total),
        (Form::ReduceScatter(op), part),
        (Form::ReduceScatterInPlace(op), part),
        (Form::ReduceScatterUneven { op, counts: counts(runner, 2 * part) }, 0),
    ];
    forms.into_iter().map(|(form, count)| runner.case(form, dtype, count)).collect()
}

/// One case of each form that only moves elements, on buffers of about `total` elements.
pub(super) fn moving(runner: &Runner<'_>, dtype: DType, total: usize) -> Vec<Case> {
    let size = runner.size();
    let (part, rows) = (total.div_ceil(size), 2 + runner.below(3));
    let matrix = (0..size).map(|_| counts(runner, 2 * part)).collect();
    let forms = [
        (Form::Broadcast { root: runner.below(size) }, total),
        (Form::AllGather, part),
        (Form::AllGatherInPlace, part),
        (Form::AllGatherUneven { counts: counts(runner, 2 * part) }, 0),
        (Form::AllGatherInner { rows }, part.div_ceil(rows)),
        (Form::Gather { root: runner.below(size) }, part),
        (Form::Scatter { root: runner.below(size) }, part),
        (Form::AllToAll, part),
        (Form::AllToAllUneven { counts: matrix }, 0),
    ];
    forms.into_iter().map(|(form, count)| runner.case(form, dtype, count)).collect()
}

pub(super) fn every_form(runner: &Runner<'_>, dtype: DType, total: usize) -> Vec<Case> {
    [reducing(runner, dtype, ReduceOp::Sum, total), moving(runner, dtype, total)].concat()
}

fn check_each(runner: &Runner<'_>, cases: Vec<Case>) -> Result<()> {
    cases.iter().try_for_each(|case| runner.check(case))
}

pub(super) fn movements(runner: &Runner<'_>) -> Result<()> {
    DType::ALL.iter().try_for_each(|&dtype| check_each(runner, moving(runner, dtype, SHORT)))
}

pub(super) fn reductions(runner: &Runner<'_>) -> Result<()> {
    for &dtype in DType::ALL {
        for &op in ReduceOp::ALL.iter().filter(|&&op| dtype.supports(op)) {
            check_each(runner, reducing(runner, dtype, op, SHORT))?;
        }
    }
    Ok(())
}

/// Backends choose their algorithm by size, and each must round and average as the others do.
pub(super) fn sizes(runner: &Runner<'_>) -> Result<()> {
    let (size, largest) = (runner.size(), runner.suite.largest);
    for total in [0, 1, size - 1, size + 1, 256, largest / 4, largest] {
        check_each(runner, every_form(runner, DType::F32, total))?;
    }
    for total in
        std::iter::successors(Some(2), |total| Some(total * 2)).take_while(|&it| it < largest)
    {
        runner.check(&runner.case(Form::AllReduce(ReduceOp::Sum), DType::F32, total))?;
    }
    let large = [
        (DType::F16, ReduceOp::Sum),
        (DType::BF16, ReduceOp::Avg),
        (DType::F64, ReduceOp::Product),
        (DType::F32, ReduceOp::Min),
        (DType::I8, ReduceOp::Avg),
        (DType::I16, ReduceOp::Avg),
        (DType::I64, ReduceOp::Avg),
        (DType::U64, ReduceOp::Xor),
    ];
    large
        .into_iter()
        .try_for_each(|(dtype, op)| check_each(runner, reducing(runner, dtype, op, largest)))
}

pub(super) fn uneven_counts(runner: &Runner<'_>) -> Result<()> {
    let (size, largest) = (runner.size(), runner.suite.largest);
    let cycle = |pattern: &[usize], from| {
        pattern.iter().copied().cycle().skip(from).take(size).collect::<Vec<_>>()
    };
    let mut only_last = vec![0; size];
    only_last[size - 1] = largest;
    for pattern in [&[3, 0, 1][..], &[0], &[1, largest / size], &only_last] {
        let forms = [
            Form::AllGatherUneven { counts: cycle(pattern, 0) },
            Form::ReduceScatterUneven { op: ReduceOp::Sum, counts: cycle(pattern, 0) },
            Form::AllToAllUneven {
                counts: (0..size).map(|from| cycle(pattern, 2 * from)).collect(),
            },
        ];
        check_each(runner, forms.map(|form| runner.case(form, DType::F32, 0)).into())?;
    }
    Ok(())
}

/// A reduction in order of arrival would round differently when another rank is late.
pub(super) fn repeatability(runner: &Runner<'_>) -> Result<()> {
    for (dtype, total) in FLOATS.into_iter().zip([SHORT, runner.suite.largest].into_iter().cycle())
    {
        for case in reducing(runner, dtype, ReduceOp::Sum, total) {
            let run_with_late = |late| {
                let mut staged = runner.stage(&case)?;
                if runner.rank() == late {
                    std::thread::sleep(std::time::Duration::from_millis(1));
                }
                runner.group.run(staged.call())?;
                runner.verify(&staged)
            };
            if run_with_late(0)? != run_with_late(runner.size() - 1)? {
                return Err(wrong(format!("{case}: the bits differ from one run to the next")));
            }
        }
    }
    Ok(())
}

pub(super) fn batches_and_background(runner: &Runner<'_>) -> Result<()> {
    let largest = runner.suite.largest;
    for mode in &Mode::ALL[1..] {
        let total = runner.pick(&[SHORT, largest / 4]);
        runner.check_all(*mode, &every_form(runner, runner.pick(&FLOATS), total))?;
    }
    // A backend may fuse all-reduces, though their dtypes, ops and lengths differ.
    let mixed = [
        (DType::F32, ReduceOp::Sum, 5),
        (DType::F32, ReduceOp::Sum, 0),
        (DType::F32, ReduceOp::Sum, largest),
        (DType::F32, ReduceOp::Max, 3),
        (DType::U8, ReduceOp::Max, 1),
        (DType::F64, ReduceOp::Avg, SHORT),
    ];
    let mixed = mixed.map(|(dtype, op, count)| runner.case(Form::AllReduce(op), dtype, count));
    runner.check_all(Mode::Batch, &mixed)?;
    runner.check_all(Mode::Batch, &[])?;

    // A blocking call takes its turn after one that was started earlier.
    let earlier = runner.group.start(runner.stage(&mixed[2])?, |staged| staged.call())?;
    runner.check(&runner.case(Form::AllGather, DType::I32, 3))?;
    runner.verify(&earlier.wait()?).map(drop)
}

/// Small buffers are reduced as one, and large ones where they lie.
pub(super) fn many_buffers(runner: &Runner<'_>) -> Result<()> {
    let largest = runner.suite.largest;
    for (dtype, op) in [(DType::F32, ReduceOp::Sum), (DType::I64, ReduceOp::Max)] {
        let stage = |&count| runner.stage(&runner.case(Form::AllReduce(op), dtype, count));
        let counts = [3, largest, 0, SHORT, 1, largest / 2, 3];
        let mut all = counts.iter().map(stage).collect::<Result<Vec<_>>>()?;
        runner.group.all_reduce_many(all.iter_mut().map(Staged::output), op)?;
        all.iter().try_for_each(|staged| runner.verify(staged).map(drop))?;
    }
    Ok(())
}
