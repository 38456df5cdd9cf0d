//! Our collectives beside the peers', in rounds in which every contender runs once.

mod cases;
mod cores;
mod peers;
mod plot;
mod report;

use std::collections::BTreeMap;
use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use cases::{CASES, Case};
use peers::{Contender, Peer};

#[derive(clap::Args)]
pub(super) struct Options {
    /// Which comparisons of collectives to make
    #[arg(long, value_delimiter = ',', value_parser = CASES.map(|case| case.name))]
    #[arg(default_values = CASES.map(|case| case.name))]
    cases: Vec<String>,
    /// Use this many ranks in every case
    #[arg(long, value_parser = clap::value_parser!(u16).range(2..))]
    ranks: Option<u16>,
    /// Use these sizes, in bytes, in every case
    #[arg(long)]
    sizes: Option<String>,
    /// How often each contender runs
    #[arg(long, default_value_t = 7, value_parser = clap::value_parser!(u16).range(1..))]
    repeats: u16,
    /// How long each run measures each size
    #[arg(long, default_value = "0.03")]
    seconds: String,
    /// Only the peers whose names begin like these
    #[arg(long, value_delimiter = ',', default_value = "openmpi,mpich,gloo")]
    peers: Vec<String>,
    /// Where to draw all-reduce's time against size [default: performance.svg in the target folder]
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
    /// A distctl to use, instead of building one
    #[arg(long)]
    distctl: Option<PathBuf>,
}

/// An operation and a size.
type Cell = (String, u64);

/// A contender's microseconds in each round.
struct Entry {
    contender: Contender,
    times: BTreeMap<Cell, Vec<f64>>,
}

struct Comparison<'a> {
    case: Case<'a>,
    /// The plain way, and then the case's variants.
    ours: Vec<Entry>,
    theirs: Vec<Entry>,
    /// The nanoseconds that a cache line took between cores, before each round.
    probes: Vec<f64>,
}

pub(super) fn run(options: &Options) -> Result<(), Box<dyn Error>> {
    let target = std::env::current_exe()?.ancestors().nth(2).ok_or("no target folder")?.to_owned();
    let distctl = options.distctl.clone().unwrap_or_else(|| target.join("release/distctl"));
    let mut build = Command::new(env!("CARGO"));
    build.args(["build", "--release", "-p", "dist-cli"]);
    if options.distctl.is_none() && !build.status()?.success() {
        return Err("distctl did not build".into());
    }
    let sources = Path::new(env!("CARGO_MANIFEST_DIR")).join("peers");
    let peers = peers::find(&sources, &target.join("peers"), &options.peers)?;
    let names: Vec<_> = peers.iter().map(|peer| peer.name.as_str()).collect();
    let cores = std::thread::available_parallelism()?.get();
    println!("{cores} cores; peers: {names:?}");

    let mut comparisons = Vec::new();
    for case in CASES.into_iter().filter(|case| options.cases.iter().any(|it| it == case.name)) {
        let ranks = options.ranks.map_or(case.ranks, usize::from);
        let case = Case { ranks, sizes: options.sizes.as_deref().unwrap_or(case.sizes), ..case };
        let comparison = compare(case, &distctl, &peers, cores, options)?;
        report::print(&comparison);
        comparisons.push(comparison);
    }
    let file = options.plot.clone().unwrap_or_else(|| target.join("performance.svg"));
    plot::draw(&comparisons, &file)
}

fn compare<'a>(
    case: Case<'a>,
    distctl: &Path,
    peers: &[Peer],
    cores: usize,
    options: &Options,
) -> Result<Comparison<'a>, Box<dyn Error>> {
    let enter = |contender| Entry { contender, times: BTreeMap::new() };
    let mut ours: Vec<_> = peers::ours(distctl, &case).map(enter).collect();
    let mut theirs: Vec<_> =
        peers.iter().flat_map(|peer| peer.contenders(&case, cores)).map(enter).collect();
    let mut probes = Vec::new();
    for round in 0..options.repeats {
        probes.extend(cores::cache_line_nanos());
        cores::kept_busy(case.busy, || {
            ours.iter_mut().try_for_each(|entry| entry.measure(&case, &options.seconds))?;
            theirs.retain_mut(|entry| {
                round >= entry.contender.most_rounds
                    || (entry.measure(&case, &options.seconds))
                        .inspect_err(|error| println!("left out: {error}"))
                        .is_ok()
            });
            Ok::<_, Box<dyn Error>>(())
        })?;
    }
    Ok(Comparison { case, ours, theirs, probes })
}

impl Entry {
    fn measure(&mut self, case: &Case<'_>, seconds: &str) -> Result<(), Box<dyn Error>> {
        #[derive(serde::Deserialize)]
        struct Line {
            op: String,
            bytes: u64,
            median_us: f64,
        }

        let mut command = self.contender.command();
        command.args(["--sizes", case.sizes, "--seconds", seconds]);
        let output =
            command.args(case.rewrite.then_some("--rewrite")).stdin(Stdio::null()).output()?;
        if !output.status.success() {
            let (name, said) = (&self.contender.name, String::from_utf8_lossy(&output.stderr));
            return Err(format!("{name} failed ({}): {:.300}", output.status, said.trim()).into());
        }
        let printed = String::from_utf8_lossy(&output.stdout);
        for line in printed.lines().filter(|line| line.starts_with('{')) {
            let Line { op, bytes, median_us } = serde_json::from_str(line)?;
            self.times.entry((op, bytes)).or_default().push(median_us);
        }
        Ok(())
    }
}

/// Such as `16 KiB`.
fn size_label(bytes: u64) -> String {
    match bytes.trailing_zeros() {
        0..10 | 64 => format!("{bytes} B"),
        10..20 => format!("{} KiB", bytes >> 10),
        _ => format!("{} MiB", bytes >> 20),
    }
}
