//! `cargo xtask bench`: our speed beside the installed peers'.

mod collectives;
pub(crate) mod rpc;
pub(crate) mod startup;
pub(crate) mod store;

use std::process::{Command, ExitCode};

use crate::Outcome;

const PARTS: [&str; 4] = ["collectives", "startup", "store", "rpc"];
const EXAMPLE: &str = "Examples:
  cargo xtask bench
  cargo xtask bench --parts collectives --cases shm2,tcp2 --sizes 8,1024 --peers openmpi5";

/// Time our collectives beside Open MPI, MPICH and Gloo; then start-up, the store and RPC.
///
/// Every MPI in a directory on PATH takes part, and Gloo if `python3` has PyTorch.
#[derive(clap::Args)]
#[command(after_help = EXAMPLE)]
pub(crate) struct Args {
    /// What to measure. All but the collectives run the task bench-PART, at its defaults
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
        } else if !task.status()?.success() {
            status = ExitCode::FAILURE;
        }
    }
    Ok(status)
}

/// `samples` is not empty.
fn median(samples: &[f64]) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    (sorted[(sorted.len() - 1) / 2] + sorted[sorted.len() / 2]) / 2.0
}
