//! `distctl`: arguments and printing. The work is done in the libraries.

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// A command's exit status, or the error to print before exiting with 1.
type Outcome = Result<ExitCode, Box<dyn std::error::Error>>;

/// Launch, benchmark and inspect distributed jobs.
#[derive(Parser)]
#[command(name = "distctl", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {}

fn dispatch(command: Command) -> Outcome {
    match command {}
}

fn main() -> ExitCode {
    dispatch(Cli::parse().command).unwrap_or_else(|error| {
        eprintln!("distctl: {error}");
        ExitCode::FAILURE
    })
}
