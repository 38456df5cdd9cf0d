//! The round on the host with which every collective begins.
//!
//! A group compares only counts, and takes six of candle's dtypes for bytes. Nor can it see a
//! call that is refused here, which would pair this rank's next call with the others' last.

use dist_core::backend::{disagreement, fingerprint};
use dist_core::{ErrorKind, Group};

use crate::Result;

/// What a rank that is ready tells the others.
pub(crate) struct Offer<T> {
    /// What all must have alike, in words.
    pub(crate) terms: String,
    /// A length that may differ.
    pub(crate) len: usize,
    /// What the rank has prepared, which stays with it.
    pub(crate) prepared: T,
}

impl<T> Offer<T> {
    pub(crate) fn new(terms: String, prepared: T) -> Result<Self> {
        Ok(Self { terms, len: 0, prepared })
    }
}

/// The checksum of a rank that refuses. All others are odd.
const REFUSED: u64 = 0;

/// Gives back what was prepared, with each rank's length, or else fails on every rank.
#[track_caller]
pub(crate) fn agree<T>(
    group: &Group,
    call: &str,
    prepare: impl FnOnce() -> Result<Offer<T>>,
) -> Result<(T, Vec<usize>)> {
    let offer = prepare().map_err(|error| error.refusing(call, group));
    let ours = offer.as_ref().map_or([REFUSED, 0], |offer| {
        let text = call.bytes().chain(offer.terms.bytes());
        [fingerprint(text.map(usize::from)) | 1, offer.len as u64]
    });
    let mut all = vec![[0; 2]; group.size()];
    if let Err(failure) = group.all_gather(&ours, all.as_flattened_mut()) {
        return Err(offer.err().unwrap_or(failure.into()));
    }
    if all.iter().all(|theirs| theirs[0] == ours[0]) {
        return Ok((offer?.prepared, all.iter().map(|theirs| theirs[1] as usize).collect()));
    }
    let words = match &offer {
        Ok(offer) => format!("{call} of {}", offer.terms),
        Err(refusal) => refusal.message().to_owned(),
    };
    let words = group.all_gather_value(&words);
    offer?;
    let (words, members) = (words?, group.members().iter().copied());
    let mismatch = disagreement("call", members.zip(words))
        .unwrap_or_else(|| dist_core::Error::new(ErrorKind::Mismatch, "the ranks' calls differ"));
    // Where no side is smaller, a rank that refused cannot have been right.
    let refuser = all.iter().position(|theirs| theirs[0] == REFUSED);
    let mismatch = match refuser.filter(|_| mismatch.peer().is_none()) {
        Some(rank) => mismatch.with_peer(group.members()[rank]),
        None => mismatch,
    };
    Err(mismatch.with_group(group.name()).into())
}
