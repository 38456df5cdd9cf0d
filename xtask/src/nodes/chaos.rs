//! `cargo xtask chaos-nodes`: seeded training jobs that lose hosts and take new ones in.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};

use rustix::process::{Signal, kill_process};

use super::job::{Job, Line};
use super::network::address;
use super::plan::{Event, Plan, Scenario};
use super::{PROGRAM, Result, built};
use crate::Outcome;
use crate::chaos::in_parallel;

const FINISHED: &str = "finished: ";

/// Train under `distctl run` on hosts that are network namespaces, and kill, cut, part and add hosts.
///
/// A run fails if two groups go on, on a hang or a process left over, if the weights differ from
/// those of one undisturbed process, or if a job that had the ranks to finish does not. It needs root.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  cargo xtask chaos-nodes --runs 500")]
pub(crate) struct Args {
    /// How many jobs to run
    #[arg(long, default_value_t = 20)]
    runs: u64,
    /// The first job's seed; the others count up from it
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// How many jobs run at once
    #[arg(long, default_value_t = 6, value_parser = clap::value_parser!(u8).range(1..))]
    jobs: u8,
    /// Meet through etcd, with a member on each of the first three hosts
    #[arg(long)]
    etcd: bool,
    /// One job with a fixed course, in place of the seeded ones
    #[arg(long, conflicts_with_all = ["runs", "seed", "etcd"])]
    scenario: Option<Scenario>,
    /// Print each job's plan and output, not only those of a job that fails
    #[arg(long)]
    verbose: bool,
    /// A directory with distctl and the example, instead of building them
    #[arg(long, value_name = "DIR")]
    built: Option<PathBuf>,
}

pub(crate) fn run(args: Args) -> Outcome {
    let plan = |seed| args.scenario.map_or_else(|| Plan::new(seed, args.etcd), Plan::of);
    let built = built(args.built.clone(), plan(0).has_etcd)?;
    let alone =
        Command::new(built.join(PROGRAM)).args([&plan(0).steps.to_string(), "0"]).output()?;
    let alone = String::from_utf8(alone.stdout)?;
    let expected = alone.lines().find(|it| it.starts_with(FINISHED)).ok_or("one process fails")?;
    let runs = if args.scenario.is_some() { 1 } else { args.runs };
    let began = Instant::now();
    let results = in_parallel(args.seed..args.seed.saturating_add(runs), args.jobs, |seed| {
        let (plan, began, mut log) = (plan(seed), Instant::now(), String::new());
        let outcome = run_job(&plan, &built, expected, &mut log).map_err(|it| it.to_string());
        if args.verbose || outcome.is_err() {
            let verdict =
                outcome.as_ref().map_or_else(|it| format!("FAILED ({it})"), |_| "passed".into());
            eprint!("seed {seed} {verdict} in {:.2?}: {plan:?}\n{log}", began.elapsed());
        }
        outcome
    });
    let passed = Vec::from_iter(results.iter().flatten());
    let count = |holds: fn(&Course) -> bool| passed.iter().filter(|it| holds(it)).count();
    let [finished, shrank, grew] =
        [count(|it| it.finished), count(|it| it.shrank), count(|it| it.grew)];
    println!("in {:.0?}: {finished} finished, {shrank} shrank, {grew} grew", began.elapsed());
    let failed = results.len() - passed.len();
    println!("chaos-nodes: {} passed, {failed} failed", passed.len());
    Ok(if failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

#[derive(Debug, PartialEq)]
struct Course {
    finished: bool,
    shrank: bool,
    grew: bool,
}

fn run_job(plan: &Plan, built: &Path, expected: &str, log: &mut String) -> Result<Course> {
    let mut job = Job::new(built, plan.ranks.len())?;
    let mut run = || {
        disturb(plan, &mut job)?;
        if !plan.must_finish() {
            // No rank may be left to notice one that is stopped.
            job.resume_after(Duration::from_secs(25));
        }
        let statuses = job.finish()?;
        let course = judge(&job.lines, expected)?;
        // One whose ranks were all lost or left out has nothing to show for a success.
        let has_finished = |host| job.lines.iter().any(|it| it.host == host && it.text == expected);
        let fails = |(host, status): &&(usize, std::process::ExitStatus)| {
            !status.success() && !plan.loses(*host) && has_finished(*host)
        };
        match statuses.iter().find(fails) {
            _ if !plan.must_finish() => Ok(course),
            _ if !course.finished => Err("it did not finish".into()),
            Some((host, status)) => Err(format!("host {host} ended with {status}").into()),
            None => Ok(course),
        }
    };
    let outcome = run();
    *log = job.log();
    outcome
}

fn disturb(plan: &Plan, job: &mut Job<'_>) -> Result<()> {
    let keepalive = if plan.has_etcd { "5" } else { "2" };
    let is_seeded = !plan.events.iter().any(|it| matches!(it, Event::Await(_)));
    job.variables =
        vec![("DIST_KEEPALIVE", keepalive), ("DIST_TIMEOUT", if is_seeded { "12" } else { "60" })];
    let store = match plan.has_etcd {
        true => {
            format!("--rdzv-backend etcd --rdzv-id chaos --rdzv-endpoint {}", job.start_etcd()?)
        }
        false => format!("--rdzv-endpoint {}", address(0)),
    };
    let replace = if plan.replaces { "--replace" } else { "" };
    let common = format!("distctl run --max-failures 9 --shutdown-timeout 1 {replace} {store}");
    let arguments = format!("{} 10", plan.steps);
    for (host, ranks) in plan.ranks.iter().enumerate() {
        job.launch(
            host,
            &format!("{common} -n {ranks} --nnodes {}", plan.ranks.len()),
            &arguments,
        )?;
    }
    job.await_group(plan.ranks.iter().sum())?;
    for &event in &plan.events {
        let signal = |host, name: &str, signal| {
            // The kernel keeps 15 bytes of a name.
            let found = job.network.processes(host).into_iter().find(|it| name.starts_with(&it.1));
            found.inspect(|&(pid, _)| _ = kill_process(pid, signal));
        };
        match event {
            Event::Sleep(time) => std::thread::sleep(time),
            Event::Await(size) => _ = job.await_group(size)?,
            Event::KillHost(host) => job.network.kill(host),
            Event::KillLauncher(host) => signal(host, "distctl", Signal::KILL),
            Event::KillRank(host) => signal(host, PROGRAM, Signal::KILL),
            Event::StopRank(host) => signal(host, PROGRAM, Signal::STOP),
            Event::Cut(host) => job.network.cut(host)?,
            Event::Mend(host) => job.network.mend(host)?,
            Event::Part(a, b) => [a, b].into_iter().try_for_each(|it| job.network.isolate(it))?,
            Event::Join(ranks) => {
                let host = job.network.add_host()?;
                job.launch(host, &format!("{common} -n {ranks} --join"), &arguments)?;
            }
        }
    }
    Ok(())
}

/// Each group counts one more generation than its ranks had, so two that go on count the same.
fn judge(lines: &[Line], expected: &str) -> Result<Course> {
    let mut groups = BTreeMap::new();
    for (generation, ranks) in lines.iter().filter_map(Line::group) {
        if let Some(other) = groups.insert(generation, ranks.clone()) {
            return Err(format!("two groups went on: {other:?} and {ranks:?}").into());
        }
    }
    let mut finishes = lines.iter().filter(|line| line.text.starts_with(FINISHED));
    if let Some(line) = finishes.clone().find(|line| line.text != expected) {
        return Err(format!("host {} has other weights", line.host).into());
    }
    if let Some(line) = lines.iter().find(|line| line.text.contains("panicked")) {
        return Err(format!("host {} panicked", line.host).into());
    }
    let groups = Vec::from_iter(groups.values());
    let adds = |to: &[usize], from: &[usize]| to.iter().any(|rank| !from.contains(rank));
    Ok(Course {
        finished: finishes.next().is_some(),
        shrank: groups.windows(2).any(|it| adds(it[0], it[1])),
        grew: groups.windows(2).any(|it| adds(it[1], it[0])),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_groups_and_other_weights_are_both_found() {
        let verdict = |texts: &[&str]| {
            let line = |text: &&str| Line { at: Instant::now(), host: 0, text: (*text).into() };
            judge(&Vec::from_iter(texts.iter().map(line)), "finished: 1")
                .map_err(|it| it.to_string())
        };
        let (first, second) =
            ("generation 1: ranks [0, 1], step 0", "generation 2: ranks [0], step 5");
        let course = Course { finished: true, shrank: true, grew: false };
        assert_eq!(verdict(&[first, second, "finished: 1"]), Ok(course));
        let rival = "generation 2: ranks [1], step 5";
        assert!(verdict(&[first, second, rival]).unwrap_err().contains("two groups"));
        assert!(verdict(&[first, "finished: 2"]).unwrap_err().contains("other weights"));
    }
}
