//! The step queue: rank 0 of a group sends each step to all other ranks, and may collect replies.
//!
//! A step crosses to each host once, to its first rank, whose relay thread passes it on. Within a
//! host it is written once, to a ring in shared memory. Steps and replies go in pieces that
//! need not wait for their receivers, and each request has a tag of its own, so replies can be taken in any order.

mod collector;
mod leader;
mod message;
mod receiver;
mod relay;
mod ring;
mod routes;
mod ticket;
mod worker;

use dist_core::{Error, ErrorKind, Group};
pub use leader::StepLeader;
#[cfg(fuzzing)]
pub use message::fuzz_step_messages;
pub use ticket::Ticket;
pub use worker::StepWorker;

const LEADER: usize = 0;
/// The tag of all that travels towards the workers.
const DOWN: u32 = 0;
/// The most that the CPU backend sends without waiting for its receiver.
const MESSAGE_BYTES: usize = 1 << 20;

fn misuse(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidArgument, message)
}

fn blame(group: &Group, rank: usize, kind: ErrorKind, problem: &str) -> Error {
    let rank = group.members()[rank];
    Error::new(kind, format!("rank {rank} {problem}")).with_peer(rank).with_group(group.name())
}
