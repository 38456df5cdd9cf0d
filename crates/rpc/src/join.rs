//! Finding the master through a store, and being admitted by it.
//!
//! Each world's master claims the first free key `rpc/JOB/N` for its address. Members try the keys
//! in order, and go on past a master that is dead or ending. So a store serves any number of
//! worlds, one after the other, and waiting for the next is a plain waiting get.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use dist_core::{Error, ErrorKind, Result, Store};
use dist_net::{Deadline, means_loopback};
use dist_store::{ClientOptions, ServerOptions, TcpServer, TcpStore};

use crate::master::{MasterRequest, Welcome};
use crate::net::dialing::Dialing;
use crate::node::{Membership, Node};
use crate::roster::MemberInfo;
use crate::{Builder, Member, Rpc};
use dist_core::codec::Payload;

const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
/// How long a master that found a mismatch stays, so that members still starting learn of it.
const EXPLAIN_FOR: Duration = Duration::from_secs(1);
/// How long a refusal may yet turn out to come from a stranger on an old master's port.
const DOUBT_REFUSAL_FOR: Duration = Duration::from_secs(2);

impl Builder {
    /// Joins the world whose master, global rank 0, runs on `host` and serves a store on `port`.
    ///
    /// Returns once all members have joined or, under dynamic membership, all but the clients.
    pub fn connect(&self, host: &str, port: u16) -> Result<Rpc> {
        self.with_secret(means_loopback(host))?.connect_to(host, port)
    }

    fn connect_to(&self, host: &str, port: u16) -> Result<Rpc> {
        let (member, config) = (self.member()?, &self.config);
        if port == 0 && config.terms.roles.total() > 1 {
            return Err(crate::invalid("the master's port cannot be 0: the others must know it"));
        }
        let deadline = Deadline::after(config.join_timeout);
        let mut serving = ServerOptions::new(config.credentials.clone());
        let mut dialling = ClientOptions::new(config.credentials.clone(), config.join_timeout);
        (serving.keepalive, dialling.keepalive) = (config.keepalive, config.keepalive);
        // Beyond loopback, the store's server gives the warning.
        if means_loopback(host) {
            self.warn_if_unguarded(&member);
        }
        let hosts = member.global_rank == 0;
        let server = hosts.then(|| TcpServer::bind_for_master(host, port, &serving)).transpose()?;
        let port = server.as_ref().map_or(port, |server| server.local_addr().port());
        loop {
            let store = TcpStore::connect_within(host, port, &dialling, deadline.left())
                .map_err(|error| self.master_absent(error))?;
            // A host's own name often resolves to loopback there, which other hosts cannot use.
            let everywhere = store.local_ip().is_loopback() && !means_loopback(host);
            let address = self.address.or((!everywhere).then(|| store.local_ip()));
            let master = store.server_addr();
            match self.enter(&store, &member, address, master.ip(), deadline) {
                Ok(rpc) => return Ok(rpc.with_store(master, server)),
                // That store belonged to a world that was ending.
                Err(error) if !hosts && is_store_lost(&error) && !deadline.is_over() => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// Like [`connect`](Self::connect), but through a store that exists already.
    ///
    /// To span hosts, give each member its [`address`](Self::address).
    pub fn join(&self, store: &dyn Store) -> Result<Rpc> {
        self.with_secret(true)?.join_through(store)
    }

    fn join_through(&self, store: &dyn Store) -> Result<Rpc> {
        let (member, address) = (self.member()?, self.address.unwrap_or(LOOPBACK));
        self.warn_if_unguarded(&member);
        let deadline = Deadline::after(self.config.join_timeout);
        self.enter(store, &member, Some(address), LOOPBACK, deadline)
    }

    fn enter(
        &self,
        store: &dyn Store,
        member: &Member,
        address: Option<IpAddr>,
        master_ip: IpAddr,
        deadline: Deadline,
    ) -> Result<Rpc> {
        let host = address.map(|ip| ip.to_string());
        let listener = dist_net::listen(host.as_deref().unwrap_or(""), 0).map_err(|cause| {
            Error::io(format_args!("listen on {}", host.as_deref().unwrap_or("any address")), cause)
        })?;
        let node = Node::start(self.config.clone(), member.clone(), listener, master_ip)?;
        let rpc = Rpc::new(Arc::clone(&node));
        for (name, handler) in &self.handlers {
            rpc.install(name, Arc::clone(handler))?;
        }
        self.find_master(store, &node, deadline).inspect_err(|error| {
            if member.global_rank == 0 && error.kind() == ErrorKind::Mismatch {
                thread::sleep(EXPLAIN_FOR);
            }
            node.close(EXPLAIN_FOR);
        })?;
        Ok(rpc)
    }

    /// Only the master warns, so that a job logs this once.
    fn warn_if_unguarded(&self, member: &Member) {
        let exposed = self.address.is_some_and(|address| !address.is_loopback());
        if exposed && member.global_rank == 0 && self.config.credentials.token.is_none() {
            dist_core::log::warn!(
                "RPC listens beyond loopback with no token, so whoever reaches it can call its \
                 handlers; give every member the same token"
            );
        }
    }

    fn find_master(&self, store: &dyn Store, node: &Node, mut deadline: Deadline) -> Result<()> {
        let prefix = format!("rpc/{}", self.config.credentials.job_id);
        let (latest, leads) = (format!("{prefix}/latest"), node.info.member.global_rank == 0);
        let own_info = Payload::encode(&node.info)?.body;
        let mut refusal = None;
        for world in store.add(&latest, 0)?.. {
            let key = format!("{prefix}/{world}");
            let info = if leads {
                store.compare_set(&key, b"", &own_info)?.unwrap_or_default()
            } else {
                let absent = |error| refusal.take().unwrap_or_else(|| self.master_absent(error));
                store.get(&key, deadline.left()).map_err(absent)?
            };
            let info = Payload { body: info.into(), attachments: Vec::new() };
            let master: Arc<MemberInfo> =
                Arc::new(info.decode(|| format!("the store's key {key}"))?);
            let is_mine = master.listener_id == node.info.listener_id;
            if is_mine {
                store.set(&latest, world.to_string().as_bytes())?;
            }
            match self.apply(node, &master, deadline) {
                Verdict::Final(result) => return result,
                Verdict::Unreachable(error) if is_mine => return Err(error),
                Verdict::Unreachable(error)
                    if !leads && error.kind() == ErrorKind::Unauthorized =>
                {
                    deadline = Deadline::after(deadline.left().min(DOUBT_REFUSAL_FOR));
                    refusal = Some(error);
                }
                Verdict::Unreachable(_) | Verdict::Ending => {}
            }
        }
        Err(Error::new(ErrorKind::Protocol, format!("the store's key {latest} makes no sense")))
    }

    fn apply(&self, node: &Node, master: &Arc<MemberInfo>, deadline: Deadline) -> Verdict {
        let control = match Dialing::start(node, Arc::clone(master)) {
            Ok(control) => control,
            Err(error) if is_connection_failure(&error) => return Verdict::Unreachable(error),
            Err(error) => return Verdict::Final(Err(error)),
        };
        let ask = MasterRequest::Join(self.config.terms, node.info.clone());
        let give_up = MasterRequest::GiveUp(None, self.config.join_timeout);
        let welcome = node.ask_until::<Welcome>(&control, "join", &ask, deadline.left(), &give_up);
        let verdict = match welcome {
            Ok(Some(infos)) => {
                infos.iter().for_each(|info| node.learn(info, true));
                let mine = infos.iter().find(|info| info.listener_id == node.info.listener_id);
                return Verdict::Final(Payload::encode(&mine).map(|hello| {
                    node.membership.get_or_init(|| Some(Membership { control, hello }));
                }));
            }
            Ok(None) => Verdict::Ending,
            // The master's own refusals name someone else, or are of another kind.
            Err(error) if error.peer() == Some(0) && is_connection_failure(&error) => {
                Verdict::Unreachable(error)
            }
            Err(error) => return Verdict::Final(Err(error)),
        };
        control.fail(crate::shut_down());
        verdict
    }

    fn master_absent(&self, cause: Error) -> Error {
        if cause.kind() != ErrorKind::Timeout {
            return cause;
        }
        let config = &self.config;
        let role = if config.terms.roles.servers > 0 { "server" } else { "worker" };
        let message = format!(
            "the master, {role} 0, did not open a world within {:?}\n  {cause}",
            config.join_timeout
        );
        Error::new(ErrorKind::Timeout, message).with_peer(0)
    }
}

enum Verdict {
    Final(Result<()>),
    Unreachable(Error),
    Ending,
}

/// Of lost peers, only a store has no rank.
fn is_store_lost(error: &Error) -> bool {
    error.kind() == ErrorKind::PeerLost && error.peer().is_none()
}

fn is_connection_failure(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::PeerLost | ErrorKind::Unauthorized | ErrorKind::Protocol)
}
