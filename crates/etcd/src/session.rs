//! One client's reads, writes and waits, which hold only while its leases do.

use std::time::Duration;

use dist_core::{Error, ErrorKind, Result};
use dist_net::Deadline;
use etcd_client::{Client, Compare, CompareOp, KeyValue, Txn, TxnOp, WatchStream};
use tokio::sync::{Mutex, watch};
use tokio::time::{sleep, timeout};

use crate::cluster::{Cluster, found};
use crate::run::{Run, put, renew};

/// How often a wait reads its key all the same: a member that is cut off sends no event.
const RECHECK: Duration = Duration::from_secs(1);
/// How long a wait pauses after its watch has ended.
const REWATCH: Duration = Duration::from_millis(50);

pub(crate) struct Session {
    pub(crate) cluster: Cluster,
    pub(crate) run: Run,
    /// The number of the last write. Writes go one at a time.
    writes: Mutex<u64>,
    /// Why this client is out of the run, once it is.
    loss: watch::Sender<Option<Error>>,
}

impl Session {
    pub(crate) async fn open(cluster: Cluster) -> Result<Self> {
        let run = Run::join(&cluster).await?;
        Ok(Self { cluster, run, writes: Mutex::new(0), loss: watch::Sender::new(None) })
    }

    pub(crate) fn is_lost(&self) -> bool {
        self.loss.borrow().is_some()
    }

    /// Runs `request` unless this client is lost first. Silence and a lapsed lease lose it.
    async fn guarded<T>(&self, request: impl Future<Output = Result<T>>) -> Result<T> {
        let mut loss = self.loss.subscribe();
        let error = tokio::select! {
            biased;
            Ok(loss) = loss.wait_for(Option::is_some) => return Err(loss.clone().unwrap_or_else(lapsed)),
            outcome = request => match outcome {
                Err(error) if error.kind() == ErrorKind::PeerLost => lapsed(),
                Err(error) if error.kind() == ErrorKind::Timeout => {
                    Error::new(ErrorKind::PeerLost, format!("lost the store: {error}"))
                }
                other => return other,
            },
        };
        self.loss.send_modify(|loss| _ = loss.get_or_insert(error.clone()));
        Err(error)
    }

    /// Renews both leases until this client is lost.
    pub(crate) async fn renew(&self) {
        let Run { own_lease, shared_lease, ttl, .. } = self.run;
        let request = |mut client: Client| async move {
            for lease in [own_lease, shared_lease] {
                renew(client.clone(), lease).await?;
            }
            // A leader that is cut off still answers renewals, so only a read tells the truth.
            let is_alive = Txn::new().when(self.run.is_alive());
            client.txn(is_alive.and_then([TxnOp::get(self.run.client_key(), None)])).await
        };
        while !self.is_lost() {
            let renewal = async {
                let (_, response) = self.cluster.ask(request).await?;
                if response.succeeded() { Ok(()) } else { Err(lapsed()) }
            };
            if let Err(error) = self.guarded(renewal).await {
                tracing::debug!(%error, "cannot renew the leases on etcd");
            }
            sleep(ttl / 5).await;
        }
    }

    /// What is at `paths`, all at one moment.
    pub(crate) async fn read(&self, paths: &[String]) -> Result<Vec<Option<KeyValue>>> {
        let reads = Vec::from_iter(paths.iter().map(|path| TxnOp::get(&**path, None)));
        self.guarded(async {
            let txn = Txn::new().when(self.run.is_alive()).and_then(reads);
            let response = self.cluster.txn(txn).await?;
            if response.succeeded() { Ok(found(&response).collect()) } else { Err(lapsed()) }
        })
        .await
    }

    pub(crate) async fn read_one(&self, path: &str) -> Result<Option<KeyValue>> {
        Ok(self.read(&[path.into()]).await?.pop().flatten())
    }

    /// Makes `changes` if all `conditions` hold, and says whether they did.
    ///
    /// The same transaction puts the write's number and outcome in this client's key, and runs only
    /// while that holds a lower number. So of all its attempts one takes effect, the others learn
    /// how, and none can overtake a later write.
    pub(crate) async fn write(
        &self,
        conditions: Vec<Compare>,
        mut changes: Vec<TxnOp>,
    ) -> Result<bool> {
        self.guarded(async {
            let mut writes = self.writes.lock().await;
            *writes += 1;
            let (me, number) = (self.run.client_key(), writes.to_be_bytes());
            let [not_made, made] = [0, 1].map(|outcome| [&number[..], &[outcome]].concat());
            let note = |outcome: &[u8]| put(&me, outcome.into(), self.run.own_lease);
            changes.push(note(&made));
            let write = Txn::new().when(conditions).and_then(changes).or_else([note(&not_made)]);
            let mut is_new = self.run.is_alive();
            is_new.push(Compare::value(&*me, CompareOp::Less, number));
            let look = TxnOp::get(&*me, None);
            let txn = Txn::new().when(is_new).and_then([TxnOp::txn(write), look.clone()]);
            let response = self.cluster.txn(txn.or_else([look])).await?;
            match found(&response).flatten().next() {
                Some(noted) if noted.value().starts_with(&number) => Ok(noted.value() == made),
                _ => Err(lapsed()),
            }
        })
        .await
    }

    /// What is at `path`, as soon as there is something. `None` if nothing is at the `deadline`.
    pub(crate) async fn wait(&self, path: &str, deadline: Deadline) -> Result<Option<KeyValue>> {
        let mut watch: Option<(usize, WatchStream)> = None;
        loop {
            // Each read follows the start of the watch, which therefore needs no past revision.
            let (is_last_look, entry) = (deadline.is_over(), self.read_one(path).await?);
            if entry.is_some() || is_last_look {
                return Ok(entry);
            }
            let Some((_, events)) = watch.as_mut().filter(|it| it.0 == self.cluster.current())
            else {
                let start = |mut client: Client| async move {
                    let mut events = client.watch(path, None).await?;
                    events.message().await.map(|_created| events)
                };
                watch = Some(self.guarded(self.cluster.ask(start)).await?);
                continue;
            };
            match timeout(deadline.left().min(RECHECK), events.message()).await {
                Ok(Ok(Some(news))) if !news.canceled() => {}
                Ok(_) => {
                    watch = None;
                    sleep(deadline.left().min(REWATCH)).await;
                }
                Err(_) => {}
            }
        }
    }
}

fn lapsed() -> Error {
    let message = "lost the store: this process's lease on etcd has lapsed, so the others count it \
                   as dead\n  it was suspended or cut off for longer than `keepalive`";
    Error::new(ErrorKind::PeerLost, message)
}
