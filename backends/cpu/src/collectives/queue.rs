//! The started collectives of one group. Only the first runs, polled by whoever has the lock.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use dist_core::backend::{Completion, Op};
use dist_core::fork::lock;
use smallvec::SmallVec;

use super::Waiter;
use super::waiter::Turn;
use crate::group::Group;
use crate::wait::{LATE, Look, Stop};

struct Task {
    future: Pin<Box<dyn Future<Output = Result<(), Stop>>>>,
    completion: Completion,
    started: Instant,
    timeout: Duration,
}

// SAFETY: the future holds only its group, its call's buffers and the queue's `turn`, and is
// polled and dropped under the queue's lock.
unsafe impl Send for Task {}

#[derive(Default)]
struct Tasks {
    all: VecDeque<Task>,
    /// No task is overdue before this.
    next_deadline: Option<Instant>,
    /// The group is about to fail. The first task may have ended.
    is_stopped: bool,
}

#[derive(Default)]
pub(super) struct Queue {
    tasks: Mutex<Tasks>,
    /// Written under the lock, after a task has let go of the algorithm.
    len: AtomicUsize,
    /// Used under the lock.
    turn: Cell<Turn>,
}

impl Queue {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.len.load(Ordering::Acquire) == 0
    }
}

type Ended = SmallVec<[(Completion, dist_core::Result<()>); 1]>;

impl Tasks {
    fn overdue(&mut self, now: Instant) -> Option<Duration> {
        self.next_deadline.take_if(|deadline| *deadline <= now)?;
        let deadlines = self
            .all
            .iter()
            .filter_map(|it| Some((it.started.checked_add(it.timeout)?, it.timeout)));
        let (deadline, timeout) = deadlines.min()?;
        self.next_deadline = Some(deadline);
        (deadline <= now).then_some(timeout)
    }
}

impl Group {
    /// # Safety
    /// As for [`Progress::start`](dist_core::backend::Progress::start), and `ops` are collectives.
    pub(crate) unsafe fn start_collectives(
        &self,
        ops: &[Op<'_>],
        sequence: u64,
        timeout: Duration,
        completion: Completion,
    ) {
        let (queue, ops) = (&self.collectives.queue, SmallVec::<[_; 1]>::from_slice(ops));
        let mut waiter = Waiter::started(self, &queue.turn);
        // SAFETY: the caller vouches for the ops, and only the first task is ever polled.
        let future = async move { unsafe { self.run_in_turn(&ops, sequence, &mut waiter).await } };
        let future: Pin<Box<dyn Future<Output = _> + '_>> = Box::pin(future);
        // SAFETY: only the lifetime changes. The group owns the future, which is dropped before the
        // completion ends the borrows of the ops.
        let future = unsafe {
            std::mem::transmute::<
                Pin<Box<dyn Future<Output = _> + '_>>,
                Pin<Box<dyn Future<Output = _>>>,
            >(future)
        };
        let (mut tasks, started) = (lock(&queue.tasks), Instant::now());
        tasks.next_deadline =
            tasks.next_deadline.into_iter().chain(started.checked_add(timeout)).min();
        tasks.all.push_back(Task { future, completion, started, timeout });
        let (_, ended) = self.poll_tasks(&mut tasks, Look::Spin);
        let is_pending = !tasks.all.is_empty();
        drop(tasks);
        self.end_tasks(ended);
        if is_pending {
            self.endpoint.leave_to_thread();
        }
    }

    /// Advances the started collectives, and says whether anything moved.
    #[inline]
    pub(crate) fn advance(&self, look: Look) -> bool {
        !self.collectives.queue.is_empty() && self.advance_queue(look)
    }

    fn advance_queue(&self, look: Look) -> bool {
        let (moved, ended) = self.poll_tasks(&mut lock(&self.collectives.queue.tasks), look);
        self.end_tasks(ended);
        moved
    }

    fn poll_tasks(&self, tasks: &mut Tasks, look: Look) -> (bool, Ended) {
        let (queue, mut ended) = (&self.collectives.queue, Ended::new());
        let now = (look >= Look::Check).then(Instant::now);
        let is_late = now.zip(tasks.all.front()).is_some_and(|(now, it)| now - it.started >= LATE);
        queue.turn.set(Turn::new(look, is_late));
        let (mut stop, may_run) = (None, !tasks.is_stopped && self.failure().is_none());
        while let Some(task) = tasks.all.front_mut().filter(|_| may_run) {
            match task.future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
                Poll::Ready(Ok(())) => {
                    ended.extend(tasks.all.pop_front().map(|it| (it.completion, Ok(()))))
                }
                Poll::Ready(Err(error)) => stop = Some((error, task.timeout)),
                Poll::Pending => break,
            }
            if stop.is_some() {
                break;
            }
        }
        let overdue = || Some((Stop::TimedOut, tasks.overdue(now.filter(|_| may_run)?)?));
        if let Some((stop, timeout)) = stop.or_else(overdue) {
            tasks.is_stopped = true;
            self.endpoint.act_within(|state| self.stop(state, stop, timeout));
        }
        if let Some(failure) = self.failure() {
            ended.extend(tasks.all.drain(..).map(|task| (task.completion, Err(failure.clone()))));
        }
        let is_ready = queue.turn.get().is_used_up();
        if (queue.len.load(Ordering::Relaxed) == 0) != tasks.all.is_empty() {
            self.endpoint.set_busy(self, !tasks.all.is_empty());
        }
        // While it was not known to be busy, word that it is ready may have gone unheeded.
        let is_new = queue.len.load(Ordering::Relaxed) == 0;
        let has_moved = queue.turn.get().has_moved || !ended.is_empty();
        queue.len.store(tasks.all.len(), Ordering::Release);
        if (is_ready || is_new) && !tasks.all.is_empty() && self.board.get().is_none() {
            self.endpoint.lock().transport.want_turn(self.id, true);
        }
        (has_moved, ended)
    }

    fn end_tasks(&self, ended: Ended) {
        self.endpoint.catch_up();
        if !ended.is_empty() {
            ended.into_iter().for_each(|(completion, outcome)| completion.finish(outcome));
            self.endpoint.ring();
        }
    }
}
