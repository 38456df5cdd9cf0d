//! The file store's format: a header, then a log of changes.
//!
//! | part | bytes |
//! |---|---|
//! | header | `dist-store`, version (2), store id (32), generation (8) |
//! | record | `S` for set or `D` for delete, key length (4), value length (4), key, value |
//!
//! Integers are little-endian. A record that is cut short was never written. The generation
//! rises each time the log is rewritten without its dead records.
//!
//! Files outlive programs, so version 1 must stay readable; the tests hold a file of it. Any
//! change, even a new kind of record, takes a new version, which older builds refuse by number.
//! They read the header on every call, so that holds for a file that they already have open.

use std::collections::HashMap;

use crate::limits::{KEY_BYTES, VALUE_BYTES};

const MAGIC: &[u8; 10] = b"dist-store";
const VERSION: u16 = 1;
const SET: u8 = b'S';
const DELETE: u8 = b'D';
const RECORD_HEAD: usize = 9;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Header {
    pub(super) id: [u8; 32],
    pub(super) generation: u64,
}

impl Header {
    pub(super) const BYTES: usize = 52;

    pub(super) fn encode(&self) -> Vec<u8> {
        [&MAGIC[..], &VERSION.to_le_bytes(), &self.id, &self.generation.to_le_bytes()].concat()
    }

    /// The error completes the sentence "the file ...".
    pub(super) fn decode(bytes: &[u8]) -> Result<Self, String> {
        let foreign = || "is not a dist store; choose another path, or remove it".to_owned();
        let rest = bytes.strip_prefix(MAGIC).ok_or_else(foreign)?;
        let (&version, rest) = rest.split_first_chunk().ok_or_else(foreign)?;
        let version = u16::from_le_bytes(version);
        if version != VERSION {
            return Err(format!(
                "has format version {version}, but this build reads {VERSION}; use a newer dist, \
                 or another path"
            ));
        }
        let (&id, rest) = rest.split_first_chunk().ok_or_else(foreign)?;
        let &generation = rest.first_chunk().ok_or_else(foreign)?;
        Ok(Self { id, generation: u64::from_le_bytes(generation) })
    }
}

/// A record that sets `key`, or deletes it if there is no value.
pub(super) fn record(key: &str, value: Option<&[u8]>) -> Vec<u8> {
    let tag = if value.is_some() { SET } else { DELETE };
    let value = value.unwrap_or_default();
    let [key_length, value_length] = [key.len(), value.len()].map(|n| (n as u32).to_le_bytes());
    [&[tag][..], &key_length, &value_length, key.as_bytes(), value].concat()
}

#[derive(Debug, PartialEq)]
pub(super) struct Damaged;

/// What the log says, as far as it has been read.
#[derive(Debug, Default)]
pub(super) struct Contents {
    pub(super) values: HashMap<String, Vec<u8>>,
    /// Bytes of the whole records read.
    pub(super) logged: usize,
    /// Bytes that a log with no dead records would have.
    pub(super) live: usize,
}

impl Contents {
    /// Applies the whole records in `bytes`, which continue the log.
    pub(super) fn replay(&mut self, mut bytes: &[u8]) -> Result<(), Damaged> {
        while let Some((head, body)) = bytes.split_first_chunk::<RECORD_HEAD>() {
            let length = |at: usize| u32::from_le_bytes(std::array::from_fn(|i| head[at + i]));
            let (tag, key_length, value_length) = (head[0], length(1) as usize, length(5) as usize);
            if ![SET, DELETE].contains(&tag) || key_length > KEY_BYTES || value_length > VALUE_BYTES
            {
                return Err(Damaged);
            }
            let Some((body, rest)) = body.split_at_checked(key_length + value_length) else {
                break;
            };
            let (key, value) = body.split_at(key_length);
            let key = str::from_utf8(key).map_err(|_| Damaged)?;
            self.live -= self.size_of(key);
            self.values.remove(key);
            if tag == SET {
                self.values.insert(key.to_owned(), value.to_vec());
                self.live += RECORD_HEAD + body.len();
            }
            self.logged += RECORD_HEAD + body.len();
            bytes = rest;
        }
        Ok(())
    }

    /// The bytes of the live record of `key`.
    pub(super) fn size_of(&self, key: &str) -> usize {
        self.values.get(key).map_or(0, |value| RECORD_HEAD + key.len() + value.len())
    }

    pub(super) fn live_records(&self) -> Vec<u8> {
        let records = self.values.iter().map(|(key, value)| record(key, Some(value)));
        records.collect::<Vec<_>>().concat()
    }
}
