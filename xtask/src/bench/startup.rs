//! `cargo xtask bench startup`: how long a job that does nothing takes, beside `mpirun`.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};
use std::time::Instant;

use crate::Outcome;

/// How many times faster than `mpirun` we promise to be.
const TARGET: f64 = 5.0;
/// Open MPI starts fastest with its own shared memory and no search for fabrics.
const TUNING: &str = "--oversubscribe --bind-to none --mca mpi_yield_when_idle 1 --mca pml ob1 \
                      --mca btl self,vader";

/// Time ranks that start, pass a barrier and exit, under `distctl run` and Open MPI's `mpirun`.
///
/// Exits with 1 if ours take more than a fifth of the time.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  cargo xtask bench startup --ranks 8")]
pub(crate) struct Args {
    /// Ranks in each job
    #[arg(long, default_value_t = 8)]
    ranks: usize,
    /// How often each job runs, in turns; the median counts
    #[arg(long, default_value_t = 15, value_parser = clap::value_parser!(u32).range(1..))]
    repeats: u32,
    /// Open MPI's launcher; its compiler is the mpicc beside it
    #[arg(long, default_value = "mpirun")]
    mpirun: PathBuf,
    /// A directory with distctl and the barrier example, instead of building them
    #[arg(long, value_name = "DIR")]
    built: Option<PathBuf>,
}

pub(crate) fn run(args: Args) -> Outcome {
    let target = super::target()?;
    if args.built.is_none() {
        let build = "build --release -p dist-cli -p dist-examples --bin distctl --bin barrier";
        seconds(Command::new(env!("CARGO")).args(build.split(' ')))?;
    }
    let built = args.built.unwrap_or_else(|| target.join("release"));
    let ranks = args.ranks.to_string();
    let mut ours = Command::new(built.join("distctl"));
    ours.args(["run", "-n", &ranks]).arg(built.join("barrier"));

    let mut theirs = Command::new(&args.mpirun);
    theirs.args(["--allow-run-as-root", "-n", &ranks]).args(TUNING.split_whitespace());
    theirs.arg(compile(&args.mpirun, &target.join("mpi_barrier"))?);

    let mut samples = [Vec::new(), Vec::new()];
    for _ in 0..args.repeats {
        for (command, samples) in [&mut ours, &mut theirs].into_iter().zip(&mut samples) {
            samples.push(seconds(command)? * 1e3);
        }
    }
    println!("{ranks} ranks, start to finish, in ms: median (least to most) of {}", args.repeats);
    let mut medians = Vec::new();
    for (name, mut samples) in ["distctl run", "mpirun"].into_iter().zip(samples) {
        samples.sort_by(f64::total_cmp);
        let [least, median, most] = [0, samples.len() / 2, samples.len() - 1].map(|at| samples[at]);
        println!("{name:<12}{median:>8.1} ({least:.1} to {most:.1})");
        medians.push(median);
    }
    let ratio = medians[1] / medians[0];
    println!("{ratio:.1} times faster; the target is {TARGET}");
    Ok(if ratio >= TARGET { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn compile(mpirun: &Path, program: &Path) -> Result<PathBuf, Box<dyn Error>> {
    let name = mpirun.file_name().unwrap_or_default().to_string_lossy();
    let mut mpicc = Command::new(mpirun.with_file_name(name.replace("mpirun", "mpicc")));
    mpicc.env("OMPI_CC", "cc").args(["-O2", "-o"]).arg(program);
    mpicc.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("peers/mpi_barrier.c"));
    if mpirun.is_absolute() {
        mpicc.args(["-Xlinker", "-rpath", "-Xlinker"]).arg(mpirun.with_file_name("../lib"));
    }
    seconds(&mut mpicc).map(|_| program.to_owned())
}

/// Runs a command that must succeed.
fn seconds(command: &mut Command) -> Result<f64, Box<dyn Error>> {
    let began = Instant::now();
    match command.stdin(Stdio::null()).status() {
        Ok(status) if status.success() => Ok(began.elapsed().as_secs_f64()),
        Ok(status) => Err(format!("{command:?} failed: {status}").into()),
        Err(cause) => Err(format!("cannot run {command:?}: {cause}").into()),
    }
}
