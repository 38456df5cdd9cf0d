//! Messages of any length, as parts whose lengths the receiver knows beforehand.
//!
//! The first part is a frame of fixed size, with the length of the head and as much of it as fits.
//! The head says what the message is and how long its other parts are, and ends with a small body.

use std::any::type_name;

use dist_core::codec::{self, LARGE, MOST_BYTES, Payload};
use dist_core::{Bytes, ErrorKind, Group, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{MESSAGE_BYTES, blame};

const FRAME: usize = 512;
const LENGTH: usize = 4;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Kind {
    Step,
    /// The workers that are `asked`, or all, reply with this `tag`.
    Request {
        tag: u32,
        asked: Option<Vec<usize>>,
    },
    End,
    Reply,
    NoReply,
}

#[derive(Debug, PartialEq)]
pub(super) struct Message {
    pub(super) kind: Kind,
    pub(super) payload: Payload,
}

impl Message {
    pub(super) fn bare(kind: Kind) -> Self {
        Self { kind, payload: Payload::default() }
    }

    /// The frame, and then the other parts.
    pub(super) fn parts(&self) -> Vec<Bytes> {
        let Payload { body, attachments } = &self.payload;
        let apart = || Some(body).filter(|it| it.len() >= LARGE).into_iter().chain(attachments);
        let mut head = Vec::with_capacity(FRAME);
        head.resize(LENGTH, 0);
        let lengths = Vec::from_iter(apart().map(|it| it.len()));
        let mut head = postcard::to_extend(&(&self.kind, body.len() >= LARGE, lengths), head)
            .expect("a vector takes any head");
        head.extend_from_slice(if body.len() < LARGE { body } else { &[] });
        let length = (head.len() as u32).to_le_bytes();
        head[..LENGTH].copy_from_slice(&length);
        head.resize(head.len().max(FRAME), 0);
        let rest = Some(head.split_off(FRAME)).filter(|rest| !rest.is_empty());
        [head].into_iter().chain(rest).map(Bytes::from).chain(apart().cloned()).collect()
    }

    /// The value that rank `from` of `group` has sent.
    pub(super) fn decode<T: DeserializeOwned>(self, group: &Group, from: usize) -> Result<T> {
        codec::decode_attached(&self.payload.body, self.payload.attachments).map_err(|cause| {
            let problem = format!("sent what is no {} ({cause})", type_name::<T>());
            blame(group, from, ErrorKind::Mismatch, &problem)
        })
    }
}

/// What is sent of `parts`, one after the other.
pub(super) fn pieces(parts: &[Bytes]) -> impl Iterator<Item = &[u8]> {
    parts.iter().flat_map(|part| part.chunks(MESSAGE_BYTES))
}

#[derive(Debug, PartialEq)]
pub(super) struct Malformed;

/// Puts a message together from its parts.
#[derive(Default)]
pub(super) enum Assembly {
    #[default]
    Frame,
    Head {
        begun: Vec<u8>,
        missing: usize,
    },
    /// The `lengths` of the parts to come, the next one last.
    Parts {
        message: Message,
        awaits_body: bool,
        lengths: Vec<usize>,
    },
}

impl Assembly {
    /// The length of the next part.
    pub(super) fn wanted(&self) -> usize {
        match self {
            Self::Frame => FRAME,
            Self::Head { missing, .. } => *missing,
            Self::Parts { lengths, .. } => lengths[lengths.len() - 1],
        }
    }

    /// Takes the next `part`, and returns the message if that was its last.
    pub(super) fn add(&mut self, mut part: Vec<u8>) -> Result<Option<Message>, Malformed> {
        *self = match std::mem::take(self) {
            Self::Frame => match u32::from_le_bytes(std::array::from_fn(|i| part[i])) as usize {
                length @ LENGTH..=FRAME => Self::after(&part[LENGTH..length])?,
                length if (FRAME..=MOST_BYTES).contains(&length) => {
                    Self::Head { begun: part, missing: length - FRAME }
                }
                _ => return Err(Malformed),
            },
            Self::Head { mut begun, .. } => {
                begun.append(&mut part);
                Self::after(&begun[LENGTH..])?
            }
            Self::Parts { mut message, awaits_body, mut lengths } => {
                match awaits_body {
                    true => message.payload.body = part.into(),
                    false => message.payload.attachments.push(part.into()),
                }
                lengths.pop();
                Self::Parts { message, awaits_body: false, lengths }
            }
        };
        match std::mem::take(self) {
            Self::Parts { message, lengths, .. } if lengths.is_empty() => return Ok(Some(message)),
            unfinished => *self = unfinished,
        }
        Ok(None)
    }

    fn after(head: &[u8]) -> Result<Self, Malformed> {
        let ((kind, awaits_body, mut lengths), body): ((_, _, Vec<usize>), _) =
            postcard::take_from_bytes(head).map_err(|_| Malformed)?;
        if lengths.iter().fold(0, |sum, length| length.saturating_add(sum)) > MOST_BYTES {
            return Err(Malformed);
        }
        lengths.reverse();
        let payload = Payload { body: body.to_vec().into(), attachments: Vec::new() };
        Ok(Self::Parts { message: Message { kind, payload }, awaits_body, lengths })
    }
}

/// Feeds `bytes` to an assembly. A message that comes out must come out the same when sent on.
#[cfg(fuzzing)]
pub fn fuzz_step_messages(mut bytes: &[u8]) {
    let mut assembly = Assembly::default();
    while !bytes.is_empty() && assembly.wanted() <= 1 << 20 {
        let mut part = vec![0; assembly.wanted()];
        let _ = std::io::Read::read(&mut bytes, &mut part);
        let Ok(outcome) = assembly.add(part) else { return };
        let Some(message) = outcome else { continue };
        let again = message.parts().into_iter().map(|part| assembly.add(part.into_vec()).unwrap());
        assert!(again.flatten().eq([message]));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_is_put_together_whatever_its_parts() {
        let bytes = |len: usize| Bytes::from(Vec::from_iter((0..len).map(|at| (at + len) as u8)));
        for body in (0..8).chain(490..520).chain(LARGE - 2..LARGE + 2) {
            for (attached, asked) in [(0, 0), (1, 1), (300, 0), (2, 900)] {
                let attachments = (0..attached).map(|index| bytes(LARGE + index)).collect();
                let kind = Kind::Request { tag: 7, asked: Some((0..asked).collect()) };
                let message = Message { kind, payload: Payload { body: bytes(body), attachments } };
                let mut assembly = Assembly::default();
                let mut outcomes = Vec::from_iter(message.parts().into_iter().map(|part| {
                    assert_eq!(part.len(), assembly.wanted());
                    assembly.add(part.into_vec()).unwrap()
                }));
                assert!(outcomes.pop() == Some(Some(message)));
                assert!(outcomes.iter().all(Option::is_none));
            }
        }
    }

    #[test]
    fn lengths_are_not_trusted() {
        let huge = [12, 0, 0, 0, 0, 1, 1, 0xff, 0xff, 0xff, 0xff, 0x0f];
        for start in [&[3, 0, 0, 0][..], &[4, 0, 0, 0], &[1, 0, 0, 0x40], &huge] {
            let mut frame = start.to_vec();
            frame.resize(FRAME, 0);
            assert_eq!(Assembly::default().add(frame), Err(Malformed));
        }
    }
}
