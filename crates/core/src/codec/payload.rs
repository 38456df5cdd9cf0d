//! An encoded serde value, with its large [`Bytes`] set aside.

use std::any::type_name;
use std::cell::RefCell;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Bytes;
use crate::{Error, ErrorKind, Result, codec};

/// Below this size, copying a buffer costs less than handling it apart.
pub const LARGE: usize = 4096;
/// The limit on a payload's size.
pub const MOST_BYTES: usize = 1 << 30;

thread_local! {
    /// The attachments of the payload that this thread is encoding or decoding, and their least
    /// size. Serde has no other way to hand context to one type's implementation.
    static ATTACHED: RefCell<Option<(Vec<Bytes>, usize)>> = const { RefCell::new(None) };
}

/// A value's encoding.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Payload {
    /// All but the attachments.
    pub body: Bytes,
    /// Up to 65,535 buffers, which the body refers to by index.
    pub attachments: Vec<Bytes>,
}

impl Payload {
    /// Encodes `value`, and attaches the bytes that are [`LARGE`].
    pub fn encode(value: &(impl Serialize + ?Sized)) -> Result<Self> {
        Self::encode_attaching(value, LARGE)
    }

    pub(crate) fn encode_attaching(
        value: &(impl Serialize + ?Sized),
        least: usize,
    ) -> Result<Self> {
        let _outer = Restore(ATTACHED.replace(Some((Vec::new(), least))));
        let body = codec::encode(value).map_err(|cause| {
            Error::new(ErrorKind::InvalidArgument, format!("the value cannot be encoded: {cause}"))
        })?;
        let this = Self { body: body.into(), attachments: ATTACHED.take().unwrap_or_default().0 };
        if this.size() > MOST_BYTES {
            let size = this.size();
            let message = format!("a message of {size} bytes is over the limit of 1 GiB; split it");
            return Err(Error::new(ErrorKind::LimitExceeded, message));
        }
        Ok(this)
    }

    /// `what` names the value in the error.
    pub fn decode<T: DeserializeOwned>(self, what: impl FnOnce() -> String) -> Result<T> {
        decode_attached(&self.body, self.attachments).map_err(|cause| {
            let message = format!("cannot read {} as {}: {cause}", what(), type_name::<T>());
            Error::new(ErrorKind::Mismatch, message)
        })
    }

    /// The bytes of the body and the attachments.
    pub fn size(&self) -> usize {
        self.body.len() + self.attachments.iter().map(|bytes| bytes.len()).sum::<usize>()
    }
}

/// The value of a payload with these parts.
pub fn decode_attached<T: DeserializeOwned>(
    body: &[u8],
    attachments: Vec<Bytes>,
) -> Result<T, codec::Error> {
    let _outer = Restore(ATTACHED.replace(Some((attachments, 0))));
    codec::decode(body)
}

/// Puts back the attachments of an enclosing payload, also when a user's serde code panics.
struct Restore(Option<(Vec<Bytes>, usize)>);

impl Drop for Restore {
    fn drop(&mut self) {
        ATTACHED.set(self.0.take());
    }
}

/// Sets `bytes` aside and returns its index, if it is large and a payload is being encoded.
pub(super) fn attach(bytes: &Bytes) -> Option<u16> {
    ATTACHED.with_borrow_mut(|attached| {
        let (attached, _) = attached.as_mut().filter(|(_, least)| bytes.len() >= *least)?;
        let count = u16::try_from(attached.len() + 1).ok()?;
        attached.push(bytes.clone());
        Some(count - 1)
    })
}

pub(super) fn has_attachments() -> bool {
    ATTACHED.with_borrow(|attached| attached.as_ref().is_some_and(|(all, _)| !all.is_empty()))
}

pub(super) fn attachment(index: u16) -> Option<Bytes> {
    ATTACHED.with_borrow(|attached| attached.as_ref()?.0.get(usize::from(index)).cloned())
}
