//! Which node a launcher is, by its flags and by the scheduler that started it.

use std::time::Duration;

use dist_core::Result;
use dist_env::{Endpoint, Environment, Identity, Launcher, MAX_WORLD_SIZE, Settings};
use dist_net::means_loopback;

use crate::config_error;

const DEFAULT_PORT: u16 = 29500;
/// What a worker would read. For a launcher these are leftovers, or hints at the master.
const WORKER_VARIABLES: &[&str] =
    &["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK"];

/// The nodes of a job, each with one launcher. The default is this node alone.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Nodes {
    /// How many there are or, with `max_nodes`, the fewest.
    pub nnodes: Option<usize>,
    /// The most nodes of an elastic job, which restarts when one comes.
    pub max_nodes: Option<usize>,
    /// This is a new node of a running job, and its ranks are newcomers. The counts and the node
    /// rank are ignored.
    pub join: bool,
    /// This node's index.
    pub node_rank: Option<usize>,
    /// The node at the master's address is node 0, and the others are numbered as they arrive.
    /// A `node_rank` of 0 then says only that this is the node, if that address is translated.
    pub rank_on_arrival: bool,
    /// Node 0's address. A job on one node stays on loopback.
    pub master_addr: Option<String>,
    /// The store's port: by default a free one on one node, and otherwise 29500.
    pub master_port: Option<u16>,
    /// An id that is the same on every node, and keeps other jobs out.
    #[doc(alias = "rdzv_id")]
    pub job_id: Option<String>,
    /// Meet on the etcd with these members, and not at node 0. It needs the feature `etcd`.
    pub etcd: Vec<Endpoint>,
    /// With `rank_on_arrival`, whether this is node 0, if its addresses do not tell.
    pub is_host: Option<bool>,
    /// How long to wait for enough nodes. Default: the `timeout` setting.
    pub join_timeout: Option<Duration>,
    /// How long an elastic job that has enough nodes waits for more. Default: 30 s.
    pub last_call_timeout: Option<Duration>,
    /// How long node 0 keeps the store up for the others to learn the outcome. Default: 10 s.
    pub close_timeout: Option<Duration>,
    /// How long node 0's store may take to answer. Default: the `timeout` setting.
    pub read_timeout: Option<Duration>,
}

/// [`Nodes`], checked and complete.
#[derive(Clone)]
pub(crate) struct Position {
    pub(crate) least: usize,
    pub(crate) most: usize,
    pub(crate) joins: bool,
    /// The node rank that it asks for.
    pub(crate) rank: Option<usize>,
    /// Whether it hosts the store. `None` leaves that to its addresses.
    pub(crate) hosts: Option<bool>,
    /// Whether it may be the node behind a translated address.
    pub(crate) volunteers: bool,
    /// The store or, beside etcd, this launcher's own server once it has one.
    pub(crate) master: Endpoint,
    /// As an init method.
    pub(crate) etcd: Option<String>,
}

impl Position {
    /// Whether the job can have no other node.
    pub(crate) fn is_alone(&self) -> bool {
        self.most == 1 && !self.joins && self.etcd.is_none()
    }
}

impl Nodes {
    /// Fills in what is not given from `srun`, `mpirun` or a Kubernetes indexed Job, if one of
    /// them started this launcher, and from `MASTER_ADDR` and `MASTER_PORT`.
    pub fn with_scheduler(mut self, env: &Environment, settings: &Settings) -> Result<Self> {
        let mut env = env.without(WORKER_VARIABLES);
        // Whatever started a node that joins knows nothing of the job.
        let task = match (scheduled(&env, settings), self.max_nodes.or(self.nnodes)) {
            _ if self.join => None,
            // Some schedulers tell only a rank, and some too little to count as one.
            (Err(_), Some(count)) => {
                env.extend([("WORLD_SIZE", count.to_string())]);
                scheduled(&env, settings).unwrap_or_default()
            }
            (task, _) => task?,
        };
        if let Some(task) = task {
            self.adopt(&task)?;
            if task.nnodes == Some(1) && env.get("MASTER_ADDR").is_none() {
                env.extend([("MASTER_ADDR", "127.0.0.1")]);
            }
            let task = Identity::detect(&env, settings)?;
            self.master_addr = self.master_addr.or(task.master_addr);
            self.master_port = self.master_port.or(task.master_port);
            return Ok(self);
        }
        let most = self.max_nodes.or(self.nnodes);
        if let Some(index) = env.number("JOB_COMPLETION_INDEX")?.filter(|_| !self.join) {
            match most {
                Some(2..) => self.node_rank = self.node_rank.or(Some(index)),
                None if self.master_addr.is_some() || env.get("MASTER_ADDR").is_some() => {
                    return Err(config_error(format!(
                        "JOB_COMPLETION_INDEX={index} gives this node's rank, but Kubernetes does \
                         not tell the number of nodes; set --nnodes or PET_NNODES to the Job's \
                         completions"
                    )));
                }
                _ => {}
            }
        }
        if self.join || most.is_some_and(|count| count > 1) {
            let exported = Identity::resolve(&env, settings, Some(0), Some(1))?;
            self.master_addr = self.master_addr.or(exported.master_addr);
            self.master_port = self.master_port.or(exported.master_port);
        }
        Ok(self)
    }

    fn adopt(&mut self, task: &Identity) -> Result<()> {
        let (tasks, nodes) = (task.world_size, task.nnodes.unwrap_or(task.world_size));
        if task.launcher == Some(Launcher::Slurm) && tasks > nodes {
            return Err(config_error(format!(
                "srun started {tasks} launchers on {nodes} node(s), and a node takes one; pass \
                 --ntasks-per-node=1 to srun, or have srun start the program itself"
            )));
        }
        let fits = |&least: &usize| (least..=self.max_nodes.unwrap_or(least)).contains(&tasks);
        if let Some(count) = self.nnodes.filter(|it| !fits(it) && self.node_rank.is_none()) {
            let count = self.max_nodes.map_or(count.to_string(), |most| format!("{count}:{most}"));
            return Err(config_error(format!(
                "--nnodes is {count}, but {tasks} launchers were started; leave --nnodes out, or \
                 pass --standalone to run a separate job on each node"
            )));
        }
        // Slurm's first host, which is the master, is its node 0 under any distribution.
        let slurm_node = task.node_rank.filter(|_| task.launcher == Some(Launcher::Slurm));
        self.node_rank = self.node_rank.or(slurm_node).or(Some(task.rank));
        self.nnodes = self.nnodes.or(Some(tasks));
        self.job_id = self.job_id.take().or(task.job_id.clone());
        Ok(())
    }

    pub(crate) fn position(&self) -> Result<Position> {
        let least = self.nnodes.unwrap_or(1);
        let count = self.max_nodes.unwrap_or(least);
        let rank = self.node_rank.filter(|_| !self.rank_on_arrival && !self.join);
        if let Some(wrong) = [least, count].iter().find(|it| !(1..=MAX_WORLD_SIZE).contains(it)) {
            return Err(config_error(format!(
                "--nnodes is {wrong}; it must be 1 to {MAX_WORLD_SIZE}"
            )));
        }
        if least > count {
            return Err(config_error(format!("--nnodes is {least}:{count}; write MIN:MAX")));
        }
        if let Some(rank) = rank.filter(|&rank| rank >= count) {
            return Err(config_error(format!(
                "the node rank is {rank} (--node-rank), but --nnodes is {count}; number the nodes \
                 from 0 to {}",
                count - 1
            )));
        }
        let hosts = if self.join { Some(false) } else { rank.map(|it| it == 0).or(self.is_host) };
        let master = Endpoint { host: "127.0.0.1".into(), port: 0 };
        let position = Position {
            least,
            most: count,
            joins: self.join,
            rank,
            hosts,
            volunteers: self.node_rank == Some(0),
            master,
            etcd: None,
        };
        if !self.etcd.is_empty() {
            let members = Vec::from_iter(self.etcd.iter().map(Endpoint::to_string)).join(",");
            return Ok(Position { etcd: Some(format!("etcd://{members}")), ..position });
        }
        if position.is_alone() {
            let host = self.master_addr.clone().filter(|host| means_loopback(host));
            let host = host.unwrap_or_else(|| position.master.host.clone());
            let master = Endpoint { host, port: self.master_port.unwrap_or(0) };
            return Ok(Position { hosts: Some(true), master, ..position });
        }
        let who = if self.join { "--join".into() } else { format!("a job on {count} nodes") };
        let missing = |what| config_error(format!("{who} needs {what}"));
        let host = self.master_addr.clone().ok_or_else(|| {
            missing("node 0's address; pass --master-addr or --rdzv-endpoint, or set MASTER_ADDR")
        })?;
        if rank.is_none() && !self.rank_on_arrival && !self.join {
            return Err(missing(
                "--node-rank on each, or --rdzv-endpoint to number them on arrival",
            ));
        }
        match self.master_port.unwrap_or(DEFAULT_PORT) {
            0 => Err(missing("a port that all of them know, not 0")),
            port => Ok(Position { master: Endpoint { host, port }, ..position }),
        }
    }
}

/// This launcher's identity, if it is one of several tasks of `srun` or `mpirun`.
fn scheduled(env: &Environment, settings: &Settings) -> Result<Option<Identity>> {
    // A launcher inside one of our own workers is not its outer scheduler's task.
    if settings.get("launcher") == Some("torchrun") {
        return Ok(None);
    }
    let me = Identity::detect(&env.without(&["MASTER_ADDR", "MASTER_PORT"]), settings)?;
    Ok(Some(me).filter(|me| me.world_size > 1))
}
