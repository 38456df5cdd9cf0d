//! A store server that lives inside rank 0.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use dist_core::{Result, Store};
use dist_env::Endpoint;
use dist_store::{ServerOptions, TcpServer, TcpStore};

use crate::lock;

/// Worlds of one process that name one address share its server. Otherwise the world that owned
/// the server would, when dropped, wait for the other.
static SERVERS: Mutex<Vec<(Endpoint, Weak<Hosted>)>> = Mutex::new(Vec::new());

/// A server that lingers for its users when dropped.
#[derive(Debug)]
pub(super) struct Hosted {
    server: Option<TcpServer>,
    pub(super) port: u16,
    linger: Duration,
    all_hold: AtomicBool,
}

impl Hosted {
    pub(super) fn at(
        at: &Endpoint,
        options: &ServerOptions,
        linger: Duration,
    ) -> Result<Arc<Self>> {
        let mut servers = lock(&SERVERS);
        servers.retain(|(_, server)| server.strong_count() > 0);
        let mut here = servers.iter().filter(|(endpoint, _)| endpoint == at);
        if let Some(server) = here.find_map(|(_, server)| server.upgrade()) {
            return Ok(server);
        }
        let server = TcpServer::bind_for_master(&at.host, at.port, options)?;
        let port = server.local_addr().port();
        let this = Arc::new(Self { server: Some(server), port, linger, all_hold: false.into() });
        servers.push((Endpoint { host: at.host.clone(), port }, Arc::downgrade(&this)));
        Ok(this)
    }

    /// From now on a client that is no holder belongs to a later world, and need not be waited for.
    pub(super) fn all_users_hold(&self) {
        self.all_hold.store(true, Ordering::Relaxed);
    }
}

impl Drop for Hosted {
    fn drop(&mut self) {
        let stopped = self.server.take().map(|server| match self.all_hold.get_mut() {
            true => server.shutdown_after_holders(self.linger),
            false => server.shutdown(self.linger),
        });
        if let Some(Err(error)) = stopped {
            tracing::warn!("{error}");
        }
    }
}

/// A client, and the server behind it if this rank hosts that.
#[derive(Debug)]
pub(super) struct Link {
    // Dropped first, or the server would linger for it.
    pub(super) client: TcpStore,
    pub(super) server: Option<Arc<Hosted>>,
}

impl Store for Link {
    forward_all_but_get!(client);

    fn get(&self, key: &str, timeout: Duration) -> Result<Vec<u8>> {
        self.client.get(key, timeout)
    }
}
