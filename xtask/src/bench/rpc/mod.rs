//! `cargo xtask bench rpc`: our RPC beside PyTorch's, interleaved and repeated.

mod echo;
mod large;

use std::collections::BTreeMap;
use std::error::Error;
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};

use super::median;
use crate::Outcome;

const SIZES: [usize; 3] = [0, 1 << 10, 1 << 20];
const WINDOW: usize = 64;

/// Time an echo between two local processes, beside torch.distributed.rpc if `python3` has it.
///
/// Fails if a small call's round trip is over half of PyTorch's, if small pipelined calls are
/// under 20 times as many, or if 1 MiB is slower. Also fails if 3 MiB take over 15 times as long as
/// on a plain socket in a vector, or 1.5 times in `Bytes` or pages.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  cargo xtask bench rpc --repeats 5")]
pub(crate) struct Args {
    /// How often each contender runs; a cell shows its median
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    repeats: u32,
    /// How long each run measures each cell
    #[arg(long, default_value_t = 0.3)]
    seconds: f64,
    /// Be one side of our echo, and print what PyTorch's script would
    #[arg(long, hide = true)]
    side: Option<echo::Side>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
enum Op {
    #[serde(rename = "rpc_sync")]
    RoundTrip,
    #[serde(rename = "rpc_async")]
    Pipelined,
    /// By its place in [`large::WAYS`].
    OneWay(usize),
}

#[derive(serde::Serialize, serde::Deserialize)]
struct Line {
    op: Op,
    bytes: usize,
    /// Microseconds a round trip, or calls a second.
    #[serde(alias = "median_us", alias = "calls_per_s")]
    value: f64,
}

type Samples = BTreeMap<(Op, usize), Vec<f64>>;

pub(crate) fn run(args: Args) -> Outcome {
    let seconds = std::time::Duration::try_from_secs_f64(args.seconds)?;
    if let Some(side) = args.side {
        return echo::run(side, seconds);
    }
    let mut ours = Command::new(std::env::current_exe()?);
    ours.args(["bench", "rpc", "--side", "caller"]);
    let mut field = vec![ours];
    let has_torch = Command::new("python3").args(["-c", "import torch.distributed.rpc"]).output();
    if has_torch.is_ok_and(|output| output.status.success()) {
        field.extend(["auto", "tcp"].map(pytorch));
    } else {
        eprintln!("left out: PyTorch, which python3 does not have");
    }
    for command in &mut field {
        command.arg("--seconds").arg(args.seconds.to_string());
    }
    let mut samples = vec![Samples::new(); field.len()];
    for _ in 0..args.repeats {
        for (command, samples) in field.iter_mut().zip(&mut samples) {
            measure(command, samples)?;
        }
    }
    let one_way = samples[0].split_off(&(Op::OneWay(0), 0));
    let one_way = Vec::from_iter(one_way.values().map(|samples| median(samples)));
    let all_met = print_table(&samples[0], &samples[1..]) & large::print_table(&one_way);
    Ok(if all_met { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// At its best settings: batch scheduling and one thread.
fn pytorch(transport: &str) -> Command {
    let mut command = Command::new("timeout");
    command.args(["300", "chrt", "-b", "0", "python3"]);
    command.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("peers/torch_rpc.py"));
    command.args(["--threads", "1", "--transport", transport, "--window", &WINDOW.to_string()]);
    command.arg("--sizes").arg(SIZES.map(|size| size.to_string()).join(","));
    command
}

fn measure(command: &mut Command, samples: &mut Samples) -> Result<(), Box<dyn Error>> {
    let output = command.stdin(Stdio::null()).output()?;
    if !output.status.success() {
        return Err(
            format!("{command:?} failed: {}", String::from_utf8_lossy(&output.stderr)).into()
        );
    }
    for line in serde_json::Deserializer::from_slice(&output.stdout).into_iter() {
        let Line { op, bytes, value } = line?;
        samples.entry((op, bytes)).or_default().push(value);
    }
    Ok(())
}

/// Says whether every target that could be checked was met.
fn print_table(ours: &Samples, theirs: &[Samples]) -> bool {
    println!(
        "{:<20}{:>9}{:>11}{:>11}{:>8}  target",
        "RPC echo", "bytes", "ours", "PyTorch", "ratio"
    );
    let mut all_met = true;
    for (&(op, bytes), samples) in ours {
        let ours = median(samples);
        let theirs = theirs.iter().filter_map(|all| all.get(&(op, bytes))).map(|it| median(it));
        let (name, best) = match op {
            Op::RoundTrip | Op::OneWay(_) => {
                ("round trip (us)", theirs.reduce(f64::min).map(|it| (it, it / ours)))
            }
            Op::Pipelined => {
                ("pipelined (calls/s)", theirs.reduce(f64::max).map(|it| (it, ours / it)))
            }
        };
        print!("{name:<20}{bytes:>9}{ours:>11.1}");
        let target = match (op, bytes) {
            (Op::RoundTrip, 0) => Some(2.0),
            (Op::Pipelined, 0) => Some(20.0),
            (_, 1_048_576) => Some(1.0),
            _ => None,
        };
        if let Some((best, ratio)) = best {
            print!("{best:>11.1}{ratio:>8.1}");
            if let Some(target) = target {
                all_met &= ratio >= target;
                print!("  {target}, {}", if ratio >= target { "met" } else { "MISSED" });
            }
        }
        println!();
    }
    all_met
}
