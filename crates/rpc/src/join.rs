//! Finding the master through a store, and being admitted by it.
//!
//! Each world's master claims the first free key `rpc/JOB/N` for its address. Members try the keys
//! in order, and go on past a master that is dead or ending. So a store serves any number of
//! worlds, one after the other, and waiting for the next is a plain waiting get.
//!
//! A store that outlives a restartable master also lists the members, for its next process.

use std::fmt::Display;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use dist_core::{Error, ErrorKind, Result, Store};
use dist_net::{Deadline, means_loopback};
use dist_store::{ClientOptions, ServerOptions, TcpServer, TcpStore};

use crate::limits::MEMBERS;
use crate::master::{Application, MasterRequest, Welcome, taken};
use crate::net::dialing::Dialing;
use crate::node::Node;
use crate::rejoin::StoreAddress;
use crate::roster::MemberInfo;
use crate::{Builder, Member, Reply, Rpc};
use dist_core::codec::Payload;

const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
/// How long a master that found a mismatch stays, so that members still starting learn of it.
const EXPLAIN_FOR: Duration = Duration::from_secs(1);
/// How long a refusal may yet turn out to come from a stranger on an old master's port.
const DOUBT_REFUSAL_FOR: Duration = Duration::from_secs(2);
/// How long a process may be silent before another may take its rank.
pub(crate) const ANSWER_WITHIN: Duration = Duration::from_secs(5);

impl Builder {
    /// Joins the world whose master, global rank 0, runs on `host` and serves a store on `port`.
    ///
    /// Returns once all members have joined or, under dynamic membership, all but the clients
    /// and added servers.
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
                .map_err(|error| self.master_absent(error, false))?;
            // A host's own name often resolves to loopback there, which other hosts cannot use.
            let everywhere = store.local_ip().is_loopback() && !means_loopback(host);
            let address = self.address.or((!everywhere).then(|| store.local_ip()));
            let master = store.server_addr();
            match self.enter(&store, &member, address, master.ip(), deadline) {
                Ok(rpc) => {
                    let address = StoreAddress { host: host.into(), port, options: dialling };
                    rpc.node.stay_joined(config.terms.restartable_master.then_some(address))?;
                    return Ok(rpc.with_store(master, server));
                }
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
        let rpc = self.enter(store, &member, Some(address), LOOPBACK, deadline)?;
        if self.config.terms.restartable_master && member.global_rank > 0 {
            rpc.node.list_in(store)?;
        }
        rpc.node.stay_joined(None)?;
        Ok(rpc)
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
        let listener = dist_net::listen_in(host.as_deref().unwrap_or(""), self.config.port_range)
            .map_err(|cause| {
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
        let (latest, leads) = (node.key("latest"), node.info.member.global_rank == 0);
        let own_info = Payload::encode(&node.info)?.body;
        let (mut refusal, mut was_turned_away) = (None, false);
        for world in store.add(&latest, 0)?.. {
            let key = node.key(world);
            let info = if leads {
                store.compare_set(&key, b"", &own_info)?.unwrap_or_default()
            } else {
                let absent = |error| {
                    refusal.take().unwrap_or_else(|| self.master_absent(error, was_turned_away))
                };
                store.get(&key, deadline.left()).map_err(absent)?
            };
            let master = read_info(&key, info)?;
            let (is_mine, mut application) = (master.is(&node.info), node.application());
            if is_mine {
                store.set(&latest, world.to_string().as_bytes())?;
                if self.config.terms.restartable_master && world > 0 {
                    application.known = node.listed_in(store)?;
                }
            }
            match node.apply(master, application, deadline) {
                Verdict::Final(result) => return result,
                Verdict::Unreachable(error) if is_mine => return Err(error),
                Verdict::Unreachable(error)
                    if !leads && error.kind() == ErrorKind::Unauthorized =>
                {
                    deadline = Deadline::after(deadline.left().min(DOUBT_REFUSAL_FOR));
                    refusal = Some(error);
                }
                Verdict::Taken(error) => return Err(error),
                Verdict::Unreachable(_) => {}
                Verdict::Ending => was_turned_away = true,
            }
        }
        Err(Error::new(ErrorKind::Protocol, format!("the store's key {latest} makes no sense")))
    }

    fn master_absent(&self, cause: Error, was_turned_away: bool) -> Error {
        if cause.kind() != ErrorKind::Timeout {
            return cause;
        }
        let config = &self.config;
        let role = if config.terms.roles.servers > 0 { "server" } else { "worker" };
        let why = match was_turned_away {
            true => {
                "; its last had ended or had lost this member, and only a dynamic world's servers \
                 and clients can come back"
            }
            false => "",
        };
        let message = format!(
            "the master, {role} 0, did not open a world within {:?}{why}\n  {cause}",
            config.join_timeout
        );
        Error::new(ErrorKind::Timeout, message).with_peer(0)
    }
}

impl Node {
    pub(crate) fn application(&self) -> Application {
        Application::new(self.config.terms, self.info.clone())
    }

    pub(crate) fn apply(
        &self,
        master: MemberInfo,
        mut application: Application,
        deadline: Deadline,
    ) -> Verdict {
        let control = match Dialing::start(self, Arc::new(master)) {
            Ok(control) => control,
            Err(error) if is_connection_failure(&error) => return Verdict::Unreachable(error),
            Err(error) => return Verdict::Final(Err(error)),
        };
        let give_up = MasterRequest::GiveUp(None, self.config.join_timeout);
        let verdict = loop {
            let ask = MasterRequest::Join(Box::new(application.clone()));
            match self.ask_until(&control, "join", &ask, deadline.left(), &give_up) {
                Ok(Welcome::Admitted(infos)) => {
                    infos.iter().for_each(|info| self.learn(info, true));
                    let mine = infos.iter().find(|info| info.is(&self.info));
                    return Verdict::Final(Payload::encode(&mine).map(|hello| {
                        self.link.set(control, hello);
                        self.join_ended.get_or_init(|| ());
                    }));
                }
                Ok(Welcome::Taken(holder)) => match self.answers(&holder) {
                    Ok(true) => break Verdict::Taken(taken(&holder, &self.info)),
                    Ok(false) => application.replaces = Some(holder),
                    Err(error) => break Verdict::Final(Err(error)),
                },
                Ok(Welcome::Ending) => break Verdict::Ending,
                // The master's own refusals name someone else, or are of another kind.
                Err(error) if error.peer() == Some(0) && is_connection_failure(&error) => {
                    break Verdict::Unreachable(error);
                }
                Err(error) => break Verdict::Final(Err(error)),
            }
        };
        control.fail(crate::shut_down());
        verdict
    }

    /// Whether `member` is alive, running and within reach.
    fn answers(&self, member: &MemberInfo) -> Result<bool> {
        let answer = Dialing::start(self, Arc::new(member.clone())).and_then(|channel| {
            let time = ANSWER_WITHIN.min(self.config.keepalive);
            let answer = self.ask(&channel, "ping", &MasterRequest::Ping, time);
            let answer = answer.and_then(Reply::<()>::wait);
            channel.fail(crate::shut_down());
            answer
        });
        match answer {
            Err(error) if is_connection_failure(&error) || error.kind() == ErrorKind::Timeout => {
                Ok(false)
            }
            answer => answer.map(|()| true),
        }
    }

    pub(crate) fn key(&self, name: impl Display) -> String {
        format!("rpc/{}/{name}", self.config.credentials.job_id)
    }

    fn list_in(&self, store: &dyn Store) -> Result<()> {
        let (global_rank, added) = (self.info.member.global_rank, self.key("added"));
        store
            .set(&self.key(format!("member/{global_rank}")), &Payload::encode(&self.info)?.body)?;
        if let Some(index) = global_rank.checked_sub(self.config.terms.roles.total()) {
            // Servers that do this at once may count too many, which only costs a few requests.
            store.add(&added, (index as i64 + 1).saturating_sub(store.add(&added, 0)?).max(0))?;
        }
        Ok(())
    }

    /// The last process that joined under each rank. They have no serials.
    fn listed_in(&self, store: &dyn Store) -> Result<Vec<(MemberInfo, bool)>> {
        let added = store.add(&self.key("added"), 0)?.clamp(0, MEMBERS as i64) as usize;
        let mut listed = Vec::new();
        for global_rank in 1..self.config.terms.roles.total() + added {
            let key = self.key(format!("member/{global_rank}"));
            if let Some(info) = store.try_get(&key)? {
                listed.push((read_info(&key, info)?, true));
            }
        }
        Ok(listed)
    }
}

pub(crate) enum Verdict {
    Final(Result<()>),
    /// A living process has this one's rank.
    Taken(Error),
    Unreachable(Error),
    Ending,
}

pub(crate) fn read_info(key: &str, value: Vec<u8>) -> Result<MemberInfo> {
    Payload { body: value.into(), attachments: Vec::new() }
        .decode(|| format!("the store's key {key}"))
}

/// Of lost peers, only a store has no rank.
fn is_store_lost(error: &Error) -> bool {
    error.kind() == ErrorKind::PeerLost && error.peer().is_none()
}

fn is_connection_failure(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::PeerLost | ErrorKind::Unauthorized | ErrorKind::Protocol)
}
