//! `cargo xtask bench`: our speed beside the installed peers'.

mod cases;
mod collectives;
mod cores;
mod endpoint;
mod hosts;
mod peers;
mod rpc;
mod startup;
mod steps;
mod store;

use std::error::Error;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode};

use clap::Subcommand;

use crate::Outcome;
use crate::nodes::recovery;

const EXAMPLE: &str = "Examples:
  cargo xtask bench
  cargo xtask bench collectives --cases shm2,tcp2 --sizes 8,1024 --peers openmpi5";

/// Time one part beside the peers that are installed, or every part at its defaults.
#[derive(clap::Args)]
#[command(after_help = EXAMPLE, disable_help_subcommand = true)]
pub(crate) struct Args {
    #[command(subcommand)]
    part: Option<Part>,
}

#[derive(Subcommand)]
enum Part {
    Collectives(collectives::Args),
    Endpoint(endpoint::Args),
    Startup(startup::Args),
    Store(store::Args),
    Steps(steps::Args),
    Rpc(rpc::Args),
    Recovery(recovery::Args),
    /// Time the Python package, and its PyTorch backend beside Gloo, if `python3` has them.
    Python,
}

pub(crate) fn run(args: Args) -> Outcome {
    // Several parts time code in this program.
    if cfg!(debug_assertions) {
        let mut optimised = Command::new(env!("CARGO"));
        optimised.args(["run", "--quiet", "--release", "-p", "xtask", "--"]);
        return Err(optimised.args(std::env::args_os().skip(1)).exec().into());
    }
    match args.part {
        Some(Part::Collectives(args)) => collectives::run(&args).map(|()| ExitCode::SUCCESS),
        Some(Part::Endpoint(args)) => endpoint::run(args),
        Some(Part::Startup(args)) => startup::run(args),
        Some(Part::Store(args)) => store::run(args),
        Some(Part::Steps(args)) => steps::run(args),
        Some(Part::Rpc(args)) => rpc::run(args),
        Some(Part::Recovery(args)) => recovery::run(args),
        Some(Part::Python) => python(),
        None => every_part(),
    }
}

fn every_part() -> Outcome {
    let mut status = ExitCode::SUCCESS;
    for part in Part::augment_subcommands(clap::Command::default()).get_subcommands() {
        println!("\n== {part}");
        let mut task = Command::new(std::env::current_exe()?);
        if !task.args(["bench", part.get_name()]).status()?.success() {
            status = ExitCode::FAILURE;
        }
    }
    Ok(status)
}

fn python() -> Outcome {
    let has_it = Command::new("python3").args(["-c", "import dist_rs, torch"]).output();
    if !has_it.is_ok_and(|it| it.status.success()) {
        println!("skipped: `pip install ./crates/python[torch] numpy` first");
        return Ok(ExitCode::SUCCESS);
    }
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/peers/python_calls.py");
    Err(Command::new("python3").arg(script).exec().into())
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
