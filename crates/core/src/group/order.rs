//! Runs calls in the background, and keeps those that must stay in order in order.
//!
//! Collectives share one lane; sends and receives have one for each peer and tag. A call runs
//! when it is at the front of all its lanes, so a receive that waits holds up nothing else.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::backend::Op;
use crate::{Error, ErrorKind, OpKind, Result, lock};

const MOST_PENDING: usize = 1024;
const WORKER_LINGER: Duration = Duration::from_secs(1);

type Lane = Option<(OpKind, usize, u32)>;

/// The work, which returns what to do once its place in the order has been given up.
pub(super) type Job = Box<dyn FnOnce() -> Box<dyn FnOnce()> + Send>;

struct Ticket {
    lanes: Vec<Lane>,
    /// `None` once it runs, and for a blocking call, which runs on its caller's thread.
    job: Option<Job>,
}

#[derive(Default)]
struct State {
    lanes: HashMap<Lane, VecDeque<u64>>,
    tickets: HashMap<u64, Ticket>,
    issued: u64,
    workers: usize,
}

impl State {
    fn issue(&mut self, ops: &[Op<'_>]) -> u64 {
        self.issued += 1;
        let mut lanes = Vec::new();
        for op in ops {
            let lane = (!op.kind.is_collective()).then_some((op.kind, op.peer, op.tag));
            let queue = self.lanes.entry(lane).or_default();
            if queue.back() != Some(&self.issued) {
                queue.push_back(self.issued);
                lanes.push(lane);
            }
        }
        self.tickets.insert(self.issued, Ticket { lanes, job: None });
        self.issued
    }

    fn is_next(&self, id: u64) -> bool {
        self.tickets[&id].lanes.iter().all(|lane| self.lanes[lane].front() == Some(&id))
    }

    fn take_job(&mut self) -> Option<(u64, Job)> {
        let mut fronts = self.lanes.values().filter_map(|queue| queue.front().copied());
        let id = fronts.find(|&id| self.tickets[&id].job.is_some() && self.is_next(id))?;
        Some((id, self.tickets.get_mut(&id)?.job.take()?))
    }
}

#[derive(Default)]
pub(super) struct Order {
    busy: AtomicBool,
    state: Mutex<State>,
    changed: Condvar,
}

impl std::fmt::Debug for Order {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Order").field("busy", &self.busy).finish_non_exhaustive()
    }
}

impl Order {
    /// Waits for the background calls that `ops` must follow. Run `ops` before dropping the result.
    #[inline]
    #[must_use]
    pub(super) fn turn(&self, ops: &[Op<'_>]) -> Option<Turn<'_>> {
        self.busy.load(Ordering::Acquire).then(|| self.wait_for_turn(ops))
    }

    /// The calls ahead each have a deadline, so this wait has one too.
    #[cold]
    fn wait_for_turn(&self, ops: &[Op<'_>]) -> Turn<'_> {
        let mut state = lock(&self.state);
        let id = state.issue(ops);
        self.busy.store(true, Ordering::Release);
        drop(self.changed.wait_while(state, |state| !state.is_next(id)));
        Turn { order: self, id }
    }

    /// Queues `job`, which runs `ops`; these must not be empty.
    pub(super) fn start(self: &Arc<Self>, ops: &[Op<'_>], job: Job) -> Result<()> {
        let mut state = lock(&self.state);
        if state.tickets.len() >= MOST_PENDING {
            let message = format!("{MOST_PENDING} calls are pending already; wait for some first");
            return Err(Error::new(ErrorKind::LimitExceeded, message));
        }
        let id = state.issue(ops);
        // Calls that run at the same time have no lane in common.
        while state.workers < state.lanes.len().min(state.tickets.len()) {
            let order = Arc::clone(self);
            let thread = std::thread::Builder::new().name("dist-call".into());
            if let Err(cause) = thread.spawn(move || order.work()) {
                self.retire(state, id);
                return Err(Error::io("start a thread for a non-blocking call", cause));
            }
            state.workers += 1;
        }
        state.tickets.entry(id).and_modify(|ticket| ticket.job = Some(job));
        self.busy.store(true, Ordering::Release);
        self.changed.notify_all();
        Ok(())
    }

    fn work(&self) {
        let mut state = lock(&self.state);
        loop {
            if let Some((id, job)) = state.take_job() {
                drop(state);
                let afterwards = job();
                self.retire(lock(&self.state), id);
                afterwards();
                state = lock(&self.state);
                continue;
            }
            let wait = self.changed.wait_timeout(state, WORKER_LINGER);
            let (guard, wait) = wait.unwrap_or_else(PoisonError::into_inner);
            state = guard;
            if wait.timed_out() && state.tickets.is_empty() {
                state.workers -= 1;
                return;
            }
        }
    }

    fn retire(&self, mut state: MutexGuard<'_, State>, id: u64) {
        for lane in state.tickets.remove(&id).into_iter().flat_map(|ticket| ticket.lanes) {
            let queue = state.lanes.entry(lane).or_default();
            queue.retain(|&queued| queued != id);
            if queue.is_empty() {
                state.lanes.remove(&lane);
            }
        }
        self.busy.store(!state.tickets.is_empty(), Ordering::Release);
        self.changed.notify_all();
    }
}

pub(super) struct Turn<'a> {
    order: &'a Order,
    id: u64,
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.order.retire(lock(&self.order.state), self.id);
    }
}
