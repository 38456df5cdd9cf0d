//! What a rank does for its launchers, and how one that they start late finds the world.

use std::net::IpAddr;
use std::sync::Arc;

use dist_core::membership::{Leases, Supervision, alive_key};
use dist_core::{Error, ErrorKind, PrefixStore, Result, Store};

use super::layout::{Layout, Place};
use super::{Meeting, Met};

/// Among the launchers' keys: the session of the world that newcomers join.
const WORLD: &str = "world";

impl Meeting<'_> {
    /// The keys of this rank's launchers, if they share the store that has these `keys`.
    pub(super) fn launchers(&self, keys: &Arc<dyn Store>) -> Option<Arc<dyn Store>> {
        let prefix = self.launcher_keys.clone()?;
        Some(Arc::new(PrefixStore::new(prefix, keys.clone())))
    }

    /// In place of a roll call. This rank reaches the store from `address`.
    pub(super) fn as_newcomer(
        &self,
        keys: Arc<dyn Store>,
        leases: Leases,
        address: IpAddr,
    ) -> Result<Met> {
        let launchers = self.launchers(&keys).expect("a newcomer has launchers");
        let session = launchers.get(WORLD, self.time_left()).map_err(|error| {
            let message = format!("no rank of the running job has called `init`\n  {error}");
            if error.kind() == ErrorKind::Timeout {
                Error::new(error.kind(), message)
            } else {
                error
            }
        })?;
        let (session, me) = (String::from_utf8_lossy(&session).into_owned(), self.me);
        let layout = Layout {
            local_rank: me.local_rank.unwrap_or(0),
            local_world_size: me.local_world_size.unwrap_or(1),
            node_rank: me.node_rank.unwrap_or(0),
            nnodes: me.nnodes.unwrap_or(1),
        };
        let place = Place { layout, address: Some(address), one_network: false, same_terms: false };
        let supervision = Supervision { leases, launchers: Some(launchers), observers: Vec::new() };
        let store = self.session_keys(keys, &session);
        Ok(Met { store, session, place, master: None, warns: true, server: None, supervision })
    }

    /// Before this rank forms the world that it has `met` for.
    pub(super) fn register(&self, met: &Met) -> Result<()> {
        let (rank, Supervision { leases, launchers, .. }) = (self.me.rank, &met.supervision);
        // The others have had their leases since the roll call.
        if self.is_newcomer
            && *leases != Leases::None
            && met.store.lease(&alive_key(rank), b"+")?.is_some()
        {
            let message = format!("rank {rank} is in the running world already; call `init` once");
            return Err(Error::new(ErrorKind::Mismatch, message).with_peer(rank));
        }
        let launchers = launchers.iter().filter(|_| rank == 0);
        launchers.into_iter().try_for_each(|it| it.set(WORLD, met.session.as_bytes()))
    }
}
