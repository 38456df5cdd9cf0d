//! Describing a member before it joins.

use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use dist_core::Result;
use dist_core::auth::Credentials;
use dist_env::{DEFAULT_JOB_ID, Environment, Secret, Settings};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::limits::MEMBERS;
use crate::method::{Handler, check_name, erase};
use crate::terms::Terms;
use crate::{Context, HandlerError, Member, Method, Role, Roles, invalid};

#[derive(Clone, Debug)]
pub(crate) struct Config {
    pub(crate) terms: Terms,
    pub(crate) credentials: Credentials,
    pub(crate) threads: usize,
    pub(crate) timeout: Duration,
    pub(crate) join_timeout: Duration,
    pub(crate) keepalive: Duration,
    pub(crate) spin: Duration,
    pub(crate) port_range: Option<dist_core::PortRange>,
}

/// A member that has yet to [`connect`](Self::connect) or [`join`](Self::join). Made by
/// [`Rpc::builder`](crate::Rpc::builder), and usable any number of times.
#[derive(Clone)]
#[must_use]
pub struct Builder {
    role: Role,
    rank: usize,
    group: String,
    pub(crate) config: Config,
    pub(crate) address: Option<IpAddr>,
    pub(crate) handlers: Vec<(String, Handler)>,
}

impl Builder {
    pub(crate) fn new(role: Role, rank: usize, roles: Roles) -> Self {
        let config = Config {
            terms: Terms { roles, dynamic: false, restartable_master: false, encrypt: true },
            credentials: Credentials::default(),
            threads: 16,
            timeout: Duration::from_secs(180),
            join_timeout: Duration::from_secs(1800),
            keepalive: Duration::from_secs(30),
            spin: Duration::from_micros(200),
            port_range: None,
        };
        Self { role, rank, group: role.to_string(), config, address: None, handlers: Vec::new() }
    }

    /// The name that all of this role share. Default: `server`, `client` or `worker`.
    pub fn group(self, name: impl Into<String>) -> Self {
        Self { group: name.into(), ..self }
    }

    /// Lets clients and servers other than the master leave and come back, and further servers
    /// join, at any time. Every member must choose the same. By default, all join at the start.
    ///
    /// Calls to a server that is away fail with `PeerLost`, and later ones reach its new process. A
    /// server is added with the same `Roles` and a rank beyond them.
    ///
    /// | | a restarted server | an added server |
    /// |---|---|---|
    /// | global rank | the same | `total() + rank - servers` |
    /// | `Router`, `servers_for` | counted | not counted |
    /// | rounds and `register` | those that include it fail with `PeerLost` | go on without it |
    ///
    /// If the rank still has a process, a newcomer gets `Mismatch`, unless that process is silent
    /// for 5 s or `keepalive`. It is then replaced, and shuts down if it wakes.
    pub fn dynamic(mut self) -> Self {
        self.config.terms.dynamic = true;
        self
    }

    /// Like [`dynamic`](Self::dynamic), and the master can restart too: the others join its next
    /// process, and their [`shutdown`](crate::Rpc::shutdown) waits for one. Every member must
    /// choose the same. By default, a new master begins a new world.
    ///
    /// It comes back at the same host name and port with `connect`, and anywhere with `join` if the
    /// store outlives it. A paused master is not replaced. While it is away, calls between the
    /// others go on and joins wait. Rounds that include a member which has joined again fail.
    pub fn restartable_master(mut self) -> Self {
        self.config.terms.restartable_master = true;
        self.dynamic()
    }

    /// The job's id and token, which every connection proves.
    ///
    /// With no token and no `insecure` here, the settings give it, as they do for `init`:
    /// `DIST_TOKEN`, or else the user's secret. `DIST_JOB_ID` then fills in an empty id.
    pub fn credentials(mut self, credentials: Credentials) -> Self {
        self.config.credentials = credentials;
        self
    }

    /// The address to listen on and to give to peers. Default: with [`connect`](Self::connect),
    /// the one that reaches the master; with [`join`](Self::join), loopback.
    pub fn address(self, address: IpAddr) -> Self {
        Self { address: Some(address), ..self }
    }

    /// How many handlers run at once, at each depth of nested calls. Default: 16.
    pub fn threads(mut self, threads: usize) -> Self {
        self.config.threads = threads;
        self
    }

    /// The deadline of each call, barrier and all-gather. Default: 180 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.config.timeout = timeout;
        self
    }

    /// How long to wait for the other members at the start. Default: 1800 s.
    pub fn join_timeout(mut self, timeout: Duration) -> Self {
        self.config.join_timeout = timeout;
        self
    }

    /// How soon a peer behind a cut network counts as lost. Default: 30 s.
    pub fn keepalive(mut self, time: Duration) -> Self {
        self.config.keepalive = time;
        self
    }

    /// How long a waiting thread stays awake before it sleeps. Zero saves CPU time and makes
    /// small calls several times slower. Default: 200 µs.
    pub fn spin(mut self, time: Duration) -> Self {
        self.config.spin = time;
        self
    }

    /// Like [`Agent::expose`](crate::Agent::expose), but in place before anyone can call.
    pub fn expose<A: DeserializeOwned, R: Serialize>(
        mut self,
        method: &Method<A, R>,
        handler: impl Fn(&Context<'_>, A) -> Result<R, HandlerError> + Send + Sync + 'static,
    ) -> Self {
        self.handlers.push((method.name().to_owned(), erase(handler)));
        self
    }

    /// A copy whose credentials are complete, for a member whose store is or is not `on_loopback`.
    pub(crate) fn with_secret(&self, on_loopback: bool) -> Result<Self> {
        let (mut this, env) = (self.clone(), Environment::current());
        let settings = Settings::load(&env).inspect(Settings::apply_log_level);
        this.config.port_range = settings.as_ref().ok().and_then(Settings::port_range);
        let credentials = &mut this.config.credentials;
        if credentials.token.is_none() && !credentials.insecure {
            let settings = settings?;
            let secret = Secret::load(&env, &settings)?;
            secret.check(on_loopback && self.address.is_none_or(dist_net::is_loopback))?;
            secret.warn_if_absent();
            let given = Some(&*credentials.job_id).filter(|id| !id.is_empty());
            let job_id = given.or(settings.get("job_id")).unwrap_or(DEFAULT_JOB_ID);
            let mut complete = secret.credentials(job_id);
            complete.encrypt &= credentials.encrypt;
            *credentials = complete;
        }
        this.config.terms.encrypt = credentials.encrypt;
        Ok(this)
    }

    /// Checks what can be checked alone.
    pub(crate) fn member(&self) -> Result<Member> {
        let Self { role, rank, .. } = *self;
        let roles = self.config.terms.roles;
        check_name("group", &self.group)?;
        if roles.total() > MEMBERS {
            return Err(invalid(format!("{roles} are over the limit of {MEMBERS} members")));
        }
        let global_rank = self.config.terms.global_rank(role, rank)?;
        if roles.clients > 0 && roles.servers == 0 {
            return Err(invalid("clients need at least one server"));
        }
        if self.config.threads == 0 {
            return Err(invalid("handlers need at least one thread"));
        }
        Ok(Member { role, group: self.group.clone(), rank, global_rank })
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Builder({}_{} among {})", self.group, self.rank, self.config.terms)
    }
}
