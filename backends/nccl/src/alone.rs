//! A group of one rank, which needs none of NCCL's memory or threads.
#![allow(unsafe_code)]

use dist_core::backend::{Context, Op};
use dist_core::{Communicator, Error, Result};

use crate::calls::admit;
use crate::cuda::{self, Gpu};

#[derive(Debug)]
pub(crate) struct Alone(pub(crate) Gpu);

// SAFETY: it refuses host buffers, and only enqueues copies from inputs to outputs.
unsafe impl Communicator for Alone {
    unsafe fn run(&self, ops: &[Op<'_>], _: Context) -> Result<()> {
        ops.iter().try_for_each(admit)?;
        let _entered = self.0.enter()?;
        let mut copies =
            ops.iter().filter(|op| op.input.ptr != op.output.ptr && op.input.count > 0);
        // SAFETY: with one rank, every collective's output is as long as its input, and the
        // caller vouches for both.
        copies.try_for_each(|op| unsafe { cuda::copy(op.input, op.output) })
    }

    fn abort(&self, _: &Error) {}

    fn failure(&self) -> Option<Error> {
        None
    }
}
