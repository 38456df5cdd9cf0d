//! The thread that runs a client's connections and renews its leases.

use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use dist_core::fork::Owner;
use dist_core::{Error, ErrorKind, Result};
use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;
use tokio::task::coop::unconstrained;

use crate::cluster::Cluster;
use crate::session::Session;

/// How long a drop waits for etcd. After that the leases lapse by themselves.
const LEAVING: Duration = Duration::from_secs(4);

pub(crate) struct Driver {
    pub(crate) session: Arc<Session>,
    runtime: Handle,
    owner: Owner,
    /// The thread leaves the run and ends once the sender is dropped.
    thread: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Driver {
    pub(crate) fn start(cluster: Cluster) -> Result<Self> {
        let (owner, (stop, stopped), (report, opened)) =
            (Owner::current(), oneshot::channel(), mpsc::channel());
        let serve = move || match Builder::new_current_thread().enable_io().enable_time().build() {
            Ok(runtime) => {
                runtime.block_on(serve(cluster, &report, stopped));
                // A lookup of a name may hang, and is not waited for.
                runtime.shutdown_background();
            }
            Err(cause) => _ = report.send(Err(Error::io("start etcd's client", cause))),
        };
        let thread = thread::Builder::new().name("dist-etcd".into()).spawn(serve);
        let thread = thread.map_err(|cause| Error::io("start etcd's client", cause))?;
        let panicked = |_| Error::new(ErrorKind::Backend, "etcd's client panicked");
        let (session, runtime) = opened.recv().map_err(panicked)??;
        Ok(Self { session, runtime, owner, thread: Some((stop, thread)) })
    }

    /// Runs `call` on this thread, which may be one of another runtime's.
    pub(crate) fn block_on<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        self.owner.check()?;
        let _timers_and_sockets = self.runtime.enter();
        // The caller's task may have used up its budget, and cannot yield to get a new one.
        pollster::block_on(unconstrained(call))
    }
}

async fn serve(
    cluster: Cluster,
    report: &mpsc::Sender<Result<(Arc<Session>, Handle)>>,
    stopped: oneshot::Receiver<()>,
) {
    let session = match Session::open(cluster).await {
        Ok(session) => Arc::new(session),
        Err(error) => return drop(report.send(Err(error))),
    };
    _ = report.send(Ok((session.clone(), Handle::current())));
    let renew = async {
        session.renew().await;
        std::future::pending().await
    };
    tokio::select! {
        _ = stopped => {}
        () = renew => {}
    }
    if !session.is_lost() {
        let left = tokio::time::timeout(LEAVING, session.run.leave(&session.cluster)).await;
        tracing::debug!(?left, "left etcd");
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        let Some((stop, thread)) = self.thread.take() else { return };
        if self.owner.is_inherited() {
            // The thread's own references keep the rest from being dropped.
            return std::mem::forget((stop, thread));
        }
        drop(stop);
        _ = thread.join();
    }
}
