//! What `init` returns.

use std::net::IpAddr;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use dist_core::auth::Credentials;
use dist_core::flight::Observer;
use dist_core::membership::Supervision;
use dist_core::{Backends, Device, Group, GroupOptions, Result, Store};
use dist_env::{Endpoint, Settings};
use dist_status::{Monitor, Surroundings};

use crate::meet::{HostedStore, Layout};

/// A rank that has met the others: its place among them, and their store.
///
/// On a rank that hosts the store, dropping the last handle to it waits up to 2 s for the other
/// ranks to drop theirs. If they take longer the store serves on, and an exit with status 0 waits
/// for them, up to the timeout.
#[derive(Clone, Debug)]
pub struct Job {
    pub(crate) rank: usize,
    pub(crate) world_size: usize,
    pub(crate) attempt: usize,
    pub(crate) layout: Layout,
    pub(crate) master: Option<Endpoint>,
    pub(crate) settings: Settings,
    pub(crate) options: GroupOptions,
    pub(crate) store: Arc<dyn Store>,
    /// All keys of a TCP store.
    pub(crate) root: Option<Arc<dyn Store>>,
    /// In which the ranks met, and whether it can stand for the world's roll call too.
    pub(crate) session: String,
    pub(crate) has_same_terms: bool,
    /// If this rank hosts the store.
    pub(crate) server: Option<Arc<HostedStore>>,
    pub(crate) supervision: Supervision,
    pub(crate) is_newcomer: bool,
}

impl Job {
    /// Forms the world, once, with the `backends` for which this rank joined.
    pub(crate) fn form_world(
        self,
        name: &str,
        backends: Backends,
        options: GroupOptions,
    ) -> Result<World> {
        let (session, store, rank, size) = (
            self.has_same_terms.then(|| self.session.clone()),
            self.store(),
            self.rank,
            self.world_size,
        );
        let supervision =
            Supervision { observers: self.observers(&options)?, ..self.supervision.clone() };
        let group = match self.is_newcomer {
            true => Group::enter(backends.clone(), store, rank, options, supervision)?,
            false => {
                let early_exit = supervision.early_exit(store.clone(), rank, size);
                let after = (session, supervision.early_loss(), early_exit);
                let group = Group::connect_after(
                    after,
                    name,
                    backends.clone(),
                    store,
                    rank,
                    size,
                    options,
                )?;
                supervision.note_formed(&*self.store);
                supervision.finish_init(rank)?;
                group.supervise(supervision);
                group
            }
        };
        Ok(World { group, job: self, backends })
    }

    fn observers(&self, options: &GroupOptions) -> Result<Vec<Arc<dyn Observer>>> {
        let mut observers: Vec<Arc<dyn Observer>> = Vec::new();
        let launchers = self.supervision.launchers.clone();
        // A world of one opens no socket, unless it may grow.
        if self.settings.is_on("status") && (self.world_size > 1 || launchers.is_some()) {
            let job = Surroundings {
                rank: self.rank,
                session: self.session.clone(),
                store: self.store(),
                root: self.root.clone(),
                launchers,
                warn_after: self.settings.duration("warn_after").unwrap_or(Duration::MAX),
            };
            observers.push(Arc::new(Monitor::start(job, options)?));
        }
        #[cfg(feature = "metrics")]
        observers.push(Arc::new(crate::metrics::Publisher::start(self.rank)?));
        Ok(observers)
    }

    pub(crate) fn options_on(&self, device: Device) -> GroupOptions {
        let mut options = self.options.clone();
        options.device = device;
        options
    }

    /// This process's index in the job.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    pub fn world_size(&self) -> usize {
        self.world_size
    }

    /// This process's index on its node.
    pub fn local_rank(&self) -> usize {
        self.layout.local_rank
    }

    /// The number of ranks on this node.
    pub fn local_world_size(&self) -> usize {
        self.layout.local_world_size
    }

    /// This node's index in the job.
    pub fn node_rank(&self) -> usize {
        self.layout.node_rank
    }

    /// The number of nodes.
    pub fn nnodes(&self) -> usize {
        self.layout.nnodes
    }

    /// How many times the launcher has restarted the job.
    pub fn attempt(&self) -> usize {
        self.attempt
    }

    /// Whether this rank was started after the job's world had formed, and was admitted by
    /// [`Group::grow`]. Its rank here is then its global one, and the sizes here are those that its
    /// launcher knew; ask the world for today's.
    pub fn is_newcomer(&self) -> bool {
        self.is_newcomer
    }

    /// Keys that only the ranks of this rendezvous see; none is left from an earlier one.
    pub fn store(&self) -> Arc<dyn Store> {
        self.store.clone()
    }

    /// Where the store listens, if it is a TCP store.
    pub fn master(&self) -> Option<&Endpoint> {
        self.master.as_ref()
    }

    /// What connections between this job's ranks prove.
    pub fn credentials(&self) -> &Credentials {
        &self.options.credentials
    }

    /// The address that this rank listens on and gives to its peers.
    pub fn address(&self) -> IpAddr {
        self.options.address
    }

    /// This host's name.
    pub fn host(&self) -> &str {
        &self.options.host
    }

    /// The settings in force.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// The settings in the form that [`Group::connect`] takes, with no device.
    pub fn options(&self) -> &GroupOptions {
        &self.options
    }
}

/// The [`Group`] of all ranks, which it dereferences to, and the [`Job`] behind it.
#[derive(Clone, Debug)]
pub struct World {
    // Dropped first: peers must see this rank leave before it lingers for them.
    group: Group,
    job: Job,
    pub(crate) backends: Backends,
}

impl World {
    pub(crate) const NAME: &str = "world";

    /// The same job, with a `group` that has come of this one by shrinking or growing.
    pub(crate) fn with_group(&self, group: Group) -> Self {
        Self { group, job: self.job.clone(), backends: self.backends.clone() }
    }

    /// The group of all ranks. A clone keeps the store alive too.
    pub fn group(&self) -> &Group {
        &self.group
    }

    /// This rank's place on its node, the store and the settings.
    pub fn job(&self) -> &Job {
        &self.job
    }

    /// This rank's device: [`Device::Host`] unless the backend is a GPU one.
    pub fn device(&self) -> Device {
        self.group.options().device
    }
}

impl Deref for World {
    type Target = Group;

    fn deref(&self) -> &Group {
        &self.group
    }
}
