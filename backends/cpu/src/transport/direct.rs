//! The short way for a lone message in shared memory: between its buffer and the pipe, past the
//! matcher and the stream's queue. Each function does all of it or, if anything is in the way, nothing.
#![allow(unsafe_code)]

use std::slice;

use dist_core::backend::Completion;
use smallvec::smallvec;

use super::frame::Kind;
use super::stream::Stream;
use super::traffic::Traffic;
use super::wire::Wire;
use super::{RequestId, Started, Transfer, Transport};
use crate::members::GroupId;
use crate::pace::Pace;

/// The other end of a transfer. Its caller knows the peer sooner than a look at the group would.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Address {
    pub(crate) group: GroupId,
    pub(crate) peer: usize,
}

/// A started receive that is posted only when the transport is next used in the long way, as the
/// endpoint's thread does within a tick. Until then a wait for it can take the short one.
#[derive(Debug)]
pub(super) struct Deferred {
    to: Address,
    transfer: Transfer,
    started: Started,
}

impl Transport {
    /// The group and the stream of `transfer`, if that needs no setting up and has not failed.
    #[inline(always)]
    fn route(&mut self, to: Address, transfer: &Transfer) -> Option<(&mut Traffic, &mut Stream)> {
        let (traffic, rank) = (self.groups.get_mut(&to.group)?, transfer.rank?);
        let state = &traffic.peers[rank];
        let is_usual = state.is_watched && !state.has_left && !traffic.has_failed;
        Some((traffic, self.streams.existing(to.peer).filter(|_| is_usual)?))
    }

    /// # Safety
    /// The buffer is valid and not in use elsewhere.
    #[inline(always)]
    pub(crate) unsafe fn send_at_once(&mut self, to: Address, transfer: &Transfer) -> bool {
        let Some((_, stream)) = self.route(to, transfer) else { return false };
        let header = transfer.header(Kind::Eager, to.group);
        let is_clear = !stream.has_output() && !stream.is_gone && header.charge() <= stream.credit;
        let (Wire::Pipe(pipe), true) = (&mut stream.wire, is_clear) else { return false };
        // SAFETY: the caller's promise.
        let body = unsafe { slice::from_raw_parts(transfer.start, transfer.len) };
        let is_sent = pipe.write_whole(header.to_words(), body);
        stream.credit -= if is_sent { header.charge() } else { 0 };
        is_sent
    }

    /// It waits for no more than a glance.
    ///
    /// # Safety
    /// The buffer is valid and not in use elsewhere.
    #[inline(always)]
    pub(crate) unsafe fn receive_at_once(
        &mut self,
        to: Address,
        transfer: &Transfer,
        pace: &Pace,
    ) -> bool {
        let is_first = self.deferred.is_none() && transfer.envelope.is_none();
        let Some((traffic, stream)) = self.route(to, transfer) else { return false };
        let is_clear = is_first && stream.is_between_frames() && traffic.matcher.is_empty();
        let (Wire::Pipe(pipe), true) = (&mut stream.wire, is_clear) else { return false };
        let header = transfer.header(Kind::Eager, to.group);
        // SAFETY: the caller's promise.
        let into = unsafe { slice::from_raw_parts_mut(transfer.start, transfer.len) };
        let is_received = pipe.read_whole(header.to_words(), into, pace);
        if is_received {
            self.streams.owe(to.peer, header.charge());
            self.flush_all();
        }
        is_received
    }

    /// What a receive would be called, if it can be [deferred](Self::defer).
    #[inline(always)]
    pub(crate) fn deferrable(&mut self, to: Address, transfer: &Transfer) -> Option<RequestId> {
        let is_first = self.deferred.is_none();
        let (traffic, stream) = self.route(to, transfer)?;
        let is_clear =
            is_first && matches!(stream.wire, Wire::Pipe(_)) && traffic.matcher.is_empty();
        let request = traffic.lone_request().filter(|_| is_clear)?;
        traffic.posts += 1;
        Some(request)
    }

    /// # Safety
    /// As for [`post`](Self::post), and the receive has just been found deferrable.
    #[inline(always)]
    pub(crate) unsafe fn defer(&mut self, to: Address, transfer: Transfer, started: Started) {
        self.deferred = Some(Deferred { to, transfer, started });
    }

    /// Ends the deferred receive, or else posts it.
    #[inline(always)]
    pub(crate) fn finish_deferred(&mut self, pace: &Pace) -> Option<Completion> {
        let deferred = self.deferred.take()?;
        // SAFETY: the promise that it was deferred with.
        if unsafe { self.receive_at_once(deferred.to, &deferred.transfer, pace) } {
            return Some(deferred.started.completion);
        }
        self.post_late(deferred);
        None
    }

    #[inline(always)]
    pub(super) fn post_deferred(&mut self) {
        if let Some(deferred) = self.deferred.take_if(|_| true) {
            self.post_late(deferred);
        }
    }

    #[inline(never)]
    fn post_late(&mut self, Deferred { to, transfer, started }: Deferred) {
        // It gets the name that it was promised, since nothing was posted in between.
        self.groups.get_mut(&to.group).into_iter().for_each(|traffic| traffic.posts -= 1);
        // SAFETY: the promise that it was deferred with. Its group posts it before it ends.
        unsafe { self.post(to.group, smallvec![transfer], Some(started)) };
    }
}
