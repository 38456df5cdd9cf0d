//! The `Communicator` that a group is given, which hands each call to its kind.

use std::sync::Mutex;
use std::time::Duration;

use dist_core::backend::{Communicator, Context, Op};
use dist_core::fork::lock;
use dist_core::{Device, Error, ErrorKind, Result};

use crate::calls::{Threads, check_thread, threads};
use crate::collectives::{self, Staging};
use crate::group::{Deadline, GroupState};
use crate::messages::{self, MessageState};
use crate::pending::Pending;

#[derive(Debug)]
pub(crate) struct MpiCommunicator {
    group: GroupState,
    messages: Mutex<MessageState>,
    staging: Mutex<Pending<Staging>>,
}

impl MpiCommunicator {
    pub(crate) fn new(group: GroupState) -> Self {
        Self { group, messages: Mutex::default(), staging: Mutex::default() }
    }

    /// # Safety
    /// As for [`Communicator::run`].
    unsafe fn run_checked(&self, ops: &[Op<'_>], context: Context) -> Result<()> {
        let mut deadline = Deadline::new(context.timeout);
        if !ops[0].kind.is_collective() {
            // SAFETY: the caller's promise.
            return unsafe { messages::run(&self.group, &self.messages, ops, &mut deadline) };
        }
        let mut staging = lock(&self.staging);
        for (op, sequence) in ops.iter().zip(context.sequence..) {
            self.group.poll_control()?.begun = sequence;
            // SAFETY: the caller's promise.
            unsafe { collectives::run(&self.group, op, sequence, &mut staging, &mut deadline)? };
        }
        Ok(())
    }
}

// SAFETY: only this thread copies to and from the ops' buffers; MPI sees none but our own.
unsafe impl Communicator for MpiCommunicator {
    unsafe fn run(&self, ops: &[Op<'_>], context: Context) -> Result<()> {
        if ops[0].input.device != Device::Host {
            return Err(Error::new(ErrorKind::Unsupported, "the mpi backend takes host memory"));
        }
        check_thread()?;
        // SAFETY: the caller's promise.
        unsafe { self.run_checked(ops, context) }.map_err(|error| self.group.fail(error))
    }

    fn allows_background_calls(&self) -> bool {
        threads() == Threads::Any
    }

    fn abort(&self, cause: &Error) {
        self.group.fail(cause.clone());
    }

    fn failure(&self) -> Option<Error> {
        self.group.failure()
    }

    fn departure(&self, rank: usize) -> Option<Error> {
        Some(self.group.lost(rank, self.group.poll_control().ok()?.left.get(&rank)?))
    }

    fn waited(&self) -> Duration {
        self.group.waited()
    }
}

impl Drop for MpiCommunicator {
    fn drop(&mut self) {
        if let Err(error) = self.group.leave(|rank| lock(&self.messages).received_from(rank)) {
            self.group.fail(error);
        }
    }
}
