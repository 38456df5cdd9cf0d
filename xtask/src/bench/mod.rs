//! `cargo xtask bench`: our collectives beside the installed peers', interleaved and repeated.

mod peers;
mod probe;

use std::collections::BTreeMap;
use std::error::Error;
use std::fmt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};

use peers::Contender;

use crate::Outcome;

const PARTS: [&str; 4] = ["collectives", "bench-startup", "store-scaling", "rpc-bench"];
const EXAMPLE: &str = "Examples:
  cargo xtask bench
  cargo xtask bench --parts collectives --setups shm:2,tcp:2 --ops barrier --peers openmpi5";

/// Time our collectives beside Open MPI, MPICH and Gloo; then start-up, the store and RPC.
///
/// Every MPI in a directory on PATH takes part, and Gloo if `python3` has PyTorch.
#[derive(clap::Args)]
#[command(after_help = EXAMPLE)]
pub(crate) struct Args {
    /// What to measure. All but the collectives run the task of that name, at its defaults
    #[arg(long, value_delimiter = ',', value_parser = PARTS, default_values = PARTS)]
    parts: Vec<String>,
    /// Transports and rank counts
    #[arg(long, value_delimiter = ',', default_value = "shm:2,shm:4,shm:8,tcp:2", value_parser = Setup::parse)]
    setups: Vec<Setup>,
    /// Operations, as `distctl bench` names them
    #[arg(long, value_delimiter = ',', default_value = "all_reduce")]
    ops: Vec<String>,
    /// Sizes in bytes
    #[arg(long, default_value = "8,1024,16384,262144,4194304,67108864")]
    sizes: String,
    /// How often each contender runs; a cell shows its median
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    repeats: u32,
    /// How long each run measures each size
    #[arg(long, default_value = "0.1")]
    seconds: String,
    /// Only the peers whose names begin like these
    #[arg(long, value_delimiter = ',', default_value = "openmpi,mpich,gloo")]
    peers: Vec<String>,
    /// Further flags for `distctl bench`, such as --shared-buffers; each makes a table of its own
    #[arg(long, allow_hyphen_values = true, value_name = "FLAGS")]
    also: Vec<String>,
    /// A distctl to use, instead of building one
    #[arg(long)]
    distctl: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Transport {
    Shm,
    Tcp,
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Shm { "shm" } else { "tcp" })
    }
}

#[derive(Clone, Copy)]
struct Setup {
    transport: Transport,
    ranks: usize,
}

impl Setup {
    fn parse(text: &str) -> Result<Self, &'static str> {
        let (transport, ranks) = match text.split_once(':') {
            Some(("shm", ranks)) => (Transport::Shm, ranks),
            Some(("tcp", ranks)) => (Transport::Tcp, ranks),
            _ => return Err("write shm:RANKS or tcp:RANKS"),
        };
        let ranks = ranks.parse().ok().filter(|&ranks| ranks >= 2).ok_or("give 2 ranks or more")?;
        Ok(Self { transport, ranks })
    }
}

#[derive(serde::Deserialize)]
struct Line {
    bytes: u64,
    median_us: f64,
}

/// A contender's microseconds in each run, by size.
type Samples = BTreeMap<u64, Vec<f64>>;

pub(crate) fn run(args: Args) -> Outcome {
    let mut status = ExitCode::SUCCESS;
    for part in &args.parts {
        println!("\n== {part}");
        let mut task = Command::new(env!("CARGO"));
        if part == "collectives" {
            compare_collectives(&args)?;
        } else if !task
            .args(["run", "--quiet", "--release", "-p", "xtask", part])
            .status()?
            .success()
        {
            status = ExitCode::FAILURE;
        }
    }
    Ok(status)
}

fn compare_collectives(args: &Args) -> Result<(), Box<dyn Error>> {
    let xtask = Path::new(env!("CARGO_MANIFEST_DIR"));
    let target =
        std::env::current_exe()?.ancestors().nth(2).ok_or("no target directory")?.to_owned();
    let distctl = args.distctl.clone().unwrap_or_else(|| target.join("release/distctl"));
    let mut build = Command::new(env!("CARGO"));
    if args.distctl.is_none()
        && !build.args(["build", "--release", "-p", "dist-cli"]).status()?.success()
    {
        return Err("distctl did not build".into());
    }
    let peers = peers::find(&xtask.join("peers"), &target.join("peers"), &args.peers)?;
    let cores = std::thread::available_parallelism()?.get();
    let names: Vec<_> = peers.iter().map(|peer| peer.name.as_str()).collect();
    println!(
        "{cores} cores; peers: {}",
        if names.is_empty() { "none".into() } else { names.join(", ") }
    );

    for (&setup, op) in
        args.setups.iter().flat_map(|setup| args.ops.iter().map(move |op| (setup, op)))
    {
        let flags = [""].into_iter().chain(args.also.iter().map(String::as_str));
        let ours = flags.map(|flags| peers::ours(&distctl, setup, flags));
        let theirs = peers.iter().flat_map(|peer| peer.contenders(setup, op, cores));
        let mut field: Vec<_> =
            ours.chain(theirs).map(|contender| (contender, Samples::new())).collect();
        let (our_count, mut probes) = (1 + args.also.len(), Vec::new());
        for _ in 0..args.repeats {
            probes.extend(probe::cache_line_nanos().map(|nanos| format!("{nanos:.0}")));
            for (index, (contender, samples)) in field.iter_mut().enumerate() {
                match measure(contender, op, args, samples) {
                    Err(error) if index < our_count => return Err(error),
                    Err(error) => eprintln!("left out: {error}"),
                    Ok(()) => {}
                }
            }
        }
        let (ours, theirs) = field.split_at(our_count);
        for (contender, samples) in ours {
            let Setup { transport, ranks } = setup;
            let (name, probes) = (&contender.name, probes.join(", "));
            println!(
                "\n{name}: {op}, {transport}, {ranks} ranks (a cache line crossed cores in {probes} ns)"
            );
            print_table(samples, theirs);
        }
    }
    Ok(())
}

fn measure(
    contender: &Contender,
    op: &str,
    args: &Args,
    samples: &mut Samples,
) -> Result<(), Box<dyn Error>> {
    let mut command = contender.command();
    command.args(["--ops", op, "--sizes", &args.sizes, "--seconds", &args.seconds]);
    let output = command.stdin(Stdio::null()).output()?;
    if !output.status.success() {
        let said = String::from_utf8_lossy(&output.stderr);
        return Err(
            format!("{} failed ({}): {:.300}", contender.name, output.status, said.trim()).into()
        );
    }
    for line in String::from_utf8_lossy(&output.stdout).lines().filter(|line| line.starts_with('{'))
    {
        let Line { bytes, median_us } = serde_json::from_str(line)?;
        samples.entry(bytes).or_default().push(median_us);
    }
    Ok(())
}

pub(crate) fn median(samples: &[f64]) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    (sorted[(sorted.len() - 1) / 2] + sorted[sorted.len() / 2]) / 2.0
}

fn fastest(samples: &[f64]) -> f64 {
    samples.iter().copied().fold(f64::INFINITY, f64::min)
}

/// A virtual machine's cores move, so the ratio of the fastest runs is a check on that of the medians.
fn print_table(ours: &Samples, theirs: &[(Contender, Samples)]) {
    println!("     bytes   ours (us)   best (us)   ratio  of fastest runs  best peer");
    for (bytes, samples) in ours {
        let best = |summary: fn(&[f64]) -> f64| {
            let times = theirs
                .iter()
                .filter_map(|(peer, all)| Some((summary(all.get(bytes)?), &peer.name)));
            times.min_by(|a, b| a.0.total_cmp(&b.0))
        };
        let time = median(samples);
        print!("{bytes:>10}{time:>12.3}");
        if let Some(((best, name), (quickest, _))) = best(median).zip(best(fastest)) {
            print!("{best:>12.3}{:>8.2}{:>17.2}  {name}", best / time, quickest / fastest(samples));
        }
        println!();
    }
}
