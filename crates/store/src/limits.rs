//! What a store refuses. Every limit is inclusive.

use dist_core::{Error, ErrorKind, Result};

/// Bytes in a key. PyTorch allows one more, which its leading `/` takes.
pub const KEY_BYTES: usize = 8191;
/// Bytes in a value, as in PyTorch.
pub const VALUE_BYTES: usize = 8 << 20;
/// Bytes in a file store, and by default in a server's key space.
pub const STORE_BYTES: usize = 1 << 30;

/// Keys in one request, as in PyTorch.
pub(crate) const KEYS_PER_REQUEST: usize = 131_072;
/// Keys that our client puts in one round trip. The longest fit in a request, and the replies to
/// so many writes never make a server stop reading.
pub(crate) const KEYS_PER_BATCH: usize = 2048;
/// Bytes in one request or reply.
pub(crate) const MESSAGE_BYTES: usize = 32 << 20;
/// Clients that may buffer more than 64 KiB at once: this many of ours, and of PyTorch's.
pub(crate) const LARGE_BUFFERS: usize = 32;
/// PyTorch clients of a server that has a token.
pub(crate) const PYTORCH_CONNECTIONS: usize = 8192;

/// What an entry is charged beyond its key and value, so that empty ones are not free.
pub(crate) const ENTRY_OVERHEAD: usize = 96;

pub(crate) fn check(key: &str, values: &[&[u8]]) -> Result<()> {
    let message = if key.len() > KEY_BYTES {
        format!("a key of {} bytes is over the store's limit of {KEY_BYTES}", key.len())
    } else if let Some(value) = values.iter().find(|value| value.len() > VALUE_BYTES) {
        let bytes = value.len();
        format!("{bytes} bytes for key {key:?} are over the store's limit of {VALUE_BYTES}")
    } else {
        return Ok(());
    };
    Err(Error::new(ErrorKind::LimitExceeded, message))
}

pub(crate) fn check_changes(changes: &[(String, Option<Vec<u8>>)]) -> Result<()> {
    changes.iter().try_for_each(|(key, value)| check(key, value.as_deref().as_slice()))
}

pub(crate) fn full(key: &str) -> Error {
    let message = format!("cannot write key {key:?}: the store is full; delete finished keys");
    Error::new(ErrorKind::LimitExceeded, message)
}
