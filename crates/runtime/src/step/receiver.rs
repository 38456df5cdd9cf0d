//! Receiving messages from one rank: blocking, polling or in a task.

use std::mem::take;
use std::ops::Range;
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};

use dist_core::codec::spare;
use dist_core::{Call, ErrorKind, Group, Pending, Result};

use super::message::{Assembly, Message};
use super::{MESSAGE_BYTES, blame, ring};

/// What to do while a message has not come.
#[derive(Clone, Copy)]
pub(super) enum Wait<'a> {
    Block,
    Return,
    Wake(&'a Waker),
}

/// The outcome of a poll that was told to [block](Wait::Block).
pub(super) fn blocked<T>(poll: Poll<T>) -> T {
    let Poll::Ready(outcome) = poll else { unreachable!("it blocks until it is ready") };
    outcome
}

pub(super) struct Receiver {
    from: usize,
    tag: u32,
    /// Where all parts but frames are.
    ring: Option<ring::Reader>,
    assembly: Assembly,
    /// The part that is being received, unless `posted` has it, and how much of it has been.
    part: Vec<u8>,
    filled: usize,
    posted: Option<Pending<(Vec<u8>, [u8; 1])>>,
}

impl Receiver {
    pub(super) fn new(from: usize, tag: u32, ring: Option<ring::Reader>) -> Self {
        let (assembly, part, filled, posted) = Default::default();
        Self { from, tag, ring, assembly, part, filled, posted }
    }

    /// An error within a message ends the group, since its rest would be taken for the next.
    pub(super) fn poll(&mut self, group: &Group, wait: Wait<'_>) -> Poll<Result<Message>> {
        self.assemble(group, wait).map_err(|error| match (&self.assembly, error.kind()) {
            (Assembly::Frame, ErrorKind::Unsupported | ErrorKind::LimitExceeded) => error,
            _ => group.fail(error),
        })
    }

    fn assemble(&mut self, group: &Group, wait: Wait<'_>) -> Poll<Result<Message>> {
        loop {
            let length = self.assembly.wanted();
            if self.part.is_empty() && self.posted.is_none() {
                self.part = spare::room(length).map_err(|it| it.with_peer(group.global_rank()))?;
            }
            let is_in_ring = self.ring.is_some() && !matches!(self.assembly, Assembly::Frame);
            while self.filled < length {
                let most = if is_in_ring { ring::PIECE } else { MESSAGE_BYTES };
                let piece = self.filled..length.min(self.filled + most);
                ready!(self.receive(group, (!is_in_ring).then(|| piece.clone()), wait))?;
                self.filled = piece.end;
                if let Some(ring) = self.ring.as_mut().filter(|_| is_in_ring) {
                    ring.read(&mut self.part[piece]);
                }
            }
            self.filled = 0;
            let nonsense =
                |_| blame(group, self.from, ErrorKind::Protocol, "sent what makes no sense");
            if let Some(message) = self.assembly.add(take(&mut self.part)).map_err(nonsense)? {
                return Poll::Ready(Ok(message));
            }
        }
    }

    /// Receives a `piece` of the part, or else the byte which says that it is in the ring.
    fn receive(
        &mut self,
        group: &Group,
        piece: Option<Range<usize>>,
        wait: Wait<'_>,
    ) -> Poll<Result<()>> {
        let (from, tag) = (self.from, self.tag);
        let mut posted = match (self.posted.take(), wait) {
            (Some(posted), _) => posted,
            (None, Wait::Block) => {
                let byte = &mut [0][..];
                return Poll::Ready(group.recv(
                    piece.map_or(byte, |it| &mut self.part[it]),
                    from,
                    tag,
                ));
            }
            (None, _) => group.start((take(&mut self.part), [0]), |(part, byte)| {
                Call::recv(piece.map_or(&mut byte[..], |it| &mut part[it]), from, tag)
            })?,
        };
        let outcome = match wait {
            Wait::Wake(waker) => Pin::new(&mut posted).poll(&mut Context::from_waker(waker)),
            Wait::Return if !posted.is_done() => Poll::Pending,
            _ => return Poll::Ready(posted.wait().map(|(part, _)| self.part = part)),
        };
        self.posted = outcome.is_pending().then_some(posted);
        outcome.map_ok(|(part, _)| self.part = part)
    }
}
