//! A group's sends, receives and probes.
#![allow(unsafe_code)]

use std::time::Duration;

use dist_core::backend::Op;
use dist_core::{Envelope, OpKind, Result};
use smallvec::SmallVec;

use crate::endpoint::State;
use crate::group::Group;
use crate::transport::{Address, RequestId, Started, Transfer};
use crate::wait::{Look, Poll, Stop};

impl Group {
    #[inline(always)]
    fn address(&self, transfer: &Transfer) -> Address {
        Address { group: self.id, peer: self.members.peers[transfer.rank.unwrap_or(0)] }
    }

    #[inline]
    fn transfers(&self, ops: &[Op<'_>]) -> SmallVec<[Transfer; 2]> {
        let mut transfers = SmallVec::with_capacity(ops.len());
        ops.iter().for_each(|op| transfers.push(Transfer::of(op, self.members.rank)));
        transfers
    }

    /// Whether a send could be done there and then. `catch_up` must follow.
    ///
    /// # Safety
    /// Its buffer is valid and not in use elsewhere.
    #[inline(always)]
    pub(crate) unsafe fn try_send(&self, transfer: &Transfer) -> bool {
        let to = self.address(transfer);
        // SAFETY: the caller's promise is passed on.
        self.endpoint.act_within(|state| unsafe { state.transport.send_at_once(to, transfer) })
    }

    /// Whether a receive could be done within the time that a peer in step would need.
    ///
    /// # Safety
    /// Its buffer is valid and not in use elsewhere.
    #[inline(always)]
    pub(crate) unsafe fn try_receive(&self, transfer: &Transfer) -> bool {
        let (endpoint, from) = (&*self.endpoint, self.address(transfer));
        endpoint.note_caller();
        // SAFETY: the caller's promise is passed on.
        let look = |it: &mut State| unsafe {
            it.transport.receive_at_once(from, transfer, &endpoint.pace)
        };
        let mut looks = endpoint.pace.socket_looks;
        loop {
            match endpoint.act(look) {
                None if looks > 0 && !endpoint.has_background_work() => looks -= 1,
                outcome => return outcome == Some(true),
            }
        }
    }

    /// # Safety
    /// As for [`Communicator::run`](dist_core::Communicator::run), and `ops` are no collectives.
    #[inline]
    pub(crate) unsafe fn run_messages(&self, ops: &[Op<'_>], timeout: Duration) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe {
            match ops {
                [op @ Op { kind: OpKind::Recv, .. }]
                    if self.try_receive(&Transfer::of(op, self.members.rank)) =>
                {
                    Ok(())
                }
                _ => self.post_and_wait(ops, timeout),
            }
        }
    }

    /// # Safety
    /// As for [`run_messages`](Self::run_messages).
    #[inline(never)]
    unsafe fn post_and_wait(&self, ops: &[Op<'_>], timeout: Duration) -> Result<()> {
        // SAFETY: the caller's promise, and this returns only once the request or the group has ended.
        let post =
            |it: &mut State| unsafe { it.transport.post(self.id, self.transfers(ops), None) };
        let request =
            self.endpoint.act(|state| self.failure().map_or_else(|| Ok(post(state)), Err))?;
        let outcome = self.wait(timeout).until(self.endpoint.bell(), |look, _| {
            let ask = |state: &mut State| match state.transport.take_finished(self.id, request) {
                true => Ok(true),
                false => self.failure().map_or(Ok(false), |error| Err(Stop::Failed(error))),
            };
            let (moved, is_done) = self.endpoint.drive(look, self, ask);
            Ok(Poll::of(is_done?, moved))
        });
        if outcome.is_ok() {
            return Ok(());
        }
        let has_just_ended = self.endpoint.act(|state| {
            let question = state.transport.question(self.id, request, timeout);
            question.into_iter().for_each(|question| state.ask(self.id, question));
            state.transport.take_finished(self.id, request)
        });
        if has_just_ended { Ok(()) } else { Err(self.await_failure()) }
    }

    /// # Safety
    /// As for [`Progress::start`](dist_core::backend::Progress::start), and `ops` are no collectives.
    #[inline]
    pub(crate) unsafe fn start_messages(&self, ops: &[Op<'_>], started: Started) -> u64 {
        if let [op @ Op { kind: OpKind::Recv, .. }] = ops {
            let (transfer, mut state) = (Transfer::of(op, self.members.rank), self.endpoint.lock());
            if let Some(RequestId(request)) =
                state.transport.deferrable(self.address(&transfer), &transfer)
            {
                // SAFETY: the caller's promise, and the completion ends with the request or the group.
                unsafe { state.transport.defer(self.address(&transfer), transfer, started) };
                drop(state);
                self.endpoint.leave_to_thread();
                return request;
            }
        }
        // SAFETY: as above.
        let posted = self.endpoint.act(|state| unsafe {
            match self.failure() {
                Some(failure) => Err((started, failure)),
                None => Ok(state.transport.post(self.id, self.transfers(ops), Some(started))),
            }
        });
        posted.map_err(|(started, it)| started.completion.finish(Err(it))).map_or(0, |it| it.0)
    }

    /// Ends a receive that was just started, if its message comes at once.
    #[inline]
    pub(crate) fn finish_deferred(&self) {
        let endpoint = &*self.endpoint;
        if let Some(completion) = endpoint.act(|it| it.transport.finish_deferred(&endpoint.pace)) {
            completion.finish(Ok(()));
            endpoint.ring();
        }
    }

    pub(crate) fn probe(
        &self,
        from: Option<usize>,
        tag: u32,
        wait: Duration,
    ) -> Result<Option<Envelope>> {
        let (endpoint, mut found) = (&self.endpoint, None);
        let mut look_again = |look: Look| {
            let (moved, envelope) = endpoint.drive(look, self, |state| {
                let probed = state.transport.probe(self.id, from, tag);
                let missed = |peer| Stop::Failed(state.protocol.missed(self.id, peer));
                self.failure().map_or(probed.map_err(missed), |error| Err(Stop::Failed(error)))
            });
            found = envelope?;
            Ok(Poll::of(found.is_some(), moved))
        };
        endpoint.act(|state| state.transport.begin_probe(self.id));
        let outcome = match wait {
            Duration::ZERO => look_again(Look::Yield).map(drop),
            _ => self.wait(wait).until(endpoint.bell(), |look, _| look_again(look)),
        };
        endpoint.act(|state| state.transport.end_probe());
        match outcome {
            Ok(()) | Err(Stop::TimedOut) => Ok(found),
            Err(stop) => Err(self.fail(stop, wait)),
        }
    }
}
