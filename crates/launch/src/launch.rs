//! One node's launcher, from its options to the job's outcome.

use std::process::Command;
use std::time::Duration;

use dist_core::auth::{Credentials, Token, random_id};
use dist_core::{Error, ErrorKind, Result};
use dist_env::{Environment, Secret, Settings};
use dist_store::{ClientOptions, ServerOptions};
use rustix::process::Signal;

use crate::attempt::Attempt;
use crate::caller::{Beside, Caller};
use crate::cluster::{Cluster, Joining};
use crate::events::Events;
use crate::signals::Catcher;
use crate::{Nodes, Outcome, Output, config_error, host_name};

/// The most ranks that one launcher starts.
const MOST_LOCAL_RANKS: usize = 4096;
/// The id of a job on several nodes that was given none. It still keeps out ranks started by hand.
const DEFAULT_JOB: &str = "distctl-run";

/// How to start this node's ranks of a job.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Launch {
    /// The number of ranks on this node, at most 4096.
    pub nproc_per_node: usize,
    /// The job's other nodes, if it has any.
    pub nodes: Nodes,
    /// How many times a failed job is started again. It must be the same on every node.
    pub max_restarts: usize,
    /// How many ranks of this node may fail without ending the job, for programs that regroup.
    pub max_failures: usize,
    /// How long stopped ranks get between TERM and KILL. Default: 10 s.
    #[doc(alias = "shutdown_timeout")]
    pub grace: Duration,
    /// What becomes of the ranks' output.
    pub output: Output,
    /// Give this process's standard input to rank 0 and none to the others (the default), rather
    /// than leave it as each command has it.
    pub route_stdin: bool,
    /// Catch this process's signals and pass them on. Their default actions do not come back, so
    /// this is for programs that exit with the job.
    pub forward_signals: bool,
    /// Admit PyTorch workers on other nodes to a store that has a token.
    pub admit_remote_pytorch: bool,
    /// The timeout, token and the like. By default they are read from the environment.
    pub settings: Option<Settings>,
}

impl Launch {
    /// `nproc_per_node` ranks, on this node alone.
    pub fn new(nproc_per_node: usize) -> Self {
        Self {
            nproc_per_node,
            nodes: Nodes::default(),
            max_restarts: 0,
            max_failures: 0,
            grace: Duration::from_secs(10),
            output: Output::default(),
            route_stdin: true,
            forward_signals: false,
            admit_remote_pytorch: false,
            settings: None,
        }
    }

    /// Runs the job to its end, starting `command(local_rank)` for each rank of each attempt.
    ///
    /// Ranks that fail are an [`Outcome`]; an error means that the launchers could not do their
    /// work. Either way, no process that was started is left.
    pub fn run(&self, mut command: impl FnMut(usize) -> Command) -> Result<Outcome> {
        self.supervise(&mut command, None)
    }

    /// [`run`](Self::run), for a job with no restarts in which this process is local rank 0.
    ///
    /// `begin` hands that rank to another thread, once the others have been started. A rank that
    /// exits with status 0 has failed unless `has_finished(local_rank)`. After a failure this
    /// returns without waiting for the caller, whose waits on the store then end.
    #[doc(hidden)]
    pub fn run_beside(
        &self,
        mut command: impl FnMut(usize) -> Command,
        begin: &dyn Fn(Caller),
        has_finished: &dyn Fn(usize) -> bool,
    ) -> Result<Outcome> {
        self.supervise(&mut command, Some(Beside { begin, has_finished }))
    }

    fn supervise(
        &self,
        command: &mut dyn FnMut(usize) -> Command,
        beside: Option<Beside<'_>>,
    ) -> Result<Outcome> {
        let events = Events::new();
        let joining = self.joining()?;
        let catcher = || Catcher::start(events.sender.clone());
        let _catcher = self.forward_signals.then(catcher).transpose()?;
        let abandoned = |signal: Signal| Outcome {
            signal: Some(signal.as_raw()),
            stopped: self.nproc_per_node,
            ..Outcome::default()
        };
        let cluster = match events.unless_signalled(|| Cluster::join(joining))? {
            Ok(cluster) => cluster,
            Err(signal) => return Ok(abandoned(signal)),
        };
        let mut number = 0;
        let mut outcome = loop {
            let attempt =
                Attempt { launch: self, cluster: &cluster, events: &events, number, beside };
            let pending = cluster.begin(number, &events.sender)?;
            let here = attempt.run(command);
            let outcome = match events.unless_signalled(|| pending.settle(here))? {
                Ok(outcome) => outcome,
                Err(signal) => return Ok(abandoned(signal)),
            };
            if !outcome.deserves_restart(self.max_restarts) {
                break outcome;
            }
            number += 1;
            dist_core::log::warn!("{outcome}\n  restart {number} of {}", self.max_restarts);
        };
        cluster.leave();
        outcome.trouble.take().map_or(Ok(outcome), Err)
    }

    fn joining(&self) -> Result<Joining> {
        match self.nproc_per_node {
            0 => return Err(config_error("a node needs at least one rank")),
            nproc if nproc > MOST_LOCAL_RANKS => {
                let message =
                    format!("{nproc} ranks on one node is past the limit of {MOST_LOCAL_RANKS}");
                return Err(Error::new(ErrorKind::LimitExceeded, message));
            }
            _ => {}
        }
        let env = Environment::current();
        let settings = self.settings.clone().map_or_else(|| Settings::load(&env), Ok)?;
        settings.apply_log_level();
        let position = self.nodes.position()?;
        let job = self.nodes.job_id.as_deref().map(str::trim).filter(|id| !id.is_empty());
        let job = job.or(settings.get("job_id")).map(str::to_owned);
        // Launchers on several nodes have no private channel over which to share a fresh secret.
        let (mut credentials, secret_file) = if position.count == 1 {
            let token = settings.token().map_or_else(Token::generate, Ok)?;
            (Credentials::new(job.map_or_else(random_id, Ok)?, Some(token)), None)
        } else {
            let secret = Secret::load(&env, &settings)?;
            secret.check(dist_net::means_loopback(&position.master.host))?;
            secret.warn_if_absent();
            (
                secret.credentials(job.as_deref().unwrap_or(DEFAULT_JOB)),
                secret.file().map(Into::into),
            )
        };
        credentials.encrypt = settings.is_on("encrypt");
        let mut client = ClientOptions::new(credentials.clone(), settings.timeout());
        client.keepalive = settings.duration("keepalive").unwrap_or(client.keepalive);
        // Joining refuses PyTorch's store, with advice of its own.
        client.allow_remote_pytorch = true;
        let mut server = ServerOptions::new(credentials);
        server.keepalive = client.keepalive;
        server.admit_remote_pytorch = self.admit_remote_pytorch;
        Ok(Joining {
            position,
            client,
            server,
            secret_file,
            host: settings.get("host_name").map_or_else(host_name, str::to_owned),
            nproc: self.nproc_per_node,
            max_restarts: self.max_restarts,
            grace: self.grace,
        })
    }
}
