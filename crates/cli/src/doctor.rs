//! `distctl doctor`: what works here, or where a failed job's ranks diverged.

use std::path::PathBuf;
use std::process::ExitCode;

use dist_core::flight::diagnose;
use dist_env::{Environment, Settings};
use dist_runtime::Finding;
use serde_json::json;

use crate::{Outcome, print, records};

/// Show which backends, plugins, transports and devices work here, or explain a failed job.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  distctl doctor
  DIST_PLUGIN_PATH=/opt/dist/plugins distctl doctor --json
  distctl doctor flight/        after a job that ran with DIST_FLIGHT_DIR=flight")]
pub(crate) struct Args {
    /// Flight records, or directories of them: say where the ranks diverged
    #[arg(value_name = "RECORDS")]
    records: Vec<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: Args) -> Outcome {
    let mut status = ExitCode::SUCCESS;
    let text = if args.records.is_empty() {
        let findings = dist_runtime::survey(&Settings::load(&Environment::current())?);
        if args.json { json(&findings) } else { table(&findings) }
    } else {
        let records;
        (records, status) = records::read(&args.records)?;
        if records.is_empty() {
            return Ok(status);
        }
        let diagnosis = diagnose(&records);
        if args.json { json!({ "diagnosis": diagnosis }).to_string() } else { diagnosis }
    };
    print::result(format!("{text}\n"))?;
    Ok(status)
}

fn detail(finding: &Finding) -> &str {
    finding.outcome.as_deref().unwrap_or_else(|error| error.message())
}

fn json(findings: &[Finding]) -> String {
    let rows = findings.iter().map(|it| {
        json!({"kind": it.kind, "name": it.name, "usable": it.outcome.is_ok(), "detail": detail(it)})
    });
    serde_json::Value::from_iter(rows).to_string()
}

fn table(findings: &[Finding]) -> String {
    let width = findings.iter().map(|finding| finding.name.len()).max().unwrap_or(0);
    let rows = findings.iter().map(|finding| {
        let verdict = if finding.outcome.is_ok() { "ok" } else { "no" };
        let head = format!("{:9}  {:width$}  {verdict}  ", finding.kind, finding.name);
        let lines: Vec<_> = detail(finding).lines().map(str::trim).collect();
        head.clone() + &lines.join(&format!("\n{}", " ".repeat(head.len())))
    });
    rows.collect::<Vec<_>>().join("\n")
}
