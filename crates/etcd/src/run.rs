//! Joining and leaving a run: the clients of a job that overlap in time, and their keys.

use std::time::Duration;

use dist_core::{Error, ErrorKind, Result};
use dist_net::Deadline;
use etcd_client::CompareOp::Equal;
use etcd_client::{Client, Compare, GetOptions, LeaseGrantOptions, PutOptions, Txn, TxnOp};

use crate::cipher::{Cipher, random};
use crate::cluster::{Cluster, found};
use crate::failure::says;

/// How often a client looks whether a run with another token has ended.
const POLL: Duration = Duration::from_millis(250);

/// A client's place in a run.
pub(crate) struct Run {
    pub(crate) cipher: Cipher,
    /// The lease that all clients renew.
    pub(crate) shared_lease: i64,
    pub(crate) own_lease: i64,
    /// The shorter time to live of the two.
    pub(crate) ttl: Duration,
    paths: Paths,
}

/// Where a job's keys are.
struct Paths(String);

impl Paths {
    fn of(job_id: &str) -> Self {
        Self(format!("dist/{}", job_id.replace('%', "%25").replace('/', "%2F")))
    }

    fn header(&self) -> String {
        format!("{}/run", self.0)
    }

    fn clients(&self, run: i64) -> String {
        format!("{}/{run:x}/clients/", self.0)
    }

    /// Holds while `run` is the job's. For 0, while it has none.
    fn is_current(&self, run: i64) -> Compare {
        Compare::lease(self.header(), Equal, run)
    }

    fn is_deserted(&self, run: i64) -> Compare {
        Compare::create_revision(self.clients(run), Equal, 0).with_prefix()
    }

    async fn has_clients(&self, cluster: &Cluster, run: i64) -> Result<bool> {
        let any = GetOptions::new().with_prefix().with_limit(1);
        let read = Txn::new().and_then([TxnOp::get(self.clients(run), Some(any))]);
        Ok(found(&cluster.txn(read).await?).flatten().next().is_some())
    }
}

impl Run {
    /// Joins the job's run, or begins one if it has no living client.
    pub(crate) async fn join(cluster: &Cluster) -> Result<Self> {
        let options = &cluster.options;
        let (credentials, paths) = (&options.credentials, Paths::of(&options.credentials.job_id));
        let (began, mut last_ttl) = (Deadline::after(options.timeout), i64::MAX);
        let mut lapses_by = None;
        loop {
            let read = Txn::new().and_then([TxnOp::get(paths.header(), None)]);
            let header = found(&cluster.txn(read).await?).flatten().next();
            let last = header.as_ref().map_or(0, |header| header.lease());
            let joined = match header {
                Some(header) if paths.has_clients(cluster, last).await? => {
                    let ttl = Cipher::new(credentials, last).open(&paths.header(), header.value());
                    let Some(ttl) = ttl.and_then(|ttl| ttl.try_into().ok()) else {
                        // A run that was killed is waited out. One that renews its lease lives.
                        let look =
                            |mut it: Client| async move { it.lease_time_to_live(last, None).await };
                        let ttl = cluster.ask(look).await?.1.ttl();
                        let lapses_by = lapses_by.get_or_insert(Deadline::after(options.patience));
                        if ttl > last_ttl || lapses_by.is_over() || began.is_over() {
                            return Err(taken(cluster));
                        }
                        last_ttl = ttl;
                        tokio::time::sleep(POLL).await;
                        continue;
                    };
                    Self::enter(cluster, last, Some(u32::from_be_bytes(ttl))).await
                }
                _ => Self::enter(cluster, last, None).await,
            };
            match joined {
                Ok(Some(run)) => return Ok(run),
                Err(error) if error.kind() != ErrorKind::PeerLost => return Err(error),
                _ if began.is_over() => {
                    let message =
                        format!("cannot join the job on etcd within {:?}", options.timeout);
                    return Err(Error::new(ErrorKind::Timeout, message));
                }
                _ => {}
            }
        }
    }

    /// Enters the `last` run if it has a `ttl`, or else replaces it. `None` if another client came
    /// in between, or the run has lapsed.
    async fn enter(cluster: &Cluster, last: i64, ttl: Option<u32>) -> Result<Option<Self>> {
        let options = &cluster.options;
        // A lease's keys outlast it a little, and one that is about to lapse must not do so now.
        if ttl.is_some() && !cluster.ask(|client| renew(client, last)).await?.1 {
            return Ok(None);
        }
        let shared_lease = if ttl.is_some() { last } else { grant(cluster).await? };
        let this = Self {
            cipher: Cipher::new(&options.credentials, shared_lease),
            shared_lease,
            own_lease: grant(cluster).await?,
            ttl: Duration::from_secs(options.ttl.min(ttl.unwrap_or(u32::MAX)).into()),
            paths: Paths::of(&options.credentials.job_id),
        };
        let (paths, me) = (&this.paths, this.client_key());
        let mut conditions = vec![paths.is_current(last), Compare::create_revision(&*me, Equal, 0)];
        let mut changes = vec![put(&me, Vec::new(), this.own_lease)];
        if ttl.is_none() {
            let header = this.cipher.seal(&paths.header(), &options.ttl.to_be_bytes())?;
            conditions.push(paths.is_deserted(last));
            changes.push(put(&paths.header(), header, shared_lease));
        }
        let txn = Txn::new().when(conditions).and_then(changes).or_else([TxnOp::get(me, None)]);
        let response = cluster.txn(txn).await?;
        // The key is there if an earlier attempt got through. Unused leases lapse.
        Ok((response.succeeded() || found(&response).flatten().next().is_some()).then_some(this))
    }

    /// Ends this client's lease, and the run if no client is left.
    pub(crate) async fn leave(&self, cluster: &Cluster) -> Result<()> {
        let (paths, run) = (&self.paths, self.shared_lease);
        revoke(cluster, self.own_lease).await?;
        if paths.has_clients(cluster, run).await? {
            return Ok(());
        }
        // Without the header nobody can enter, so the lease is safe to revoke.
        let close = Txn::new()
            .when([paths.is_current(run), paths.is_deserted(run)])
            .and_then([TxnOp::delete(paths.header(), None)])
            .or_else([TxnOp::get(paths.header(), None)]);
        match found(&cluster.txn(close).await?).flatten().next() {
            Some(header) if header.lease() == run => Ok(()),
            _ => revoke(cluster, run).await,
        }
    }

    pub(crate) fn client_key(&self) -> String {
        format!("{}{:x}", self.paths.clients(self.shared_lease), self.own_lease)
    }

    /// Where the store's `key` is.
    pub(crate) fn path(&self, key: &str) -> String {
        format!("{}/{:x}/keys/{}", self.paths.0, self.shared_lease, self.cipher.name(key))
    }

    /// Holds while neither lease has lapsed.
    pub(crate) fn is_alive(&self) -> Vec<Compare> {
        let own = Compare::lease(self.client_key(), Equal, self.own_lease);
        vec![own, self.paths.is_current(self.shared_lease)]
    }
}

pub(crate) fn put(path: &str, value: Vec<u8>, lease: i64) -> TxnOp {
    TxnOp::put(path, value, Some(PutOptions::new().with_lease(lease)))
}

/// The id is chosen here, so that a repeated request grants no second lease.
async fn grant(cluster: &Cluster) -> Result<i64> {
    let (id, ttl) = (i64::from_be_bytes(random()?) & i64::MAX | 1, cluster.options.ttl.into());
    let request = |mut client: Client| async move {
        match client.lease_grant(ttl, Some(LeaseGrantOptions::new().with_id(id))).await {
            Err(error) if !says(&error, "lease already exists") => Err(error),
            _ => Ok(id),
        }
    };
    Ok(cluster.ask(request).await?.1)
}

/// Says whether the lease was still there to renew.
pub(crate) async fn renew(mut client: Client, lease: i64) -> Result<bool, etcd_client::Error> {
    match client.lease_keep_alive(lease).await {
        Err(etcd_client::Error::LeaseKeepAliveError(_)) => Ok(false),
        outcome => outcome.map(|_| true),
    }
}

async fn revoke(cluster: &Cluster, lease: i64) -> Result<()> {
    match cluster.ask(|mut client| async move { client.lease_revoke(lease).await }).await {
        Err(error) if error.kind() != ErrorKind::PeerLost => Err(error),
        _ => Ok(()),
    }
}

fn taken(cluster: &Cluster) -> Error {
    let message = format!(
        "the tokens differ: job {:?} is running on {} with another token; set DIST_TOKEN to the \
         same value on every node, or give each job its own DIST_JOB_ID",
        cluster.options.credentials.job_id,
        cluster.options.url()
    );
    Error::new(ErrorKind::Unauthorized, message)
}
