//! Messages as bytes, with no socket or clock.
//!
//! | part | bytes, little-endian |
//! |---|---|
//! | head | kind (1), depth (1), attachment count (2), id (8), nanoseconds left (8) |
//! | name, body, then each attachment | length (4), bytes |

use std::io::{self, Read};
use std::mem;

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
}

const KINDS: [Kind; 6] =
    [Kind::Hello, Kind::Call, Kind::MasterRequest, Kind::Result, Kind::Failure, Kind::News];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Head {
    pub(crate) kind: Kind,
    pub(crate) depth: u8,
    pub(crate) id: u64,
    /// Of a call: the time to its deadline when it was sent.
    pub(crate) nanos_left: u64,
}

impl Head {
    pub(crate) fn new(kind: Kind, id: u64) -> Self {
        Self { kind, depth: 0, id, nanos_left: 0 }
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
    sink.copy(&head.nanos_left.to_le_bytes());
    sink.copy(&(name.len() as u32).to_le_bytes());
    sink.copy(name);
    for part in std::iter::once(&payload.body).chain(&payload.attachments) {
        sink.copy(&(part.len() as u32).to_le_bytes());
        sink.share(part);
    }
}

#[derive(Debug, PartialEq)]
pub(crate) struct Malformed;

/// Turns one connection's bytes into frames, however they are cut.
#[derive(Debug, Default)]
pub(crate) struct Decoder {
    /// The frame's head and its number of parts, once known.
    head: Option<(Head, usize)>,
    /// The head or the length that is being read.
    field: Vec<u8>,
    /// The part that is being read, and its length.
    part: Option<(Vec<u8>, usize)>,
    parts: Vec<Vec<u8>>,
    payload_bytes: usize,
}

impl Decoder {
    /// Takes bytes from the front of `input` until a frame is whole or `input` is empty.
    pub(crate) fn next(&mut self, input: &mut &[u8]) -> Result<Option<Frame>, Malformed> {
        loop {
            let (buffer, length) = match (&mut self.part, self.head) {
                (Some((part, length)), _) => (part, *length),
                (None, Some(_)) => (&mut self.field, LENGTH),
                (None, None) => (&mut self.field, HEAD),
            };
            let (taken, rest) = input.split_at(input.len().min(length - buffer.len()));
            buffer.extend_from_slice(taken);
            *input = rest;
            if buffer.len() < length {
                return Ok(None);
            }
            match (self.part.take(), self.head) {
                (_, None) => self.head = Some(self.parse_head()?),
                (None, Some(_)) => self.begin_part()?,
                (Some((part, _)), Some((head, count))) => {
                    self.parts.push(part);
                    if self.parts.len() == count {
                        return Ok(Some(self.finish(head)));
                    }
                }
            }
            self.field.clear();
        }
    }

    /// How many bytes of the current part are still to come.
    pub(crate) fn missing(&self) -> usize {
        self.part.as_ref().map_or(0, |(part, length)| length - part.len())
    }

    /// Reads more of the current part straight into its place. Bytes read before an error stay.
    pub(crate) fn read_part(&mut self, source: impl Read) -> io::Result<usize> {
        let missing = self.missing();
        let Some((part, _)) = &mut self.part else { return Ok(0) };
        let wanted = missing.min(STRIDE);
        if part.capacity() - part.len() < wanted {
            part.try_reserve_exact(missing.min(part.len().max(STRIDE)))?;
        }
        source.take(wanted as u64).read_to_end(part)
    }

    fn parse_head(&self) -> Result<(Head, usize), Malformed> {
        let [kind, depth, low, high] = std::array::from_fn(|i| self.field[i]);
        let [id, nanos_left] =
            [4, 12].map(|at| u64::from_le_bytes(std::array::from_fn(|i| self.field[at + i])));
        let &kind = KINDS.get(usize::from(kind)).filter(|_| depth <= DEEPEST).ok_or(Malformed)?;
        let attachments = usize::from(u16::from_le_bytes([low, high]));
        Ok((Head { kind, depth, id, nanos_left }, 2 + attachments))
    }

    fn begin_part(&mut self) -> Result<(), Malformed> {
        let length = u32::from_le_bytes(std::array::from_fn(|i| self.field[i])) as usize;
        let is_name = self.parts.is_empty();
        if length > if is_name { NAME_BYTES } else { MESSAGE_BYTES - self.payload_bytes } {
            return Err(Malformed);
        }
        self.payload_bytes += if is_name { 0 } else { length };
        self.part = Some((spare::take(length.min(STRIDE)), length));
        Ok(())
    }

    fn finish(&mut self, head: Head) -> Frame {
        (self.head, self.payload_bytes) = (None, 0);
        let attachments = self.parts.drain(2..).map(Bytes::from).collect();
        let [name, body] = [0, 1].map(|index| mem::take(&mut self.parts[index]));
        self.parts.clear();
        Frame { head, name, payload: Payload { body: body.into(), attachments } }
    }
}

#[cfg(any(test, fuzzing))]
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
        (0..KINDS.len(), 0..=DEEPEST, any::<u64>(), bytes(), bytes(), vec(bytes(), 0..3)).prop_map(
            |(kind, depth, id, name, body, attachments)| {
                let attachments = attachments.into_iter().map(Bytes::from).collect();
                let payload = Payload { body: body.into(), attachments };
                Frame {
                    head: Head { kind: KINDS[kind], depth, id, nanos_left: !id },
                    name,
                    payload,
                }
            },
        )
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
            assert!(decoder.part.is_none_or(|(part, _)| part.capacity() <= STRIDE));
        }
    }
}
