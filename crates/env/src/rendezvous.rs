//! Where the ranks of a job meet.

use std::fmt;
use std::net::Ipv6Addr;
use std::path::PathBuf;

use dist_core::Result;

use crate::{Environment, Identity, Launcher, Settings, config_error};

/// A host's name or IP address, and a port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    /// The name or address. An IPv6 address has no brackets.
    pub host: String,
    /// The TCP port.
    pub port: u16,
}

impl Endpoint {
    /// Reads `host:port` or `[::1]:port`; with a `default_port`, also a host alone.
    pub fn parse(text: &str, default_port: Option<u16>) -> Result<Self> {
        let text = text.trim();
        refuse_login(text)?;
        let bad = |why| config_error(format!("{text:?} {why}; write HOST:PORT, or [::1]:PORT"));
        let (host, port) = match text.rsplit_once(':') {
            Some((host, port)) if parse_host(text).is_none() => {
                (host, Some(port.parse().map_err(|_| bad("has no port from 0 to 65535"))?))
            }
            _ => (text, default_port),
        };
        Ok(Self {
            host: parse_host(host).ok_or_else(|| bad("has no host name or IP address"))?,
            port: port.ok_or_else(|| bad("has no port"))?,
        })
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

/// The error does not quote `address`, which may hold a password.
fn refuse_login(address: &str) -> Result<()> {
    let message = "(hidden) has a login; give etcd's as etcd.user and etcd.password";
    if address.contains('@') { Err(config_error(message)) } else { Ok(()) }
}

/// A host name or IP address with no port, less any brackets.
pub(crate) fn parse_host(text: &str) -> Option<String> {
    let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
    let is_name = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '.' | '_');
    let valid = bare.parse::<Ipv6Addr>().is_ok() || (!text.is_empty() && text.chars().all(is_name));
    valid.then(|| bare.to_owned())
}

/// Which process serves a job's TCP store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum StoreHost {
    /// The job's own rank 0.
    Rank0,
    /// `distctl run`, `spawn` or `distctl store serve`.
    External,
    /// PyTorch, such as torchrun's agent.
    Torch,
}

/// How the ranks of a job find each other.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Rendezvous {
    /// A world of one needs nobody.
    Alone,
    /// Through a TCP store.
    Tcp(Endpoint, StoreHost),
    /// Through a file that all ranks can reach.
    File(PathBuf),
    /// Through the etcd cluster that has these members.
    Etcd(Vec<Endpoint>),
    /// All ranks are children of one `mpirun` on this node, which gave no address.
    ThisNode,
    /// The ranks are spread over nodes by `mpirun`, which gave no address: only MPI can tell one.
    Mpi,
}

impl Rendezvous {
    /// Where the process `me` meets its peers, by the `init_method` setting or the environment.
    pub fn resolve(env: &Environment, settings: &Settings, me: &Identity) -> Result<Self> {
        if me.world_size == 1 && Self::launcher_keys(env, settings, me).is_none() {
            return Ok(Self::Alone);
        }
        let endpoint = match Self::from_url(settings.get("init_method").unwrap_or("env://"))? {
            Some(Self::Tcp(endpoint, _)) => endpoint,
            Some(other) => return Ok(other),
            None => match (&me.master_addr, me.launcher) {
                (None, Some(launcher)) if launcher.is_for_mpi() => {
                    return Ok(if me.nnodes == Some(1) { Self::ThisNode } else { Self::Mpi });
                }
                _ => master(env, me)?,
            },
        };
        let host = match settings.get("store_host") {
            Some("external") => StoreHost::External,
            Some("torch") => StoreHost::Torch,
            _ => launchers_store(env, me, &endpoint).unwrap_or(StoreHost::Rank0),
        };
        Ok(Self::Tcp(endpoint, host))
    }

    /// Whether `env` shows that some ranks of the job of `me` are on other hosts.
    pub fn spans_hosts(env: &Environment, me: &Identity) -> bool {
        // Older Kubeflow gives only a rank and a size, to one rank in each pod.
        let is_kubeflow = env.has("KUBERNETES_SERVICE_HOST")
            && env.get("HOSTNAME").is_some_and(|pod| pod.ends_with("-master-0"));
        match (me.nnodes, me.local_world_size) {
            (Some(nnodes), _) => nnodes > 1,
            (_, Some(here)) => here < me.world_size,
            _ => is_kubeflow,
        }
    }

    /// The prefix of the keys of `distctl run`, if `me` is the rank that it started and will meet
    /// the others on its store.
    #[doc(hidden)]
    pub fn launcher_keys(env: &Environment, settings: &Settings, me: &Identity) -> Option<String> {
        let (keys, store) = (env.get("DIST_LAUNCHER_KEYS")?, env.get("DIST_LAUNCHER_STORE")?);
        let is_its_store =
            match Self::from_url(settings.get("init_method").unwrap_or("env://")).ok()? {
                None => master(env, me).ok()?.to_string() == store,
                Some(Self::Tcp(endpoint, _)) => endpoint.to_string() == store,
                Some(etcd @ Self::Etcd(_)) => Self::from_url(store) == Ok(Some(etcd)),
                Some(_) => false,
            };
        (me.launcher == Some(Launcher::Torchrun) && is_its_store).then(|| keys.to_owned())
    }

    /// The members in `etcd://HOST:PORT,HOST:PORT`. A port that is left out is 2379.
    pub fn etcd_members(url: &str) -> Result<Vec<Endpoint>> {
        match Self::from_url(url)? {
            Some(Self::Etcd(members)) => Ok(members),
            _ => Err(config_error(format!("{url:?} names no etcd; write etcd://HOST:PORT,..."))),
        }
    }

    /// Reads an init method. `None` is `env://`.
    pub(crate) fn from_url(url: &str) -> Result<Option<Self>> {
        let bad = |why: &str| config_error(format!("{url:?} {why}"));
        let (scheme, rest) = url.split_once("://").unwrap_or_default();
        if !scheme.eq_ignore_ascii_case("file") {
            refuse_login(url)?;
        }
        // The query is not quoted, since it may hold a password.
        if let Some((start, _)) = url.split_once('?') {
            let rest = match scheme.eq_ignore_ascii_case("etcd") {
                true => "DIST_JOB_ID and the etcd.* settings",
                false => "the rank and the world size",
            };
            let message = format!("\"{start}?...\" has a query; give {rest} separately");
            return Err(config_error(message));
        }
        match scheme.to_lowercase().as_str() {
            "env" if rest.is_empty() => Ok(None),
            "tcp" => match Endpoint::parse(rest.trim_end_matches('/'), None)? {
                Endpoint { port: 0, .. } => Err(bad("has port 0, which other ranks cannot find")),
                endpoint => Ok(Some(Self::Tcp(endpoint, StoreHost::Rank0))),
            },
            "file" if rest.starts_with('/') => Ok(Some(Self::File(rest.into()))),
            "file" => Err(bad("needs an absolute path, as in file:///shared/job1")),
            "etcd" => {
                let members = rest.trim_end_matches('/').split(',');
                let members = members.map(|member| match Endpoint::parse(member, Some(2379))? {
                    Endpoint { port: 0, .. } => Err(bad("has port 0; give etcd's client port")),
                    member => Ok(member),
                });
                Ok(Some(Self::Etcd(members.collect::<Result<_>>()?)))
            }
            _ => Err(bad("is no init method; write env://, tcp://HOST:PORT, file:///PATH or \
                 etcd://HOST:PORT,...")),
        }
    }
}

fn master(env: &Environment, me: &Identity) -> Result<Endpoint> {
    let missing = |name: &str, fix: &str| {
        let (rank, size) = (me.rank, me.world_size);
        config_error(format!(
            "{name} is not set, so rank {rank} of {size} cannot find the others; set it to {fix} \
             on every rank, or set DIST_INIT_METHOD"
        ))
    };
    let mut host = me.master_addr.clone().ok_or_else(|| missing("MASTER_ADDR", "rank 0's host"))?;
    let port =
        me.master_port.ok_or_else(|| missing("MASTER_PORT", "one free port of that host"))?;
    // A Slurm step on one node has no reason to listen on the network.
    if me.nnodes == Some(1) && env.get("MASTER_ADDR").is_none() {
        host = "127.0.0.1".into();
    }
    Ok(Endpoint { host, port })
}

/// A launcher's claim to serve the store holds only for the address that it exported.
fn launchers_store(env: &Environment, me: &Identity, endpoint: &Endpoint) -> Option<StoreHost> {
    let exported = Endpoint { host: me.master_addr.clone()?, port: me.master_port? };
    if exported != *endpoint {
        None
    } else if env.get("DIST_LAUNCHER_STORE") == Some(&exported.to_string()) {
        Some(StoreHost::External)
    } else {
        env.get("TORCHELASTIC_USE_AGENT_STORE")?
            .eq_ignore_ascii_case("true")
            .then_some(StoreHost::Torch)
    }
}
