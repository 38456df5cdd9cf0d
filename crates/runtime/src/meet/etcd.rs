//! Meeting through etcd.

use std::sync::Arc;

use dist_core::membership::{Leases, Supervision};
use dist_core::{Error, ErrorKind, Result, Store};
use dist_etcd::EtcdStore;

use super::{Meeting, Met, address};

impl Meeting<'_> {
    /// If etcd `is_local`, the init method names loopback alone.
    pub(super) fn over_etcd(&self, is_local: bool) -> Result<Met> {
        let url = self.settings.get("init_method").unwrap_or_default();
        let store = EtcdStore::connect(url, &self.credentials, self.settings)?;
        let address = match store.local_ip() {
            // A member's name resolves to loopback on its own host, but other hosts may join.
            ip if ip.is_loopback() && !is_local => address::of_this_host(&self.host).unwrap_or(ip),
            ip => ip,
        };
        let keys: Arc<dyn Store> = Arc::new(store);
        if self.is_newcomer {
            return self.as_newcomer(keys, Leases::Renewed, address);
        }
        let supervision = Supervision {
            leases: Leases::Renewed,
            launchers: self.launchers(&keys),
            observers: Vec::new(),
        };
        let met = self.through_supervised(keys, supervision);
        let mut met = met.map_err(|error| self.advise_on_job_id(error))?;
        met.place.address = Some(address).filter(|ip| !ip.is_loopback());
        Ok(met)
    }

    /// Nothing refuses a rank that has another job id: it waits among keys of its own.
    fn advise_on_job_id(&self, error: Error) -> Error {
        let (ErrorKind::Timeout, Some(peer)) = (error.kind(), error.peer()) else { return error };
        let message = format!(
            "{error}\n  on etcd, ranks meet only if they have one job id, which here is {:?}; \
             DIST_JOB_ID sets it",
            self.credentials.job_id
        );
        Error::new(ErrorKind::Timeout, message).with_peer(peer)
    }
}
