//! Reads arbitrary bytes as control messages, for the fuzz targets and the property tests.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use dist_core::OpKind;
use dist_core::backend::Signature;

use super::message::{Departure, Message, Status};
use super::{Action, Cause, Order, Protocol, Question};
use crate::members::Members;

const PEERS: usize = 5;
const ME: usize = 2;
/// By id. The first is the world, and the others' parent.
const GROUPS: [&[usize]; 3] = [&[0, 1, 2, 3, 4], &[4, 2, 0], &[2, 3]];

/// Panics unless whatever `bytes` mean, as control frames or as signatures, can be put in an error
/// message and passed on.
#[cfg_attr(not(fuzzing), expect(unreachable_pub))]
pub fn fuzz_frames(bytes: &[u8]) {
    let mut unread = bytes;
    while let Ok(Some((message, len))) = Message::from_frame(unread) {
        assert_eq!(Message::from_frame(&unread[..len - 1]), Ok(None));
        let frame = message.to_frame();
        assert_eq!(Message::from_frame(&frame), Ok(Some((message.clone(), frame.len()))));
        match message {
            Message::Failed { error, .. }
            | Message::Left { departure: Departure { cause: Some(error), .. }, .. } => {
                assert!(error.to_string().len() >= error.message().len());
            }
            Message::Statuses { digest, .. } => {
                assert!(digest.positions.iter().all(|(it, _)| !it.call().to_string().is_empty()));
            }
            _ => {}
        }
        unread = &unread[len..];
    }
    for &[a, b, c, _length] in bytes.as_chunks::<8>().0.as_chunks().0 {
        assert!(!Signature::from_words([a, b, c].map(u64::from_le_bytes)).to_string().is_empty());
    }
}

/// Panics unless the protocol, whatever it hears, names only real peers and answers each question.
///
/// Each step of `script` is a byte: below 128 a sender, whose message follows, and otherwise
/// something that happens on this rank.
#[cfg_attr(not(fuzzing), expect(unreachable_pub))]
pub fn fuzz_protocol(mut script: &[u8]) {
    let members = |id: u64| {
        let peers = GROUPS[id as usize];
        let rank = peers.iter().position(|&it| it == ME).expect("this rank is in all");
        Arc::new(Members::new(rank, peers.into(), peers.into()))
    };
    let call = Signature::from_words([OpKind::Barrier as u64 | 1 << 23, 0, 0]);
    let status = |_| Status { call, next: 1, pending: None };
    let (mut protocol, mut now) = (Protocol::new(members(0)), Duration::ZERO);
    let mut asked = BTreeSet::new();
    protocol.join(0, None, members(0));
    protocol.join(1, Some(0), members(1));
    while let Some(&step) = script.split_off_first() {
        let (peer, id, timeout) = ([0, 1, 3, 4][step as usize % 4], u64::from(step % 3), now);
        let mut ask = |question| {
            asked.insert(id);
            protocol.ask(id, question, now);
        };
        match step {
            0..128 => {
                let Ok((message, rest)) = postcard::take_from_bytes(script) else { continue };
                protocol.hear(peer, message, now);
                script = rest;
            }
            128..140 => ask(Question::Timeout { call, timeout }),
            140..152 => ask(Question::Forming { timeout }),
            152..164 => {
                ask(Question::Silence { kind: OpKind::Recv, peer: Some(peer), tag: 0, timeout })
            }
            164..176 => {
                let theirs = Signature::from_words([step.into(); 3]);
                ask(Question::Mismatch { call, other: peer, theirs });
            }
            176..188 => protocol.watch(id, peer),
            188..200 => protocol.fail(id, &protocol.missed(id, peer)),
            200..203 => {
                asked.remove(&id);
                protocol.leave(id, Departure { peer: ME, ..Departure::default() });
            }
            203..209 => protocol.formed(id),
            209..215 if !protocol.groups.contains_key(&2) => {
                asked.remove(&2);
                protocol.join(2, Some(0), members(2));
            }
            215..219 => protocol.link_ended(peer, Cause::Reset, now),
            219..223 => protocol.unreachable(peer, Cause::Closed),
            223..227 => protocol.linked(peer),
            _ => now += Duration::from_millis(400),
        }
        assert!(protocol.tick(now, status).is_none_or(|next| next > now), "it would spin");
        protocol.actions.drain(..).for_each(check);
    }
    let mut later = (10..13).map(|seconds| now + Duration::from_secs(seconds));
    assert!(later.any(|now| protocol.tick(now, status).is_none()), "it never rests");
    let is_open = |id| protocol.groups.get(id).is_some_and(|group| group.failure.is_none());
    assert!(!asked.iter().any(is_open), "a question got no answer");
}

fn check(action: Action) {
    match action {
        Action::Link(Order::Reach(peer) | Order::Send(peer, _) | Order::DialStream(peer))
        | Action::SendLeft(peer, ..)
        | Action::Drain { peer, .. }
        | Action::Gone { peer, .. }
        | Action::Cut(peer) => assert!(peer < PEERS && peer != ME, "peer {peer}"),
        Action::Fail(_, error) => assert!(error.to_string().len() >= error.message().len()),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use dist_core::{Error, ErrorKind};
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::Index;
    use proptest::test_runner::RngSeed;

    use super::super::message::{Loss, LossKind, Member};
    use super::super::statuses::{Digest, Position};
    use super::*;

    fn message() -> impl Strategy<Value = Message> {
        let word =
            || prop_oneof![6 => 0..3_u64, 3 => 0..6_u64, 1 => Just(u64::MAX), 1 => any::<u64>()];
        (0..16_u64, [word(), word(), word()], "[a-z\n]{0,8}").prop_map(
            |(kind, [group, a, b], text)| {
                let (peer, error) = (a as usize, Error::new(ErrorKind::Timeout, &text));
                let lost = |kind| Message::Lost(vec![Loss { peer, witness: b as usize, kind }]);
                match kind {
                    0 => Message::Goodbye { has_stream: b > a },
                    1 | 2 => Message::Watch { group, parent: (kind == 1).then_some(b) },
                    3 => Message::Failed { group, error: error.with_peer(peer) },
                    4 | 5 => {
                        let device_calls = Some(vec![(peer, b)]);
                        let cause = (kind == 4).then(|| error.with_peer(b as usize));
                        Message::Left {
                            group,
                            departure: Departure { peer, call: None, next: b, device_calls, cause },
                        }
                    }
                    6 => {
                        let process = postcard::from_bytes(&[a as u8 % 128, 0, 0]).unwrap();
                        let address = ([127, 0, 0, 1], 0).into();
                        let member = Member { process, address, host: peer, local_name: text };
                        Message::Roster(vec![member; if b == 0 { 1 } else { PEERS }])
                    }
                    7 => lost(
                        [LossKind::Died, LossKind::Exhausted(text)][group as usize % 2].clone(),
                    ),
                    8 => lost(LossKind::Reset),
                    9 => [Message::Ping, Message::Pong, Message::Dial][peer % 3].clone(),
                    10 => Message::Drain { closing: b > a },
                    _ => {
                        let position =
                            Position { version: b, call: [b << 23 | kind, a, b], next: b };
                        let (places, left) = (peer..kind as usize - 10, b as usize..peer);
                        let digest = Digest {
                            positions: vec![(position, vec![places, left.clone()])],
                            pending: vec![(peer, (b, Some(text)))],
                            left: vec![left],
                        };
                        Message::Statuses { group, digest }
                    }
                }
            },
        )
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(6),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn frames_read_back_and_damaged_ones_do_no_harm(
            messages in vec(message(), 1..4),
            damage in vec(any::<(Index, u8)>(), 0..4),
        ) {
            let mut stream: Vec<u8> = messages.iter().flat_map(Message::to_frame).collect();
            let first = (messages[0].clone(), messages[0].to_frame().len());
            prop_assert_eq!(Message::from_frame(&stream), Ok(Some(first)));
            for (place, byte) in damage {
                *place.get_mut(&mut stream) = byte;
            }
            fuzz_frames(&stream);
        }

        #[test]
        fn no_messages_make_the_protocol_panic_or_leave_a_question_open(
            steps in vec((any::<u8>(), message()), 0..40),
        ) {
            let encode = |(step, message): &(u8, Message)| match step {
                0..128 => [&[*step], &message.to_frame()[4..]].concat(),
                _ => vec![*step],
            };
            fuzz_protocol(&Vec::from_iter(steps.iter().flat_map(encode)));
        }
    }

    #[test]
    fn a_length_past_the_limit_is_refused_before_its_bytes_come() {
        assert_eq!(Message::from_frame(&[0xff; 4]), Err("a frame is too long"));
    }
}
