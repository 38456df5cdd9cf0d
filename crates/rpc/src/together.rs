//! What members do together: barriers, all-gathers and registration.

use std::any::type_name;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use dist_core::{Error, ErrorKind, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::master::{Gathered, MasterRequest, Scope};
use crate::net::channel::PeerChannel;
use crate::net::frame::Kind;
use crate::node::Node;
use crate::reply::Slot;
use crate::{Agent, Context, HandlerError, Method, Reply, invalid, lock, shut_down};
use dist_core::codec::Payload;

/// How long past a deadline to wait for the master to say who was missing.
const MASTER_GRACE: Duration = Duration::from_secs(5);

/// Who takes part. They must all make the same calls in the same order.
///
/// An added server takes no part. A restarted one has missed calls, so rounds that include it fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Among {
    /// The members of this process's role.
    Role,
    /// The members of all roles, dynamic clients included.
    All,
}

impl Agent {
    /// Waits until all in `among` have made this call.
    ///
    /// At the deadline, all get an error that names who was missing; so do those, when they come.
    /// Later rounds work again. A dead member fails the round at once.
    pub fn barrier(&self, among: Among) -> Result<()> {
        self.gather(among, "barrier", &()).map(drop)
    }

    /// Returns the value of each member in `among`, by name. It fails as a barrier does.
    pub fn all_gather<T: Serialize + DeserializeOwned>(
        &self,
        among: Among,
        value: &T,
    ) -> Result<BTreeMap<String, T>> {
        self.gather(among, "all_gather", value).map(BTreeMap::from_iter)
    }

    /// Gives `method` a handler on every member of this role, each of which must make this call.
    ///
    /// Once it returns, any of them can be called. If they disagree on the method's name or
    /// types, it fails on all of them and none has the handler.
    pub fn register<A: DeserializeOwned, R: Serialize>(
        &self,
        method: &Method<A, R>,
        handler: impl Fn(&Context<'_>, A) -> Result<R, HandlerError> + Send + Sync + 'static,
    ) -> Result<()> {
        let signature = format!("{}({}) -> {}", method.name(), type_name::<A>(), type_name::<R>());
        let exposed = self.expose(method, handler).map(|()| signature);
        let agreed = self.gather(Among::Role, "register", &exposed).and_then(check_signatures);
        if agreed.is_err() && exposed.is_ok() {
            let withdrawn = lock(&self.node.handlers).remove(method.name());
            drop(withdrawn);
        }
        agreed
    }

    /// Each member's name and value, in rank order.
    pub(crate) fn gather<T: Serialize + DeserializeOwned>(
        &self,
        among: Among,
        purpose: &'static str,
        value: &T,
    ) -> Result<Vec<(String, T)>> {
        let scope = match among {
            Among::Role => Scope::Role(self.me().role),
            Among::All => Scope::All,
        };
        let gathered = self.node.round(scope, purpose, Payload::encode(value)?, self.timeout)?;
        let decode = |(name, value): (String, Payload)| {
            value.decode(|| format!("the value of {name}")).map(|value| (name, value))
        };
        gathered.values.into_iter().map(decode).collect()
    }

    pub(crate) fn global_ranks(&self, among: Among) -> Range<usize> {
        match among {
            Among::Role => self.roles().global_ranks(self.me().role),
            Among::All => 0..self.roles().total(),
        }
    }
}

fn check_signatures(signatures: Vec<(String, Result<String>)>) -> Result<()> {
    let mut first = None;
    for (name, signature) in signatures {
        let signature = signature.map_err(|error| invalid(format!("on {name}, {error}")))?;
        let (first, agreed) = first.get_or_insert_with(|| (name.clone(), signature.clone()));
        if signature != *agreed {
            let message =
                format!("members disagree: {first} registers {agreed}, but {name} {signature}");
            return Err(Error::new(ErrorKind::Mismatch, message));
        }
    }
    Ok(())
}

impl Node {
    pub(crate) fn round(
        &self,
        scope: Scope,
        purpose: &'static str,
        value: Payload,
        timeout: Duration,
    ) -> Result<Gathered> {
        self.owner.check()?;
        let _alone = lock(&self.in_round[scope.index()]);
        let arrive = MasterRequest::Arrive { scope, purpose: purpose.into(), value };
        let give_up = MasterRequest::GiveUp(Some(scope), timeout);
        self.ask_until(&self.control()?, purpose, &arrive, timeout, &give_up)
    }

    /// Asks the master. After `timeout` it sends `give_up`, which makes the master answer.
    pub(crate) fn ask_until<R: DeserializeOwned>(
        &self,
        control: &Arc<PeerChannel>,
        purpose: &'static str,
        ask: &MasterRequest,
        timeout: Duration,
        give_up: &MasterRequest,
    ) -> Result<R> {
        let reply = self.ask(control, purpose, ask, timeout.saturating_add(MASTER_GRACE))?;
        if !reply.ends_within(timeout) {
            // If this cannot be sent, the reply fails for the same reason.
            _ = self.ask::<()>(control, purpose, give_up, MASTER_GRACE);
        }
        reply.wait()
    }

    pub(crate) fn ask<R: DeserializeOwned>(
        &self,
        control: &Arc<PeerChannel>,
        purpose: &'static str,
        ask: &MasterRequest,
        timeout: Duration,
    ) -> Result<Reply<R>> {
        let master = control.peer.get().ok_or_else(shut_down)?;
        let slot = Slot::new(purpose.into(), Arc::clone(master), Arc::clone(&self.spinner));
        let slot = Arc::new(slot);
        // Each scope, and giving up, has a window of its own, so no large value holds up another.
        let lane = match ask {
            MasterRequest::Arrive { scope, .. } => 1 + scope.index() as u8,
            _ => 0,
        };
        control.start((Kind::MasterRequest, lane), &slot, &Payload::encode(ask)?, timeout, drop)?;
        Ok(Reply::new(slot))
    }
}
