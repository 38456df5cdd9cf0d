//! How two ranks connect for sends and receives.
//!
//! Each direction is connected by the first group of calls that uses it. That group meets its new
//! peers one after the other, by their distance round the ring, and then all of them once more.

use std::collections::BTreeSet;

use crate::kernels::{Kind, Task};
use crate::wire::{Lane, Wire, take};

/// Each is a peer, and whether this rank is the one that sends.
#[derive(Default)]
pub(crate) struct Directions(BTreeSet<(usize, bool)>);

pub(crate) enum Fault {
    Stopped,
    /// The peer described more connections than this rank expected.
    Truncated,
    /// This rank took the peer's description for that of another connection.
    Garbled,
}

impl Directions {
    /// Adds those that `tasks` use, and returns the new ones, if any.
    pub(crate) fn add(&mut self, rank: usize, tasks: &[Task]) -> Option<Self> {
        let used = tasks.iter().filter(|task| task.is_message() && task.peer != rank);
        let used = used.map(|task| (task.peer, task.kind == Kind::Send));
        Some(Self(used.filter(|&it| self.0.insert(it)).collect())).filter(|new| !new.0.is_empty())
    }

    pub(crate) fn connect(&self, wire: &Wire) -> Result<(), Fault> {
        (1..wire.size).chain(1..wire.size).try_for_each(|distance| self.meet(wire, distance))
    }

    fn meet(&self, wire: &Wire, distance: usize) -> Result<(), Fault> {
        let to = (wire.rank + distance) % wire.size;
        let from = (wire.rank + wire.size - distance) % wire.size;
        let (sends, receives) = (self.0.contains(&(to, true)), self.0.contains(&(from, false)));
        let hear = |peer, lane| wire.receive(|inbox| take(inbox, peer, lane)).ok_or(Fault::Stopped);
        if to == from && (sends || receives) {
            // One unlabelled message covers both directions.
            let [sends, receives] = [sends, receives].map(u8::from);
            wire.send(to, Lane::Opposite, &[sends, receives]);
            return match hear(to, Lane::Opposite)? {
                theirs if theirs == [receives, sends] => Ok(()),
                theirs if theirs[0] + theirs[1] > sends + receives => Err(Fault::Truncated),
                _ => Err(Fault::Garbled),
            };
        }
        let ends = [
            (sends, to, Lane::Sender, Lane::Receiver),
            (receives, from, Lane::Receiver, Lane::Sender),
        ];
        let ends = ends.iter().filter(|(is_new, ..)| *is_new);
        ends.clone().for_each(|&(_, peer, ours, _)| wire.send(peer, ours, &[]));
        ends.clone().try_for_each(|&(_, peer, _, theirs)| hear(peer, theirs).map(drop))
    }
}
