//! Meeting through a TCP store.

use std::sync::Arc;
use std::time::Duration;

use dist_core::membership::{Leases, Supervision};
use dist_core::{Error, ErrorKind, Result, Store};
use dist_env::{Endpoint, StoreHost};
use dist_store::{ClientOptions, ServerOptions, TcpStore};

use super::claims::{CheckingClaims, Claims};
use super::hosted::{DROP_WAIT, HostedStore, StoreHandle};
use super::layout::{self, RankInfo, Route};
use super::{Meeting, Met, Way};
use crate::{config_error, joint};

/// Set once a world has formed on a server, which may therefore close at any time.
const USED: &str = "dist/used";
/// How long a listener on rank 0's port gets to show that it is a store.
const PROBE: Duration = Duration::from_secs(2);

fn is_store_lost(error: &Error) -> bool {
    error.kind() == ErrorKind::PeerLost && error.peer().is_none()
}

impl Meeting<'_> {
    pub(super) fn over_tcp(&self, at: &Endpoint, host: StoreHost) -> Result<Met> {
        loop {
            let store = Arc::new(self.open(at, host)?);
            // A rank that inits again can reach the last world's server just before it closes.
            // And the rank 0 of a joint world may have a successor.
            let fresh = !self.is_joint() && matches!(store.try_get(USED), Ok(None));
            match self.meet_on(store, at, host) {
                Err(error) if is_store_lost(&error) && host == StoreHost::Rank0 => {
                    if fresh || self.time_left().is_zero() {
                        let message = format!("rank 0 left\n  {error}");
                        return Err(Error::new(ErrorKind::PeerLost, message).with_peer(0));
                    }
                }
                outcome => return outcome,
            }
        }
    }

    pub(super) fn host_store(&self, at: &Endpoint) -> Result<Arc<HostedStore>> {
        let mut options = ServerOptions::new(self.credentials.clone());
        options.keepalive = self.client_options().keepalive;
        // Another job's ranks get time to read why the meeting failed, and no more.
        let linger = if self.is_joint() { DROP_WAIT } else { self.settings.timeout() };
        options.port_range =
            self.settings.port_range().filter(|_| !dist_net::means_loopback(&at.host));
        HostedStore::at(at, self.spans_hosts, &options, linger)
    }

    pub(super) fn client_options(&self) -> ClientOptions {
        let mut options = ClientOptions::new(self.credentials.clone(), self.settings.timeout());
        options.keepalive = self.settings.duration("keepalive").unwrap_or(options.keepalive);
        options
    }

    fn open(&self, at: &Endpoint, host: StoreHost) -> Result<StoreHandle> {
        let hosts = self.me.rank == 0 && host == StoreHost::Rank0;
        let mut options = self.client_options();
        // Whether PyTorch's store will do is checked below.
        options.allow_remote_pytorch = true;
        let (server, client) = loop {
            let server = if hosts { self.host_or_share(at)? } else { None };
            // A store that has been up and is gone does not come back.
            let was_up = hosts && server.is_none() || matches!(self.way, Way::AsLauncher);
            let wait = if was_up { self.time_left().min(PROBE) } else { self.time_left() };
            let client = TcpStore::connect_within(&at.host, at.port, &options, wait);
            let is_gone = client.as_ref().is_err_and(|error| error.kind() == ErrorKind::Timeout);
            if !(hosts && was_up && is_gone) || self.time_left().is_zero() {
                break (server, client);
            }
        };
        let client = client.map_err(|error| match (error.kind(), host, hosts) {
            (ErrorKind::Timeout, StoreHost::Rank0, false) => {
                Error::new(ErrorKind::Timeout, format!("rank 0 did not join\n  {error}"))
                    .with_peer(0)
            }
            _ => error,
        })?;
        if client.is_pytorch() && host != StoreHost::Torch {
            let or = if self.is_joint() { "" } else { ", or set DIST_STORE_HOST=torch to use it" };
            return Err(config_error(format!(
                "the store at {at} is PyTorch's, and may be another job's; choose another port{or}"
            )));
        }
        if self.settings.get("store_host") == Some("torch") {
            client.announce_to_pytorch_host()?;
        }
        Ok(StoreHandle { client, server })
    }

    /// Hosts the store, unless one that serves this job has the port. That may be a stand-alone
    /// store, or a second rank 0, which the roll call then reports.
    fn host_or_share(&self, at: &Endpoint) -> Result<Option<Arc<HostedStore>>> {
        let taken = match self.host_store(at) {
            Err(error) if error.kind() == ErrorKind::Unavailable => error,
            hosted => return hosted.map(Some),
        };
        let mut options = self.client_options();
        options.timeout = options.timeout.min(PROBE);
        match TcpStore::connect_within(&at.host, at.port, &options, Duration::ZERO) {
            Ok(store) if !store.is_pytorch() => Ok(None),
            Err(why) if why.kind() == ErrorKind::Unauthorized => {
                Err(Error::new(why.kind(), format!("{taken}\n  {why}")))
            }
            // The holder may have been on its way out.
            _ => self.host_store(at).map(Some),
        }
    }

    pub(super) fn meet_on(
        &self,
        store: Arc<StoreHandle>,
        at: &Endpoint,
        host: StoreHost,
    ) -> Result<Met> {
        let client = &store.client;
        let keys: Arc<dyn Store> = store.clone();
        if self.is_newcomer {
            let met = self.as_newcomer(keys.clone(), Leases::Connected, client.local_ip())?;
            return Ok(Met { master: Some((at.clone(), keys)), ..met });
        }
        let leases = if client.is_pytorch() { Leases::None } else { Leases::Connected };
        let supervision =
            Supervision { leases, launchers: self.launchers(&keys), observers: Vec::new() };
        let claims = Claims::new(client, self);
        claims.check()?;
        let leases = self.leases(keys.clone(), &supervision);
        let init_keys =
            CheckingClaims { keys: self.rendezvous_keys(keys.clone()), claims: &claims };
        let route =
            Route { local: client.local_ip(), server: client.server_addr().ip().to_canonical() };
        // Rank 0 must not leave before the server knows whom to linger for. But a rank that held
        // before it saw a session could keep the last world's server from closing.
        let arrive = || if host == StoreHost::Rank0 { client.hold() } else { Ok(()) };
        let (early_loss, loopback) = (supervision.early_loss(), self.loopback_only(&store, at));
        let (session, place) = loop {
            let roll_call =
                self.roll_call(&init_keys).until(&early_loss).with_advice(self.advice());
            let roll_call =
                roll_call.with_leases(leases.as_deref()).on_absence(loopback.as_deref());
            let met = roll_call.run_with(arrive, RankInfo::new(self, Some(route)), |ranks| {
                let places = layout::assign(&ranks).map_err(|error| {
                    if self.is_joint() { joint::advise_on_settings(error) } else { error }
                })?;
                if host == StoreHost::Rank0 {
                    client.hold()?;
                    store.set(USED, b"")?;
                    store.server.iter().for_each(|server| server.all_users_hold());
                }
                Ok(places)
            });
            // In a joint world, a rank that dies while it waits leaves its place to a successor.
            let is_death = |it: &Error| it.kind() == ErrorKind::PeerLost && it.peer().is_some();
            if !(self.is_joint() && met.as_ref().is_err_and(is_death)) {
                break met?;
            }
        };
        claims.take()?;
        Ok(Met {
            store: self.session_keys(keys.clone(), &session),
            session,
            place,
            master: Some((at.clone(), keys)),
            warns: !client.is_pytorch(),
            server: store.server.clone(),
            supervision,
        })
    }

    /// Why ranks on other hosts cannot come, if this rank hosts a store that they cannot reach.
    fn loopback_only(&self, store: &StoreHandle, at: &Endpoint) -> Option<String> {
        let may_span = self.me.nnodes != Some(1) && !self.spans_hosts;
        (store.server.is_some() && may_span && dist_net::means_loopback(&at.host)).then(|| {
            format!(
                "rank 0 listens on loopback only, since its master is {at}; if other ranks are on \
                 other hosts, give it the address that they use"
            )
        })
    }
}
