//! How a launcher reaches the job's TCP store, and hosts it if that falls to it.

use std::time::{Duration, Instant};

use dist_core::auth::random_id;
use dist_core::{Error, ErrorKind, Result, Store, log};
use dist_env::Endpoint;
use dist_store::{TcpServer, TcpStore};

use super::Joining;
use super::connect::Opened;

/// How long a node dials before it looks again at who should host the store.
const TURN: Duration = Duration::from_secs(1);
const WARN_AFTER: Duration = Duration::from_secs(5);
const LOOPBACK: &str = "127.0.0.1";

pub(super) fn is_this_host(host: &str) -> bool {
    dist_net::resolve(host, 0).is_ok_and(|all| all.iter().any(|it| dist_net::is_own(it.ip())))
}

impl Joining {
    pub(super) fn open_tcp(&mut self) -> Result<Opened> {
        let (began, timeout) = (Instant::now(), self.join_timeout);
        let (mut server, mut has_warned) = (None, false);
        loop {
            if server.is_none() {
                server = self.listen()?;
            }
            let left = timeout.saturating_sub(began.elapsed());
            if let Some(store) = self.dial(&mut server, left.min(TURN))? {
                // The last job on this port may be about to close its store.
                match Opened::on_tcp(store, server.take()) {
                    Ok(Some(opened)) => return Ok(opened),
                    Err(error) if error.kind() != ErrorKind::PeerLost => return Err(error),
                    _ => {}
                }
            }
            if began.elapsed() >= timeout {
                let what = if self.position.joins {
                    "found no job to join"
                } else {
                    "node 0 did not join"
                };
                let message = format!("{what} within {timeout:?}: {}", self.unanswered());
                return Err(Error::new(ErrorKind::Timeout, message));
            }
            if began.elapsed() >= WARN_AFTER && !std::mem::replace(&mut has_warned, true) {
                log::warn!("still waiting: {}", self.unanswered());
            }
            std::thread::sleep(Duration::from_millis(50));
        }
    }

    /// A server, if this node hosts the store or may turn out to.
    fn listen(&self) -> Result<Option<TcpServer>> {
        let (position, Endpoint { host, port }) = (&self.position, &self.position.master);
        // Under Kubernetes even this host's own name may resolve only later.
        if !position.hosts.unwrap_or_else(|| position.volunteers || is_this_host(host)) {
            return Ok(None);
        }
        let host = if self.spans_hosts { "" } else { host };
        match TcpServer::bind_for_master(host, *port, &self.server) {
            // Another launcher on this host came first.
            Err(it) if position.hosts.is_none() && it.kind() == ErrorKind::Unavailable => Ok(None),
            bound => bound.map(Some),
        }
    }

    /// The job's store, if it answers. Drops a `server` that proves not to be it.
    fn dial(&mut self, server: &mut Option<TcpServer>, time: Duration) -> Result<Option<TcpStore>> {
        let port = server.as_ref().map_or(self.position.master.port, |it| it.local_addr().port());
        let connect = |host| TcpStore::connect_within(host, port, &self.client, time);
        let host = &self.position.master.host;
        let store = match connect(host) {
            Err(error) if error.kind() == ErrorKind::Timeout => None,
            Ok(store) if store.is_pytorch() => {
                let message = format!(
                    "the store at {} is PyTorch's; start every node with distctl run, on a free port",
                    self.position.master
                );
                return Err(Error::new(ErrorKind::Config, message));
            }
            store => Some(store?),
        };
        if server.is_none() || is_this_host(host) {
            return Ok(store);
        }
        let own = connect(LOOPBACK)?;
        if let Some(store) = store {
            let mark = format!("launch/mark/{}", random_id()?);
            own.set(&mark, b"")?;
            if store.try_get(&mark)?.is_none() && self.position.hosts.is_none() {
                *server = None;
            }
            return Ok(Some(store));
        }
        // A translated address often does not lead back from the node behind it.
        let translated = dist_net::resolve(host, port).ok().and_then(|it| Some(it.first()?.ip()));
        let needs_nobody = (self.position.hosts, self.position.least) == (Some(true), 1);
        if !(needs_nobody && translated.is_some() || super::inbox::has_arrivals(&own)?) {
            return Ok(None);
        }
        if needs_nobody {
            log::warn!("{host}:{port} does not lead back to this node, so others may not reach it");
        }
        let outward = translated.map(dist_net::untranslated).filter(|&ip| dist_net::is_own(ip));
        self.position.master.host = outward.map_or(LOOPBACK.into(), |ip| ip.to_string());
        Ok(Some(own))
    }

    fn unanswered(&self) -> String {
        let fix = match self.position.hosts {
            Some(_) => "",
            None => {
                "\n  if that is a service's or a translated address, no node knows that it is the \
                     host; give that node --rdzv-conf is_host=1 or --node-rank 0"
            }
        };
        format!(
            "no store of a running job answered at {}; check the address, any firewall, and that \
             its launcher has started{fix}",
            self.position.master
        )
    }
}
