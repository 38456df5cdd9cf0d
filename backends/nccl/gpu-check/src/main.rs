//! Checks the NCCL backend on a GPU host that has neither Rust nor a network.
//!
//! `cargo xtask gpu-check` builds it. Each check has its own processes and a hard timeout.

mod checks;
mod machine;
mod mismatch;
mod overhead;
mod ranks;
#[path = "../../tests/nccl/scenarios.rs"]
mod scenarios;
mod streams;
#[path = "../../tests/nccl/suite.rs"]
mod suite;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::{Parser, ValueEnum};
use dist_core::{Backend, GroupOptions};
use dist_nccl::NcclBackend;
use dist_nccl::cudarc::driver::CudaContext;

use crate::checks::Check;

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

/// Checks dist's NCCL backend on this host's GPUs.
#[derive(Parser)]
#[command(after_help = "Example:\n  ./gpu-check --only conformance,graph --ranks 4")]
struct Cli {
    /// Run only these checks
    #[arg(long, value_delimiter = ',')]
    only: Vec<Check>,
    /// How many processes to start [default: one a GPU, from 2 to 8]
    #[arg(long, value_parser = clap::value_parser!(u8).range(2..=64))]
    ranks: Option<u8>,
    /// Seconds after which a check's processes are killed
    #[arg(long, default_value_t = 240, value_parser = clap::value_parser!(u64).range(1..))]
    timeout: u64,
    /// The path of libnccl.so.2 [default: the loader's, or else that of python3's wheel]
    #[arg(long, env = "DIST_NCCL_LIBRARY")]
    library: Option<String>,
    /// Be this rank of the one check
    #[arg(long, hide = true, requires_all = ["only", "ranks", "store"])]
    rank: Option<usize>,
    #[arg(long, hide = true)]
    store: Option<PathBuf>,
}

impl Cli {
    fn options(&self) -> GroupOptions {
        let mut options = GroupOptions::default();
        options.params.extend(self.library.clone().map(|path| ("nccl.library".into(), path)));
        // Sooner than the hard timeout, so that a hang is explained.
        options.timeout = Duration::from_secs(self.timeout) / 2;
        options
    }
}

fn run_checks(cli: &Cli) -> Outcome {
    println!("{}", NcclBackend::new().probe(&cli.options())?);
    let gpus = CudaContext::device_count()? as usize;
    println!("cuda:0 is {}", dist_nccl::cudarc::driver::result::device::get_name(0)?);
    let size = cli.ranks.map_or(gpus.clamp(2, 8), usize::from);
    if size > gpus {
        println!("{size} ranks share the GPUs and talk over loopback: this shows correctness only");
    }
    let checks = if cli.only.is_empty() { Check::value_variants() } else { &cli.only };
    let mut failed = 0;
    for &check in checks {
        let started = Instant::now();
        let outcome = ranks::run(cli, check, check.ranks(size), gpus);
        let (name, seconds) = (check.name(), started.elapsed().as_secs_f64());
        match &outcome {
            Ok(()) => println!("ok      {name} ({seconds:.1} s)"),
            Err(why) => println!("FAILED  {name} ({seconds:.1} s): {why}"),
        }
        failed += usize::from(outcome.is_err());
    }
    println!("{} passed, {failed} failed", checks.len() - failed);
    if failed == 0 { Ok(()) } else { Err("some checks failed".into()) }
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    let (who, outcome) = match cli.rank {
        Some(rank) => (format!("rank {rank}"), ranks::be(&cli, rank)),
        None => ("gpu-check".to_owned(), run_checks(&cli)),
    };
    outcome.map_or_else(
        |error| {
            // One write, so that the ranks do not tear each other's lines.
            let line = format!("{who}: {error}\n");
            eprint!("{line}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
