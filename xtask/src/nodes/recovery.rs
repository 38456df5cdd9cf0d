//! `cargo xtask bench recovery`: how soon a job trains again after it has lost a host.

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};

use super::job::Job;
use super::network::address;
use super::{Result, built};
use crate::Outcome;
use crate::bench::median;

const TARGET_SECONDS: f64 = 0.5;
const RESTARTS: &str =
    "--nnodes 1:2 --nproc-per-node 2 --max-restarts 3 --rdzv-backend c10d --rdzv-id bench";
/// The shortest that torchrun takes, in whole seconds.
const TUNED: &str =
    "--rdzv-conf last_call_timeout=1,keep_alive_interval=1,keep_alive_max_attempt=2";

/// Time the step after one of two hosts is killed: going on, and restarting as torchrun does.
///
/// Hosts are network namespaces, which needs root. Exits with 1 if going on takes over half a second.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  cargo xtask bench recovery")]
pub(crate) struct Args {
    /// How often each way runs, in turns
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..))]
    repeats: u16,
    /// A directory with distctl and the example, instead of building them
    #[arg(long, value_name = "DIR")]
    built: Option<PathBuf>,
}

pub(crate) fn run(args: Args) -> Outcome {
    let built = built(args.built, false)?;
    let mut ways = vec![
        ("going on", "distctl run --nnodes 2 -n 2 --max-failures 2".to_owned(), ""),
        ("distctl run restarts, tuned", format!("distctl run {RESTARTS} {TUNED}"), "exit"),
    ];
    if Command::new("torchrun").arg("--help").output().is_ok() {
        ways.push((
            "torchrun restarts, tuned",
            format!("torchrun --no-python {RESTARTS} {TUNED}"),
            "exit",
        ));
        ways.push(("torchrun restarts", format!("torchrun --no-python {RESTARTS}"), "exit"));
    } else {
        eprintln!("torchrun is not on PATH");
    }
    let mut times = vec![Vec::new(); ways.len()];
    for _ in 0..args.repeats {
        for ((_, launcher, mode), times) in ways.iter().zip(&mut times) {
            times.push(seconds(&built, launcher, mode)?);
        }
    }
    println!("from the kill to the next finished step, in s: median (least to most)");
    for ((name, ..), times) in ways.iter().zip(&mut times) {
        times.sort_by(f64::total_cmp);
        let (least, most) = (times[0], times[times.len() - 1]);
        println!("  {name:<30}{:>8.3} ({least:.3} to {most:.3})", median(times));
    }
    Ok(if median(&times[0]) < TARGET_SECONDS { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn seconds(built: &Path, launcher: &str, mode: &str) -> Result<f64> {
    let mut job = Job::new(built, 2)?;
    let launcher = format!("{launcher} --rdzv-endpoint {}:29400", address(0));
    let mut time = || {
        (0..2).try_for_each(|host| job.launch(host, &launcher, &format!("1000000 10 {mode}")))?;
        job.await_group(4)?;
        std::thread::sleep(Duration::from_millis(500));
        let killed = Instant::now();
        job.network.kill(1);
        Ok((job.await_group(2)? - killed).as_secs_f64())
    };
    time().map_err(|error: Box<dyn std::error::Error>| {
        format!("{launcher}: {error}\n{}", job.log()).into()
    })
}
