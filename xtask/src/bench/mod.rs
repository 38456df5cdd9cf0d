//! `cargo xtask bench`: our speed beside the installed peers'.

mod cases;
mod collectives;
mod cores;
pub(crate) mod endpoint;
mod hosts;
mod peers;
pub(crate) mod rpc;
pub(crate) mod startup;
pub(crate) mod steps;
pub(crate) mod store;

use std::error::Error;
use std::path::PathBuf;
use std::process::{Command, ExitCode};

use crate::Outcome;

const PARTS: [&str; 6] = ["collectives", "endpoint", "startup", "store", "rpc", "python"];
const EXAMPLE: &str = "Examples:
  cargo xtask bench
  cargo xtask bench --parts collectives --cases shm2,tcp2 --sizes 8,1024 --peers openmpi5";

/// Time our collectives beside Open MPI, MPICH, Intel MPI and Gloo; then started calls and
/// groups, start-up, the store, RPC, and the Python package if `python3` has it.
///
/// Every MPI in a directory on PATH takes part, and Gloo if `python3` has PyTorch. The cases
/// hosts2, hosts4, shaped2 and shaped4 run between network namespaces, which needs root.
#[derive(clap::Args)]
#[command(after_help = EXAMPLE)]
pub(crate) struct Args {
    /// What to measure. All but collectives and python run the task bench-PART, at its defaults
    #[arg(long, value_delimiter = ',', value_parser = PARTS, default_values = PARTS)]
    parts: Vec<String>,
    #[command(flatten)]
    collectives: collectives::Options,
}

pub(crate) fn run(args: Args) -> Outcome {
    let mut status = ExitCode::SUCCESS;
    for part in &args.parts {
        println!("\n== {part}");
        let mut task = Command::new(env!("CARGO"));
        task.args(["run", "--quiet", "--release", "-p", "xtask", &format!("bench-{part}")]);
        if part == "collectives" {
            collectives::run(&args.collectives)?;
        } else if part == "python" {
            python()?;
        } else if !task.status()?.success() {
            status = ExitCode::FAILURE;
        }
    }
    Ok(status)
}

fn python() -> Result<(), Box<dyn Error>> {
    let has_it = Command::new("python3").args(["-c", "import dist_rs, torch"]).output();
    if !has_it.is_ok_and(|it| it.status.success()) {
        println!("skipped: `pip install ./crates/python[torch] numpy` first");
        return Ok(());
    }
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/peers/python_calls.py");
    let status = Command::new("python3").arg(script).status()?;
    status.success().then_some(()).ok_or_else(|| format!("{script} ended with {status}").into())
}

fn target() -> Result<PathBuf, Box<dyn Error>> {
    Ok(std::env::current_exe()?.ancestors().nth(2).ok_or("no target folder")?.to_owned())
}

/// Builds one, unless it is `given`.
fn distctl(given: Option<PathBuf>) -> Result<PathBuf, Box<dyn Error>> {
    let mut build = Command::new(env!("CARGO"));
    build.args(["build", "--release", "-p", "dist-cli"]);
    if given.is_none() && !build.status()?.success() {
        return Err("distctl did not build".into());
    }
    Ok(given.unwrap_or(target()?.join("release/distctl")))
}

/// How many times faster `ours` is. A virtual machine's speed drifts, so each round is compared
/// with itself.
fn ratio(ours: &[f64], theirs: &[f64]) -> f64 {
    median(&Vec::from_iter(theirs.iter().zip(ours).map(|(theirs, ours)| theirs / ours)))
}

/// `samples` is not empty.
pub(crate) fn median(samples: &[f64]) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    (sorted[(sorted.len() - 1) / 2] + sorted[sorted.len() / 2]) / 2.0
}

#[cfg(test)]
mod tests {
    use super::ratio;

    #[test]
    fn a_machine_that_slows_down_between_two_runs_spoils_one_round_only() {
        assert_eq!(ratio(&[1.0, 1.0, 3.0], &[2.0, 6.0, 6.0]), 2.0);
    }
}
