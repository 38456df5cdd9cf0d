//! A rank's part: it publishes where it listens, and knows its neighbours and its worlds.

use std::collections::BTreeSet;
use std::fs::File;
use std::mem::ManuallyDrop;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Release;
use std::sync::{Arc, Mutex, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, SystemTime};

use dist_core::flight::{Finding, Logbook, Observer, Span, Status, Verdict};
use dist_core::fork::{Owner, lock};
use dist_core::{Error, ErrorKind, GroupOptions, Process, Result, Store, log};
use dist_net::Acceptor;
use mio::{Poll, Waker};

use crate::ask::PATIENCE;
use crate::contact::{Card, Contact, key_for, store_key};
use crate::inquiry::{Cause, Inquiry};
use crate::wire::encode;
use crate::{local, server};

/// Among the launchers' keys: when a call last timed out, and the verdict.
const VERDICT: &str = "verdict";
/// How long after a timeout a rank's failure is put down to it. It allows for clocks that differ.
const AFTERMATH: Duration = Duration::from_secs(120);

fn card_key(rank: usize) -> String {
    format!("dist-status/{rank}")
}

/// What a monitor needs of its job.
#[derive(Debug)]
pub struct Surroundings {
    /// The global rank.
    pub rank: usize,
    /// The id of the rendezvous.
    pub session: String,
    /// The keys of that session.
    pub store: Arc<dyn Store>,
    /// All keys of the store, if that can be reached from elsewhere.
    pub root: Option<Arc<dyn Store>>,
    /// The keys that the launchers read.
    pub launchers: Option<Arc<dyn Store>>,
    /// When a wait is logged.
    pub warn_after: Duration,
}

#[derive(Debug)]
struct Known {
    contact: Contact,
    logbooks: Vec<Arc<Logbook>>,
    /// Among the members of the last world, and their number.
    place: (usize, usize),
}

/// What a monitor shares with its threads, which must keep no store open.
#[derive(Debug)]
pub(crate) struct Shared {
    known: Mutex<Known>,
    pub(crate) inquiry: Inquiry,
    pub(crate) warn_after: Duration,
    pub(crate) is_over: AtomicBool,
    pub(crate) waker: Waker,
}

impl Shared {
    pub(crate) fn contact(&self) -> Contact {
        lock(&self.known).contact.clone()
    }

    pub(crate) fn logbooks(&self) -> Vec<Arc<Logbook>> {
        lock(&self.known).logbooks.clone()
    }

    pub(crate) fn status(&self) -> Option<Status> {
        self.logbooks().iter().map(|logbook| logbook.status()).reduce(|mut status, later| {
            status.merge(later);
            status
        })
    }

    fn find(
        &self,
        waited: Duration,
        has_failed: bool,
        publish: &dyn Fn(&Verdict),
    ) -> Option<Finding> {
        let place = lock(&self.known).place;
        self.inquiry.find(&self.contact(), &Cause { waited, has_failed, place, publish })
    }

    /// Has a wait logged if it has lasted long enough, and says when to look again.
    pub(crate) fn look_for_long_wait(self: &Arc<Self>) -> Duration {
        let unlogged = self.inquiry.since_logged();
        let waits = self.logbooks().into_iter().flat_map(|logbook| logbook.waits());
        let waited = waits.filter(|&waited| waited < unlogged).max().unwrap_or_default();
        if waited < self.warn_after {
            return self.warn_after - waited;
        }
        self.inquiry.note_logged();
        let shared = self.clone();
        // This thread must go on answering, its own rank's question too.
        _ = thread::Builder::new()
            .name("dist-verdict".into())
            .spawn(move || shared.log_wait(waited));
        self.warn_after
    }

    /// Of the ranks that wait for the same, the one that asks speaks for all.
    fn log_wait(&self, waited: Duration) {
        let publish = |verdict: &Verdict| {
            if !verdict.findings.is_empty() {
                log::warn!("a wait has lasted {}: {verdict}", Span(waited));
            }
        };
        if self.find(waited, false, &publish).is_none()
            && let Some(status) = self.status()
            && let Some(wait) = status.waits().find(|wait| wait.age >= Some(waited))
        {
            log::warn!("{} has been in {wait} for {}", status.process, Span(waited));
        }
    }
}

#[derive(Debug)]
struct Running {
    job: Surroundings,
    job_id: String,
    /// Whether the store will not delete this rank's card by itself.
    owns_card: bool,
    /// Holds the contact for other processes of this user.
    file: Option<File>,
    thread: JoinHandle<()>,
}

/// Answers for one rank, until it is dropped.
#[derive(Debug)]
pub struct Monitor {
    shared: Arc<Shared>,
    owner: Owner,
    /// `None` once it is dropped. In a forked child the thread and the locks are the parent's.
    running: ManuallyDrop<Option<Running>>,
}

impl Monitor {
    /// Call it before the world forms, after which the other ranks look for this one.
    pub fn start(job: Surroundings, options: &GroupOptions) -> Result<Self> {
        let GroupOptions { credentials, address, host, .. } = options;
        credentials.check_listener(*address)?;
        let failed =
            |cause| Error::io(format_args!("listen for `distctl status` on {address}"), cause);
        let listener = dist_net::listen_in(&address.to_string(), options.param("port_range")?)
            .map_err(failed)?;
        let card = Card {
            process: Process::this(job.rank, host),
            address: listener.local_addr().map_err(failed)?,
        };
        let contact = Contact {
            key: key_for(credentials, &job.session),
            session: job.session.clone(),
            encrypt: credentials.encrypt,
            cards: vec![card.clone()],
            saves: options.flight_dir.is_some(),
            is_from_store: false,
        };
        let poll = Poll::new().map_err(failed)?;
        let waker = Waker::new(poll.registry(), server::WAKER).map_err(failed)?;
        let acceptor = Acceptor::new(listener, contact.options(job.rank)).map_err(failed)?;
        acceptor.register(poll.registry(), server::ACCEPTOR).map_err(failed)?;
        let (key, card) = (card_key(job.rank), encode(&card));
        let owns_card = match job.store.lease(&key, &card) {
            Err(error) if error.kind() == ErrorKind::Unsupported => {
                job.store.set(&key, &card).map(|()| true)?
            }
            leased => leased.map(|_| false)?,
        };
        let file =
            local::create().inspect_err(|cause| tracing::debug!("no status by pid: {cause}")).ok();
        file.iter().for_each(|file| local::write(file, &contact));
        let shared = Arc::new(Shared {
            known: Mutex::new(Known { contact, logbooks: Vec::new(), place: (0, 1) }),
            inquiry: Inquiry::default(),
            warn_after: job.warn_after,
            is_over: AtomicBool::new(false),
            waker,
        });
        let served = shared.clone();
        let serve = move || {
            server::serve(&served, poll, acceptor).unwrap_or_else(|cause| {
                log::warn!("`distctl status` gets no more answers: {cause}")
            });
        };
        let thread =
            thread::Builder::new().name("dist-status".into()).spawn(serve).map_err(failed)?;
        let running = Running { job, job_id: credentials.job_id.clone(), owns_card, file, thread };
        Ok(Self { shared, owner: Owner::current(), running: ManuallyDrop::new(Some(running)) })
    }
}

impl Observer for Monitor {
    fn watch(&self, logbook: &Arc<Logbook>, members: &[usize]) {
        let Some(Running { job, job_id, file, .. }) = &*self.running else { return };
        let (place, size) =
            (members.iter().position(|&it| it == job.rank).unwrap_or(0), members.len());
        let steps = (0..usize::BITS).map(|bit| 1 << bit).take_while(|&step| step < size);
        let around = steps.flat_map(|step| [place + step, place + size - step]);
        let neighbours = BTreeSet::from_iter(around.map(|place| members[place % size]));
        let keys = Vec::from_iter(neighbours.iter().copied().map(card_key));
        // A lost store fails what needs it, and this can do without.
        let cards = job.store.multi_get(&keys).unwrap_or_default();
        let mut known = lock(&self.shared.known);
        known.logbooks.retain(|logbook| !logbook.is_closed());
        known.logbooks.push(logbook.clone());
        known.place = (place, size);
        // Those of earlier worlds stay, since this one may be only a part of the job.
        let ours = &mut known.contact.cards;
        ours.retain(|card| !neighbours.contains(&card.process.rank));
        ours.extend(cards.iter().filter_map(|card| serde_json::from_slice::<Card>(card).ok()));
        let contact = known.contact.clone();
        drop(known);
        file.iter().for_each(|file| local::write(file, &contact));
        if let Some(root) = job.root.as_ref().filter(|_| place == 0) {
            let contact = encode(&Contact { key: None, ..contact });
            for key in [None, Some(&**job_id)].map(store_key) {
                if root.lease(&key, &contact).is_err_and(|it| it.kind() == ErrorKind::Unsupported) {
                    _ = root.set(&key, &contact);
                }
            }
        }
    }

    fn explain_timeout(&self, waited: Duration) -> Option<Finding> {
        let launchers = &self.running.as_ref()?.job.launchers;
        self.shared.find(waited, true, &|verdict| {
            let Some(launchers) = launchers.clone() else { return };
            let (value, (done, is_done)) = (encode(&(SystemTime::now(), verdict)), mpsc::channel());
            // On a thread, since the store's host may be what does not answer.
            _ = thread::Builder::new().spawn(move || done.send(launchers.set(VERDICT, &value)));
            _ = is_done.recv_timeout(PATIENCE);
        })
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        let Some(running) = self.running.take_if(|_| !self.owner.is_inherited()) else { return };
        self.shared.is_over.store(true, Release);
        if self.shared.waker.wake().is_ok() {
            _ = running.thread.join();
        }
        if running.owns_card {
            _ = running.job.store.delete(&card_key(running.job.rank));
        }
    }
}

/// For `launchers`: who was behind a timeout that `rank` has just had, if it has.
pub fn recent_verdict(launchers: &dyn Store, rank: usize) -> Option<Finding> {
    let (time, verdict): (SystemTime, Verdict) =
        serde_json::from_slice(&launchers.try_get(VERDICT).ok()??).ok()?;
    verdict.finding_for(rank).filter(|_| time.elapsed().unwrap_or_default() < AFTERMATH).cloned()
}
