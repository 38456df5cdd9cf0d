//! `distctl bench`: times collectives and checks their results.

mod case;
mod pattern;

use std::process::ExitCode;
use std::time::Duration;

use case::{Case, Operation};
use clap::ValueEnum;
use dist_core::{DType, Device, ReduceOp};
use dist_launch::Launch;
use indicatif::{ProgressBar, ProgressStyle};

use crate::{Outcome, print};

const EXAMPLE: &str = "Examples:
  distctl bench -n 2
  distctl bench -n 4 --ops all_reduce --sizes 8,1M --dtype bf16
  mpirun -n 4 distctl bench --json";

/// Time collectives on host memory, and check their results.
///
/// A batch is a barrier and then enough calls to fill 5 ms. Its value is the slowest rank's time
/// a call, and the median batch is printed. A size is that of the largest buffer on one rank.
#[derive(clap::Args)]
#[command(after_help = EXAMPLE)]
pub(crate) struct Args {
    /// Start this many ranks; without it, be one rank of whatever launched this process
    #[arg(short = 'n', value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    ranks: Option<u16>,
    /// The operations [default: all but reduce]
    #[arg(long, value_delimiter = ',', ignore_case = true)]
    ops: Vec<Operation>,
    /// Sizes in bytes, or such as 64K and 4MiB
    #[arg(long, value_delimiter = ',', value_parser = parse_size)]
    #[arg(default_value = "8,1K,16K,256K,4M,64M")]
    sizes: Vec<usize>,
    /// How long to measure each operation at each size
    #[arg(long, default_value = "0.2", value_parser = dist_env::parse_duration)]
    seconds: Duration,
    /// f32, f64, f16, bf16, i8, u8, i32, u32, i64 or u64
    #[arg(long, default_value = "f32")]
    dtype: DType,
    /// sum, product, min, max, avg, and, or, xor
    #[arg(long, default_value = "sum")]
    reduce: ReduceOp,
    /// The backend [default: the setting, or cpu]
    #[arg(long)]
    backend: Option<String>,
    /// The CPU backend's transport [default: the setting, or auto]
    #[arg(long, value_parser = ["auto", "shm", "tcp"], ignore_case = true)]
    transport: Option<String>,
    /// Use buffers that already live in shared memory
    #[arg(long)]
    shared_buffers: bool,
    /// Zero the input before every timed call, as a program that computes it would write it
    #[arg(long)]
    rewrite: bool,
    /// Print a line of JSON for each operation and size
    #[arg(long)]
    json: bool,
    /// Set for the ranks that -n starts
    #[arg(long, hide = true)]
    started: bool,
}

#[derive(serde::Serialize)]
struct Line {
    op: Operation,
    bytes: usize,
    ranks: usize,
    median_us: f64,
}

fn parse_size(text: &str) -> Result<usize, Box<dyn std::error::Error + Send + Sync>> {
    match dist_env::parse_size(text)?.try_into()? {
        0 => Err("a size is at least 1 byte".into()),
        bytes => Ok(bytes),
    }
}

pub(crate) fn run(args: Args) -> Outcome {
    if !args.dtype.supports(args.reduce) {
        let message = format!("{} cannot be reduced by {}\n", args.dtype, args.reduce);
        clap::Error::raw(clap::error::ErrorKind::ArgumentConflict, message).exit();
    }
    match args.ranks {
        Some(ranks) if !args.started => start_ranks(ranks.into()),
        _ => measure(&args),
    }
}

fn start_ranks(ranks: usize) -> Outcome {
    let mut launch = Launch::new(ranks);
    launch.forward_signals = true;
    // Rank 0 draws the progress bar, and so needs the terminal itself.
    launch.output.raw = true;
    // With more ranks than cores, the scheduler balances them better than a fixed plan.
    let fits = std::thread::available_parallelism().is_ok_and(|cores| ranks <= cores.get());
    let placements = dist_affinity::plan_here(&vec![None; if fits { ranks } else { 0 }]);
    let program = crate::Again::find()?;
    let outcome = launch.run(|rank| {
        let mut command = program.command();
        command.args(crate::arguments()).arg("--started");
        placements.get(rank).inspect(|placement| placement.apply_to_command(&mut command));
        command
    })?;
    match outcome.exit_code() {
        code @ (0 | print::READER_LEFT) => Ok(code.into()),
        _ => Err(outcome.to_string().into()),
    }
}

fn measure(args: &Args) -> Outcome {
    let mut init = dist_runtime::Init::new();
    for (key, value) in [("backend", &args.backend), ("transport", &args.transport)] {
        init = value.iter().fold(init, |init, value| init.set(key, value));
    }
    let world = init.connect()?;
    if world.device() != Device::Host {
        return Err("bench times host memory only, so it would not measure this backend".into());
    }
    let mut cases = Vec::new();
    for &op in if args.ops.is_empty() { Operation::value_variants() } else { &args.ops } {
        match op {
            Operation::Barrier => cases.push((op, 0)),
            Operation::Reduce if args.ops.is_empty() => {}
            Operation::PingPong if world.size() == 1 && args.ops.is_empty() => {}
            Operation::PingPong if world.size() == 1 => {
                return Err("ping_pong needs two ranks; add -n 2".into());
            }
            _ => cases.extend(args.sizes.iter().map(|&size| (op, size))),
        }
    }
    let is_printer = world.rank() == 0;
    let progress =
        if is_printer { ProgressBar::new(cases.len() as u64) } else { ProgressBar::hidden() };
    progress.set_style(ProgressStyle::with_template("{bar:30} {pos}/{len} {msg}")?);
    // If rank 0 cannot print, it alone reports that, and the others just end.
    let show = |line: String| -> Result<bool, Box<dyn std::error::Error>> {
        let printed = is_printer.then(|| progress.suspend(|| print::result(line + "\n")));
        let mut goes_on = [u8::from(matches!(printed, Some(Ok(()))))];
        world.broadcast(&mut goes_on, 0)?;
        printed.transpose()?;
        Ok(goes_on == [1])
    };
    let title = format!("# {} ranks, {}, {}", world.size(), args.dtype, args.reduce);
    let heads = row(["op", "bytes", "time (us)", "algbw (GB/s)", "busbw (GB/s)"].map(String::from));
    if !args.json && !show(format!("{title}\n{heads}"))? {
        return Ok(ExitCode::SUCCESS);
    }
    for (op, size) in cases {
        let name = op.to_possible_value().map(|it| it.get_name().to_owned()).unwrap_or_default();
        progress.set_message(format!("{name}, {size} bytes"));
        let mut case = Case::new(&world, args, op, size)?;
        let (seconds, bytes, ranks) = (case.measure()?, case.bytes(), world.size());
        let (median_us, speed) = ((seconds * 1e9).round() / 1e3, bytes as f64 / seconds / 1e9);
        let line = if args.json {
            serde_json::to_string(&Line { op, bytes, ranks, median_us })?
        } else {
            let bus_speed = speed * op.bus_factor(ranks);
            row([
                name,
                bytes.to_string(),
                format!("{median_us:.3}"),
                format!("{speed:.2}"),
                format!("{bus_speed:.2}"),
            ])
        };
        if !show(line)? {
            break;
        }
        progress.inc(1);
    }
    progress.finish_and_clear();
    Ok(ExitCode::SUCCESS)
}

fn row([op, bytes, time, speed, bus_speed]: [String; 5]) -> String {
    format!("{op:<15}{bytes:>11}{time:>14}{speed:>14}{bus_speed:>14}")
}
