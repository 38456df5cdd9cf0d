use crate::rig::{assert_says, ranks, set};
use crate::suite::{promised, run};

fn conforms(size: usize, deterministic: bool, staging_bytes: Option<usize>) {
    let ranks = ranks(size).options(|_, options| {
        options.deterministic = deterministic;
        staging_bytes.into_iter().for_each(|bytes| set(options, "nccl.staging_bytes", bytes));
    });
    let suite = promised(deterministic).seed(size as u64).largest(1000).random_rounds(1);
    for summary in ranks.run(move |group| run(&suite, group)) {
        assert!(summary.calls > 300, "{summary:?}");
    }
}

#[test]
fn one_rank_conforms() {
    conforms(1, false, None);
}

#[test]
fn two_ranks_conform() {
    conforms(2, false, None);
}

#[test]
fn five_ranks_conform() {
    conforms(5, false, None);
}

#[test]
fn deterministic_ranks_conform() {
    conforms(3, true, None);
}

#[test]
fn deterministic_ranks_conform_with_little_staging() {
    conforms(3, true, Some(500));
}

#[test]
fn checked_calls_conform() {
    let ranks = ranks(3).options(|_, options| options.check_device_calls = true);
    ranks.run(|group| run(&promised(false).largest(100).random_rounds(1), group));
}

/// Otherwise the deterministic tests could pass on NCCL's arithmetic.
#[test]
fn the_stand_ins_own_arithmetic_breaks_the_stricter_promises() {
    let strict = promised(true).largest(100);
    let error = ranks(3).try_run(move |group| run(&strict, group)).unwrap_err();
    assert_says(&error, &["but must be"]);
}
