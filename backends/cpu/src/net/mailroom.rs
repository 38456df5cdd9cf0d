//! Tagged sends and receives, from any number of threads.
//!
//! A thread only ever touches its own call's buffers.
#![allow(unsafe_code)]

use std::slice;
use std::sync::{Mutex, MutexGuard, OnceLock};

use dist_core::OpKind;
use dist_core::backend::{Op, Signature};

use super::Lane;
use super::channel::{Channel, Routes};
use super::desk::{Desk, Request, Wish};
use crate::lock;
use crate::wait::{Poll, Stop, Waiter};

#[derive(Debug)]
pub(crate) struct Mailroom {
    routes: Routes,
    stash_bytes: usize,
    desks: Box<[OnceLock<Box<Mutex<Desk>>>]>,
}

impl Mailroom {
    pub(crate) fn new(routes: Routes, stash_bytes: usize) -> Self {
        let desks = (0..routes.control.size()).map(|_| OnceLock::new()).collect();
        Self { routes, stash_bytes, desks }
    }

    /// Runs sends and receives. On a stop, it also says which of them was unfinished.
    ///
    /// # Safety
    /// `ops` have passed the group's checks, and their buffers are valid.
    #[inline]
    pub(crate) unsafe fn run(
        &self,
        ops: &[Op<'_>],
        waiter: &mut Waiter<'_>,
    ) -> Result<(), (Stop, usize)> {
        // SAFETY: the caller's promise is passed on.
        unsafe {
            match ops {
                [op] if self.finish_at_once(op, waiter) => Ok(()),
                _ => self.run_in_steps(ops, waiter),
            }
        }
    }

    #[inline(never)]
    unsafe fn run_in_steps(
        &self,
        ops: &[Op<'_>],
        waiter: &mut Waiter<'_>,
    ) -> Result<(), (Stop, usize)> {
        let (mut one, mut many);
        let requests: &mut [Request] = if ops.len() == 1 {
            one = [Request::default()];
            &mut one
        } else {
            let alike = |a: &Op<'_>, b: &Op<'_>| {
                (a.kind, a.peer) == (b.kind, b.peer) && (a.kind == OpKind::Send || a.tag == b.tag)
            };
            let after = |index: usize| ops[..index].iter().rposition(|op| alike(op, &ops[index]));
            many = Vec::from_iter((0..ops.len()).map(after).map(Request::after));
            &mut many
        };
        let outcome = waiter.until(self.routes.control.bell(), |drowsy| {
            let mut poll = Poll::Stuck;
            for (index, op) in ops.iter().enumerate() {
                let Request { is_done, after, .. } = requests[index];
                if !is_done && after.is_none_or(|earlier| requests[earlier].is_done) {
                    // SAFETY: the caller's promise is passed on.
                    if unsafe { self.advance(op, &mut requests[index], drowsy)? } {
                        poll = Poll::Moved;
                    }
                }
            }
            Ok(if requests.iter().all(|request| request.is_done) { Poll::Done } else { poll })
        });
        outcome.map_err(|stop| (stop, requests.iter().position(|it| !it.is_done).unwrap_or(0)))
    }

    #[inline]
    fn desk(&self, peer: usize) -> MutexGuard<'_, Desk> {
        lock(self.desks[peer].get_or_init(|| {
            Box::new(Mutex::new(Desk::new(Channel::open(&self.routes, peer, Lane::Messages))))
        }))
    }

    #[inline]
    fn wish<'a>(&'a self, op: &'a Op<'a>) -> Wish<'a> {
        Wish { op, control: &self.routes.control, stash_bytes: self.stash_bytes }
    }

    /// Does all of `op` or, if that takes more than a moment, nothing.
    #[inline]
    unsafe fn finish_at_once(&self, op: &Op<'_>, waiter: &Waiter<'_>) -> bool {
        // SAFETY: the caller vouches for the buffer.
        match unsafe { Payload::of(op) } {
            Payload::Out(bytes) => self.desk(op.peer).send_at_once(Signature::of(op, 0), bytes),
            Payload::In(bytes) => self.desk(op.peer).receive_at_once(&self.wish(op), bytes, waiter),
        }
    }

    /// Says whether anything moved.
    unsafe fn advance(
        &self,
        op: &Op<'_>,
        request: &mut Request,
        drowsy: bool,
    ) -> Result<bool, Stop> {
        let mut desk = self.desk(op.peer);
        // SAFETY: the caller vouches for the buffer.
        let moved = match unsafe { Payload::of(op) } {
            Payload::Out(bytes) => desk.send(Signature::of(op, 0), bytes, request, drowsy)?,
            Payload::In(bytes) => desk.receive(&self.wish(op), bytes, request, drowsy)?,
        };
        let has_others = desk.has_others_than(request);
        drop(desk);
        if moved && has_others {
            // Another thread may be asleep behind this request, or its message be at the head now.
            self.routes.control.bell().ring();
        }
        Ok(moved)
    }
}

enum Payload<'a> {
    Out(&'a [u8]),
    In(&'a mut [u8]),
}

impl<'a> Payload<'a> {
    /// # Safety
    /// The buffer of `op`, a send or a receive, is valid and not borrowed elsewhere.
    #[inline]
    unsafe fn of(op: &'a Op<'_>) -> Self {
        // SAFETY: the caller's promise.
        unsafe {
            match op.kind {
                OpKind::Send => Self::Out(slice::from_raw_parts(op.input.ptr, op.input.bytes())),
                _ => Self::In(slice::from_raw_parts_mut(op.output.ptr, op.output.bytes())),
            }
        }
    }
}
