//! Plays arbitrary bytes against a real transport, for the fuzz target and the property tests.
//!
//! The bytes are a script: what two peers write, between this rank's own calls.
#![allow(unsafe_code)]

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;
use std::time::Duration;

use dist_core::backend::{EnvelopeSlot, Op, RawBuf, Signature};
use dist_core::{DType, Envelope, OpKind};
use smallvec::smallvec;

use super::frame::{FRAME_BYTES, HEADER, Header, Kind};
use super::{Event, RequestId, Transfer, Transport};
use crate::members::{GroupId, Members};

/// What a buffer starts as, and the bytes on both sides of it stay.
const BLANK: u8 = 0xa5;
const GUARD: usize = 64;
const MOST_STEPS: usize = 256;
/// The last is joined only when the script says so.
const GROUPS: u8 = 3;

struct Script<'a>(&'a [u8]);

impl Script<'_> {
    fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    /// Mostly the first, so that what a peer sends often fits what was posted.
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        let byte = usize::from(self.byte());
        choices[byte.checked_sub(160).map_or(0, |it| it % choices.len())]
    }

    fn group(&mut self) -> GroupId {
        self.pick(&[0, 1, GROUPS - 1]).into()
    }

    fn peer(&mut self) -> usize {
        self.pick(&[1, 2])
    }

    fn len(&mut self) -> usize {
        self.pick(&[64, 64, 64, 64, 64, 0, 1, 32, 32, 63, 65, 65, 300, FRAME_BYTES + 8])
    }

    /// A call of rank 0's on `len` bytes at `ptr`.
    fn op(&mut self, kind: OpKind, ptr: *mut u8, count: usize) -> Op<'static> {
        let buffer = RawBuf::host(ptr, count, DType::U8);
        let mut op = match kind {
            OpKind::Send => Op::new(kind, buffer, buffer.part(0, 0)),
            OpKind::Recv => Op::new(kind, buffer.part(0, 0), buffer),
            _ => Op::new(kind, buffer, buffer),
        };
        op.tag = self.pick(&[0, 1]);
        op
    }

    /// A frame. A request often has a payload behind it, since one out of turn ends the stream.
    fn frames(&mut self, requests: &mut [u64; GROUPS as usize]) -> Vec<u8> {
        use Kind::*;
        let kind = match self.byte() {
            0..100 => Eager,
            100..190 => Request,
            190..250 => self.pick(&[Grant, Push, Credit, Left]),
            250.. => Data,
        };
        let (group, number) = (self.group(), self.pick(&[0, 1, 2, 500, u64::MAX]));
        let mut bytes = self.frame(kind, group, number);
        if kind == Request {
            let number = &mut requests[group as usize];
            for &kind in self.pick(&[&[Data][..], &[Data, Data], &[Push], &[]]) {
                bytes.extend(self.frame(kind, group, *number));
            }
            *number += 1;
        }
        bytes
    }

    fn frame(&mut self, kind: Kind, group: GroupId, number: u64) -> Vec<u8> {
        use Kind::*;
        let len = self.len();
        let call = self.pick(&[OpKind::Send, OpKind::AllReduce]);
        let mut header = match kind {
            Eager | Request => {
                let op = self.op(call, null_mut(), len);
                let call = Signature::of(&op, call.is_collective().into());
                let call = self.pick(&[call, call, call, Signature::from_words([0; 3])]);
                Header::of_message(kind, group, call, len)
            }
            _ => Header::numbered(kind, group, number, len),
        };
        header.len = header.len.min(if kind == Request { usize::MAX } else { FRAME_BYTES });
        let payload = vec![u8::from(kind != Left); header.payload_len()];
        let mut bytes = [&header.to_bytes()[..], &payload].concat();
        if let place @ 0..HEADER = self.byte().wrapping_add(HEADER as u8 / 4).into() {
            bytes[HEADER - 1 - place] ^= self.pick(&[0, 1, 0x80, 0xff]);
        }
        bytes
    }
}

/// A posted call. Its memory is freed only after the transport.
struct Posted {
    group: GroupId,
    request: RequestId,
    is_send: bool,
    /// With its guards.
    memory: NonNull<[u8]>,
    envelope: NonNull<Envelope>,
    has_ended: bool,
}

impl Posted {
    /// From now on a write to the buffer shows as one beyond it does.
    fn end(&mut self) {
        self.check();
        self.has_ended = true;
        // SAFETY: the transport has let go of it.
        unsafe { self.memory.as_mut() }.fill(BLANK);
    }

    fn check(&self) {
        // SAFETY: the transport is not running.
        let (memory, envelope) = unsafe { (self.memory.as_ref(), self.envelope.as_ref()) };
        let is_blank = |bytes: &[u8]| bytes == [BLANK].repeat(bytes.len());
        let len = memory.len() - 2 * GUARD;
        assert!(is_blank(&memory[..GUARD]) && is_blank(&memory[GUARD + len..]), "out of bounds");
        assert!(!(self.is_send || self.has_ended) || is_blank(memory), "not the transport's");
        assert!(envelope.count <= len, "an envelope promises more than the buffer holds");
    }
}

impl Drop for Posted {
    fn drop(&mut self) {
        // SAFETY: both came from boxes, and the transport is gone.
        drop(unsafe {
            (Box::from_raw(self.memory.as_ptr()), Box::from_raw(self.envelope.as_ptr()))
        });
    }
}

struct Rank {
    transport: Transport,
    posted: Vec<Posted>,
    live: Vec<GroupId>,
    /// The ends of peers 1 and 2, each with what it has yet to write.
    peers: [(UnixStream, Vec<u8>); 2],
    /// How many requests each has made, by group.
    requests: [[u64; GROUPS as usize]; 2],
    received: usize,
}

impl Rank {
    fn new(stash_bytes: usize) -> io::Result<Self> {
        let mut transport = Transport::new(3, stash_bytes);
        let mut connect = |peer| {
            let (ours, theirs) = UnixStream::pair()?;
            ours.set_nonblocking(true).and(theirs.set_nonblocking(true))?;
            let ours = mio::net::TcpStream::from_std(TcpStream::from(OwnedFd::from(ours)));
            transport.attach(peer, dist_net::Stream::open(|| io::Result::Ok(ours))?);
            io::Result::Ok((theirs, Vec::new()))
        };
        let peers = [connect(1)?, connect(2)?];
        let (posted, live, requests, received) = Default::default();
        Ok(Self { transport, posted, live, peers, requests, received })
    }

    fn join(&mut self, group: GroupId) {
        if !self.transport.groups.contains_key(&group) {
            let members = Members::new(0, [0, 1, 2].into(), [0, 1, 2].into());
            self.transport.join(group, Arc::new(members));
            self.live.push(group);
        }
    }

    fn post(&mut self, script: &mut Script<'_>, is_send: bool) {
        let (group, peer, len) = (script.group(), script.peer(), script.len());
        if !self.live.contains(&group) {
            return;
        }
        let memory = NonNull::from(Box::leak([BLANK].repeat(len + 2 * GUARD).into_boxed_slice()));
        let envelope = NonNull::from(Box::leak(Box::new(Envelope::new(0, 0, DType::U8))));
        let start = memory.as_ptr().cast::<u8>().wrapping_add(GUARD);
        let kind = if is_send { OpKind::Send } else { OpKind::Recv };
        let kind = script.pick(&[kind, OpKind::AllReduce]);
        let mut op = script.op(kind, start, len);
        let transfer = if kind.is_collective() {
            Transfer::new(is_send, peer, Signature::of(&op, 1), start, len)
        } else {
            let (is_up_to, any_peer) = script.pick(&[(false, false), (true, false), (true, true)]);
            (op.peer, op.any_peer) = (peer, any_peer && !is_send);
            op.envelope = (is_up_to && !is_send).then_some(EnvelopeSlot(envelope));
            Transfer::of(&op, 0)
        };
        // SAFETY: the group is live, and the memory outlives the transport.
        let request = unsafe { self.transport.post(group, smallvec![transfer], None) };
        self.posted.push(Posted { group, request, is_send, memory, envelope, has_ended: false });
    }

    fn end(&mut self, group: GroupId, has_failed: bool) {
        if has_failed {
            self.transport.fail(group);
        } else {
            self.transport.leave(group);
        }
        self.live.retain(|&it| it != group);
        self.posted
            .iter_mut()
            .filter(|it| it.group == group && !it.has_ended)
            .for_each(Posted::end);
    }

    /// Lets each peer write up to `most` bytes, and read if it `reads`.
    fn pump(&mut self, most: usize, reads: bool) {
        for (socket, unwritten) in &mut self.peers {
            let written = socket.write(&unwritten[..most.min(unwritten.len())]).unwrap_or(0);
            unwritten.drain(..written);
            if reads {
                let _ = socket.read_to_end(&mut Vec::new());
            }
        }
        self.transport.pump();
        for posted in self.posted.iter_mut().filter(|it| !it.has_ended) {
            let _ = self.transport.question(posted.group, posted.request, Duration::ZERO);
            if self.transport.take_finished(posted.group, posted.request) {
                self.received += usize::from(!posted.is_send);
                posted.end();
            }
        }
    }

    /// Does what the control protocol would, which may take its time.
    fn settle(&mut self) {
        while let Some(event) = self.transport.next_event() {
            match event {
                Event::Fail(group, _) | Event::Ask(group, _) | Event::Missed(group, _) => {
                    self.end(group, true)
                }
                Event::Broken(peer, _) => self.transport.end(peer),
                _ => {}
            }
        }
    }

    fn step(&mut self, script: &mut Script<'_>) {
        match script.byte() {
            0..50 => self.post(script, false),
            50..75 => self.post(script, true),
            75..165 => {
                let at = script.peer() - 1;
                self.peers[at].1.extend(script.frames(&mut self.requests[at]));
            }
            165..167 => {
                let (peer, len) = (script.peer(), usize::from(script.byte()));
                let bytes = script.0.split_off(..len.min(script.0.len())).unwrap_or_default();
                self.peers[peer - 1].1.extend(bytes);
            }
            167..220 => self.pump(usize::MAX, true),
            220..235 => self.pump(script.byte().into(), false),
            235..238 => (0..8).for_each(|_| self.pump(usize::MAX, true)),
            238..242 => self.settle(),
            242..245 => {
                if let Some(it) = self.posted.iter().rfind(|it| !it.has_ended && !it.is_send) {
                    self.transport.cancel(it.group, it.request);
                }
            }
            245..247 => _ = self.transport.end_eager_sends(),
            247..249 => _ = self.transport.probe(script.group(), None, script.pick(&[0, 1])),
            249..251 => self.join((GROUPS - 1).into()),
            251..253 => self.end(script.group(), script.byte() < 128),
            253 => self.transport.let_go(script.peer(), true),
            254.. => self.transport.drain(script.peer(), script.byte() < 128),
        }
    }
}

/// Returns how many receives have ended.
fn play(bytes: &[u8]) -> usize {
    let script = &mut Script(bytes);
    let mut rank = Rank::new(script.pick(&[1 << 20, 0, 400])).expect("a pair of sockets");
    (0..GROUPS - 1).for_each(|group| rank.join(group.into()));
    for _ in 0..MOST_STEPS {
        if !script.0.is_empty() {
            rank.step(script);
        }
    }
    // The groups end in the middle of a frame.
    rank.pump(bytes.len(), true);
    (0..GROUPS).for_each(|group| rank.end(group.into(), script.byte() < 128));
    (1..=2).for_each(|peer| rank.transport.drain(peer, true));
    (0..8).for_each(|_| rank.pump(usize::MAX, true));
    rank.posted.iter().for_each(Posted::check);
    let streams = &rank.transport.streams;
    let expected = streams.iter().map(|(_, it)| it.expected).sum::<usize>();
    assert_eq!((expected, streams.expected_from_any), (0, 0), "a wait has outlived its group");
    rank.received
}

/// Panics unless the transport, whatever its peers write, touches only the buffers of receives
/// that are pending.
#[cfg(fuzzing)]
pub fn fuzz_stream(bytes: &[u8]) {
    play(bytes);
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::{RngSeed, TestRunner};

    use super::play;

    #[test]
    fn credit_that_a_peer_has_made_huge_does_not_overflow_when_a_failed_group_returns_some() {
        let script = b"\xf5\x65\x55\xdf\xea\x53\xdf\xea\x53\xef\x65\xea\xea\xea\xea\xea\xea\xaf\
            \x70\x3a\x2f\x30\x53\x6e\xea\xb2\x53\x74\x72\x63\xb2\xaf\xea\xb2\x53\x74\x72\x75\
            \x63\xb2\xaf";
        assert_eq!(play(script), 0);
    }

    #[test]
    fn no_frames_panic_or_write_beyond_a_pending_receive() {
        let config = ProptestConfig {
            cases: 3000,
            rng_seed: RngSeed::Fixed(6),
            failure_persistence: None,
            ..ProptestConfig::default()
        };
        let received = Cell::new(0);
        let test = |script: Vec<u8>| {
            received.set(received.get() + play(&script));
            Ok(())
        };
        TestRunner::new(config).run(&vec(any::<u8>(), 0..200), test).unwrap();
        assert!(received.get() > 300, "the scripts ended only {received:?} receives");
    }
}
