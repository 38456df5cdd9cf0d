//! The step queue: rank 0 of a group sends each step to all other ranks, and may collect replies.
//!
//! A message is one frame of fixed size, which holds a small message whole, then the rest if there
//! is any. Workers reply only when asked, and the leader takes those replies before it sends
//! again, so neither side can be left sending to one that is sending too.

use std::any::type_name;
use std::marker::PhantomData;
use std::time::Duration;
use std::{fmt, mem};

use dist_core::{Call, Error, ErrorKind, Group, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

const LEADER: usize = 0;
const TAG: u32 = 0;
const FRAME: usize = 512;
/// A kind byte, and the message's length.
const HEAD: usize = 5;
const MOST_BYTES: usize = 1 << 30;

const STEP: u8 = 0;
const REQUEST: u8 = 1;
const END: u8 = 2;
const REPLY: u8 = 3;
const NO_REPLY: u8 = 4;

/// Rank 0's end of a step queue, with steps of type `S` and replies of type `R`.
///
/// Steps travel through shared memory within a host and TCP between hosts. Sending and collecting
/// have the group's deadline. If the leader is dropped without [`finish`](Self::finish), or its
/// process dies, the workers get an error.
///
/// ```no_run
/// use dist_runtime::{StepLeader, StepWorker};
///
/// let world = dist_runtime::init()?;
/// if world.rank() == 0 {
///     let mut leader = StepLeader::<String, usize>::new(&world)?;
///     leader.request(&"decode".to_owned())?;
///     assert_eq!(leader.collect()?, vec![6; world.size() - 1]);
///     leader.finish()?;
/// } else {
///     let mut worker = StepWorker::<String, usize>::new(&world)?;
///     while let Some(step) = worker.recv()? {
///         worker.reply(&step.len())?;
///     }
/// }
/// # Ok::<(), dist_runtime::Error>(())
/// ```
pub struct StepLeader<S, R = ()> {
    channel: Channel,
    replies_due: bool,
    types: PhantomData<fn(S) -> R>,
}

impl<S: Serialize, R: DeserializeOwned> StepLeader<S, R> {
    /// Opens a queue on rank 0 of `group`, while every other rank calls [`StepWorker::new`].
    ///
    /// The queue has a group of its own, so it never disturbs other calls on `group`.
    pub fn new(group: &Group) -> Result<Self> {
        Ok(Self { channel: Channel::open(group, true)?, replies_due: false, types: PhantomData })
    }

    /// Sends `step` to all workers, and wants no replies.
    pub fn send(&mut self, step: &S) -> Result<()> {
        self.publish(STEP, &encode(step)?)
    }

    /// Sends `step` to all workers, and wants a reply from each. The leader is free to do its own
    /// share before it calls [`collect`](Self::collect). The next step discards uncollected replies.
    pub fn request(&mut self, step: &S) -> Result<()> {
        self.publish(REQUEST, &encode(step)?)?;
        self.replies_due = true;
        Ok(())
    }

    /// Waits for the replies to the last [`request`](Self::request), and returns them in rank order.
    pub fn collect(&mut self) -> Result<Vec<R>> {
        if !self.replies_due {
            return Err(misuse("no replies are due; send the step with `request`"));
        }
        let replies = self.take_replies()?;
        let decode = |(worker, (kind, bytes)): (usize, (u8, Vec<u8>))| match kind {
            REPLY => self.channel.decode(&bytes, worker),
            _ => Err(self.channel.blame(worker, ErrorKind::Mismatch, "went on without replying")),
        };
        self.channel.workers().zip(replies).map(decode).collect()
    }

    /// Tells the workers that no more steps will come.
    pub fn finish(mut self) -> Result<()> {
        self.publish(END, &[])
    }

    fn publish(&mut self, kind: u8, bytes: &[u8]) -> Result<()> {
        self.take_replies()?;
        self.channel.send(self.channel.workers(), kind, bytes)
    }

    fn take_replies(&mut self) -> Result<Vec<(u8, Vec<u8>)>> {
        match mem::take(&mut self.replies_due) {
            true => self.channel.recv(self.channel.workers()),
            false => Ok(Vec::new()),
        }
    }
}

/// A worker's end of a step queue. See [`StepLeader`].
///
/// A worker waits with no deadline, asleep, and gets an error as soon as the leader dies.
pub struct StepWorker<S, R = ()> {
    channel: Channel,
    reply_due: bool,
    ended: bool,
    types: PhantomData<fn(R) -> S>,
}

impl<S: DeserializeOwned, R: Serialize> StepWorker<S, R> {
    /// Opens a queue on any rank of `group` but 0, which calls [`StepLeader::new`].
    pub fn new(group: &Group) -> Result<Self> {
        let channel = Channel(Channel::open(group, false)?.0.with_timeout(Duration::MAX));
        Ok(Self { channel, reply_due: false, ended: false, types: PhantomData })
    }

    /// Waits for the next step. `None` means that the leader has finished.
    pub fn recv(&mut self) -> Result<Option<S>> {
        self.answer(NO_REPLY, &[])?;
        if self.ended {
            return Ok(None);
        }
        let (kind, bytes) = self.channel.recv(LEADER..LEADER + 1)?.swap_remove(0);
        (self.reply_due, self.ended) = (kind == REQUEST, kind == END);
        (!self.ended).then(|| self.channel.decode(&bytes, LEADER)).transpose()
    }

    /// Whether the leader waits for a reply to the last step.
    pub fn is_reply_due(&self) -> bool {
        self.reply_due
    }

    /// Replies to the last step. If no reply is due, it does nothing.
    pub fn reply(&mut self, reply: &R) -> Result<()> {
        if self.reply_due { self.answer(REPLY, &encode(reply)?) } else { Ok(()) }
    }

    fn answer(&mut self, kind: u8, bytes: &[u8]) -> Result<()> {
        match mem::take(&mut self.reply_due) {
            true => self.channel.send(LEADER..LEADER + 1, kind, bytes),
            false => Ok(()),
        }
    }
}

impl<S, R> fmt::Debug for StepLeader<S, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("StepLeader").field(&self.channel.0).finish()
    }
}

impl<S, R> fmt::Debug for StepWorker<S, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("StepWorker").field(&self.channel.0).finish()
    }
}

type Ranks = std::ops::Range<usize>;

/// Messages of any length between ranks of the queue's own group.
struct Channel(Group);

impl Channel {
    fn open(parent: &Group, leads: bool) -> Result<Self> {
        if leads != (parent.rank() == LEADER) {
            let (rank, name) = (parent.rank(), parent.name());
            return Err(misuse(format!(
                "rank 0 of a group opens a StepLeader and the others a StepWorker, but this is \
                 rank {rank} of {name}"
            )));
        }
        let everyone: Vec<_> = (0..parent.size()).collect();
        parent.subgroup(&format!("{}.steps", parent.name()), &everyone).map(Self)
    }

    fn workers(&self) -> Ranks {
        LEADER + 1..self.0.size()
    }

    fn send(&self, to: Ranks, kind: u8, bytes: &[u8]) -> Result<()> {
        let (first, rest) = bytes.split_at(bytes.len().min(FRAME - HEAD));
        let mut frame = [0; FRAME];
        frame[0] = kind;
        frame[1..HEAD].copy_from_slice(&(bytes.len() as u32).to_le_bytes());
        frame[HEAD..][..first.len()].copy_from_slice(first);
        for part in [&frame[..], rest].into_iter().filter(|part| !part.is_empty()) {
            self.batch(to.clone().map(|rank| Call::send(part, rank, TAG)))?;
        }
        Ok(())
    }

    /// The kind and bytes of one message from each rank.
    fn recv(&self, from: Ranks) -> Result<Vec<(u8, Vec<u8>)>> {
        let mut frames = vec![[0_u8; FRAME]; from.len()];
        let places = from.clone().zip(&mut frames);
        self.batch(places.map(|(rank, frame)| Call::recv(&mut frame[..], rank, TAG)))?;

        let mut messages = Vec::with_capacity(frames.len());
        for (rank, frame) in from.clone().zip(&frames) {
            let length = u32::from_le_bytes(std::array::from_fn(|i| frame[1 + i])) as usize;
            if length > MOST_BYTES {
                return Err(self.blame(rank, ErrorKind::Protocol, "sent a message over 1 GiB"));
            }
            let (mut bytes, first) = (vec![0; length], length.min(FRAME - HEAD));
            bytes[..first].copy_from_slice(&frame[HEAD..][..first]);
            messages.push((frame[0], bytes));
        }
        let long = from.zip(&mut messages).filter(|(_, (_, bytes))| bytes.len() > FRAME - HEAD);
        self.batch(long.map(|(rank, (_, it))| Call::recv(&mut it[FRAME - HEAD..], rank, TAG)))?;
        Ok(messages)
    }

    fn batch<'a>(&self, calls: impl Iterator<Item = Call<'a>>) -> Result<()> {
        let mut calls: Vec<_> = calls.collect();
        if calls.is_empty() { Ok(()) } else { self.0.batch(&mut calls) }
    }

    fn decode<T: DeserializeOwned>(&self, bytes: &[u8], from: usize) -> Result<T> {
        rmp_serde::from_slice(bytes).map_err(|cause| {
            let problem = format!("sent what is no {} ({cause})", type_name::<T>());
            self.blame(from, ErrorKind::Mismatch, &problem)
        })
    }

    fn blame(&self, rank: usize, kind: ErrorKind, problem: &str) -> Error {
        let rank = self.0.members()[rank];
        Error::new(kind, format!("rank {rank} {problem}")).with_peer(rank).with_group(self.0.name())
    }
}

fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    let bytes = rmp_serde::to_vec_named(value)
        .map_err(|cause| misuse(format!("the message cannot be encoded: {cause}")))?;
    if bytes.len() > MOST_BYTES {
        let message = format!("a message of {} bytes is over the limit of 1 GiB", bytes.len());
        return Err(Error::new(ErrorKind::LimitExceeded, message));
    }
    Ok(bytes)
}

fn misuse(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidArgument, message)
}
