//! The launchers of one job, on any store that leases keys.
//!
//! | key | from | holds |
//! |---|---|---|
//! | `inbox/N` | every launcher | its arrival, its ranks' exits, and its part of each outcome |
//! | `present/NODE` | every launcher | a lease, for as long as it lives |
//! | `decisions/N` | mostly the coordinator | each attempt's plan, newcomers, losses, stop and verdict |
//! | `ranks/ATTEMPT/…` | mostly the ranks | whom the world has admitted and left out, and who ended before it formed |
//!
//! Every launcher acts on the decisions alone, so all act alike.

mod connect;
mod coordinator;
mod follow;
mod history;
mod host;
mod inbox;
mod outbox;
mod plan;
mod verdict;

use std::path::PathBuf;
use std::sync::atomic::AtomicUsize;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use dist_core::membership::Change;
use dist_core::{Error, ErrorKind, PrefixStore, Result, Store};
use dist_env::Endpoint;
use dist_store::{ClientOptions, ServerOptions, TcpServer, TcpStore};
use serde::Serialize;
use serde::de::DeserializeOwned;

use self::connect::Opened;
use self::history::Decision;
use self::inbox::Message;
pub(crate) use self::inbox::Report;
use self::outbox::Request;
use crate::events::Event;
use crate::nodes::Position;
use crate::{Failure, Outcome, start_thread};

/// How long a launcher that leaves waits for its threads to give up its leases.
const PARTING: Duration = Duration::from_secs(2);

/// A launcher's number in its job, which no other ever has. It is not its node rank.
type Node = usize;

/// A launcher's own facts.
#[derive(Clone)]
pub(crate) struct Joining {
    pub(crate) position: Position,
    #[cfg(feature = "etcd")]
    pub(crate) settings: dist_env::Settings,
    pub(crate) client: ClientOptions,
    pub(crate) server: ServerOptions,
    /// Where the token was read, if it is the user's own secret.
    pub(crate) secret_file: Option<PathBuf>,
    /// Whether other nodes may be on other hosts, whatever node 0 is called here.
    pub(crate) spans_hosts: bool,
    pub(crate) role: String,
    pub(crate) host: String,
    pub(crate) nproc: usize,
    pub(crate) max_restarts: usize,
    pub(crate) max_failures: usize,
    pub(crate) grace: Duration,
    pub(crate) join_timeout: Duration,
    pub(crate) last_call: Duration,
    pub(crate) close_timeout: Duration,
}

/// This node's part in an attempt.
pub(crate) struct Share {
    pub(crate) attempt: usize,
    /// Fewer than the attempts before this one, if nodes have come.
    pub(crate) restarts: usize,
    pub(crate) max_restarts: usize,
    pub(crate) session: String,
    pub(crate) node_rank: usize,
    pub(crate) nnodes: usize,
    pub(crate) first_rank: usize,
    /// As the attempt began. Ranks from here up are newcomers.
    pub(crate) world_size: usize,
    /// A store that PyTorch can use.
    pub(crate) master: Endpoint,
    /// The prefix of the keys that the ranks share with their launchers.
    pub(crate) keys: String,
}

/// How a launcher's part in the job ended.
#[derive(Clone)]
pub(crate) enum Over {
    Verdict(Outcome),
    /// The job goes on, and this node's outcome is its own.
    Left,
    /// The keys were those of a job whose nodes are all gone.
    Stale,
    Failed(Error),
}

/// What a launcher's threads share.
struct Link {
    me: Joining,
    node: Node,
    keys: PrefixStore,
    prefix: String,
    tcp: Option<Arc<TcpStore>>,
    /// The length that the log of decisions had when an attempt was last seen running.
    decisions: AtomicUsize,
    events: Sender<Event>,
    over: Arc<OnceLock<Over>>,
    /// Last, so that it closes once the store has been dropped.
    _in_use: Sender<()>,
}

impl Link {
    fn is_on_etcd(&self) -> bool {
        self.tcp.is_none()
    }

    fn send(&self, event: Event) {
        let _ = self.events.send(event);
    }

    fn ranks_prefix(&self, attempt: usize) -> String {
        format!("{}/ranks/{attempt}", self.prefix)
    }

    fn ranks_keys(&self, attempt: usize) -> PrefixStore {
        PrefixStore::new(format!("ranks/{attempt}"), Arc::new(self.keys.clone()))
    }

    fn change(&self, attempt: usize, index: usize) -> Result<Option<Change>> {
        Change::read(&self.ranks_keys(attempt), index, Duration::ZERO)
    }

    /// Runs `body` on a thread. What it returns, or its error, ends this launcher's part.
    fn start(
        self: &Arc<Self>,
        name: &str,
        body: impl FnOnce(&Self) -> Result<Option<Over>> + Send + 'static,
    ) -> Result<()> {
        let link = self.clone();
        let run = move || {
            let over = body(&link).unwrap_or_else(|error| {
                let message = format!("lost the launcher of node 0: {error}");
                let named = Error::new(error.kind(), message);
                Some(Over::Failed(if link.is_on_etcd() { error } else { named }))
            });
            if over.is_some_and(|over| link.over.set(over).is_ok()) {
                link.send(Event::Over);
            }
        };
        start_thread(name, run).map(drop)
    }
}

/// A launcher's hold on its job. No call but [`leave`](Self::leave) waits for the store.
pub(crate) struct Cluster {
    pub(crate) me: Joining,
    node: Node,
    over: Arc<OnceLock<Over>>,
    outbox: Sender<Request>,
    quit: Sender<()>,
    in_use: Receiver<()>,
    server: Option<TcpServer>,
}

impl Cluster {
    pub(crate) fn start(arrived: (Joining, Opened, Node), events: Sender<Event>) -> Result<Self> {
        let (me, Opened { keys, prefix, history, tcp, server }, node) = arrived;
        let ((outbox, requests), (quit, has_quit)) = (mpsc::channel(), mpsc::channel());
        let ((_in_use, in_use), over) = (mpsc::channel(), Arc::new(OnceLock::new()));
        let link = Arc::new(Link {
            me: me.clone(),
            node,
            keys,
            prefix,
            tcp,
            decisions: AtomicUsize::new(history.length),
            events,
            over: over.clone(),
            _in_use,
        });
        if server.is_some() {
            link.start("dist-coordinate", move |it| {
                coordinator::serve(it, &has_quit).map(|()| None)
            })?;
        }
        link.start("dist-follow", move |it| follow::follow(it, history).map(Some))?;
        link.start("dist-outbox", move |it| outbox::serve(it, &requests).map(|()| None))?;
        Ok(Self { me, node, over, outbox, quit, in_use, server })
    }

    pub(crate) fn over(&self) -> Option<Over> {
        self.over.get().cloned()
    }

    fn request(&self, request: Request) {
        let _ = self.outbox.send(request);
    }

    /// Tells every node to stop its workers. A store that is lost says the same to them.
    pub(crate) fn raise_alarm(&self, attempt: usize) {
        self.request(Request::Stop { attempt });
    }

    /// Tells ranks that may be waiting for `rank` in `init` that the job goes on without it.
    pub(crate) fn announce_loss(&self, attempt: usize, rank: usize) {
        self.request(Request::Lost { attempt, rank });
    }

    /// Asks for a newcomer in place of `rank`. The answer is a `Replace`, or else a `Stop`.
    pub(crate) fn replace(&self, attempt: usize, rank: usize, local_rank: usize) {
        let node = self.node;
        self.request(Request::Append(Decision::Replace { attempt, node, rank, local_rank }));
    }

    /// Asks for the world's changes so far, and then a `Looked`.
    pub(crate) fn look(&self, attempt: usize, rank: usize) {
        self.request(Request::Look { attempt, rank });
    }

    pub(crate) fn note_exit(&self, attempt: usize, rank: usize, succeeded: bool) {
        self.request(Request::Post(Message::Exited { attempt, rank, succeeded }));
    }

    pub(crate) fn report(&self, attempt: usize, mut report: Box<Report>) {
        abridge(&mut report.outcome.failures);
        abridge(&mut report.allowed);
        self.request(Request::Post(Message::Done { attempt, node: self.node, report }));
    }

    /// If the job is over, a store that this launcher hosts stays up for the others to read that.
    pub(crate) fn leave(self) {
        let Self { me, over, outbox, quit, in_use, server, .. } = self;
        drop((outbox, quit));
        if over.get().is_some() || me.position.etcd.is_some() {
            let _ = in_use.recv_timeout(PARTING);
        }
        if let Some(server) = server.filter(|_| over.get().is_some())
            && let Err(error) = server.shutdown_after_holders(me.close_timeout)
        {
            tracing::debug!("{error}");
        }
    }
}

/// Keeps a report or a verdict within the 1 MiB that etcd takes.
fn abridge(failures: &mut Vec<Failure>) {
    failures.truncate(256);
    failures.iter_mut().skip(24).for_each(|failure| failure.last_lines.clear());
}

fn presence_key(node: Node) -> String {
    format!("present/{node}")
}

fn get_within(keys: &dyn Store, key: &str, time: Duration) -> Result<Option<Vec<u8>>> {
    match keys.get(key, time) {
        Err(error) if error.kind() == ErrorKind::Timeout => Ok(None),
        other => other.map(Some),
    }
}

fn garbled(cause: postcard::Error) -> Error {
    let message =
        format!("launchers cannot read each other ({cause}); are their versions the same?");
    Error::new(ErrorKind::Protocol, message)
}

fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    postcard::to_stdvec(value).map_err(garbled)
}

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    postcard::from_bytes(bytes).map_err(garbled)
}
