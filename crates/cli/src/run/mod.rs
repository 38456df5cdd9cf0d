//! `distctl run`: torchrun's flags, for any program.

mod conf;
pub(crate) mod gpus;
mod output;
mod program;
mod unsupported;

use std::time::Duration;

use clap::builder::BoolishValueParser;
use clap::error::ErrorKind;
use conf::Conf;
use dist_affinity::{PciId, Placement};
use dist_env::{Endpoint, Environment, Settings};
use dist_launch::{Launch, Nodes};
use unsupported::{Needless, Unsupported};

use crate::{Outcome, print};

/// torchrun's port for `--rdzv-endpoint`.
const ENDPOINT_PORT: u16 = 29400;
const ETCD_PORT: u16 = 2379;
const SHUTDOWN_VARIABLE: &str = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT";

const EXAMPLES: &str = "\
Flags may also be spelt with underscores, as in --nproc_per_node, or cut short.

Examples:
  distctl run -n 4 ./train --steps 100
  distctl run -n gpu --nnodes 2 --node-rank 0 --master-addr node0 ./train
  distctl run -n gpu --nnodes 2:4 --rdzv-endpoint node0 --max-restarts 3 ./train
  srun --ntasks-per-node=1 distctl run -n gpu --max-restarts 3 python3 train.py";

/// Start this node's ranks of any program, and stop them all if one fails.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES, infer_long_args = true, args_override_self = true)]
pub(crate) struct Args {
    /// Ranks on this node: a number, gpu, cpu, or auto (gpu if there is one)
    #[arg(short, long, alias = "nproc_per_node", env = "PET_NPROC_PER_NODE", value_name = "N")]
    #[arg(default_value = "1", value_parser = parse_nproc)]
    nproc_per_node: Nproc,
    /// Nodes in the job, or MIN:MAX to restart as they come and go [default: the scheduler's, or 1]
    #[arg(long, env = "PET_NNODES", value_name = "K", value_parser = parse_nnodes)]
    nnodes: Option<(usize, usize)>,
    /// This node's index [default: the scheduler's]
    #[arg(long, alias = "node_rank", env = "PET_NODE_RANK", value_name = "I", value_parser = number::<usize>)]
    node_rank: Option<usize>,
    /// Node 0's name or address
    #[arg(long, alias = "master_addr", env = "PET_MASTER_ADDR", value_name = "HOST", value_parser = parse_host)]
    master_addr: Option<String>,
    /// The store's port [default: a free one on one node, else the scheduler's or 29500]
    #[arg(long, alias = "master_port", env = "PET_MASTER_PORT", value_name = "PORT", value_parser = number::<u16>)]
    master_port: Option<u16>,
    /// Run on this node alone, on a free port, whatever started the launcher
    #[arg(long, env = "PET_STANDALONE", value_parser = BoolishValueParser::new())]
    standalone: bool,
    /// Meet at one of the nodes, and number the others as they arrive; or etcd's members
    #[arg(long, alias = "rdzv_endpoint", env = "PET_RDZV_ENDPOINT", value_name = "HOST[:PORT]")]
    #[arg(value_delimiter = ',', value_parser = parse_endpoint)]
    rdzv_endpoint: Vec<String>,
    /// torchrun's timeouts for meeting, and its files for etcd
    #[arg(long, alias = "rdzv_conf", env = "PET_RDZV_CONF", value_name = "KEY=VALUE,...")]
    #[arg(value_parser = Conf::parse)]
    rdzv_conf: Option<Conf>,
    /// Add this node to the running job, with its ranks as newcomers
    #[arg(long, conflicts_with = "standalone")]
    join: bool,
    /// The job's id, the same on every node
    #[arg(long, alias = "rdzv_id", env = "PET_RDZV_ID", value_name = "ID")]
    rdzv_id: Option<String>,
    /// How nodes meet: c10d numbers them on arrival, static by --node-rank; etcd needs no node 0
    #[arg(
        long,
        alias = "rdzv_backend",
        env = "PET_RDZV_BACKEND",
        value_name = "KIND",
        ignore_case = true
    )]
    rdzv_backend: Option<Backend>,
    /// Start a failed job again up to this many times
    #[arg(long, aliases = ["max_restarts", "max", "max-", "max_"], env = "PET_MAX_RESTARTS", value_name = "R")]
    #[arg(default_value = "0", value_parser = number::<usize>)]
    max_restarts: usize,
    /// Let this many ranks of the node fail while the others go on
    #[arg(long, alias = "max_failures", value_name = "N", default_value = "0")]
    max_failures: usize,
    /// Start a newcomer in place of each of those ranks
    #[arg(long)]
    replace: bool,
    /// Time between TERM and KILL when ranks are stopped [default: 30s]
    #[arg(long, alias = "shutdown_timeout", env = "PET_SHUTDOWN_TIMEOUT", value_name = "TIME")]
    #[arg(value_parser = dist_env::parse_duration)]
    shutdown_timeout: Option<Duration>,
    /// The address of this node that its ranks give to the others
    #[arg(long, alias = "local_addr", env = "PET_LOCAL_ADDR", value_name = "HOST", value_parser = parse_host)]
    local_addr: Option<String>,
    /// The ranks' ROLE_NAME; tags are then torchrun's, as in [NAME0]:
    #[arg(long, env = "PET_ROLE", value_name = "NAME")]
    role: Option<String>,
    #[command(flatten)]
    output: output::Args,
    /// Pin each rank to cores of its own, near its GPU if it has one
    #[arg(long)]
    pin: bool,
    /// With DIST_TOKEN set, admit PyTorch workers on other nodes, to keys of their own
    #[arg(long, alias = "admit_remote_pytorch")]
    admit_remote_pytorch: bool,
    #[command(flatten)]
    _needless: Needless,
    #[command(flatten)]
    _unsupported: Unsupported,
    #[command(flatten)]
    program: program::Args,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Backend {
    C10d,
    #[value(alias = "etcd-v2")]
    Etcd,
    Static,
}

#[derive(Clone, Copy)]
enum Nproc {
    Exactly(usize),
    Gpu,
    Cpu,
    Auto,
}

fn number<T: std::str::FromStr>(text: &str) -> Result<T, T::Err> {
    text.trim().parse()
}

fn parse_nproc(text: &str) -> Result<Nproc, &'static str> {
    match (text.trim().to_lowercase().as_str(), number(text)) {
        ("gpu", _) => Ok(Nproc::Gpu),
        ("cpu", _) => Ok(Nproc::Cpu),
        ("auto", _) => Ok(Nproc::Auto),
        (_, Ok(count @ 1..)) => Ok(Nproc::Exactly(count)),
        _ => Err("give a number from 1, or gpu, cpu or auto"),
    }
}

fn parse_nnodes(text: &str) -> Result<(usize, usize), &'static str> {
    let (least, most) = text.split_once(':').unwrap_or((text, text));
    match (number(least), number(most)) {
        (Ok(least @ 1..), Ok(most)) if least <= most => Ok((least, most)),
        _ => Err("give a number from 1, or MIN:MAX"),
    }
}

/// Its default port depends on the backend.
fn parse_endpoint(text: &str) -> dist_core::Result<String> {
    Endpoint::parse(text, Some(0)).map(|_| text.to_owned())
}

fn bad_usage(message: &str) -> ! {
    clap::Error::raw(ErrorKind::ArgumentConflict, format!("{message}\n")).exit()
}

fn parse_host(text: &str) -> Result<String, &'static str> {
    match Endpoint::parse(text, Some(0)) {
        Ok(Endpoint { host, port: 0 }) => Ok(host),
        _ => Err("give a host name or an IP address, and the port in --master-port"),
    }
}

pub(crate) fn run(args: Args) -> Outcome {
    let env = Environment::current();
    let mut settings = Settings::load(&env)?;
    let mut conf = args.rdzv_conf.clone().unwrap_or_default();
    conf.settings.extend(args.local_addr.clone().map(|address| ("advertise_addr", address)));
    args.program.check();
    conf.apply(&mut settings)?;
    if args.replace && args.max_failures == 0 {
        bad_usage("--replace needs --max-failures, which says how many ranks may be replaced");
    }
    let gpus = args.gpus(&settings)?;
    let mut launch = Launch::new(args.nproc(gpus.len()));
    launch.nodes = args.nodes(conf.nodes.clone())?;
    if !args.standalone {
        launch.nodes = launch.nodes.with_scheduler(&env, &settings)?;
    }
    launch.settings = Some(settings);
    launch.max_restarts = args.max_restarts;
    launch.max_failures = args.max_failures;
    launch.replace = args.replace;
    let exported = env.get(SHUTDOWN_VARIABLE).filter(|_| args.shutdown_timeout.is_none());
    let exported = exported.map(dist_env::parse_duration).transpose();
    let exported = exported.map_err(|why| format!("{SHUTDOWN_VARIABLE}: {why}"))?;
    launch.grace = args.shutdown_timeout.or(exported).unwrap_or(launch.grace);
    launch.forward_signals = true;
    launch.admit_remote_pytorch = args.admit_remote_pytorch;
    launch.output = args.output.output(launch.nproc_per_node, args.role.is_some())?;
    launch.role = args.role.clone().unwrap_or(launch.role);

    let placements = if args.pin { placements(launch.nproc_per_node, &gpus) } else { Vec::new() };
    let outcome = launch.run(|local_rank| {
        let mut command = args.program.command(&env);
        command.envs(conf.variables());
        if let Some(placement) = placements.get(local_rank) {
            placement.apply_to_command(&mut command);
        }
        command
    })?;
    let is_end_of_pipeline = outcome.reader_left && outcome.exit_code() == print::READER_LEFT;
    if !outcome.success() && !is_end_of_pipeline {
        print::note(format_args!("distctl: {outcome}"));
    }
    Ok(outcome.exit_code().into())
}

impl Args {
    /// Empty if no flag needs them.
    fn gpus(&self, settings: &Settings) -> Result<Vec<Option<PciId>>, String> {
        if !self.pin && !matches!(self.nproc_per_node, Nproc::Gpu | Nproc::Auto) {
            return Ok(Vec::new());
        }
        gpus::list(settings.timeout()).or_else(|why| {
            if matches!(self.nproc_per_node, Nproc::Gpu) {
                return Err(format!("--nproc-per-node is gpu, but {why}"));
            }
            if why.kind() != dist_core::ErrorKind::Unavailable {
                dist_core::log::warn!("going on as if there were no GPU: {why}");
            }
            Ok(Vec::new())
        })
    }

    fn nproc(&self, gpus: usize) -> usize {
        match self.nproc_per_node {
            Nproc::Exactly(count) => count,
            Nproc::Gpu | Nproc::Auto if gpus > 0 => gpus,
            _ => std::thread::available_parallelism().map_or(1, usize::from),
        }
    }

    fn nodes(&self, mut nodes: Nodes) -> dist_core::Result<Nodes> {
        nodes.job_id = self.rdzv_id.clone();
        if self.standalone {
            if let Some((_, count @ 2..)) = self.nnodes {
                bad_usage(&format!("--standalone is for one node, but --nnodes is {count}"));
            }
            return Ok(nodes);
        }
        nodes.nnodes = self.nnodes.map(|(least, _)| least);
        nodes.max_nodes = self.nnodes.and_then(|(least, most)| (most > least).then_some(most));
        (nodes.node_rank, nodes.join) = (self.node_rank, self.join);
        (nodes.master_addr, nodes.master_port) = (self.master_addr.clone(), self.master_port);
        nodes.rank_on_arrival = match self.rdzv_backend {
            Some(Backend::C10d) => true,
            Some(Backend::Static) => false,
            _ => !self.rdzv_endpoint.is_empty() && self.node_rank.is_none(),
        };
        match (self.rdzv_backend == Some(Backend::Etcd), &self.rdzv_endpoint[..]) {
            (true, []) => bad_usage("--rdzv-backend etcd needs its members in --rdzv-endpoint"),
            (true, members) => {
                let members = members.iter().map(|it| Endpoint::parse(it, Some(ETCD_PORT)));
                nodes.etcd = members.collect::<Result<_, _>>()?;
            }
            (false, []) => {}
            (false, [endpoint]) => {
                let Endpoint { host, port } = Endpoint::parse(endpoint, Some(ENDPOINT_PORT))?;
                (nodes.master_addr, nodes.master_port) = (Some(host), Some(port));
            }
            (false, _) => bad_usage("--rdzv-endpoint is one host, except with --rdzv-backend etcd"),
        }
        Ok(nodes)
    }
}

fn placements(nproc: usize, gpus: &[Option<PciId>]) -> Vec<Placement> {
    // As in `Gpus::ordinal_for`, all ranks use the only GPU.
    let device = |local_rank| *gpus.get(if gpus.len() == 1 { 0 } else { local_rank })?;
    let placements = dist_affinity::plan_here(&(0..nproc).map(device).collect::<Vec<_>>());
    for (local_rank, placement) in placements.iter().enumerate() {
        if let Some(why) = placement.skipped() {
            dist_core::log::warn!("local rank {local_rank} is not pinned: {why}");
        }
    }
    placements
}
