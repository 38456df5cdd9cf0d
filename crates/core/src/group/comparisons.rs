//! Comparing the ranks' calls on a device, while the device works.
//!
//! A group with a device has a second host communicator, so that the comparisons keep the order of
//! the device's calls and need no place in that of the host's. A collective is compared by one that
//! [stands for](Op::stands_for) it. A send tells its receive what it sends.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Once};
use std::time::{Duration, Instant};

use super::lanes::{self, Lanes};
use super::work::this_thread;
use crate::backend::{
    Communicator, Completion, Connect, Context, Op, Outcome, RawBuf, Request, Signature, contain,
    fingerprint,
};
use crate::fork::lock;
use crate::{Call, DType, Error, ErrorKind, OpKind, Result};

/// A call waits while this many before it have not been compared.
const MOST_PENDING: usize = 1 << 16;

/// What one rank tells another: a signature, or a dtype, a count and one more word. That is the
/// sender's balance in an all-to-all, and its [last exchange](Comparisons::last_exchange) in a message.
type Part = [u64; 3];

/// The buffers of one comparison.
#[derive(Default)]
struct Terms {
    signature: Option<Signature>,
    sent: Vec<Part>,
    coming: Vec<[AtomicU64; 3]>,
    /// For each of those, the sender and the dtype and count that this rank has room for. It is empty
    /// if they are signatures.
    expected: Vec<(usize, DType, usize)>,
    last_exchange: u64,
}

#[derive(Clone)]
pub(super) struct Comparison {
    request: Arc<Request>,
    terms: Arc<Terms>,
    /// That of the call on the device.
    pub(super) call: Context,
    /// Whether this rank must see it end before it trusts that call, or exits.
    pub(super) is_needed: bool,
}

pub(super) struct Comparisons {
    communicator: Arc<dyn Communicator>,
    lanes: Arc<Lanes>,
    rank: usize,
    members: Arc<[usize]>,
    is_deterministic: bool,
    /// The number of the last collective that a device may build from messages. A message that was sent
    /// before it and received after it, or the reverse, would trade places with one of those.
    last_exchange: AtomicU64,
    /// The oldest first. One leaves only once it has agreed.
    pending: Mutex<VecDeque<Comparison>>,
}

fn words<T>(parts: &[[T; 3]]) -> RawBuf {
    RawBuf::host(parts.as_ptr().cast_mut().cast(), 3 * parts.len(), DType::U64)
}

impl Comparisons {
    pub(super) fn new(communicator: Box<dyn Communicator>, request: &Connect) -> Self {
        Self {
            communicator: communicator.into(),
            lanes: Arc::default(),
            rank: request.rank,
            members: request.members.clone(),
            is_deterministic: request.options.deterministic,
            last_exchange: AtomicU64::new(0),
            pending: Mutex::default(),
        }
    }

    fn has_threads(&self) -> bool {
        self.communicator.progress().is_none()
    }

    /// Starts to compare the collective `op`. No two threads do so at once.
    pub(super) fn of_collective(&self, op: &Op<'_>, context: Context) -> Comparison {
        if matches!(op.kind, OpKind::Gather | OpKind::Scatter | OpKind::AllToAll)
            || op.output_counts.is_some()
            || op.reduce.is_some() && self.is_deterministic
        {
            self.last_exchange.store(context.sequence, Relaxed);
        }
        let mut terms = Terms::default();
        if let Some((sent, expected)) = op.input_counts.zip(op.output_counts) {
            let (me, dtype) = (self.rank, op.input.dtype);
            // All balances add up to 0 if all pairs agree, so every rank learns whether they do.
            let balance =
                (0..sent.len()).fold(0_u64, |sum, peer| {
                    sum.wrapping_add(fingerprint([me, peer, sent[peer]]))
                        .wrapping_sub(fingerprint([peer, me, expected[peer]]))
                });
            terms.sent = sent.iter().map(|&count| [dtype as u64, count as u64, balance]).collect();
            terms.expected =
                (0..).zip(expected).map(|(peer, &count)| (peer, dtype, count)).collect();
            terms.coming.resize_with(sent.len(), Default::default);
        }
        self.start_collective(Signature::of(op, context.sequence), terms, context, true)
    }

    /// Starts to check that all ranks have refused this collective, which is of this `kind`.
    pub(super) fn of_refusal(&self, kind: OpKind, sequence: u64) -> Comparison {
        let signature = Signature::of(&Op::refusal(kind, 1), sequence);
        self.start_collective(
            signature,
            Terms::default(),
            Context::new(sequence, Duration::MAX),
            false,
        )
    }

    fn start_collective(
        &self,
        signature: Signature,
        mut terms: Terms,
        context: Context,
        is_needed: bool,
    ) -> Comparison {
        let kind = match terms.sent.is_empty() {
            false => OpKind::AllToAll,
            // A plugin's ABI carries no signature, so they travel as data.
            true if self.has_threads() => {
                terms.sent.push(signature.to_words());
                terms.coming.resize_with(self.members.len(), Default::default);
                OpKind::AllGather
            }
            true => OpKind::Barrier,
        };
        let terms = Arc::new(Terms { signature: Some(signature), ..terms });
        let mut op = match kind {
            OpKind::Barrier => Call::barrier().0,
            _ => Op::new(kind, words(&terms.sent), words(&terms.coming)),
        };
        op.stands_for = terms.signature.as_ref();
        self.start(&[op], &terms, context, is_needed)
    }

    /// Starts to compare these sends and receives.
    pub(super) fn of_messages(&self, ops: &[Op<'_>], context: Context) {
        if !self.communicator.allows_background_calls() {
            // A receive would have to wait here for its sender.
            return;
        }
        let last_exchange = self.last_exchange.load(Relaxed);
        let mut terms = Terms { last_exchange, ..Terms::default() };
        for Op { kind, peer, input, output, .. } in ops {
            match kind {
                OpKind::Send => {
                    terms.sent.push([input.dtype as u64, input.count as u64, last_exchange])
                }
                _ => terms.expected.push((*peer, output.dtype, output.count)),
            }
        }
        terms.coming.resize_with(terms.expected.len(), Default::default);
        let (terms, none) = (Arc::new(terms), words::<u64>(&[]));
        let (mut sent, mut coming) = (terms.sent.chunks(1), terms.coming.chunks(1));
        let message = |op: &Op<'_>| {
            let (input, output) = match op.kind {
                OpKind::Send => (sent.next().map_or(none, words), none),
                _ => (none, coming.next().map_or(none, words)),
            };
            Op { peer: op.peer, tag: op.tag, ..Op::new(op.kind, input, output) }
        };
        let messages = Vec::from_iter(ops.iter().map(message));
        // A send on a thread is lost if the process exits first.
        self.start(&messages, &terms, context, !terms.coming.is_empty() || self.has_threads());
    }

    /// All that `ops` point to is in `terms`.
    fn start(
        &self,
        ops: &[Op<'_>],
        terms: &Arc<Terms>,
        context: Context,
        is_needed: bool,
    ) -> Comparison {
        let (completion, request) = Completion::new(ops, None);
        // SAFETY: `pending` keeps the terms until the request is done, and then `drop` hands them to it.
        unsafe {
            match self.communicator.progress() {
                Some(progress) => _ = progress.start(ops, context, completion),
                None if self.communicator.allows_background_calls() => {
                    self.queue(ops, context, completion);
                }
                None => completion.finish(self.communicator.run(ops, context)),
            }
        }
        let comparison = Comparison { request, terms: terms.clone(), call: context, is_needed };
        lock(&self.pending).push_back(comparison.clone());
        comparison
    }

    /// # Safety
    /// What `ops` point to stays valid until `completion` is finished.
    unsafe fn queue(&self, ops: &[Op<'_>], context: Context, completion: Completion) {
        let communicator = self.communicator.clone();
        let run = move |ops: &[Op<'_>], time_left: Option<Duration>| {
            let context = Context { timeout: time_left.unwrap_or_default(), ..context };
            let failure = match time_left {
                // SAFETY: the caller's promise, and the lanes keep the collectives in order.
                Some(_) => match contain(|| unsafe { communicator.run(ops, context) }) {
                    Some(outcome) => return outcome,
                    None => Error::new(ErrorKind::Backend, "the backend panicked"),
                },
                None => Error::new(ErrorKind::Timeout, "timed out behind an earlier device call"),
            };
            Err(failure)
        };
        let overlaps = self.communicator.overlaps_calls();
        // SAFETY: the caller's promise is passed on.
        let queued = unsafe { self.lanes.queue(ops, overlaps, context.timeout, completion, run) };
        queued.unwrap_or_else(|error| self.abort(&error));
    }

    /// Whether `comparison` has ended, and found no difference on any rank.
    pub(super) fn has_agreed(&self, comparison: &Comparison) -> Result<bool> {
        if !comparison.request.is_done() {
            return Ok(false);
        }
        let verdict = match comparison.request.outcome() {
            Outcome::Failed(error) if error.is_refusal() => {
                static WARNING: Once = Once::new();
                WARNING.call_once(|| {
                    crate::log::warn!(
                        "some calls on the device cannot be compared across ranks: {error}"
                    )
                });
                Ok(true)
            }
            Outcome::Failed(error) => Err(error),
            _ => self.judge(&comparison.terms),
        };
        verdict.map_err(|error| self.communicator.failure().unwrap_or(error))
    }

    /// `false` if the parts for another rank differ, which that rank will name.
    fn judge(&self, terms: &Terms) -> Result<bool> {
        if terms.expected.is_empty() {
            let read = |words: &[AtomicU64; 3]| words.each_ref().map(|it| it.load(Relaxed));
            let calls = terms.coming.iter().map(read).map(Signature::from_words);
            return Signature::compare(self.members.iter().copied().zip(calls))
                .map_or(Ok(true), Err);
        }
        let mut balance = 0_u64;
        for (coming, &(from, dtype, count)) in terms.coming.iter().zip(&terms.expected) {
            let [their_dtype, their_count, theirs] = coming.each_ref().map(|it| it.load(Relaxed));
            let (them, me) = (self.members[from], self.members[self.rank]);
            if [their_dtype, their_count] != [dtype as u64, count as u64] {
                let message = match DType::from_code(their_dtype as u8).filter(|&it| it != dtype) {
                    Some(sent) => format!(
                        "mismatch: rank {them} sends {their_count} elements of {sent} to rank {me}, \
                         which expects {count} of {dtype}"
                    ),
                    None => format!(
                        "mismatch: rank {them} sends {their_count} elements to rank {me}, which \
                         expects {count}"
                    ),
                };
                return Err(Error::new(ErrorKind::Mismatch, message).with_peer(them));
            }
            if terms.signature.is_some() {
                balance = balance.wrapping_add(theirs);
            } else if theirs != terms.last_exchange {
                let (sent, received) = if theirs < terms.last_exchange {
                    ("before", "after")
                } else {
                    ("after", "before")
                };
                let message = format!(
                    "mismatch: rank {them} sends to rank {me} {sent} collective #{} on the device, and \
                     rank {me} receives {received} it\n  that collective is made of messages too; make \
                     the two calls in one order on both ranks",
                    theirs.max(terms.last_exchange)
                );
                return Err(Error::new(ErrorKind::Mismatch, message).with_peer(them));
            }
        }
        Ok(balance == 0)
    }

    /// Forgets the oldest comparisons as far as they have agreed. Returns the one that a new call
    /// must wait for, if too many are left.
    pub(super) fn make_room(&self) -> Result<Option<Comparison>> {
        let most = if self.has_threads() { lanes::MOST_PENDING / 2 } else { MOST_PENDING };
        let mut pending = lock(&self.pending);
        while pending.front().map_or(Ok(false), |oldest| self.has_agreed(oldest))? {
            pending.pop_front();
        }
        Ok(pending.front().filter(|_| pending.len() >= most).cloned())
    }

    /// Forgets all that have agreed, and returns the first difference or failure.
    pub(super) fn failure(&self) -> Option<Error> {
        let mut found = None;
        lock(&self.pending).retain(|comparison| {
            !self.has_agreed(comparison).unwrap_or_else(|error| {
                found.get_or_insert(error);
                false
            })
        });
        found.iter().for_each(|error| self.abort(error));
        self.communicator.failure().or(found)
    }

    pub(super) fn abort(&self, cause: &Error) {
        self.communicator.abort(cause);
    }

    /// Those that have not agreed yet, the oldest first.
    pub(super) fn pending(&self) -> Vec<Comparison> {
        lock(&self.pending).iter().cloned().collect()
    }

    /// Waits until `comparison` has ended, or for `time`. It may return sooner.
    pub(super) fn wait(&self, Comparison { request, .. }: &Comparison, time: Duration) {
        match self.communicator.progress() {
            // Then it is another rank's verdict that is awaited.
            _ if request.is_done() => std::thread::sleep(time.min(Duration::from_millis(1))),
            Some(progress) => _ = progress.wait(&|| request.is_done(), time),
            None if request.is_done_or_wake(&this_thread()) => {}
            None => std::thread::park_timeout(time),
        }
    }

    /// Waits up to `time` for all to end, and says whether they have. Until then the other ranks
    /// need this one.
    pub(super) fn drain(&self, time: Duration) -> bool {
        let (began, pending) = (Instant::now(), self.pending());
        pending.iter().all(|comparison| {
            while !comparison.request.is_done() && began.elapsed() < time {
                self.wait(comparison, time.saturating_sub(began.elapsed()));
            }
            // A difference that only this rank can see must reach the others.
            self.has_agreed(comparison).err().inspect(|difference| self.abort(difference));
            comparison.request.is_done()
        })
    }
}

impl Drop for Comparisons {
    fn drop(&mut self) {
        for Comparison { request, terms, .. } in lock(&self.pending).drain(..) {
            request.keep_until_done(Box::new(terms));
        }
    }
}
