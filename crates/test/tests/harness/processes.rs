use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use dist_core::ErrorKind;
use dist_test::{Ranks, isolated};

use crate::{assert_eventually, assert_mentions, has_ended};

fn files_in(directory: &Path) -> Vec<OsString> {
    let mut files = Vec::from_iter(directory.read_dir().unwrap().map(|it| it.unwrap().file_name()));
    files.sort();
    files
}

fn sleep_forever() -> ! {
    loop {
        std::thread::sleep(Duration::from_secs(60));
    }
}

#[test]
fn each_call_runs_its_own_body_once_on_each_rank() {
    let directory = tempfile::tempdir().unwrap();
    for size in [2, 3] {
        let ranks = Ranks::new(size).env("DIR", directory.path()).env_on(1, "ONLY", "yes");
        ranks.run_bare(|rank| {
            assert_eq!(std::env::var("ONLY").is_ok(), rank == 1);
            std::fs::File::create_new(format!("{}/{size}-{rank}", std::env::var("DIR")?))?;
            Ok(())
        });
    }
    assert_eq!(files_in(directory.path()), ["2-0", "2-1", "3-0", "3-1", "3-2"]);
}

#[test]
fn an_isolated_body_changes_nothing_here() {
    let before = std::env::current_dir().unwrap();
    isolated(|| {
        assert!(std::env::var_os("WORLD_SIZE").is_none());
        Ok(std::env::set_current_dir("/")?)
    });
    assert_eq!(std::env::current_dir().unwrap(), before);
}

#[test]
#[should_panic(expected = "two and two")]
fn an_isolated_failure_fails_the_test() {
    isolated(|| Err("two and two".into()));
}

#[test]
fn grandchildren_end_with_the_body() {
    let pids = tempfile::NamedTempFile::new().unwrap();
    Ranks::new(1).env("PIDS", pids.path()).run_bare(|_| {
        let script = r#"sleep 600 & echo $! >> "$PIDS"; setsid sleep 600 & echo $! >> "$PIDS""#;
        assert!(Command::new("sh").args(["-c", script]).status()?.success());
        assert!(!std::fs::read_to_string(std::env::var("PIDS")?)?.lines().any(has_ended));
        Ok(())
    });
    let pids = std::fs::read_to_string(pids.path()).unwrap();
    assert_eq!(pids.lines().count(), 2);
    assert_eventually("both are gone", || pids.lines().all(has_ended));
}

#[test]
fn an_exit_with_status_0_is_no_pass() {
    let outcome = Ranks::new(2).try_run_bare(|rank| match rank {
        1 => std::process::exit(0),
        _ => Ok(()),
    });
    assert_mentions(outcome.unwrap_err().message(), &["rank 1 of 2 ended (exit status: 0)"]);
}

#[test]
fn a_body_that_is_never_reached_is_no_pass() {
    if std::env::var_os("DETOUR").is_none() {
        let error = Ranks::new(1).env("DETOUR", "1").try_run_bare(|_| Ok(())).unwrap_err();
        assert_mentions(error.message(), &["before it reached harness call 1"]);
    }
}

#[test]
fn expendable_ranks_may_exit_or_hang() {
    Ranks::new(3).expendable(1).expendable(2).run_bare(|rank| match rank {
        1 => std::process::exit(9),
        2 => sleep_forever(),
        _ => {
            std::thread::sleep(Duration::from_millis(200));
            Ok(())
        }
    });
}

#[test]
fn an_expendable_rank_can_still_fail_the_test() {
    let outcome = Ranks::new(2).expendable(1).try_run_bare(|rank| match rank {
        1 => Err("a real fault".into()),
        _ => sleep_forever(),
    });
    assert_mentions(outcome.unwrap_err().message(), &["rank 1 of 2", "a real fault"]);
}

#[test]
fn a_lone_body_starts_ranks_which_inherit_its_wrapper() {
    let directory = tempfile::tempdir().unwrap();
    let path = std::env::var_os("DIR").map_or(directory.path().into(), PathBuf::from);
    for outer in ["a", "b"] {
        let wrapper = ["env", &format!("OUTER={outer}")];
        Ranks::new(1).env("DIR", &path).wrapper(wrapper).run_bare(|_| {
            for size in [1, 2] {
                dist_test::ranks(size, |world| {
                    let (outer, rank) = (std::env::var("OUTER")?, world.rank());
                    std::fs::File::create_new(path.join(format!("{outer}{}{rank}", world.size())))?;
                    Ok(())
                });
            }
            Ok(())
        });
    }
    assert_eq!(files_in(&path), ["a10", "a20", "a21", "b10", "b20", "b21"]);
}

#[test]
#[should_panic(expected = "rank 1 of 2 returned an error: \"deep down\"")]
fn a_nested_failure_fails_the_test() {
    isolated(|| {
        Ranks::new(2).run_bare(|rank| if rank == 1 { Err("deep down".into()) } else { Ok(()) });
        Ok(())
    });
}

#[test]
fn a_missing_wrapper_is_named() {
    let outcome = Ranks::new(1).wrapper(["/no/such/wrapper"]).try_run_bare(|_| Ok(()));
    assert_mentions(outcome.unwrap_err().message(), &["cannot start \"/no/such/wrapper\""]);
}

#[test]
fn nesting_in_one_of_several_ranks_is_refused() {
    let outcome = Ranks::new(2).try_run_bare(|_| Ok(Ranks::new(1).try_run_bare(|_| Ok(()))?));
    assert_mentions(outcome.unwrap_err().message(), &["cannot start ranks"]);
}

#[test]
fn impossible_settings_are_refused() {
    let impossible = [
        Ranks::new(0),
        Ranks::new(100_000),
        Ranks::new(2).expendable(2),
        Ranks::new(2).env_on(5, "A", "b"),
        Ranks::new(1).expendable(0),
    ];
    for ranks in impossible {
        assert_eq!(ranks.try_run_bare(|_| Ok(())).unwrap_err().kind(), ErrorKind::InvalidArgument);
    }
}
