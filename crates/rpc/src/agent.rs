//! Names, handlers and calls.

use std::collections::hash_map::Entry;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use dist_core::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::method::{Handler, check_name, erase};
use crate::net::frame::Kind;
use crate::node::Node;
use crate::{
    Among, Context, HandlerError, Member, Method, Reply, Role, Roles, Target, invalid, lock,
};
use dist_core::codec::Payload;

/// A handle on this process's place in an RPC world, which any thread may clone and use.
///
/// It does not keep RPC running: that is the job of the [`Rpc`](crate::Rpc) that it came from.
/// After shutdown, whatever would communicate fails with
/// [`Aborted`](dist_core::ErrorKind::Aborted).
#[derive(Clone)]
pub struct Agent {
    pub(crate) node: Arc<Node>,
    pub(crate) timeout: Duration,
}

impl Agent {
    pub(crate) fn new(node: Arc<Node>) -> Self {
        Self { timeout: node.config.timeout, node }
    }

    /// This process.
    pub fn me(&self) -> &Member {
        &self.node.info.member
    }

    /// The size of each role, without added servers.
    pub fn roles(&self) -> Roles {
        self.node.config.terms.roles
    }

    /// The members' names, in the order of global ranks. Of a dynamic world's servers and clients,
    /// only those present are listed.
    pub fn names(&self, among: Among) -> Vec<String> {
        let role = self.me().role;
        let listed = self.members(|member, present| {
            (among == Among::All || member.role == role)
                && (present || !self.node.config.terms.may_return(member.role))
        });
        listed.iter().map(Member::name).collect()
    }

    /// The servers that are present now, added ones included, in rank order.
    pub fn servers(&self) -> Vec<Member> {
        self.members(|member, present| present && member.role == Role::Server)
    }

    fn members(&self, wanted: impl Fn(&Member, bool) -> bool) -> Vec<Member> {
        let Some(roster) = self.node.roster() else { return Vec::new() };
        let peers = roster.peers.values().filter(|peer| wanted(&peer.info.member, peer.present));
        peers.map(|peer| peer.info.member.clone()).collect()
    }

    /// Whether `target` has joined and, as far as this process knows, can still be reached.
    pub fn is_alive<'a>(&self, target: impl Into<Target<'a>>) -> bool {
        let Node { config, mailbox, .. } = &*self.node;
        let Some(roster) = self.node.roster() else { return false };
        let global_rank = roster.global_rank(&config.terms, target.into());
        let Some(peer) = global_rank.ok().and_then(|rank| roster.peers.get(&rank)) else {
            return false;
        };
        // One whose connection failed, but whom the master still sees, gets another chance later.
        let failed = peer.channel.as_ref().and_then(|channel| channel.failed_at());
        let since = |moment| Duration::from_nanos(mailbox.clock.now() - moment);
        peer.present && failed.is_none_or(|moment| since(moment) > config.keepalive)
    }

    /// Another handle, whose calls and rounds have `timeout` as their deadline.
    #[must_use]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { node: Arc::clone(&self.node), timeout }
    }

    /// Lets others call `method` on this process. Nobody else takes part.
    ///
    /// A call that arrives earlier fails, so use [`Builder::expose`](crate::Builder::expose) or a
    /// barrier if one could.
    pub fn expose<A: DeserializeOwned, R: Serialize>(
        &self,
        method: &Method<A, R>,
        handler: impl Fn(&Context<'_>, A) -> Result<R, HandlerError> + Send + Sync + 'static,
    ) -> Result<()> {
        self.node.joined()?;
        self.install(method.name(), erase(handler))
    }

    /// Runs `method` on `target`, and returns its result.
    pub fn call<'a, A: Serialize, R: DeserializeOwned>(
        &self,
        target: impl Into<Target<'a>>,
        method: &Method<A, R>,
        arguments: &A,
    ) -> Result<R> {
        self.start(target, method, arguments)?.wait()
    }

    /// Sends a call, and returns a handle on its result.
    ///
    /// It blocks only while [too much](crate::limits::CALLS_IN_FLIGHT) is in flight to `target`.
    pub fn start<'a, A: Serialize, R: DeserializeOwned>(
        &self,
        target: impl Into<Target<'a>>,
        method: &Method<A, R>,
        arguments: &A,
    ) -> Result<Reply<R>> {
        check_name("method", method.name())?;
        let arguments = Payload::encode(arguments)?;
        let call = (Kind::Call, method.name.clone());
        self.node.call(target.into(), call, &arguments, self.timeout, |_, _| ())
    }

    /// Shuts RPC down in this process at once. Pending calls and waits fail, here and on peers.
    ///
    /// Handlers that are running go on to their end, and their results are dropped.
    pub fn shutdown_now(&self) {
        self.node.close(Duration::ZERO);
    }

    pub(crate) fn install(&self, name: &str, handler: Handler) -> Result<()> {
        check_name("method", name)?;
        match lock(&self.node.handlers).entry(name.to_owned()) {
            Entry::Vacant(place) => place.insert(Arc::clone(&handler)),
            Entry::Occupied(_) => return Err(invalid(format!("{name} has a handler already"))),
        };
        Ok(())
    }
}

impl fmt::Debug for Agent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Agent({} among {})", self.me(), self.node.config.terms)
    }
}
