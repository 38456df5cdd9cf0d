//! The end that sends steps.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::marker::PhantomData;
use std::sync::{Arc, Mutex};

use dist_core::backend::Background;
use dist_core::codec::Payload;
use dist_core::fork::lock;
use dist_core::{Error, ErrorKind, Group, Result, Watch};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::collector::Collector;
use super::message::{Kind, Message};
use super::receiver::{Wait, blocked};
use super::routes::{self, Fanout};
use super::ticket::{Replies, Ticket};
use super::{LEADER, blame, misuse};

/// Past this many requests whose tickets were dropped, a step waits for the oldest one's replies.
const MOST_ABANDONED: usize = 64;

/// Rank 0's end of a step queue, with steps of type `S` and replies of type `R`.
///
/// Sending waits only for a worker that is far behind. That and waiting for replies have the group's
/// deadline. If the leader is dropped without [`finish`](Self::finish), or its process dies, the
/// workers get an error.
///
/// ```
/// use dist_runtime::{StepLeader, StepWorker};
///
/// dist_runtime::spawn_threads(3, |world| {
///     if world.rank() == 0 {
///         let mut leader = StepLeader::<String, usize>::new(world)?;
///         let first = leader.request(&"prefill".to_owned())?;
///         let second = leader.request(&"decode".to_owned())?;
///         assert_eq!([first.wait()?, second.wait()?], [[7, 7], [6, 6]]);
///         return leader.finish();
///     }
///     let mut worker = StepWorker::<String, usize>::new(world)?;
///     while let Some(step) = worker.recv()? {
///         worker.reply(&step.len())?;
///     }
///     Ok(())
/// })?;
/// # Ok::<(), dist_runtime::Error>(())
/// ```
pub struct StepLeader<S, R = ()> {
    watches: Vec<Watch>,
    group: Group,
    fanout: Fanout,
    /// By number: the last request, and those whose replies may be wanted or still on their way.
    requests: BTreeMap<u64, Arc<Mutex<Replies>>>,
    /// Those of them that have no ticket.
    abandoned: BTreeSet<u64>,
    dropped: (flume::Sender<u64>, flume::Receiver<u64>),
    collector: Option<Collector>,
    types: PhantomData<fn(S) -> R>,
}

impl<S: Serialize, R: DeserializeOwned> StepLeader<S, R> {
    /// Opens a queue on rank 0 of `group`, while every other rank calls
    /// [`StepWorker::new`](super::StepWorker::new).
    ///
    /// The queue has a group of its own, so it never disturbs other calls on `group`.
    pub fn new(group: &Group) -> Result<Self> {
        let (group, _, fanout) = routes::open(group, true)?;
        let ((watches, requests, abandoned, types), dropped) =
            (Default::default(), flume::unbounded());
        Ok(Self { watches, group, fanout, requests, abandoned, dropped, collector: None, types })
    }

    /// Sends `step` to all workers, and wants no replies.
    pub fn send(&mut self, step: &S) -> Result<()> {
        self.publish(&Message { kind: Kind::Step, payload: Payload::encode(step)? })
    }

    /// Sends `step` to all workers, and wants a reply from each. The leader is free to do its own
    /// share, and to send more steps, before it waits for them.
    pub fn request(&mut self, step: &S) -> Result<Ticket<R>> {
        self.ask(step, None)
    }

    /// Like [`request`](Self::request), but only the workers with these `ranks` in the group reply.
    pub fn request_from(&mut self, step: &S, ranks: &[usize]) -> Result<Ticket<R>> {
        let workers = 1..self.group.size();
        let asked = BTreeSet::from_iter(ranks.iter().copied().filter(|it| workers.contains(it)));
        if asked.len() != ranks.len() {
            return Err(misuse(format!(
                "cannot ask ranks {ranks:?} for replies; name each once, from 1 to {}",
                workers.len()
            )));
        }
        self.ask(step, Some(asked.into_iter().collect()))
    }

    /// Waits for the replies to the last request, in place of its ticket.
    pub fn collect(&mut self) -> Result<Vec<R>> {
        let Some((_, replies)) = self.requests.last_key_value() else {
            return Err(misuse("no replies are due; send the step with `request`"));
        };
        blocked(lock(replies).take(Wait::Block))
    }

    /// Calls `report` on another thread if the queue fails while this leader lives: a worker dies,
    /// exits or is dropped, or a call fails, or it is aborted. A leader that waits for work passes
    /// the error to whatever it waits on.
    pub fn on_failure(&mut self, report: impl FnOnce(Error) + Send + 'static) -> Result<()> {
        self.group.watch(report).map(|watch| self.watches.push(watch))
    }

    /// Fails the queue, so that the workers get an error with this `reason`.
    pub fn abort(&self, reason: &str) {
        self.group.abort(reason);
    }

    /// Tells the workers that no more steps will come, and waits for the replies that are due, which
    /// their tickets keep.
    pub fn finish(mut self) -> Result<()> {
        self.watches.clear();
        // First, since a worker that polls may owe a reply until its next message comes.
        self.publish(&Message::bare(Kind::End))?;
        self.receive_all().map(|()| self.requests.clear())
    }

    fn ask(&mut self, step: &S, asked: Option<Vec<usize>>) -> Result<Ticket<R>> {
        let number = self.requests.last_key_value().map_or(0, |(last, _)| last + 1);
        let (tag, payload) = (number as u32, Payload::encode(step)?);
        let workers = asked.clone().unwrap_or_else(|| (1..self.group.size()).collect());
        if self.collector.is_none() && self.group.background() == Background::OnThreads {
            self.collector = Some(Collector::start()?);
        }
        self.publish(&Message { kind: Kind::Request { tag, asked }, payload })?;
        let replies = Arc::new(Mutex::new(Replies::new(self.group.clone(), tag, workers)));
        self.collector.iter().for_each(|collector| collector.add(&replies));
        self.requests.insert(number, replies.clone());
        Ok(Ticket { replies, number, dropped: self.dropped.0.clone(), reply: PhantomData })
    }

    fn publish(&mut self, message: &Message) -> Result<()> {
        // With no collector, a worker may be waiting in `reply`.
        if self.group.background() == Background::Never {
            self.receive_all()?;
        }
        self.discard_abandoned()?;
        self.fanout.send(message)
    }

    fn receive_all(&self) -> Result<()> {
        self.requests.values().try_for_each(|it| blocked(lock(it).receive(Wait::Block)))
    }

    fn discard_abandoned(&mut self) -> Result<()> {
        let Self { requests, abandoned, dropped: (_, dropped), .. } = self;
        let Some(&last) = requests.keys().next_back() else { return Ok(()) };
        for number in abandoned.last().copied().into_iter().chain(dropped.try_iter()) {
            if number != last && lock(&requests[&number]).have_come() {
                abandoned.remove(&number);
                requests.remove(&number);
            } else {
                abandoned.insert(number);
            }
        }
        while let Some(&oldest) = abandoned.first().filter(|&&it| it != last) {
            let wait = if abandoned.len() > MOST_ABANDONED { Wait::Block } else { Wait::Return };
            if lock(&requests[&oldest]).receive(wait)?.is_pending() {
                break;
            }
            abandoned.pop_first();
            requests.remove(&oldest);
        }
        Ok(())
    }
}

impl<S, R> Drop for StepLeader<S, R> {
    /// A ticket or the collector keeps this rank in the group, and so the workers would wait on.
    fn drop(&mut self) {
        let has_tickets = self.dropped.0.sender_count() > 1 && !self.requests.is_empty();
        if has_tickets
            || self.collector.is_some() && self.requests.values().any(|it| !lock(it).have_come())
        {
            self.watches.clear();
            let problem = "dropped its StepLeader without `finish`";
            self.group.fail(blame(&self.group, LEADER, ErrorKind::PeerLost, problem));
        }
    }
}

impl<S, R> fmt::Debug for StepLeader<S, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("StepLeader").field(&self.group).finish()
    }
}
