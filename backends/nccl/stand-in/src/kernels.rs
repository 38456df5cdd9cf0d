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

/// NCCL pairs the send to the rank `d` ahead with the receive from the rank `d` behind. Distances
/// advance at once, but a distance's second pair begins only when its first has ended.
fn exchange(wire: &Wire, tasks: Vec<&Task>) -> Option<()> {
    let place = |(at, &task): (usize, &&'_ Task)| {
        let (to, from) =
            if task.kind == Kind::Send { (task.peer, wire.rank) } else { (wire.rank, task.peer) };
        let before = tasks[..at].iter().filter(|it| (it.kind, it.peer) == (task.kind, task.peer));
        ((to + wire.size - from) % wire.size, before.count(), *task)
    };
    let mut queued = Vec::from_iter(tasks.iter().enumerate().map(place));
    let mut open = Vec::<(usize, usize, Task)>::new();
    loop {
        let unfinished = Vec::from_iter(queued.iter().chain(&open).map(|it| (it.0, it.1)));
        let is_due = |it: &mut (usize, usize, Task)| {
            !unfinished.iter().any(|&(distance, turn)| distance == it.0 && turn < it.1)
        };
        for due @ (_, _, task) in queued.extract_if(.., is_due) {
            if task.kind == Kind::Send {
                wire.send(task.peer, Lane::Message, &memory::read(task.input, task.bytes()));
            }
            open.push(due);
        }
        if open.is_empty() {
            return Some(());
        }
        let (index, body) = wire.receive(|inbox| {
            open.iter().enumerate().find_map(|(index, (_, _, task))| {
                let lane = if task.kind == Kind::Send { Lane::Receipt } else { Lane::Message };
                Some((index, take(inbox, task.peer, lane)?))
            })
        })?;
        let (_, _, task) = open.remove(index);
        if task.kind == Kind::Recv {
            if body.len() != task.bytes() {
                return hang(wire);
            }
            memory::write(task.output, &body);
            wire.send(task.peer, Lane::Receipt, &[]);
        }
    }
}
