//! What a group of NCCL calls does when its stream reaches it.

use crate::arithmetic::{reduce, size_of};
use crate::memory;
use crate::wire::{Lane, Wire, take};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    AllReduce,
    Reduce,
    ReduceScatter,
    Broadcast,
    AllGather,
    Send,
    Recv,
}

#[derive(Clone, Copy)]
pub(crate) struct Task {
    pub(crate) kind: Kind,
    pub(crate) input: u64,
    pub(crate) output: u64,
    pub(crate) count: usize,
    pub(crate) dtype: i32,
    pub(crate) op: i32,
    /// The root, or the other rank.
    pub(crate) peer: usize,
}

impl Task {
    pub(crate) fn is_message(&self) -> bool {
        matches!(self.kind, Kind::Send | Kind::Recv)
    }

    fn bytes(&self) -> usize {
        self.count * size_of(self.dtype)
    }
}

pub(crate) fn run(wire: &Wire, tasks: &[Task], captured: bool) {
    let (messages, collectives): (Vec<&Task>, Vec<&Task>) =
        tasks.iter().partition(|task| task.is_message());
    let manner = (collectives.len(), captured);
    let done = collectives.iter().try_for_each(|task| collective(wire, task, manner));
    if done.and_then(|()| exchange(wire, messages)).is_none() {
        for task in tasks.iter().filter(|task| !matches!(task.kind, Kind::Send | Kind::Reduce)) {
            memory::write(task.output, &vec![0xee; task.bytes()]);
        }
    }
}

fn hang(wire: &Wire) -> Option<()> {
    wire.receive(|_| None)
}

/// `manner` is how many collectives are in the group, and whether it was captured.
fn collective(wire: &Wire, task: &Task, manner: (usize, bool)) -> Option<()> {
    let Task { kind, count, dtype, op, peer: root, .. } = *task;
    let call = format!("{:?}", (kind, count, dtype, op, root, manner));
    let parts = if kind == Kind::ReduceScatter { wire.size } else { 1 };
    let message = [call.as_bytes(), &memory::read(task.input, task.bytes() * parts)].concat();
    let all = wire.all_gather(Lane::Collective, &message)?;
    let inputs = all.iter().map(|theirs| Some(theirs.strip_prefix(call.as_bytes())?.to_vec()));
    let Some(mut inputs) = inputs.collect::<Option<Vec<_>>>() else { return hang(wire) };
    let result = match kind {
        Kind::Broadcast => inputs.swap_remove(root),
        Kind::AllGather => inputs.concat(),
        Kind::Reduce if root != wire.rank => return Some(()),
        Kind::ReduceScatter => {
            reduce(&inputs, dtype, op)[wire.rank * task.bytes()..][..task.bytes()].to_vec()
        }
        _ => reduce(&inputs, dtype, op),
    };
    memory::write(task.output, &result);
    Some(())
}

/// All messages advance at once. Those between two ranks arrive in order.
fn exchange(wire: &Wire, mut open: Vec<&Task>) -> Option<()> {
    for task in open.iter().filter(|task| task.kind == Kind::Send) {
        wire.send(task.peer, Lane::Message, &memory::read(task.input, task.bytes()));
    }
    while !open.is_empty() {
        let (index, body) = wire.receive(|inbox| {
            open.iter().enumerate().find_map(|(index, task)| {
                let lane = if task.kind == Kind::Send { Lane::Receipt } else { Lane::Message };
                Some((index, take(inbox, task.peer, lane)?))
            })
        })?;
        let task = open.remove(index);
        if task.kind == Kind::Recv {
            if body.len() != task.bytes() {
                return hang(wire);
            }
            memory::write(task.output, &body);
            wire.send(task.peer, Lane::Receipt, &[]);
        }
    }
    Some(())
}
