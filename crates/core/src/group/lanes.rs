//! Runs started calls on threads, for a backend that can only block.
//!
//! Collectives share one lane; sends and receives have one for each peer and tag. A call runs
//! when it is at the front of all its lanes, so a receive that waits holds up nothing else.
#![allow(unsafe_code)]

use std::collections::{BTreeSet, HashMap};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::backend::{Completion, Op};
use crate::fork::lock;
use crate::{Error, ErrorKind, OpKind, Result};

/// Started sends, receives and batches of them. Collectives take no more threads, so have no limit.
pub(super) const MOST_PENDING: usize = 1024;
const WORKER_LINGER: Duration = Duration::from_secs(1);
/// A batch up to this long gets a thread for each lane, and a longer one for each direction.
const MOST_PARTS: usize = 64;

type Lane = Option<(OpKind, usize, u32)>;

/// Takes the time that the call has left, or `None` if its turn did not come in time. It returns
/// what to do once its place has been given up.
type Job = Box<dyn FnOnce(Option<Duration>) -> Box<dyn FnOnce()> + Send>;

fn lane(op: &Op<'_>) -> Lane {
    (!op.kind.is_collective()).then_some((op.kind, op.peer, op.tag))
}

/// The parts of a batch that can end apart, so that a later call waits for no more than it must.
fn parts<'a>(ops: &[Op<'a>]) -> Vec<Vec<Op<'a>>> {
    let mut parts = HashMap::<_, Vec<_>>::new();
    for op in ops {
        let key = lane(op).map(|it| if ops.len() <= MOST_PARTS { it } else { (it.0, 0, 0) });
        parts.entry(key).or_default().push(*op);
    }
    parts.into_values().collect()
}

struct Ticket {
    lanes: Vec<Lane>,
    issued: Instant,
    timeout: Duration,
    /// Whether it stands for its call, against the limit.
    is_counted: bool,
    /// `None` once it runs, and for a blocking call, which runs on its caller's thread.
    job: Option<Job>,
}

impl Ticket {
    /// In whole hundredths of a second, because errors quote it.
    fn time_left(&self) -> Duration {
        let hundredths = self.issued.elapsed().as_millis() as u64 / 10;
        self.timeout.saturating_sub(Duration::from_millis(10 * hundredths))
    }

    fn deadline(&self, id: u64) -> Option<(Instant, u64)> {
        Some((self.issued.checked_add(self.timeout)?, id))
    }
}

#[derive(Default)]
struct State {
    lanes: HashMap<Lane, BTreeSet<u64>>,
    tickets: HashMap<u64, Ticket>,
    /// Of the jobs that do not run yet: those whose turn has come, and the deadlines of all.
    ready: BTreeSet<u64>,
    deadlines: BTreeSet<(Instant, u64)>,
    issued: u64,
    counted: usize,
    workers: usize,
}

impl State {
    fn issue(&mut self, ops: &[Op<'_>], timeout: Duration) -> u64 {
        self.issued += 1;
        let mut lanes = Vec::from_iter(ops.iter().map(lane));
        lanes.retain(|&lane| self.lanes.entry(lane).or_default().insert(self.issued));
        let ticket =
            Ticket { lanes, issued: Instant::now(), timeout, is_counted: false, job: None };
        self.tickets.insert(self.issued, ticket);
        self.issued
    }

    fn is_next(&self, id: u64) -> bool {
        self.tickets[&id].lanes.iter().all(|lane| self.lanes[lane].first() == Some(&id))
    }

    fn note_if_ready(&mut self, id: u64) {
        if self.tickets[&id].job.is_some() && self.is_next(id) {
            self.ready.insert(id);
        }
    }

    fn take_job(&mut self) -> Option<(u64, Job, Option<Duration>)> {
        let overdue = || self.deadlines.first().filter(|it| it.0 <= Instant::now()).map(|it| it.1);
        let id = self.ready.first().copied().or_else(overdue)?;
        let ticket = self.tickets.get_mut(&id)?;
        ticket.deadline(id).map(|deadline| self.deadlines.remove(&deadline));
        Some((id, ticket.job.take()?, self.ready.remove(&id).then(|| ticket.time_left())))
    }

    fn retire(&mut self, id: u64) {
        let Some(Ticket { lanes, is_counted, .. }) = self.tickets.remove(&id) else { return };
        self.counted -= usize::from(is_counted);
        let mut fronts = BTreeSet::new();
        for lane in lanes {
            let queue = self.lanes.entry(lane).or_default();
            queue.remove(&id);
            match queue.first() {
                Some(&front) => _ = fronts.insert(front),
                None => _ = self.lanes.remove(&lane),
            }
        }
        fronts.into_iter().for_each(|front| self.note_if_ready(front));
    }
}

#[derive(Default)]
pub(super) struct Lanes {
    busy: AtomicBool,
    state: Mutex<State>,
    /// For blocking calls.
    changed: Condvar,
    /// For workers. Each that takes a job wakes the next.
    has_work: Condvar,
}

impl Lanes {
    #[inline]
    pub(super) fn is_busy(&self) -> bool {
        self.busy.load(Ordering::Acquire)
    }

    /// Waits for the started calls that `ops` must follow. Run `ops` before dropping the result.
    #[cold]
    pub(super) fn turn(&self, ops: &[Op<'_>], timeout: Duration) -> Turn<'_> {
        let mut state = lock(&self.state);
        let id = state.issue(ops, timeout);
        self.busy.store(true, Ordering::Release);
        let wait = self.changed.wait_timeout_while(state, timeout, |state| !state.is_next(id));
        let (state, _) = wait.unwrap_or_else(PoisonError::into_inner);
        let time_left = state.is_next(id).then(|| state.tickets[&id].time_left());
        Turn { lanes: self, id, time_left }
    }

    /// Has threads `run` the ops in their turn: in parts, if the backend `overlaps` calls.
    ///
    /// # Safety
    /// What `ops` point to stays valid until `completion` is finished.
    pub(super) unsafe fn queue(
        self: &Arc<Self>,
        ops: &[Op<'_>],
        overlaps: bool,
        timeout: Duration,
        completion: Completion,
        run: impl Fn(&[Op<'_>], Option<Duration>) -> Result<()> + Clone + Send + 'static,
    ) -> Result<()> {
        // SAFETY: only the lifetime changes, and the caller keeps the borrows alive.
        let ops = unsafe { std::mem::transmute::<&[Op<'_>], &[Op<'static>]>(ops) };
        // The last part to let go of it ends the call.
        let completion = Arc::new(Mutex::new(completion));
        let job = |ops: Vec<Op<'static>>| -> Job {
            let (run, completion) = (run.clone(), completion.clone());
            Box::new(move |time_left| {
                let outcome = run(&ops, time_left);
                // Let go first: once the caller's wait returns, dropping its group must close it.
                drop(run);
                Box::new(move || lock(&completion).note(outcome))
            })
        };
        self.start(if overlaps { parts(ops) } else { vec![ops.to_vec()] }, timeout, job)
    }

    /// Queues a job for each of `parts`, or none.
    fn start<'a>(
        self: &Arc<Self>,
        parts: Vec<Vec<Op<'a>>>,
        timeout: Duration,
        job: impl Fn(Vec<Op<'a>>) -> Job,
    ) -> Result<()> {
        let mut state = lock(&self.state);
        let mut is_counted = lane(&parts[0][0]).is_some();
        if is_counted && state.counted >= MOST_PENDING {
            let message = format!("{MOST_PENDING} calls are pending already; wait for some first");
            return Err(Error::new(ErrorKind::LimitExceeded, message));
        }
        let ids: Vec<_> = parts.iter().map(|ops| state.issue(ops, timeout)).collect();
        // One for each lane, and one to keep the deadlines of the calls that are queued.
        while state.workers < (state.lanes.len() + 1).min(state.tickets.len()) {
            let (lanes, thread) = (self.clone(), std::thread::Builder::new());
            if let Err(cause) = thread.name("dist-call".into()).spawn(move || lanes.work()) {
                ids.into_iter().for_each(|id| state.retire(id));
                return Err(Error::io("start a thread for a non-blocking call", cause));
            }
            state.workers += 1;
        }
        for (id, ops) in ids.into_iter().zip(parts) {
            let State { tickets, deadlines, counted, .. } = &mut *state;
            let Some(ticket) = tickets.get_mut(&id) else { continue };
            (ticket.job, ticket.is_counted) = (Some(job(ops)), std::mem::take(&mut is_counted));
            *counted += usize::from(ticket.is_counted);
            deadlines.extend(ticket.deadline(id));
            state.note_if_ready(id);
        }
        self.announce(state);
        Ok(())
    }

    fn work(&self) {
        let mut state = lock(&self.state);
        loop {
            if let Some((id, job, time_left)) = state.take_job() {
                drop(state);
                self.has_work.notify_one();
                let turn = Turn { lanes: self, id, time_left };
                let afterwards = job(time_left);
                drop(turn);
                afterwards();
                state = lock(&self.state);
                continue;
            }
            let next =
                state.deadlines.first().map(|it| it.0.saturating_duration_since(Instant::now()));
            let wait =
                self.has_work.wait_timeout(state, next.into_iter().fold(WORKER_LINGER, Ord::min));
            let (guard, wait) = wait.unwrap_or_else(PoisonError::into_inner);
            state = guard;
            if wait.timed_out() && state.tickets.is_empty() {
                state.workers -= 1;
                return;
            }
        }
    }

    fn announce(&self, state: MutexGuard<'_, State>) {
        self.busy.store(!state.tickets.is_empty(), Ordering::Release);
        self.changed.notify_all();
        self.has_work.notify_one();
    }
}

pub(super) struct Turn<'a> {
    lanes: &'a Lanes,
    id: u64,
    /// `None` if the turn did not come in time.
    pub(super) time_left: Option<Duration>,
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let mut state = lock(&self.lanes.state);
        state.retire(self.id);
        self.lanes.announce(state);
    }
}
