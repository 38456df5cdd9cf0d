//! Subgroups and splits.

use dist_core::{DType, Group, ReduceOp, Result};

use super::Promise;
use super::case::Form;
use super::collectives::every_form;
use super::messages::message;
use super::runner::{Mode, Runner, require_eq};
use super::staged::Staged;

/// Checks that `child` consists of these `ranks` of `parent`, in this order.
pub(super) fn require_members(parent: &Group, child: &Group, ranks: &[usize]) -> Result<()> {
    let members: Vec<_> = ranks.iter().map(|&rank| parent.members()[rank]).collect();
    require_eq("the list of members", child.members(), &members)?;
    let place = ranks.iter().position(|&rank| rank == parent.rank());
    require_eq("the rank in the new group", Some(child.rank()), place)?;
    require_eq("the translated global rank", child.rank_of(parent.global_rank()), place)
}

fn exercise(runner: &Runner<'_>) -> Result<()> {
    runner.check_all(Mode::Blocking, &every_form(runner, DType::F32, 300))?;
    match runner.size() {
        1 => Ok(()),
        size => runner.check_all(Mode::Blocking, &[message(runner, size - 1, 0, 5, 300)]),
    }
}

pub(super) fn subgroups_and_splits(runner: &Runner<'_>) -> Result<()> {
    let (group, rank, size) = (runner.group, runner.rank(), runner.size());
    // These overlap, and only their members know of them.
    let lists = [(1..size).rev().collect(), (0..size).step_by(2).collect(), vec![size - 1]];
    for ranks in lists {
        let seed = runner.draw();
        if ranks.contains(&rank) {
            let child = group.subgroup("listed", &ranks)?;
            require_members(group, &child, &ranks)?;
            runner.on(&child, seed, exercise)?;
        }
    }

    let (colour, seed) = (rank % 2, runner.draw());
    let half = group.split("half", colour as u64 * u64::MAX, -(rank as i64))?;
    require_members(
        group,
        &half,
        &(0..size).rev().filter(|it| it % 2 == colour).collect::<Vec<_>>(),
    )?;
    runner.on(&half, seed ^ colour as u64, |runner| {
        exercise(runner)?;
        let pair = half.split("pair", half.rank() as u64 / 2, 0)?;
        let ranks: Vec<_> = (0..half.size()).filter(|it| it / 2 == half.rank() / 2).collect();
        require_members(&half, &pair, &ranks)?;
        runner.on(&pair, runner.draw(), exercise)
    })?;
    side_by_side(runner)
}

/// Two groups of the same ranks run the same call at once, and must keep the data apart.
fn side_by_side(runner: &Runner<'_>) -> Result<()> {
    if !runner.suite.keeps(Promise::IndependentProgress) {
        return Ok(());
    }
    let twin = runner.group.split("twin", 0, 0)?;
    let case = || runner.case(Form::AllReduce(ReduceOp::Sum), DType::F32, runner.suite.largest);
    let mut calls = [(runner.group, case()), (&twin, case())];
    calls.rotate_left(runner.rank() % 2);
    let [(first, first_case), (second, second_case)] = calls;
    let pending = first.start(runner.stage(&first_case)?, Staged::call)?;
    let mut staged = runner.stage(&second_case)?;
    second.run(staged.call())?;
    let mut ended = [pending.wait()?, staged];
    ended.rotate_left(runner.rank() % 2);
    ended.iter().try_for_each(|staged| runner.verify(staged).map(drop))?;
    twin.barrier()
}
