//! Jobs on several hosts, which are network namespaces, while hosts are lost and added.

pub(crate) mod chaos;
mod job;
mod network;
mod plan;
pub(crate) mod recovery;

use std::path::PathBuf;
use std::process::Command;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const PROGRAM: &str = "elastic_training";

/// The directory that has `distctl` and the program, which are built unless it is `given`.
fn built(given: Option<PathBuf>, with_etcd: bool) -> Result<PathBuf> {
    if let Some(given) = given {
        return Ok(given.canonicalize()?);
    }
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args("build --release -p dist-cli -p dist-examples --bin distctl --bin".split(' '));
    cargo.arg(PROGRAM).args(with_etcd.then_some("--features=dist-cli/etcd"));
    if !cargo.status()?.success() {
        return Err("the build failed".into());
    }
    Ok(std::env::current_exe()?.ancestors().nth(2).ok_or("no target directory")?.join("release"))
}
