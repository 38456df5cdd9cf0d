//! How a launcher opens the job's keys.

use std::sync::Arc;

use dist_core::{PrefixStore, Result, Store};
use dist_store::{TcpServer, TcpStore};

use super::history::{History, Terms};
use super::inbox::{Card, register};
use super::{Joining, Node};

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

    pub(super) fn on_tcp(store: TcpStore, server: Option<TcpServer>) -> Result<Option<Self>> {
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
        Err(dist_core::Error::new(dist_core::ErrorKind::Unavailable, message))
    }

    #[cfg(feature = "etcd")]
    fn open_etcd(&mut self, url: &str) -> Result<Opened> {
        let mut settings = self.settings.clone();
        settings.set("timeout", &self.join_timeout.as_secs_f64().to_string())?;
        let store = dist_etcd::EtcdStore::connect(url, &self.client.credentials, &settings)?;
        let members = dist_env::Rendezvous::etcd_members(url)?;
        let is_local = members.iter().all(|member| dist_net::means_loopback(&member.host));
        let advertised = settings.get("advertise_addr").filter(|it| super::host::is_this_host(it));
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
}
