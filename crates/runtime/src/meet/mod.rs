//! The rendezvous: open the job's store, call the roll, and work out what no launcher told.

mod address;
mod claims;
#[cfg(feature = "etcd")]
mod etcd;
mod exit;
mod hosted;
mod layout;
mod over_mpi;
mod supervised;
mod tcp;
mod this_node;

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use dist_core::auth::Credentials;
use dist_core::membership::{Leases, Supervision};
use dist_core::{
    Backends, Error, ErrorKind, GroupOptions, MemoryStore, PrefixStore, Result, RollCall, Store,
    log,
};
use dist_env::{
    DEFAULT_JOB_ID, Endpoint, Environment, Identity, Rendezvous, Secret, Settings, StoreHost,
};
use dist_store::FileStore;

pub(crate) use self::hosted::HostedStore;
pub(crate) use self::layout::Layout;
use self::layout::{Place, RankInfo};
pub(crate) use self::over_mpi::identity_from_mpi;
use crate::Job;

/// Set by the launcher for a rank that it starts after the world has formed.
pub(crate) const NEWCOMER: &str = "DIST_NEWCOMER";

/// Where a rank meets the others.
pub(crate) enum Way {
    /// Where its launcher and settings say.
    Own,
    /// Likewise, but it is the launcher too, so the store has started and may have ended.
    AsLauncher,
    /// On a store that all ranks share already.
    Through(Arc<dyn Store>),
    /// Where its settings say, with ranks of other jobs.
    Joint,
}

/// One rank's way into a job.
struct Meeting<'a> {
    me: &'a Identity,
    settings: &'a Settings,
    credentials: Credentials,
    host: String,
    /// The `advertise_addr` setting, resolved.
    chosen_address: Option<IpAddr>,
    /// Of the world that this rank will form, if any.
    terms: Option<String>,
    way: &'a Way,
    /// The prefix of the launchers' keys, if this is their job and their store.
    launcher_keys: Option<String>,
    is_newcomer: bool,
    /// Whether a store that this rank hosts must listen beyond loopback, whatever it is called here.
    spans_hosts: bool,
    started: Instant,
}

/// The outcome of a roll call.
struct Met {
    store: Arc<dyn Store>,
    session: String,
    place: Place,
    /// A TCP store's address, and all its keys.
    master: Option<(Endpoint, Arc<dyn Store>)>,
    /// Whether the store is a server of ours, which warns if it is open to the network.
    warns: bool,
    server: Option<Arc<HostedStore>>,
    supervision: Supervision,
}

pub(crate) fn join(
    env: &Environment,
    settings: Settings,
    me: &Identity,
    way: Way,
    backends: Option<&Backends>,
) -> Result<Job> {
    let given = if let Way::Through(store) = &way { Some(store.clone()) } else { None };
    let rendezvous = match given {
        Some(_) => None,
        None if over_mpi::is_asked_for(env, &settings, me) => Some(Rendezvous::Mpi),
        None => Some(Rendezvous::resolve(env, &settings, me)?),
    };
    // A meeting that has a private channel makes a fresh token, and a world of one needs none.
    let makes_token = matches!(rendezvous, Some(Rendezvous::Mpi | Rendezvous::ThisNode));
    let launcher_keys = Rendezvous::launcher_keys(env, &settings, me).filter(|_| given.is_none());
    let is_newcomer = launcher_keys.is_some() && env.get(NEWCOMER).is_some();
    let secret = ((me.world_size > 1 || launcher_keys.is_some()) && !makes_token)
        .then(|| Secret::load(env, &settings))
        .transpose()?;
    let check_secret = |loopback_only| secret.iter().try_for_each(|it| it.check(loopback_only));
    let job_id = me.job_id.as_deref().unwrap_or(DEFAULT_JOB_ID);
    let [deterministic, check_device_calls] =
        ["deterministic", "check_device_calls"].map(|key| settings.is_on(key));
    let mut meeting = Meeting {
        me,
        settings: &settings,
        credentials: match &secret {
            Some(secret) => secret.credentials(job_id),
            None => Credentials::new(job_id, settings.token()),
        },
        host: settings.get("host_name").map_or_else(dist_launch::host_name, str::to_owned),
        chosen_address: settings.get("advertise_addr").map(address::named).transpose()?,
        terms: backends.map(|it| it.terms(deterministic, check_device_calls)),
        way: &way,
        launcher_keys,
        is_newcomer,
        spans_hosts: Rendezvous::spans_hosts(env, me)
            && secret.as_ref().is_some_and(Secret::guards_network),
        started: Instant::now(),
    };
    meeting.credentials.encrypt = settings.is_on("encrypt");
    meeting.credentials.is_joint = meeting.is_joint();
    let met = match rendezvous {
        None | Some(Rendezvous::Alone) => {
            meeting.through(given.unwrap_or_else(|| Arc::new(MemoryStore::new())))
        }
        Some(Rendezvous::Tcp(endpoint, host)) => {
            // On PyTorch's store, as on a file, this rank first answers the roll call, so that the
            // others do not wait for it.
            check_secret(host == StoreHost::Torch || dist_net::means_loopback(&endpoint.host))?;
            meeting.over_tcp(&endpoint, host)
        }
        Some(Rendezvous::File(path)) => {
            meeting.through(Arc::new(FileStore::join(path, settings.timeout())?))
        }
        #[cfg(feature = "etcd")]
        Some(Rendezvous::Etcd(members)) => {
            let is_local = members.iter().all(|member| dist_net::means_loopback(&member.host));
            check_secret(is_local)?;
            meeting.over_etcd(is_local)
        }
        #[cfg(not(feature = "etcd"))]
        Some(Rendezvous::Etcd(_)) => Err(Error::new(
            ErrorKind::Unavailable,
            "this program was built without etcd; turn on the feature `etcd` of dist-runtime, or \
             of dist-cli for distctl",
        )),
        Some(Rendezvous::ThisNode) => meeting.on_this_node(),
        Some(_) => meeting.over_mpi(),
    };
    let met = met.map_err(during_rendezvous)?;
    match backends {
        Some(_) => meeting.register(&met)?,
        None => met.supervision.finish_init(me.rank)?,
    }
    let Met { store, session, place, master, warns, server, supervision } = met;

    let mut options = GroupOptions::default();
    options.timeout = settings.timeout();
    options.deterministic = deterministic;
    options.check_device_calls = check_device_calls;
    options.flight_dir = settings.get("flight_dir").map(Into::into);
    options.flight_calls = settings.get("flight_calls").and_then(|calls| calls.parse().ok());
    options.params = settings.params();
    options.address = match meeting.chosen_address.or(place.address.map(dist_net::untranslated)) {
        Some(address) => address,
        None if place.one_network => Ipv4Addr::LOCALHOST.into(),
        None => address::of_this_host(&meeting.host).or_else(|unknown| {
            me.master_addr.as_deref().and_then(address::towards).ok_or(unknown)
        })?,
    };
    let loopback_only = dist_net::is_loopback(options.address);
    check_secret(loopback_only)?;
    if me.rank == 0 {
        secret.iter().for_each(Secret::warn_if_absent);
        if meeting.credentials.insecure && !loopback_only && !warns {
            let address = options.address;
            log::warn!(
                "this job listens on {address} with no token, so whoever reaches it can join"
            );
        }
    }
    options.credentials = meeting.credentials;
    options.host = meeting.host;
    let Identity { rank, world_size, attempt, .. } = *me;
    let layout = place.layout;
    tracing::debug!(rank, world_size, ?layout, address = %options.address, "met the other ranks");
    let (master, root) = master.unzip();
    Ok(Job {
        rank,
        world_size,
        attempt,
        layout,
        master,
        settings,
        options,
        store,
        root,
        session,
        has_same_terms: place.same_terms,
        server,
        supervision,
        is_newcomer,
    })
}

fn during_rendezvous(error: Error) -> Error {
    let names_a_rank = error.peer().is_some()
        && !matches!(error.kind(), ErrorKind::Mismatch | ErrorKind::Unauthorized);
    if names_a_rank { error.with_call("init", None) } else { error }
}

impl Meeting<'_> {
    fn is_joint(&self) -> bool {
        matches!(self.way, Way::Joint)
    }

    /// For a rank that is claimed twice or sizes that differ, where the usual advice is wrong.
    fn advice(&self) -> Option<&'static str> {
        self.is_joint().then_some(crate::joint::NUMBERING)
    }

    /// Meets on a store that tells nothing about the network.
    fn through(&self, store: Arc<dyn Store>) -> Result<Met> {
        self.through_supervised(store, Supervision::default())
    }

    fn through_supervised(&self, store: Arc<dyn Store>, supervision: Supervision) -> Result<Met> {
        let (keys, info) = (self.rendezvous_keys(store.clone()), RankInfo::new(self, None));
        let early_loss = supervision.early_loss();
        let leases = self.leases(store.clone(), &supervision);
        let roll_call = self.roll_call(&keys).until(&early_loss).with_leases(leases.as_deref());
        let (session, place) = roll_call.run(info, |ranks| layout::assign(&ranks))?;
        let store = self.session_keys(store, &session);
        Ok(Met { store, session, place, master: None, warns: false, server: None, supervision })
    }

    /// The keys on which this job's ranks look for each other.
    ///
    /// They hold no attempt number, since torchrun's agents can disagree on it. A roll call is
    /// not misled by an earlier one's keys, and each gets [keys of its own](Self::session_keys).
    fn rendezvous_keys(&self, store: Arc<dyn Store>) -> PrefixStore {
        PrefixStore::new(format!("dist/{}/init", self.credentials.job_id), store)
    }

    fn session_keys(&self, store: Arc<dyn Store>, session: &str) -> Arc<dyn Store> {
        Arc::new(PrefixStore::new(format!("dist/{}/{session}", self.credentials.job_id), store))
    }

    /// Where a rank's lease in a roll call is the one among that session's keys.
    fn leases(&self, store: Arc<dyn Store>, supervision: &Supervision) -> Option<Box<dyn Store>> {
        let keys = PrefixStore::new(format!("dist/{}", self.credentials.job_id), store);
        (supervision.leases != Leases::None).then(|| Box::new(keys) as _)
    }

    fn roll_call<'a>(&'a self, store: &'a dyn Store) -> RollCall<'a> {
        RollCall::new(store, self.me.rank, self.me.world_size, &self.host, self.time_left())
            .warn_after(self.settings.duration("warn_after").unwrap_or(Duration::MAX))
    }

    /// Counted down in whole seconds, because errors quote it.
    fn time_left(&self) -> Duration {
        let spent = Duration::from_secs(self.started.elapsed().as_secs());
        self.settings.timeout().saturating_sub(spent)
    }
}
