//! Getting an answer from whichever member of etcd can give one.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use dist_core::{Error, ErrorKind, Result};
use dist_net::Deadline;
use etcd_client::{Client, KeyValue, Txn, TxnOpResponse, TxnResponse};
use futures_util::stream::{FuturesUnordered, StreamExt};
use tokio::sync::OnceCell;
use tokio::time::{Instant, sleep_until, timeout};

use crate::failure::{Failure, is_stale_login};
use crate::options::Options;

/// How long a member gets before the next is asked too: at first, and at most.
const HEAD_START: [Duration; 2] = [Duration::from_millis(200), Duration::from_secs(1)];
/// The same, after a member has failed.
const PAUSE: [Duration; 2] = [Duration::from_millis(2), Duration::from_millis(100)];
/// etcd itself gives a request up after 7 s.
const ATTEMPT: Duration = Duration::from_secs(10);
/// How long an open port may hang up, while no member has ever answered.
const HANGING_UP: Duration = Duration::from_secs(3);
/// More than a full batch of the largest values.
const REPLY_BYTES: usize = 256 << 20;
const SILENT: &str = "it is out of reach, or cannot reach a majority";

pub(crate) struct Cluster {
    pub(crate) options: Options,
    /// One for each member. The library's own balancer would keep picking one that is cut off.
    clients: Vec<OnceCell<Client>>,
    /// The member that answered last.
    current: AtomicUsize,
    has_answered: AtomicBool,
}

impl Cluster {
    pub(crate) fn new(options: Options) -> Self {
        let clients = options.members.iter().map(|_| OnceCell::new()).collect();
        Self { options, clients, current: 0.into(), has_answered: false.into() }
    }

    pub(crate) fn current(&self) -> usize {
        self.current.load(Relaxed)
    }

    /// The first answer to `request`, with the member that gave it, or else `Timeout`.
    ///
    /// A member that fails or is slow is joined by the next. So a request may run several times, at
    /// once or long after this has returned, and must do no harm then.
    pub(crate) async fn ask<T, F>(&self, request: impl Fn(Client) -> F) -> Result<(usize, T)>
    where
        F: Future<Output = Result<T, etcd_client::Error>>,
    {
        let Options { timeout, patience, ttl, .. } = self.options;
        let is_first = !self.has_answered.load(Relaxed);
        let limit = if is_first { timeout } else { patience };
        // A new leader gives each lease its time to live, in which every member must get a turn.
        let longest = HEAD_START[1].min(Duration::from_secs(ttl.into()) / 5);
        let (deadline, count) = (Deadline::after(limit), self.clients.len());
        let (mut attempts, mut causes) = (FuturesUnordered::new(), vec![None; count]);
        let (mut next, mut due) = (self.current(), Instant::now());
        let mut hanging_up: Option<(Deadline, usize)> = None;
        loop {
            if due <= Instant::now() {
                let is_over = deadline.is_over();
                if is_first && hanging_up.is_some_and(|(it, _)| is_over || it.is_over()) {
                    return Err(self.report(ErrorKind::Config, self.advice_on_tls(), &causes));
                } else if is_over {
                    let how = format!("within {limit:?}");
                    return Err(self.report(ErrorKind::Timeout, &how, &causes));
                }
                attempts.push(self.attempt(next, &request));
                next = (next + 1) % count;
                due = Instant::now() + (deadline.spent() / 2).clamp(HEAD_START[0], longest);
            }
            let (member, outcome) = tokio::select! {
                biased;
                Some(ended) = attempts.next() => ended,
                () = sleep_until(due) => continue,
            };
            causes[member] = match outcome {
                Ok(answer) => {
                    self.current.store(member, Relaxed);
                    self.has_answered.store(true, Relaxed);
                    return Ok((member, answer));
                }
                Err(Failure::Final(error)) => return Err(error),
                Err(Failure::Passing(cause)) => {
                    hanging_up = hanging_up.filter(|(_, it)| *it != member);
                    Some(cause)
                }
                Err(Failure::HungUp(cause)) => {
                    hanging_up.get_or_insert((Deadline::after(HANGING_UP), member));
                    Some(cause)
                }
            };
            due = due.min(Instant::now() + (deadline.spent() / 8).clamp(PAUSE[0], PAUSE[1]));
        }
    }

    /// Runs `txn`, which is linearizable even if it only reads.
    pub(crate) async fn txn(&self, txn: Txn) -> Result<TxnResponse> {
        let request = |client: Client| {
            let txn = txn.clone();
            async move { client.kv_client().max_decoding_message_size(REPLY_BYTES).txn(txn).await }
        };
        Ok(self.ask(request).await?.1)
    }

    async fn attempt<T, F>(
        &self,
        member: usize,
        request: &impl Fn(Client) -> F,
    ) -> (usize, Result<T, Failure>)
    where
        F: Future<Output = Result<T, etcd_client::Error>>,
    {
        let at = &self.options.members[member];
        let connect = || Client::connect([at.to_string()], Some(self.options.for_member(at)));
        let attempt = async {
            let client = self.clients[member].get_or_try_init(connect).await?;
            let outcome = request(client.clone()).await;
            if outcome.as_ref().is_err_and(is_stale_login) {
                client.refresh_token().await?;
            }
            Ok(outcome?)
        };
        let silent = |_| Err(Failure::Passing(SILENT.into()));
        (member, timeout(ATTEMPT, attempt).await.unwrap_or_else(silent))
    }

    fn advice_on_tls(&self) -> &'static str {
        if self.options.has_tls() {
            "over TLS; check that etcd has TLS, that etcd.ca_cert signed its certificate, and \
             that it accepts etcd.cert"
        } else {
            "on an open port; check that it is etcd's client port, and if etcd has TLS, set \
             etcd.ca_cert"
        }
    }

    fn report(&self, kind: ErrorKind, how: &str, causes: &[Option<String>]) -> Error {
        let mut message = format!("no member of etcd answered {how}");
        for (member, cause) in self.options.members.iter().zip(causes) {
            message += &format!("\n  {member}: {}", cause.as_deref().unwrap_or(SILENT));
        }
        Error::new(kind, message)
    }
}

/// The first key that each read of a transaction found.
pub(crate) fn found(response: &TxnResponse) -> impl Iterator<Item = Option<KeyValue>> + use<> {
    response.op_responses().into_iter().map(|response| match response {
        TxnOpResponse::Get(mut read) => read.take_kvs().into_iter().next(),
        _ => None,
    })
}
