//! The one path from a checked call to a communicator: numbering, recording and failing.
#![allow(unsafe_code)]

use std::panic::Location;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::order::Order;
use super::shrink::Lineage;
use super::validate::{self, refusal};
use super::world::World;
use crate::backend::{
    Communicator, Context, DeviceTally, Op, RawBuf, SharedMemory, Signature, disagreement,
};
use crate::flight::Recorder;
use crate::{Call, Device, Error, ErrorKind, OpKind, Result, lock};

/// What a call brings along besides its ops.
#[derive(Clone, Copy, Debug)]
pub(super) struct Caller {
    pub(super) timeout: Duration,
    pub(super) site: &'static Location<'static>,
}

/// One rank's state in one group.
#[derive(Debug)]
pub(super) struct Engine {
    pub(super) rank: usize,
    /// The group's identity, first failure and recent calls.
    pub(super) recorder: Arc<Recorder>,
    pub(super) order: Arc<Order>,
    /// How many collectives have begun. Whoever runs one holds this lock.
    pub(super) host_collectives: Mutex<u64>,
    pub(super) device_collectives: Mutex<u64>,
    /// `None` once the group has been shrunk.
    pub(super) lineage: Mutex<Option<Lineage>>,
    pub(super) device_tally: Option<Arc<DeviceTally>>,
    pub(super) device: Option<Box<dyn Communicator>>,
    pub(super) host: Arc<dyn Communicator>,
    /// Last, so that peers see this rank leave before a store hosted here waits for them.
    pub(super) world: Arc<World>,
}

impl Engine {
    pub(super) fn size(&self) -> usize {
        self.recorder.members.len()
    }

    #[inline(always)]
    pub(super) fn check(&self, ops: &[Op<'_>]) -> Result<()> {
        for op in ops {
            validate::check(op, &ops[0], self.rank, self.size())
                .and_then(|()| self.check_device(op.input.device))
                .map_err(|error| self.refused(op.kind, error))?;
        }
        Ok(())
    }

    #[inline]
    fn check_device(&self, device: Device) -> Result<()> {
        if device == Device::Host {
            return Ok(());
        }
        let ours = self.world.options.device;
        match self.device {
            Some(_) if device == ours => Ok(()),
            Some(_) => Err(refusal(format_args!("the buffer is on {device}, the group on {ours}"))),
            None => Err(refusal(format_args!(
                "the buffer is on {device}, but the group has no device backend; select `nccl`"
            ))),
        }
    }

    #[cold]
    pub(super) fn refused(&self, kind: OpKind, error: Error) -> Error {
        Error::new(error.kind(), format!("{kind} refused: {}", error.message()))
            .with_group(&self.recorder.name)
    }

    /// [`execute_in_turn`](Self::execute_in_turn), compiled without its loops.
    ///
    /// # Safety
    /// As for [`execute`](Self::execute).
    pub(super) unsafe fn execute_one_in_turn(&self, op: &Op<'_>, caller: Caller) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.execute_in_turn(std::slice::from_ref(op), caller) }
    }

    /// Runs `ops` after the background calls that they must follow.
    ///
    /// # Safety
    /// As for [`execute`](Self::execute).
    #[inline(always)]
    pub(super) unsafe fn execute_in_turn(&self, ops: &[Op<'_>], caller: Caller) -> Result<()> {
        let _turn = self.order.turn(ops);
        // SAFETY: the caller's promise is passed on.
        unsafe { self.execute(ops, caller) }
    }

    /// Runs `ops`, which must have passed [`check`](Self::check).
    ///
    /// # Safety
    /// The ops' buffers and counts must be valid, and not in use elsewhere, until this returns.
    #[inline(always)]
    pub(super) unsafe fn execute(&self, ops: &[Op<'_>], caller: Caller) -> Result<()> {
        if let Some(failure) = self.recorder.failure.get() {
            return Err(failure.clone());
        }
        // SAFETY: the caller's promise is passed on.
        unsafe {
            match ops {
                [] => Ok(()),
                _ if ops.iter().any(|op| op.rows > 1) => self.execute_by_rows(ops, caller),
                _ => self.submit(ops, caller),
            }
        }
    }

    /// # Safety
    /// As for [`execute`](Self::execute), and `ops` is not empty.
    #[inline(always)]
    unsafe fn submit(&self, ops: &[Op<'_>], caller: Caller) -> Result<()> {
        let (communicator, collectives, tally) = match &self.device {
            Some(device) if ops[0].input.device != Device::Host => {
                if self.world.options.check_device_calls && ops[0].kind.is_collective() {
                    self.compare_across_ranks(ops, caller)?;
                }
                (&**device, &self.device_collectives, self.device_tally.as_deref())
            }
            _ => (&*self.host, &self.host_collectives, None),
        };
        let mut begun = ops[0].kind.is_collective().then(|| lock(collectives));
        let sequence = begun.as_deref().map_or(0, |begun| begun + 1);
        let entries = self.recorder.begin(ops, sequence, caller.site);
        // Counted first, since even enqueuing can wait for a peer.
        tally.inspect(|tally| tally.add(ops, 1));
        // SAFETY: the ops are checked, the caller vouches for their memory, and `begun` keeps
        // other collectives out.
        let outcome = unsafe { communicator.run(ops, Context::new(sequence, caller.timeout)) };
        self.recorder.end(entries, &outcome);
        match outcome {
            Ok(()) => {
                if let Some(begun) = &mut begun {
                    **begun += ops.len() as u64;
                }
                Ok(())
            }
            Err(error) => {
                tally.inspect(|tally| tally.add(ops, -1));
                Err(self.failed(ops[0].kind, sequence, error))
            }
        }
    }

    /// # Safety
    /// As for [`execute`](Self::execute).
    #[cold]
    unsafe fn execute_by_rows(&self, ops: &[Op<'_>], caller: Caller) -> Result<()> {
        let size = self.size();
        for op in ops {
            let (rows, width) = (op.rows, op.input.count / op.rows.max(1));
            let row_of = |whole: RawBuf, row, width| whole.part(row * width, width);
            if rows <= 1 || width == 0 {
                // SAFETY: the caller's promise is passed on.
                unsafe { self.submit(&[*op], caller)? };
            } else if op.input.device != Device::Host {
                // Nothing here can rearrange device memory, so each row is gathered in place.
                let by_row = (0..rows).map(|row| Op {
                    input: row_of(op.input, row, width),
                    output: row_of(op.output, row, width * size),
                    ..*op
                });
                // SAFETY: the rows are disjoint parts of the caller's buffers.
                unsafe { self.submit(&by_row.collect::<Vec<_>>(), caller)? };
            } else {
                let mut words = vec![0_u64; op.output.bytes().div_ceil(8)];
                let by_rank = RawBuf { ptr: words.as_mut_ptr().cast(), ..op.output };
                // SAFETY: `words` is aligned, as long as the output, and ours alone.
                unsafe { self.submit(&[Op { output: by_rank, ..*op }], caller)? };
                for index in 0..rows * size {
                    let from = row_of(by_rank, index % size * rows + index / size, width);
                    let to = row_of(op.output, index, width);
                    // SAFETY: both buffers hold `rows * size` pieces of `width` elements.
                    unsafe { to.ptr.copy_from_nonoverlapping(from.ptr, from.bytes()) };
                }
            }
        }
        Ok(())
    }

    /// Fails unless every rank is about to run the same `ops` on its device.
    #[cold]
    fn compare_across_ranks(&self, ops: &[Op<'_>], caller: Caller) -> Result<()> {
        let on_host = |call: Call<'_>| {
            // SAFETY: the call borrows its buffers, which are sized for this group below.
            unsafe { self.submit(&[call.0], caller) }
        };
        let (size, members) = (self.size(), &self.recorder.members);
        let first = *lock(&self.device_collectives) + 1;
        for (op, sequence) in ops.iter().zip(first..) {
            let mut all = vec![0_u64; 3 * size];
            on_host(Call::all_gather(&Signature::of(op, sequence).to_words(), &mut all))?;
            let calls = all.as_chunks().0.iter().map(|&words| Signature::from_words(words));
            if let Some(error) = disagreement("call", members.iter().copied().zip(calls)) {
                return Err(self.failed(op.kind, sequence, error));
            }
            let (Some(sent), Some(expected)) = (op.input_counts, op.output_counts) else {
                continue;
            };
            let sent: Vec<u64> = sent.iter().map(|&count| count as u64).collect();
            let mut coming = vec![0_u64; size];
            on_host(Call::all_to_all(&sent, &mut coming))?;
            if let Some(from) = (0..size).find(|&from| coming[from] != expected[from] as u64) {
                let message = format!(
                    "mismatch: rank {} sends {} elements to rank {}, which expects {}",
                    members[from], coming[from], members[self.rank], expected[from]
                );
                return Err(self.failed(
                    op.kind,
                    sequence,
                    Error::new(ErrorKind::Mismatch, message),
                ));
            }
            on_host(Call::barrier())?;
        }
        Ok(())
    }

    /// Shared memory for every rank, which must all ask for the same number of `bytes`.
    pub(super) fn alloc_shared(
        &self,
        bytes: usize,
        timeout: Duration,
    ) -> Result<Option<Box<dyn SharedMemory>>> {
        let mut begun = lock(&self.host_collectives);
        *begun += 1;
        // SAFETY: `begun` keeps other collectives out.
        unsafe { self.host.alloc_shared(bytes, Context::new(*begun, timeout)) }.map_err(|error| {
            self.poison(
                error.with_call("alloc_shared", Some(*begun)).with_group(&self.recorder.name),
            )
        })
    }

    #[cold]
    fn failed(&self, kind: OpKind, sequence: u64, error: Error) -> Error {
        if matches!(error.kind(), ErrorKind::Unsupported | ErrorKind::InvalidArgument) {
            return self.refused(kind, error);
        }
        // A cause that comes from another group keeps its own call.
        if error.group().is_some_and(|group| group != self.recorder.name)
            || error.operation().is_some()
        {
            return self.poison(error);
        }
        let error = error.with_call(kind.name(), (sequence != 0).then_some(sequence));
        self.poison(error.with_group(&self.recorder.name))
    }

    /// Ends the group with `error`, unless it has failed already, and returns the first cause.
    #[cold]
    pub(super) fn poison(&self, error: Error) -> Error {
        if self.recorder.failure.set(error.clone()).is_ok() {
            self.host.abort(&error);
            self.device.iter().for_each(|device| device.abort(&error));
            self.world.logbook.report(Some(&self.recorder), &error);
        }
        self.recorder.failure.get().cloned().unwrap_or(error)
    }

    /// The first failure, even one that no call has met yet.
    pub(super) fn failure(&self) -> Option<Error> {
        self.recorder.failure.get().cloned().or_else(|| {
            let error = self.host.failure().or_else(|| self.device.as_ref()?.failure())?;
            Some(match error.group() {
                Some(_) => error,
                None => error.with_group(&self.recorder.name),
            })
        })
    }

    /// Like [`failure`](Self::failure), for a rank that may leave its groups because of it.
    pub(super) fn notice_failure(&self) -> Option<Error> {
        self.failure().inspect(|error| self.world.logbook.overhear(&self.recorder, error))
    }
}

impl Drop for Engine {
    /// Not every backend reports a failure that no call has met.
    fn drop(&mut self) {
        self.notice_failure();
    }
}
