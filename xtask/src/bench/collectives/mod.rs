//! Our collectives beside the peers', in rounds in which every contender runs once.

mod plot;
mod report;

use std::collections::BTreeMap;
use std::error::Error;
use std::path::{Path, PathBuf};

use super::cases::{CASES, Case, Transport};
use super::hosts::{Hosts, least_bytes};
use super::peers::{self, Contender, Peer};
use super::{cores, distctl, target};

/// Time our collectives beside Open MPI, MPICH, Intel MPI and Gloo.
///
/// Every MPI in a directory on PATH takes part, and Gloo if `python3` has PyTorch. The cases
/// hosts2, hosts4, shaped2 and shaped4 run between network namespaces, which needs root.
#[derive(clap::Args)]
pub(super) struct Args {
    /// Which comparisons of collectives to make
    #[arg(long, value_delimiter = ',', value_parser = CASES.map(|case| case.name))]
    #[arg(default_values = CASES.map(|case| case.name))]
    cases: Vec<String>,
    /// Use this many ranks in every case; on two hosts, the next even number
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
    #[arg(long, value_delimiter = ',', default_value = "openmpi,mpich,intelmpi,gloo")]
    peers: Vec<String>,
    /// Where to draw all-reduce's time against size [default: performance.svg in the target folder]
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
    /// A distctl to use, instead of building one
    #[arg(long)]
    distctl: Option<PathBuf>,
    /// Another release's distctl, to compare with in place of the peers
    #[arg(long, value_name = "DISTCTL", conflicts_with = "peers")]
    baseline: Option<PathBuf>,
}

/// Every contender makes two calls to warm up, five that are timed and one that is checked.
const LEAST_CALLS: u64 = 8;

/// An operation and a size.
type Cell = (String, u64);

/// A contender's microseconds in each round.
struct Entry {
    contender: Contender,
    times: BTreeMap<Cell, Vec<f64>>,
}

struct Comparison<'a> {
    case: Case<'a>,
    /// The usual way, and then the case's variants.
    ours: Vec<Entry>,
    theirs: Vec<Entry>,
    /// The nanoseconds that a cache line took between cores, before each round.
    probes: Vec<f64>,
}

pub(super) fn run(options: &Args) -> Result<(), Box<dyn Error>> {
    let (target, distctl) = (target()?, distctl(options.distctl.clone())?);
    let wanted = if options.baseline.is_some() { &[][..] } else { &options.peers };
    let peers = peers::find("mpi_collectives.c", wanted)?;
    let names: Vec<_> = peers.iter().map(|peer| peer.name.as_str()).collect();
    let cores = std::thread::available_parallelism()?.get();
    println!("{cores} cores; peers: {names:?}");

    let mut comparisons = Vec::new();
    for case in CASES.into_iter().filter(|case| options.cases.iter().any(|it| it == case.name)) {
        let mut ranks = options.ranks.map_or(case.ranks, usize::from);
        let mut hosts = None;
        if let Transport::Hosts { is_shaped } = case.transport {
            ranks = ranks.next_multiple_of(2);
            match Hosts::new(is_shaped) {
                Ok(made) => hosts = Some(made),
                Err(error) => {
                    println!("\nleft out: {}, which needs root and iproute2: {error}", case.name);
                    continue;
                }
            }
        }
        let case = Case { ranks, sizes: options.sizes.as_deref().unwrap_or(case.sizes), ..case };
        let comparison = compare(case, hosts.as_ref(), &distctl, &peers, cores, options)?;
        report::print(&comparison);
        comparisons.push(comparison);
    }
    let file = options.plot.clone().unwrap_or_else(|| target.join("performance.svg"));
    plot::draw(&comparisons, &file)
}

fn compare<'a>(
    case: Case<'a>,
    hosts: Option<&Hosts>,
    distctl: &Path,
    peers: &[Peer],
    cores: usize,
    options: &Args,
) -> Result<Comparison<'a>, Box<dyn Error>> {
    let enter = |contender| Entry { contender, times: BTreeMap::new() };
    let mut ours: Vec<_> =
        peers::ours("dist", distctl, &case, hosts).into_iter().map(enter).collect();
    let baseline = options
        .baseline
        .iter()
        .filter_map(|it| peers::ours("baseline", it, &case, hosts).into_iter().next());
    let theirs = peers.iter().flat_map(|peer| peer.contenders(&case, cores, hosts));
    let mut theirs: Vec<_> = theirs.chain(baseline).map(enter).collect();
    let mut probes = Vec::new();
    for round in 0..options.repeats {
        probes.extend(cores::cache_line_nanos());
        cores::kept_busy(case.busy, || {
            ours.iter_mut().try_for_each(|entry| entry.measure(&case, hosts, &options.seconds))?;
            theirs.retain_mut(|entry| {
                round >= entry.contender.most_rounds
                    || (entry.measure(&case, hosts, &options.seconds))
                        .inspect_err(|error| println!("left out: {error}"))
                        .is_ok()
            });
            Ok::<_, Box<dyn Error>>(())
        })?;
    }
    Ok(Comparison { case, ours, theirs, probes })
}

impl Entry {
    fn measure(
        &mut self,
        case: &Case<'_>,
        hosts: Option<&Hosts>,
        seconds: &str,
    ) -> Result<(), Box<dyn Error>> {
        #[derive(serde::Deserialize)]
        struct Line {
            op: String,
            bytes: u64,
            median_us: f64,
        }

        let mut flags = vec!["--sizes", case.sizes, "--seconds", seconds];
        flags.extend(case.rewrite.then_some("--rewrite"));
        let carried = || hosts.map(Hosts::bytes_carried).transpose();
        let (before, lines) = (carried()?, self.contender.run::<Line>(&flags)?);
        if let (Some(before), Some(after)) = (before, carried()?) {
            // The namespaces share memory and files, so a contender could go round the link.
            let least = lines.iter().map(|line| least_bytes(&line.op, line.bytes, case.ranks));
            let (name, crossed) = (&self.contender.name, after - before);
            if crossed < LEAST_CALLS * least.sum::<u64>() {
                return Err(format!("{name} sent only {crossed} bytes over the link").into());
            }
        }
        for Line { op, bytes, median_us } in lines {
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
