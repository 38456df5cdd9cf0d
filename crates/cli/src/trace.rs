//! `distctl trace`: flight records as a timeline.

use std::path::PathBuf;

use crate::{Outcome, print, records};

/// Turn flight records into one timeline, for ui.perfetto.dev.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  DIST_FLIGHT_DIR=flight DIST_FLIGHT_CALLS=100000 distctl run -n 4 ./train
  distctl trace flight/ -o trace.json")]
pub(crate) struct Args {
    /// Flight records, or directories of them
    #[arg(value_name = "RECORDS", required = true)]
    records: Vec<PathBuf>,
    /// Write to this file, and not to standard output
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
}

pub(crate) fn run(args: Args) -> Outcome {
    let (records, status) = records::read(&args.records)?;
    if records.is_empty() {
        return Ok(status);
    }
    let mut trace = Vec::new();
    dist_core::flight::write_trace(&records, &mut trace)?;
    match &args.output {
        Some(file) => std::fs::write(file, trace)
            .map_err(|cause| format!("cannot write {}: {cause}", file.display()))?,
        None => print::result(trace)?,
    }
    Ok(status)
}
