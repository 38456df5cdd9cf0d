//! The rendezvous: open the job's store, call the roll, and work out what no launcher told.

mod address;
mod hosted;
mod layout;
mod over_mpi;
mod seats;
mod tcp;
mod this_node;

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use dist_core::auth::Credentials;
use dist_core::{
    Error, ErrorKind, GroupOptions, MemoryStore, PrefixStore, Result, RollCall, Store,
};
use dist_env::{Endpoint, Environment, Identity, Rendezvous, Settings};
use dist_store::FileStore;

pub(crate) use self::layout::Layout;
use self::layout::{Card, Place, Route};
pub(crate) use self::over_mpi::identity_from_mpi;
use crate::Job;

/// The id of a job that was given none. An empty one would let a store serve every job.
const DEFAULT_JOB: &str = "default";

/// One rank's way into a job.
struct Meeting<'a> {
    me: &'a Identity,
    settings: &'a Settings,
    credentials: Credentials,
    host: String,
    /// The `advertise_addr` setting, resolved.
    chosen_address: Option<IpAddr>,
    started: Instant,
}

/// The outcome of a roll call.
struct Met {
    store: Arc<dyn Store>,
    place: Place,
    master: Option<Endpoint>,
    /// Whether the store is a server of ours, which warns if it is open to the network.
    warns: bool,
}

pub(crate) fn join(
    env: &Environment,
    settings: Settings,
    me: &Identity,
    given: Option<Arc<dyn Store>>,
) -> Result<Job> {
    let mut meeting = Meeting {
        me,
        settings: &settings,
        credentials: Credentials::new(
            me.job_id.as_deref().unwrap_or(DEFAULT_JOB),
            settings.token(),
        ),
        host: settings.get("host_name").map_or_else(dist_launch::host_name, str::to_owned),
        chosen_address: settings.get("advertise_addr").map(address::named).transpose()?,
        started: Instant::now(),
    };
    let met = match given {
        Some(store) => meeting.through(store),
        None if over_mpi::is_asked_for(env, &settings, me) => meeting.over_mpi(),
        None => match Rendezvous::resolve(env, &settings, me)? {
            Rendezvous::Alone => meeting.through(Arc::new(MemoryStore::new())),
            Rendezvous::Tcp(endpoint, host) => meeting.over_tcp(&endpoint, host),
            Rendezvous::File(path) => {
                meeting.through(Arc::new(FileStore::join(path, settings.timeout())?))
            }
            Rendezvous::ThisNode => meeting.on_this_node(),
            _ => meeting.over_mpi(),
        },
    };
    let Met { store, place, master, warns } = met.map_err(during_rendezvous)?;

    let mut options = GroupOptions::default();
    options.timeout = settings.timeout();
    options.deterministic = settings.is_on("deterministic");
    options.check_device_calls = settings.is_on("check_device_calls");
    options.flight_dir = settings.get("flight_dir").map(Into::into);
    options.params = settings.params();
    options.address = match meeting.chosen_address.or(place.address) {
        Some(address) => address,
        None if place.one_network => Ipv4Addr::LOCALHOST.into(),
        None => address::of_this_host(&meeting.host)?,
    };
    let unguarded = meeting.credentials.token.is_none() && !options.address.is_loopback();
    if unguarded && me.rank == 0 && !warns {
        tracing::warn!(
            "this job listens on {} with no token, so whoever reaches it can join; set DIST_TOKEN \
             to the same secret on every node",
            options.address
        );
    }
    options.credentials = meeting.credentials;
    options.host = meeting.host;
    let Identity { rank, world_size, attempt, .. } = *me;
    let layout = place.layout;
    tracing::debug!(rank, world_size, ?layout, address = %options.address, "met the other ranks");
    Ok(Job { rank, world_size, attempt, layout, master, settings, options, store })
}

fn during_rendezvous(error: Error) -> Error {
    let names_a_rank = error.peer().is_some() && error.kind() != ErrorKind::Mismatch;
    if names_a_rank { error.with_call("init", None) } else { error }
}

impl Meeting<'_> {
    /// Meets on a store that tells nothing about the network.
    fn through(&self, store: Arc<dyn Store>) -> Result<Met> {
        let (session, place) = self.call_roll(&self.lobby(store.clone()), None)?;
        Ok(Met { store: self.room(store, &session), place, master: None, warns: false })
    }

    /// The keys on which this job's ranks look for each other.
    ///
    /// They hold no attempt number, since torchrun's agents can disagree on it. A roll call is
    /// not misled by an earlier one's keys, and each gets a [`room`](Self::room) of its own.
    fn lobby(&self, store: Arc<dyn Store>) -> PrefixStore {
        PrefixStore::new(format!("dist/{}/init", self.credentials.job_id), store)
    }

    fn room(&self, store: Arc<dyn Store>, session: &str) -> Arc<dyn Store> {
        Arc::new(PrefixStore::new(format!("dist/{}/{session}", self.credentials.job_id), store))
    }

    fn roll_call<'a>(&'a self, store: &'a dyn Store) -> RollCall<'a> {
        RollCall::new(store, self.me.rank, self.me.world_size, &self.host, self.time_left())
    }

    fn call_roll(&self, lobby: &dyn Store, route: Option<Route>) -> Result<(String, Place)> {
        self.roll_call(lobby).run(Card::new(self.me, route), |cards| Ok(layout::assign(&cards)))
    }

    /// Counted down in whole seconds, because errors quote it.
    fn time_left(&self) -> Duration {
        let spent = Duration::from_secs(self.started.elapsed().as_secs());
        self.settings.timeout().saturating_sub(spent)
    }
}
