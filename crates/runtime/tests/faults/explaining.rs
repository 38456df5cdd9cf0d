//! Flight records, and what they say together.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::{Duration, Instant};

use dist_runtime::ReduceOp::{Max, Sum};
use dist_runtime::flight::{FlightRecord, diagnose};
use dist_runtime::{ErrorKind, World, init};
use dist_test::TestResult;

use crate::process::{die, hang};
use crate::{LAYOUTS, Layout, PROMPT, SHORT, Scratch, await_ranks, reach, sum};

fn records_in(directory: &Path) -> Vec<std::path::PathBuf> {
    let paths = fs::read_dir(directory).into_iter().flatten().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.extension().is_some_and(|extension| extension == "json")).collect()
}

/// Runs `body` on four ranks, and checks the diagnosis of the `count` records that they leave.
#[track_caller]
fn diagnosis(
    layouts: &[Layout],
    count: usize,
    words: &[&str],
    body: impl Fn(&World) -> TestResult,
) {
    let scratch = Scratch::new();
    let directory = |layout: &Layout| scratch.path.join(format!("{layout:?}/records"));
    for layout in layouts {
        let ranks = scratch.share_with(layout.ranks(4)).expendable(2);
        ranks.env("DIST_FLIGHT_DIR", directory(layout)).run_bare(|_| {
            body(&init()?)?;
            // The harness ends the expendable rank as soon as the others are done.
            let started = Instant::now();
            while records_in(&directory(layout)).len() < count && started.elapsed() < PROMPT {
                std::thread::sleep(Duration::from_millis(5));
            }
            Ok(())
        });
    }
    for directory in layouts.iter().map(directory) {
        let paths = records_in(&directory);
        assert_eq!(paths.len(), count, "{paths:?}");
        for path in paths.iter().chain([&directory]).filter(|_| count > 0) {
            assert_eq!(path.metadata().unwrap().permissions().mode() & 0o077, 0, "{path:?}");
        }
        let records: Vec<_> = paths.iter().map(|path| FlightRecord::read(path).unwrap()).collect();
        let text = diagnose(&records);
        assert!(words.iter().all(|word| text.contains(word)), "{words:?} are not in:\n{text}");
    }
}

#[test]
fn records_show_the_call_and_the_line_at_which_ranks_diverged() {
    let words = [
        "group attn.tp (ranks 0-3)",
        "at collective #71, the ranks made different calls",
        "rank 2: all_reduce #71 (f32, max, count 8) at crates/runtime/tests/faults/explaining.rs",
        "ranks 0-1, 3: all_reduce #71 (f32, sum, count 8) at ",
    ];
    diagnosis(&LAYOUTS, 4, &words, |world| {
        let group = world.subgroup("attn.tp", &[0, 1, 2, 3])?;
        (0..70).try_for_each(|_| sum(&group, 1))?;
        world.barrier()?;
        let op = if world.rank() == 2 { Max } else { Sum };
        group.all_reduce(&mut [0_f32; 8], op).unwrap_err();
        // A later failure rewrites the record, which must still show the first.
        drop(group);
        reach(world.job(), "failed")?;
        await_ranks(world.job(), "failed", 0..4)?;
        world.abort("giving up");
        Ok(())
    });
}

#[test]
fn a_rank_that_hangs_in_its_own_code_leaves_a_record_too() {
    let words = ["not all ranks arrived", "rank 2: never got here; its last call was barrier #1"];
    diagnosis(&[Layout::Mixed], 4, &words, |world| {
        world.barrier()?;
        if world.rank() == 2 {
            hang();
        }
        assert_eq!(sum(&world.with_timeout(SHORT), 1).unwrap_err().kind(), ErrorKind::Timeout);
        Ok(())
    });
}

#[test]
fn a_dead_rank_is_the_one_without_a_record() {
    diagnosis(&[Layout::Tcp], 3, &["no record from rank 2", "died"], |world| {
        reach(world.job(), "formed")?;
        if world.rank() == 2 {
            await_ranks(world.job(), "formed", 0..4).map(|()| die())?;
        }
        sum(world, 1).unwrap_err();
        Ok(())
    });
}

#[test]
fn a_job_that_goes_well_writes_nothing() {
    diagnosis(&[Layout::Shm], 0, &[], |world| Ok(sum(world, 1)?));
}
