//! The file store on a real file system.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use dist_core::{ErrorKind, Store};
use dist_store::FileStore;
use dist_test::Ranks;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tempfile::TempDir;

use crate::{LONG, SHORT, eventually, kill};

fn place() -> (TempDir, PathBuf) {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("store");
    (directory, path)
}

#[test]
fn the_file_stays_small_and_private_however_often_keys_change() {
    let (directory, path) = place();
    fs::write(&path, "").unwrap();
    let [writer, reader] = [(); 2].map(|()| FileStore::join(&path, LONG).unwrap());
    writer.set("kept", b"from the start").unwrap();
    for round in 0..=255 {
        writer.set("churn", &[round; 10_000]).unwrap();
        if round % 20 == 0 {
            assert_eq!(reader.get("churn", LONG).unwrap(), [round; 10_000]);
        }
        for entry in fs::read_dir(&directory).unwrap() {
            let metadata = entry.unwrap().metadata().unwrap();
            assert!(metadata.len() < 100_000);
            assert_eq!(metadata.permissions().mode() & 0o777, 0o600);
        }
    }
    assert_eq!(reader.get("kept", LONG).unwrap(), b"from the start");
    drop(writer);
    assert!(path.exists());
    drop(reader);
    assert_eq!(fs::read_dir(&directory).unwrap().count(), 0);
}

#[test]
fn a_write_cut_short_at_any_byte_never_happened() {
    let (_directory, path) = place();
    let store = FileStore::open(&path, LONG).unwrap();
    store.set("k", b"old").unwrap();
    let whole = fs::read(&path).unwrap().len();
    store.set("k", &[b'S'; 40]).unwrap();
    let bytes = fs::read(&path).unwrap();
    for length in whole..bytes.len() {
        fs::write(&path, &bytes[..length]).unwrap();
        FileStore::open(&path, LONG).unwrap().add("n", 1).unwrap();
        let reader = FileStore::open(&path, LONG).unwrap();
        assert_eq!(reader.try_get("k").unwrap().unwrap(), b"old");
        assert_eq!(reader.try_get("n").unwrap().unwrap(), b"1");
    }
}

#[test]
fn killed_writers_leave_whole_values_and_a_new_run_starts_empty() {
    let (_directory, path) = place();
    (1..6).fold(Ranks::new(6), Ranks::expendable).env("STORE_FILE", &path).run(|world| {
        let (path, turns) = (std::env::var("STORE_FILE")?, world.job().store());
        let joined = (world.rank() > 0).then(|| FileStore::join(&path, LONG)).transpose()?;
        let pids = world.all_gather_value(&std::process::id())?;
        turns.set(&format!("ready {}", world.rank()), b"")?;
        if let Some(store) = joined {
            turns.get(&format!("turn {}", world.rank()), LONG)?;
            for _ in 0..10_000 {
                store.set("k", &[store.add("n", 1)? as u8; 100_000])?;
            }
            return Ok(());
        }
        // A kill would fail the all-gather of a writer that is still in it.
        (1..6).try_for_each(|writer| turns.get(&format!("ready {writer}"), LONG).map(drop))?;
        // It does not join, so no user is left to clean up after the writers.
        let store = FileStore::open(&path, LONG)?;
        for (writer, &pid) in pids.iter().enumerate().skip(1) {
            let before = store.add("n", 0)?;
            turns.set(&format!("turn {writer}"), b"")?;
            eventually(|| store.add("n", 0).unwrap() > before + 3);
            kill(pid);
            let value = store.get("k", LONG)?;
            assert!(value == [value[0]; 100_000]);
        }
        Ok(())
    });
    assert!(FileStore::open(&path, LONG).unwrap().try_get("n").unwrap().is_some());
    assert_eq!(FileStore::join(&path, LONG).unwrap().try_get("n").unwrap(), None);
}

/// Users have files like this one, so it must never be made anew.
const VERSION_1: &[u8] = include_bytes!("data/version-1.store");

#[test]
fn a_file_of_version_1_is_read_and_continued_in_its_format() {
    let (_directory, path) = place();
    fs::write(&path, VERSION_1).unwrap();
    let store = FileStore::open(&path, LONG).unwrap();
    for (key, value) in [
        ("changed", Some(&b"new"[..])),
        ("empty", Some(b"")),
        ("größe", Some(b"\0\xff\n")),
        ("deleted", None),
        ("torn", None),
    ] {
        assert_eq!(store.try_get(key).unwrap().as_deref(), value, "{key}");
    }
    assert_eq!(store.add("count", 1).unwrap(), -40);
    assert!(store.delete("empty").unwrap());
    let whole = VERSION_1.strip_suffix(b"S\x04\0\0\0\x06\0\0\0tornabc").unwrap();
    let added = b"S\x05\0\0\0\x03\0\0\0count-40D\x05\0\0\0\0\0\0\0empty";
    assert_eq!(fs::read(&path).unwrap(), [whole, added].concat());

    fs::write(&path, [b"dist-store\x02", &VERSION_1[11..]].concat()).unwrap();
    let error = store.set("k", b"").unwrap_err();
    assert!(error.message().contains("version 2"), "{error}");
}

#[test]
fn a_file_that_is_no_store_of_ours_is_refused_and_left_alone() {
    let (directory, path) = place();
    let future = [&b"dist-store\x02\x00"[..], &[0; 40]].concat();
    for (contents, reason) in [(&b"my notes"[..], "not a dist store"), (&future, "version 2")] {
        fs::write(&path, contents).unwrap();
        let error = FileStore::join(&path, LONG).unwrap_err();
        assert!(error.message().contains(reason), "{error}");
        assert_eq!(fs::read(&path).unwrap(), contents);
        assert_eq!(fs::read_dir(&directory).unwrap().count(), 1);
    }
    let error = FileStore::join(directory.path().join("absent/store"), LONG).unwrap_err();
    assert!(error.message().contains("absent/store"), "{error}");
}

#[test]
fn a_file_that_is_removed_replaced_or_kept_locked_is_an_error() {
    let (_directory, path) = place();
    let store = FileStore::open(&path, SHORT).unwrap();
    let lock = fs::File::open(&path).unwrap();
    lock.lock().unwrap();
    assert!(store.set("k", b"").unwrap_err().message().contains("keeps it locked"));
    fs::remove_file(&path).unwrap();
    assert_eq!(store.get("k", LONG).unwrap_err().kind(), ErrorKind::Io);
    let _other_run = FileStore::open(&path, LONG).unwrap();
    assert_eq!(store.get("k", LONG).unwrap_err().kind(), ErrorKind::PeerLost);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn a_corrupted_file_is_refused_or_works(damage in vec((0..100_usize, any::<u8>()), 1..4)) {
        let (_directory, path) = place();
        let store = FileStore::open(&path, LONG).unwrap();
        for key in ["a", "b", "c", "a"] {
            store.set(key, b"value").unwrap();
        }
        let mut bytes = fs::read(&path).unwrap();
        damage.into_iter().for_each(|(at, byte)| bytes[at] = byte);
        fs::write(&path, &bytes).unwrap();
        match FileStore::open(&path, LONG).and_then(|store| store.set("new", b"kept")) {
            Ok(()) => prop_assert_eq!(FileStore::open(&path, LONG)?.get("new", SHORT)?, b"kept"),
            Err(_) => prop_assert_eq!(fs::read(&path).unwrap(), bytes),
        }
    }
}
