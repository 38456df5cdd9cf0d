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
use crate::{Agent, Builder, Reply, Role, Roles, invalid, lock};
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
    /// [`PeerLost`](ErrorKind::PeerLost) error at the end. The master's death ends the wait at
    /// once, but a [restartable](Builder::restartable_master) one has
    /// [`join_timeout`](Builder::join_timeout) to come back.
    ///
    /// Under dynamic membership, servers wait for the clients that are present, and a client waits
    /// only for its own calls and handlers.
    pub fn shutdown(self) -> Result<()> {
        let is_client = self.node.config.terms.dynamic && self.me().role == Role::Client;
        self.end(if is_client { Node::leave } else { Node::end_together })
    }

    /// Takes a server or client out of a dynamic world, which goes on. Others stop calling it, and
    /// it finishes its own calls and the handlers that it has.
    ///
    /// Any other member gets an error, and is [shut down at once](Agent::shutdown_now). So does a
    /// master that is not [restartable](Builder::restartable_master).
    pub fn leave(self) -> Result<()> {
        let (me, terms) = (self.me(), self.node.config.terms);
        if !terms.may_return(me.role) || (me.global_rank == 0 && !terms.restartable_master) {
            return Err(invalid(format!(
                "{me} cannot leave: only a dynamic world's servers and clients can, and its master \
                 only with Builder::restartable_master; call shutdown"
            )));
        }
        self.end(Node::leave)
    }

    fn end(self, finish: fn(&Node) -> Result<()>) -> Result<()> {
        let node = &self.node;
        node.owner.check()?;
        let result = finish(node);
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
        let told = self.ask(&self.control()?, "leave", &MasterRequest::Leave, self.config.timeout);
        match told.and_then(Reply::<()>::wait) {
            Err(error) if error.kind() != ErrorKind::PeerLost => return Err(error),
            // With no master, there is nobody to tell.
            _ => {}
        }
        self.await_handlers()?;
        self.await_own_calls()
    }

    /// A handler may start a call and not wait for it. So members report in waves, each once it
    /// is idle, until none has started a call since the wave before.
    fn end_together(&self) -> Result<()> {
        let wave = |news: bool| {
            self.round(Scope::Exit, "shutdown", Payload::encode(&news)?, Duration::MAX)
        };
        loop {
            let control = self.control()?;
            let Err(error) = wave(true) else { break };
            if !self.config.terms.restartable_master || control.check().is_ok() {
                return Err(error);
            }
            self.await_master(error)?;
        }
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
        while lock(&self.roster).has_pending_calls() {
            deadline.pause();
        }
        self.joined()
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
