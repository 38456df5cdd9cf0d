//! `cargo xtask chaos`: seeded jobs on real processes, each with a fault at a random moment.

mod calls;
mod fork;
mod plan;
mod rank;
mod verdict;

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitCode, Stdio};
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use dist_core::auth::{Credentials, Token};
use dist_store::{ServerOptions, TcpServer};
use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, WaitOptions, kill_process, kill_process_group, waitpgid,
};

pub(crate) use self::plan::Random;
use self::plan::{Fault, Plan};
use crate::Outcome;

/// A run that takes longer has hung.
const HANG: Duration = Duration::from_secs(90);
const PAUSE: Duration = Duration::from_millis(50);

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Run jobs of random calls, sizes, groups and layouts, and kill, pause or confuse one rank of each.
///
/// Calls block, stay in flight across steps and groups, or are dropped, and some ranks fork.
/// A run fails on a hang, a wrong result, an error that blames the wrong rank, or a process,
/// thread, descriptor or shared memory left over. A seed fixes the job and the fault, but not how
/// the processes are scheduled. Linux only.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  cargo xtask chaos --runs 1000")]
pub(crate) struct Args {
    /// How many jobs to run
    #[arg(long, default_value_t = 100)]
    runs: u64,
    /// The first job's seed; the others count up from it
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// How many jobs run at once
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
    jobs: u8,
    /// Print each job's plan and errors, not only those of a job that fails
    #[arg(long)]
    verbose: bool,
    /// Be this rank of the job
    #[arg(long, hide = true)]
    rank: Option<usize>,
}

pub(crate) fn run(args: Args) -> Outcome {
    if let Some(rank) = args.rank {
        return rank::run(&Plan::new(args.seed), rank);
    }
    // Whatever a rank leaves running becomes a child of this process.
    #[cfg(target_os = "linux")]
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    let (started, descriptors) = (Instant::now(), open_descriptors()?);
    let seeds = args.seed..args.seed.saturating_add(args.runs);
    let results = in_parallel(seeds, args.jobs, |seed| run_and_tell(seed, args.verbose));
    if rustix::process::wait(WaitOptions::NOHANG).is_ok() {
        return Err("a process was left over".into());
    }
    if open_descriptors()? != descriptors {
        return Err("the stores left descriptors open".into());
    }
    let mut by_fault = BTreeMap::new();
    results.iter().for_each(|(fault, _)| *by_fault.entry(fault.name()).or_insert(0) += 1);
    println!("in {:.0?}, by fault: {by_fault:?}", started.elapsed());
    let failed = results.iter().filter(|(_, passed)| !passed).count();
    println!("chaos: {} passed, {failed} failed", results.len() - failed);
    Ok(if failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// The results of `run` for all `seeds`, `jobs` at a time, in any order.
pub(crate) fn in_parallel<T: Send>(
    seeds: Range<u64>,
    jobs: u8,
    run: impl Fn(u64) -> T + Sync,
) -> Vec<T> {
    let seeds = Mutex::new(seeds);
    let work = || Vec::from_iter(std::iter::from_fn(|| seeds.lock().ok()?.next()).map(&run));
    thread::scope(|threads| {
        let workers: Vec<_> = (0..jobs).map(|_| threads.spawn(work)).collect();
        workers.into_iter().flat_map(|worker| worker.join().expect("a worker panicked")).collect()
    })
}

fn open_descriptors() -> io::Result<usize> {
    Ok(std::fs::read_dir("/proc/self/fd")?.count())
}

/// Each thread's name, and where in the kernel it sleeps.
fn threads(pid: u32) -> Vec<String> {
    let threads = std::fs::read_dir(format!("/proc/{pid}/task"));
    let describe = |thread: std::fs::DirEntry| {
        let read = |name| std::fs::read_to_string(thread.path().join(name)).unwrap_or_default();
        format!("{} {}", read("comm").trim(), read("wchan"))
    };
    threads.into_iter().flatten().flatten().map(describe).collect()
}

fn run_and_tell(seed: u64, verbose: bool) -> (Fault, bool) {
    let (plan, started) = (Plan::new(seed), Instant::now());
    let (passed, lines) = run_job(seed, &plan).unwrap_or_else(|it| (false, format!("{it}\n")));
    if verbose || !passed {
        let Plan { hosts, fault, victim, moment, delay, steps, fork, settings } = &plan;
        eprint!(
            "seed {seed} {} in {:.2?}: hosts {hosts:?}, {fault:?} on rank {victim}, {delay:?} into \
             step {moment}, {:?}, {fork:?}, {settings:?}\n{lines}",
            if passed { "passed" } else { "FAILED" },
            started.elapsed(),
            steps[*moment],
        );
    }
    for (index, step) in plan.steps.iter().enumerate().filter(|_| verbose) {
        eprintln!("  step {index}: {step:?}");
    }
    (plan.fault, passed)
}

/// A rank's process, which does not outlive this.
struct Rank(Child);

impl Drop for Rank {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

impl Rank {
    fn is_stopped(&self) -> bool {
        let options = WaitIdOptions::STOPPED | WaitIdOptions::NOHANG;
        matches!(
            rustix::process::waitid(WaitId::Pid(Pid::from_child(&self.0)), options),
            Ok(Some(_))
        )
    }

    /// Ends a child that has outlived the process, and says whether there was one.
    fn end_orphan(&self) -> io::Result<bool> {
        let group = Pid::from_child(&self.0);
        let is_running = matches!(waitpgid(group, WaitOptions::NOHANG), Ok(None));
        if is_running {
            kill_process_group(group, Signal::KILL)?;
            waitpgid(group, WaitOptions::empty())?;
        }
        Ok(is_running)
    }

    /// Ends the process, and judges what it has said.
    fn judge(&mut self, plan: &Plan, is_victim: bool) -> Result<(bool, String)> {
        let hang = self.0.try_wait()?.is_none().then(|| threads(self.0.id()));
        self.0.kill()?;
        let status = self.0.wait()?;
        let has_orphan = self.end_orphan()?;
        let wants_orphan =
            is_victim && plan.fork.is_some_and(|it| it.child == plan::Child::Outlives);
        let output = io::read_to_string(self.0.stdout.take().ok_or("no output")?)?;
        let complaints = io::read_to_string(self.0.stderr.take().ok_or("no output")?)?;
        Ok(match serde_json::from_str(&output) {
            _ if !complaints.lines().all(|it| verdict::is_fair_warning(plan, it)) => {
                (false, complaints)
            }
            _ if has_orphan != wants_orphan => (false, format!("left a child: {has_orphan}")),
            _ if is_victim && plan.fault == Fault::Suspend && hang.is_none() => {
                (false, format!("it should be suspended, but ended with {status}"))
            }
            _ if hang.is_some() && !(is_victim && plan.fault == Fault::Suspend) => {
                (false, format!("it hung, in {:?}", hang.unwrap_or_default()))
            }
            _ if is_victim && plan.fault.is_fatal() => (true, "the victim".into()),
            Err(_) => (false, format!("it ended with {status}")),
            Ok(report) => match verdict::judge(plan, &report) {
                Ok(()) => (true, format!("{:?}", report.error)),
                Err(problem) => (false, format!("{problem}: {report:?}")),
            },
        })
    }
}

/// Whether the job passed, and a line on each rank.
fn run_job(seed: u64, plan: &Plan) -> Result<(bool, String)> {
    let token = Token::generate()?;
    let options = ServerOptions::new(Credentials::new("", Some(token.clone())));
    let store = TcpServer::bind("127.0.0.1", 0, &options)?;
    let start = |rank: usize| {
        // Each rank gets its own process group: the kernel hangs up on an orphaned one that has
        // a stopped member, and ours may be orphaned.
        Command::new(std::env::current_exe()?)
            .args(["chaos", "--seed", &seed.to_string(), "--rank", &rank.to_string()])
            .envs([("DIST_LAUNCHER", "none"), ("DIST_STORE_HOST", "external")])
            .envs([("DIST_TOKEN", token.expose()), ("DIST_TRANSPORT", "auto")])
            .env("DIST_INIT_METHOD", format!("tcp://{}", store.local_addr()))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .process_group(0)
            .spawn()
            .map(Rank)
    };
    let mut ranks = (0..plan.size()).map(start).collect::<io::Result<Vec<_>>>()?;
    for output in ranks.iter_mut().filter_map(|rank| rank.0.stdout.as_mut()) {
        output.read_exact(&mut [0])?;
    }
    ranks.iter_mut().for_each(|rank| drop(rank.0.stdin.take()));

    let started = Instant::now();
    let mut running: Vec<_> = (0..plan.size()).collect();
    running.retain(|&rank| rank != plan.victim || plan.fault != Fault::Suspend);
    while !running.is_empty() && started.elapsed() < HANG {
        if plan.fault == Fault::ShortPause && ranks[plan.victim].is_stopped() {
            thread::sleep(PAUSE);
            kill_process(Pid::from_child(&ranks[plan.victim].0), Signal::CONT)?;
        }
        thread::sleep(Duration::from_millis(5));
        running.retain(|&rank| matches!(ranks[rank].0.try_wait(), Ok(None)));
    }
    let (mut passed, mut lines) = (true, String::new());
    for (index, rank) in ranks.iter_mut().enumerate() {
        let (is_right, line) = rank.judge(plan, index == plan.victim)?;
        passed &= is_right;
        lines += &format!("  rank {index}: {}\n", line.trim().replace('\n', "\n    "));
    }
    Ok((passed, lines))
}
