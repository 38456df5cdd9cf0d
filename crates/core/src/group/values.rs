//! Collectives on serde values.
//!
//! Each is several collectives. Between them, either all ranks return an error or the group ends,
//! so that no rank's next call meets the rest of this one.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Group;
use super::validate::refusal;
use crate::backend::Op;
use crate::codec::{self, MOST_BYTES, Payload, spare};
use crate::{Buf, Bytes, Call, Error, ErrorKind, OpKind, Result};

/// From this size on, copying [`Bytes`] costs more than a collective of their own.
const APART_BYTES: usize = 128 << 10;
/// What a rank announces when it has no encoding, so that all fail and none waits.
const NO_ENCODING: u64 = u64::MAX;
const TOO_LARGE: u64 = u64::MAX - 1;

/// The length of a payload's body, and the number of its attachments.
type Shape = (usize, usize);

impl Group {
    /// Returns the root's `value` on every rank. The others' is ignored, and may be `None`.
    ///
    /// Here and in the other calls on values, a value arrives equal or is an error. Its encoding
    /// can have up to 1 GiB, and it can be 256 levels deep.
    #[track_caller]
    pub fn broadcast_value<T>(&self, value: Option<&T>, root: usize) -> Result<T>
    where
        T: Serialize + DeserializeOwned,
    {
        let encoded = match value {
            _ if root != self.rank() => Ok(Payload::default()),
            Some(value) => encode(value),
            None => Err(refusal(format_args!("the root must give a value"))),
        };
        let mut word = [announce(&encoded)];
        self.broadcast(&mut word, root)?;
        let own = encoded.map_err(|error| self.engine.refused(OpKind::Broadcast, error))?;
        let (length, count) = self.shape(word[0], root)?;
        let body = self.broadcast_bytes(Some(&own.body), length, root)?;
        let mut lengths = Vec::from_iter(own.attachments.iter().map(|it| it.len()));
        lengths.resize(count, 0);
        if count > 0 {
            self.broadcast(&mut lengths, root)?;
        }
        let attachments = self.attachments(&own, &lengths, root, None)?;
        self.decode(&body, attachments, root)
    }

    /// Returns all ranks' values, in rank order, on every rank.
    #[track_caller]
    pub fn all_gather_value<T: Serialize + DeserializeOwned>(&self, value: &T) -> Result<Vec<T>> {
        let (own, lengths, counts) = self.share_shapes(OpKind::AllGather, value)?;
        let mut all = self.room_for(lengths.iter().sum())?;
        self.all_gather_uneven(&*own.body, &mut all, &lengths)?;
        let attachments = self.all_attachments(&own, &counts, None)?;
        self.decode_all(&all.into(), &lengths, attachments)
    }

    /// Returns all ranks' values, in rank order, on the root, and `None` elsewhere.
    #[track_caller]
    pub fn gather_value<T>(&self, value: &T, root: usize) -> Result<Option<Vec<T>>>
    where
        T: Serialize + DeserializeOwned,
    {
        // Checks the root, and that all ranks name the same one.
        self.gather(&[0_u8; 0], &mut [0_u8; 0], root)?;
        let (own, lengths, counts) = self.share_shapes(OpKind::Gather, value)?;
        let all = self.gather_bytes(&own.body, lengths.clone(), root)?;
        let attachments = self.all_attachments(&own, &counts, Some(root))?;
        (root == self.rank()).then(|| self.decode_all(&all, &lengths, attachments)).transpose()
    }

    /// This rank's encoding of `value`, and every rank's [`Shape`].
    #[track_caller]
    fn share_shapes(
        &self,
        kind: OpKind,
        value: &impl Serialize,
    ) -> Result<(Payload, Vec<usize>, Vec<usize>)> {
        let encoded = encode(value);
        let mut words = vec![0_u64; self.size()];
        self.all_gather(&[announce(&encoded)], &mut words)?;
        let shapes = words.iter().enumerate().map(|(rank, &word)| self.shape(word, rank));
        let own = encoded.map_err(|error| self.engine.refused(kind, error))?;
        shapes.collect::<Result<_>>().map(|(lengths, counts)| (own, lengths, counts))
    }

    /// Each rank's attachments, of which it has `counts`.
    #[track_caller]
    fn all_attachments(
        &self,
        own: &Payload,
        counts: &[usize],
        only_to: Option<usize>,
    ) -> Result<Vec<Vec<Bytes>>> {
        let mut lengths = vec![0; counts.iter().sum()];
        if !lengths.is_empty() {
            let mine = Vec::from_iter(own.attachments.iter().map(|it| it.len()));
            self.all_gather_uneven(&mine, &mut lengths, counts)?;
        }
        let (mut rest, mut all) = (&lengths[..], Vec::new());
        for (owner, &count) in counts.iter().enumerate() {
            all.push(self.attachments(own, &rest[..count], owner, only_to)?);
            rest = &rest[count..];
        }
        Ok(all)
    }

    /// The attachments of `owner`, on every rank or `only_to` one.
    #[track_caller]
    fn attachments(
        &self,
        own: &Payload,
        lengths: &[usize],
        owner: usize,
        only_to: Option<usize>,
    ) -> Result<Vec<Bytes>> {
        if lengths.iter().fold(0, |sum, &length| length.saturating_add(sum)) > MOST_BYTES {
            return Err(self.too_large(owner));
        }
        let mut all = Vec::new();
        for (index, &length) in lengths.iter().enumerate() {
            let given = own.attachments.get(index).filter(|_| owner == self.rank());
            all.push(match only_to {
                None => self.broadcast_bytes(given, length, owner)?,
                Some(root) if root == owner => given.cloned().unwrap_or_default(),
                Some(root) => {
                    let mut lengths = vec![0; self.size()];
                    lengths[owner] = length;
                    self.gather_bytes(given.map_or(&[], |it| it), lengths, root)?
                }
            });
        }
        Ok(all)
    }

    /// What the root has `given`, which is `length` bytes.
    #[track_caller]
    fn broadcast_bytes(&self, given: Option<&Bytes>, length: usize, root: usize) -> Result<Bytes> {
        let Some(given) = given.filter(|_| root == self.rank()) else {
            let mut room = self.room_for(length)?;
            return self.broadcast(&mut room, root).map(|()| room.into());
        };
        // A broadcast only reads the root's buffer.
        let raw = Buf::from(&**given).0;
        self.run(Call(Op { peer: root, ..Op::new(OpKind::Broadcast, raw, raw) }))?;
        Ok(given.clone())
    }

    /// What the ranks have `given`, with these `lengths`, on the root.
    #[track_caller]
    fn gather_bytes(&self, given: &[u8], mut lengths: Vec<usize>, root: usize) -> Result<Bytes> {
        if root != self.rank() {
            lengths.fill(0);
        }
        let mut sent = vec![0; self.size()];
        sent[root] = given.len();
        let mut all = self.room_for(lengths.iter().sum())?;
        self.all_to_all_uneven(given, &sent, &mut all, &lengths).map(|()| all.into())
    }

    /// The other ranks cannot know that this one has no memory, and are about to send.
    fn room_for(&self, length: usize) -> Result<Vec<u8>> {
        spare::room(length).map_err(|error| {
            self.abort(error.message());
            error.with_group(self.name())
        })
    }

    fn shape(&self, word: u64, rank: usize) -> Result<Shape> {
        match (word as u32 as usize, u16::try_from(word >> 32)) {
            (length @ ..=MOST_BYTES, Ok(count)) => Ok((length, count.into())),
            _ if word != NO_ENCODING => Err(self.too_large(rank)),
            _ => Err(self.blame(rank, ErrorKind::InvalidArgument, "cannot be encoded")),
        }
    }

    fn too_large(&self, rank: usize) -> Error {
        self.blame(rank, ErrorKind::LimitExceeded, "is over 1 GiB; send a buffer")
    }

    fn decode_all<T: DeserializeOwned>(
        &self,
        all: &Bytes,
        lengths: &[usize],
        attachments: Vec<Vec<Bytes>>,
    ) -> Result<Vec<T>> {
        let mut all = &all[..];
        let decode_next = |(rank, (&length, attachments))| {
            let (body, rest) = all.split_at(length);
            all = rest;
            self.decode(body, attachments, rank)
        };
        lengths.iter().zip(attachments).enumerate().map(decode_next).collect()
    }

    fn decode<T: DeserializeOwned>(
        &self,
        body: &[u8],
        attachments: Vec<Bytes>,
        rank: usize,
    ) -> Result<T> {
        codec::decode_attached(body, attachments).map_err(|cause| {
            let problem = format!("is no {} ({cause})", std::any::type_name::<T>());
            self.blame(rank, ErrorKind::Mismatch, &problem)
        })
    }

    fn blame(&self, rank: usize, kind: ErrorKind, problem: &str) -> Error {
        let rank = self.members()[rank];
        let error = Error::new(kind, format!("the value of rank {rank} {problem}"));
        error.with_peer(rank).with_group(self.name())
    }
}

fn encode(value: &impl Serialize) -> Result<Payload> {
    Payload::encode_attaching(value, APART_BYTES)
}

/// A [`Shape`] as one word.
fn announce(encoded: &Result<Payload>) -> u64 {
    match encoded {
        Ok(payload) => payload.body.len() as u64 | (payload.attachments.len() as u64) << 32,
        Err(error) if error.kind() == ErrorKind::LimitExceeded => TOO_LARGE,
        Err(_) => NO_ENCODING,
    }
}
