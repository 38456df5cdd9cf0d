use std::time::Duration;

use dist_core::{Backend, Device, Error, ErrorKind, GroupOptions};
use dist_nccl::NcclBackend;

use crate::rig::{Gpu, assert_says, claim_version, each_rank, equip, set};

/// Checks that all three ranks get such an error when `spoil` changes rank 1.
#[track_caller]
fn all_fail(spoil: impl Fn(&mut GroupOptions) + Sync, kind: ErrorKind, parts: &[&str]) {
    let prepare = |rank, options: &mut GroupOptions| {
        options.deterministic = true;
        if rank == 1 {
            spoil(options);
        }
    };
    for error in each_rank(3, prepare, Result::unwrap_err) {
        assert_eq!((error.kind(), error.peer()), (kind, Some(1)), "{error}");
        assert_says(&error, parts);
    }
}

#[test]
fn a_missing_library_on_one_rank_is_told_to_all() {
    let parts = ["rank 1", "/nowhere/libnccl.so.2", "pip install", "DIST_NCCL_LIBRARY"];
    let spoil = |options: &mut _| set(options, "nccl.library", "/nowhere/libnccl.so.2");
    all_fail(spoil, ErrorKind::Unavailable, &parts);
}

#[test]
fn an_old_library_is_refused() {
    let parts = ["is NCCL 2.26.6, but 2.27.0 or later is needed"];
    all_fail(|_| claim_version(22606), ErrorKind::Unavailable, &parts);
}

#[test]
fn ranks_must_have_one_version() {
    all_fail(|_| claim_version(22705), ErrorKind::Mismatch, &["NCCL 2.27.5", "NCCL 2.28.9"]);
}

#[test]
fn ranks_must_have_one_staging_size() {
    let spoil = |options: &mut _| set(options, "nccl.staging_bytes", 4096);
    all_fail(spoil, ErrorKind::Mismatch, &["rank 1: NCCL 2.28.9, nccl.staging_bytes 4096"]);
}

#[test]
fn a_staging_size_must_be_usable() {
    for (value, part) in [("47", "from 48 bytes"), ("lots", "\"lots\""), ("99999999999", "64 GiB")]
    {
        let spoil = |options: &mut _| set(options, "nccl.staging_bytes", value);
        all_fail(spoil, ErrorKind::Config, &["nccl.staging_bytes", part]);
    }
}

#[test]
fn a_full_gpu_names_the_setting_to_lower() {
    let spoil = |options: &mut GroupOptions| Gpu::of(options).inject("out of memory");
    all_fail(spoil, ErrorKind::Backend, &["16777216 bytes", "nccl.staging_bytes", "out of memory"]);
}

#[test]
fn a_rank_needs_a_gpu_that_exists() {
    let parts = ["no cuda:5000", "1024 GPUs", "CUDA_VISIBLE_DEVICES"];
    all_fail(|options| options.device = Device::Cuda(5000), ErrorKind::Unavailable, &parts);
    all_fail(|options| options.device = Device::Host, ErrorKind::Config, &["needs a CUDA device"]);
}

#[test]
fn two_ranks_on_one_gpu_are_both_named() {
    let mut shared = GroupOptions::default();
    equip(&mut shared);
    let prepare = |rank, options: &mut GroupOptions| {
        if rank != 1 {
            options.device = shared.device;
        }
    };
    for error in each_rank(3, prepare, Result::unwrap_err) {
        assert_says(&error, &["rank 0 (localhost", "rank 2 (localhost", "the same GPU"]);
        assert_eq!(Gpu::of(&shared).calls("ncclCommInitRankConfig"), 0);
    }
}

#[test]
fn connecting_has_a_deadline() {
    let prepare = |rank, options: &mut GroupOptions| match rank {
        0 => options.timeout = Duration::from_secs(4),
        _ => Gpu::of(options).inject("connecting hangs"),
    };
    for error in each_rank(2, prepare, Result::unwrap_err) {
        assert_says(&error, &["did not connect within 4s, waiting for rank 1"]);
    }
}

fn probe(library: impl ToString) -> Result<String, Error> {
    let mut options = GroupOptions::default();
    equip(&mut options);
    set(&mut options, "nccl.library", library);
    NcclBackend::new().probe(&options)
}

#[test]
fn the_setting_may_name_the_librarys_directory() {
    let folder = tempfile::tempdir().unwrap();
    let link = folder.path().join("libnccl.so.2");
    std::os::unix::fs::symlink(dist_nccl_stand_in::path(), &link).unwrap();
    let expected = format!("NCCL 2.28.9 ({}), a driver for CUDA 13.0, GPUs: 1024", link.display());
    assert_eq!(probe(folder.path().display()).unwrap(), expected);
}

#[test]
fn a_file_that_is_not_nccl_is_refused() {
    assert_says(&probe("libm.so.6").unwrap_err(), &["libm.so.6 is not NCCL"]);
    assert_says(&probe(concat!(env!("CARGO_MANIFEST_DIR"), "/Cargo.toml")).unwrap_err(), &["ELF"]);
}
