//! The short way for a small message: between its buffer and the wire, past the matcher and the
//! stream's queue. Each function does all of it or, if anything is in the way, nothing.
#![allow(unsafe_code)]

use std::slice;

use dist_core::backend::Completion;
use smallvec::smallvec;

use super::frame::{HEADER, Header, Kind};
use super::stream::Stream;
use super::traffic::Traffic;
use super::wire::{READ_BUFFER, Wire};
use super::{Event, RequestId, Started, Transfer, Transport};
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
        let is_watched = state.is_watched || !transfer.is_message();
        let is_usual = is_watched && !state.has_left && !traffic.has_failed;
        Some((traffic, self.streams.existing(to.peer).filter(|_| is_usual)?))
    }

    /// # Safety
    /// The buffer is valid and not in use elsewhere.
    #[inline(always)]
    pub(crate) unsafe fn send_at_once(&mut self, to: Address, transfer: &Transfer) -> bool {
        let Some((_, stream)) = self.route(to, transfer) else { return false };
        let header = transfer.header(Kind::Eager, to.group);
        if stream.has_frames()
            || stream.is_broken
            || stream.is_gone
            || header.charge() > stream.credit
        {
            return false;
        }
        // SAFETY: the caller's promise.
        let body = unsafe { slice::from_raw_parts(transfer.start, transfer.len) };
        let Wire::Pipe(pipe) = &mut stream.wire else {
            return self.send_on_socket(to.peer, header, body);
        };
        let is_sent = pipe.write_whole(header.to_words(), body);
        stream.credit -= if is_sent { header.charge() } else { 0 };
        is_sent
    }

    #[inline(never)]
    fn send_on_socket(&mut self, peer: usize, header: Header, body: &[u8]) -> bool {
        let stream = self.streams.get(peer);
        if stream.wire.socket().is_none() || HEADER + body.len() > READ_BUFFER {
            return false;
        }
        match stream.write_or_keep(header, body) {
            Ok(()) => {
                stream.credit -= header.charge();
                self.needs_thread |= stream.has_frames();
                true
            }
            Err(cause) => {
                self.streams.events.push_back(Event::Broken(peer, cause.into()));
                false
            }
        }
    }

    /// On a pipe it waits for a glance. `None` if a socket has nothing yet.
    ///
    /// # Safety
    /// The buffer is valid and not in use elsewhere.
    #[inline(always)]
    pub(crate) unsafe fn receive_at_once(
        &mut self,
        to: Address,
        transfer: &Transfer,
        pace: &Pace,
    ) -> Option<bool> {
        let is_first = self.deferred.is_none() && transfer.envelope.is_none();
        let Some((traffic, stream)) = self.route(to, transfer) else { return Some(false) };
        if !(is_first && stream.is_between_frames() && traffic.matcher.is_empty()) {
            return Some(false);
        }
        let header = transfer.header(Kind::Eager, to.group);
        // SAFETY: the caller's promise.
        let into = unsafe { slice::from_raw_parts_mut(transfer.start, transfer.len) };
        let is_received = match &mut stream.wire {
            Wire::Pipe(pipe) => pipe.read_whole(header.to_words(), into, pace),
            _ => self.read_whole_from_socket(to.peer, header, into)?,
        };
        if is_received {
            self.streams.owe(to.peer, header.charge());
            self.flush_all();
        }
        Some(is_received)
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
        if unsafe { self.receive_at_once(deferred.to, &deferred.transfer, pace) } == Some(true) {
            return Some(deferred.started.completion);
        }
        self.post_late(deferred);
        None
    }

    #[inline(always)]
    pub(super) fn post_deferred(&mut self) {
        if let Some(deferred) = self.deferred.take() {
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
