//! Messages as bytes, with no socket or clock.
//!
//! | part | bytes, little-endian |
//! |---|---|
//! | head | kind (1), depth (1), attachment count (2), id (8), amount (8) |
//! | name, body, then each attachment | length (4), bytes |
//!
//! A piece has only a head. Its bytes follow, and do not pass through the decoder.

use std::io::{self, Read};

use crate::Bytes;
use crate::limits::{DEEPEST, MESSAGE_BYTES, NAME_BYTES};
use dist_core::codec::Payload;
use dist_core::codec::spare;

const HEAD: usize = 20;
const LENGTH: usize = 4;
/// The most that is reserved for a part before any of it has arrived, and read in one turn.
const STRIDE: usize = 2 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    /// The dialler's info, ahead of its calls.
    Hello,
    Call,
    /// A request to the master.
    MasterRequest,
    Result,
    Failure,
    /// From the master: a member came or went.
    News,
    /// A call whose last attachment has the shapes of its pages.
    CallWithPages,
    /// The handler is ready for the caller's pages.
    Ready,
    /// From a restarted master, to a member of the last one.
    Summons,
    /// Part of a call's pages. An empty one means that the rest was withdrawn.
    Piece,
}

const KINDS: [Kind; 10] = {
    use Kind::*;
    [Hello, Call, MasterRequest, Result, Failure, News, CallWithPages, Ready, Summons, Piece]
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Head {
    pub(crate) kind: Kind,
    pub(crate) depth: u8,
    pub(crate) id: u64,
    /// Of a call: the time to its deadline when it was sent, in nanoseconds. Of a piece: its bytes.
    pub(crate) amount: u64,
}

impl Head {
    pub(crate) fn new(kind: Kind, id: u64) -> Self {
        Self { kind, depth: 0, id, amount: 0 }
    }
}

#[derive(Debug, PartialEq)]
pub(crate) struct Frame {
    pub(crate) head: Head,
    pub(crate) name: Vec<u8>,
    pub(crate) payload: Payload,
}

/// Where a frame is written.
pub(crate) trait Sink {
    fn copy(&mut self, bytes: &[u8]);

    /// Like `copy`, for bytes that may be kept as they are.
    fn share(&mut self, bytes: &Bytes) {
        self.copy(bytes);
    }
}

pub(crate) fn encode(head: Head, name: &[u8], payload: &Payload, sink: &mut impl Sink) {
    sink.copy(&[head.kind as u8, head.depth]);
    sink.copy(&(payload.attachments.len() as u16).to_le_bytes());
    sink.copy(&head.id.to_le_bytes());
    sink.copy(&head.amount.to_le_bytes());
    if head.kind == Kind::Piece {
        return;
    }
    sink.copy(&(name.len() as u32).to_le_bytes());
    sink.copy(name);
    for part in std::iter::once(&payload.body).chain(&payload.attachments) {
        sink.copy(&(part.len() as u32).to_le_bytes());
        sink.share(part);
    }
}

pub(super) fn piece_head(id: u64, bytes: usize) -> Vec<u8> {
    let (head, mut out) = (Head { amount: bytes as u64, ..Head::new(Kind::Piece, id) }, Vec::new());
    encode(head, &[], &Payload::default(), &mut out);
    out
}

#[derive(Debug, PartialEq)]
pub(crate) struct Malformed;

/// A name, a body or an attachment that is being read.
#[derive(Debug)]
struct Part {
    /// Past `filled`, zeros or what a used buffer last held: clearing it would cost a pass.
    bytes: Vec<u8>,
    filled: usize,
    length: usize,
}

impl Part {
    fn new(length: usize) -> Self {
        let mut bytes = spare::find(length).unwrap_or_else(|| spare::take(length.min(STRIDE)));
        bytes.truncate(length);
        Self { bytes, filled: 0, length }
    }

    /// The place for up to `most` more bytes.
    fn room(&mut self, most: usize) -> io::Result<&mut [u8]> {
        let Self { bytes, filled, length } = self;
        let end = (*length).min(*filled + most);
        if bytes.capacity() < end {
            bytes.try_reserve_exact((*length).min(end.max(2 * *filled)) - bytes.len())?;
        }
        bytes.resize(bytes.len().max(end), 0);
        Ok(&mut bytes[*filled..end])
    }
}

/// Turns one connection's bytes into frames, however they are cut.
#[derive(Debug, Default)]
pub(crate) struct Decoder {
    /// The frame's head and its number of parts, once known.
    head: Option<(Head, usize)>,
    /// The head or the length that is being read.
    field: Vec<u8>,
    part: Option<Part>,
    parts: Vec<Vec<u8>>,
    payload_bytes: usize,
}

impl Decoder {
    /// Takes bytes from the front of `input` until a frame is whole or `input` is empty.
    pub(crate) fn next(&mut self, input: &mut &[u8]) -> Result<Option<Frame>, Malformed> {
        loop {
            if let Some(part) = &mut self.part {
                let room = part.room(input.len()).map_err(|_| Malformed)?;
                let (taken, rest) = input.split_at(room.len());
                room.copy_from_slice(taken);
                (part.filled, *input) = (part.filled + taken.len(), rest);
                if part.filled < part.length {
                    return Ok(None);
                }
                self.parts.extend(self.part.take().map(|part| part.bytes));
            } else {
                let length = if self.head.is_some() { LENGTH } else { HEAD };
                let (taken, rest) = input.split_at(input.len().min(length - self.field.len()));
                self.field.extend_from_slice(taken);
                *input = rest;
                if self.field.len() < length {
                    return Ok(None);
                }
                match self.head {
                    None => self.head = Some(self.parse_head()?),
                    Some(_) => self.begin_part()?,
                }
                self.field.clear();
            }
            if let Some((head, _)) = self.head.filter(|&(_, count)| self.parts.len() == count) {
                return Ok(Some(self.finish(head)));
            }
        }
    }

    /// How many bytes of the current part are still to come.
    pub(crate) fn missing(&self) -> usize {
        self.part.as_ref().map_or(0, |part| part.length - part.filled)
    }

    /// How many bytes are sure to come before those of any piece.
    pub(crate) fn before_pieces(&self) -> usize {
        if self.head.is_some() { self.missing() + HEAD } else { HEAD - self.field.len() }
    }

    /// Reads more of the current part straight into its place.
    pub(crate) fn read_part(&mut self, mut source: impl Read) -> io::Result<usize> {
        let Some(part) = &mut self.part else { return Ok(0) };
        source.read(part.room(STRIDE)?).inspect(|read| part.filled += read)
    }

    fn parse_head(&self) -> Result<(Head, usize), Malformed> {
        let [kind, depth, low, high] = std::array::from_fn(|i| self.field[i]);
        let [id, amount] =
            [4, 12].map(|at| u64::from_le_bytes(std::array::from_fn(|i| self.field[at + i])));
        let &kind = KINDS.get(usize::from(kind)).filter(|_| depth <= DEEPEST).ok_or(Malformed)?;
        let attachments = usize::from(u16::from_le_bytes([low, high]));
        let parts = match kind {
            Kind::Piece if attachments > 0 => return Err(Malformed),
            Kind::Piece => 0,
            _ => 2 + attachments,
        };
        Ok((Head { kind, depth, id, amount }, parts))
    }

    fn begin_part(&mut self) -> Result<(), Malformed> {
        let length = u32::from_le_bytes(std::array::from_fn(|i| self.field[i])) as usize;
        let is_name = self.parts.is_empty();
        if length > if is_name { NAME_BYTES } else { MESSAGE_BYTES - self.payload_bytes } {
            return Err(Malformed);
        }
        self.payload_bytes += if is_name { 0 } else { length };
        self.part = Some(Part::new(length));
        Ok(())
    }

    fn finish(&mut self, head: Head) -> Frame {
        (self.head, self.payload_bytes) = (None, 0);
        let mut parts = self.parts.drain(..);
        let [name, body] = [(); 2].map(|()| parts.next().unwrap_or_default());
        let attachments = parts.map(Bytes::from).collect();
        Frame { head, name, payload: Payload { body: body.into(), attachments } }
    }
}

impl Sink for Vec<u8> {
    fn copy(&mut self, bytes: &[u8]) {
        self.extend_from_slice(bytes);
    }
}

/// Decodes arbitrary bytes as a connection would, and panics unless each frame encodes back to
/// the bytes that it came from.
#[cfg(any(test, fuzzing))]
#[cfg_attr(not(fuzzing), expect(unreachable_pub))]
pub fn fuzz_frames(bytes: &[u8]) {
    let (mut decoder, mut rest, mut again) = (Decoder::default(), bytes, Vec::new());
    while let Ok(Some(frame)) = decoder.next(&mut rest) {
        encode(frame.head, &frame.name, &frame.payload, &mut again);
        assert_eq!(again, bytes[..bytes.len() - rest.len()]);
        _ = frame.payload.decode::<crate::master::MasterRequest>(String::new);
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn any_frame() -> impl Strategy<Value = Frame> {
        let bytes = || vec(any::<u8>(), 0..30);
        (0..Kind::Piece as usize, 0..=DEEPEST, any::<u64>(), bytes(), bytes(), vec(bytes(), 0..3))
            .prop_map(|(kind, depth, id, name, body, attachments)| {
                let attachments = attachments.into_iter().map(Bytes::from).collect();
                let payload = Payload { body: body.into(), attachments };
                Frame { head: Head { kind: KINDS[kind], depth, id, amount: !id }, name, payload }
            })
    }

    fn stream_of(frames: &[Frame]) -> Vec<u8> {
        let mut stream = Vec::new();
        frames.iter().for_each(|it| encode(it.head, &it.name, &it.payload, &mut stream));
        stream
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn frames_survive_any_cut(frames in vec(any_frame(), 0..5), cut in 1..50_usize, direct: bool) {
            let (mut decoder, mut decoded) = (Decoder::default(), Vec::new());
            for mut piece in stream_of(&frames).chunks(cut) {
                if direct {
                    decoder.read_part(&mut piece).unwrap();
                }
                decoded.extend(std::iter::from_fn(|| decoder.next(&mut piece).unwrap()));
            }
            prop_assert_eq!(decoded, frames);
        }

        #[test]
        fn damaged_streams_never_panic(
            frames in vec(any_frame(), 1..5),
            damage in vec(any::<(prop::sample::Index, u8)>(), 0..4),
        ) {
            let mut stream = stream_of(&frames);
            damage.into_iter().for_each(|(at, byte)| *at.get_mut(&mut stream) = byte);
            fuzz_frames(&stream);
        }
    }

    #[test]
    fn a_length_is_checked_and_not_trusted() {
        for (length, accepted) in [(MESSAGE_BYTES, true), (MESSAGE_BYTES + 1, false)] {
            let opening = [&[0; HEAD + LENGTH][..], &(length as u32).to_le_bytes()].concat();
            let mut decoder = Decoder::default();
            assert_eq!(decoder.next(&mut &opening[..]).is_ok(), accepted);
            assert!(decoder.part.is_none_or(|part| part.bytes.capacity() <= STRIDE));
        }
    }
}
