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
use crate::cluster::{Cluster, Joining, Over, Report};
use crate::events::{Event, Events};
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
    /// If this launcher is lost, all its ranks count.
    pub max_failures: usize,
    /// Start a newcomer with the same local rank after each of those failures.
    pub replace: bool,
    /// How long stopped ranks get between TERM and KILL. Default: 30 s.
    #[doc(alias = "shutdown_timeout")]
    pub grace: Duration,
    /// The ranks' `ROLE_NAME`. Default: `default`.
    pub role: String,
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
            replace: false,
            grace: Duration::from_secs(30),
            role: "default".into(),
            output: Output::default(),
            route_stdin: true,
            forward_signals: false,
            admit_remote_pytorch: false,
            settings: None,
        }
    }

    /// Runs the job to its end, starting `command(local_rank)` for each rank of each attempt,
    /// and for each replacement.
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
        loop {
            let joining = joining.clone();
            let cluster = match events.unless_signalled(|| joining.arrive())? {
                Ok(arrived) => Cluster::start(arrived, events.sender.clone())?,
                Err(signal) => return Ok(abandoned(signal)),
            };
            let mut here = Report::default();
            let over = loop {
                if let Some(over) = cluster.over() {
                    break Ok(over);
                }
                match events.next_while_idle() {
                    Err(signal) => break Err(signal),
                    Ok(Event::Begin(share)) => {
                        let (cluster, events, share) = (&cluster, &events, &share);
                        here =
                            Attempt { launch: self, cluster, events, share, beside }.run(command);
                        cluster.report(share.attempt, Box::new(here.clone()));
                    }
                    Ok(_) => {}
                }
            };
            cluster.leave();
            let mut outcome = match over {
                Err(signal) => abandoned(signal),
                Ok(Over::Stale) => continue,
                Ok(Over::Verdict(outcome)) => outcome,
                Ok(Over::Left) => {
                    here.outcome.failures.extend(here.unadmitted);
                    if here.outcome.signal.is_some() && here.outcome.success() {
                        here.outcome.stopped = self.nproc_per_node;
                    }
                    here.outcome
                }
                Ok(Over::Failed(error)) => {
                    let Some(first) = here.outcome.failures.first() else { return Err(error) };
                    let message = format!("{error}\n  on this node, {first}");
                    return Err(Error::new(error.kind(), message));
                }
            };
            return outcome.trouble.take().map_or(Ok(outcome), Err);
        }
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
        let mut spans_hosts = false;
        let (mut credentials, secret_file) = if position.is_alone() {
            let token = settings.token().map_or_else(Token::generate, Ok)?;
            (Credentials::new(job.map_or_else(random_id, Ok)?, Some(token)), None)
        } else {
            let secret = Secret::load(&env, &settings)?;
            let mut stores = self.nodes.etcd.iter().chain([&position.master]);
            secret.check(stores.all(|store| dist_net::means_loopback(&store.host)))?;
            secret.warn_if_absent();
            spans_hosts = secret.guards_network();
            (
                secret.credentials(job.as_deref().unwrap_or(DEFAULT_JOB)),
                secret.file().map(Into::into),
            )
        };
        credentials.encrypt = settings.is_on("encrypt");
        let Nodes { join_timeout, last_call_timeout, close_timeout, read_timeout, .. } = self.nodes;
        let mut client =
            ClientOptions::new(credentials.clone(), read_timeout.unwrap_or(settings.timeout()));
        client.keepalive = settings.duration("keepalive").unwrap_or(client.keepalive);
        // Joining refuses PyTorch's store, with advice of its own.
        client.allow_remote_pytorch = true;
        let mut server = ServerOptions::new(credentials);
        server.keepalive = client.keepalive;
        server.admit_remote_pytorch = self.admit_remote_pytorch;
        server.port_range = settings.port_range().filter(|_| !position.is_alone());
        Ok(Joining {
            position,
            client,
            server,
            secret_file,
            spans_hosts,
            role: self.role.clone(),
            host: settings.get("host_name").map_or_else(host_name, str::to_owned),
            nproc: self.nproc_per_node,
            max_restarts: self.max_restarts,
            max_failures: self.max_failures,
            grace: self.grace,
            join_timeout: join_timeout.unwrap_or(settings.timeout()),
            last_call: last_call_timeout.unwrap_or(Duration::from_secs(30)),
            close_timeout: close_timeout.unwrap_or(Duration::from_secs(10)),
            #[cfg(feature = "etcd")]
            settings,
        })
    }
}
