//! Development tasks, run as `cargo xtask`.

mod bench;
mod chaos;
mod gpu_check;
mod nodes;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// A command's exit status, or the error to print before exiting with 1.
type Outcome = Result<ExitCode, Box<dyn std::error::Error>>;

/// Development tasks.
#[derive(Parser)]
#[command(name = "cargo xtask")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Bench(bench::Args),
    Chaos(chaos::Args),
    ChaosNodes(nodes::chaos::Args),
    GpuCheck(gpu_check::Args),
}

fn dispatch(command: Command) -> Outcome {
    match command {
        Command::Bench(args) => bench::run(args),
        Command::Chaos(args) => chaos::run(args),
        Command::ChaosNodes(args) => nodes::chaos::run(args),
        Command::GpuCheck(args) => gpu_check::run(args),
    }
}

fn main() -> ExitCode {
    dispatch(Cli::parse().command).unwrap_or_else(|error| {
        eprintln!("xtask: {error}");
        ExitCode::FAILURE
    })
}
