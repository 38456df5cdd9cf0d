//! `cargo xtask gpu-check`: builds the program that checks the NCCL backend on a GPU host.

use std::path::PathBuf;
use std::process::{Command, ExitCode, Stdio};

use crate::Outcome;

const MOST_BYTES: u64 = 50_000_000;

/// Build one self-contained program that checks the NCCL backend on a GPU host, and print its path
#[derive(clap::Args)]
#[command(after_help = "Example:\n  cargo xtask gpu-check --out gpu-check\n  \
                        scp gpu-check gpu-host: && ssh gpu-host ./gpu-check")]
pub(crate) struct Args {
    /// Copy the program to this file
    #[arg(long)]
    out: Option<PathBuf>,
    /// Build for this Rust target, if the GPU host's differs
    #[arg(long)]
    target: Option<String>,
}

pub(crate) fn run(args: Args) -> Outcome {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["build", "--release", "--package", "gpu-check"]);
    cargo.args(args.target.iter().flat_map(|target| ["--target", target]));
    cargo.arg("--message-format=json-render-diagnostics");
    let built = cargo.stderr(Stdio::inherit()).output()?;
    let messages = serde_json::Deserializer::from_slice(&built.stdout).into_iter();
    let program = |message: serde_json::Value| message["executable"].as_str().map(PathBuf::from);
    let program = messages.flatten().filter_map(program).last();
    let mut program = program.filter(|_| built.status.success()).ok_or("the build failed")?;
    let bytes = std::fs::metadata(&program)?.len();
    if bytes > MOST_BYTES {
        return Err(format!("gpu-check has {bytes} bytes, over the {MOST_BYTES} allowed").into());
    }
    if let Some(out) = args.out {
        std::fs::copy(&program, &out)
            .map_err(|cause| format!("cannot write {}: {cause}", out.display()))?;
        program = out;
    }
    eprintln!("{:.1} MB; copy it to a GPU host and run it there", bytes as f64 / 1e6);
    println!("{}", program.display());
    Ok(ExitCode::SUCCESS)
}
