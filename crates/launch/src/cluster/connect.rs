//! How a launcher reaches the job's store, and hosts it if that falls to it.

use std::net::{ToSocketAddrs, UdpSocket};
use std::sync::Arc;
use std::time::{Duration, Instant};

use dist_core::{Error, ErrorKind, PrefixStore, Result, Store};
use dist_env::Endpoint;
use dist_store::{TcpServer, TcpStore};

use super::history::{History, Terms};
use super::inbox::{Card, register};
use super::{Joining, Node};

/// How long a node that could host the store dials before it tries to host again.
const TURN: Duration = Duration::from_secs(1);

/// A store on which this job has not ended.
pub(crate) struct Opened {
    pub(super) keys: PrefixStore,
    pub(super) prefix: String,
    pub(super) history: History,
    /// The same store, unless it is etcd.
    pub(super) tcp: Option<Arc<TcpStore>>,
    /// The job's store or, beside etcd, one for PyTorch workers.
    pub(super) server: Option<TcpServer>,
}

impl Opened {
    /// The keys of the job with this `index` among those that have had the store.
    fn on(store: Arc<dyn Store>, index: usize) -> Result<Option<Self>> {
        let prefix = format!("launch/{index}");
        let (keys, mut history) = (PrefixStore::new(&prefix, store), History::default());
        history.catch_up(&keys)?;
        Ok((!history.has_ended).then_some(Self { keys, prefix, history, tcp: None, server: None }))
    }

    fn on_tcp(store: TcpStore, server: Option<TcpServer>) -> Result<Option<Self>> {
        let store = Arc::new(store);
        let Some(opened) = Self::on(store.clone(), 0)? else { return Ok(None) };
        if server.is_none() {
            store.hold()?;
        }
        Ok(Some(Self { tcp: Some(store), server, ..opened }))
    }
}

impl Joining {
    /// Opens the store and makes this launcher known there.
    pub(crate) fn arrive(mut self) -> Result<(Self, Opened, Node)> {
        let opened = match self.position.etcd.clone() {
            Some(url) => self.open_etcd(&url)?,
            None => self.open_tcp()?,
        };
        let position = &mut self.position;
        if let Some(server) = &opened.server {
            position.master.port = server.local_addr().port();
            position.rank = opened.tcp.as_ref().map_or(position.rank, |_| Some(0));
        }
        let (least, most) = (position.least, position.most);
        let card = Card {
            host: self.host.clone(),
            pid: std::process::id(),
            nproc: self.nproc,
            node_rank: position.rank,
            terms: (!position.joins).then_some(Terms {
                least,
                most,
                max_restarts: self.max_restarts,
            }),
            max_failures: self.max_failures,
            grace: self.grace,
            join_timeout: self.join_timeout,
            pytorch_store: opened.tcp.is_none().then(|| position.master.to_string()),
        };
        let node = register(&opened.keys, card)?;
        Ok((self, opened, node))
    }

    #[cfg(not(feature = "etcd"))]
    fn open_etcd(&mut self, _: &str) -> Result<Opened> {
        let message = "this launcher was built without etcd; turn on the feature `etcd` of \
                       dist-cli or dist-launch";
        Err(Error::new(ErrorKind::Unavailable, message))
    }

    #[cfg(feature = "etcd")]
    fn open_etcd(&mut self, url: &str) -> Result<Opened> {
        let mut settings = self.settings.clone();
        settings.set("timeout", &self.join_timeout.as_secs_f64().to_string())?;
        let store = dist_etcd::EtcdStore::connect(url, &self.client.credentials, &settings)?;
        let members = dist_env::Rendezvous::etcd_members(url)?;
        let is_local = members.iter().all(|member| dist_net::means_loopback(&member.host));
        let advertised = settings.get("advertise_addr").filter(|it| is_this_host(it));
        self.position.master.host = match (advertised, store.local_ip()) {
            (Some(host), _) => host.into(),
            // A member's name resolves to loopback on its own host.
            (_, ip) if ip.is_loopback() && !is_local => crate::host_name(),
            (_, ip) => ip.to_string(),
        };
        let server = TcpServer::bind_for_master(&self.position.master.host, 0, &self.server)?;
        let (store, mut index) = (Arc::new(store), 0);
        loop {
            match Opened::on(store.clone(), index)? {
                Some(opened) => return Ok(Opened { server: Some(server), ..opened }),
                None => index += 1,
            }
        }
    }

    fn open_tcp(&self) -> Result<Opened> {
        let (position, timeout) = (&self.position, self.join_timeout);
        let Endpoint { host, port } = &position.master;
        let began = Instant::now();
        loop {
            let left = timeout.saturating_sub(began.elapsed());
            let mut server = None;
            if position.hosts.unwrap_or_else(|| is_this_host(host)) {
                match TcpServer::bind_for_master(host, *port, &self.server) {
                    Ok(bound) => server = Some(bound),
                    // Another launcher on this host came first.
                    Err(error)
                        if position.hosts.is_none() && error.kind() == ErrorKind::Unavailable => {}
                    Err(error) => return Err(error),
                }
            }
            let port = server.as_ref().map_or(*port, |server| server.local_addr().port());
            // Under Kubernetes even this host's own name may resolve only later.
            let dial_for = if position.hosts.is_none() { left.min(TURN) } else { left };
            match TcpStore::connect_within(host, port, &self.client, dial_for) {
                Ok(store) if store.is_pytorch() => {
                    let message = format!(
                        "the store at {} is PyTorch's; start every node with distctl run, on a \
                         free port",
                        position.master
                    );
                    return Err(Error::new(ErrorKind::Config, message));
                }
                // The last job on this port may be about to close its store.
                Ok(store) => match Opened::on_tcp(store, server) {
                    Ok(Some(opened)) => return Ok(opened),
                    Err(error) if error.kind() != ErrorKind::PeerLost => return Err(error),
                    _ => {}
                },
                Err(error) if error.kind() != ErrorKind::Timeout => return Err(error),
                Err(_) => {}
            }
            if began.elapsed() >= timeout {
                let what =
                    if position.joins { "found no job to join" } else { "node 0 did not join" };
                let message = format!(
                    "{what} within {timeout:?}: no store of a running job answered at {}; check \
                     the address, and that its launcher has started",
                    position.master
                );
                return Err(Error::new(ErrorKind::Timeout, message));
            }
            std::thread::sleep(Duration::from_millis(50));
        }
    }
}

fn is_this_host(host: &str) -> bool {
    (host, 0).to_socket_addrs().is_ok_and(|mut all| all.any(|own| UdpSocket::bind(own).is_ok()))
}
