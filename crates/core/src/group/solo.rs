//! The host communicator of a group of one, which opens nothing.
#![allow(unsafe_code)]

use std::sync::Arc;

use crate::backend::{Backend, Backends, Communicator, Connect, Context, Op, copy};
use crate::{Error, Group, GroupOptions, MemoryStore, Result};

impl Group {
    /// A world of one rank, for running distributed code alone.
    pub fn solo() -> Result<Self> {
        let (backends, store) = (Backends::new(Arc::new(Solo)), Arc::new(MemoryStore::new()));
        Self::connect(backends, store, 0, 1, GroupOptions::default())
    }
}

#[derive(Debug)]
pub(super) struct Solo;

impl Backend for Solo {
    fn name(&self) -> &str {
        "solo"
    }

    fn probe(&self, _: &GroupOptions) -> Result<String> {
        Ok("one rank".to_owned())
    }

    fn connect(&self, _: &Connect) -> Result<Box<dyn Communicator>> {
        Ok(Box::new(Solo))
    }
}

// SAFETY: it only copies inputs to outputs, and is done when `run` returns.
unsafe impl Communicator for Solo {
    unsafe fn run(&self, ops: &[Op<'_>], _: Context) -> Result<()> {
        for op in ops.iter().filter(|op| op.input.ptr != op.output.ptr) {
            // SAFETY: with one rank, every collective's output is as long as its input, and the
            // caller vouches for both.
            unsafe { copy(op.input.ptr, op.output.ptr, op.input.bytes()) };
        }
        Ok(())
    }

    fn abort(&self, _: &Error) {}

    fn failure(&self) -> Option<Error> {
        None
    }
}
