//! Real shared libraries, in Rust and in C, through the real loader.
#![allow(unsafe_code)]

mod bad_files;
mod in_c;
mod in_rust;
mod search;

use std::path::{Path, PathBuf};
use std::process::Command;

use dist_core::Result;
use dist_plugin::Plugin;

fn load(path: &Path) -> Result<Plugin> {
    // SAFETY: the tests build these libraries themselves.
    unsafe { Plugin::load(path) }
}

/// Builds `source` as the library `name` in `directory`. `None` means that there is no compiler.
fn compile(directory: &Path, name: &str, source: &str, flags: &[&str]) -> Option<PathBuf> {
    let (file, library) = (directory.join("source.c"), directory.join(name));
    std::fs::write(&file, source).unwrap();
    let include = concat!("-I", env!("CARGO_MANIFEST_DIR"), "/include");
    let mut cc = Command::new("cc");
    cc.args(["-shared", "-fPIC", include]).arg(file).arg("-o").arg(&library).args(flags);
    let output = cc.output().ok()?;
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Some(library)
}

/// The Rust fixture, which a plain `cargo test` builds as an example.
fn unruly_file() -> PathBuf {
    let examples = std::env::current_exe().unwrap().parent().unwrap().with_file_name("examples");
    let file = dist_plugin::SearchPath::new(examples.to_str().unwrap()).find("unruly");
    file.expect("run `cargo build -p dist-plugin --examples` first")
}

#[track_caller]
fn assert_says(error: &dist_core::Error, phrases: &[&str]) {
    for phrase in phrases {
        assert!(error.to_string().contains(phrase), "no {phrase:?} in: {error}");
    }
}
