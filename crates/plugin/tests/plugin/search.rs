//! Finding plugins by name.

use std::env::consts::DLL_SUFFIX;

use dist_core::ErrorKind;
use dist_plugin::SearchPath;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use crate::assert_says;

#[test]
fn the_first_directory_with_the_file_wins() {
    let [first, second] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let put = |directory: &tempfile::TempDir, stem: &str| {
        let file = directory.path().join(format!("{stem}{DLL_SUFFIX}"));
        std::fs::write(&file, "").unwrap();
        file
    };
    let (a, b) = (put(&first, "libdist_a_plugin"), put(&second, "libdist_my_b_plugin"));
    put(&second, "libdist_a_plugin");
    put(&second, "libother");
    let list = format!(":{}/ : {}:", first.path().display(), second.path().display());
    let path = SearchPath::new(&list);
    assert_eq!((path.find("a").unwrap(), path.find("my-b").unwrap()), (a.clone(), b.clone()));
    assert_eq!(path.list(), [("a".into(), a), ("my_b".into(), b)].into());
    assert_says(
        &path.find("c").unwrap_err(),
        &["libdist_c_plugin", second.path().to_str().unwrap()],
    );
    assert_eq!(path.find("../a").unwrap_err().kind(), ErrorKind::Config);
}

#[test]
fn a_relative_entry_is_not_searched_and_the_error_says_so() {
    let examples = crate::unruly_file().parent().unwrap().to_owned();
    let up = "../".repeat(std::env::current_dir().unwrap().components().count());
    let relative = format!("{up}{}", examples.display());
    assert!(std::path::Path::new(&relative).is_dir());
    let path = SearchPath::new(&format!("{relative}:/no/such/place"));
    let phrases = ["is not an absolute path", "/no/such/place cannot be read"];
    assert_says(&path.find("unruly").unwrap_err(), &phrases);
    assert!(path.list().is_empty());
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..Config::default() })]

    #[test]
    fn every_entry_is_searched_or_reported(entries in prop::collection::vec("(/absent/)?[.a-z~ é]{0,4}", 0..6)) {
        let problems = SearchPath::new(&entries.join(":")).problems();
        prop_assert_eq!(problems.len(), entries.iter().filter(|it| !it.trim().is_empty()).count());
        let unreadable = problems.iter().filter(|it| it.contains("cannot be read")).count();
        prop_assert_eq!(unreadable, entries.iter().filter(|it| it.starts_with('/')).count());
    }
}
