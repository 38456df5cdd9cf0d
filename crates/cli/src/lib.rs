//! `distctl`: arguments and printing. The work is done in the libraries.

mod affinity;
mod bench;
mod completions;
mod doctor;
mod env;
mod print;
mod records;
mod run;
mod status;
mod store;
mod topology;
mod trace;

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use clap::{Parser, Subcommand};
use tracing_subscriber::filter::LevelFilter;

/// A command's exit status, or the error to print before exiting with 1.
type Outcome = Result<ExitCode, Box<dyn std::error::Error>>;

/// Launch, benchmark and inspect distributed jobs.
#[derive(Parser)]
#[command(name = "distctl", version)]
#[command(after_help = "Examples:
  distctl run -n 4 ./train
  distctl bench -n 2
  distctl status 4711
  distctl doctor")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Bench(bench::Args),
    Run(Box<run::Args>),
    Env(env::Args),
    Topology(topology::Args),
    Affinity(affinity::Args),
    Store(store::Args),
    Status(status::Args),
    Doctor(doctor::Args),
    Trace(trace::Args),
    Completions(completions::Args),
    #[command(name = run::gpus::SUBCOMMAND, hide = true)]
    ListGpus,
}

fn dispatch(command: Command) -> Outcome {
    match command {
        Command::Bench(args) => bench::run(args),
        Command::Run(args) => run::run(*args),
        Command::Env(args) => env::run(args),
        Command::Topology(args) => topology::run(args),
        Command::Affinity(args) => affinity::run(args),
        Command::Store(args) => store::run(args),
        Command::Status(args) => status::run(args),
        Command::Doctor(args) => doctor::run(args),
        Command::Trace(args) => trace::run(args),
        Command::Completions(args) => completions::run(args),
        Command::ListGpus => run::gpus::print_list(),
    }
}

/// Parses each line of `bytes` as one argument.
#[doc(hidden)]
#[cfg(fuzzing)]
pub fn fuzz_arguments(bytes: &[u8]) {
    let words = bytes.split(|&byte| byte == b'\n').map(<[u8]>::to_vec);
    let words = words.map(<OsString as std::os::unix::ffi::OsStringExt>::from_vec);
    let _ = Cli::try_parse_from(std::iter::once("distctl".into()).chain(words));
}

/// Bad settings are reported by the commands that need them.
fn log_to_stderr() {
    let settings = dist_env::Settings::load(&dist_env::Environment::current()).unwrap_or_default();
    let level = settings.get("log").and_then(|level| level.parse().ok());
    let logger =
        tracing_subscriber::fmt().with_ansi(false).with_writer(std::io::stderr).with_target(false);
    // It would report a failed write to standard error there, and panic.
    let logger = logger.log_internal_errors(false);
    logger.without_time().with_max_level(level.unwrap_or(LevelFilter::WARN)).init();
}

/// How many of this process's arguments lead to `distctl`.
static OWN_WORDS: AtomicUsize = AtomicUsize::new(1);

fn arguments() -> impl Iterator<Item = OsString> {
    std::env::args_os().skip(OWN_WORDS.load(Relaxed))
}

/// Starts this `distctl` again.
struct Again(PathBuf);

impl Again {
    fn find() -> io::Result<Self> {
        std::env::current_exe().map(Self)
    }

    fn command(&self) -> std::process::Command {
        let mut command = std::process::Command::new(&self.0);
        let mut words = std::env::args_os().take(OWN_WORDS.load(Relaxed));
        // Python finds its virtual environment by the name that it is called by.
        command.arg0(words.next().unwrap_or_default()).args(words);
        command
    }
}

/// Runs `distctl` on this process's arguments after the first `own_words`, which are the program
/// or an interpreter and its script.
#[doc(hidden)]
pub fn main(own_words: usize) -> ExitCode {
    log_to_stderr();
    OWN_WORDS.store(own_words, Relaxed);
    let words = std::iter::once("distctl".into()).chain(arguments());
    let outcome = match Cli::try_parse_from(words) {
        Ok(cli) => dispatch(cli.command),
        Err(usage) if usage.use_stderr() => usage.exit(),
        Err(help) => show(&help),
    };
    outcome.unwrap_or_else(|error| match error.downcast_ref().map(io::Error::kind) {
        Some(io::ErrorKind::BrokenPipe) => print::READER_LEFT.into(),
        _ => {
            print::note(format_args!("distctl: {error}"));
            ExitCode::FAILURE
        }
    })
}

/// Left to itself, clap exits with 0 even if the help or the version was not written.
fn show(help: &clap::Error) -> Outcome {
    help.print().and_then(|()| io::stdout().flush()).map_err(print::failed)?;
    Ok(ExitCode::SUCCESS)
}
