//! Shared memory between the ranks of one host.
//!
//! A group has a [`Board`] on each of its hosts, for its collectives. Sends and receives go through
//! [`Pipe`]s.

mod board;
mod collectives;
mod handoff;
mod memory;
mod parts;
mod pipe;
mod protocol;
mod segment;
pub(crate) mod stream;
mod zero_copy;

pub(crate) use board::Board;
pub(crate) use handoff::{Handoff, map_whole};
pub(crate) use memory::{BoardLayout, BoardMemory};
pub(crate) use pipe::Pipe;
pub(crate) use protocol::Bell;
pub(crate) use segment::{Layout, Segment};

/// What `protocol` is built on here; the model checker has its own.
mod sync {
    pub(super) use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};

    pub(super) use crate::sys::{futex_wait, futex_wake};
}
