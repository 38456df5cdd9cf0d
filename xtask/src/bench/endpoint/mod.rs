//! `cargo xtask bench endpoint`: what started calls and many groups cost, beside MPI.

mod rank;

use std::collections::BTreeMap;
use std::error::Error;
use std::path::PathBuf;
use std::process::ExitCode;

use super::cases::{Case, Transport, all_reduce};
use super::peers::{self, Contender};
use super::{distctl, median, ratio};
use crate::Outcome;

/// Time started calls and subgroups on 2 ranks beside every MPI on PATH, and count the threads and
/// descriptors of 150 groups on 4 ranks.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  cargo xtask bench endpoint --peers openmpi5,mpich5")]
pub(crate) struct Args {
    /// How often each contender runs, in turns
    #[arg(long, default_value_t = 7, value_parser = clap::value_parser!(u16).range(1..))]
    repeats: u16,
    /// Only the peers whose names begin like these
    #[arg(long, value_delimiter = ',', default_value = "openmpi,mpich")]
    peers: Vec<String>,
    /// A distctl to use, instead of building one
    #[arg(long)]
    distctl: Option<PathBuf>,
    /// Set for the ranks
    #[arg(long, hide = true)]
    part: Option<rank::Part>,
}

#[derive(serde::Serialize, serde::Deserialize)]
struct Figure {
    name: String,
    value: f64,
}

/// By name, one for each round.
type Figures = BTreeMap<String, Vec<f64>>;

fn measure(contender: &Contender, figures: &mut Figures) -> Result<(), Box<dyn Error>> {
    for Figure { name, value } in contender.run(&[])? {
        figures.entry(name).or_default().push(value);
    }
    Ok(())
}

pub(crate) fn run(args: Args) -> Outcome {
    if let Some(part) = args.part {
        return Ok(rank::run(part).map(|()| ExitCode::SUCCESS)?);
    }
    let (distctl, program) = (distctl(args.distctl)?, std::env::current_exe()?);
    let ours = |flags, part| {
        let launcher = Contender::new("dist", &distctl, flags);
        launcher.with_path(&program).with("bench endpoint --part").with(part)
    };
    let case = Case { ops: "started", ..all_reduce("", Transport::Shm, 2) };
    let cores = std::thread::available_parallelism()?;
    let peers = peers::find("mpi_started.c", &args.peers)?;
    let rivals = peers.iter().flat_map(|peer| peer.contenders(&case, cores.get(), None));
    let all = [ours("run -n 2 --pin --raw-output", "times")].into_iter().chain(rivals);
    let mut all = Vec::from_iter(all.map(|contender| (contender, Figures::new())));
    for _ in 0..args.repeats {
        all.iter_mut().try_for_each(|(contender, figures)| measure(contender, figures))?;
    }

    let times = &all[0].1;
    println!("{:<34}ours (us)   best (us)   ratio  best rival", "2 ranks, shared memory");
    for name in ["started_all_reduce", "started_exchange", "subgroup"] {
        print!("  {name:<29}{:>12.3}", median(&times[name]));
        let rivals = all[1..].iter().map(|(rival, figures)| {
            (ratio(&times[name], &figures[name]), median(&figures[name]), &rival.name)
        });
        match rivals.min_by(|a, b| a.0.total_cmp(&b.0)) {
            Some((ratio, best, rival)) => println!("{best:>12.3}{ratio:>8.2}  {rival}"),
            None => println!(),
        }
    }
    println!("{:<34}     (us)   over (us)   ratio", "ours against ours");
    let loads =
        ["unexpected", "tags", "groups"].map(|name| rank::LOADS.map(|it| format!("{name}_{it}")));
    for [less, more] in [["one_buffer", "many_buffers"].map(String::from)].into_iter().chain(loads)
    {
        let (name, less, more) = (format!("{more}/{less}"), &times[&less], &times[&more]);
        let ratio = ratio(less, more);
        println!("  {name:<33}{:>8.1}{:>12.1}{ratio:>8.2}", median(more), median(less));
    }

    println!("comparing a call on a device that takes no time (us)");
    for (name, times) in times.iter().filter(|(name, _)| name.starts_with("device_")) {
        println!("  {name:<33}{:>8.2}", median(times));
    }

    let mut counts = Figures::new();
    measure(&ours("run -n 4 --raw-output", "resources"), &mut counts)?;
    println!("rank 0 of 4, with a receive pending from each peer in each group");
    counts.iter().for_each(|(name, count)| println!("  {name:<33}{:>8}", count[0]));
    Ok(ExitCode::SUCCESS)
}
