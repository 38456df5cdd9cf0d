//! Ranks that never come, come twice, or disagree on what they are joining.

use std::time::Instant;

use dist_runtime::ErrorKind::{Config, Mismatch, Timeout};
use dist_runtime::{Init, init};

use crate::{LAYOUTS, Layout, PROMPT, SHORT, assert_fails, await_ranks, backstage, reach};

#[test]
fn ranks_that_never_start_are_listed_at_the_deadline() {
    let cases = [(&[2][..], "rank 2 did not"), (&[0], "rank 0 did not"), (&[1, 3], "ranks 1, 3")];
    for (layout, (absent, words)) in LAYOUTS.into_iter().zip(cases) {
        layout.ranks(4).run_bare(|rank| {
            backstage()?;
            if !absent.contains(&rank) {
                let started = Instant::now();
                assert_fails(
                    Init::new().timeout(2 * SHORT).connect(),
                    Timeout,
                    absent[0],
                    &[words],
                );
                assert!((SHORT..PROMPT).contains(&started.elapsed()));
            }
            Ok(())
        });
    }
}

#[test]
fn a_member_that_never_forms_its_subgroup_is_named_by_its_global_rank() {
    Layout::Mixed.ranks(4).run_bare(|rank| {
        let world = init()?;
        world.barrier()?;
        if rank % 2 == 1 {
            let outcome = world.with_timeout(SHORT).subgroup("some", &[3, 2, 1]);
            assert_fails(outcome, Timeout, 2, &["rank 2 did not join", "on group some"]);
        }
        Ok(world.barrier()?)
    });
}

#[test]
fn two_processes_that_claim_one_rank_are_both_named() {
    for (layout, twice) in LAYOUTS.into_iter().zip([2, 0, 1]) {
        layout.ranks(4).run_bare(|process| {
            let job = backstage()?;
            let me = format!("pid {} on {}", std::process::id(), job.host());
            job.store().set(&process.to_string(), me.as_bytes())?;
            let read = |process: usize| job.store().get(&process.to_string(), PROMPT);
            let [first, second] = [read(twice)?, read(3)?].map(|it| String::from_utf8(it).unwrap());
            let started = Instant::now();
            let outcome = Init::new().rank(if process == 3 { twice } else { process }).connect();
            let claim = format!("two processes claim rank {twice}");
            assert_fails(outcome, Mismatch, twice, &[&claim, &first, &second]);
            assert!(started.elapsed() < PROMPT);
            Ok(())
        });
    }
}

#[test]
fn differing_world_sizes_are_both_named() {
    for (layout, theirs) in LAYOUTS.into_iter().zip([3, 5, 400]) {
        layout.ranks(4).env_on(2, "LOCAL_WORLD_SIZE", "3").run_bare(|rank| {
            backstage()?;
            let started = Instant::now();
            let outcome = Init::new().world_size(if rank == 2 { theirs } else { 4 }).connect();
            assert_fails(outcome, Mismatch, 2, &["world size", &format!("has {theirs}"), "has 4"]);
            assert!(started.elapsed() < PROMPT);
            Ok(())
        });
    }
}

#[test]
fn a_setting_that_differs_or_is_wrong_on_one_rank_fails_all_at_once() {
    let cases = [
        ("deterministic", "true", Mismatch, "deterministic true"),
        ("transport", "tcp", Mismatch, "transport: Tcp"),
        ("cpu.chunk_bytes", "1", Config, "cpu.chunk_bytes cannot be 1"),
    ];
    Layout::Shm.ranks(4).run_bare(|rank| {
        let job = backstage()?;
        for (key, value, kind, words) in cases {
            let (init, started) = (Init::new().set("job_id", key), Instant::now());
            let outcome = if rank == 2 { init.set(key, value) } else { init }.connect();
            let culprit = Some(2).filter(|_| kind == Mismatch || rank != 2);
            assert_fails(outcome, kind, culprit, &[words]);
            assert!(started.elapsed() < PROMPT);
            reach(&job, key)?;
            await_ranks(&job, key, 0..4)?;
        }
        Ok(())
    });
}
