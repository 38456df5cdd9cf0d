//! `distctl store`: a store that outlives any one job.

use std::io::Write;
use std::process::ExitCode;

use dist_core::auth::Credentials;
use dist_env::{Endpoint, Environment, Settings};
use dist_store::{ServerOptions, TcpServer};

use crate::Outcome;

const EXAMPLE: &str = "Example:\n  distctl store serve --listen 127.0.0.1:29500";

/// Run a stand-alone store, for dist and PyTorch clients.
#[derive(clap::Args)]
#[command(after_help = EXAMPLE)]
pub(crate) struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Print the bound HOST:PORT, then serve until killed.
    ///
    /// With DIST_TOKEN set, clients must prove that token, and PyTorch clients get a key space of
    /// their own. With DIST_JOB_ID set, other jobs are refused.
    #[command(after_help = EXAMPLE)]
    Serve {
        /// Where to listen; port 0 picks a free port, and `[::]` means every interface
        #[arg(long, value_name = "HOST:PORT", value_parser = |text: &str| Endpoint::parse(text, None))]
        listen: Endpoint,
        /// With a token, admit PyTorch clients from beyond loopback too
        #[arg(long)]
        admit_remote_pytorch: bool,
    },
}

pub(crate) fn run(args: Args) -> Outcome {
    let Action::Serve { listen, admit_remote_pytorch } = args.action;
    let settings = Settings::load(&Environment::current())?;
    let job = settings.get("job_id").unwrap_or_default();
    let mut options = ServerOptions::new(Credentials::new(job, settings.token()));
    options.admit_remote_pytorch = admit_remote_pytorch;
    options.keepalive = settings.duration("keepalive").unwrap_or(options.keepalive);
    let server = TcpServer::bind(&listen.host, listen.port, &options)?;
    writeln!(std::io::stdout(), "{}", server.local_addr())?;
    server.serve_forever()?;
    Ok(ExitCode::SUCCESS)
}
