//! Development tasks, run as `cargo xtask`.

mod bench;
mod bench_startup;
mod chaos;
mod gpu_check;
mod rpc_bench;
mod store_scaling;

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
    BenchStartup(bench_startup::Args),
    GpuCheck(gpu_check::Args),
    RpcBench(rpc_bench::Args),
    Chaos(chaos::Args),
    StoreScaling(store_scaling::Args),
}

fn dispatch(command: Command) -> Outcome {
    match command {
        Command::Bench(args) => bench::run(args),
        Command::BenchStartup(args) => bench_startup::run(args),
        Command::GpuCheck(args) => gpu_check::run(args),
        Command::RpcBench(args) => rpc_bench::run(args),
        Command::Chaos(args) => chaos::run(args),
        Command::StoreScaling(args) => store_scaling::run(args),
    }
}

fn main() -> ExitCode {
    dispatch(Cli::parse().command).unwrap_or_else(|error| {
        eprintln!("xtask: {error}");
        ExitCode::FAILURE
    })
}
