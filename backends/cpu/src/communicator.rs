//! One rank's end of a group, as `dist-core` sees it.
#![allow(unsafe_code)]

use std::fmt;
use std::sync::{Arc, Weak};
use std::task::Waker;
use std::time::Duration;

use dist_core::backend::{
    Absence, Communicator, Completion, Connect, Context, Op, Progress, SharedMemory,
};
use dist_core::{Envelope, Error, Result};

use crate::endpoint::Running;
use crate::group::Group;
use crate::members::Members;
use crate::transport::{RequestId, Started, Transfer};
use crate::wait::{Look, Poll};

/// From this size on, a started call is worth waking the endpoint's thread for.
const LARGE_BYTES: usize = 256 << 10;

/// Dropping it leaves the group, and the last of a world closes the endpoint.
pub(crate) struct CpuCommunicator {
    pub(crate) group: Arc<Group>,
    pub(crate) running: Arc<Running>,
}

impl Drop for CpuCommunicator {
    fn drop(&mut self) {
        self.group.leave();
    }
}

impl fmt::Debug for CpuCommunicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CpuCommunicator").field(&self.group.members).finish()
    }
}

// SAFETY: a call ends well only once its transfers have, and with an error only once the group has
// failed, when the transport has let go of them. Peers write a shared buffer only during the call:
// a failed call takes its pages away.
unsafe impl Communicator for CpuCommunicator {
    unsafe fn run(&self, ops: &[Op<'_>], Context { sequence, timeout, .. }: Context) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe {
            match ops[0].kind.is_collective() {
                true => self.group.run_collectives(ops, sequence, timeout),
                false => self.group.run_messages(ops, timeout),
            }
        }
    }

    fn abort(&self, cause: &Error) {
        self.group.endpoint.act(|state| state.protocol.fail(self.group.id, cause));
    }

    fn failure(&self) -> Option<Error> {
        self.group.failure().or_else(|| {
            self.group.check_device_calls();
            self.group.failure()
        })
    }

    fn departure(&self, rank: usize) -> Option<Error> {
        let (id, peer) = (self.group.id, *self.group.members.peers.get(rank)?);
        self.group.endpoint.act(|state| {
            state.protocol.watch(id, peer);
            state.protocol.has_left(id, peer).then(|| state.protocol.missed(id, peer))
        })
    }

    fn absences(&self) -> Option<Vec<(usize, Absence)>> {
        Some(self.group.endpoint.act(|state| state.protocol.absences(self.group.id)))
    }

    fn waited(&self) -> Duration {
        self.group.waited.read(crate::pace::now)
    }

    unsafe fn alloc_shared(
        &self,
        bytes: usize,
        context: Context,
    ) -> Result<Option<Box<dyn SharedMemory>>> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.group.alloc_shared(bytes, context) }
    }

    #[inline]
    fn progress(&self) -> Option<&dyn Progress> {
        Some(self)
    }

    fn subgroup(
        &self,
        id: u64,
        ranks: &[usize],
        request: &Connect,
    ) -> Result<Option<Box<dyn Communicator>>> {
        let peers = ranks.iter().map(|&rank| self.group.members.peers[rank]).collect();
        let members = Arc::new(Members::new(request.rank, peers, request.members.clone()));
        let group = Group::join(&self.group.endpoint, (id, Some(self.group.id)), members, request);
        let child = Self { group, running: self.running.clone() };
        child.group.form(request)?;
        Ok(Some(Box::new(child)))
    }
}

// SAFETY: as for `Communicator`, with the completion for the return.
unsafe impl Progress for CpuCommunicator {
    unsafe fn start(&self, ops: &[Op<'_>], context: Context, completion: Completion) -> u64 {
        let (Context { sequence, timeout, .. }, mut request) = (context, 0);
        // SAFETY: the caller's promise is passed on.
        unsafe {
            match ops[0].kind.is_collective() {
                true => self.group.start_collectives(ops, sequence, timeout, completion),
                false => request = self.group.start_messages(ops, Started { completion, timeout }),
            }
        }
        if ops.iter().any(|op| op.input.bytes().max(op.output.bytes()) >= LARGE_BYTES) {
            self.hand_over();
        }
        request
    }

    unsafe fn try_send(&self, op: &Op<'_>) -> bool {
        // SAFETY: the caller's promise is passed on.
        let is_sent = unsafe { self.group.try_send(&Transfer::sending(op)) };
        self.group.endpoint.note_caller();
        self.group.endpoint.catch_up();
        is_sent
    }

    unsafe fn try_run(&self, op: &Op<'_>, context: Context, note: &dyn Fn()) -> Option<Result<()>> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.group.try_run(op, context.sequence, context.timeout, note) }
    }

    fn wait(&self, is_done: &dyn Fn() -> bool, timeout: Duration) -> bool {
        let (group, endpoint) = (&*self.group, &self.group.endpoint);
        let turn = |look| {
            let (moved, ()) = endpoint.drive(look, group, |_| ());
            Poll::of(is_done(), moved)
        };
        match timeout {
            Duration::ZERO => turn(Look::Yield) == Poll::Done,
            _ => {
                group.finish_deferred();
                is_done()
                    || group.wait(timeout).until(endpoint.bell(), |look, _| Ok(turn(look))).is_ok()
            }
        }
    }

    fn hand_over(&self) {
        self.group.endpoint.hand_over();
    }

    fn cancel(&self, request: u64) -> bool {
        self.group.endpoint.act(|state| state.transport.cancel(self.group.id, RequestId(request)))
    }

    fn probe(&self, from: Option<usize>, tag: u32, wait: Duration) -> Result<Option<Envelope>> {
        self.group.probe(from, tag, wait)
    }

    fn subscribe(&self, waker: Weak<Waker>, departures: bool) {
        self.group.subscribe(waker, departures);
    }
}
