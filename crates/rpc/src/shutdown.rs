//! Owning RPC, and ending it.

use std::net::SocketAddr;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use dist_core::{Error, ErrorKind, Result};
use dist_net::Deadline;
use dist_store::TcpServer;

use crate::master::{MasterRequest, Scope};
use crate::node::Node;
use crate::{Agent, Builder, Role, Roles, lock};
use dist_core::codec::Payload;

/// This process's membership of an RPC world. It dereferences to the [`Agent`] that makes calls.
///
/// Dropping it is [`shutdown_now`](Agent::shutdown_now).
#[derive(Debug)]
pub struct Rpc {
    agent: Agent,
    store_addr: Option<SocketAddr>,
}

impl Rpc {
    /// Starts describing the member that has `rank` within `role`.
    pub fn builder(role: Role, rank: usize, roles: Roles) -> Builder {
        Builder::new(role, rank, roles)
    }

    pub(crate) fn new(node: Arc<Node>) -> Self {
        Self { agent: Agent::new(node), store_addr: None }
    }

    pub(crate) fn with_store(mut self, address: SocketAddr, server: Option<TcpServer>) -> Self {
        self.store_addr = Some(address);
        *lock(&self.node.store_server) = server;
        self
    }

    /// A handle for other threads.
    pub fn agent(&self) -> Agent {
        self.agent.clone()
    }

    /// The master's address: after [`connect`](Builder::connect) the one that was dialled, and
    /// after [`join`](Builder::join) the one on which global rank 0 listens.
    pub fn master_addr(&self) -> SocketAddr {
        let listening = || self.node.roster()?.peers.get(&0).map(|it| it.info.address);
        self.store_addr.or_else(listening).unwrap_or(self.node.info.address)
    }

    /// Goes on serving until every living member has called this and no call is in flight.
    ///
    /// The wait has no deadline. A member that dies is not waited for, and is named in a
    /// [`PeerLost`](ErrorKind::PeerLost) error at the end; the master's death ends the wait at once.
    ///
    /// Under dynamic membership, servers wait for the clients that are present, and a client waits
    /// only for its own calls and handlers.
    pub fn shutdown(self) -> Result<()> {
        let node = &self.node;
        node.owner.check()?;
        let is_transient = node.config.terms.is_transient(self.me().role);
        let result = if is_transient { node.leave() } else { node.end_together() };
        // A caller that is paused has until its deadline to take its results.
        node.close(node.config.timeout.max(node.config.keepalive));
        result
    }
}

impl Deref for Rpc {
    type Target = Agent;

    fn deref(&self) -> &Agent {
        &self.agent
    }
}

impl Drop for Rpc {
    fn drop(&mut self) {
        self.shutdown_now();
    }
}

impl Node {
    fn leave(&self) -> Result<()> {
        self.draining.store(true, SeqCst);
        self.await_own_calls()?;
        let control = &self.joined()?.control;
        self.ask::<()>(control, "shutdown", &MasterRequest::Leave, self.config.timeout)?.wait()?;
        self.await_handlers()?;
        self.await_own_calls()
    }

    /// A handler may start a call and not wait for it. So members report in waves, each once it
    /// is idle, until none has started a call since the wave before.
    fn end_together(&self) -> Result<()> {
        let wave = |news: bool| {
            self.round(Scope::Exit, "shutdown", Payload::encode(&news)?, Duration::MAX)
        };
        wave(true)?;
        self.draining.store(true, SeqCst);
        let (mut counted, mut handlers_ended) = (None, Ok(()));
        loop {
            let started = Some(self.calls_started.load(SeqCst));
            self.await_own_calls()?;
            handlers_ended = handlers_ended.and_then(|()| self.await_handlers());
            let gathered = wave(std::mem::replace(&mut counted, started) != started)?;
            let mut reports = gathered.values.into_iter().map(|(_, news)| news.decode(String::new));
            if !reports.any(|news| news == Ok(true)) {
                return gathered.lost.map_or(handlers_ended, Err);
            }
        }
    }

    /// Each call has its own deadline, so this wait needs none.
    fn await_own_calls(&self) -> Result<()> {
        let deadline = Deadline::after(Duration::MAX);
        let pending = || {
            let roster = lock(&self.roster);
            roster
                .peers
                .values()
                .filter_map(|it| it.channel.as_ref())
                .any(|it| it.has_pending_calls())
        };
        while pending() {
            deadline.pause();
        }
        self.joined().map(drop)
    }

    fn await_handlers(&self) -> Result<()> {
        let (timeout, me) = (self.config.timeout, &self.info.member);
        let deadline = Deadline::after(timeout);
        while !self.pools.iter().all(|pool| pool.is_idle()) {
            self.joined()?;
            if !deadline.pause() {
                let message = format!("a handler on {me} still ran {timeout:?} into shutdown");
                return Err(Error::new(ErrorKind::Timeout, message).with_peer(me.global_rank));
            }
        }
        Ok(())
    }
}
