//! A store server that lives inside rank 0.
//!
//! It must outlast rank 0's world, since other ranks may still use it. But a drop cannot tell
//! success from an error on its way out of `main`, so it waits only briefly. The rest of the wait
//! comes when the process exits: by then the error is printed, and the status tells which it was.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use dist_core::fork::{Owner, lock};
use dist_core::{Result, Store, log};
use dist_env::Endpoint;
use dist_net::Deadline;
use dist_store::{ServerOptions, TcpServer, TcpStore};

use super::exit;

/// How long a drop waits. Ranks that end together take less, and the port is then free after it.
pub(super) const DROP_WAIT: Duration = Duration::from_secs(2);
/// When to tell the user why the process has not exited.
const WARN_AFTER: Duration = Duration::from_secs(30);

/// Worlds of one process that name one address share its server.
static SERVERS: Mutex<Vec<Entry>> = Mutex::new(Vec::new());
/// The last process to host a store. A forked child inherits our exit handler, and maybe our lock.
static HOSTING_PID: AtomicU32 = AtomicU32::new(0);

#[derive(Clone)]
struct Entry {
    at: Endpoint,
    owner: Owner,
    handle: Weak<HostedStore>,
    /// Lives until the server has stopped.
    running: Weak<()>,
}

/// A server that, once dropped, serves on until the other ranks have left or `linger` has passed.
#[derive(Debug)]
pub(crate) struct HostedStore {
    server: Option<(TcpServer, Arc<()>)>,
    pub(super) port: u16,
    linger: Mutex<Duration>,
    all_hold: AtomicBool,
    owner: Owner,
}

impl HostedStore {
    pub(super) fn at(
        at: &Endpoint,
        spans_hosts: bool,
        options: &ServerOptions,
        linger: Duration,
    ) -> Result<Arc<Self>> {
        let deadline = Deadline::after(linger);
        let mut servers = loop {
            let mut servers = lock(&SERVERS);
            servers.retain(|entry| !entry.owner.is_inherited() && entry.running.strong_count() > 0);
            let mut here = servers.iter().filter(|entry| entry.at == *at);
            if let Some(server) = here.find_map(|entry| entry.handle.upgrade()) {
                return Ok(server);
            }
            // An earlier world's server keeps the port until that world's ranks have left.
            let is_busy = servers.iter().any(|entry| entry.at.port == at.port && entry.lingers());
            if !is_busy || deadline.is_over() {
                break servers;
            }
            drop(servers);
            deadline.pause();
        };
        let server =
            TcpServer::bind_for_master(if spans_hosts { "" } else { &at.host }, at.port, options)?;
        if HOSTING_PID.swap(std::process::id(), Ordering::Relaxed) == 0 {
            exit::on_success(wait_for_lingering_servers);
        }
        let (port, owner, alive) = (server.local_addr().port(), Owner::current(), Arc::new(()));
        let running = Arc::downgrade(&alive);
        let server = Some((server, alive));
        let this =
            Arc::new(Self { server, port, linger: linger.into(), all_hold: false.into(), owner });
        let at = Endpoint { host: at.host.clone(), port };
        servers.push(Entry { at, owner, handle: Arc::downgrade(&this), running });
        Ok(this)
    }

    /// From now on a client that is no holder belongs to a later world, and need not be waited for.
    pub(super) fn all_users_hold(&self) {
        self.all_hold.store(true, Ordering::Relaxed);
    }

    /// From now on the server stops as soon as it is dropped.
    pub(crate) fn wait_for_nobody(&self) {
        *lock(&self.linger) = Duration::ZERO;
    }
}

impl Drop for HostedStore {
    fn drop(&mut self) {
        let Some((server, alive)) = self.server.take() else { return };
        if self.owner.is_inherited() {
            return std::mem::forget(server);
        }
        let (running, all_hold, linger) =
            (Arc::downgrade(&alive), *self.all_hold.get_mut(), *lock(&self.linger));
        if linger.is_zero() {
            return drop(server);
        }
        let stop = move || {
            let stopped = match all_hold {
                true => server.shutdown_after_holders(linger),
                false => server.shutdown(linger),
            };
            stopped.unwrap_or_else(|error| log::warn!("{error}"));
            drop(alive);
        };
        if let Err(cause) = std::thread::Builder::new().name("dist-linger".into()).spawn(stop) {
            log::warn!("the store stops now, since no thread can wait for its users: {cause}");
        }
        stops_within(&running, DROP_WAIT);
    }
}

impl Entry {
    fn lingers(&self) -> bool {
        !self.owner.is_inherited()
            && self.handle.strong_count() == 0
            && self.running.strong_count() > 0
    }
}

fn stops_within(running: &Weak<()>, time: Duration) -> bool {
    let deadline = Deadline::after(time);
    while running.strong_count() > 0 && deadline.pause() {}
    running.strong_count() == 0
}

fn wait_for_lingering_servers() {
    if HOSTING_PID.load(Ordering::Relaxed) != std::process::id() {
        return;
    }
    let servers = lock(&SERVERS).clone();
    for Entry { at, running, .. } in servers.into_iter().filter(Entry::lingers) {
        if !stops_within(&running, WARN_AFTER) {
            // Not through a subscriber, whose thread-local state is gone by now.
            let message = format_args!(
                "rank 0 has finished, and serves the store at {at} until the others have"
            );
            log::print(tracing::Level::WARN, module_path!(), message);
            // The server has its own deadline.
            stops_within(&running, Duration::MAX);
        }
    }
}

/// A client of the job's TCP store, and the server too if this rank hosts it.
#[derive(Debug)]
pub(super) struct StoreHandle {
    // Dropped first, or the server would linger for it.
    pub(super) client: TcpStore,
    pub(super) server: Option<Arc<HostedStore>>,
}

impl Store for StoreHandle {
    forward_all_but_get!(client);

    fn get(&self, key: &str, timeout: Duration) -> Result<Vec<u8>> {
        self.client.get(key, timeout)
    }
}
