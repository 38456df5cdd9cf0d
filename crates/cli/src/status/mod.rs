//! `distctl status`: what a running job's ranks are doing, and who they are waiting for.

mod report;
mod table;

use std::io::IsTerminal;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use dist_core::auth::ANY_JOB;
use dist_core::{Error, ErrorKind, Result};
use dist_env::{Endpoint, Environment, Secret, Settings, parse_duration};
use dist_net::Deadline;
use dist_status::{Contact, PATIENCE, Sample};
use dist_store::{ClientOptions, TcpStore};

use self::report::Report;
use crate::{Outcome, print};

/// Between the two samples that give rates, for one report and with `--watch`.
const GLANCE: Duration = Duration::from_millis(250);
const REFRESH: Duration = Duration::from_secs(1);
const STORE_PATIENCE: Duration = Duration::from_secs(5);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

/// Show what each rank of a running job is doing, and who everyone is waiting for.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  distctl status 4711                    any rank or launcher of yours on this host
  distctl status --watch 4711
  distctl status --save flight/ 4711     for `distctl doctor` and `distctl trace`
  DIST_TOKEN=... distctl status node0:29500")]
pub(crate) struct Args {
    /// A process id, or the address of the job's store
    #[arg(value_name = "PID|HOST:PORT", value_parser = Target::parse)]
    job: Target,
    /// Refresh every second, until the job ends
    #[arg(long, short)]
    watch: bool,
    /// Give each rank a line, even where states are equal
    #[arg(long)]
    all: bool,
    /// Also write every rank's flight record to this directory
    #[arg(long, value_name = "DIRECTORY", conflicts_with = "watch")]
    save: Option<PathBuf>,
    /// How long a rank may be silent [default: 400ms]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    timeout: Option<Duration>,
    /// Print JSON, one line for each report
    #[arg(long)]
    json: bool,
}

#[derive(Clone)]
enum Target {
    Process(u32),
    Store(Endpoint),
}

impl Target {
    fn parse(text: &str) -> Result<Self> {
        text.trim()
            .parse()
            .map(Self::Process)
            .or_else(|_| Endpoint::parse(text, None).map(Self::Store))
    }

    fn jobs(&self) -> Result<Vec<Contact>> {
        match self {
            Self::Process(pid) => jobs_of(*pid),
            Self::Store(at) => Ok(vec![job_at(at)?]),
        }
    }
}

fn jobs_of(pid: u32) -> Result<Vec<Contact>> {
    let contacts = dist_status::contacts_of(pid)?;
    let Some(&(first, _)) = contacts.first() else {
        let message = format!(
            "process {pid} is no rank, and has started none on this host that has met the others in \
             `init`; give the pid of a rank, or the job's address"
        );
        return Err(Error::new(ErrorKind::Unavailable, message));
    };
    dist_status::enter_network_of(first)?;
    Ok(Contact::by_job(contacts.into_iter().map(|(_, contact)| contact)))
}

fn job_at(at: &Endpoint) -> Result<Contact> {
    let env = Environment::current();
    let settings = Settings::load(&env)?;
    let job_id = settings.get("job_id");
    let credentials = Secret::load(&env, &settings)?.credentials(job_id.unwrap_or(ANY_JOB));
    let mut options = ClientOptions::new(credentials.clone(), STORE_PATIENCE);
    // It gives only addresses, at which the token must then be proved.
    options.allow_remote_pytorch = true;
    let store = TcpStore::connect_within(&at.host, at.port, &options, Duration::ZERO)?;
    Contact::from_store(&store, &credentials, job_id)
}

/// Of a process's jobs, such as its own and a joint world, the one with the longest wait.
fn choose(jobs: Vec<Contact>, patience: Duration) -> Result<(Contact, Sample)> {
    if jobs.len() > 1 {
        print::note(format_args!(
            "distctl: showing, of {} jobs, the one with the longest wait",
            jobs.len()
        ));
    }
    let sampled = jobs.into_iter().map(|job| job.sample(patience).map(|sample| (job, sample)));
    let longest_wait = |(_, sample): &(Contact, Sample)| {
        // A forked child may still show a job that has ended.
        let statuses = &sample.survey.statuses;
        (!statuses.is_empty(), statuses.values().flat_map(|it| it.waits()).map(|it| it.age).max())
    };
    Ok(sampled
        .collect::<Result<Vec<_>>>()?
        .into_iter()
        .max_by_key(longest_wait)
        .expect("there is a job"))
}

pub(crate) fn run(args: Args) -> Outcome {
    let (patience, mut next) = (args.timeout.unwrap_or(PATIENCE), Deadline::after(GLANCE));
    let (job, mut sample) = choose(args.job.jobs()?, patience)?;
    if sample.survey.statuses.is_empty() && sample.survey.silences.values().all(|it| it.has_ended) {
        return Err("no rank of the job can be reached; it has ended, or listens on another host's loopback".into());
    }
    if let Some(directory) = &args.save {
        for silence in job.collect_records(directory, patience)? {
            print::note(format_args!(
                "distctl: no record from {}, which {}",
                silence.process, silence.why
            ));
        }
    }
    let show = |earlier: Option<&Sample>, sample: &Sample| {
        let report = Report::new(earlier, sample);
        let clears = args.watch && !args.json && std::io::stdout().is_terminal();
        let text =
            if args.json { report.json().to_string() } else { table::render(&report, args.all) };
        print::result(format!("{}{text}\n", if clears { CLEAR_SCREEN } else { "" }))
    };
    // A silent rank that is waited for is the news, and would take as long again.
    let is_silent = |rank: &usize| sample.survey.silences.get(rank).is_some_and(|it| !it.has_ended);
    if !args.watch && sample.verdict(Duration::ZERO).waiting_for.iter().any(is_silent) {
        show(None, &sample)?;
        return Ok(ExitCode::SUCCESS);
    }
    loop {
        std::thread::sleep(next.left());
        next = Deadline::after(REFRESH);
        let later = job.sample_again(&sample, patience)?;
        if later.survey.silences.values().all(|it| it.has_ended) && later.survey.statuses.is_empty()
        {
            args.watch
                .then(|| print::note("distctl: the job has ended"))
                .map_or_else(|| show(None, &sample), Ok)?;
            return Ok(ExitCode::SUCCESS);
        }
        show(Some(&sample), &later)?;
        if !args.watch {
            return Ok(ExitCode::SUCCESS);
        }
        sample = later;
    }
}
